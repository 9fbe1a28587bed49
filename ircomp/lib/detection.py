"""What object detectors need: pooling of regions, deformed windows, and suppression of overlaps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce

from ircomp.ir import F32, I1, I32, I64, INDEX, AffineMap, Size, index
from ircomp.lib.control import repeat, repeat_while
from ircomp.lib.dynamic_control import either
from ircomp.lib.folding import as_extent, size_of
from ircomp.lib.formula import Term, loop_index, size_term
from ircomp.lib.indexing import checked, flat_nonzero
from ircomp.lib.movement import stored
from ircomp.lib.reductions import maximum_of, reduce_axes, sum_of, widened
from ircomp.lib.resize import UNREAD, Taps, linear_weight
from ircomp.lib.selection import sort_key
from ircomp.lib.tensor import Formula, Tensor, apply, full, generate, structured
from ircomp.lib.windows import Window
from ircomp.ops import build

#: Up to so many channels would not fill a vector.
_FEW_CHANNELS = 3


def _corners(x: Tensor, n: Term, c: Term, places: Sequence[Term]) -> Iterator[Term]:
    """The weighted elements around a place. Those outside the image are zero."""
    for steps in itertools.product((0, 1), repeat=len(places)):
        at = [place.math("floor") + step for place, step in zip(places, steps)]
        term = x.at(n, c, *(i.cast(I32) for i in at)).cast(places[0].type)
        for i, place, extent in zip(at, places, x.shape[2:]):
            is_inside = (i >= 0) & (i < size_term(x.b, extent).cast(i.type))
            term = is_inside.select(term * linear_weight(i - place), 0)
        yield term


def _box_taps(
    first: Tensor, last: Tensor, extent: Size, bins: int, samples: int, is_aligned: bool
) -> tuple[Tensor, Taps]:
    """Along one axis: how many samples each box has in a bin, and for each box, bin and sample the
    two sources around it."""
    b, shift = first.b, 0.5 if is_aligned else 0
    sizes = apply(lambda span: (span if is_aligned else span.max(1)) / bins, last - first)
    counts = apply(
        lambda size: (size.like(samples) if samples > 0 else size.math("ceil")).cast(I32).max(0),
        sizes,
    )
    most = reduce_axes(counts, [0], Term.max, 0, keep=False)
    shape = [first.shape[0], bins, samples if samples > 0 else as_extent(b, size_of(most.at())), 2]

    def tap(start: Term, size: Term, count: Term) -> list[Term]:
        i, k, side = (loop_index(b, loop).cast(I32).cast(size.type) for loop in (1, 2, 3))
        place = start - shift + i * size + (k + 0.5) * size / count.cast(size.type)
        end = size_term(b, extent - 1).cast(size.type)
        within = place.clamp(0, end)
        source = within.math("floor") + side
        is_read = (place >= -1) & (place <= end + 1) & (source <= end)
        share = linear_weight(source - within)
        return [is_read.select(source.cast(I32), UNREAD), is_read.select(share, 0)]

    reads = [(x, AffineMap.select(4, [0])) for x in (first, sizes, counts)]
    sources, shares = (
        x.reshape([*shape[:2], shape[2] * 2]) for x in structured(b, reads, shape, tap)
    )
    return counts, Taps(sources, shares, is_ragged=True)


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
    b = x.b
    batches = checked(batches, x.shape[0])
    images, channels, *sides = x.shape
    count = boxes.shape[0]
    build.assert_shape(b, boxes.shape, [batches.shape[0], 4], "expected a box for each image index")
    corners = [boxes.slice(1, n, 1).reshape(boxes.shape[:1]) for n in range(4)]
    (tall, rows), (wide, columns) = (
        _box_taps(corners[n], corners[n + 2], extent, parts, samples, is_aligned)
        for n, extent, parts in zip((1, 0), sides, bins)
    )

    def of_boxes(pixel: Formula, first: Size, number: Size, *taps: Size) -> Tensor:
        def term(n: Term, i: Term, j: Term, c: Term, down: Term, across: Term) -> Term:
            box = n.value.size + first
            row, column = rows.sources.at(box, i, down), columns.sources.at(box, j, across)
            share = rows.shares.at(box, i, down) * columns.shares.at(box, j, across)
            value = pixel(batches.at(box), c, row, column).cast(share.type) * share
            return ((row | column) < 0).select(value.like(0), value)

        def finished(total: Term) -> Term:
            box = loop_index(b, 0).value.size + first
            area = tall.at(box).cast(total.type) * wide.at(box).cast(total.type)
            return (area > 0).select(total if takes_maximum else total / area, 0).cast(x.element)

        terms = generate(b, [number, *bins, channels, *taps], term)
        totals = (maximum_of if takes_maximum else sum_of)(terms, [4, 5], keep=False)
        return apply(finished, totals)

    def pooled(pixel: Formula) -> list[Tensor]:
        def one_box(box: Term, y: Tensor) -> list[Tensor]:
            taps = (2 * as_extent(b, size_of(own.at(box))) for own in (tall, wide))
            part = stored(of_boxes(pixel, box.value.size, 1, *taps))
            return [y.with_window([box.value.size, 0, 0, 0], part.moveaxis(-1, 1))]

        if samples > 0:
            return [stored(of_boxes(pixel, 0, count, 2 * samples, 2 * samples)).moveaxis(-1, 1)]
        return repeat(count, [x.zeros([count, channels, *bins])], one_box)

    def by_channels() -> list[Tensor]:
        pixels = stored(x.moveaxis(1, -1))
        return pooled(lambda n, c, row, column: pixels.at(n, row, column, c))

    if index.at_most(channels, _FEW_CHANNELS):
        return pooled(x.at)[0]
    reads = sum_of(tall.to(F32) * wide.to(F32), [0], keep=False).at() * (4 * math.prod(bins))
    repays_transposing = reads > size_term(b, images * index.product(sides)).cast(F32)
    return either(repays_transposing, by_channels, lambda: pooled(x.at))[0].reshape(
        [count, channels, *bins]
    )


def deformed_windows(
    x: Tensor, offsets: Tensor, mask: Tensor | None, windows: Sequence[Window], groups: int
) -> Tensor:
    """Batch by channels by taps by windows, each sampled at an offset that a group of channels
    shares."""
    b = x.b
    rank = len(windows)
    taps = [w.size for w in windows]
    counts = [w.count(extent) for w, extent in zip(windows, x.shape[2:])]
    shape = [x.shape[0], groups, index.product(taps)]
    moves = widened(offsets).reshape([*shape, rank, *counts])
    weights = mask and mask.reshape([*shape, *counts])

    def sample(n: Term, c: Term, tap: Term, *at: Term) -> Term:
        group = c / size_term(b, x.shape[1] // groups)
        places = []
        for axis, (w, i, k) in enumerate(zip(windows, at, index.delinearize(size_of(tap), taps))):
            move = moves.at(n, group, tap, axis, *at)
            places.append(
                size_term(b, size_of(i) * w.stride + k * w.dilation - w.low).cast(move.type) + move
            )
        value = reduce(Term.__add__, _corners(x, n, c, places))
        return value * weights.at(n, group, tap, *at).cast(value.type) if weights else value

    return generate(b, [*x.shape[:2], shape[2], *counts], sample)


def _overlap(one: Sequence[Term], other: Sequence[Term]) -> Term:
    """The intersection over the union of boxes, each two lows, two highs and an area. A NaN
    reaches the result by way of the areas, so the extremes need not keep it."""

    def shared(axis: int) -> Term:
        first = (one[axis] > other[axis]).select(one[axis], other[axis])
        last = (one[axis + 2] < other[axis + 2]).select(one[axis + 2], other[axis + 2])
        return (last > first).select(last, first) - first

    both = shared(0) * shared(1)
    return both / (one[4] + other[4] - both)


def _sunk(heap: Tensor, size: Term, place: Term, entry: Term) -> Tensor:
    """Put ``entry`` at a place of a heap, or as far below as it belongs. The least is on top."""

    def lesser_child(place: Term, heap: Tensor) -> Term:
        left = place * 2 + 1
        return left + ((left + 1 < size) & (heap.at(left + 1) < heap.at(left))).cast(INDEX)

    def sinks(_: Term, child: Term, heap: Tensor) -> Term:
        return (child < size) & (heap.at(child) < entry)

    def lift(place: Term, child: Term, heap: Tensor) -> list[Term | Tensor]:
        below = lesser_child(child, heap)
        return [child, below, heap.with_element([place], heap.at(child))]

    place, _, heap = repeat_while(sinks, [place, lesser_child(place, heap), heap], lift)
    sunk: Tensor = heap.with_element([place], entry)
    return sunk


def suppress(
    low: Tensor, high: Tensor, scores: Tensor, most: Size, overlap: Term | float, least: Term | None
) -> Tensor:
    """Rows of batch, class and box: the best boxes of each class that do not overlap a better one.

    ``low`` and ``high`` are batch by boxes by 2, and ``scores`` is batch by classes by boxes. The
    candidates of a class wait in a heap, since few of them are usually looked at.
    """
    b, (batch, classes, count) = scores.b, scores.shape
    build.assert_equal(b, low.shape[1], count, "expected a score for each box")
    build.assert_equal(b, low.shape[0], batch, "expected scores for each batch of boxes")
    if 0 in (count, most):
        return full(b, [0, 3], I64, 0)
    limit = size_term(b, count).min(size_term(b, most)).max(0)
    boxes = size_term(b, count)
    passes = apply(lambda s: s > least, scores) if least else full(b, scores.shape, I1, 1)
    candidates = flat_nonzero(passes)
    listed = scores.reshape([index.product(scores.shape)])

    def heap_of(number: Term, first: Term, heap: Tensor) -> tuple[Term, Tensor]:
        """Its size, and entries with a score's key in the high half and the box in the low."""

        def is_own(size: Term, _: Tensor) -> Term:
            exists = first + size < size_term(b, candidates.shape[0])
            return exists & (candidates.at(first + size).cast(INDEX) < (number + 1) * boxes)

        def append(size: Term, heap: Tensor) -> list[Term | Tensor]:
            place = candidates.at(first + size)
            key = sort_key(True, False, listed.at(place).cast(F32)).cast(I64)
            entry = key.op("arith.shli", 32) + place - (number * boxes).cast(I64)
            return [size + 1, heap.with_element([size], entry)]

        def settle(done: Term, heap: Tensor) -> list[Tensor]:
            place = size / 2 - 1 - done
            return [_sunk(heap, size, place, heap.at(place))]

        size, heap = repeat_while(is_own, [first.like(0), heap], append)
        return size, repeat(size_of(size / 2), [heap], settle)[0]

    def one_class(number: Term, seen: Term, first: Term, *tensors: Tensor) -> list[Term | Tensor]:
        n, c = (size_term(b, i) for i in index.delinearize(size_of(number), [batch, classes]))

        def goes_on(left: Term, found: Term, *_: Tensor) -> Term:
            return (left > 0) & (found < limit)

        def consider(
            left: Term, found: Term, heap: Tensor, kept: Tensor, rows: Tensor
        ) -> list[Term | Tensor]:
            box = heap.at(0) & 0xFFFFFFFF
            own = [side.at(n, box, axis) for side in (low, high) for axis in (0, 1)]
            own.append((own[2] - own[0]).max(0) * (own[3] - own[1]).max(0))

            def is_apart(k: Term) -> Term:
                other = [kept.at(k, field) for field in range(len(own))]
                return (k < found) & ~(_overlap(own, other) > overlap)

            (clash,) = repeat_while(is_apart, [found.like(0)], lambda k: [k + 1])
            for field, value in enumerate(own):
                kept = kept.with_element([found, field], value)
            for column, value in enumerate((n, c, box)):
                rows = rows.with_element([first + found, column], value.cast(I64))
            heap = _sunk(heap, left - 1, left.like(0), heap.at(left - 1))
            return [left - 1, found + clash.equals(found).cast(INDEX), heap, kept, rows]

        size, heap = heap_of(number, seen, tensors[0])
        _, found, *rest = repeat_while(goes_on, [size, size.like(0), heap, *tensors[1:]], consider)
        return [seen + size, first + found, *rest]

    room = (limit * size_term(b, batch * classes)).min(size_term(b, candidates.shape[0]))
    heap = full(b, [count], I64, 0)
    kept = low.zeros([as_extent(b, size_of(limit)), 5])
    rows = full(b, [as_extent(b, size_of(room)), 3], I64, 0)
    zero = size_term(b, 0)
    done = repeat(batch * classes, [zero, zero, heap, kept, rows], one_class)
    chosen: Tensor = done[-1].slice(0, 0, as_extent(b, size_of(done[1])))
    return chosen
