"""From generated functions to something that can be called: files, or code in this process."""

from __future__ import annotations

import ctypes
import mmap
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np

from ircomp.backend.assemble import WEIGHTS_POINTER, assemble, describe, identifier
from ircomp.backend.batches import Batches, batches
from ircomp.backend.generated import Generated
from ircomp.backend.header import header, header_beside
from ircomp.backend.linux.link import write_object, write_shared
from ircomp.backend.linux.loader import LoadedCode, system_function
from ircomp.backend.llvm import machine_code
from ircomp.errors import Error
from ircomp.runtime.description import Description
from ircomp.runtime.elf import Elf
from ircomp.runtime.library import Compiled, Image, require_host

_HUGE_PAGE = 2 << 20


def llvm_text(generated: Generated, prefix: str = "ircomp", optimized: bool = False) -> str:
    description = describe(generated, prefix)
    text = assemble(generated, description)
    return machine_code.optimized_text(text, description.arch) if optimized else text


def assembly(generated: Generated) -> str:
    return machine_code.assembly_text(llvm_text(generated), generated.variants[0].target.arch)


def check_output(output: Path) -> None:
    """Refuse what can be told before any code is generated."""
    if not output.name or not output.parent.is_dir():
        raise Error(f"cannot write {output}: name a file in a folder that exists")
    if output.suffix == ".h":
        raise Error(f"cannot write {output}: name a .so or .o file")
    for path in (output, output.with_suffix(".h")):
        if path.exists() and not path.is_file():
            raise Error(f"cannot write {path}: it is not a regular file")
    header_beside(output)


def _check_imports(objects: Iterable[bytes]) -> None:
    symbols = [symbol for code in objects for symbol in Elf(code).symbols()]
    known = {"", "_GLOBAL_OFFSET_TABLE_", *(symbol.name for symbol in symbols if symbol.section)}
    for name in dict.fromkeys(symbol.name for symbol in symbols if symbol.name not in known):
        system_function(name)


@contextmanager
def _compiling(
    generated: Generated, description: Description, begun: Batches | None
) -> Iterator[Batches]:
    with nullcontext(begun) if begun else batches(description.arch) as running:
        running.finish(generated, description)
        yield running


def write_library(generated: Generated, output: Path, begun: Batches | None = None) -> None:
    """Write a shared library, or an object file if the suffix is ``.o``, and its header."""
    stem = identifier(output.stem)
    description = describe(generated, stem if stem[:1].isalpha() else identifier(f"ircomp_{stem}"))
    try:
        check_output(output)
        # Only finished files are moved into place, which also spares a library that is loaded.
        with tempfile.TemporaryDirectory(prefix=".ircomp-", dir=output.parent) as folder:
            made, made_header = Path(folder, "code"), Path(folder, "code.h")
            made_header.write_text(header(description, [v.target for v in generated.variants]))
            if output.suffix == ".o":
                code = machine_code.object_code(assemble(generated, description), description.arch)
                _check_imports([code])
                write_object(code, generated.weights, made)
            else:
                with _compiling(generated, description, begun) as running:
                    write_shared(running.objects(), generated.weights, description.arch, made)
                    _check_imports(running.objects())
            header_file = header_beside(output)
            made.replace(output)
            made_header.replace(header_file)
    except OSError as error:
        raise Error(f"cannot write {output}: {error.strerror}") from None


class _InProcess(Image):
    def __init__(
        self, description: Description, objects: list[bytes], weights: mmap.mmap | bytes
    ) -> None:
        require_host(description)
        self.description, self._objects = description, objects
        if isinstance(weights, bytes):
            self._weights = _weights_memory(len(weights))
            self._weights.write(weights)
        else:
            self._weights = weights
        self._find = LoadedCode(objects, description.arch).address
        pointer = ctypes.c_void_p.from_address(self._find(WEIGHTS_POINTER))
        pointer.value = np.frombuffer(self._weights, np.uint8).ctypes.data

    def address(self, symbol: str) -> int:
        return self._find(symbol)

    def __reduce__(self) -> tuple[object, ...]:
        return _InProcess, (self.description, self._objects, self._weights[:])


def _weights_memory(size: int) -> mmap.mmap:
    whole = -(-size // _HUGE_PAGE) * _HUGE_PAGE if size > _HUGE_PAGE else max(size, 1)
    try:
        memory = mmap.mmap(-1, whole, mmap.MAP_PRIVATE)
    except OSError:
        raise Error(f"out of memory for {size} bytes of constants") from None
    with suppress(OSError):  # Not every kernel has huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def jit(generated: Generated, threads: int | None = None, begun: Batches | None = None) -> Compiled:
    """The same code as a library's, loaded into this process with no file."""
    description = describe(generated, "ircomp")
    require_host(description)
    with _compiling(generated, description, begun) as running:
        weights = _weights_memory(generated.weights.size)
        block = np.frombuffer(weights, np.uint8)
        generated.weights.write(lambda offset, raw: np.copyto(block[offset:][: raw.size], raw))
        return Compiled(_InProcess(description, list(running.objects()), weights), threads)
