"""The meaning of every scalar op, applied to whole arrays.

Where MLIR leaves a result undefined, this file defines it, and compiled code agrees.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ircomp.dtypes import rounded
from ircomp.ir import Array, ScalarType
from ircomp.ir.types import sign_extended
from ircomp.ops.scalar import Lookup, Scalar


def signed(x: Array, type: ScalarType) -> Array:
    return -x.astype(np.int8) if type.bits == 1 else x


def unsigned(x: Array, type: ScalarType) -> Array:
    bits = x.astype(f"u{type.bytes}")
    return bits & np.uint8(2**type.bits - 1) if type.bits < 8 else bits


def wrapped(x: Array, type: ScalarType) -> Array:
    return sign_extended(x.astype(np.int8), type) if type.bits < 8 else x.astype(type.dtype)


def widened(x: Array) -> Array:
    """Floats narrower than 32 bits compute as f32, and round once."""
    return x if x.dtype in (np.float32, np.float64) else x.astype(np.float32)


def _truncated_remainder(a: Array, b: Array) -> Array:
    return np.asarray(np.fmod(a, np.where(b == -1, 1, b).astype(b.dtype)))


def _quotient(a: Array, b: Array, upwards: Any) -> Array:
    """Rounded down, or up where ``upwards``. Division by zero gives zero, and overflow wraps."""
    return np.asarray(a // b + ((a % b != 0) & upwards).astype(a.dtype))


def _integer_power(base: Array, exponent: Array) -> Array:
    power = np.power(base.astype(np.uint64), np.abs(exponent.astype(np.int64)).astype(np.uint64))
    return np.where((exponent >= 0) | (np.abs(base) == 1), power, np.uint64(0))


def _extreme(function: Any, prefer_negative: bool) -> Callable[[Array, Array], Array]:
    """A maximum or minimum in which -0.0 is below 0.0."""
    return lambda a, b: np.where(
        a == b, np.where(np.signbit(a) == prefer_negative, a, b), function(a, b)
    )


def _in_double(function: Callable[..., Any]) -> Callable[..., Array]:
    return lambda *xs: np.asarray(function(*(x.astype(np.float64) for x in xs)), np.float64)


def _fused(a: Array, b: Array, c: Array) -> Array:
    """``a * b + c``, rounded once."""

    def exactly(x: float, y: float, z: float) -> float:
        if not (x and y and math.isfinite(x) and math.isfinite(y)):
            return x * y + z
        if not math.isfinite(z):
            return z
        total = Fraction(x) * Fraction(y) + Fraction(z)
        overflows = abs(total) >= 2**1024 - 2**970
        return (math.inf if total > 0 else -math.inf) if overflows else float(total)

    # The product of two f32 is exact as it is.
    if all(np.array_equal(x, x.astype(np.float32), equal_nan=True) for x in (a, b)):
        return np.asarray(a * b + c)
    return np.asarray(np.frompyfunc(exactly, 3, 1)(a, b, c))


def _round(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


_SIGNED: dict[str, Callable[..., Any]] = {
    "addi": np.add, "subi": np.subtract, "muli": np.multiply,
    "andi": np.bitwise_and, "ori": np.bitwise_or, "xori": np.bitwise_xor,
    "maxsi": np.maximum, "minsi": np.minimum, "absi": np.abs, "ipowi": _integer_power,
    "divsi": lambda a, b: _quotient(a, b, (a < 0) != (b < 0)),
    "ceildivsi": lambda a, b: _quotient(a, b, True),
    "floordivsi": np.floor_divide, "remsi": _truncated_remainder,
}  # fmt: skip
_UNSIGNED: dict[str, Callable[..., Any]] = {
    "maxui": np.maximum, "minui": np.minimum, "divui": np.floor_divide, "remui": np.remainder,
    "ceildivui": lambda a, b: _quotient(a, b, True), "ctpop": np.bitwise_count,
    "shli": np.left_shift, "shrui": np.right_shift,
}  # fmt: skip
_TRANSCENDENTAL: dict[str, Callable[..., Any]] = {
    **{n: getattr(np, n) for n in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{n: getattr(np, n) for n in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")},
    **{n: getattr(np, n) for n in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "cbrt")},
    "erf": np.frompyfunc(math.erf, 1, 1), "erfc": np.frompyfunc(math.erfc, 1, 1),
    # np.power takes a scalar exponent of 0.5 as a square root, which differs at -0.0 and -inf.
    "powf": np.float_power, "fma": _fused,
}  # fmt: skip
_FLOAT: dict[str, Callable[..., Any]] = {
    "addf": np.add, "subf": np.subtract, "mulf": np.multiply, "divf": np.divide, "remf": np.fmod,
    "negf": np.negative, "absf": np.abs, "copysign": np.copysign,
    "maximumf": _extreme(np.maximum, False), "minimumf": _extreme(np.minimum, True),
    "maxnumf": _extreme(np.fmax, False), "minnumf": _extreme(np.fmin, True),
    "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x),
    "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "round": _round, "roundeven": np.rint,
    **{name: _in_double(function) for name, function in _TRANSCENDENTAL.items()},
}  # fmt: skip
_RELATIONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def _compare_floats(predicate: str, a: Array, b: Array) -> Array:
    unordered = np.isnan(a) | np.isnan(b)
    if predicate[1:] in _RELATIONS:
        holds = _RELATIONS[predicate[1:]](a, b)
        return np.asarray(holds | unordered if predicate[0] == "u" else holds & ~unordered)
    if predicate in ("true", "false"):
        return np.full(unordered.shape, predicate == "true")
    return np.asarray(unordered if predicate == "uno" else ~unordered)


def _to_integer(x: Array, to: ScalarType, is_signed: bool) -> Array:
    """Saturating, with NaN as zero. Types under 32 bits saturate at 32 and then wrap."""
    limits = np.iinfo(f"{'i' if is_signed or to.bits < 32 else 'u'}{max(to.bytes, 4)}")
    x = np.nan_to_num(widened(x).astype(np.float64), nan=0.0)
    high, low = x >= float(limits.max), x <= float(limits.min)
    inside = np.where(high | low, 0, x).astype(limits.dtype)
    top, bottom = (np.asarray(limit, limits.dtype) for limit in (limits.max, limits.min))
    return wrapped(np.where(high, top, np.where(low, bottom, inside)), to)


def _to_float(x: Array, to: ScalarType) -> Array:
    return (x if to.bits == 64 else x.astype(np.float32)).astype(to.dtype)


def _count_zeros(x: Array, type: ScalarType, leading: bool) -> Array:
    if not leading:
        return np.asarray(np.bitwise_count(~x & (x - np.ones((), x.dtype))).clip(max=type.bits))
    for shift in (1, 2, 4, 8, 16, 32):
        x = x | (x >> np.asarray(shift, x.dtype))
    return np.asarray(type.bits - np.bitwise_count(x))


def _convert(name: str, x: Array, source: ScalarType, to: ScalarType) -> Array:
    if name == "bitcast":
        raw = unsigned(x, source) if source.kind == "int" else x.view(f"u{source.bytes}")
        return wrapped(raw, to) if to.kind == "int" else raw.view(to.dtype)
    if source.kind == "float":
        if to.kind == "int":
            return _to_integer(x, to, name == "fptosi")
        return rounded(widened(x), to.dtype)
    x = unsigned(x, source) if "ui" in name else signed(x, source)
    return wrapped(x, to) if to.kind == "int" else rounded(x, to.dtype)


def _evaluate(kind: Scalar, types: Sequence[ScalarType], xs: Sequence[Array]) -> Any:
    name, type = kind.op.partition(".")[2], types[0]
    if isinstance(kind, Lookup):
        return np.array(kind.table, np.int8)[unsigned(xs[0], type)]
    if kind.to:
        return _convert(name, xs[0], type, kind.to)
    if name == "select":
        return np.where(*xs)
    if name == "create":
        pair = np.stack(np.broadcast_arrays(*xs), axis=-1)
        return np.ascontiguousarray(pair).view(f"c{type.bytes * 2}")[..., 0]
    if type.kind == "complex":
        return xs[0].real if name == "re" else xs[0].imag
    if kind.predicate and type.kind == "float":
        return _compare_floats(kind.predicate, *map(widened, xs))
    if kind.predicate:
        view = unsigned if kind.predicate[0] == "u" else signed
        return _RELATIONS[kind.predicate[-2:]](view(xs[0], type), view(xs[1], type))
    if name == "fpowi":
        exponent = signed(xs[1], types[1]).astype(np.float64)
        power = np.power(widened(xs[0]).astype(np.float64), exponent)
        return rounded(np.asarray(power), type.dtype)
    if type.kind == "float":
        return _to_float(np.asarray(_FLOAT[name](*map(widened, xs))), type)
    if name in ("ctlz", "cttz"):
        result = _count_zeros(unsigned(xs[0], type), type, name == "ctlz")
    elif name == "shrsi":
        amount = np.minimum(unsigned(xs[1], type), type.bits - 1)
        result = signed(xs[0], type) >> amount.astype(np.int8)
    elif name in _UNSIGNED:
        result = _UNSIGNED[name](*(unsigned(x, type) for x in xs))
    else:
        result = _SIGNED[name](*(signed(x, type) for x in xs))
    return wrapped(np.asarray(result), type)


def evaluate(kind: Scalar, types: Sequence[ScalarType], operands: Sequence[Array]) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(_evaluate(kind, types, operands))
