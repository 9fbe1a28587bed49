"""Split a contraction's K as its weights' dequantization does, into groups that share a scale.

The reshape between the two goes away, so the contraction's encoding reaches the stored levels.
"""

from __future__ import annotations

from ircomp.analysis import access
from ircomp.analysis.bodies import as_contraction, has_windows
from ircomp.analysis.quantized import dequantized
from ircomp.ir import F32, AffineMap, Op, Size, Value, affine, index
from ircomp.lib.formula import compute, multiply_add
from ircomp.lib.tensor import Tensor
from ircomp.ops.movement import Piece
from ircomp.ops.rewrite import Rewriter
from ircomp.ops.structured import generic_of, loop_extents


def split_along_groups(b: Rewriter, op: Op) -> Value | None:
    """The result of ``op`` with a loop for each dim that its one loop of K has in the weights. None
    unless there are several, with scales that change along them."""
    contraction = as_contraction(op)
    maps = generic_of(op).maps
    if not contraction or set(contraction.types) != {F32} or has_windows(op):
        return None
    point = access.variables(loop_extents(op))
    loop, *others = contraction.roles.k
    found = None if others else dequantized(Piece(op.operands[1], maps[1](point)))
    if not found or not maps[0].is_projection:
        return None
    factor, at = found
    depth = index.leaves(point[loop])
    weights = factor.op.result
    axes = [axis for axis, i in enumerate(at) if not depth.isdisjoint(index.leaves(i))]
    if not axes or depth.isdisjoint(factor.varies_with(at, factor.scale)):
        return None
    extents = [weights.shape[axis] for axis in axes]
    if len(axes) < 2 or index.product(extents) != loop_extents(op)[loop]:
        return None
    if index.linearize([at[axis] for axis in axes], extents) != point[loop]:
        return None
    inner = [affine.dim(n) for n in (loop, *range(len(point), len(point) + len(axes) - 1))]
    reads: list[Size] = []
    for axis, (i, extent) in enumerate(zip(at, weights.shape)):
        if axis in axes:
            reads.append(inner[axes.index(axis)])
        elif i == 0 and extent == 1:
            reads.append(0)
        elif i in point and loop_extents(op)[point.index(i)] == extent:
            reads.append(affine.dim(point.index(i)))
        else:
            return None
    x = Tensor(b, b[op.operands[0]])
    axis = maps[0].positions.index(loop)
    rows = (*maps[0].results[:axis], *inner, *maps[0].results[axis + 1 :])
    rank = len(point) + len(axes) - 1
    split = [AffineMap(rank, tuple(results)) for results in (rows, reads, maps[2].results)]
    factors = [x.reshape(x.resized(axis, *extents)).value, b[weights]]
    return compute(b, factors, b[op.operands[2]], split, multiply_add())
