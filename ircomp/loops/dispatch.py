"""From a dispatch and its schedule to launches: loop nests that threads share by tasks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias

from ircomp.analysis import access
from ircomp.analysis.bodies import as_contraction, is_reduction, tensor_ops
from ircomp.analysis.overwrites import appended_to
from ircomp.errors import Error
from ircomp.ir import Leaf, Op, Size, Value, index
from ircomp.ir.index import ceildiv
from ircomp.loops import nests, nodes
from ircomp.loops.byte_tables import with_tables
from ircomp.loops.elements import Elements
from ircomp.loops.key_blocks import KeyBlocks
from ircomp.loops.nodes import Bounds, Buffer, Load, Loop, Node, Statement, Store, Update
from ircomp.loops.reduction import lower_reduction
from ircomp.loops.scan import lower_scan
from ircomp.loops.strategies import attention, plan_kernel
from ircomp.loops.strategies.product import kernel_column
from ircomp.loops.work import STAGGER, Body, Finish, Matrix, Nest, Scratch, Work
from ircomp.ops.kernel import Attention, Kernel
from ircomp.ops.movement import Index, InsertSlice, Pack, Piece
from ircomp.ops.scan import Scan
from ircomp.ops.structured import Generic, generic_of
from ircomp.plan import blocking
from ircomp.plan.schedule import (
    Schedule,
    Stage,
    has_border,
    new_pieces,
    piece_by_piece,
    plain_index,
    schedule,
)
from ircomp.plan.vectors import Axis, flattened
from ircomp.targets import Options, Target


@dataclass(eq=False)
class Launch:
    """``body`` runs once for each ``task`` below ``tasks``, on any thread."""

    task: Leaf = field(default_factory=lambda: Leaf("task"))
    tasks: Size = 1
    body: Body = field(default_factory=list)
    scratch: Scratch = field(default_factory=Scratch)
    #: The contractions that run on a matrix kernel, with their cache blocks.
    matrices: list[Matrix] = field(default_factory=list)
    #: Whether the tasks run backwards in every other round of the loop around them.
    alternates: bool = False
    #: The launch that combines this one's partial results, if it leaves any.
    then: Launch | None = None

    def share(self, nest: Nest, target: Target, terms: Size = 0) -> Launch:
        workload = nests.workload(nest.body, target)
        axes, self.tasks = workload.shared_out(nest.axes, self.task, terms)
        self.body = nests.wrap(axes, nest.body)
        return self

    def one_task_each(self, steps: Axis, body: Body) -> Launch:
        self.tasks = steps.high
        self.body = [Loop(replace(steps, low=self.task.expr, high=self.task.expr + 1), body)]
        return self

    def unless_empty(self, shape: Sequence[Size]) -> Launch:
        """Outer loops may be very long where an inner one is empty."""
        self.tasks *= blocking.derived(index.minimum(index.product(shape), 1))
        return self


class _Lowering:
    """The launch for one schedule. ``outputs`` pairs values inside with the dispatch's results."""

    def __init__(
        self, elements: Elements, plan: Schedule, outputs: Sequence[tuple[Value, Value]]
    ) -> None:
        self.plan, self.outputs, self.target = plan, outputs, elements.options.target
        self.elements, self.launch = elements, Launch()
        self.scratch = self.launch.scratch
        #: Whether the stages' vectors run along a shared loop, several steps of it at once.
        self.across = False
        self.attention = attention.plan(plan, elements)
        if self.attention:
            self.scratch.rows = self.attention.height
        self.key_blocks = None
        if self.attention and self.attention.keys:
            self.key_blocks = KeyBlocks(self.attention, elements, self.scratch, self._stores)

    def _stores(self, results: Sequence[Node]) -> list[Statement]:
        """The epilogue and the stores of its results, given the root's elements."""
        for value in self.plan.reached:  # This may be asked again, with other elements.
            self.elements.provided.pop(value, None)
        for value, node in zip(self.plan.root.op.results, results):
            self.elements.provide_node(value, node)
        stores: list[Statement] = []
        for inner, outer in (pair for pair in self.outputs if pair[0] in self.plan.reached):
            piece, source = self.plan.reached[inner], inner
            while source.owner and source not in self.elements.provided and has_border(source):
                source = source.owner.operands[0]
            node = self._followed(source)
            guard = nodes.open_bounds(piece.bounds)
            offset = index.linearize(piece.at, inner.shape)
            stores.append(Store(self.elements.buffer(outer), offset, node, guard))
        return with_tables(stores, self.target)

    def _followed(self, value: Value) -> Node:
        """The element of ``value`` that this iteration gives."""
        op, (_, at, bounds) = value.owner, self.plan.reached[value]
        if value in self.elements.provided or not op:
            return self.elements.at(value, at)
        followed = [self._followed(x) for x in op.operands if x in self.plan.reached]
        is_moved = followed and not isinstance(op.kind, Generic)
        node = followed[0] if is_moved else self.elements.at(value, at, nodes.open_bounds(bounds))
        self.elements.provide_node(value, node)
        return node

    def _work(self, stage: Stage, axes: Sequence[Axis], finish: Finish) -> Work:
        op = stage.op
        kernel = (op.kind.kernel if isinstance(op.kind, Generic) else None) or Kernel()
        parallel = not self.plan.stages
        return Work(stage, axes, finish, self.elements, self.scratch, parallel, None, kernel)

    def works(self, rows: Axis | None, rewritten_in: Sequence[Leaf]) -> Iterator[Work]:
        """Each stage's, for some ``rows``. Each must be finished before the next is asked for."""
        if self.key_blocks:
            yield from self.key_blocks.works()
            return
        for stage in (*self.plan.stages, self.plan.root):
            free = {axis: x for axis, x in stage.free.items() if x not in self.plan.shared}
            stage = replace(stage, free=free)
            axes = list(map(Axis.over, free.values()))
            is_root = stage.op is self.plan.root.op
            row = rows.leaf.expr - rows.low if rows else 0
            finish = self._stores if is_root else self._keep(stage, row, rewritten_in)
            held = [rows] if rows and self._takes_rows(stage) else []
            yield self._work(stage, [*held, *axes], finish)

    def _takes_rows(self, stage: Stage) -> bool:
        """A tiled product takes all rows at once. The stages between two of them run row by row."""
        return self.across or kernel_column(stage) is not None

    def _nest(self, work: Work) -> Nest:
        stage, op, elements, finish = work.stage, work.stage.op, self.elements, work.finish
        if as_contraction(op):
            plan = plan_kernel(work)
            self.launch.matrices += filter(None, [plan.matrix])
            self.launch.alternates |= plan.kernel.alternates
            return plan.lower()
        if is_reduction(op):
            return lower_reduction(work)
        if isinstance(op.kind, Scan):
            return lower_scan(work)
        if isinstance(op.kind, InsertSlice):
            body = finish([elements.at(op.operands[0], stage.at)])
        else:
            results = [elements.at(*stage.element(value)[:2]) for value in op.results]
            body = [*elements.checks(op, stage.point), *finish(results)]
        return Nest(nests.workload(body, self.target).arranged(work.axes), body)

    def _keep(self, stage: Stage, row: Size, rewritten_in: Sequence[Leaf]) -> Finish:
        """Give a stage scratch memory, from which later stages then read it."""
        shape = [leaf.count for leaf in stage.free.values()]
        if shape and stage.unpack and list(stage.free.values())[-1] is kernel_column(stage):
            width = index.product(stage.op.result.shape[len(stage.at) :])
            shape[-1] = index.round_up(shape[-1], width)  # So that whole tiles fit.
        # An odd number of cache lines from row to row keeps the rows in different sets.
        is_staggered = shape and row != 0 and not self.across
        pitch = index.product(shape) + (STAGGER if is_staggered else 0)
        count = pitch * self.scratch.rows
        buffers = [self.scratch.take(v.element, count, rewritten_in) for v in stage.op.results]
        self.scratch.pitches |= dict.fromkeys(buffers, shape[-1]) if shape else {}

        def offset(at: Index) -> Size:
            place = index.linearize([at[axis] for axis in stage.free], shape)
            return place * self.scratch.rows + row if self.across else row * pitch + place

        def read(value: Value, buffer: Buffer, at: Index, guard: Bounds) -> Node:
            place = plain_index(stage.op, stage.unpack, Piece(value, at))
            return Load(value.element, buffer, offset(place), guard)

        def finish(results: Sequence[Node]) -> list[Statement]:
            for value, buffer in zip(stage.op.results, buffers):
                self.elements.provide(value, partial(read, value, buffer))
            kept = [Store(buffer, offset(stage.at), node) for buffer, node in zip(buffers, results)]
            for outer in (outer for inner, outer in self.outputs if inner is stage.op.result):
                place = index.linearize(stage.at, outer.shape)
                kept.append(Store(self.elements.buffer(outer), place, results[0]))
            return [*kept]

        return finish

    def _stage_by_stage(self, rows: Axis | None, rewritten_in: list[Leaf]) -> Body:
        """The body of the shared loops. With ``rows``, it covers several steps of the innermost."""
        body: Body = []
        per_row: Body = []
        held = [rows] if rows else []
        for work in self.works(rows, rewritten_in):
            nest = self._nest(work)
            if self._takes_rows(work.stage):
                body += nests.wrap(held, per_row) if per_row else []
                body += nests.wrap(nest.axes, nest.body)
                per_row = []
            else:
                per_row += nests.wrap(nest.axes, nest.body)
        return body + (nests.wrap(held, per_row) if per_row else [])

    def _contiguous_loop(self) -> Leaf | None:
        """The shared loop along which the first reduction should be vectorized, if any."""
        stage = next((stage for stage in self.plan.stages if is_reduction(stage.op)), None)
        if stage is None or not self.plan.shared:
            return None
        kind = generic_of(stage.op)
        inputs = zip(stage.op.operands[: kind.inputs], kind.maps)
        terms = [self.elements.at(value, map(stage.point)) for value, map in inputs]
        loads = Update([], [node for node in nodes.walk(*terms) if isinstance(node, Load)])
        own = [*stage.free.values(), *stage.summed]
        return nests.workload([loads], self.target).contiguous_loop(own, self.plan.shared)

    def _without_matrices(self) -> Launch:
        outer = list(self.plan.shared)
        step = Leaf("step", 1)
        rows = None
        if row := self._contiguous_loop():
            self.across, self.scratch.rows = True, self.target.vector_bytes  # Four vectors of f32.
            part = outer[outer.index(row)] = Leaf("part", ceildiv(row.count, self.scratch.rows))
            rows = Axis.over(row).part(part.expr * self.scratch.rows, self.scratch.rows)
        body = Loop(Axis.over(step), self._stage_by_stage(rows, [step]))
        return self.launch.share(Nest([flattened(outer)], [body]), self.target)

    def lower(self) -> Launch:
        if self.key_blocks:
            nest = self.key_blocks.lower(self._nest)
            if merging := nest.then:
                self.launch.then = Launch().one_task_each(merging.axes[0], merging.body)
            return self.launch.one_task_each(nest.axes[0], nest.body)
        if found := self.attention:
            body = self._stage_by_stage(found.rows, [found.block.leaf, found.rows.leaf])
            return self.launch.one_task_each(found.block, body)
        if self.plan.stages:
            return self._without_matrices()
        (work,) = self.works(None, ())
        nest = self._nest(work)
        self.launch.then = Launch().share(nest.then, self.target) if nest.then else None
        if self.launch.matrices:
            return self.launch.one_task_each(nest.axes[0], nest.body)
        depth = index.product(leaf.count for leaf in work.stage.summed)
        terms = 0 if isinstance(depth, int) else depth * work.stage.elements
        return self.launch.share(nest, self.target, terms)


