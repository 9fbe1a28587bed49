"""Divide the sums of a contraction, not its factor, where that factor is a softmax.

The numerators are then read where they lie, and there is one division for each sum.
"""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.analysis.bodies import as_contraction, combiner, is_elementwise, is_map, is_reduction
from ircomp.analysis.overwrites import storage
from ircomp.ir import AffineMap, Module, Op, Value, index
from ircomp.lib.formula import Term, compute, size_term
from ircomp.ops import build
from ircomp.ops.rewrite import TensorRewriter
from ircomp.ops.scalar import scalar_of
from ircomp.ops.structured import generic_of


def _sums_of(op: Op | None, terms: Value) -> bool:
    """Whether ``op`` adds up ``terms`` along some axes."""
    if op is None or not is_reduction(op) or op.operands[:-1] != (terms,):
        return False
    return combiner(op) == ("arith.addf", op.regions[0].args[0])


def _is_exp_below_maximum(op: Op) -> bool:
    """Whether ``op`` is ``exp(x - maximum)``. That is at most 1, so the sums cannot overflow."""
    (body,) = op.regions
    name, exponent = scalar_of(body.results[0])
    difference, sides = scalar_of(exponent[0]) if name == "math.exp" else ("", ())
    if difference != "arith.subf" or sides[1] not in body.args:
        return False
    subtracted = storage(op.operands[body.args.index(sides[1])])
    peak = subtracted.owner
    found = peak and is_reduction(peak) and combiner(peak, peak.results.index(subtracted))
    return bool(found and found[0] in ("arith.maximumf", "arith.maxnumf"))


def _softmax_parts(op: Op | None) -> tuple[int, int] | None:
    """The operands that are the numerators and their sums, if ``op`` divides the two."""
    if op is None or not is_map(op):
        return None
    (body,), maps = op.regions, generic_of(op).maps
    name, sides = scalar_of(body.results[0])
    if name != "arith.divf" or not set(sides) <= set(body.args[:-1]):
        return None
    top, bottom = map(body.args.index, sides)
    exp = op.operands[top].owner
    if not exp or not is_elementwise(exp) or not _sums_of(op.operands[bottom].owner, exp.result):
        return None
    if not _is_exp_below_maximum(exp):
        return None
    return (top, bottom) if maps[top] == maps[-1] and maps[bottom].is_projection else None


class _Deferrer(TensorRewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        contraction, divide = as_contraction(op), op.operands[0].owner if op.operands else None
        parts = _softmax_parts(divide) if contraction else None
        if not contraction or not divide or not parts:
            return self.copy(op)
        maps, inner = generic_of(op).maps, generic_of(divide).maps
        per_sum = inner[parts[1]].after(inner[-1].inverse()).after(maps[0])
        if not set(per_sum.used).isdisjoint(contraction.roles.k):
            return self.copy(op)
        numerators, sums = self.mapped(divide.operands[number] for number in parts)
        _, rhs, initial = self.mapped(op.operands)
        zeros = build.full(self, initial.shape, initial.element, 0)
        (products,) = self.copy(op, [numerators, rhs, zeros])
        extents = generic_of(op).extents([numerators.shape, rhs.shape, initial.shape])
        count = size_term(self, index.product(extents[loop] for loop in contraction.roles.k))

        def formula(start: Term, total: Term, divisor: Term, _: Term) -> Term:
            quotient = total / divisor.to(total.type)
            return start + (count > 0).select(quotient, 0)

        whole = AffineMap.identity(len(initial.shape))
        maps = (whole, whole, per_sum.after(maps[2].inverse()), whole)
        out = build.empty(self, initial.shape, initial.element)
        return [compute(self, [initial, products, sums], out, maps, formula)]


def defer_divisions(module: Module) -> Module:
    return _Deferrer().module(module)
