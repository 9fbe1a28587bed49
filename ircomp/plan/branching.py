"""Where the dims that ``truncate`` and ``select`` change lie in each state, once it is packed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ircomp.analysis.state_axes import batch_axes, growing_axes
from ircomp.errors import Error
from ircomp.ir import Module, TensorType
from ircomp.plan.layouts import digits_of, resolve
from ircomp.targets import Target


class PackedAxis(NamedTuple):
    """One axis of a global. The packed dim ``outer`` counts its tiles, and ``inner`` counts within
    one. Without tiles the two are the same dim."""

    symbol: str
    outer: int
    inner: int
    tile: int
    #: The global that holds the axis's extent, unless the tensor is not packed.
    extent: str | None


class Change(NamedTuple):
    """The axes that an operation changes, or else why it is refused."""

    axes: tuple[PackedAxis, ...] = ()
    refusal: str = ""


class Branching(NamedTuple):
    truncate: Change = Change(refusal="cannot truncate: no state is known to grow")
    select: Change = Change(refusal="cannot select rows: no state is known to have a batch")


def extent_global(symbol: str, axis: int) -> str:
    """The name of the global that holds a dynamic extent of a packed one."""
    return f"{symbol}.extent{axis}"


def _packed(symbol: str, type: TensorType, axis: int, target: Target) -> PackedAxis:
    layout = resolve(type, target)
    digits = digits_of(layout, len(type.shape))
    outer, *inner = (n for n, d in enumerate(digits) if d.axis == axis and d.radix != 1)
    assert len(inner) <= 1, "a CPU's layout has one level of tiles"
    extent = extent_global(symbol, axis) if layout else None
    return PackedAxis(symbol, outer, max([outer, *inner]), digits[outer].weight, extent)


def _change(module: Module, target: Target, find: Callable[[Module], Mapping[str, int]]) -> Change:
    try:
        axes = find(module)
    except Error as error:
        return Change(refusal=error.message)
    tensors = {name: t for name, t in module.globals.items() if isinstance(t, TensorType)}
    return Change(tuple(_packed(name, tensors[name], axis, target) for name, axis in axes.items()))


def plan_branching(module: Module, target: Target) -> Branching:
    """``module`` has been through the portable passes."""
    return Branching(_change(module, target, growing_axes), _change(module, target, batch_axes))
