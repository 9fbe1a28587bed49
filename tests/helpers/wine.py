"""Run code for Windows: a MinGW caller, under Wine."""

import os
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from other_cpus import CALLER, Unavailable, caller_input, caller_results

from ircomp.backend.library import write_library

MINGW = "x86_64-w64-mingw32-gcc"
#: What the caller takes from POSIX, in the words of Windows.
_POSIX = r"""
#include <windows.h>
#include <fcntl.h>
#include <io.h>
#define dlopen(name, flags) LoadLibraryA(name)
#define dlsym(library, name) (void *)GetProcAddress(library, name)
#define dlerror() "cannot load the library"
#define mmap(at, bytes, ...) VirtualAlloc(0, bytes, MEM_COMMIT | MEM_RESERVE, PAGE_READWRITE)
#define MAP_FAILED 0
#define mprotect(at, bytes, rights) !VirtualProtect(at, bytes, PAGE_NOACCESS, &(DWORD){0})
__attribute__((constructor)) static void binary(void) { _setmode(0, _O_BINARY); _setmode(1, _O_BINARY); }
"""


def _tool(name):
    if not shutil.which(name):
        raise Unavailable(f"{name} is not installed")
    return name


def wine(*command, cwd, given=b""):
    """Standard output. Setting Wine up takes many seconds, so its folder is kept for later runs."""
    usual = {"WINEDEBUG": "-all", "WINEPREFIX": str(Path.home() / ".cache" / "ircomp-wine")}
    environment = usual | os.environ | {"LC_ALL": "C.UTF-8"}
    Path(environment["WINEPREFIX"]).mkdir(parents=True, exist_ok=True)
    # Wine's own servers inherit standard error, and a pipe would wait for them.
    with tempfile.TemporaryFile() as errors:
        streams = {"input": given, "stdout": subprocess.PIPE, "stderr": errors}
        done = subprocess.run([_tool("wine"), *command], cwd=cwd, env=environment, **streams)
        if done.returncode:
            errors.seek(0)
            raise RuntimeError(f"status {done.returncode}: {errors.read().decode()[-300:]}")
    return done.stdout


@cache
def _caller_program():
    source = _POSIX + re.sub(r"#include <(dlfcn|sys/mman)\.h>", "", CALLER)
    with tempfile.TemporaryDirectory() as folder:
        command = [_tool(MINGW), "-xc", "-", "-o", f"{folder}/caller.exe"]
        subprocess.run(command, input=source.encode(), check=True)
        return Path(folder, "caller.exe").read_bytes()


def call_through_dll(generated, calls):
    """The results of each ``(function, arguments)``, on two threads."""
    entries = generated.variants[0].entries
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "caller.exe").write_bytes(_caller_program())
        write_library(generated, Path(folder, "out.dll"))
        output = wine("./caller.exe", "out.dll", cwd=folder, given=caller_input(entries, calls))
    return caller_results(entries, calls, output)
