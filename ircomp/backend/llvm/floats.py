"""Floats narrower than 32 bits: from their bits to f32 and back."""

from __future__ import annotations

import math

import numpy as np

from ircomp.backend.llvm.code import register_type
from ircomp.backend.llvm.lanes import Lanes
from ircomp.ir import BF16, F16, SCALAR_TYPES, ScalarType
from ircomp.ir.float_formats import FloatFormat, float_format

#: A bare exponent: it has no sign, no zero and no mantissa.
_E8M0 = SCALAR_TYPES["f8E8M0FNU"]
_INFINITY, _NAN = 0x7F800000, 0x7FC00000


def _is_native(x: Lanes, type: ScalarType) -> bool:
    return type is F16 and bool(x.code.target.features & {"f16c", "neon"})


def widen(x: Lanes, type: ScalarType) -> Lanes:
    """A float of any type as f32 or f64. A literal stays a literal."""
    if type.bits >= 32:
        return x
    if x.known is not None:
        raw = np.array(x.known).astype(f"u{type.bytes}")
        return x.like(float(raw.view(type.dtype)), "float")
    if _is_native(x, type):
        return x.cast("bitcast", "half").cast("fpext", "float")
    x = x.resized("i32")
    if type is BF16:
        return (x << 16).from_bits()
    if type is _E8M0:
        return (x << 23).intrinsic("umax", 1 << 22).where(x.op("icmp eq", 255), _NAN).from_bits()
    form = float_format(type)
    size = x & form.sign - 1
    normal = (size << 23 - form.mantissa) + (126 + form.exponent << 23)
    small = size.cast("sitofp", "float") * 2.0 ** (form.exponent - form.mantissa)
    bits = normal.where(size.op("icmp slt", 1 << form.mantissa), small.bits())
    if not form.negative_zero:
        bits = bits.where(x.op("icmp eq", form.nan), _NAN)
    elif form.largest < form.sign - 1:
        bits = bits.where(size.op("icmp sgt", form.largest), _NAN)
        if form.overflow != form.nan:
            bits = bits.where(size.op("icmp eq", form.overflow), _INFINITY)
    return (bits | (x & form.sign) << 32 - type.bits).from_bits()


def narrow(x: Lanes, type: ScalarType) -> Lanes:
    """Round an f32 or f64 to any float type, once."""
    if type.bits == 64:
        return x.cast("fpext", "double")
    if type.bits == 32:
        return x.cast("fptrunc", "float")
    if x.scalar == "double":
        x = _rounded_to_odd(x)
    if _is_native(x, type):
        return x.cast("fptrunc", "half").cast("bitcast", "i16")
    bits = x.bits()
    if type is BF16:
        result = _rounded(bits, 16).where(x.is_nan(), (bits | _NAN) >> 16)
    elif type is _E8M0:
        result = ((bits + (1 << 22)) >> 23).where(bits.op("icmp ult", 3 << 21), 0)
        result = result.where(x.op("fcmp ule", 0), 255)
    else:
        result = _encoded(x, float_format(type))
    return result.resized(register_type(type))


def _rounded_to_odd(x: Lanes) -> Lanes:
    """As an f32 whose last bit records a remainder, so that rounding it again does no harm."""
    near = x.cast("fptrunc", "float")
    back = near.cast("fpext", "double")
    toward_zero = near.bits() - abs(back).op("fcmp ogt", abs(x)).resized("i32")
    return (toward_zero | back.op("fcmp one", x).resized("i32")).from_bits()


def _rounded(bits: Lanes, dropped: int) -> Lanes:
    """Shift right, to the nearest and ties to even."""
    return (bits + ((bits >> dropped) & 1) + ((1 << dropped - 1) - 1)) >> dropped


def _encoded(x: Lanes, form: FloatFormat) -> Lanes:
    size = abs(x)
    normal = _rounded(size.bits() - (126 + form.exponent << 23), 23 - form.mantissa)
    # The last place of this sum is worth the smallest denormal, so the addition does the rounding.
    small = (size + math.ldexp(1, form.exponent - form.mantissa + 23)).bits() & 0xFFFF
    code = normal.where(size.op("fcmp olt", math.ldexp(1, form.exponent)), small)
    code = code.intrinsic("umin", form.overflow).where(x.is_nan(), form.nan)
    sign = x.bits().op("ashr", 31) & form.sign
    if form.negative_zero:
        return code ^ sign
    return code | sign.where(code.op("icmp eq", 0), 0)
