"""Getting one block of each factor ready for the matrix kernel. A fused producer runs here, once
for each element of its panel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ircomp.analysis.bodies import has_windows
from ircomp.ir import I64, Leaf, Size, index
from ircomp.ir.index import round_up
from ircomp.loops import nests, nodes
from ircomp.loops.nodes import Address, Buffer, Load, Node, Statement, Store, StoreAddress, When
from ircomp.loops.strategies import operands
from ircomp.loops.strategies.product import Product
from ircomp.loops.work import STAGGER, Body, Work
from ircomp.plan.blocking import Blocks
from ircomp.plan.shuffles import TRANSPOSED_STEPS
from ircomp.plan.vectors import Axis, flattened
from ircomp.records import record

#: The most lanes that a mask can have.
_WIDEST_VECTOR = 64
#: Steps along K that are written out, which makes the shifts that unpack narrow weights constant.
_UNROLL = 8


class Lhs(NamedTuple):
    """After ``fill``, ``table`` points to each row's ``segments``, which are ``run`` long."""

    fill: Body
    table: Buffer
    pitch: Size
    segments: Size
    run: Size


class Rhs(NamedTuple):
    """Where the current tile of columns is, and how far on the next one is. A panel is filled
    either for the whole block or anew for each tile."""

    tile: Address
    step: Size
    #: The tile to prefetch meanwhile.
    upcoming: Address
    fill_block: Sequence[Statement] = ()
    fill_tile: Sequence[Statement] = ()


