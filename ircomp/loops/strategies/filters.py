"""The constants that Winograd's strategy makes of a convolution's packed filters."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ircomp.ir import F32, Array
from ircomp.ir.data import Data
from ircomp.ir.derived_data import Mapped, reshaped
from ircomp.plan.winograd import Transform, filter_matrix


class PackedFilters(NamedTuple):
    """They lie as strips of ``width`` columns, by the ``summed`` loops, by columns."""

    summed: tuple[int, ...]
    #: The summed loops with the taps first, and then the channels.
    order: tuple[int, ...]
    taps: tuple[int, ...]
    width: int
    columns: int
    transforms: tuple[Transform, ...]

    @property
    def channels(self) -> int:
        return math.prod(self.summed) // math.prod(self.taps)

    def strips(self, data: Data) -> Data:
        size = math.prod(self.summed) * self.width
        return reshaped(data, (data.size // size, size))

    def ordered(self, strips: Array) -> Array:
        """As strips by taps by channels by columns."""
        packed = strips.reshape(len(strips), *self.summed, self.width)
        moved = packed.transpose(0, *(1 + loop for loop in self.order), -1)
        return moved.reshape(len(strips), -1, self.channels, self.width)


def _transformed(strips: Array, layout: PackedFilters) -> Array:
    filters = layout.ordered(strips)
    matrix = filter_matrix(layout.transforms, layout.taps)
    return np.asarray(matrix @ filters.reshape(*filters.shape[:2], -1))


def transformed_filters(data: Data, layout: PackedFilters) -> Data:
    """For each strip and each position in a tile, a packed RHS."""
    strips = layout.strips(data)
    positions = math.prod(transform.size * transform.pieces for transform in layout.transforms)
    shape = strips.shape[0], positions * layout.channels * layout.width
    return Mapped(_transformed, [(strips, [0, None])], shape, F32.dtype, layout)


def _gains(strips: Array, layout: PackedFilters) -> Array:
    filters = layout.ordered(strips)
    columns = np.einsum("stcw,stcw->csw", filters, filters).reshape(layout.channels, -1)
    return np.asarray(columns[:, : layout.columns].mean(1))


def gains(data: Data, layout: PackedFilters) -> Data:
    """The energy of each channel's taps, by which its inputs' energy counts. So channels may differ
    in scale, and a tap that is not finite makes every tile uneven."""
    whole = [(layout.strips(data), [None, None])]
    return Mapped(_gains, whole, [layout.channels], F32.dtype, layout)
