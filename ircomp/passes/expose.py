"""Split a sum of products whose body also computes the factors into producers and a contraction.

Quantized matmuls and convolutions arrive in that form, and so do dequantizing ones.
"""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.analysis import bodies
from ircomp.ir import AffineMap, LoopRoles, Module, Op, Size, Value
from ircomp.lib.formula import Term, compute
from ircomp.ops import build
from ircomp.ops.rewrite import TensorRewriter
from ircomp.ops.structured import generic_of
from ircomp.passes.common import part_of_body


def _multiply_add(lhs: Term, rhs: Term, total: Term) -> Term:
    """Not written with operators: ``+`` on ``i1`` is a logical or, where ``arith.addi`` wraps."""
    return total.by_kind("addf", "addi", lhs.by_kind("mulf", "muli", rhs))


def _factor_map(op: Op, factor: Value) -> AffineMap | None:
    """Where the contraction would read a tensor that holds ``factor``."""
    kind = generic_of(op)
    numbers = bodies.inputs_of(op, factor)
    maps = [kind.maps[number] for number in numbers]
    used = sorted({loop for map in maps for loop in map.used})
    widest = next((map for map in maps if map.used == used), None)
    others = (map for map in maps if map != widest)
    if widest and all(m.is_projection and set(m.used) <= set(widest.positions) for m in others):
        # Operands that are read alike may still differ along an axis that is not just a loop.
        shapes = [op.operands[number].shape for number in numbers if kind.maps[number] == widest]
        free = (axis for axis, loop in enumerate(widest.positions) if loop is None)
        if all(shape[axis] == shapes[0][axis] for axis in free for shape in shapes):
            return widest
    if maps and all(map.is_projection for map in maps):
        return AffineMap.select(kind.rank, used)
    return None


class _Exposer(TensorRewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        factors = bodies.product_factors(op)
        if not factors or bodies.as_contraction(op) or bodies.uses_position(op):
            return self.copy(op)
        left, right = (_factor_map(op, factor) for factor in factors)
        if left is None or right is None:
            return self.copy(op)
        maps = (left, right, generic_of(op).maps[-1])
        roles = LoopRoles.of(maps)
        if not (roles.m or roles.n) or not set(roles.k) <= set(left.used) & set(right.used):
            return self.copy(op)
        ins = [self._factor(op, factor, map) for factor, map in zip(factors, maps)]
        if len({p for map in maps for p in map.positions} - {None}) < left.dims:
            return self.copy(op)
        return [compute(self, ins, self[op.operands[-1]], maps, _multiply_add)]

    def _factor(self, op: Op, factor: Value, map: AffineMap) -> Value:
        """A tensor that holds ``factor``, for the contraction to read through ``map``."""
        kind = generic_of(op)
        operands = self.mapped(op.operands)
        numbers = bodies.inputs_of(op, factor)
        alike = [operands[number] for number in numbers if kind.maps[number] == map]
        if factor in op.regions[0].args:
            return alike[0]
        extents = kind.extents([value.shape for value in operands])
        shape: Sequence[Size] = alike[0].shape if alike else [extents[loop] for loop in map.used]
        whole = AffineMap.identity(len(shape))
        maps = [kind.maps[number] for number in numbers]
        maps = [whole if own == map else own.after(map.inverse()) for own in maps]

        def body(*given: Value) -> Value:
            return part_of_body(self, op, factor, given)

        ins = [operands[number] for number in numbers]
        return build.elementwise(self, ins, factor.element, body, shape, maps)


def expose_contractions(module: Module) -> Module:
    return _Exposer().module(module)
