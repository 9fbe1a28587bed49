"""Small constant matrices applied along each axis of a tile, written out as arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ircomp.ir import F32, Array
from ircomp.loops import nodes
from ircomp.loops.nodes import Node

#: The elements of a tile, by their position along each axis.
Tile = dict[tuple[int, ...], Node]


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


def transformed(tile: Tile, matrices: Sequence[Array]) -> Tile:
    for axis, matrix in enumerate(matrices):
        before, tile = tile, {}
        for at in (at for at in before if at[axis] == 0):
            places = [(*at[:axis], n, *at[axis + 1 :]) for n in range(matrix.shape[1])]
            tile |= zip(places, _times(matrix, [before[place] for place in places]))
    return tile
