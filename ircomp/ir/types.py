"""Scalar and tensor types, and the encodings that tensors carry."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np

from ircomp.ir.affine import AffineMap
from ircomp.ir.index import Size

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]


@dataclass(frozen=True, slots=True, eq=False)
class ScalarType:
    """There is one instance of each type; ``SCALAR_TYPES`` has them by name.

    ``dtype`` holds values in memory. Integers are sign-extended to it; ``i1`` is ``bool``.
    """

    name: str
    kind: Literal["int", "float", "complex"]
    bits: int
    dtype: np.dtype[Any]

    @property
    def shape(self) -> tuple[Size, ...]:
        return ()

    @property
    def element(self) -> ScalarType:
        return self

    @property
    def bytes(self) -> int:
        return self.dtype.itemsize

    def __repr__(self) -> str:
        return self.name


def _scalar_types() -> list[ScalarType]:
    floats = {
        "f16": np.float16,
        "f32": np.float32,
        "f64": np.float64,
        "bf16": ml_dtypes.bfloat16,
        "f8E5M2": ml_dtypes.float8_e5m2,
        "f8E4M3": ml_dtypes.float8_e4m3,
        "f8E3M4": ml_dtypes.float8_e3m4,
        "f8E4M3FN": ml_dtypes.float8_e4m3fn,
        "f8E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
        "f8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
        "f8E4M3B11FNUZ": ml_dtypes.float8_e4m3b11fnuz,
        "f8E8M0FNU": ml_dtypes.float8_e8m0fnu,
        "f4E2M1FN": ml_dtypes.float4_e2m1fn,
    }
    return [
        ScalarType("i1", "int", 1, np.dtype(bool)),
        *(
            ScalarType(f"i{n}", "int", n, np.dtype(f"int{max(n, 8)}"))
            for n in (2, 4, 8, 16, 32, 64)
        ),
        ScalarType("index", "int", 64, np.dtype(np.int64)),
        *(ScalarType(n, "float", ml_dtypes.finfo(t).bits, np.dtype(t)) for n, t in floats.items()),
        ScalarType("complex<f32>", "complex", 64, np.dtype(np.complex64)),
        ScalarType("complex<f64>", "complex", 128, np.dtype(np.complex128)),
    ]


SCALAR_TYPES = {scalar.name: scalar for scalar in _scalar_types()}
I1, I8, I16, I32, I64, INDEX, F16, BF16, F32, F64 = (
    SCALAR_TYPES[name]
    for name in ("i1", "i8", "i16", "i32", "i64", "index", "f16", "bf16", "f32", "f64")
)


@dataclass(frozen=True, slots=True)
class Encoding:
    """Which dims of which contraction a tensor's dims are. It says nothing about tiles.

    ``maps`` are the contraction's, and ``operand`` picks this tensor's: 0 and 1 are the factors,
    2 the result. Once the encoding has moved away from the contraction, ``bcast_map`` leads from
    that operand's dims to the tensor's.
    """

    operand: int
    element_types: tuple[ScalarType, ...]
    maps: tuple[AffineMap, ...]
    bcast_map: AffineMap | None = None
    iteration_sizes: tuple[int | None, ...] | None = None
    round_dims_to: tuple[int, ...] | None = None

    @property
    def tensor_map(self) -> AffineMap:
        """From the contraction's loops to the tensor's dims."""
        own = self.maps[self.operand]
        return self.bcast_map.after(own) if self.bcast_map else own


@dataclass(frozen=True, slots=True)
class TensorType:
    """A dynamic size is an expression over symbols, so equal sizes are known to be equal."""

    shape: tuple[Size, ...]
    element: ScalarType
    encoding: Encoding | None = None

    def resized(self, shape: Sequence[Size]) -> TensorType:
        return TensorType(tuple(shape), self.element, self.encoding)

    def encoded(self, encoding: Encoding | None) -> TensorType:
        return TensorType(self.shape, self.element, encoding)

    def __str__(self) -> str:
        sizes = "".join(f"{size if isinstance(size, int) else '?'}x" for size in self.shape)
        return f"tensor<{sizes}{self.element}>"


Type: TypeAlias = ScalarType | TensorType


def compatible(a: Type, b: Type) -> bool:
    """Whether one value could have both types. Encodings never change values, so they are ignored."""
    return (
        type(a) is type(b)
        and a.element is b.element
        and len(a.shape) == len(b.shape)
        and not any(
            isinstance(x, int) and isinstance(y, int) and x != y for x, y in zip(a.shape, b.shape)
        )
    )
