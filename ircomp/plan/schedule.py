"""How the ops of one dispatch share loops.

The loops of one op, the *root*, drive the dispatch. What follows the root is applied to each of
its elements on the way to memory. What precedes it is computed where it is read, except for
*stages*: reductions and costly shared values, which are computed into scratch memory for one
step of the *shared* outer loops at a time. So the scores of an attention never exist whole.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ircomp.analysis import access, bodies
from ircomp.analysis.bodies import as_contraction, body_cost, is_elementwise, is_reduction
from ircomp.ir import Leaf, Op, Size, Value, index
from ircomp.ops.movement import Concat, Index, InsertSlice, Pack, Piece, Unpack
from ircomp.ops.scan import Scan
from ircomp.ops.structured import Generic
from ircomp.plan.vectors import Axis
from ircomp.records import record

#: A value that costs more instructions than this is stored rather than computed twice. Assumed.
_WORTH_STORING = 5


@record()
class Stage:
    """An op with loops of its own. ``at`` ranges over the elements that it computes in one step.

    A data-tiled op is scheduled in the plain index space of the ``unpack`` that follows it, so
    that no loop runs over padding.
    """

    op: Op
    unpack: Op | None
    at: Index
    #: The variables of ``at`` that are not shared, with their axes.
    free: dict[int, Leaf]
    #: For a structured op: a point of its loops, and the variables in it that are summed over.
    point: Index = ()
    summed: tuple[Leaf, ...] = ()

    @staticmethod
    def of(op: Op, unpack: Op | None, at: Index, free: dict[int, Leaf]) -> Stage:
        stage = Stage(op, unpack, at, free)
        if not isinstance(op.kind, Generic):
            return stage
        point = access.loops_at(op, op.result, stage.element(op.result).at)
        loops = [n for n, reduces in enumerate(op.kind.reductions) if reduces]
        if contraction := as_contraction(op):
            loops = list(contraction.roles.k)
        return Stage(op, unpack, at, free, point, (*access.leaves_of([point[n] for n in loops]),))

    @property
    def elements(self) -> Size:
        """How many it holds in scratch memory for one step of the shared loops."""
        return index.product(leaf.count for leaf in self.free.values())

    def element(self, result: Value, at: Index | None = None) -> Piece:
        """The element of one of the op's results that belongs to the plain index."""
        at = self.at if at is None else at
        if self.unpack:
            return Piece(result, _unpacking(self.unpack).to_packed(self.unpack, at))
        return Piece(result, _reindexed(self.op, self.op.result, result, at))


@record()
class Schedule:
    root: Stage
    #: For the root's results and each value after it, the element that one iteration gives.
    reached: dict[Value, Piece]
    shared: tuple[Leaf, ...]
    #: In the order in which they run.
    stages: tuple[Stage, ...]


def _unpacking(op: Op) -> Unpack:
    assert isinstance(op.kind, Unpack)
    return op.kind


def _reindexed(op: Op, source: Value, target: Value, at: Index) -> Index:
    if source is target or not isinstance(op.kind, Generic):
        return at
    maps = dict(zip(op.results, op.kind.output_maps))
    return maps[target](maps[source].inverse()(at))


def plain_index(op: Op, unpack: Op | None, piece: Piece) -> Index:
    """The inverse of ``Stage.element``."""
    if unpack:
        return _unpacking(unpack).to_plain(unpack, piece.at, unpack.result, piece.value).at
    return _reindexed(op, piece.value, op.result, piece.at)


def _following_unpack(op: Op, ops: Sequence[Op], results: Sequence[Value]) -> Op | None:
    """The unpack through which everything computed from ``op`` passes, element for element."""
    if not is_reduction(op) or len(op.results) != 1:
        return None
    start = Piece(op.result, access.variables(op.result.shape))
    known, found = {op.result: start}, None
    for later in ops:
        if known.keys().isdisjoint(later.inputs):
            continue
        if isinstance(later.kind, Unpack) and later.operands[0] in known:
            first = found or later
            same = first.kind == later.kind and first.result.shape == later.result.shape
            if not same or known[later.operands[0]].at != start.at:
                return None
            found = later
        elif is_elementwise(later) and (piece := access.follow(later, known)):
            known[later.result] = piece
        else:
            return None
    return found if known.keys().isdisjoint(results) else None


