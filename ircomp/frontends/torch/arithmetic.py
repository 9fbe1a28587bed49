"""Python's operators and functions on numbers that are known only at run time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ircomp import lib
from ircomp.errors import Unsupported
from ircomp.frontends.torch.numbers import OPERATIONS, Number, calculate, term
from ircomp.ir import F64, I1, I64, index
from ircomp.ir.index import Expr
from ircomp.lib import Term
from ircomp.ops.builder import Builder
from ircomp.ops.control import Assert

_MATH = "sqrt sin cos tan sinh cosh tanh asin acos atan log2".split()
MATH_FUNCTIONS = [*_MATH, *(f"_sym_{name}" for name in _MATH)]
#: Up to here, a power of ten is exact.
_MOST_DIGITS = 22


def _math(name: str, b: Builder, x: Number) -> Term:
    return term(b, x, F64).math(name)


def _shift(name: str, b: Builder, x: Number, bits: Number) -> Number:
    return calculate(b, name, x, 2**bits if isinstance(bits, int) else calculate(b, "pow", 2, bits))


def _xor(b: Builder, x: Number, y: Number) -> Number:
    if all(type(z) in (int, Expr) for z in (x, y)):
        return lib.size_of(term(b, x, I64) ^ term(b, y, I64))
    return term(b, x, I1) ^ term(b, y, I1)


def _round(b: Builder, x: Number, digits: Number | None = None) -> Number:
    """Python rounds the exact value, so 0.15 gives 0.1, although ten times that rounds to 1.5."""
    if digits is None:
        return calculate(b, "round", x)
    if not isinstance(digits, int) or abs(digits) > _MOST_DIGITS:
        raise Unsupported(f"the number of digits must be a constant of at most {_MOST_DIGITS}")
    exact, scale = term(b, x, F64), 10.0 ** abs(digits)
    scaled = exact * scale if digits >= 0 else exact / scale
    middle = scaled.math("floor") + 0.5
    side = exact.math("fma", scale, -middle) if digits >= 0 else middle.math("fma", -scale, exact)
    whole = (side > 0).select(
        middle + 0.5, (side < 0).select(middle - 0.5, middle.math("roundeven"))
    )
    rounded = whole / scale if digits >= 0 else whole * scale
    return (abs(scaled) < 2.0**52).select(rounded, exact)


def _divide(name: str, b: Builder, x: Number, y: Number) -> Number:
    is_nonzero = y != 0 if isinstance(y, int | float) else False
    if not (is_nonzero or (isinstance(y, Expr) and index.nonnegative(y - 1))):
        b.add(Assert("division by zero"), [term(b, calculate(b, "ne", y, 0), I1).value])
    return calculate(b, name, x, y)


def _basic(name: str, b: Builder, *operands: Any) -> Number:
    return calculate(b, name, *operands)


#: By the names in ``operator``, ``math`` and ``torch``. Each takes a builder and the operands.
FUNCTIONS: dict[str, Callable[..., Number]] = {
    **{name: partial(_basic, name) for name in OPERATIONS},
    **{name: partial(_divide, name) for name in ("truediv", "floordiv", "mod")},
    **{name: partial(_math, name.removeprefix("_sym_")) for name in MATH_FUNCTIONS},
    "lshift": partial(_shift, "mul"),
    "rshift": partial(_shift, "floordiv"),
    "xor": _xor,
    "round": _round,
}
