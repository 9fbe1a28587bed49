"""ONNX Runtime's own ops for attention and rotary embeddings, as its CPU kernels compute them."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp import lib
from ircomp.frontends.onnx.read_attention import appended, rotary_embedding, rotated
from ircomp.frontends.onnx.readers import known, microsoft, reads, require_rank, size
from ircomp.ir import F32, I64, INDEX, Size, index
from ircomp.lib.folding import size_of
from ircomp.lib.formula import Term
from ircomp.lib.heads import from_key, length_mask, window_mask
from ircomp.lib.indexing import append_runs, put_runs
from ircomp.lib.tensor import Tensor
from ircomp.ops import build
from ircomp.ops.builder import Builder, require


def _counting_from(starts: Tensor, count: Size) -> Tensor:
    return lib.generate(
        starts.b, [starts.shape[0], count], lambda n, i: starts.at(n).cast(I64) + i.cast(I64)
    )


def _in_rows(table: Tensor, width: int) -> Tensor:
    """A wider table is not cut: its elements are taken as rows of this width."""
    if table.shape[1] == width:
        return table
    count = index.product(table.shape)
    return (
        table.reshape([count]).slice(0, 0, count // width * width).reshape([count // width, width])
    )


@reads(microsoft("RotaryEmbedding"))
def runtime_rotary_embedding(
    x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, *, interleaved: int = 0,
    rotary_embedding_dim: int = 0, num_heads: int = 0, scale: float = 1,
    is_packed_batching: int = 0,
) -> Tensor:  # fmt: skip
    require(scale == 1 and not is_packed_batching, "a scale and packed batches are not supported")
    require_rank(x, "input", 3, 4)
    require(cos.rank == sin.rank == 2 and cos.shape[1] != 0, "its caches must be tables of rank 2")
    if positions.rank < 2:
        positions = _counting_from(positions.reshape([1]), x.shape[-2])
    if x.rank == 3 and not num_heads:
        (num_heads,) = known([x.shape[2] // (2 * cos.shape[1])], "number of heads")
    if rotary_embedding_dim > 1:
        cos, sin = (_in_rows(table, rotary_embedding_dim // 2) for table in (cos, sin))
    return rotary_embedding(
        x, cos, sin, positions,
        interleaved=interleaved, rotary_embedding_dim=rotary_embedding_dim, num_heads=num_heads,
    )  # fmt: skip


def _unpadded(padding: Tensor, batch: Size, keys: Size) -> Tensor:
    """Which keys are seen. A list starts with each batch's length. If it has two numbers for each
    batch, the starts follow. If it has three and two more, the rest is for packed batches."""
    require_rank(padding, "mask", 1, 2, 3, 4)
    if padding.rank > 1:
        return lib.apply(lambda m: m > 0, padding).unsqueeze(*range(1, 5 - padding.rank))
    if padding.shape[0] == batch:
        return length_mask(padding, keys)
    count, each = (lib.size_term(padding.b, n) for n in (padding.shape[0], batch))
    has_starts = count.equals(each * 2)
    is_known = count.equals(each) | has_starts | count.equals(each * 3 + 2)
    lib.check_that(is_known, "expected a length for each batch")

    def sees(n: Term, _: Term, i: Term, j: Term) -> Term:
        start = has_starts.select(padding.at(n + each), 0)
        return (j >= start.cast(INDEX)) & (j < padding.at(n).cast(INDEX))

    return lib.generate(padding.b, [batch, 1, 1, keys], sees)


def _unidirectional(b: Builder, queries: Size, keys: Size, earlier: Size) -> Tensor:
    """Where there are more new keys than queries, the last query still sees them all."""
    if keys - earlier == queries:
        return window_mask(b, queries, keys, earlier, None, 0)

    def sees(i: Term, j: Term) -> Term:
        is_last = i.equals(lib.size_term(b, queries - 1))
        return j <= is_last.select(lib.size_term(b, keys), i + lib.size_term(b, earlier))

    return lib.generate(b, [queries, keys], sees)


@reads(microsoft("MultiHeadAttention"))
def multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None,
    padding: Tensor | None = None, added: Tensor | None = None, past_key: Tensor | None = None,
    past_value: Tensor | None = None, *, num_heads: int, scale: float = 0,
    mask_filter_value: float = -10000, unidirectional: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    require_rank(query, "query", 3)
    require_rank(key, "key", 3, 4)
    require_rank(value, "value", key.rank)
    b = query.b
    parts = []
    depth = query.shape[2]
    element = query.element
    for number, x in enumerate((query, key, value)):
        if x.rank == 3:  # Keys and values that are split into heads have their bias already.
            if bias:
                x = lib.widened(x) + lib.widened(bias.slice(0, number * depth, x.shape[2]))
            x = lib.split_heads(x, num_heads)
        parts.append(x)
    query, key, value = parts
    if past_key and past_value:  # They are attended to as the cache holds them.
        key, value = key.to(past_key.element), value.to(past_value.element)
    key, value = appended(past_key, key), appended(past_value, value)
    queries = query.shape[2]
    keys = key.shape[2]
    masks = [added] if added else []
    if padding:
        zero = Term(b, build.constant(b, F32, 0))
        seen = _unpadded(padding, query.shape[0], keys)
        masks.append(lib.apply(lambda is_seen: is_seen.select(zero, mask_filter_value), seen))
    if unidirectional:
        masks.append(_unidirectional(b, queries, keys, past_key.shape[2] if past_key else 0))
    y = lib.join_heads(lib.attention(query, key, value, masks, scale or None))
    return y.to(element), key.to(element), value.to(element)


def keys_and_values(past: Tensor | None) -> list[Tensor]:
    """Some ops stack both in one tensor."""
    return [half.reshape(half.shape[1:]) for half in lib.chunks(past, 0, 2)] if past else []


@reads(microsoft("Attention"), do_rotary=0, past_present_share_buffer=0)
def projected_attention(
    x: Tensor, weights: Tensor, bias: Tensor | None = None, padding: Tensor | None = None,
    past: Tensor | None = None, added: Tensor | None = None, *, num_heads: int, scale: float = 0,
    mask_filter_value: float = -10000, unidirectional: int = 0,
    qkv_hidden_sizes: Sequence[int] = (), rotary_embedding_dim: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    """``rotary_embedding_dim`` means nothing without ``do_rotary``."""
    require(len(qkv_hidden_sizes) in (0, 3), "expected three hidden sizes")
    parts = (
        lib.split(weights, 1, qkv_hidden_sizes) if qkv_hidden_sizes else lib.chunks(weights, 1, 3)
    )
    query, key, value = (lib.matmul(x, part, rounds=False) for part in parts)
    found = multi_head_attention(
        query, key, value, bias, padding, added, *keys_and_values(past), num_heads=num_heads,
        scale=scale, mask_filter_value=mask_filter_value, unidirectional=unidirectional,
    )  # fmt: skip
    y, *present = (result.to(x.element) for result in found)
    return (y,) if qkv_hidden_sizes[1:2] != qkv_hidden_sizes[2:] else (y, lib.stack(present))


def _prompt_positions(positions: Tensor, is_prompt: Term, batch: Size, count: Size) -> Tensor:
    """A first prompt counts from the first of all positions, whatever the others are."""
    require_rank(positions, "position_ids", 2)

    def position(given: Term) -> Term:
        counted = positions.at(0, 0) + lib.loop_index(positions.b, 1).cast(given.type)
        return is_prompt.select(counted, given)

    return lib.apply(position, positions.broadcast_to([batch, count]))


def _cached(past: Tensor, new: Tensor, starts: Tensor, room: Size) -> Tensor:
    if isinstance(past.shape[2], int):
        return put_runs(lib.pad_axis(past, 2, 0, room - past.shape[2]), new, starts, 2)
    return append_runs(past, new, starts, 2, room)


@reads(
    microsoft("GroupQueryAttention"),
    qk_output=0, k_quant_type=b"NONE", v_quant_type=b"NONE", kv_cache_bit_width=0,
    sliding_window_cache=0,
)  # fmt: skip
def group_query_attention(
    query: Tensor, key: Tensor | None, value: Tensor | None, past_key: Tensor | None,
    past_value: Tensor | None, last_places: Tensor, total_length: Tensor, cos: Tensor | None = None,
    sin: Tensor | None = None, positions: Tensor | None = None, added: Tensor | None = None, *,
    num_heads: int, kv_num_heads: int, scale: float = 0, softcap: float = 0, do_rotary: int = 0,
    rotary_interleaved: int = 0, local_window_size: int = -1, smooth_softmax: int = 0,
    causal: int = 1, qk_norm_epsilon: float = 0, q_norm_epsilon: float = 0,
    k_norm_epsilon: float = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The past may be a buffer with room to spare, and each batch has a length of its own. The
    epsilons are for inputs that are refused."""
    require(smooth_softmax != 1, "a smooth softmax is not supported")
    require(causal or local_window_size < 0, "a local window must be causal")
    require(not do_rotary or (cos and sin), "do_rotary needs the caches of cosines and sines")
    require_rank(query, "query", 3)
    b = query.b
    batch, count, _ = query.shape
    total = lib.as_extent(query.b, size(total_length))
    if key and value:
        query = lib.split_heads(query, num_heads)
        key, value = lib.split_heads(key, kv_num_heads), lib.split_heads(value, kv_num_heads)
    else:
        heads = [num_heads, kv_num_heads, kv_num_heads]
        query, key, value = lib.split(lib.split_heads(query, sum(heads)), 1, heads)
    # A layer that shares another's cache brings no keys of its own.
    new, asked = lib.size_term(b, key.shape[2]), lib.size_term(b, count)
    lib.check_that(new.equals(asked) | new.equals(0), "expected a key for each query, or none")

    is_prompt = lib.size_term(b, total).equals(asked)
    last_places = last_places.reshape([batch])
    starts = lib.apply(
        lambda n: (~is_prompt).select(n.cast(I64) + 1 - asked.cast(I64), 0), last_places
    )
    element, query = query.element, lib.widened(query)
    if do_rotary and cos and sin:
        positions = (
            _prompt_positions(positions, is_prompt, batch, count)
            if positions
            else _counting_from(starts, count)
        )
        query = rotated(query, cos, sin, positions, rotary_interleaved)
        key = rotated(key, cos, sin, positions.slice(1, 0, key.shape[2]), rotary_interleaved)

    past_key, past_value = past_key or key.slice(2, 0, 0), past_value or value.slice(2, 0, 0)
    require(past_key.rank == past_value.rank == 4, "the pasts must have rank 4")
    build.assert_equal(b, past_key.shape[2], past_value.shape[2], "the pasts differ in length")
    earlier = past_key.shape[2]
    past_value = past_value.reshape(past_value.resized(2, earlier))
    room = earlier + index.maximum(total - earlier, 0)
    places = (
        starts
        if key.shape[2] == count
        else lib.apply(lambda n: n + (asked - new).cast(I64), starts)
    )
    key, value = _cached(past_key, key, places, room), _cached(past_value, value, places, room)
    # As state a dynamic past may grow, and is then stored for the products that read all of it.
    read = room
    if isinstance(earlier, int):
        read = total
        last = lib.maximum_of(last_places, [0], keep=False).at().cast(INDEX)
        lib.check_that(last < lib.size_term(b, total), "a sequence exceeds total_sequence_length")

    left = local_window_size - 1 if local_window_size >= 0 else None
    masks = [window_mask(b, count, read, starts, left, 0 if causal else None, last_places)]
    if added:
        masks.append(lib.pad_axis(added.slice(3, 0, total), 3, 0, read - total))
    keys, values = key.slice(2, 0, read), value.slice(2, 0, read)
    if isinstance(earlier, int):  # Spare room may hold anything, and a weight of 0 keeps a NaN.
        filled = window_mask(b, 1, read, last_places, None, 0).moveaxis(-1, -2)
        values = lib.apply(lambda x, is_filled: is_filled.select(x, 0), values, filled)
    if left is not None:
        earliest = size_of(lib.minimum_of(starts, [0], keep=False).at())
        keys, values, masks = from_key(index.minimum(earliest - left, read), keys, values, masks)
    y = lib.attention(query, keys, values, masks, scale or None, max(softcap, 0))
    return lib.join_heads(y).to(element), key, value
