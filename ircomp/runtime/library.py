"""Loading a shared library, and the program that compiled code is to Python."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from ircomp import host
from ircomp.errors import Error
from ircomp.runtime.caller import Function
from ircomp.runtime.contexts import Contexts, Image
from ircomp.runtime.description import Description
from ircomp.runtime.files import LibraryFile
from ircomp.runtime.pool import join_pool
from ircomp.runtime.signature import Program

__all__ = ["Compiled", "Image", "load", "require_host"]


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
    if description.arch != host.ARCH:
        raise Error(
            f"code for {description.targets[0]} ({description.arch}) "
            f"cannot run on this {host.ARCH} host"
        )
    if description.system != host.SYSTEM:
        raise Error(f"code for {description.system} cannot run on {host.SYSTEM}")


def load(path: str | os.PathLike[str], threads: int | None = None) -> Compiled:
    """The functions of a compiled library. ``threads`` defaults to the usable physical cores."""
    try:
        image = _SharedLibrary(LibraryFile.at(path))
    except OSError as error:
        raise Error(f"cannot load {path}: {error.strerror or error}") from None
    except Error as error:
        raise Error(f"cannot load {path}: {error.message}") from None
    return Compiled(image, threads)


class _SharedLibrary(Image):
    def __init__(self, file: LibraryFile) -> None:
        self._file = file
        self.description = file.description()
        require_host(self.description)
        self._library = file.load()
        join_pool(self)

    def address(self, symbol: str) -> int:
        try:
            return ctypes.addressof(ctypes.c_char.in_dll(self._library, symbol))
        except ValueError:
            raise Error(f"the library is damaged: it has no {symbol}") from None

    def __reduce__(self) -> tuple[object, ...]:
        return _from_bytes, self._file.contents()


def _from_bytes(*contents: bytes) -> _SharedLibrary:
    return _SharedLibrary(LibraryFile.holding(*contents))
