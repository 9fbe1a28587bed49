"""A function's scalars and sizes: reading them from the caller, computing them, checking them."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.backend.emit.indices import Placed
from ircomp.backend.emit.launch import Closure
from ircomp.backend.emit.statements import Vectorizer
from ircomp.backend.emit.unit import Unit
from ircomp.backend.llvm.code import Operand, i64, literal, memory_type, register_type
from ircomp.errors import Error, Location
from ircomp.ir import Function, Leaf, Op, Size, Symbol, Value, index
from ircomp.ir.limits import MAX_ELEMENTS
from ircomp.loops.elements import Elements
from ircomp.ops.scalar import is_wide_integer
from ircomp.plan.blocking import THREADS, Derived
from ircomp.runtime.description import MAX_INTERFACE_RANK

CONTEXT, ARGUMENTS, RESULTS = (
    Operand("ptr", f"%{name}") for name in ("context", "arguments", "results")
)
PARAMETERS = f"{CONTEXT}, {ARGUMENTS}, {RESULTS}"


def symbol_of(size: Size, value: Value) -> Symbol | None:
    atom = index.as_atom(size)
    return atom if isinstance(atom, Symbol) and atom.source is value else None


class HostValues(Vectorizer):
    """Evaluates the function's scalars and sizes, and checks what must hold of them."""

    def __init__(self, unit: Unit, function: Function) -> None:
        self.unit, self.function = unit, function
        super().__init__(unit.code(), Closure(unit.code(), unit))

    def leaf(self, leaf: Leaf) -> Placed:
        if isinstance(leaf, Derived):
            return self.resolved(leaf.definition)
        if leaf is THREADS:
            return self.place(leaf, 0, lambda: self.code.call("i64", 1, "rt.threads", CONTEXT))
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
            if symbol := symbol_of(size, value):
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
                message = f"{what} must be {_described(extent)}"
                self.fail_if(code.binary("icmp ne", given, self.number(extent)), message, location)
            self.require_sane(arg.shape, location)


def _described(extent: Size) -> str:
    atom = index.as_atom(extent)
    return (
        f"dimension {atom.axis} of %{atom.source.name}" if isinstance(atom, Symbol) else str(extent)
    )
