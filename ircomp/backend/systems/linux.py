"""Linux, with glibc or musl. Symbols are not versioned, so none is used whose older versions behave
differently, as those of ``pthread_cond_*`` and ``sched_getaffinity`` do."""

from collections.abc import Iterable
from itertools import tee
from pathlib import Path
from typing import ClassVar

from ircomp import host
from ircomp.backend.formats import archive
from ircomp.backend.formats.elf import layout, link
from ircomp.backend.formats.elf.loader import LoadedCode, system_function
from ircomp.backend.runtime.language import (
    I32,
    I64,
    NULL,
    U64,
    U256,
    Bool,
    Integer,
    Place,
    Pointer,
    call,
    select,
    stack,
    variable,
    when,
)
from ircomp.backend.runtime.memory import round_up
from ircomp.backend.runtime.processors import X86, AArch64, Processor
from ircomp.backend.runtime.records import Event
from ircomp.backend.systems.linux_cores import MASK_BYTES, usable_cores
from ircomp.backend.systems.posix import Posix
from ircomp.backend.systems.system import System
from ircomp.backend.weights import Weights
from ircomp.runtime.description import SECTION
from ircomp.targets.features import AT_HWCAP, AT_HWCAP2

_SYSTEM_CALLS = {
    "x86_64": {"futex": 202, "getrandom": 318, "sched_getaffinity": 204},
    "aarch64": {"futex": 98, "getrandom": 278, "sched_getaffinity": 123},
}
_FUTEX_WAIT_PRIVATE, _FUTEX_WAKE_PRIVATE = 128, 129
_MADV_HUGEPAGE, _MADV_NOHUGEPAGE = 14, 15
_GRND_NONBLOCK = 1


def _hardware_capabilities() -> U256:
    low, high = (U256.of(call(U64, "getauxval", U64(kind))) for kind in (AT_HWCAP, AT_HWCAP2))
    return high << 64 | low


def _check_imports(objects: Iterable[bytes]) -> None:
    """Only this system's own libraries can be asked."""
    for name in link.imports_of(objects) if host.SYSTEM == "linux" else ():
        system_function(name)


class Linux(Posix, System):
    name, title, suffix = "linux", "Linux", ".so"
    usual_targets: ClassVar = {"x86_64": "x86-64-v3", "aarch64": "armv8-a"}
    weights_section, description_section = layout.WEIGHTS_SECTION, SECTION
    weights_offset = layout.WEIGHTS_OFFSET
    huge_page = 2 << 20
    map_anonymous = 0x20
    clock_id, coarse_clock_id = 1, 6  # CLOCK_MONOTONIC, CLOCK_MONOTONIC_COARSE

    @property
    def triple(self) -> str:
        return f"{self.arch}-unknown-linux-gnu"

    @property
    def processor(self) -> Processor:
        return X86() if self.arch == "x86_64" else AArch64(_hardware_capabilities)

    def _system_call(self, name: str, *arguments: Integer | Pointer | int) -> I64:
        return call(I64, "syscall", I64(_SYSTEM_CALLS[self.arch][name]), *arguments, fixed=1)

    def map_pages(self, size: U64, are_huge: Bool) -> Pointer:
        """Huge pages need an aligned start: map one more, and give back what lies on each side."""
        unit = select(are_huge, U64(self.huge_page), self.page_size())
        mapped = super().map_pages(size + unit, are_huge)
        start = variable(NULL)
        with when(~mapped.is_null):
            before = round_up(U64.of(mapped), unit) - U64.of(mapped)
            start.value = mapped + before
            self.unmap_pages(mapped, before)
            self.unmap_pages(start.value + size, unit - before)
            advice = select(are_huge, I32(_MADV_HUGEPAGE), _MADV_NOHUGEPAGE)
            call(I32, "madvise", start.value, size, advice)
        return start.value

    def randomize(self, bits: Place[I64]) -> None:
        self._system_call("getrandom", bits.address, U64(I64.size), _GRND_NONBLOCK)

    def cores(self) -> I64:
        mask = stack(MASK_BYTES)
        return usable_cores(mask, self._system_call("sched_getaffinity", 0, MASK_BYTES, mask))

    def prepare_event(self, event: Event) -> None:
        """A futex is only a word."""

    def sleep(self, event: Event, seen: I32) -> None:
        self._system_call("futex", event, _FUTEX_WAIT_PRIVATE, seen, NULL)

    def wake(self, event: Event, count: I32) -> None:
        self._system_call("futex", event, _FUTEX_WAKE_PRIVATE, count)

    def write_library(self, objects: Iterable[bytes], weights: Weights, path: Path) -> None:
        objects, again = tee(objects)
        link.write_shared(objects, weights, self.arch, path)
        _check_imports(again)

    def write_object(self, code: bytes, weights: Weights, path: Path, exports: list[str]) -> None:
        _check_imports([code])
        archive.write(link.with_weights(code, weights), weights, path, archive.gnu_index(exports))

    def load(self, objects: Iterable[bytes]) -> LoadedCode:
        return LoadedCode(objects, self.arch)
