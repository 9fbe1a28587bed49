"""Telling that a file has not changed, without reading it."""

from __future__ import annotations

import ctypes
import os
import stat
import sys
import time

_SECOND = 10**9
#: In nanoseconds, the longest that a file's times stand still: a tick of the kernel's clock, or
#: two seconds where the file system keeps no fractions.
_TICK, _COARSE_TICK = _SECOND // (50 if sys.platform == "win32" else 100), 2 * _SECOND
#: Windows counts tenths of microseconds from 1601.
_WINDOWS_EPOCH = 11_644_473_600 * _SECOND


def status_of(file: str | os.PathLike[str] | int) -> os.stat_result:
    """As ``os.stat``, whose ``st_ctime`` on Windows is the creation and not the last change."""
    status = os.stat(file)
    if sys.platform == "win32" and stat.S_ISREG(status.st_mode):
        import msvcrt

        with open(file, "rb", buffering=0, closefd=not isinstance(file, int)) as opened:
            status, times = os.stat(opened.fileno()), (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(opened.fileno()))
            kernel = ctypes.windll.kernel32
            kernel.GetFileInformationByHandleEx(handle, 0, times, ctypes.sizeof(times))
        changed = times[3] * 100 - _WINDOWS_EPOCH
        return os.stat_result(status, {"st_mtime_ns": status.st_mtime_ns, "st_ctime_ns": changed})
    return status


def stamp_of(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def current_stamp(path: str | os.PathLike[str]) -> tuple[int, ...] | None:
    """None if there is no such file."""
    try:
        return stamp_of(status_of(path))
    except (OSError, ValueError):
        return None


def wait_until_settled(status: os.stat_result) -> None:
    """Another write within the tick of the last would leave the stamp as it is."""
    tick = _TICK if status.st_ctime_ns % _SECOND else _COARSE_TICK
    if 0 <= (age := time.time_ns() - status.st_ctime_ns) < tick:
        time.sleep((tick - age) / _SECOND)
