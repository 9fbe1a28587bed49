"""Loading a shared library, and the program that compiled code is to Python."""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
import platform
import struct
import weakref
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from ircomp.errors import Error
from ircomp.runtime.caller import Function
from ircomp.runtime.contexts import Contexts, Image
from ircomp.runtime.description import SECTION, Description
from ircomp.runtime.elf import Elf
from ircomp.runtime.pool import join_pool
from ircomp.runtime.signature import Program

__all__ = ["Compiled", "Image", "load", "require_host"]

_loads = itertools.count()


class Compiled(Program):
    def __init__(self, image: Image, threads: int | None) -> None:
        self._contexts = Contexts(image, threads)
        self.metadata = dict(image.description.metadata)
        exports = image.description.functions
        super().__init__(
            [export.signature for export in exports],
            [Function(self._contexts, export) for export in exports],
        )

    def context(self) -> Compiled:
        return Compiled(self._contexts.image, self._contexts.threads)

    def reset(self) -> None:
        self._contexts.reset()

    def copy(self) -> Compiled:
        branch = self.context()
        self._contexts.copy_to(branch._contexts)
        return branch

    def truncate(self, length: int) -> None:
        self._contexts.truncate(length)

    def select(self, rows: Sequence[int] | NDArray[Any]) -> None:
        self._contexts.select(rows)

    def cancel(self) -> None:
        self._contexts.cancel()

    def counters(self) -> list[int]:
        """What profiling code has counted since this was last asked."""
        return self._contexts.take_counters()


def require_host(description: Description) -> None:
    if description.arch != platform.machine():
        raise Error(
            f"code for {description.targets[0]} ({description.arch}) "
            f"cannot run on this {platform.machine()} host"
        )


def load(path: str | os.PathLike[str], threads: int | None = None) -> Compiled:
    """The functions of a compiled library. ``threads`` defaults to the usable physical cores."""
    try:
        image = _SharedLibrary(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        raise Error(f"cannot load {path}: {error.strerror or error}") from None
    except Error as error:
        raise Error(f"cannot load {path}: {error.message}") from None
    return Compiled(image, threads)


def _read_description(descriptor: int) -> Description:
    try:
        with mmap.mmap(descriptor, 0, prot=mmap.PROT_READ) as image:
            elf = Elf(image)
            description = Description.from_json(elf.contents(SECTION).partition(b"\0")[0])
    except (OSError, ValueError, LookupError, TypeError, OverflowError, MemoryError, struct.error):
        raise Error("it is not a library made by ircomp, or it is damaged") from None
    if not elf.is_shared:
        raise Error("it is not a shared library: compile to a name that ends in .so")
    return description


class _SharedLibrary(Image):
    """It owns the descriptor, so whatever happens to the path, it is this file that is described,
    loaded and pickled."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self.description = _read_description(descriptor)
        require_host(self.description)
        # dlopen answers a name that it has seen with the old code, so each load spells it anew.
        detour = f"{next(_loads):b}".replace("0", "/").replace("1", "./")
        self._library = ctypes.CDLL(f"{os.path.realpath('/proc/self')}/fd/{detour}{descriptor}")
        handle = ctypes.c_void_p(self._library._handle)
        weakref.finalize(self, ctypes.CDLL(None).dlclose, handle).atexit = False
        join_pool(self)

    def address(self, symbol: str) -> int:
        try:
            return ctypes.addressof(ctypes.c_char.in_dll(self._library, symbol))
        except ValueError:
            raise Error(f"the library is damaged: it has no {symbol}") from None

    def __reduce__(self) -> tuple[object, ...]:
        with mmap.mmap(self._descriptor, 0, prot=mmap.PROT_READ) as image:
            return _from_bytes, (image[:],)


def _from_bytes(contents: bytes) -> _SharedLibrary:
    with open(os.memfd_create("ircomp"), "wb") as file:
        file.write(contents)
        file.flush()
        return _SharedLibrary(os.dup(file.fileno()))
