"""Winograd's minimal filtering: its matrices, how each axis is tiled, and when it pays.

Along one axis, ``outputs`` results of a filter with ``taps`` taps take ``outputs + taps - 1``
multiplications, between a transform of the input and one of the filter.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ircomp.ir import F32, AffineMap, Array, LoopRoles, Op, Size, affine, index
from ircomp.ops.structured import generic_of, loop_extents
from ircomp.targets import Target

#: Where the polynomials are evaluated, besides infinity. These keep the rounding errors small.
_POINTS = {1: (), 4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5)}
#: The sizes of tile that are strategies.
SIZES = (4, 6)
#: A tile is computed directly if its energy is more than so many times that of some shared inputs.
#: Noise has 9. ResNet-50 and YOLOv8 stay under 128 on photographs, and just below this limit an
#: outlier moves its neighbours by up to 1e-4 of their size.
ENERGY_RATIO = 512


class Window(NamedTuple):
    """An input dim, read at ``output * stride + tap * dilation``. The first two are loops."""

    output: int
    tap: int
    stride: int
    dilation: int


class Shared(NamedTuple):
    """Places along an axis of a tile that a ``result`` reads, and the next one too."""

    result: int
    inputs: range


def windows_of(maps: Sequence[AffineMap]) -> list[Window] | None:
    """Those of a convolution's input, unless one has another form."""
    roles = LoopRoles.of(maps)
    leaves = affine.dim_leaves(maps[0].dims)
    found = []
    for result in maps[0].results:
        if len(loops := affine.dims_in(result)) > 1:
            output, tap = sorted(loops, key=roles.k.__contains__)[:2]
            stride, dilation = (index.stride_of(result, leaves[n]) for n in (output, tap))
            if not isinstance(stride, int) or not isinstance(dilation, int) or dilation < 1:
                return None
            is_plain = result == affine.dim(output) * stride + affine.dim(tap) * dilation
            uses = sum(n in affine.dims_in(other) for other in maps[0].results for n in loops)
            if not is_plain or output not in roles.m or tap not in roles.k or uses != 2:
                return None
            found.append(Window(output, tap, stride, dilation))
    return found


@dataclass(frozen=True, slots=True)
class Transform:
    """How one axis is done. A longer filter is cut into ``pieces``, whose products add up."""

    window: Window
    outputs: int
    taps: int
    pieces: int

    @property
    def size(self) -> int:
        return self.outputs + self.taps - 1

    def tiles(self, extent: Size) -> Size:
        """With a dilation, that many tiles are interleaved."""
        step = self.window.dilation if self.size > 1 else 1
        return index.ceildiv(extent, self.outputs * step) * step

    def first(self, tile: Size) -> Size:
        """The position of a tile's first result."""
        step = self.window.dilation if self.size > 1 else 1
        return tile // step * step * self.outputs + tile % step

    def shared_inputs(self, taps: int) -> list[Shared]:
        """What each pair of results reads in every piece of a filter of so many taps. Where a piece
        has one tap, each result stands alone."""
        fewest = taps - (self.pieces - 1) * self.taps
        together = min(fewest, 2)
        firsts = range(0, self.outputs, together)
        return [Shared(n, range(n + together - 1, n + min(fewest, 3))) for n in firsts]

    def _powers(self, count: int) -> Array:
        finite = [[point**n for n in range(count)] for point in _POINTS[self.size]]
        return np.array([*finite, [0] * (count - 1) + [1]], np.float64)

    @property
    def of_input(self) -> Array:
        points = _POINTS[self.size]
        roots = [*([p for p in points if p != own] for own in points), points]
        rows = (np.atleast_1d(np.poly(np.array(some)))[::-1] for some in roots)
        return np.array([np.pad(row, (0, self.size - len(row))) for row in rows])

    @property
    def of_filter(self) -> Array:
        points = _POINTS[self.size]
        divisors = [math.prod(own - p for p in points if p != own) for own in points]
        return np.asarray(self._powers(self.taps) / np.array([*divisors, 1])[:, None])

    @property
    def of_result(self) -> Array:
        return self._powers(self.outputs).T


