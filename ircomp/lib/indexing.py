"""Gathers, scatters and scans. An index may count from the end, and one out of range is an
error."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias, cast

from ircomp.analysis.bodies import accumulator_type
from ircomp.errors import OUT_OF_RANGE, Error
from ircomp.ir import I1, I64, INDEX, AffineMap, Requirement, Size, index
from ircomp.lib.bits import WORD_BITS, for_set_bits, packed_bits
from ircomp.lib.control import repeat, unless_empty
from ircomp.lib.folding import as_extent, size_of
from ircomp.lib.formula import Term, loop_index, size_term
from ircomp.lib.movement import concatenate, pad_axis, stored, wrapped
from ircomp.lib.reductions import maximum_of, minimum_of, sum_of, widened
from ircomp.lib.tensor import Formula, Tensor, apply, broadcast_map, full, structured
from ircomp.ops import build
from ircomp.ops.builder import require
from ircomp.ops.control import Assert
from ircomp.ops.scalar import scalar_of
from ircomp.ops.scan import SCANNED, Scan

#: For a position in a batch: where its window starts, and how a new and an old element merge.
Place: TypeAlias = Callable[[Sequence[Term]], tuple[Sequence[Size], Formula]]

#: Slices of fewer elements than this are not worth a launch each.
_SHORTEST_SLICE = 8
_BAD_INDEX = f"an index {OUT_OF_RANGE}"


def _from_start(extent: Size, checks: bool, given: Term) -> Term:
    i, limit = given.cast(I64), size_term(given.b, extent).cast(I64)
    i = (i < 0).select(i + limit, i)
    if checks:
        given.b.add(Assert(_BAD_INDEX), [i.compare("ult", limit).value])
    return i


def checked(indices: Tensor, extent: Size) -> Tensor:
    """The indices, counted from the start."""
    b, data = indices.b, indices.data
    require(indices.element.kind == "int", "indices must be integers")
    if data is not None and data.size:
        build.check(
            b,
            Requirement.at_most(max(int(data.max()) + 1, -int(data.min())), extent, _BAD_INDEX),
        )
        if data.min() >= 0:
            return indices

    return apply(partial(_from_start, extent, data is None), indices)


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    axis = x.axis(axis)
    shape = x.resized(axis, *indices.shape)
    places = checked(indices, x.shape[axis])
    if (data := indices.data) is not None and data.size == 1:
        return x.slice(axis, wrapped(x.b, int(data.flat[0]), x.shape[axis]), 1).reshape(shape)

    def formula(place: Term) -> Term:
        at = [loop_index(x.b, loop) for loop in range(len(shape))]
        return x.at(*at[:axis], place, *at[axis + indices.rank :])

    own = AffineMap.select(len(shape), range(axis, axis + indices.rank))
    return structured(x.b, [(places, own)], shape, formula)[0]


def take_along_axis(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    axis = _fitting_axis(x, indices, axis)
    formula = partial(x.at_loops_but, axis)
    if indices.data is not None or indices.element.kind != "int":
        return apply(formula, checked(indices, x.shape[axis]))
    # There is an index for each element, so checking them apart would store more than the result.
    return apply(lambda given: formula(_from_start(x.shape[axis], True, given)), indices)


def _fitting_axis(x: Tensor, indices: Tensor, axis: int) -> int:
    require(indices.rank == x.rank, "the indices must have the rank of the tensor")
    for given, extent in zip(indices.without(axis), x.without(axis)):
        build.check(x.b, Requirement.at_most(given, extent, "there are too many indices"))
    return x.axis(axis)


def coordinates(x: Tensor, indices: Tensor, first: int = 0) -> list[Tensor]:
    """The last axis of ``indices`` holds places along the axes of ``x`` from ``first`` on."""
    count = indices.shape[-1] if indices.rank else None
    if not isinstance(count, int) or first + count > x.rank:
        raise Error(f"{indices.value.type} does not hold a known number of coordinates")
    parts = (indices.slice(-1, n, 1).reshape(indices.shape[:-1]) for n in range(count))
    return [checked(part, extent) for part, extent in zip(parts, x.shape[first:])]


def gather(x: Tensor, places: Sequence[Tensor], batch: Sequence[Size], shared: int = 0) -> Tensor:
    """``x[..., *places]``, where the first ``shared`` axes of ``batch`` are also those of ``x``."""
    shape = [*batch, *x.shape[shared + len(places) :]]

    def formula(*found: Term) -> Term:
        at = [loop_index(x.b, loop) for loop in range(len(shape))]
        return x.at(*at[:shared], *found, *at[len(batch) :])

    outer = AffineMap.select(len(shape), range(len(batch)))
    reads = [(place, map.after(outer)) for place, map in (broadcast_map(p, batch) for p in places)]
    return structured(x.b, reads, shape, formula)[0]


def _comparable(x: Tensor) -> Tensor:
    """As a signed ``i1``, true would be less than false."""
    return x.to(x.element, x.unsigned or x.element is I1)


def _for_each(
    shape: Sequence[Size], carried: Tensor, body: Callable[[list[Term], Tensor], Tensor]
) -> Tensor:
    """Nested loops, in row-major order."""

    def nest(at: list[Term], current: Tensor) -> Tensor:
        if len(at) == len(shape):
            return body(at, current)
        count = shape[len(at)] if at else shape[0] * index.minimum(index.product(shape[1:]), 1)
        (result,) = repeat(count, [current], lambda i, inner: [nest([*at, i], inner)])
        return cast(Tensor, result)

    return carried if 0 in shape else nest([], carried)


def scatter(
    into: Tensor, updates: Tensor, batch: Sequence[Size], window: Sequence[Size], place: Place
) -> Tensor:
    """Merge the ``batch`` of windows that ``updates`` holds into a tensor, one after the other."""
    require(len(window) == into.rank, f"the updates do not fit in {into.value.type}")
    listed = _comparable(updates).reshape([index.product(batch), *window])
    fixed = [extent for extent in window if isinstance(extent, int)]

    def merge_one(at: list[Term], current: Tensor) -> Tensor:
        offsets, merge = place(at)
        starts = (
            offsets
            if set(window) <= {1}
            else [index.clamp(i, room - n) for i, room, n in zip(offsets, into.shape, window)]
        )
        number = index.linearize([i.value.size for i in at], batch)
        origin = [0] * into.rank
        if index.at_most(index.product(window), _SHORTEST_SLICE - 1) and fixed == list(window):
            for step in itertools.product(*map(range, fixed)):
                spot = [start + i for start, i in zip(starts, step)]
                merged = merge(listed.at(number, *step), current.at(*spot))
                current = current.with_element(spot, merged)
            return current
        new = listed.window([number, *origin], [1, *window]).reshape(window)
        return current.with_window(offsets, apply(merge, new, current.window(offsets, window)))

    steps = [unless_empty(extent, updates) for extent in batch[:1]]
    return into.like(_for_each([*steps, *batch[1:]], _comparable(into), merge_one).value)


def put(
    x: Tensor, places: Sequence[Tensor], batch: Sequence[Size], updates: Tensor, merge: Formula
) -> Tensor:
    """``x[*places] = merge(updates, x[*places])``, in order."""
    rest = x.shape[len(places) :]
    places = [place.broadcast_to(batch) for place in places]

    def place(at: Sequence[Term]) -> tuple[list[Size], Formula]:
        return [*(size_of(found.at(*at)) for found in places), *[0] * len(rest)], merge

    return scatter(x, updates, batch, [*[1] * len(places), *rest], place)


def put_along_axis(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int, merge: Formula
) -> Tensor:
    axis = _fitting_axis(x, indices, axis)
    places = checked(indices, x.shape[axis])

    def place(at: Sequence[Term]) -> tuple[list[Size], Formula]:
        return [size_of(places.at(*at) if n == axis else i) for n, i in enumerate(at)], merge

    return scatter(x, updates, indices.shape, [1] * x.rank, place)


def put_runs(x: Tensor, runs: Tensor, starts: Tensor, axis: int) -> Tensor:
    """Write each batch's run at its own start along an axis, as a cache is written."""
    room = x.shape[axis] - runs.shape[axis]

    def place(at: Sequence[Term]) -> tuple[list[Size], Formula]:
        start = starts.at(*at).cast(INDEX)
        fits = (start >= 0) & (start <= size_term(x.b, room))
        x.b.add(Assert("the update does not fit in the cache"), [fits.value])
        offsets = [size_of(start) if n == axis else 0 for n in range(1, x.rank)]
        return [size_of(at[0]), *offsets], lambda new, old: new

    window = [1, *x.resized(axis, runs.shape[axis])[1:]]
    return scatter(x, runs, x.shape[:1], window, place)


