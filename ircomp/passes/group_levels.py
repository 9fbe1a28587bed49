"""Quantizing weights with a scale for each group along K.

The search for scales is costly and its result is small, so that is kept. The levels follow from it
as the library is written.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from ircomp.ir import BF16, I8, SCALAR_TYPES, Array
from ircomp.ir.data import Data, Held
from ircomp.ir.derived_data import Mapped, reshaped
from ircomp.ir.types import sign_extended
from ircomp.plan.precision import GROUP, UNEVEN
from ircomp.targets.calibration import InputFit

#: Where a group's extreme is tried, in units of the outermost level. Beyond 1 it is clipped.
_REACHES = {4: (0.86, 1.1), 5: (0.88, 1.04), 6: (0.92, 1.02)}
#: So many scales are tried, half of them of each sign.
_CANDIDATES = 16
#: The search tells so many values apart for each level.
_BINS_PER_LEVEL = 16
#: So many weights are searched at a time, to stay in cache.
_CHUNK = 1 << 13
#: Errors are fed to so many columns with one matrix product.
_FEEDBACK_COLUMNS = 32

#: What ``Mapped`` takes.
Inputs = list[tuple[Data, Sequence[int | None]]]


def _values(bits: int) -> Array:
    """What each level stands for, in rising order."""
    half = 1 << bits - 1
    return np.array(UNEVEN if bits == 4 else range(-half + (bits == 8), half), np.float32)


@cache
def _rounding(bits: int) -> tuple[Array, float]:
    """The nearest level to ``x`` is ``levels[int(2 * x + start)]``, as values are whole numbers."""
    values = _values(bits)
    middles = np.arange(values[0], values[-1], 0.5) + 0.25
    return np.abs(middles[:, None] - values).argmin(1).astype(np.uint8), -2 * float(values[0])


@cache
def _candidates(bits: int) -> tuple[Array, Array]:
    """Scales for a group whose extreme is -1, and their squared errors in bins from -1 to 1."""
    values = _values(bits)
    levels, start = _rounding(bits)
    reaches = np.linspace(*_REACHES[bits], _CANDIDATES // 2)
    scales = -1 / np.outer(values[[0, -1]], reaches).ravel()
    x = np.linspace(-1, 1, _BINS_PER_LEVEL * len(values) + 1)[:, None]
    nearest = values[levels.take((2 * x / scales + start).astype(np.intp), mode="clip")]
    return scales.astype(np.float32), np.square(nearest * scales - x, dtype=np.float32)


def as_columns(weights: Array, summed: Sequence[int]) -> Array:
    """A matrix whose first axis is K. NumPy would be slow along a last one as short as a group."""
    moved = np.moveaxis(weights, summed, range(len(summed)))
    return moved.astype(np.float32, order="C").reshape(np.prod(moved.shape[: len(summed)]), -1)


def from_columns(columns: Array, shape: Sequence[int], summed: Sequence[int]) -> Array:
    others = [extent for axis, extent in enumerate(shape) if axis not in summed]
    moved = columns.reshape(*(shape[axis] for axis in summed), *others)
    return np.moveaxis(moved, range(len(summed)), summed)


def _search(groups: Array, importance: Array, bits: int) -> Array:
    """For groups along the first axis. One lookup gives a weight's error under all candidates."""
    high = groups.max(0)
    low = groups.min(0)
    extremes = -np.where(high >= -low, high, low)
    if bits == 8:  # Searching never paid for bytes.
        return extremes / _values(bits)[-1]  # type: ignore[no-any-return]
    scales, errors = _candidates(bits)
    middle, count = len(errors) // 2, _CHUNK // GROUP
    bins = groups / np.where(extremes != 0, extremes, 1)
    bins *= middle
    bins += middle + 0.5
    totals = np.empty((len(extremes), _CANDIDATES), np.float32)
    for start in range(0, len(extremes), count):
        each = errors.take(bins[:, start : start + count].astype(np.intp), 0, mode="clip")
        np.dot(importance, each.reshape(GROUP, -1), out=totals[start : start + count].reshape(-1))
    return extremes * scales[totals.argmin(1)]  # type: ignore[no-any-return]


def _scales(weights: Array, importance: Array, summed: tuple[int, ...], bits: int) -> Array:
    """The last of ``summed`` runs within a group."""
    groups = as_columns(weights, summed).reshape(len(importance), GROUP, -1)
    found = np.stack([_search(*pair, bits) for pair in zip(groups, importance)])
    shape = [1 if axis == summed[-1] else n for axis, n in enumerate(weights.shape)]
    return from_columns(found, shape, summed)


def _stored(levels: Array, bits: int) -> Array:
    """Narrow levels count from 0, since the fastest instructions want one side unsigned."""
    if bits == 8:
        return (levels - np.uint8(127)).view(np.int8)
    return sign_extended(levels, SCALAR_TYPES[f"i{bits}"])


