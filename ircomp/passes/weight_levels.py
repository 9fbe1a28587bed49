"""Quantizing weights. Each row's scale is the one that leaves the least squared error.

The search for scales is costly and its result is small, so that is kept. The levels follow from it
as the library is written.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ircomp.ir import BF16, F32, I8, SCALAR_TYPES, Array
from ircomp.ir.data import Data
from ircomp.ir.derived_data import Mapped, reshaped
from ircomp.ir.types import sign_extended
from ircomp.targets.instructions import LARGEST_PAIR

#: The levels at which a group's extreme is tried, for 4 bits. Beyond the last it is clipped, which
#: may pay. For bytes it never did.
_REACHES = (7.2, 7.6, 8, 8.3, 8.6)
#: So many elements are worked on at a time, to stay in cache.
_CHUNK = 1 << 16
#: What one step of a second byte is worth, in levels of the first.
SECOND_BYTE = 1 / 128
#: 4-bit weights are stored with this added, since the fastest instructions want one side unsigned.
NIBBLE_ZERO = 8
_LARGEST_BYTE = 127
_I4 = SCALAR_TYPES["i4"]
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
    found, count = [], max(1, _CHUNK // rows.shape[1])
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


def as_bf16(data: Data) -> Data:
    return Mapped(np.asarray, [_along_all(data)], data.shape, BF16.dtype)


# A scale for each channel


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


def _second_bytes(weights: Array, found: Array, summed: tuple[int, ...]) -> Array:
    scales = np.expand_dims(found[..., _SCALE], summed)
    exact = weights.astype(np.float32) / np.where(scales != 0, scales, 1)
    return np.rint((exact - _channel_levels(weights, found, summed)) / SECOND_BYTE).clip(-128, 127)


class Channels:
    """Bytes in the shape of the weights, and a scale for each place along their other axes. With
    ``in_pairs``, the bytes suit the saturating instructions along the last of ``summed``."""

    def __init__(self, weights: Data, summed: Sequence[int], in_pairs: bool) -> None:
        kept = [axis for axis in range(len(weights.shape)) if axis not in summed]
        shape, summed = [weights.shape[axis] for axis in kept], tuple(summed)
        along = [kept.index(n) if n in kept else None for n in range(len(weights.shape))]
        inputs = [(weights, along)]
        self.search = Mapped(_search_channels, inputs, [*shape, 3], F32.dtype, summed, in_pairs)

        fields = [(self.search, [*range(len(kept)), None])]
        self.scales = Mapped(_field, fields, shape, F32.dtype, _SCALE)
        #: The sum of each channel's levels.
        self.totals = Mapped(_field, fields, shape, F32.dtype, _TOTAL)

        both = [_along_all(weights), (self.search, [*kept, None])]
        self.levels = Mapped(_channel_levels, both, weights.shape, I8.dtype, summed)
        self.levels.facts["bounds"] = -_LARGEST_BYTE, _LARGEST_BYTE
        #: What rounding has left over.
        self.second_bytes = Mapped(_second_bytes, both, weights.shape, I8.dtype, summed)


# A scale for each group


def _search_bytes(rows: Array, largest: Array, unit_rows: Array) -> Array:
    return _fitted_scales(unit_rows, np.rint(unit_rows * _LARGEST_BYTE)) * largest


def _search_nibbles(rows: Array) -> Array:
    """The extreme goes to the side that has one more level, so a scale may be negative."""
    groups = rows.astype(np.float32).T.copy()  # NumPy is slow along a short last axis.
    high, low = groups.max(0), groups.min(0)
    extremes = -np.where(high >= -low, high, low)
    groups /= np.where(extremes != 0, extremes, 1)
    levels, (products, squares) = np.empty_like(groups), np.empty((2, len(_REACHES), len(rows)))
    for number, reach in enumerate(_REACHES):
        np.rint(np.multiply(groups, reach, out=levels), out=levels).clip(-8, 7, out=levels)
        products[number], squares[number] = _dots(groups.T, levels.T), _dots(levels.T, levels.T)
    scales = _quotient(products, squares)
    best = np.argmax(scales * products, 0)
    return np.take_along_axis(scales, best[None], 0)[0] * extremes  # type: ignore[no-any-return]


def _search_groups(weights: Array, axis: int, bits: int) -> Array:
    rows = np.moveaxis(weights, axis, -1).reshape(-1, weights.shape[axis])
    if bits == 8:
        return _in_chunks(rows, _search_bytes)
    return np.concatenate(list(map(_search_nibbles, np.array_split(rows, -(-rows.size // _CHUNK)))))


def _group_levels(weights: Array, scales: Array, axis: int, bits: int) -> Array:
    levels = _nearest(weights, np.expand_dims(scales, axis))
    if bits == 8:
        return levels.clip(-_LARGEST_BYTE, _LARGEST_BYTE, out=levels)
    return sign_extended(levels.clip(-8, 7, out=levels).astype(np.int8) + NIBBLE_ZERO, _I4)


def _padded(weights: Array, axis: int, count: int) -> Array:
    return np.pad(weights, [(0, count if n == axis else 0) for n in range(weights.ndim)])


class Groups:
    """The axis is padded with zeros and split into groups. The scales, in bf16, lack the dim that
    runs within a group."""

    def __init__(self, weights: Data, axis: int, group: int, bits: int) -> None:
        before, extent, after = weights.shape[:axis], weights.shape[axis], weights.shape[axis + 1 :]
        if short := -extent % group:
            along = [None if n == axis else n for n in range(len(weights.shape))]
            padded = (*before, extent + short, *after)
            weights = Mapped(_padded, [(weights, along)], padded, weights.dtype, axis, short)
        shape, within = (*before, (extent + short) // group, *after), axis + 1
        weights = reshaped(weights, (*shape[:within], group, *after))

        along = [*range(within), None, *range(within, len(shape))]
        self.scales = Mapped(_search_groups, [(weights, along)], shape, BF16.dtype, within, bits)
        both = [
            _along_all(weights),
            (self.scales, [n for n, x in enumerate(along) if x is not None]),
        ]
        self.levels = Mapped(_group_levels, both, weights.shape, I8.dtype, within, bits)
        self.levels.facts["bounds"] = (-8, 7) if bits == 4 else (-_LARGEST_BYTE, _LARGEST_BYTE)
