"""Telling that a file has not changed, without reading it."""

from __future__ import annotations

import os
import time

_SECOND = 10**9
#: In nanoseconds, the longest that a file's times stand still: a tick of the kernel's clock, or
#: two seconds where the file system keeps no fractions.
_TICK, _COARSE_TICK = _SECOND // 100, 2 * _SECOND


def stamp_of(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def wait_until_settled(status: os.stat_result) -> None:
    """Another write within the tick of the last would leave the stamp as it is."""
    tick = _TICK if status.st_ctime_ns % _SECOND else _COARSE_TICK
    if 0 <= (age := time.time_ns() - status.st_ctime_ns) < tick:
        time.sleep((tick - age) / _SECOND)
