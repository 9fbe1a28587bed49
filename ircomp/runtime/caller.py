"""Calling the C interface. ctypes releases the GIL for the length of each call."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Sequence
from ctypes import CFUNCTYPE, c_char_p, c_int, c_int64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ircomp import host
from ircomp.dtypes import named_dtype
from ircomp.errors import Error
from ircomp.runtime.contexts import Contexts
from ircomp.runtime.description import MAX_INTERFACE_RANK, Export
from ircomp.runtime.signature import NARROW_INTEGERS, checked_arguments, in_order, returned

#: Stored pickles look for ``Contexts`` here.
__all__ = ["Contexts", "Function"]

_TENSOR_WORDS = 1 + MAX_INTERFACE_RANK
_CONTIGUOUS_AND_ALIGNED = 0x101
#: Below this size, aligning a result takes longer than it can save.
_ALIGN_FROM_BYTES = 16 << 10
_REMEMBERED_SHAPES = 256
_OBJECT_HEADER_BYTES = object.__basicsize__
_word_at = ctypes.c_size_t.from_address

Shape = tuple[int, ...]


def _address(array: NDArray[Any]) -> int:
    """The field that NumPy's ``PyArray_DATA`` reads. ``array.ctypes.data`` is ten times slower."""
    return _word_at(id(array) + _OBJECT_HEADER_BYTES).value


def _new_result(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    size = math.prod(shape) * dtype.itemsize
    try:
        if size < _ALIGN_FROM_BYTES:
            return np.empty(shape, dtype)
        raw = np.empty(size + host.CACHE_LINE, np.uint8)
        return np.ndarray(shape, dtype, raw, -_address(raw) % host.CACHE_LINE)
    except (MemoryError, ValueError):
        raise Error(f"out of memory for a result of shape {shape}") from None


class _Adopted:
    """Memory that a library has allocated, as NumPy sees it. It may outlive the library, so the C
    library frees it."""

    _name = "_aligned_free" if host.SYSTEM == "windows" else "free"
    _free = CFUNCTYPE(None, c_void_p)((_name, host.c_library()))

    def __init__(self, address: int, size: int) -> None:
        self._address = address
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1"}

    def __del__(self) -> None:
        self._free(self._address)


class Function:
    """A compiled function. Its methods are written for the time that a small call takes."""

    def __init__(self, contexts: Contexts, export: Export) -> None:
        self._contexts = contexts
        self._export = export
        self.signature = export.signature
        entry = CFUNCTYPE(c_int, c_void_p, c_char_p, c_void_p)
        self._call = entry(contexts.image.address(export.call))
        self._query = entry(contexts.image.address(export.shapes))
        arguments, results = self.signature.arguments, self.signature.results
        self._exact = [
            None if port.element in NARROW_INTEGERS else named_dtype(port.dtype)
            for port in arguments
        ]
        ranks = [len(port.shape) for port in arguments]
        self._pack = struct.Struct(
            "".join(f"P{rank}q{8 * (MAX_INTERFACE_RANK - rank)}x" for rank in ranks)
        ).pack
        self._new_tensors = c_int64 * (_TENSOR_WORDS * len(results))
        self._dtypes = [named_dtype(port.dtype) for port in results]
        self._places = range(0, _TENSOR_WORDS * len(results), _TENSOR_WORDS)
        self._plain = len(results) == 1 and results[0].element not in NARROW_INTEGERS
        #: The results whose memory the caller brings, and those that the library allocates.
        self._ours = [n for n, allocated in enumerate(export.allocated) if not allocated]
        self._theirs = [n for n, allocated in enumerate(export.allocated) if allocated]
        #: Result shapes by argument shapes that passed the check; empty if it takes a query.
        self._known: dict[tuple[Shape, ...], list[Shape]] = {}

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        given = in_order(self.signature, positional, named) if named else positional
        arrays = given if self._are_exact(given) else self._converted(given)
        key = tuple([array.shape for array in arrays])
        shapes = self._known.get(key)
        if shapes is None:
            shapes = self._check(arrays, key)
        words = []
        for array in arrays:
            words += [_address(array), *array.shape]
        arguments = self._pack(*words)
        tensors = self._new_tensors()
        if not shapes and self._ours:
            self._contexts.run(self._query, arguments, tensors)
            shapes = self._shapes_in(tensors)
        if self._theirs:
            return self._call_allocating(arguments, tensors, shapes)
        results = list(map(_new_result, shapes, self._dtypes))
        for place, result in zip(self._places, results):
            tensors[place] = _address(result)
        self._contexts.run(self._call, arguments, tensors)
        return results[0] if self._plain else returned(self.signature, results)

    def _are_exact(self, given: Sequence[Any]) -> bool:
        for array, dtype in zip(given, self._exact):
            if (
                type(array) is not np.ndarray
                or array.dtype is not dtype
                or ~array.flags.num & _CONTIGUOUS_AND_ALIGNED
            ):
                return False
        return len(given) == len(self._exact)

    def _converted(self, given: Sequence[Any]) -> Sequence[NDArray[Any]]:
        try:
            return [
                array.copy() if ~array.flags.num & _CONTIGUOUS_AND_ALIGNED else array
                for array in checked_arguments(self.signature, given)
            ]
        except MemoryError:
            raise Error("out of memory for a contiguous copy of an argument") from None

    def _check(self, arrays: Sequence[NDArray[Any]], key: tuple[Shape, ...]) -> list[Shape]:
        checked_arguments(self.signature, arrays)
        named: dict[object, int] = {
            name: extent
            for port, shape in zip(self.signature.arguments, key)
            for name, extent in zip(port.shape, shape)
            if isinstance(name, str)
        }
        try:
            shapes = [
                tuple(size if isinstance(size, int) else named[size] for size in port.shape)
                for port in self.signature.results
            ]
        except KeyError:
            shapes = []
        if len(self._known) >= _REMEMBERED_SHAPES:
            self._known.clear()
        self._known[key] = shapes
        return shapes

    def _shapes_in(self, tensors: Any) -> list[Shape]:
        return [
            tuple(tensors[place + 1 : place + 1 + len(port.shape)])
            for place, port in zip(self._places, self.signature.results)
        ]

    def _call_allocating(self, arguments: bytes, tensors: Any, shapes: list[Shape]) -> Any:
        """Of the results that the library allocates, small ones are copied."""
        places = self._places
        dtypes = self._dtypes
        theirs = self._theirs
        results: list[Any] = [None] * len(dtypes)
        for n in theirs:
            tensors[places[n]] = 0
        for n in self._ours:
            results[n] = _new_result(shapes[n], dtypes[n])
            tensors[places[n]] = _address(results[n])
        try:
            self._contexts.run(self._call, arguments, tensors)
            shapes = self._shapes_in(tensors)
            for n in theirs:
                size = math.prod(shapes[n]) * dtypes[n].itemsize
                if size < _ALIGN_FROM_BYTES:
                    results[n] = _new_result(shapes[n], dtypes[n])
                    ctypes.memmove(_address(results[n]), tensors[places[n]], size)
                else:
                    address = tensors[places[n]]
                    tensors[places[n]] = 0
                    memory = np.asarray(_Adopted(address, size))
                    results[n] = np.ndarray(shapes[n], dtypes[n], memory)
        finally:
            for n in theirs:
                self._contexts.free_result(tensors[places[n]])
        return returned(self.signature, results)

    def __reduce__(self) -> tuple[object, ...]:
        return Function, (self._contexts, self._export)

    def __repr__(self) -> str:
        return f"<ircomp function {self.signature}>"
