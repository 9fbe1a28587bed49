"""Linked code in this process's memory, with no file."""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
from collections.abc import Iterable
from functools import cache

import numpy as np

from ircomp import host
from ircomp.backend.formats.elf.layout import SHF_ALLOC, SHF_EXECINSTR
from ircomp.backend.formats.elf.link import linked
from ircomp.backend.formats.elf.machines import RELOCATION
from ircomp.backend.formats.weights_file import round_up
from ircomp.errors import Error
from ircomp.runtime.elf import SYMBOL

_POINTER = struct.Struct("<Q")


@cache
def _system_libraries() -> list[ctypes.CDLL]:
    # Each brings libc.
    names = ["libm.so.6", "libpthread.so.0"] if host.SYSTEM == "linux" else [None]
    return [ctypes.CDLL(name, use_errno=True) for name in names]


def system_function(name: str) -> int:
    """Its address. LLVM may have added calls to its own support library, which is not linked."""
    for library in _system_libraries():
        if hasattr(library, name):
            return ctypes.cast(library[name], ctypes.c_void_p).value or 0
    raise Error(f"the compiled code would need {name}, which is not in libc or libm")


class LoadedCode:
    """The code stays in memory as long as this does. Its section of weights is empty."""

    def __init__(self, objects: Iterable[bytes], arch: str) -> None:
        self._layout = layout = linked(objects, arch, weights_size=1)
        sections = [section for section in layout.sections if section.flags & SHF_ALLOC]
        end = max(section.address + section.size for section in sections)
        self._memory = host.private_memory(end)
        self._base = np.frombuffer(self._memory, np.uint8).ctypes.data
        for section in sections:
            self._memory.seek(section.address)
            self._memory.write(section.contents)
        self._fill_pointers()
        for section in sections:
            if section.flags & SHF_EXECINSTR:
                self._make_executable(section.address, section.size)
        self._addresses = {name: at for name, at in self._symbols(".symtab", ".strtab") if at}
        del self._layout

    def address(self, symbol: str) -> int:
        """Zero if there is no such symbol."""
        return self._addresses.get(symbol, 0)

    def _symbols(self, table: str, strings: str) -> list[tuple[str, int]]:
        """Each one's name and address, which is zero if it is not defined here."""
        names, entries = self._layout[strings].contents, self._layout[table].contents
        return [
            (names[at : names.index(0, at)].decode(), self._base + value if section else 0)
            for at, _, _, section, value, _ in SYMBOL.iter_unpack(entries)
        ]

    def _fill_pointers(self) -> None:
        symbols = self._symbols(".dynsym", ".dynstr")
        relocations = np.frombuffer(self._layout[".rela.dyn"].contents, RELOCATION)
        for offset, _, number, addend in relocations.tolist():
            name, address = symbols[number]
            target = (address or system_function(name)) if number else self._base
            _POINTER.pack_into(self._memory, offset, target + addend)

    def _make_executable(self, start: int, size: int) -> None:
        """Code has pages of its own. Linux also brings the instruction cache up to date."""
        first = start // mmap.PAGESIZE * mmap.PAGESIZE
        length = round_up(start + size, mmap.PAGESIZE) - first
        where = ctypes.c_void_p(self._base + first), ctypes.c_size_t(length)
        if _system_libraries()[0].mprotect(*where, mmap.PROT_READ | mmap.PROT_EXEC):
            raise Error(f"cannot run code in this process: {os.strerror(ctypes.get_errno())}")
        if host.SYSTEM == "macos":
            _system_libraries()[0].sys_icache_invalidate(*where)
