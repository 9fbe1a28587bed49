"""Winograd's strategy for convolutions with constant filters.

A task transforms some tiles of the input into scratch memory. Then, for each tile of columns, the
matrix kernel multiplies every position of those tiles with the transformed filters, and the sums
are transformed back and go through the epilogue while they are still in cache.

The transforms mix all the inputs of a tile, so each result gets the rounding errors of the largest,
and any NaN. A tile is therefore computed directly unless it is *even*: its energy, the sum of its
squares, is finite and not far above that of the inputs which each result really reads.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

from ircomp.analysis.access import as_int, leaves_of
from ircomp.analysis.bodies import has_windows
from ircomp.analysis.overwrites import storage
from ircomp.ir import F32, I1, I32, I64, INDEX, Leaf, Size, TensorType, index
from ircomp.ir.data import Data
from ircomp.ir.index import ceildiv
from ircomp.loops import nests, nodes
from ircomp.loops.nodes import Address, Buffer, Load, Loop, Multiply, Node, Store, Variable
from ircomp.loops.reduction import converted
from ircomp.loops.strategies.filters import PackedFilters, gains, transformed_filters
from ircomp.loops.strategies.product import Product
from ircomp.loops.strategies.transforms import Pass, passes
from ircomp.loops.work import STAGGER, Body, Nest, Plan
from ircomp.ops.kernel import BLOCKS
from ircomp.ops.movement import Index
from ircomp.ops.scalar import Constant
from ircomp.ops.structured import generic_of, loop_extents
from ircomp.plan.blocking import MatrixProblem, derived, winograd_blocks
from ircomp.plan.vectors import Axis, flattened, flattened_axes
from ircomp.plan.winograd import (
    ENERGY_RATIO,
    Shared,
    choose_transforms,
    cost,
    saving,
    windows_of,
)

_add, _multiply = partial(nodes.apply, "arith.addf"), partial(nodes.apply, "arith.mulf")


def _sum(terms: Sequence[Node]) -> Node:
    return reduce(_add, terms) if terms else nodes.number(F32, 0)


def _count(leaves: Sequence[Leaf]) -> Size:
    return index.product(leaf.count for leaf in leaves)


def _flat(leaves: Sequence[Leaf]) -> Size:
    """The place of the current step among all those of some loops."""
    return index.linearize(
        [x.expr if x.count != 1 else 0 for x in leaves], [x.count for x in leaves]
    )


class _Winograd:
    def __init__(self, product: Product, size: int, filters: Buffer) -> None:
        """``filters`` are packed: tiles of columns, by the summed loops, by columns."""
        work, op = product.work, product.stage.op
        self.work, self.product, self.filters = work, product, filters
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
        self.others = [a.leaf for a in work.axes if a.leaf not in (product.column, *self.outputs)]
        rows = _count([*self.others, *self.tiles])
        self.depth = as_int(_count([*self.pieces, *self.channels]))
        self.problem = MatrixProblem(
            math.prod(self.sizes), rows, product.column.count, self.depth,
            product.instruction, product.kernel.vectors, fills_lhs=True,
        )  # fmt: skip
        self.blocks = winograd_blocks(self.problem, work.target, product.kernel.blocks)

    def lower(self) -> Nest:
        blocks, product = self.blocks, self.product
        self.all_rows = flattened([*self.others, *self.tiles])
        down = Leaf("down", derived(ceildiv(self.all_rows.high, blocks.rows)))
        across = Leaf("across", derived(ceildiv(self.problem.n, blocks.columns)))
        self.block = flattened_axes([Axis.over(down), Axis.over(across)], "block")
        self.rows = self.all_rows.part(down.expr * blocks.rows, blocks.rows)
        self.row = self.rows.leaf.expr - self.rows.low
        count = blocks.columns // product.width
        strips = Axis.over(Leaf("strip", ceildiv(self.problem.n, product.width)))
        self.strips = strips.part(across.expr * count, count)
        #: 1, or 0 where dynamic extents turn out too small for the transforms to pay.
        self.pays = self._pays(self.others)
        #: For each tile of the block, whether it is even.
        self.evenness = self.work.scratch.take(I32, self.blocks.rows, [self.rows.leaf])
        return Nest([self.block], self._statements())

    def _pays(self, others: Sequence[Leaf]) -> Size:
        results = _count([*others, *self.outputs])
        if isinstance(results, int):
            return 1
        channels, taps = (as_int(_count(leaves)) for leaves in (self.channels, self.taps))
        counts = self.all_rows.high, results, taps, channels, as_int(self.problem.n)
        cycles = saving(self.transforms, *counts, self.work.target)
        return derived(index.clamp(cycles, 1))

    def _input(self, at: Index) -> Node:
        """An element of the current tile. Beyond the input's end it is zero."""
        op, moved = self.work.stage.op, list(self.work.stage.point)
        for t, tile, piece, i in zip(self.transforms, self.tiles, self.pieces, at):
            first_tap = piece.expr * t.taps if t.pieces > 1 else 0
            moved[t.window.output] = t.first(tile.expr)
            moved[t.window.tap] = first_tap + i
        source, place = op.operands[0], generic_of(op).maps[0](moved)
        inside = nodes.open_bounds([n - 1 - i for n, i in zip(source.shape, place)])
        element = self.work.elements.at(source, place, inside)
        return nodes.guarded(inside, converted(element, F32), nodes.number(F32, 0))

    def _prepared(self, size: Size, prepare: Callable[..., Data]) -> Buffer:
        """What ``prepare`` makes of the filters."""
        assert self.filters.value
        summed = self.product.summed
        layout = PackedFilters(
            summed=tuple(as_int(leaf.count) for leaf in summed),
            order=tuple(summed.index(x) for x in (*self.taps, *self.channels) if x in summed),
            taps=tuple(as_int(tap.count) for tap in self.taps),
            width=self.product.width,
            columns=as_int(self.product.column.count),
            transforms=tuple(self.transforms),
        )
        from_packed = partial(prepare, layout=layout)
        return self.work.elements.buffer(
            nodes.Prepared(TensorType((size,), F32), self.filters.value, from_packed)
        )

    def _position(self, at: Sequence[Size]) -> Size:
        return index.linearize(at, self.sizes)

    def _measured(self, first: Pass, terms: Sequence[Axis]) -> Body:
        """The first pass over the inputs, which also finds out whether their tile is even."""
        shared = [t.shared_inputs(as_int(x.count)) for t, x in zip(self.transforms, self.taps)]
        parts = [list(inputs) for _, inputs in shared[first.axis]]
        parts.append(sorted(set(range(len(first.line))).difference(*parts)))
        gain = Load(F32, self._prepared(_count(self.channels), gains), _flat(self.channels))
        sums = [Variable(F32) for _ in parts]
        squares = (_sum([_multiply(first.line[n], first.line[n]) for n in part]) for part in parts)
        update = nodes.Update(
            sums, [_add(x, _multiply(new, gain)) for x, new in zip(sums, squares)]
        )
        loops = nests.wrap(terms, [update, *first.stores])
        lanes = terms[-1].lanes if terms else 1
        zeros, combiners = [nodes.number(F32, 0)] * len(sums), ["arith.addf"] * len(sums)
        # Each line has an energy for each group of results, and then that of all its inputs.
        lines = [axis.leaf for axis in first.loops]
        energies = self.work.scratch.take(F32, _count(lines) * len(parts), [self.rows.leaf])
        stores = [
            Store(energies, _flat(lines) * len(parts) + n, energy)
            for n, energy in enumerate([*sums[:-1], _sum(sums)])
        ]
        summing = nodes.Reduce(sums, zeros, loops, lanes, combiners)
        is_even = converted(self._is_even(energies, first.axis, shared), I32, unsigned=True)
        return [
            *nests.wrap(first.loops, [summing, *stores]),
            Store(self.evenness, self.row, is_even),
        ]

    def _is_even(self, energies: Buffer, along: int, shared: Sequence[Sequence[Shared]]) -> Node:
        shape = [*self.sizes[:along], *self.sizes[along + 1 :], len(shared[along]) + 1]

        def energy(inputs: Sequence[range], part: int) -> Node:
            places = itertools.product(*inputs[:along], *inputs[along + 1 :], [part])
            return _sum([Load(F32, energies, index.linearize(at, shape)) for at in places])

        whole = energy(list(map(range, self.sizes)), len(shared[along]))
        least, tests = _multiply(whole, nodes.number(F32, 1 / ENERGY_RATIO)), []
        for group in itertools.product(*shared):
            own = energy([x.inputs for x in group], shared[along].index(group[along]))
            # Unlike a comparison, the difference fails where both are infinite.
            sides = nodes.apply("arith.subf", own, least), nodes.number(F32, 0)
            is_enough = nodes.compared("oge", *sides)
            exists = [count - 1 - x.result for count, x in zip(self._counts, group)]
            tests.append(nodes.guarded(exists, is_enough, nodes.number(I1, True)))
        return reduce(partial(nodes.apply, "arith.andi"), tests)

    def _transform_inputs(self) -> tuple[Body, Buffer]:
        """Fill a panel for each position, and a table of the rows of all of them."""
        scratch, rows, count = self.work.scratch, self.blocks.rows, self.problem.batch
        pitch = index.round_up(self.depth, STAGGER)
        step = rows * pitch + STAGGER
        table = scratch.take(I64, count * rows + self.product.height)
        panels = scratch.take(F32, count * step)
        halfway = scratch.take(F32, count * (pitch + STAGGER), [self.rows.leaf])
        terms = [*self.pieces, *self.channels]
        first, *second = passes(
            [t.of_input for t in self.transforms],
            self._input,
            lambda at: Address(halfway, self._position(at) * (pitch + STAGGER) + _flat(terms)),
            lambda at: Address(panels, self._position(at) * step + self.row * pitch + _flat(terms)),
        )
        filling = self._measured(first, self._in_vectors(terms))
        for later in second:
            filling += nests.wrap([*later.loops, *self._in_vectors(terms)], later.stores)
        position, row = Leaf("position", count), Leaf("row", rows)
        start = Address(panels, position.expr * step + row.expr * pitch)
        point = nodes.StoreAddress(Address(table, position.expr * rows + row.expr), start)
        pointing = nests.wrap([Axis.over(position), Axis.over(row)], [point])
        return [*pointing, Loop(self.rows, filling)], table

    def _in_vectors(self, leaves: Sequence[Leaf]) -> list[Axis]:
        axes = [Axis.over(leaf) for leaf in leaves if leaf.count != 1]
        lanes = self.product.instruction.lanes(self.work.target)
        return [*axes[:-1], *(replace(axis, lanes=lanes) for axis in axes[-1:])]

    @property
    def _counts(self) -> list[Size]:
        """How many of the current tile's results exist, along each axis."""
        return [
            index.minimum(ceildiv(output.count - t.first(tile.expr), t.window.dilation), t.outputs)
            if t.size > 1
            else 1
            for t, tile, output in zip(self.transforms, self.tiles, self.outputs)
        ]

    def _multiply(
        self, rows: Size, table: Address, depth: Size, rhs: Address, sums: Address
    ) -> Multiply:
        """By one packed tile of columns."""
        product = self.product
        return Multiply(
            shape=nodes.TileShape(product.instruction, product.kernel.vectors, F32),
            heights=frozenset(range(1, product.height + 1)),
            rows=rows,
            tiles=1,
            table=table,
            segments=1,
            run=depth,
            table_pitch=rows,
            rhs=rhs,
            rhs_step=0,
            sums=sums,
            sums_pitch=product.width,
            accumulate=0,
            upcoming=replace(rhs, offset=rhs.offset + depth * product.width),
        )

    def _directly(self, axes: Sequence[Axis], results: Buffer) -> Body:
        """Copy the window of each of a tile's results to a row, and multiply those by the filters
        as they were given. Where no tile is transformed, all keep their rows for later strips."""
        product = self.product
        scratch = self.work.scratch
        within = [axis.leaf for axis in axes]
        count = _count(within)
        depth = _count(product.summed)
        keeps = 1 - self.pays
        table = scratch.take(I64, count + product.height)
        windows = scratch.take(F32, (1 + keeps * self.blocks.rows) * count * depth)
        top = keeps * self.row * count
        row = Leaf("row", count)
        point = nodes.StoreAddress(
            Address(table, row.expr), Address(windows, (top + row.expr) * depth)
        )
        copy = Store(windows, (top + _flat(within)) * depth + _flat(product.summed), product.lhs())
        is_new = keeps * (self.strips.low - self.strips.leaf.expr)
        last = index.substitute(_flat(within), {axis.leaf: axis.high - 1 for axis in axes})
        rhs = Address(self.filters, self.strips.leaf.expr * depth * product.width)
        return [
            Loop(Axis.over(row), [point]),
            nodes.When((is_new,), nests.wrap([*axes, *self._in_vectors(product.summed)], [copy])),
            self._multiply(last + 1, Address(table, 0), depth, rhs, Address(results, 0)),
        ]

    def _transform_results(self, sums: Callable[[Size, Size], Load]) -> Loop:
        """``sums`` takes a position and a column of the current strip."""
        width, shape = self.product.width, [t.outputs for t in self.transforms]
        column, rewritten_in = Leaf("column", width), [self.strips.leaf, self.rows.leaf]
        results = self.work.scratch.take(F32, math.prod(shape) * width, rewritten_in)
        halfway = self.work.scratch.take(F32, math.prod(self.sizes) * width, rewritten_in)
        transforming: Body = []
        for each in passes(
            [t.of_result for t in self.transforms],
            lambda at: sums(self._position(at), column.expr),
            lambda at: Address(halfway, self._position(at) * width + column.expr),
            lambda at: Address(results, index.linearize(at, shape) * width + column.expr),
        ):
            transforming += nests.wrap([*each.loops, *self._in_vectors([column])], each.stores)
        axes = []
        for t, leaf, output, count in zip(self.transforms, self.tiles, self.outputs, self._counts):
            within = Leaf("within", t.outputs)
            place = t.first(leaf.expr) + within.expr * t.window.dilation
            axes.append(Axis(within, 0, count, {output: place}))
        columns = Axis.over(self.product.column).part(self.strips.leaf.expr * width, width)
        place = index.linearize([axis.leaf.expr for axis in axes], shape) * width
        total = Load(F32, results, place + columns.leaf.expr - columns.low)
        epilogue = self.work.finish([self.product.result(total)])
        columns = nests.workload(epilogue, self.work.target).vectorized(columns, chains=2)
        is_even = Leaf("is_even", 2)
        found = nodes.guarded(
            [self.pays - 1], Load(I32, self.evenness, self.row), nodes.number(I32, 0)
        )
        body: Body = [
            nodes.Let(is_even, converted(found, INDEX)),
            nodes.When((is_even.expr - 1,), transforming),
            nodes.When((-is_even.expr, *(x.high - 1 for x in axes)), self._directly(axes, results)),
            *nests.wrap([*axes, columns], epilogue),
        ]
        return Loop(self.rows, body)

    def _statements(self) -> Body:
        width, rows, count = self.product.width, self.blocks.rows, self.problem.batch
        fill, table = self._transform_inputs()
        step, size = rows * width + STAGGER, self.depth * width
        filters = self._prepared(self.strips.leaf.count * count * size, transformed_filters)
        sums = self.work.scratch.take(F32, count * step, [self.strips.leaf])
        position = Leaf("position", count)
        call = self._multiply(
            self.rows.span,
            Address(table, position.expr * rows),
            self.depth,
            Address(filters, (self.strips.leaf.expr * count + position.expr) * size),
            Address(sums, position.expr * step),
        )
        finish = self._transform_results(
            lambda at, column: Load(F32, sums, at * step + self.row * width + column)
        )
        multiplying = nodes.When((self.pays - 1,), [Loop(Axis.over(position), [call])])
        return [nodes.When((self.pays - 1,), fill), Loop(self.strips, [multiplying, finish])]


def _packed_constant(product: Product) -> Buffer | None:
    """The filters, if they are a constant that holds the kernel's tiles and nothing else."""
    tiles, width = product.tiles, product.width
    if not tiles or not (load := tiles.load).buffer.value:
        return None
    if not isinstance(storage(load.buffer.value).kind, Constant):
        return None
    size = tiles.run * width
    is_dense = index.substitute(tiles.load.offset, {tiles.tile: 1}) == size or tiles.tile.count == 1
    return load.buffer if is_dense and load.buffer.size == tiles.tile.count * size else None


def plan(size: int, product: Product) -> Plan | None:
    """None too for filters that were too costly to evaluate."""
    work, op = product.work, product.stage.op
    if not work.parallel or product.instruction.operand is not F32 or product.kernel.rhs != 1:
        return None
    if not product.fits_instruction or not has_windows(op):
        return None
    cycles = cost(size, op, product.column.count, work.target)
    filters = _packed_constant(product) if cycles < math.inf else None
    if not filters or filters.element is not F32:
        return None
    return Plan.on_matrix_kernel(cycles, BLOCKS, partial(_Winograd, product, size, filters))
