"""Windows 10 and later, on x86-64."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

from ircomp.backend.formats import archive
from ircomp.backend.formats.pe import dll
from ircomp.backend.formats.pe.link import WEIGHTS_SECTION, Image
from ircomp.backend.formats.pe.loader import LoadedImage
from ircomp.backend.formats.pe.objects import Coff
from ircomp.backend.formats.weights_file import open_library, write_weights
from ircomp.backend.header import MARK
from ircomp.backend.runtime.language import (
    I32,
    I64,
    NULL,
    U32,
    U64,
    Bool,
    Field,
    Function,
    Part,
    Place,
    Pointer,
    Record,
    call,
    counting,
    run,
    select,
    stack,
    variable,
    when,
)
from ircomp.backend.runtime.primitives import Threads
from ircomp.backend.runtime.processors import X86, Processor, machine_code
from ircomp.backend.runtime.records import Event
from ircomp.backend.systems import windows_weights
from ircomp.backend.systems.system import System
from ircomp.backend.weights import Weights
from ircomp.errors import Error
from ircomp.runtime.description import Description
from ircomp.runtime.pe import DESCRIPTION_SECTION
from ircomp.targets import Target

_MEM_COMMIT_AND_RESERVE, _MEM_RELEASE = 0x3000, 0x8000
_PAGE_NOACCESS, _PAGE_READWRITE = 1, 4
_INFINITE = -1
_RELATION_PROCESSOR_CORE = 0
#: Of cores, caches and packages, in a group of at most 64 CPUs.
_MOST_RELATIONS = 512
#: A stack grows only a page at a time, so a large frame first touches the pages of its rax bytes:
#: mov r10, rsp; mov r11, rsp; sub r11, rax; do { sub r10, 4096; test [r10], al } while r10 > r11
_PROBE_STACK = "4989E2 4989E3 4929C3 4981EA00100000 418402 4D39DA 77F1 C3"
#: What a quoted name in a ``.def`` file cannot hold. No file on Windows has it in its name either.
_NOT_IN_NAMES = re.compile('["\0-\x1f\ud800-\udfff]')


class _Relation(Record):
    cpus = Field(U64)
    kind = Field(I32)
    details = Part(Pointer, 16)


def _library_of(function: str) -> str:
    if "Address" in function:
        return "api-ms-win-core-synch-l1-2-0.dll"
    return "kernel32.dll" if function[0].isupper() else "ucrtbase.dll"


class Windows(Threads, System):
    name, title, suffix = "windows", "Windows", ".dll"
    companions = (".h", ".def")
    usual_targets: ClassVar = {"x86_64": "x86-64-v3"}
    weights_section, description_section = WEIGHTS_SECTION, DESCRIPTION_SECTION
    weights_offset = dll.WEIGHTS_OFFSET

    @property
    def triple(self) -> str:
        return "x86_64-pc-windows-msvc"

    @property
    def processor(self) -> Processor:
        return X86()

    def allocate(self, size: U64) -> Pointer:
        return call(Pointer, "_aligned_malloc", size, U64(64))

    def free(self, memory: Pointer) -> None:
        run("_aligned_free", memory)

    def page_size(self) -> U64:
        return U64(4096)

    def map_pages(self, size: U64, are_huge: Bool) -> Pointer:
        return call(Pointer, "VirtualAlloc", NULL, size, _MEM_COMMIT_AND_RESERVE, _PAGE_READWRITE)

    def unmap_pages(self, start: Pointer, size: U64) -> None:
        call(I32, "VirtualFree", start, U64(0), _MEM_RELEASE)

    def forbid_page(self, start: Pointer) -> Bool:
        return call(I32, "VirtualProtect", start, U64(1), _PAGE_NOACCESS, stack(U32.size)) != 0

    def clock(self) -> I64:
        ticks, rate = variable(I64(0)), variable(I64(1))
        call(I32, "QueryPerformanceCounter", ticks.address)
        call(I32, "QueryPerformanceFrequency", rate.address)
        return ticks.value // rate.value * 10**9 + ticks.value % rate.value * 10**9 // rate.value

    def coarse_clock(self) -> I64:
        return call(I64, "GetTickCount64") * 10**6

    def randomize(self, bits: Place[I64]) -> None:
        for half in range(2):
            call(I32, "rand_s", bits.address.place(U32, half).address)

    def cores(self) -> I64:
        """Those of the process's own group of CPUs."""
        allowed, cores = variable(U64(-1)), variable(I64(0))
        this_process = call(Pointer, "GetCurrentProcess")
        call(I32, "GetProcessAffinityMask", this_process, allowed.address, stack(U64.size))
        # A process with threads in several groups has no mask.
        allowed.value = select(allowed.value != 0, allowed.value, -1)
        size = variable(U32(_MOST_RELATIONS * _Relation.stride))
        relations = _Relation.given(stack(_MOST_RELATIONS * _Relation.stride))
        with when(call(I32, "GetLogicalProcessorInformation", relations, size.address) != 0):
            for number in counting(0, I64.of(size.value) // _Relation.stride):
                is_core = relations[number].kind == _RELATION_PROCESSOR_CORE
                cores.value += I64.of(is_core & (relations[number].cpus & allowed.value != 0))
        return cores.value

    def process(self) -> I32:
        return I32(1)

    def start_thread(self, function: Pointer, argument: Pointer) -> Pointer:
        return call(Pointer, "CreateThread", NULL, U64(0), function, argument, 0, NULL)

    def join_thread(self, handle: Pointer) -> None:
        call(I32, "WaitForSingleObject", handle, _INFINITE)
        call(I32, "CloseHandle", handle)

    def yield_core(self) -> None:
        call(I32, "SwitchToThread")

    def sleep(self, event: Event, seen: I32) -> None:
        call(I32, "WaitOnAddress", event, variable(seen).address, U64(I32.size), _INFINITE)

    def wake(self, event: Event, count: I32) -> None:
        run("WakeByAddressAll", event)

    def open_weights(self) -> Pointer:
        return windows_weights.open_weights()

    def entry_points(self) -> list[Function[Any]]:
        return [windows_weights.dll_main]

    def support(self) -> dict[str, str]:
        """Toolchains do not agree on what the probe is called, so each library has its own."""
        kept = '@llvm.used = appending global [1 x ptr] [ptr @__chkstk], section "llvm.metadata"'
        return {"__chkstk": f"{machine_code('void @__chkstk()', _PROBE_STACK)}\n{kept}"}

    def companion(
        self, suffix: str, description: Description, targets: list[Target], output: Path
    ) -> str:
        header = super().companion(".h", description, targets, output)
        if suffix == ".h":
            return header
        names = re.findall(rf"^\w.*\b({description.prefix}_\w+)\(", header, re.MULTILINE)
        library = _NOT_IN_NAMES.sub("_", output.name)
        opening = f"; {MARK}making an import library", f'LIBRARY "{library}"', "EXPORTS"
        return "\n".join([*opening, *(f"    {name}" for name in names), ""])

    def write_library(self, objects: Iterable[bytes], weights: Weights, path: Path) -> None:
        with open_library(path) as file:
            write_weights(weights, file, dll.WEIGHTS_OFFSET)
        image = Image(objects, _library_of)
        own = image.symbols.keys() - {name for slots in image.slots.values() for name in slots}
        image.export(path.name, (name for name in own if re.fullmatch(r"[A-Za-z]\w*", name)))
        is_apart = weights.size > windows_weights.MOST_INSIDE
        if is_apart:
            windows_weights.move_out(image, path, weights.size)
        image.place(1 if is_apart else max(weights.size, 1))
        with open_library(path) as file:
            dll.write(image, image.symbols[windows_weights.dll_main.name].address, file)

    def write_object(self, code: bytes, weights: Weights, path: Path, exports: list[str]) -> None:
        if weights.size > windows_weights.MOST_INSIDE:
            raise Error(f"a program for Windows cannot hold {weights.size} bytes: write a .dll")
        code = Coff(code).with_section_at(WEIGHTS_SECTION, *archive.weights_place(code, weights))
        archive.write(code, weights, path, archive.gnu_index(exports))

    def load(self, objects: Iterable[bytes]) -> LoadedImage:
        return LoadedImage(Image(objects, _library_of))
