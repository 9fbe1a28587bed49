"""Reductions, scans, sorting and products of tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from ircomp import lib
from ircomp.frontends.torch.numbers import Number, term
from ircomp.frontends.torch.read_elementwise import scaled
from ircomp.frontends.torch.readers import READERS, Node, Reader, reads, with_axis
from ircomp.ir import I1, I64, Requirement, Size, index
from ircomp.lib import Tensor, Term
from ircomp.lib.tensor import Formula
from ircomp.ops import build
from ircomp.ops.builder import require

Axes: TypeAlias = int | Sequence[int] | None


def _axes(x: Tensor, given: Axes) -> list[int]:
    """None, and an empty list, stand for all."""
    if not x.rank:
        return []
    return [given] if isinstance(given, int) else list(given or range(x.rank))


def _reduction(function: Callable[[Tensor, Sequence[int], bool], Tensor]) -> Reader:
    def read(x: Tensor, axes: Axes = None, keep: bool = False, *, node: Node) -> Tensor:
        return function(lib.widened(x.to(*node.type)), _axes(x, axes), keep)

    return read


READERS["sum"], READERS["mean"] = _reduction(lib.sum_of), _reduction(lib.mean_of)
READERS["prod"], READERS["logsumexp"] = _reduction(lib.product_of), _reduction(lib.log_sum_exp)
READERS["amax"] = READERS["max.default"] = _reduction(lib.maximum_of)
READERS["amin"] = READERS["min.default"] = _reduction(lib.minimum_of)
READERS["any"] = lambda x, axes=None, keep=False: lib.maximum_of(
    x.to(I1), [] if axes == [] else _axes(x, axes), keep
)


def _place_of_extreme(largest: bool, x: Tensor, axis: int | None, keep: bool) -> Tensor:
    if axis is not None and x.rank:
        return lib.arg_extreme(x, axis, largest, keep=keep)
    place = lib.arg_extreme(x.reshape([index.product(x.shape)]), 0, largest)
    return place.reshape([1] * x.rank if keep else [])


def _extreme(largest: bool, x: Tensor, axis: int, keep: bool) -> tuple[Tensor, Tensor]:
    best = (lib.maximum_of if largest else lib.minimum_of)(x, _axes(x, axis), keep)
    return best, _place_of_extreme(largest, x, axis, keep)


READERS["argmax"], READERS["argmin"] = (partial(_place_of_extreme, x) for x in (True, False))
READERS["max.dim"], READERS["min.dim"] = (partial(_extreme, x) for x in (True, False))


@reads("var_mean.correction")
def variance_and_mean(
    x: Tensor, axes: Axes, *, correction: Number | None, keepdim: bool
) -> list[Tensor]:
    wide, summed = lib.widened(x), _axes(x, axes)
    mean = lib.mean_of(wide, summed)
    count = index.product(x.shape[axis] for axis in summed)
    squares = lib.sum_of(lib.apply(lambda v, m: (v - m) * (v - m), wide, mean), summed, keepdim)
    count_term, less = (
        term(x.b, n, wide.element) for n in (count, 1 if correction is None else correction)
    )
    return [
        lib.apply(lambda s: s / (count_term - less).max(0), squares),
        mean.reshape(squares.shape),
    ]


READERS["var.correction"] = lambda x, axes, *, correction, keepdim: variance_and_mean(
    x, axes, correction=correction, keepdim=keepdim
)[0]


def _norm(x: Tensor, order: float, axes: Sequence[int], keep: bool) -> Tensor:
    sizes = lib.apply(abs, lib.widened(x))
    if math.isinf(order):
        return (lib.maximum_of if order > 0 else lib.minimum_of)(sizes, axes, keep)
    if order in (0, 1):
        terms = sizes if order else lib.apply(lambda v: v.math("ceil").min(1), sizes)
        return lib.sum_of(terms, axes, keep)
    if order == 2:
        return lib.apply(lambda s: s.math("sqrt"), lib.sum_of(sizes * sizes, axes, keep))
    total = lib.sum_of(lib.apply(lambda v: v.math("powf", order), sizes), axes, keep)
    return lib.apply(lambda s: s.math("powf", 1 / order), total)


@reads("_cdist_forward")
def distances(x: Tensor, y: Tensor, order: float, _mode: Any) -> Tensor:
    return _norm(
        lib.widened(x).unsqueeze(-2) - lib.widened(y).unsqueeze(-3), order, [-1], keep=False
    )


@reads("_pdist_forward")
def pair_distances(x: Tensor, order: float) -> Tensor:
    count = x.shape[0]
    pairs = lib.flat_nonzero(lib.generate(x.b, [count, count], lambda i, j: i < j))
    return lib.take(distances(x, x, order, None).reshape([count * count]), pairs, 0)


def _scan(combine: Formula) -> Reader:
    return lambda x, axis, *, node: lib.cumulative(with_axis(x).to(*node.type), axis, combine)


def _log_add_exp(x: Term, y: Term) -> Term:
    return x.equals(y).select(x + math.log(2), x.max(y) + (-abs(x - y)).math("exp").math("log1p"))


def _running_extreme(combine: Formula, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Of equal ones, the last counts."""
    x = with_axis(x)
    best = lib.cumulative(x, axis, combine)

    def place(value: Term, extreme: Term) -> Term:
        is_hit = value.equals(extreme) | value.is_nan()
        return is_hit.select(lib.loop_index(x.b, x.axis(axis)).cast(I64), 0)

    return best, lib.cumulative(lib.apply(place, x, best), axis, Term.max)


