"""Which tensors an op could overwrite in place, and what stands in the way.

An update, a loop or a branch may take over a tensor's memory if nothing reads that tensor
afterwards. So passes ask here before they move a read, and the memory plan before it copies.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ircomp.analysis import access
from ircomp.analysis.bodies import is_reduction, tensor_ops
from ircomp.ir import Block, Op, Value, index
from ircomp.ops.control import Dispatch, For, If, While
from ircomp.ops.movement import (
    AnyReshape,
    Concat,
    ExtractSlice,
    Index,
    InsertSlice,
    Movement,
    Piece,
    Unpack,
)
from ircomp.ops.tensor import Barrier, Dim, Insert

#: How many ops may move ahead of an update, so that their reads come first.
_MOST_MOVED = 64
_Viewing = AnyReshape | Unpack | ExtractSlice


def storage(value: Value) -> Value:
    """The tensor whose memory ``value`` is a view of."""
    while value.owner and isinstance(value.kind, AnyReshape | Barrier):
        value = value.owner.operands[0]
    return value


def _from_outside(op: Op, values: Iterable[Value]) -> list[Value]:
    outer = set(map(storage, op.captures))
    return [value for value in values if value in outer]


def tensors_read(op: Op) -> list[Value]:
    """The memory whose elements ``op`` needs. Taking a view or an extent needs none."""
    if isinstance(op.kind, AnyReshape | Barrier | Dim):
        return []
    read = [storage(value) for value in op.operands if value.is_tensor]
    if any(value.is_tensor for value in op.captures):
        read += captures_read(op)
    return list(dict.fromkeys(read))


def captures_read(op: Op) -> list[Value]:
    inner = [value for block in op.regions for x in block.ops for value in tensors_read(x)]
    yielded = [storage(v) for block in op.regions for v in block.results if v.is_tensor]
    return _from_outside(op, inner + yielded)


def destinations(op: Op) -> list[Value]:
    """The memory that ``op`` would overwrite if it could."""
    match op.kind:
        case Insert() | InsertSlice():
            return [storage(op.operands[1])]
        case For() | While():
            return [storage(value) for value in op.operands if value.is_tensor]
        case If() | Dispatch():
            inner = (x for block in op.regions for x in block.ops)
            return _from_outside(op, [value for x in inner for value in destinations(x)])
    return []


def next_overwrites(block: Block) -> dict[Op, Op]:
    """For each op, the first later one that would overwrite something that it reads."""
    overwriter: dict[Value, tuple[int, Op]] = {}
    found = {}
    for position, op in reversed(list(enumerate(block.ops))):
        read = tensors_read(op) if overwriter else []
        if later := [overwriter[value] for value in read if value in overwriter]:
            found[op] = min(later, key=lambda entry: entry[0])[1]
        overwriter.update(dict.fromkeys(destinations(op), (position, op)))
    return found


def reads_only_what_it_writes(ops: Sequence[Op], insert: Op) -> bool:
    """Whether ``ops`` compute each element of an inserted slice from no other element of the
    destination than the one that it replaces. Only then may they run as it is overwritten."""
    kind = insert.kind
    source, large = insert.operands[:2]
    if not isinstance(kind, InsertSlice):
        return False
    at = access.variables(source.shape)
    root = storage(large)
    wanted: dict[Value, set[Index]] = defaultdict(set, {source: {at}})
    for op in reversed([op for op in ops if op is not insert]):
        if root in tensors_read(op) and not (op.results and op.result.is_tensor):
            return False
        for result in op.results:
            for place in wanted.pop(result, ()):
                for piece in access.sources(op, result, place):
                    wanted[piece.value].add(piece.at)
    read = {
        index.linearize(place, value.shape)
        for value, places in wanted.items()
        if storage(value) is root
        for place in places
    }
    is_one_to_one = all(isinstance(step, int) and step for _, _, step in kind.window(insert))
    written = index.linearize(kind.in_large(insert, at), large.shape)
    return not read or (is_one_to_one and read == {written})


def appended_to(dispatch: Op) -> tuple[Value, Op] | None:
    """The memory that a dispatch could extend, and its concatenation that does so. Each element of
    the first piece must have the same place in the result as it has there."""
    (body,) = dispatch.regions
    concat = next((op for op in reversed(body.ops) if isinstance(op.kind, Concat)), None)
    if concat is None or len(body.results) != 1 or dispatch.has_effect:
        return None
    ops = tensor_ops(body.ops)
    (result,) = body.results
    after = ops[ops.index(concat) :]
    at = access.variables(concat.operands[0].shape)
    reached = access.follow_all(after, [Piece(concat.result, at)]) or {}
    only_moves = all(isinstance(op.kind, Movement) for op in after if op.result in reached)
    if result not in reached or not only_moves or any(map(is_reduction, ops)):
        return None
    source = placed = Piece(concat.operands[0], at)
    path = [concat]
    while (op := source.value.owner) in ops and op and isinstance(op.kind, _Viewing):
        (source,) = op.kind.pull(op, source.at)
        placed = placed if isinstance(op.kind, AnyReshape) else source  # A reshape keeps places.
        path.append(op)
    large = storage(source.value)
    passed = {op.operands[0] for op in path}
    others = [*concat.operands[1:], *(v for op in ops if op not in path for v in op.inputs)]
    if op in ops or any(value in passed or storage(value) is large for value in others):
        return None
    wholes = (op.operands[0] for op in path if isinstance(op.kind, ExtractSlice))
    if not all(all(map(index.at_most, whole.shape, concat.result.shape)) for whole in wholes):
        return None  # What was cut off would stay behind in the padding.
    places = (index.linearize(x.at, x.value.shape) for x in (placed, reached[result]))
    return (large, concat) if len(set(places)) == 1 else None


def reads_first(block: Block) -> Block:
    """``block`` with each read of a tensor moved ahead of its update, where that is possible."""
    updates = {op: found for op in block.ops if (found := destinations(op))}
    if not updates:
        return block
    position = {op: n for n, op in enumerate(block.ops)}
    readers: dict[Value, list[Op]] = defaultdict(list)
    for op in block.ops:
        for value in tensors_read(op):
            readers[value].append(op)
    ordered: dict[Op, None] = {}

    def movable(reader: Op) -> list[Op]:
        """The reader and what it waits for, unless one of those has to keep its place."""
        found = set[Op]()
        pending = [reader]
        while pending:
            if (op := pending.pop()) in position and op not in ordered and op not in found:
                if op.has_effect or op in updates or len(found) > _MOST_MOVED:
                    return []
                found.add(op)
                pending += [value.owner for value in op.inputs if value.owner]
        return sorted(found, key=position.__getitem__)

    for op in block.ops:
        for value in updates.get(op, ()):
            for reader in readers.pop(value, ()):
                ordered.update(dict.fromkeys(movable(reader)))
        ordered[op] = None
    return Block(block.args, tuple(ordered), block.results)
