"""Decompositions that PyTorch lacks, written as its own are: in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ircomp.frontends.torch import foreach

aten = torch.ops.aten


def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


def _round(x: Tensor, *, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


def _angle(x: Tensor) -> Tensor:
    return (
        x.imag.atan2(x.real)
        if x.is_complex()
        else torch.where(x < 0, math.pi, x.where(x.isnan(), 0))
    )


def _trilinear(x: Tensor, y: Tensor, z: Tensor, *axes: Any) -> Tensor:
    """Each operand lacks the axes that are listed for it. The fourth list is summed over."""
    letters = "abcdefghijklmnop"[: x.dim() + len(axes[0])]
    *terms, result = ("".join(c for n, c in enumerate(letters) if n not in a) for a in axes[:4])
    return torch.einsum(f"{','.join(terms)}->{result}", x, y, z)


def _cosine_window(
    weights: Sequence[float], length: int, periodic: bool = True, **options: Any
) -> Tensor:
    if length == 1:
        return torch.ones(1, **options)
    step = math.tau / (length if periodic else length - 1)
    angles = torch.arange(length, dtype=options.get("dtype") or torch.get_default_dtype()) * step
    return sum(weight * (angles * n).cos() for n, weight in enumerate(weights))


def _histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    if min == max:  # The range would come from the data.
        return NotImplemented
    x = x.flatten()
    places = ((x - min) * bins / (max - min)).long().clamp(0, bins - 1)
    return x.new_zeros(bins).scatter_add(0, places, ((x >= min) & (x <= max)).to(x.dtype))


def _multinomial(x: Tensor, count: int, replacement: bool = False, *, generator: Any = None) -> Any:
    """Each class draws an exponential waiting time, and the shortest win."""
    if generator:
        return NotImplemented
    rates = x.unsqueeze(-2).expand(*x.shape[:-1], count, -1) if replacement else x
    speeds = rates / -(torch.rand(rates.shape).clamp(min=2.0**-25).log())
    return speeds.argmax(-1) if replacement else speeds.topk(count).indices


def _uniform(x: Tensor, low: float = 0, high: float = 1, *, generator: Any = None) -> Any:
    return NotImplemented if generator else torch.rand_like(x) * (high - low) + low


def _normal(mean: Any, deviation: Any = 1.0, *, generator: Any = None) -> Any:
    """At least one of the two is a tensor."""
    return NotImplemented if generator else torch.randn_like(mean + deviation) * deviation + mean


def _normal_like(x: Tensor, mean: float = 0, deviation: float = 1, **options: Any) -> Any:
    return _normal(torch.full_like(x, mean), deviation, **options)


def _random_integers(low: int, high: int, size: Sequence[int], **options: Any) -> Tensor:
    """Each draw has 24 bits."""
    a, b, c = ((torch.rand(size, dtype=torch.float32) * 2**24).long() for _ in range(3))
    bits = (a >> 9) << 48 | b << 24 | c
    return (bits % (high - low) + low).to(options.get("dtype") or torch.int64)


def _integers_like(x: Tensor, low: int, high: int, **options: Any) -> Tensor:
    return _random_integers(low, high, x.shape, dtype=options.get("dtype") or x.dtype)


def _index_reduce(
    x: Tensor, axis: int, places: Tensor, source: Tensor, how: str, *, include_self: bool = True
) -> Tensor:
    if not x.dim():
        whole = _index_reduce(
            x[None], 0, places, source.reshape(-1), how, include_self=include_self
        )
        return whole[0]
    spread = places.reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim())).expand_as(source)
    return x.scatter_reduce(axis, spread.long(), source, how, include_self=include_self)


def _put(x: Tensor, places: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((places.flatten(),), source.flatten(), accumulate).view_as(x)


def _diagonal_scatter(
    x: Tensor, part: Tensor, offset: int = 0, rows: int = 0, columns: int = 1
) -> Tensor:
    """PyTorch's own rule writes in place."""
    steps = torch.arange(part.shape[-1])
    places = steps + max(-offset, 0), steps + max(offset, 0)
    written = x.movedim((rows, columns), (0, 1)).index_put(places, part.movedim(-1, 0).to(x.dtype))
    return written.movedim((0, 1), (rows, columns)).contiguous()


