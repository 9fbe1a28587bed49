"""Each matrix instruction's kernel: its results at extreme values, and its machine code."""

import re
from dataclasses import replace
from functools import cache

import ml_dtypes
import numpy as np
import pytest
from other_cpus import Unavailable, run_somewhere

from ircomp.backend.emit.unit import Unit
from ircomp.backend.generated import Entry, Generated
from ircomp.backend.library import assembly
from ircomp.backend.llvm.code import Operand, i64
from ircomp.ir import SCALAR_TYPES
from ircomp.loops.nodes import MULTIPLY_PARAMETERS, TileShape
from ircomp.plan.kernels import register_vectors
from ircomp.runtime.signature import Port, Signature
from ircomp.targets import Options, parse_target
from ircomp.targets.instructions import (
    INSTRUCTIONS,
    SMALL,
    available_instructions,
    select_instruction,
)

TARGETS = [
    "x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v3+avxvnni", "x86-64-v4",
    "x86-64-v4+avx512vnni+avx512bf16", "armv8-a", "armv8.2-a+dotprod+fp16", "armv8.6-a",
    "wasm32",
]  # fmt: skip
#: One round of the unrolled loop, and one step after it.
STEPS = 5
PARAMETERS = "ptr %context, ptr %arguments, ptr %results"


def selected(name, product):
    """``product`` is the types of the factors and the result, with ``u`` for unsigned."""
    names = product.split()
    types = [SCALAR_TYPES[name.replace("u", "i")] for name in names]
    return select_instruction(parse_target(name), types, [name[0] == "u" for name in names[:2]])


def first_target(instruction):
    return next(
        name for name in TARGETS if instruction in available_instructions(parse_target(name))
    )


# Each record on the oldest target that has it, and again where its vectors are wider.
KERNELS = list(dict.fromkeys([
    *((first_target(instruction), instruction) for instruction in INSTRUCTIONS),
    *((name, selected(name, f"{t} {t} {t}")) for name in ("x86-64-v3", "x86-64-v4") for t in ("f32", "f64", "i32", "i64")),
]))  # fmt: skip
each_kernel = pytest.mark.parametrize(
    ("name", "instruction"), KERNELS, ids=[f"{n}-{i.mnemonic}-{i.operand}" for n, i in KERNELS]
)


def tile_of(instruction, target):
    vectors = register_vectors(instruction, None, None, target)
    return instruction.rows(vectors, target), vectors


def add_entry(unit, instruction, name):
    """``c + a @ b`` for one register tile, with ``b`` packed."""
    (rows, vectors), code = tile_of(instruction, unit.target), unit.code()
    columns, depth = vectors * instruction.lanes(unit.target), STEPS * instruction.k
    arguments = Operand("ptr", "%arguments")
    c, a, b = (code.load("ptr", 1, code.offset(arguments, "[17 x i64]", n)) for n in range(3))
    out, table = code.load("ptr", 1, Operand("ptr", "%results")), code.local("ptr", 1, 2 * rows)
    for row in range(2 * rows):
        start = code.offset(a, "i8", row * depth * instruction.operand.bytes)
        code.store(start, code.offset(table, "ptr", row))
    code.store(code.load("i8", rows * columns * instruction.accumulator.bytes, c), out)
    strip = unit.matrix_kernel(TileShape(instruction, vectors, instruction.operand), [rows])
    given = dict.fromkeys(MULTIPLY_PARAMETERS, i64(0))
    given |= {"rows": i64(rows), "tiles": i64(1), "segments": i64(1), "run": i64(depth)}
    given |= {"table": table, "rhs": b, "upcoming": b, "scales": b}
    given |= {"sums": out, "sums_pitch": i64(columns), "accumulate": i64(1)}
    code.line(f"call void @{strip}({', '.join(map(str, given.values()))})")
    code.line("ret i32 0")
    (query := unit.code()).store(i64(rows * columns), Operand("ptr", "%size"))
    query.entry.append("%size = getelementptr i64, ptr %results, i64 1")
    query.line("ret i32 0")
    result = Port(
        "c",
        str(instruction.accumulator),
        instruction.accumulator.dtype.name,
        (rows * columns,),
        True,
    )
    functions = (unit.define(name, "i32", PARAMETERS, body) for body in (code, query))
    factor = str(instruction.operand), instruction.operand.dtype.name
    ports = (
        replace(result, shape=(rows, columns)),
        Port("a", *factor, (rows, depth), True),
        Port("b", *factor, (STEPS, columns, instruction.k), True),
    )
    unit.variant.entries.append(Entry(Signature(name, ports, (result,)), (False,), *functions))


def program(target, instructions):
    generated = Generated(Options(target))
    unit = Unit(generated, generated.options)
    for number, instruction in enumerate(instructions):
        add_entry(unit, instruction, f"f{number}")
    return generated


def samples(instruction, target):
    """Integers are at the ends of their ranges. Floats are large, tiny, infinite or NaN, but such
    that finite sums are exact in any order."""
    (rows, vectors), rng = tile_of(instruction, target), np.random.default_rng(0)
    columns, depth = vectors * instruction.lanes(target), STEPS * instruction.k
    shapes = (rows, columns), (rows, depth), (columns, depth)
    dtypes = [instruction.accumulator.dtype, *[instruction.operand.dtype] * 2]
    if instruction.operand.kind == "int":
        ends = [np.array([np.iinfo(d).min, np.iinfo(d).max, -1, 0, 1], d) for d in dtypes]
        if instruction.saturates:
            ends[2] = ends[2].clip(0 if instruction.unsigned[1] else -SMALL, SMALL)
        yield [rng.choice(*given) for given in zip(ends, shapes)]
        for end in range(3):
            yield [np.full(shape, values[end]) for values, shape in zip(ends, shapes)]
        return
    info = ml_dtypes.finfo(instruction.operand.dtype)
    for power in (0, info.maxexp - 10, info.minexp):
        scales = 2.0**power, 2.0**power, 1.0
        c, a, b = (rng.integers(-7, 8, shape) * scale for shape, scale in zip(shapes, scales))
        a[0, 1], b[1, 0] = np.inf, np.nan
        yield [x.astype(dtype) for x, dtype in zip((c, a, b), dtypes)]


