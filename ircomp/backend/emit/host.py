"""The code of a function itself: it checks sizes, finds buffers, and runs loops and launches.

It is cut into steps wherever layers repeat: at each argument, result, global and dispatch. A loop
or a branch stays within one step, so that its rounds pay nothing for the table.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TypeAlias

from ircomp.analysis.overwrites import storage
from ircomp.analysis.signatures import shape_ops, signature_of
from ircomp.backend.emit import host_state
from ircomp.backend.emit.branching import emit_branching
from ircomp.backend.emit.host_launches import Launcher, Setting, allocate, renamed
from ircomp.backend.emit.host_values import HostValues, Input
from ircomp.backend.emit.runtime_calls import (
    CONTEXT,
    PARAMETERS,
    Room,
    return_if_failed,
    return_if_out_of_memory,
)
from ircomp.backend.emit.steps import Base, Table, field, record
from ircomp.backend.emit.unit import Unit
from ircomp.backend.generated import Entry, Generated
from ircomp.backend.llvm.code import (
    Code,
    Operand,
    held_as,
    i64,
    literal,
    memory_type,
    register_type,
)
from ircomp.errors import Error
from ircomp.ir import Block, Leaf, Op, Symbol, Value, index
from ircomp.ir.core import symbol_of
from ircomp.loops.functions import LoweredFunction, Repeat
from ircomp.ops.builder import open_requirements
from ircomp.ops.control import Assert, Dispatch, For, GlobalLoad, GlobalStore, If, While
from ircomp.ops.entropy import carried_over
from ircomp.ops.movement import AnyReshape
from ircomp.ops.scalar import Constant, is_wide_integer
from ircomp.ops.tensor import Barrier, FromElements, Insert
from ircomp.plan.branching import Branching
from ircomp.plan.memory import byte_size, is_appended_in_place, is_in_place, result_held_in
from ircomp.runtime.description import MAX_INTERFACE_RANK
from ircomp.targets import Options

#: For each value, the stack slots that carry it: a scalar's one, or a tensor's address and extents.
Slots: TypeAlias = Sequence[Sequence[Operand]]
#: For a dispatch in some setting, the step that runs it and its repeats, with its inputs.
Launched: TypeAlias = dict[tuple[Op, Setting], tuple[str, list[Input]]]

_OPS_PER_BLOCK = 128
_ROUNDS_PER_POLL = 4096


class _Host:
    def __init__(self, lowered: LoweredFunction, launcher: Launcher, launched: Launched) -> None:
        self.lowered = lowered
        self.launcher = launcher
        self.launched = launched
        self.unit, self.function = launcher.unit, lowered.function
        self.table = Table(self.unit, self.function, lowered.buffers)
        self.values = HostValues(self.table)
        self.first_words, _ = host_state.state_layout(lowered.state)
        #: What the function stores to globals. That happens last, when nothing can fail any more.
        self.stores: dict[str, Value] = {}
        #: The results whose memory the library allocates.
        self.allocated: set[int] = set()
        self.ops_emitted = itertools.count(1)
        #: Whether the innermost ``scf.for`` is in an odd round.
        self.odd_round = literal("i1", 0)
        #: Counts the rounds of nested loops together, since they may all be short.
        self.rounds_to_poll = Operand("ptr", "null")

    @property
    def code(self) -> Code:
        return self.values.code

    def end_step(self) -> None:
        values = self.values
        if values.is_outermost and not values.code.is_empty:
            self.table.rows.append((values.finished(), list(map(self.table.place, values.inputs))))
            self.values = HostValues(self.table)
            self.ops_emitted = itertools.count(1)

    def read_arguments(self, with_data: bool) -> None:
        for number in range(len(self.function.body.args)):
            self.values.read_argument(number, with_data)
            self.end_step()

    def finished(self, stem: str, initializer: str = "") -> str:
        """The name of the function that runs the steps."""
        self.end_step()
        code = self.unit.code()
        lowered = self.lowered
        changing = host_state.enter(self.unit, code, initializer) if initializer else None
        known: dict[Leaf, Operand] = {host_state.CHANGING: changing or i64(host_state.FRESH)}
        spare = max(len(lowered.state), 1 + max(lowered.buffers.values(), default=-1))
        self.table.run(code, self.table.open_frame(code, spare, known))
        if initializer:
            host_state.leave(code)
        code.line("ret i32 0")
        return self.unit.define(stem, "i32", PARAMETERS, code)

    # Buffers

    def buffers(self, values: Iterable[Value]) -> list[int]:
        return [self.lowered.buffers[storage(value)] for value in values if value.is_tensor]

    def holds_state(self, *buffers: int) -> bool:
        return any(0 <= buffer < len(self.first_words) for buffer in buffers)

    def room_for(self, value: Value) -> Room:
        return Room.THERE_ALREADY if self.lowered.buffers[value] < 0 else Room.RESERVED

    def exchange(self, values: Iterable[Value], wanted: Sequence[int]) -> None:
        """Give the ``wanted`` buffers the memory that holds ``values``."""
        held = self.buffers(values)
        for number, second in enumerate(wanted):
            if (first := held[number]) != second:
                if self.holds_state(first, second):
                    host_state.mark_as_changing(self.values)
                records = [self.values.address(record(buffer)) for buffer in (first, second)]
                contents = [self.code.load("i64", 2, address) for address in records]
                self.code.store(contents[0], records[1])
                self.code.store(contents[1], records[0])
                held = [first if buffer == second else buffer for buffer in held]
                self.end_step()

    def store_state(self) -> None:
        numbers = {name: number for number, name in enumerate(self.lowered.state)}
        for name, value in self.stores.items():
            host_state.store(self.values, self.first_words[name], value)
            self.end_step()
        wanted = [numbers[name] for name, value in self.stores.items() if value.is_tensor]
        self.exchange(self.stores.values(), wanted)

    # Ops

    def run(self, block: Block) -> None:
        for op in block.ops:
            if isinstance(op.kind, GlobalLoad):
                self.end_step()
            self.check_sizes(op)
            self.emit_op(op)

    def emit_op(self, op: Op) -> None:
        values, code = self.values, self.code
        match kind := op.kind:
            case Dispatch():
                self.dispatch(op)
            case Constant():
                pass  # A tensor joins the weights where something first reads it.
            case AnyReshape() if values.is_outermost:
                pass  # It has the place of what it is a view of.
            case AnyReshape() | Barrier():
                extents = list(map(values.number, op.operands[0].shape))
                values.define(op.result, values.operand(op.operands[0]), extents)
            case FromElements():
                allocate(values, op.result, self.room_for(op.result))
                data = values.operand(op.result)
                scalar = memory_type(op.result.element)
                for position, value in enumerate(op.operands):
                    self.limit_block()
                    self.store_scalar(value, code.offset(data, scalar, position))
            case GlobalLoad():
                host_state.load(values, kind.symbol, self.first_words[kind.symbol], op.result)
            case GlobalStore():
                (self.stores[kind.symbol],) = op.operands
            case Insert():
                if self.holds_state(*self.buffers(op.results)):
                    host_state.mark_as_changing(values)
                values.define(op.result, values.operand(op.operands[1]))
                values.store(op.operands[0], op.result, op.operands[2:])
                self.limit_block()
            case Assert():
                fails = code.binary("xor", values.operand(op.operands[0]), 1)
                sizes = list(map(values.operand, kind.compared(op)))
                values.fail_if(fails, kind.message, op.location, sizes)
                self.end_step()
            case For() | While() | If():
                if values.is_outermost:
                    values.computes = True
                    self.rounds_to_poll = code.local("i64")
                    code.store(i64(_ROUNDS_PER_POLL), self.rounds_to_poll)
                out = self.slots(op.results)
                {For: self._for, While: self._while, If: self._if}[type(kind)](op, out)
                self.receive(op.results, out)
                self.end_step()
            case _ if len(op.results) == 1 and not op.result.is_tensor:
                if values.scalar_op(op):
                    self.limit_block()
            case _:
                raise Error(f"{kind.name} cannot be compiled", op.location)

    def limit_block(self) -> None:
        """LLVM schedules a block in quadratic time, so a branch that is never taken ends it."""
        if next(self.ops_emitted) % _OPS_PER_BLOCK == 0:
            never = self.code.binary("icmp ne", self.code.opaque(literal("i32", 0)), 0)
            self.code.return_if(never, literal("i32", 0))

    def store_scalar(self, value: Value, place: Operand) -> None:
        number = self.values.operand(value)
        extension = "zext" if number.scalar == "i1" else "sext"
        self.code.store(self.code.cast(extension, number, memory_type(value.element)), place)

    def check_sizes(self, op: Op) -> None:
        for needed in open_requirements(op):
            self.values.require(needed, f"{op.kind.name}: ", op.location)
        for result in () if op.kind.opaque_sizes else op.results:
            self.values.require_sane(result.shape, op.location)

    def setting(self, op: Op) -> Setting:
        generated = self.unit.generated
        counter = None
        if self.unit.options.profile and self.function.public:
            counter = generated.counters  # They are in the order of the dispatches.
            generated.counters += 1
        changes_state = self.holds_state(*self.buffers(op.results))
        if is_in_place(op, self.lowered.buffers):
            return Setting((Room.THERE_ALREADY,), changes_state, counter)
        if is_appended_in_place(op, self.lowered.buffers):
            return Setting((Room.EXTENDED,), changes_state, counter)
        return Setting(tuple(map(self.room_for, op.results)), False, counter)

    def dispatch(self, op: Op) -> None:
        for inner in op.regions[0].ops:
            if any(is_wide_integer(v.type) and symbol_of(v.size, v) for v in inner.results):
                self.values.scalar_op(inner)
            self.check_sizes(inner)
        for result in op.results:
            number = result_held_in(self.lowered.buffers[result])
            if number in self.allocated and not is_in_place(op, self.lowered.buffers):
                self.allocate_result(number, result)
        versions, repeat = self.lowered.versions(op)
        first, renaming = repeat
        setting = self.setting(op)
        emit = self.launcher.dispatch
        if not self.values.is_outermost:
            return emit(self.values, op, versions, setting, repeat, self.odd_round)
        self.end_step()
        if (first, setting) not in self.launched:
            own = HostValues(self.table)
            emit(own, first, versions, setting, Repeat(first, {}), self.odd_round)
            self.launched[first, setting] = own.finished(), list(own.inputs)
        name, inputs = self.launched[first, setting]
        self.table.rows.append((name, [self.table.place(renamed(x, renaming)) for x in inputs]))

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
            return_if_failed(code, code.call("i32", 1, "rt.poll", CONTEXT, literal("i1", 1)))

    def _if(self, op: Op, out: Slots) -> None:
        arms = (partial(self.run_and_yield, block, op.results, out) for block in op.regions)
        self.values.emit.branch(self.values.operand(op.operands[0]), *arms)

    def _for(self, op: Op, out: Slots) -> None:
        code = self.code
        values = self.values
        (body,) = op.regions
        counter, *carried = body.args
        low, high, step = (code.cast("sext", values.operand(v), "i64") for v in op.operands[:3])
        backwards = code.binary("icmp sle", step, 0)
        values.fail_if(backwards, "the step of scf.for must be positive", op.location)
        span = code.binary("sub", code.binary("sub", high, low), 1)
        rounds = code.binary("add", code.binary("udiv", span, step), 1)
        self.send(op.operands[3:], out)
        rounds = code.select(code.binary("icmp slt", low, high), rounds, i64(0))
        with self.values.emit.loop(i64(0), rounds) as round:
            self.leave_if_cancelled()
            position = code.binary("add", low, code.binary("mul", round, step))
            values.define(counter, code.cast("trunc", position, register_type(counter.element)))
            self.receive(carried, out)
            outer = self.odd_round
            self.odd_round = code.cast("trunc", round, "i1")
            self.run_and_yield(body, carried, out)
            self.odd_round = outer

    def _while(self, op: Op, out: Slots) -> None:
        code, (before, after) = self.code, op.regions
        entered = self.slots(before.args)
        again = code.fresh("again")

        def once_more() -> None:
            self.receive(after.args, out)
            self.run_and_yield(after, before.args, entered)
            code.line(f"br label %{again}\n{code.fresh('never')}:")

        self.send(op.operands, entered)
        with self.values.emit.inner_lines(), self.values.emit.scope():
            code.start(again)
            self.leave_if_cancelled()
            self.receive(before.args, entered)
            self.run(before)
            self.send(before.results[1:], out)
            self.values.emit.branch(self.values.operand(before.results[0]), once_more, lambda: None)

    # Results

    def allocate_result(self, number: int, value: Value) -> None:
        code, values = self.code, self.values
        data = code.call("ptr", 1, "rt.allocate", values.number(byte_size(value)))
        code.store(data, values.address(field(Base.RESULTS, number)))
        return_if_out_of_memory(code, code.binary("icmp eq", data, Operand("ptr", "null")))

    def write_result(self, number: int, value: Value, is_allocated: bool) -> None:
        code, values = self.code, self.values
        for axis, extent in enumerate(value.shape):
            values.store_size(extent, field(Base.RESULTS, number, axis))
        place = field(Base.RESULTS, number)
        if is_allocated and (not value.is_tensor or self.table.place(value) != place):
            self.allocate_result(number, value)
        if not value.is_tensor:
            self.store_scalar(value, code.load("ptr", 1, values.address(place)))
        elif self.table.place(value) != place:
            ends = code.load("ptr", 1, values.address(place)), values.operand(value)
            size = values.number(byte_size(value))
            code.call("void", 1, "llvm.memcpy.p0.p0.i64", *ends, size, literal("i1", 0))

    def call_function(self, allocated: Sequence[bool], initializer: str) -> str:
        self.allocated = {number for number, is_ours in enumerate(allocated) if is_ours}
        self.read_arguments(with_data=True)
        self.run(self.function.body)
        for number, value in enumerate(self.function.body.results):
            self.end_step()
            self.write_result(number, value, allocated[number])
        self.end_step()
        self.store_state()
        return self.finished("call", initializer)

    def shapes_function(self, ops: Sequence[Op], allocated: Sequence[bool]) -> str:
        self.read_arguments(with_data=False)
        results = self.function.body.results
        symbols = index.leaves(*(extent for value in results for extent in value.shape))
        needed = {leaf.source for leaf in symbols if isinstance(leaf, Symbol)}
        for op in ops if any(op.result in needed for op in ops) else ():
            self.values.scalar_op(op)
        for number, value in enumerate(results):
            if not allocated[number]:
                self.values.require_sane(value.shape, self.function.location)
            for axis, extent in enumerate(value.shape):
                is_known = isinstance(extent, int) or not allocated[number]
                self.values.store_size(
                    extent if is_known else -1, field(Base.RESULTS, number, axis)
                )
            self.end_step()
        return self.finished("shapes")


def emit_variant(
    functions: Sequence[LoweredFunction],
    generated: Generated,
    options: Options,
    branching: Branching | None = None,
) -> None:
    """Add the code for one target."""
    launcher = Launcher(Unit(generated, options))
    launched = Launched()
    initializer = ""
    for lowered in sorted(functions, key=lambda lowered: not lowered.function.initializes):
        function, body = lowered.function, lowered.function.body
        if any(len(value.shape) > MAX_INTERFACE_RANK for value in (*body.args, *body.results)):
            message = f"arguments and results may have at most {MAX_INTERFACE_RANK} dimensions"
            raise Error(message, function.location)
        ops, allocated = shape_ops(function)
        call = _Host(lowered, launcher, launched).call_function(allocated, initializer)
        if function.initializes:
            initializer = call
            generated.state_words = host_state.state_layout(lowered.state)[1]
            generated.has_state = bool(carried_over(lowered.state))
        else:
            shapes = _Host(lowered, launcher, launched).shapes_function(ops, allocated)
            entry = Entry(signature_of(function), (*allocated,), call, shapes)
            launcher.unit.variant.entries.append(entry)
    state = functions[0].state if initializer else {}
    emit_branching(launcher.unit, state, initializer, branching or Branching())
