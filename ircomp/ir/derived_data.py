"""Constants that are made of others by a reshape, by stacking, or by a function on arrays."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ircomp.ir import boxes
from ircomp.ir.boxes import Box
from ircomp.ir.data import FEW, Computed, Data, Held, Source
from ircomp.ir.types import Array, ScalarType, sign_extended


class Mapped(Computed):
    """``function(*arrays, *arguments)``, which may as well be given corresponding boxes.

    Each input comes with, for each of its axes, the result's axis that it runs along, or None if
    all of it is needed. An axis of the result that no input runs along is computed whole.
    """

    __slots__ = ("_along", "_arguments", "_function")

    def __init__(
        self,
        function: Callable[..., Array],
        inputs: Sequence[tuple[Data, Sequence[int | None]]],
        shape: Sequence[int],
        dtype: np.dtype[Any],
        *arguments: Hashable,
    ) -> None:
        super().__init__(shape, dtype, (data for data, _ in inputs))
        self._function, self._arguments = function, arguments
        self._along = tuple(tuple(axes) for _, axes in inputs)

    def covering(self, box: Box) -> Box:
        free = {axis for axes in self._along for axis in axes}
        return tuple(box[n] if n in free else range(size) for n, size in enumerate(self.shape))

    def needs(self, box: Box) -> Sequence[tuple[Data, Box]]:
        return [
            (data, tuple(range(size) if n is None else box[n] for n, size in zip(axes, data.shape)))
            for data, axes in zip(self.inputs, self._along)
        ]

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        with np.errstate(all="ignore"):
            found = self._function(*parts, *self._arguments)
            return found.astype(self.dtype, copy=False).reshape(boxes.shape_of(box))

    def recipe(self) -> Hashable:
        function = self._function
        return function.__module__, function.__qualname__, self._along, self._arguments


def _runs(shape: Sequence[int], volumes: Sequence[int]) -> list[slice]:
    """The axes, cut wherever the product of the extents so far is one of ``volumes``."""
    products = list(itertools.accumulate(shape, operator.mul))
    ends = [bisect.bisect_right(products, volume) for volume in volumes]
    return list(map(slice, [0, *ends], ends))


class _Reshaped(Computed):
    """The two shapes fall into runs of axes of equal volume. Each run is reshaped by itself."""

    __slots__ = ("_own", "_theirs")

    def __init__(self, data: Data, shape: Sequence[int]) -> None:
        super().__init__(shape, data.dtype, [data])
        own, theirs = (set(itertools.accumulate(x, operator.mul)) for x in (shape, data.shape))
        volumes = sorted((own & theirs) - {1})
        self._own, self._theirs = _runs(shape, volumes), _runs(data.shape, volumes)

    def _spans(self, box: Box) -> list[range]:
        return [boxes.flat_span(box[run], self.shape[run]) for run in self._own]

    def _around(self, box: Box, shape: Sequence[int], runs: Sequence[slice]) -> Box:
        found = (boxes.contiguous_box(x, shape[run]) for x, run in zip(self._spans(box), runs))
        return tuple(itertools.chain(*found))

    def covering(self, box: Box) -> Box:
        return self._around(box, self.shape, self._own)

    def needs(self, box: Box) -> Sequence[tuple[Data, Box]]:
        return [(self.inputs[0], self._around(box, self.inputs[0].shape, self._theirs))]

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        ((data, given),) = self.needs(box)
        spans = tuple(boxes.flat_span(given[run], data.shape[run]) for run in self._theirs)
        wanted = boxes.slices(tuple(self._spans(box)), spans)
        return parts[0].reshape(boxes.shape_of(spans))[wanted].reshape(boxes.shape_of(box))


def reshaped(data: Data, shape: Sequence[int]) -> Data:
    if isinstance(data, _Reshaped):
        data = data.inputs[0]
    if data.shape == tuple(shape):
        return data
    if data.size <= FEW:
        return Held(data.array().reshape(shape))
    is_view = data.held is None or data.held.flags.c_contiguous or data.is_splat
    return data.reshaped(shape) if isinstance(data, Source) and is_view else _Reshaped(data, shape)


class Stacked(Computed):
    """The inputs along a new first axis."""

    __slots__ = ()

    def __init__(self, rows: Sequence[Data]) -> None:
        super().__init__((len(rows), *rows[0].shape), rows[0].dtype, rows)
        self.steps = 1 + max(row.steps for row in rows)

    def needs(self, box: Box) -> Sequence[tuple[Data, Box]]:
        return [(self.inputs[number], box[1:]) for number in box[0]]

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        return np.stack(parts)


class Entry(Computed):
    """One place along the first axis, which stays as an axis of extent 1."""

    __slots__ = ("_number",)

    def __init__(self, stack: Data, number: int) -> None:
        super().__init__((1, *stack.shape[1:]), stack.dtype, [stack])
        self._number = number

    def needs(self, box: Box) -> Sequence[tuple[Data, Box]]:
        return [(self.inputs[0], (range(self._number, self._number + 1), *box[1:]))]

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        return parts[0]

    def recipe(self) -> Hashable:
        return self._number


def unpacked(raw: Data, element: ScalarType) -> Data:
    """The narrow elements of each byte along a new last axis, lowest bits first."""
    shape = (*raw.shape, 8 // element.bits)
    along = range(len(raw.shape))
    return Mapped(_typed_fields, [(raw, along)], shape, element.dtype, element)


def _typed_fields(raw: Array, element: ScalarType) -> Array:
    fields = np.stack([raw.view(np.uint8) >> shift for shift in range(0, 8, element.bits)], -1)
    if element.kind == "int":
        return sign_extended(fields, element)
    return np.asarray(fields & (2**element.bits - 1)).view(element.dtype)
