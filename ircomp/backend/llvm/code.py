"""Writing LLVM IR as text, which is several times quicker than building it with ``llvmlite.ir``."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from ircomp.ir import F32, F64, Array, ScalarType, Value
from ircomp.targets import Target


class Operand(NamedTuple):
    """An LLVM value: a vector of ``lanes`` times ``scalar``, or with one lane a plain scalar."""

    scalar: str
    ref: str
    lanes: int = 1

    @property
    def type(self) -> str:
        return vector_type(self.scalar, self.lanes)

    def __str__(self) -> str:
        scalar, ref, lanes = self
        return f"{scalar} {ref}" if lanes == 1 else f"<{lanes} x {scalar}> {ref}"


def vector_type(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def register_type(type: ScalarType) -> str:
    """Narrow floats and complex numbers are held as integers of their bits."""
    if type is F32 or type is F64:
        return "float" if type is F32 else "double"
    return f"i{type.bits}" if type.kind == "int" else f"i{type.bytes * 8}"


def held_as(value: Value) -> str:
    return "ptr" if value.is_tensor else register_type(value.element)


def memory_type(type: ScalarType) -> str:
    return "i8" if type.bytes == 1 else register_type(type)


def _in_table(scalar: str) -> str:
    """A pointer takes eight bytes of a table, even where addresses are shorter."""
    return "i64" if scalar == "ptr" else scalar


@cache
def bits_of(scalar: str) -> int:
    return {"half": 16, "float": 32, "double": 64, "ptr": 64}.get(scalar) or int(scalar[1:])


def mangled(scalar: str, lanes: int) -> str:
    """A type as the names of overloaded intrinsics spell it."""
    name = {"float": "f32", "double": "f64", "half": "f16", "ptr": "p0"}.get(scalar, scalar)
    return name if lanes == 1 else f"v{lanes}{name}"


def literal(scalar: str, number: float, lanes: int = 1) -> Operand:
    if scalar in ("float", "double"):
        exact = float(np.float32(number)) if scalar == "float" else float(number)
        text = "0x" + struct.pack(">d", exact).hex().upper()
    else:
        half = 1 << (bits_of(scalar) - 1)
        text = str((int(number) + half) % (2 * half) - half)
    return Operand(scalar, text if lanes == 1 else f"splat ({scalar} {text})", lanes)


def constant(type: ScalarType, data: Array, lanes: int = 1) -> Operand:
    if type.kind == "int" or type is F32 or type is F64:
        return literal(register_type(type), data.item(), lanes)
    return literal(register_type(type), int.from_bytes(data.tobytes(), "little"), lanes)


@lru_cache(maxsize=1024)
def i64(number: int) -> Operand:
    return literal("i64", number)


class Code:
    """The body of one function. Instructions are appended to ``lines``, which may nest lists so
    that a place can be kept for instructions that are added later."""

    def __init__(self, target: Target, declarations: dict[str, str]) -> None:
        self.target, self.declarations = target, declarations
        self.entry: list[object] = []
        self.lines: list[object] = ["entry:", self.entry]
        self._all = self.lines
        self._numbers = itertools.count()

    def fresh(self, stem: str = "v") -> str:
        return f"{stem}{next(self._numbers)}"

    def line(self, text: str) -> None:
        self.lines.append(text)

    @property
    def is_empty(self) -> bool:
        return len(self._all) == 2

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        here, self.lines = self.lines, self.entry
        yield
        self.lines = here

    def emit(self, scalar: str, lanes: int, instruction: str) -> Operand:
        ref = f"%v{next(self._numbers)}"
        self.lines.append(f"{ref} = {instruction}")
        return Operand(scalar, ref, lanes)

    def binary(self, opcode: str, a: Operand, b: Operand | float) -> Operand:
        b = b if isinstance(b, Operand) else literal(a.scalar, b, a.lanes)
        scalar = "i1" if opcode[1:4] == "cmp" else a.scalar
        return self.emit(scalar, a.lanes, f"{opcode} {a}, {b.ref}")

    def cast(self, opcode: str, a: Operand, scalar: str, lanes: int = 0) -> Operand:
        lanes = lanes or a.lanes
        if (scalar, lanes) == (a.scalar, a.lanes):
            return a
        return self.emit(scalar, lanes, f"{opcode} {a} to {vector_type(scalar, lanes)}")

    def select(self, condition: Operand, a: Operand, b: Operand) -> Operand:
        return self.emit(a.scalar, a.lanes, f"select {condition}, {a}, {b}")

    def call(self, scalar: str, lanes: int, name: str, *args: Operand) -> Operand:
        """Call a function, declaring it unless the module defines it."""
        result = vector_type(scalar, lanes)
        parameters = ", ".join(arg.type for arg in args)
        self.declarations.setdefault(name, f"declare {result} @{name}({parameters})")
        instruction = f"call {result} @{name}({', '.join(map(str, args))})"
        if scalar == "void":
            self.line(instruction)
            return Operand(scalar, "")
        return self.emit(scalar, lanes, instruction)

    def intrinsic(self, name: str, *args: Operand) -> Operand:
        """``llvm.name`` overloaded on the type of its first operand, which it also returns."""
        scalar, _, lanes = args[0]
        return self.call(scalar, lanes, f"llvm.{name}.{mangled(scalar, lanes)}", *args)

    def opaque(self, a: Operand) -> Operand:
        """The same integer or pointer, or on x86 a vector, about which LLVM knows nothing."""
        if a.lanes == 1:
            return self.emit(a.scalar, 1, f'call {a.type} asm "", "=r,0"({a})')
        pure = "memory(none) nounwind willreturn"  # So it may be dropped, or leave a loop.
        return self.emit(a.scalar, a.lanes, f'call {a.type} asm "", "=x,0"({a}) {pure}')

    def shuffle(self, a: Operand, b: Operand | None, order: Sequence[int]) -> Operand:
        mask = f"<{len(order)} x i32> <{', '.join(f'i32 {lane}' for lane in order)}>"
        second = b or f"{a.type} poison"
        return self.emit(a.scalar, len(order), f"shufflevector {a}, {second}, {mask}")

    def lane(self, a: Operand, number: int) -> Operand:
        return a if a.lanes == 1 else self.emit(a.scalar, 1, f"extractelement {a}, i32 {number}")

    def lanes(self, a: Operand, first: int, count: int) -> Operand:
        order = range(first, first + count)
        return self.shuffle(a, None, order) if count > 1 else self.lane(a, first)

    def vector(self, parts: Sequence[Operand]) -> Operand:
        if len(parts) == 1:
            return parts[0]
        result = Operand(parts[0].scalar, "poison", len(parts))
        for number, part in enumerate(parts):
            instruction = f"insertelement {result}, {part}, i32 {number}"
            result = self.emit(part.scalar, len(parts), instruction)
        return result

    def splat(self, a: Operand, lanes: int) -> Operand:
        if a.lanes == lanes:
            return a
        if not a.ref.startswith("%"):
            return Operand(a.scalar, f"splat ({a})", lanes)
        type = vector_type(a.scalar, lanes)
        first = self.emit(a.scalar, lanes, f"insertelement {type} poison, {a}, i32 0")
        order = f"<{lanes} x i32> zeroinitializer"
        return self.emit(a.scalar, lanes, f"shufflevector {first}, {type} poison, {order}")

    # Memory

    def offset(self, pointer: Operand, scalar: str, count: Operand | int) -> Operand:
        if count == 0:
            return pointer
        # WebAssembly's loads and stores take a constant offset only if adding it cannot wrap.
        is_forward = isinstance(count, int) and count > 0 and self.target.arch == "wasm32"
        opcode = "getelementptr nuw" if is_forward else "getelementptr"
        count = count if isinstance(count, Operand) else i64(count)
        lanes = max(pointer.lanes, count.lanes)
        return self.emit("ptr", lanes, f"{opcode} {_in_table(scalar)}, {pointer}, {count}")

    def load(self, scalar: str, lanes: int, pointer: Operand) -> Operand:
        return self.emit(scalar, lanes, f"load {vector_type(scalar, lanes)}, {pointer}, align 1")

    def store(self, value: Operand, pointer: Operand) -> None:
        self.line(f"store {value}, {pointer}, align 1")

    def masked_load(self, scalar: str, pointer: Operand, mask: Operand) -> Operand:
        """A vector of pointers makes it a gather. Lanes that are masked off are zero."""
        name = "load" if pointer.lanes == 1 else "gather"
        lanes = mask.lanes
        name = f"llvm.masked.{name}.{mangled(scalar, lanes)}.{mangled('ptr', pointer.lanes)}"
        return self.call(scalar, lanes, name, pointer, mask, literal(scalar, 0, lanes))

    def masked_store(self, value: Operand, pointer: Operand, mask: Operand) -> None:
        types = f"{mangled(value.scalar, value.lanes)}.{mangled('ptr', pointer.lanes)}"
        name = f"llvm.masked.{'store' if pointer.lanes == 1 else 'scatter'}.{types}"
        self.call("void", 1, name, value, pointer, mask)

    def prefetch(self, pointer: Operand, level: int) -> None:
        hints = (literal("i32", number) for number in (0, 4 - level, 1))
        self.call("void", 1, "llvm.prefetch.p0", pointer, *hints)

    def local(self, scalar: str, lanes: int = 1, count: int = 1) -> Operand:
        """Stack memory, which LLVM turns into registers where it can."""
        ref = f"%{self.fresh()}"
        element = vector_type(_in_table(scalar) if count > 1 else scalar, lanes)
        self.entry.append(f"{ref} = alloca [{count} x {element}]")
        return Operand("ptr", ref)

    # Control

    def start(self, label: str) -> None:
        """End the current block by falling into a new one."""
        self.line(f"br label %{label}\n{label}:")

    @contextmanager
    def when(self, condition: Operand) -> Iterator[None]:
        then, end = self.fresh("then"), self.fresh("end")
        self.line(f"br {condition}, label %{then}, label %{end}\n{then}:")
        yield
        self.start(end)

    def return_if(self, condition: Operand, value: Operand) -> None:
        leave, stay = self.fresh("leave"), self.fresh("stay")
        self.line(f"br {condition}, label %{leave}, label %{stay}\n{leave}:\nret {value}\n{stay}:")

    @contextmanager
    def loop(self, low: Operand, high: Operand, step: int = 1) -> Iterator[Operand]:
        """Count from ``low`` while below ``high``."""
        before, body, latch, end = (self.fresh(stem) for stem in ("before", "body", "latch", "end"))
        counter = Operand("i64", f"%{self.fresh('i')}")
        self.start(before)
        self.line(f"br {self.binary('icmp slt', low, high)}, label %{body}, label %{end}\n{body}:")
        self.line(f"{counter.ref} = phi i64 [{low.ref}, %{before}], [{counter.ref}.next, %{latch}]")
        yield counter
        self.start(latch)
        self.line(f"{counter.ref}.next = add nsw {counter}, {step}")
        more = self.binary("icmp slt", counter._replace(ref=f"{counter.ref}.next"), high)
        self.line(f"br {more}, label %{body}, label %{end}\n{end}:")

    def text(self) -> str:
        def joined(lines: list[object]) -> str:
            return "\n".join([joined(x) if isinstance(x, list) else str(x) for x in lines if x])

        return joined(self._all)
