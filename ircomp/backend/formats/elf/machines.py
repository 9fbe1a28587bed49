"""What linking has to know of each architecture: its relocations, call stub and page size."""

from __future__ import annotations

import struct
from collections.abc import Callable

import numpy as np

from ircomp.ir import Array
from ircomp.records import record

RELOCATION = np.dtype([("offset", "<i8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])


@record()
class Patch:
    """A relocation that fills zero bits of a 32-bit word."""

    name: str
    #: The number to store, from the addresses of the target and of the word.
    value: Callable[[Array, Array], Array]
    #: How many bits that number may take, with its sign.
    bits: int
    #: Moves it to its bits of the word.
    encode: Callable[[Array], Array]


@record()
class Machine:
    """Relocation types are the numbers of the architecture's ELF supplement."""

    number: int
    #: The largest page that a kernel may use.
    page: int
    patches: dict[int, Patch]
    #: The patches that reach a function of another library through a stub.
    calls: tuple[int, ...]
    #: The patches whose target is a slot that holds the symbol's address.
    through_slot: tuple[int, ...]
    #: The types for a 64-bit address: that of a symbol, and that of a place in the library itself.
    pointer: int
    own_pointer: int
    #: A jump through a slot, and the offset, type and addend of each of its relocations.
    stub: bytes
    stub_relocations: tuple[tuple[int, int, int], ...]


def _distance(target: Array, place: Array) -> Array:
    distance: Array = target - place
    return distance


def _word(name: str) -> Patch:
    return Patch(name, _distance, 32, lambda distance: distance)


def _branch(name: str) -> Patch:
    return Patch(name, _distance, 28, lambda distance: (distance >> 2) & 0x3FFFFFF)


def _page(name: str) -> Patch:
    """``adrp`` counts in units of 4 KiB, and has the lowest two bits apart from the others."""
    return Patch(
        name,
        lambda target, place: (target >> 12) - (place >> 12),
        21,
        lambda pages: ((pages & 3) << 29) | (((pages >> 2) & 0x7FFFF) << 5),
    )


def _within_page(name: str, unit: int) -> Patch:
    """A load or a store counts its offset in units of its own size."""
    return Patch(name, lambda target, _: target & 0xFFF, 13, lambda offset: (offset // unit) << 10)


MACHINES = {
    "x86_64": Machine(
        number=62,
        page=4 << 10,
        patches={
            2: _word("R_X86_64_PC32"),
            4: _word("R_X86_64_PLT32"),
            9: _word("R_X86_64_GOTPCREL"),
            41: _word("R_X86_64_GOTPCRELX"),
            42: _word("R_X86_64_REX_GOTPCRELX"),
        },
        calls=(4,),
        through_slot=(9, 41, 42),
        pointer=1,
        own_pointer=8,
        stub=bytes.fromhex("ff25 00000000 cc cc"),  # jmp *slot(%rip); int3; int3
        stub_relocations=((2, 9, -4),),
    ),
    "aarch64": Machine(
        number=183,
        page=64 << 10,
        patches={
            261: _word("R_AARCH64_PREL32"),
            275: _page("R_AARCH64_ADR_PREL_PG_HI21"),
            277: _within_page("R_AARCH64_ADD_ABS_LO12_NC", 1),
            278: _within_page("R_AARCH64_LDST8_ABS_LO12_NC", 1),
            282: _branch("R_AARCH64_JUMP26"),
            283: _branch("R_AARCH64_CALL26"),
            284: _within_page("R_AARCH64_LDST16_ABS_LO12_NC", 2),
            285: _within_page("R_AARCH64_LDST32_ABS_LO12_NC", 4),
            286: _within_page("R_AARCH64_LDST64_ABS_LO12_NC", 8),
            299: _within_page("R_AARCH64_LDST128_ABS_LO12_NC", 16),
            311: _page("R_AARCH64_ADR_GOT_PAGE"),
            312: _within_page("R_AARCH64_LD64_GOT_LO12_NC", 8),
        },
        calls=(282, 283),
        through_slot=(311, 312),
        pointer=257,
        own_pointer=1027,
        # adrp x16, slot; ldr x17, [x16, :lo12:slot]; br x17
        stub=struct.pack("<3I", 0x90000010, 0xF9400211, 0xD61F0220),
        stub_relocations=((0, 311, 0), (4, 312, 0)),
    ),
}
