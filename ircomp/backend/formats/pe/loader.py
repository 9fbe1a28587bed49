"""A linked image in this process's memory, with no file."""

from __future__ import annotations

import ctypes
import struct
import weakref
from ctypes import c_size_t, c_uint32, c_void_p

from ircomp import host
from ircomp.backend.formats.pe.link import BASE, UNWIND_ENTRY, Image
from ircomp.errors import Error

_POINTER = struct.Struct("<q")
_MEM_COMMIT_AND_RESERVE, _MEM_RELEASE = 0x3000, 0x8000
_PAGE_READWRITE, _PAGE_EXECUTE_READ = 4, 0x20


def _imported(library: str, name: str) -> int:
    try:
        return ctypes.cast(host.windows_library(library)[name], c_void_p).value or 0
    except AttributeError:
        raise Error(f"the compiled code would need {name}, which is not in {library}") from None


def _allocate(size: int) -> int:
    allocate = host.windows_library("kernel32")["VirtualAlloc"]
    allocate.restype = c_void_p
    start: int | None = allocate(None, c_size_t(size), _MEM_COMMIT_AND_RESERVE, _PAGE_READWRITE)
    if start is None:
        raise MemoryError
    return start


def _unload(base: int, unwinding: int) -> None:
    kernel = host.windows_library("kernel32")
    kernel.RtlDeleteFunctionTable(c_void_p(unwinding))
    kernel.VirtualFree(c_void_p(base), c_size_t(0), _MEM_RELEASE)


class LoadedImage:
    """Its section of weights is empty."""

    def __init__(self, image: Image) -> None:
        image.place(weights_size=1)
        base = _allocate(image.size)
        kernel = host.windows_library("kernel32")
        code, unwinding = image.sections[".text"], image.sections[".pdata"]
        weakref.finalize(self, _unload, base, base + unwinding.address).atexit = False
        for place in image.pointers:
            place.add(_POINTER.format, base - BASE)
        for library, slots in image.slots.items():
            for name, slot in slots.items():
                slot.write(_POINTER.pack(_imported(library, name)))
        for section in image.sections.values():
            ctypes.memmove(base + section.address, bytes(section.contents), len(section.contents))
        span = c_void_p(base + code.address), c_size_t(code.size)
        if not kernel.VirtualProtect(*span, _PAGE_EXECUTE_READ, ctypes.byref(c_uint32())):
            raise Error("cannot run code in this process: the system forbids it")
        count = unwinding.size // UNWIND_ENTRY.size
        kernel.RtlAddFunctionTable(c_void_p(base + unwinding.address), count, c_void_p(base))
        self._addresses = {name: base + place.address for name, place in image.symbols.items()}

    def address(self, symbol: str) -> int:
        return self._addresses.get(symbol, 0)
