"""The matrix kernel for one row, which reads several tiles of the RHS side by side."""

from __future__ import annotations

from ircomp.backend.emit.matrix_kernel import ARGS, UNROLL, Tile, apply_instruction, pinned
from ircomp.backend.llvm.code import Code, Operand, i64
from ircomp.host import CACHE_LINE
from ircomp.loops.strategies.streams import STREAM_LEAD, STREAMS, StreamedShape


class StreamedTile(Tile):
    """Each stream has the accumulators that a row has in other tiles."""

    def __init__(self, code: Code, shape: StreamedShape) -> None:
        super().__init__(code, shape, STREAMS)

    def take_steps(self, row: Operand, position: Operand, steps: int) -> None:
        code, k = self.code, self.instruction.k
        count, consumed = self.lanes * k, steps * self.step * self.shape.stored.bytes
        first = code.offset(ARGS.rhs, self.stored, code.binary("mul", position, self.step // k))
        for stream in range(STREAMS):
            b = code.offset(first, self.stored, code.binary("mul", ARGS.rhs_step, stream))
            for line in range(0, consumed, CACHE_LINE):
                code.prefetch(code.offset(b, "i8", STREAM_LEAD + line), level=1)
            for step in range(steps):
                place = code.offset(row, self.operand, code.binary("add", position, step * k))
                lhs = self.lhs([place], count)
                for n, slot in enumerate(self.chains[step % len(self.chains)][stream]):
                    rhs = self.rhs(code.offset(b, self.stored, step * self.step + n * count), count)
                    total = code.load(self.sum, self.lanes, slot)
                    total = apply_instruction(code, self.instruction, total, lhs, rhs)
                    code.store(pinned(code, total), slot)

    def emit(self) -> None:
        code, k = self.code, self.instruction.k
        row = code.load("ptr", 1, ARGS.table)
        whole = code.binary("and", ARGS.run, -UNROLL * k)
        self.start()
        with code.loop(i64(0), whole, UNROLL * k) as position:
            self.take_steps(row, position, UNROLL)
        with code.loop(whole, ARGS.run, k) as position:
            self.take_steps(row, position, 1)
        self.finish()
        code.line(f"ret {ARGS.upcoming}")
