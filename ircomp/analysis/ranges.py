"""The least and greatest value that an integer, or any element of an integer tensor, can have."""

from __future__ import annotations

from typing import NamedTuple

from ircomp.analysis.bodies import is_elementwise
from ircomp.ir import Op, ScalarType, Value
from ircomp.ops.movement import AnyPack, InsertSlice, Movement, Pad
from ircomp.ops.scalar import Scalar, data_of

#: How many ops back a range is followed.
_DEEPEST = 60


class Range(NamedTuple):
    """Both ends are included, and the bits are read as signed."""

    low: int
    high: int

    @staticmethod
    def signed(bits: int) -> Range:
        return Range(-(1 << (bits - 1)), (1 << (bits - 1)) - 1)

    @staticmethod
    def unsigned(bits: int) -> Range:
        return Range(0, (1 << bits) - 1)

    @staticmethod
    def around(*numbers: int) -> Range:
        return Range(min(numbers), max(numbers))

    def within(self, other: Range) -> bool:
        return other.low <= self.low and self.high <= other.high

    def as_unsigned(self, type: ScalarType) -> Range:
        return self if self.low >= 0 else Range.unsigned(type.bits)

    def minus(self, other: Range) -> Range:
        return Range(self.low - other.high, self.high - other.low)

    def times(self, other: Range) -> Range:
        return Range.around(*(a * b for a in self for b in other))


class Ranges:
    def __init__(self) -> None:
        self._known: dict[Value, Range] = {}
        #: The operand that each argument of a body stands for.
        self._operands: dict[Value, Value] = {}

    def enter(self, op: Op) -> None:
        """Make the values in the body of a structured op known."""
        self._operands.update(zip(op.regions[0].args, op.operands))

    def of(self, value: Value, depth: int = _DEEPEST) -> Range:
        if value not in self._known:
            whole = Range.signed(value.element.bits)
            found = self._derive(value, depth - 1) if depth else None
            # Anything that does not fit may have wrapped around.
            self._known[value] = found if found and found.within(whole) else whole
        return self._known[value]

    def _derive(self, value: Value, depth: int) -> Range | None:
        op = value.owner
        data = data_of(value)
        if value in self._operands:
            return self.of(self._operands[value], depth)
        if data is not None and data.size and value.element.bits > 1:
            return Range(*data.bounds())
        if op is None or any(v.element.kind != "int" for v in op.operands if not op.regions):
            return None
        if is_elementwise(op):
            self.enter(op)
            return self.of(op.regions[0].results[op.results.index(value)], depth)
        if isinstance(op.kind, Movement) and not isinstance(op.kind, AnyPack | InsertSlice):
            tensors = [operand for operand in op.operands if operand.is_tensor]
            sources = op.operands[:2] if isinstance(op.kind, Pad) else tensors
            return Range.around(*(end for source in sources for end in self.of(source, depth)))
        if isinstance(op.kind, Scalar):
            return _after(op, [self.of(operand, depth) for operand in op.operands])
        return None


def _after(op: Op, operands: list[Range]) -> Range | None:
    a, b = operands[0], operands[-1]
    match op.kind.name.partition(".")[2]:
        case "extsi" | "trunci" | "index_cast":
            return a
        case "extui" | "index_castui":
            return a.as_unsigned(op.operands[0].element)
        case "addi":
            return Range(a.low + b.low, a.high + b.high)
        case "subi":
            return a.minus(b)
        case "muli":
            return a.times(b)
        case "maxsi":
            return Range(max(a.low, b.low), max(a.high, b.high))
        case "minsi":
            return Range(min(a.low, b.low), min(a.high, b.high))
        case "select":
            return Range.around(*operands[1], *b)
        case "andi" if a.low >= 0 or b.low >= 0:
            return Range(0, min(side.high for side in (a, b) if side.low >= 0))
        case "shrsi" | "shrui" if b.low == b.high and b.low >= 0:
            start = a if op.kind.name.endswith("si") else a.as_unsigned(op.result.element)
            return Range(start.low >> b.low, start.high >> b.low)
    return None
