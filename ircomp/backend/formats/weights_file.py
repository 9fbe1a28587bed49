"""Weights on their way into a file of any format."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from ircomp import host
from ircomp.backend.weights import Weights, write_constants
from ircomp.ir import Array
from ircomp.ir.data import Data


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def reserve(file: BinaryIO, size: int) -> None:
    """Or else ext4 would write the whole file to the disk before it takes another's place."""
    with suppress(OSError, AttributeError):  # It only saves time, and not every system can.
        os.posix_fallocate(file.fileno(), 0, size)


def _put(file: BinaryIO, start: int, offset: int, raw: Array) -> None:
    written = host.write_at(file.fileno(), raw.data, start + offset)
    if written < raw.size:
        _put(file, start, offset + written, raw[written:])


def write_weights(weights: Weights, file: BinaryIO, start: int) -> None:
    reserve(file, start + weights.size)
    weights.write(partial(_put, file, start))


def open_library(path: Path) -> BinaryIO:
    """It may hold some of its weights already."""
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags & ~os.O_TRUNC, 0o777))


@contextmanager
def weights_written_ahead(path: Path, start: int) -> Iterator[Weights]:
    """They go into a new library as they are added, while its code is being generated."""

    def write(offsets: Mapping[tuple[Data, int], int], end: int) -> None:
        with open_library(path) as file:
            reserve(file, start + end)
            write_constants(partial(_put, file, start), offsets)

    thread = ThreadPoolExecutor(1, "ircomp-weights")
    try:
        yield Weights(lambda offsets, end: thread.submit(write, offsets, end))
    finally:
        thread.shutdown(cancel_futures=True)
