"""The constants of a library, laid out in one block. They are computed only as it is written."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial

import numpy as np

from ircomp.ir import Array, boxes
from ircomp.ir.boxes import Box
from ircomp.ir.data import Data, Held, pieces, stream
from ircomp.ir.derived_data import reshaped
from ircomp.plan.bit_planes import NIBBLE, SPLIT_WIDTHS, as_nibbles, chunk_size
from ircomp.plan.memory import ALIGNMENT

#: Takes an offset and the bytes that belong there. Several threads call it at once.
Put = Callable[[int, Array], None]
#: Starts to write constants in the background, given their offsets and where they end.
WriteAhead = Callable[[Mapping[tuple[Data, int], int], int], Future[None]]
_FEWEST_BYTES_AHEAD = 1 << 18
#: A word of a table of steps has a place's base in so many low bits, and its offset above them.
BASE_BITS = 3
#: A constant of fewer bytes is not worth sharing.
_FEWEST_SHARED_BYTES = 1 << 14
#: Offsets from this one on count the shared constants, which lie outside the block.
_FIRST_SHARED = 1 << 56


def stored_bytes(data: Data, bits: int) -> int:
    """Whole words are loaded around the last narrow element."""
    chunk = chunk_size(bits)
    used = -(-data.size // chunk) * chunk * bits // 8 + (8 if bits < 8 else 0)
    return -(-used // ALIGNMENT) * ALIGNMENT


def _axes_within_bytes(shape: Sequence[int], bits: int) -> range:
    """The last axes, as many as must be whole for each run of a piece to fill whole bytes."""
    first = len(shape)
    while first and math.prod(shape[first:]) % chunk_size(bits):
        first -= 1
    return range(first, len(shape))


def _packed(runs: Array, bits: int) -> Array:
    """Narrow elements share bytes, lowest bits first."""
    if bits in SPLIT_WIDTHS:
        return _packed(as_nibbles(runs, bits), NIBBLE)
    per_byte = 8 // bits
    packed = np.zeros((len(runs), -(-runs.shape[1] // per_byte)), np.uint8)
    for position in range(per_byte):
        part = runs[:, position::per_byte] & np.uint8(2**bits - 1)
        packed[:, : part.shape[1]] |= part << np.uint8(position * bits)
    return packed


def _put_piece(put: Put, offset: int, data: Data, bits: int, box: Box, part: Array) -> None:
    starts = boxes.run_starts(box, data.shape)
    runs = np.ascontiguousarray(part).reshape(len(starts), -1).view(np.uint8)
    for start, run in zip(starts, _packed(runs, bits) if bits < 8 else runs):
        put(offset + start * bits // 8, run)


def write_constants(put: Put, offsets: Mapping[tuple[Data, int], int]) -> None:
    def work() -> Iterator[tuple[Data, Box, Callable[[Box, Array], None]]]:
        for (data, bits), offset in offsets.items():
            whole = _axes_within_bytes(data.shape, bits)
            chunk = chunk_size(bits)
            if 0 in whole and data.size > chunk and data.size % chunk == 0:
                data = reshaped(data, (data.size // chunk, chunk))
                whole = range(1, 2)
            take = partial(_put_piece, put, offset, data, bits)
            for box in pieces(data, whole):
                yield data, box, take

    stream(work())


class Weights:
    def __init__(self, write_ahead: WriteAhead | None = None) -> None:
        self.size = 0
        self._write_ahead = write_ahead
        self._begun = dict[tuple[Data, int], Future[None]]()
        #: By the data, and the bits that each element takes.
        self.offsets: dict[tuple[Data, int], int] = {}
        #: The constants that are left to ``blocks.py``, each with its number.
        self.shared: dict[tuple[Data, int], int] = {}
        #: For each word of a table that refers to one of them: its position, and that number.
        self.references: dict[int, int] = {}

    def add(self, data: Data, bits: int, may_share: bool = False) -> int:
        """The offset of ``data``, whose elements take ``bits`` each and so may share bytes."""
        if may_share and stored_bytes(data, bits) >= _FEWEST_SHARED_BYTES:
            return _FIRST_SHARED + self.shared.setdefault((data, bits), len(self.shared))
        offset = self.offsets.setdefault((data, bits), self.size)
        if offset == self.size:
            self.size += stored_bytes(data, bits)
            if self._write_ahead and self.size - offset >= _FEWEST_BYTES_AHEAD:
                self._begun[data, bits] = self._write_ahead({(data, bits): offset}, self.size)
        return offset

    def add_table(self, words: Sequence[int]) -> int:
        """The offset of a table of steps."""
        table = np.array(words, np.int64)
        start = self.add(Held(table), 64)
        numbers = (table >> BASE_BITS) - _FIRST_SHARED
        for place in np.flatnonzero(numbers >= 0).tolist():
            self.references[start + 8 * place] = int(numbers[place])
        return start

    def write(self, put: Put) -> None:
        """What lies between the constants is not written, and must be zero."""
        started = {key: job for key, job in reversed(self._begun.items()) if not job.cancel()}
        write_constants(put, {key: at for key, at in self.offsets.items() if key not in started})
        for job in started.values():
            job.result()
