"""Resolvers: from an encoding and a target to the layout that a tensor is stored in."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ircomp.ir import Encoding, Leaf, LoopRoles, Size, TensorType, affine, index
from ircomp.plan.kernels import choose_tiles
from ircomp.records import record
from ircomp.targets.target import Target


@record()
class Level:
    """One ``linalg.pack``: the order of the outer dims, and ``(axis, size)`` for each tile.

    An axis in ``multiples`` is padded further than its tile asks, to a multiple of that size.
    """

    outer: tuple[int, ...]
    tiles: tuple[tuple[int, int], ...] = ()
    multiples: tuple[tuple[int, int], ...] = ()

    def in_multiples(self, shape: Sequence[Size]) -> tuple[Size, ...]:
        """What is packed, since ``linalg.pack`` pads to a whole tile and no further."""
        multiples = dict(self.multiples)
        return tuple(index.round_up(n, multiples.get(axis, 1)) for axis, n in enumerate(shape))

    def packed_shape(self, shape: Sequence[Size]) -> tuple[Size, ...]:
        tiles = dict(self.tiles)
        padded = self.in_multiples(shape)
        return (*(index.ceildiv(padded[a], tiles.get(a, 1)) for a in self.outer), *tiles.values())

    def padded_axes(self, shape: Sequence[Size]) -> list[int]:
        steps = dict(self.tiles) | dict(self.multiples)
        return [axis for axis, step in steps.items() if shape[axis] % step != 0]


#: Packs, applied in turn. None at all is the identity layout.
Layout = tuple[Level, ...]


def packed_shape(layout: Layout, shape: Sequence[Size]) -> tuple[Size, ...]:
    for level in layout:
        shape = level.packed_shape(shape)
    return tuple(shape)


# GPUs


class MatrixCore(NamedTuple):
    """A GPU's matrix instruction: its tile, and for each operand the packs that arrange a tile as
    the lanes of a subgroup hold it. Their axes count from the start of the tile."""

    shape: tuple[int, int, int]
    fragments: tuple[Layout, Layout, Layout]


# Each of 64 lanes holds 4 neighbours along K of one row, or 4 along M of one column of results.
_MFMA_OPERAND = (Level((1, 0), ((1, 4),)),)
# Lane 4 * r + c of 32 holds pairs at column 2 * c of row r, and of that row and column plus 8.
# The operands split each dim alike, so that a contraction reads them as they are.
_MMA_LHS = (Level((0, 1), ((0, 8), (1, 8))), Level((2, 3, 1, 0), ((3, 2),)))
_MMA_RHS = (Level((0, 1), ((0, 2), (1, 8))), Level((0, 2, 3, 1), ((3, 2),)))
_MMA_RESULT = (Level((0, 1), ((0, 8),)), Level((2, 1, 0), ((1, 2),)))
MATRIX_CORES = {
    "mfma": MatrixCore((16, 16, 16), (_MFMA_OPERAND, _MFMA_OPERAND, (Level((0, 1), ((0, 4),)),))),
    "mma": MatrixCore((16, 8, 16), (_MMA_LHS, _MMA_RHS, _MMA_RESULT)),
}


def _matrix_core(target: Target) -> MatrixCore | None:
    return next((core for name, core in MATRIX_CORES.items() if name in target.features), None)


def _preferred_tiles(encoding: Encoding, target: Target) -> Mapping[int, int] | None:
    core = _matrix_core(target)
    roles = LoopRoles.of(encoding.maps)
    if not encoding.maps[2].is_projection:
        return None
    if core is None:
        return choose_tiles(encoding, target).sizes
    if not (roles.m and roles.n and roles.k) or any(map.has_windows for map in encoding.maps):
        return None
    return dict(zip((roles.m[-1], roles.n[-1], roles.k[-1]), core.shape))


def _rounding(encoding: Encoding) -> dict[int | None, int]:
    """The multiple that ``round_dims_to`` gives each loop of M, N and K."""
    roles = LoopRoles.of(encoding.maps)
    by_role = zip((roles.m, roles.n, roles.k), (encoding.round_dims_to or ()) * 3)
    return {loop: multiple for loops, multiple in by_role for loop in loops}


def loop_tiles(encoding: Encoding, target: Target) -> Mapping[int, int] | None:
    """The tile size of each tiled loop of the contraction, or None to leave everything as it is.

    ``round_dims_to`` promises a size to code that knows no target, so tiles shrink to divide it.
    """
    tiles = _preferred_tiles(encoding, target)
    if tiles is None or not encoding.round_dims_to:
        return tiles
    multiples = _rounding(encoding)
    return {loop: math.gcd(size, multiples.get(loop, 1)) for loop, size in tiles.items()}


def fits_instruction(encoding: Encoding, target: Target) -> bool:
    """Whether the tiles are those that the target's matrix instruction reads."""
    return loop_tiles(encoding, target) == _preferred_tiles(encoding, target)


