"""Writing a pass: patterns, rules that replace what they match, and the builder.

The names here are public and stable. ``docs/extending.md`` describes them.
"""

from ircomp import lib
from ircomp.analysis.patterns import Pattern, formula, maximum, reshaped, total
from ircomp.ir import Module, Op, Value
from ircomp.lib import Tensor, Term
from ircomp.ops.rewrite import Rewriter
from ircomp.rewrite.patterns import (
    constant,
    elementwise,
    matmul,
    order_of,
    result_of,
    transposed,
    values_of,
)
from ircomp.rewrite.rules import rule

__all__ = [
    "Module", "Op", "Pattern", "Rewriter", "Tensor", "Term", "Value", "constant", "elementwise",
    "formula", "lib", "matmul", "maximum", "order_of", "reshaped", "result_of", "rule", "total",
    "transposed", "values_of",
]  # fmt: skip
