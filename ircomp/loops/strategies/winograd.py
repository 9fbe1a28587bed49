"""Winograd's strategy for convolutions with constant filters.

A task transforms some tiles of the input into scratch memory. Then, for each tile of columns, the
matrix kernel multiplies every position of those tiles with the transformed filters, and the sums
are transformed back and go through the epilogue while they are still in cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ircomp.analysis.access import as_int, leaves_of, on_arrays
from ircomp.analysis.overwrites import storage
from ircomp.ir import F32, I64, Array, Leaf, Size, TensorType, index
from ircomp.ir.index import ceildiv
from ircomp.loops import nests, nodes
from ircomp.loops.nodes import Address, Load, Loop, Multiply, Node, Prepared, Store, TileShape
from ircomp.loops.reduction import converted
from ircomp.loops.strategies import gemm
from ircomp.loops.strategies.product import Product
from ircomp.loops.work import STAGGER, Body, Nest, Work
from ircomp.ops.scalar import Constant
from ircomp.ops.structured import generic_of, loop_extents
from ircomp.plan.blocking import MatrixProblem, derived, winograd_blocks
from ircomp.plan.vectors import Axis, flattened, flattened_axes
from ircomp.plan.winograd import choose_transforms, windows_of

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


def _transformed(tile: Tile, matrices: Sequence[Array]) -> Tile:
    for axis, matrix in enumerate(matrices):
        before, tile = tile, {}
        for at in (at for at in before if at[axis] == 0):
            places = [(*at[:axis], n, *at[axis + 1 :]) for n in range(matrix.shape[1])]
            tile |= zip(places, _times(matrix, [before[place] for place in places]))
    return tile


class _Winograd:
    def __init__(self, work: Work, product: Product, size: int) -> None:
        self.work, self.product, op = work, product, work.stage.op
        windows, point = windows_of(generic_of(op).maps) or [], work.stage.point
        self.transforms = choose_transforms(windows, loop_extents(op), size)
        self.sizes = [transform.size for transform in self.transforms]
        outputs, taps = ([point[loop] for loop in loops] for loops in list(zip(*windows))[:2])
        #: The variables of each axis's results and taps. One of extent 1 is new.
        self.outputs, self.taps = (
            [next(iter(leaves_of([i])), Leaf("unit", 1)) for i in some] for some in (outputs, taps)
        )
        self.channels = [leaf for leaf in product.summed if leaf not in self.taps]
        self.pieces = [Leaf("piece", transform.pieces) for transform in self.transforms]
        self.tiles = [Leaf("tile", t.tiles(x.count)) for t, x in zip(self.transforms, self.outputs)]
        others = [a.leaf for a in work.axes if a.leaf not in (product.column, *self.outputs)]
        self.all_rows = flattened([*others, *self.tiles])
        self.depth = as_int(index.product(x.count for x in (*self.pieces, *self.channels)))
        self.problem = MatrixProblem(
            math.prod(self.sizes), self.all_rows.high, product.column.count, self.depth,
            product.instruction, product.kernel.vectors, fills_lhs=True, fills_rhs=False,
        )  # fmt: skip
        self.blocks = blocks = winograd_blocks(self.problem, work.target)
        down = Leaf("down", derived(ceildiv(self.all_rows.high, blocks.rows)))
        across = Leaf("across", derived(ceildiv(self.problem.n, blocks.columns)))
        self.block = flattened_axes([Axis.over(down), Axis.over(across)], "block")
        self.rows = self.all_rows.part(down.expr * blocks.rows, blocks.rows)
        self.row = self.rows.leaf.expr - self.rows.low
        count = blocks.columns // product.width
        strips = Axis.over(Leaf("strip", ceildiv(self.problem.n, product.width)))
        self.strips = strips.part(across.expr * count, count)

    def _input(self, at: tuple[int, ...]) -> Node:
        """An element of the current tile. Beyond the input's end it is zero."""
        op, moved = self.work.stage.op, list(self.work.stage.point)
        for t, tile, piece, i in zip(self.transforms, self.tiles, self.pieces, at):
            first_tap = piece.expr * t.taps if t.pieces > 1 else 0
            moved[t.window.output], moved[t.window.tap] = t.first(tile.expr), first_tap + i
        source, place = op.operands[0], generic_of(op).maps[0](moved)
        inside = nodes.open_bounds([n - 1 - i for n, i in zip(source.shape, place)])
        element = self.work.elements.at(source, place, inside)
        return nodes.guarded(inside, converted(element, F32), nodes.number(F32, 0))

    def _filters(self, load: Load) -> Address:
        """The transformed filters: for each tile of columns and each position, a packed RHS."""
        assert load.buffer.value
        leaves = [*self.taps, *self.channels, self.product.column]
        prepare = partial(self._prepared, load.offset, leaves)
        size = self.strips.leaf.count * self.problem.batch * self.depth * self.product.width
        prepared = Prepared(TensorType((size,), F32), load.buffer.value, prepare)
        return Address(self.work.elements.buffer(prepared), 0)

    @np.errstate(all="ignore")  # Filters may hold infinities.
    def _prepared(self, offset: Size, leaves: Sequence[Leaf], data: Array) -> Array:
        grids = np.ix_(*(np.arange(as_int(leaf.count)) for leaf in leaves))
        shape = np.broadcast_shapes(*(grid.shape for grid in grids))
        places = np.broadcast_to(on_arrays(offset, dict(zip(leaves, grids))), shape)
        filters, width = data.reshape(-1)[places].astype(np.float64), self.product.width
        padding = [(0, t.pieces * t.taps - n) for t, n in zip(self.transforms, shape)]
        padding += [*((0, 0) for _ in self.channels), (0, -shape[-1] % width)]
        filters, rank = np.pad(filters, padding), len(self.transforms)
        for t in reversed(self.transforms):  # The last axis of taps becomes the first of positions.
            filters = filters.reshape(*filters.shape[: rank - 1], t.pieces, t.taps, -1)
            filters = np.tensordot(t.of_filter, filters, (1, rank))
        strips = filters.reshape(math.prod(self.sizes), self.depth, -1, width)
        return np.ascontiguousarray(strips.transpose(2, 0, 1, 3), np.float32).reshape(-1)

    def _position(self, at: Sequence[int]) -> Size:
        return index.linearize(at, self.sizes)

    def _transform_inputs(self) -> tuple[Body, nodes.Buffer]:
        """Fill a panel for each position, and a table of the rows of all of them."""
        scratch, rows, count = self.work.scratch, self.blocks.rows, self.problem.batch
        pitch = index.round_up(self.depth, STAGGER)
        step = rows * pitch + STAGGER
        table = scratch.take(I64, count * rows + self.product.height)
        panels = scratch.take(F32, count * step)
        terms = [*self.pieces, *self.channels]
        term = index.linearize(
            [x.expr if x.count != 1 else 0 for x in terms], [x.count for x in terms]
        )
        tile = {at: self._input(at) for at in np.ndindex(*self.sizes)}
        stores = [
            Store(panels, self._position(at) * step + self.row * pitch + term, node)
            for at, node in _transformed(tile, [t.of_input for t in self.transforms]).items()
        ]
        axes = [Axis.over(leaf) for leaf in terms if leaf.count != 1]
        axes[-1:] = [replace(axis, lanes=self._lanes) for axis in axes[-1:]]
        position, row = Leaf("position", count), Leaf("row", rows)
        start = Address(panels, position.expr * step + row.expr * pitch)
        point = nodes.StoreAddress(Address(table, position.expr * rows + row.expr), start)
        pointing = nests.wrap([Axis.over(position), Axis.over(row)], [point])
        return [*pointing, *nests.wrap([self.rows, *axes], stores)], table

    @property
    def _lanes(self) -> int:
        return self.product.instruction.lanes(self.work.target)

    def _transform_results(self, sums: Callable[[Size, Size], Load]) -> Body:
        """``sums`` takes a position and a column of the current strip."""
        width, shape = self.product.width, [t.outputs for t in self.transforms]
        column, rewritten_in = Leaf("column", width), [self.strips.leaf, self.rows.leaf]
        results = self.work.scratch.take(F32, math.prod(shape) * width, rewritten_in)
        tile: Tile = {at: sums(self._position(at), column.expr) for at in np.ndindex(*self.sizes)}
        stores = [
            Store(results, index.linearize(at, shape) * width + column.expr, node)
            for at, node in _transformed(tile, [t.of_result for t in self.transforms]).items()
        ]
        axes = []
        for t, tile_leaf, output in zip(self.transforms, self.tiles, self.outputs):
            within, first = Leaf("within", t.outputs), t.first(tile_leaf.expr)
            count = index.minimum(ceildiv(output.count - first, t.window.dilation), t.outputs)
            place = first + within.expr * t.window.dilation
            axes.append(Axis(within, 0, count if t.size > 1 else 1, {output: place}))
        columns = Axis.over(self.product.column).part(self.strips.leaf.expr * width, width)
        place = index.linearize([axis.leaf.expr for axis in axes], shape) * width
        total = Load(F32, results, place + columns.leaf.expr - columns.low)
        epilogue = self.work.finish([self.product.result(total)])
        columns = nests.workload(epilogue, self.work.target).vectorized(columns, chains=2)
        transform = Loop(replace(Axis.over(column), lanes=self._lanes), stores)
        return [Loop(self.rows, [transform, *nests.wrap([*axes, columns], epilogue)])]

    def statements(self, load: Load) -> Body:
        product, rows, count = self.product, self.blocks.rows, self.problem.batch
        fill, table = self._transform_inputs()
        step, filters = rows * product.width + STAGGER, self._filters(load)
        sums = self.work.scratch.take(F32, count * step, [self.strips.leaf])
        position, size = Leaf("position", count), self.depth * product.width
        start = (self.strips.leaf.expr * count + position.expr) * size
        call = Multiply(
            shape=TileShape(product.instruction, product.kernel.vectors, F32),
            heights=frozenset(range(1, product.height + 1)),
            rows=self.rows.span,
            tiles=1,
            table=Address(table, position.expr * rows),
            segments=1,
            run=self.depth,
            table_pitch=rows,
            rhs=replace(filters, offset=start),
            rhs_step=0,
            sums=Address(sums, position.expr * step),
            sums_pitch=product.width,
            accumulate=0,
            upcoming=replace(filters, offset=start + size),
        )
        finish = self._transform_results(
            lambda at, column: Load(F32, sums, at * step + self.row * product.width + column)
        )
        return [*fill, Loop(self.strips, [Loop(Axis.over(position), [call]), *finish])]


def lower(size: int, work: Work) -> Nest:
    """Filters that were too costly to evaluate are left to the direct convolution."""
    product = Product(work)
    load = product.rhs({})
    source = load.buffer.value if isinstance(load, Load) and work.parallel else None
    if not isinstance(load, Load) or not source or not isinstance(storage(source).kind, Constant):
        return gemm.lower(work)
    winograd = _Winograd(work, product, size)
    return Nest([winograd.block], winograd.statements(load), (winograd.problem, winograd.blocks))