def _root(
    op: Op, ops: Sequence[Op], results: Sequence[Value], exports: bool = False
) -> tuple[Stage, dict[Value, Piece]] | None:
    """With ``exports``, results that come before the root are left to stages."""
    unpack = _following_unpack(op, ops, results)
    inserts = isinstance(op.kind, InsertSlice)
    at = access.variables((op.operands[0] if inserts else (unpack or op).result).shape)
    free = {axis: leaf for axis, size in enumerate(at) for leaf in access.leaves_of([size])}
    stage = Stage.of(op, unpack, at, free)
    start = [Piece(op.operands[0], at)] if inserts else list(map(stage.element, op.results))
    reached = access.follow_all(ops[ops.index(op) :], start)
    earlier = {
        value for x in ops[: ops.index(op)] if isinstance(x.kind, Generic) for value in x.results
    }
    if not reached or not all(x in reached or (exports and x in earlier) for x in results):
        return None
    # Following the root reaches only part of these, and the rest is filled in in memory.
    following = ops[ops.index(op) :] if inserts else ops[ops.index(op) + 1 :]
    partial = {value for value in reached if value.owner in following and has_border(value)}
    return None if any(not partial.isdisjoint(later.inputs) for later in ops) else (stage, reached)


def has_border(value: Value) -> bool:
    """Whether ``value`` has elements besides those of its op's first operand."""
    if not value.owner or not isinstance(value.kind, Pack | InsertSlice):
        return False
    grows = index.product(value.shape) != index.product(value.owner.operands[0].shape)
    return grows or isinstance(value.kind, InsertSlice)


def _bind(op: Op, unpack: Op | None, reads: Sequence[Piece], shared: set[Leaf]) -> Stage | None:
    """Fix the axes that the shared loops decide. None if elements would then be computed twice."""
    shape = (unpack or op).result.shape
    indices = {plain_index(op, unpack, piece) for piece in reads}
    at, free = list(access.variables(shape)), {}
    for axis, extent in enumerate(shape):
        position, *others = {index_[axis] for index_ in indices}
        used = access.loop_variables(position)
        inside = index.nonnegative(position) and index.at_most(position + 1, extent)
        if not others and used and used <= shared and inside:
            at[axis] = position
        elif extent != 1:
            (free[axis],) = access.leaves_of([at[axis]])
    fixed = index.product(extent for axis, extent in enumerate(shape) if axis not in free)
    if fixed != index.product(leaf.count for leaf in shared):
        return None
    return Stage.of(op, unpack, tuple(at), free)


def _stages(
    root: Stage,
    reached: dict[Value, Piece],
    ops: Sequence[Op],
    shared: set[Leaf],
    exported: set[Value],
) -> list[Stage] | None:
    """Walk from the last op to the first, noting at which indices each value is read. A value that
    is ``exported`` has to be a stage, which then also writes it to memory."""
    reads: dict[Value, set[Piece]] = defaultdict(set)
    stages = []
    for op in reversed(ops):
        pieces = [piece for result in op.results for piece in reads[result]]
        if op is root.op or op.result in reached:
            pieces = [reached[op.result]] if op.result in reached else []
            if isinstance(op.kind, InsertSlice):
                reads[op.operands[0]].add(reached[op.operands[0]]._replace(bounds=()))
                continue
        elif not exported.isdisjoint(op.results):
            stage = _bind(op, None, pieces, shared) if pieces and len(op.results) == 1 else None
            if not stage or not _covers(stage, shared):
                return None
            stages.append(stage)
            pieces = [stage.element(op.result)]
        elif pieces and (is_reduction(op) or _is_costly(op, pieces)):
            users = [later for later in ops if op.result in later.inputs]
            unpack = _following_unpack(op, users, ()) if len(users) == 1 else None
            if stage := _bind(op, unpack, pieces, shared):
                stages.append(stage)
                pieces = [stage.element(op.result)]
            elif is_reduction(op):
                return None
        for piece in pieces:
            for source in access.sources(op, piece.value, piece.at):
                reads[source.value].add(source._replace(bounds=()))
    return stages[::-1]


def _covers(stage: Stage, shared: set[Leaf]) -> bool:
    """Whether the steps of the shared loops compute each element of a stage."""
    fixed = [axis for axis in range(len(stage.at)) if axis not in stage.free]
    place = index.linearize([stage.at[n] for n in fixed], [stage.op.result.shape[n] for n in fixed])
    orders = itertools.permutations(shared)
    return any(
        place == index.linearize([x.expr for x in xs], [x.count for x in xs]) for xs in orders
    )


def _is_costly(op: Op, reads: Sequence[Piece]) -> bool:
    repeated = len(reads) > 1 and is_elementwise(op) and len(op.results) == 1
    return repeated and body_cost(op) > _WORTH_STORING


