"""A product with one narrow factor, as dot products whose vectors run along K.

A matrix kernel would leave most of its lanes empty, or else transpose the large factor. Here only
the narrow one is transposed, and the large one is read once, where it lies.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from ircomp.analysis.bodies import has_windows
from ircomp.ir import F32, Leaf, Size, index
from ircomp.loops import nests, nodes
from ircomp.loops.nodes import Load, Loop, Node, Store, Variable, When
from ircomp.loops.reduction import added_to, in_lanes
from ircomp.loops.strategies.product import Product
from ircomp.loops.work import STAGGER, Body, Nest, Plan
from ircomp.ops.kernel import LOOPS
from ircomp.plan.blocking import derived, rows_per_dots
from ircomp.plan.kernels import NARROW
from ircomp.plan.vectors import Axis, flattened
from ircomp.targets import Target

_Factor = Callable[[Mapping[Leaf, Size]], Node]


def runs_along_k(product: Product, factor: Node) -> bool:
    """Whether the product is a plain one in f32, and this factor is contiguous along its K."""
    if product.instruction.operand is not F32 or has_windows(product.stage.op):
        return False
    loads = (node for node in nodes.walk(factor) if isinstance(node, Load))
    last = product.summed[-1:]
    along_k = [load for load in loads if not index.leaves(load.offset).isdisjoint(last)]
    return bool(along_k) and all(
        load.type is F32 and index.stride_of(load.offset, *last) == 1 for load in along_k
    )


def suits(product: Product) -> bool:
    """A dynamic extent that turns out narrow is served by a version of the kernel."""
    if product.tiles:
        return False
    rows, depth = product.rows.leaf.count, index.product(leaf.count for leaf in product.summed)
    is_narrow = isinstance(rows, int) and 1 < rows <= NARROW
    is_deep = not isinstance(depth, int) or depth >= product.work.target.vector_bytes
    return is_narrow and is_deep and runs_along_k(product, product.rhs({}))


def _at(axis: Axis, position: Size) -> dict[Leaf, Size]:
    moved = {axis.leaf: position}
    return moved | {leaf: index.substitute(size, moved) for leaf, size in axis.aliases.items()}


def _height(width: int, target: Target) -> int:
    """The rows that are summed at once. Their totals take up to a quarter of the registers."""
    return target.registers // (4 * NARROW) * (NARROW // width)


class _Dots:
    """``rows`` belong to the ``large`` factor alone, and ``columns`` to the ``narrow`` one."""

    def __init__(self, product: Product) -> None:
        self.work, self.product = product.work, product
        leaves = [axis.leaf for axis in product.work.axes]
        factors: list[_Factor] = [self.product.lhs, self.product.rhs]
        own = [[x for x in leaves if x not in nodes.dependencies(f({}))] for f in factors[::-1]]
        if index.at_most(index.product(leaf.count for leaf in own[0]), NARROW):
            factors, own = factors[::-1], own[::-1]
        self.large, self.narrow = factors
        self.rows = flattened([x for x in own[0] if x not in own[1]])
        self.columns = flattened(own[1])
        target = product.work.target
        terms = self.columns.high * index.product(leaf.count for leaf in product.summed)
        tallest = _height(1, target)
        self.block_rows = rows_per_dots(self.rows.high, terms, tallest, target)
        self.block = Leaf("block", derived(index.ceildiv(self.rows.high, self.block_rows)))
        self.steps = [*(leaf for leaf in leaves if leaf not in (*own[0], *own[1])), self.block]

    def in_groups(self, width: int) -> Loop:
        """So many columns at a time. Past the end, the last row and the last column repeat."""
        work = self.work
        rows = self.rows
        columns = self.columns
        k = flattened(self.product.summed)
        height = _height(width, work.target)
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
                result = added_to(self.product.initial(), total, "arith.addf")
                ends += nests.wrap(one, work.finish([result]))
        count = self.block_rows // height
        strips = Axis.over(strip).part(self.block.expr * count, count)
        sums = Loop(strips, [in_lanes("arith.addf", terms, [k], work.target), *ends])
        return Loop(Axis.over(group), [*nests.nest([k], fill, work.target), sums])


def _lower(product: Product) -> Nest:
    dots = _Dots(product)
    half = NARROW // 2
    steps, count = list(map(Axis.over, dots.steps)), dots.columns.high
    if isinstance(count, int):
        return Nest(steps, [dots.in_groups(max(1, min(count, NARROW)))])
    narrowest = When((half - count,), [dots.in_groups(half)])
    return Nest(steps, [narrowest, When((count - half - 1,), [dots.in_groups(NARROW)])])


def plan(product: Product) -> Plan | None:
    if not product.work.parallel or product.instruction.operand is not F32:
        return None
    if not product.fits_instruction:
        return None
    cost = product.work.target.costs.kernels.dots if suits(product) else math.inf
    return Plan(cost, partial(_lower, product), LOOPS)
