"""The code of a function itself: it checks sizes, finds buffers and launches the kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ircomp.analysis.signatures import signature_of
from ircomp.backend.emit.control_flow import ControlFlow
from ircomp.backend.emit.host_values import CONTEXT, PARAMETERS, RESULTS, HostValues, symbol_of
from ircomp.backend.emit.indices import Placed
from ircomp.backend.emit.launch import SLOT, Launch, Launcher
from ircomp.backend.emit.unit import Unit
from ircomp.backend.generated import OUT_OF_MEMORY, Entry
from ircomp.backend.llvm.code import Operand, literal, memory_type
from ircomp.errors import Error
from ircomp.ir import Block, Function, Leaf, Op, Symbol, Value, index
from ircomp.loops.dispatch import Kernel
from ircomp.loops.nodes import Bounds
from ircomp.ops.control import Assert, Dispatch, For, If, While
from ircomp.ops.movement import AnyReshape
from ircomp.ops.scalar import Constant, is_wide_integer
from ircomp.ops.tensor import Barrier, FromElements
from ircomp.plan.memory import MemoryPlan, byte_size, plan_memory, shape_ops, storage
from ircomp.runtime.description import MAX_INTERFACE_RANK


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


class Host(HostValues):
    def __init__(self, unit: Unit, function: Function) -> None:
        super().__init__(unit, function)
        self.plan = plan_memory(function)
        unit.bit_packed = self.plan.bit_packed
        self.report = CompiledFunction(function, self.plan)
        # LLVM walks all the uses of an alloca whenever one changes, so it is shown only one.
        self.closure = self.code.opaque(Operand("ptr", "%slots"))
        self.records = self.code.call("ptr", 1, "rt.buffers", CONTEXT)
        self.weights = self.code.call("ptr", 1, "rt.weights")
        self.closure_slots = 1
        self.launcher = Launcher(unit)

    # Buffers

    def record(self, buffer: int) -> Operand:
        return self.code.offset(self.records, "i8", SLOT * buffer)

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
                    ControlFlow(self, op).emit()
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
                and symbol_of(inner.result.size, inner.result)
            ):
                self.scalar_op(inner)
            self.check_sizes(inner)
        for result in op.results:
            if result in plan.result_of:
                data = code.load("ptr", 1, self.field(RESULTS, plan.result_of[result]))
            elif op in plan.in_place:
                data = code.load("ptr", 1, self.record(plan.buffer_of[result]))
            else:
                data = self.reserve(plan.buffer_of[result], result)
            self.define(result, data)
        general = self.launcher.launches(op, op in plan.in_place)
        kernels = [launch.kernel for launch in general]
        self.report.dispatches.append(CompiledDispatch(op, kernels, generated.counters))
        start = code.call("i64", 1, "rt.clock") if generated.options.profile else None
        self.launch_one_of(self.launcher.narrow_versions(op, general), general)
        if start:
            counter = code.offset(
                code.call("ptr", 1, "rt.counters", CONTEXT), "i64", generated.counters
            )
            elapsed = code.binary("sub", code.call("i64", 1, "rt.clock"), start)
            code.store(code.binary("add", code.load("i64", 1, counter), elapsed), counter)
            generated.counters += 1

    def launch_one_of(
        self, special: Sequence[tuple[Bounds, list[Launch]]], general: list[Launch]
    ) -> None:
        """The first special version whose bounds hold, or else the general one."""
        if not special:
            for launch in general:
                self.launch(launch)
            return
        (bounds, launches), *others = special
        holds = (self.all_hold(bounds) or Placed(literal("i1", 1), 0)).operand
        for taken, rest, fallback in (
            (holds, [], launches),
            (self.code.binary("xor", holds, 1), others, general),
        ):
            with self.inner_lines(), self.code.when(taken), self.scope():
                self.launch_one_of(rest, fallback)

    def launch(self, launch: Launch) -> None:
        code, closure, kernel, name = self.code, self.closure, launch.kernel, launch.function
        self.closure_slots = max(self.closure_slots, len(launch.needs))
        for position, item in enumerate(launch.needs):
            given = self.number(item.expr) if isinstance(item, Leaf) else self.operand(item)
            code.store(given, code.offset(closure, "i8", SLOT * position))
        counts = self.number(kernel.tasks), self.number(kernel.scratch.bytes)
        status = code.call(
            "i32", 1, "rt.parallel", CONTEXT, Operand("ptr", f"@{name}"), closure, *counts
        )
        code.return_if(code.binary("icmp ne", status, 0), status)

    def write_results(self, allocated: Sequence[bool]) -> None:
        code = self.code
        for number, value in enumerate(self.function.body.results):
            for axis, extent in enumerate(value.shape):
                code.store(self.number(extent), self.field(RESULTS, number, axis))
            if allocated[number]:
                data = code.call("ptr", 1, "rt.allocate", self.number(byte_size(value)))
                code.store(data, self.field(RESULTS, number))
                code.return_if(
                    code.binary("icmp eq", data, Operand("ptr", "null")),
                    literal("i32", OUT_OF_MEMORY),
                )
            data = code.load("ptr", 1, self.field(RESULTS, number))
            if not value.is_tensor:
                self.store_scalar(value, data)
            elif self.plan.result_of.get(storage(value)) != number:
                self.copy(value, data)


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


def compile_function(function: Function, unit: Unit) -> CompiledFunction:
    if any(
        len(v.shape) > MAX_INTERFACE_RANK for v in (*function.body.args, *function.body.results)
    ):
        raise Error(
            f"arguments and results may have at most {MAX_INTERFACE_RANK} dimensions",
            function.location,
        )
    ops, allocated = shape_ops(function)
    host = Host(unit, function)
    host.read_arguments(with_data=True)
    host.run_ops(function.body)
    host.write_results(allocated)
    host.code.line("ret i32 0")
    host.code.entry.append(f"%slots = alloca [{host.closure_slots} x i128]")
    call = unit.define("call", "i32", PARAMETERS, host.code)
    shapes = _shapes_function(unit, function, ops, allocated)
    unit.variant.entries.append(Entry(signature_of(function), tuple(allocated), call, shapes))
    unit.generated.buffers = max(unit.generated.buffers, len(host.plan.tenants))
    return host.report
