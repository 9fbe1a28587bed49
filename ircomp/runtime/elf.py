"""Reading 64-bit little-endian ELF, as far as linking and loading a library take."""

from __future__ import annotations

import struct
from mmap import mmap
from typing import NamedTuple

MAGIC = b"\x7fELF\x02\x01"
ET_DYN = 3
SECTION_HEADER = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")


class SectionHeader(NamedTuple):
    name_at: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class Symbol(NamedTuple):
    name: str
    #: The binding in the upper four bits, and the type in the lower.
    info: int
    visibility: int
    #: Zero if the symbol is undefined.
    section: int
    value: int
    size: int


class Elf:
    """A damaged image raises ``ValueError``, ``LookupError`` or ``struct.error``."""

    def __init__(self, image: bytes | mmap) -> None:
        if image[: len(MAGIC)] != MAGIC:
            raise ValueError("not ELF")
        self._image = image
        kind, self.machine, table, step, count, names = struct.unpack_from(
            "<16xHH20xQ10xHHH", image
        )
        self.is_shared = kind == ET_DYN
        self._headers_at = range(table, table + step * count, step)
        self.headers = [
            SectionHeader(*SECTION_HEADER.unpack_from(image, at)) for at in self._headers_at
        ]
        strings = self.headers[names].offset
        self.names = [self._string(strings + header.name_at) for header in self.headers]

    def _string(self, at: int) -> str:
        return self._image[at : self._image.find(b"\0", at)].decode(errors="replace")

    def read(self, header: SectionHeader) -> bytes:
        return self._image[header.offset : header.offset + header.size]

    def contents(self, name: str) -> bytes:
        return self.read(self.headers[self.names.index(name)])

    def symbols(self) -> list[Symbol]:
        if ".symtab" not in self.names:
            return []
        table = self.headers[self.names.index(".symtab")]
        strings = self.headers[table.link].offset
        return [
            Symbol(self._string(strings + name_at), *fields)
            for name_at, *fields in SYMBOL.iter_unpack(self.read(table))
        ]

    def with_section_at(self, name: str, offset: int, size: int) -> bytearray:
        """The image, saying that a section's contents are elsewhere in the file."""
        number = self.names.index(name)
        moved = self.headers[number]._replace(offset=offset, size=size)
        patched = bytearray(self._image)
        SECTION_HEADER.pack_into(patched, self._headers_at[number], *moved)
        return patched
