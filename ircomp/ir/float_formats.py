"""The bits of the signed floats that are narrower than f32, as their names spell them out."""

from __future__ import annotations

import re
from functools import cache
from typing import NamedTuple

from ircomp.ir.types import ScalarType

_SPELLED_OUT = {"f16": "f16E5M10", "bf16": "f16E8M7"}
#: Bits of exponent and mantissa, an unusual bias, and whether it is finite and has one zero only.
_NAME = re.compile(r"f\d+E(\d+)M(\d+)(?:B(\d+))?(FN)?(UZ)?")


class FloatFormat(NamedTuple):
    mantissa: int
    #: The exponent of the smallest normal number.
    exponent: int
    sign: int
    #: The codes that these become. Formats without infinity overflow to NaN or to ``largest``.
    largest: int
    overflow: int
    nan: int
    negative_zero: int


@cache
def float_format(type: ScalarType) -> FloatFormat:
    name = _NAME.fullmatch(_SPELLED_OUT.get(type.name, type.name))
    assert name, type
    mantissa = int(name[2])
    sign = 1 << type.bits - 1
    is_finite, has_one_zero = bool(name[4]), bool(name[5])
    middle = 1 << int(name[1]) - 1
    usual_bias = middle if has_one_zero else middle - 1
    layout = mantissa, 1 - int(name[3] or usual_bias), sign
    ones = sign - 1
    if has_one_zero:
        return FloatFormat(*layout, largest=ones, overflow=sign, nan=sign, negative_zero=0)
    if is_finite and type.bits < 8:  # These have no NaN either, so it becomes a zero.
        return FloatFormat(*layout, largest=ones, overflow=ones, nan=sign, negative_zero=sign)
    if is_finite:
        return FloatFormat(*layout, largest=ones - 1, overflow=ones, nan=ones, negative_zero=sign)
    infinity = ones >> mantissa << mantissa
    quiet_nan = infinity | 1 << mantissa - 1
    return FloatFormat(*layout, infinity - 1, infinity, quiet_nan, negative_zero=sign)
