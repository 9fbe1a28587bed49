"""Telling a dequantization from its body, and finding the one that a contraction's factor is."""

from __future__ import annotations

import math
from typing import NamedTuple

from ircomp.analysis import access
from ircomp.analysis.bodies import as_contraction, has_windows, is_map, needed_values, uses_position
from ircomp.analysis.views import views
from ircomp.ir import F32, I8, Leaf, Op, Value, index
from ircomp.ops.movement import Index, Piece
from ircomp.ops.scalar import scalar_of
from ircomp.ops.structured import generic_of, loop_extents

#: The extent of a group that the scaled kernel can take is a multiple of this.
GROUP_UNIT = 16


class Dequantization(NamedTuple):
    """A map that gives ``(levels - zero_point) * scale``, which are values in its body. The levels
    are an argument of at most 8 bits. Without a scale, the result is an integer."""

    op: Op
    levels: Value
    unsigned: bool
    zero_point: Value | None
    scale: Value | None

    def inputs(self, *parts: Value | None) -> list[int]:
        """The numbers of the operands that some values of the body depend on."""
        (body,) = self.op.regions
        needed = needed_values(body, filter(None, parts))
        return [number for number, arg in enumerate(body.args) if arg in needed]

    @property
    def source(self) -> Value:
        return self.op.operands[self.inputs(self.levels)[0]]

    def varies_with(self, at: Index, *parts: Value | None) -> frozenset[Leaf]:
        """The variables of an index into the result that those values depend on."""
        loops, maps = access.loops_at(self.op, self.op.result, at), generic_of(self.op).maps
        return access.loop_variables(*(i for n in self.inputs(*parts) for i in maps[n](loops)))


def _centred(op: Op, value: Value, scale: Value | None) -> Dequantization | None:
    """If ``value`` is an argument that is widened, and has at most one thing subtracted."""
    unsigned, zero_point = False, None
    while value not in op.regions[0].args[:-1]:
        name, operands = scalar_of(value)
        if name in ("arith.subi", "arith.subf") and not zero_point and not unsigned:
            if value.element.bits < 32:  # The difference could wrap or round.
                return None
            zero_point = operands[1]
        elif name in ("arith.extui", "arith.uitofp"):
            unsigned = True
        elif name not in ("arith.extsi", "arith.sitofp") or unsigned:
            return None
        value = operands[0]
    found = Dequantization(op, value, unsigned, zero_point, scale)
    is_narrow = value.element.kind == "int" and 1 < value.element.bits <= 8
    (number,) = found.inputs(value)
    maps, others = generic_of(op).maps, found.inputs(zero_point, scale)
    is_apart = {number, len(maps) - 1}.isdisjoint(others)
    return found if is_narrow and is_apart and maps[number].covers(found.source.shape) else None


def as_dequantization(value: Value) -> Dequantization | None:
    op = value.owner
    if not op or not is_map(op) or uses_position(op):
        return None
    (result,) = op.regions[0].results
    if value.element.kind == "int":
        return _centred(op, result, None)
    name, sides = scalar_of(result)
    orders = (sides, sides[::-1]) if name == "arith.mulf" and value.element is F32 else ()
    return next(filter(None, (_centred(op, *order) for order in orders)), None)


def dequantized(piece: Piece) -> tuple[Dequantization, Index] | None:
    """The dequantization that an element comes from through views, and its index there."""
    *_, last = views(piece)
    found = as_dequantization(last.value)
    return (found, last.at) if found else None


def grouped_factor(op: Op, number: int) -> Dequantization | None:
    """A factor of an f32 contraction, if it is dequantized with one scale and zero point for all of
    the last loop of K, which is then a group."""
    contraction, extents = as_contraction(op), loop_extents(op)
    if not contraction or has_windows(op) or set(contraction.types) != {F32}:
        return None
    point, last = access.variables(extents), contraction.roles.k[-1]
    static = [n for loop in contraction.roles.k if isinstance(n := extents[loop], int)]
    if (
        len(static) < len(contraction.roles.k)
        or not math.prod(static)
        or extents[last] % GROUP_UNIT
    ):
        return None
    found = dequantized(Piece(op.operands[number], generic_of(op).maps[number](point)))
    if not found:
        return None
    factor, at = found
    shared = factor.varies_with(at, factor.zero_point, factor.scale)
    return factor if shared.isdisjoint(index.leaves(point[last])) else None


def scaled_factors(op: Op) -> tuple[Dequantization, Dequantization] | None:
    """The factors of a contraction that can be summed in integers, a group at a time: signed bytes
    with no zero point, and weights that are bytes or unsigned."""
    lhs = grouped_factor(op, 0)
    rhs = lhs and grouped_factor(op, 1)
    if not lhs or not rhs or lhs.unsigned or lhs.zero_point or lhs.levels.element is not I8:
        return None
    return (lhs, rhs) if rhs.unsigned or rhs.levels.element is I8 else None
