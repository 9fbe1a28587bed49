"""The code of a function itself: it checks sizes, finds buffers, and runs loops and launches."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TypeAlias

from ircomp.analysis.overwrites import destinations, storage
from ircomp.analysis.signatures import shape_ops, signature_of
from ircomp.backend.emit.host_state import HostState, state_layout
from ircomp.backend.emit.host_values import CONTEXT, PARAMETERS, RESULTS, HostValues, symbol_of
from ircomp.backend.emit.indices import operand_or_true
from ircomp.backend.emit.statements import SLOT, emit_launch
from ircomp.backend.emit.unit import Unit
from ircomp.backend.generated import OUT_OF_MEMORY, Entry, Generated
from ircomp.backend.llvm.code import Operand, held_as, i64, literal, memory_type, register_type
from ircomp.errors import Error
from ircomp.ir import Block, Function, Leaf, Op, Symbol, Value, index
from ircomp.loops.dispatch import Launch
from ircomp.loops.functions import LoweredFunction, Version
from ircomp.loops.nodes import Prepared
from ircomp.ops.control import Assert, Dispatch, For, GlobalLoad, GlobalStore, If, While
from ircomp.ops.entropy import carried_over
from ircomp.ops.movement import AnyReshape
from ircomp.ops.scalar import Constant, constant_of, is_wide_integer
from ircomp.ops.tensor import Barrier, FromElements, Insert
from ircomp.plan.memory import CALLERS_MEMORY, byte_size, is_appended_in_place, is_in_place
from ircomp.runtime.description import MAX_INTERFACE_RANK
from ircomp.targets import Options

#: For each value, the stack slots that carry it: a scalar's one, or a tensor's address and extents.
Slots: TypeAlias = Sequence[Sequence[Operand]]

_STEPS_PER_BLOCK = 128
_ROUNDS_PER_POLL = 4096


class _Host:
    def __init__(
        self,
        unit: Unit,
        lowered: LoweredFunction,
        emitted: dict[Launch, tuple[str, list[Leaf | Value]]],
    ) -> None:
        self.unit, self.lowered, self.emitted = unit, lowered, emitted
        self.values = HostValues(unit, lowered.function)
        self.code, self.emit, self.results = (
            self.values.code,
            self.values.emit,
            lowered.function.body.results,
        )
        # LLVM walks all the uses of an alloca whenever one changes, so it is shown only one.
        self.closure, self.closure_slots = self.code.opaque(Operand("ptr", "%slots")), 1
        self.records = self.code.call("ptr", 1, "rt.buffers", CONTEXT)
        self.state = HostState(self.values, lowered.state)
        #: What the function stores to globals. That happens last, when nothing can fail any more.
        self.stores: dict[str, Value] = {}
        self.steps = itertools.count(1)
        #: Whether the innermost ``scf.for`` is in an odd round.
        self.odd_round = literal("i1", 0)
        #: Counts the rounds of all loops together, since short ones may be nested.
        self.rounds_to_poll = self.code.local("i64")
        self.code.store(i64(_ROUNDS_PER_POLL), self.rounds_to_poll)

    # Buffers

    def record(self, buffer: int) -> Operand:
        return self.code.offset(self.records, "i8", SLOT * buffer)

    def allocate(self, value: Value, reserve: str = "rt.reserve") -> None:
        """Define a new tensor, in the memory that is planned for it."""
        code, buffer = self.code, self.lowered.buffers[value]
        if buffer == CALLERS_MEMORY:
            record = self.values.field(RESULTS, list(map(storage, self.results)).index(value))
        else:
            record, size = self.record(buffer), self.values.number(byte_size(value))
            lacking = code.binary("xor", code.call("i1", 1, reserve, record, size), 1)
            code.return_if(lacking, literal("i32", OUT_OF_MEMORY))
        self.values.define(value, code.load("ptr", 1, record))

    def buffers(self, values: Iterable[Value]) -> list[int]:
        return [self.lowered.buffers[storage(value)] for value in values if value.is_tensor]

    def exchange(self, values: Iterable[Value], wanted: Sequence[int]) -> None:
        """Give the ``wanted`` buffers the memory that holds ``values``."""
        held, code = self.buffers(values), self.code
        for number, second in enumerate(wanted):
            if (first := held[number]) != second:
                self.state.will_overwrite(min(first, second))
                records = [self.record(first), self.record(second)]
                contents = [code.load("i64", 2, record) for record in records]
                code.store(contents[0], records[1])
                code.store(contents[1], records[0])
                held = [first if buffer == second else buffer for buffer in held]

    def store_state(self) -> None:
        names = list(self.lowered.state)
        for name, value in self.stores.items():
            self.state.store(name, value)
        wanted = [names.index(name) for name, value in self.stores.items() if value.is_tensor]
        self.exchange(self.stores.values(), wanted)

    # Ops

    def run(self, block: Block) -> None:
        values, code = self.values, self.code
        for op in block.ops:
            self.limit_block()
            self.check_sizes(op)
            match kind := op.kind:
                case Dispatch():
                    self.dispatch(op)
                case Constant() if op.result.is_tensor:
                    pass  # It joins the weights where something first reads it.
                case AnyReshape() | Barrier():
                    extents = list(map(values.number, op.operands[0].shape))
                    values.define(op.result, values.operand(op.operands[0]), extents)
                case FromElements():
                    self.allocate(op.result)
                    data, scalar = values.operand(op.result), memory_type(op.result.element)
                    for position, value in enumerate(op.operands):
                        self.limit_block()
                        self.store_scalar(value, code.offset(data, scalar, position))
                case GlobalLoad():
                    record = self.record(list(self.lowered.state).index(kind.symbol))
                    self.state.load(kind.symbol, op.result, record)
                case GlobalStore():
                    (self.stores[kind.symbol],) = op.operands
                case Insert():
                    self.state.will_overwrite(*self.buffers(op.results))
                    values.define(op.result, values.operand(op.operands[1]))
                    values.store(op.operands[0], op.result, op.operands[2:])
                case Assert():
                    fails = code.binary("xor", values.operand(op.operands[0]), 1)
                    sizes = list(map(values.operand, kind.compared(op)))
                    values.fail_if(fails, kind.message, op.location, sizes)
                case For() | While() | If():
                    out = self.slots(op.results)
                    {For: self._for, While: self._while, If: self._if}[type(kind)](op, out)
                    self.receive(op.results, out)
                case _ if len(op.results) == 1 and not op.result.is_tensor:
                    values.scalar_op(op)
                case _:
                    raise Error(f"{kind.name} cannot be compiled", op.location)

    def limit_block(self) -> None:
        """LLVM schedules a block in quadratic time, so a branch that is never taken ends it."""
        if next(self.steps) % _STEPS_PER_BLOCK == 0:
            never = self.code.binary("icmp ne", self.code.opaque(literal("i32", 0)), 0)
            self.code.return_if(never, literal("i32", 0))

    def store_scalar(self, value: Value, place: Operand) -> None:
        number = self.values.operand(value)
        extension = "zext" if number.scalar == "i1" else "sext"
        self.code.store(self.code.cast(extension, number, memory_type(value.element)), place)

    def check_sizes(self, op: Op) -> None:
        for needed in op.kind.requirements(op):
            self.values.require(needed, f"{op.kind.name}: ", op.location)
        for result in () if op.kind.opaque_sizes else op.results:
            self.values.require_sane(result.shape, op.location)

    def dispatch(self, op: Op) -> None:
        code, values, generated = self.code, self.values, self.unit.generated
        for inner in op.regions[0].ops:
            if any(is_wide_integer(v.type) and symbol_of(v.size, v) for v in inner.results):
                values.scalar_op(inner)
            self.check_sizes(inner)
        if is_in_place(op, self.lowered.buffers):
            self.state.will_overwrite(*self.buffers(op.results))
            values.define(op.result, values.operand(destinations(op)[0]))
        elif is_appended_in_place(op, self.lowered.buffers):
            self.state.will_overwrite(*self.buffers(op.results))
            self.allocate(op.result, "rt.extend")
        else:
            for result in op.results:
                self.allocate(result)
        is_timed = self.unit.options.profile and self.lowered.function.public
        start = code.call("i64", 1, "rt.clock") if is_timed else None
        self.launch_first_of(self.lowered.dispatches[op])
        if start:  # The counters are in the order of the dispatches.
            counters = code.call("ptr", 1, "rt.counters", CONTEXT)
            counter = code.offset(counters, "i64", generated.counters)
            elapsed = code.binary("sub", code.call("i64", 1, "rt.clock"), start)
            code.store(code.binary("add", code.load("i64", 1, counter), elapsed), counter)
            generated.counters += 1

    def argument(self, item: Leaf | Value, version: Version) -> Operand:
        if isinstance(item, Leaf):
            return self.values.number(item.expr)
        if isinstance(item, Prepared):
            data = constant_of(storage(version.values[item.source]))
            assert data is not None
            return self.values.weight(item.prepare(data), 8 * item.element.bytes)
        return self.values.operand(version.values.get(item, item))

    def launch_first_of(self, versions: Sequence[Version]) -> None:
        first, *others = versions
        if others:
            holds = operand_or_true(self.emit.all_hold(first.bounds))
            arms = (partial(self.launch_first_of, arm) for arm in ([first], others))
            return self.emit.branch(holds, *arms)
        code, values = self.code, self.values
        for launch in first.launches:
            if launch not in self.emitted:
                self.emitted[launch] = emit_launch(launch, self.unit)
            name, needs = self.emitted[launch]
            self.closure_slots = max(self.closure_slots, len(needs))
            for position, item in enumerate(needs):
                code.store(
                    self.argument(item, first), code.offset(self.closure, "i8", SLOT * position)
                )
            counts = values.number(launch.tasks), values.number(launch.scratch.bytes)
            task = Operand("ptr", f"@{name}")
            # A recurrent layer's step then begins with the weights that the last one left in cache.
            is_matvec = any(problem.m == 1 for problem, _ in launch.matrices)
            order = self.odd_round if is_matvec else literal("i1", 0)
            status = code.call("i32", 1, "rt.parallel", CONTEXT, task, self.closure, *counts, order)
            code.return_if(code.binary("icmp ne", status, 0), status)

    # Loops and branches

    def slots(self, values: Sequence[Value]) -> Slots:
        local = self.code.local
        return [[local(held_as(v)), *(local("i64") for _ in v.shape)] for v in values]

    def send(self, values: Sequence[Value], slots: Slots) -> None:
        for value, places in zip(values, slots):
            parts = [self.values.operand(value), *map(self.values.number, value.shape)]
            for part, place in zip(parts, places):
                self.code.store(part, place)

    def receive(self, values: Sequence[Value], slots: Slots) -> None:
        for value, (first, *places) in zip(values, slots):
            extents = [self.code.load("i64", 1, place) for place in places]
            self.values.define(value, self.code.load(held_as(value), 1, first), extents)

    def run_and_yield(self, block: Block, to: Sequence[Value], slots: Slots) -> None:
        self.run(block)
        self.send(block.results, slots)
        self.exchange(block.results, self.buffers(to))

    def leave_if_cancelled(self) -> None:
        """The runtime polls before each task, but a loop may have none."""
        code = self.code
        left = code.binary("sub", code.load("i64", 1, self.rounds_to_poll), 1)
        code.store(left, self.rounds_to_poll)
        with code.when(code.binary("icmp eq", left, 0)):
            code.store(i64(_ROUNDS_PER_POLL), self.rounds_to_poll)
            status = code.call("i32", 1, "rt.poll", CONTEXT, literal("i1", 1))
            code.return_if(code.binary("icmp ne", status, 0), status)

    def _if(self, op: Op, out: Slots) -> None:
        arms = (partial(self.run_and_yield, block, op.results, out) for block in op.regions)
        self.emit.branch(self.values.operand(op.operands[0]), *arms)

    def _for(self, op: Op, out: Slots) -> None:
        code, values, (body,) = self.code, self.values, op.regions
        counter, *carried = body.args
        low, high, step = (code.cast("sext", values.operand(v), "i64") for v in op.operands[:3])
        backwards = code.binary("icmp sle", step, 0)
        values.fail_if(backwards, "the step of scf.for must be positive", op.location)
        span = code.binary("sub", code.binary("sub", high, low), 1)
        rounds = code.binary("add", code.binary("udiv", span, step), 1)
        self.send(op.operands[3:], out)
        rounds = code.select(code.binary("icmp slt", low, high), rounds, i64(0))
        with self.emit.loop(i64(0), rounds) as round:
            self.leave_if_cancelled()
            position = code.binary("add", low, code.binary("mul", round, step))
            values.define(counter, code.cast("trunc", position, register_type(counter.element)))
            self.receive(carried, out)
            outer, self.odd_round = self.odd_round, code.cast("trunc", round, "i1")
            self.run_and_yield(body, carried, out)
            self.odd_round = outer

    def _while(self, op: Op, out: Slots) -> None:
        code, (before, after) = self.code, op.regions
        entered, again = self.slots(before.args), code.fresh("again")

        def once_more() -> None:
            self.receive(after.args, out)
            self.run_and_yield(after, before.args, entered)
            code.line(f"br label %{again}\n{code.fresh('never')}:")

        self.send(op.operands, entered)
        with self.emit.inner_lines(), self.emit.scope():
            code.start(again)
            self.leave_if_cancelled()
            self.receive(before.args, entered)
            self.run(before)
            self.send(before.results[1:], out)
            self.emit.branch(self.values.operand(before.results[0]), once_more, lambda: None)

    def write_results(self, allocated: Sequence[bool]) -> None:
        code, values, written = self.code, self.values, list(map(storage, self.results))
        for number, value in enumerate(self.results):
            for axis, extent in enumerate(value.shape):
                code.store(values.number(extent), values.field(RESULTS, number, axis))
            size, place = values.number(byte_size(value)), values.field(RESULTS, number)
            if allocated[number]:
                code.store(data := code.call("ptr", 1, "rt.allocate", size), place)
                lacking = code.binary("icmp eq", data, Operand("ptr", "null"))
                code.return_if(lacking, literal("i32", OUT_OF_MEMORY))
            data, source = code.load("ptr", 1, place), written[number]
            if not value.is_tensor:
                self.store_scalar(value, data)
            elif self.lowered.buffers.get(source) != CALLERS_MEMORY or source in written[:number]:
                ends = data, values.operand(value)
                code.call("void", 1, "llvm.memcpy.p0.p0.i64", *ends, size, literal("i1", 0))


def _shapes_function(
    unit: Unit, function: Function, ops: Sequence[Op], allocated: Sequence[bool]
) -> str:
    values = HostValues(unit, function)
    values.read_arguments(with_data=False)
    needed = {
        leaf.source
        for v in function.body.results
        for leaf in index.leaves(*v.shape)
        if isinstance(leaf, Symbol)
    }
    for op in ops if any(op.result in needed for op in ops) else ():
        values.scalar_op(op)
    for number, value in enumerate(function.body.results):
        shape = [
            extent if isinstance(extent, int) or not allocated[number] else -1
            for extent in value.shape
        ]
        if not allocated[number]:
            values.require_sane(value.shape, function.location)
        for axis, extent in enumerate(shape):
            values.code.store(values.number(extent), values.field(RESULTS, number, axis))
    values.code.line("ret i32 0")
    return unit.define("shapes", "i32", PARAMETERS, values.code)


def emit_variant(
    functions: Sequence[LoweredFunction], generated: Generated, options: Options
) -> None:
    """Add the code for one target."""
    unit = Unit(generated, options)
    emitted: dict[Launch, tuple[str, list[Leaf | Value]]] = {}
    initializer = ""
    for lowered in sorted(functions, key=lambda lowered: not lowered.function.initializes):
        function, body = lowered.function, lowered.function.body
        if any(len(value.shape) > MAX_INTERFACE_RANK for value in (*body.args, *body.results)):
            message = f"arguments and results may have at most {MAX_INTERFACE_RANK} dimensions"
            raise Error(message, function.location)
        (ops, allocated), host = shape_ops(function), _Host(unit, lowered, emitted)
        host.values.read_arguments(with_data=True)
        if initializer:
            host.state.enter(initializer)
        host.run(body)
        host.write_results(allocated)
        host.store_state()
        if initializer:
            host.state.leave()
        host.code.line("ret i32 0")
        host.code.entry.append(f"%slots = alloca [{host.closure_slots} x i128]")
        call = unit.define("call", "i32", PARAMETERS, host.code)
        buffers = max(len(lowered.state), 1 + max(lowered.buffers.values(), default=-1))
        generated.buffers = max(generated.buffers, buffers)
        if function.initializes:
            initializer, generated.state_words = call, state_layout(lowered.state)[1]
            generated.has_state = bool(carried_over(lowered.state))
        else:
            shapes = _shapes_function(unit, function, ops, allocated)
            unit.variant.entries.append(Entry(signature_of(function), (*allocated,), call, shapes))
