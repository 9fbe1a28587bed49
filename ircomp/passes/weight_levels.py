"""Quantizing weights with a scale for each channel, which is the least-squares fit to its levels.

The scales are kept. The levels follow from them as the library is written.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ircomp.ir import BF16, F32, I8, Array
from ircomp.ir.data import Data, Held
from ircomp.ir.derived_data import Mapped
from ircomp.passes.group_levels import Inputs, as_columns, fed_forward, from_columns
from ircomp.targets.calibration import InputFit
from ircomp.targets.instructions import LARGEST_PAIR

#: So many elements are worked on at a time, to stay in cache.
_CHUNK = 1 << 16
#: What one step of a second byte is worth, in levels of the first.
SECOND_BYTE = 1 / 128
_LARGEST_BYTE = 127
_LARGEST_BF16 = np.float32((2 - 2**-7) * 2**127)
#: A smaller step would be a denormal, too coarse to keep the levels in their range.
_SMALLEST_STEP = 2.0**-126
#: What is found for each channel: what it is divided by, its scale, and the sum of its levels.
_STEP, _SCALE, _TOTAL = range(3)


def _dots(a: Array, b: Array) -> Array:
    return np.einsum("ij,ij->i", a, b)  # type: ignore[no-any-return]


def _quotient(a: Array, b: Array) -> Array:
    return np.divide(a, b, out=np.zeros_like(b), where=b != 0)


def _fitted_scales(rows: Array, levels: Array) -> Array:
    return _quotient(_dots(rows, levels), _dots(levels, levels))


def _in_chunks(rows: Array, search: Callable[[Array, Array, Array], Array]) -> Array:
    """``search`` gets some rows, their largest magnitudes, and the rows divided by those, so that
    its sums stay in range."""
    found = []
    count = max(1, _CHUNK // rows.shape[1])
    for start in range(0, len(rows), count):
        part = np.ascontiguousarray(rows[start : start + count], np.float32)
        largest = np.abs(part).max(1)
        found.append(search(part, largest, part / np.where(largest > 0, largest, 1)[:, None]))
    return np.concatenate(found)


def _nearest(weights: Array, steps: Array) -> Array:
    steps = np.where(steps != 0, steps, np.inf).astype(np.float32)
    levels = weights.astype(np.float32, copy=False) / steps
    return np.rint(levels, out=levels)  # type: ignore[no-any-return]


def _along_all(data: Data) -> tuple[Data, range]:
    return data, range(len(data.shape))


def is_finite(data: Data) -> bool:
    return data.everywhere(
        "is finite", lambda part: np.isfinite(part.astype("f4", copy=False)).all()
    )


def _in_range_of_bf16(weights: Array) -> Array:
    """The ends of f32's range, which masks hold, would round to infinity."""
    return weights.clip(-_LARGEST_BF16, _LARGEST_BF16)


def as_bf16(data: Data) -> Data:
    return Mapped(_in_range_of_bf16, [_along_all(data)], data.shape, BF16.dtype)


def _search_channel(run: int, rows: Array, largest: Array, unit_rows: Array) -> Array:
    """Within each ``run``, if one is given, neighbours are kept to ``LARGEST_PAIR`` together, which
    leaves room for both to be rounded up."""
    extremes = np.ones(len(rows), np.float32)
    if run:
        runs = unit_rows.reshape(len(rows), -1, run)
        extremes = np.abs(runs[..., : run - 1 : 2] + runs[..., 1::2]).max((1, 2), initial=1)
    steps = np.maximum(largest * (extremes / (LARGEST_PAIR - 1)), _SMALLEST_STEP)
    levels = _nearest(rows, steps[:, None])
    return np.stack([steps, _fitted_scales(unit_rows, levels) * largest, levels.sum(1)], -1)


def _search_channels(weights: Array, summed: tuple[int, ...], in_pairs: bool) -> Array:
    kept = [axis for axis in range(weights.ndim) if axis not in summed]
    moved = weights.transpose(*kept, *summed)
    rows = moved.reshape(-1, np.prod(moved.shape[len(kept) :]))
    return _in_chunks(rows, partial(_search_channel, moved.shape[-1] if in_pairs else 0))


def _field(found: Array, number: int) -> Array:
    return found[..., number]


def _channel_levels(weights: Array, found: Array, summed: tuple[int, ...]) -> Array:
    return _nearest(weights, np.expand_dims(found[..., _STEP], summed))


