"""The matrix kernel for factors with a scale for each group along K.

Weights are decoded in registers, as their ``Decoding`` says. Each group is summed in integers, and
then added to floats with the scales of its row and its column.
"""

from __future__ import annotations

import itertools

from ircomp.analysis.access import as_int
from ircomp.backend.emit.matrix_kernel import ARGS, Tile, apply_instruction, pinned
from ircomp.backend.llvm.code import Code, Operand, i64, literal, memory_type
from ircomp.backend.llvm.floats import widen
from ircomp.backend.llvm.lanes import Lanes
from ircomp.backend.llvm.lookups import shuffled_bytes, signed_entries
from ircomp.host import CACHE_LINE
from ircomp.ir import F32
from ircomp.loops.scaled_shape import ScaledShape
from ircomp.loops.strategies.streams import STREAM_LEAD, STREAMING_ROWS
from ircomp.plan.bit_planes import NIBBLE, SPLIT_WIDTHS, places


def _with_signs(code: Code, x: Operand, signs: Operand) -> Operand:
    """``x``, negated where ``signs`` is negative. Where that is zero, it may be anything."""
    if code.target.vector_bytes == 32:
        return code.call("i8", 32, "llvm.x86.avx2.psign.b", x, signs)
    value = Lanes(code, x)
    return value.where(Lanes(code, signs).op("icmp slt", 0), value.like(0) - value).operand


