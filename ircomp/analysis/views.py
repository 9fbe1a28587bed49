"""Looking through ops that only rearrange a tensor: reshapes, transposes and broadcasts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ircomp.analysis import access
from ircomp.analysis.bodies import is_copy, is_map
from ircomp.ir import AffineMap, Op, Size, Value, affine, index
from ircomp.ops.movement import AnyReshape, ExtractSlice, Index, Piece
from ircomp.ops.structured import generic_of


def passed_on(op: Op, value: Value, at: Index) -> Piece | None:
    """The element of an operand that ``value``, in the body of a map, stands for."""
    (body,) = op.regions
    if value not in body.args[:-1] or not op.operands[number := body.args.index(value)].is_tensor:
        return None
    loops = access.loops_at(op, op.result, at)
    return Piece(op.operands[number], generic_of(op).maps[number](loops))


def viewed(piece: Piece) -> Piece | None:
    """The same element, in the tensor that the piece's is a view of."""
    op = piece.value.owner
    if op and isinstance(op.kind, AnyReshape):
        return op.kind.pull(op, piece.at)[0]
    if op and is_map(op) and is_copy(op):
        return passed_on(op, op.regions[0].results[0], piece.at)
    return None


def views(piece: Piece) -> Iterator[Piece]:
    """The piece, and then the same element in each tensor further upstream."""
    found: Piece | None = piece
    while found:
        yield found
        found = viewed(found)


def as_map(at: Sequence[Size], point: Index) -> AffineMap | None:
    """The map that gives ``at`` from a ``point`` made by ``variables``, if it needs no symbols."""
    dims = {leaf: affine.dim(loop) for loop, i in enumerate(point) for leaf in index.leaves(i)}
    if not index.leaves(*at) <= set(dims):
        return None
    return AffineMap(len(point), tuple(index.substitute(size, dims) for size in at))


def stack_of(value: Value) -> tuple[Value, Value] | None:
    """If ``value`` is one whole entry along another tensor's first axis: that tensor, and which."""
    op = value.owner
    if op is None or not isinstance(op.kind, ExtractSlice) or not value.shape:
        return None
    stack, entry = op.operands[:2]
    at = access.variables(value.shape)
    is_whole = value.shape == (1, *stack.shape[1:])
    return (stack, entry) if is_whole and op.kind.pull(op, at)[0].at[1:] == at[1:] else None


def tail_of(value: Value) -> tuple[Value, int, Size] | None:
    """If ``value`` is a tensor from some place along one axis on: that tensor, axis and place."""
    op = value.owner
    if op is None or not isinstance(op.kind, ExtractSlice) or op.kind.dropped:
        return None
    whole = op.operands[0]
    window = op.kind.window(op)
    cut = [axis for axis, n in enumerate(whole.shape) if window[axis] != (0, n, 1)]
    if len(cut) != 1:
        return None
    start, count, step = window[cut[0]]
    return (whole, cut[0], start) if (start + count, step) == (whole.shape[cut[0]], 1) else None


def unshaped(value: Value) -> Value:
    """The tensor that ``value`` is a reshape of, or else ``value`` itself."""
    while value.owner and isinstance(value.kind, AnyReshape):
        value = value.owner.operands[0]
    return value
