"""Tensor operations built from core ops. Front ends and passes build with them: see docs/lib.md."""

from ircomp.lib.control import repeat, repeat_while
from ircomp.lib.formula import Term
from ircomp.lib.indexing import scan, scatter
from ircomp.lib.normalization import softmax
from ircomp.lib.sorting import sort, top_k
from ircomp.lib.tensor import Tensor, apply, generate, reduce_axes

__all__ = [
    "Tensor", "Term", "apply", "generate", "reduce_axes", "repeat", "repeat_while", "scan",
    "scatter", "softmax", "sort", "top_k",
]  # fmt: skip
