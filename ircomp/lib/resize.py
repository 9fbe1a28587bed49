"""Resizing of images, one axis at a time, by tables of places and weights.

Frameworks differ in where an output lies and in how ties are rounded, so the caller says both.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple, TypeAlias

from ircomp.analysis.access import estimate
from ircomp.ir import I32, INDEX, AffineMap, Size, affine
from ircomp.lib.folding import as_extent, size_of
from ircomp.lib.formula import Term, loop_index, size_term
from ircomp.lib.reductions import maximum_of, sum_of
from ircomp.lib.tensor import Formula, Tensor, apply, generate, structured

#: From an output's index to its place in the source, a float whose type the weights then have.
Placement: TypeAlias = Callable[[Term], Term]

#: The source of a tap that is not read.
UNREAD = -1
#: Up to so many taps, a sum is written out.
_MOST_UNROLLED = 8
#: Weights for bytes are 16-bit integers, with at most so many bits after the point.
_MOST_FRACTION_BITS = 22


def order_of_axes(extents: dict[int, tuple[Size, Size]]) -> list[int]:
    """The axes in the order that is best to resize them in, given each one's old and new extent.
    The last one's gathers cost the most, so they come when the image is at its smallest."""

    def shrinks(old: Size, new: Size) -> bool:
        is_fixed = isinstance(new, int) and not isinstance(old, int)  # As for a model's input.
        return is_fixed or estimate(new) < estimate(old)

    shrinking = [axis for axis in sorted(extents) if shrinks(*extents[axis])]
    return [*shrinking, *(axis for axis in sorted(extents, reverse=True) if axis not in shrinking)]


def resize_nearest(
    x: Tensor, axis: int, count: Size, placement: Placement, rounding: Formula
) -> Tensor:
    """A place beyond an edge is the one at the edge."""
    places = generate(x.b, [count], lambda i: rounding(placement(i)).cast(I32))
    reads = [(places, AffineMap.select(x.rank, [axis]))]
    return structured(x.b, reads, x.resized(axis, count), partial(x.at_loops_but, axis))[0]


def linear_weight(distance: Term) -> Term:
    return (1 - abs(distance)).max(0)


def cubic_weight(distance: Term, a: float = -0.75) -> Term:
    d = abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return (d >= 2).select(d.like(0), (d <= 1).select(near, far))


class Filter(NamedTuple):
    """The weight of a source by its distance, which is zero from ``reach`` on."""

    weight: Formula
    reach: int


LINEAR = Filter(linear_weight, 1)


def cubic(a: float) -> Filter:
    return Filter(partial(cubic_weight, a=a), 2)


class Taps(NamedTuple):
    """A row for each output: the sources that it reads, and their shares in it."""

    sources: Tensor
    shares: Tensor
    #: Whether some taps only fill their rows up, and are not read.
    is_ragged: bool


def taps(
    x: Tensor,
    axis: int,
    count: Size,
    placement: Placement,
    filter: Filter,
    stretch: Term | None = None,
    exclude_outside: bool = False,
    copies: Term | None = None,
) -> Taps:
    """Against aliasing, the filter may be widened by ``stretch``. A source beyond an edge is the
    one at the edge, unless it is excluded. Where ``copies`` holds, an output reads only the source
    at its own index."""
    b = x.b
    last = size_term(x.b, x.shape[axis] - 1)
    reach = filter.reach
    half = as_extent(b, size_of((stretch * reach).math("ceil").cast(INDEX))) if stretch else reach

    def tap(i: Term, n: Term) -> list[Term]:
        place = placement(i)
        place = copies.select(i.cast(place.type), place) if copies else place
        source = place.math("floor") + (n + 1 - size_term(b, half)).cast(place.type)
        share = filter.weight((source - place) / stretch if stretch else source - place)
        inside = source.cast(INDEX).clamp(0, last)
        is_inside = inside.equals(source.cast(INDEX))
        if stretch is None:  # An excluded tap repeats the edge, which is read anyway.
            share = is_inside.select(share, 0) if exclude_outside else share
            return [(copies.select(i, inside) if copies else inside).cast(I32), share]
        centre, support = place + 0.5, stretch * reach
        is_read = (source + 0.5 > centre - support) & (source + 0.5 <= centre + support)
        if exclude_outside:
            is_read &= is_inside
        if copies:
            is_read &= ~copies | source.equals(place)
        return [is_read.select(inside.cast(I32), UNREAD), is_read.select(share, 0)]

    sources, shares = structured(
        b, [], [count, 2 * half], lambda: tap(loop_index(b, 0), loop_index(b, 1))
    )
    if stretch or exclude_outside:
        shares = apply(
            lambda s, total: total.equals(0).select(s, s / total), shares, sum_of(shares, [1])
        )
    return Taps(sources, shares, is_ragged=stretch is not None)


def resize_weighted(x: Tensor, axis: int, taps: Taps) -> Tensor:
    """The sums are taken in the type of ``x``."""
    tables = (taps.sources, taps.shares.to(x.element))
    count, width = taps.sources.shape
    shape = x.resized(axis, count)

    def term(source: Term, share: Term) -> Term:
        value = x.at_loops_but(axis, source)
        return (
            source.equals(UNREAD).select(value.like(0), value) if taps.is_ragged else value
        ) * share

    if not isinstance(width, int) or not 0 < width <= _MOST_UNROLLED:
        reads = [(table, AffineMap.select(x.rank + 1, [axis, x.rank])) for table in tables]
        return sum_of(structured(x.b, reads, [*shape, width], term)[0], [-1], keep=False)

    def formula(*row: Term) -> Term:
        return reduce(Term.__add__, map(term, row[::2], row[1::2]))

    columns = (AffineMap(x.rank, (affine.dim(axis), n)) for n in range(width))
    reads = [(table, column) for column in columns for table in tables]
    return structured(x.b, reads, shape, formula)[0]


def _merged_shares(taps: Taps) -> Tensor:
    """Of the taps that an edge gives the same source, the first has the shares of all."""

    def part(i: Term, n: Term, other: Term) -> Term:
        source = taps.sources.at(i, n)
        is_first = n.equals(0) | ~taps.sources.at(i, n - 1).equals(source)
        return (is_first & taps.sources.at(i, other).equals(source)).select(
            taps.shares.at(i, other), 0
        )

    count, width = taps.shares.shape
    return sum_of(generate(taps.shares.b, [count, width, width], part), [2], keep=False)


def resize_bytes(x: Tensor, axis: int, taps: Taps) -> Tensor:
    """Unsigned bytes, in fixed point: the shares are rounded to 16 bits, and the sums to bytes."""
    shares = _merged_shares(taps)
    largest = maximum_of(shares, [0, 1], keep=False).at()
    fits = (largest * 2.0**n + 0.5 < 2**15 for n in range(1, _MOST_FRACTION_BITS + 1))
    bits = reduce(Term.__add__, (condition.cast(I32) for condition in fits))
    one = bits.like(1).op("arith.shli", bits)

    def level(share: Term) -> Term:
        return (share * one.cast(share.type) + share.like(0.5).math("copysign", share)).cast(I32)

    def byte(total: Term) -> Term:
        return (total + one / 2).op("arith.shrsi", bits).clamp(0, 255).cast(x.element, x.unsigned)

    return apply(byte, resize_weighted(x.to(I32), axis, taps._replace(shares=apply(level, shares))))
