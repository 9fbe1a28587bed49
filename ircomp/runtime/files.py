"""A shared library's file: what it says of itself, and how each system loads it."""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
import struct
import sys
import weakref
from contextlib import suppress
from pathlib import Path

from ircomp import host
from ircomp.errors import Error
from ircomp.runtime import macho, pe
from ircomp.runtime.description import SECTION, Description
from ircomp.runtime.elf import MAGIC as ELF_MAGIC
from ircomp.runtime.elf import Elf

#: How libraries, objects and archives start.
MAGICS = (ELF_MAGIC[:4], macho.MAGIC, pe.MAGIC, pe.OBJECT_MAGIC, b"!<arch>\n", b"\0asm")
_DAMAGE = (OSError, ValueError, LookupError, TypeError, OverflowError, MemoryError, struct.error)
#: How the names of temporary copies start.
_COPY = "ircomp-copy-"

_loads = itertools.count()
#: The files that are loaded by their names.
_by_name: weakref.WeakValueDictionary[str, LibraryFile] = weakref.WeakValueDictionary()


def _section(image: mmap.mmap) -> tuple[bytes, bool]:
    """That of the description, and whether the file is a shared library."""
    if image[: len(pe.MAGIC)] == pe.MAGIC:
        return pe.description_in(image), True
    if image[: len(macho.MAGIC)] == macho.MAGIC:
        return macho.description_in(image), macho.is_shared(image)
    if image[:4] == b"\0asm":
        raise Error("it is WebAssembly: load it from JavaScript, through the .mjs file beside it")
    elf = Elf(image)
    return elf.contents(SECTION), elf.is_shared


def _remove(copy: str) -> None:
    with suppress(OSError):
        os.unlink(copy)
        os.unlink(copy + pe.WEIGHTS_SUFFIX)


def _close(descriptor: int, handles: list[int], copy: str) -> None:
    for handle in map(ctypes.c_void_p, handles):
        if host.SYSTEM == "windows":
            host.windows_library("kernel32").FreeLibrary(handle)
        else:
            ctypes.CDLL(None).dlclose(handle)
    os.close(descriptor)
    if copy:
        _remove(copy)


class LibraryFile:
    """It owns the descriptor, so whatever happens to the path, it is this file that is described,
    loaded and pickled."""

    def __init__(self, descriptor: int, path: str = "", is_copy: bool = False) -> None:
        self._descriptor, self._path = descriptor, path
        #: Another that has to live as long as this one.
        self._original: LibraryFile | None = None
        self._handles: list[int] = []
        self._copy = path if is_copy else ""
        # At exit, a daemon thread may still be in a call.
        weakref.finalize(self, _close, descriptor, self._handles, self._copy).atexit = False

    @staticmethod
    def at(path: str | os.PathLike[str]) -> LibraryFile:
        return LibraryFile(host.open_for_reading(path), os.path.realpath(path))

    @staticmethod
    def holding(contents: bytes, weights: bytes = b"") -> LibraryFile:
        """Only Linux loads a file that has no name."""
        if sys.platform == "linux":
            with open(os.memfd_create("ircomp"), "wb") as file:
                file.write(contents)
                file.flush()
                return LibraryFile(os.dup(file.fileno()))
        import tempfile

        if host.SYSTEM == "windows":  # It deletes none that some process has open.
            for old in Path(tempfile.gettempdir()).glob(f"{_COPY}*.dll"):
                _remove(str(old))
        descriptor, path = tempfile.mkstemp(host.LIBRARY_SUFFIX, _COPY)
        with open(descriptor, "wb") as file:
            file.write(contents)
            file.flush()
            copy = LibraryFile(host.open_for_reading(path), path, is_copy=True)
        if weights:
            Path(path + pe.WEIGHTS_SUFFIX).write_bytes(weights)
        return copy

    def contents(self) -> tuple[bytes, ...]:
        """The arguments of ``holding``."""
        with mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ) as image:
            if host.SYSTEM == "windows":
                with suppress(FileNotFoundError):
                    return image[:], Path(f"{self._path}{pe.WEIGHTS_SUFFIX}").read_bytes()
            return (image[:],)

    def description(self) -> Description:
        try:
            with mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ) as image:
                section, is_shared = _section(image)
            description = Description.from_json(section.partition(b"\0")[0])
        except _DAMAGE:
            raise Error("it is not a library made by ircomp, or it is damaged") from None
        if not is_shared:
            suffix = host.LIBRARY_SUFFIX
            raise Error(f"it is not a shared library: compile to a name that ends in {suffix}")
        return description

    def load(self) -> ctypes.CDLL:
        """It stays loaded as long as this object lives. A loader answers a name that it has seen
        with the old code, whatever file has that name now."""
        if sys.platform == "linux":
            detour = f"{next(_loads):b}".replace("0", "/").replace("1", "./")
            name = f"{os.path.realpath('/proc/self')}/fd/{detour}{self._descriptor}"
        else:
            name = self._path
            earlier = _by_name.setdefault(self._path, self)
            if not os.path.sameopenfile(earlier._descriptor, self._descriptor):
                self._original = LibraryFile.holding(*self.contents())
                return self._original.load()
            self._original = earlier if earlier is not self else None
        library = ctypes.CDLL(name)
        self._handles.append(library._handle)
        if self._copy:
            _remove(self._copy)
        return library
