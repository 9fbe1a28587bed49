"""Reading Windows' format, as far as linking and loading a library take."""

from __future__ import annotations

import struct
from mmap import mmap
from typing import NamedTuple

MAGIC, SIGNATURE, OBJECT_MAGIC = b"MZ", b"PE\0\0", b"\x64\x86"
#: Behind a DLL's name, that of the file with the weights that are too large for it.
WEIGHTS_SUFFIX = ".weights"
#: A name has at most eight letters.
DESCRIPTION_SECTION = ".ircomp"
FILE_HEADER = struct.Struct("<HHIIIHH")
SECTION_HEADER = struct.Struct("<8sIIIII4xH2xI")


class SectionHeader(NamedTuple):
    name: bytes
    size_in_memory: int
    address: int
    size: int
    offset: int
    relocations_at: int = 0
    relocation_count: int = 0
    flags: int = 0


def description_in(image: mmap) -> bytes:
    """A damaged image raises ``ValueError``, ``LookupError`` or ``struct.error``."""
    start = struct.unpack_from("<I", image, 60)[0] + len(SIGNATURE)
    _, count, _, _, _, optional_size, _ = FILE_HEADER.unpack_from(image, start)
    start += FILE_HEADER.size + optional_size
    table = image[start : start + count * SECTION_HEADER.size]
    headers = [SectionHeader(*fields) for fields in SECTION_HEADER.iter_unpack(table)]
    if any(header.offset + header.size > len(image) for header in headers):
        raise ValueError("cut short")
    (found,) = (x for x in headers if x.name.rstrip(b"\0") == DESCRIPTION_SECTION.encode())
    return image[found.offset : found.offset + found.size]
