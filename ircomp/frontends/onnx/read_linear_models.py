"""The linear models and support vector machines of ``ai.onnx.ml``."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from ircomp import lib
from ircomp.frontends.onnx.classical import (
    Listed,
    best_label,
    binary_label,
    binary_scores,
    integers_or_strings,
    matrix,
    ml,
    rows_of_features,
    table,
    transformed,
)
from ircomp.frontends.onnx.readers import Node, choice, microsoft, reads, require_rank
from ircomp.ir import F32, I1, I32, Array
from ircomp.lib.activations import sigmoid
from ircomp.lib.formula import Term
from ircomp.lib.tensor import Tensor
from ircomp.ops.builder import require

# libsvm's limits for turning the probabilities of pairs into those of classes.
_LEAST_PROBABILITY, _TOLERANCE, _MOST_ROUNDS = 1e-7, 0.005, 100


def _affine(node: Node, x: Tensor, weights: Array, offsets: Listed) -> Tensor:
    require(len(offsets) in (0, 1, len(weights)), f"expected {len(weights)} intercepts")
    bias = table(node, offsets, x.element) if len(offsets) else None
    if len(weights) > 1:
        return lib.linear(x, table(node, weights, x.element), bias)
    y = lib.matmul(x, table(node, weights[0], x.element)).unsqueeze(1)  # So x needs no packing.
    return y + bias if bias else y


@reads(ml("LinearRegressor"))
def linear_regressor(
    x: Tensor, *, node: Node, targets: int, post_transform: str, coefficients: Listed,
    intercepts: Listed = (),
) -> Tensor:  # fmt: skip
    weights = matrix(coefficients, targets, "coefficients")
    return transformed(_affine(node, rows_of_features(x), weights, intercepts), post_transform)


@reads(ml("LinearClassifier"))
def linear_classifier(
    x: Tensor, *, node: Node, multi_class: int, post_transform: str, coefficients: Listed,
    intercepts: Listed = (), classlabels_ints: Listed = (), classlabels_strings: Sequence[str] = (),
) -> tuple[Tensor, Tensor]:  # fmt: skip
    labels = integers_or_strings(node, classlabels_ints, classlabels_strings, "labels")
    classes = len(classlabels_strings) or len(classlabels_ints)
    weights = matrix(coefficients, len(intercepts) or classes, "coefficients")
    scores = _affine(node, rows_of_features(x), weights, intercepts)
    if len(weights) == 1 and classes == 2:
        return binary_label(labels, scores, 0), binary_scores(scores, 1, post_transform)
    require(len(weights) == classes, f"expected {len(weights)} labels")
    return best_label(labels, scores), transformed(scores, post_transform)


def _squared_distances(x: Tensor, points: Tensor) -> Tensor:
    """To each column. Not by a matmul, which loses those of near points to cancellation."""
    squares = lib.apply(lambda a, z: (a - z) * (a - z), x.unsqueeze(2), points)
    return lib.sum_of(squares, [1], keep=False)


@reads(microsoft("CDist"))
def distances(x: Tensor, points: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    require_rank(x, "A", 2)
    require_rank(points, "B", 2)
    squares = _squared_distances(x.reshape(x.resized(1, points.shape[1])), points.transpose([1, 0]))
    takes_root = choice({"sqeuclidean": False, "euclidean": True}, metric)
    return lib.apply(lambda square: square.math("sqrt"), squares) if takes_root else squares


def _decisions(
    node: Node,
    x: Tensor,
    vectors: Array,
    kind: str,
    parameters: Listed,
    weights: Array,
    rho: Listed,
) -> Tensor:
    """``weights`` has a row for each result, and a column for each support vector."""
    require(weights.shape[1] == len(vectors), "expected a coefficient for each support vector")
    if kind == "LINEAR":
        return _affine(node, x, weights @ vectors, rho)
    require(len(parameters) in (0, 3), "expected 3 parameters of the kernel")
    gamma, offset, degree = map(float, parameters) if len(parameters) else (0, 0, 0)
    formulas = {
        "POLY": lambda dot: _power(dot * gamma + offset, degree),
        "SIGMOID": lambda dot: (dot * gamma + offset).math("tanh"),
        "RBF": lambda square: (square * -gamma).math("exp"),
    }
    measure = _squared_distances if kind == "RBF" else lib.matmul
    x = x.reshape(x.resized(1, vectors.shape[1]))
    kernels = lib.apply(choice(formulas, kind), measure(x, table(node, vectors.T)))
    return _affine(node, kernels, weights, rho)


def _power(base: Term, degree: float) -> Term:
    if degree not in (1, 2, 3, 4, 5):
        return base.math("powf", degree)
    return base if degree == 1 else base * _power(base, degree - 1)


@reads(ml("SVMRegressor"))
def svm_regressor(
    x: Tensor, *, node: Node, kernel_type: str, n_supports: int, one_class: int,
    post_transform: str, coefficients: Listed, rho: Listed, kernel_params: Listed = (),
    support_vectors: Listed = (),
) -> Tensor:  # fmt: skip
    x = rows_of_features(x)
    weights = matrix(coefficients, 1, "coefficients")
    if n_supports:
        vectors = matrix(support_vectors, n_supports, "support_vectors")
        y = _decisions(node, x, vectors, kernel_type, kernel_params, weights, rho[:1])
    else:
        y = _affine(node, x, weights, rho[:1])
    if one_class:
        return lib.apply(lambda score: (score > 0).select(score.like(1), -1), y)
    return transformed(y, post_transform)


def _coupled(wins: Tensor, classes: int) -> Tensor:
    """The classes' probabilities, from ``wins[i, j, row]``, that of class ``i`` against ``j``.
    This is the second method of Wu, Lin and Weng. Each row stops where it would in libsvm."""
    b = wins.b
    rows = wins.shape[2]
    losses = wins.transpose([1, 0, 2])

    def entry(win: Term, loss: Term, squares: Term) -> Term:
        return lib.loop_index(b, 0).equals(lib.loop_index(b, 1)).select(squares, -win * loss)

    q = lib.apply(entry, wins, losses, lib.sum_of(losses * losses, [1]))

    def gaps(p: Tensor) -> Tensor:
        products = lib.sum_of(q * p, [1], keep=False)
        return lib.sum_of(p * products, [0]) - products

    def unsettled(p: Tensor) -> Tensor:
        largest = lib.maximum_of(lib.apply(abs, gaps(p)), [0])
        return lib.apply(lambda gap: (gap >= _TOLERANCE / classes).cast(I32), largest)

    def improve_class(i: Term, p: Tensor) -> list[Tensor]:
        place = i.value.size
        own = q.window([place, place, 0], [1, 1, rows]).reshape([1, rows])

        def moved(old: Term, change: Term) -> Term:
            return (old + lib.loop_index(b, 0).equals(i).select(change, 0)) / (change + 1)

        return [lib.apply(moved, p, gaps(p).slice(0, place, 1) / own)]

    def goes_on(count: Term, p: Tensor, moving: Tensor) -> Term:
        return (count < _MOST_ROUNDS) & (lib.maximum_of(moving, [0, 1], keep=False).at() > 0)

    def one_round(count: Term, p: Tensor, moving: Tensor) -> list[Term | Tensor]:
        (better,) = lib.repeat(classes, [p], improve_class)
        p = lib.apply(lambda moves, new, old: moves.cast(I1).select(new, old), moving, better, p)
        return [count + 1, p, unsettled(p)]

    even = lib.full(b, [classes, rows], F32, 1 / classes)
    start = [lib.size_term(b, 0), even, unsettled(even)]
    probabilities: Tensor = lib.repeat_while(goes_on, start, one_round)[1]
    return probabilities.transpose([1, 0])


def _probabilities(node: Node, scores: Tensor, a: Listed, b: Listed, classes: int) -> Tensor:
    """From the score of each pair of classes, by Platt's sigmoid."""
    require(len(a) == len(b) == scores.shape[1], "expected a sigmoid for each pair of classes")
    firsts = lib.apply(
        lambda logit: sigmoid(-logit).clamp(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY),
        scores * table(node, a) + table(node, b),
    )
    pairs = np.zeros((classes, classes), np.int32)
    pairs[np.triu_indices(classes, 1)] = range(len(a))

    def win(pair: Term) -> Term:
        i, j, row = (lib.loop_index(node.b, loop) for loop in range(3))
        first = firsts.at(row, pair)
        return (i < j).select(first, (j < i).select(1 - first, 0))

    listed = table(node, (pairs + pairs.T)[..., None], I32)
    return _coupled(
        lib.apply(win, listed.broadcast_to([classes, classes, scores.shape[0]])), classes
    )


