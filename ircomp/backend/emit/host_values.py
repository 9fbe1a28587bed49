"""A function's scalars and sizes: reading them from the caller, computing them, checking them."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.backend.emit.expressions import Expressions
from ircomp.backend.emit.unit import Unit
from ircomp.backend.llvm.code import Operand, i64, literal, memory_type, register_type
from ircomp.errors import NOT_EQUAL, Error, Location, split_sizes
from ircomp.ir import Array, Function, Leaf, Op, Requirement, Size, Symbol, Value, index
from ircomp.ir.limits import MAX_ELEMENTS
from ircomp.loops.elements import Elements, clamped_index
from ircomp.loops.nodes import Store
from ircomp.ops.scalar import Constant, is_wide_integer
from ircomp.plan.blocking import THREADS, Derived
from ircomp.plan.memory import element_bits
from ircomp.runtime.description import MAX_INTERFACE_RANK

CONTEXT, ARGUMENTS, RESULTS = (
    Operand("ptr", f"%{name}") for name in ("context", "arguments", "results")
)
PARAMETERS = f"{CONTEXT}, {ARGUMENTS}, {RESULTS}"


def symbol_of(size: Size, value: Value) -> Symbol | None:
    atom = index.as_atom(size)
    return atom if isinstance(atom, Symbol) and atom.source is value else None


class HostValues:
    """Evaluates the function's scalars and sizes, and checks what must hold of them."""

    def __init__(self, unit: Unit, function: Function) -> None:
        self.unit, self.function, self.code = unit, function, unit.code()
        self.emit = Expressions(self.code, self._from_outside)

    def _from_outside(self, item: Leaf | Value) -> Operand:
        if isinstance(item, Value) and isinstance(item.kind, Constant):
            return self.weight(item.kind.data, element_bits(item))
        assert item is THREADS, f"{item} is not defined"
        return self.code.call("i64", 1, "rt.threads", CONTEXT)

    def weight(self, data: Array, bits: int) -> Operand:
        """The address of ``data``, which becomes part of the library."""
        offset = self.unit.generated.weights.add(data, bits)
        return self.code.offset(self.code.call("ptr", 1, "rt.weights"), "i8", offset)

    def number(self, size: Size) -> Operand:
        for leaf in sorted(index.leaves(size)):
            if isinstance(leaf, Derived) and not self.emit.find(leaf):
                self.emit.bind(leaf, self.number(leaf.definition))
        return self.emit.resolved(size).operand

    def operand(self, value: Value) -> Operand:
        """A scalar, or the address of a tensor."""
        if value.is_tensor:
            return self.emit.outer(value).operand
        return self.emit.node(Elements((), self.unit.options).at(value)).operand

    def define(self, value: Value, operand: Operand, extents: Sequence[Operand] = ()) -> None:
        self.emit.bind(value, operand)
        own = [(value.size, operand)] if is_wide_integer(value.type) else zip(value.shape, extents)
        for size, number in own:
            if symbol := symbol_of(size, value):
                self.emit.bind(symbol, number)

    def fail_if(
        self,
        condition: Operand,
        message: str,
        location: Location | None,
        sizes: Sequence[Operand] = (),
    ) -> None:
        """``sizes`` are for a message that ends with room for them."""
        code, (text, ending) = self.code, split_sizes(message)
        with code.when(condition):
            if sizes:
                form = Operand("ptr", "@rt.not_equal" if ending == NOT_EQUAL else "@rt.not_at_most")
                code.call("void", 1, "rt.note_sizes", CONTEXT, form, *sizes)
            code.line(f"ret i32 {self.unit.status(Error(text, location))}\n{code.fresh('never')}:")

    def require(self, needed: Requirement, about: str, location: Location | None) -> None:
        if not needed.is_certain and not self.emit.find(needed[:3]):
            left, right = self.number(needed.left), self.number(needed.right)
            broken = self.code.binary("icmp ne" if needed.exact else "icmp sgt", left, right)
            self.fail_if(broken, about + needed.message + needed.ending, location, [left, right])
            self.emit.bind(needed[:3], broken)

    def require_sane(self, shape: tuple[Size, ...], location: Location | None) -> None:
        """Multiplying as floats catches sizes whose product would wrap around."""
        if all(isinstance(extent, int) for extent in shape) or self.emit.find(shape):
            return
        code, count = self.code, literal("double", 1)
        for extent in shape:
            factor = code.intrinsic("umax", self.number(extent), i64(1))
            count = code.binary("fmul", count, code.cast("uitofp", factor, "double"))
        message = "a tensor has a negative extent, or more than 2^48 elements"
        self.fail_if(code.binary("fcmp ogt", count, MAX_ELEMENTS), message, location)
        self.emit.bind(shape, count)

    def scalar_op(self, op: Op) -> None:
        element = Elements([op], self.unit.options).at(op.result)
        self.define(op.result, self.emit.node(element).operand)

    def store(self, element: Value, tensor: Value, at: Sequence[Value]) -> None:
        elements = Elements((), self.unit.options)
        place = clamped_index([elements.at(i) for i in at], tensor.shape)
        offset = index.linearize(place, tensor.shape)
        self.emit.store(Store(elements.buffer(tensor), offset, elements.at(element)))

    def field(self, tensors: Operand, number: int, axis: int = -1) -> Operand:
        """The address of a tensor's data pointer, or of one of its sizes."""
        return self.code.offset(tensors, "i64", number * (1 + MAX_INTERFACE_RANK) + 1 + axis)

    def read_arguments(self, with_data: bool) -> None:
        code, location = self.code, self.function.location
        for number, arg in enumerate(self.function.body.args):
            extents = [
                code.load("i64", 1, self.field(ARGUMENTS, number, a)) for a in range(len(arg.shape))
            ]
            data = code.load("ptr", 1, self.field(ARGUMENTS, number))
            if arg.is_tensor:
                self.define(arg, data, extents)
            elif with_data:
                stored = code.load(memory_type(arg.element), 1, data)
                self.define(arg, code.cast("trunc", stored, register_type(arg.element)))
            for axis, (extent, given) in enumerate(zip(arg.shape, extents)):
                what = f"dimension {axis} of argument {number} (%{arg.name})"
                message, wanted = f"{what} must be {_described(extent)}", self.number(extent)
                differs = code.binary("icmp ne", given, wanted)
                self.fail_if(differs, message + NOT_EQUAL, location, [given, wanted])
            self.require_sane(arg.shape, location)


def _described(extent: Size) -> str:
    atom = index.as_atom(extent)
    return (
        f"dimension {atom.axis} of %{atom.source.name}" if isinstance(atom, Symbol) else str(extent)
    )
