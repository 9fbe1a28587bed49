"""An object with its weights behind it, as a ``.o`` or as the one member of a ``.a``."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from pathlib import Path

from ircomp.backend.formats.weights_file import round_up, write_weights
from ircomp.backend.weights import Weights
from ircomp.errors import Error
from ircomp.plan.memory import ALIGNMENT

_MAGIC = b"!<arch>\n"
_HEADER_BYTES = 60
#: A header has ten digits for the size.
_LARGEST_MEMBER = 10**10 - 1

#: From the size of the object, all that comes before it in the archive.
Index = Callable[[int], bytes]


def weights_place(code: bytes, weights: Weights) -> tuple[int, int]:
    """The offset and the size that the weights get behind an object. They are never empty."""
    return round_up(len(code), ALIGNMENT), max(weights.size, ALIGNMENT)


def write(code: bytes, weights: Weights, path: Path, index: Index | None = None) -> None:
    """``code`` says that its weights are at ``weights_place``. The index is for a ``.a``."""
    start, size = weights_place(code, weights)
    before = index(start + size) if index and path.suffix.lower() == ".a" else b""
    with path.open("wb") as file:
        file.write(before + code)
        file.flush()  # On Windows, writing the weights moves the file's position.
        write_weights(weights, file, len(before) + start)
        file.truncate(len(before) + start + size)


def _header(name: str, size: int) -> bytes:
    """It has no time and no owner, so equal objects give equal archives."""
    if size > _LARGEST_MEMBER:
        raise Error(f"an archive cannot hold {size} bytes: write a .o or a shared library")
    return f"{name:16}{0:<12}{0:<6}{0:<6}{644:<8}{size:<10}`\n".encode()


def _names(symbols: Sequence[str]) -> bytes:
    names = b"".join(symbol.encode() + b"\0" for symbol in symbols)
    return names.ljust(round_up(len(names), 8), b"\0")


def gnu_index(symbols: Sequence[str]) -> Index:
    """As the linkers of Linux and of Windows read it."""
    names = _names(symbols)
    size = 4 + 4 * len(symbols) + len(names)
    member_at = len(_MAGIC) + _HEADER_BYTES + size
    table = struct.pack(f">{1 + len(symbols)}I", len(symbols), *[member_at] * len(symbols))
    return lambda member: _MAGIC + _header("/", size) + table + names + _header("model.o/", member)


def bsd_index(symbols: Sequence[str]) -> Index:
    """As those of macOS read it. Names follow the headers, and bring contents to multiples of 8."""
    names = _names(symbols)
    size = 12 + 4 + 8 * len(symbols) + 4 + len(names)
    member_at = len(_MAGIC) + _HEADER_BYTES + size
    table = struct.pack("<I", 8 * len(symbols))
    name_at = 0
    for symbol in symbols:
        table += struct.pack("<II", name_at, member_at)
        name_at += len(symbol) + 1
    index = b"__.SYMDEF".ljust(12, b"\0") + table + struct.pack("<I", len(names)) + names
    start = _MAGIC + _header("#1/12", size) + index
    return lambda member: start + _header("#1/12", 12 + member) + b"model.o".ljust(12, b"\0")
