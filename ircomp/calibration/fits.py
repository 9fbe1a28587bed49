"""From the moments of a product's input to how that product is quantized."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ircomp.ir import Array
from ircomp.ir.data import Data, pieces
from ircomp.passes.group_levels import as_columns
from ircomp.targets.calibration import InputFit

#: The power of a channel's deviation that moves into the weights. Half splits outliers evenly
#: between two factors of bytes. Groups of fewer bits did better with less.
_SMOOTHING, _SMOOTHING_OF_BYTES = 0.4, 0.5
#: A channel that was quiet in the samples is taken to have this share of the median variance.
_LEAST_VARIANCE = 0.05
#: Correlations are trusted less where few rows had to tell them for many channels.
_LEAST_DAMPING = 0.02
_DAMPING_PER_CHANNEL = 0.5
#: With fewer rows, chance would decide the centres and spreads.
_FEWEST_ROWS = 16
#: The bounds of a row of weights, against the median row. A huge weight would otherwise enlarge its
#: channel of the input until all other channels round to zero.
_LEAST_MAGNITUDE, _MOST_MAGNITUDE = 0.25, 256


class Moments(NamedTuple):
    """Sums over the rows ``x`` of an input. Each row counts with ``1 / |x|²``, since a decoder's
    first token may be a thousand times as large as the others, and would be all that is seen."""

    #: How many are not zero, and what they count together.
    rows: Array
    weight: Array
    #: For each block of K, of ``x`` and of its outer product with itself.
    sums: Array
    products: Array


def _factored(covariance: Array) -> tuple[Array, Array, Array]:
    """The order, importance and feedback for one block, from ``covariance = L D Lᵀ``."""
    order = np.argsort(covariance.diagonal(), kind="stable")
    lower = np.linalg.cholesky(covariance[np.ix_(order, order)])
    roots = lower.diagonal().copy()
    importance = np.empty(len(order), np.float32)
    importance[order] = roots**2
    return order.astype(np.int32), importance, (lower / roots).T.astype(np.float16, order="C")


def _magnitudes(weights: Sequence[tuple[Data, Sequence[int]]]) -> Array:
    """For each place along K, a norm that outliers show in. It is relative to the median."""
    parts = (as_columns(x.part(box), axes) for x, axes in weights for box in pieces(x, axes))
    norms: Array = np.sum([np.square(np.square(x, dtype=float)).sum(1) for x in parts], 0) ** 0.25
    return (norms / (np.median(norms) or norms.max() or 1)).clip(_LEAST_MAGNITUDE, _MOST_MAGNITUDE)


def fit_of(
    moments: Moments, shape: Sequence[int], bytewise: Sequence[tuple[Data, Sequence[int]]]
) -> InputFit | None:
    """None if the samples say too little. ``shape`` is that of K. An outlier among ``bytewise``
    weights coarsens a whole channel, so it moves into the input as the input's move into them."""
    rows = float(moments.rows)
    if rows < _FEWEST_ROWS or not all(np.isfinite(part).all() for part in moments):
        return None
    centre = moments.sums / moments.weight
    squares = moments.products.diagonal(axis1=1, axis2=2)
    variance = np.maximum(squares - centre * moments.sums, 0)
    # The second term is far above what rounding leaves of a channel that is constant.
    floor = _LEAST_VARIANCE * np.median(variance) + 1e-3 * (squares + squares.mean())
    ratios = np.sqrt((variance + floor) / np.median(variance + floor))
    if bytewise:
        ratios /= _magnitudes(bytewise).reshape(ratios.shape)
    spread = ratios ** (_SMOOTHING_OF_BYTES if bytewise else _SMOOTHING)
    damping = _LEAST_DAMPING + _DAMPING_PER_CHANNEL * centre.shape[1] / rows
    blocks = []
    for n, products in enumerate(moments.products):
        covariance = products - np.outer(centre[n], moments.sums[n])
        np.fill_diagonal(covariance, variance[n] * (1 + damping) + floor[n])
        blocks.append(_factored(covariance / np.outer(spread[n], spread[n])))
    orders, importance, feedback = map(np.stack, zip(*blocks))
    orders += np.arange(0, centre.size, centre.shape[1], dtype=np.int32)[:, None]
    per_channel = (x.astype(np.float32).reshape(shape) for x in (centre, spread, importance))
    return InputFit(*per_channel, orders, feedback)  # type: ignore[call-arg]
