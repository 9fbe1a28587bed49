"""The system that ircomp itself runs on, and what Python's library does not offer on all."""

from __future__ import annotations

import os
import platform
import sys
import threading
from collections.abc import Callable

SYSTEM = {"win32": "windows", "darwin": "macos"}.get(sys.platform, "linux")
ARCH = {"AMD64": "x86_64", "arm64": "aarch64"}.get(platform.machine(), platform.machine())
LIBRARY_SUFFIX = {"linux": ".so", "windows": ".dll", "macos": ".dylib"}[SYSTEM]


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def register_at_fork(**handlers: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(**handlers)


if sys.platform == "win32":
    _READING = os.O_RDONLY | os.O_BINARY
    #: Windows has no reading or writing that leaves a file's position alone.
    _position = threading.Lock()

    def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
        with _position, open(descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer)

    def write_at(descriptor: int, data: memoryview, offset: int) -> int:
        with _position:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.write(descriptor, data)

else:
    _READING = os.O_RDONLY | os.O_NONBLOCK

    def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
        """How many bytes it has read, which may be fewer than there is room for."""
        return os.preadv(descriptor, [buffer], offset)

    def write_at(descriptor: int, data: memoryview, offset: int) -> int:
        return os.pwrite(descriptor, data, offset)


def open_for_reading(path: str | os.PathLike[str]) -> int:
    """A descriptor. It does not wait for the writer of a named pipe."""
    return os.open(path, _READING)
