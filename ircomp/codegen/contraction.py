"""Loops around the matrix kernel: blocks for the caches, panels for fused producers, and the
consumers, which run on a block of sums while it is still in cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ircomp.analysis import access
from ircomp.analysis.bodies import as_contraction
from ircomp.codegen import kernels, loops, nodes, operands
from ircomp.codegen.elements import Elements
from ircomp.codegen.kernels import KernelShape
from ircomp.codegen.loops import Axis
from ircomp.codegen.nodes import Address, Buffer, Load, Loop, Node, Statement, Store, When
from ircomp.codegen.reduction import Finish, added_to, converted
from ircomp.codegen.scratch import Scratch
from ircomp.codegen.unit import Unit
from ircomp.ir import I8, I64, Leaf, Size, index
from ircomp.ir.index import ceildiv, minimum, round_up
from ircomp.ops.movement import Unpack
from ircomp.ops.structured import generic_of
from ircomp.plan.blocking import Blocks, MatrixProblem, choose_blocks, derived
from ircomp.plan.schedule import Stage
from ircomp.targets.instructions import Instruction, select_instruction

_WIDEST_TILE = 6


@dataclass(frozen=True, slots=True)
class MatrixForm:
    """A contraction as the kernel sees it. ``right`` is the factor that varies along ``column``."""

    instruction: Instruction
    vectors: int
    column: Leaf
    summed: tuple[Leaf, ...]
    left: Node
    #: The right factor, with some of the summed variables replaced.
    right: Callable[[dict[Leaf, Size]], Node]
    initial: Node
    #: Whether the left bytes have 128 added or taken away, to have the sign that is wanted.
    shifted: bool
    divisor: Node | None


def matrix_form(stage: Stage, elements: Elements, unit: Unit) -> MatrixForm | None:
    """None unless the stage is a data-tiled contraction."""
    op, unpack, contraction = stage.op, stage.unpack, as_contraction(stage.op)
    if not contraction or not unpack or not isinstance(unpack.kind, Unpack):
        return None
    tiles = [
        (size, axis)
        for axis, size in unpack.kind.tiles(unpack.operands).items()
        if isinstance(size, int)
    ]
    width, axis = max(tiles, default=(0, -1))
    if axis not in stage.free:
        return None
    column, maps = stage.free[axis], generic_of(op).maps
    point = access.loops_at(op, op.result, stage.element(op.result).at)
    sides = sorted((0, 1), key=lambda side: column in index.leaves(*maps[side](point)))
    summed = access.leaves_of([point[loop] for loop in contraction.roles.k])
    types = [*(contraction.types[side] for side in sides), contraction.types[2]]
    unsigned = [contraction.unsigned[side] for side in sides]
    instruction = select_instruction(unit.target, types, unsigned)
    if (
        instruction
        and instruction.k > 1
        and (not summed or (summed[-1].extent or 0) % instruction.k != 0)
    ):
        instruction = (
            select_instruction(unit.target, [types[2]] * 3) if types[2].bits >= 32 else None
        )
    if not instruction or column in index.leaves(*maps[sides[0]](point)):
        return None
    vectors, rest = divmod(width, instruction.lanes(unit.target))
    if rest or not 1 <= vectors * instruction.m <= _WIDEST_TILE + 2:
        vectors = 1 if rest else max(1, 2 // instruction.m)
    vectors = 1 if unit.few_columns else vectors
    operand = instruction.operand

    def factor(position: int, replaced: dict[Leaf, Size]) -> Node:
        side = sides[position]
        at = tuple(index.substitute(size, replaced) for size in maps[side](point))
        return converted(elements.at(op.operands[side], at), operand, unsigned[position])

    left = factor(0, {})
    shifted = (
        operand is I8
        and unsigned[0] != instruction.unsigned[0]
        and not (unsigned[0] and types[0].bits < 8)
    )
    if shifted:
        left = nodes.apply("arith.xori", left, nodes.number(I8, -128))
    divisor = None
    if isinstance(left, nodes.Apply) and left.kind.op == "arith.divf":
        # A softmax's division is done once for each sum, so that its numerators are read in place.
        top, bottom = left.operands
        if (
            isinstance(top, Load)
            and not top.buffer.value
            and nodes.dependencies(bottom).isdisjoint(summed)
        ):
            counts = [(leaf.extent or 0) - 1 for leaf in summed]
            left, divisor = top, nodes.guarded(counts, bottom, nodes.number(operand, 1))
    initial, right = elements.at(op.operands[2], maps[2](point)), partial(factor, 1)
    return MatrixForm(
        instruction, vectors, column, tuple(summed), left, right, initial, shifted, divisor
    )


class MatrixLoops:
    """``axes`` are the stage's parallel loops. At most one of them covers only part of its range."""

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
        self.m = tiled[0] if tiled else loops.flattened([axis.leaf for axis in free])
        self.batch = [axis for axis in others if axis not in (tiled or free)]
        self.k = loops.flattened(form.summed)
        segmented = self.rows and self.rows.segments
        self.problem = MatrixProblem(
            index.product(axis.high - axis.low for axis in self.batch),
            scratch.rows if tiled else self.m.high, column.extent or 0, self.k.high,
            self.height, self.width, instruction.lanes(unit.target), instruction.operand.bytes,
            self.rows.run if self.rows and segmented else 8,
            not self.rows, not self.tiles, not operands.lies_in_rows(self.right, column, form.summed), parallel,
        )  # fmt: skip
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
                heights = {h for size in strips for h in kernels.tile_heights(size, self.height)}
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
        return Loop(block, 0, block.extent or 0, body, aliases)


