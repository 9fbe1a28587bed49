"""From the loop IR's statements to LLVM IR. A loop is vectorized by substituting a ramp."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeAlias

from ircomp.backend.emit.expressions import Expressions
from ircomp.backend.emit.indices import operand_or_true
from ircomp.backend.emit.unit import Unit
from ircomp.backend.llvm.code import Operand, held_as, literal, register_type
from ircomp.backend.llvm.scalars import emit_scalar
from ircomp.ir import Leaf, Size, Value, index
from ircomp.loops import nodes
from ircomp.loops.dispatch import Launch
from ircomp.loops.nodes import Address, Guarded, Load, Loop, Reduce, Statement, Store, Variable
from ircomp.ops.scalar import Scalar
from ircomp.plan.vectors import Axis

#: The bytes of an entry in a closure, and of a buffer's record.
SLOT = 16
#: What a task's closure can hold.
Need: TypeAlias = Leaf | Value | nodes.Failure


def _least_bounds(body: Sequence[Statement]) -> Iterator[tuple[Size, Size | None]]:
    """The bounds that guard a body's accesses. Each comes with its least value over the body's
    loops, if that is known before the body runs."""
    for statement in body:
        if isinstance(statement, Reduce):
            yield from _least_bounds(statement.body)
        elif isinstance(statement, Loop):
            for bound, least in _least_bounds(statement.body):
                yield bound, None if least is None else _least_along(statement.axis, least)
        bounds = list(statement.guard) if isinstance(statement, Store) else []
        for node in nodes.walk(*nodes.evaluated(statement)):
            if isinstance(node, Load | Guarded):
                bounds += node.guard if isinstance(node, Load) else node.bounds
        for bound in bounds:
            yield bound, None if nodes.from_data(bound) else bound


def _least_along(axis: Axis, size: Size) -> Size | None:
    stride = index.stride_of(size, axis.leaf)
    if axis.aliases or not isinstance(stride, int):
        return None
    return index.substitute(size, {axis.leaf: axis.low if stride > 0 else axis.high - 1})


class _Statements:
    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.code = unit.code()
        self.values = Expressions(self.code, self._from_closure)
        #: What the function needs from its caller, in the order of the closure's entries.
        self.needs: list[Need] = []
        self.accumulators: dict[Variable, Operand] = {}
        self.status = self.code.local("i32")
        self.code.store(literal("i32", 0), self.status)

    def _from_closure(self, item: Need) -> Operand:
        place = self.code.offset(Operand("ptr", "%closure"), "i8", SLOT * len(self.needs))
        self.needs.append(item)
        return self.code.load(held_as(item) if isinstance(item, Value) else "i64", 1, place)

    def run(self, statements: Sequence[Statement]) -> None:
        values, code = self.values, self.code
        for statement in statements:
            match statement:
                case Store():
                    values.store(statement)
                case Loop():
                    self._loop(statement)
                case Reduce():
                    self._reduce(statement)
                case nodes.Update():
                    self._update(statement)
                case nodes.When():
                    condition = operand_or_true(values.condition(statement.bounds))
                    values.branch(condition, partial(self.run, statement.body), lambda: None)
                case nodes.Let():
                    values.bind(statement.leaf, values.node(statement.value).operand)
                case nodes.Check():
                    self._check(statement)
                case nodes.StoreAddress():
                    address = values.address(statement.address)
                    if statement.otherwise and (valid := values.condition(statement.guard)):
                        otherwise = values.address(statement.otherwise)
                        address = code.select(valid.operand, address, otherwise)
                    code.store(address, values.address(statement.entry))
                case nodes.Prefetch():
                    values.prefetch(statement.address)
                case nodes.Multiply():
                    function = self.unit.matrix_kernel(statement.shape, statement.heights)
                    arguments = map(self._argument, statement.arguments().values())
                    code.call("void", 1, function, *arguments)

    def _argument(self, x: Address | Size | None) -> Operand:
        if x is None:
            return Operand("ptr", "null")
        return self.values.address(x) if isinstance(x, Address) else self.values.size(x).operand

    def _check(self, check: nodes.Check) -> None:
        """The first failure is kept, and the loops run on."""
        values = self.values
        code = self.code
        lanes = self.values.lanes
        holds = values.widened(values.node(check.condition), lanes).operand
        if values.mask:
            holds = code.select(values.mask.operand, holds, literal("i1", 1, lanes))
        everywhere = code.binary("icmp eq", code.cast("bitcast", holds, f"i{lanes}", 1), -1)
        earlier = code.load("i32", 1, self.status)
        keep = code.binary("or", everywhere, code.binary("icmp ne", earlier, 0))
        status = values.place(check.error, 0, partial(self._from_closure, check.error))
        failure = code.cast("trunc", status.operand, "i32")
        code.store(code.select(keep, earlier, failure), self.status)

    def _loop(self, loop: Loop) -> None:
        axis, resolve = loop.axis, self.values.resolve
        low = resolve(axis.low)
        high = resolve(axis.high)
        step = axis.lanes * axis.unroll
        extent = None if axis.leaf.extent is None else resolve(axis.leaf.extent)
        # Counting blocks from zero, where that is possible, keeps their range known.
        origin = 0 if low % step == 0 else low
        first, whole = (low - origin) // step, (high - origin) // step
        full = Leaf("block", None if extent is None else extent // step)
        blocks = Axis(full, first, whole, lanes=axis.lanes, unroll=axis.unroll)
        self._steps(loop, blocks, origin + full.expr * step)
        if (high - origin) % step != 0:
            lanes = axis.tail_lanes or axis.lanes
            block = Leaf("block", None if extent is None else index.ceildiv(extent, lanes))
            first = whole * (step // lanes)
            last = index.ceildiv(high - origin, lanes)
            rest = Axis(block, first, last, lanes=lanes)
            end = None if (high - origin) % lanes == 0 else high
            self._steps(loop, rest, origin + block.expr * lanes, end)

    def _steps(self, loop: Loop, steps: Axis, position: Size, end: Size | None = None) -> None:
        """Run the body for each of ``steps``, with the loop's own variable at ``position`` plus the
        lane. Lanes from ``end`` on are masked."""
        values = self.values
        axis = loop.axis
        lanes = steps.lanes
        if index.at_most(steps.high, steps.low):
            return
        with self._counting(steps) as count:
            values.bind(steps.leaf, count)
            if steps.span == 1:
                position = index.substitute(position, {steps.leaf: steps.low})
            if lanes > 1:
                position += values.start_vector(lanes, None if end is None else end - position)
            together = self._interleaved(loop) if steps.unroll > 1 else []
            for step in range(steps.unroll):
                values.unrolled = (axis, step) if steps.unroll > 1 else None
                with values.scope() as scope:
                    scope.aliases[axis.leaf] = position + step
                    scope.aliases |= {x: values.resolve(size) for x, size in axis.aliases.items()}
                    values.bind(("in", axis.leaf), count)
                    run = self._interior_first if lanes > 1 and end is None else self.run
                    run(() if together else loop.body)
                    for store, parts in together:
                        parts.append((values.resolve(store.offset), values.stored_value(store)))
            for store, parts in together:
                values.store_interleaved(store.buffer, parts[0][0], [value for _, value in parts])
            values.unrolled = None
            if lanes > 1:
                values.lane, values.lanes, values.mask = None, 1, None

    def _interleaved(self, loop: Loop) -> list[tuple[Store, list[tuple[Size, Operand]]]]:
        """If the body only stores runs that its steps share: each store, with a list for what
        they give it."""
        stores = [x for x in loop.body if isinstance(x, Store)]
        fits = len(stores) == len(loop.body) and loop.axis.lanes == 1
        fits = fits and all(self.values.interleaves(store, loop.axis) for store in stores)
        return [(store, []) for store in stores] if fits else []

    @contextmanager
    def _counting(self, steps: Axis) -> Iterator[Operand]:
        values, low = self.values, self.values.resolved(steps.low).operand
        if not index.at_most(steps.span, 1):
            with values.loop(low, values.resolved(steps.high).operand) as count:
                yield count
            return
        runs = None
        if steps.span != 1:
            runs = self.code.binary("icmp slt", low, values.resolved(steps.high).operand)
        with values.once(runs):
            yield low

    def _in_worst_lane(self, bound: Size | None) -> Size | None:
        """None if that is unknown, or if the bound never holds there."""
        values = self.values
        if bound is None or not isinstance(stride := values.stride(values.resolve(bound)), int):
            return None
        end = values.in_lane(values.resolve(bound), 0 if stride > 0 else values.lanes - 1)
        return None if index.at_most(end, -1) else end

    def _interior_first(self, body: Sequence[Statement]) -> None:
        """Vectors that lie wholly inside their guards skip them."""
        if not all(isinstance(s, Store | nodes.Prefetch | Reduce | Loop) for s in body):
            return self.run(body)
        found = [(bound, self._in_worst_lane(least)) for bound, least in _least_bounds(body)]
        tested = {bound for bound, _ in found} - {bound for bound, end in found if end is None}
        ends = [end for bound, end in dict.fromkeys(found) if end is not None and bound in tested]
        if not (inside := self.values.all_hold(ends)):
            return self.run(body)

        def assuming(bounds: set[Size]) -> None:
            self.values.assumed = bounds
            self.values.guarded_depth = self.values.depth if bounds else 0
            self.run(body)

        self.values.branch(inside.operand, partial(assuming, tested), partial(assuming, set()))

    def _reduce(self, reduce: Reduce) -> None:
        values = self.values
        code = self.code
        lanes = max(reduce.lanes, self.values.lanes)
        for variable, initial in zip(reduce.variables, reduce.initial):
            slot = self.accumulators[variable] = code.local(register_type(variable.type), lanes)
            code.store(values.widened(values.node(initial), lanes).operand, slot)
        self.run(reduce.body)
        for number, variable in enumerate(reduce.variables):
            total = self._current(variable, lanes)
            while total.lanes > values.lanes:
                half = total.lanes // 2
                combine = Scalar(reduce.combiners[number])
                halves = [code.lanes(total, first, half) for first in (0, half)]
                total = emit_scalar(code, combine, [variable.type] * 2, halves)
            values.bind(variable, total)

    def _current(self, variable: Variable, lanes: int) -> Operand:
        return self.code.load(register_type(variable.type), lanes, self.accumulators[variable])

    def _update(self, update: nodes.Update) -> None:
        """The narrower steps at the end of a loop update the first lanes of the accumulators."""
        values = self.values
        with values.scope():
            for variable in update.variables:
                values.bind(variable, self._current(variable, values.lanes))
            for variable, node in zip(update.variables, update.values):
                new = values.widened(values.node(node), values.lanes).operand
                if values.mask:
                    new = self.code.select(values.mask.operand, new, values.node(variable).operand)
                self.code.store(new, self.accumulators[variable])


def emit_launch(launch: Launch, unit: Unit) -> tuple[str, list[Need]]:
    """The name of the function that runs one task, and what its closure must hold."""
    emitter = _Statements(unit)
    emitter.values.bind(launch.task, Operand("i64", "%task"))
    emitter.run(launch.body)
    code = emitter.code
    code.line(f"ret {code.load('i32', 1, emitter.status)}")
    name = unit.define("dispatch", "i32", "ptr %closure, i64 %task, ptr %scratch", code)
    return name, emitter.needs
