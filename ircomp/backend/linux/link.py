"""Object files with their weights, and shared libraries made of them by the system's linker."""

from __future__ import annotations

import platform
import shutil
import subprocess
from pathlib import Path

from ircomp.backend.assemble import WEIGHTS_SECTION
from ircomp.backend.generated import Weights
from ircomp.errors import Error
from ircomp.plan.memory import ALIGNMENT
from ircomp.runtime.elf import Elf

_NEEDED = ("libm.so.6", "libpthread.so.0", "libc.so.6")
# Code reaches its data by 32-bit offsets, so the weights must not come between them.
_WEIGHTS_FIRST = (
    f"SECTIONS {{ {WEIGHTS_SECTION} : {{ *({WEIGHTS_SECTION}) }} }} INSERT AFTER .dynstr;"
)


def write_object(code: bytes, weights: Weights, path: Path) -> None:
    """The weights are appended one by one, and their section is pointed at them."""
    start, size = -(-len(code) // ALIGNMENT) * ALIGNMENT, max(weights.size, 1)
    with path.open("wb") as file:
        file.write(Elf(code).with_section_at(WEIGHTS_SECTION, start, size))
        for offset, raw in weights.chunks():
            file.seek(start + offset)
            file.write(raw.data)
        file.truncate(start + size)


def find_linker(arch: str) -> str:
    native = arch == platform.machine()
    names = ("ld" if native else f"{arch}-linux-gnu-ld", "ld.lld")
    for name in names:
        if found := shutil.which(name):
            return str(Path(found).absolute())
    package = "binutils" if native else f"binutils-{arch.replace('_', '-')}-linux-gnu"
    raise Error(
        f"linking needs {' or '.join(names)}: install the package {package} or lld, "
        "or name an output that ends in .o"
    )


def link(linker: str, object_file: Path, empty_object: bytes) -> Path:
    """Link in the object file's directory, which is the caller's to remove."""
    folder = object_file.parent

    def run(*arguments: str) -> None:
        command = [linker, "-shared", *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace")
        if done.returncode:
            raise Error(f"{linker} failed: {done.stderr.strip() or f'status {done.returncode}'}")

    # The target's libc need not be here: empty libraries of the same names say what is needed.
    (folder / "empty.o").write_bytes(empty_object)
    run("empty.o", "-o", "empty.so")
    for name in _NEEDED:
        shutil.copyfile(folder / "empty.so", folder / name)
    (folder / "layout.ld").write_text(_WEIGHTS_FIRST)
    run(
        *("-T", "layout.ld", "-z", "now", "-z", "relro", "-z", "noexecstack", "-Bsymbolic"),
        *(object_file.name, "--no-as-needed", *_NEEDED, "-o", "linked.so"),
    )
    return folder / "linked.so"
