"""Sorting and selection, by value or in an order that a function gives. Ties keep their order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from ircomp.ir import I64, INDEX, Requirement, Size, index
from ircomp.lib.control import repeat, repeat_while, unless_empty
from ircomp.lib.formula import Term, size_term
from ircomp.lib.movement import around
from ircomp.lib.reductions import arg_extreme
from ircomp.lib.selection import first_places, sort_key
from ircomp.lib.tensor import Tensor, apply
from ircomp.ops import build

#: Whether the first elements, one of each tensor, go strictly before the second.
Order: TypeAlias = Callable[[Sequence[Term], Sequence[Term]], Term]

#: Up to this many, the best elements are kept in order as the others go by.
_FEW = 64


def _in_rows(tensors: Sequence[Tensor], axis: int) -> list[Tensor]:
    moved = [x.moveaxis(axis, -1) for x in tensors]
    for x in moved:
        for mine, theirs in zip(x.shape, moved[0].shape):
            build.assert_equal(x.b, mine, theirs, "tensors that are sorted together must be alike")
    return [x.reshape([index.product(moved[0].shape[:-1]), moved[0].shape[-1]]) for x in moved]


def _from_rows(rows: Sequence[Tensor], like: Tensor, axis: int) -> list[Tensor]:
    outer = [extent for n, extent in enumerate(like.shape) if n != like.axis(axis)]
    return [x.reshape([*outer, x.shape[1]]).moveaxis(-1, axis) for x in rows]


def _merge(
    runs: Sequence[Tensor],
    into: Sequence[Tensor],
    row: Term,
    low: Term,
    width: Term,
    precedes: Order,
) -> list[Tensor]:
    """Merge two neighbouring runs, with no branch that depends on the data."""
    middle = (low + width).min(size_term(row.b, runs[0].shape[1]))
    high = (middle + width).min(size_term(row.b, runs[0].shape[1]))

    def step(done: Term, left: Term, *out: Tensor) -> list[Term | Tensor]:
        right = middle + done - (left - low)
        first, second = ([x.at(row, i) for x in runs] for i in (left, right))
        swaps = (left >= middle) | ((right < high) & precedes(second, first))
        chosen = (swaps.select(y, x) for x, y in zip(first, second))
        stored = [x.with_element([row, low + done], new) for x, new in zip(out, chosen)]
        return [left + (~swaps).cast(INDEX), *stored]

    return repeat((high - low).value.size, [low, *into], step)[1:]


def sort(tensors: Sequence[Tensor], axis: int, precedes: Order) -> list[Tensor]:
    """Sort the tensors together, by merging runs of doubling width."""
    if 0 in tensors[0].shape:
        return list(tensors)
    rows, count = _in_rows(tensors, axis), len(tensors)
    length = size_term(rows[0].b, unless_empty(rows[0].shape[1], rows[0]))

    def double(level: Term, *arrays: Tensor) -> list[Tensor]:
        runs = arrays[:count]
        width = level.like(1).op("arith.shli", level)
        pairs = (length + width * 2 - 1).op("arith.shrui", level + 1).value.size

        def merge_row(row: Term, *into: Tensor) -> list[Tensor]:
            return repeat(
                pairs, into, lambda n, *out: _merge(runs, out, row, n * width * 2, width, precedes)
            )

        return [*repeat(rows[0].shape[0], arrays[count:], merge_row), *runs]

    levels = length.like(64) - (length.max(1) - 1).to(I64).op("math.ctlz").to(INDEX)
    done = repeat(levels.value.size, [*rows, *(x.zeros() for x in rows)], double)
    return _from_rows(done[:count], tensors[0], axis)


def _insert_best(rows: Sequence[Tensor], k: int, precedes: Order) -> list[Tensor]:
    """Each row's first ``k`` elements in order, and one more place that takes the others."""

    def take(row: Term, position: Term, *best: Tensor) -> list[Tensor]:
        new = [x.at(row, position) for x in rows]

        def goes_earlier(place: Term, *best: Tensor) -> Term:
            return (place > 0) & precedes(new, [x.at(row, place - 1) for x in best])

        def make_room(place: Term, *best: Tensor) -> list[Term | Tensor]:
            return [place - 1, *(x.with_element([row, place], x.at(row, place - 1)) for x in best)]

        place, *shifted = repeat_while(goes_earlier, [position.min(k), *best], make_room)
        return [x.with_element([row, place], element) for x, element in zip(shifted, new)]

    count, length = rows[0].shape
    first = [x.zeros([count, k + 1]) for x in rows]
    return repeat(count, first, lambda row, *best: repeat(length, best, partial(take, row)))


def top_k(tensors: Sequence[Tensor], axis: int, k: Size, precedes: Order) -> list[Tensor]:
    """The first ``k`` of what ``sort`` would give."""
    rows = _in_rows(tensors, axis)
    build.check(rows[0].b, Requirement.at_most(k, rows[0].shape[1], "k exceeds the extent"))
    if k != 0 and 0 not in rows[0].shape:
        rows = (
            _insert_best(rows, k, precedes)
            if isinstance(k, int) and k <= _FEW
            else sort(rows, 1, precedes)
        )
    return _from_rows([x.window([0, 0], [x.shape[0], k]) for x in rows], tensors[0], axis)


def by_value(descending: bool) -> Order:
    """By the first tensor, in which a NaN goes last."""

    def precedes(a: Sequence[Term], b: Sequence[Term]) -> Term:
        is_ahead = b[0] < a[0] if descending else a[0] < b[0]
        return (
            is_ahead | (b[0].is_nan() & ~a[0].is_nan()) if a[0].type.kind == "float" else is_ahead
        )

    return precedes


def largest(
    x: Tensor, axis: int, k: Size, descending: bool = True, nan_is_largest: bool = False
) -> list[Tensor]:
    """The first ``k`` elements in order, and their positions. A NaN is last, or the largest."""
    axis = x.axis(axis)
    key = partial(sort_key, descending, nan_is_largest)
    build.check(x.b, Requirement.at_most(k, x.shape[axis], "k exceeds the extent"))
    if k == 1:
        places = arg_extreme(apply(key, x), axis, largest=False)
    else:
        places = first_places(around(x, axis), key, k).reshape(x.resized(axis, k))
    return [apply(partial(x.at_loops_but, axis), places), places]
