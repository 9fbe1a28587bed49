"""The types of elements: ONNX's numbers, ONNX Runtime's names and NumPy's types."""

from __future__ import annotations

from typing import Any

import numpy as np

from ircomp.dtypes import named_dtype

#: In the order of their numbers, from 1 on. NumPy's name follows a colon where it is another.
_TABLE = """float:float32 uint8 int8 uint16 int16 int32 int64 string:object_ bool float16
double:float64 uint32 uint64 complex64 complex128 bfloat16 float8e4m3fn:float8_e4m3fn
float8e4m3fnuz:float8_e4m3fnuz float8e5m2:float8_e5m2 float8e5m2fnuz:float8_e5m2fnuz uint4 int4
float4e2m1:float4_e2m1fn float8e8m0:float8_e8m0fnu uint2 int2 float6e2m3:float6_e2m3fn
float6e3m2:float6_e3m2fn""".split()
_NAMES = {code: entry.partition(":")[0] for code, entry in enumerate(_TABLE, 1)}
_DTYPES = {code: entry.rpartition(":")[2] for code, entry in enumerate(_TABLE, 1)}
_STRING = 8


def name_of(code: int) -> str:
    return _NAMES.get(code, "undefined")


def code_of(dtype: np.dtype[Any]) -> int:
    if dtype.kind in "OUS":
        return _STRING
    return next((code for code, name in _DTYPES.items() if name == dtype.name), 0)


def dtype_of(element: Any) -> np.dtype[Any]:
    """From ONNX's number, or from anything that NumPy takes for a type."""
    if not isinstance(element, int):
        return np.dtype(element)  # type: ignore[no-any-return]
    if element not in _DTYPES:
        raise ValueError(f"ONNX has no element type {element}")
    return named_dtype(_DTYPES[element])


def dtype_of_type(text: str) -> np.dtype[Any] | None:
    """Of a type such as ``tensor(float)``. None unless it is a tensor of numbers."""
    code = next((code for code, name in _NAMES.items() if text == f"tensor({name})"), _STRING)
    return None if code == _STRING else dtype_of(code)
