"""From generated functions to something that can be called: files, or code in this process."""

from __future__ import annotations

import ctypes
import mmap
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from ircomp.backend import blocks
from ircomp.backend.assemble import WEIGHTS_POINTER, assemble, describe, identifier
from ircomp.backend.batches import Batches, batches
from ircomp.backend.generated import Generated
from ircomp.backend.header import header, header_beside
from ircomp.backend.linux.link import weights_written_ahead, write_object, write_shared
from ircomp.backend.linux.loader import LoadedCode, system_function
from ircomp.backend.llvm import machine_code
from ircomp.backend.weights import Weights
from ircomp.errors import Error
from ircomp.runtime.description import Description
from ircomp.runtime.elf import Elf
from ircomp.runtime.library import Compiled, Image, require_host
from ircomp.runtime.pool import join_pool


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


class Draft(NamedTuple):
    """A file that is to become a library, and the weights that are on their way into it."""

    path: Path
    weights: Weights


@contextmanager
def draft_of(output: Path) -> Iterator[Draft]:
    """Only finished files are moved into place, which also spares a library that is loaded."""
    try:
        check_output(output)
        with tempfile.TemporaryDirectory(prefix=".ircomp-", dir=output.parent) as folder:
            path = Path(folder, "code")
            is_object = output.suffix == ".o"
            with nullcontext(Weights()) if is_object else weights_written_ahead(path) as weights:
                yield Draft(path, weights)
    except OSError as error:
        raise Error(f"cannot write {output}: {error.strerror}") from None


def write_library(
    generated: Generated, output: Path, begun: Batches | None = None, draft: Draft | None = None
) -> None:
    """Write a shared library, or an object file if the suffix is ``.o``, and its header."""
    stem = identifier(output.stem)
    description = describe(generated, stem if stem[:1].isalpha() else identifier(f"ircomp_{stem}"))
    with nullcontext(draft) if draft else draft_of(output) as (made, _):
        made_header = made.with_suffix(".h")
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


class _InProcess(Image):
    def __init__(
        self,
        description: Description,
        objects: list[bytes],
        weights: mmap.mmap | bytes,
        links: Sequence[blocks.Link] = (),
    ) -> None:
        require_host(description)
        self.description, self._objects, self._links = description, objects, links
        self._weights = blocks.copied(weights) if isinstance(weights, bytes) else weights
        blocks.resolve(self._weights, links)
        self._find = LoadedCode(objects, description.arch).address
        pointer = ctypes.c_void_p.from_address(self._find(WEIGHTS_POINTER))
        pointer.value = blocks.address_of(self._weights)
        join_pool(self)

    def address(self, symbol: str) -> int:
        return self._find(symbol)

    def __reduce__(self) -> tuple[object, ...]:
        return _InProcess, (self.description, self._objects, self._weights[:], self._links)


def jit(generated: Generated, threads: int | None = None, begun: Batches | None = None) -> Compiled:
    """The same code as a library's, loaded into this process with no file."""
    description = describe(generated, "ircomp")
    require_host(description)
    with _compiling(generated, description, begun) as running:
        own, links = blocks.written(generated.weights), blocks.shared(generated.weights)
        return Compiled(_InProcess(description, list(running.objects()), own, links), threads)
