"""Python operators that build scalar ops, so that a lowering reads like its formula."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ircomp.errors import Error
from ircomp.ir import I1, AffineMap, Block, ScalarType, Size, Value
from ircomp.ops import build
from ircomp.ops.builder import Builder, require
from ircomp.ops.scalar import real_type
from ircomp.ops.structured import LoopIndex, Spelling

Operand: TypeAlias = "Term | float"


class Term:
    """A scalar value. A plain number beside it becomes a constant of its type.

    Integers are signed unless it says otherwise. As in the named linalg ops, ``i1`` adds with or
    and multiplies with and.
    """

    def __init__(self, b: Builder, value: Value, unsigned: bool = False) -> None:
        if value.is_tensor:
            raise Error(f"expected a scalar, found {value.type}")
        self.b, self.value, self.type = b, value, value.element
        self.unsigned = unsigned and self.type.kind == "int"

    def like(self, other: Operand) -> Term:
        if isinstance(other, Term):
            return other
        return Term(self.b, build.constant(self.b, self.type, other), self.unsigned)

    def op(self, name: str, *others: Operand, to: ScalarType | None = None) -> Term:
        operands = [self.like(other).value for other in others]
        return Term(self.b, build.scalar(self.b, name, self.value, *operands, to=to), self.unsigned)

    def by_kind(self, on_floats: str, on_integers: str, other: Operand) -> Term:
        """``si`` in the name of the op on integers becomes ``ui`` for unsigned ones."""
        name = on_integers.replace("si", "ui") if self.unsigned else on_integers
        return self.op(f"arith.{name if self.type.kind == 'int' else on_floats}", other)

    def cast(self, type: ScalarType, unsigned: bool = False) -> Term:
        """As NumPy converts: ``unsigned`` is the result's sign, and true is 1."""
        if type is I1:
            return self if self.type is I1 else ~self.equals(0)
        is_unsigned = self.unsigned or self.type is I1 if self.type.kind == "int" else unsigned
        return Term(self.b, self.to(type, is_unsigned).value, unsigned)

    def to(self, type: ScalarType, unsigned: bool = False) -> Term:
        """As the named linalg ops convert: ``unsigned`` is the sign of whichever is an integer."""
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
            return _complex_quotient(*self.parts, *self.like(other).parts)
        return self.by_kind("divf", "divsi", other)

    def __radd__(self, other: float) -> Term:
        return self.like(other) + self

    def __rsub__(self, other: float) -> Term:
        return self.like(other) - self

    def __rmul__(self, other: float) -> Term:
        return self.like(other) * self

    def __rtruediv__(self, other: float) -> Term:
        return self.like(other) / self

    def math(self, name: str, *others: Operand) -> Term:
        return self.op(f"math.{name}", *others)

    def clamp(self, low: Operand, high: Operand) -> Term:
        return self.max(low).min(high)

    def __neg__(self) -> Term:
        return self.like(0) - self if self.type.kind == "int" else self.op("arith.negf")

    def __abs__(self) -> Term:
        return (
            self
            if self.unsigned
            else self.op("math.absi" if self.type.kind == "int" else "math.absf")
        )

    def __and__(self, other: Operand) -> Term:
        return self.op("arith.andi", other)

    def __or__(self, other: Operand) -> Term:
        return self.op("arith.ori", other)

    def __xor__(self, other: Operand) -> Term:
        return self.op("arith.xori", other)

    def __invert__(self) -> Term:
        return self ^ -1

    def __lt__(self, other: Operand) -> Term:
        return self._ordered("lt", other)

    def __le__(self, other: Operand) -> Term:
        return self._ordered("le", other)

    def __gt__(self, other: Operand) -> Term:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Term:
        return self.like(other) <= self

    def _ordered(self, relation: str, other: Operand) -> Term:
        sign = "u" if self.unsigned or self.type is I1 else "s"
        return self.compare((sign if self.type.kind == "int" else "o") + relation, other)

    def is_nan(self) -> Term:
        return ~self.equals(self)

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
        picked = self.op("arith.select", chosen, chosen.like(otherwise))
        return Term(self.b, picked.value, chosen.unsigned)


def _complex_quotient(a: Term, b: Term, c: Term, d: Term) -> Term:
    """``(a + bi) / (c + di)``, with C's results for a zero or an infinity, as in MLIR."""

    def is_infinite(x: Term) -> Term:
        return abs(x).equals(math.inf)

    def direction(x: Term) -> Term:
        return is_infinite(x).select(x.like(1), 0).op("math.copysign", x)

    def towards(size: float, a: Term, b: Term, c: Term, d: Term) -> Term:
        return ((a * c + b * d) * size).plus_i((b * c - a * d) * size)

    largest = abs(c).max(abs(d))  # Scaling first keeps the squares from overflowing.
    p, q = c / largest, d / largest
    real, imaginary = ((top / (c * p + d * q)) for top in (a * p + b * q, b * p - a * q))
    result = real.plus_i(imaginary)
    failed = real.is_nan() & imaginary.is_nan()
    infinity = c.like(math.inf).op("math.copysign", c)
    for applies, special in (
        (is_infinite(c) | is_infinite(d), towards(0, a, b, direction(c), direction(d))),
        (
            (is_infinite(a) | is_infinite(b)) & (largest < math.inf),
            towards(math.inf, direction(a), direction(b), c, d),
        ),
        (largest.equals(0), (a * infinity).plus_i(b * infinity)),
    ):
        result = (failed & applies).select(special, result)
    return result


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


def multiply_add(unsigned: bool = False) -> Callable[..., Term]:
    """``out + a * b`` in the output's type. Two more inputs are the factors' zero points."""

    def formula(*terms: Term) -> Term:
        out = terms[-1]
        a, b, *zeros = (term.to(out.type, unsigned) for term in terms[:-1])
        return out + ((a - zeros[0]) * (b - zeros[1]) if zeros else a * b)

    return formula
