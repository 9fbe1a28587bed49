"""Bring integer contractions down to the narrowest factors that their value ranges allow.

A factor ``x - z``, where ``x`` fits a byte and the zero point ``z`` is the same all along K, is
multiplied out. That is exact, since integers wrap around consistently:

    sum((x - zx) * (y - zy)) = sum(x * y) - zy * sum(x) - zx * sum(y) + K * zx * zy
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ircomp.analysis.bodies import (
    EXTENSIONS,
    Contraction,
    as_contraction,
    is_elementwise,
    scalar_of,
    uses_position,
)
from ircomp.analysis.ranges import Range, Ranges
from ircomp.analysis.uses import users_in
from ircomp.ir import I8, I16, I32, AffineMap, Block, Module, Op, ScalarType, Size, Value, index
from ircomp.ops import build
from ircomp.ops.rewrite import Rewriter
from ircomp.ops.structured import generic_of
from ircomp.passes.canonical import with_all_extents
from ircomp.passes.expose import inputs_of, multiply_add, part_of_body


@dataclass(frozen=True, slots=True)
class _Factor:
    """``tensor`` is ``main - zero_point``, which are values in the body of its op. Without ``main``
    it is narrowed as it stands."""

    tensor: Value
    type: ScalarType
    unsigned: bool
    main: Value | None = None
    zero_point: Value | None = None


def _narrowest(range: Range) -> tuple[ScalarType, bool] | None:
    choices = (
        (Range.signed(8), I8, False),
        (Range.unsigned(8), I8, True),
        (Range.signed(16), I16, False),
    )
    return next(((type, unsigned) for fits, type, unsigned in choices if range.within(fits)), None)


def _only_truncated(value: Value, users: Sequence[Op | None]) -> bool:
    """Whether every use looks at the low 32 bits alone."""
    for user in users:
        if user is None or not is_elementwise(user) or value in user.captures:
            return False
        (body,) = user.regions
        args = {arg for arg, operand in zip(body.args, user.operands) if operand is value}
        readers = [op for op in body.ops if not args.isdisjoint(op.inputs)]
        if not args.isdisjoint(body.results) or any(
            op.kind.name != "arith.trunci" for op in readers
        ):
            return False
    return True


class _Narrower(Rewriter):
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
        return (
            self.ranges.of(tensor).as_unsigned(tensor.element)
            if unsigned
            else self.ranges.of(tensor)
        )

    def _factor(
        self, tensor: Value, map: AffineMap, unsigned: bool, summed: Sequence[int]
    ) -> _Factor | None:
        op, whole = tensor.owner, self._range(tensor, unsigned)
        narrowest = _narrowest(whole)
        if (
            op
            and is_elementwise(op)
            and len(op.results) == 1
            and not (op.has_effect or uses_position(op))
            and whole == self.ranges.of(tensor)
        ):
            self.ranges.enter(op)
            main, zero_point = op.regions[0].results[0], None
            while (step := scalar_of(main))[0] == "arith.extsi":
                (main,) = step[1]
            name, parts = scalar_of(main)
            if name == "arith.subi":
                x, z = (self.ranges.of(part) for part in parts)
                loops = generic_of(op).maps[-1].inverse().after(map)
                varies = {
                    loop
                    for n in inputs_of(op, parts[1])
                    for loop in generic_of(op).maps[n].after(loops).used
                }
                fits, exact = _narrowest(x), x.minus(z).within(Range.signed(main.element.bits))
                needed = z == (0, 0) or not narrowest or narrowest[0] is not I8
                if (
                    fits
                    and fits[0] is I8
                    and exact
                    and needed
                    and varies.isdisjoint(summed)
                    and map.is_projection
                ):
                    main, zero_point, narrowest = parts[0], None if z == (0, 0) else parts[1], fits
            return narrowest and _Factor(tensor, *narrowest, main, zero_point)
        return narrowest and _Factor(tensor, *narrowest)

    def visit(self, op: Op) -> Sequence[Value]:
        contraction = as_contraction(op)
        if not contraction or op.result.element.kind != "int" or op.result.element.bits < 32:
            return self.copy(op)
        kind, summed = generic_of(op), contraction.roles.k
        found = [
            self._factor(*given, summed)
            for given in zip(op.operands, kind.maps, contraction.unsigned)
        ]
        factors = [factor for factor in found if factor]
        narrower = any(factor.type.bits < factor.tensor.element.bits for factor in factors)
        extents = kind.extents([value.shape for value in self.mapped(op.operands)])
        if (
            len(factors) < 2
            or not (narrower or op.result.element.bits > 32)
            or not self._fits_32_bits(op, contraction, extents)
        ):
            return self.copy(op)
        return [
            self._narrowed(op, factors, extents, index.product(extents[loop] for loop in summed))
        ]

    def _fits_32_bits(self, op: Op, contraction: Contraction, extents: Sequence[Size]) -> bool:
        left, right = map(self._range, op.operands[:2], contraction.unsigned)
        count = index.product(extents[loop] for loop in contraction.roles.k)
        small = isinstance(count, int) and left.times(right).times(Range(0, count)).within(
            Range.signed(32)
        )
        return (
            op.result.element is I32 or small or _only_truncated(op.result, self.users[op.result])
        )

    def _part(
        self, factor: _Factor, part: Value, type: ScalarType, dropped: Sequence[int] = ()
    ) -> Value:
        """A tensor of one value of a factor's body, less some axes that it does not vary in."""
        op = factor.tensor.owner
        assert op
        name, operands = scalar_of(part)
        if name in EXTENSIONS and operands[0].element is type:
            return self._part(factor, operands[0], type, dropped)
        kind, numbers = generic_of(op), inputs_of(op, part)
        shape = [1 if axis in dropped else n for axis, n in enumerate(self[factor.tensor].shape)]
        ins = self.mapped(op.operands[number] for number in numbers)
        maps = [kind.maps[number].after(kind.maps[-1].inverse()) for number in numbers]
        args = [op.regions[0].args[number] for number in numbers]
        as_given = part in args and part.element is type and not dropped
        if as_given and maps[0] == AffineMap.identity(len(shape)):
            return ins[0]

        def compute(*given: Value) -> Value:
            return build.convert(self, part_of_body(self, op, part, dict(zip(args, given))), type)

        key = ("part", part, type, tuple(dropped))
        if key not in self.available:
            self.available[key] = (build.elementwise(self, ins, type, compute, shape, maps),)
        return self.available[key][0]

    def _bytes(self, factor: _Factor, unsigned: bool) -> Value:
        tensor = self[factor.tensor]
        if factor.main:
            return self._part(factor, factor.main, factor.type)
        if tensor.element is factor.type:
            return tensor
        return build.elementwise(
            self,
            [tensor],
            factor.type,
            lambda x: build.convert(self, x, factor.type, unsigned),
        )

    def _sums(
        self,
        tensor: Value,
        unsigned: bool,
        map: AffineMap,
        out_map: AffineMap,
        extents: Sequence[Size],
    ) -> tuple[Value, AffineMap]:
        """The sums of one factor along K, and their map from the result's dims."""
        loops = map.used
        onto = AffineMap.select(map.dims, loops).inverse()
        kept = AffineMap.select(map.dims, [loop for loop in loops if loop in out_map.used])
        maps = [map.after(onto), kept.after(onto)]
        extra, extra_maps = with_all_extents(self, maps, [extents[loop] for loop in loops])
        zeros = build.full(self, [extents[loop] for loop in kept.used], I32, 0)

        def add(*args: Value) -> list[Value]:
            return [
                build.scalar(
                    self, "arith.addi", args[-1], build.convert(self, args[0], I32, unsigned)
                )
            ]

        (sums,) = build.generic(
            self, [tensor, *extra], [zeros], [maps[0], *extra_maps, maps[1]], add
        )
        return sums, kept.after(out_map.inverse())

    def _narrowed(
        self, op: Op, factors: Sequence[_Factor], extents: Sequence[Size], count: Size
    ) -> Value:
        maps, initial = generic_of(op).maps, self[op.operands[2]]
        contraction = as_contraction(op)
        assert contraction
        tensors, whole = (
            list(map(self._bytes, factors, contraction.unsigned)),
            AffineMap.identity(len(initial.shape)),
        )

        def product(x: Value, y: Value, total: Value) -> list[Value]:
            wide = (
                build.convert(self, v, I32, factor.unsigned) for v, factor in zip((x, y), factors)
            )
            return multiply_add(self, *wide, total)  # type: ignore[call-arg]

        (raw,) = build.generic(
            self, tensors, [build.full(self, initial.shape, I32, 0)], maps, product
        )
        corrections: list[tuple[Value, AffineMap]] = []
        for side, factor in enumerate(factors):
            if factor.zero_point:
                places = maps[side].after(maps[2].inverse())
                dropped = [axis for axis, place in enumerate(places.results) if place == 0]
                corrections.append((self._part(factor, factor.zero_point, I32, dropped), places))
                corrections.append(
                    self._sums(
                        tensors[1 - side],
                        factors[1 - side].unsigned,
                        maps[1 - side],
                        maps[2],
                        extents,
                    )
                )

        def corrected(start: Value, total: Value, *terms: Value) -> Value:
            for zero_point, sums in zip(terms[::2], terms[1::2]):
                total = build.scalar(
                    self, "arith.subi", total, build.scalar(self, "arith.muli", zero_point, sums)
                )
            if len(terms) == 4:
                both = build.scalar(self, "arith.muli", terms[0], terms[2])
                (total,) = multiply_add(self, both, build.convert(self, depth, I32), total)
            return build.scalar(
                self, "arith.addi", start, build.convert(self, total, start.element)
            )

        depth = build.index_value(self, count)
        ins = [initial, raw, *(tensor for tensor, _ in corrections)]
        return build.elementwise(
            self,
            ins,
            initial.element,
            corrected,
            raw.shape,
            [whole, whole, *(m for _, m in corrections)],
        )


def narrow_contractions(module: Module) -> Module:
    return _Narrower().module(module)
