"""Checks of a tensor's elements, for what a framework calls an error. Each hands the tensor on,
and a call fails if the check does."""

from __future__ import annotations

from ircomp.ir import I1, I64, Requirement, Size
from ircomp.lib.formula import Term, size_term
from ircomp.lib.tensor import Formula, Tensor, apply, is_listed, scalars_of
from ircomp.ops import build
from ircomp.ops.control import Assert
from ircomp.ops.scalar import constant_of


def check_that(holds: Term, message: str) -> None:
    if not constant_of(holds.value):
        holds.b.add(Assert(message), [holds.value])


def _each(x: Tensor, holds: Formula, message: str) -> Tensor:
    if is_listed(x):  # Sizes stay scalars, which the index algebra can follow.
        for element in scalars_of(x):
            check_that(holds(element), message)
        return x

    def formula(element: Term) -> Term:
        check_that(holds(element), message)
        return element

    return apply(formula, x)


def checked_divisor(x: Tensor) -> Tensor:
    """An integer must not be zero. Without this check the IR's quotient would be 0."""
    message = "an integer is divided by zero"
    if x.element.kind != "int":
        return x
    if x.data is None:
        return _each(x, lambda element: ~element.equals(0), message)
    check_that(Term(x.b, build.constant(x.b, I1, bool(x.data.all()))), message)
    return x


def checked_between(x: Tensor, low: Size, high: Size, message: str) -> Tensor:
    """Integers must be from ``low`` to ``high``, both included."""

    def holds(element: Term) -> Term:
        least, most = (size_term(x.b, limit).cast(I64) for limit in (low, high))
        return (element.cast(I64) >= least) & (element.cast(I64) <= most)

    if x.data is None:
        return _each(x, holds, message)
    if x.data.size:
        build.check(x.b, Requirement.at_most(low, int(x.data.min()), message))
        build.check(x.b, Requirement.at_most(int(x.data.max()), high, message))
    return x