# From loops to the tensor's dims


def _loop_order(encoding: Encoding) -> tuple[int, ...]:
    roles = LoopRoles.of(encoding.maps)
    if any(map.has_windows for map in encoding.maps) and not (roles.m and roles.n):
        return (*roles.m, *roles.n, *roles.k, *roles.batch)  # Depthwise: channels go last.
    return (*roles.batch, *roles.m, *roles.n, *roles.k)


@lru_cache(maxsize=1024)
def _tile_level(encoding: Encoding, target: Target) -> Level | None:
    """A layout's first level: the tensor's dims in the order of their loops, then its tiles."""
    tiles = loop_tiles(encoding, target)
    if tiles is None:
        return None
    order, map = _loop_order(encoding), encoding.tensor_map
    leaves = affine.dim_leaves(map.dims)
    windows = encoding.maps[encoding.operand].has_windows
    roles = LoopRoles.of(encoding.maps)
    rows = roles.n if encoding.operand == 1 else roles.m

    def place(axis: int) -> int:
        if encoding.growing in affine.dims_in(map.results[axis]):
            return -2  # New tiles then come after all the old ones.
        places = [order.index(loop) for loop in affine.dims_in(map.results[axis])]
        fastest = [p for p in places if index.stride_of(map.results[axis], leaves[order[p]]) == 1]
        slides = windows and not set(rows).isdisjoint(affine.dims_in(map.results[axis]))
        return min(places, default=-1) if slides else max(fastest or places, default=-1)

    found: dict[int, int] = {}
    # A deep tile of K lies outside the RHS's columns, as the whole of K otherwise does.
    is_deep = encoding.operand == 1 and encoding.growing == order[-1]
    for loop in sorted(tiles, key=order.index, reverse=is_deep):
        within = Leaf("within", max(tiles[loop], 2) if tiles[loop] > 1 else None)
        split = {leaves[loop]: leaves[loop].expr * tiles[loop] + within.expr}
        for axis, result in enumerate(map.results):
            moved = index.substitute(result, split)
            aligned = (moved - within.expr) % tiles[loop] == 0
            if index.stride_of(moved, within) == 1 and aligned and axis not in found:
                found[axis] = tiles[loop]
                break
    return Level(tuple(sorted(range(len(map.results)), key=place)), tuple(found.items()))


