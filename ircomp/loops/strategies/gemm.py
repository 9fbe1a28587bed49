"""The packed GEMM strategy, which also reads the windows of convolutions.

Loops around the matrix kernel: blocks for the caches, panels for fused producers, and the
epilogue, which runs on a block of sums while it is still in cache.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from ircomp.analysis import access
from ircomp.ir import Leaf, Size, index
from ircomp.ir.index import ceildiv, round_up
from ircomp.loops import nests, nodes
from ircomp.loops.nodes import Address, Load, Loop, Multiply, Node, Store, TileShape, When
from ircomp.loops.strategies import operands
from ircomp.loops.strategies.panels import Panels
from ircomp.loops.strategies.product import Product
from ircomp.loops.work import STAGGER, Body, Nest, Plan
from ircomp.ops.kernel import BLOCKS, MEMORY, STAGE
from ircomp.plan.blocking import DEPTH_UNIT, MatrixProblem, choose_blocks, derived, if_static
from ircomp.plan.vectors import Axis, flattened, flattened_axes


def _tile_heights(rows: int, tallest: int) -> Iterable[int]:
    """A last tile that is too short would wait on its own sums, so the last two share the rows."""
    while rows:
        height = rows if rows <= tallest else min(tallest, (rows + 1) // 2)
        rows -= height
        yield height


class _Gemm:
    """One step of ``block`` computes some ``rows`` and ``columns`` of one product of the batch."""

    def __init__(self, product: Product) -> None:
        self.work, self.product = product.work, product
        work, column, summed = product.work, product.column, product.summed
        lhs_source, rhs_source = product.kernel.sources or (MEMORY, MEMORY)
        found = None
        if lhs_source == MEMORY:
            found = operands.rows_in_memory(product.lhs(), summed, product.instruction)
        tiles = product.tiles if rhs_source == MEMORY else None
        if tiles and tiles.outer and found and found.segments and found.run != tiles.run:
            tiles = None
        self.rows_found, self.tiles = found, tiles
        self.m, self.batch, self.k = product.rows, product.batch, flattened(summed)
        #: Whether the rows are those that an attention holds for one task.
        is_held = self.m in work.axes and (not self.m.is_whole or bool(self.m.aliases))
        self.problem = MatrixProblem(
            batch=index.product(axis.span for axis in self.batch),
            m=work.scratch.rows if is_held else self.m.high,
            n=column.count,
            k=self.k.high,
            instruction=product.instruction,
            vectors=product.kernel.vectors,
            fills_lhs=not found,
            fills_rhs=not tiles,
            rhs_is_packed=not operands.lies_in_rows(product.rhs({}), column, summed),
            depth_unit=found.run if found and found.segments else DEPTH_UNIT,
            parallel=work.parallel,
            transposes=work.parallel and self._transposes(),
        )
        blocks = choose_blocks(self.problem, work.target, product.kernel.blocks)
        if tiles and tiles.outer:
            blocks = replace(blocks, depth=tiles.run, limits=(*blocks.limits[:2], 0))
        if is_held:
            held = work.scratch.rows
            blocks = replace(blocks, rows=held, strip=held, limits=(0, *blocks.limits[1:]))
        self.blocks = blocks

    def lower(self) -> Nest:
        self._cut_into_blocks()
        self._prepare_factors()
        return Nest([self.block], self._statements())

    def _transposes(self) -> bool:
        product, columns = self.product, Axis.over(self.product.column)
        epilogue = self.work.finish(
            [product.result(nodes.Variable(product.instruction.accumulator))]
        )
        return nests.workload(epilogue, self.work.target).is_across(self.m, columns)

    def _needed(self) -> tuple[Axis, Axis]:
        """The columns, in whole tiles, and the part of K that are to be computed."""
        product, width, k = self.product, self.product.width, self.k
        columns = next(axis for axis in self.work.axes if axis.leaf is product.column)
        if not columns.is_whole:
            end = index.minimum(round_up(columns.high, width), columns.leaf.count)
            columns = replace(columns, low=columns.low // width * width, high=end)
        if part := self.work.summed:
            inner = index.product(leaf.count for leaf in product.summed[1:])
            k = replace(k, low=part.low * inner, high=part.high * inner)
        return columns, k

    def _cut_into_blocks(self) -> None:
        blocks, m, n, (columns, k) = self.blocks, self.m, self.problem.n, self._needed()
        whole_rows = index.at_most(self.problem.m, blocks.rows) or not m.is_whole
        down = Leaf("down", 1 if whole_rows else derived(ceildiv(m.high, blocks.rows)))
        across = Leaf("across", derived(ceildiv(n, blocks.columns)))
        self.block = flattened_axes([*self.batch, Axis.over(down), Axis.over(across)], "block")
        self.rows = m if whole_rows else m.part(down.expr * blocks.rows, blocks.rows)
        left = 0 if across.count == 1 else across.expr * blocks.columns
        self.columns = columns.part(columns.low + left, blocks.columns)
        self.is_needed = () if columns.is_whole else (self.columns.span - 1,)
        most = index.maximum(ceildiv(self.k.high, blocks.depth), 1)
        self.round = Leaf("round", 1 if blocks.depth == self.k.high else derived(most))
        self.rounds, self.depth = Axis.over(self.round), k
        if self.round.count != 1:
            self.depth = k.part(k.low + self.round.expr * blocks.depth, blocks.depth)
            if not k.is_whole:
                self.rounds = Axis(self.round, 0, index.maximum(ceildiv(k.span, blocks.depth), 1))
        self.strip = Leaf("strip", derived(ceildiv(blocks.rows, blocks.strip)))
        self.one_strip = blocks.strip == blocks.rows
        self.tile = Leaf("tile", ceildiv(n, self.product.width))

    def _prepare_factors(self) -> None:
        block = self.rows, self.columns, self.depth, self.tile
        panels, found = Panels(self.work, self.product, self.blocks, *block), self.rows_found
        self.lhs = panels.lhs_in_place(found) if found else panels.lhs_panel()
        if self.tiles:
            self.rhs = panels.rhs_in_place(self.tiles)
        else:
            per_tile = self.one_strip and not self.product.shifted
            self.rhs = panels.rhs_panel(per_tile, self.problem.rhs_is_packed)

    def _heights(self) -> frozenset[int]:
        """The heights of the register tiles that the kernel will be called with."""
        m, block, strip = self.problem.m, self.blocks.rows, self.blocks.strip
        heights = set(range(1, self.product.height + 1))
        if self.m.is_whole and isinstance(m, int):
            heights = {height for height in heights if height <= m}
            if isinstance(block, int) and isinstance(strip, int):
                parts = {min(block, m), m % block}
                strips = {size for part in parts for size in (min(strip, part), part % strip)}
                heights = {h for size in strips for h in _tile_heights(size, self.product.height)}
        return frozenset(heights | {1} if self.product.shifted else heights)

    def _multiply(self, rows: Axis, tiles: Axis, sums: Address, pitch: Size) -> Body:
        """Some tiles of some rows. ``sums`` is where the current tile goes."""
        lhs, rhs, found, instruction = self.lhs, self.rhs, self.tiles, self.product.instruction
        stored = (found.load.type, found.extension) if found else (instruction.operand, "")
        call = Multiply(
            shape=TileShape(instruction, self.product.kernel.vectors, *stored),
            heights=self._heights(),
            rows=rows.span,
            tiles=tiles.span,
            table=Address(lhs.table, rows.low - self.rows.low),
            segments=lhs.segments,
            run=lhs.run,
            table_pitch=lhs.pitch,
            rhs=rhs.tile,
            rhs_step=rhs.step,
            sums=sums,
            sums_pitch=pitch,
            accumulate=self.round.expr,
            upcoming=rhs.tile,
        )
        if not self.one_strip:
            return [When((tiles.span - 1,), [Loop(replace(tiles, high=tiles.low + 1), [call])])]
        # A single row uses each weight once, and does best if that is fetched just ahead of it.
        several = index.minimum(index.maximum(rows.span - 1, 0), 1)
        far = rhs.upcoming.offset - rhs.tile.offset
        near = self.product.work.target.costs.memory.prefetch_bytes // rhs.tile.buffer.element.bytes
        upcoming = Address(rhs.tile.buffer, rhs.tile.offset + near + several * (far - near))
        call = replace(call, tiles=1, rhs_step=0, upcoming=upcoming)
        return [Loop(tiles, [*rhs.fill_tile, call])]

    def _plain_store(self, epilogue: Body, total: Node) -> tuple[Store, Size] | None:
        """If the sums are only stored, in rows: that store, and the distance of its rows."""
        store = epilogue[0] if len(epilogue) == 1 else None
        if not isinstance(store, Store) or store.value is not total or store.guard:
            return None
        offset = index.substitute(store.offset, self.rows.aliases)
        pitch, step = (index.stride_of(offset, axis.leaf) for axis in (self.rows, self.columns))
        if pitch is None or access.loop_variables(pitch) or step != 1:
            return None
        return replace(store, offset=offset), pitch

    def _statements(self) -> Body:
        blocks, rows, columns, product = self.blocks, self.rows, self.columns, self.product
        scratch, width, n = self.work.scratch, product.width, self.problem.n
        body = [*self.lhs.fill, *self.rhs.fill_block]
        top = rows.low if self.one_strip else rows.low + self.strip.expr * blocks.strip
        strip = rows if self.one_strip else rows.part(top, blocks.strip)
        tiles = Axis(self.tile, columns.low // width, ceildiv(columns.high, width))
        # Sums that later rounds add to are held for the whole block.
        origin, held = (top, blocks.strip) if self.round.count == 1 else (rows.low, blocks.rows)
        pitch, column = blocks.columns + STAGGER, columns.leaf.expr - columns.low
        size = (held + product.extra_rows) * pitch
        rewritten_in = self.block.leaf, self.round, self.strip
        sums = scratch.take(product.instruction.accumulator, size, rewritten_in, reserve=False)
        place = (rows.leaf.expr - origin) * pitch + column
        total: Node = Load(sums.element, sums, place)
        if product.shifted:  # One more row holds the shift alone, and gives what it adds to a sum.
            total = nodes.apply("arith.subi", total, Load(total.type, sums, held * pitch + column))
        epilogue = self.work.finish([product.result(total)])
        corner = {rows.leaf: top, columns.leaf: self.tile.expr * width}
        work: Body = []
        if not product.shifted and (plain := self._plain_store(epilogue, total)):
            store, distance = plain  # Whole tiles go straight to where they belong.
            has_room = n % width == 0 or scratch.pitches.get(store.buffer) == round_up(n, width)
            whole = tiles if has_room else replace(tiles, high=columns.high // width)
            start = Address(store.buffer, index.substitute(store.offset, corner))
            work = self._multiply(strip, whole, start, distance)
            tiles = replace(tiles, low=whole.high)
            columns = replace(columns, low=whole.high * width)
        if tiles.low != tiles.high:
            scratch.reserve(sums)
            start = Address(sums, index.substitute(place, corner))
            work += self._multiply(strip, tiles, start, pitch)
            is_last = (self.round.expr + 1 - self.rounds.high, columns.span - 1)
            work.append(When(is_last, nests.nest([strip, columns], epilogue, self.work.target)))
        if product.shifted:
            extra = replace(rows, low=rows.low + blocks.rows, high=rows.low + blocks.rows + 1)
            start = Address(sums, index.substitute(place, corner | {rows.leaf: origin + held}))
            body += self._multiply(extra, tiles, start, pitch)
        strips = Axis(self.strip, 0, 1 if self.one_strip else ceildiv(rows.span, blocks.strip))
        rounds: Body = [Loop(self.rounds, [*body, Loop(strips, work)])]
        return [When(self.is_needed, rounds)] if self.is_needed else rounds


def plan(product: Product) -> Plan | None:
    """A panel is computed and stored once for all rows."""
    if not product.fits_instruction:
        return None
    costs = product.work.target.costs.kernels
    cost = costs.gemm
    if not product.tiles:
        cost += costs.filling / (if_static(product.rows.leaf.count) or costs.typical_rows)
    tasks = BLOCKS if product.work.parallel else STAGE
    return Plan.on_matrix_kernel(cost, tasks, partial(_Gemm, product))
