"""The numbers of a graph: sizes, and the floats and conditions that are made from them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from ircomp import lib
from ircomp.ir import F64, I1, I64, ScalarType, Size, index
from ircomp.ir.index import Expr
from ircomp.lib import Term, activations
from ircomp.ops import build
from ircomp.ops.builder import Builder

#: An integer that only the run knows is an ``Expr``; such a float or condition is a ``Term``.
Number: TypeAlias = Size | float | complex | Term


def term(b: Builder, x: Number, element: ScalarType, unsigned: bool = False) -> Term:
    if isinstance(x, Term | Expr):
        return (x if isinstance(x, Term) else lib.size_term(b, x)).cast(element, unsigned)
    if element.kind == "int":
        x = bool(x) if element is I1 else int(x.real)
    return Term(b, build.constant(b, element, x), unsigned)


def is_float(x: Number) -> bool:
    return isinstance(x, float) or (isinstance(x, Term) and x.type.kind == "float")


def floor_divide(x: Term, y: Term) -> Term:
    if x.type.kind == "int":
        return x / y if x.unsigned else x.op("arith.floordivsi", y)
    # As in Python: 1 // 0.1 is 9, although the quotient rounds to 10.
    exact = ((x - activations.remainder(x, y, like_divisor=True)) / y).math("roundeven")
    is_plain = y.equals(0) | (abs(y).equals(math.inf) & ~(x * y < 0) & ~x.is_nan())
    infinite = (abs(y).equals(math.inf) & (abs(x) < math.inf)).select(x.like(-1), exact)
    return is_plain.select(x / y, infinite)


def _rounded(name: str) -> Callable[[Term], Term]:
    return lambda x: x.math(name).cast(I64) if x.type.kind == "float" else x


#: Python's operators and functions on numbers, by name.
OPERATIONS: dict[str, Callable[..., Term]] = {
    **{name: getattr(operator, name) for name in "add sub mul neg pos abs lt le gt ge".split()},
    **{name: _rounded(name) for name in ("floor", "ceil", "trunc")},
    "round": _rounded("roundeven"), "sym_int": _rounded("trunc"),
    "sym_float": lambda x: x.cast(F64), "sym_sqrt": lambda x: x.cast(F64).math("sqrt"),
    "truediv": lambda x, y: x.cast(F64) / y.cast(F64), "floordiv": floor_divide,
    "mod": lambda x, y: activations.remainder(x, y, like_divisor=True), "pow": activations.power,
    "sym_min": Term.min, "sym_max": Term.max, "sym_sum": lambda x, *rest: sum(rest, x),
    "eq": Term.equals, "ne": lambda x, y: ~x.equals(y), "sym_not": lambda x: x.equals(0),
    "and_": operator.and_, "or_": operator.or_, "sym_ite": lambda c, x, y: c.cast(I1).select(x, y),
}  # fmt: skip
#: Those that the algebra of sizes has too, where the divisor is not negative.
_ON_SIZES: dict[str, Callable[..., Size]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "floordiv": index.OPERATORS["floordiv"], "mod": index.OPERATORS["mod"],
    "sym_min": index.minimum, "sym_max": index.maximum, "sym_sum": lambda *x: index.total(x),
}  # fmt: skip


def calculate(b: Builder, name: str, *operands: Any) -> Number:
    are_sizes = all(type(x) in (int, Expr) for x in operands)
    divides = name in ("floordiv", "mod")
    if are_sizes and name in _ON_SIZES and (not divides or index.nonnegative(operands[1])):
        return _ON_SIZES[name](*operands)
    are_conditions = name in ("and_", "or_") and not are_sizes
    element = F64 if any(map(is_float, operands)) else I1 if are_conditions else I64
    result = OPERATIONS[name](*(term(b, x, element) for x in operands))
    return lib.size_of(result) if result.type is I64 else result
