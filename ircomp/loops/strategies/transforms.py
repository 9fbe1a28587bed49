"""Small constant matrices applied along each axis of a tile.

The arithmetic for one line is written out, and loops run over the lines. With the whole tile
written out, the code would run no faster, since it spills, and take far longer to compile.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ircomp.ir import F32, Array, Leaf
from ircomp.loops import nodes
from ircomp.loops.nodes import Address, Load, Node, Statement, Store
from ircomp.ops.movement import Index
from ircomp.plan.vectors import Axis


def _weighted_sum(terms: Sequence[tuple[float, Node]]) -> Node:
    """The terms that need no multiplication come first, so that each other is a multiply-add."""
    (scale, first), *others = sorted(terms, key=lambda term: term[0] != 1)

    def scaled(scale: float, node: Node) -> Node:
        return node if scale == 1 else nodes.apply("arith.mulf", node, nodes.number(F32, scale))

    total = scaled(scale, first)
    for scale, node in others:
        total = nodes.apply(
            f"arith.{'addf' if scale > 0 else 'subf'}", total, scaled(abs(scale), node)
        )
    return total


def _times(matrix: Array, column: Sequence[Node]) -> list[Node]:
    """The points come in pairs of opposite sign. So pairs of rows are the sum and the difference
    of their even and their odd terms, or else pairs of columns enter as a sum or a difference."""
    known: dict[tuple[tuple[float, Node], ...], Node] = {}

    def once(*terms: tuple[float, Node]) -> tuple[float, Node]:
        sign = math.copysign(1, terms[-1][0])
        key = tuple((scale * sign, node) for scale, node in terms)
        return sign, known.setdefault(key, _weighted_sum(key))

    def in_halves(terms: list[tuple[float, Node]]) -> list[tuple[float, Node]]:
        halves = ([term for term in terms[start::2] if term[0]] for start in (0, 1))
        return [once(*half) for half in halves if half]

    def in_pairs(terms: list[tuple[float, Node]]) -> list[tuple[float, Node]]:
        pairs = zip(terms[1:-1:2], terms[2:-1:2])
        joined = [(b, once((a / b, x), (1, y))[1]) for (a, x), (b, y) in pairs]
        return [term for term in (terms[0], *joined, terms[-1]) if term[0]]

    group = in_halves if len(matrix) == len(column) else in_pairs
    return [_weighted_sum(group(list(zip(map(float, row), column)))) for row in matrix]


class Pass(NamedTuple):
    """One ``axis`` is transformed, a line at a time. ``loops`` run over the other axes."""

    axis: int
    loops: list[Axis]
    line: list[Node]
    stores: list[Statement]


def passes(
    matrices: Sequence[Array], read: Callable[[Index], Node], *targets: Callable[[Index], Address]
) -> Iterator[Pass]:
    """For a tile with up to two axes that change. ``read`` gives its elements, and ``targets`` say
    where they go between two passes, and at the end."""
    shape = [matrix.shape[1] for matrix in matrices]
    axes = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1] or [0]
    for axis, target in zip(axes, targets[-len(axes) :], strict=True):
        others = {n: Leaf("line", size) for n, size in enumerate(shape) if n != axis and size > 1}
        start = [others[n].expr if n in others else 0 for n in range(len(shape))]
        places = [(*start[:axis], i, *start[axis + 1 :]) for i in range(shape[axis])]
        line = list(map(read, places))
        results = zip(map(target, places), _times(matrices[axis], line))
        stores: list[Statement] = [Store(to.buffer, to.offset, node) for to, node in results]
        yield Pass(axis, list(map(Axis.over, others.values())), line, stores)
        shape[axis] = len(matrices[axis])
        read = partial(_loaded, target)


def _loaded(target: Callable[[Index], Address], at: Index) -> Node:
    place = target(at)
    return Load(F32, place.buffer, place.offset)
