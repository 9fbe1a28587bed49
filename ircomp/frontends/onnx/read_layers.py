"""Softmax, normalizations and recurrent layers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

from ircomp import lib
from ircomp.errors import OUT_OF_RANGE
from ircomp.frontends.onnx.files import element_type
from ircomp.frontends.onnx.read_elementwise import ACTIVATIONS
from ircomp.frontends.onnx.read_windows import lp_norms
from ircomp.frontends.onnx.readers import (
    READERS,
    Node,
    Reader,
    choice,
    microsoft,
    reads,
    require_rank,
    rows_of,
)
from ircomp.frontends.onnx.survey import parameters_of
from ircomp.frontends.onnx.validity import check_call
from ircomp.ir import I32, INDEX, index
from ircomp.lib import recurrent
from ircomp.lib.tensor import Formula, Tensor
from ircomp.ops import build
from ircomp.ops.builder import require


def _hardmax(x: Tensor, axis: int) -> Tensor:
    if 0 in x.shape:
        return x
    best = lib.arg_extreme(x, axis, largest=True).broadcast_to(x.shape)
    return lib.apply(
        lambda i: i.cast(INDEX).equals(lib.loop_index(x.b, x.axis(axis))).cast(x.element), best
    )


def along_axis(
    function: Callable[[Tensor, int], Tensor], x: Tensor, axis: int, opset: int
) -> Tensor:
    """Before opset 13, the axis stands for all from it on."""
    if opset >= 13 or x.axis(axis) == x.rank - 1:
        return function(x, axis)
    rows = x.reshape([*x.shape[:axis], index.product(x.shape[axis:])])
    return function(rows, -1).reshape(x.shape)


READERS["Softmax"] = lambda x, *, axis, node: along_axis(lib.softmax, x, axis, node.opset)
READERS["LogSoftmax"] = lambda x, *, axis, node: along_axis(lib.log_softmax, x, axis, node.opset)
READERS["Hardmax"] = lambda x, *, axis, node: along_axis(_hardmax, x, axis, node.opset)


@reads("BatchNormalization")
def batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *,
    epsilon: float, momentum: float, training_mode: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    if not training_mode:
        return (lib.batch_norm(x, mean, variance, scale, bias, epsilon),)
    axes = [0, *range(2, x.rank)]
    found = [s.reshape(mean.shape) for s in lib.statistics(x, axes) if s]
    running = (
        (old.to(new.element) * momentum + new * (1 - momentum)).to(old.element)
        for old, new in zip((mean, variance), found)
    )
    return lib.batch_norm(x, found[0], found[1], scale, bias, epsilon), *running


@reads("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    x = x.reshape(x.resized(1, index.product(scale.shape)))
    return lib.group_norm(x, x.shape[1], scale, bias, epsilon)


@reads("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, node: Node, num_groups: int, epsilon: float
) -> Tensor:
    if node.opset < 21:  # Then there was a scale for each group.
        scale, bias = (lib.repeat_each(v, 0, x.shape[1] // num_groups) for v in (scale, bias))
    x = x.reshape(x.resized(1, index.product(scale.shape)))
    return lib.group_norm(x, num_groups, scale, bias, epsilon)


@reads("LayerNormalization")
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *,
    axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1,
) -> tuple[Tensor, ...]:  # fmt: skip
    y, *statistics = lib.layer_norm(x, range(x.axis(axis), x.rank), scale, bias, epsilon)
    return y, *(s.to(*element_type(stash_type)) for s in statistics)


@reads("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, ...]:
    axes = range(x.axis(axis), x.rank)
    y, _, inverse = lib.layer_norm(x, axes, scale, None, epsilon, centred=False)
    return y.to(scale.element), inverse.to(*element_type(stash_type))


@reads(microsoft("SkipLayerNormalization"))
def skip_layer_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, beta: Tensor | None = None, bias: Tensor | None = None,
    *, epsilon: float = 1e-12, centred: bool = True,
) -> tuple[Tensor, ...]:  # fmt: skip
    total = reduce(operator.add, (lib.widened(term) for term in (x, skip, bias) if term))
    y, *statistics = lib.layer_norm(total, [-1], gamma, beta, epsilon, centred)
    return y.to(x.element), *statistics, total.to(x.element)


@reads(microsoft("SkipSimplifiedLayerNormalization"))
def skip_rms_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    return skip_layer_norm(x, skip, gamma, None, bias, epsilon=epsilon, centred=False)


@reads(microsoft("EmbedLayerNormalization"))
def embed_and_normalize(
    words: Tensor, segments: Tensor | None, by_word: Tensor, by_position: Tensor,
    by_segment: Tensor | None, gamma: Tensor, beta: Tensor, mask: Tensor | None = None,
    positions: Tensor | None = None, *, epsilon: float = 1e-12, mask_index_type: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    require_rank(words, "input_ids", 2)
    batch, length = words.shape
    positions = positions or lib.generate(words.b, [length], lambda i: i.cast(I32))
    lookups = (by_word, words), (by_position, positions), (by_segment, segments)
    rows = (lib.widened(rows_of(table, ids)) for table, ids in lookups if table and ids)
    total = reduce(operator.add, rows)
    lengths = lib.full(words.b, [batch], I32, 0)
    if mask:
        lengths = lib.sum_of(lib.apply(lambda m: m.equals(1).cast(I32), mask), [1], keep=False)
    y = lib.layer_norm(total, [-1], gamma, beta, epsilon)[0]
    return y.to(by_word.element), lengths, total.to(by_word.element)


@reads("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int, p: int) -> Tensor:
    norms = lp_norms(x, p, lambda terms: lib.sum_of(terms, [axis]))
    return lib.apply(
        lambda v, n: n.equals(0).select(n, v.cast(n.type) / n).cast(x.element), x, norms
    )


# Recurrent layers

_DEFAULT_GATES = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
GATE_FUNCTIONS: dict[str, Formula] = {
    **{name.lower(): formula for name, formula in ACTIVATIONS.items()},
    "tanh": recurrent.tanh,
    "affine": lambda x, *, alpha=1.0, beta=0.0: x * alpha + beta,
    "scaledtanh": lambda x, *, alpha, beta: (x * beta).math("tanh") * alpha,
}


def _gate_functions(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Formula]:
    """Each function that has an alpha or a beta takes the next of those that are given."""
    left = {"alpha": list(alphas), "beta": list(betas)}
    functions = list[Formula]()
    for name in names:
        formula = choice(GATE_FUNCTIONS, name.lower())
        taken = {
            key: rest.pop(0) for key, rest in left.items() if rest and key in parameters_of(formula)
        }
        check_call(formula, [], {"x": None, **taken})
        functions.append(partial(formula, **taken))
    return functions


def recurrent_reader(
    kind: str, product: Callable[[bool, int], Callable[[Tensor], Tensor]] | None = None
) -> Reader:
    """``product`` gives what multiplies an LSTM's state, or else its input, by the weights of a
    direction, where that is no plain matmul."""
    default_functions = _DEFAULT_GATES[kind]

    def read(
        x: Tensor, w: Tensor, r: Tensor, bias: Tensor | None = None, lengths: Tensor | None = None,
        h: Tensor | None = None, c: Tensor | None = None, peepholes: Tensor | None = None, *,
        direction: str, hidden_size: int = 0, layout: int = 0, clip: float | None = None,
        activations: Sequence[str] = (), activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (), input_forget: int = 0, linear_before_reset: int = 0,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        ways = choice(
            {"forward": [False], "reverse": [True], "bidirectional": [False, True]}, direction
        )
        names = activations or [*default_functions] * len(ways)
        each = len(default_functions)
        functions = _gate_functions(names, activation_alpha, activation_beta)
        require(len(functions) >= each * len(ways), f"expected {each * len(ways)} activations")
        require(x.rank == w.rank == r.rank == 3, "its input and weights must have rank 3")
        for weights in (w, r):
            build.assert_equal(
                x.b, weights.shape[0], len(ways), "expected weights for each direction"
            )
        steps = lib.widened(x.moveaxis(layout, 0))
        size = r.shape[2]
        runs = []
        if lengths:
            lengths = lib.checked_between(lengths, 0, steps.shape[0], f"a length {OUT_OF_RANGE}")
        for way, reverse in enumerate(ways):

            def own(t: Tensor, axis: int = 0, way: int = way) -> Tensor:
                return lib.widened(t.slice(axis, way, 1).reshape(t.without(axis)))

            f = functions[way * each :][:each]
            f[:2] = [_clipped(formula, clip) for formula in f[:2]]
            zeros = lib.full(x.b, [2 * r.shape[1]], steps.element, 0)
            outer, inner = lib.chunks(own(bias) if bias else zeros, 0, 2)
            if kind == "LSTM":
                cell = recurrent.lstm_cell(
                    product(True, way) if product else own(r),
                    "iofc",
                    f,
                    peepholes and own(peepholes),
                    bool(input_forget),
                )
            elif kind == "GRU":
                cell = recurrent.gru_cell(own(r), inner, "zrh", bool(linear_before_reset), *f)
            else:
                cell = recurrent.rnn_cell(own(r), *f)
            offsets = outer if kind == "GRU" else outer + inner
            if product:
                projected = product(False, way)(steps) + offsets
            else:
                projected = lib.linear(steps, own(w), offsets)
            shape = [steps.shape[1], size]
            states = [
                own(s, layout).reshape(shape) if s else lib.full(x.b, shape, steps.element, 0)
                for s in ((h, c) if kind == "LSTM" else (h,))
            ]
            runs.append(recurrent.recur(cell, projected, states, reverse, lengths))
        outputs, *last = zip(*runs)
        if lengths:
            last = [tuple(_zero_if_empty(state, lengths) for state in states) for states in last]
        y = lib.stack(outputs, 1).moveaxis(2, 0 if layout else 2)
        return tuple(t.to(x.element) for t in (y, *(lib.stack(s, layout) for s in last)))

    return read


def _zero_if_empty(state: Tensor, lengths: Tensor) -> Tensor:
    """In ONNX Runtime an empty sequence ends with zeros, whatever its first state is."""
    return lib.apply(lambda n, s: (n > 0).select(s, 0), lengths.along(0, state), state)


def _clipped(formula: Formula, limit: float | None) -> Formula:
    return formula if limit is None else lambda x: formula(x.clamp(-limit, limit))


READERS.update({kind: recurrent_reader(kind) for kind in _DEFAULT_GATES})
