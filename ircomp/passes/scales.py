"""Multiply dequantized factors as integers, where their scales are the same all along K.

The subtraction of each zero point also moves past reshapes, transposes and padding, to just before
the contraction, where ``narrow-contractions`` takes it out of the sum. Where the weights' scales
change along K, that loop is split into their groups instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ircomp.analysis import access
from ircomp.analysis.bodies import as_contraction, is_matrix_product
from ircomp.analysis.quantized import Dequantization, as_dequantization
from ircomp.analysis.ranges import Range, Ranges
from ircomp.analysis.views import as_map, viewed
from ircomp.ir import F32, I8, I32, AffineMap, Module, Op, Value, index
from ircomp.lib.formula import Term, compute, multiply_add
from ircomp.ops import build
from ircomp.ops.movement import AnyReshape, Index, Pad, Piece
from ircomp.ops.rewrite import TensorRewriter
from ircomp.ops.scalar import constant_of
from ircomp.ops.structured import generic_of, loop_extents
from ircomp.passes.common import part_of_body
from ircomp.passes.split_groups import split_along_groups

#: With more terms, a sum of products of differences of bytes could overflow 32 bits.
_LONGEST_SUM = 1 << 15


class _Factor(NamedTuple):
    source: Dequantization
    #: The views and pads from there to the contraction.
    moves: list[Op]
    #: How the dequantization's operands are read from the factor's dims.
    maps: dict[int, AffineMap]
    #: What is added to the levels and the zero point. x86 multiplies unsigned bytes by signed ones,
    #: and would copy each window of a signed image to change its sign.
    shift: int


def _zero_padded(piece: Piece) -> Piece | None:
    op = piece.value.owner
    if op and isinstance(op.kind, Pad) and constant_of(op.operands[1]) == 0:
        return op.kind.pull(op, piece.at)[0]
    return None


def _factor(op: Op, number: int) -> _Factor | None:
    at: Index = access.variables(op.operands[number].shape)
    piece = Piece(op.operands[number], at)
    moves: list[Op] = []
    while (earlier := viewed(piece) or _zero_padded(piece)) and piece.value.owner:
        moves.insert(0, piece.value.owner)
        piece = earlier
    source = as_dequantization(piece.value)
    if not source or source.clamped or source.offset or source.table:
        return None
    kind = generic_of(source.op)
    numbers = source.inputs(source.zero_point, source.scale)
    loops = access.loops_at(source.op, source.op.result, piece.at)
    maps = {n: map for n in numbers if (map := as_map(kind.maps[n](loops), at))}
    summed = [n for n, reduces in enumerate(generic_of(op).reductions) if reduces]
    used = {loop for map in maps.values() for loop in map.after(generic_of(op).maps[number]).used}
    is_padded = any(isinstance(move.kind, Pad) for move in moves)
    varies = any(map.used for map in maps.values())
    if len(maps) < len(numbers) or used.intersection(summed) or (is_padded and varies):
        return None
    is_signed_image = generic_of(op).maps[number].has_windows and not source.unsigned
    shift = 128 if is_signed_image and source.levels.element is I8 else 0
    return _Factor(source, moves, maps, shift)


class _Factorer(TensorRewriter):
    def __init__(self) -> None:
        super().__init__()
        self.ranges = Ranges()

    def _is_level(self, source: Dequantization) -> bool:
        """Whether the zero point is an integer that the levels' type holds."""
        if source.zero_point is None or source.zero_point.element.kind != "int":
            return source.zero_point is None
        self.ranges.enter(source.op)
        levels = (Range.unsigned if source.unsigned else Range.signed)(source.levels.element.bits)
        return self.ranges.of(source.zero_point).within(levels)

    def visit(self, op: Op) -> Sequence[Value]:
        contraction = as_contraction(op) if is_matrix_product(op) else None
        if not contraction or set(contraction.types) not in ({F32}, {I32}):
            return self.copy(op)
        factors = [found for number in (0, 1) if (found := _factor(op, number))]
        if len(factors) < 2 or not all(self._is_level(factor.source) for factor in factors):
            return [split] if (split := split_along_groups(self, op)) else self.copy(op)
        depth = index.product(loop_extents(op)[loop] for loop in contraction.roles.k)
        maps = generic_of(op).maps
        initial = self[op.operands[2]]
        if initial.element is I32:
            is_moved = any(factor.moves for factor in factors)
            return self.copy(op, [*map(self._centred, factors), initial] if is_moved else None)
        if not index.at_most(depth, _LONGEST_SUM):
            return self.copy(op)
        zeros = build.full(self, initial.shape, I32, 0)
        sums = compute(self, list(map(self._centred, factors)), zeros, maps, multiply_add())
        return [self._scaled(sums, initial, factors, maps)]

    def _part(self, source: Dequantization, part: Value, given: Sequence[Value]) -> Term:
        """A value of the dequantization's body, from an element of each operand that it needs."""
        return Term(self, part_of_body(self, source.op, part, given))

    def _tensors(self, source: Dequantization, part: Value | None) -> list[Value]:
        return self.mapped(source.op.operands[n] for n in source.inputs(part))

    def _zero_point(self, factor: _Factor, given: Sequence[Value]) -> Term:
        source = factor.source
        shift = Term(self, build.constant(self, I32, factor.shift))
        if source.zero_point is None:
            return shift
        return self._part(source, source.zero_point, given).to(I32) + shift

    def _only_element(self, factor: _Factor, number: int) -> Value:
        """Of an operand of the dequantization that is read at the same place for all levels."""
        operand = self[factor.source.op.operands[number]]
        at = list(map(access.as_int, factor.maps[number].results))
        return build.extract(self, operand, at) if operand.is_tensor else operand

    def _moved(self, levels: Value, move: Op, factor: _Factor) -> Value:
        if isinstance(move.kind, AnyReshape):
            return build.reshape(self, levels, self[move.result].shape)
        if isinstance(move.kind, Pad):
            numbers = factor.source.inputs(factor.source.zero_point)
            given = [self._only_element(factor, number) for number in numbers]
            fill = self._zero_point(factor, given).to(levels.element).value
            return self.copy(move, [levels, fill, *self.mapped(move.operands[2:])])[0]
        (body,) = move.regions
        return self._read(levels, move, body.args.index(body.results[0]), 0)

    def _read(self, levels: Value, op: Op, number: int, shift: int) -> Value:
        """The levels, in the place of an operand of a map and in the shape of its result."""
        maps = generic_of(op).maps
        shape = self[op.result].shape
        read = maps[number].after(maps[-1].inverse())

        def body(level: Value) -> Value:
            return (Term(self, level) ^ shift).value if shift else level

        if read == AffineMap.identity(len(shape)) and not shift:
            return levels
        return build.elementwise(self, [levels], levels.element, body, shape, [read])

    def _centred(self, factor: _Factor) -> Value:
        source = factor.source
        zero_point = source.zero_point
        (number,) = source.inputs(source.levels)
        levels = self._read(self[source.source], source.op, number, factor.shift)
        for move in factor.moves:
            levels = self._moved(levels, move, factor)

        def body(level: Value, *given: Value) -> Value:
            wide = Term(self, level).to(I32, source.unsigned or bool(factor.shift))
            if zero_point or factor.shift:
                wide -= self._zero_point(factor, given)
            return wide.value

        ins = [levels, *self._tensors(source, zero_point)]
        reads = [AffineMap.identity(len(levels.shape))]
        reads += [factor.maps[n] for n in source.inputs(zero_point)]
        return build.elementwise(self, ins, I32, body, levels.shape, reads)

    def _scaled(
        self, sums: Value, initial: Value, factors: Sequence[_Factor], maps: Sequence[AffineMap]
    ) -> Value:
        whole = AffineMap.identity(len(sums.shape))
        back = maps[2].inverse()
        ins, reads = [sums, initial], [whole, whole]
        for (source, _, own, _), map in zip(factors, maps):
            ins += self._tensors(source, source.scale)
            reads += [own[n].after(map).after(back) for n in source.inputs(source.scale)]

        def body(total: Value, start: Value, *given: Value) -> Value:
            scales = []
            for source, *_ in factors:
                assert source.scale
                scales.append(self._part(source, source.scale, given))
                given = given[len(source.inputs(source.scale)) :]
            return (Term(self, total).to(F32) * (scales[0] * scales[1]) + Term(self, start)).value

        return build.elementwise(self, ins, F32, body, sums.shape, reads)


def factor_scales(module: Module) -> Module:
    return _Factorer().module(module)