def filter_matrix(transforms: Sequence[Transform], taps: Sequence[int]) -> Array:
    """From a filter's taps to the positions of a tile by the pieces, for all axes at once."""
    matrix: Array = np.ones((1, 1, 1))
    for t, count in zip(transforms, taps):
        pieces = np.eye(t.pieces * t.taps, count).reshape(t.pieces, t.taps, count)
        matrix = np.kron(matrix, (t.of_filter @ pieces).swapaxes(0, 1))
    return matrix.reshape(-1, math.prod(taps)).astype(np.float32)


def choose_transforms(
    windows: Sequence[Window], extents: Sequence[Size | None], size: int
) -> list[Transform]:
    """The fewest multiplications with tiles of ``size``. Only the last two axes are transformed,
    since the code of a transform is written out."""
    chosen = []
    for window in windows:
        taps = extents[window.tap]
        assert isinstance(taps, int)
        options = [Transform(window, 1, 1, taps)]
        if window.stride == 1 and window in windows[-2:]:
            options += [Transform(window, size + 1 - r, r, -(-taps // r)) for r in range(2, size)]
        chosen.append(min(options, key=lambda t: t.size * t.pieces / t.outputs))
    return chosen


def cost(size: int, op: Op, features: Size, target: Target) -> float:
    """In cycles for each vector of multiply-adds of the direct convolution, which has so many
    ``features``. Infinite for any other contraction, and for one with groups.

    The transformed filters add bytes to the library, which the gain over the direct sums has to pay
    for. Sizes that do pay compete on their cycles alone.
    """
    maps = generic_of(op).maps
    loops = loop_extents(op)
    roles = LoopRoles.of(maps)
    windows = windows_of(maps)
    depth = index.product(loops[loop] for loop in roles.k)
    if not windows or any(loops[loop] != 1 for loop in roles.batch):
        return math.inf
    if not isinstance(features, int) or not isinstance(depth, int) or not features * depth:
        return math.inf
    sizes = [n if isinstance(n, int) else None for n in loops]
    transforms = choose_transforms(windows, sizes, size)
    costs = target.costs
    typical = costs.winograd.typical_extent ** (2 // len(windows) or 1)
    extents = [sizes[w.output] or typical for w in windows]
    others = math.prod(sizes[n] or 1 for n in roles.m if all(w.output != n for w in windows))
    rows = others * math.prod(t.tiles(n) for t, n in zip(transforms, extents))
    assert isinstance(rows, int)
    channels = depth // math.prod(sizes[w.tap] or 1 for w in windows)
    direct = (others * math.prod(extents) + costs.memory.fetch_rows) * depth * features
    per_tile, fixed = _cycles(transforms, channels, features, target)
    cycles = costs.winograd.margin * (rows * per_tile + fixed) / direct
    added_bytes = math.prod(t.size * t.pieces for t in transforms) * channels * features * F32.bytes
    with_bytes = cycles + costs.memory.library_byte * added_bytes * target.f32_lanes / direct
    return cycles if with_bytes < costs.kernels.gemm else with_bytes


def _cycles(
    transforms: Sequence[Transform], channels: int, features: int, target: Target
) -> tuple[float, float]:
    """For each tile, and for fetching the filters. Both are times the lanes of a vector."""
    costs, lanes = target.costs, target.f32_lanes
    terms = channels * math.prod(t.pieces for t in transforms)
    positions = math.prod(t.size for t in transforms)
    inward = costs.winograd.transform_in * terms * (lanes / min(channels, lanes))
    outward = costs.winograd.transform_out * features
    products = terms * features * costs.kernels.gemm
    per_tile = positions * (products + (inward + outward))
    return per_tile, positions * costs.memory.fetch_rows * products


def saving(
    transforms: Sequence[Transform],
    tiles: Size,
    results: Size,
    taps: int,
    channels: int,
    features: int,
    target: Target,
) -> Size:
    """Positive where so many tiles take less time than the direct sums for their results."""
    per_tile, fixed = _cycles(transforms, channels, features, target)
    per_result = int(taps * channels * features * target.costs.kernels.gemm)
    direct = (results + target.costs.memory.fetch_rows) * per_result
    return direct - tiles * round(per_tile) - round(fixed)
