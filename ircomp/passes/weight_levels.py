"""Quantizing weights in NumPy. Each row's scale is the one that leaves the least squared error."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ircomp.ir import BF16, Array
from ircomp.targets.instructions import LARGEST_PAIR

#: The levels at which a group's extreme is tried, for 4 bits. Beyond the last it is clipped, which
#: may pay. For bytes it never did.
_REACHES = (7.2, 7.6, 8, 8.3, 8.6)
#: So many elements are worked on at a time, to stay in cache.
_CHUNK = 1 << 16
#: What one step of a second byte is worth, in levels of the first.
SECOND_BYTE = 1 / 128


class Levels(NamedTuple):
    """Row ``i`` is about ``levels[i] * scales[i]``."""

    levels: Array
    scales: Array


def _dots(a: Array, b: Array) -> Array:
    return np.einsum("ij,ij->i", a, b)  # type: ignore[no-any-return]


def _quotient(a: Array, b: Array) -> Array:
    return np.divide(a, b, out=np.zeros_like(b), where=b != 0)


def _fitted(rows: Array, levels: Array) -> Levels:
    return Levels(levels, _quotient(_dots(rows, levels), _dots(levels, levels)))


def _bytes(rows: Array, run: int) -> Levels:
    """Within each ``run``, if one is given, neighbours are kept to ``LARGEST_PAIR`` together, which
    leaves room for both to be rounded up."""
    extremes = np.ones(len(rows), np.float32)
    if run:
        runs = rows.reshape(len(rows), -1, run)
        extremes = np.abs(runs[..., : run - 1 : 2] + runs[..., 1::2]).max((1, 2), initial=1)
    return _fitted(rows, np.rint(rows * ((LARGEST_PAIR - 1) / extremes)[:, None]))


def _nibbles(rows: Array) -> Levels:
    """The extreme goes to the side that has one more level, so a scale may be negative."""

    def levels(reach: Array | float) -> Array:
        return np.clip(np.rint(turned * reach), -8, 7)

    def explained(reach: float) -> Array:
        found = levels(reach)
        return _quotient(_dots(turned, found) ** 2, _dots(found, found))

    turned = np.where(rows.max(1, keepdims=True) == 1, -rows, rows)
    best = np.array(_REACHES, np.float32)[np.argmax(list(map(explained, _REACHES)), 0)]
    return _fitted(rows, levels(best[:, None]))


def _in_chunks(rows: Array, search: Callable[[Array], Levels]) -> Levels:
    """``search`` gets rows whose largest magnitude is 1, so that its sums stay in range."""
    levels, scales = np.empty(rows.shape, np.int8), np.empty(len(rows), np.float32)
    step = max(1, _CHUNK // rows.shape[1])
    for start in range(0, len(rows), step):
        part = np.ascontiguousarray(rows[start : start + step], np.float32)
        largest = np.abs(part).max(1, keepdims=True)
        found = search(part / np.where(largest > 0, largest, 1))
        levels[start : start + step] = found.levels
        scales[start : start + step] = found.scales * largest[:, 0]
    return Levels(levels, scales)


def channel_levels(data: Array, summed: list[int], in_pairs: bool) -> Levels:
    """Bytes in the shape of ``data``, and a scale for each place along its other axes. With
    ``in_pairs``, they suit the saturating instructions along the last of ``summed``."""
    kept = [axis for axis in range(data.ndim) if axis not in summed]
    moved = data.transpose(*kept, *summed)
    rows = moved.reshape(-1, np.prod(moved.shape[len(kept) :]))
    levels, scales = _in_chunks(rows, partial(_bytes, run=moved.shape[-1] if in_pairs else 0))
    back = np.argsort([*kept, *summed])
    return Levels(
        levels.reshape(moved.shape).transpose(back), scales.reshape(moved.shape[: len(kept)])
    )


def second_bytes(table: Array, first: Levels) -> Array:
    """What rounding each row of a matrix has left over."""
    exact = table.astype(np.float32) / np.where(first.scales != 0, first.scales, 1)[:, None]
    return np.rint((exact - first.levels) / SECOND_BYTE).clip(-128, 127).astype(np.int8)


def group_levels(data: Array, axis: int, group: int, bits: int) -> Levels:
    """The axis is padded with zeros and split into groups. The scales, in bf16, lack the dim that
    runs within a group."""
    moved = np.moveaxis(data, axis, -1)
    if short := -moved.shape[-1] % group:
        moved = np.pad(moved, [*[(0, 0)] * (data.ndim - 1), (0, short)])
    search = _nibbles if bits == 4 else partial(_bytes, run=0)
    levels, scales = _in_chunks(moved.reshape(-1, group), search)
    levels = np.moveaxis(levels.reshape(*moved.shape[:-1], -1, group), (-2, -1), (axis, axis + 1))
    scales = np.moveaxis(scales.reshape(*moved.shape[:-1], -1), -1, axis)
    return Levels(levels, scales.astype(BF16.dtype))
