"""A product with one narrow factor, as dot products whose vectors run along K.

A matrix kernel would leave most of its lanes empty, or else transpose the large factor. Here only
the narrow one is transposed, and the large one is read once, where it lies.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from ircomp.ir import F32, Leaf, Size, index
from ircomp.loops import nests, nodes
from ircomp.loops.nodes import Load, Loop, Node, Store, Variable, When
from ircomp.loops.reduction import in_lanes, lower_reduction
from ircomp.loops.strategies.product import Product
from ircomp.loops.work import STAGGER, Body, Nest, Work
from ircomp.plan.kernels import NARROW, Problem, suits_dot_products
from ircomp.plan.vectors import Axis, flattened

#: The narrow factor is transposed again for each so many rows of the large one.
_ROWS_PER_BLOCK = 512

_Factor = Callable[[Mapping[Leaf, Size]], Node]


def cost(problem: Problem) -> float:
    """A dynamic extent that turns out narrow is served by a version of the kernel."""
    (rows, _, depth), rhs = problem.tiles.extents, problem.tiles.rhs
    is_narrow = rows is not None and 1 < rows <= NARROW and not problem.rhs_is_ready
    is_deep = depth is None or depth >= problem.target.vector_bytes
    return 0.6 if is_narrow and is_deep and suits_dot_products(problem, rhs) else math.inf


def _at(axis: Axis, position: Size) -> dict[Leaf, Size]:
    moved = {axis.leaf: position}
    return moved | {leaf: index.substitute(size, moved) for leaf, size in axis.aliases.items()}


class _Dots:
    """``rows`` belong to the ``large`` factor alone, and ``columns`` to the ``narrow`` one."""

    def __init__(self, work: Work) -> None:
        self.work, self.product, leaves = work, Product(work), [axis.leaf for axis in work.axes]
        factors: list[_Factor] = [self.product.lhs, self.product.rhs]
        own = [[x for x in leaves if x not in nodes.dependencies(f({}))] for f in factors[::-1]]
        if index.at_most(index.product(leaf.count for leaf in own[0]), NARROW):
            factors, own = factors[::-1], own[::-1]
        self.large, self.narrow = factors
        self.rows, self.columns = (
            flattened([x for x in own[0] if x not in own[1]]),
            flattened(own[1]),
        )
        self.block = Leaf("block", index.ceildiv(self.rows.high, _ROWS_PER_BLOCK))
        self.steps = [*(leaf for leaf in leaves if leaf not in (*own[0], *own[1])), self.block]

    def in_groups(self, width: int) -> Loop:
        """So many columns at a time. Past the end, the last row and the last column repeat."""
        work, rows, columns, k = self.work, self.rows, self.columns, flattened(self.product.summed)
        height = work.target.registers // 16 * (NARROW // width)
        strip = Leaf("strip", index.ceildiv(rows.high, height))
        group = Leaf("group", index.ceildiv(columns.high, width))
        pitch = index.round_up(k.high, STAGGER) + STAGGER
        panel = work.scratch.take(F32, width * pitch, [*self.steps, group])
        places = [
            (index.minimum(group.expr * width + n, columns.high - 1), n * pitch + k.leaf.expr)
            for n in range(width)
        ]
        fill = [Store(panel, place, self.narrow(_at(columns, j))) for j, place in places]
        terms: dict[Variable, Node] = {}
        ends: Body = []
        for i in (index.minimum(strip.expr * height + n, rows.high - 1) for n in range(height)):
            element = self.large(_at(rows, i))
            for j, place in places:
                total = Variable(F32)
                terms[total] = nodes.apply("arith.mulf", element, Load(F32, panel, place))
                one = [replace(rows, low=i, high=i + 1), replace(columns, low=j, high=j + 1)]
                ends += nests.wrap(one, work.finish([self.product.result(total)]))
        count = _ROWS_PER_BLOCK // height
        strips = Axis.over(strip).part(self.block.expr * count, count)
        sums = Loop(strips, [in_lanes("arith.addf", terms, [k], work.target), *ends])
        return Loop(Axis.over(group), [*nests.nest([k], fill, work.target), sums])


def lower(work: Work) -> Nest:
    if not work.parallel:
        return lower_reduction(work)
    dots, half = _Dots(work), NARROW // 2
    steps, count = list(map(Axis.over, dots.steps)), dots.columns.high
    if isinstance(count, int):
        return Nest(steps, [dots.in_groups(max(1, min(count, NARROW)))])
    narrowest = When((half - count,), [dots.in_groups(half)])
    return Nest(steps, [narrowest, When((count - half - 1,), [dots.in_groups(NARROW)])])
