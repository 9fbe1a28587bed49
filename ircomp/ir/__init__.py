"""Types, symbolic sizes, affine maps, values and the op base."""

from ircomp.ir.affine import AffineMap, LoopRoles
from ircomp.ir.core import (
    Block,
    Function,
    Kind,
    Label,
    Module,
    Op,
    Requirement,
    Symbol,
    Value,
    remembered,
)
from ircomp.ir.index import Expr, Leaf, Size
from ircomp.ir.types import (
    BF16,
    DYNAMIC,
    F16,
    F32,
    F64,
    I1,
    I8,
    I16,
    I32,
    I64,
    INDEX,
    SCALAR_TYPES,
    Array,
    Encoding,
    ScalarType,
    TensorType,
    Type,
    compatible,
)

__all__ = [
    "BF16", "DYNAMIC", "F16", "F32", "F64", "I1", "I8", "I16", "I32", "I64", "INDEX",
    "SCALAR_TYPES", "AffineMap", "Array", "Block", "Encoding", "Expr", "Function", "Kind", "Label",
    "Leaf", "LoopRoles", "Module", "Op", "Requirement", "ScalarType", "Size", "Symbol",
    "TensorType", "Type", "Value", "compatible", "remembered",
]  # fmt: skip
