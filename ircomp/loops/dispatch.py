"""From a dispatch and its schedule to kernels: loop nests that threads share by a task's number."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ircomp.analysis import access
from ircomp.analysis.bodies import is_reduction
from ircomp.backend.emit.unit import Unit
from ircomp.errors import Error
from ircomp.ir import Leaf, Op, Size, Value, index
from ircomp.loops import nests, nodes
from ircomp.loops.elements import Elements
from ircomp.loops.nests import Axis
from ircomp.loops.nodes import Bounds, Buffer, Load, Loop, Node, Statement, Store
from ircomp.loops.reduction import Finish, contiguous_loop, lower_reduction
from ircomp.loops.scratch import Scratch
from ircomp.loops.strategies.gemm import MatrixLoops
from ircomp.loops.strategies.matrix_form import MatrixForm, matrix_form
from ircomp.ops.movement import Index, InsertSlice, Pack, Piece
from ircomp.ops.structured import Generic
from ircomp.plan import blocking
from ircomp.plan.schedule import (
    Schedule,
    Stage,
    has_border,
    plain_index,
    schedule,
    scratch_elements,
)


@dataclass
class Kernel:
    """``body`` runs once for each ``task`` below ``tasks``."""

    task: Leaf = field(default_factory=lambda: Leaf("task"))
    tasks: Size = 1
    body: list[Statement] = field(default_factory=list)
    scratch: Scratch = field(default_factory=Scratch)
    #: The contractions that run on the matrix kernel.
    matrices: list[MatrixLoops] = field(default_factory=list)

    def share(self, axes: Sequence[Axis], body: Sequence[Statement], unit: Unit) -> Kernel:
        work = nests.Workload(body, unit.target).instructions
        if not any(axis.lanes > 1 for axis in axes):
            work = max(1, work // (unit.target.vector_bytes // 4))
        axes, self.tasks = nests.shared_out(axes, work, self.task, unit.target)
        self.body = nests.wrap(axes, body)
        return self


class _Lowering:
    """The kernel for one schedule. ``outputs`` pairs values inside with the dispatch's results."""

    def __init__(
        self, ops: Sequence[Op], plan: Schedule, outputs: Sequence[tuple[Value, Value]], unit: Unit
    ) -> None:
        self.plan, self.outputs, self.unit, self.target = plan, outputs, unit, unit.target
        self.elements, self.kernel = Elements(ops, unit), Kernel()
        self.scratch = self.kernel.scratch
        #: Whether the stages' vectors run along a shared loop, several steps of it at once.
        self.across = False

    def _stores(self, results: Sequence[Node]) -> list[Statement]:
        """What follows the root, given its elements."""
        for value in self.plan.reached:  # This may be asked again, with other elements.
            self.elements.provided.pop(value, None)
        for value, node in zip(self.plan.root.op.results, results):
            self.elements.provide_node(value, node)
        stores: list[Statement] = []
        for inner, outer in self.outputs:
            piece, source = self.plan.reached[inner], inner
            while source.owner and source not in self.elements.provided and has_border(source):
                source = source.owner.operands[0]
            node = self._followed(source)
            offset = index.linearize(piece.at, inner.shape)
            stores.append(
                Store(self.elements.buffer(outer), offset, node, nodes.open_bounds(piece.bounds))
            )
        return stores

    def _followed(self, value: Value) -> Node:
        """The element of ``value`` that this iteration gives."""
        op, reached = value.owner, self.plan.reached
        if value not in self.elements.provided and op:
            known = [operand for operand in op.operands if operand in reached]
            followed = [self._followed(operand) for operand in known]
            moved = followed and not isinstance(op.kind, Generic)
            node = (
                followed[0]
                if moved
                else self.elements.at(
                    value, reached[value].at, nodes.open_bounds(reached[value].bounds)
                )
            )
            self.elements.provide_node(value, node)
            return node
        return self.elements.at(value, reached[value].at)

    def _plain(
        self, stage: Stage, axes: Sequence[Axis], finish: Finish
    ) -> tuple[list[Axis], list[Statement]]:
        op = stage.op
        if is_reduction(op):
            return lower_reduction(stage, axes, self.elements, finish, self.scratch, self.target)
        if isinstance(op.kind, InsertSlice):
            body = finish([self.elements.at(op.operands[0], stage.at)])
        else:
            checks = (
                self.elements.checks(op, access.loops_at(op, op.result, stage.at))
                if op.has_effect
                else []
            )
            body = [
                *checks,
                *finish([self.elements.at(*stage.element(value)[:2]) for value in op.results]),
            ]
        return nests.arranged(axes, body, self.target), body

    def _matrix(
        self, form: MatrixForm | None, axes: Sequence[Axis], parallel: bool
    ) -> MatrixLoops | None:
        matrix = form and MatrixLoops(form, axes, self.unit, self.scratch, parallel)
        if matrix and matrix.worth_it:
            self.kernel.matrices.append(matrix)
            return matrix
        return None

    def _keep(
        self, stage: Stage, form: MatrixForm | None, row: Size, pins: Sequence[Leaf]
    ) -> Finish:
        """Give a stage scratch memory, from which later stages then read it."""
        shape = [leaf.count for leaf in stage.free.values()]
        if form and list(stage.free.values())[-1] is form.column:
            shape[-1] = index.round_up(
                shape[-1], form.vectors * form.instruction.lanes(self.target)
            )
        # An odd number of cache lines from row to row keeps the rows in different sets.
        pitch = index.product(shape) + 16 * (bool(shape) and row != 0 and not self.across)
        buffers = [
            self.scratch.take(v.element, pitch * self.scratch.rows, pins) for v in stage.op.results
        ]
        self.scratch.pitches |= dict.fromkeys(buffers if shape else [], shape[-1] if shape else 0)

        def offset(at: Index) -> Size:
            place = index.linearize([at[axis] for axis in stage.free], shape)
            return place * self.scratch.rows + row if self.across else row * pitch + place

        def read(value: Value, buffer: Buffer, at: Index, guard: Bounds) -> Node:
            return Load(
                value.element,
                buffer,
                offset(plain_index(stage.op, stage.unpack, Piece(value, at))),
                guard,
            )

        def finish(results: Sequence[Node]) -> list[Statement]:
            for value, buffer in zip(stage.op.results, buffers):
                self.elements.provide(value, partial(read, value, buffer))
            return [Store(buffer, offset(stage.at), node) for buffer, node in zip(buffers, results)]

        return finish

    def _stage_by_stage(self, rows: Axis | None, pins: list[Leaf]) -> list[Statement]:
        """The body of the shared loops. With ``rows``, it covers several steps of the innermost."""
        body: list[Statement] = []
        per_row: list[Statement] = []
        tiled = [rows] if rows else []
        for stage in (*self.plan.stages, self.plan.root):
            stage = replace(
                stage, free={a: x for a, x in stage.free.items() if x not in self.plan.shared}
            )
            axes = [Axis.over(leaf) for leaf in stage.free.values()]
            form = matrix_form(stage, self.elements, self.unit)
            is_root = stage.op is self.plan.root.op
            finish = (
                self._stores
                if is_root
                else self._keep(stage, form, rows.leaf.expr - rows.low if rows else 0, pins)
            )
            if matrix := self._matrix(form, [*tiled, *axes], parallel=False):
                body += [*nests.wrap(tiled * bool(per_row), per_row), matrix.lower(finish)]
                per_row = []
            elif self.across:
                body += nests.wrap(*self._plain(stage, [*tiled, *axes], finish))
            else:
                per_row += nests.wrap(*self._plain(stage, axes, finish))
        return body + nests.wrap(tiled * bool(per_row), per_row)

    def _rows(self, row: Leaf, part: Leaf) -> Axis:
        """The steps of a shared loop that the stages hold at once."""
        top = part.expr * self.scratch.rows
        return Axis(row, top, index.minimum(top + self.scratch.rows, row.count))

    def _without_matrices(self) -> Kernel:
        outer, step, rows = list(self.plan.shared), Leaf("step", 1), None
        first = next((stage for stage in self.plan.stages if is_reduction(stage.op)), None)
        if outer and first and (row := contiguous_loop(first, outer, self.elements, self.target)):
            self.across = True
            self.scratch.rows = self.target.vector_bytes  # Four vectors of f32.
            part = Leaf("part", index.ceildiv(row.count, self.scratch.rows))
            outer[outer.index(row)] = part
            rows = self._rows(row, part)
        body = Loop(step, 0, 1, self._stage_by_stage(rows, [step]))
        return self.kernel.share([nests.flattened(outer)], [body], self.unit)

    def lower(self) -> Kernel:
        plan, kernel, task = self.plan, self.kernel, self.kernel.task
        if not plan.stages:
            axes = [Axis.over(leaf) for leaf in plan.root.free.values()]
            if matrix := self._matrix(
                matrix_form(plan.root, self.elements, self.unit), axes, parallel=True
            ):
                blocks = matrix.lower(self._stores)
                kernel.tasks, kernel.body = (
                    blocks.high,
                    [replace(blocks, low=task.expr, high=task.expr + 1)],
                )
                return kernel
            return kernel.share(*self._plain(plan.root, axes, self._stores), self.unit)
        if not plan.shared or not any(stage.unpack for stage in (*plan.stages, plan.root)):
            return self._without_matrices()
        *outer_leaves, row = plan.shared
        extents, count = [leaf.count for leaf in outer_leaves], row.count
        row_bytes = index.total(
            scratch_elements(stage) * stage.op.result.element.bytes for stage in plan.stages
        )
        self.scratch.rows = height = blocking.rows_per_step(
            count, index.product(extents), row_bytes, self.target
        )
        shape = [*extents, blocking.derived(index.ceildiv(count, height))]
        block, part = Leaf("block", index.product(shape)), Leaf("part", shape[-1])
        aliases = dict(zip([*outer_leaves, part], index.delinearize(block.expr, shape)))
        rows = self._rows(row, part)
        kernel.tasks = block.count
        kernel.body = [
            Loop(block, task.expr, task.expr + 1, self._stage_by_stage(rows, [block, row]), aliases)
        ]
        return kernel


