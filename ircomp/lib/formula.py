"""Python operators that build scalar ops, so that a lowering reads like its formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from ircomp.ir import I1, AffineMap, Block, ScalarType, Size, Value
from ircomp.ops import build
from ircomp.ops.builder import Builder, require
from ircomp.ops.scalar import real_type
from ircomp.ops.structured import LoopIndex, Spelling

Operand: TypeAlias = "Term | float"


class Term:
    """A scalar value. A plain number beside it becomes a constant of its type.

    Integers are signed. As in the named linalg ops, ``i1`` adds with or and multiplies with and.
    """

    def __init__(self, b: Builder, value: Value) -> None:
        require(not value.is_tensor, f"expected a scalar, found {value.type}")
        self.b, self.value, self.type = b, value, value.element

    def like(self, other: Operand) -> Term:
        if isinstance(other, Term):
            return other
        return Term(self.b, build.constant(self.b, self.type, other))

    def op(self, name: str, *others: Operand, to: ScalarType | None = None) -> Term:
        operands = [self.like(other).value for other in others]
        return Term(self.b, build.scalar(self.b, name, self.value, *operands, to=to))

    def by_kind(self, on_floats: str, on_integers: str, other: Operand) -> Term:
        return self.op(f"arith.{on_integers if self.type.kind == 'int' else on_floats}", other)

    def to(self, type: ScalarType, unsigned: bool = False) -> Term:
        if type.kind == "complex" and type is not self.type:
            real, imaginary = self.parts if self.type.kind == "complex" else (self, self.like(0))
            return real.to(real_type(type), unsigned).plus_i(imaginary.to(real_type(type)))
        return Term(self.b, build.convert(self.b, self.value, type, unsigned))

    def bitcast(self, type: ScalarType) -> Term:
        return self if type is self.type else self.op("arith.bitcast", to=type)

    @property
    def parts(self) -> tuple[Term, Term]:
        return self.op("complex.re"), self.op("complex.im")

    def plus_i(self, imaginary: Operand) -> Term:
        return self.op("complex.create", imaginary)

    def __add__(self, other: Operand) -> Term:
        if self.type.kind == "complex":
            (a, b), (c, d) = self.parts, self.like(other).parts
            return (a + c).plus_i(b + d)
        return self.by_kind("addf", "ori" if self.type is I1 else "addi", other)

    def __sub__(self, other: Operand) -> Term:
        if self.type.kind == "complex":
            (a, b), (c, d) = self.parts, self.like(other).parts
            return (a - c).plus_i(b - d)
        return self.by_kind("subf", "subi", other)

    def __mul__(self, other: Operand) -> Term:
        if self.type.kind == "complex":
            (a, b), (c, d) = self.parts, self.like(other).parts
            return (a * c - b * d).plus_i(a * d + b * c)
        return self.by_kind("mulf", "andi" if self.type is I1 else "muli", other)

    def __truediv__(self, other: Operand) -> Term:
        if self.type.kind == "complex":
            (a, b), (c, d) = self.parts, self.like(other).parts
            largest = abs(c).max(abs(d))  # Scaling first keeps the squares from overflowing.
            p, q = c / largest, d / largest
            norm = c * p + d * q
            zero = largest.compare("oeq", 0)
            real = zero.select(a / largest, (a * p + b * q) / norm)
            return real.plus_i(zero.select(b / largest, (b * p - a * q) / norm))
        return self.by_kind("divf", "divsi", other)

    def __neg__(self) -> Term:
        return self.like(0) - self if self.type.kind == "int" else self.op("arith.negf")

    def __abs__(self) -> Term:
        return self.op("math.absi" if self.type.kind == "int" else "math.absf")

    def __and__(self, other: Operand) -> Term:
        return self.op("arith.andi", other)

    def __or__(self, other: Operand) -> Term:
        return self.op("arith.ori", other)

    def __xor__(self, other: Operand) -> Term:
        return self.op("arith.xori", other)

    def __invert__(self) -> Term:
        return self ^ -1

    def __lt__(self, other: Operand) -> Term:
        return self.compare("slt" if self.type.kind == "int" else "olt", other)

    def __le__(self, other: Operand) -> Term:
        return self.compare("sle" if self.type.kind == "int" else "ole", other)

    def __gt__(self, other: Operand) -> Term:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Term:
        return self.like(other) <= self

    def equals(self, other: Operand) -> Term:
        if self.type.kind == "complex":
            (a, b), (c, d) = self.parts, self.like(other).parts
            return a.equals(c) & b.equals(d)
        return self.compare("eq" if self.type.kind == "int" else "oeq", other)

    def compare(self, predicate: str, other: Operand) -> Term:
        return Term(self.b, build.compare(self.b, predicate, self.value, self.like(other).value))

    def max(self, other: Operand) -> Term:
        return self.by_kind("maximumf", "maxsi", other)

    def min(self, other: Operand) -> Term:
        return self.by_kind("minimumf", "minsi", other)

    def select(self, chosen: Term, otherwise: Operand) -> Term:
        return self.op("arith.select", chosen, chosen.like(otherwise))


def on_terms(b: Builder, formula: Callable[..., Term | Sequence[Term]]) -> build.Body:
    """``formula`` as the body of an op."""

    def body(*args: Value) -> list[Value]:
        found = formula(*(Term(b, arg) for arg in args))
        return [term.value for term in ([found] if isinstance(found, Term) else found)]

    return body


def applied(region: Block, *terms: Term) -> list[Term]:
    """What ``region`` yields for these arguments."""
    b = terms[0].b
    return [Term(b, value) for value in b.inline(region, [term.value for term in terms])]


def compute(
    b: Builder,
    ins: Sequence[Value],
    out: Value,
    maps: Sequence[AffineMap],
    formula: Callable[..., Term],
    spelling: Spelling | None = None,
) -> Value:
    """A structured op with one result. ``formula`` takes an element of each operand."""
    require(len(maps) == len(ins) + 1, "expected one indexing map for each operand")
    return build.generic(b, ins, [out], maps, on_terms(b, formula), spelling)[0]


def tabulate(
    b: Builder, shape: Sequence[Size], element: ScalarType, formula: Callable[..., Term]
) -> Value:
    """A new tensor of ``formula(*indices)``."""
    return build.generate(b, shape, element, lambda *at: on_terms(b, formula)(*at)[0])


def size_term(b: Builder, size: Size) -> Term:
    return Term(b, build.index_value(b, size))


def loop_index(b: Builder, loop: int) -> Term:
    return Term(b, b.value(LoopIndex(loop)))


def element_at(b: Builder, source: Value, at: Sequence[Term]) -> Term:
    return Term(b, build.extract(b, source, [term.value for term in at]))
