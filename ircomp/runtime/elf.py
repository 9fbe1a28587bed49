"""The little of 64-bit little-endian ELF that writing and loading a library take."""

from __future__ import annotations

import struct
from mmap import mmap
from typing import NamedTuple

MAGIC = b"\x7fELF\x02\x01"
_EXTENT = struct.Struct("<QQ")


class Section(NamedTuple):
    offset: int
    size: int
    #: Where in the file the offset and the size are.
    extent_at: int


class Elf:
    """A damaged image raises ``ValueError``, ``LookupError`` or ``struct.error``."""

    def __init__(self, image: bytes | mmap) -> None:
        if image[: len(MAGIC)] != MAGIC:
            raise ValueError("not ELF")
        self._image = image
        kind, table, step, count, names = struct.unpack_from("<16xH22xQ10xHHH", image)
        self.is_shared = kind == 3
        headers = [
            (*struct.unpack_from("<I20xQQ24x", image, at), at + 24)
            for at in range(table, table + step * count, step)
        ]
        strings = headers[names][1]
        self.sections = {self._string(strings + name): Section(*rest) for name, *rest in headers}

    def _string(self, at: int) -> str:
        return self._image[at : self._image.find(b"\0", at)].decode(errors="replace")

    def contents(self, name: str) -> bytes:
        offset, size, _ = self.sections[name]
        return self._image[offset : offset + size]

    def undefined_symbols(self) -> list[str]:
        strings = self.sections[".strtab"].offset
        symbols = struct.iter_unpack("<I2xH16x", self.contents(".symtab"))
        return [self._string(strings + name) for name, section in symbols if name and not section]

    def with_section_at(self, name: str, offset: int, size: int) -> bytearray:
        """The image, saying that a section's contents are elsewhere in the file."""
        patched = bytearray(self._image)
        _EXTENT.pack_into(patched, self.sections[name].extent_at, offset, size)
        return patched
