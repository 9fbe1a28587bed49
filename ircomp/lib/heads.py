"""Attention, its masks, and rotary embeddings, on tensors of batch, heads, positions and depth."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from ircomp.ir import I1, INDEX, Size, index
from ircomp.lib.activations import in_wide_type
from ircomp.lib.contraction import matmul
from ircomp.lib.formula import Term, loop_index, size_term
from ircomp.lib.movement import concatenate, flip, repeat_each
from ircomp.lib.reductions import reduce_axes, sum_of, widened
from ircomp.lib.tensor import Tensor, apply, broadcast_map, generate, structured
from ircomp.ops.builder import Builder, require
from ircomp.plan.kernels import GROWTH_TILE


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From batch, positions and all heads' depth."""
    require(x.rank == 3 and heads > 0, "expected a tensor of rank 3 and a number of heads")
    return x.reshape(x.resized(2, heads, x.shape[2] // heads)).transpose([0, 2, 1, 3])


def join_heads(x: Tensor) -> Tensor:
    batch, heads, positions, depth = x.shape
    return x.transpose([0, 2, 1, 3]).reshape([batch, positions, heads * depth])


def causal_mask(b: Builder, queries: Size, keys: Size, offset: Size = 0) -> Tensor:
    """Query ``i`` sees the keys up to ``i + offset``."""
    return generate(b, [queries, keys], lambda i, j: j <= i + size_term(b, offset))


def window_mask(
    b: Builder,
    queries: Size,
    keys: Size,
    offset: Tensor | Size,
    left: int | None,
    right: int | None,
    last: Tensor | None = None,
) -> Tensor:
    """Query ``i`` stands at ``i + offset``, and sees that many keys to each side, or with None all
    on that side. The offset may be a tensor, with one for each batch. ``last`` has each batch's
    last key that is not padding."""

    def sees(batch: Term, _: Term, i: Term, j: Term) -> Term:
        start = offset.at(batch).cast(INDEX) if isinstance(offset, Tensor) else size_term(b, offset)
        ahead = j - (i + start)
        sides = (-ahead, left), (ahead, right)
        tests = [far <= limit for far, limit in sides if limit is not None]
        if last:
            tests.append(j <= last.at(batch).cast(INDEX))
        return reduce(Term.__and__, tests)

    return generate(
        b, [offset.shape[0] if isinstance(offset, Tensor) else 1, 1, queries, keys], sees
    )


def length_mask(lengths: Tensor, keys: Size) -> Tensor:
    """Each batch sees its first keys."""
    require(lengths.rank == 1, "expected a length for each batch")
    shape = [lengths.shape[0], 1, 1, keys]
    return generate(lengths.b, shape, lambda n, _, i, j: j < lengths.at(n).cast(INDEX))


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Sequence[Tensor] = (),
    scale: float | None = None,
    softcap: float = 0,
) -> Tensor:
    """A mask of ``i1`` says what is seen, and any other is added to the scores. A row that sees
    nothing gives zeros. Several heads of the query may share one of the key and of the value."""
    b = query.b
    element = query.element
    depth = size_term(query.b, query.shape[-1])
    if min(query.rank, key.rank) > 2 and key.shape[-3] not in (1, query.shape[-3]):
        require(key.shape[-3] != 0, "there are no heads of keys")
        times = query.shape[-3] // key.shape[-3]
        key, value = repeat_each(key, -3, times), repeat_each(value, -3, times)
    query, key, value = map(widened, (query, key, value))

    def score(product: Term, *given: Term) -> Term:
        x = product * (depth.cast(product.type).math("rsqrt") if scale is None else scale)
        x = (x / softcap).math("tanh") * softcap if softcap else x
        for mask in given:
            x = mask.select(x, -math.inf) if mask.type is I1 else x + mask.cast(x.type)
        return x

    products = matmul(query, key.moveaxis(-1, -2))
    reads = [broadcast_map(x, products.shape) for x in (products, *masks)]
    (scores,) = structured(b, reads, products.shape, score)
    peak = reduce_axes(scores, [-1], Term.max, float(np.finfo(scores.element.dtype).min))
    weights = apply(lambda x, most: (x - most).math("exp"), scores, peak)
    total = sum_of(weights, [-1])
    return apply(
        lambda x, s: s.equals(0).select(s, x / s).cast(element), matmul(weights, value), total
    )


def from_key(
    first: Size, key: Tensor, value: Tensor, masks: Sequence[Tensor]
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Without the keys well before ``first``, which no query sees. A growing cache is stored in
    tiles, and can be read in place from the start of one."""
    start = index.maximum(first, 0) // GROWTH_TILE * GROWTH_TILE
    count = key.shape[-2] - start
    cut = [mask.slice(-1, start, count) for mask in masks]
    return key.slice(-2, start, count), value.slice(-2, start, count), cut


def causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int | None = None,
    scale: float | None = None,
    softcap: float = 0,
) -> Tensor:
    """The queries stand at the last positions of the keys. Each sees its own key and those before
    it, or the last ``window`` of them. Keys well before the first query's window are not read."""
    require(window is None or window > 0, "a window must hold at least one key")
    queries, keys = query.shape[-2], key.shape[-2]
    left = None if window is None else window - 1
    masks = [window_mask(query.b, queries, keys, keys - queries, left, 0)]
    if left is not None:
        key, value, masks = from_key(keys - queries - left, key, value, masks)
    return attention(query, key, value, masks, scale, softcap)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turn pairs of the last axis by angles, which may cover only the start of that axis."""
    half, depth = cos.shape[-1], x.shape[-1]
    pairs, axis = ((half, 2), -1) if interleaved else ((2, half), -2)
    paired = x.slice(-1, 0, 2 * half).reshape(x.resized(-1, *pairs))

    def formula(own: Term, other: Term, cos: Term, sin: Term) -> Term:
        is_first = loop_index(x.b, paired.axis(axis)).equals(0)
        return own * cos + is_first.select(-other, other) * sin

    turned = apply(
        in_wide_type(formula), paired, flip(paired, axis), cos.unsqueeze(axis), sin.unsqueeze(axis)
    )
    return concatenate(
        [turned.reshape(x.resized(-1, 2 * half)), x.slice(-1, 2 * half, depth - 2 * half)], -1
    )
