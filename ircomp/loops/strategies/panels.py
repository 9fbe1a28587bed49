"""Getting one block of each factor ready for the kernel. A fused producer runs here, once for
each element of its panel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ircomp.ir import I64, Leaf, Size, index
from ircomp.ir.index import ceildiv, minimum, round_up
from ircomp.loops import nests, nodes
from ircomp.loops.nests import Axis
from ircomp.loops.nodes import Address, Buffer, Load, Node, Statement, Store, When
from ircomp.loops.strategies import operands
from ircomp.plan.blocking import derived

if TYPE_CHECKING:
    from ircomp.loops.strategies.gemm import MatrixLoops


class Left(NamedTuple):
    """After ``fill``, ``table`` points to each row's ``segments``, which are ``run`` long."""

    fill: list[Statement]
    table: Buffer
    segments: Size
    run: Size


class Right(NamedTuple):
    """Where the current tile of columns is, and how far on the next one is. A panel is filled
    either for the whole block or anew for each tile."""

    tile: Address
    step: Size
    fill_block: Sequence[Statement] = ()
    fill_tile: Sequence[Statement] = ()


class Panels:
    """The factors for some ``rows`` and ``columns``, and for the ``depth`` of the current round."""

    def __init__(self, owner: MatrixLoops, rows: Axis, columns: Axis) -> None:
        self.owner, self.rows, self.columns, self.form = owner, rows, columns, owner.form
        self.target, self.scratch, self.width = owner.target, owner.scratch, owner.width
        self.blocks, self.one_strip = owner.blocks, owner.blocks.strip == owner.blocks.rows
        k, depth = owner.k.high, self.blocks.depth
        self.rounds = 1 if depth == k else derived(index.maximum(ceildiv(k, depth), 1))
        self.round = Leaf("round", self.rounds)
        first = 0 if self.rounds == 1 else self.round.expr * depth
        last = k if self.rounds == 1 else minimum(first + depth, k)
        self.depth = replace(owner.k, low=first, high=last)
        self.tile = Leaf("tile", ceildiv(owner.problem.n, self.width))
        #: The table's entries for each segment.
        self.stride = self.blocks.rows + self.form.shifted

    def _table(self, segments: Size) -> Buffer:
        """The kernel looks one tile of rows past the end, for something to prefetch."""
        return self.scratch.take(I64, segments * self.stride + self.owner.height)

    def _filled(self, buffer: Buffer, start: Size, count: Size, value: int) -> list[Statement]:
        place = Leaf("place", buffer.size)
        store = Store(buffer, start + place.expr, nodes.number(buffer.element, value))
        return nests.nest([Axis(place, 0, count)], [store], self.target)

    def left_table(self) -> Left:
        return self._left_in_place(self.owner.rows) if self.owner.rows else self._left_panel()

    def _left_panel(self) -> Left:
        rows, depth, count = self.rows, self.depth, self.depth.high - self.depth.low
        # Rows that are a power of two apart would compete for one cache set.
        pitch = round_up(self.blocks.depth, 16) + 16
        panel = self.scratch.take(self.form.instruction.operand, self.stride * pitch)
        place = (rows.leaf.expr - rows.low) * pitch + depth.leaf.expr - depth.low
        fill = nests.nest([rows, depth], [Store(panel, place, self.form.left)], self.target)
        if self.form.shifted:
            fill += self._filled(panel, self.blocks.rows * pitch, count, -128)
        table, row = self._table(1), Leaf("row", self.stride)
        point = nodes.StoreAddress(Address(table, row.expr), Address(panel, row.expr * pitch))
        return Left([*fill, Axis.over(row).around([point])], table, 1, count)

    def _left_in_place(self, found: operands.Rows) -> Left:
        load, depth, segments = found.load, self.depth, nests.flattened(found.segments)
        start, run, longest = load.offset + depth.low, depth.high - depth.low, self.blocks.depth
        if found.segments:
            start, run, longest = load.offset, found.run, found.run
            if self.rounds != 1:
                segments = replace(segments, low=depth.low // run, high=depth.high // run)
        table = self._table(self.blocks.depth // longest if found.segments else 1)
        fill, zeros = [], None
        if load.guard:
            zeros = Address(self.scratch.take(load.type, longest), 0)
            fill = self._filled(zeros.buffer, 0, run, 0)
        entry = (
            (segments.leaf.expr - segments.low) * self.stride + self.rows.leaf.expr - self.rows.low
        )
        point = nodes.StoreAddress(
            Address(table, entry), Address(load.buffer, start), load.guard, zeros
        )
        fill += nests.wrap([self.rows, segments], [point])
        return Left(fill, table, segments.high - segments.low, run)

    def right_tiles(self, per_tile: bool) -> Right:
        found, tile = self.owner.tiles, self.tile.expr
        if found is None:
            return self._right_panel(per_tile)
        here, after = (
            index.substitute(found.load.offset, {found.tile: t}) for t in (tile, tile + 1)
        )
        return Right(Address(found.load.buffer, here + self.depth.low * self.width), after - here)

    def _right_word(self, step: Leaf) -> Node:
        """What one step of the instruction takes from one column."""
        instruction, elements = self.form.instruction, []
        for offset in range(instruction.k):
            flat = {self.depth.leaf: step.expr * instruction.k + offset}
            split = {
                leaf: index.substitute(size, flat) for leaf, size in self.depth.aliases.items()
            }
            elements.append(self.form.right(flat | split))
        return operands.joined(elements, operands.word_type(instruction))

    def _right_panel(self, per_tile: bool) -> Right:
        width, tile, columns, k = self.width, self.tile.expr, self.columns, self.form.instruction.k
        step, column, n = (
            Leaf("step", self.owner.k.high // k),
            columns.leaf.expr,
            self.owner.problem.n,
        )
        steps, word = Axis(step, self.depth.low // k, self.depth.high // k), self._right_word(step)
        narrow = any(isinstance(node, Load) and node.buffer.bits for node in nodes.walk(word))
        if narrow and steps.low % 8 == 0 and step.count % 8 == 0:
            steps = replace(steps, unroll=8, high=steps.high // 8 * 8)  # Makes the shifts constant.
        if per_tile:
            columns = Axis(columns.leaf, tile * width, minimum(tile * width + width, columns.high))
        columns = replace(columns, lanes=width & -width, tail_lanes=self.owner.problem.lanes)

        size = (self.blocks.depth // k + 1) * width  # The extra step staggers the cache sets.
        first = columns.low // width
        panel = self.scratch.take(
            word.type, size * (1 if per_tile else self.blocks.columns // width)
        )
        place = (column // width - first) * size + (step.expr - steps.low) * width + column % width
        store = Store(panel, place, word)
        if self.owner.problem.rhs_is_packed:
            early = nodes.prefetches(word, columns.leaf, {columns.leaf: column + width})
            fill = nests.wrap([columns, steps], [*early, store])
        else:
            early = nodes.prefetches(word, step, {step: step.expr + 2})
            fill = nests.wrap([steps, columns], [*early, store])
        if n % width != 0:  # Stale bytes beyond the last column could be slow denormals.
            clear = self._filled(
                panel, (n // width - first) * size, (steps.high - steps.low) * width, 0
            )
            fill.insert(0, When((columns.high - n, n % width - 1), clear))
        here = Address(panel, (tile - first) * size)
        return (
            Right(here, 0, fill_tile=fill) if per_tile else Right(here, size * k, fill_block=fill)
        )
