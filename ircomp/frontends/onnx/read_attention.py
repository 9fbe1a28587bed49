"""Attention and rotary embeddings: the standard ops, and ONNX Runtime's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from ircomp import lib
from ircomp.frontends.onnx.readers import Node, known, microsoft, reads, size
from ircomp.ir import F32, I1, I64, INDEX, Size, index
from ircomp.lib.formula import Term
from ircomp.lib.indexing import append_runs, put_runs
from ircomp.lib.tensor import Tensor
from ircomp.ops import build
from ircomp.ops.builder import Builder, require


def _window_mask(
    b: Builder, queries: Size, keys: Size, offset: Tensor | Size, left: int, right: int
) -> Tensor:
    """Query ``i`` stands at ``i + offset``, and sees that many keys to each side, or with -1 all.
    The offset may be a tensor, with one for each batch."""

    def sees(batch: Term, _: Term, i: Term, j: Term) -> Term:
        start = (
            offset.at(batch).cast(INDEX) if isinstance(offset, Tensor) else lib.size_term(b, offset)
        )
        ahead = j - (i + start)
        tests = [
            distance <= limit for distance, limit in ((-ahead, left), (ahead, right)) if limit >= 0
        ]
        return reduce(Term.__and__, tests)

    return lib.generate(
        b, [offset.shape[0] if isinstance(offset, Tensor) else 1, 1, queries, keys], sees
    )


def _length_mask(lengths: Tensor, keys: Size) -> Tensor:
    shape = [lengths.shape[0], 1, 1, keys]
    return lib.generate(lengths.b, shape, lambda n, _, i, j: j < lengths.at(n).cast(INDEX))


def _appended(past: Tensor | None, new: Tensor) -> Tensor:
    return lib.concatenate([past, new], 2) if past else new


@reads("Attention")
def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None,
    past_key: Tensor | None = None, past_value: Tensor | None = None, lengths: Tensor | None = None,
    *, node: Node, is_causal: int, softcap: float, scale: float | None = None, q_num_heads: int = 0,
    kv_num_heads: int = 0, left_window_size: int = -1, right_window_size: int = -1,
) -> Any:  # fmt: skip
    if node.wants(3):
        return NotImplemented
    is_joined = query.rank == 3
    if is_joined:
        query = lib.split_heads(query, q_num_heads)
        key, value = lib.split_heads(key, kv_num_heads), lib.split_heads(value, kv_num_heads)
    key, value = _appended(past_key, key), _appended(past_value, value)
    queries, keys, masks = query.shape[2], key.shape[2], []
    if mask:  # One that is too short hides the rest.
        missing = [*[0] * (mask.rank - 1), keys - mask.shape[-1]]
        masks.append(
            lib.pad(mask, [0] * mask.rank, missing, 0 if mask.element is I1 else -math.inf)
        )
    if lengths:
        masks.append(_length_mask(lengths, keys))
    right = 0 if is_causal else right_window_size
    if max(left_window_size, right) >= 0:
        offset: Tensor | Size = past_key.shape[2] if past_key else 0
        if lengths and not past_key:
            offset = lib.apply(lambda n: n - lib.size_term(node.b, queries).cast(I64), lengths)
        masks.append(_window_mask(node.b, queries, keys, offset, left_window_size, right))
    y = lib.attention(query, key, value, masks, scale, softcap)
    return lib.join_heads(y) if is_joined else y, key, value


def _rotated(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: int
) -> Tensor:
    """``x`` has heads before positions. The tables have a row for each position."""
    if positions:
        cos, sin = lib.take(cos, positions, 0), lib.take(sin, positions, 0)
    return lib.rotate(x, cos.unsqueeze(1), sin.unsqueeze(1), bool(interleaved))


@reads("RotaryEmbedding")
def rotary_embedding(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None, *,
    interleaved: int = 0, rotary_embedding_dim: int = 0, num_heads: int = 0,
) -> Tensor:  # fmt: skip
    heads = x if x.rank == 4 else lib.split_heads(x, num_heads)
    half = rotary_embedding_dim // 2 or cos.shape[-1]
    y = _rotated(heads, cos.slice(-1, 0, half), sin.slice(-1, 0, half), positions, interleaved)
    return y if x.rank == 4 else lib.join_heads(y)


def _counting_from(starts: Tensor, count: Size) -> Tensor:
    return lib.generate(
        starts.b, [starts.shape[0], count], lambda n, i: starts.at(n).cast(I64) + i.cast(I64)
    )


@reads(microsoft("RotaryEmbedding"))
def runtime_rotary_embedding(
    x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, *, interleaved: int = 0,
    rotary_embedding_dim: int = 0, num_heads: int = 0, scale: float = 1,
    is_packed_batching: int = 0,
) -> Tensor:  # fmt: skip
    require(scale == 1 and not is_packed_batching, "a scale and packed batches are not supported")
    if positions.rank < 2:
        positions = _counting_from(positions.reshape([1]), x.shape[-2])
    if x.rank == 3 and not num_heads:
        (num_heads,) = known([x.shape[2] // (2 * cos.shape[1])], "number of heads")
    return rotary_embedding(
        x, cos, sin, positions,
        interleaved=interleaved, rotary_embedding_dim=rotary_embedding_dim, num_heads=num_heads,
    )  # fmt: skip


@reads(microsoft("MultiHeadAttention"))
def multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None,
    padding: Tensor | None = None, added: Tensor | None = None, past_key: Tensor | None = None,
    past_value: Tensor | None = None, *, num_heads: int, scale: float = 0,
    mask_filter_value: float = -10000, unidirectional: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    b, parts, depth = query.b, [], query.shape[2]
    for number, x in enumerate((query, key, value)):
        if x.rank == 3:  # Keys and values that are split into heads have their bias already.
            x = lib.split_heads(
                x + bias.slice(0, number * depth, x.shape[2]) if bias else x, num_heads
            )
        parts.append(x)
    query, key, value = parts[0], _appended(past_key, parts[1]), _appended(past_value, parts[2])
    queries, keys, masks = query.shape[2], key.shape[2], [added] if added else []
    if padding:
        if padding.rank == 1:
            build.assert_equal(
                b, padding.shape[0], query.shape[0], "expected a length for each batch"
            )
        seen = (
            _length_mask(padding, keys)
            if padding.rank == 1
            else padding.to(I1).unsqueeze(*range(1, 5 - padding.rank))
        )
        masks.append(lib.apply(lambda is_seen: (~is_seen).cast(F32) * mask_filter_value, seen))
    if unidirectional:
        masks.append(_window_mask(b, queries, keys, past_key.shape[2] if past_key else 0, -1, 0))
    return lib.join_heads(lib.attention(query, key, value, masks, scale or None)), key, value


@reads(microsoft("Attention"))
def projected_attention(
    x: Tensor, weights: Tensor, bias: Tensor | None = None, padding: Tensor | None = None,
    past: Tensor | None = None, added: Tensor | None = None, *, num_heads: int, scale: float = 0,
    mask_filter_value: float = -10000, unidirectional: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
) -> tuple[Tensor, ...]:  # fmt: skip
    parts = (
        lib.split(weights, 1, qkv_hidden_sizes) if qkv_hidden_sizes else lib.chunks(weights, 1, 3)
    )
    query, key, value = (lib.matmul(x, part) for part in parts)
    earlier = [half.reshape(half.shape[1:]) for half in lib.chunks(past, 0, 2)] if past else []
    y, *present = multi_head_attention(
        query, key, value, bias, padding, added, *earlier, num_heads=num_heads, scale=scale,
        mask_filter_value=mask_filter_value, unidirectional=unidirectional,
    )  # fmt: skip
    return (y,) if qkv_hidden_sizes[1:2] != qkv_hidden_sizes[2:] else (y, lib.stack(present))


@reads(microsoft("GroupQueryAttention"))
def group_query_attention(
    query: Tensor, key: Tensor | None, value: Tensor | None, past_key: Tensor | None,
    past_value: Tensor | None, last_places: Tensor, total_length: Tensor, cos: Tensor | None = None,
    sin: Tensor | None = None, positions: Tensor | None = None, added: Tensor | None = None, *,
    num_heads: int, kv_num_heads: int, scale: float = 0, softcap: float = 0, do_rotary: int = 0,
    rotary_interleaved: int = 0, local_window_size: int = -1, smooth_softmax: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The past may be a buffer with room to spare, and each batch has a length of its own."""
    require(smooth_softmax != 1, "a smooth softmax is not supported")
    b, (batch, count, _), total = query.b, query.shape, lib.as_extent(query.b, size(total_length))
    if key and value:
        query = lib.split_heads(query, num_heads)
        key, value = lib.split_heads(key, kv_num_heads), lib.split_heads(value, kv_num_heads)
    else:
        heads = [num_heads, kv_num_heads, kv_num_heads]
        query, key, value = lib.split(lib.split_heads(query, sum(heads)), 1, heads)

    def start(last: Term) -> Term:
        is_prompt = lib.size_term(b, total).equals(lib.size_term(b, count))
        return (~is_prompt).select(last.cast(I64) + 1 - lib.size_term(b, count).cast(I64), 0)

    starts = lib.apply(start, last_places.reshape([batch]))
    if do_rotary and cos and sin:
        positions = positions or _counting_from(starts, count)
        query, key = (_rotated(x, cos, sin, positions, rotary_interleaved) for x in (query, key))

    past_key, past_value = past_key or key.slice(2, 0, 0), past_value or value.slice(2, 0, 0)
    build.assert_equal(b, past_key.shape[2], past_value.shape[2], "the pasts differ in length")
    room = past_key.shape[2] + index.maximum(total - past_key.shape[2], 0)
    if isinstance(past_key.shape[2], int):
        key, value = (
            put_runs(lib.pad_axis(past, 2, 0, room - past.shape[2]), new, starts, 2)
            for past, new in ((past_key, key), (past_value, value))
        )
        read = total
    else:  # As state this may grow, and is then stored for the products that read all of it.
        key, value = (
            append_runs(past.reshape(past.resized(2, past_key.shape[2])), new, starts, 2, room)
            for past, new in ((past_key, key), (past_value, value))
        )
        read = room
    left = local_window_size - 1 if local_window_size > 0 else -1
    masks = [
        _window_mask(b, count, read, starts, left, 0),
        *([lib.pad_axis(added.slice(3, 0, total), 3, 0, read - total)] if added else []),
    ]
    used = key.slice(2, 0, read), value.slice(2, 0, read)
    return lib.join_heads(lib.attention(query, *used, masks, scale or None, softcap)), key, value