READERS["cumsum"], READERS["cumprod"] = _scan(Term.__add__), _scan(Term.__mul__)
READERS["logcumsumexp"] = _scan(_log_add_exp)
READERS["cummax"], READERS["cummin"] = (partial(_running_extreme, f) for f in (Term.max, Term.min))


@reads("topk")
def top_k(x: Tensor, k: Size, axis: int, largest: bool, _sorted: bool = True) -> list[Tensor]:
    return lib.largest(with_axis(x), axis, lib.as_extent(x.b, k), largest, nan_is_largest=True)


@reads("sort.default", "sort.stable")
def sort(x: Tensor, *given: Any, dim: int = -1, descending: bool = False) -> list[Tensor]:
    axis, descending = given or (dim, descending)
    return top_k(x, with_axis(x).shape[axis], axis, descending)


@reads("kthvalue.default")
def kth_value(x: Tensor, k: Size, axis: int, keep: bool) -> list[Tensor]:
    found = (part.slice(axis, k - 1, 1) for part in top_k(x, k, axis, largest=False))
    return [part if keep else part.reshape(part.without(axis)) for part in found]


@reads("median.default", "median.dim")
def median(x: Tensor, axis: int | None = None, keep: bool = False) -> Tensor | list[Tensor]:
    """The lower of two, or a NaN if there is one."""
    if axis is None or not x.rank:
        flat = x.reshape([index.product(x.shape)])
        found = median(flat, 0)
        return found if axis is not None or isinstance(found, Tensor) else found[0]
    greatest = _extreme(True, x, axis, keep)
    middle = kth_value(x, (x.shape[axis] + 1) // 2, axis, keep)
    return [
        lib.apply(lambda top, nan, other: top.is_nan().select(nan, other), greatest[0], *pair)
        for pair in zip(greatest, middle)
    ]


READERS.update(dict.fromkeys(("mm.default", "bmm.default", "matmul", "mv", "dot"), lib.matmul))
READERS["einsum"] = lambda equation, operands, *, path: lib.einsum_text(equation, operands)


@reads("linear")
def linear(x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    if weights.rank == 1:
        product = lib.matmul(x, weights, rounds=False)
        return product + lib.widened(bias) if bias else product
    return lib.linear(x, weights, bias)


@reads("addmm.default", "baddbmm.default")
def add_product(bias: Tensor, x: Tensor, y: Tensor, *, beta: Number, alpha: Number) -> Tensor:
    product = lib.matmul(x, y, rounds=False)
    bias = lib.widened(bias)
    if beta == 0:  # Then not even a NaN in the bias counts.
        return lib.apply(lambda p: scaled(p, alpha), product)
    return lib.apply(lambda p, c: scaled(p, alpha) + scaled(c, beta), product, bias)


@reads("_grouped_mm", "transformers.grouped_mm_fallback")
def grouped_product(
    x: Tensor, weights: Tensor, ends: Tensor | None, bias: Tensor | None = None, _dtype: Any = None
) -> Tensor:
    """Each run of rows has a matrix of its own, as in a mixture of experts."""
    require(bias is None and weights.rank == 3, "it must have a stack of matrices, and no bias")
    if ends is None:
        return lib.matmul(x, weights)
    require(x.rank == 2, "only the rows of a matrix can be grouped")
    b = x.b
    build.assert_equal(b, ends.shape[0], weights.shape[0], "expected an end for each matrix")

    def one_group(number: Term, first: Term, y: Tensor) -> list[Term | Tensor]:
        last = ends.at(number).cast(first.type)
        start, end = lib.size_of(first), lib.size_of(last)
        build.check(b, Requirement.at_most(start, end, "the groups are out of order"))
        build.check(b, Requirement.at_most(end, x.shape[0], "a group ends beyond the rows"))
        rows = x.slice(0, start, lib.as_extent(b, end - start))
        matrix = weights.slice(0, lib.size_of(number), 1).reshape(weights.shape[1:])
        return [last, y.with_window([start, 0], lib.matmul(rows, matrix))]

    zeros = lib.full(b, [x.shape[0], weights.shape[2]], x.element, 0)
    product: Tensor = lib.repeat(weights.shape[0], [lib.size_term(b, 0), zeros], one_group)[1]
    return product
