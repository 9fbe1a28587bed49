"""Object files with their weights, and shared libraries that are linked from such objects.

The linker knows what LLVM emits for position-independent code in the small code model, and refuses
anything else. It joins the objects' sections, sends calls into other libraries through stubs, and
patches the code. Only 64-bit pointers are left for the loader.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ircomp.backend.formats.archive import weights_place
from ircomp.backend.formats.elf.layout import (
    SHF_ALLOC,
    SHF_WRITE,
    SHT_NOBITS,
    SHT_RELA,
    WEIGHTS_OFFSET,
    WEIGHTS_SECTION,
    Layout,
    Section,
)
from ircomp.backend.formats.elf.machines import MACHINES, RELOCATION, Machine
from ircomp.backend.formats.elf.tables import fill_dynamic, fill_symbols, fill_unwind_index
from ircomp.backend.formats.weights_file import open_library, write_weights
from ircomp.backend.weights import Weights
from ircomp.errors import Error
from ircomp.ir import Array
from ircomp.runtime.description import SECTION as DESCRIPTION_SECTION
from ircomp.runtime.elf import Elf, Symbol

STB_LOCAL = 0
STT_OBJECT, STT_FUNC = 1, 2
STV_DEFAULT = 0

#: Where an object's section goes, by the first of these that its name starts with.
_DESTINATIONS = {
    ".text": ".text",
    ".rodata": ".rodata",
    ".data.rel.ro": ".data.rel.ro",
    ".data": ".data",
    ".bss": ".data",
    ".eh_frame": ".eh_frame",
    DESCRIPTION_SECTION: DESCRIPTION_SECTION,
    WEIGHTS_SECTION: WEIGHTS_SECTION,
}


def with_weights(code: bytes, weights: Weights) -> bytes:
    """The object, with its section of weights pointed at what is to follow it."""
    return bytes(Elf(code).with_section_at(WEIGHTS_SECTION, *weights_place(code, weights)))


def write_shared(objects: Iterable[bytes], weights: Weights, arch: str, path: Path) -> None:
    """Link the objects, with the weights in place of their section for them. The library exports
    the globals of default visibility, and takes from libc and libm what no object defines.

    The weights come first, so the objects may still be in the making while those are written.
    """
    try:
        with open_library(path) as file:
            write_weights(weights, file, WEIGHTS_OFFSET)
            linked(objects, arch, max(weights.size, 1)).write(file)
            file.truncate()
    except Error:
        path.unlink()
        raise


def imports_of(objects: Iterable[bytes]) -> list[str]:
    symbols = [symbol for code in objects for symbol in Elf(code).symbols()]
    known = {"", "_GLOBAL_OFFSET_TABLE_", *(symbol.name for symbol in symbols if symbol.section)}
    return list(dict.fromkeys(symbol.name for symbol in symbols if symbol.name not in known))


def linked(objects: Iterable[bytes], arch: str, weights_size: int) -> Layout:
    linker = _Linker(MACHINES[arch])
    for code in objects:
        linker.add(Elf(code))
    return linker.link(weights_size)


def _is_local(symbol: Symbol) -> bool:
    return symbol.info >> 4 == STB_LOCAL


def _is_exported(symbol: Symbol) -> bool:
    return bool(symbol.section) and not _is_local(symbol) and symbol.visibility == STV_DEFAULT


class _Linker:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._layout = Layout(machine)
        #: Those of all objects. A value is an offset in a section of the layout.
        self._symbols: list[Symbol] = []
        self._globals: dict[str, int] = {}
        #: By the section that they change. They refer to ``_symbols``.
        self._relocations: dict[Section, list[Array]] = defaultdict(list)

    def add(self, elf: Elf) -> None:
        if elf.machine != self._machine.number:
            raise Error("cannot link objects of different architectures")
        places = self._add_sections(elf)
        numbers = np.array([self._add_symbol(symbol, places) for symbol in elf.symbols()])
        for header in elf.headers:
            if header.type == SHT_RELA and header.info in places:
                section, start = places[header.info]
                relocations = np.frombuffer(bytearray(elf.read(header)), RELOCATION)
                relocations["offset"] += start
                relocations["symbol"] = numbers[relocations["symbol"]]
                self._relocations[section].append(relocations)

    def _add_sections(self, elf: Elf) -> dict[int, tuple[Section, int]]:
        """The section and the offset that each loaded section of the object gets, by its number."""
        places = {}
        for number, (name, header) in enumerate(zip(elf.names, elf.headers, strict=True)):
            if not header.flags & SHF_ALLOC:
                continue
            prefix = next(filter(name.startswith, _DESTINATIONS), None)
            if prefix is None:
                raise Error(f"cannot link the section {name}")
            section = self._layout[_DESTINATIONS[prefix]]
            if name == WEIGHTS_SECTION:
                data = b""
            elif header.type == SHT_NOBITS:
                data = bytes(header.size)
            else:
                data = elf.read(header)
            places[number] = section, section.append(data, max(header.alignment, 1))
        return places

    def _add_symbol(self, symbol: Symbol, places: dict[int, tuple[Section, int]]) -> int:
        """Its number, which all mentions of a global share."""
        name, info, visibility, home, value, size = symbol
        if home in places:
            section, start = places[home]
            symbol = Symbol(name, info, visibility, section.number, start + value, size)
        elif home and not _is_local(symbol):
            raise Error(f"cannot link {name}, which is defined in no loaded section")
        elif home:
            symbol = symbol._replace(section=0)
        fresh = len(self._symbols)
        number = fresh if _is_local(symbol) else self._globals.setdefault(name, fresh)
        if number == fresh:
            self._symbols.append(symbol)
        elif home:
            if self._symbols[number].section:
                raise Error(f"cannot link {name}, which two objects define")
            self._symbols[number] = symbol
        return number

    def link(self, weights_size: int) -> Layout:
        layout = self._layout
        layout[WEIGHTS_SECTION].streamed = weights_size
        layout[".eh_frame"].append(bytes(4))  # A record of length zero ends it.
        imports = self._imports()
        self._add_stubs(imports)
        self._add_slots()
        exports = [number for number, symbol in enumerate(self._symbols) if _is_exported(symbol)]
        public = imports + exports

        # The tables hold addresses, which follow from their sizes, so they are made twice.
        self._fill_loaded_tables(public)
        layout.place()
        self._patch()
        self._fill_loaded_tables(public)

        # What is hidden has become local. Labels of constant pools tell a profiler nothing.
        local = [
            Symbol(symbol.name, symbol.info & 0xF, *symbol[2:])
            for symbol in self._symbols
            if symbol.section and symbol.name and not symbol.name.startswith(".L")
            if not _is_exported(symbol)
        ]
        fill_symbols(layout, ".symtab", local, [self._symbols[number] for number in public])
        return layout

    def _joined(self, section: Section) -> Array:
        """All the relocations of a section, as one array that may be changed."""
        parts = self._relocations[section]
        if len(parts) != 1:
            parts[:] = [np.frombuffer(bytearray().join(part.data for part in parts), RELOCATION)]
        return parts[0]

    def _imports(self) -> list[int]:
        """The symbols that are used and not defined."""
        is_used = np.zeros(len(self._symbols), bool)
        for section in self._relocations:
            is_used[self._joined(section)["symbol"]] = True
        imports = [n for n in np.flatnonzero(is_used).tolist() if not self._symbols[n].section]
        for number in imports:
            symbol = self._symbols[number]
            # The loader would look in vain for a name that C cannot spell.
            if symbol.visibility != STV_DEFAULT or not symbol.name.isidentifier():
                raise Error(f"cannot link {symbol.name}, which no object defines")
        return imports

    def _add_stubs(self, imports: list[int]) -> None:
        text = self._layout[".text"]
        machine = self._machine
        relocations = self._joined(text)
        is_call = np.isin(relocations["type"], machine.calls)
        chosen = is_call & np.isin(relocations["symbol"], imports)
        for number, start in self._redirect(relocations, chosen, text, machine.stub, "plt"):
            rows = [(start + at, kind, number, add) for at, kind, add in machine.stub_relocations]
            self._relocations[text].append(np.array(rows, RELOCATION))

    def _add_slots(self) -> None:
        got = self._layout[".got"]
        machine = self._machine
        rows = []
        for section in self._relocations:
            relocations = self._joined(section)
            chosen = np.isin(relocations["type"], machine.through_slot)
            slots = self._redirect(relocations, chosen, got, bytes(8), "got")
            rows += [(start, machine.pointer, number, 0) for number, start in slots]
        self._relocations[got].append(np.array(rows, RELOCATION))

    def _redirect(
        self, relocations: Array, chosen: Array, section: Section, entry: bytes, suffix: str
    ) -> list[tuple[int, int]]:
        """Append an entry to the section for each symbol of the chosen relocations, and aim them
        at that instead. Returns each symbol's number with the offset of its entry."""
        numbers, positions = np.unique(relocations["symbol"][chosen], return_inverse=True)
        relocations["symbol"][chosen] = len(self._symbols) + positions
        kind = STT_FUNC if section.name == ".text" else STT_OBJECT
        entries = []
        for number in numbers.tolist():
            start = section.append(entry, 8)
            name = f"{self._symbols[number].name}@{suffix}"
            self._symbols.append(Symbol(name, kind, STV_DEFAULT, section.number, start, len(entry)))
            entries.append((number, start))
        return entries

    def _patch(self) -> None:
        sections = self._layout.sections
        addresses = np.array([sections[s.section].address + s.value for s in self._symbols])
        is_defined = np.array([bool(symbol.section) for symbol in self._symbols])
        for section in self._relocations:
            relocations = self._joined(section)
            # One word starts at every byte, since x86 aligns none.
            count = max(section.size - 3, 0)
            words = np.ndarray(count, "<u4", section.contents, strides=1)
            for kind in sorted(set(relocations["type"].tolist()) - {self._machine.pointer}):
                group = relocations[relocations["type"] == kind]
                patch = self._machine.patches.get(kind)
                if patch is None:
                    raise self._refusal(section, group, f"relocation type {kind} is not supported")
                targets = addresses[group["symbol"]] + group["addend"]
                values = patch.value(targets, section.address + group["offset"])
                limit = 1 << (patch.bits - 1)
                reaches = is_defined[group["symbol"]] & (-limit <= values) & (values < limit)
                if not reaches.all():
                    raise self._refusal(section, group[~reaches], f"{patch.name} cannot reach it")
                words[group["offset"]] |= patch.encode(values).astype(np.uint32)

    def _refusal(self, section: Section, relocations: Array, reason: str) -> Error:
        symbol = self._symbols[relocations["symbol"][0]]
        name = symbol.name or self._layout.sections[symbol.section].name
        return Error(f"cannot link the use of {name} in {section.name}: {reason}")

    def _fill_loaded_tables(self, public: list[int]) -> None:
        symbols = [self._symbols[number] for number in public]
        fill_dynamic(self._layout, symbols, self._pointers(public).tobytes())
        fill_unwind_index(self._layout)

    def _pointers(self, public: list[int]) -> Array:
        """The loader's relocations. What the library defines, no other library can replace."""
        machine = self._machine
        rows = []
        for section in self._relocations:
            relocations = self._joined(section)
            pointers = relocations[relocations["type"] == machine.pointer]
            if pointers.size and not section.flags & SHF_WRITE:
                raise self._refusal(section, pointers, "the loader cannot write its address there")
            for offset, _, number, addend in pointers.tolist():
                place = section.address + offset
                symbol = self._symbols[number]
                if symbol.section:
                    address = self._layout.sections[symbol.section].address + symbol.value
                    rows.append((place, machine.own_pointer, 0, address + addend))
                else:
                    rows.append((place, machine.pointer, 1 + public.index(number), addend))
        return np.array(rows, RELOCATION)
