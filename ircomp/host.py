"""The system that ircomp itself runs on, and what Python's library does not offer on all."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import threading
from collections.abc import Callable
from functools import cache

SYSTEM = {"win32": "windows", "darwin": "macos"}.get(sys.platform, "linux")
if sys.platform == "win32":
    # That of this Python, which Windows on ARM may be emulating.
    ARCH = "x86_64" if "AMD64" in sys.version else "aarch64" if "ARM64" in sys.version else "x86"
else:
    ARCH = os.uname().machine.replace("arm64", "aarch64")
LIBRARY_SUFFIX = {"linux": ".so", "windows": ".dll", "macos": ".dylib"}[SYSTEM]
#: Bytes in a cache line, on most CPUs that ircomp compiles for or runs on.
CACHE_LINE = 64


@cache
def windows_library(name: str) -> ctypes.CDLL:
    """Its functions are apart from those of ``ctypes.windll``, whose types any module may set."""
    return ctypes.CDLL(name)


def c_library() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if SYSTEM == "windows" else None)


def private_memory(size: int) -> mmap.mmap:
    """Zeros, of which a forked child gets a copy."""
    return mmap.mmap(-1, size) if sys.platform == "win32" else mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def register_at_fork(**handlers: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(**handlers)


if sys.platform == "win32":
    import msvcrt

    #: Windows has no reading or writing that leaves a file's position alone.
    _position = threading.Lock()

    def open_for_reading(path: str | os.PathLike[str], may_move: bool = False) -> int:
        descriptor = os.open(path, os.O_RDONLY | os.O_BINARY)
        if not may_move:
            return descriptor
        os.close(descriptor)  # It has only served to raise the usual errors.
        create = windows_library("kernel32")["CreateFileW"]
        create.restype = ctypes.c_ssize_t
        reading, all_sharing, existing = ctypes.c_uint32(1 << 31), 7, 3
        handle = create(os.fspath(path), reading, all_sharing, None, existing, 0, None)
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)

    def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
        with _position, open(descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer)

    def write_at(descriptor: int, data: memoryview, offset: int) -> int:
        with _position:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.write(descriptor, data)

else:

    def open_for_reading(path: str | os.PathLike[str], may_move: bool = False) -> int:
        """A descriptor. It does not wait for the writer of a named pipe. Unless the file
        ``may_move``, Windows lets nobody rename or delete it meanwhile."""
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
        """How many bytes it has read, which may be fewer than there is room for."""
        return os.preadv(descriptor, [buffer], offset)

    def write_at(descriptor: int, data: memoryview, offset: int) -> int:
        return os.pwrite(descriptor, data, offset)
