"""Transposed convolutions. No zeros are inserted between the inputs.

The outputs at one *phase*, an offset within the stride, come from taps that are a stride apart. So
each phase is a plain convolution, and the phases are then interleaved. But that pads the input, and
the filter too if the phases' taps differ in number. Where such a zero might meet a NaN or an
infinity, each input is multiplied by each tap instead, and each output sums the products that fall
on it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeAlias

import numpy as np

from ircomp.analysis.bodies import accumulator_type
from ircomp.analysis.overwrites import storage
from ircomp.ir import Size, index
from ircomp.lib.formula import Term, size_term
from ircomp.lib.movement import flip, pad_axis
from ircomp.lib.reductions import sum_of
from ircomp.lib.tensor import Tensor, generate
from ircomp.lib.windows import Window, convolution
from ircomp.ops import build
from ircomp.ops.builder import require
from ircomp.ops.scalar import constant_of

#: What an input gives through a tap, by batch, the input's place, the tap, and the output channel.
_Products: TypeAlias = Callable[[Size, Sequence[Size], Sequence[Size], Size], Term]


def _of_a_phase(window: Window) -> Window:
    if window.stride == 1:
        return Window(window.size, 1, window.dilation, window.span - 1, window.span - 1)
    count = index.ceildiv(window.span, window.stride)
    return Window(count, low=count - 1, high=count - 1)


def _length(window: Window, extent: Size) -> Size:
    return (extent - 1) * window.stride + window.span - window.low - window.high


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
    rank, (depth, features, *_) = len(windows), filters.shape
    plain, strides = list(map(_of_a_phase, windows)), [w.stride for w in windows]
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
    for axis, w in enumerate(windows, 2):
        length = _length(w, x.shape[axis])
        missing = index.maximum(w.low + length - y.shape[axis], 0)
        y = pad_axis(y, axis, index.maximum(-w.low, 0), missing)
        y = y.slice(axis, index.maximum(w.low, 0), length)
    return y


def _depthwise_products(x: Tensor, filters: Tensor) -> _Products:
    """Each is used once, so none is stored."""
    (depth, features, *sizes), wide = filters.shape, accumulator_type(x.element)
    build.assert_equal(x.b, x.shape[1], depth, "the filters do not fit the channels")
    x = x.moveaxis(1, -1)
    filters = filters.reshape([depth * features, *sizes]).moveaxis(0, -1)
    return lambda n, places, taps, channel: (
        x.at(n, *places, channel // features).cast(wide) * filters.at(*taps, channel).cast(wide)
    )


def _products(x: Tensor, filters: Tensor, groups: int) -> _Products:
    """One matrix product, with the output channels of all taps."""
    rank, (depth, features, *sizes) = x.rank - 2, filters.shape
    columns = groups * index.product(sizes) * features
    filters = filters.reshape([groups, depth // groups, features, index.product(sizes)])
    filters = filters.transpose([0, 3, 2, 1]).reshape([columns, depth // groups, *[1] * rank])
    y = convolution(x, filters, [Window(1)] * rank, groups)
    y = y.reshape(y.resized(1, groups, *sizes, features))
    y = y.transpose([0, *range(3 + rank, 3 + 2 * rank), *range(2, 2 + rank), 1, 2 + rank])
    y = y.reshape([*y.shape[:-2], groups * features])
    return lambda n, places, taps, channel: y.at(n, *places, *taps, channel)


def _by_products(x: Tensor, filters: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    b, rank, (depth, features, *_) = x.b, len(windows), filters.shape
    product = _depthwise_products(x, filters) if depth == groups else _products(x, filters, groups)

    def term(*at: Term) -> Term:
        n, *rest = (i.value.size for i in at)
        outputs, channel, steps = rest[:rank], rest[rank], rest[rank + 1 :]
        places, taps, bounds = [], [], []
        for w, extent, output, step in zip(windows, x.shape[2:], outputs, steps):
            back = step * _of_a_phase(w).dilation
            offset = (output + w.low) % w.stride + back * w.stride
            places.append(place := (output + w.low) // w.stride - back)
            taps.append(tap := offset // w.dilation)
            bounds += [place, extent - 1 - place, w.size - 1 - tap, -(offset % w.dilation)]
        exists = reduce(Term.__and__, (size_term(b, bound) >= 0 for bound in bounds))
        return exists.select(product(n, places, taps, channel), 0)

    shape = [x.shape[0], *map(_length, windows, x.shape[2:]), groups * features]
    terms = generate(b, [*shape, *(_of_a_phase(w).size for w in windows)], term)
    return sum_of(terms, range(-rank, 0), keep=False).moveaxis(-1, 1)


def transposed_convolution(
    x: Tensor, filters: Tensor, windows: Sequence[Window], groups: int = 1
) -> Tensor:
    """``filters`` is input channels by output channels of a group by taps, and the windows' padding
    is cropped from the result. Narrow floats give f32."""
    rank = len(windows)
    require(x.rank == filters.rank == rank + 2 and groups > 0, "the filters do not fit the input")
    require(all(w.stride > 0 and w.dilation > 0 for w in windows), "steps must be positive")
    compute = _by_phases if _phases_are_exact(filters, windows) else _by_products
    return compute(x, filters, windows, groups)