def _copy(elements: Elements, source: Value, into: Value) -> Launch:
    at, target = access.variables(source.shape), elements.options.target
    store = Store(elements.buffer(into), index.linearize(at, source.shape), elements.at(source, at))
    axes = nests.workload([store], target).arranged(list(map(Axis.over, access.leaves_of(at))))
    return Launch().share(Nest(axes, [store]), target).unless_empty(source.shape)


def _padding(elements: Elements, pack: Op, into: Value, kept: Sequence[Size] = ()) -> Launch:
    """Fill the tiles of a pack that hold padding. The root's loops then store its other elements.
    ``kept`` is the shape of what is in place already, whose tiles are left alone."""
    kind = pack.kind
    launch = Launch()
    shape = pack.result.shape
    assert isinstance(kind, Pack)
    tiles = kind.tiles(pack.operands)
    leaves = [Leaf("i", extent) for extent in shape]
    offset = index.linearize([leaf.expr for leaf in leaves], shape)
    fill = kind.padding(pack.operands)
    counters, plain = dict(zip(kind.outer, leaves)), pack.operands[0].shape
    grown = ((axis, n) for axis, n in enumerate(kept) if n != plain[axis])
    firsts = {counters[axis]: ceildiv(n, tiles.get(axis, 1)) for axis, n in grown}
    for axis, counter in counters.items():
        extent, tile = plain[axis], tiles.get(axis, 1)
        if fill and counter.count * tile != extent:
            lows = firsts | {counter: index.maximum(extent // tile, firsts.get(counter, 0))}
            axes = [Axis(leaf, lows.get(leaf, 0), leaf.count) for leaf in leaves]
            store = Store(elements.buffer(into), offset, elements.at(fill))
            launch.body += nests.nest(axes, [store], elements.options.target)
    return launch.unless_empty(shape)


_Outputs: TypeAlias = Sequence[tuple[Value, Value]]


def _needed_extents(plan: Schedule, stored: _Outputs) -> list[Size]:
    """Nothing is stored if one is zero. A stage may have results where the root has none."""
    stores_stages = any(inner not in plan.reached for inner, _ in stored)
    return [leaf.count for leaf in (plan.shared if stores_stages else plan.root.free.values())]


def _lowerings(
    plan: Schedule, ops: Sequence[Op], stored: _Outputs, options: Options
) -> Iterator[_Lowering]:
    for part in piece_by_piece(plan, ops):
        if 0 not in _needed_extents(part, stored):
            yield _Lowering(Elements(ops, options), part, stored)


def _launches(
    plan: Schedule, ops: Sequence[Op], stored: _Outputs, options: Options
) -> Iterator[Launch]:
    for lowering in _lowerings(plan, ops, stored, options):
        shape = _needed_extents(lowering.plan, stored)
        launch = lowering.lower()
        yield from (each.unless_empty(shape) for each in (launch, launch.then) if each)


def _schedules(dispatch: Op) -> Iterator[tuple[Schedule, _Outputs]]:
    """One for all its results, or else one for each."""
    (body,) = dispatch.regions
    ops = tensor_ops(body.ops)
    outputs = list(zip(body.results, dispatch.results))
    together = schedule(ops, body.results)
    apart = ((schedule(ops, [inner]), [(inner, outer)]) for inner, outer in outputs)
    for plan, stored in [(together, outputs)] if together else apart:
        if plan is None:
            raise Error("this dispatch has no loops that produce its results", dispatch.location)
        yield plan, stored


def contractions_of(dispatch: Op, options: Options) -> Iterator[tuple[Work, Attention | None]]:
    """Each as lowering will meet it, with the plan of the attention that it starts."""
    ops = tensor_ops(dispatch.regions[0].ops)
    for plan, stored in _schedules(dispatch):
        for lowering in _lowerings(plan, ops, stored, options):
            found = lowering.attention
            for work in lowering.works(found.rows if found else None, ()):
                op = work.stage.op
                if as_contraction(op):
                    yield work, found.decided if found and found.holder is op else None
                if op is not plan.root.op:
                    work.finish([nodes.Variable(value.element) for value in op.results])


def _append(dispatch: Op, concat: Op, options: Options) -> Iterator[Launch]:
    """The first piece of the concatenation is in the result's memory already."""
    (body,), outer = dispatch.regions, dispatch.result
    ops, (inner,) = tensor_ops(body.ops), body.results
    if inner.owner and has_border(inner):
        yield _padding(Elements(ops, options), inner.owner, outer, concat.operands[0].shape)
    for plan in new_pieces(concat, ops, [inner]):
        yield from _launches(plan, ops, [(inner, outer)], options)


def lower_dispatch(dispatch: Op, in_place: bool, options: Options) -> list[Launch]:
    """Launches to run in turn. With ``in_place``, the result's memory already holds the tensor
    that a slice is inserted into, or that is appended to."""
    if in_place and (found := appended_to(dispatch)):
        return list(_append(dispatch, found[1], options))
    ops, launches = tensor_ops(dispatch.regions[0].ops), []
    for plan, stored in _schedules(dispatch):
        for inner, outer in stored:
            if inner.owner and isinstance(inner.kind, InsertSlice):
                if not in_place:
                    launches.append(_copy(Elements(ops, options), inner.owner.operands[1], outer))
            elif inner.owner and inner.owner is not plan.root.op and has_border(inner):
                launches.append(_padding(Elements(ops, options), inner.owner, outer))
        launches += _launches(plan, ops, stored, options)
    return [launch for launch in launches if launch.tasks != 0]
