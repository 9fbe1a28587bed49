"""The one generator of matrix kernels. It reads an instruction's record and a tile's shape.

A kernel multiplies some rows of the LHS by one packed tile of columns of the RHS. It
finds the rows through a table of pointers, one for each row and each contiguous *segment* of K.
So it reads plain matrices, panels, and the windows of a convolution alike, with no copy.
"""

from __future__ import annotations

import itertools
import re
from types import SimpleNamespace

from ircomp.backend.llvm.code import (
    Code,
    Operand,
    i64,
    literal,
    memory_type,
    vector_type,
)
from ircomp.backend.llvm.scalars import emit_scalar
from ircomp.host import CACHE_LINE
from ircomp.ir import BF16, F16, ScalarType
from ircomp.loops.nodes import MULTIPLY_PARAMETERS, TileShape
from ircomp.loops.strategies.operands import word_type
from ircomp.ops.scalar import Scalar
from ircomp.targets.instructions import WASM_ROWS_AT_ONCE, Instruction

#: Steps along K in one round of the inner loop.
UNROLL = 4
#: The multiply-adds that a core has under way: two a cycle, of four cycles each.
_SUMS_IN_FLIGHT = 8
#: A tile of up to so many rows does too little arithmetic to hide the reading of its RHS.
_STREAMING_ROWS = 3
_X86_NAMES = {16: "xmm", 32: "ymm", 64: "zmm"}
#: ``Multiply`` says what the parameters of a strip are.
STRIP_PARAMETERS = ", ".join(f"{type} %{name}" for name, type in MULTIPLY_PARAMETERS.items())
#: A tile function does ``tiles`` tiles, each these steps on, and prefetches ``pace`` bytes a round.
_TILE_PARAMETERS = MULTIPLY_PARAMETERS | dict.fromkeys(("sums_step", "table_step", "pace"), "i64")
TILE_PARAMETERS = ", ".join(f"{type} %{name}" for name, type in _TILE_PARAMETERS.items())
#: The parameters as operands, by name.
ARGS = SimpleNamespace(
    **{name: Operand(type, f"%{name}") for name, type in _TILE_PARAMETERS.items()}
)


def _native(type: ScalarType) -> str:
    return "half" if type is F16 else "bfloat" if type is BF16 else memory_type(type)


def apply_instruction(
    code: Code, instruction: Instruction, c: Operand, a: Operand, b: Operand, llvm: str = ""
) -> Operand:
    """``llvm`` is another of the instruction's forms than the usual one."""
    result = c._replace(ref=f"%{code.fresh()}")
    text = (llvm or instruction.llvm).format(
        r=result.ref, a=a.ref, b=b.ref, c=c.ref, B=b.type, C=c.type,
        n=c.lanes, w=c.lanes * instruction.accumulator.bits,
    )  # fmt: skip
    for type, name, arguments in re.findall(r"call (<.*?>) @([\w.]+)\((.*)\)", text):
        parameters = ", ".join(re.findall("<.*?>", arguments))
        code.declarations[name] = f"declare {type} @{name}({parameters})"
    code.line(text)
    return result


def pinned(code: Code, value: Operand, number: int | None = None) -> Operand:
    """The same vector, in register ``number`` or any, at an empty assembly statement that LLVM
    moves nothing across. Left alone, it reorders a tile's loads and multiplies until they spill."""
    target = code.target
    if target.arch == "wasm32":
        return value  # The engine orders the instructions anew.
    if target.vector_bytes == 64 and "avx512f" not in target.features:
        return value  # Tests split such vectors over several registers.
    kind, name = ("w", "v") if target.arch == "aarch64" else ("v", _X86_NAMES[target.vector_bytes])
    register = kind if number is None or number < 0 else f"{{{name}{number}}}"
    statement = f'call {value.type} asm sideeffect "", "={register},0"({value})'
    return code.emit(value.scalar, value.lanes, statement)


