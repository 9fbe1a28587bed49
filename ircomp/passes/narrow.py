"""Bring integer contractions down to the narrowest factors that their value ranges allow.

A factor ``x - z``, where ``x`` fits a byte and the zero point ``z`` is the same all along K, is
multiplied out. That is exact, since integers wrap around consistently:

    sum((x - zx) * (y - zy)) = sum(x * y) - zy * sum(x) - zx * sum(y) + K * zx * zy
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ircomp.analysis.bodies import (
    EXTENSIONS,
    as_contraction,
    inputs_of,
    is_elementwise,
    is_map,
    uses_position,
)
from ircomp.analysis.patterns import ANYTHING, Pattern, formula, through
from ircomp.analysis.ranges import Range, Ranges
from ircomp.analysis.uses import users_in
from ircomp.ir import I8, I16, I32, AffineMap, Block, Module, Op, ScalarType, Size, Value, index
from ircomp.lib.formula import Term, compute, size_term
from ircomp.ops import build
from ircomp.ops.rewrite import TensorRewriter
from ircomp.ops.scalar import scalar_of
from ircomp.ops.structured import generic_of
from ircomp.passes.canonical import with_all_extents
from ircomp.passes.common import part_of_body
from ircomp.records import record


@record()
class _Factor:
    """``tensor`` is ``main - zero_point``, which are values in the body of its op. Without ``main``
    it is narrowed as it stands."""

    tensor: Value
    type: ScalarType
    unsigned: bool
    main: Value | None = None
    zero_point: Value | None = None


@formula
def _difference(main: Pattern, zero_point: Pattern) -> Pattern:
    """Any value matches. Only a difference has a ``main`` and a ``zero_point``."""
    return through(["arith.extsi"], ((main - zero_point) | ANYTHING).named("unextended"))


def _is_steady(op: Op, zero_point: Value, map: AffineMap, summed: Sequence[int]) -> bool:
    """Whether a value of ``op``'s body is the same all along K, for a contraction that reads the
    result through ``map``. Under windows, it has to be one number."""
    maps = generic_of(op).maps
    reads = (maps[number].after(maps[-1].inverse()) for number in inputs_of(op, zero_point))
    axes = {axis for read in reads for axis in read.used if op.result.shape[axis] != 1}
    if not map.is_projection:
        return not axes
    return all(map.positions[axis] not in (None, *summed) for axis in axes)


def _narrowest(range: Range) -> tuple[ScalarType, bool] | None:
    for type, unsigned in ((I8, False), (I8, True), (I16, False)):
        if range.within(Range.unsigned(type.bits) if unsigned else Range.signed(type.bits)):
            return type, unsigned
    return None


def _only_truncated(value: Value, users: Sequence[Op | None]) -> bool:
    """Whether every use looks at the low 32 bits alone."""
    for user in users:
        if user is None or not is_elementwise(user) or value in user.captures:
            return False
        (body,) = user.regions
        args = {arg for arg, operand in zip(body.args, user.operands) if operand is value}
        readers = {op.kind.name for op in body.ops if not args.isdisjoint(op.inputs)}
        if not args.isdisjoint(body.results) or not readers <= {"arith.trunci"}:
            return False
    return True


class _Narrower(TensorRewriter):
    def __init__(self) -> None:
        super().__init__()
        self.ranges = Ranges()
        self.users: dict[Value, list[Op | None]] = {}

    def body(self, block: Block, args: Sequence[Value]) -> list[Value]:
        if contractions := [op.result for op in block.ops if as_contraction(op)]:
            users = users_in(block)
            self.users.update({result: users[result] for result in contractions})
        return super().body(block, args)

    def _range(self, tensor: Value, unsigned: bool) -> Range:
        signed = self.ranges.of(tensor)
        return signed.as_unsigned(tensor.element) if unsigned else signed

    def _factor(
        self, tensor: Value, map: AffineMap, unsigned: bool, summed: Sequence[int]
    ) -> _Factor | None:
        op = tensor.owner
        whole = self._range(tensor, unsigned)
        narrowest = _narrowest(whole)
        if not op or not is_map(op) or uses_position(op) or whole != self.ranges.of(tensor):
            return narrowest and _Factor(tensor, *narrowest)
        self.ranges.enter(op)
        found = next(_difference.matches(op.regions[0].results[0]))
        undivided = narrowest and _Factor(tensor, *narrowest, found["unextended"])
        if "zero_point" not in found:
            return undivided
        main, zero_point = found["main"], found["zero_point"]
        x, z = self.ranges.of(main), self.ranges.of(zero_point)
        byte = _narrowest(x)
        may_wrap = not x.minus(z).within(Range.signed(main.element.bits))
        if not byte or byte[0] is not I8 or may_wrap or not _is_steady(op, zero_point, map, summed):
            return undivided
        if z == (0, 0):
            return _Factor(tensor, *byte, main)
        if narrowest and narrowest[0] is I8 and not map.has_windows:
            return undivided
        return _Factor(tensor, *byte, main, zero_point)

    def visit(self, op: Op) -> Sequence[Value]:
        contraction = as_contraction(op)
        if not contraction or op.result.element.kind != "int" or op.result.element.bits < 32:
            return self.copy(op)
        kind = generic_of(op)
        summed = contraction.roles.k
        signs = contraction.unsigned
        found = (self._factor(*given, summed) for given in zip(op.operands, kind.maps, signs))
        factors = [factor for factor in found if factor]
        narrower = any(factor.type.bits < factor.tensor.element.bits for factor in factors)
        extents = kind.extents([value.shape for value in self.mapped(op.operands)])
        count = index.product(extents[loop] for loop in summed)
        gains = len(factors) == 2 and (narrower or op.result.element.bits > 32)
        if not gains or not self._fits_32_bits(op, signs, count):
            return self.copy(op)
        ins = list(map(self._narrow_factor, factors, signs))
        return [self._narrowed(op, factors, ins, extents, count)]

    def _fits_32_bits(self, op: Op, unsigned: Sequence[bool], count: Size) -> bool:
        if op.result.element is I32 or _only_truncated(op.result, self.users[op.result]):
            return True
        product = Range.times(*map(self._range, op.operands[:2], unsigned))
        return isinstance(count, int) and product.times(Range(0, count)).within(Range.signed(32))

    def _part(
        self, factor: _Factor, part: Value, type: ScalarType, dropped: Sequence[int] = ()
    ) -> Value:
        """A tensor of one value of a factor's body, less some axes that it does not vary in."""
        op = factor.tensor.owner
        assert op
        name, operands = scalar_of(part)
        if name in EXTENSIONS and operands[0].element is type:
            return self._part(factor, operands[0], type, dropped)
        kind = generic_of(op)
        numbers = inputs_of(op, part)
        shape = [1 if axis in dropped else n for axis, n in enumerate(self[factor.tensor].shape)]
        ins = self.mapped(op.operands[number] for number in numbers)
        maps = [kind.maps[number].after(kind.maps[-1].inverse()) for number in numbers]
        as_given = part in op.regions[0].args and part.element is type and not dropped
        if as_given and maps[0] == AffineMap.identity(len(shape)):
            return ins[0]

        def body(*given: Value) -> Value:
            return build.convert(self, part_of_body(self, op, part, given), type)

        key = ("part", part, type, tuple(dropped))
        return build.once(self, key, lambda: build.elementwise(self, ins, type, body, shape, maps))

    def _narrow_factor(self, factor: _Factor, unsigned: bool) -> Value:
        if factor.main:
            return self._part(factor, factor.main, factor.type)
        convert = partial(build.convert, self, to=factor.type, unsigned=unsigned)
        tensor = self[factor.tensor]
        if tensor.element is factor.type:
            return tensor
        return build.elementwise(self, [tensor], factor.type, convert)

    def _sums(
        self, x: Value, unsigned: bool, map: AffineMap, out_map: AffineMap, extents: Sequence[Size]
    ) -> tuple[Value, AffineMap]:
        """The sums of one factor along K, and their map from the result's dims."""
        loops = map.used
        onto = AffineMap.select(map.dims, loops).inverse()
        kept = AffineMap.select(map.dims, [loop for loop in loops if loop in out_map.used])
        maps = [map.after(onto), kept.after(onto)]
        extra, extra_maps = with_all_extents(self, maps, [extents[loop] for loop in loops])
        zeros = build.full(self, [extents[loop] for loop in kept.used], I32, 0)
        ins, maps = [x, *extra], [maps[0], *extra_maps, maps[1]]
        sums = compute(self, ins, zeros, maps, lambda *args: args[-1] + args[0].to(I32, unsigned))
        return sums, kept.after(out_map.inverse())

    def _narrowed(
        self, op: Op, factors: list[_Factor], ins: list[Value], extents: Sequence[Size], count: Size
    ) -> Value:
        """``ins`` hold the factors in their narrow types, without their zero points."""
        maps = generic_of(op).maps
        initial = self[op.operands[2]]

        def multiply_add(x: Term, y: Term, total: Term) -> Term:
            return total + x.to(I32, factors[0].unsigned) * y.to(I32, factors[1].unsigned)

        raw = compute(self, ins, build.full(self, initial.shape, I32, 0), maps, multiply_add)
        whole = AffineMap.identity(len(initial.shape))
        parts = [(initial, whole), (raw, whole)]
        for side, other in ((0, 1), (1, 0)):
            if zero_point := factors[side].zero_point:
                places = maps[side].after(maps[2].inverse())
                if not maps[side].is_projection:  # Then the zero point is one number.
                    places = AffineMap(places.dims, (0,) * len(places.results))
                dropped = [axis for axis, place in enumerate(places.results) if place == 0]
                parts.append((self._part(factors[side], zero_point, I32, dropped), places))
                unsigned = factors[other].unsigned
                parts.append(self._sums(ins[other], unsigned, maps[other], maps[2], extents))
        depth = size_term(self, count)

        def corrected(start: Term, total: Term, *rest: Term) -> Term:
            zero_points, sums = rest[:-1:2], rest[1::2]
            for zero_point, of_other in zip(zero_points, sums):
                total -= zero_point * of_other
            if len(zero_points) == 2:
                total += zero_points[0] * zero_points[1] * depth.to(I32)
            return start + total.to(start.type)

        tensors, read = zip(*parts)
        out = build.empty(self, raw.shape, initial.element)
        return compute(self, tensors, out, [*read, whole], corrected)


def narrow_contractions(module: Module) -> Module:
    return _Narrower().module(module)
