"""Noticing that a weight has changed, mostly without reading it.

PyTorch's own records miss writes through ``.data``, NumPy, DLPack and pointers, so it is the memory
that is watched. Where the kernel does not report writes to it, each call reads it.
"""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

import ircomp
from ircomp.cache.modules import image_of
from ircomp.runtime.library import Compiled, Image
from ircomp.torch_backend.pages import Mappings, protect, whole_pages

#: Fewer bytes than this are compared with a copy faster than the kernel is asked.
_FEWEST_BYTES = 16 << 10
_WORDS = 1024
#: Each row's sum of products with random keys, which a change keeps with a chance of 2^-32.
_ROW_HASHES = f"""
func.func @main(%rows: tensor<?x{_WORDS}xi32>, %keys: tensor<{_WORDS}xi32>) -> tensor<?xi64> {{
  %first = arith.constant 0 : index
  %zero = arith.constant 0 : i64
  %count = tensor.dim %rows, %first : tensor<?x{_WORDS}xi32>
  %empty = tensor.empty(%count) : tensor<?xi64>
  %zeros = linalg.fill ins(%zero : i64) outs(%empty : tensor<?xi64>) -> tensor<?xi64>
  %sums = linalg.matvec ins(%rows, %keys : tensor<?x{_WORDS}xi32>, tensor<{_WORDS}xi32>)
    outs(%zeros : tensor<?xi64>) -> tensor<?xi64>
  return %sums : tensor<?xi64>
}}"""
_KEYS = np.random.default_rng(0).integers(1, 1 << 31, _WORDS, np.int32)


def is_weight(x: Any) -> bool:
    """Dynamo marks the parameters, buffers and other tensors of modules."""
    return isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")


def _memory(start: int, stop: int) -> memoryview:
    return memoryview((ctypes.c_char * (stop - start)).from_address(start))


@cache
def _hashing_code() -> Image:
    return image_of(ircomp.compile(ircomp.parse(_ROW_HASHES), threads=1))


@cache
def _hasher(threads: int) -> Callable[..., Any]:
    return Compiled(_hashing_code(), threads)["main"]


def _quick_hash(pages: range) -> int:
    """At the speed of memory, several times that of a CRC."""
    rows = np.frombuffer(_memory(pages.start, pages.stop), np.int32).reshape(-1, _WORDS)
    return zlib.crc32(_hasher(torch.get_num_threads())(rows, _KEYS))


class Watch:
    def __init__(self, x: torch.Tensor, mappings: Mappings) -> None:
        self._start_on(x, mappings)

    def _start_on(self, x: torch.Tensor, mappings: Mappings) -> None:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
        self._address = start = x.data_ptr()
        stop = start + (last + 1) * x.itemsize if x.numel() else start
        self._inner = inner = whole_pages(range(start, stop))
        self._pages = self._hash = None
        ends = [(start, stop)]
        if len(inner) >= _FEWEST_BYTES:
            ends = [(start, inner.start), (inner.stop, stop)]  # Their pages hold other things too.
            self._pages = protect(inner, mappings)
            self._hash = None if self._pages else _quick_hash(inner)
        self._copies = [(bytes(part := _memory(*end)), part) for end in ends]
        self._checksum = zlib.crc32(_memory(start, stop))

    def _is_untouched(self, x: torch.Tensor) -> bool:
        if x.data_ptr() != self._address:
            return False
        for copy, part in self._copies:
            if not copy.startswith(part):  # Unlike ==, this is a memcmp.
                return False
        if self._pages:
            return not self._pages.were_written()
        return self._hash is None or self._hash == _quick_hash(self._inner)

    def has_changed(self, x: torch.Tensor, mappings: Mappings) -> bool:
        """Since the last time that this was asked."""
        if self._is_untouched(x):
            return False
        before = self._checksum
        self._start_on(x, mappings)
        return self._checksum != before
