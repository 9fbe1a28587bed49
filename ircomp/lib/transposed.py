"""Transposed convolutions. No zeros are inserted between the inputs.

The outputs at one *phase*, an offset within the stride, come from taps that are a stride apart. So
each phase is a plain convolution, and the phases are then interleaved. But that pads the input, and
the filter too if the phases' taps differ in number. Where such a zero might meet a NaN or an
infinity, or the padding would be much of the work, each input is multiplied by each tap instead,
and each output sums the products that fall on it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from ircomp.analysis.access import volume
from ircomp.analysis.bodies import accumulator_type
from ircomp.analysis.overwrites import storage
from ircomp.ir import index
from ircomp.lib.movement import flip
from ircomp.lib.overlaps import Overlap, Terms, add_by_channels, add_by_planes, cropped
from ircomp.lib.tensor import Tensor
from ircomp.lib.windows import Window, convolution
from ircomp.ops import build
from ircomp.ops.builder import require
from ircomp.ops.scalar import constant_of

#: Phases may do so many times the work that the products would, for the pass that they save.
_MOST_WASTE = 1.5
#: So many neighbours, of channels or of taps, are enough for a vector.
_ENOUGH_LANES = 8


def _of_a_phase(window: Window) -> Window:
    if window.stride == 1:
        return Window(window.size, 1, window.dilation, window.span - 1, window.span - 1)
    count = index.ceildiv(window.span, window.stride)
    return Window(count, low=count - 1, high=count - 1)


def _overlaps(x: Tensor, windows: Sequence[Window]) -> list[Overlap]:
    return [
        Overlap(w, extent, (extent - 1) * w.stride + w.span - w.low - w.high)
        for w, extent in zip(windows, x.shape[2:])
    ]


def _phases_are_wasteful(x: Tensor, windows: Sequence[Window]) -> bool:
    padded = (_of_a_phase(w).count(extent) for w, extent in zip(windows, x.shape[2:]))
    return volume(list(padded)) > _MOST_WASTE * volume(x.shape[2:])


def _phases_are_exact(filters: Tensor, windows: Sequence[Window]) -> bool:
    """Whether the filters need no padding, and may be multiplied with that of the input."""
    if any(_of_a_phase(w).size * w.stride != w.size for w in windows):
        return False
    if all(_of_a_phase(w).size == 1 for w in windows):
        return True
    data = constant_of(storage(filters.value))
    return data is not None and bool(np.isfinite(data).all())


def _by_phases(x: Tensor, filters: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """One convolution, with the output channels of all phases."""
    rank = len(windows)
    depth, features, *_ = filters.shape
    plain = list(map(_of_a_phase, windows))
    strides = [w.stride for w in windows]
    split = [n for w, stride in zip(plain, strides) for n in (w.size, stride)]
    filters = filters.reshape([groups, depth // groups, features, *split])
    taps, phases = range(3, 3 + 2 * rank, 2), range(4, 4 + 2 * rank, 2)
    filters = reduce(flip, taps, filters).transpose([0, *phases, 2, 1, *taps])
    channels = groups * math.prod(strides) * features
    filters = filters.reshape([channels, depth // groups, *(w.size for w in plain)])
    y = convolution(x, filters, plain, groups)
    batch, _, *counts = y.shape
    order = [n for axis in range(rank) for n in (3 + rank + axis, 2 + axis)]
    y = y.reshape([batch, groups, *strides, features, *counts]).transpose([0, 1, 2 + rank, *order])
    y = y.reshape([batch, groups * features, *(n * stride for n, stride in zip(counts, strides))])
    return cropped(y, _overlaps(x, windows))


def _depthwise_products(x: Tensor, filters: Tensor) -> Terms:
    """Each is used once, so none is stored."""
    depth, features, *sizes = filters.shape
    wide = accumulator_type(x.element)
    build.assert_equal(x.b, x.shape[1], depth, "the filters do not fit the channels")
    x = x.moveaxis(1, -1)
    filters = filters.reshape([depth * features, *sizes]).moveaxis(0, -1)
    return lambda n, places, taps, channel: (
        x.at(n, *places, channel // features).cast(wide) * filters.at(*taps, channel).cast(wide)
    )


def _products(x: Tensor, filters: Tensor, groups: int) -> Tensor:
    """One matrix product. It gives batch by groups by taps by a group's channels by places."""
    rank = x.rank - 2
    depth, features, *sizes = filters.shape
    columns = groups * index.product(sizes) * features
    filters = filters.reshape([groups, depth // groups, features, index.product(sizes)])
    filters = filters.transpose([0, 3, 2, 1]).reshape([columns, depth // groups, *[1] * rank])
    y = convolution(x, filters, [Window(1)] * rank, groups)
    return y.reshape(y.resized(1, groups, *sizes, features))


def _by_products(x: Tensor, filters: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    rank = len(windows)
    depth, features, *_ = filters.shape
    axes = _overlaps(x, windows)
    batch, channels = x.shape[0], groups * features
    taps, places = range(2, 2 + rank), range(3 + rank, 3 + 2 * rank)
    if index.at_most(channels, _ENOUGH_LANES - 1):
        taps_last = axes[-1].visits_places or windows[-1].stride >= _ENOUGH_LANES
        order = [*places, *taps] if taps_last else [*taps, *places]
        y = _products(x, filters, groups).transpose([0, 1, 2 + rank, *order])
        return add_by_planes(y.reshape([batch, channels, *y.shape[3:]]), axes, taps_last)
    if depth == groups:
        return add_by_channels(x.b, _depthwise_products(x, filters), axes, batch, channels)
    y = _products(x, filters, groups).transpose([0, *places, *taps, 1, 2 + rank])
    y = y.reshape([*y.shape[:-2], channels])
    return add_by_channels(x.b, lambda n, at, tap, c: y.at(n, *at, *tap, c), axes, batch, channels)


def transposed_convolution(
    x: Tensor, filters: Tensor, windows: Sequence[Window], groups: int = 1
) -> Tensor:
    """``filters`` is input channels by output channels of a group by taps, and the windows' padding
    is cropped from the result. Narrow floats give f32."""
    rank = len(windows)
    require(x.rank == filters.rank == rank + 2 and groups > 0, "the filters do not fit the input")
    require(all(w.stride > 0 and w.dilation > 0 for w in windows), "steps must be positive")
    is_negative = (index.at_most(axis.length, -1) for axis in _overlaps(x, windows))
    require(not any(is_negative), "the padding is longer than the result")
    if _phases_are_wasteful(x, windows) or not _phases_are_exact(filters, windows):
        return _by_products(x, filters, windows, groups)
    return _by_phases(x, filters, windows, groups)
