"""NumPy types by name. ``ml_dtypes`` is slow to import, so only programs that have
its types load it."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

_EIGHT_BIT_FLOATS = "E5M2 E4M3 E3M4 E4M3FN E5M2FNUZ E4M3FNUZ E4M3B11FNUZ E8M0FNU".split()
#: For each element type, the NumPy type that holds it in memory.
DTYPES = {
    "i1": "bool",
    **{f"i{bits}": f"int{max(bits, 8)}" for bits in (2, 4, 5, 6, 8, 16, 32, 64)},
    "index": "int64",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    **{f"f8{form}": f"float8_{form.lower()}" for form in _EIGHT_BIT_FLOATS},
    "f6E2M3FN": "float6_e2m3fn",
    "f6E3M2FN": "float6_e3m2fn",
    "f4E2M1FN": "float4_e2m1fn",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
    # Only arguments and results have these.
    **{f"ui{bits}": f"uint{bits}" if bits >= 8 else "int8" for bits in (2, 4, 8, 16, 32, 64)},
}


def _home(name: str) -> Any:
    return np if hasattr(np, name) else importlib.import_module("ml_dtypes")


@cache
def named_dtype(name: str) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(getattr(_home(name), name))
    return dtype


def float_info(dtype: np.dtype[Any]) -> Any:
    return _home(dtype.name).finfo(dtype)


def rounded(x: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """``x.astype(dtype)``, but a narrow float is rounded once, where ``ml_dtypes`` rounds twice.

    The way leads through f32 all the same, rounded to odd: a last bit of 1 records a remainder.
    """
    with np.errstate(all="ignore"):
        if dtype.itemsize >= 4 or x.itemsize < 4 or "float" not in dtype.name:
            return x.astype(dtype, copy=False)
        if x.dtype.kind in "iu" and x.itemsize == 8:
            sticky = (x | ((x & 0x7FF) + 0x7FF)) >> 11 << 11
            x = np.where(np.abs(x.astype(np.float64)) < 2**53, x, sticky)
        if x.dtype != np.float32:
            wide = x.astype(np.float64)
            near = wide.astype(np.float32)
            bits = near.view(np.uint32) - (np.abs(near) > np.abs(wide)).astype(np.uint32)
            x = np.asarray(bits | (np.abs(near - wide) > 0).astype(np.uint32)).view(np.float32)
        if dtype.name == "float8_e8m0fnu":  # Before 0.7, ml_dtypes rounds these denormals up.
            x = np.where((x > 0) & (x < 1.5 * 2.0**-127), np.float32(2.0**-127), x)
        return x.astype(dtype)
