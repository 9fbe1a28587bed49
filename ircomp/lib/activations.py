"""Formulas on scalars that several front ends need."""

from __future__ import annotations

import math

from ircomp.analysis.bodies import accumulator_type
from ircomp.ir import F64, I64, index
from ircomp.lib.formula import Term
from ircomp.lib.tensor import Formula


def in_wide_type(formula: Formula) -> Formula:
    """Narrow floats go through the formula as f32, and are rounded once."""

    def rounded_once(*terms: Term) -> Term:
        wide = (x.cast(accumulator_type(x.type), x.unsigned) for x in terms)
        return formula(*wide).cast(terms[0].type, terms[0].unsigned)

    return rounded_once


def relu(x: Term) -> Term:
    return x.max(0)


def leaky_relu(x: Term, slope: Term | float) -> Term:
    return (x < 0).select(x * slope, x)


def sigmoid(x: Term) -> Term:
    return 1 / (1 + (-x).math("exp"))


def silu(x: Term) -> Term:
    return x / (1 + (-x).math("exp"))


def softplus(x: Term) -> Term:
    return x.max(0) + (-abs(x)).math("exp").math("log1p")


def elu(x: Term, alpha: float) -> Term:
    return (x < 0).select(x.math("expm1") * alpha, x)


def gelu(x: Term) -> Term:
    return x * 0.5 * (1 + (x * math.sqrt(0.5)).math("erf"))


def gelu_by_tanh(x: Term) -> Term:
    return x * 0.5 * (1 + (x * (1 + x * x * 0.044715) * math.sqrt(2 / math.pi)).math("tanh"))


def sign(x: Term, keeps_nan: bool = True) -> Term:
    """The sign of a NaN is otherwise 0."""
    return (x > 0).select(x.like(1), (x < 0).select(x.like(-1), x if keeps_nan else 0))


def remainder(x: Term, y: Term, like_divisor: bool) -> Term:
    """With the sign of the divisor as in Python, or else of the dividend as in C."""
    if x.type.bits == 64 and x.type.kind == "int" and not x.unsigned:
        sizes = x.value.size, y.value.size
        like_divisor = like_divisor and not all(map(index.nonnegative, sizes))
    rest = x.by_kind("remf", "remsi", y)
    if not like_divisor or x.unsigned:
        return rest
    moved = (~rest.equals(0) & ~(rest < 0).equals(y < 0)).select(rest + y, rest)
    return moved.math("copysign", y) if x.type.kind == "float" else moved


def power(x: Term, y: Term) -> Term:
    """In the type of ``x``."""
    if x.type.kind == y.type.kind == "int":
        common = x.type if x.type.bits >= y.type.bits else y.type
        common = I64 if y.unsigned else common  # The op takes an exponent to be signed.
        return x.cast(common, x.unsigned).math("ipowi", y.cast(common)).cast(x.type, x.unsigned)
    wide = accumulator_type(x.type) if x.type.kind == "float" else F64
    result = x.cast(wide).math("powf", y.cast(wide))
    if y.type.kind == "int":  # As a float, a large odd exponent is even.
        result = (y & 1).equals(0).select(result, result.math("copysign", x.cast(wide)))
    return result.cast(x.type, x.unsigned)


def shifted(x: Term, by: Term, leftwards: bool) -> Term:
    """A shift by all the bits or more leaves only copies of the sign."""
    is_partial = by.compare("ult", x.type.bits)
    if leftwards or x.unsigned:
        return is_partial.select(x.op("arith.shli" if leftwards else "arith.shrui", by), 0)
    return is_partial.select(x.op("arith.shrsi", by), x.op("arith.shrsi", x.type.bits - 1))
