"""The loops and maps of a structured op whose operands are stored in tiles."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from ircomp.ir import AffineMap, Size, affine, index
from ircomp.plan.layouts import Digit, Layout, tile_digits


class TiledLoops(NamedTuple):
    """An op's loops over tiles and within them."""

    maps: tuple[AffineMap, ...]
    #: The extent of each loop within a tile, by its position.
    inner: dict[int, int]

    def shape(self, number: int, layout: Layout, plain: Sequence[Size]) -> list[Size]:
        """That of an operand of the ``plain`` shape, with a dim for each of its loops."""
        tiles = (d for d in tile_digits(layout, len(plain)) if d.radix is None)
        return [
            self.inner[loop]
            if loop is not None and loop in self.inner
            else index.ceildiv(plain[(tile := next(tiles)).axis], tile.weight)
            for loop in self.maps[number].positions
        ]


@lru_cache(maxsize=1024)
def tiled_loops(
    maps: tuple[AffineMap, ...], layouts: tuple[Layout, ...], order: Sequence[int]
) -> TiledLoops | None:
    """Loops that run over tiles in ``order``, and then within them. None if the operands disagree
    on the tiles. Within a tile, a loop is split wherever one of the operands splits it."""
    operands = [(map, tile_digits(layout, len(map.results))) for map, layout in zip(maps, layouts)]
    cuts: dict[int | None, set[int]] = {}
    for map, digits in operands:
        for axis, weight, radix in digits:
            if radix is not None:
                cuts.setdefault(map.positions[axis], set()).update((weight, weight * radix))
    if None in cuts:
        return None
    # Here a digit's axis is a loop. A tile of one element has a loop too, as linalg.mmt4d does.
    inner = [
        Digit(loop, low, high // low)
        for loop in order
        if loop in cuts
        for high, low in list(pairwise(sorted(cuts[loop], reverse=True))) or [(1, 1)]
    ]
    counts = [affine.dim(order.index(loop)) for loop in range(len(order))]
    tiled = []
    for map, digits in operands:
        used = ((axis, loop) for axis, i in enumerate(map.results) for loop in affine.dims_in(i))
        expected = {(axis, max(cuts[loop])) for axis, loop in used if loop in cuts}
        split = {digit.axis for digit in digits if digit.radix}
        if expected != {(d.axis, d.weight) for d in digits if d.radix is None and d.axis in split}:
            return None
        results = []
        for axis, weight, radix in digits:
            if radix is None:
                results.append(map(counts)[axis])
                continue
            results += [
                affine.dim(number)
                for number, part in enumerate(inner, len(order))
                if part.axis == map.positions[axis]
                and weight <= part.weight <= weight * radix // (part.radix or 1)
            ]
        tiled.append(AffineMap(len(order) + len(inner), tuple(results)))
    return TiledLoops(tuple(tiled), {n: d.radix or 1 for n, d in enumerate(inner, len(order))})