class _Block:
    """The statements for some rows and columns of the result."""

    def __init__(self, owner: MatrixLoops, rows: Axis, columns: Axis, block: Leaf) -> None:
        self.owner, self.rows, self.columns, self.form = owner, rows, columns, owner.form
        self.blocks: Blocks = owner.blocks
        self.target, self.scratch, self.width = owner.target, owner.scratch, owner.width
        k, depth = owner.k.high, self.blocks.depth
        self.rounds = 1 if depth == k else derived(index.maximum(ceildiv(k, depth), 1))
        self.round = Leaf("round", self.rounds)
        first = 0 if self.rounds == 1 else self.round.expr * depth
        self.depth = replace(
            owner.k, low=first, high=k if self.rounds == 1 else minimum(first + depth, k)
        )
        self.strip = Leaf("strip", derived(ceildiv(self.blocks.rows, self.blocks.strip)))
        self.pins = (block, self.round, self.strip)
        self.stride = self.blocks.rows + self.form.shifted
        self.pitch, self.function = self.blocks.columns + 16, owner.strip_function()
        self.tile = Leaf("tile", ceildiv(owner.problem.n, self.width))

    def _left(self) -> tuple[list[Statement], Buffer, Size, Size]:
        """Statements that fill the table of rows; the table; its segments and their length."""
        found, rows, depth, operand = (
            self.owner.rows,
            self.rows,
            self.depth,
            self.form.instruction.operand,
        )
        row, count = rows.leaf.expr - rows.low, depth.high - depth.low
        if found is None:
            # Rows that are a power of two apart would compete for one cache set.
            pitch = round_up(self.blocks.depth, 16) + 16
            panel, table = (
                self.scratch.take(operand, self.stride * pitch),
                self._table(self.stride),
            )
            place = depth.leaf.expr - depth.low
            fill = loops.nest(
                [rows, depth], [Store(panel, row * pitch + place, self.form.left)], self.target
            )
            entry = Leaf("entry", self.stride)
            fill.append(
                Axis.over(entry).around(
                    [
                        nodes.StoreAddress(
                            Address(table, entry.expr), Address(panel, entry.expr * pitch)
                        )
                    ]
                )
            )
            if self.form.shifted:
                fill += self._filled(panel, self.blocks.rows * pitch, count, -128)
            return fill, table, 1, count
        load, fill, segments, run = found.load, [], loops.flattened(found.segments), count
        start = load.offset + depth.low
        if found.segments:
            run, start = found.run, load.offset
            segments = replace(
                segments,
                low=depth.low // run,
                high=derived(depth.high // run) if self.rounds == 1 else depth.high // run,
            )
        table = self._table(self.stride * (self.blocks.depth // run if found.segments else 1))
        zeros = (
            self.scratch.take(operand, found.run if found.segments else self.blocks.depth)
            if load.guard
            else None
        )
        if zeros:
            fill += self._filled(zeros, 0, run, 0)
        entry = Address(table, (segments.leaf.expr - segments.low) * self.stride + row)
        point = nodes.StoreAddress(
            entry, Address(load.buffer, start), load.guard, zeros and Address(zeros, 0)
        )
        return (
            [*fill, *loops.wrap([rows, segments], [point])],
            table,
            segments.high - segments.low,
            run,
        )

    def _table(self, entries: Size) -> Buffer:
        """The kernel looks one tile of rows past the end, for something to prefetch."""
        return self.scratch.take(I64, entries + self.owner.height)

    def _filled(self, buffer: Buffer, start: Size, count: Size, value: int) -> list[Statement]:
        place = Leaf("place", buffer.size)
        store = Store(buffer, start + place.expr, nodes.number(buffer.element, value))
        return loops.nest([Axis(place, 0, count)], [store], self.target)

    def _right(self, per_tile: bool) -> tuple[list[Statement], Address, Size]:
        """Statements that fill the panel, where the current tile is, and how far on the next is."""
        found, depth, width, tile = self.owner.tiles, self.depth, self.width, self.tile.expr
        if found:
            here, after = (
                index.substitute(found.load.offset, {found.tile: t}) for t in (tile, tile + 1)
            )
            return [], Address(found.load.buffer, here + depth.low * width), after - here
        instruction, column = self.form.instruction, self.columns.leaf.expr
        k, word = instruction.k, operands.word_type(instruction)
        size = (self.blocks.depth // k + 1) * width  # The extra step staggers the cache sets.
        first = tile if per_tile else self.columns.low // width
        panel = self.scratch.take(word, size * (1 if per_tile else self.blocks.columns // width))
        step = Leaf("step", self.owner.k.high // k)
        steps = Axis(step, depth.low // k, depth.high // k)

        def element(offset: int) -> Node:
            position = {depth.leaf: step.expr * k + offset}
            return self.form.right(
                position | {x: index.substitute(e, position) for x, e in depth.aliases.items()}
            )

        value = operands.joined([element(offset) for offset in range(k)], word)
        place = (column // width - first) * size + (step.expr - steps.low) * width + column % width
        store, lanes = Store(panel, place, value), instruction.lanes(self.target)
        columns = (
            Axis(self.columns.leaf, tile * width, minimum(tile * width + width, self.columns.high))
            if per_tile
            else self.columns
        )
        columns = replace(columns, lanes=width & -width, tail_lanes=lanes)
        loads = [node for node in nodes.walk(value) if isinstance(node, Load)]
        if (
            any(load.buffer.bits for load in loads)
            and steps.low % 8 == 0
            and (step.extent or 0) % 8 == 0
        ):
            steps = replace(steps, unroll=8, high=steps.high // 8 * 8)
        along_rows = not self.owner.problem.rhs_is_packed
        early = nodes.prefetches(value, columns.leaf, {step: step.expr + 2}) if along_rows else []
        fill = loops.wrap([steps, columns] if along_rows else [columns, steps], [*early, store])
        n = self.owner.problem.n
        if n % width != 0:  # Stale bytes beyond the last column could be slow denormals.
            clear = self._filled(
                panel, (n // width - first) * size, (steps.high - steps.low) * width, 0
            )
            fill.insert(0, When((columns.high - n, n % width - 1), clear))
        return fill, Address(panel, (tile - first) * size), 0 if per_tile else size * k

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
        table = Address(self.table, rows.low - self.rows.low)
        streams = self.blocks.strip == self.blocks.rows
        ahead = Address(self.b.buffer, self.b.offset + self.b_step * streams)
        arguments = [
            table,
            self.stride,
            self.segments,
            self.run,
            self.b,
            c,
            pitch,
            self.round.expr,
            ahead,
        ]
        count = 1 if streams else tiles.high - tiles.low
        call = nodes.Invoke(
            self.function, [*arguments, rows.high - rows.low, count, self.b_step * (not streams)]
        )
        if streams:
            return [tiles.around([*self.fill_tile, call])]
        return [When((count - 1,), [replace(tiles, high=tiles.low + 1).around([call])])]

    def statements(self, finish: Finish) -> list[Statement]:
        blocks, rows, columns, width = self.blocks, self.rows, self.columns, self.width
        one_strip, n = blocks.strip == blocks.rows, self.owner.problem.n
        per_tile = one_strip and not self.form.shifted
        body, self.table, self.segments, self.run = self._left()
        fill_right, self.b, self.b_step = self._right(per_tile)
        self.fill_tile = fill_right if per_tile else []
        body += [] if per_tile else fill_right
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
            work.append(When(last, loops.nest([strip, columns], after, self.target)))
        if (
            self.form.shifted
        ):  # One more row holds the shift alone, and gives what it adds to each sum.
            extra = replace(rows, low=rows.low + blocks.rows, high=rows.low + blocks.rows + 1)
            c = Address(sums, index.substitute(place, corner | {rows.leaf: origin + held}))
            body += self._multiply(extra, tiles, c, self.pitch)
        count = 1 if one_strip else ceildiv(rows.high - rows.low, blocks.strip)
        return [Axis.over(self.round).around([*body, Loop(self.strip, 0, count, work)])]
