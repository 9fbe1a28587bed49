"""A function is a table of steps, so its code does not grow with the number of a model's layers.

A step is a small LLVM function that is told where its inputs are, and so serves every layer that
does the same to other tensors. The table lies among the weights. Each of its rows is a step's
number, how many inputs it has, and their places. Scalars pass from step to step through a frame.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from ircomp.analysis.overwrites import storage
from ircomp.backend.emit.runtime_calls import (
    CONTEXT,
    Room,
    make_room,
    return_if_failed,
)
from ircomp.backend.emit.statements import SLOT, Need
from ircomp.backend.emit.unit import Unit
from ircomp.backend.llvm.code import Code, Operand, i64, literal
from ircomp.backend.weights import BASE_BITS, stored_bytes
from ircomp.ir import Function, Leaf, Symbol, Value
from ircomp.ir.data import Data
from ircomp.loops.nodes import Failure, Prepared
from ircomp.ops.scalar import Constant, data_of
from ircomp.plan.blocking import THREADS
from ircomp.plan.memory import CALLERS_MEMORY, element_bits, result_held_in
from ircomp.runtime.description import MAX_INTERFACE_RANK

INPUTS = Operand("ptr", "%inputs")
STEP_PARAMETERS = f"{CONTEXT}, {INPUTS}"


class Base(IntEnum):
    #: The offset is itself what is meant.
    NUMBER = 0
    WEIGHTS = 1
    BUFFERS = 2
    STATE = 3
    COUNTERS = 4
    ARGUMENTS = 5
    RESULTS = 6
    FRAME = 7


class Place(NamedTuple):
    base: Base
    offset: int


def record(buffer: int) -> Place:
    """It starts with the address of the buffer's memory."""
    return Place(Base.BUFFERS, SLOT * buffer)


def field(tensors: Base, number: int, axis: int = -1) -> Place:
    """The data pointer of an argument or a result, or one of its sizes."""
    return Place(tensors, 8 * (number * (1 + MAX_INTERFACE_RANK) + 1 + axis))


