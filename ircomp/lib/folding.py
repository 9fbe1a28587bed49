"""Working out scalars while building: constants by their values, and sizes by their symbols.

Models pass sizes around in small tensors. Following an element of one back through the ops that
made it gives a scalar that the index algebra understands.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ircomp.analysis.bodies import needed_ops
from ircomp.interp import scalars
from ircomp.ir import I1, INDEX, Kind, Op, Requirement, Size, Value, index
from ircomp.lib.formula import Term
from ircomp.ops import build
from ircomp.ops.builder import Builder, sizes_of
from ircomp.ops.movement import Index, InsertSlice, Movement
from ircomp.ops.scalar import (
    AffineApply,
    Constant,
    Scalar,
    constant_of,
    is_wide_integer,
    made_of_extents,
)
from ircomp.ops.structured import Generic, LoopIndex, generic_of, loop_extents
from ircomp.ops.tensor import Empty, Extract, FromElements

#: Tensors up to this size may be lists of extents, whose elements are worth following.
SHAPE_LIKE = 16
#: Through how many ops an element is followed.
_DEEPEST = 12


def folded(b: Builder, kind: Kind, operands: Sequence[Value]) -> Value:
    """A scalar op, or what it is known to give."""
    data = [constant_of(value) for value in operands]
    if isinstance(kind, Scalar):
        types, known = [value.element for value in operands], [x for x in data if x is not None]
        if len(known) == len(operands):
            return build.constant(b, kind.result_type(types), scalars.evaluate(kind, types, known))
        if kind.op == "arith.select" and (data[0] is not None or operands[1] is operands[2]):
            return operands[1 if data[0] else 2]
        if kind.op == "math.powf" and data[1] == 2:  # So that planners price it as a product.
            return b.value(Scalar("arith.mulf"), operands[0], operands[0])
        if kind.op == "arith.cmpi" and is_wide_integer(types[0]):
            sizes = [value.size for value in operands]
            if made_of_extents(*sizes) and (outcome := kind.decide(*sizes)) is not None:
                return build.constant(b, kind.result_type(types), outcome)
        if kind.op in ("arith.andi", "arith.ori") and types[0] is I1 and known:
            constant, other = operands if data[1] is None else operands[::-1]
            return constant if bool(known[0]) == (kind.op == "arith.ori") else other
    (result,) = b.add(kind, operands)
    if is_wide_integer(result.type) and isinstance(result.size, int):
        return build.constant(b, result.type, result.size)
    return result


class FoldingBuilder(Builder):
    """Scalars are worked out as they are built."""

    def value(self, kind: Kind, *operands: Value) -> Value:
        if isinstance(kind, Scalar | AffineApply):
            return folded(self, kind, operands)
        return super().value(kind, *operands)


def element_of(
    b: Builder, tensor: Value, at: Sequence[Size], floats: bool = False, depth: int = _DEEPEST
) -> Value | None:
    """A fixed element as a scalar, if it can be followed. Unless ``floats`` is set, it is followed
    only through integers."""
    op, key = tensor.owner, ("element", tensor, tuple(at))
    if not tensor.is_tensor or key in b.available:
        return b.available[key][0] if tensor.is_tensor else tensor
    place = tuple(index.clamp(i, n - 1) for i, n in zip(at, tensor.shape))
    flat = index.linearize(place, tensor.shape)
    count = index.product(tensor.shape)
    if op is None or not isinstance(flat, int) or not isinstance(count, int) or not count:
        return None
    if isinstance(op.kind, Constant):
        return build.constant(b, tensor.element, op.kind.source.element(flat))
    if isinstance(op.kind, FromElements):
        return op.operands[flat]
    if (
        not depth
        or count > SHAPE_LIKE
        or not (floats or all(v.element.kind == "int" for v in op.inputs))
    ):
        return None

    def follow(value: Value, at: Sequence[Size]) -> Value:
        found = element_of(b, value, at, floats, depth - 1)
        return found or build.extract(b, value, [build.index_value(b, i) for i in at])

    found = None
    if isinstance(op.kind, Empty):
        found = build.constant(b, tensor.element, 0)
    elif isinstance(op.kind, Movement) and not isinstance(op.kind, InsertSlice):
        pieces = op.kind.pull(op, place)
        if all(isinstance(bound, int) for piece in pieces for bound in piece.bounds):
            first = next(p for p in pieces if all(map(index.nonnegative, p.bounds)))
            found = follow(first.value, first.at)
    elif isinstance(op.kind, Generic) and len(op.results) == 1:
        found = _computed(b, op, place, follow)
    if found:
        b.available[key] = (found,)
    return found


def _computed(
    b: Builder, op: Op, at: Index, follow: Callable[[Value, Sequence[Size]], Value]
) -> Value | None:
    """An element of a structured op, with its body written out for each of a few terms."""
    kind = generic_of(op)
    (body,) = op.regions
    summed = [n if reduces else 1 for n, reduces in zip(loop_extents(op), kind.reductions)]
    counts = [n for n in summed if isinstance(n, int)]
    if len(counts) < kind.rank or math.prod(counts) > SHAPE_LIKE or not kind.maps[-1].is_projection:
        return None
    if any(inner.regions or any(v.is_tensor for v in inner.results) for inner in body.ops):
        return None
    start, total = kind.maps[-1].inverse()(at), follow(op.operands[-1], at)
    for offsets in np.ndindex(*counts):
        loops = [first + offset for first, offset in zip(start, offsets)]
        terms = [follow(value, map(loops)) for value, map in zip(op.operands[:-1], kind.maps)]
        local = dict(zip(body.args, [*terms, total]))
        for inner in needed_ops(body, body.results):
            operands = [local.get(value, value) for value in inner.operands]
            if isinstance(inner.kind, LoopIndex):
                local[inner.result] = build.index_value(b, loops[inner.kind.loop])
            elif isinstance(inner.kind, Extract):
                local[inner.result] = follow(operands[0], sizes_of(operands[1:]))
            else:
                local[inner.result] = folded(b, inner.kind, operands)
        total = local.get(body.results[0], body.results[0])
    return total


def size_of(term: Term) -> Size:
    data = constant_of(term.value)
    return int(data) if data is not None else term.cast(INDEX).value.size


def as_extent(b: Builder, size: Size) -> Size:
    """A size that comes from data is checked, and then has a symbol that is never negative."""
    if made_of_extents(size):
        return size
    if ("extent", size) not in b.available:
        build.check(b, Requirement.at_most(0, size, "an extent is negative"))
        b.available["extent", size] = (build.scalar(b, "math.absi", build.index_value(b, size)),)
    return b.available["extent", size][0].size
