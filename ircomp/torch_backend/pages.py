"""Learning from Linux which pages of memory were written, by whatever means.

A page is write-protected through userfaultfd in its asynchronous mode, which came with Linux 6.7.
The kernel itself lifts the protection at the first write, and a scan of the page table shows where.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import struct
import sys
import threading
import weakref
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

if sys.platform == "linux":
    from fcntl import ioctl

# From linux/userfaultfd.h, linux/fs.h and linux/mman.h.
_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY = 1
_API, _API_VERSION, _FEATURE_WP_ASYNC = 0xC018AA3F, 0xAA, 1 << 15
_REGISTER, _REGISTER_MODE_WP = 0xC020AA00, 2
_WRITEPROTECT, _WRITEPROTECT_MODE_WP = 0xC018AA06, 1
_PAGEMAP_SCAN, _SCAN_CHECK_WPASYNC, _PAGE_IS_WRITTEN = 0xC0606610, 2, 2
_MADV_POPULATE_WRITE = 23


def whole_pages(span: range) -> range:
    """The addresses of the pages that lie inside ``span``."""
    return range(span.start + -span.start % mmap.PAGESIZE, span.stop - span.stop % mmap.PAGESIZE)


def _overlap(x: range, y: range) -> bool:
    return x.start < y.stop and y.start < x.stop


class Mappings:
    """Of this process, read when they are first needed."""

    @cached_property
    def _unusual(self) -> list[tuple[range, bool]]:
        """Those that are shared or of a file, and whether each is shared."""
        found = []
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, rights, _, _, inode, *_ = line.split()
            if rights.endswith(b"s") or inode != b"0":
                found.append(
                    (range(*(int(x, 16) for x in span.split(b"-"))), rights.endswith(b"s"))
                )
        return found

    def make_private(self, span: range) -> bool:
        """False if another process could still change ``span``, which no page table here shows."""
        are_shared = [is_shared for mapping, is_shared in self._unusual if _overlap(mapping, span)]
        if any(are_shared):
            return False
        # Until it is written, the private mapping of a checkpoint follows the file.
        place = ctypes.c_void_p(span.start), ctypes.c_size_t(len(span))
        return not are_shared or ctypes.CDLL(None).madvise(*place, _MADV_POPULATE_WRITE) == 0


class _Kernel:
    def __init__(self) -> None:
        number = _USERFAULTFD[platform.machine()]
        descriptor = ctypes.CDLL(None).syscall(number, os.O_CLOEXEC | _USER_MODE_ONLY)
        if descriptor < 0:
            raise OSError("userfaultfd is not allowed")
        self.faults = descriptor
        self.table = -1
        weakref.finalize(self, os.close, self.faults)
        ioctl(self.faults, _API, struct.pack("3Q", _API_VERSION, _FEATURE_WP_ASYNC, 0))
        self.table = os.open("/proc/self/pagemap", os.O_RDONLY)
        weakref.finalize(self, os.close, self.table)
        self.protected = weakref.WeakSet["Pages"]()
        self.lock = threading.Lock()
        #: Where a scan writes the run of pages that it found, which nothing reads.
        self.found = (ctypes.c_uint64 * 3)()


@cache
def _kernel() -> _Kernel | None:
    with suppress(KeyError, OSError):
        return _Kernel() if sys.platform == "linux" else None
    return None


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_kernel.cache_clear)  # A child inherits no protection.


class Pages:
    """Whole pages that were protected at some time."""

    def __init__(self, kernel: _Kernel, span: range) -> None:
        self._kernel = kernel
        self.span = span
        self._was_written = False
        where = span.start, span.stop, 0, ctypes.addressof(kernel.found), 1, 0
        what = 0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN
        self._scan = bytearray(struct.pack("12Q", 12 * 8, _SCAN_CHECK_WPASYNC, *where, *what))

    def were_written(self) -> bool:
        if self._kernel is not _kernel():
            return True
        try:
            is_found = ioctl(self._kernel.table, _PAGEMAP_SCAN, self._scan) > 0
        except OSError:  # Something else has been mapped there.
            is_found = True
        if is_found:
            self._was_written = True
        return self._was_written


def protect(span: range, mappings: Mappings) -> Pages | None:
    """None if the kernel will not tell of writes to these whole pages."""
    kernel = _kernel()
    place = (span.start, len(span))
    if kernel is None:
        return None
    with kernel.lock, suppress(OSError):
        if mappings.make_private(span):
            for other in kernel.protected:
                if _overlap(other.span, span):
                    other.were_written()  # It remembers what is about to be wiped out.
            ioctl(kernel.faults, _REGISTER, struct.pack("4Q", *place, _REGISTER_MODE_WP, 0))
            ioctl(kernel.faults, _WRITEPROTECT, struct.pack("3Q", *place, _WRITEPROTECT_MODE_WP))
            kernel.protected.add(pages := Pages(kernel, span))
            return pages
    return None
