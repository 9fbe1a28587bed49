"""Softmax, attention, normalizations and recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ircomp import lib
from ircomp.frontends.torch.readers import READERS, reads, with_axis
from ircomp.ir import Size
from ircomp.lib import Tensor, activations, recurrent
from ircomp.lib.normalization import inverse_deviation
from ircomp.ops.builder import require

READERS["_softmax"] = lambda x, axis, _: lib.softmax(with_axis(x), axis)
READERS["_log_softmax"] = lambda x, axis, _: lib.log_softmax(with_axis(x), axis)

_TRAINING = "dropout is not supported here: call model.eval() first"


@reads("scaled_dot_product_attention")
def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, is_causal: bool,
    *, scale: float | None, enable_gqa: bool,
) -> Tensor:  # fmt: skip
    require(not dropout, _TRAINING)
    if not enable_gqa:  # The query may be the one that is broadcast.
        batch = lib.broadcast_shape(query.b, query.shape[:-2], key.shape[:-2])
        query = query.broadcast_to([*batch, *query.shape[-2:]])
    masks = [mask] if mask else []
    masks += [lib.causal_mask(query.b, query.shape[-2], key.shape[-2])] if is_causal else []
    return lib.attention(query, key, value, masks, scale)


@reads("native_layer_norm")
def layer_norm(
    x: Tensor, shape: Sequence[Size], scale: Tensor | None, bias: Tensor | None, epsilon: float
) -> list[Tensor]:
    return lib.layer_norm(x, range(-len(shape), 0), scale, bias, epsilon)


@reads("rms_norm")
def rms_norm(
    x: Tensor, shape: Sequence[Size], scale: Tensor | None, epsilon: float | None
) -> Tensor:
    if epsilon is None:
        epsilon = float(np.finfo(lib.widened(x).element.dtype).eps)
    return lib.layer_norm(x, range(-len(shape), 0), scale, None, epsilon, centred=False)[0]


@reads("native_group_norm")
def group_norm(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, _batch: Any, _channels: Any, _area: Any,
    groups: int, epsilon: float,
) -> list[Tensor]:  # fmt: skip
    batch, rest = x.shape[0], x.shape[1] // groups
    mean, variance = lib.statistics(x.reshape(x.resized(1, groups, rest)), range(2, x.rank + 1))
    found = (s.reshape([batch, groups]) for s in (mean, inverse_deviation(variance, epsilon)) if s)
    return [lib.group_norm(x, groups, scale, bias, epsilon), *found]


@reads("_native_batch_norm_legit_no_training")
def batch_norm(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor,
    _momentum: Any, epsilon: float,
) -> list[Tensor]:  # fmt: skip
    """Outside training, the batch's own statistics are empty."""
    return [lib.batch_norm(x, mean, variance, scale, bias, epsilon), x.zeros([0]), x.zeros([0])]


def _cell(kind: str, weights: Tensor, bias: Tensor, projection: Tensor | None) -> recurrent.Cell:
    if kind == "gru":
        return recurrent.gru_cell(weights, bias, "rzh", resets_product=True)
    if kind != "lstm":
        return recurrent.rnn_cell(
            weights, activations.relu if kind == "rnn_relu" else recurrent.tanh
        )
    plain = recurrent.lstm_cell(weights, "ifco")
    if projection is None:
        return plain

    def projected(*inputs: Tensor) -> list[Tensor]:
        h, c = plain(*inputs)
        return [lib.linear(h, projection), c]

    return projected


def _recurrent(
    kind: str, x: Tensor, first: Tensor | Sequence[Tensor], parameters: Sequence[Tensor],
    has_biases: bool, layers: int, dropout: float, trains: bool, is_bidirectional: bool,
    is_batch_first: bool,
) -> list[Tensor]:  # fmt: skip
    """Each layer and direction has two weights, then two biases and a projection if any."""
    require(not (dropout and trains), _TRAINING)
    ways = [False, True] if is_bidirectional else [False]
    states = [first] if isinstance(first, Tensor) else first
    each = len(parameters) // (layers * len(ways))
    last = list[list[Tensor]]()
    steps = lib.widened(x.moveaxis(1, 0) if is_batch_first else x)
    for _ in range(layers):
        outputs = []
        for reverse in ways:
            number = len(last)
            w, r, *rest = map(lib.widened, parameters[number * each :][:each])
            outer, inner = (
                rest[:2] if has_biases else [lib.full(x.b, w.shape[:1], w.element, 0)] * 2
            )
            cell = _cell(kind, r, inner, rest[-1] if len(rest) % 2 else None)
            projected = lib.linear(steps, w, outer if kind == "gru" else outer + inner)
            own = [lib.widened(s.slice(0, number, 1).reshape(s.shape[1:])) for s in states]
            output, *final = recurrent.recur(cell, projected, own, reverse)
            outputs.append(output)
            last.append(final)
        steps = lib.concatenate(outputs, 2)
    return [steps.moveaxis(0, 1) if is_batch_first else steps, *map(lib.stack, zip(*last))]


for _kind in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    READERS[f"{_kind}.input"] = partial(_recurrent, _kind)
