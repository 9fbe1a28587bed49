"""A linked image as a file: its headers, and its sections behind the weights."""

from __future__ import annotations

import struct
from typing import BinaryIO

from ircomp.backend.formats.pe.link import BASE, EXECUTABLE, PAGE, Image
from ircomp.backend.formats.weights_file import round_up
from ircomp.runtime.pe import FILE_HEADER, SECTION_HEADER, SIGNATURE, SectionHeader

#: The weights are the first section, behind a page for the headers.
WEIGHTS_OFFSET = PAGE
_FILE_ALIGNMENT = 512
_AMD64, _PE32_PLUS, _CONSOLE = 0x8664, 0x20B, 3
#: It is executable, a DLL, and takes addresses over 2 GB.
_FILE_FLAGS = 0x2022
#: It may be loaded at any 64-bit address, and runs no data.
_DLL_FLAGS = 0x160
_VISTA = (6, 0)
_STACK_AND_HEAP = (1 << 20, PAGE) * 2
_OPTIONAL_HEADER = struct.Struct("<H2x5IQ2I2H4x2H4x2I4x2H4Q4xI")
_DIRECTORY_COUNT = 16
_DIRECTORIES = {0: ".edata", 1: ".idata", 3: ".pdata", 5: ".reloc"}


def _optional_header(image: Image, entry_point: int) -> bytes:
    code = image.sections[".text"]
    code_size = round_up(code.size, _FILE_ALIGNMENT)
    data = (section for section in image.sections.values() if section.flags != EXECUTABLE)
    data_size = sum(round_up(section.size, _FILE_ALIGNMENT) for section in data)
    header = _OPTIONAL_HEADER.pack(
        *(_PE32_PLUS, code_size, data_size, 0, entry_point, code.address),
        *(BASE, PAGE, _FILE_ALIGNMENT, *_VISTA, *_VISTA, image.size, WEIGHTS_OFFSET),
        *(_CONSOLE, _DLL_FLAGS, *_STACK_AND_HEAP, _DIRECTORY_COUNT),
    )
    for number in range(_DIRECTORY_COUNT):
        table = image.sections.get(_DIRECTORIES.get(number, ""))
        header += struct.pack("<II", table.address, table.size) if table else bytes(8)
    return header


def write(image: Image, entry_point: int, file: BinaryIO) -> None:
    """All but the streamed bytes."""
    headers = []
    offset = WEIGHTS_OFFSET
    for name, section in image.sections.items():
        if section.size:
            in_file = round_up(section.size, _FILE_ALIGNMENT)
            header = SectionHeader(name.encode(), section.size, section.address, in_file, offset)
            headers.append(SECTION_HEADER.pack(*header._replace(flags=section.flags)))
            file.seek(offset)
            file.write(section.contents)
            offset += in_file
    file.truncate(offset)
    optional = _optional_header(image, entry_point)
    dos = b"MZ".ljust(60, b"\0") + struct.pack("<I", 64)
    first = FILE_HEADER.pack(_AMD64, len(headers), 0, 0, 0, len(optional), _FILE_FLAGS)
    file.seek(0)
    file.write(dos + SIGNATURE + first + optional + b"".join(headers))
