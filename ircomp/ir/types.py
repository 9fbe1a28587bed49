"""Scalar and tensor types, and the encodings that tensors carry."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from ircomp.dtypes import DTYPES, named_dtype
from ircomp.errors import Error
from ircomp.ir.affine import AffineMap
from ircomp.ir.index import Leaf, Size
from ircomp.records import record

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
#: An extent in a declared type, before a value gives it a symbol.
DYNAMIC = Leaf("?").expr


@record(eq=False)
class ScalarType:
    """There is one instance of each type; ``SCALAR_TYPES`` has them by name.

    ``dtype`` holds values in memory. Integers are sign-extended to it; ``i1`` is ``bool``.
    """

    name: str
    kind: Literal["int", "float", "complex"]
    bits: int
    dtype_name: str

    @property
    def dtype(self) -> np.dtype[Any]:
        return named_dtype(self.dtype_name)

    @property
    def shape(self) -> tuple[Size, ...]:
        return ()

    @property
    def element(self) -> ScalarType:
        return self

    @property
    def bytes(self) -> int:
        return max(1, self.bits // 8)

    def __repr__(self) -> str:
        return self.name


def _scalar_type(name: str) -> ScalarType:
    bits = int(re.findall(r"\d+", DTYPES[name] if name[0] == "c" or name == "index" else name)[0])
    if name[0] == "i":
        return ScalarType(name, "int", bits, DTYPES[name])
    return ScalarType(name, "complex" if name[0] == "c" else "float", bits, DTYPES[name])


SCALAR_TYPES = {name: _scalar_type(name) for name in DTYPES if not name.startswith("u")}
I1, I8, I16, I32, I64, INDEX, F16, BF16, F32, F64 = (
    SCALAR_TYPES[name]
    for name in ("i1", "i8", "i16", "i32", "i64", "index", "f16", "bf16", "f32", "f64")
)


@record()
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
    #: For each factor: whether it is extended with zeros, and whether any two neighbours along
    #: K, from an even place on, stay within ±128 together.
    unsigned: tuple[bool, ...] = (False, False)
    small: tuple[bool, ...] = (False, False)
    #: The loop along which a factor grows from call to call. Its layout leaves room for that.
    growing: int | None = None
    #: Whether the factors are integers with a scale for each group, which is the last loop of K.
    scaled: bool = False
    #: Whether the layouts must be the same for any number of rows.
    any_rows: bool = False

    @property
    def tensor_map(self) -> AffineMap:
        """From the contraction's loops to the tensor's dims."""
        own = self.maps[self.operand]
        return self.bcast_map.after(own) if self.bcast_map else own


@record()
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


def unencoded(type: Type) -> Type:
    return type.encoded(None) if isinstance(type, TensorType) else type


def compatible(a: Type, b: Type) -> bool:
    """Whether one value could have both types. Encodings never change values, and are ignored."""
    if type(a) is not type(b) or a.element is not b.element or len(a.shape) != len(b.shape):
        return False
    pairs = zip(a.shape, b.shape)
    return not any(isinstance(x, int) and isinstance(y, int) and x != y for x, y in pairs)


def sign_extended(data: Array, element: ScalarType) -> Array:
    """Integers narrower than a byte, from their low bits."""
    if element.bits == 1:
        return (data & 1).astype(bool)
    spare = 8 - element.bits
    return (data.astype(np.int8) << spare) >> spare


def static_shape(type: Type) -> tuple[int, ...]:
    shape = tuple(extent for extent in type.shape if isinstance(extent, int))
    if len(shape) != len(type.shape):
        raise Error(f"a constant needs a static shape, not {type}")
    return shape
