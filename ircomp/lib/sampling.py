"""Sampling of images at the places that a grid gives."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

from ircomp.analysis.bodies import accumulator_type
from ircomp.ir import I32, Size
from ircomp.lib.formula import Term, size_term
from ircomp.lib.resize import Filter
from ircomp.lib.tensor import Tensor, generate
from ircomp.ops import build
from ircomp.ops.builder import require


@dataclass(frozen=True, slots=True)
class Sampling:
    #: Without one, the nearest source is taken, and of two the even one.
    filter: Filter | None
    #: ``zeros``, ``border`` or ``reflection``.
    padding: str
    align_corners: bool
    #: Whether the place is moved into the image, and not each of its sources. That decides a tie
    #: in a reflected image.
    pads_place: bool
    #: Whether a place that is so moved and is NaN goes to the last pixel, and not to the first.
    nan_is_last: bool
    #: Whether a place that is not finite gives NaN, even where all its sources are padded zeros.
    keeps_nan: bool


def _reflected(place: Term, low: Term, high: Term) -> Term:
    span = high - low
    folded = abs(place - low).op("arith.remf", span * 2)
    return (span > 0).select(low + folded.min(span * 2 - folded), low)


def _taps(how: Sampling, given: Term, extent: Size) -> Iterator[tuple[Term, Term, Term]]:
    """Each source along one axis: its place, its weight, and whether it exists."""
    size = size_term(given.b, extent).cast(given.type)
    low, high = (size.like(0), size - 1) if how.align_corners else (size.like(-0.5), size - 0.5)

    def padded(place: Term) -> Term:
        return _reflected(place, low, high) if how.padding == "reflection" else place

    def tap(source: Term, share: Term) -> tuple[Term, Term, Term]:
        if how.padding == "zeros" or how.pads_place:
            return source.cast(I32), share, (source >= 0) & (source < size)
        return padded(source).math("roundeven").cast(I32), share, size > 0

    place = low + (given + 1) * 0.5 * (high - low)
    if how.pads_place and how.padding != "zeros":
        place = padded(place)
        place = place.is_nan().select(size if how.nan_is_last else low, place).clamp(0, size - 1)
    if how.filter is None:
        yield tap(place.math("roundeven"), place.like(1))
        return
    below = place.math("floor")
    for n in range(1 - how.filter.reach, how.filter.reach + 1):
        yield tap(below + n, how.filter.weight(n - (place - below)))  # Far out, below + 1 is below.


def grid_sample(x: Tensor, grid: Tensor, how: Sampling) -> Tensor:
    """``grid`` holds places from -1 to 1, last axis first."""
    rank, real = x.rank - 2, accumulator_type(grid.element)
    wide = accumulator_type(x.element) if x.element.kind == "float" else real
    require(how.padding in ("zeros", "border", "reflection"), f"unknown padding '{how.padding}'")
    ends = grid.shape[0], grid.shape[-1]
    build.assert_shape(x.b, ends, [x.shape[0], rank], "the grid does not fit the images")

    def formula(n: Term, c: Term, *at: Term) -> Term:
        def term(*corner: tuple[Term, Term, Term]) -> Term:
            places, shares, exist = zip(*corner)
            value = x.at(n, c, *places)
            exists: Term = reduce(Term.__and__, exist)
            if how.filter is None:
                return exists.select(value, 0)
            share: Term = reduce(Term.__mul__, shares).cast(wide)
            if how.keeps_nan:
                return exists.select(value.cast(wide), 0) * share
            return exists.select(value.cast(wide) * share, 0)

        given = (grid.at(n, *at, rank - 1 - axis).cast(real) for axis in range(rank))
        axes = [list(_taps(how, place, extent)) for place, extent in zip(given, x.shape[2:])]
        terms = itertools.starmap(term, itertools.product(*axes))
        return reduce(Term.__add__, terms).cast(x.element, x.unsigned)

    return generate(x.b, [*x.shape[:2], *grid.shape[1:-1]], formula)
