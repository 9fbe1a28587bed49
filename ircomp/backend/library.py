"""From generated functions to something that can be called: files, or code in this process."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from ircomp.backend import blocks
from ircomp.backend.assemble import assemble
from ircomp.backend.batches import Batches, batches
from ircomp.backend.generated import Generated
from ircomp.backend.interface import describe, exported_by, identifier
from ircomp.backend.llvm import machine_code
from ircomp.backend.outputs import Draft, companions_of, draft_of, is_static
from ircomp.backend.systems import system_for
from ircomp.backend.systems.system import WEIGHTS_POINTER
from ircomp.runtime.description import Description
from ircomp.runtime.library import Compiled, Image, require_host
from ircomp.runtime.pool import join_pool


def llvm_text(generated: Generated, prefix: str = "ircomp", optimized: bool = False) -> str:
    system = system_for(generated.arch)
    text = assemble(generated, system, describe(generated, system, prefix))
    return machine_code.optimized_text(text, system.triple) if optimized else text


def assembly(generated: Generated) -> str:
    return machine_code.assembly_text(llvm_text(generated), system_for(generated.arch).triple)


def write_library(
    generated: Generated,
    output: Path,
    begun: Batches | None = None,
    draft: Draft | None = None,
    os_name: str | None = None,
) -> None:
    """Write what the suffix names, and its header. A ``.o`` or a ``.a`` is one module to LLVM."""
    system = system_for(generated.arch, output, os_name)
    stem = identifier(output.stem)
    prefix = stem if stem[:1].isalpha() else identifier(f"ircomp_{stem}")
    description = describe(generated, system, prefix)
    targets = [variant.target for variant in generated.variants]
    with nullcontext(draft) if draft else draft_of(output, os_name) as made:
        for path in companions_of(made.path, type(system)):
            suffix = path.name.removeprefix(output.stem)
            text = system.companion(suffix, description, targets, output)
            path.write_text(text, "utf-8", newline="\n")
        if is_static(output):
            module = assemble(generated, system, description)
            code = machine_code.object_code(module, system.triple)
            system.write_object(code, generated.weights, made.path, exported_by(module))
        else:
            with nullcontext(begun) if begun else batches(system.arch, output, os_name) as running:
                running.finish(generated, description)
                system.write_library(running.objects(), generated.weights, made.path)
        made.finish(output)


class _InProcess(Image):
    def __init__(
        self,
        description: Description,
        objects: list[bytes],
        weights: mmap.mmap | bytes,
        links: Sequence[blocks.Link] = (),
    ) -> None:
        require_host(description)
        self.description = description
        self._objects = objects
        self._links = links
        self._weights = blocks.copied(weights) if isinstance(weights, bytes) else weights
        blocks.resolve(self._weights, links)
        self._find = system_for(description.arch).in_process().load(objects).address
        pointer = ctypes.c_void_p.from_address(self._find(WEIGHTS_POINTER))
        pointer.value = blocks.address_of(self._weights)
        join_pool(self)

    def address(self, symbol: str) -> int:
        return self._find(symbol)

    def __reduce__(self) -> tuple[object, ...]:
        return _InProcess, (self.description, self._objects, self._weights[:], self._links)


def jit(generated: Generated, threads: int | None = None, begun: Batches | None = None) -> Compiled:
    """The same code as a library's, loaded into this process with no file."""
    system = system_for(generated.arch).in_process()
    description = describe(generated, system, "ircomp")
    require_host(description)
    with nullcontext(begun) if begun else batches(system.arch) as running:
        running.finish(generated, description)
        own = blocks.written(generated.weights)
        links = blocks.shared(generated.weights)
        return Compiled(_InProcess(description, list(running.objects()), own, links), threads)