def _fake_quantize(x: Tensor, scale: Any, zero: Any, low: int, high: int) -> tuple[Tensor, Tensor]:
    """The rounded values, and which of them were in range."""
    levels = (x * (1 / scale)).round() + zero
    return ((levels.clamp(low, high) - zero) * scale).to(x.dtype), (levels >= low) & (
        levels <= high
    )


def _fake_quantize_along(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int
) -> tuple[Tensor, Tensor]:
    shape = -1, *[1] * (x.dim() - 1 - axis)
    return _fake_quantize(x, scale.reshape(shape), zero.reshape(shape), low, high)


def _random_relu(
    x: Tensor, noise: Tensor, low: float = 1 / 8, high: float = 1 / 3, trains: bool = False, *_: Any
) -> Any:
    return NotImplemented if trains else (F.leaky_relu(x, (low + high) / 2), noise.clone())


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return (losses, losses.mean(), losses.sum())[reduction]


def _margin_loss(
    x: Tensor, target: Tensor, power: float = 1, margin: float = 1, weights: Tensor | None = None,
    reduction: int = 1,
) -> Tensor:  # fmt: skip
    """PyTorch's own rule gives a single loss an axis, and lets a NaN count."""
    rows, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    gaps = margin - rows.gather(1, labels) + rows
    terms = gaps**power if weights is None else gaps**power * weights[labels]
    counts = (gaps > 0) & (torch.arange(rows.shape[1]) != labels)
    return _reduced(terms.where(counts, 0).mean(1).reshape(target.shape), reduction)


def _multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """A row's labels end before the first -1. PyTorch's own rule is wrong if there are none."""
    rows, labels = torch.atleast_2d(x, target)
    is_listed = (labels < 0).cumsum(1) == 0
    is_label = ((labels[..., None] == torch.arange(rows.shape[1])) & is_listed[..., None]).any(1)
    gaps = 1 - rows.gather(1, labels.where(is_listed, 0))[..., None] + rows[:, None]
    counts = (gaps > 0) & is_listed[..., None] & ~is_label[:, None]
    losses = gaps.where(counts, 0).sum(1).mean(1).reshape(x.shape[:-1])
    return _reduced(losses, reduction), is_label.to(x.dtype).reshape(target.shape)


