"""Divide the sums of a contraction, not its factor, where that factor is a softmax.

The numerators are then read where they lie, and there is one division for each sum.
"""

from __future__ import annotations

from collections.abc import Sequence

from ircomp import dtypes
from ircomp.analysis.attention import as_attention
from ircomp.analysis.bodies import accumulator_type
from ircomp.ir import AffineMap, LoopRoles, Module, Op, Value, index
from ircomp.lib.formula import Term, compute, multiply_add, size_term
from ircomp.ops import build
from ircomp.ops.rewrite import TensorRewriter
from ircomp.ops.scalar import Constant
from ircomp.ops.structured import generic_of
from ircomp.passes.canonical import uniform_value


def _is_one_of_its_terms(maximum: Op) -> bool:
    """Then the largest numerator is 1. If all were tiny, their products would underflow."""
    start = uniform_value(maximum.operands[-1])
    constant = start.kind if isinstance(start, Value) else start
    if not isinstance(constant, Constant):
        return False
    return bool(constant.data <= dtypes.float_info(constant.data.dtype).min)


class _Deferrer(TensorRewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        attention = as_attention(op)
        if not attention or not _is_one_of_its_terms(attention.maximum):
            return self.copy(op)
        kind = generic_of(op)
        numerators, sums = self.mapped([attention.numerators, attention.sums])
        _, values, initial = self.mapped(op.operands)
        # Until it is divided, a sum is as many times larger as there are keys: too large for f16.
        zeros = build.full(self, initial.shape, accumulator_type(initial.element), 0)
        if zeros.element is initial.element:
            (products,) = self.copy(op, [numerators, values, zeros])
        else:
            products = compute(self, [numerators, values], zeros, kind.maps, multiply_add())
        extents = kind.extents([numerators.shape, values.shape, initial.shape])
        keys = size_term(self, index.product(extents[loop] for loop in LoopRoles.of(kind.maps).k))

        def formula(start: Term, total: Term, divisor: Term, _: Term) -> Term:
            quotient = total / divisor.to(total.type)
            quotient = (keys > 0).select(quotient, 0)  # No keys would give 0 / 0.
            return (start.to(total.type) + quotient).to(start.type)

        whole = AffineMap.identity(len(initial.shape))
        maps = (whole, whole, attention.sums_map.after(kind.maps[2].inverse()), whole)
        out = build.empty(self, initial.shape, initial.element)
        return [compute(self, [initial, products, sums], out, maps, formula)]


def defer_divisions(module: Module) -> Module:
    return _Deferrer().module(module)
