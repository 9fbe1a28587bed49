"""The code of a function itself: it checks sizes, finds buffers and launches the kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ircomp.analysis.signatures import signature_of
from ircomp.codegen.addresses import Placed
from ircomp.codegen.dispatch import Kernel, lower_dispatch
from ircomp.codegen.elements import Elements
from ircomp.codegen.generated import OUT_OF_MEMORY, Entry
from ircomp.codegen.llvm import Code, Operand, i64, literal, memory_type, register_type
from ircomp.codegen.unit import Unit
from ircomp.codegen.vectorize import Vectorizer
from ircomp.errors import Error, Location
from ircomp.ir import Block, Function, Leaf, Op, Size, Symbol, Value, index
from ircomp.ir.limits import MAX_ELEMENTS
from ircomp.ops.control import Assert, Dispatch, For, If, While
from ircomp.ops.movement import AnyReshape
from ircomp.ops.scalar import Constant, is_wide_integer
from ircomp.ops.tensor import Barrier, FromElements
from ircomp.plan.blocking import THREADS, Derived
from ircomp.plan.memory import MemoryPlan, byte_size, plan_memory, shape_ops, storage
from ircomp.runtime.description import MAX_INTERFACE_RANK

_CONTEXT, _ARGUMENTS, _RESULTS = (
    Operand("ptr", f"%{name}") for name in ("context", "arguments", "results")
)
_PARAMETERS = f"{_CONTEXT}, {_ARGUMENTS}, {_RESULTS}"
#: The bytes of an entry in a closure, and of a buffer's record.
_SLOT = 16


@dataclass
class CompiledDispatch:
    op: Op
    kernels: list[Kernel]
    #: Which of the context's counters has its time, when profiling.
    counter: int


@dataclass
class CompiledFunction:
    """What was decided for a function, for those who report on it."""

    function: Function
    memory: MemoryPlan
    dispatches: list[CompiledDispatch] = field(default_factory=list)
    #: The bytes of each constant, by its offset among the weights.
    constants: dict[int, int] = field(default_factory=dict)


class _Closure:
    """Collects what a kernel needs from its caller, in the order of first use."""

    def __init__(self, code: Code, unit: Unit) -> None:
        self.code, self.status = code, unit.status
        self.items: list[Leaf | Value] = []

    def _entry(self, item: Leaf | Value, scalar: str) -> Operand:
        self.items.append(item)
        place = self.code.offset(Operand("ptr", "%closure"), "i8", _SLOT * (len(self.items) - 1))
        return self.code.load(scalar, 1, place)

    def symbol(self, leaf: Leaf) -> Operand:
        return self._entry(leaf, "i64")

    def value(self, value: Value) -> Operand:
        return self._entry(value, "ptr" if value.is_tensor else register_type(value.element))


def _symbol_of(size: Size, value: Value) -> Symbol | None:
    atom = index.as_atom(size)
    return atom if isinstance(atom, Symbol) and atom.source is value else None


class _Values(Vectorizer):
    """Evaluates the function's scalars and sizes, and checks what must hold of them."""

    def __init__(self, unit: Unit, function: Function) -> None:
        self.unit, self.function = unit, function
        super().__init__(unit.code(), _Closure(unit.code(), unit))

    def leaf(self, leaf: Leaf) -> Placed:
        if isinstance(leaf, Derived):
            return self.resolved(leaf.definition)
        if leaf is THREADS:
            return self.place(leaf, 0, lambda: self.code.call("i64", 1, "rt.threads", _CONTEXT))
        return super().leaf(leaf)

    def number(self, size: Size) -> Operand:
        return self.resolved(size).operand

    def operand(self, value: Value) -> Operand:
        if value.is_tensor:
            return self.outer(value).operand
        return self.node(Elements((), self.unit).at(value)).operand

    def define(self, value: Value, operand: Operand, extents: Sequence[Operand] = ()) -> None:
        self.bind(value, operand)
        own = [(value.size, operand)] if is_wide_integer(value.type) else zip(value.shape, extents)
        for size, number in own:
            if symbol := _symbol_of(size, value):
                self.bind(symbol, number)

    def fail_if(self, condition: Operand, message: str, location: Location | None) -> None:
        self.code.return_if(condition, literal("i32", self.unit.status(Error(message, location))))

    def require(self, slack: Size, exact: bool, message: str, location: Location | None) -> None:
        if slack != 0 and (exact or not index.nonnegative(slack)) and not self.find((slack, exact)):
            broken = self.code.binary("icmp ne" if exact else "icmp slt", self.number(slack), 0)
            self.fail_if(broken, message, location)
            self.bind((slack, exact), broken)

    def require_sane(self, shape: tuple[Size, ...], location: Location | None) -> None:
        """Multiplying as floats catches sizes whose product would wrap around."""
        if all(isinstance(extent, int) for extent in shape) or self.find(shape):
            return
        code, count = self.code, literal("double", 1)
        for extent in shape:
            factor = code.intrinsic("umax", self.number(extent), i64(1))
            count = code.binary("fmul", count, code.cast("uitofp", factor, "double"))
        message = "a tensor has a negative extent, or more than 2^48 elements"
        self.fail_if(code.binary("fcmp ogt", count, MAX_ELEMENTS), message, location)
        self.bind(shape, count)

    def scalar_op(self, op: Op) -> None:
        self.define(op.result, self.node(Elements([op], self.unit).at(op.result)).operand)

    def field(self, tensors: Operand, number: int, axis: int = -1) -> Operand:
        """The address of a tensor's data pointer, or of one of its sizes."""
        return self.code.offset(tensors, "i64", number * (1 + MAX_INTERFACE_RANK) + 1 + axis)

    def read_arguments(self, with_data: bool) -> None:
        code, location = self.code, self.function.location
        for number, arg in enumerate(self.function.body.args):
            extents = [
                code.load("i64", 1, self.field(_ARGUMENTS, number, a))
                for a in range(len(arg.shape))
            ]
            data = code.load("ptr", 1, self.field(_ARGUMENTS, number))
            if arg.is_tensor:
                self.define(arg, data, extents)
            elif with_data:
                stored = code.load(memory_type(arg.element), 1, data)
                self.define(arg, code.cast("trunc", stored, register_type(arg.element)))
            for axis, (extent, given) in enumerate(zip(arg.shape, extents)):
                message = f"dimension {axis} of argument {number} (%{arg.name}) must be {_described(extent)}"
                self.fail_if(code.binary("icmp ne", given, self.number(extent)), message, location)
            self.require_sane(arg.shape, location)


