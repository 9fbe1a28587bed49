"""Mach-O: an object with its weights, and a dylib, which lld links and signs without an SDK."""

from __future__ import annotations

import struct
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from ircomp.backend.formats import archive, lld
from ircomp.backend.formats.weights_file import round_up
from ircomp.backend.weights import Weights
from ircomp.errors import Error
from ircomp.plan.memory import ALIGNMENT
from ircomp.runtime.macho import LC_SEGMENT_64, LC_SYMTAB, SEGMENT_PLACE, commands, sections

WEIGHTS_SECTION = "__weights"
OLDEST_MACOS = "11.0"
#: Offsets in the file and in the unwind tables have 32 bits, some of them with a sign.
_MOST_WEIGHTS = 2_000_000_000
_SYMBOL = struct.Struct("<IBBHQ")
#: What the linker needs to know of the system's library.
_LIBSYSTEM = """\
--- !tapi-tbd
tbd-version: 4
targets: [ arm64-macos ]
install-name: /usr/lib/libSystem.B.dylib
exports:
  - targets: [ arm64-macos ]
    symbols: [ {symbols} ]
...
"""


def _symbols(code: bytes) -> Iterator[tuple[int, str, int, int]]:
    """Each one's place in the file, name, section from 1 or else zero, and address."""
    (command,) = commands(code, LC_SYMTAB)
    table, count, strings = struct.unpack_from("<8x3I", code, command)
    for at in range(table, table + count * _SYMBOL.size, _SYMBOL.size):
        name_at, _, section, _, address = _SYMBOL.unpack_from(code, at)
        name = code[strings + name_at : code.index(0, strings + name_at)].decode()
        yield at, name, section, address


def _has_weights(code: bytes) -> bool:
    return any(section.name == WEIGHTS_SECTION for section in sections(code))


def with_weights(code: bytes, weights: Weights) -> bytes:
    """The object, with its section of weights pointed at what is to follow it. An object's sections
    have addresses, so that one moves behind all others, with its symbols."""
    if weights.size > _MOST_WEIGHTS:
        raise Error(f"a file for macOS holds 2 GB of weights, and these are {weights.size} bytes")
    offset, size = archive.weights_place(code, weights)
    number, old = next(x for x in enumerate(sections(code), 1) if x[1].name == WEIGHTS_SECTION)
    (segment,) = commands(code, LC_SEGMENT_64)
    start, in_memory, first_byte, _ = SEGMENT_PLACE.unpack_from(code, segment)
    address = round_up(start + in_memory, ALIGNMENT)
    patched = bytearray(code)
    struct.pack_into("<QQI", patched, old.header_at + 32, address, size, offset)
    in_file = offset + size - first_byte
    in_memory = max(address + size - start, in_file)
    struct.pack_into("<3Q", patched, segment + 32, in_memory, first_byte, in_file)
    for at, _, section, value in _symbols(code):
        if section == number:
            struct.pack_into("<Q", patched, at + 8, value - old.address + address)
    return bytes(patched)


def _imports(objects: list[bytes]) -> list[str]:
    symbols = [(name, section) for code in objects for _, name, section, _ in _symbols(code)]
    defined = {name for name, section in symbols if section}
    return sorted({name for name, _ in symbols if name.isidentifier()} - defined)


def write_dylib(objects: Iterable[bytes], weights: Weights, path: Path) -> None:
    objects = list(objects)
    with tempfile.TemporaryDirectory(dir=path.parent) as name:
        folder = Path(name)
        inputs = [f"{number}.o" for number in range(len(objects))]
        for code, file in zip(objects, inputs):
            if _has_weights(code):
                archive.write(with_weights(code, weights), weights, folder / file)
            else:
                (folder / file).write_bytes(code)
        symbols = ", ".join([*_imports(objects), "dyld_stub_binder"])
        (folder / "libSystem.tbd").write_text(_LIBSYSTEM.format(symbols=symbols))
        system = ["-arch", "arm64", "-platform_version", "macos", OLDEST_MACOS, OLDEST_MACOS]
        library = ["-dylib", "-adhoc_codesign", "-install_name", f"@rpath/{path.name}"]
        output = ["-o", f"../{path.name}"]
        lld.run("darwin", [*system, *library, *output, *inputs, "libSystem.tbd"], folder)
