"""macOS on Apple's processors. This has never run on a Mac."""

from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

from ircomp.backend.formats import archive, lld, macho
from ircomp.backend.formats.elf.layout import WEIGHTS_SECTION
from ircomp.backend.formats.elf.loader import LoadedCode
from ircomp.backend.runtime.language import (
    I32,
    I64,
    NULL,
    U64,
    U256,
    Place,
    Pointer,
    call,
    seldom_run,
    select,
    string,
    variable,
)
from ircomp.backend.runtime.processors import AArch64, Processor
from ircomp.backend.systems.posix import Posix
from ircomp.backend.systems.system import System
from ircomp.backend.weights import Weights
from ircomp.runtime.description import SECTION
from ircomp.runtime.macho import DESCRIPTION_SECTION
from ircomp.targets.features import APPLE_FEATURES, APPLE_OPTIONS, required_bits


@seldom_run
def system_number(name: Pointer) -> I32:
    """Zero if the system has no such name."""
    number, size = variable(I32(0)), variable(U64(I32.size))
    call(I32, "sysctlbyname", name, number.address, size.address, NULL, U64(0))
    return number.value


def _features() -> U256:
    found = U256(required_bits(APPLE_FEATURES))
    for feature, name in APPLE_OPTIONS.items():
        found |= select(system_number(string(name)) != 0, U256(required_bits([feature])), 0)
    return found


class MacOS(Posix, System):
    name, title, suffix = "macos", "macOS", ".dylib"
    usual_targets: ClassVar = {"aarch64": "armv8.4-a+fp16"}
    weights_section = f"__TEXT,{macho.WEIGHTS_SECTION}"
    description_section = f"__TEXT,{DESCRIPTION_SECTION}"
    map_anonymous = 0x1000
    clock_id, coarse_clock_id = 8, 9  # CLOCK_UPTIME_RAW, CLOCK_UPTIME_RAW_APPROX

    @property
    def triple(self) -> str:
        return f"aarch64-apple-macosx{macho.OLDEST_MACOS}"

    @property
    def processor(self) -> Processor:
        return AArch64(_features)

    def randomize(self, bits: Place[I64]) -> None:
        call(I32, "getentropy", bits.address, U64(I64.size))

    def cores(self) -> I64:
        """The fast ones, since every launch would wait for the others."""
        fast = system_number(string("hw.perflevel0.physicalcpu"))
        return I64.of(select(fast > 0, fast, system_number(string("hw.physicalcpu"))))

    @classmethod
    def missing_tool(cls) -> str | None:
        return lld.missing()

    def write_library(self, objects: Iterable[bytes], weights: Weights, path: Path) -> None:
        macho.write_dylib(objects, weights, path)

    def write_object(self, code: bytes, weights: Weights, path: Path, exports: list[str]) -> None:
        index = archive.bsd_index([f"_{name}" for name in exports])
        archive.write(macho.with_weights(code, weights), weights, path, index)

    def in_process(self) -> System:
        return _InProcess(self.arch)


class _InProcess(MacOS):
    """ircomp links ELF itself, and memory has no format, so this is Apple's convention in ELF."""

    weights_section, description_section = WEIGHTS_SECTION, SECTION

    @property
    def triple(self) -> str:
        return f"{super().triple}-elf"

    def load(self, objects: Iterable[bytes]) -> LoadedCode:
        return LoadedCode(objects, self.arch)
