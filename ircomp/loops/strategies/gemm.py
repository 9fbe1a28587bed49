"""Loops around the matrix kernel: blocks for the caches, panels for fused producers, and the
consumers, which run on a block of sums while it is still in cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ircomp.analysis import access
from ircomp.backend.emit import matrix_kernel
from ircomp.backend.emit.matrix_kernel import KernelShape
from ircomp.backend.emit.unit import Unit
from ircomp.ir import Leaf, Size, index
from ircomp.ir.index import ceildiv, minimum, round_up
from ircomp.loops import nests, nodes
from ircomp.loops.nests import Axis
from ircomp.loops.nodes import Address, Buffer, Load, Loop, Node, Statement, Store, When
from ircomp.loops.reduction import Finish, added_to, converted
from ircomp.loops.scratch import Scratch
from ircomp.loops.strategies import operands
from ircomp.loops.strategies.matrix_form import MatrixForm
from ircomp.loops.strategies.panels import Panels
from ircomp.plan.blocking import MatrixProblem, choose_blocks, derived


class MatrixLoops:
    """``axes`` are the stage's parallel loops. At most one covers only part of its range."""

    def __init__(
        self, form: MatrixForm, axes: Sequence[Axis], unit: Unit, scratch: Scratch, parallel: bool
    ) -> None:
        self.form, self.unit, self.scratch, self.target = form, unit, scratch, unit.target
        instruction, column = form.instruction, form.column
        self.width = form.vectors * instruction.lanes(unit.target)
        self.height = instruction.rows(form.vectors, unit.target)
        self.right = form.right({})
        self.tiles = operands.tiles_in_memory(
            self.right, column, form.summed, self.width, instruction
        )
        self.rows = operands.rows_in_memory(form.left, form.summed, instruction)
        # A loop that the right factor ignores is more rows, even if the op calls it a batch.
        others = [axis for axis in axes if axis.leaf is not column]
        free = [axis for axis in others if axis.leaf not in nodes.dependencies(self.right)]
        tiled = [axis for axis in free if not axis.is_whole]
        self.m = tiled[0] if tiled else nests.flattened([axis.leaf for axis in free])
        self.batch = [axis for axis in others if axis not in (tiled or free)]
        self.k = nests.flattened(form.summed)
        segmented = self.rows and self.rows.segments
        self.problem = MatrixProblem(
            batch=index.product(axis.high - axis.low for axis in self.batch),
            m=scratch.rows if tiled else self.m.high,
            n=column.count,
            k=self.k.high,
            mr=self.height,
            nr=self.width,
            lanes=instruction.lanes(unit.target),
            element_bytes=instruction.operand.bytes,
            depth_unit=self.rows.run if self.rows and segmented else 8,
            fills_lhs=not self.rows,
            fills_rhs=not self.tiles,
            rhs_is_packed=not operands.lies_in_rows(self.right, column, form.summed),
            parallel=parallel,
        )
        self.blocks = choose_blocks(self.problem, unit.target)
        if tiled:
            self.blocks = replace(self.blocks, rows=scratch.rows, strip=scratch.rows)

    @property
    def worth_it(self) -> bool:
        """With one row, a computed right factor is used once, and so belongs in registers."""
        return bool(self.tiles) or self.problem.m != 1

    def strip_function(self) -> str:
        tiles, blocks, m = self.tiles, self.blocks, self.problem.m
        stored = tiles.load.type if tiles else self.form.instruction.operand
        shape = KernelShape(
            self.form.instruction, self.form.vectors, stored, tiles.extension if tiles else ""
        )
        heights = set(range(1, self.height + 1))
        if self.m.is_whole and isinstance(m, int):
            heights &= set(range(m + 1))
            if isinstance(blocks.rows, int) and isinstance(blocks.strip, int):
                parts = {min(blocks.rows, m), m % blocks.rows}
                strips = {
                    size
                    for part in parts
                    for size in (min(blocks.strip, part), part % blocks.strip)
                }
                heights = {
                    h for size in strips for h in matrix_kernel.tile_heights(size, self.height)
                }
        return self.unit.strip(shape, heights | ({1} if self.form.shifted else set()))

    def lower(self, finish: Finish) -> Loop:
        """One loop, whose steps are independent blocks of the result."""
        blocks, n, m = self.blocks, self.problem.n, self.m
        whole_rows = blocks.rows == self.problem.m or not m.is_whole
        counts = [
            1 if whole_rows else derived(ceildiv(m.high, blocks.rows)),
            derived(ceildiv(n, blocks.columns)),
        ]
        shape = [*(axis.high - axis.low for axis in self.batch), *counts]
        block = Leaf("block", index.product(shape))
        digits = index.delinearize(block.expr, shape)
        row_block, column_block = (Leaf("part", count) for count in counts)
        aliases = {axis.leaf: axis.low + digit for axis, digit in zip(self.batch, digits)}
        aliases |= {row_block: digits[-2], column_block: digits[-1]}
        top = m.low + (0 if whole_rows else row_block.expr * blocks.rows)
        left = column_block.expr * blocks.columns if counts[1] != 1 else 0
        rows = replace(
            m, low=top, high=m.high if whole_rows else minimum(top + blocks.rows, m.high)
        )
        columns = Axis(self.form.column, left, minimum(left + blocks.columns, n))
        body = _Block(self, rows, columns, block).statements(finish)
        return Loop(block, 0, block.count, body, aliases)


