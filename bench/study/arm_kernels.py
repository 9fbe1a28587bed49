"""The inner loops of the AArch64 matrix kernels on llvm-mca's models of Neoverse N1, V1 and V2.

A loop's share of the peak is the cycles that its multiplies would take on their own, over the
cycles of the whole loop. The models take every load to hit L1. It needs llvm-mca 22, such
as conda-forge's llvm-tools has: the models of older versions are wrong for these cores.
Exits with 1 if a kernel spills or is more than 10% from its peak. The one that widens f16 weights
as it loads them is only listed: its conversions take the multipliers' own pipes.
"""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import replace

from common import parser_of
from ircomp.backend.emit.unit import Unit
from ircomp.backend.generated import Generated
from ircomp.backend.library import assembly
from ircomp.ir import F16, F32, I8
from ircomp.loops.nodes import TileShape
from ircomp.plan.kernels import register_vectors
from ircomp.report.text import table
from ircomp.targets import Options, Target, parse_target
from ircomp.targets.instructions import available_instructions

CORES = {
    "neoverse-n1": "armv8.2-a+dotprod+fp16",
    "neoverse-v1": "armv8.6-a+fp16",
    "neoverse-v2": "armv9.1-a+fp16",
}
ROUNDS, LEAST_SHARE, LEAST_VERSION = 30, 0.9, 22


def shapes(target: Target) -> Iterator[TileShape]:
    """The tile that large matrices get, for each instruction. NEON cannot multiply in 64 bits."""
    for instruction in available_instructions(target):
        if instruction.mnemonic != "mul":
            vectors = register_vectors(instruction, None, None, target)
            yield TileShape(instruction, vectors, instruction.operand)
            if instruction.operand is F32:
                yield TileShape(instruction, vectors, F16, "arith.extf")
            if instruction.mnemonic == "smlal":
                yield TileShape(instruction, vectors, I8, "arith.extsi")


def inner_loop(function: str) -> list[str]:
    """The instructions from the label before the prefetch into L2 to the branch back to it."""
    lines = [" ".join(line.split()) for line in function.splitlines()]
    at = next(n for n, line in enumerate(lines) if "pldl2keep" in line)
    start = max(n for n in range(at) if lines[n].endswith(":"))
    end = next(n for n in range(at, len(lines)) if lines[n].endswith(lines[start][:-1]))
    return [line for line in lines[start + 1 : end + 1] if not line.startswith("//")]


def inner_loops(target: Target) -> dict[TileShape, list[str]]:
    generated = Generated(Options(target))
    unit = Unit(generated, generated.options)
    names = {x: unit.tile(x, x.instruction.rows(x.vectors, target)) for x in shapes(target)}
    kept = ", ".join(f"ptr @{name}" for name in names.values())
    unit.variant.definitions.append(f"@kept = constant [{len(names)} x ptr] [{kept}]")
    text = assembly(generated)
    return {shape: inner_loop(text.partition(f"\n{name}:")[2]) for shape, name in names.items()}


def cycles(tool: str, core: str, loops: Sequence[Sequence[str]]) -> list[float]:
    """Of one round of each loop, once the pipeline is full."""
    command = [tool, "-mtriple=aarch64", f"-mcpu={core}", "-all-views=false", "-summary-view"]
    bodies = ("\n".join(loop) for loop in loops)
    text = "".join(f"# LLVM-MCA-BEGIN\n{x}\n# LLVM-MCA-END\n" for x in bodies)
    totals = []
    for rounds in (ROUNDS, 2 * ROUNDS):
        report = subprocess.check_output([*command, f"-iterations={rounds}"], input=text, text=True)
        totals.append(list(map(int, re.findall(r"Total Cycles:\s+(\d+)", report))))
    return [(more - fewer) / ROUNDS for fewer, more in zip(*totals)]


def arithmetic(shape: TileShape, loop: Sequence[str]) -> list[str]:
    """A loop's multiplies, on registers that make none wait."""
    needed = (line for line in loop if line.startswith(shape.instruction.mnemonic))
    sources = (re.sub(r"\bv\d+\.", "v0.", line) for line in needed)
    return [line.replace("v0.", f"v{1 + n % 31}.", 1) for n, line in enumerate(sources)]


def report(tool: str, core: str, tune: str, verbose: bool) -> Iterator[list[str]]:
    loops = inner_loops(replace(parse_target(CORES[core]), tune=tune))
    times = cycles(tool, core, [*loops.values(), *map(arithmetic, loops, loops.values())])
    for (shape, loop), taken, least in zip(loops.items(), times, times[len(loops) :]):
        spills = any("[sp" in line for line in loop)
        is_short = least / taken < LEAST_SHARE and shape.extension != "arith.extf"
        remark = "spills" if spills else "short" if is_short else ""
        named = [core, shape.instruction.name, str(shape.stored), tune]
        if remark and verbose:
            print(*named, "\n   ", "\n    ".join(loop))
        yield [*named, f"{taken:.1f}", f"{least / taken:.0%}", remark]


def main() -> int:
    parser = parser_of(__doc__)
    parser.add_argument("--llvm-mca", default="llvm-mca", dest="tool")
    parser.add_argument("--verbose", action="store_true", help="print the loops that fall short")
    args = parser.parse_args()
    version = shutil.which(args.tool) and subprocess.check_output(
        [args.tool, "--version"], text=True
    )
    found = re.search(r"LLVM version (\d+)", version or "")
    if not found or int(found[1]) < LEAST_VERSION:
        parser.error(f"{args.tool} is not llvm-mca {LEAST_VERSION} or later")
    rows = [
        row
        for core in CORES
        for tune in ("generic", core)
        for row in report(args.tool, core, tune, args.verbose)
    ]
    head = ["core", "instruction", "RHS", "scheduled for", "cycles", "of peak", ""]
    print(*table([head, *rows], "<<<<>><"), sep="\n")
    return 1 if any(row[-1] for row in rows) else 0
