"""The thread pool that all compiled code in this process shares: ``backend/runtime/pool.py``."""

from __future__ import annotations

import ctypes

from ircomp import host
from ircomp.errors import Error
from ircomp.runtime.contexts import MAX_THREADS, Image

#: The name changes with the pool's layout, so code that expects another keeps its own threads.
USE_POOL = "use_pool_1"
#: Of the job, of each of three events, and of each thread's share.
_PART_BYTES = 128


def _new_pool() -> int:
    """It is never freed, since workers may still be waiting on it as the interpreter ends."""
    allocate = host.c_library().calloc
    allocate.restype = ctypes.c_void_p
    address: int | None = allocate(MAX_THREADS + 5, _PART_BYTES)
    if address is None:
        raise MemoryError
    return address + -address % _PART_BYTES


_POOL = _new_pool()


def join_pool(image: Image) -> None:
    """Make the contexts that are created from now on use the pool, if the code knows of it."""
    try:
        address = image.address(f"{image.description.prefix}_{USE_POOL}")
    except Error:
        return
    if address:
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)(_POOL)