class Table:
    """The steps of one function, and the places of its values."""

    def __init__(self, unit: Unit, function: Function, buffers: Mapping[Value, int]) -> None:
        self.unit = unit
        self.function = function
        self.buffers = buffers
        self.rows: list[tuple[str, Sequence[Place]]] = []
        #: The sizes that earlier steps have checked.
        self.checked: dict[object, int] = {}
        self._slots: dict[object, int] = {}
        self._arguments = {arg: number for number, arg in enumerate(function.body.args)}
        results = reversed(list(enumerate(function.body.results)))
        #: For each tensor that is returned, the first result that it is.
        self.returned = {storage(value): number for number, value in results}

    def slot(self, key: object) -> Place:
        return Place(Base.FRAME, SLOT * self._slots.setdefault(key, len(self._slots)))

    def weight(self, data: Data, bits: int) -> Place:
        """``data`` becomes part of the library."""
        generated = self.unit.generated
        offset = generated.weights.add(data, bits, generated.options.shares_weights)
        generated.constants[self.function.name][offset] = stored_bytes(data, bits)
        return Place(Base.WEIGHTS, offset)

    def place(self, item: Place | Need) -> Place:
        """Where a scalar or a size is, or a constant's data, or another tensor's address."""
        if isinstance(item, Place):
            return item
        if isinstance(item, Failure):
            return Place(Base.NUMBER, self.unit.status(item))
        if isinstance(item, Symbol) and item.axis is None:
            return self.slot(item.source)
        if isinstance(item, Symbol) and item.axis is not None and item.source in self._arguments:
            return field(Base.ARGUMENTS, self._arguments[item.source], item.axis)
        if isinstance(item, Leaf) or not item.is_tensor:
            return self.slot(item)
        if isinstance(item, Prepared):
            data = data_of(storage(item.source))
            assert data is not None
            return self.weight(item.prepare(data), 8 * item.element.bytes)
        tensor = storage(item)
        if isinstance(tensor.kind, Constant):
            return self.weight(tensor.kind.source, element_bits(tensor))
        if tensor in self._arguments:
            return field(Base.ARGUMENTS, self._arguments[tensor])
        if self.buffers[tensor] == CALLERS_MEMORY:
            return field(Base.RESULTS, self.returned[tensor])
        if self.buffers[tensor] < 0:
            return field(Base.RESULTS, result_held_in(self.buffers[tensor]))
        return record(self.buffers[tensor])

    def open_frame(self, code: Code, buffer: int, known: Mapping[Leaf, Operand]) -> Operand:
        """The frame may be too large for the stack, so it is one more buffer."""
        known = {THREADS: code.call("i64", 1, "rt.threads", CONTEXT), **known}
        places = list(map(self.slot, known))
        generated = self.unit.generated
        generated.buffers = max(generated.buffers, buffer + 1)
        own = code.offset(code.call("ptr", 1, "rt.buffers", CONTEXT), "i8", record(buffer).offset)
        make_room(code, Room.RESERVED, own, i64(SLOT * len(self._slots)))
        frame = code.load("ptr", 1, own)
        for place, number in zip(places, known.values()):
            code.store(number, code.offset(frame, "i8", place.offset))
        return frame

    def run(self, code: Code, frame: Operand) -> None:
        """Emit the loop that calls each step in turn, and returns if one fails."""
        steps = {name: number for number, name in enumerate(dict.fromkeys(x for x, _ in self.rows))}
        words: list[int] = []
        for name, places in self.rows:
            words += [steps[name], len(places)]
            words += [offset << BASE_BITS | base for base, offset in places]
        weights = code.call("ptr", 1, "rt.weights")
        bases = self._bases(code, weights, frame)
        inputs = code.local("ptr", count=max((len(places) for _, places in self.rows), default=1))
        cursor = code.local("ptr")
        start = self.unit.generated.weights.add_table(words)
        code.store(code.offset(weights, "i8", start), cursor)

        def next_word() -> Operand:
            here = code.load("ptr", 1, cursor)
            code.store(code.offset(here, "i64", 1), cursor)
            return code.load("i64", 1, here)

        with code.loop(i64(0), i64(len(self.rows))):
            step = next_word()
            with code.loop(i64(0), next_word()) as number:
                word = next_word()
                base = code.offset(bases, "ptr", code.binary("and", word, len(Base) - 1))
                offset = code.binary("ashr", word, BASE_BITS)
                address = code.offset(code.load("ptr", 1, base), "i8", offset)
                code.store(address, code.offset(inputs, "ptr", number))
            cases = " ".join(f"i64 {n}, label %step{n}" for n in steps.values())
            status = code.local("i32")
            code.store(literal("i32", 0), status)
            code.line(f"switch {step}, label %stepped [{cases}]")
            for name, n in steps.items():
                code.line(f"step{n}:")
                code.store(code.emit("i32", 1, f"call i32 @{name}({CONTEXT}, {inputs})"), status)
                code.line("br label %stepped")
            code.line("stepped:")
            return_if_failed(code, code.load("i32", 1, status))

    def _bases(self, code: Code, weights: Operand, frame: Operand) -> Operand:
        addresses = {
            Base.NUMBER: Operand("ptr", "null"),
            Base.WEIGHTS: weights,
            Base.BUFFERS: code.call("ptr", 1, "rt.buffers", CONTEXT),
            Base.STATE: code.call("ptr", 1, "rt.state", CONTEXT),
            Base.COUNTERS: code.call("ptr", 1, "rt.counters", CONTEXT),
            Base.ARGUMENTS: Operand("ptr", "%arguments"),
            Base.RESULTS: Operand("ptr", "%results"),
            Base.FRAME: frame,
        }
        bases = code.local("ptr", count=len(Base))
        for base, address in addresses.items():
            code.store(address, code.offset(bases, "ptr", int(base)))
        return bases
