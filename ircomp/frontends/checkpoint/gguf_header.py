"""The header of a GGUF file: its settings, and where its tensors lie.

The ``gguf`` package's reader makes several arrays for each token of the vocabulary, which takes
seconds. Here a list is only stepped over, until it is asked for.
"""

from __future__ import annotations

import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from ircomp.errors import Error
from ircomp.frontends.checkpoint.settings import Settings, in_file

MAGIC = b"GGUF"
#: For each type of value, its letter in ``struct``.
_LETTERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _LIST = 8, 9
_LENGTH = struct.Struct("<Q")
_FIRST_READ = 1 << 24
_LONGEST_HEADER = 1 << 28
_SHARD = re.compile(r"(.*-)\d{5}(-of-(\d{5})\.gguf)")


class Entry(NamedTuple):
    """A tensor, with the slowest axis first. ``start`` is a byte of its file."""

    file: Path
    start: int
    shape: tuple[int, ...]
    type: int


class Strings(NamedTuple):
    """A list of strings that has not been decoded."""

    raw: bytes
    length: int

    def decoded(self) -> list[str]:
        cursor = _Cursor(self.raw)
        return [cursor.string() for _ in range(self.length)]


class Header(NamedTuple):
    values: dict[str, Any]
    tensors: dict[str, Entry]


class _Cursor:
    """Reading past the end raises ``struct.error``."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.at = 0

    def numbers(self, letters: str) -> tuple[Any, ...]:
        found = struct.unpack_from(f"<{letters}", self.data, self.at)
        self.at += struct.calcsize(f"<{letters}")
        return found

    def string(self) -> str:
        start = self.at + _LENGTH.size
        self.at = start + _LENGTH.unpack_from(self.data, self.at)[0]
        return self.data[start : self.at].decode(errors="replace")

    def strings(self, count: int) -> Strings:
        data = self.data
        start = self.at
        at = self.at
        length_at = _LENGTH.unpack_from
        for _ in range(count):
            at += 8 + length_at(data, at)[0]
        self.at = at
        return Strings(data[start:at], count)

    def value(self, type: int) -> Any:
        if type == _STRING:
            return self.string()
        if type != _LIST:
            return self.numbers(_LETTERS[type])[0]
        type, count = self.numbers("IQ")
        if type == _LIST:
            return [self.value(type) for _ in range(count)]
        if type == _STRING:
            return self.strings(count)
        return list(self.numbers(f"{count}{_LETTERS[type]}"))


def _parsed(path: Path, data: bytes) -> Header:
    cursor = _Cursor(data)
    magic, version, tensor_count, value_count = cursor.numbers("4sIQQ")
    if magic != MAGIC or version not in (2, 3):
        raise Error("it is not a little-endian GGUF file of version 2 or 3", in_file(path))
    values = {}
    listed = {}
    for _ in range(value_count):
        key = cursor.string()
        values[key] = cursor.value(*cursor.numbers("I"))
    for _ in range(tensor_count):
        name = cursor.string()
        (rank,) = cursor.numbers("I")
        listed[name] = cursor.numbers(f"{rank}QIQ")
    cursor.numbers("")  # A last string may have run past the end.
    first = cursor.at + -cursor.at % Settings(values, path).count("general.alignment", 32)
    tensors = {
        name: Entry(path, first + offset, tuple(reversed(shape)), type)
        for name, (*shape, type, offset) in listed.items()
    }
    return Header(values, tensors)


def _read_one(path: Path) -> Header:
    """Nothing says how long the header is, so more is read for as long as it is cut off."""
    try:
        if path.exists() and not path.is_file():
            raise Error(f"cannot read {path}: it is not a file")
        with open(path, "rb") as file:
            data = b""
            while len(data) < _LONGEST_HEADER and (more := file.read(len(data) or _FIRST_READ)):
                data += more
                try:
                    return _parsed(path, data)
                except struct.error:
                    continue
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except (ArithmeticError, KeyError, TypeError, RecursionError):
        raise Error("its header is damaged", in_file(path)) from None
    raise Error("the file is truncated, or its header is damaged", in_file(path))


def shard_names(name: str) -> list[str]:
    """All the parts of a model, if ``name`` is like ``model-00001-of-00003.gguf``."""
    if not (found := _SHARD.fullmatch(name)):
        return [name]
    return [f"{found[1]}{number:05}{found[2]}" for number in range(1, int(found[3]) + 1)] or [name]


def read_header(path: Path) -> Header:
    """With the tensors of all shards, and the settings of the first."""
    first, *others = (_read_one(path.with_name(name)) for name in shard_names(path.name))
    for header in others:
        first.tensors.update(header.tensors)
    # Without the part that has the head, the embedding would be taken for it.
    settings = Settings(first.values, path)
    key = "split.tensors.count"
    if (stated := settings.count(key, 0, least=0)) > len(first.tensors):
        names = "name all parts like model-00001-of-00002.gguf"
        raise settings.error(key, f"is {stated}, but there are {len(first.tensors)}: {names}")
    return first
