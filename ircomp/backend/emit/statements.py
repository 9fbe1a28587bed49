"""From the loop IR's statements to LLVM IR. A loop is vectorized by substituting a ramp."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ircomp.backend.emit.expressions import VectorEmitter
from ircomp.backend.emit.indices import Placed
from ircomp.backend.llvm.code import (
    Operand,
    i64,
    literal,
    register_type,
)
from ircomp.backend.llvm.scalars import emit_scalar
from ircomp.ir import Leaf, Size, index
from ircomp.loops import nodes
from ircomp.loops.nodes import Address, Load, Loop, Statement, Store
from ircomp.ops.scalar import Scalar


def _least_bounds(body: Sequence[Statement]) -> Iterator[tuple[Size, Size | None]]:
    """The bounds that guard a body's accesses. Each comes with its least value over the body's
    loops, if that is known before the body runs."""
    for statement in body:
        bounds: list[Size] = []
        values: Sequence[nodes.Node] = ()
        match statement:
            case Store():
                bounds, values = list(statement.guard), [statement.value]
            case nodes.Update():
                values = statement.values
            case nodes.Reduce():
                yield from _least_bounds(statement.body)
            case Loop():
                for bound, least in _least_bounds(statement.body):
                    yield bound, None if least is None else _least_in(statement, least)
        for node in nodes.walk(*values):
            if isinstance(node, Load | nodes.Guarded):
                bounds += node.guard if isinstance(node, Load) else node.bounds
        for bound in bounds:
            from_data = any(isinstance(leaf, nodes.Computed) for leaf in index.leaves(bound))
            yield bound, None if from_data else bound


def _least_in(loop: Loop, size: Size) -> Size | None:
    stride = index.stride_of(size, loop.leaf)
    if loop.aliases or not isinstance(stride, int):
        return None
    return index.substitute(size, {loop.leaf: loop.low if stride > 0 else loop.high - 1})


class Vectorizer(VectorEmitter):
    def run(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, statement: Statement) -> None:
        code = self.code
        match statement:
            case Store():
                self._store(statement)
            case Loop():
                self._loop(statement)
            case nodes.Reduce():
                self._reduce(statement)
            case nodes.Update():
                self._update(statement)
            case nodes.When():
                condition = self._condition(statement.bounds) or Placed(literal("i1", 1), 0)
                with self.inner_lines(), code.when(condition.operand), self.scope():
                    self.run(statement.body)
            case nodes.Check():
                holds = self.widened(self.node(statement.condition), self.lanes).operand
                if self.mask:
                    holds = code.select(self.mask.operand, holds, literal("i1", 1, self.lanes))
                everywhere = code.binary(
                    "icmp eq", code.cast("bitcast", holds, f"i{self.lanes}", 1), -1
                )
                earlier = code.load("i32", 1, self.status)
                keep = code.binary("or", everywhere, code.binary("icmp ne", earlier, 0))
                failure = literal("i32", self.surroundings.status(statement.error))
                code.store(code.select(keep, earlier, failure), self.status)
            case nodes.StoreAddress():
                address = self._address(statement.address)
                if statement.otherwise and (valid := self._condition(statement.guard)):
                    address = code.select(
                        valid.operand, address, self._address(statement.otherwise)
                    )
                code.store(address, self._address(statement.entry))
            case nodes.Prefetch():
                self.prefetch(statement.address)
            case nodes.Invoke():
                arguments = [
                    self._address(x) if isinstance(x, Address) else self.size(x).operand
                    for x in statement.arguments
                ]
                code.line(f"call void @{statement.function}({', '.join(map(str, arguments))})")

    def _steps(
        self,
        loop: Loop,
        first: Size,
        last: Size,
        position: Size,
        counter: Leaf,
        lanes: int,
        end: Size | None = None,
    ) -> None:
        """Run the body for ``counter`` from ``first`` to ``last``, with the loop's own variable at
        ``position`` plus the lane. Lanes from ``end`` on are masked."""
        if index.at_most(last, first):
            return
        low, high = self.resolved(first).operand, self.resolved(last).operand
        with self.inner_lines(), self.code.loop(low, high) as count, self.scope():
            self.bind(counter, count)
            if last - first == 1:
                position = index.substitute(position, {counter: first})
            if lanes > 1:
                self.lane, self.lanes = Leaf("lane", lanes), lanes
                self.bind(
                    self.lane,
                    Operand("i64", f"<{', '.join(str(i64(n)) for n in range(lanes))}>", lanes),
                )
                if end is not None:
                    left = self.steps_left = self.resolved(end - position)
                    self.mask = self.combine("mask", self._below, self.leaf(self.lane), left)
                position = position + self.lane.expr
            for step in range(loop.unroll):
                with self.scope() as scope:
                    scope.aliases[loop.leaf] = position + step
                    scope.aliases |= {
                        leaf: self.resolve(size) for leaf, size in loop.aliases.items()
                    }
                    self.bind(("in", loop.leaf), count)
                    if lanes > 1 and end is None:
                        self._interior_first(loop.body)
                    else:
                        self.run(loop.body)
            if lanes > 1:
                self.lane, self.lanes, self.mask = None, 1, None

    def _in_worst_lane(self, bound: Size | None) -> Size | None:
        """None if that is unknown, or if the bound never holds there."""
        if bound is None or not isinstance(stride := self._stride(self.resolve(bound)), int):
            return None
        end = self._in_lane(self.resolve(bound), 0 if stride > 0 else self.lanes - 1)
        return None if index.at_most(end, -1) else end

    def _interior_first(self, body: Sequence[Statement]) -> None:
        """Vectors that lie wholly inside their guards skip them."""
        if not all(isinstance(s, Store | nodes.Prefetch | nodes.Reduce) for s in body):
            return self.run(body)
        found = [(bound, self._in_worst_lane(least)) for bound, least in _least_bounds(body)]
        tested = {bound for bound, _ in found} - {bound for bound, end in found if end is None}
        ends = [end for bound, end in dict.fromkeys(found) if end is not None and bound in tested]
        if all(map(index.nonnegative, ends)):
            return self.run(body)
        inside = self.all_hold(ends) or Placed(literal("i1", 1), 0)
        outside = self.code.binary("xor", inside.operand, 1)
        for condition, self.assumed in ((inside.operand, tested), (outside, set())):
            with self.inner_lines(), self.code.when(condition), self.scope():
                self.guarded_depth = self.depth if self.assumed else 0
                self.run(body)

    def _below(self, lane: Operand, count: Operand) -> Operand:
        lane, count = (self.code.cast("trunc", x, "i32") for x in (lane, count))
        return self.code.binary("icmp slt", lane, count)

    def _loop(self, loop: Loop) -> None:
        low, high = self.resolve(loop.low), self.resolve(loop.high)
        step = loop.lanes * loop.unroll
        extent = self.resolve(loop.leaf.count) if loop.leaf.extent is not None else None
        # Counting blocks from zero, where that is possible, keeps their range known.
        origin = 0 if low % step == 0 else low
        first, whole = (low - origin) // step, (high - origin) // step
        full = Leaf("block", None if extent is None else extent // step)
        self._steps(loop, first, whole, origin + full.expr * step, full, loop.lanes)
        if (high - origin) % step != 0:
            lanes = loop.tail_lanes or loop.lanes
            block = Leaf("block", None if extent is None else index.ceildiv(extent, lanes))
            first, last = whole * (step // lanes), index.ceildiv(high - origin, lanes)
            end = None if (high - origin) % lanes == 0 else high
            self._steps(loop, first, last, origin + block.expr * lanes, block, lanes, end)

    def _reduce(self, reduce: nodes.Reduce) -> None:
        code, lanes = self.code, max(reduce.lanes, self.lanes)
        for variable, initial in zip(reduce.variables, reduce.initial):
            slot = code.local(register_type(variable.type), lanes)
            code.store(self.widened(self.node(initial), lanes).operand, slot)
            self.slots[variable] = slot
        self.run(reduce.body)
        for number, variable in enumerate(reduce.variables):
            total = self._current(variable, lanes)
            while total.lanes > self.lanes:
                half = total.lanes // 2
                halves = [
                    code.shuffle(total, None, range(n, n + half))
                    if half > 1
                    else code.lane(total, n)
                    for n in (0, half)
                ]
                total = emit_scalar(
                    code, Scalar(reduce.combiners[number]), [variable.type] * 2, halves
                )
            self.bind(variable, total)

    def _current(self, variable: nodes.Variable, lanes: int) -> Operand:
        return self.code.load(register_type(variable.type), lanes, self.slots[variable])

    def _update(self, update: nodes.Update) -> None:
        """The narrower steps at the end of a loop update the first lanes of the accumulators."""
        with self.scope():
            for variable in update.variables:
                self.bind(variable, self._current(variable, self.lanes))
            for variable, node in zip(update.variables, update.values):
                value = self.widened(self.node(node), self.lanes).operand
                if self.mask:
                    value = self.code.select(self.mask.operand, value, self.node(variable).operand)
                self.code.store(value, self.slots[variable])
