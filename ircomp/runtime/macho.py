"""Reading macOS's format, as far as linking and loading a library take."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from mmap import mmap
from typing import NamedTuple

MAGIC = b"\xcf\xfa\xed\xfe"
DESCRIPTION_SECTION = "__ircomp"
LC_SYMTAB, LC_SEGMENT_64 = 0x2, 0x19
#: A segment's address, its size there, its offset and its size in the file, 24 bytes into it.
SEGMENT_PLACE = struct.Struct("<24x4Q")
_MH_DYLIB = 6
_HEADER_BYTES, _SEGMENT_BYTES, _SECTION_BYTES = 32, 72, 80


class Section(NamedTuple):
    name: str
    address: int
    size: int
    offset: int
    header_at: int


def commands(image: bytes | mmap, wanted: int) -> Iterator[int]:
    """Where each load command of one type starts."""
    at = _HEADER_BYTES
    for _ in range(struct.unpack_from("<I", image, 16)[0]):
        kind, size = struct.unpack_from("<II", image, at)
        if size < 8:
            raise ValueError("damaged")
        if kind == wanted:
            yield at
        at += size


def sections(image: bytes | mmap) -> Iterator[Section]:
    for segment in commands(image, LC_SEGMENT_64):
        for number in range(struct.unpack_from("<I", image, segment + 64)[0]):
            at = segment + _SEGMENT_BYTES + number * _SECTION_BYTES
            name, address, size, offset = struct.unpack_from("<16s16xQQI", image, at)
            yield Section(name.rstrip(b"\0").decode(), address, size, offset, at)


def is_shared(image: mmap) -> bool:
    return bool(struct.unpack_from("<I", image, 12)[0] == _MH_DYLIB)


def description_in(image: mmap) -> bytes:
    """A damaged image raises ``ValueError``, ``LookupError`` or ``struct.error``."""
    for segment in commands(image, LC_SEGMENT_64):
        if sum(SEGMENT_PLACE.unpack_from(image, segment)[2:]) > len(image):
            raise ValueError("cut short")
    (found,) = (x for x in sections(image) if x.name == DESCRIPTION_SECTION)
    return image[found.offset : found.offset + found.size]
