"""Memory that the tasks of one launch write, and the next launch of the same dispatch reads."""

from __future__ import annotations

from ircomp.ir import ScalarType, Size, TensorType, Value
from ircomp.loops.nodes import Buffer


class Partials(Value):
    """A context has one such place, so a dispatch may have only one in use at a time."""

    __slots__ = ()


def partials(element: ScalarType, count: Size) -> Buffer:
    """``count`` may depend on dynamic sizes and on the number of threads."""
    return Buffer(element, count, Partials(TensorType((count,), element), "partials"))
