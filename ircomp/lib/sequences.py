"""Lists of tensors whose length only the run knows, held in tensors that a loop can carry."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from ircomp.analysis.access import as_int
from ircomp.errors import OUT_OF_RANGE
from ircomp.ir import I64, INDEX, Size, index
from ircomp.lib.checks import check_that
from ircomp.lib.control import repeat
from ircomp.lib.dynamic_control import either
from ircomp.lib.folding import as_extent, size_of
from ircomp.lib.formula import Term, size_term
from ircomp.lib.movement import pad_axis
from ircomp.lib.reductions import sum_of
from ircomp.lib.tensor import Tensor, from_scalars, full, generate
from ircomp.ops import build
from ircomp.ops.builder import require
from ircomp.records import record

#: A shape in which a negative number stands for any extent.
Outline: TypeAlias = tuple[int, ...]


def _extent(term: Term) -> Size:
    return as_extent(term.b, size_of(term))


def _listed(like: Tensor, sizes: Sequence[Size]) -> Tensor:
    return from_scalars([size_term(like.b, n).cast(I64) for n in sizes], [len(sizes)], I64)


def _with_room(x: Tensor, rows: Size) -> Tensor:
    """It more than doubles when it grows, so that all the copying takes linear time."""
    fits = size_term(x.b, rows) <= size_term(x.b, x.shape[0])
    return either(fits, lambda: [x], lambda: [pad_axis(x, 0, 0, rows)])[0]


@record(eq=False)
class Pile:
    """Its items have one type and one rank."""

    #: Those of all items, one after the other, and then spare room.
    elements: Tensor
    #: A row for each item, with the place of its first element and its extents; then spare room.
    entries: Tensor
    #: How many entries and how many elements are in use.
    used: Tensor
    #: Each item has one of these shapes.
    outlines: frozenset[Outline]

    @staticmethod
    def of(items: Sequence[Tensor], like: Tensor) -> Pile:
        b = like.b
        entries, used = full(b, [0, 1 + like.rank], I64, 0), full(b, [2], I64, 0)
        pile = Pile(like.zeros([0]), entries, used, frozenset())
        for item in items:
            pile = pile.appended(item)
        return pile

    @staticmethod
    def of_rows(x: Tensor) -> Pile:
        """``x[0]``, ``x[1]`` and so on."""
        b, (count, *shape) = x.b, x.shape
        each = _listed(x, [index.product(shape), *shape])

        def entry(row: Term, column: Term) -> Term:
            return each.at(column) * column.equals(0).select(row, 1).cast(I64)

        total = index.product(x.shape)
        entries = generate(b, [count, x.rank], entry)
        outlines = frozenset([outline_of(shape)])
        return Pile(x.reshape([total]), entries, _listed(x, [count, total]), outlines)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.elements, self.entries, self.used]

    @property
    def rank(self) -> int:
        return as_int(self.entries.shape[1]) - 1

    @property
    def length(self) -> Term:
        return self.used.at(0)

    def example(self) -> Tensor:
        """An empty tensor of the items' type and rank."""
        return self.elements.zeros([0] * self.rank)

    def _place(self, position: Term, spare: int = 0) -> Term:
        """Negative positions count from the end."""
        position = position.cast(I64)
        place = (position < 0).select(position + self.length, position)
        check_that((place >= 0) & (place < self.length + spare), f"a position {OUT_OF_RANGE}")
        return place.cast(INDEX)

    def _shape(self, place: Term | Size) -> list[Size]:
        choices = [{outline[axis] for outline in self.outlines} for axis in range(self.rank)]
        fixed = [extents.pop() if len(extents) == 1 else -1 for extents in choices]
        return [
            _extent(self.entries.at(place, 1 + axis)) if extent < 0 else extent
            for axis, extent in enumerate(fixed)
        ]

    def _item(self, place: Term) -> Tensor:
        shape = self._shape(place)
        first = _extent(self.entries.at(place, 0))
        return self.elements.slice(0, first, index.product(shape)).reshape(shape)

    def at(self, position: Term) -> Tensor:
        return self._item(self._place(position))

    def appended(self, x: Tensor) -> Pile:
        is_alike = x.rank == self.rank and x.element is self.elements.element
        require(is_alike, "the items of a sequence that grows must have one type and one rank")
        count, first = (_extent(self.used.at(n)) for n in range(2))
        size = index.product(x.shape)
        entry = _listed(x, [first, *x.shape]).unsqueeze(0)
        return Pile(
            _with_room(self.elements, first + size).with_window([first], x.reshape([size])),
            _with_room(self.entries, count + 1).with_window([count, 0], entry),
            _listed(x, [count + 1, first + size]),
            self.outlines | {outline_of(x.shape)},
        )

    def inserted(self, x: Tensor, position: Term) -> Pile:
        place = self._place(position, spare=1)
        longer = self.appended(x)
        last = self.length.cast(INDEX)

        def entry(row: Term, column: Term) -> Term:
            source = row.equals(place).select(last, (row > place).select(row - 1, row))
            return longer.entries.at(source, column)

        return replace(longer, entries=generate(x.b, longer.entries.shape, entry))

    def erased(self, position: Term) -> Pile:
        place, entries = self._place(position), self.entries

        def entry(row: Term, column: Term) -> Term:
            return entries.at((row < place).select(row, row + 1), column)

        used = from_scalars([self.length - 1, self.used.at(1)], [2], I64)
        return replace(self, entries=generate(entries.b, entries.shape, entry), used=used)

    def joined(self, axis: int, is_new: bool) -> Tensor:
        """The items concatenated along an axis, or stacked along a new one."""
        b = self.elements.b
        count = _extent(self.length)
        rank = self.rank + is_new
        require(-rank <= axis < rank, f"a result of rank {rank} has no axis {axis}")
        check_that(self.length > 0, "the sequence is empty")
        axis, shape = axis % rank, self._shape(0)
        if is_new:
            shape.insert(axis, count)
        else:
            extents = self.entries.window([0, 1 + axis], [count, 1])
            shape[axis] = _extent(sum_of(extents, [0, 1], keep=False).at())

        def add(place: Term, start: Term, whole: Tensor) -> list[Term | Tensor]:
            item = self._item(place).unsqueeze(*[axis] * is_new)
            build.assert_shape(b, item.without(axis), whole.without(axis), "the items differ")
            offsets = [start.value.size if n == axis else 0 for n in range(rank)]
            return [start + size_term(b, item.shape[axis]), whole.with_window(offsets, item)]

        whole: Tensor = repeat(count, [size_term(b, 0), self.elements.zeros(shape)], add)[1]
        return whole


def outline_of(shape: Sequence[Size]) -> Outline:
    return tuple(extent if isinstance(extent, int) else -1 for extent in shape)
