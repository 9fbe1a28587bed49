"""The packed GEMM strategy, which also reads the windows of convolutions.

Loops around the matrix kernel: blocks for the caches, panels for fused producers, and the
epilogue, which runs on a block of sums while it is still in cache. A small result of long
sums is also cut along K: tasks store the sums of their pieces, and a second launch adds those up
in order and runs the epilogue.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial, reduce

from ircomp.analysis import access
from ircomp.ir import Leaf, Size, index
from ircomp.ir.index import ceildiv, round_up
from ircomp.loops import nests, nodes
from ircomp.loops.nodes import Address, Load, Loop, Multiply, Node, Store, TileShape, When
from ircomp.loops.partials import partials
from ircomp.loops.strategies import operands, streams
from ircomp.loops.strategies.panels import Panels
from ircomp.loops.strategies.product import Product
from ircomp.loops.work import STAGGER, Body, Nest, Plan
from ircomp.ops.kernel import BLOCKS, MEMORY, STAGE
from ircomp.plan import blocking
from ircomp.plan.blocking import DEPTH_UNIT, SUMS, Cut, MatrixProblem, derived, if_static
from ircomp.plan.vectors import Axis, flattened, flattened_axes


def _tile_heights(rows: int, tallest: int) -> Iterable[int]:
    """A last tile that is too short would wait on its own sums, so the last two share the rows."""
    while rows:
        height = rows if rows <= tallest else min(tallest, (rows + 1) // 2)
        rows -= height
        yield height


def _part(axis: Axis, cut: Cut, block: Leaf) -> Axis:
    if cut.count == 1:
        return axis.part(axis.low, cut.size)
    start = cut.start(block.expr)
    return axis.part(axis.low + start, cut.start(block.expr + 1) - start)


def _in_memory(product: Product) -> tuple[operands.Rows | None, operands.PackedTiles | None]:
    """Each factor, if the kernel is to read it where it lies."""
    lhs_source, rhs_source = product.kernel.sources or (MEMORY, MEMORY)
    rows = None
    if lhs_source == MEMORY:
        rows = operands.rows_in_memory(product.lhs(), product.summed, product.instruction)
    tiles = product.tiles if rhs_source == MEMORY else None
    if tiles and tiles.outer and rows and rows.segments and rows.run != tiles.run:
        return rows, None
    return rows, tiles


class _Gemm:
    """One step of ``block`` computes some ``rows`` and ``columns`` of one product of the batch."""

    def __init__(self, product: Product) -> None:
        self.work, self.product = product.work, product
        in_pieces = _is_cut_along_k(product)
        work, column, summed = product.work, product.column, product.summed
        found, tiles = _in_memory(product)
        self.rows_found, self.tiles = found, tiles
        self.m = product.rows
        self.batch = product.batch
        self.k = flattened(summed)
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
            transposes=work.parallel and not in_pieces and self._transposes(),
        )
        self.piece = Leaf("piece", 1)
        if in_pieces:
            self._cut_k()
        if work.parallel and streams.suit(product, found, tiles, self.problem.m):
            self.problem = replace(self.problem, in_streams=streams.if_one_row(self.problem.m))
        blocks = blocking.choose_blocks(self.problem, work.target, product.kernel.blocks)
        if tiles and tiles.outer:
            blocks = replace(blocks, depth=tiles.run, limits=(*blocks.limits[:2], 0))
        if is_held:
            held = work.scratch.rows
            blocks = replace(blocks, rows=held, strip=held, limits=(0, *blocks.limits[1:]))
        self.blocks = blocks

    def _cut_k(self) -> None:
        """From here on, ``k`` is the piece of one task."""
        tiles, problem = self.tiles, self.problem
        unit = tiles.run if tiles and tiles.outer else problem.depth_unit
        depth = blocking.piece_depth(problem, unit, self.work.target)
        self.piece = Leaf("piece", derived(index.maximum(ceildiv(problem.k, depth), 1)))
        self.problem = replace(problem, pieces=self.piece.count, piece_depth=depth)
        self.k = self.k.part(self.piece.expr * depth, depth)

    def lower(self) -> Nest:
        self._cut_into_blocks()
        self._prepare_factors()
        if self.k.is_whole:
            return Nest([self.block], self._statements(self._finish))
        return self._in_pieces()

    def _finish(self, total: Node) -> Body:
        return self.work.finish([self.product.result(total)])

    def _in_pieces(self) -> Nest:
        type, axes = self.product.instruction.accumulator, self.work.axes
        leaves = [self.piece, *(axis.leaf for axis in axes)]
        counts = [leaf.count for leaf in leaves]
        sums = partials(type, index.product(counts))
        place = index.linearize([leaf.expr for leaf in leaves], counts)
        storing = self._statements(lambda total: [Store(sums, place, total)])
        total = nodes.Variable(type)
        add = "arith.addf" if type.kind == "float" else "arith.addi"
        update = nodes.Update([total], [nodes.apply(add, total, Load(type, sums, place))])
        adding = nodes.Reduce(
            [total], [nodes.number(type, 0)], [Loop(Axis.over(self.piece), [update])]
        )
        body = [adding, *self._finish(total)]
        then = Nest(nests.workload(body, self.work.target).arranged(axes), body)
        return Nest([self.block], storing, then)

    def _transposes(self) -> bool:
        columns = Axis.over(self.product.column)
        epilogue = self._finish(nodes.Variable(self.product.instruction.accumulator))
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
        blocks = self.blocks
        m = self.m
        n = self.problem.n
        (columns, k) = self._needed()
        whole_rows = index.at_most(self.problem.m, blocks.rows) or not m.is_whole
        assert blocks.cuts
        of_rows, of_columns = blocks.cuts
        down = Leaf("down", 1 if whole_rows else of_rows.count)
        across = Leaf("across", of_columns.count)
        pieces = [] if self.k.is_whole else [Axis.over(self.piece)]
        steps = [*pieces, *self.batch, Axis.over(down), Axis.over(across)]
        self.block = flattened_axes(steps, "block")
        self.rows = m if whole_rows else _part(m, of_rows, down)
        self.columns = _part(columns, of_columns, across)
        self.is_needed = () if columns.is_whole else (self.columns.span - 1,)
        most = index.maximum(ceildiv(self.problem.deepest, blocks.depth), 1)
        self.round = Leaf("round", 1 if blocks.depth == self.problem.deepest else derived(most))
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
        m, strip, tallest = self.m.high, self.blocks.strip, self.product.height
        heights = set(range(1, tallest + 1))
        if self.m.is_whole and isinstance(m, int):
            assert self.blocks.cuts
            heights = {height for height in heights if height <= m}
            parts = {m} if self.rows is self.m else self.blocks.cuts[0].sizes(m)
            if parts and isinstance(strip, int):
                strips = {size for part in parts for size in (min(strip, part), part % strip)}
                heights = {h for size in strips for h in _tile_heights(size, tallest)}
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
        has_several_rows = index.minimum(index.maximum(rows.span - 1, 0), 1)
        far = rhs.upcoming.offset - rhs.tile.offset
        near = self.product.work.target.costs.memory.prefetch_bytes // rhs.tile.buffer.element.bytes
        lead = index.select(has_several_rows, far, near)
        upcoming = Address(rhs.tile.buffer, rhs.tile.offset + lead)
        call = replace(call, tiles=1, rhs_step=0, upcoming=upcoming)
        streamed, tiles = streams.in_streams(call, tiles, self.problem.in_streams)
        return [*streamed, Loop(tiles, [*rhs.fill_tile, call])]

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

    def _end_of_direct(self, tiles: Axis) -> Size:
        """The whole tiles; but none if many rounds add to them, since neighbouring tasks would
        then pass the cache lines that they share to and fro."""
        few = self.work.target.costs.kernels.few_rounds
        is_direct = derived(index.clamp(few + 1 - self.round.count, 1)) if self.work.parallel else 1
        return index.select(is_direct, self.columns.high // self.product.width, tiles.low)

    def _may_overrun(self, strip: Axis, pitch: Size) -> nodes.Bounds:
        """If the sums are short, storing part of a tile through a mask takes longer than computing
        it. So where these bounds hold, it is stored whole and before the others: what runs over
        lands on the rows that follow, which this task is still to write."""
        n, product = self.problem.n, self.product
        is_long = index.at_most(self.work.target.costs.kernels.short_sum, self.problem.k)
        if is_long or pitch != n or self.one_strip or product.instruction.m > 1:
            return ()
        room = (self.rows.high - strip.high) * n - product.width
        return room, self.columns.span - n, 1 - self.round.count

    def _statements(self, finish: Callable[[Node], Body]) -> Body:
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
        epilogue = finish(total)
        corner = {rows.leaf: top, columns.leaf: self.tile.expr * width}
        work: Body = []
        unless_stored: nodes.Bounds = ()
        if not product.shifted and (plain := self._plain_store(epilogue, total)):
            store, distance = plain  # Whole tiles go straight to where they belong.
            has_room = n % width == 0 or scratch.pitches.get(store.buffer) == round_up(n, width)
            whole = tiles if has_room else replace(tiles, high=self._end_of_direct(tiles))
            start = Address(store.buffer, index.substitute(store.offset, corner))
            work = self._multiply(strip, whole, start, distance)
            tiles = replace(tiles, low=whole.high)
            columns = replace(columns, low=whole.high * width)
            if not has_room and (bounds := self._may_overrun(strip, distance)):
                work.insert(0, When(bounds, self._multiply(strip, tiles, start, distance)))
                unless_stored = (-1 - reduce(index.minimum, bounds),)
        if tiles.low != tiles.high:
            scratch.reserve(sums)
            start = Address(sums, index.substitute(place, corner))
            rest = self._multiply(strip, tiles, start, pitch)
            is_last = (self.round.expr + 1 - self.rounds.high, columns.span - 1)
            finishing = nests.nest([strip, columns], epilogue, self.work.target)
            # Two branches, since loads of the sums may be moved to just before their own.
            work += [When(unless_stored, rest)] if unless_stored else rest
            work.append(When((*unless_stored, *is_last), finishing))
        if product.shifted:
            extra = replace(rows, low=rows.low + blocks.rows, high=rows.low + blocks.rows + 1)
            start = Address(sums, index.substitute(place, corner | {rows.leaf: origin + held}))
            body += self._multiply(extra, tiles, start, pitch)
        strips = Axis(self.strip, 0, 1 if self.one_strip else ceildiv(rows.span, blocks.strip))
        rounds: Body = [Loop(self.rounds, [*body, Loop(strips, work)])]
        return [When(self.is_needed, rounds)] if self.is_needed else rounds


def _is_cut_along_k(product: Product) -> bool:
    """Where only the call knows whether that is needed, a version of the kernel does it."""
    work, stated = product.work, product.kernel.tasks
    if not work.parallel or not all(axis.is_whole and not axis.aliases for axis in work.axes):
        return False
    if stated:
        return stated == SUMS
    depth = index.product(leaf.count for leaf in product.summed)
    batch = index.product(axis.span for axis in product.batch)
    sizes = batch, product.rows.high, product.column.count, depth
    problem = MatrixProblem(*sizes, product.instruction, product.kernel.vectors)
    return not nodes.open_bounds(blocking.needs_pieces(problem, work.target))


def plan(product: Product) -> Plan | None:
    """A panel is computed and stored once for all rows."""
    if not product.fits_instruction:
        return None
    costs = product.work.target.costs.kernels
    cost = costs.gemm
    if not product.tiles:
        cost += costs.filling / (if_static(product.rows.leaf.count) or costs.typical_rows)
    tasks = SUMS if _is_cut_along_k(product) else BLOCKS if product.work.parallel else STAGE
    return Plan.on_matrix_kernel(cost, tasks, partial(_Gemm, product))