@record()
class Panels:
    """The factors for some ``rows``, ``columns`` and ``depth``, which are at most ``blocks``."""

    work: Work
    product: Product
    blocks: Blocks
    rows: Axis
    columns: Axis
    depth: Axis
    #: Counts the tiles of columns.
    tile: Leaf

    def _table(self, segments: Size) -> tuple[Buffer, Size]:
        """The kernel looks one tile of rows past the end, for something to prefetch."""
        pitch = self.blocks.rows + self.product.extra_rows
        return self.work.scratch.take(I64, segments * pitch + self.product.height), pitch

    def _filled(self, buffer: Buffer, start: Size, count: Size, value: Node | int) -> Body:
        place = Leaf("place", buffer.size)
        value = nodes.number(buffer.element, value) if isinstance(value, int) else value
        store = Store(buffer, start + place.expr, value)
        return nests.nest([Axis(place, 0, count)], [store], self.work.target)

    def _each(self, flat: Axis, leaves: Sequence[Leaf]) -> tuple[list[Axis], Size]:
        """Loops for a part of K that is these ``leaves`` flattened, and the number of each step.
        With loops of their own, the taps of a window need no division and fewer tests."""
        if not flat.is_whole or not has_windows(self.product.stage.op):
            return [flat], flat.leaf.expr - flat.low
        number = index.linearize([leaf.expr for leaf in leaves], [leaf.count for leaf in leaves])
        return list(map(Axis.over, leaves)), number

    def lhs_panel(self) -> Lhs:
        rows, depth, product = self.rows, self.depth, self.product
        pitch = round_up(self.blocks.depth, STAGGER) + STAGGER
        table, height = self._table(1)
        panel = self.work.scratch.take(product.instruction.operand, height * pitch)
        along, step = self._each(depth, product.summed)
        store = Store(panel, (rows.leaf.expr - rows.low) * pitch + step, product.lhs())
        fill = nests.nest([rows, *along], [store], self.work.target)
        if product.shifted:
            fill += self._filled(panel, self.blocks.rows * pitch, depth.span, -128)
        row = Leaf("row", height)
        point = StoreAddress(Address(table, row.expr), Address(panel, row.expr * pitch))
        return Lhs(fill + nests.wrap([Axis.over(row)], [point]), table, height, 1, depth.span)

    def lhs_in_place(self, found: operands.Rows) -> Lhs:
        load = found.load
        depth = self.depth
        segments = flattened(found.segments)
        start = load.offset + depth.low
        run = depth.span
        longest = self.blocks.depth
        if found.segments:
            start, run, longest = load.offset, found.run, found.run
            if not depth.is_whole:
                segments = replace(segments, low=depth.low // run, high=depth.high // run)
        table, pitch = self._table(self.blocks.depth // longest if found.segments else 1)
        fill, padding = [], None
        if load.guard:
            padding = Address(self.work.scratch.take(load.type, longest), 0)
            fill = self._filled(padding.buffer, 0, run, found.fill)
        loops, segment = self._each(segments, found.segments)
        entry = segment * pitch + self.rows.leaf.expr - self.rows.low
        point = StoreAddress(
            Address(table, entry), Address(load.buffer, start), load.guard, padding
        )
        fill += nests.wrap([self.rows, *loops], [point])
        return Lhs(fill, table, pitch, segments.span, run)

    def rhs_in_place(self, found: operands.PackedTiles) -> Rhs:
        def start(tile: Size, depth: Size) -> Size:
            if not found.outer:
                return index.substitute(found.load.offset, {found.tile: tile}) + depth * width
            piece = index.delinearize(depth // found.run, [leaf.count for leaf in found.outer])
            places = {found.tile: tile, **dict(zip(found.outer, piece))}
            return index.substitute(found.load.offset, places)

        tile, low, width = self.tile.expr, self.depth.low, self.product.width
        here, buffer = start(tile, low), found.load.buffer
        upcoming = start(tile, low + found.run) if found.outer else start(tile + 1, low)
        return Rhs(Address(buffer, here), start(tile + 1, low) - here, Address(buffer, upcoming))

    def _word(self, step: Leaf) -> Node:
        """What one step of the instruction takes from one column."""
        instruction, aliases, elements = self.product.instruction, self.depth.aliases, []
        for offset in range(instruction.k):
            flat = {self.depth.leaf: step.expr * instruction.k + offset}
            split = {leaf: index.substitute(size, flat) for leaf, size in aliases.items()}
            elements.append(self.product.rhs(flat | split))
        return operands.joined(elements, operands.word_type(instruction))

    def rhs_panel(self, per_tile: bool, from_tiles: bool) -> Rhs:
        """``from_tiles`` says that what the RHS is computed from lies in tiles, and not in rows."""
        width, instruction, tile = self.product.width, self.product.instruction, self.tile.expr
        columns, column, n = self.columns, self.columns.leaf.expr, self.columns.leaf.count
        k, step = instruction.k, Leaf("step", self.depth.leaf.count // instruction.k)
        steps = Axis(step, self.depth.low // k, self.depth.high // k)
        word = self._word(step)
        narrow = any(isinstance(node, Load) and node.buffer.bits for node in nodes.walk(word))
        if narrow and steps.low % _UNROLL == 0 and step.count % _UNROLL == 0:
            steps = replace(steps, unroll=_UNROLL, high=steps.high // _UNROLL * _UNROLL)
        elif from_tiles and isinstance(word, Load) and index.stride_of(word.offset, step) == 1:
            steps = replace(steps, unroll=TRANSPOSED_STEPS)  # Rows are transposed in registers.
        if per_tile:
            columns = columns.part(tile * width, width)
        lanes = min(width & -width, _WIDEST_VECTOR)
        tail = instruction.lanes(self.work.target)
        columns = replace(columns, lanes=lanes, tail_lanes=tail)
        size = (self.blocks.depth // k + 1) * width  # The extra step staggers the cache sets.
        first = columns.low // width
        tiles = 1 if per_tile else self.blocks.columns // width
        panel = self.work.scratch.take(word.type, size * tiles)
        place = (column // width - first) * size + (step.expr - steps.low) * width + column % width
        store = Store(panel, place, word)
        if from_tiles:
            early = nodes.prefetches(word, columns.leaf, {columns.leaf: column + width})
            fill = nests.wrap([columns, steps], [*early, store])
        else:
            early = nodes.prefetches(word, step, {step: step.expr + 2})
            fill = nests.wrap([steps, columns], [*early, store])
        if n % width != 0:  # Stale bytes beyond the last column could be slow denormals.
            clear = self._filled(panel, (n // width - first) * size, steps.span * width, 0)
            fill.insert(0, When((columns.high - n, n % width - 1), clear))
        here = Address(panel, (tile - first) * size)
        if per_tile:
            return Rhs(here, 0, here, fill_tile=fill)
        return Rhs(here, size * k, Address(panel, here.offset + size), fill_block=fill)
