"""PyTorch's types and tensors as ircomp's, and back, without copies."""

from __future__ import annotations

import numpy as np
import torch

from ircomp import lib
from ircomp.dtypes import DTYPES
from ircomp.ir import F32, Array, ScalarType
from ircomp.ir.types import SCALAR_TYPES
from ircomp.ops.builder import Builder, require
from ircomp.runtime.foreign import as_array

#: By NumPy's names, which are PyTorch's too.
_ELEMENTS = {
    dtype: name for name, dtype in DTYPES.items() if name not in ("index", "i2", "i4", "ui2", "ui4")
}


def element_type(dtype: torch.dtype) -> tuple[ScalarType, bool]:
    """The type, and whether it is unsigned."""
    name = _ELEMENTS.get(str(dtype).removeprefix("torch."), "")
    require(name, f"tensors of type {dtype} are not supported")
    return SCALAR_TYPES[name.removeprefix("u")], name.startswith("u")


def converted(x: lib.Tensor, element: ScalarType, unsigned: bool = False) -> lib.Tensor:
    """To one type PyTorch saturates, where the IR gives NaN."""
    if element.name == "f8E4M3FN" and x.element is not element:
        return lib.apply(lambda v: lib.saturated(v, element), x.to(F32))
    return x.to(element, unsigned)


def check_plain(x: torch.Tensor) -> None:
    require(x.device.type == "cpu", f"tensors must be on the CPU, not on {x.device}")
    require(x.layout == torch.strided, f"tensors of layout {x.layout} are not supported")


def array_of(x: torch.Tensor) -> Array:
    return as_array(x.detach().resolve_conj())


def tensor_of(array: Array) -> torch.Tensor:
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))


def constant(b: Builder, x: torch.Tensor) -> lib.Tensor:
    check_plain(x)
    element, unsigned = element_type(x.dtype)
    data = np.asarray(array_of(x), order="C").view(element.dtype)
    return lib.constant(b, data, element, unsigned)