def _pulled(ops: Sequence[Op], source: Value, into: Value, unit: Unit) -> Kernel:
    elements, at = Elements(ops, unit), access.variables(source.shape)
    store = Store(elements.buffer(into), index.linearize(at, source.shape), elements.at(source, at))
    axes = nests.arranged([Axis.over(leaf) for leaf in access.leaves_of(at)], [store], unit.target)
    return Kernel().share(axes, [store], unit)


def _padding(ops: Sequence[Op], pack: Op, into: Value, unit: Unit) -> Kernel:
    """Write the padding of a pack whose other elements the root's loops have stored."""
    kind, elements, kernel = pack.kind, Elements(ops, unit), Kernel()
    assert isinstance(kind, Pack)
    tiles, counts = kind.tiles(pack.operands), dict(zip(kind.outer, pack.result.shape))
    leaves = [Leaf("i", counts[axis] * tiles.get(axis, 1)) for axis in sorted(counts)]
    offset = index.linearize(
        kind.to_packed(pack, tuple(leaf.expr for leaf in leaves)), pack.result.shape
    )
    fill = kind.padding(pack.operands)
    for padded, extent in zip(leaves, pack.operands[0].shape):
        if fill and padded.extent != extent:
            axes = [
                replace(Axis.over(leaf), low=extent if leaf is padded else 0) for leaf in leaves
            ]
            store = Store(elements.buffer(into), offset, elements.at(fill))
            kernel.body.append(
                nodes.When((padded.count - extent - 1,), nests.nest(axes, [store], unit.target))
            )
    return kernel


def lower_dispatch(dispatch: Op, in_place: bool, unit: Unit) -> list[Kernel]:
    """Kernels to run in turn. With ``in_place``, the result's memory already holds the tensor
    that a slice is inserted into."""
    (body,) = dispatch.regions
    ops = [op for op in body.ops if op.results and op.result.is_tensor]
    outputs = list(zip(body.results, dispatch.results))
    together = schedule(ops, body.results)
    plans = (
        [(together, outputs)] if together else [(schedule(ops, [v]), [(v, r)]) for v, r in outputs]
    )
    kernels = []
    for plan, stored in plans:
        if plan is None:
            raise Error("this dispatch has no loops that produce its results", dispatch.location)
        for inner, outer in stored:
            if inner.owner and isinstance(inner.kind, InsertSlice):
                kernels += [] if in_place else [_pulled(ops, inner.owner.operands[1], outer, unit)]
            elif inner.owner and inner.owner is not plan.root.op and has_border(inner):
                kernels.append(_padding(ops, inner.owner, outer, unit))
        if not any(leaf.extent == 0 for leaf in plan.root.free.values()):
            kernels.append(_Lowering(ops, plan, stored, unit).lower())
    return kernels