class ScaledTile(Tile):
    """The registers hold one group's integer sums. The float sums stay in memory."""

    shape: ScaledShape

    def __init__(self, code: Code, shape: ScaledShape, height: int) -> None:
        super().__init__(code, shape, height)
        self.decoding = shape.decoding
        self.width = shape.vectors * self.lanes
        halves = shape.instruction.in_halves if self.decoding.short_steps else None
        self.multiply_add, self.widen = halves or ("", "")
        #: Whether it goes from tile to tile after each group, so that each is a stream.
        self.takes_turns = height <= STREAMING_ROWS
        #: The current tile's entries in the table, and the levels that they point to.
        self.entries: list[Operand] = []
        self.rows: list[Operand] = []

    # Weights

    def in_each_field(self, mask: int) -> int:
        """A word with ``mask`` in each of the instruction's operands."""
        return sum(mask << bit for bit in range(0, 32, self.instruction.operand.bits))

    def fields(self, group: Operand, word: int, phase: int) -> Lanes:
        """One of the levels in each operand's part of some words of a group."""

        def words_at(number: int) -> Lanes:
            return Lanes(code, code.load("i32", self.lanes, code.offset(group, "i32", number)))

        code, bits = self.code, self.shape.stored.bits
        if bits not in SPLIT_WIDTHS:
            return words_at(word) >> phase * bits & self.in_each_field(2**bits - 1)
        per_word = 32 // NIBBLE
        low, high, shift = map(as_int, places(word * per_word, bits))
        lows = words_at(low // per_word) >> phase * NIBBLE & self.in_each_field(2**NIBBLE - 1)
        highs = words_at(high // per_word)
        down = (phase - 1) * NIBBLE + shift
        highs = highs >> down if down >= 0 else highs << -down
        return lows | highs & self.in_each_field(2**bits - 2**NIBBLE)

    def weights(self, group: Operand, step: int, vector: int, phase: int) -> Operand:
        """A narrow weight is loaded for each phase, which saves registers."""
        code = self.code
        decoding = self.decoding
        count = self.lanes * self.instruction.k
        number = step * self.shape.vectors + vector
        if self.shape.stored.bits == 8:
            levels = self.rhs(code.offset(group, "i8", number * count), count)
        else:
            words = self.fields(group, number * self.lanes, phase).operand
            levels = code.cast("bitcast", pinned(code, words), self.operand, count)
        if decoding.table and self.operand == "i8":
            return shuffled_bytes(code, decoding.table, levels)
        if decoding.table:
            return signed_entries(decoding.table, Lanes(code, levels)).operand
        return code.binary("xor", levels, decoding.flipped) if decoding.flipped else levels

    # Sums

    def add_products(
        self, sums: list[Operand], lhs: Operand, vectors: list[Operand], first: int
    ) -> None:
        """One instruction for each of a row's sums, which are in registers from ``first`` down."""
        code, instruction = self.code, self.instruction
        magnitudes = None
        if self.decoding.moves_signs:
            magnitudes = code.intrinsic("abs", lhs, literal("i1", 0))
        for n, rhs in enumerate(vectors):
            lhs = pinned(code, lhs) if instruction.temporaries else lhs
            factors = (_with_signs(code, rhs, lhs), magnitudes) if magnitudes else (lhs, rhs)
            total = apply_instruction(code, instruction, sums[n], *factors, self.multiply_add)
            sums[n] = pinned(code, total, first - n)

    def run(
        self, b: Operand, position: Operand, steps: list[tuple[int, int]]
    ) -> list[list[Operand]]:
        """The integer sums of some steps and phases of a group, whose place in each phase of the
        LHS is ``position``."""
        code = self.code
        shape = self.shape
        k = self.instruction.k
        rows = self.rows
        totals = [[Operand(self.sum, "zeroinitializer", self.lanes)] * shape.vectors for _ in rows]
        phase_length = code.binary("mul", ARGS.segments, shape.group // shape.phases)
        for step, phase in steps:
            if phase:  # LLVM would otherwise keep the words of the phase before.
                b = code.emit("ptr", 1, f'call ptr asm sideeffect "", "=r,0"({b})')
            vectors = [self.weights(b, step, vector, phase) for vector in range(shape.vectors)]
            at = code.binary("add", position, code.binary("mul", phase_length, phase))
            for number, (row, sums) in enumerate(zip(rows, totals)):
                pointer = code.offset(code.offset(row, self.operand, at), self.operand, step * k)
                first = code.target.registers - 1 - number * shape.vectors
                self.add_products(sums, self.lhs([pointer], self.lanes * k), vectors, first)
        return totals

    def widened(self, total: Operand) -> Operand:
        if not self.widen:
            return total
        return apply_instruction(self.code, self.instruction, total, total, total, self.widen)

    def column_scales(self, group: Operand) -> list[Operand]:
        """The vectors of a group's scales, and then those of its factors for the rows' offsets."""
        code = self.code
        type = self.shape.stored_scales or F32
        scalar = memory_type(type)
        count = self.shape.vectors * (1 + self.shape.zero_points)
        start = code.offset(ARGS.scales, scalar, code.binary("mul", group, count * self.lanes))
        if self.shape.stored_scales:
            for line in range(0, self.width * type.bytes, CACHE_LINE):
                code.prefetch(code.offset(start, "i8", STREAM_LEAD // 2 + line), level=1)
        places = (code.offset(start, scalar, n * self.lanes) for n in range(count))
        return [widen(Lanes(code, code.load(scalar, self.lanes, x)), type).operand for x in places]

    def add_scaled(
        self, row: int, sums: list[Operand], of_row: Operand, columns: list[Operand]
    ) -> None:
        code = self.code
        shape = self.shape
        lanes = self.lanes
        scale = code.splat(code.load("float", 1, of_row), lanes)
        offset = None
        if shape.offsets:
            place = code.offset(of_row, "float", ARGS.segments)
            offset = code.splat(code.load("float", 1, place), lanes)
        for n, total in enumerate(sums):
            part = code.cast("sitofp", total, "float")
            place = self.sums_at(row, n)
            if offset and not shape.zero_points:
                part = code.intrinsic("fmuladd", part, scale, offset)
            else:
                part = code.binary("fmul", part, scale)
            result = code.load("float", lanes, place)
            if offset and shape.zero_points:
                result = code.intrinsic("fmuladd", offset, columns[shape.vectors + n], result)
            result = code.intrinsic("fmuladd", part, columns[n], result)
            code.store(pinned(code, result), place)

    def group(self, tile: Operand, group: Operand) -> None:
        code, shape = self.code, self.shape
        size = shape.group * self.width * shape.stored.bits // 8
        b = code.offset(ARGS.rhs, "i8", code.binary("mul", group, size))
        scales = group
        if self.takes_turns:
            b = code.offset(b, "i8", code.binary("mul", tile, ARGS.rhs_step))
            for line in range(0, size, CACHE_LINE):
                code.prefetch(code.offset(b, "i8", STREAM_LEAD + line), level=1)
            apart = code.binary("udiv", ARGS.rhs_step, size)  # In groups.
            if not shape.stored_scales:
                apart = code.intrinsic("umin", apart, ARGS.segments)
            scales = code.binary("add", code.binary("mul", tile, apart), group)
        else:
            self.prefetch(size)
        position = code.binary("mul", group, shape.group // shape.phases)
        count = shape.group // shape.phases // self.instruction.k
        steps = list(itertools.product(range(count), range(shape.phases)))
        length = self.decoding.short_steps or len(steps)
        runs = [self.run(b, position, steps[n:][:length]) for n in range(0, len(steps), length)]
        columns = self.column_scales(scales)
        for row, entry in enumerate(self.entries):
            sums = list(map(self.widened, runs[0][row]))
            for run in runs[1:]:
                sums = [code.binary("add", x, self.widened(y)) for x, y in zip(sums, run[row])]
            start = code.load("ptr", 1, code.offset(entry, "ptr", ARGS.table_pitch))
            of_row = code.offset(start, "float", group)
            self.add_scaled(row, sums, of_row, columns)

    def enter(self, tile: Operand) -> None:
        code = self.code
        table = code.offset(ARGS.table, "ptr", code.binary("mul", tile, ARGS.table_step))
        self.sums = code.offset(ARGS.sums, "float", code.binary("mul", tile, ARGS.sums_step))
        self.entries = [code.offset(table, "ptr", row) for row in range(self.height)]
        self.rows = [code.load("ptr", 1, entry) for entry in self.entries]

    def emit(self) -> None:
        code = self.code
        code.store(ARGS.upcoming, self.next)
        with code.loop(i64(0), ARGS.tiles) as tile:
            self.enter(tile)
            for place in itertools.product(range(self.height), range(self.shape.vectors)):
                code.store(literal("float", 0, self.lanes), self.sums_at(*place))
            if not self.takes_turns:
                with code.loop(i64(0), ARGS.segments) as group:
                    self.group(tile, group)
        if self.takes_turns:
            with code.loop(i64(0), ARGS.segments) as group, code.loop(i64(0), ARGS.tiles) as tile:
                self.enter(tile)
                self.group(tile, group)
        code.line(f"ret {code.load('ptr', 1, self.next)}")
