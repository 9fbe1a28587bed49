"""Kernels as functions, and what their callers must pass them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from ircomp.analysis.uses import fingerprint
from ircomp.codegen.dispatch import Kernel, lower_dispatch
from ircomp.codegen.llvm import Code, Operand, register_type
from ircomp.codegen.unit import Unit
from ircomp.codegen.vectorize import Vectorizer
from ircomp.ir import Leaf, Op, Value
from ircomp.ops.control import Dispatch

#: The bytes of an entry in a closure, and of a buffer's record.
SLOT = 16


class Closure:
    """Collects what a kernel needs from its caller, in the order of first use."""

    def __init__(self, code: Code, unit: Unit) -> None:
        self.code, self.status = code, unit.status
        self.items: list[Leaf | Value] = []

    def _entry(self, item: Leaf | Value, scalar: str) -> Operand:
        self.items.append(item)
        place = self.code.offset(Operand("ptr", "%closure"), "i8", SLOT * (len(self.items) - 1))
        return self.code.load(scalar, 1, place)

    def symbol(self, leaf: Leaf) -> Operand:
        return self._entry(leaf, "i64")

    def value(self, value: Value) -> Operand:
        return self._entry(value, "ptr" if value.is_tensor else register_type(value.element))


class Launch(NamedTuple):
    kernel: Kernel
    function: str
    needs: list[Leaf | Value]


class Launcher:
    """A model repeats its layers, so a dispatch that differs only in its tensors is lowered once."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self._lowered: dict[Hashable, tuple[list[Value], list[Launch]]] = {}

    def _emit(self, kernel: Kernel) -> Launch:
        code = self.unit.code()
        needs = Closure(code, self.unit)
        emitter = Vectorizer(code, needs)
        emitter.bind(kernel.task, Operand("i64", "%task"))
        emitter.run(kernel.body)
        code.line(f"ret {code.load('i32', 1, emitter.status)}")
        name = self.unit.define("dispatch", "i32", "ptr %closure, i64 %task, ptr %scratch", code)
        return Launch(kernel, name, needs.items)

    def launches(self, op: Op, in_place: bool) -> list[Launch]:
        tensors = [value for value in (*op.captures, *op.results) if value.is_tensor]
        key = (
            fingerprint(Dispatch(), (), op.regions, {value: n for n, value in enumerate(tensors)}),
            tuple((value.type, self.unit.stored_bits(value)) for value in tensors),
            in_place,
            op if op.has_effect else None,  # Each assertion reports its own location.
        )
        if key not in self._lowered:
            kernels = lower_dispatch(op, in_place, self.unit)
            self._lowered[key] = tensors, [self._emit(kernel) for kernel in kernels]
        first, launches = self._lowered[key]
        own: dict[Leaf | Value, Leaf | Value] = dict(zip(first, tensors))
        return [x._replace(needs=[own.get(item, item) for item in x.needs]) for x in launches]
