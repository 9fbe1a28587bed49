"""The distinct rows of a matrix, by a hash table. Both zeros are equal, and no two NaNs are."""

from __future__ import annotations

from typing import NamedTuple

from ircomp.ir import I64, INDEX
from ircomp.lib.control import repeat, repeat_while
from ircomp.lib.folding import as_extent, size_of
from ircomp.lib.formula import Term, loop_index, size_term
from ircomp.lib.indexing import put, take
from ircomp.lib.reductions import sum_of
from ircomp.lib.selection import sort_key
from ircomp.lib.sorting import by_value, largest, sort
from ircomp.lib.tensor import Tensor, apply, full, generate, position_type

#: 2**64 over the golden ratio. The high bits of a product with it depend on all of the factor's.
_SPREAD = 0x9E3779B97F4A7C15
_FREE = -1


class Distinct(NamedTuple):
    #: Where each distinct row first occurs, and how often it does.
    firsts: Tensor
    counts: Tensor
    #: Which of them each row is.
    groups: Tensor


def _hash(element: Term, row: Term, column: Term) -> Term:
    """Each NaN gets its own, or they would all probe the same slots."""
    key = sort_key(False, False, element).cast(I64)
    key = element.is_nan().select(row.cast(I64), key)
    mixed = (key + column.cast(I64) * _SPREAD) * _SPREAD
    return (mixed ^ mixed.op("arith.shrui", 32)) * _SPREAD


def _first_difference(rows: Tensor, one: Term, other: Term) -> tuple[Term, Term]:
    """The elements of two rows in the first column where they differ, or else in the last."""
    column, last = size_term(rows.b, 0), size_term(rows.b, rows.shape[1] - 1)
    if rows.shape[1] != 1:
        (column,) = repeat_while(
            lambda j: (j < last) & rows.at(one, j).equals(rows.at(other, j)),
            [column],
            lambda j: [j + 1],
        )
    return rows.at(one, column), rows.at(other, column)


def distinct_rows(rows: Tensor) -> Distinct:
    """In the order in which they first occur."""
    b, (count, width) = rows.b, rows.shape
    narrow = position_type(count)
    shift = (size_term(b, 2 * count).max(2) - 1).to(I64).math("ctlz")
    last_slot = shift.like(-1).op("arith.shrui", shift).cast(INDEX)
    hashes = None
    if width != 1:
        parts = apply(lambda x: _hash(x, loop_index(b, 0), loop_index(b, 1)), rows)
        hashes = sum_of(parts, [1], keep=False)

    def add(
        row: Term, found: Term, table: Tensor, firsts: Tensor, groups: Tensor
    ) -> list[Term | Tensor]:
        def is_taken(slot: Term) -> Term:
            group = table.at(slot)
            own, theirs = _first_difference(rows, row, firsts.at(group))
            return ~group.equals(_FREE) & ~own.equals(theirs)

        hash = hashes.at(row) if hashes else _hash(rows.at(row, 0), row, row.like(0))
        start = hash.op("arith.shrui", shift).cast(INDEX)
        (slot,) = repeat_while(is_taken, [start], lambda slot: [(slot + 1) & last_slot])
        is_new = table.at(slot).equals(_FREE)
        group = is_new.select(found.cast(narrow), table.at(slot))
        return [
            found + is_new.cast(INDEX),
            table.with_element([slot], group),
            firsts.with_element([found], row.cast(narrow)),  # The next overwrites it unless new.
            groups.with_element([row], group),
        ]

    table = full(b, [as_extent(b, size_of(last_slot + 1))], narrow, _FREE)
    lists = (full(b, [count], narrow, 0) for _ in range(2))
    found, _, firsts, groups = repeat(count, [size_term(b, 0), table, *lists], add)
    firsts = firsts.slice(0, 0, as_extent(b, size_of(found))).to(I64)
    zeros, ones = full(b, firsts.shape, I64, 0), full(b, [count], I64, 1)
    counts = put(zeros, [groups], [count], ones, lambda _, total: total + 1)
    return Distinct(firsts, counts, groups.to(I64))


def in_ascending_order(rows: Tensor, found: Distinct) -> Distinct:
    """By the first column in which they differ. A NaN goes last."""
    b, (count,) = rows.b, found.firsts.shape
    places = generate(b, [count], lambda i: i.cast(I64))
    own = take(rows, found.firsts, 0)
    if rows.shape[1] == 1:
        order = largest(own.reshape([count]), 0, count, descending=False)[1]
    else:
        (order,) = sort(
            [places],
            0,
            lambda i, j: by_value(False)(*([x] for x in _first_difference(own, i[0], j[0]))),
        )
    ranks = put(full(b, [count], I64, 0), [order], [count], places, lambda new, _: new)
    firsts, counts = (apply(x.at, order) for x in (found.firsts, found.counts))
    return Distinct(firsts, counts, apply(ranks.at, found.groups))