@reads(ml("SVMClassifier"))
def svm_classifier(
    x: Tensor, *, node: Node, kernel_type: str, post_transform: str, coefficients: Listed,
    rho: Listed, kernel_params: Listed = (), support_vectors: Listed = (),
    vectors_per_class: Listed = (), prob_a: Listed = (), prob_b: Listed = (),
    classlabels_ints: Listed = (), classlabels_strings: Sequence[str] = (),
) -> tuple[Tensor, Tensor]:  # fmt: skip
    labels = integers_or_strings(node, classlabels_ints, classlabels_strings, "labels")
    x = rows_of_features(x)
    classes = len(classlabels_strings) or len(classlabels_ints)
    if not (count := int(sum(vectors_per_class))):
        scores = _affine(node, x, matrix(coefficients, classes, "coefficients"), rho[:1])
        return best_label(labels, scores), transformed(scores, post_transform)

    vectors = matrix(support_vectors, count, "support_vectors")
    duals = np.asarray(coefficients)
    is_listed = len(vectors_per_class) == classes > 1 and min(vectors_per_class) >= 0
    require(is_listed and duals.size == (classes - 1) * count, "its vectors do not fit its classes")
    owners = np.repeat(range(classes), vectors_per_class)
    duals = duals.reshape(-1, count)
    pairs = list(itertools.combinations(range(classes), 2))
    weights = np.array([duals[j - 1] * (owners == i) + duals[i] * (owners == j) for i, j in pairs])
    scores = _decisions(node, x, vectors, kernel_type, kernel_params, weights, rho)

    # Each pair votes for its second class, unless a positive score moves the vote to its first.
    first, second = np.eye(classes)[np.transpose(pairs)]
    moves = lib.apply(lambda score: (score > 0).cast(F32), scores)
    label = best_label(labels, _affine(node, moves, (first - second).T, second.sum(0)))
    if len(prob_a):
        scores = _probabilities(node, scores, prob_a, prob_b, classes)
    elif classes == 2:
        return label, binary_scores(scores, 0 if post_transform == "NONE" else 1, post_transform)
    return label, transformed(scores, post_transform)
