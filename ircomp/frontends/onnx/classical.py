"""What the readers of ``ai.onnx.ml`` share: lists in attributes, labels and post transforms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ircomp import lib
from ircomp.frontends.onnx.readers import Node, choice
from ircomp.frontends.onnx.strings import Strings
from ircomp.ir import F32, F64, I64, Array, ScalarType
from ircomp.lib.activations import sigmoid
from ircomp.lib.formula import Term
from ircomp.lib.tensor import Tensor
from ircomp.ops.builder import require

#: An attribute's elements.
Listed: TypeAlias = Sequence[Any] | Array

#: The parameter of Winitzki's approximation of the inverse error function.
_WINITZKI = 0.147
#: A score that is no larger counts as zero in ``SOFTMAX_ZERO``.
_NEARLY_ZERO = 1e-7


def ml(name: str) -> str:
    return f"ai.onnx.ml.{name}"


def data_of(given: Tensor | Listed | None) -> Array:
    """The elements of an attribute, as a list."""
    if isinstance(given, Tensor):
        assert given.data is not None
        return given.data.ravel()
    return np.asarray(() if given is None else given)


def table(node: Node, given: Listed, element: ScalarType = F32) -> Tensor:
    return lib.constant(node.b, np.ascontiguousarray(given, element.dtype), element)


def matrix(given: Listed, rows: int, name: str) -> Array:
    require(rows > 0 and len(given) % rows == 0, f"its '{name}' are not {rows} equal rows")
    return np.reshape(given, (rows, -1))


def rows_of_features(x: Tensor, keeps_doubles: bool = False) -> Tensor:
    """A list is one row."""
    require(x.rank in (1, 2), f"its input must have rank 1 or 2, not {x.rank}")
    x = x if keeps_doubles and x.element is F64 else x.to(F32)
    return x.unsqueeze(0) if x.rank == 1 else x


def integers_or_strings(node: Node, integers: Listed, strings: Sequence[str], what: str) -> Tensor:
    require(bool(len(integers)) != bool(strings), f"expected {what} of integers or else of strings")
    return node.vocabulary.constant(node.b, strings) if strings else table(node, integers, I64)


def entries(values: Tensor, places: Tensor) -> Tensor:
    """``values[places]``, for places that are known to exist. Strings stay strings."""
    found = lib.apply(values.at, places)
    return Strings.of(found) if isinstance(values, Strings) else found


def best_label(labels: Tensor, scores: Tensor) -> Tensor:
    """The first of those with the highest score. A NaN neither beats nor is beaten."""

    def comparable(score: Term) -> Term:
        is_first = lib.loop_index(scores.b, 1).equals(0)
        return score.is_nan().select(is_first.select(score.like(math.inf), -math.inf), score)

    return entries(labels, lib.arg_extreme(lib.apply(comparable, scores), 1, True, keep=False))


def binary_label(labels: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """``scores`` has one column."""
    above = lib.apply(lambda score: (score > threshold).cast(I64), scores)
    return entries(labels, above.reshape(scores.shape[:1]))


def _both_classes(scores: Tensor, total: float) -> Tensor:
    """From the second class's column, that of the first too, so that they add up to ``total``."""

    def score(second: Term) -> Term:
        return lib.loop_index(scores.b, 1).equals(0).select(total - second, second)

    return lib.apply(score, scores.broadcast_to([scores.shape[0], 2]))


def _probit(p: Term) -> Term:
    """The standard gives no formula, and its reference has this approximation."""
    x = p * 2 - 1
    logarithm = ((1 - x) * (1 + x)).math("log")
    centre = logarithm * 0.5 + 2 / (math.pi * _WINITZKI)
    square = (centre * centre - logarithm / _WINITZKI).math("sqrt") - centre
    return (square * 2).math("sqrt").math("copysign", x)


def _softmax_of_nonzero(scores: Tensor) -> Tensor:
    def share(score: Term, highest: Term) -> Term:
        return (abs(score) > _NEARLY_ZERO).select((score - highest).math("exp"), 0)

    shares = lib.apply(share, scores, lib.maximum_of(scores, [1]))
    return shares / lib.sum_of(shares, [1])


#: In the order of TreeEnsemble's numbers for them.
POST_TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": lambda scores: lib.softmax(scores, 1),
    "LOGISTIC": lambda scores: lib.apply(sigmoid, scores),
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": lambda scores: lib.apply(_probit, scores),
}


def transformed(scores: Tensor, name: str) -> Tensor:
    """As in ONNX Runtime, a single column only takes ``PROBIT``."""
    transform = choice(POST_TRANSFORMS, name)
    return scores if scores.shape[1] == 1 and name != "PROBIT" else transform(scores)


def binary_scores(score: Tensor, total: float, name: str) -> Tensor:
    """A column for each of two classes, from the second's score. Unless the post transform makes
    them probabilities or probits, they add up to ``total``."""
    if name == "LOGISTIC":
        return transformed(_both_classes(score, 0), name)
    return _both_classes(transformed(score, name), 0 if name == "PROBIT" else total)