class _Block(Panels):
    """The statements for some rows and columns of the result."""

    def __init__(self, owner: MatrixLoops, rows: Axis, columns: Axis, block: Leaf) -> None:
        super().__init__(owner, rows, columns)
        self.strip = Leaf("strip", derived(ceildiv(self.blocks.rows, self.blocks.strip)))
        self.pins = (block, self.round, self.strip)
        self.pitch, self.function = self.blocks.columns + 16, owner.strip_function()
        self.left = self.left_table()
        self.right = self.right_tiles(per_tile=self.one_strip and not self.form.shifted)

    def _sums(self, top: Size) -> tuple[Buffer, Size, Size]:
        """Scratch memory for the sums; the row that it starts at; and how many rows it holds."""
        blocks = self.blocks
        origin, held = (top, blocks.strip) if self.rounds == 1 else (self.rows.low, blocks.rows)
        count = (held + self.form.shifted) * self.pitch
        return (
            self.scratch.take(self.form.instruction.accumulator, count, self.pins, False),
            origin,
            held,
        )

    def _finished(self, total: Node, sums: Buffer, shift_row: Size) -> Node:
        form = self.form
        if form.shifted:
            place = shift_row * self.pitch + self.columns.leaf.expr - self.columns.low
            total = nodes.apply("arith.subi", total, Load(total.type, sums, place))
        if form.divisor:
            total = nodes.apply("arith.divf", total, form.divisor)
        if isinstance(form.initial, nodes.Const) and form.initial.is_zero:
            return converted(total, form.initial.type)
        return added_to(
            form.initial, total, "arith.addf" if total.type.kind == "float" else "arith.addi"
        )

    def _plain_store(self, after: Sequence[Statement], total: Node) -> tuple[Store, Size] | None:
        """If the sums are only stored, in rows: that store, and the distance of its rows."""
        store = after[0] if len(after) == 1 else None
        if not isinstance(store, Store) or store.value is not total or store.guard:
            return None
        offset = index.substitute(store.offset, self.rows.aliases)
        pitch = index.stride_of(offset, self.rows.leaf)
        if (
            pitch is None
            or access.loop_variables(pitch)
            or index.stride_of(offset, self.columns.leaf) != 1
        ):
            return None
        return replace(store, offset=offset), pitch

    def _multiply(self, rows: Axis, tiles: Axis, c: Address, pitch: Size) -> list[Statement]:
        """Some tiles of some rows. ``c`` is where the current tile goes."""
        left, right, height = self.left, self.right, rows.high - rows.low
        table = Address(left.table, rows.low - self.rows.low)
        shared: list[Address | Size] = [table, self.stride, left.segments, left.run]
        shared += [right.tile, c, pitch, self.round.expr]
        if self.one_strip:
            following = Address(right.tile.buffer, right.tile.offset + right.step)
            call = nodes.Invoke(self.function, [*shared, following, height, 1, 0])
            return [tiles.around([*right.fill_tile, call])]
        count = tiles.high - tiles.low
        call = nodes.Invoke(self.function, [*shared, right.tile, height, count, right.step])
        return [When((count - 1,), [replace(tiles, high=tiles.low + 1).around([call])])]

    def statements(self, finish: Finish) -> list[Statement]:
        blocks, rows, columns, width = self.blocks, self.rows, self.columns, self.width
        one_strip, n = self.one_strip, self.owner.problem.n
        body = [*self.left.fill, *self.right.fill_block]
        top = rows.low if one_strip else rows.low + self.strip.expr * blocks.strip
        strip = (
            rows
            if one_strip
            else replace(rows, low=top, high=minimum(top + blocks.strip, rows.high))
        )
        tiles = Axis(self.tile, columns.low // width, ceildiv(columns.high, width))

        sums, origin, held = self._sums(top)
        place = (rows.leaf.expr - origin) * self.pitch + columns.leaf.expr - columns.low
        total = Load(sums.element, sums, place)
        after = finish([self._finished(total, sums, held)])
        corner = {rows.leaf: top, columns.leaf: self.tile.expr * width}
        work: list[Statement] = []
        if plain := self._plain_store(after, total):
            # Whole tiles go straight to where they belong.
            store, pitch = plain
            has_room = n % width == 0 or self.scratch.pitches.get(store.buffer) == round_up(
                n, width
            )
            whole = tiles if has_room else replace(tiles, high=columns.high // width)
            c = Address(store.buffer, index.substitute(store.offset, corner))
            work = self._multiply(strip, whole, c, pitch)
            tiles, columns = (
                replace(tiles, low=whole.high),
                replace(columns, low=whole.high * width),
            )
        if tiles.low != tiles.high:
            self.scratch.reserve(sums)
            work += self._multiply(
                strip, tiles, Address(sums, index.substitute(place, corner)), self.pitch
            )
            last = (self.round.expr + 1 - self.rounds, columns.high - columns.low - 1)
            work.append(When(last, nests.nest([strip, columns], after, self.target)))
        if (
            self.form.shifted
        ):  # One more row holds the shift alone, and gives what it adds to each sum.
            extra = replace(rows, low=rows.low + blocks.rows, high=rows.low + blocks.rows + 1)
            c = Address(sums, index.substitute(place, corner | {rows.leaf: origin + held}))
            body += self._multiply(extra, tiles, c, self.pitch)
        count = 1 if one_strip else ceildiv(rows.high - rows.low, blocks.strip)
        return [Axis.over(self.round).around([*body, Loop(self.strip, 0, count, work)])]