def append_runs(x: Tensor, runs: Tensor, starts: Tensor, axis: int, length: Size) -> Tensor:
    """Like ``put_runs``, but the result has ``length`` along the axis, and zeros after each run.
    It is a concatenation to the part that no run touches, so state grows where it lies."""
    b = x.b
    old = x.shape[axis]
    count = runs.shape[axis]
    build.assert_shape(b, x.without(axis), runs.without(axis), "the update has other sizes")
    first, last = (f(starts, [0], keep=False).at() for f in (minimum_of, maximum_of))
    fits = (first >= 0) & (last <= size_term(b, length - count).cast(last.type))
    b.add(Assert("the update does not fit in the cache"), [fits.value])
    kept = as_extent(b, size_of(first.min(size_term(b, old).cast(first.type))))
    x = x.reshape(runs.resized(axis, old))

    def element(before: Term) -> Term:
        at = [loop_index(b, n) for n in range(x.rank)]
        at[axis] += size_term(b, kept) - starts.at(at[0]).cast(INDEX)
        own = (at[axis] < size_term(b, count)).select(runs.at(*at), 0)
        return (at[axis] < 0).select(before, own)

    rest = apply(element, pad_axis(x.slice(axis, kept, old - kept), axis, 0, length - old))
    # Fused into the concatenation, this would read the memory that is being overwritten.
    return concatenate([x.slice(axis, 0, kept), stored(rest)], axis)


