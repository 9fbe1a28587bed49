"""Boxes: the parts of a tensor that have one range along each axis."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

Box: TypeAlias = tuple[range, ...]


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def count(box: Box) -> int:
    return math.prod(map(len, box))


def slices(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """The index of ``box`` in an array that holds ``within``, or else the whole tensor."""
    origin = [axis.start for axis in within] if within else [0] * len(box)
    return tuple([slice(axis.start - at, axis.stop - at) for axis, at in zip(box, origin)])


def tiling(shape: Sequence[int], tile: Sequence[int]) -> Iterator[Box]:
    cuts = (
        [range(start, min(start + step, extent)) for start in range(0, extent, step or 1)]
        for extent, step in zip(shape, tile)
    )
    return itertools.product(*cuts)


def _last_partial_axis(box: Box, shape: Sequence[int]) -> int:
    return max((axis for axis, extent in enumerate(shape) if len(box[axis]) < extent), default=0)


def run_count(box: Box, shape: Sequence[int]) -> int:
    """How many contiguous runs the box has in a row-major tensor."""
    return count(box[: _last_partial_axis(box, shape)])


def run_starts(box: Box, shape: Sequence[int]) -> list[int]:
    """The flat position of each of those runs, in order. All are equally long."""
    last = _last_partial_axis(box, shape)
    if count(box[:last]) == 1:
        return [flat_span(box, shape).start]
    corners = np.ix_(*box[:last], *(axis[:1] for axis in box[last:]))
    return np.ravel_multi_index(corners, shape).ravel().tolist()


def flat_span(box: Box, shape: Sequence[int]) -> range:
    """The flat positions from the box's first element to its last."""
    first = last = 0
    for axis, extent in zip(box, shape):
        first = first * extent + axis.start
        last = last * extent + axis.stop - 1
    return range(first, last + 1)


def contiguous_box(span: range, shape: Sequence[int]) -> Box:
    """The smallest box that is a single run and holds these flat positions."""
    box = []
    stride = math.prod(shape)
    first = span.start
    last = span.stop - 1
    for axis, extent in enumerate(shape):
        stride //= extent
        low, first = divmod(first, stride)
        high, last = divmod(last, stride)
        box.append(range(low, high + 1))
        if low < high:
            return (*box, *whole(shape[axis + 1 :]))
    return tuple(box)
