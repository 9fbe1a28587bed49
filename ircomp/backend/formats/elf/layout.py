"""The sections of a shared library, their places in the file and in memory, and its headers."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field
from typing import BinaryIO

from ircomp.backend.formats.elf.machines import RELOCATION, Machine
from ircomp.backend.formats.weights_file import reserve, round_up
from ircomp.records import record
from ircomp.runtime.description import SECTION as DESCRIPTION_SECTION
from ircomp.runtime.elf import ET_DYN, MAGIC, SECTION_HEADER, SYMBOL, SectionHeader

SHT_PROGBITS, SHT_SYMTAB, SHT_STRTAB, SHT_RELA, SHT_HASH, SHT_DYNAMIC = 1, 2, 3, 4, 5, 6
SHT_NOBITS, SHT_DYNSYM = 8, 11
SHF_WRITE, SHF_ALLOC, SHF_EXECINSTR = 1, 2, 4
PT_LOAD, PT_DYNAMIC = 1, 2
PT_GNU_EH_FRAME, PT_GNU_STACK, PT_GNU_RELRO = 0x6474E550, 0x6474E551, 0x6474E552
PF_X, PF_W, PF_R = 1, 2, 4
DYNAMIC_ENTRY = struct.Struct("<qQ")

_FILE_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_PROGRAM_HEADER = struct.Struct("<IIQQQQQQ")
_VERSION = 1
#: The weights are the first section, behind the room for the headers.
WEIGHTS_SECTION, WEIGHTS_OFFSET = ".ircomp.weights", 1024


@dataclass(eq=False, slots=True)
class Section:
    name: str
    type: int = SHT_PROGBITS
    entry_size: int = 0
    #: The name of the table that its entries refer to.
    link: str = ""
    #: In a table of symbols, how many are local.
    info: int = 0
    alignment: int = 8
    contents: bytearray = field(default_factory=bytearray)
    #: How many bytes go to the file without being held here.
    streamed: int = 0
    number: int = 0
    flags: int = 0
    offset: int = 0
    address: int = 0

    @property
    def size(self) -> int:
        return len(self.contents) + self.streamed

    def append(self, data: bytes, alignment: int = 1) -> int:
        """Where in the section the data starts."""
        self.alignment = max(self.alignment, alignment)
        start = round_up(len(self.contents), alignment)
        self.contents += bytes(start - len(self.contents)) + data
        return start

    def append_string(self, text: str) -> int:
        start = len(self.contents)
        self.contents += text.encode() + b"\0"
        return start


@record()
class _Segment:
    permissions: int
    sections: list[Section]
    #: Whether the loader makes it read-only when it has filled in the pointers.
    is_relro: bool = False


def _segments() -> list[_Segment]:
    # Code reaches its data by 32-bit offsets, so the weights must not come between them.
    constants = [
        Section(WEIGHTS_SECTION),
        Section(DESCRIPTION_SECTION),
        Section(".hash", SHT_HASH, 4, link=".dynsym"),
        Section(".dynsym", SHT_DYNSYM, SYMBOL.size, link=".dynstr"),
        Section(".dynstr", SHT_STRTAB),
        Section(".rela.dyn", SHT_RELA, RELOCATION.itemsize, link=".dynsym"),
        Section(".eh_frame_hdr"),
        Section(".eh_frame"),
        Section(".rodata"),
    ]
    pointers = [
        Section(".data.rel.ro"),
        Section(".dynamic", SHT_DYNAMIC, DYNAMIC_ENTRY.size, link=".dynstr"),
        Section(".got"),
    ]
    return [
        _Segment(PF_R, constants),
        _Segment(PF_R | PF_X, [Section(".text")]),
        _Segment(PF_R | PF_W, pointers, is_relro=True),
        _Segment(PF_R | PF_W, [Section(".data")]),
    ]


class Layout:
    """Every library has the same sections, of which some may be empty."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._segments = _segments()
        self._unloaded = [
            Section(".symtab", SHT_SYMTAB, SYMBOL.size, link=".strtab"),
            Section(".strtab", SHT_STRTAB),
            Section(".shstrtab", SHT_STRTAB),
        ]
        self.sections = [Section("", type=0, alignment=0)]
        for segment in self._segments:
            for section in segment.sections:
                section.flags = SHF_ALLOC
                section.flags |= SHF_WRITE if segment.permissions & PF_W else 0
                section.flags |= SHF_EXECINSTR if segment.permissions & PF_X else 0
            self.sections += segment.sections
        self.sections += self._unloaded
        for number, section in enumerate(self.sections):
            section.number = number
        self._named = {section.name: section for section in self.sections}

    def __getitem__(self, name: str) -> Section:
        return self._named[name]

    def place(self) -> None:
        """Give each loaded section its offset and its address. Its size must not change after."""
        offset = WEIGHTS_OFFSET
        for number, segment in enumerate(self._segments):
            for section in segment.sections:
                section.offset = round_up(offset, section.alignment)
                # Segments share pages of the file. In memory, each is moved on to pages of its own.
                section.address = section.offset + number * self._machine.page
                offset = section.offset + section.size

    def write(self, file: BinaryIO) -> None:
        """All but the streamed bytes. The section table is last, so a file that has been cut short
        is seen to be damaged."""
        names = self[".shstrtab"]
        names_at = [names.append_string(section.name) for section in self.sections]
        last = self._segments[-1].sections[-1]
        end = last.offset + last.size
        for section in self._unloaded:
            section.offset = round_up(end, section.alignment)
            end = section.offset + section.size
        table_at = round_up(end, 8)

        reserve(file, table_at + SECTION_HEADER.size * len(self.sections))
        program_headers = self._program_headers()
        file.seek(0)
        file.write(self._file_header(len(program_headers), table_at) + b"".join(program_headers))
        for section in self.sections:
            file.seek(section.offset)
            file.write(section.contents)
        file.seek(table_at)
        file.write(b"".join(map(self._section_header, self.sections, names_at)))

    def _file_header(self, program_headers: int, table_at: int) -> bytes:
        entry_point = flags = 0
        return _FILE_HEADER.pack(
            *(MAGIC + bytes([_VERSION]), ET_DYN, self._machine.number, _VERSION, entry_point),
            *(_FILE_HEADER.size, table_at, flags, _FILE_HEADER.size),
            *(_PROGRAM_HEADER.size, program_headers),
            *(SECTION_HEADER.size, len(self.sections), self[".shstrtab"].number),
        )

    def _section_header(self, section: Section, name_at: int) -> bytes:
        header = SectionHeader(
            name_at,
            section.type,
            section.flags,
            section.address,
            section.offset,
            section.size,
            self[section.link].number,
            section.info,
            section.alignment,
            section.entry_size,
        )
        return SECTION_HEADER.pack(*header)

    def _program_headers(self) -> list[bytes]:
        page = self._machine.page
        loads, others = [], []
        for segment in self._segments:
            # The first segment maps the headers too.
            first = self.sections[0] if segment is self._segments[0] else segment.sections[0]
            last = segment.sections[-1]
            size = in_memory = last.offset + last.size - first.offset
            if segment.is_relro:  # The loader protects only whole pages.
                in_memory = round_up(first.address + size, page) - first.address
                others.append(_program_header(PT_GNU_RELRO, PF_R, first, size, in_memory, 1))
            if size:
                loads.append(
                    _program_header(PT_LOAD, segment.permissions, first, size, in_memory, page)
                )
        for kind, permissions, section in [
            (PT_DYNAMIC, PF_R | PF_W, self[".dynamic"]),
            (PT_GNU_EH_FRAME, PF_R, self[".eh_frame_hdr"]),
            (PT_GNU_STACK, PF_R | PF_W, self.sections[0]),
        ]:
            others.append(
                _program_header(kind, permissions, section, section.size, section.size, 8)
            )
        return loads + others


def _program_header(
    kind: int, permissions: int, first: Section, in_file: int, in_memory: int, alignment: int
) -> bytes:
    return _PROGRAM_HEADER.pack(
        kind, permissions, first.offset, first.address, first.address, in_file, in_memory, alignment
    )