def flat_nonzero(x: Tensor) -> Tensor:
    """The row-major positions of the elements that are not zero. Vectors pack them into the bits
    of words, and a loop then visits only the bits that are set."""
    b, length = x.b, index.product(x.shape)
    runs = index.ceildiv(length, WORD_BITS)
    flags = pad_axis(x.reshape([length]).to(I1), 0, 0, runs * WORD_BITS - length)
    words = packed_bits(flags.reshape([runs, WORD_BITS]), 1)
    total = sum_of(apply(lambda word: word.math("ctpop").cast(I64), words), [0], keep=False)

    def note(place: Term, found: Term, places: Tensor) -> list[Term | Tensor]:
        return [found + 1, places.with_element([found], place.cast(I64))]

    room = full(b, [as_extent(b, size_of(total.at()))], I64, 0)
    places: Tensor = for_set_bits(runs, words.at, [size_term(b, 0), room], note)[1]
    return places


def nonzero(x: Tensor) -> list[Tensor]:
    """As NumPy's: for each axis, the positions of the elements that are not zero."""
    flat = flat_nonzero(x)

    def along(axis: int) -> Tensor:
        step = size_term(x.b, index.product(x.shape[axis + 1 :])).cast(I64)
        extent = size_term(x.b, x.shape[axis]).cast(I64)
        return apply(lambda i: (i / step).op("arith.remsi", extent), flat)

    return [flat] if x.rank == 1 else list(map(along, range(x.rank)))


def cumulative(x: Tensor, axis: int, combine: Formula, first: float | None = None) -> Tensor:
    """An inclusive scan, or with ``first`` an exclusive one. Narrow floats run as f32."""
    wide = _comparable(widened(x))
    start = None if first is None else full(x.b, x.without(axis), wide.element, first)
    return scan(wide, axis, combine, start).to(x.element, x.unsigned)


def _combiner_of(x: Tensor, combine: Formula) -> str | None:
    """The scalar op that is all there is to ``combine``, if a scan may regroup its terms."""
    b = x.b
    block = b.block(
        [x.element] * 2, lambda *xs: [combine(*(Term(b, v, x.unsigned) for v in xs)).value]
    )
    name, operands = scalar_of(block.results[0])
    is_plain = len(block.ops) == 1 and set(operands) == set(block.args)
    is_wide = accumulator_type(x.element) is x.element
    return name if is_plain and is_wide and name in SCANNED else None


def scan(x: Tensor, axis: int, combine: Formula, start: Tensor | None = None) -> Tensor:
    """The running ``combine(total, term)`` along an axis. With ``start``, which lacks that axis,
    each result leaves its own term out."""
    axis = x.axis(axis)
    if (name := _combiner_of(x, combine)) is None:
        return _scan_in_order(x, axis, combine, start)
    if start:
        x = concatenate([x.like(start.value).reshape(x.resized(axis, 1)), x], axis).slice(
            axis, 0, x.shape[axis]
        )
    return x.like(x.b.value(Scan(name, axis), x.value))


def _scan_in_order(x: Tensor, axis: int, combine: Formula, start: Tensor | None) -> Tensor:
    outer = index.product(x.shape[:axis])
    length = x.shape[axis]
    inner = index.product(x.shape[axis + 1 :])
    if 0 in x.shape:
        return x
    terms = x.reshape([outer, length, inner])
    count = unless_empty(length, x)
    first = start.reshape([outer, 1, inner]) if start else terms

    def running(i: Term, total: Term, term: Term, initial: Term) -> Term:
        return i.equals(0).select(initial, combine(total, term))

    def earlier(i: Term) -> Size:
        return index.maximum(i.value.size - 1, 0) if start else i.value.size

    def by_slices(i: Term, result: Tensor, total: Tensor) -> list[Tensor]:
        term = terms.window([0, earlier(i), 0], total.shape)
        initial = first.window([0] * 3, total.shape)
        total = apply(partial(running, i), total, term, initial)
        return [result.with_window([0, i.value.size, 0], total), total]

    def by_elements(at: list[Term], result: Tensor) -> Tensor:
        def step(i: Term, result: Tensor, total: Term) -> list[Tensor | Term]:
            total = running(i, total, terms.at(at[0], earlier(i), at[1]), initial)
            return [result.with_element([at[0], i, at[1]], total), total]

        initial = first.at(at[0], 0, at[1])
        return cast(Tensor, repeat(length, [result, initial], step)[0])

    if index.at_most(inner, _SHORTEST_SLICE):
        return _for_each([unless_empty(outer, x), inner], terms.zeros(), by_elements).reshape(
            x.shape
        )
    done: Tensor = repeat(count, [terms.zeros(), terms.zeros([outer, 1, inner])], by_slices)[0]
    return done.reshape(x.shape)
