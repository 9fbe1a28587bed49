"""How fast one core can multiply and add: the limit that kernels are measured against."""

from __future__ import annotations

import timeit

from ircomp.backend.emit.matrix_kernel import apply_instruction
from ircomp.backend.emit.runtime_calls import (
    PARAMETERS,
)
from ircomp.backend.emit.unit import Unit
from ircomp.backend.generated import Entry, Generated
from ircomp.backend.library import jit
from ircomp.backend.llvm.code import Operand, i64, literal
from ircomp.ir import F32
from ircomp.runtime.signature import Signature
from ircomp.targets import Options, Target
from ircomp.targets.instructions import select_instruction

_STEPS, _TRIALS = 500_000, 40


def measure_peak(target: Target, chains: int | None = None) -> float:
    """In f32 GFLOP/s, from a loop of multiply-adds that never touches memory. They form so many
    independent ``chains``, by default enough to hide their latency."""
    generated = Generated(Options(target))
    unit = Unit(generated, generated.options)
    instruction = select_instruction(target, [F32] * 3)
    assert instruction
    code = unit.code()
    lanes = instruction.lanes(target)
    sums = [code.local("float", lanes) for _ in range(chains or target.registers * 3 // 4)]
    for start, slot in enumerate(sums):
        code.store(literal("float", start + 2, lanes), slot)
    half = literal("float", 0.5, lanes)
    with code.loop(i64(0), i64(_STEPS)):
        for slot in sums:
            total = code.load("float", lanes, slot)
            code.store(apply_instruction(code, instruction, half, total, half), slot)
    sink = Operand("ptr", "%sink")
    code.entry.append(f"{sink.ref} = alloca {half.type}")
    for slot in sums:
        code.line(f"store volatile {code.load('float', lanes, slot)}, {sink}")
    code.line("ret i32 0")
    name = unit.define("peak", "i32", PARAMETERS, code)
    nothing = unit.code()
    nothing.line("ret i32 0")
    shapes = unit.define("shapes", "i32", PARAMETERS, nothing)
    unit.variant.entries.append(Entry(Signature("peak", (), ()), (), name, shapes))
    seconds = min(timeit.repeat(jit(generated, 1)["peak"], number=1, repeat=_TRIALS))
    return 2 * lanes * len(sums) * _STEPS / seconds / 1e9
