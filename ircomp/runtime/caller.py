"""Calling the C interface. ctypes releases the GIL for the length of each call."""

from __future__ import annotations

import ctypes
import math
import re
import struct
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, c_char_p, c_int, c_int64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ircomp.dtypes import named_dtype
from ircomp.errors import Error
from ircomp.runtime.description import MAX_INTERFACE_RANK, Description, Export
from ircomp.runtime.signature import NARROW_INTEGERS, checked_arguments, in_order, returned

MAX_THREADS = 1024
_TENSOR_WORDS = 1 + MAX_INTERFACE_RANK
_CONTIGUOUS_AND_ALIGNED = 0x101
_CACHE_LINE = 64
#: Below this size, aligning a result takes longer than it can save.
_ALIGN_FROM_BYTES = 16 << 10
_REMEMBERED_SHAPES = 256
_SIZES = re.compile(r": -?\d+ is (not|more than) -?\d+$")
_OBJECT_HEADER_BYTES = object.__basicsize__
_word_at = ctypes.c_size_t.from_address

Shape = tuple[int, ...]


class Image(ABC):
    """Machine code that stays in this process as long as the object lives. It pickles."""

    description: Description

    @abstractmethod
    def address(self, symbol: str) -> int: ...


class Contexts:
    """As many contexts as there have been calls at the same time; or, if they hold state, one,
    for which callers take turns."""

    def __init__(self, image: Image, threads: int | None) -> None:
        if threads is not None and not (
            isinstance(threads, int | np.integer) and 0 <= threads <= MAX_THREADS
        ):
            raise Error(f"threads must be from 1 to {MAX_THREADS}, or 0 for all, not {threads!r}")
        self.image, self.threads = image, int(threads or 0)
        self.turn = threading.Lock() if image.description.has_state else None
        self._all: list[int] = []
        self.free_result = self._bind("result_free", None, c_void_p)
        destroy = self._bind("context_destroy", None, c_void_p)
        # At exit, a daemon thread may still be in a call.
        weakref.finalize(self, _destroy_all, destroy, self._all, image).atexit = False
        #: A caller pops one and appends it again; both are atomic.
        self.idle = [self.create()]

    def _bind(self, name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
        address = self.image.address(f"{self.image.description.prefix}_{name}")
        return CFUNCTYPE(result, *parameters)(address)

    def create(self) -> int:
        context: int | None = self._bind("context_create", c_void_p, c_int)(self.threads)
        if context is None:
            raise Error(self._bind("context_error", c_char_p, c_void_p)(None).decode())
        self._all.append(context)
        return context

    def reset(self) -> None:
        if self.turn:
            with self.turn:
                self._bind("context_reset", None, c_void_p)(self._all[0])

    def failure(self, context: int, status: int) -> Error:
        """The description has the error's place, and the library's text adds any sizes."""
        error = self.image.description.error(status)
        text = self._bind("context_error", c_char_p, c_void_p)(context).decode(errors="replace")
        sizes = _SIZES.search(text)
        is_added = sizes and not error.message.endswith(sizes[0])
        return Error(error.message + sizes[0], error.location) if sizes and is_added else error

    def take_counters(self) -> list[int]:
        count = self.image.description.counters
        total = np.zeros(count, np.int64)
        for context in self._all if count else ():
            address = self._bind("context_counters", c_void_p, c_void_p)(context)
            counters = np.ctypeslib.as_array((c_int64 * count).from_address(address))
            total += counters
            counters[:] = 0
        return list(map(int, total))

    def __reduce__(self) -> tuple[object, ...]:
        return Contexts, (self.image, self.threads)


def _destroy_all(destroy: Callable[[int], None], contexts: list[int], image: Image) -> None:
    """``image`` is passed so that the code outlives the threads that run it."""
    for context in contexts:
        destroy(context)


def _address(array: NDArray[Any]) -> int:
    """The field that NumPy's ``PyArray_DATA`` reads. ``array.ctypes.data`` is ten times slower."""
    return _word_at(id(array) + _OBJECT_HEADER_BYTES).value


def _new_result(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    size = math.prod(shape) * dtype.itemsize
    try:
        if size < _ALIGN_FROM_BYTES:
            return np.empty(shape, dtype)
        raw = np.empty(size + _CACHE_LINE, np.uint8)
        return np.ndarray(shape, dtype, raw, -_address(raw) % _CACHE_LINE)
    except (MemoryError, ValueError):
        raise Error(f"out of memory for a result of shape {shape}") from None


class Function:
    """A compiled function. Its methods are written for the time that a small call takes."""

    def __init__(self, contexts: Contexts, export: Export) -> None:
        self._contexts, self._export, self.signature = contexts, export, export.signature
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
        arguments, tensors = self._pack(*words), self._new_tensors()
        if not shapes:
            self._run(self._query, arguments, tensors)
            shapes = self._shapes_in(tensors)
        if True in self._export.allocated:
            return self._call_allocating(arguments, tensors, shapes)
        results = list(map(_new_result, shapes, self._dtypes))
        for place, result in zip(self._places, results):
            tensors[place] = _address(result)
        self._run(self._call, arguments, tensors)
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

    def _run(self, entry: Callable[..., int], arguments: bytes, tensors: Any) -> None:
        contexts = self._contexts
        if contexts.turn:
            with contexts.turn:
                if status := entry(contexts.idle[0], arguments, tensors):
                    raise contexts.failure(contexts.idle[0], status)
            return
        try:
            context = contexts.idle.pop()
        except IndexError:
            context = contexts.create()
        try:
            if status := entry(context, arguments, tensors):
                raise contexts.failure(context, status)
        finally:
            contexts.idle.append(context)

    def _shapes_in(self, tensors: Any) -> list[Shape]:
        return [
            tuple(tensors[place + 1 : place + 1 + len(port.shape)])
            for place, port in zip(self._places, self.signature.results)
        ]

    def _call_allocating(self, arguments: bytes, tensors: Any, shapes: list[Shape]) -> Any:
        """Results that the library allocates are copied, so that they outlive it."""
        places, dtypes = self._places, self._dtypes
        theirs = [n for n, allocated in enumerate(self._export.allocated) if allocated]
        results = [_new_result(() if n in theirs else s, dtypes[n]) for n, s in enumerate(shapes)]
        for n, result in enumerate(results):
            tensors[places[n]] = 0 if n in theirs else _address(result)
        try:
            self._run(self._call, arguments, tensors)
            shapes = self._shapes_in(tensors)
            for n in theirs:
                results[n] = _new_result(shapes[n], dtypes[n])
                ctypes.memmove(_address(results[n]), tensors[places[n]], results[n].nbytes)
        finally:
            for n in theirs:
                self._contexts.free_result(tensors[places[n]])
        return returned(self.signature, results)

    def __reduce__(self) -> tuple[object, ...]:
        return Function, (self._contexts, self._export)

    def __repr__(self) -> str:
        return f"<ircomp function {self.signature}>"