def _fitted_levels(
    weights: Array, found: Array, orders: Array, feedback: Array, summed: tuple[int, ...], run: int
) -> Array:
    """The few pairs that the feedback takes beyond ``LARGEST_PAIR`` are cut back to it."""
    columns = as_columns(weights, summed)
    steps = np.broadcast_to(found[..., _STEP].ravel(), columns.shape)
    levels = np.empty(columns.shape, np.int16)
    for order, shares in zip(orders, feedback):
        levels[order] = fed_forward(columns[order], steps[: len(order)], shares, 8)
    levels -= _LARGEST_BYTE
    if run:
        runs = levels.reshape(len(levels) // run, run, -1)
        first, second = runs[:, : run - 1 : 2], runs[:, 1::2]
        second.clip(-LARGEST_PAIR - first, LARGEST_PAIR - first, out=second)
    return from_columns(levels, weights.shape, summed)


def _totals(levels: Array, summed: tuple[int, ...]) -> Array:
    return levels.sum(summed, np.int32)  # type: ignore[no-any-return]


def _second_bytes(weights: Array, found: Array, summed: tuple[int, ...]) -> Array:
    scales = np.expand_dims(found[..., _SCALE], summed)
    exact = weights.astype(np.float32) / np.where(scales != 0, scales, 1)
    return np.rint((exact - _channel_levels(weights, found, summed)) / SECOND_BYTE).clip(-128, 127)


def _channels_of(weights: Data, summed: Sequence[int]) -> tuple[list[int], list[int | None]]:
    """The shape without the ``summed`` axes, and where in it each axis of the weights is."""
    kept = [axis for axis in range(len(weights.shape)) if axis not in summed]
    along = [kept.index(n) if n in kept else None for n in range(len(weights.shape))]
    return [weights.shape[axis] for axis in kept], along


class Channels:
    """Bytes in the shape of the weights, and a scale for each place along their other axes. With
    ``in_pairs``, the bytes suit the saturating instructions along the last of ``summed``."""

    def __init__(self, weights: Data, summed: Sequence[int], in_pairs: bool) -> None:
        kept = [axis for axis in range(len(weights.shape)) if axis not in summed]
        shape, along = _channels_of(weights, summed)
        summed = tuple(summed)
        inputs = [(weights, along)]
        self.search = Mapped(_search_channels, inputs, [*shape, 3], F32.dtype, summed, in_pairs)
        self.scales = self._found(_SCALE)
        #: The sum of each channel's levels.
        self.totals = self._found(_TOTAL)

        both = [_along_all(weights), (self.search, [*kept, None])]
        self.levels = Mapped(_channel_levels, both, weights.shape, I8.dtype, summed)
        self.levels.facts["bounds"] = -_LARGEST_BYTE, _LARGEST_BYTE
        #: What rounding has left over.
        self.second_bytes = Mapped(_second_bytes, both, weights.shape, I8.dtype, summed)

    def _found(self, field: int) -> Mapped:
        shape = self.search.shape[:-1]
        return Mapped(_field, [(self.search, [*range(len(shape)), None])], shape, F32.dtype, field)


class FittedChannels(Channels):
    """With errors fed forward. The totals must be those of the very levels that are stored, and
    feedback may round otherwise in pieces of another shape, so the levels are to be loaded."""

    def __init__(self, weights: Data, summed: Sequence[int], in_pairs: bool, fit: InputFit) -> None:
        super().__init__(weights, summed, in_pairs)
        shape, along = _channels_of(weights, summed)
        kept = [axis for axis, place in enumerate(along) if place is not None]
        inputs: Inputs = [
            (weights, [None if axis in summed else axis for axis in range(len(along))]),
            (self.search, [*kept, None]),
            *((Held(x), [None] * x.ndim) for x in (fit.orders, fit.feedback)),
        ]
        summed = tuple(summed)
        run = weights.shape[summed[-1]] if in_pairs else 0
        self.levels = Mapped(_fitted_levels, inputs, weights.shape, I8.dtype, summed, run)
        self.levels.facts["bounds"] = -_LARGEST_BYTE, _LARGEST_BYTE
        self.scales = self._found(_STEP)
        self.totals = Mapped(_totals, [(self.levels, along)], shape, F32.dtype, summed)


def _stretched(weights: Array, spread: Array, summed: tuple[int, ...]) -> Array:
    moved = np.moveaxis(weights, summed, range(-len(summed), 0)).astype(np.float32, copy=False)
    return np.moveaxis(moved * spread, range(-len(summed), 0), summed)


def _times_centre(weights: Array, centre: Array, summed: tuple[int, ...]) -> Array:
    return np.tensordot(
        centre, weights.astype(np.float32, copy=False), (range(centre.ndim), summed)
    )


def stretched(weights: Data, summed: Sequence[int], fit: InputFit) -> Data:
    """The weights for inputs that are divided by their spread."""
    inputs = [_along_all(weights), (Held(fit.spread), summed)]
    return Mapped(_stretched, inputs, weights.shape, F32.dtype, tuple(summed))


def times_centre(weights: Data, summed: Sequence[int], fit: InputFit) -> Data:
    """What the product lacks once the centre is taken from its inputs."""
    shape, along = _channels_of(weights, summed)
    inputs: Inputs = [(weights, along), (Held(fit.centre), [None] * len(summed))]
    return Mapped(_times_centre, inputs, shape, F32.dtype, tuple(summed))
