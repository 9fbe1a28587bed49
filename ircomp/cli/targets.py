"""``ircomp targets``: the targets, their matrix instructions and tiles, and what the host has."""

from __future__ import annotations

from argparse import Namespace
from collections import defaultdict

from ircomp.ir import SCALAR_TYPES
from ircomp.plan.kernels import register_vectors
from ircomp.plan.layouts import MATRIX_CORES
from ircomp.report.text import table
from ircomp.targets import Target, host_target, parse_target
from ircomp.targets.instructions import select_instruction
from ircomp.targets.target import BASES, EXTENSIONS

#: The factors' and the result's types. A ``u`` marks a factor that is extended with zeros.
_PRODUCTS = [
    "f32 f32 f32", "f64 f64 f64", "f16 f16 f16", "f16 f16 f32", "bf16 bf16 f32",
    "i8 i8 i32", "u8 i8 i32", "u8 u8 i32", "i16 i16 i32", "i32 i32 i32", "i64 i64 i64",
]  # fmt: skip


def _kernel(target: Target, product: str) -> tuple[str, str]:
    """The instruction, and the register tile for large matrices."""
    names = product.split()
    types = [SCALAR_TYPES[name.replace("u", "i")] for name in names]
    instruction = select_instruction(target, types, [name[0] == "u" for name in names[:2]])
    if instruction is None:
        return "none", ""
    vectors = register_vectors(instruction, None, None, target)
    rows, columns = instruction.rows(vectors, target), vectors * instruction.lanes(target)
    return instruction.mnemonic, f"{rows}x{columns}x{instruction.k}"


def runs_here(target: Target) -> bool:
    host = host_target()
    return target.arch == host.arch and target.features <= host.features


def target_text(target: Target) -> str:
    if target.arch == "gpu":
        (shape,) = (core.shape for name, core in MATRIX_CORES.items() if name in target.features)
        return f"{target.name}: layouts only, for tiles of {'x'.join(map(str, shape))}"
    rows = [("product", "instruction", "tile MxNxK")]
    rows += [("{} x {} -> {}".format(*p.split()), *_kernel(target, p)) for p in _PRODUCTS]
    registers = f"{target.registers} registers of {8 * target.vector_bytes} bits"
    caches = f"L1 {target.l1_bytes >> 10} KiB, L2 {target.l2_bytes >> 10} KiB"
    head = f"{target.name}: {target.arch}, tuned for {target.tune}, {registers}, {caches}"
    features = f"features: {' '.join(sorted(target.features))}"
    return "\n".join([head, features, *(f"  {line}" for line in table(rows, "<<<"))])


def _overview() -> str:
    same: dict[tuple[str, frozenset[str]], list[Target]] = defaultdict(list)
    for name in BASES:
        base = parse_target(name)
        same[base.arch, base.features].append(base)
    extended = ["x86-64-v3+avxvnni", "x86-64-v4+avx512vnni", "x86-64-v4+avx512vnni+avx512bf16"]
    extended += ["armv8.2-a+dotprod+fp16"]
    groups = [*same.values(), *([parse_target(name)] for name in extended)]
    shown = ("f32 f32 f32", "i8 i8 i32", "bf16 bf16 f32")
    rows, notes = [["target", "runs here", *(product.split()[0] for product in shown)]], []
    for target, *others in sorted(groups, key=lambda group: group[0].arch, reverse=True):
        if target.arch == "gpu":
            notes.append(target_text(target))
            continue
        kernels = (" ".join(_kernel(target, product)) for product in shown)
        rows.append([target.name, "yes" if runs_here(target) else "no", *kernels])
        if others:
            notes.append(f"the same as {target.name}: {', '.join(other.name for other in others)}")
    for arch, names in EXTENSIONS.items():
        if names:
            notes.append(f"extensions of {arch}: {', '.join(f'+{name}' for name in names)}")
    return "\n".join([*table(rows, "<<<<<"), "", *sorted(notes, reverse=True)])


def run(args: Namespace) -> int:
    parts = [target_text(parse_target(name)) for name in args.names or ["host"]]
    print("\n\n".join(parts if args.names else [*parts, _overview()]))
    return 0