class Tile:
    """A function that keeps ``height`` rows of accumulators in registers along K."""

    def __init__(self, code: Code, shape: TileShape, height: int) -> None:
        self.code = code
        self.shape = shape
        self.height = height
        self.instruction = instruction = shape.instruction
        self.lanes = instruction.lanes(code.target)
        self.operand, self.sum = _native(instruction.operand), _native(instruction.accumulator)
        #: Holds what one step takes from a row.
        self.word = memory_type(word_type(instruction)) if instruction.k > 1 else self.operand
        groups, width = range(-(-height // instruction.m)), range(shape.vectors * instruction.m)
        self.accumulators = [[code.local(self.sum, self.lanes) for _ in width] for _ in groups]
        #: Sets of accumulators that the steps along K take turns at.
        self.chains = [self.accumulators]
        for _ in range(self._chain_count(len(groups) * len(width)) - 1):
            self.chains.append([[code.local(self.sum, self.lanes) for _ in width] for _ in groups])
        #: Where to prefetch next, and where the current tile's sums go.
        self.next = code.local("ptr")
        self.sums = ARGS.sums
        self.stored = memory_type(shape.stored)
        self.step = shape.vectors * self.lanes * instruction.k

    def _chain_count(self, accumulators: int) -> int:
        """With few accumulators, each float multiply-add would wait for the one before."""
        if self.instruction.accumulator.kind != "float" or self.instruction.temporaries:
            return 1
        return min(UNROLL, max(1, _SUMS_IN_FLIGHT // accumulators))

    def rows_of(self, group: int) -> list[int]:
        """A group that the tile ends in repeats the last row."""
        m = self.instruction.m
        return [min(group * m + row, self.height - 1) for row in range(m)]

    def sums_at(self, row: int, vector: int) -> Operand:
        start = self.code.offset(self.sums, self.sum, self.code.binary("mul", ARGS.sums_pitch, row))
        return self.code.offset(start, self.sum, vector * self.lanes)

    def transposed(self, parts: list[Operand]) -> list[Operand]:
        """Two rows, from the two tiles of two rows each that cover them."""
        if len(parts) == 1:
            return parts
        half = self.lanes // 2
        firsts = (range(n, n + half) for n in (0, half))
        orders = ([*first, *(self.lanes + lane for lane in first)] for first in firsts)
        return [self.code.shuffle(parts[0], parts[1], order) for order in orders]

    def start(self) -> None:
        """Earlier sums are fetched now and added at the end, so that nothing waits for them."""
        code = self.code
        for slot in (slot for chain in self.chains for slots in chain for slot in slots):
            code.store(Operand(self.sum, "zeroinitializer", self.lanes), slot)
        vectors = range(0, self.shape.vectors, max(1, CACHE_LINE // code.target.vector_bytes))
        for row, vector in itertools.product(range(self.height), vectors):
            code.prefetch(self.sums_at(row, vector), level=1)

    def finish(self) -> None:
        code, m = self.code, self.instruction.m
        for chain in self.chains[1:]:
            for slot, other in zip(itertools.chain(*self.accumulators), itertools.chain(*chain)):
                sides = (code.load(self.sum, self.lanes, place) for place in (slot, other))
                code.store(code.binary("fadd", *sides), slot)
        results: dict[tuple[int, int], Operand] = {}
        for group, slots in enumerate(self.accumulators):
            for vector in range(self.shape.vectors):
                tiles = [code.load(self.sum, self.lanes, slot) for slot in slots[vector * m :][:m]]
                rows = zip(self.rows_of(group), self.transposed(tiles))
                results |= {(row, vector): values for row, values in rows}
        pointers = [self.sums_at(*place) for place in results]
        add = "fadd" if self.instruction.accumulator.kind == "float" else "add"
        done = code.fresh("done")
        with code.when(code.binary("icmp ne", ARGS.accumulate, 0)):
            for pointer, values in zip(pointers, results.values()):
                earlier = code.load(self.sum, self.lanes, pointer)
                code.store(code.binary(add, values, earlier), pointer)
            code.line(f"br label %{done}\nnever:")
        for pointer, values in zip(pointers, results.values()):
            code.store(values, pointer)
        code.start(done)

    def rhs(self, pointer: Operand, count: int, unpaired: bool = False) -> Operand:
        code, shape = self.code, self.shape
        if unpaired and not shape.extension:
            type = vector_type(self.operand, count)
            return code.emit(self.operand, count, f"load volatile {type}, {pointer}, align 1")
        if not shape.extension:
            return code.load(self.operand, count, pointer)
        extend = Scalar(shape.extension, self.instruction.operand)
        return emit_scalar(code, extend, [shape.stored], [code.load(self.stored, count, pointer)])

    def lhs(self, pointers: list[Operand], count: int) -> Operand:
        """A few elements of each row, repeated to fill a vector."""
        code = self.code
        k = self.instruction.k
        word = self.word
        words = [code.load(word, 1, pointer) for pointer in pointers]
        if len(words) > 1:
            repeated = code.vector(words)
        elif code.target.arch == "aarch64":
            # NEON multiplies by one lane of a register, which is cheaper than a broadcasting load.
            first = code.vector([words[0], *[Operand(word, "poison")] * (count // k - 1)])
            repeated = code.shuffle(pinned(code, first), None, [0] * first.lanes)
        else:
            repeated = code.splat(words[0], count // k)
        return code.cast("bitcast", repeated, self.operand, count)

    def multiply(self, rows: list[Operand], b: Operand, position: Operand, step: int) -> None:
        code = self.code
        instruction = self.instruction
        operand = self.operand
        count = self.lanes // instruction.m * instruction.k
        offsets = (step * self.step + n * count for n in range(len(self.accumulators[0])))
        vectors = [self.rhs(code.offset(b, self.stored, offset), count) for offset in offsets]
        chain = step % len(self.chains)
        earlier = chain * len(self.accumulators) * len(vectors)
        registers = itertools.count(code.target.registers - 1 - earlier, -1)
        for group, slots in enumerate(self.chains[chain]):
            starts = [code.offset(rows[row], operand, position) for row in self.rows_of(group)]
            lhs = self.lhs([code.offset(p, operand, step * instruction.k) for p in starts], count)
            for slot, rhs in zip(slots, vectors):
                if instruction.temporaries:  # One product at a time.
                    lhs = pinned(code, lhs)
                total = code.load(self.sum, self.lanes, slot)
                total = apply_instruction(code, instruction, total, lhs, rhs)
                code.store(pinned(code, total, next(registers)), slot)

    def lhs_in_lanes(self, rows: list[Operand], start: Operand, steps: int) -> list[Operand]:
        """A group's LHS for each of some steps, from one load for each of its ``rows``."""
        code, instruction = self.code, self.instruction
        count = self.lanes // instruction.m * instruction.k
        pointers = [code.offset(row, self.operand, start) for row in rows]
        if steps == 1:
            return [self.lhs(pointers, count)]
        first, *second = (pinned(code, code.load(self.word, steps, at)) for at in pointers)
        if second:  # The first step is interleaved last, so that it can overwrite one of the rows.
            orders = ([step, steps + step] for step in reversed(range(steps)))
            words = [pinned(code, code.shuffle(first, second[0], x)) for x in orders][::-1]
        else:
            words = [code.shuffle(first, None, [step] * self.lanes) for step in range(steps)]
        return [code.cast("bitcast", each, self.operand, count) for each in words]

    def multiply_by_lanes(
        self, rows: list[Operand], b: Operand, position: Operand, steps: range
    ) -> None:
        """NEON multiplies by any lane of a register. So one load of a row serves several steps,
        and stays in its register while the vectors of the RHS pass through two others."""
        code = self.code
        instruction = self.instruction
        width = len(self.accumulators[0])
        count = self.lanes // instruction.m * instruction.k
        start = code.binary("add", position, steps[0] * instruction.k)
        groups = ([rows[row] for row in self.rows_of(n)] for n in range(len(self.accumulators)))
        factors = [self.lhs_in_lanes(group, start, len(steps)) for group in groups]
        # Neoverse N1 loads fastest in pairs, but on V2 those leave `mmla` too few issue slots.
        together = 2 if instruction.m == 1 and not self.shape.extension else 1
        for step, first in itertools.product(steps, range(0, width, together)):
            chain = step % len(self.chains)
            some = range(width)[first : first + together]
            places = (code.offset(b, self.stored, step * self.step + n * count) for n in some)
            vectors = [self.rhs(at, count, unpaired=together == 1) for at in places]
            for (n, rhs), group in itertools.product(zip(some, vectors), range(len(factors))):
                slot, lhs = self.chains[chain][group][n], factors[group][step - steps[0]]
                total = code.load(self.sum, self.lanes, slot)
                total = apply_instruction(code, instruction, total, lhs, rhs)
                used = (chain * len(factors) + group) * width + n
                code.store(pinned(code, total, code.target.registers - 1 - used), slot)

    def advance(self, rows: list[Operand], b_slot: Operand, position: Operand, steps: int) -> None:
        """So many steps along K."""
        code = self.code
        instruction = self.instruction
        b = self.code.load("ptr", 1, b_slot)
        if code.target.arch == "aarch64" and not instruction.temporaries:
            fitting = code.target.vector_bytes // instruction.k // instruction.operand.bytes
            for first in range(0, steps, fitting):
                self.multiply_by_lanes(rows, b, position, range(steps)[first : first + fitting])
        else:
            for step in range(steps):
                self.multiply(rows, b, position, step)
        code.store(code.offset(b, self.stored, steps * self.step), b_slot)

    def prefetch(self, consumed: int) -> None:
        """Some of what comes next, in a round that reads so many bytes of the RHS. A short tile may
        be the only one to read them, and then waits for memory unless it asks for every line."""
        code = self.code
        ahead = self.code.load("ptr", 1, self.next)
        lines = max(1, consumed // CACHE_LINE) if self.height <= _STREAMING_ROWS else 1
        for line in range(lines):
            code.prefetch(code.offset(ahead, "i8", line * CACHE_LINE), level=2)
        code.store(code.offset(ahead, "i8", consumed if lines > 1 else ARGS.pace), self.next)

    def accumulate(self, rows: list[Operand], b_slot: Operand) -> None:
        """One segment of K."""
        code, k = self.code, self.instruction.k
        if code.target.arch == "wasm32":
            return self.accumulate_with_exits(rows, code.load("ptr", 1, b_slot))
        whole = code.binary("and", ARGS.run, -UNROLL * k)
        with code.loop(i64(0), whole, UNROLL * k) as position:
            self.prefetch(UNROLL * self.step * self.shape.stored.bytes)
            self.advance(rows, b_slot, position, UNROLL)
        with code.loop(whole, ARGS.run, k) as position:
            self.advance(rows, b_slot, position, 1)

    def accumulate_with_exits(self, rows: list[Operand], first: Operand) -> None:
        """V8 puts all of a block's loads before its arithmetic, and then spills them. So a branch
        out of the loop ends a block after every few rows. Those between steps are taken where K
        ends, and the others never."""
        code = self.code
        k = self.instruction.k
        done = self.code.fresh("done")
        count = self.lanes * k
        never = itertools.count(-1, -1)

        def leave_if(condition: Operand) -> None:
            stay = code.fresh("stay")
            code.line(f"br {condition}, label %{done}, label %{stay}\n{stay}:")

        with code.loop(i64(0), ARGS.run, UNROLL * k) as position:
            # LLVM would otherwise add the constant offsets itself, and not leave them to the loads.
            starts = [code.opaque(code.offset(row, self.operand, position)) for row in rows]
            b = code.offset(first, self.stored, code.binary("mul", position, self.step // k))
            b, left = code.opaque(b), code.opaque(code.binary("sub", ARGS.run, position))
            for step in range(UNROLL):
                if step:
                    leave_if(code.binary("icmp eq", left, step * k))
                offsets = (step * self.step + n * count for n in range(self.shape.vectors))
                vectors = [self.rhs(code.offset(b, self.stored, at), count) for at in offsets]
                for row, (start, slots) in enumerate(zip(starts, self.accumulators)):
                    if row and row % WASM_ROWS_AT_ONCE == 0:
                        leave_if(code.binary("icmp eq", left, next(never)))
                    lhs = self.lhs([code.offset(start, self.operand, step * k)], count)
                    for slot, rhs in zip(slots, vectors):
                        total = code.load(self.sum, self.lanes, slot)
                        code.store(apply_instruction(code, self.instruction, total, lhs, rhs), slot)
        code.start(done)

    def emit(self) -> None:
        """The function's body. It returns how far it has prefetched."""
        code = self.code
        stored = self.stored
        b_slot = self.code.local("ptr")
        code.store(ARGS.upcoming, self.next)
        with code.loop(i64(0), ARGS.tiles) as tile:
            table = code.offset(ARGS.table, "ptr", code.binary("mul", tile, ARGS.table_step))
            b = code.offset(ARGS.rhs, stored, code.binary("mul", tile, ARGS.rhs_step))
            self.sums = code.offset(ARGS.sums, self.sum, code.binary("mul", tile, ARGS.sums_step))
            # Going across, each of the first tiles fetches one of the rows that come next.
            upcoming = code.intrinsic("umin", tile, i64(self.height - 1))
            entry = code.binary("add", upcoming, self.height)
            across = code.binary("icmp eq", ARGS.table_step, 0)
            with code.when(across):
                code.store(code.load("ptr", 1, code.offset(table, "ptr", entry)), self.next)
            self.start()
            with code.loop(i64(0), ARGS.segments) as segment:
                length = code.binary("mul", ARGS.run, self.step // self.instruction.k)
                code.store(code.offset(b, stored, code.binary("mul", segment, length)), b_slot)
                entries = code.offset(table, "ptr", code.binary("mul", segment, ARGS.table_pitch))
                rows = [code.offset(entries, "ptr", row) for row in range(self.height)]
                self.accumulate([code.load("ptr", 1, row) for row in rows], b_slot)
            self.finish()
        code.line(f"ret {code.load('ptr', 1, self.next)}")


def emit_strip(code: Code, shape: TileShape, tiles: dict[int, str]) -> None:
    """The body of a function that covers any number of rows with the given tile functions."""
    instruction = shape.instruction
    tallest = shape.instruction.rows(shape.vectors, code.target)
    consumed = UNROLL * shape.vectors * code.target.vector_bytes // instruction.accumulator.bytes
    consumed *= instruction.k * shape.stored.bytes
    # The prefetches for the next tile of columns are spread over all of these rows.
    rows = code.cast("trunc", code.intrinsic("smax", ARGS.rows, i64(1)), "i32")
    pace = code.binary("udiv", literal("i32", consumed * tallest), rows)
    pace = code.binary("add", code.cast("zext", pace, "i64"), 1)
    pace = code.intrinsic("umin", pace, i64(CACHE_LINE))
    done, ahead = code.local("i64"), code.local("ptr")
    code.store(i64(0), done)
    code.store(ARGS.upcoming, ahead)
    code.start("more")
    row = code.load("i64", 1, done)
    left = code.binary("sub", ARGS.rows, row)
    half = code.binary("lshr", code.binary("add", left, 1), 1)
    shared = code.intrinsic("smin", half, i64(tallest))
    height = code.select(code.binary("icmp sle", left, tallest), left, shared)
    # With no step for the RHS, a strip repeats downwards, all but its last two tiles in one call.
    downwards = code.binary("icmp eq", ARGS.rhs_step, 0)
    tall = code.binary("sub", code.binary("udiv", left, tallest), 1)
    repeats = code.select(downwards, code.intrinsic("smax", tall, i64(1)), i64(1))
    code.store(code.binary("add", row, code.binary("mul", height, repeats)), done)
    skipped = code.binary("mul", row, ARGS.sums_pitch)
    sums = code.offset(ARGS.sums, _native(instruction.accumulator), skipped)
    width = shape.vectors * instruction.lanes(code.target)
    down_or_across = {
        "tiles": (repeats, ARGS.tiles),
        "sums_step": (code.binary("mul", ARGS.sums_pitch, tallest), i64(width)),
        "table_step": (i64(tallest), i64(0)),
        "pace": (pace, i64(UNROLL * instruction.k * instruction.operand.bytes)),
    }
    arguments = vars(ARGS) | {k: code.select(downwards, *v) for k, v in down_or_across.items()}
    table = code.offset(ARGS.table, "ptr", row)
    upcoming = code.load("ptr", 1, ahead)
    arguments |= {"table": table, "sums": sums, "upcoming": upcoming}
    listed = ", ".join(map(str, arguments.values()))
    cases = " ".join(f"i64 {n}, label %rows{n}" for n in tiles)
    code.line(f"switch {height}, label %done [{cases}]")
    for n, function in tiles.items():
        code.line(f"rows{n}:")
        code.store(code.emit("ptr", 1, f"call ptr @{function}({listed})"), ahead)
        code.line("br label %more")
    code.line("done:\nret void")
