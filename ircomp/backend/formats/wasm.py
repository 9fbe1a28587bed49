"""WebAssembly modules. ``wasm-ld`` links the code, and the weights are added afterwards.

All that memory holds at first is one segment at the end of the file. So a loader can compile what
comes before it, and read the rest straight into memory, where an engine would keep a second copy.
"""

from __future__ import annotations

import io
import struct
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from ircomp.backend.formats import lld
from ircomp.backend.formats.weights_file import write_weights
from ircomp.backend.weights import Weights
from ircomp.errors import Error
from ircomp.plan.memory import ALIGNMENT

PAGE = 1 << 16
#: The last page is left out, so that the end of anything in memory has an address too.
MOST_BYTES = (1 << 32) - PAGE
_STACK_BYTES = 1 << 20
_HEADER = b"\0asm\1\0\0\0"
#: Sections, and the kinds of what is imported and exported.
_IMPORTS, _MEMORY, _GLOBALS, _EXPORTS, _DATA, _DATA_COUNT = 2, 5, 6, 7, 11, 12
_FUNCTION, _TABLE, _GLOBAL = 0, 1, 3
_I32_CONST, _END = b"\x41", b"\x0b"
_HAS_MAXIMUM = 1


class _Reader(io.BytesIO):
    def number(self) -> int:
        """In LEB128."""
        number = shift = 0
        while (byte := self.read(1)[0]) & 0x80:
            number |= (byte & 0x7F) << shift
            shift += 7
        return number | byte << shift

    def counted(self) -> bytes:
        return self.read(self.number())

    def address(self) -> int:
        """An expression that is one constant."""
        _, number, _ = self.read(1), self.number(), self.read(1)
        return number


def _number(number: int) -> bytes:
    """In LEB128, always of five bytes, which also suits a signed number that is not negative."""
    return bytes([*(number >> shift & 0x7F | 0x80 for shift in range(0, 28, 7)), number >> 28])


def _sections(module: bytes) -> Iterator[tuple[int, bytes]]:
    reader = _Reader(module[len(_HEADER) :])
    while kind := reader.read(1):
        yield kind[0], reader.counted()


def _entries(module: bytes, section: int) -> Iterator[_Reader]:
    """The same reader, once for each entry, which the caller has to read to its end."""
    reader = _Reader(dict(_sections(module)).get(section, b"\0"))
    for _ in range(reader.number()):
        yield reader


def imported_functions(module: bytes) -> Iterator[str]:
    for entry in _entries(module, _IMPORTS):
        _, name, kind = entry.counted(), entry.counted(), entry.number()
        if kind in (_TABLE, _GLOBAL):
            entry.read(1)  # Its type.
        flags = entry.number()
        if kind == _FUNCTION:
            yield name.decode()
        elif kind != _GLOBAL:
            for _ in range(2 if flags & _HAS_MAXIMUM else 1):
                entry.number()


def _exported_addresses(module: bytes) -> dict[str, int]:
    values = []
    for entry in _entries(module, _GLOBALS):
        entry.read(2)  # Its type, and whether it may change.
        values.append(entry.address())
    exports = ((x.counted(), x.number(), x.number()) for x in _entries(module, _EXPORTS))
    return {name.decode(): values[number] for name, kind, number in exports if kind == _GLOBAL}


def _linked(objects: Sequence[bytes], exports: Sequence[str]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="ircomp-") as folder:
        names = [f"{number}.o" for number in range(len(objects))]
        for name, code in zip(names, objects):
            Path(folder, name).write_bytes(code)
        flags = ["--no-entry", "--export-dynamic", "--allow-undefined", "--compress-relocations"]
        flags += ["--strip-debug", "--stack-first", "-z", f"stack-size={_STACK_BYTES}"]
        flags += [f"--export={name}" for name in exports]
        lld.run("wasm", [*flags, *names, "-o", "out.wasm"], Path(folder))
        module = Path(folder, "out.wasm").read_bytes()
    if lacking := ", ".join(imported_functions(module)):
        raise Error(f"the code needs {lacking}, which ircomp cannot generate for WebAssembly")
    return module


def check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise Error(
            f"the model's constants take {size / 2**30:.2f} GiB, and WebAssembly addresses only 4: "
            "try a lower --precision"
        )


def link(
    objects: Sequence[bytes], exports: Sequence[str], weights: Weights, pointer: str, path: Path
) -> None:
    """The symbol ``pointer`` is given the address of the weights. What has default visibility is
    exported without being among the ``exports``."""
    module = _linked(objects, [*exports, pointer, "__heap_base"])
    addresses = _exported_addresses(module)
    start = addresses["__heap_base"] + -addresses["__heap_base"] % ALIGNMENT
    end = start + weights.size
    check_size(end)

    memory = bytearray(start)
    for entry in _entries(module, _DATA):
        _, address, data = entry.number(), entry.address(), entry.counted()
        memory[address : address + len(data)] = data
    struct.pack_into("<I", memory, addresses[pointer], start)
    segment = b"\1\0" + _I32_CONST + _number(_STACK_BYTES) + _END + _number(end - _STACK_BYTES)
    limits = bytes([1, _HAS_MAXIMUM]) + _number(-(-end // PAGE)) + _number(MOST_BYTES // PAGE)

    with path.open("wb") as file:
        file.write(_HEADER)
        for kind, content in _sections(module):
            if kind not in (_DATA, _DATA_COUNT):
                content = limits if kind == _MEMORY else content
                file.write(bytes([kind]) + _number(len(content)) + content)
        file.write(bytes([_DATA]) + _number(len(segment) + end - _STACK_BYTES) + segment)
        file.write(memory[_STACK_BYTES:])
        file.truncate(file.tell() + weights.size)
        write_weights(weights, file, file.tell())