def instructions_of(name):
    return [instruction for target, instruction in KERNELS if target == name]


@cache
def results_on(name):
    """One library and one process for all of a target's kernels."""
    target, instructions = parse_target(name), instructions_of(name)
    calls = [
        (f"f{n}", [c, a, b.reshape(len(b), STEPS, -1).swapaxes(0, 1)])
        for n, instruction in enumerate(instructions)
        for c, a, b in samples(instruction, target)
    ]
    results = run_somewhere(program(target, instructions), calls)
    return [(instructions[int(f[1:])], got) for (f, _), (got,) in zip(calls, results)]


@each_kernel
def test_extreme_values(name, instruction):
    try:
        results = [got for which, got in results_on(name) if which is instruction]
    except Unavailable as reason:
        pytest.skip(str(reason))
    for got, given in zip(results, samples(instruction, parse_target(name)), strict=True):
        np.testing.assert_array_equal(got, instruction.reference(*given).ravel())


@cache
def listing(target, instructions):
    return assembly(program(target, instructions))


def inner_loop(function):
    """From the label before the one prefetch into L2 to the branch back to it."""
    lines = [line.strip() for line in function.splitlines()]
    (at,) = (n for n, line in enumerate(lines) if re.search("prefetcht1|pldl2keep", line))
    start = max(n for n in range(at) if lines[n].endswith(":"))
    end = next(n for n in range(at, len(lines)) if lines[n].endswith(lines[start][:-1]))
    return lines[start + 1 : end + 1]


def check_inner_loop(target, instruction, others):
    bodies = re.findall(r"^mmt4d\.\S+:$(.*?)^\.Lfunc_end", listing(target, others), re.M | re.S)
    loop, (rows, vectors) = (
        inner_loop(bodies[others.index(instruction)]),
        tile_of(instruction, target),
    )
    named = re.compile(rf"(\{{vex\}}\s+)?v?{instruction.mnemonic}")
    assert sum(bool(named.match(line)) for line in loop) >= 4 * rows * vectors
    assert not [line for line in loop if re.search(r"%rsp|\[sp", line)]


@each_kernel
def test_the_inner_loop_has_the_instruction_and_no_spill(name, instruction):
    target, others = parse_target(name), tuple(instructions_of(name))
    if target.arch == "wasm32":  # Registers are the engine's business.
        rows, vectors = tile_of(instruction, target)
        assert listing(target, others).count(f"\t{instruction.mnemonic}") >= 4 * rows * vectors
    else:
        check_inner_loop(target, instruction, others)


@pytest.mark.parametrize(
    ("name", "cpu"),
    [("x86-64-v3", "znver3"), ("x86-64-v4+avx512vnni", "znver4"), ("x86-64-v4+avx512vnni", "sapphirerapids"), ("armv8.4-a", "neoverse-n1")],
)  # fmt: skip
def test_no_spill_when_scheduled_for_a_host(name, cpu):
    instructions = selected(name, "f32 f32 f32"), selected(name, "i8 i8 i32")
    for instruction in instructions:
        check_inner_loop(replace(parse_target(name), tune=cpu), instruction, instructions)


@pytest.mark.parametrize(
    ("name", "product", "mnemonic", "operand"),
    [
        ("x86-64", "f32 f32 f32", "mulps", "f32"),
        ("x86-64", "u8 i8 i32", "pmaddwd", "i16"),
        ("x86-64-v3", "f16 f16 f16", "vfmadd", "f32"),
        ("x86-64-v3", "u16 i16 i32", "pmulld", "i32"),
        ("x86-64-v3", "i16 i16 i64", "pmuludq", "i64"),
        ("x86-64-v3+avxvnni", "u8 u8 i32", "vpdpbusd", "i8"),
        ("x86-64-v4", "i8 i8 i32", "pmaddwd", "i16"),
        ("x86-64-v4+avx512vnni", "i8 i4 i32", "vpdpbusd", "i8"),
        ("x86-64-v4+avx512vnni", "i16 u8 i32", "vpdpwssd", "i16"),
        ("x86-64-v4+avx512bf16", "bf16 bf16 f32", "vdpbf16ps", "bf16"),
        ("x86-64-v4+avx512bf16", "f32 bf16 f32", "vfmadd", "f32"),
        ("armv8-a", "i8 i8 i32", "smlal", "i16"),
        ("armv8.2-a+dotprod", "u8 i8 i32", "sdot", "i8"),
        ("armv8.2-a+dotprod", "u8 u8 i32", "udot", "i8"),
        ("armv8.2-a+fp16", "f16 f16 f16", "fmla", "f16"),
        ("armv8.2-a+fp16", "f16 f16 f32", "fmla", "f32"),
        ("armv8.6-a", "i8 i8 i32", "smmla", "i8"),
        ("armv8.6-a", "u8 u8 i32", "ummla", "i8"),
        ("armv8.6-a", "bf16 bf16 f32", "bfmmla", "bf16"),
        ("armv8.6-a", "bf16 bf16 f64", "fmla", "f64"),
    ],
)
def test_selection(name, product, mnemonic, operand):
    instruction = selected(name, product)
    assert (instruction.mnemonic, str(instruction.operand)) == (mnemonic, operand)
