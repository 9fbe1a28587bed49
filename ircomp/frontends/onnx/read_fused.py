"""What ONNX Runtime's optimizer and quantizer make of several ops, each built from its parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ircomp import lib
from ircomp.frontends.onnx.read_elementwise import ACTIVATIONS, clip
from ircomp.frontends.onnx.read_layers import (
    GATE_FUNCTIONS,
    along_axis,
    embed_and_normalize,
    recurrent_reader,
)
from ircomp.frontends.onnx.read_quantized import (
    Maybe,
    dynamic_quantize_matmul,
    matmul_integer_to_float,
    qlinear_conv,
)
from ircomp.frontends.onnx.read_reductions import fused_matmul, gemm
from ircomp.frontends.onnx.read_runtime_attention import keys_and_values, multi_head_attention
from ircomp.frontends.onnx.read_windows import Ints, conv
from ircomp.frontends.onnx.readers import READERS, Node, choice, microsoft, reads, require_rank
from ircomp.frontends.onnx.survey import parameters_of
from ircomp.frontends.onnx.validity import check_call
from ircomp.ir import F32, I32, index
from ircomp.lib.activations import in_wide_type
from ircomp.lib.tensor import Formula, Tensor
from ircomp.ops.builder import require

_ACTIVATIONS: dict[str, Formula] = {
    **GATE_FUNCTIONS,
    "parametricsoftplus": lambda x, *, alpha, beta: ACTIVATIONS["Softplus"](x * beta) * alpha,
}


def _activated(x: Tensor, name: str, **given: float | None) -> Tensor:
    if not name:
        return x
    formula = choice(_ACTIVATIONS, name.lower())
    taken = {key: x for key, x in given.items() if x is not None and key in parameters_of(formula)}
    check_call(formula, [x], taken)
    return lib.apply(in_wide_type(partial(formula, **taken)), x)


@reads(microsoft("FusedConv"))
def fused_conv(
    x: Tensor, w: Tensor, bias: Maybe = None, residual: Maybe = None, *, group: int = 1,
    auto_pad: str = "NOTSET", kernel_shape: Ints = None, strides: Ints = None,
    dilations: Ints = None, pads: Ints = None, activation: str = "",
    activation_params: Sequence[float] = (),
) -> Tensor:  # fmt: skip
    y = conv(
        x, w, bias, group=group, auto_pad=auto_pad, kernel_shape=kernel_shape, strides=strides,
        dilations=dilations, pads=pads,
    )  # fmt: skip
    y = y + residual if residual else y
    if activation == "Clip":
        require(len(activation_params) == 2, "expected two bounds")
        return clip(y, *activation_params)
    return _activated(y, activation, **dict(zip(("alpha", "beta"), activation_params)))


@reads(microsoft("FusedGemm"))
def fused_gemm(
    a: Tensor, b: Tensor, c: Maybe = None, *, alpha: float = 1, beta: float = 1, transA: int = 0,
    transB: int = 0, activation: str = "", activation_alpha: float | None = None,
    activation_beta: float | None = None, activation_gamma: float | None = None,
) -> Tensor:  # fmt: skip
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(
        y, activation, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma
    )


@reads(microsoft("GemmFastGelu"))
def gemm_fast_gelu(x: Tensor, w: Tensor, bias: Maybe = None) -> Tensor:
    y = lib.matmul(x, w, rounds=False)
    y = y + lib.widened(bias) if bias else y
    return lib.apply(ACTIVATIONS[microsoft("FastGelu")], y).to(x.element)


@reads(microsoft("BiasSoftmax"))
def bias_softmax(x: Tensor, bias: Tensor, *, axis: int = 1, is_inner_broadcast: int) -> Tensor:
    """Each row of ``bias`` serves several rows of ``x``: neighbours, or else every so manyth."""
    width = index.product(x.shape[x.axis(axis) :])
    rows = lib.reshape(lib.widened(bias), [-1, 1, width] if is_inner_broadcast else [1, -1, width])
    counts = [rows.shape[0], -1] if is_inner_broadcast else [-1, rows.shape[1]]
    sums = (lib.reshape(lib.widened(x), [*counts, width]) + rows).reshape(x.shape)
    return along_axis(lib.softmax, sums, axis, opset=12).to(x.element)


reads(microsoft("TransposeMatMul"))(fused_matmul)
READERS[microsoft("BiasAdd")] = lambda x, bias, skip: x + bias + skip
READERS[microsoft("MatMulInteger16")] = lambda a, b: lib.matmul(a.to(I32), b.to(I32)).to(
    I32, a.unsigned and b.unsigned
)


@reads(microsoft("QLinearConv"))
def qlinear_conv_in_any_layout(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, w: Tensor, w_scale: Tensor, w_zero: Tensor,
    scale: Tensor, zero: Tensor, bias: Maybe = None, *, group: int = 1, auto_pad: str = "NOTSET",
    kernel_shape: Ints = None, strides: Ints = None, dilations: Ints = None, pads: Ints = None,
    channels_last: int = 0,
) -> Tensor:  # fmt: skip
    channels = -1 if channels_last else 1
    y = qlinear_conv(
        x.moveaxis(channels, 1), x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias,
        group=group, auto_pad=auto_pad, strides=strides, dilations=dilations, pads=pads,
    )  # fmt: skip
    return y.moveaxis(1, channels)


@reads(microsoft("NhwcMaxPool"), storage_order=0)
def max_pool_channels_last(
    x: Tensor, *, node: Node, kernel_shape: Ints, auto_pad: str = "NOTSET", ceil_mode: int = 0,
    strides: Ints = None, dilations: Ints = None, pads: Ints = None,
) -> Tensor:  # fmt: skip
    found = READERS["MaxPool"](
        x.moveaxis(-1, 1), node=node, kernel_shape=kernel_shape, auto_pad=auto_pad,
        ceil_mode=ceil_mode, strides=strides, dilations=dilations, pads=pads,
    )  # fmt: skip
    y: Tensor = found[0] if isinstance(found, tuple) else found
    return y.moveaxis(1, -1)


@reads(microsoft("DynamicQuantizeLSTM"))
def dynamic_quantize_lstm(
    x: Tensor, w: Tensor, r: Tensor, bias: Maybe, lengths: Maybe, h: Maybe, c: Maybe,
    peepholes: Maybe, w_scale: Tensor, w_zero: Tensor, r_scale: Tensor, r_zero: Tensor, *,
    direction: str = "forward", hidden_size: int = 0, clip: float | None = None,
    activations: Sequence[str] = (), activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (), input_forget: int = 0,
) -> Any:  # fmt: skip
    """The inputs of all steps are quantized together, and the state anew in each step."""

    def product(is_recurrent: bool, way: int) -> Callable[[Tensor], Tensor]:
        given = (r, r_scale, r_zero) if is_recurrent else (w, w_scale, w_zero)
        weights, scale, zero = (t.slice(0, way, 1).reshape(t.shape[1:]) for t in given)
        return lambda rows: dynamic_quantize_matmul(rows, weights, scale, zero)

    require(w.rank == r.rank == 3, "its weights must have rank 3")
    return recurrent_reader("LSTM", product)(
        x, w.moveaxis(1, 2), r.moveaxis(1, 2), bias, lengths, h, c, peepholes, direction=direction,
        clip=clip, activations=activations, activation_alpha=activation_alpha,
        activation_beta=activation_beta, input_forget=input_forget,
    )  # fmt: skip


@reads(microsoft("QAttention"), do_rotary=0, past_present_share_buffer=0)
def quantized_attention(
    x: Tensor, weights: Tensor, bias: Tensor, x_scale: Tensor, w_scale: Tensor,
    padding: Maybe = None, x_zero: Maybe = None, w_zero: Maybe = None, past: Maybe = None, *,
    num_heads: int, scale: float = 0, mask_filter_value: float = -10000, unidirectional: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    require_rank(x, "input", 3)
    projected = matmul_integer_to_float(x, weights, x_scale, w_scale, x_zero, w_zero, bias)
    query, key, value = lib.chunks(projected, 2, 3)
    y, *present = multi_head_attention(
        query, key, value, None, padding, None, *keys_and_values(past), num_heads=num_heads,
        scale=scale, mask_filter_value=mask_filter_value, unidirectional=unidirectional,
    )  # fmt: skip
    return y, lib.stack(present)


@reads(microsoft("QEmbedLayerNormalization"))
def quantized_embedding(
    words: Tensor, segments: Maybe, *given: Any, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    """After the ids come three tables, gamma and beta, the mask, their scales and zero points."""
    require(len(given) == 16, "expected 18 inputs")
    parts = list(zip(given[:5], given[6:11], given[11:]))
    require(all(parts[n][0] and parts[n][1] for n in (0, 1, 3, 4)), "an input is missing")
    by_word, by_position, by_segment, gamma, beta = (
        x and scale and lib.dequantize(x, scale, zero, F32) for x, scale, zero in parts
    )
    return embed_and_normalize(
        words, segments, by_word, by_position, by_segment, gamma, beta, given[5], epsilon=epsilon
    )[:2]