class Digit(NamedTuple):
    """One packed dim: it counts ``axis`` in steps of ``weight``, up to ``radix`` if bounded."""

    axis: int
    weight: int
    radix: int | None

    def in_tiles(self, size: int) -> Digit:
        return Digit(self.axis, self.weight * size, self.radix and self.radix // size)


def digits_of(layout: Layout, rank: int) -> list[Digit]:
    """What each dim of a packed tensor counts, in a layout that does not pad within its tiles."""
    digits = [Digit(axis, 1, None) for axis in range(rank)]
    for level in layout:
        tiles = dict(level.tiles)
        counts = [digits[axis].in_tiles(tiles.get(axis, 1)) for axis in level.outer]
        digits = counts + [digits[axis]._replace(radix=size) for axis, size in level.tiles]
    return digits


def tile_digits(layout: Layout, rank: int) -> list[Digit]:
    """Like ``digits_of``, but a dim that is padded to a multiple is split there, so that each
    unbounded digit counts whole tiles."""
    multiples = dict(layout[0].multiples) if layout else {}
    digits = []
    for axis, weight, radix in digits_of(layout, rank):
        if radix is None and axis in multiples:
            digits.append(Digit(axis, multiples[axis], None))
            radix = multiples[axis] // weight
        digits.append(Digit(axis, weight, radix))
    return digits


def coalesce(layout: Layout) -> Layout:
    """One pack that places every element as ``layout`` does, if there is one."""
    if len(layout) < 2:
        return layout
    rank = len(layout[0].outer)
    for count, level in enumerate(layout):
        digits = digits_of(layout[:count], rank)
        if level.multiples or any((digits[axis].radix or 0) % size for axis, size in level.tiles):
            return layout  # It pads within a tile.
    digits = digits_of(layout, rank)
    merged: list[Digit] = []
    for digit in (digit for digit in digits if digit.radix != 1):
        last = merged[-1] if merged else None
        if last and last.axis == digit.axis and last.weight == digit.weight * (digit.radix or 0):
            merged[-1] = digit._replace(radix=last.radix and last.radix * (digit.radix or 0))
        else:
            merged.append(digit)
    outer, inner = merged[:rank], merged[rank:]
    if any(d.radix for d in outer) or any(d.weight != 1 for d in inner):
        return layout
    sizes = tuple((d.axis, d.radix or 0) for d in inner)
    steps = [(d.axis, d.weight) for d in digits if d.radix is None and d.weight > 1]
    multiples = tuple(step for step in steps if step not in sizes)
    return (Level(tuple(d.axis for d in outer), sizes, multiples),)


def fits(encoding: Encoding, shape: Sequence[Size]) -> bool:
    """Whether the encoding speaks of a tensor of this rank. A stale one may not."""
    return len(encoding.tensor_map.results) == len(shape)


def resolve(type: TensorType, target: Target) -> Layout:
    """The layout of an encoded tensor. An encoding that does not fit its tensor is ignored."""
    encoding = type.encoding
    if encoding is None:
        return ()
    if not fits(encoding, type.shape):
        without_map = replace(encoding, bcast_map=None) if encoding.bcast_map else None
        return resolve(type.encoded(without_map), target)
    first = _tile_level(encoding, target)
    if first is None:
        return ()
    layout = [first]
    core = _matrix_core(target)
    rank = len(type.shape)
    if core and len(first.tiles) == 2 and fits_instruction(encoding, target):
        for level in core.fragments[encoding.operand]:
            outer = (*range(rank), *(rank + axis for axis in level.outer))
            layout.append(Level(outer, tuple((rank + axis, size) for axis, size in level.tiles)))
    return coalesce(tuple(layout))


def storage_bytes(type: TensorType, target: Target) -> Size:
    """What ``stream.tensor.sizeof`` gives. Only dims that the broadcast map keeps are counted."""
    encoding = type.encoding
    bcast = encoding.bcast_map if encoding and not fits(encoding, type.shape) else None
    if bcast and bcast.dims == len(type.shape):  # The type is that of the broadcast's result.
        type = type.resized([1 if axis is None else type.shape[axis] for axis in bcast.positions])
    layout = resolve(type, target)
    shape = packed_shape(layout, type.shape)
    if encoding and encoding.round_dims_to:
        multiples, loops = _rounding(encoding), encoding.tensor_map.positions
        steps = [multiples.get(loop, 1) for loop in (*loops, *[None] * len(type.shape))]
        # A dim that a reshape has made of several loops is not rounded, yet it may have a tile.
        for axis, tile, radix in tile_digits(layout, len(type.shape)):
            if radix is None:
                steps[axis] = math.lcm(steps[axis], tile)
        shape = tuple(map(index.round_up, type.shape, steps))
    bits = 8 if type.element.bits == 1 else type.element.bits
    return index.ceildiv(index.product(shape) * bits, 8)
