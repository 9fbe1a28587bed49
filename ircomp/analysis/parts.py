"""Which tensors are read only in part, as the last layer of a classifier is for its first token.

A slice or a gather picks some places along an axis. Going backwards, a tensor is needed only at
those places if all of its users are.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from ircomp.analysis import bodies
from ircomp.analysis.access import estimate
from ircomp.ir import AffineMap, Block, Op, Size, Value, affine, index
from ircomp.ops.builder import sizes_of
from ircomp.ops.movement import AnyReshape, Concat, ExtractSlice, Pad
from ircomp.ops.scalar import Scalar
from ircomp.ops.structured import Generic, LoopIndex
from ircomp.ops.tensor import Extract

#: The share of an axis above which too little is saved to pay for the slices of operands.
_MOST_PICKED = 0.75


class Picks(NamedTuple):
    """``taken`` of ``extent`` places: those in a tensor, or else from ``start`` in steps."""

    extent: Size
    taken: Size
    start: Size = 0
    step: Size = 1
    places: Value | None = None


class Part(NamedTuple):
    """Of a tensor seen as ``[any, picks.extent, inner]``, which no reshape changes."""

    picks: Picks
    inner: Size

    @staticmethod
    def along(shape: tuple[Size, ...], axis: int, picks: Picks, within: Size = 1) -> Part:
        return Part(picks, index.product(shape[axis + 1 :]) * within)

    def place(self, shape: tuple[Size, ...]) -> tuple[int, Size] | None:
        """The axis that holds the picked one, and the stride of that within it."""
        for axis, extent in enumerate(shape):
            after = index.product(shape[axis + 1 :])
            within = _quotient(self.inner, after)
            if within is not None and _quotient(extent, within * self.picks.extent) is not None:
                return axis, within
        return None


def _quotient(size: Size, divisor: Size) -> Size | None:
    if size == divisor:
        return 1
    return size // divisor if divisor != 0 and size // divisor * divisor == size else None


def _is_loop(value: Value, loop: int) -> bool:
    return isinstance(value.kind, LoopIndex) and value.kind.loop == loop


def _gathered(op: Op) -> tuple[Value, int, Picks] | None:
    """If ``op`` takes whole entries along one axis, at the places in its one input."""
    if not bodies.is_map(op) or len(op.operands) != 2 or not isinstance(op.kind, Generic):
        return None
    (body,) = op.regions
    places, _ = op.operands
    read, written = op.kind.maps
    extract = body.results[0].owner
    if not extract or not isinstance(extract.kind, Extract) or not read.positions:
        return None
    source, *at = extract.operands
    axis = read.positions[0]
    rank = len(places.shape)
    if axis is None or axis >= len(at) or written != AffineMap.identity(written.dims):
        return None
    shape = (*source.shape[:axis], *places.shape, *source.shape[axis + 1 :])
    loops = (n if n < axis else n + rank - 1 for n in range(len(at)))
    is_whole = all(n == axis or _is_loop(i, loop) for n, (i, loop) in enumerate(zip(at, loops)))
    cast = at[axis].owner
    is_cast = cast and isinstance(cast.kind, Scalar) and cast.kind.op == "arith.index_cast"
    is_given = (cast.operands[0] if cast and is_cast else at[axis]) is body.args[0]
    in_order = list(read.positions) == list(range(axis, axis + rank))
    if not (is_whole and is_given and in_order and op.result.shape == shape):
        return None
    return source, axis, Picks(source.shape[axis], index.product(places.shape), places=places)


def picked_by(op: Op) -> tuple[Value, int, Picks] | None:
    """If ``op`` reads few places along an axis of a tensor: the tensor, axis and places."""
    found = [_gathered(op)]
    if isinstance(op.kind, ExtractSlice):
        source = op.operands[0]
        windows = enumerate(op.kind.window(op))
        found = [
            (source, n, Picks(source.shape[n], size, at, step)) for n, (at, size, step) in windows
        ]

    def share(entry: tuple[Value, int, Picks]) -> float:
        return estimate(entry[2].taken) / max(estimate(entry[2].extent), 1)

    best = min(filter(None, found), key=share, default=None)
    return best if best and 0 < share(best) <= _MOST_PICKED else None


def _operand_axes(op: Op, axis: int) -> list[int | None] | None:
    """For each operand, the axis that runs along this one of the result, if it has one. None if
    the op mixes places along the axis."""
    match kind := op.kind:
        case Generic():
            loop = kind.maps[-1].positions[axis]
            if loop is None or kind.kernel:
                return None
            dim = affine.dim(loop)
            uses = (
                [i for i in map.results if index.leaves(i) >= index.leaves(dim)]
                for map in kind.maps
            )
            sees_loop = any(inner.kind == LoopIndex(loop) for inner in op.regions[0].walk())
            if sees_loop or any(found not in ([], [dim]) for found in uses):
                return None
            return [
                map.positions.index(loop) if loop in map.positions else None for map in kind.maps
            ]
        case Concat() if kind.axis != axis:
            return [axis] * len(op.operands)
        case Pad() if all(sizes_of(side)[axis] == 0 for side in kind.amounts(op.operands)):
            return [axis] + [None] * (len(op.operands) - 1)
        case ExtractSlice():
            source = op.operands[0]
            large = [n for n in range(len(source.shape)) if n not in kind.dropped][axis]
            if kind.window(op)[large] == (0, source.shape[large], 1):
                return [large] + [None] * (len(op.operands) - 1)
    return None


def operand_parts(op: Op, part: Part) -> list[Part | None] | None:
    """What that part of the result needs of each operand, where None is all of it."""
    if op.has_effect or not (found := part.place(op.result.shape)):
        return None
    if isinstance(op.kind, AnyReshape):
        is_kept_apart = part.place(op.operands[0].shape)
        return [part] + [None] * (len(op.operands) - 1) if is_kept_apart else None
    axis, within = found
    if (axes := _operand_axes(op, axis)) is None:
        return None
    pairs = list(zip(op.operands, axes))
    if any(n is not None and value.shape[n] != op.result.shape[axis] for value, n in pairs):
        return None
    parts = [None if n is None else Part.along(x.shape, n, part.picks, within) for x, n in pairs]
    # The algebra cannot divide all products of dynamic sizes, and may not find the axis again.
    is_found = (not own or own.place(x.shape) == (n, within) for own, (x, n) in zip(parts, pairs))
    return parts if all(is_found) else None


def partly_read(block: Block) -> dict[Op, Part]:
    """The ops that are better computed in part: matrix products, and what follows them. Other
    ops stay whole, since a slice before them would keep them out of their producer's dispatch."""
    wanted: dict[Value, set[Part | None]] = defaultdict(set)
    for value in block.results:
        wanted[value].add(None)
    possible: dict[Op, Part] = {}
    for op in reversed(block.ops):
        asked = wanted[op.result] if len(op.results) == 1 else set()
        part = next(iter(asked)) if len(asked) == 1 else None
        parts = operand_parts(op, part) if part else None
        reads: list[tuple[Value, Part | None]] = [(value, None) for value in op.inputs]
        if part and parts:
            possible[op] = part
            reads = [*zip(op.operands, parts), *((value, None) for value in op.captures)]
        elif picked := picked_by(op):
            source, axis, picks = picked
            reads = [
                (x, Part.along(x.shape, axis, picks) if x is source else None) for x, _ in reads
            ]
        for value, needed in reads:
            wanted[value].add(needed)
    found: dict[Op, Part] = {}
    for op, part in reversed(possible.items()):
        if bodies.is_matrix_product(op) or any(value.owner in found for value in op.operands):
            found[op] = part
    return found
