"""Reading the COFF objects that LLVM emits for x86-64."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from ircomp.runtime.pe import FILE_HEADER, SECTION_HEADER, SectionHeader

_SYMBOL = struct.Struct("<8sIhHBB")
_RELOCATION = struct.Struct("<IIH")
_EXTERNAL = 2
_UNINITIALIZED, _MANY_RELOCATIONS = 0x80, 0x1000000


class Symbol(NamedTuple):
    name: str
    value: int
    #: From 1. Zero if the symbol is undefined.
    section: int
    is_external: bool


class Coff:
    def __init__(self, image: bytes) -> None:
        self._image = image
        _, count, _, self._symbols_at, self._symbol_count, _, _ = FILE_HEADER.unpack_from(image)
        self._strings_at = self._symbols_at + _SYMBOL.size * self._symbol_count
        self.headers = [
            SectionHeader(*SECTION_HEADER.unpack_from(image, self._header_at(number)))
            for number in range(count)
        ]
        self.names = [self._section_name(header.name) for header in self.headers]

    def _header_at(self, number: int) -> int:
        return FILE_HEADER.size + SECTION_HEADER.size * number

    def _string(self, offset: int) -> str:
        start = self._strings_at + offset
        return self._image[start : self._image.index(0, start)].decode()

    def _section_name(self, field: bytes) -> str:
        name = field.rstrip(b"\0").decode()
        return self._string(int(name[1:])) if name.startswith("/") else name

    def contents(self, header: SectionHeader) -> bytes:
        if header.flags & _UNINITIALIZED:
            return bytes(header.size)
        return self._image[header.offset : header.offset + header.size]

    def symbols(self) -> dict[int, Symbol]:
        """By their numbers, which also count the auxiliary records behind some of them."""
        found = {}
        number = 0
        while number < self._symbol_count:
            at = self._symbols_at + _SYMBOL.size * number
            field, value, section, _, kind, auxiliaries = _SYMBOL.unpack_from(self._image, at)
            is_short, offset = struct.unpack("<II", field)
            name = field.rstrip(b"\0").decode() if is_short else self._string(offset)
            found[number] = Symbol(name, value, section, kind == _EXTERNAL)
            number += 1 + auxiliaries
        return found

    def relocations(self, header: SectionHeader) -> Iterator[tuple[int, int, int]]:
        """Each one's offset, symbol and type. Its addend is in the place that it changes."""
        start, count = header.relocations_at, header.relocation_count
        if header.flags & _MANY_RELOCATIONS:  # The first one counts them all.
            count = _RELOCATION.unpack_from(self._image, start)[0] - 1
            start += _RELOCATION.size
        return _RELOCATION.iter_unpack(self._image[start : start + _RELOCATION.size * count])

    def with_section_at(self, name: str, offset: int, size: int) -> bytes:
        """The image, saying that a section's contents are elsewhere in the file."""
        number = self.names.index(name)
        patched = bytearray(self._image)
        moved = self.headers[number]._replace(offset=offset, size=size)
        SECTION_HEADER.pack_into(patched, self._header_at(number), *moved)
        return bytes(patched)
