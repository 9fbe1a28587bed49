"""Every scalar op as straight-line code on scalars or vectors. ``interp/scalars.py`` says what the
results are, also where MLIR and LLVM leave them undefined."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce

from ircomp.backend.llvm import mathlib
from ircomp.backend.llvm.byte_tables import looked_up
from ircomp.backend.llvm.code import Code, Operand, bits_of, i64, literal, register_type
from ircomp.backend.llvm.floats import narrow, widen
from ircomp.backend.llvm.lanes import Lanes
from ircomp.backend.llvm.lookups import signed_entries
from ircomp.ir import ScalarType
from ircomp.ops.scalar import Lookup, Scalar

_INSTRUCTIONS = {
    "addi": "add", "subi": "sub", "muli": "mul", "andi": "and", "ori": "or", "xori": "xor",
    "addf": "fadd", "subf": "fsub", "mulf": "fmul", "divf": "fdiv", "remf": "frem",
}  # fmt: skip
_INTRINSICS = {
    "maxsi": "smax", "minsi": "smin", "maxui": "umax", "minui": "umin", "absf": "fabs",
    "maxnumf": "maximumnum", "minnumf": "minimumnum",
    **{name: name for name in ("ctpop", "copysign", "sqrt", "fma")},
    **{name: name for name in ("floor", "ceil", "trunc", "round")},
}  # fmt: skip
#: A whole exponent up to this becomes multiplications.
_LONGEST_PRODUCT = 64
#: These take a flag that allows poison for one input.
_FLAGGED_INTRINSICS = {"absi": "abs", "ctlz": "ctlz", "cttz": "cttz"}


def emit_scalar(
    code: Code, kind: Scalar, types: Sequence[ScalarType], operands: Sequence[Operand]
) -> Operand:
    """The operands have equal lanes and are in ``register_type`` form, as is the result."""
    return _emit(kind, types, [Lanes(code, operand) for operand in operands]).operand


def _emit(kind: Scalar, types: Sequence[ScalarType], xs: Sequence[Lanes]) -> Lanes:
    name, type = kind.op.partition(".")[2], types[0]
    if isinstance(kind, Lookup) and type.bits == 8:
        return looked_up(kind.table, xs[0])
    if isinstance(kind, Lookup):
        return signed_entries(kind.table, xs[0].resized("i32")).resized("i8")
    if kind.to:
        return _convert(name, xs[0], type, kind.to)
    if name == "select":
        return xs[2].where(xs[0], xs[1])
    if name == "create":
        real, imaginary = (x.bits().resized(f"i{type.bits * 2}") for x in xs)
        return real | imaginary << type.bits
    if type.kind == "complex":
        half = type.bits // 2
        return (xs[0] >> half if name == "im" else xs[0]).resized(f"i{half}").from_bits()
    if type.kind == "int":
        if kind.predicate:
            return xs[0].op(f"icmp {kind.predicate}", xs[1])
        return _integer(name, xs, type.bits)
    xs = [widen(x, t) if t.kind == "float" else x for x, t in zip(xs, types)]
    if kind.predicate:
        return xs[0].op(f"fcmp {kind.predicate}", xs[1])
    if name in ("addf", "subf", "mulf") and type.bits >= 32:
        return xs[0].op(f"{_INSTRUCTIONS[name]} contract", xs[1])
    return narrow(_float(name, xs), type)


def _float(name: str, xs: Sequence[Lanes]) -> Lanes:
    x = xs[0]
    if name in _INSTRUCTIONS:
        return x.op(_INSTRUCTIONS[name], xs[1])
    if name == "roundeven":
        return mathlib.round_to_even(x)
    if name in _INTRINSICS:
        return x.intrinsic(_INTRINSICS[name], *xs[1:])
    if name in ("maximumf", "minimumf"):
        return mathlib.extreme(name[:3], *xs)
    if name in ("powf", "fpowi"):
        return _float_power(*xs)
    if name == "rsqrt":
        return x.like(1) / x.intrinsic("sqrt")
    return -x if name == "negf" else mathlib.transcendental(name, xs)


def _integer(name: str, xs: Sequence[Lanes], bits: int) -> Lanes:
    x = xs[0]
    if name in _INSTRUCTIONS:
        return x.op(_INSTRUCTIONS[name], xs[1])
    if name in _INTRINSICS:
        return x.intrinsic(_INTRINSICS[name], *xs[1:])
    if name in _FLAGGED_INTRINSICS:
        return x.intrinsic(_FLAGGED_INTRINSICS[name], Lanes(x.code, literal("i1", 0)))
    if name == "shrsi":
        return x.op("ashr", xs[1].intrinsic("umin", bits - 1))
    if name in ("shli", "shrui"):
        shifted = x << xs[1] if name == "shli" else x >> xs[1]
        return shifted.where(xs[1].op("icmp ugt", bits - 1), 0)
    return _integer_power(x, xs[1]) if name == "ipowi" else _divide(name, *xs)


def _quotient_by_floats(a: Lanes, b: Lanes, sign: str) -> Lanes:
    """Vectors have no integer division. A float with digits to spare gives the same quotient."""
    real = "double" if a.scalar == "i32" else "float"
    quotient = a.cast(f"{sign}itofp", real) / b.cast(f"{sign}itofp", real)
    return quotient.cast(f"fpto{sign}i", a.scalar)


def _divide(name: str, a: Lanes, b: Lanes) -> Lanes:
    """No division is given a divisor that can trap: 0 and -1 become 1, and change the dividend."""
    sign = name[-2]
    if b.known in (None, 0, -1):
        by_zero = unsafe = b.op("icmp eq", 0)
        a = a.where(by_zero, 0)
        if sign == "s":
            negates = b.op("icmp eq", -1)
            a = a.where(negates, a.like(0) - a)
            unsafe = by_zero | negates
        if a.scalar == "i1":  # Its 1 is also its -1.
            return a.like(0) if name.startswith("rem") else a
        b = b.where(unsafe, 1)
    if a.operand.lanes > 1 and b.known is None and 8 <= bits_of(a.scalar) <= 32:
        quotient = _quotient_by_floats(a, b, sign)
    elif name.startswith("rem"):
        return a.op(f"{sign}rem", b)
    else:
        quotient = a.op(f"{sign}div", b)
    if name.startswith("rem"):
        return a - quotient * b
    if name.startswith("div"):
        return quotient
    upwards = name.startswith("ceil")
    adjust = a.op("icmp ne", quotient * b)
    if sign == "s":
        adjust &= (a ^ b).op("icmp sge" if upwards else "icmp slt", 0)
    return quotient + adjust.resized(a.scalar, "zext" if upwards else "sext")


def _multiplied(x: Lanes, count: int) -> Lanes:
    if count < 2:
        return x if count else x.like(1)
    root = _multiplied(x, count // 2)
    return root * root * x if count % 2 else root * root


def _integer_power(base: Lanes, exponent: Lanes) -> Lanes:
    if exponent.known is not None and exponent.known >= 0:
        return _multiplied(base, int(exponent.known))
    code, (scalar, _, lanes) = base.code, base.operand
    places = [code.local(scalar, lanes) for _ in range(3)]
    for start, place in zip((base.like(1), base, exponent), places):
        code.store(start.operand, place)
    used = reduce(operator.or_, (Lanes(code, code.lane(exponent.operand, n)) for n in range(lanes)))
    spare = used.intrinsic("ctlz", Lanes(code, literal("i1", 0))).resized("i64")
    with code.loop(spare.operand, i64(bits_of(scalar))):  # Once for each bit of the exponents.
        power, square, rest = (Lanes(code, code.load(scalar, lanes, place)) for place in places)
        power = power.where((rest & 1).op("icmp ne", 0), power * square)
        for value, place in zip((power, square * square, rest >> 1), places):
            code.store(value.operand, place)
    power = Lanes(code, code.load(scalar, lanes, places[0]))
    is_fraction = exponent.op("icmp slt", 0) & base.op("icmp ne", 1) & base.op("icmp ne", -1)
    return power.where(is_fraction, 0)


def _float_power(x: Lanes, exponent: Lanes) -> Lanes:
    count = exponent.known
    if count is not None and abs(count) <= _LONGEST_PRODUCT and count == int(count):
        # Longer products round too often, or overflow too early, in the operand's own type.
        short = -1 <= count <= 4
        if short or x.scalar == "float":
            power = _multiplied(x if short else x.cast("fpext", "double"), abs(int(count)))
            return power.like(1) / power if count < 0 else power
    if exponent.is_float:
        return x.intrinsic("pow", exponent)
    return x.cast("fpext", "double").intrinsic("pow", exponent.cast("sitofp", "double"))


def _convert(name: str, x: Lanes, source: ScalarType, to: ScalarType) -> Lanes:
    scalar = register_type(to)
    if name == "bitcast":
        # Narrower floats are held in a byte.
        return x.resized(scalar) if to.bits < 8 else x.cast("bitcast", scalar)
    if source.kind == "float":
        x = widen(x, source)
        return _to_integer(x, to, name == "fptosi") if to.kind == "int" else narrow(x, to)
    if to.kind == "int":
        return x.resized(scalar, "zext" if "ui" in name else "sext")
    rounds_twice = to.bits < 32 <= source.bits
    if rounds_twice and source.bits == 64:  # Bit 11 stands in for those that f64 would round off.
        large = abs(x.cast(name, "double")).op("fcmp oge", 2.0**53)
        x = x.where(large, (x | (x & 0x7FF) + 0x7FF) & -0x800)
    return narrow(x.cast(name, "double" if to.bits == 64 or rounds_twice else "float"), to)


def _to_integer(x: Lanes, to: ScalarType, is_signed: bool) -> Lanes:
    """Saturating, with NaN as zero. Types under 32 bits saturate at 32 and then wrap."""
    bits = max(to.bits, 32)
    is_signed = is_signed or to.bits < 32
    opcode = "fptosi" if is_signed else "fptoui"
    if x.code.target.arch != "x86_64":
        return x.converted(f"{opcode}.sat", f"i{bits}").resized(register_type(to))
    # For x86 LLVM would saturate lane by lane.
    limit = math.ldexp(1, bits - 1 if is_signed else bits)
    low = -limit if is_signed else 0
    too_high = x.op("fcmp oge", limit)
    if to.bits < 32:  # The limits wrap to 0 and -1.
        inside = x.where(x.op("fcmp ule", low), 0).where(too_high, -1)
        return inside.cast(opcode, "i32").resized(register_type(to))
    inside = mathlib.extreme("max", x, low).where(x.is_nan(), 0)
    return inside.cast(opcode, f"i{bits}").where(too_high, int(limit) - 1)