def _described(extent: Size) -> str:
    atom = index.as_atom(extent)
    return (
        f"dimension {atom.axis} of %{atom.source.name}" if isinstance(atom, Symbol) else str(extent)
    )


class _Host(_Values):
    def __init__(self, unit: Unit, function: Function) -> None:
        super().__init__(unit, function)
        self.plan = plan_memory(function)
        unit.bit_packed = self.plan.bit_packed
        self.report = CompiledFunction(function, self.plan)
        self.records = self.code.call("ptr", 1, "rt.buffers", _CONTEXT)
        self.weights = self.code.call("ptr", 1, "rt.weights")
        self.closure_slots = 1

    # Buffers

    def record(self, buffer: int) -> Operand:
        return self.code.offset(self.records, "i8", _SLOT * buffer)

    def reserve(self, buffer: int, value: Value) -> Operand:
        code = self.code
        enough = code.call(
            "i1", 1, "rt.reserve", self.record(buffer), self.number(byte_size(value))
        )
        code.return_if(code.binary("xor", enough, 1), literal("i32", OUT_OF_MEMORY))
        return code.load("ptr", 1, self.record(buffer))

    def swap(self, first: int, second: int) -> None:
        records = [self.record(first), self.record(second)]
        for contents, record in zip([self.code.load("i64", 2, r) for r in records], records[::-1]):
            self.code.store(contents, record)

    def copy(self, value: Value, to: Operand) -> None:
        source, size = self.operand(value), self.number(byte_size(value))
        self.code.call("void", 1, "llvm.memcpy.p0.p0.i64", to, source, size, literal("i1", 0))

    def transfer(self, key: Op | Block) -> None:
        for source, to, taken in sorted(
            self.plan.transfers[key], key=lambda t: t.taken is not None
        ):
            if taken is None:
                self.copy(source, self.reserve(to, source))
            else:
                self.swap(taken, to)

    # Ops

    def run_ops(self, block: Block) -> None:
        for op in block.ops:
            self.check_sizes(op)
            match kind := op.kind:
                case Dispatch():
                    self.dispatch(op)
                case Constant() if op.result.is_tensor:
                    bits = self.unit.stored_bits(op.result) or 8 * op.result.element.bytes
                    offset = self.unit.generated.weights.add(kind.data, bits)
                    self.report.constants[offset] = -(-kind.data.size * bits // 8)
                    self.define(op.result, self.code.offset(self.weights, "i8", offset))
                case AnyReshape() | Barrier():
                    source = op.operands[0]
                    self.define(
                        op.result, self.operand(source), list(map(self.number, source.shape))
                    )
                case FromElements():
                    data, scalar = (
                        self.reserve(self.plan.buffer_of[op.result], op.result),
                        memory_type(op.result.element),
                    )
                    for position, value in enumerate(op.operands):
                        self.store_scalar(value, self.code.offset(data, scalar, position))
                    self.define(op.result, data)
                case Assert():
                    self.fail_if(
                        self.code.binary("xor", self.operand(op.operands[0]), 1),
                        kind.message,
                        op.location,
                    )
                case For() | While() | If():
                    _Control(self, op).emit()
                case _ if len(op.results) == 1 and not op.result.is_tensor:
                    self.scalar_op(op)
                case _:
                    raise Error(f"{kind.name} cannot be compiled", op.location)

    def store_scalar(self, value: Value, place: Operand) -> None:
        number = self.operand(value)
        self.code.store(
            self.code.cast(
                "zext" if number.scalar == "i1" else "sext", number, memory_type(value.element)
            ),
            place,
        )

    def check_sizes(self, op: Op) -> None:
        for slack, exact, message in op.kind.requirements(op):
            self.require(slack, exact, f"{op.kind.name}: {message}", op.location)
        for result in () if op.kind.opaque_sizes else op.results:
            self.require_sane(result.shape, op.location)

    def dispatch(self, op: Op) -> None:
        code, plan, generated = self.code, self.plan, self.unit.generated
        for inner in op.regions[0].ops:
            if (
                inner.results
                and is_wide_integer(inner.result.type)
                and _symbol_of(inner.result.size, inner.result)
            ):
                self.scalar_op(inner)
            self.check_sizes(inner)
        for result in op.results:
            if result in plan.result_of:
                data = code.load("ptr", 1, self.field(_RESULTS, plan.result_of[result]))
            elif op in plan.in_place:
                data = code.load("ptr", 1, self.record(plan.buffer_of[result]))
            else:
                data = self.reserve(plan.buffer_of[result], result)
            self.define(result, data)
        kernels = lower_dispatch(op, op in plan.in_place, self.unit)
        self.report.dispatches.append(CompiledDispatch(op, kernels, generated.counters))
        start = code.call("i64", 1, "rt.clock") if generated.options.profile else None
        for kernel in kernels:
            self.launch(kernel)
        if start:
            counter = code.offset(
                code.call("ptr", 1, "rt.counters", _CONTEXT), "i64", generated.counters
            )
            elapsed = code.binary("sub", code.call("i64", 1, "rt.clock"), start)
            code.store(code.binary("add", code.load("i64", 1, counter), elapsed), counter)
            generated.counters += 1

    def launch(self, kernel: Kernel) -> None:
        code, inner = self.code, self.unit.code()
        needs = _Closure(inner, self.unit)
        emitter = Vectorizer(inner, needs)
        emitter.bind(kernel.task, Operand("i64", "%task"))
        emitter.run(kernel.body)
        inner.line(f"ret {inner.load('i32', 1, emitter.status)}")
        name = self.unit.define("dispatch", "i32", "ptr %closure, i64 %task, ptr %scratch", inner)
        closure = Operand("ptr", "%closure")
        self.closure_slots = max(self.closure_slots, len(needs.items))
        for position, item in enumerate(needs.items):
            given = self.number(item.expr) if isinstance(item, Leaf) else self.operand(item)
            code.store(given, code.offset(closure, "i8", _SLOT * position))
        counts = self.number(kernel.tasks), self.number(kernel.scratch.bytes)
        status = code.call(
            "i32", 1, "rt.parallel", _CONTEXT, Operand("ptr", f"@{name}"), closure, *counts
        )
        code.return_if(code.binary("icmp ne", status, 0), status)

    def write_results(self, allocated: Sequence[bool]) -> None:
        code = self.code
        for number, value in enumerate(self.function.body.results):
            for axis, extent in enumerate(value.shape):
                code.store(self.number(extent), self.field(_RESULTS, number, axis))
            if allocated[number]:
                data = code.call("ptr", 1, "rt.allocate", self.number(byte_size(value)))
                code.store(data, self.field(_RESULTS, number))
                code.return_if(
                    code.binary("icmp eq", data, Operand("ptr", "null")),
                    literal("i32", OUT_OF_MEMORY),
                )
            data = code.load("ptr", 1, self.field(_RESULTS, number))
            if not value.is_tensor:
                self.store_scalar(value, data)
            elif self.plan.result_of.get(storage(value)) != number:
                self.copy(value, data)


class _Control:
    """A loop or branch. Scalars and extents pass through stack slots, tensors through buffers."""

    def __init__(self, host: _Host, op: Op) -> None:
        self.host, self.op, self.code = host, op, host.code

    def slots(self, values: Sequence[Value]) -> list[list[Operand]]:
        return [
            [self.code.local("i64") for _ in v.shape]
            if v.is_tensor
            else [self.code.local(register_type(v.element))]
            for v in values
        ]

    def send(self, values: Sequence[Value], slots: Sequence[Sequence[Operand]]) -> None:
        for value, places in zip(values, slots):
            parts = (
                map(self.host.number, value.shape)
                if value.is_tensor
                else [self.host.operand(value)]
            )
            for part, place in zip(parts, places):
                self.code.store(part, place)

    def receive(self, values: Sequence[Value], slots: Sequence[Sequence[Operand]]) -> None:
        host, code = self.host, self.code
        for value, places in zip(values, slots):
            if value.is_tensor:
                data = code.load("ptr", 1, host.record(host.plan.buffer_of[value]))
                host.define(value, data, [code.load("i64", 1, place) for place in places])
            else:
                host.define(value, code.load(register_type(value.element), 1, places[0]))

    def exchange(self, first: Sequence[Value], second: Sequence[Value]) -> None:
        for a, b in zip(first, second):
            if a.is_tensor:
                self.host.swap(self.host.plan.buffer_of[a], self.host.plan.buffer_of[b])

    def leave(
        self, block: Block, values: Sequence[Value], slots: Sequence[Sequence[Operand]]
    ) -> None:
        self.send(values, slots)
        self.host.transfer(block)

    def emit(self) -> None:
        host, op, code = self.host, self.op, self.code
        out = self.slots(op.results)
        if isinstance(op.kind, If):
            condition = host.operand(op.operands[0])
            for block, taken in zip(op.regions, (condition, code.binary("xor", condition, 1))):
                with host.inner_lines(), code.when(taken), host.scope():
                    host.run_ops(block)
                    self.leave(block, block.results, out)
        elif isinstance(op.kind, For):
            self._for(out)
        else:
            self._while(out)
        self.receive(op.results, out)

    def _for(self, out: Sequence[Sequence[Operand]]) -> None:
        host, op, code = self.host, self.op, self.code
        (body,) = op.regions
        counter, *carried = body.args
        low, high, step = (
            code.cast("sext", host.operand(value), "i64") for value in op.operands[:3]
        )
        host.fail_if(
            code.binary("icmp sle", step, 0), "the step of scf.for must be positive", op.location
        )
        span = code.binary("sub", code.binary("sub", high, low), 1)
        rounds = code.binary("add", code.binary("udiv", span, step), 1)
        rounds = code.select(code.binary("icmp slt", low, high), rounds, i64(0))
        self.send(op.operands[3:], out)
        host.transfer(op)
        with host.inner_lines(), code.loop(i64(0), rounds) as round, host.scope():
            position = code.binary("add", low, code.binary("mul", round, step))
            host.define(counter, code.cast("trunc", position, register_type(counter.element)))
            self.receive(carried, out)
            host.run_ops(body)
            self.leave(body, body.results, out)
            self.exchange(carried, op.results)
        self.exchange(carried, op.results)

    def _while(self, out: Sequence[Sequence[Operand]]) -> None:
        host, op, code = self.host, self.op, self.code
        before, after = op.regions
        entered, again = self.slots(before.args), code.fresh("again")
        self.send(op.operands, entered)
        host.transfer(op)
        with host.inner_lines(), host.scope():
            code.start(again)
            self.receive(before.args, entered)
            host.run_ops(before)
            condition = host.operand(before.results[0])
            self.leave(before, before.results[1:], out)
            with host.inner_lines(), code.when(condition), host.scope():
                self.exchange(op.results, after.args)
                self.receive(after.args, out)
                host.run_ops(after)
                self.leave(after, after.results, entered)
                code.line(f"br label %{again}\n{code.fresh('never')}:")


def _shapes_function(
    unit: Unit, function: Function, ops: Sequence[Op], allocated: Sequence[bool]
) -> str:
    values = _Values(unit, function)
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
            values.code.store(values.number(extent), values.field(_RESULTS, number, axis))
    values.code.line("ret i32 0")
    return unit.define("shapes", "i32", _PARAMETERS, values.code)


def compile_function(function: Function, unit: Unit) -> CompiledFunction:
    if any(
        len(v.shape) > MAX_INTERFACE_RANK for v in (*function.body.args, *function.body.results)
    ):
        raise Error(
            f"arguments and results may have at most {MAX_INTERFACE_RANK} dimensions",
            function.location,
        )
    ops, allocated = shape_ops(function)
    host = _Host(unit, function)
    host.read_arguments(with_data=True)
    host.run_ops(function.body)
    host.write_results(allocated)
    host.code.line("ret i32 0")
    host.code.entry.append(f"%closure = alloca [{host.closure_slots} x i128]")
    call = unit.define("call", "i32", _PARAMETERS, host.code)
    shapes = _shapes_function(unit, function, ops, allocated)
    unit.variant.entries.append(Entry(signature_of(function), tuple(allocated), call, shapes))
    unit.generated.buffers = max(unit.generated.buffers, len(host.plan.tenants))
    return host.report
