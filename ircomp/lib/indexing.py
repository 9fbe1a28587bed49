"""Scatters and scans: the operations that go through a tensor in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias, cast

from ircomp.ir import Size, index
from ircomp.lib.control import repeat, unless_empty
from ircomp.lib.formula import Term
from ircomp.lib.tensor import Formula, Tensor, apply
from ircomp.ops.builder import require

#: For a position in a batch: where its window starts, and how a new and an old element merge.
Place: TypeAlias = Callable[[Sequence[Term]], tuple[Sequence[Size], Formula]]

#: Slices of fewer elements than this are not worth a launch each.
_SHORTEST_SLICE = 8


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
    listed = updates.reshape([index.product(batch), *window])

    def merge_one(at: list[Term], current: Tensor) -> Tensor:
        offsets, merge = place(at)
        number, origin = index.linearize([i.value.size for i in at], batch), [0] * into.rank
        if set(window) <= {1}:
            return current.with_element(
                offsets, merge(listed.at(number, *origin), current.at(*offsets))
            )
        new = listed.window([number, *origin], [1, *window]).reshape(window)
        return current.with_window(offsets, apply(merge, new, current.window(offsets, window)))

    steps = [unless_empty(extent, updates) for extent in batch[:1]]
    return _for_each([*steps, *batch[1:]], into, merge_one)


def scan(x: Tensor, axis: int, combine: Formula, start: Tensor | None = None) -> Tensor:
    """The running ``combine(total, term)`` along an axis. With ``start``, which lacks that axis,
    each result leaves its own term out."""
    axis = x.axis(axis)
    outer, length, inner = (
        index.product(x.shape[:axis]),
        x.shape[axis],
        index.product(x.shape[axis + 1 :]),
    )
    if 0 in x.shape:
        return x
    terms, count = x.reshape([outer, length, inner]), unless_empty(length, x)
    first = start.reshape([outer, 1, inner]) if start else terms

    def running(i: Term, total: Term, term: Term, initial: Term) -> Term:
        return i.equals(0).select(initial, combine(total, term))

    def earlier(i: Term) -> Size:
        return index.maximum(i.value.size - 1, 0) if start else i.value.size

    def by_slices(i: Term, result: Tensor, total: Tensor) -> list[Tensor]:
        term, initial = (
            terms.window([0, earlier(i), 0], total.shape),
            first.window([0] * 3, total.shape),
        )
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
