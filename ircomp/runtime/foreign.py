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
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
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

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        name = _capsule_name(capsule)
        code = ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _CODE_OFFSETS[name])
        if code.value in _DTYPES:
            self.dtype, code.value = named_dtype(_DTYPES[code.value]), _UNSIGNED
        return capsule


def as_array(given: Any) -> NDArray[Any]:
    """Raises a ``ValueError`` that says what ``given`` is if it cannot be read."""
    try:
        if isinstance(given, np.ndarray) or not hasattr(given, "__dlpack__"):
            return np.asarray(given)
        # PyTorch negates lazily, and would export the numbers from before.
        source = _AsBits(given.resolve_neg() if hasattr(given, "resolve_neg") else given)
        array: NDArray[Any] = np.from_dlpack(source)
        return array if source.dtype is None else array.view(source.dtype)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"a {type(given).__name__} that cannot be read: {error}") from None
