"""What object detectors need: pooling of regions, deformed windows, and suppression of overlaps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import cast

from ircomp.ir import I32, I64, INDEX, Size, index
from ircomp.lib.control import repeat, repeat_while
from ircomp.lib.folding import as_extent, size_of
from ircomp.lib.formula import Term, size_term
from ircomp.lib.indexing import checked
from ircomp.lib.reductions import maximum_of, reduce_axes, sum_of, widened
from ircomp.lib.resize import linear_weight
from ircomp.lib.sorting import largest
from ircomp.lib.tensor import Tensor, apply, generate
from ircomp.lib.windows import Window
from ircomp.ops import build


def _corners(x: Tensor, n: Term, c: Term, places: Sequence[Term]) -> Iterator[Term]:
    """The weighted elements around a place. Those outside the image are zero."""
    for steps in itertools.product((0, 1), repeat=len(places)):
        at = [place.math("floor") + step for place, step in zip(places, steps)]
        term = x.at(n, c, *(i.cast(I32) for i in at)).cast(places[0].type)
        for i, place, extent in zip(at, places, x.shape[2:]):
            is_inside = (i >= 0) & (i < size_term(x.b, extent).cast(i.type))
            term = is_inside.select(term * linear_weight(i - place), 0)
        yield term


def roi_align(
    x: Tensor,
    boxes: Tensor,
    batches: Tensor,
    bins: Sequence[int],
    samples: int,
    is_aligned: bool,
    takes_maximum: bool,
) -> Tensor:
    """Each box is x, y, x, y. A bin has ``samples`` along each axis, or else one for each pixel."""
    b, batches, shift = x.b, checked(batches, x.shape[0]), 0.5 if is_aligned else 0
    per_axis = [(1, bins[0]), (0, bins[1])]

    def bin_size(box: Term, column: int, count: int) -> Term:
        span = boxes.at(box, column + 2) - boxes.at(box, column)
        return (span if is_aligned else span.max(1)) / count

    def sample_count(box: Term, column: int, count: int) -> Term:
        size = bin_size(box, column, count)
        return size.like(samples) if samples > 0 else size.math("ceil")

    def most_samples(column: int, count: int) -> Size:
        each = generate(b, boxes.shape[:1], lambda box: sample_count(box, column, count).max(0))
        return samples or as_extent(
            b, size_of(reduce_axes(each, [0], Term.max, 0, keep=False).at())
        )

    def sample(box: Term, c: Term, *at: Term) -> Term:
        places, counted, inside, total = [], [], [], boxes.at(box, 0).like(1)
        for (column, count), i, k, extent in zip(per_axis, at, at[2:], x.shape[2:]):
            size, steps = bin_size(box, column, count), sample_count(box, column, count)
            start, last = boxes.at(box, column) - shift, size_term(b, extent - 1).cast(size.type)
            place = start + i.cast(size.type) * size + (k.cast(size.type) + 0.5) * size / steps
            counted.append(k.cast(size.type) < steps)
            inside.append((place >= -1) & (place <= last + 1))
            places.append(place.clamp(0, last))
            total *= steps
        terms = _corners(x, batches.at(box), c, places)
        value = reduce(Term.max, terms) if takes_maximum else reduce(Term.__add__, terms) / total
        value = (inside[0] & inside[1]).select(value, 0)
        return (counted[0] & counted[1]).select(value, -math.inf if takes_maximum else 0)

    shape = [boxes.shape[0], x.shape[1], *bins, *itertools.starmap(most_samples, per_axis)]
    pooled = (maximum_of if takes_maximum else sum_of)(
        generate(b, shape, sample), [4, 5], keep=False
    )
    return apply(lambda v: v.equals(-math.inf).select(v.like(0), v).cast(x.element), pooled)


def deformed_windows(
    x: Tensor, offsets: Tensor, mask: Tensor | None, windows: Sequence[Window], groups: int
) -> Tensor:
    """Batch by channels by taps by windows, each sampled at an offset that a group of channels
    shares."""
    b, rank, taps = x.b, len(windows), [w.size for w in windows]
    counts = [w.count(extent) for w, extent in zip(windows, x.shape[2:])]
    shape = [x.shape[0], groups, index.product(taps)]
    moves, weights = (
        widened(offsets).reshape([*shape, rank, *counts]),
        mask and mask.reshape([*shape, *counts]),
    )

    def sample(n: Term, c: Term, tap: Term, *at: Term) -> Term:
        group, places = c / size_term(b, x.shape[1] // groups), []
        for axis, (w, i, k) in enumerate(zip(windows, at, index.delinearize(size_of(tap), taps))):
            move = moves.at(n, group, tap, axis, *at)
            places.append(
                size_term(b, size_of(i) * w.stride + k * w.dilation - w.low).cast(move.type) + move
            )
        value = reduce(Term.__add__, _corners(x, n, c, places))
        return value * weights.at(n, group, tap, *at).cast(value.type) if weights else value

    return generate(b, [*x.shape[:2], shape[2], *counts], sample)


def suppress(
    low: Tensor, high: Tensor, scores: Tensor, most: Size, overlap: Term | float, least: Term | None
) -> Tensor:
    """Rows of batch, class and box: the best boxes of each class that do not overlap a better one.

    ``low`` and ``high`` are batch by boxes by 2, and ``scores`` is batch by classes by boxes.
    """
    b, (batch, classes, count) = scores.b, scores.shape
    build.assert_equal(b, low.shape[1], count, "expected a score for each box")
    ranked, order = largest(scores, 2, count)
    limit = size_term(b, count).min(size_term(b, most)).max(0)

    def overlaps(n: Term, one: Term, other: Term) -> Term:
        def area(p: Term, q: Term) -> Term:
            ends = (
                (low.at(n, p, k).max(low.at(n, q, k)), high.at(n, p, k).min(high.at(n, q, k)))
                for k in (0, 1)
            )
            return reduce(Term.__mul__, ((last - first).max(0) for first, last in ends))

        both = area(one, other)
        return both / (area(one, one) + area(other, other) - both) > overlap

    def one_class(number: Term, first: Term, rows: Tensor) -> list[Term | Tensor]:
        n, c = (size_term(b, i) for i in index.delinearize(size_of(number), [batch, classes]))

        def goes_on(rank: Term, found: Term, _: Tensor) -> Term:
            has_room = (rank < size_term(b, count)) & (found - first < limit)
            return has_room & (ranked.at(n, c, rank) > least) if least else has_room

        def consider(rank: Term, found: Term, rows: Tensor) -> list[Term | Tensor]:
            box = order.at(n, c, rank)
            (clash,) = repeat_while(
                lambda k: (k < found) & ~overlaps(n, box, rows.at(k, 2)), [first], lambda k: [k + 1]
            )
            for column, value in enumerate((n, c, box)):
                rows = rows.with_element([found, column], value.cast(I64))
            return [rank + 1, found + clash.equals(found).cast(INDEX), rows]

        return repeat_while(goes_on, [first.like(0), first, rows], consider)[1:]

    room = order.zeros([batch * classes * as_extent(b, size_of(limit)), 3])
    found, rows = repeat(batch * classes, [size_term(b, 0), room], one_class)
    return cast(Tensor, rows.slice(0, 0, as_extent(b, size_of(found))))
