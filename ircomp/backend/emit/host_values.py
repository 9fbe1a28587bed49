"""The scalars and sizes of one step: reading them, computing them, checking them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

from ircomp.analysis.overwrites import storage
from ircomp.backend.emit.expressions import Expressions
from ircomp.backend.emit.runtime_calls import (
    note_sizes,
)
from ircomp.backend.emit.statements import Need
from ircomp.backend.emit.steps import INPUTS, STEP_PARAMETERS, Base, Place, Table, field
from ircomp.backend.llvm.code import Operand, held_as, i64, literal, memory_type, register_type
from ircomp.errors import NOT_EQUAL, Location, split_sizes
from ircomp.ir import Leaf, Op, Requirement, Size, Symbol, Value, index
from ircomp.ir.core import symbol_of
from ircomp.ir.limits import MAX_ELEMENTS
from ircomp.loops.elements import Elements, clamped_index, is_implicit
from ircomp.loops.nodes import Failure, Prepared, Store
from ircomp.ops.scalar import Constant, is_wide_integer
from ircomp.plan.blocking import Derived

#: What a step is told the place of.
Input: TypeAlias = Place | Need


class HostValues:
    def __init__(self, table: Table) -> None:
        self.table = table
        self.unit = table.unit
        self.code = table.unit.code()
        self.emit = Expressions(self.code, self._from_outside)
        self.inputs: dict[Input, Operand] = {}
        #: Whether it does more than keep the books, for which LLVM's plainest code will do.
        self.computes = False
        self._closure: Operand | None = None
        self._closure_slots = 0

    @property
    def is_outermost(self) -> bool:
        """Whether the code so far is outside of every loop and branch."""
        return self.emit.depth == 0

    def finished(self) -> str:
        """The name of the step's function."""
        if self._closure:
            self.code.entry.insert(0, f"%slots = alloca [{self._closure_slots} x i128]")
        self.code.line("ret i32 0")
        return self.unit.define("step", "i32", STEP_PARAMETERS, self.code, self.computes)

    def address(self, item: Input) -> Operand:
        if item not in self.inputs:
            with self.code.at_entry():
                entry = self.code.offset(INPUTS, "ptr", len(self.inputs))
                self.inputs[item] = self.code.load("ptr", 1, entry)
        return self.inputs[item]

    def closure(self, slots: int) -> Operand:
        """LLVM walks all the uses of an alloca whenever one changes, so it is shown only one."""
        self._closure_slots = max(self._closure_slots, slots)
        if not self._closure:
            with self.code.at_entry():
                self._closure = self.code.opaque(Operand("ptr", "%slots"))
        return self._closure

    def _from_outside(self, item: Leaf | Value) -> Operand:
        if isinstance(item, Leaf):
            return self.code.load("i64", 1, self.address(item))
        if isinstance(item, Prepared) or (
            item.is_tensor and isinstance(storage(item).kind, Constant)
        ):
            return self.address(item)
        return self.code.load(held_as(item), 1, self.address(item))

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
        """Later steps find a tensor by its buffer, and all else in the frame."""
        self.emit.bind(value, operand)
        if is_wide_integer(value.type) and (symbol := symbol_of(value.size, value)):
            self.emit.bind(symbol, operand)
        if self.is_outermost and not value.is_tensor:
            self.code.store(operand, self.address(value))
        for size, number in zip(value.shape, extents):
            if symbol := symbol_of(size, value):
                self.emit.bind(symbol, number)
                if self.is_outermost:
                    self.code.store(number, self.address(symbol))

    def fail_if(
        self,
        condition: Operand,
        message: str,
        location: Location | None,
        sizes: Sequence[Operand] = (),
    ) -> None:
        """``sizes`` are for a message that ends with room for them."""
        code = self.code
        _, ending = split_sizes(message)
        status = self.address(Failure.of(message, location))
        with code.when(condition):
            if sizes:
                left, right = sizes
                note_sizes(code, left, right, must_be_equal=ending == NOT_EQUAL)
            code.line(f"ret {code.cast('ptrtoint', status, 'i32')}\n{code.fresh('never')}:")

    def _is_new_check(self, key: object, strictness: int = 1) -> bool:
        """Whether no check of that kind that is at least as strict comes before this one."""
        if self.table.checked.get(key, 0) >= strictness or self.emit.find((key, strictness)):
            return False
        if self.is_outermost:
            self.table.checked[key] = strictness
        else:
            self.emit.bind((key, strictness), i64(strictness))
        return True

    def require(self, needed: Requirement, about: str, location: Location | None) -> None:
        if self._is_new_check(needed[:3]):
            left, right = self.number(needed.left), self.number(needed.right)
            broken = self.code.binary("icmp ne" if needed.exact else "icmp sgt", left, right)
            self.fail_if(broken, about + needed.message + needed.ending, location, [left, right])

    def require_sane(self, shape: tuple[Size, ...], location: Location | None) -> None:
        """Multiplying as floats catches sizes whose product would wrap around."""
        dynamic = [extent for extent in shape if not isinstance(extent, int)]
        if not dynamic:
            return
        static = math.prod([extent or 1 for extent in shape if isinstance(extent, int)])
        if not self._is_new_check(frozenset(Counter(dynamic).items()), static):
            return
        code = self.code
        count = literal("double", static)
        for extent in dynamic:
            factor = code.intrinsic("umax", self.number(extent), i64(1))
            count = code.binary("fmul", count, code.cast("uitofp", factor, "double"))
        message = "a tensor has a negative extent, or more than 2^48 elements"
        self.fail_if(code.binary("fcmp ogt", count, MAX_ELEMENTS), message, location)

    def scalar_op(self, op: Op) -> bool:
        """Whether it takes any code."""
        if is_implicit(op.result):
            return False
        self.computes |= not all(value.element.kind == "int" for value in (*op.inputs, op.result))
        element = Elements([op], self.unit.options).at(op.result)
        self.define(op.result, self.emit.node(element).operand)
        return True

    def store(self, element: Value, tensor: Value, at: Sequence[Value]) -> None:
        elements = Elements((), self.unit.options)
        place = clamped_index([elements.at(i) for i in at], tensor.shape)
        offset = index.linearize(place, tensor.shape)
        self.emit.store(Store(elements.buffer(tensor), offset, elements.at(element)))

    def store_size(self, size: Size, place: Place) -> None:
        self.code.store(self.number(size), self.address(place))

    def read_argument(self, number: int, with_data: bool) -> None:
        code, function = self.code, self.table.function
        arg = function.body.args[number]
        if with_data and not arg.is_tensor:
            data = code.load("ptr", 1, self.address(field(Base.ARGUMENTS, number)))
            stored = code.load(memory_type(arg.element), 1, data)
            self.define(arg, code.cast("trunc", stored, register_type(arg.element)))
        for axis, extent in enumerate(arg.shape):
            if (symbol := symbol_of(extent, arg)) and symbol.axis == axis:
                continue
            given = code.load("i64", 1, self.address(field(Base.ARGUMENTS, number, axis)))
            what = f"dimension {axis} of argument {number} (%{arg.name})"
            message = f"{what} must be {_described(extent)}"
            wanted = self.number(extent)
            differs = code.binary("icmp ne", given, wanted)
            self.fail_if(differs, message + NOT_EQUAL, function.location, [given, wanted])
        self.require_sane(arg.shape, function.location)


def _described(extent: Size) -> str:
    atom = index.as_atom(extent)
    return (
        f"dimension {atom.axis} of %{atom.source.name}" if isinstance(atom, Symbol) else str(extent)
    )
