"""Other libraries' arrays as NumPy's, without a copy."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ircomp.dtypes import named_dtype

_UNSIGNED = 1
#: DLPack's codes for types that NumPy does not have.
_DTYPES = {
    4: "bfloat16",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
    17: "float4_e2m1fn",
}
#: Where the type's code is in each kind of capsule.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _AsBits:
    """A DLPack tensor that passes the types that NumPy would refuse as unsigned integers."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self.dtype: Any = None
        #: PyTorch has two 4-bit floats in each element of the last dimension.
        self.in_pairs = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        name = _capsule_name(capsule)
        field = (ctypes.c_uint8 * 4).from_address(
            _capsule_pointer(capsule, name) + _CODE_OFFSETS[name]
        )
        code, bits, lanes, _ = field
        if code in _DTYPES and bits * lanes in (8, 16):
            self.dtype = named_dtype(_DTYPES[code])
            self.in_pairs = lanes == 2
            field[:3] = [_UNSIGNED, bits * lanes, 1]
        return capsule


def as_array(given: Any) -> NDArray[Any]:
    """Raises a ``ValueError`` that says what ``given`` is if it cannot be read."""
    try:
        if isinstance(given, np.ndarray) or not hasattr(given, "__dlpack__"):
            return np.asarray(given)
        # PyTorch negates lazily, and would export the numbers from before.
        source = _AsBits(given.resolve_neg() if hasattr(given, "resolve_neg") else given)
        array: NDArray[Any] = np.from_dlpack(source)
        if source.in_pairs:
            array = np.stack([array & 15, array >> 4], -1).reshape(*array.shape[:-1], -1)
        return array if source.dtype is None else array.view(source.dtype)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        if getattr(given, "dtype", None).__class__.__module__.startswith(("numpy", "ml_dtypes")):
            return np.asarray(given)  # JAX has NumPy's types, and DLPack lacks the narrowest.
        raise ValueError(f"a {type(given).__name__} that cannot be read: {error}") from None