def _softmax_gradient(outer: Tensor, y: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    return y * (outer - (outer * y).sum(axis, keepdim=True))


def _multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, _width: int, heads: int, weights: Tensor,
    biases: Tensor, out_weights: Tensor, out_biases: Tensor, mask: Tensor | None = None,
    needs_weights: bool = True, averages: bool = True, mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The mask hides a key where it is not zero. Type 1 has a row for each of the batch."""
    parts = zip((query, key, value), weights.chunk(3), biases.chunk(3))
    q, k, v = (F.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    seen = None if mask is None else (mask[:, None, None] if mask_type == 1 else mask) == 0
    if needs_weights:
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        shares = (scores if seen is None else scores.where(seen, -math.inf)).softmax(-1)
        y = shares @ v
        shares = shares.mean(1) if averages else shares
    else:
        y = F.scaled_dot_product_attention(q, k, v, seen)
        shares = query.new_empty(0)
    return F.linear(y.transpose(1, 2).flatten(2), out_weights, out_biases), shares


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """The op that nn.TransformerEncoderLayer becomes without autograd."""
    projections, (is_gelu, normalizes_first, epsilon) = rest[:4], rest[4:7]
    norms = (rest[7:9], rest[9:11])
    up = rest[11:13]
    down = rest[13:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(y: Tensor) -> Tensor:
        settings: Any = *projections, mask, False, False, mask_type
        return _multi_head_attention(y, y, y, width, heads, *settings)[0]

    def feed_forward(y: Tensor) -> Tensor:
        return F.linear((F.gelu if is_gelu else F.relu)(F.linear(y, *up)), *down)

    for block, (scale, bias) in zip((attend, feed_forward), norms):
        norm = partial(F.layer_norm, normalized_shape=[width], weight=scale, bias=bias, eps=epsilon)
        y = block(norm(x) if normalizes_first else x)
        y = (x + y).to(y.dtype)  # Under autocast, the block's type is the narrower.
        x = y if normalizes_first else norm(y)
    return x


_HAMMING, _BLACKMAN = (partial(_cosine_window, x) for x in ([0.54, -0.46], [0.42, -0.5, 0.08]))

REWRITES: dict[Any, Callable[..., Any]] = {
    **foreach.RULES,
    aten._conj_physical.default: lambda x: x.conj().clone(),
    aten._convolution.default: lambda *operands: aten.convolution(*operands[:9]),
    aten._int_mm.default: lambda x, y: x.int() @ y.int(),
    aten._is_all_true.default: torch.all,
    aten._is_any_true.default: torch.any,
    aten._weight_int8pack_mm.default: lambda x, weights, scales: x @ weights.to(x.dtype).T * scales,
    aten.addbmm.default: lambda c, x, y, **factors: torch.addmm(
        c, x.transpose(0, 1).flatten(1), y.flatten(0, 1), **factors
    ),
    aten.index_reduce.default: _index_reduce,
    aten.put.default: _put,
    aten.randint_like.default: lambda x, high, **options: _integers_like(x, 0, high, **options),
    aten.randint_like.low_dtype: _integers_like,
    aten.rrelu_with_noise_functional.default: _random_relu,
    aten.searchsorted.Scalar: lambda edges, x, **options: torch.searchsorted(
        edges, torch.scalar_tensor(x, dtype=torch.result_type(edges, x)), **options
    ),
    aten._native_multi_head_attention.default: _multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    aten._neg_view.default: torch.neg,
    aten._trilinear.default: _trilinear,
    aten.angle.default: _angle,
    aten.bernoulli.p: lambda x, p: (torch.rand(x.shape) < p).to(x.dtype),
    aten.blackman_window.default: _BLACKMAN,
    aten.blackman_window.periodic: _BLACKMAN,
    aten.diagonal_scatter.default: _diagonal_scatter,
    aten.fake_quantize_per_channel_affine.default: lambda *x: _fake_quantize_along(*x)[0],
    aten.fake_quantize_per_channel_affine_cachemask.default: _fake_quantize_along,
    aten.fake_quantize_per_tensor_affine.default: lambda *x: _fake_quantize(*x)[0],
    aten.fake_quantize_per_tensor_affine.tensor_qparams: lambda *x: _fake_quantize(*x)[0],
    aten.fake_quantize_per_tensor_affine_cachemask.default: _fake_quantize,
    aten.hamming_window.default: _HAMMING,
    aten.hamming_window.periodic: _HAMMING,
    aten.histc.default: _histogram,
    aten.masked_select.default: _masked_select,
    aten._softmax_backward_data.default: _softmax_gradient,
    aten.multi_margin_loss.default: _margin_loss,
    aten.multilabel_margin_loss_forward.default: _multilabel_margin_loss,
    aten.multinomial.default: _multinomial,
    aten.normal.Tensor_Tensor: _normal,
    aten.normal.Tensor_float: _normal,
    aten.normal.float_Tensor: _normal,
    aten.normal_functional.default: _normal_like,
    aten.uniform.default: _uniform,
    aten.randint.default: partial(_random_integers, 0),
    aten.randint.low: _random_integers,
    aten.round.decimals: _round,
    aten.take.default: lambda x, places: x.flatten()[places.flatten()].reshape(places.shape),
}