def _halves(scales: Array) -> Array:
    return np.where(scales != 0, scales.astype(np.float32) / 2, np.inf)


def _nearest_levels(weights: Array, scales: Array, within: int, bits: int) -> Array:
    levels, start = _rounding(bits)
    places = weights.astype(np.float32, copy=False) / np.expand_dims(_halves(scales), within)
    places += start
    found: Array = _stored(levels, bits).take(places.astype(np.int16), mode="clip")
    return found


def fed_forward(columns: Array, scales: Array, feedback: Array, bits: int) -> Array:
    """The levels of each column from the last to the first. Each makes up for the errors of those
    before it, as far as their inputs go with its own."""
    levels, start = _rounding(bits)
    values = _values(bits)[levels]
    halves = _halves(scales)
    errors = np.empty_like(columns)
    places = np.empty(columns.shape, np.intp)
    for end in range(len(columns), 0, -_FEEDBACK_COLUMNS):
        first = max(end - _FEEDBACK_COLUMNS, 0)
        shares = feedback[first:end, first:].astype(np.float32)
        wanted = columns[first:end] + shares[:, end - first :] @ errors[end:]
        for k in reversed(range(first, end)):
            owed = shares[k - first, k + 1 - first : end - first] @ errors[k + 1 : end]
            places[k] = (wanted[k - first] + owed) / halves[k] + start
            errors[k] = columns[k] - values.take(places[k], mode="clip") * scales[k]
    return levels.take(places, mode="clip")


def _fitted_levels(
    weights: Array, scales: Array, orders: Array, feedback: Array, summed: Sequence[int], bits: int
) -> Array:
    columns = as_columns(weights, summed)
    of_groups = as_columns(np.expand_dims(scales, summed[-1]), summed)
    levels = np.full(columns.shape, np.searchsorted(_values(bits), 0), np.uint8)
    for order, shares in zip(orders, feedback):
        levels[order] = fed_forward(columns[order], of_groups[order // GROUP], shares, bits)
    return from_columns(_stored(levels, bits), weights.shape, summed)


def _padded(weights: Array, axis: int, count: int) -> Array:
    return np.pad(weights, [(0, count if n == axis else 0) for n in range(weights.ndim)])


def _in_whole_groups(along_k: Array) -> Array:
    return _padded(along_k, along_k.ndim - 1, -along_k.shape[-1] % GROUP)


def _except(rank: int, axes: Sequence[int]) -> list[int | None]:
    return [None if axis in axes else axis for axis in range(rank)]


def _in_groups(weights: Data, axis: int) -> Data:
    before, extent, after = weights.shape[:axis], weights.shape[axis], weights.shape[axis + 1 :]
    if short := -extent % GROUP:
        inputs = [(weights, _except(len(weights.shape), [axis]))]
        shape = (*before, extent + short, *after)
        weights = Mapped(_padded, inputs, shape, weights.dtype, axis, short)
    return reshaped(weights, (*before, (extent + short) // GROUP, GROUP, *after))


def _whole(array: Array) -> tuple[Data, list[None]]:
    return Held(array), [None] * array.ndim


class Groups:
    """The last of the ``summed`` axes is padded with zeros and split into groups. The scales, in
    bf16, lack the dim that runs within a group. With a ``fit``, all of K is quantized together."""

    def __init__(
        self, weights: Data, summed: Sequence[int], bits: int, fit: InputFit | None = None
    ) -> None:
        weights = _in_groups(weights, summed[-1])
        rank = len(weights.shape)
        within = summed[-1] + 1  # The axis that runs within a group.
        together: tuple[int, ...] = (within,)  # The axes that a piece must have whole.
        importance = np.ones((1, GROUP), np.float32)
        if fit:
            together = (*(axis if axis < within else axis + 1 for axis in summed), within)
            importance = _in_whole_groups(fit.importance).reshape(-1, GROUP)
        along = _except(rank, together)

        shape = (*weights.shape[:within], *weights.shape[within + 1 :])
        along_scales = [n if n is None or n < within else n - 1 for n in along]
        inputs: Inputs = [(weights, along_scales), _whole(importance)]
        self.scales = Mapped(_scales, inputs, shape, BF16.dtype, together, bits)

        scales = self.scales, along[:within] + along[within + 1 :]
        if fit:
            is_real = _in_whole_groups(np.ones(fit.importance.shape, bool))
            orders = np.flatnonzero(is_real)[fit.orders]
            inputs = [(weights, along), scales, _whole(orders), _whole(fit.feedback)]
            self.levels = Mapped(_fitted_levels, inputs, weights.shape, I8.dtype, together, bits)
        else:
            inputs = [(weights, range(rank)), scales]
            self.levels = Mapped(_nearest_levels, inputs, weights.shape, I8.dtype, within, bits)
        self.levels.facts["bounds"] = -(1 << bits - 1) + (bits == 8), (1 << bits - 1) - 1
