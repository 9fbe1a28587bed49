"""Reductions along axes. The result keeps each with an extent of 1, unless told otherwise."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ircomp.analysis.bodies import accumulator_type
from ircomp.ir import I1, I64, AffineMap, Requirement, ScalarType, affine, index
from ircomp.lib.formula import Term, compute, loop_index, size_term
from ircomp.lib.tensor import Formula, Tensor, apply, position_type
from ircomp.ops import build


def limits(element: ScalarType, unsigned: bool = False) -> tuple[float, float]:
    """The least and the greatest value of a type."""
    if element.kind != "int":
        return -math.inf, math.inf
    half = 1 << element.bits - 1
    return (0, 2 * half - 1) if unsigned or element is I1 else (-half, half - 1)


def reduce_axes(
    x: Tensor, axes: Sequence[int], combine: Formula, start: float, keep: bool = True
) -> Tensor:
    """``combine(total, term)`` over the terms, beginning with ``start``."""
    b = x.b
    summed = set(map(x.axis, axes))
    unsigned = x.unsigned or x.element is I1
    if not summed:
        return x
    places = [0 if axis in summed else affine.dim(axis) for axis in range(x.rank)]
    out = AffineMap(x.rank, tuple(place for place in places if keep or place != 0))
    first = build.full(b, [1 if p is None else x.shape[p] for p in out.positions], x.element, start)

    def formula(term: Term, total: Term) -> Term:
        return combine(Term(b, total.value, unsigned), Term(b, term.value, unsigned))

    return x.like(compute(b, [x.value], first, [AffineMap.identity(x.rank), out], formula))


def widened(x: Tensor) -> Tensor:
    """Narrow floats as f32."""
    return x.to(accumulator_type(x.element), x.unsigned)


def sum_of(x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    return reduce_axes(x, axes, Term.__add__, 0, keep)


def product_of(x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    return reduce_axes(x, axes, Term.__mul__, 1, keep)


def maximum_of(x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    return reduce_axes(x, axes, Term.max, limits(x.element, x.unsigned)[0], keep)


def minimum_of(x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    return reduce_axes(x, axes, Term.min, limits(x.element, x.unsigned)[1], keep)


def mean_of(x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    count = size_term(x.b, index.product(x.shape[axis] for axis in set(map(x.axis, axes))))
    total = sum_of(widened(x), axes, keep)
    return apply(lambda s: (s / count.cast(s.type, s.unsigned)).cast(x.element, x.unsigned), total)


def log_sum_exp(x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    wide = widened(x)
    shift = apply(lambda m: (abs(m) < math.inf).select(m, 0), maximum_of(wide, axes))
    total = sum_of(apply(lambda v, m: (v - m).math("exp"), wide, shift), axes)
    result = apply(lambda s, m: (s.math("log") + m).cast(x.element), total, shift)
    return result if keep else result.reshape(x.without(*axes))


def arg_extreme(
    x: Tensor, axis: int, largest: bool, last: bool = False, keep: bool = True
) -> Tensor:
    """Where the first, or the last, extreme is. As in NumPy, a NaN is more extreme than any number.
    It takes two reductions, but both run on vectors."""
    b, axis = x.b, x.axis(axis)
    build.check(b, Requirement.at_most(1, x.shape[axis], "the axis is empty"))
    narrow = position_type(x.shape[axis])
    best = (maximum_of if largest else minimum_of)(x, [axis])

    def place(value: Term, best: Term) -> Term:
        hit = value.equals(best) | value.is_nan()
        return hit.select(loop_index(b, axis).cast(narrow), limits(narrow)[0 if last else 1])

    return (maximum_of if last else minimum_of)(apply(place, x, best), [axis], keep).to(I64)
