"""Constants that stay in their files until they are needed.

Files are read, not mapped, since a mapped file that shrinks kills the process.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ircomp import host
from ircomp.errors import Error, Location
from ircomp.ir import boxes
from ircomp.ir.boxes import Box
from ircomp.ir.data import FEW, Held, Source, text_digest
from ircomp.ir.types import Array
from ircomp.stamps import stamp_of, status_of, wait_until_settled


class File:
    """A file as it is now. Reading it after it has changed is an error."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(path)
        self._path = os.path.realpath(path)
        try:
            status = status_of(self._path)
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}") from None
        self.size = status.st_size
        self.stamp = stamp_of(status)
        wait_until_settled(status)

    def read(self, starts: Sequence[int], length: int) -> Array:
        """A row of ``length`` bytes from each of ``starts``."""
        rows = np.empty((len(starts), length), np.uint8)
        try:
            with open(host.open_for_reading(self._path), "rb", buffering=0) as file:
                descriptor = file.fileno()
                is_complete = all(_fill(descriptor, row, at) for row, at in zip(rows, starts))
                if is_complete and stamp_of(status_of(descriptor)) == self.stamp:
                    return rows
        except FileNotFoundError:
            pass
        except OSError as error:
            raise Error(f"cannot read {self.name}: {error.strerror}") from None
        message = "the file was changed or removed while its weights were in use"
        raise Error(message, Location(self.name, 0, 0))

    def bytes_at(self, start: int, length: int) -> bytes:
        """Fewer, where the file ends."""
        return self.read([start], max(min(length, self.size - start), 0)).tobytes()

    def tensor(self, start: int, shape: Sequence[int], dtype: np.dtype[Any]) -> Source:
        data = FileRange(self, start, shape, dtype)
        return data if data.size > FEW else Held(data.part(boxes.whole(shape)))


def _fill(descriptor: int, row: Array, start: int) -> bool:
    """False if the file ends too soon. One call reads at most 2 GiB."""
    done = host.read_at(descriptor, row.data, start)
    return done == len(row) or (done > 0 and _fill(descriptor, row[done:], start + done))


class FileRange(Source):
    """Row-major elements, from byte ``start`` on."""

    __slots__ = ("file", "start")

    def __init__(self, file: File, start: int, shape: Sequence[int], dtype: np.dtype[Any]) -> None:
        super().__init__(shape, dtype)
        self.file = file
        self.start = start
        self.origin = None

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        width = self.dtype.itemsize
        starts = [self.start + width * at for at in boxes.run_starts(box, self.shape)]
        rows = self.file.read(starts, width * boxes.count(box) // len(starts))
        return rows.view(self.dtype).reshape(boxes.shape_of(box))

    def reads(self, box: Box) -> int:
        return boxes.run_count(box, self.shape)

    def place(self) -> Hashable:
        return self.file.stamp, self.start

    def reshaped(self, shape: Sequence[int]) -> Source:
        view = FileRange(self.file, self.start, shape, self.dtype)
        view.origin = self.origin or self
        view.held = None if self.held is None else self.held.reshape(shape)
        return view

    def fingerprint(self) -> str:
        return text_digest(self.place(), self.shape, self.dtype.name)
