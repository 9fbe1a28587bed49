"""Telling a dequantization from its body, and finding the one that a contraction's factor is."""

from __future__ import annotations

from typing import NamedTuple

from ircomp.analysis import access
from ircomp.analysis.bodies import as_contraction, has_windows, inputs_of, is_map, uses_position
from ircomp.analysis.patterns import Pattern, formula, one_of, through
from ircomp.analysis.views import views
from ircomp.ir import F32, I8, Leaf, Op, Value, index
from ircomp.ops.movement import Index, Piece
from ircomp.ops.scalar import Lookup, constant_of
from ircomp.ops.structured import generic_of, loop_extents

#: The extent of a group that the scaled kernel can take is a multiple of this.
GROUP_UNIT = 16
_SIGNED_CASTS = ("arith.extsi", "arith.sitofp")
_UNSIGNED_CASTS = ("arith.extui", "arith.uitofp")


class Dequantization(NamedTuple):
    """A map that gives ``(levels - zero_point) * scale + offset``, which are values in its body.
    The levels are an argument of at most 8 bits. Without a scale, the result is an integer."""

    op: Op
    levels: Value
    unsigned: bool
    zero_point: Value | None
    scale: Value | None
    offset: Value | None = None
    #: What the levels stand for, if they are uneven.
    table: tuple[int, ...] = ()
    #: The levels once they are clamped to ``reach`` on both sides, if they are.
    clamped: Value | None = None
    reach: int = 128

    @property
    def parameters(self) -> tuple[Value | None, ...]:
        return self.zero_point, self.scale, self.offset

    @property
    def is_scaled_bytes(self) -> bool:
        return self.levels.element is I8 and not (self.unsigned or self.zero_point or self.offset)

    @property
    def is_read_unsigned(self) -> bool:
        """Masks give the fields of a word as unsigned numbers, whatever they stand for."""
        return self.unsigned or self.levels.element.bits < 8

    def inputs(self, *parts: Value | None) -> list[int]:
        return inputs_of(self.op, *parts)

    @property
    def source(self) -> Value:
        return self.op.operands[self.inputs(self.levels)[0]]

    def varies_with(self, at: Index, *parts: Value | None) -> frozenset[Leaf]:
        """The variables of an index into the result that those values depend on."""
        loops = access.loops_at(self.op, self.op.result, at)
        maps = generic_of(self.op).maps
        return access.loop_variables(*(i for n in self.inputs(*parts) for i in maps[n](loops)))


def _is_narrow(value: Value) -> bool:
    return value.element.kind == "int" and 1 < value.element.bits <= 8


def _is_number(value: Value) -> bool:
    return constant_of(value) is not None


def _is_wide(value: Value) -> bool:
    """A narrower difference could wrap or round."""
    return value.element.bits >= 32


@formula
def _centred(levels: Pattern, zero_point: Pattern, low: Pattern, high: Pattern) -> Pattern:
    q = levels.where(_is_narrow)
    unsigned = one_of(_UNSIGNED_CASTS, through(_UNSIGNED_CASTS, q)).named("unsigned")
    uneven = one_of(["ircomp.lookup"], q).named("uneven")
    capped = one_of(["arith.minsi"], q, high.where(_is_number))
    clamped = one_of(["arith.maxsi"], capped, low.where(_is_number)).named("clamped")
    widened = through(_SIGNED_CASTS, unsigned | uneven | clamped | q)
    return through(_SIGNED_CASTS, (widened - zero_point).where(_is_wide)) | widened


@formula
def _scaled(scale: Pattern, offset: Pattern) -> Pattern:
    return (_centred * scale | _centred * scale + offset).where(lambda value: value.element is F32)


def _reads_levels_apart(found: Dequantization) -> bool:
    """Whether the levels are all of one input. The parameters must depend neither on that nor on
    the output, and an offset is shared by several levels."""
    *inputs, _ = found.op.regions[0].args
    if found.levels not in inputs:
        return False
    number = inputs.index(found.levels)
    others = found.inputs(*found.parameters)
    maps = generic_of(found.op).maps
    is_apart = number not in others and len(inputs) not in others
    is_shared = all(set(maps[n].used) < set(maps[number].used) for n in found.inputs(found.offset))
    return is_apart and is_shared and maps[number].covers(found.source.shape)


def as_dequantization(value: Value) -> Dequantization | None:
    op = value.owner
    if not op or not is_map(op) or uses_position(op):
        return None
    pattern = _centred if value.element.kind == "int" else _scaled
    for parts in pattern.matches(op.regions[0].results[0]):
        zero_point, scale, offset = map(parts.get, ("zero_point", "scale", "offset"))
        lookup = parts["uneven"].kind if "uneven" in parts else None
        table = lookup.table if isinstance(lookup, Lookup) else ()
        unsigned = "unsigned" in parts
        found = Dequantization(op, parts["levels"], unsigned, zero_point, scale, offset, table)
        if "clamped" in parts:
            ends = (constant_of(parts[end]) for end in ("low", "high"))
            reach = max(abs(int(end)) for end in ends if end is not None)
            found = found._replace(clamped=parts["clamped"], reach=reach)
        if _reads_levels_apart(found):
            return found
    return None


def dequantized(piece: Piece) -> tuple[Dequantization, Index] | None:
    """The dequantization that an element comes from through views, and its index there."""
    *_, last = views(piece)
    found = as_dequantization(last.value)
    return (found, last.at) if found else None


def grouped_factor(op: Op, number: int) -> Dequantization | None:
    """A factor of an f32 contraction, if it is dequantized with the same parameters for all of the
    last loop of K, which is then a group."""
    contraction = as_contraction(op)
    if not contraction or has_windows(op) or set(contraction.types) != {F32}:
        return None
    extents = loop_extents(op)
    summed = [extents[loop] for loop in contraction.roles.k]
    if not all(isinstance(n, int) and n > 0 for n in summed) or summed[-1] % GROUP_UNIT:
        return None
    point = access.variables(extents)
    found = dequantized(Piece(op.operands[number], generic_of(op).maps[number](point)))
    if not found:
        return None
    factor, at = found
    shared = factor.varies_with(at, *factor.parameters)
    within_group = index.leaves(point[contraction.roles.k[-1]])
    return factor if shared.isdisjoint(within_group) else None


def scaled_factors(op: Op) -> tuple[Dequantization, Dequantization] | None:
    """The factors of a contraction that can be summed in integers, a group at a time: signed bytes
    that only have a scale, and any weights."""
    lhs = grouped_factor(op, 0)
    rhs = lhs and grouped_factor(op, 1)
    return (lhs, rhs) if lhs and rhs and lhs.is_scaled_bytes and not rhs.clamped else None
