"""The least elements of each row, in order, by integer keys. Equal keys keep their order.

Passes on vectors find a bound that at least ``k`` keys meet, and mark those keys. Only they are
ordered: a few by counting how many come before each, and more by a radix sort.

Tensors have three axes here, and a row runs along the middle one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ircomp.analysis.bodies import accumulator_type
from ircomp.ir import I32, I64, INDEX, Size, index
from ircomp.lib.bits import WORD_BITS, for_set_bits, packed_bits
from ircomp.lib.control import repeat, unless_empty
from ircomp.lib.dynamic_control import either
from ircomp.lib.folding import as_extent, size_of
from ircomp.lib.formula import Term, loop_index, size_term
from ircomp.lib.reductions import limits, maximum_of, minimum_of, sum_of
from ircomp.lib.tensor import Formula, Tensor, apply, full, generate, position_type

#: Up to so many keys, comparing each with each on vectors is faster than a radix sort.
_MOST_COUNTED = 160
#: A row is ordered whole if it has up to so many keys, or up to so many times ``k``.
_SHORT_ROW = 32
_FEW_TIMES = 8
#: A digit of the radix sort has so many bits.
_DIGIT_BITS = 8
#: With up to so many groups, minima are taken in two steps, the first over so many lanes of each.
_FEW_GROUPS = 64
_LANES = 16


def sort_key(descending: bool, nan_is_largest: bool, value: Term) -> Term:
    """A signed integer that ascends in the wanted order. Both zeros tie. A NaN goes last, unless it
    is the largest."""
    wide = I64 if value.type.bits > 32 else I32
    least, greatest = limits(wide)
    if value.type.kind == "int":
        key = value.cast(wide) ^ least if value.unsigned else value.cast(wide)
        return ~key if descending else key
    value = value.cast(accumulator_type(value.type))
    bits = value.bitcast(wide)
    magnitude = bits & greatest
    key = (bits >= 0 if descending else bits < 0).select(-magnitude, magnitude)
    return value.equals(value).select(key, least if descending and nan_is_largest else greatest)


def _ranks(keys: Tensor, axis: int) -> Tensor:
    """For each key, how many others along the axis come before it."""

    def comes_first(own: Term, other: Term) -> Term:
        i, j = (loop_index(keys.b, loop).cast(I32) for loop in (axis, axis + 1))
        return (j < i).select(other <= own, other < own).cast(I32)

    before = apply(comes_first, keys.unsqueeze(axis + 1), keys.unsqueeze(axis))
    return sum_of(before, [axis + 1], keep=False).to(I32, unsigned=True)


def _counted(arrays: Sequence[Tensor], count: Size) -> list[Tensor]:
    """Order the first ``count`` places by their keys. The other two arrays are room to work in."""
    keys, places, spare_keys, ordered = arrays
    ranks = _ranks(keys.slice(0, 0, count), 0)
    (ordered,) = repeat(
        count, [ordered], lambda i, into: [into.with_element([ranks.at(i)], places.at(i))]
    )
    return [keys, ordered, spare_keys, places]


def _radix_sorted(arrays: Sequence[Tensor], count: Size) -> list[Tensor]:
    """The same, from the least digit of the keys to the greatest."""
    b = arrays[0].b
    type = arrays[0].element
    digits = 1 << _DIGIT_BITS
    zeros = full(b, [digits], arrays[1].element, 0).to(arrays[1].element, unsigned=True)

    def by_digit(number: Term, keys: Tensor, places: Tensor, *spare: Tensor) -> list[Tensor]:
        shift = (number * _DIGIT_BITS).cast(type) & (type.bits - 1)

        def digit(i: Term) -> Term:
            ascending = (keys.at(i) ^ limits(type)[0]).op("arith.shrui", shift)
            return (ascending & (digits - 1)).cast(INDEX)

        def tally(i: Term, counts: Tensor) -> list[Tensor]:
            at = digit(i)
            return [counts.with_element([at], counts.at(at) + 1)]

        def accumulate(at: Term, total: Term, counts: Tensor) -> list[Term | Tensor]:
            return [total + counts.at(at), counts.with_element([at], total)]

        def move(i: Term, ends: Tensor, *into: Tensor) -> list[Tensor]:
            at, moved = digit(i), (keys.at(i), places.at(i))
            end = ends.at(at)
            stored = (x.with_element([end], element) for x, element in zip(into, moved))
            return [ends.with_element([at], end + 1), *stored]

        (counts,) = repeat(count, [zeros], tally)
        starts = repeat(digits, [size_term(b, 0).cast(counts.element), counts], accumulate)[1]
        return [*repeat(count, [starts, *spare], move)[1:], keys, places]

    return repeat(type.bits // _DIGIT_BITS, arrays, by_digit)


class _Sieve:
    """Passes over the keys that cannot be among the first ``k`` of their row.

    A row's keys are dealt out to ``k`` groups. Each group has a key that is at most the greatest
    of the groups' minima, so that is the bound.
    """

    def __init__(self, x: Tensor, key: Formula, k: Size) -> None:
        self.x = x
        self.key = key
        self.k = size_term(x.b, k)
        groups = index.maximum(k, 1)
        each = x.shape[1] // groups
        lanes = index.clamp(each - 1, _LANES - 1) + 1 if index.at_most(k, _FEW_GROUPS) else 1
        minima = minimum_of(self._keys(each // lanes, lanes * groups), [1], keep=False)
        minima = minimum_of(minima.reshape(x.resized(1, lanes, groups)), [1], keep=False)
        self.bounds = maximum_of(minima, [1])

        keys = self._keys(x.shape[1] // WORD_BITS, WORD_BITS)
        self.words = packed_bits(apply(Term.__le__, keys, self.bounds.unsqueeze(1)), 2)

    def _keys(self, runs: Size, length: Size) -> Tensor:
        whole = self.x.slice(1, 0, runs * length)
        return apply(self.key, whole.reshape(whole.resized(1, runs, length)))

    def room(self) -> Size:
        """Enough for the keys that remain of any row."""
        marked = sum_of(apply(lambda word: word.math("ctpop").cast(I64), self.words), [1])
        most = maximum_of(marked, range(3), keep=False).at().max(0)
        return as_extent(self.x.b, size_of(most + WORD_BITS))

    def sift(self, outer: Size, inner: Size, kept: Sequence[Tensor]) -> tuple[Size, list[Tensor]]:
        """How many keys remain, and ``kept`` with those keys and their places at its start."""
        b = self.x.b
        bound = self.bounds.at(outer, 0, inner)
        words = self.words.shape[1]

        def offer(place: Term, found: Term, keys: Tensor, places: Tensor) -> list[Term | Tensor]:
            """The next key overwrites this one unless it remains. After ``k`` have, one that only
            equals the bound comes behind them all."""
            key = self.key(self.x.at(outer, place, inner))
            remains = (key < bound) | (key.equals(bound) & (found < self.k))
            places = places.with_element([found], place.cast(places.element))
            return [found + remains.cast(INDEX), keys.with_element([found], key), places]

        start, end = [size_term(b, 0), *kept], words * WORD_BITS
        state = for_set_bits(words, lambda n: self.words.at(outer, n, inner), start, offer)
        found, *kept = repeat(
            self.x.shape[1] - end, state, lambda i, *state: offer(size_term(b, end) + i, *state)
        )
        return as_extent(b, size_of(found)), kept


def _row_by_row(carried: Sequence[Tensor], body: Callable[..., Sequence[Tensor]]) -> Tensor:
    """``body`` takes the two indices of a row, and the carried tensors. The first is returned."""
    outer, _, inner = carried[0].shape

    def step(row: Term, *tensors: Tensor) -> Sequence[Tensor]:
        return body(*index.delinearize(row.value.size, [outer, inner]), *tensors)

    first: Tensor = repeat(unless_empty(outer * inner, carried[0]), carried, step)[0]
    return first


def _of_short_rows(keys: Tensor, k: Size) -> Tensor:
    ranks, length = _ranks(keys, 1), keys.shape[1]

    def one_row(outer: Size, inner: Size, first: Tensor) -> list[Tensor]:
        def one(i: Term, first: Tensor) -> list[Tensor]:
            return [first.with_element([outer, ranks.at(outer, i, inner), inner], i.cast(I32))]

        return repeat(length, [first], one)

    # Indices are clamped, so all the keys that are not wanted go to one more place.
    places = full(keys.b, keys.resized(1, index.minimum(k + 1, length)), I32, 0)
    return _row_by_row([places], one_row).slice(1, 0, k)


def first_places(x: Tensor, key: Formula, k: Size) -> Tensor:
    """For each row, where the ``k`` elements with the least keys are. It has at least ``k``."""
    b = x.b
    length = x.shape[1]
    keys = apply(key, x)
    if 0 in (*x.shape, k):
        return full(b, x.resized(1, k), I64, 0)
    if index.at_most(length, _SHORT_ROW):
        return _of_short_rows(keys, k).to(I64)
    narrow = position_type(length)
    sieve = None if index.at_most(length, _FEW_TIMES * k) else _Sieve(x, key, k)

    def one_row(outer: Size, inner: Size, first: Tensor, *arrays: Tensor) -> list[Tensor]:
        if sieve:
            count, kept = sieve.sift(outer, inner, arrays[:2])
        else:
            own = apply(key, x.window([outer, 0, inner], [1, length, 1]).reshape([length]))
            count = length
            kept = [own, generate(b, [length], lambda i: i.cast(narrow))]
        done = either(
            size_term(b, count) <= _MOST_COUNTED,
            lambda: _counted([*kept, *arrays[2:]], count),
            lambda: _radix_sorted([*kept, *arrays[2:]], count),
        )
        return [first.with_window([outer, 0, inner], done[1].slice(0, 0, k).unsqueeze(0, 2)), *done]

    room = sieve.room() if sieve else length
    arrays = [full(b, [room], type, 0) for type in (keys.element, narrow) * 2]
    return _row_by_row([full(b, x.resized(1, k), narrow, 0), *arrays], one_row).to(I64)