def schedule(ops: Sequence[Op], results: Sequence[Value]) -> Schedule | None:
    """A schedule that produces all of ``results`` in one pass, if there is one."""
    ops = bodies.tensor_ops(ops)
    forced = [op for op in ops if op.has_effect or isinstance(op.kind, InsertSlice | Scan)]
    last_reduction = [op for op in ops if is_reduction(op)][-1:]
    # Starting before a pack lets the loops follow the tensor that is read.
    computing = [op for op in ops if is_elementwise(op) and body_cost(op)][-1:]
    joining = [op for op in ops if isinstance(op.kind, Concat)][-1:]
    for op in forced[:1] or [*last_reduction, *computing, *joining, *reversed(ops)]:
        if found := _root(op, ops, results):
            break
    else:
        has_products = any(map(bodies.is_matrix_product, ops))
        if (
            forced
            or has_products
            or not computing
            or not (found := _root(computing[0], ops, results, exports=True))
        ):
            return None
    root, reached = found
    loops = list(root.free.values())
    exported = set(results) - set(reached)
    if not exported and not any(is_reduction(op) and op is not root.op for op in ops):
        return Schedule(root, reached, (), ())
    for count in range(len(loops), -1, -1):
        if (stages := _stages(root, reached, ops, set(loops[:count]), exported)) is not None:
            return Schedule(root, reached, tuple(loops[:count]), tuple(stages))
    return None


def _seams(plan: Schedule, ops: Sequence[Op]) -> tuple[Leaf, list[Size]] | None:
    """A loop of the root that runs along a concatenation, and the pieces' extents."""
    root = plan.root
    reads: dict[Value, set[Index]] = defaultdict(set, {root.op.result: {root.at}})
    if isinstance(root.op.kind, InsertSlice):
        reads = defaultdict(set, {root.op.operands[0]: {root.at}})
    for op in reversed(ops):
        for at in reads.pop(op.result, ()):
            if isinstance(op.kind, Concat):
                leaf = index.as_atom(at[op.kind.axis])
                if isinstance(leaf, Leaf) and leaf in root.free.values():
                    extents = [value.shape[op.kind.axis] for value in op.operands]
                    if leaf.count == index.total(extents):
                        return leaf, extents
            for source in access.sources(op, op.result, at):
                reads[source.value].add(source.at)
    return None


def _restricted(plan: Schedule, leaf: Leaf, first: Size, count: Size) -> Schedule:
    part, root = Leaf(leaf.name, count), plan.root

    def moved(at: Index) -> Index:
        return tuple(index.substitute(i, {leaf: part.expr + first}) for i in at)

    free = {axis: part if x is leaf else x for axis, x in root.free.items()}
    reached = {v: Piece(v, moved(at), moved(bounds)) for v, at, bounds in plan.reached.values()}
    root = replace(root, at=moved(root.at), free=free, point=moved(root.point))
    return replace(plan, root=root, reached=reached)


def piece_by_piece(plan: Schedule, ops: Sequence[Op]) -> list[Schedule]:
    """Schedules that together do the work of one. Each covers one piece of a concatenation, and so
    needs no guard to choose among them."""
    found = None if plan.stages or any(map(is_reduction, ops)) else _seams(plan, ops)
    return _cut(plan, *found) if found else [plan]


def _cut(plan: Schedule, leaf: Leaf, extents: Sequence[Size]) -> list[Schedule]:
    firsts = itertools.accumulate(extents, initial=0)
    return [_restricted(plan, leaf, first, count) for count, first in zip(extents, firsts)]


def new_pieces(concat: Op, ops: Sequence[Op], results: Sequence[Value]) -> list[Schedule]:
    """Schedules for all but the first piece of a concatenation that leads to ``results``."""
    found = _root(concat, ops, results)
    assert found and isinstance(concat.kind, Concat)
    axis = concat.kind.axis
    extents = [value.shape[axis] for value in concat.operands]
    return _cut(Schedule(*found, (), ()), found[0].free[axis], extents)[1:]


def summing_only(stage: Stage, part: Axis) -> Stage:
    """The stage with ``part`` of its outermost summed loop as all of that loop."""
    leaf = Leaf(part.leaf.name, part.span)
    point = tuple(index.substitute(at, {part.leaf: part.low + leaf.expr}) for at in stage.point)
    return replace(stage, point=point, summed=(leaf, *stage.summed[1:]))
