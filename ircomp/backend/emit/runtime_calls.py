"""How generated code calls the runtime, and returns a status. ``generated.py`` lists the calls."""

from __future__ import annotations

from enum import Enum

from ircomp.backend.llvm.code import Code, Operand, literal
from ircomp.backend.runtime.records import OUT_OF_MEMORY

CONTEXT = Operand("ptr", "%context")
#: Those of a public function, as ``rt.enter`` calls it.
PARAMETERS = f"{CONTEXT}, ptr %arguments, ptr %results"


class Room(Enum):
    """How a new tensor gets its memory. The values name functions of the runtime."""

    THERE_ALREADY = ""
    RESERVED = "rt.reserve"
    EXTENDED = "rt.extend"


def return_if_failed(code: Code, status: Operand) -> None:
    code.return_if(code.binary("icmp ne", status, 0), status)


def return_if_out_of_memory(code: Code, condition: Operand) -> None:
    code.return_if(condition, literal("i32", OUT_OF_MEMORY))


def make_room(code: Code, room: Room, buffer: Operand, size: Operand) -> None:
    """Give a buffer at least ``size`` bytes, or return."""
    has_room = code.call("i1", 1, room.value, buffer, size)
    return_if_out_of_memory(code, code.binary("xor", has_room, 1))


def note_sizes(code: Code, left: Operand, right: Operand, must_be_equal: bool) -> None:
    """The failure's message will say that ``left`` is not ``right``, or else that it is more."""
    relation = Operand("ptr", "@rt.not_equal" if must_be_equal else "@rt.not_at_most")
    code.call("void", 1, "rt.note_sizes", CONTEXT, relation, left, right)
