"""The standard ops for attention and rotary embeddings."""

from __future__ import annotations

import math
from typing import Any

from onnx import TensorProto

from ircomp import lib
from ircomp.frontends.onnx.readers import Node, reads, require_rank, rows_of
from ircomp.ir import I1, I64, Size
from ircomp.lib.heads import length_mask, window_mask
from ircomp.lib.tensor import Tensor


def appended(past: Tensor | None, new: Tensor) -> Tensor:
    return lib.concatenate([past, new], 2) if past else new


@reads("Attention")
def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None,
    past_key: Tensor | None = None, past_value: Tensor | None = None, lengths: Tensor | None = None,
    *, node: Node, is_causal: int, softcap: float, scale: float | None = None, q_num_heads: int = 0,
    kv_num_heads: int = 0, left_window_size: int = -1, right_window_size: int = -1,
    qk_matmul_output_mode: int = 0, softmax_precision: int = 0,
) -> Any:  # fmt: skip
    if node.wants(3) or softmax_precision == TensorProto.DOUBLE:
        return NotImplemented
    require_rank(query, "Q", 3, 4)
    require_rank(key, "K", query.rank)
    require_rank(value, "V", query.rank)
    is_joined = query.rank == 3
    if is_joined:
        query = lib.split_heads(query, q_num_heads)
        key, value = lib.split_heads(key, kv_num_heads), lib.split_heads(value, kv_num_heads)
    key, value = appended(past_key, key), appended(past_value, value)
    queries = query.shape[2]
    keys = key.shape[2]
    masks = []
    if mask:  # One that is too short hides the rest.
        require_rank(mask, "attn_mask", 1, 2, 3, 4)
        missing = [*[0] * (mask.rank - 1), keys - mask.shape[-1]]
        masks.append(
            lib.pad(mask, [0] * mask.rank, missing, 0 if mask.element is I1 else -math.inf)
        )
    if lengths:
        masks.append(length_mask(lengths, keys))
    right = 0 if is_causal else right_window_size
    if max(left_window_size, right) >= 0:
        offset: Tensor | Size = past_key.shape[2] if past_key else 0
        if lengths and not past_key:
            offset = lib.apply(lambda n: n - lib.size_term(node.b, queries).cast(I64), lengths)
        before, after = (n if n >= 0 else None for n in (left_window_size, right))
        masks.append(window_mask(node.b, queries, keys, offset, before, after))
    y = lib.attention(query, key, value, masks, scale, softcap)
    return lib.join_heads(y) if is_joined else y, key, value


def rotated(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: int
) -> Tensor:
    """``x`` has heads before positions. The tables have a row for each position."""
    if positions:
        cos, sin = rows_of(cos, positions), rows_of(sin, positions)
    return lib.rotate(x, cos.unsqueeze(1), sin.unsqueeze(1), bool(interleaved))


@reads("RotaryEmbedding")
def rotary_embedding(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None, *,
    interleaved: int = 0, rotary_embedding_dim: int = 0, num_heads: int = 0,
) -> Tensor:  # fmt: skip
    heads = x if x.rank == 4 else lib.split_heads(x, num_heads)
    require_rank(cos, "cos_cache", 2 if positions else 3)
    half = rotary_embedding_dim // 2 or cos.shape[-1]
    y = rotated(heads, cos.slice(-1, 0, half), sin.slice(-1, 0, half), positions, interleaved)
    return y if x.rank == 4 else lib.join_heads(y)
