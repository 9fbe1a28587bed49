"""Windows loads no image of 2 GB, so larger weights are a file beside the DLL, which maps it.

The file and the DLL hold the same digest, so that weights from another build are refused.
"""

import hashlib
import struct
from pathlib import Path

from ircomp.backend.formats.pe.dll import WEIGHTS_OFFSET
from ircomp.backend.formats.pe.link import Image
from ircomp.backend.header import MARK
from ircomp.backend.runtime.language import (
    I32,
    I64,
    NULL,
    U64,
    U256,
    Place,
    Pointer,
    call,
    copy,
    of_library,
    return_if,
    return_now,
    seldom_run,
    stack,
    static,
    string,
    variable,
    when,
)
from ircomp.runtime.pe import WEIGHTS_SUFFIX

#: It leaves room for the code.
MOST_INSIDE = 1_800_000_000
_DIGEST_AT = 128
#: The linker fills these variables. The size is zero where the weights are inside.
_SIZE, _DIGEST = "weights_file_size", "weights_digest"
_LONGEST_PATH = 32768
_MODULE_FROM_ADDRESS = 6
_GENERIC_READ, _FILE_SHARE_READ, _OPEN_EXISTING = -(1 << 31), 1, 3
_PAGE_READONLY, _FILE_MAP_READ = 2, 4
_DLL_PROCESS_DETACH = 0
_MISSING = f"the DLL needs the file that was written with it, of its own name and {WEIGHTS_SUFFIX}"


def move_out(image: Image, path: Path, size: int) -> None:
    """``path`` holds only the weights so far, and gives its name up to the DLL."""
    with path.open("r+b") as file:
        file.truncate(WEIGHTS_OFFSET + size)
        digest = hashlib.file_digest(file, "sha256").digest()
        file.seek(0)
        file.write(f"{MARK}a DLL's weights\n".encode().ljust(_DIGEST_AT, b"\0") + digest)
    path.rename(path.with_name(path.name + WEIGHTS_SUFFIX))
    image.local_symbols[f"rt.{_SIZE}"].write(struct.pack("<q", WEIGHTS_OFFSET + size))
    image.local_symbols[f"rt.{_DIGEST}"].write(digest)


def _view() -> Place[Pointer]:
    return static("weights_view", Pointer)


def _open_file() -> Pointer:
    module = variable(NULL)
    path = stack(2 * (_LONGEST_PATH + len(WEIGHTS_SUFFIX) + 1))
    call(I32, "GetModuleHandleExW", _MODULE_FROM_ADDRESS, _view().address, module.address)
    length = I64.of(call(I32, "GetModuleFileNameW", module.value, path, _LONGEST_PATH))
    wide = (WEIGHTS_SUFFIX + "\0").encode("utf-16-le").decode()
    copy(path + length * 2, string(wide), len(wide))
    rights = _GENERIC_READ, _FILE_SHARE_READ
    return call(Pointer, "CreateFileW", path, *rights, NULL, _OPEN_EXISTING, 0, NULL)


@seldom_run
def map_weights() -> Pointer:
    """Null if the file is missing or is another one."""
    file = _open_file()
    size = variable(I64(0))
    view = variable(NULL)
    return_if(I64.of(file) == -1, NULL)
    call(I32, "GetFileSizeEx", file, size.address)
    with when(size.value == static(_SIZE, I64).value):
        mapping = call(Pointer, "CreateFileMappingW", file, NULL, _PAGE_READONLY, 0, 0, NULL)
        view.value = call(Pointer, "MapViewOfFile", mapping, _FILE_MAP_READ, 0, 0, U64(0))
        call(I32, "CloseHandle", mapping)
    call(I32, "CloseHandle", file)
    return_if(view.value.is_null, NULL)
    with when((view.value + _DIGEST_AT).place(U256).value != static(_DIGEST, U256).value):
        call(I32, "UnmapViewOfFile", view.value)
        return_now(NULL)
    return view.value


@seldom_run
def open_weights() -> Pointer:
    return_if(static(_SIZE, I64).value == 0, NULL)
    with when(_view().load().is_null):
        mapped = map_weights()
        return_if(mapped.is_null, string(_MISSING))
        with when(~_view().replace(NULL, mapped)):  # Another thread was quicker.
            call(I32, "UnmapViewOfFile", mapped)
    pointer = of_library("weights_pointer").place(Pointer).value
    pointer.place(Pointer).store(_view().load() + WEIGHTS_OFFSET)
    return NULL


@seldom_run
def dll_main(module: Pointer, reason: I32, reserved: Pointer) -> I32:
    with when((reason == _DLL_PROCESS_DETACH) & ~_view().value.is_null):
        call(I32, "UnmapViewOfFile", _view().value)
    return I32(1)
