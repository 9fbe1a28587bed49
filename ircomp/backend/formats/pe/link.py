"""The sections of a DLL, from objects. Addresses count from the start of the loaded image.

Calls into other libraries go through stubs. Only those stubs' slots and the 64-bit pointers are
left for the loader.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ircomp.backend.formats.pe.objects import Coff
from ircomp.backend.formats.weights_file import round_up
from ircomp.errors import Error
from ircomp.runtime.pe import DESCRIPTION_SECTION

WEIGHTS_SECTION = ".weights"
PAGE = 4096
#: Where the image would like to be loaded.
BASE = 0x180000000
READ_ONLY, WRITABLE, EXECUTABLE = 0x40000040, 0xC0000040, 0x60000020
_DISCARDABLE, _REMOVED = 0x2000000, 0x800
_ADDR64, _ADDR32NB, _REL32 = 1, 3, 4
_DIR64 = 10
_STUB = bytes.fromhex("ff25 00000000 cc cc")  # jmp *slot(%rip); int3; int3
UNWIND_ENTRY = struct.Struct("<3I")
_IMPORT_ENTRY, _EXPORT_DIRECTORY = struct.Struct("<5I"), struct.Struct("<12x7I")

_SECTIONS = {
    WEIGHTS_SECTION: READ_ONLY,
    DESCRIPTION_SECTION: READ_ONLY,
    ".text": EXECUTABLE,
    ".rdata": READ_ONLY,
    ".pdata": READ_ONLY,
    ".data": WRITABLE,
    ".idata": WRITABLE,
    ".edata": READ_ONLY,
    ".reloc": READ_ONLY | _DISCARDABLE,
}
_MERGED = {".xdata": ".rdata", ".bss": ".data"}


@dataclass(eq=False, slots=True)
class Section:
    flags: int
    contents: bytearray = field(default_factory=bytearray)
    #: How many bytes go to the file without being held here.
    streamed: int = 0
    address: int = 0

    @property
    def size(self) -> int:
        return len(self.contents) + self.streamed

    def append(self, data: bytes, alignment: int = 1) -> Place:
        start = round_up(len(self.contents), alignment)
        self.contents += bytes(start - len(self.contents)) + data
        return Place(self, start)


class Place(NamedTuple):
    section: Section
    offset: int

    @property
    def address(self) -> int:
        return self.section.address + self.offset

    def after(self, distance: int) -> Place:
        return Place(self.section, self.offset + distance)

    def write(self, data: bytes) -> None:
        self.section.contents[self.offset : self.offset + len(data)] = data

    def add(self, form: str, number: int) -> None:
        (old,) = struct.unpack_from(form, self.section.contents, self.offset)
        self.write(struct.pack(form, old + number))


class Image:
    """``library_of`` names the DLL that has a function."""

    def __init__(self, objects: Iterable[bytes], library_of: Callable[[str], str]) -> None:
        self.sections = {name: Section(flags) for name, flags in _SECTIONS.items()}
        #: Those that other objects can see, and the others.
        self.symbols: dict[str, Place] = {}
        self.local_symbols: dict[str, Place] = {}
        #: The place to change, the type, and the target or its name.
        self._relocations: list[tuple[Place, int, Place | str]] = []
        #: By library and function, the slot for its address.
        self.slots: dict[str, dict[str, Place]] = defaultdict(dict)
        for code in objects:
            self._add(Coff(code))
        self._add_imports(library_of)

    def _add(self, coff: Coff) -> None:
        starts: dict[int, Place] = {}
        for number, (name, header) in enumerate(zip(coff.names, coff.headers), 1):
            if header.flags & (_DISCARDABLE | _REMOVED):
                continue
            section = self.sections.get(_MERGED.get(name, name))
            if section is None:
                raise Error(f"cannot link the section {name}")
            alignment = 1 << max((header.flags >> 20 & 15) - 1, 0)
            contents = b"" if name == WEIGHTS_SECTION else coff.contents(header)
            starts[number] = section.append(contents, alignment)
        # Objects name equal constants alike, and each keeps to its own copy.
        targets: dict[int, Place | str] = {}
        for number, symbol in coff.symbols().items():
            targets[number] = symbol.name
            if symbol.section in starts:
                targets[number] = place = starts[symbol.section].after(symbol.value)
                (self.symbols if symbol.is_external else self.local_symbols)[symbol.name] = place
        for number, start in starts.items():
            for offset, index, kind in coff.relocations(coff.headers[number - 1]):
                self._relocations.append((start.after(offset), kind, targets[index]))

    def _refer(self, place: Place, target: Place) -> None:
        self._relocations.append((place, _ADDR32NB, target))

    def _add_imports(self, library_of: Callable[[str], str]) -> None:
        used = {target for _, _, target in self._relocations if isinstance(target, str)}
        by_library = defaultdict(list)
        for name in sorted(used - self.symbols.keys()):
            if not name.isidentifier():
                raise Error(f"cannot link {name}, which no object defines")
            by_library[library_of(name)].append(name)
        tables = self.sections[".idata"]
        directory = tables.append(bytes(_IMPORT_ENTRY.size * (len(by_library) + 1)))
        for row, (library, names) in enumerate(by_library.items()):
            # Both list the names at first. The loader puts addresses into the second.
            wanted, slots = (tables.append(bytes(8 * (len(names) + 1)), 8) for _ in range(2))
            entry = directory.after(_IMPORT_ENTRY.size * row)
            self._refer(entry, wanted)
            self._refer(entry.after(12), tables.append(library.encode() + b"\0"))
            self._refer(entry.after(16), slots)
            for number, name in enumerate(names):
                hint_and_name = tables.append(b"\0\0" + name.encode() + b"\0", 2)
                self.slots[library][name] = slot = slots.after(8 * number)
                self._refer(wanted.after(8 * number), hint_and_name)
                self._refer(slot, hint_and_name)
                self.symbols[name] = stub = self.sections[".text"].append(_STUB, 8)
                self._relocations.append((stub.after(2), _REL32, slot))

    def export(self, library: str, names: Iterable[str]) -> None:
        """The loader searches them by bisection."""
        names = sorted(names)
        tables = self.sections[".edata"]
        count = len(names)
        first_ordinal = 1
        directory = tables.append(_EXPORT_DIRECTORY.pack(0, first_ordinal, count, count, 0, 0, 0))
        addresses, strings = (tables.append(bytes(4 * count)) for _ in range(2))
        ordinals = tables.append(struct.pack(f"<{count}H", *range(count)))
        own_name = tables.append(library.encode(errors="replace") + b"\0")
        for offset, target in [(12, own_name), (28, addresses), (32, strings), (36, ordinals)]:
            self._refer(directory.after(offset), target)
        for number, name in enumerate(names):
            self._refer(addresses.after(4 * number), self.symbols[name])
            self._refer(strings.after(4 * number), tables.append(name.encode() + b"\0"))

    @property
    def pointers(self) -> list[Place]:
        """They are right for an image at ``BASE``."""
        return [place for place, kind, _ in self._relocations if kind == _ADDR64]

    @property
    def size(self) -> int:
        last = self.sections[".reloc"]
        return round_up(last.address + last.size, PAGE)

    def place(self, weights_size: int) -> None:
        """Give each section its address, and patch all that refers to one."""
        self.sections[WEIGHTS_SECTION].streamed = weights_size
        address = PAGE
        for section in self.sections.values():
            section.address = address
            address = round_up(address + section.size, PAGE)
        for place, kind, target in self._relocations:
            address = (self.symbols[target] if isinstance(target, str) else target).address
            if kind == _ADDR64:
                place.add("<q", BASE + address)
            elif kind == _ADDR32NB:
                place.add("<i", address)
            elif kind == _REL32:
                place.add("<i", address - place.after(4).address)
            else:
                raise Error(f"cannot link: relocation type {kind} is not supported")
        unwinding = self.sections[".pdata"]
        entries = sorted(UNWIND_ENTRY.iter_unpack(unwinding.contents))
        unwinding.contents = bytearray().join(UNWIND_ENTRY.pack(*entry) for entry in entries)
        self._list_pointers()

    def _list_pointers(self) -> None:
        by_page = defaultdict(list)
        for address in sorted(place.address for place in self.pointers):
            by_page[address - address % PAGE].append(_DIR64 << 12 | address % PAGE)
        for page, entries in by_page.items():
            entries += [0] * (len(entries) % 2)
            block = struct.pack(f"<II{len(entries)}H", page, 8 + 2 * len(entries), *entries)
            self.sections[".reloc"].append(block)
