"""From a dispatch and its schedule to launches: loop nests that threads share by tasks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import dropwhile, takewhile

from ircomp.analysis import access
from ircomp.analysis.bodies import is_reduction, tensor_ops
from ircomp.analysis.overwrites import appended_to
from ircomp.errors import Error
from ircomp.ir import Leaf, Op, Size, Value, index
from ircomp.ir.index import ceildiv
from ircomp.loops import nests, nodes
from ircomp.loops.elements import Elements
from ircomp.loops.masks import SeenKeys, seen_keys
from ircomp.loops.nodes import Bounds, Buffer, Load, Loop, Node, Statement, Store, Update
from ircomp.loops.scan import lower_scan
from ircomp.loops.strategies import VECTOR_LOOPS, strategy_of
from ircomp.loops.strategies.product import kernel_column
from ircomp.loops.work import STAGGER, Body, Finish, Nest, Scratch, Work
from ircomp.ops.movement import Index, InsertSlice, Pack, Piece
from ircomp.ops.scan import Scan
from ircomp.ops.structured import Generic, generic_of
from ircomp.plan import blocking
from ircomp.plan.blocking import Blocks, MatrixProblem
from ircomp.plan.schedule import (
    Schedule,
    Stage,
    has_border,
    new_pieces,
    piece_by_piece,
    plain_index,
    schedule,
)
from ircomp.plan.vectors import Axis, flattened, flattened_axes
from ircomp.targets import Options, Target


@dataclass(eq=False)
class Launch:
    """``body`` runs once for each ``task`` below ``tasks``, on any thread."""

    task: Leaf = field(default_factory=lambda: Leaf("task"))
    tasks: Size = 1
    body: Body = field(default_factory=list)
    scratch: Scratch = field(default_factory=Scratch)
    #: The contractions that run on a matrix kernel, with their cache blocks.
    matrices: list[tuple[MatrixProblem, Blocks]] = field(default_factory=list)

    def share(self, nest: Nest, target: Target) -> Launch:
        axes, self.tasks = nests.workload(nest.body, target).shared_out(nest.axes, self.task)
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
        #: The keys of an attention that its mask lets through.
        self.seen: SeenKeys | None = None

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
            node, guard = self._followed(source), nodes.open_bounds(piece.bounds)
            offset = index.linearize(piece.at, inner.shape)
            stores.append(Store(self.elements.buffer(outer), offset, node, guard))
        return stores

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

    def _nest(self, stage: Stage, axes: Sequence[Axis], finish: Finish, parallel: bool) -> Nest:
        op, elements = stage.op, self.elements
        keys = self.seen.loop_of(stage, op is self.plan.stages[0].op) if self.seen else None
        axes = [keys if keys and axis.leaf is keys.leaf else axis for axis in axes]
        if is_reduction(op):
            summed = keys if keys and keys.leaf in stage.summed else None
            work = Work(stage, axes, finish, elements, self.scratch, parallel, summed)
            nest = strategy_of(stage).lower(work)
            self.launch.matrices += filter(None, [nest.blocks])
            return nest
        if isinstance(op.kind, Scan):
            return lower_scan(Work(stage, axes, finish, elements, self.scratch, parallel))
        if isinstance(op.kind, InsertSlice):
            body = finish([elements.at(op.operands[0], stage.at)])
        else:
            results = [elements.at(*stage.element(value)[:2]) for value in op.results]
            body = [*elements.checks(op, stage.point), *finish(results)]
        return Nest(nests.workload(body, self.target).arranged(axes), body)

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
        """The body of the shared loops. With ``rows``, it covers several steps of the innermost.

        A matrix kernel takes all those rows at once. The stages between two of them run row by row.
        """
        body: Body = []
        per_row: Body = []
        held = [rows] if rows else []
        for stage in (*self.plan.stages, self.plan.root):
            free = {axis: x for axis, x in stage.free.items() if x not in self.plan.shared}
            stage, axes = replace(stage, free=free), list(map(Axis.over, free.values()))
            is_root, row = stage.op is self.plan.root.op, rows.leaf.expr - rows.low if rows else 0
            finish = self._stores if is_root else self._keep(stage, row, rewritten_in)
            if self.across or _takes_rows(stage):
                nest = self._nest(stage, [*held, *axes], finish, parallel=False)
                body += nests.wrap(held, per_row) if per_row else []
                body += nests.wrap(nest.axes, nest.body)
                per_row = []
            else:
                nest = self._nest(stage, axes, finish, parallel=False)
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
        outer, step, rows = list(self.plan.shared), Leaf("step", 1), None
        if row := self._contiguous_loop():
            self.across, self.scratch.rows = True, self.target.vector_bytes  # Four vectors of f32.
            part = outer[outer.index(row)] = Leaf("part", ceildiv(row.count, self.scratch.rows))
            rows = Axis.over(row).part(part.expr * self.scratch.rows, self.scratch.rows)
        body = Loop(Axis.over(step), self._stage_by_stage(rows, [step]))
        return self.launch.share(Nest([flattened(outer)], [body]), self.target)

    def _rows(self) -> list[Leaf]:
        """The innermost run of shared loops that no kernel's RHS depends on. They are rows of its
        LHS, as the heads that share a key are. If there is none, the innermost loop."""
        varying: set[Leaf] = set()
        for stage in filter(_takes_rows, (*self.plan.stages, self.plan.root)):
            kind = generic_of(stage.op)
            varying |= index.leaves(*kind.maps[kind.kernel.rhs if kind.kernel else 1](stage.point))
        rest = dropwhile(varying.__contains__, reversed(self.plan.shared))
        return list(takewhile(lambda x: x not in varying, rest))[::-1] or [self.plan.shared[-1]]

    def _with_matrices(self) -> Launch:
        inner = self._rows()
        outer, all_rows = [x for x in self.plan.shared if x not in inner], flattened(inner)
        sizes = (s.elements * s.op.result.element.bytes for s in self.plan.stages)
        batch, count = index.product(leaf.count for leaf in outer), all_rows.high
        height = blocking.rows_per_step(count, batch, index.total(sizes), self.target)
        self.scratch.rows, part = height, Leaf("part", blocking.derived(ceildiv(count, height)))
        block = flattened_axes(list(map(Axis.over, [*outer, part])), "block")
        rows = all_rows.part(part.expr * height, height)
        self.seen = seen_keys(self.plan, self.elements.ops, rows, self.elements.options)
        body = self._stage_by_stage(rows, [block.leaf, rows.leaf])
        return self.launch.one_task_each(block, [*(self.seen.search if self.seen else ()), *body])

    def lower(self) -> Launch:
        plan = self.plan
        if not plan.stages:
            axes = list(map(Axis.over, plan.root.free.values()))
            nest = self._nest(plan.root, axes, self._stores, parallel=True)
            if nest.blocks:
                return self.launch.one_task_each(nest.axes[0], nest.body)
            return self.launch.share(nest, self.target)
        if plan.shared and any(stage.unpack for stage in (*plan.stages, plan.root)):
            return self._with_matrices()
        return self._without_matrices()


def _takes_rows(stage: Stage) -> bool:
    return is_reduction(stage.op) and strategy_of(stage) is not VECTOR_LOOPS


def _copy(elements: Elements, source: Value, into: Value) -> Launch:
    at, target = access.variables(source.shape), elements.options.target
    store = Store(elements.buffer(into), index.linearize(at, source.shape), elements.at(source, at))
    axes = nests.workload([store], target).arranged(list(map(Axis.over, access.leaves_of(at))))
    return Launch().share(Nest(axes, [store]), target).unless_empty(source.shape)


def _padding(elements: Elements, pack: Op, into: Value, kept: Sequence[Size] = ()) -> Launch:
    """Fill the tiles of a pack that hold padding. The root's loops then store its other elements.
    ``kept`` is the shape of what is in place already, whose tiles are left alone."""
    kind, launch, shape = pack.kind, Launch(), pack.result.shape
    assert isinstance(kind, Pack)
    tiles, leaves = kind.tiles(pack.operands), [Leaf("i", extent) for extent in shape]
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


def _launches(
    plan: Schedule, ops: Sequence[Op], stored: Sequence[tuple[Value, Value]], options: Options
) -> Iterator[Launch]:
    for part in piece_by_piece(plan, ops):
        if 0 not in (shape := [leaf.count for leaf in part.root.free.values()]):
            yield _Lowering(Elements(ops, options), part, stored).lower().unless_empty(shape)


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
    (body,) = dispatch.regions
    ops, outputs = tensor_ops(body.ops), list(zip(body.results, dispatch.results))
    together = schedule(ops, body.results)
    apart = ((schedule(ops, [inner]), [(inner, outer)]) for inner, outer in outputs)
    launches = []
    for plan, stored in [(together, outputs)] if together else apart:
        if plan is None:
            raise Error("this dispatch has no loops that produce its results", dispatch.location)
        for inner, outer in stored:
            if inner.owner and isinstance(inner.kind, InsertSlice):
                if not in_place:
                    launches.append(_copy(Elements(ops, options), inner.owner.operands[1], outer))
            elif inner.owner and inner.owner is not plan.root.op and has_border(inner):
                launches.append(_padding(Elements(ops, options), inner.owner, outer))
        launches += _launches(plan, ops, stored, options)
    return [launch for launch in launches if launch.tasks != 0]
