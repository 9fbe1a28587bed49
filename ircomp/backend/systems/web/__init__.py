"""WebAssembly, for browsers and Node. A module imports nothing, so it has one thread and no clock,
and brings its own allocator and mathematics."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

from ircomp.backend.formats import lld, wasm
from ircomp.backend.llvm import libm, machine_code
from ircomp.backend.runtime import memory
from ircomp.backend.runtime.language import (
    I64,
    U64,
    Bool,
    Function,
    Place,
    Pointer,
    function,
    static,
)
from ircomp.backend.runtime.processors import Processor
from ircomp.backend.systems.system import WEIGHTS_POINTER, System
from ircomp.backend.systems.web import heap, javascript
from ircomp.backend.weights import Weights
from ircomp.runtime.description import Description
from ircomp.targets import Target, parse_target

#: An odd number with well-mixed bits: 2**64 over the golden ratio.
_SEED_STEP = 0x9E3779B97F4A7C15 - (1 << 64)


@function
def seed(bits: I64) -> None:
    """The loader has the random bits that the module cannot get."""
    static("seed_bits", I64).value = bits


class Web(System):
    name, title, suffix = "web", "WebAssembly", ".wasm"
    companions = (".mjs", ".d.mts")
    usual_targets: ClassVar = {"wasm32": "wasm32"}
    weights_section, description_section = ".rodata.weights", ".rodata.description"

    @property
    def triple(self) -> str:
        return "wasm32-unknown-unknown"

    @property
    def processor(self) -> Processor:
        return Processor()

    def allocate(self, size: U64) -> Pointer:
        return heap.take(size)

    def free(self, memory: Pointer) -> None:
        heap.release(memory)

    def page_size(self) -> U64:
        return U64(64)

    def map_pages(self, size: U64, are_huge: Bool) -> Pointer:
        return self.allocate(size)

    def unmap_pages(self, start: Pointer, size: U64) -> None:
        self.free(start)

    def forbid_page(self, start: Pointer) -> Bool:
        return Bool(1)

    def clock(self) -> I64:
        return I64(0)

    def randomize(self, bits: Place[I64]) -> None:
        state = static("seed_bits", I64)
        state.value += _SEED_STEP
        bits.value = state.value

    def entry_points(self) -> list[Function[Any]]:
        return [seed]

    @classmethod
    def missing_tool(cls) -> str | None:
        return lld.missing()

    def companion(
        self, suffix: str, description: Description, targets: list[Target], output: Path
    ) -> str:
        if suffix == ".mjs":
            return javascript.loader(description, output.name)
        return javascript.declarations(description)

    def write_library(self, objects: Iterable[bytes], weights: Weights, path: Path) -> None:
        wasm.check_size(weights.size)
        objects = list(objects)
        called = {name for code in objects for name in wasm.imported_functions(code)}
        if wanted := sorted(called & libm.FUNCTIONS.keys()):
            text = libm.module_of(wanted, parse_target(self.arch))
            objects.append(machine_code.object_code(text, self.triple))
        exports = [memory.allocate.name, seed.name]
        wasm.link(objects, exports, weights, WEIGHTS_POINTER, path)
