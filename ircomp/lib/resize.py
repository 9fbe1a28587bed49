"""Resizing and sampling of images. Axes are resized one at a time, by tables of places and
weights."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import TypeAlias

from ircomp.analysis.bodies import accumulator_type
from ircomp.ir import F32, I32, INDEX, AffineMap, Size, affine
from ircomp.lib.folding import as_extent, size_of
from ircomp.lib.formula import Term, loop_index, size_term
from ircomp.lib.reductions import sum_of
from ircomp.lib.tensor import Formula, Tensor, generate, structured
from ircomp.ops import build
from ircomp.ops.builder import require

#: The place in the source, as an f32, of an output's position, which is given as an f32 too.
Placement: TypeAlias = Callable[[Term], Term]


def _gathered(x: Tensor, axis: int, place: Term) -> Term:
    return x.at(*(place if n == axis else loop_index(x.b, n) for n in range(x.rank)))


def resize_nearest(
    x: Tensor, axis: int, count: Size, placement: Placement, rounding: Formula
) -> Tensor:
    """A place beyond an edge is the one at the edge."""
    places = generate(x.b, [count], lambda i: rounding(placement(i.cast(F32))).cast(I32))
    reads = [(places, AffineMap.select(x.rank, [axis]))]
    return structured(x.b, reads, x.resized(axis, count), partial(_gathered, x, axis))[0]


def linear_weight(distance: Term) -> Term:
    return (1 - abs(distance)).max(0)


def cubic_weight(distance: Term, a: float = -0.75) -> Term:
    d = abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return (d <= 1).select(near, (d < 2).select(far, 0))


def resize_weighted(
    x: Tensor,
    axis: int,
    count: Size,
    placement: Placement,
    weight: Formula,
    reach: int,
    shrink: Term | None = None,
    exclude_outside: bool = False,
) -> Tensor:
    """Each output is a weighted sum of the sources within ``reach`` of its place. Against aliasing,
    the distances may be multiplied by ``shrink``. A source beyond an edge is the one at the
    edge."""
    b, extent = x.b, size_term(x.b, x.shape[axis])
    half = as_extent(b, size_of((reach / shrink).math("ceil").cast(INDEX))) if shrink else reach

    def tap(i: Term, n: Term) -> list[Term]:
        place = placement(i.cast(F32))
        source = place.math("floor") + (n + 1 - size_term(b, half)).cast(F32)
        share = weight((source - place) * shrink if shrink else source - place)
        is_inside = source.cast(INDEX).compare("ult", extent)
        return [source.cast(I32), is_inside.select(share, 0) if exclude_outside else share]

    sources, shares = structured(
        b, [], [count, 2 * half], lambda: tap(loop_index(b, 0), loop_index(b, 1))
    )
    shares = (shares / sum_of(shares, [1]) if shrink or exclude_outside else shares).to(x.element)
    shape = x.resized(axis, count)
    if shrink or not isinstance(half, int):
        taps = [
            (table, AffineMap.select(x.rank + 1, [axis, x.rank])) for table in (sources, shares)
        ]
        (terms,) = structured(
            b, taps, [*shape, 2 * half], lambda at, share: _gathered(x, axis, at) * share
        )
        return sum_of(terms, [-1], keep=False)

    def formula(*tables: Term) -> Term:
        pairs = zip(tables[::2], tables[1::2])
        return reduce(Term.__add__, (_gathered(x, axis, at) * share for at, share in pairs))

    columns = (AffineMap(x.rank, (affine.dim(axis), n)) for n in range(2 * half))
    return structured(
        b, [(table, map) for map in columns for table in (sources, shares)], shape, formula
    )[0]


def _reflected(place: Term, low: Term, high: Term) -> Term:
    span = high - low
    folded = abs(place - low).op("arith.remf", span * 2)
    return (span > 0).select(low + folded.min(span * 2 - folded), low)


def grid_sample(x: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool) -> Tensor:
    """``grid`` holds places from -1 to 1, last axis first. ``mode`` is ``nearest``, ``linear`` or
    ``cubic``, and ``padding`` is ``zeros``, ``border`` or ``reflection``."""
    b, rank, wide = x.b, x.rank - 2, accumulator_type(x.element)
    reach, weight = {
        "nearest": (0, None),
        "linear": (1, linear_weight),
        "cubic": (2, cubic_weight),
    }[mode]
    require(padding in ("zeros", "border", "reflection"), f"unknown padding '{padding}'")

    def taps(given: Term, extent: Size) -> Iterator[tuple[Term, Term, Term]]:
        """Each source along one axis: its place, its weight, and whether it exists."""
        size = size_term(b, extent).cast(given.type)
        low, high = (size.like(0), size - 1) if align_corners else (size.like(-0.5), size - 0.5)
        place = low + (given + 1) * 0.5 * (high - low)
        for n in range(1 - reach, reach + 1) if reach else [0]:
            source = place.math("floor") + n if weight else place.math("roundeven")
            share = weight(source - place) if weight else place.like(1)
            exists = (source >= 0) & (source < size) if padding == "zeros" else size > 0
            source = _reflected(source, low, high) if padding == "reflection" else source
            yield source.math("roundeven").cast(I32), share.cast(wide), exists

    def formula(n: Term, c: Term, *at: Term) -> Term:
        given = (
            grid.at(n, *at, rank - 1 - axis).cast(accumulator_type(grid.element))
            for axis in range(rank)
        )
        total = Term(b, build.constant(b, wide, 0))
        for corner in itertools.product(*map(list, map(taps, given, x.shape[2:]))):
            places, shares, exists = zip(*corner)
            term = reduce(Term.__mul__, shares, x.at(n, c, *places).cast(wide))
            total += reduce(Term.__and__, exists).select(term, 0)
        return total.cast(x.element, x.unsigned)

    return generate(b, [*x.shape[:2], *grid.shape[1:-1]], formula)
