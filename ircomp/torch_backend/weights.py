"""Noticing that a weight has changed, without reading it in each call.

A tensor's version number misses writes through ``.data`` and in inference mode. So its memory is
marked copy-on-write, with no other owner. Nothing is then ever copied, but PyTorch clears the mark
whenever it hands that memory to something that may write. Only then is it read again.
"""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import Any

import torch

from ircomp.frontends.torch.tensors import array_of

_is_marked = torch._C._is_cow_tensor


def is_weight(x: Any) -> bool:
    """Dynamo marks the parameters, buffers and other tensors of modules."""
    return isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def _is_private_file(address: int) -> bool:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, rights, _, _, inode, *_ = line.split()
        start, end = (int(place, 16) for place in span.split(b"-"))
        if start <= address < end:
            return rights.endswith(b"p") and inode != b"0"
    return False


def _mark(storage: torch.UntypedStorage) -> bool:
    """Only memory that PyTorch owns can be marked. NumPy or another process may write to any other,
    except the private mapping of a checkpoint, which can therefore be moved."""
    if not storage.resizable() and _is_private_file(storage.data_ptr()):
        storage._swap_data_ptr_(storage.clone())
    if not storage.resizable() or storage.is_shared():
        return False
    storage.ircomp_checksum = zlib.crc32(array_of(_bytes_of(storage)).data)
    try:
        torch._lazy_clone(_bytes_of(storage))
    except RuntimeError:  # Another allocator made it.
        return False
    return True


def fingerprint(x: torch.Tensor) -> tuple[int, int] | None:
    """It changes when the elements do. None if writes to ``x`` cannot be noticed."""
    storage = x.untyped_storage()
    if not (_is_marked(x) and hasattr(storage, "ircomp_checksum")) and not _mark(storage):
        return None
    return storage.ircomp_checksum, x.storage_offset()
