"""Compiled scalar ops, against the interpreter and, for transcendentals, against f64 NumPy."""

import ctypes
import itertools
import math
import subprocess
from typing import NamedTuple

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import pytest

from ircomp.backend.llvm.code import Code, Operand, constant, i64, memory_type, register_type
from ircomp.backend.llvm.scalars import emit_scalar
from ircomp.errors import Error
from ircomp.interp.scalars import evaluate, wrapped
from ircomp.ir import BF16, F16, F32, F64, I1, I8, I32, I64, SCALAR_TYPES
from ircomp.ops.scalar import PREDICATES, SIGNATURES, Scalar
from ircomp.targets import parse_target

HOST = parse_target("host")
RUNNABLE = ["host", "x86-64"] if HOST.arch == "x86_64" else ["host"]
TYPES = [type for type in SCALAR_TYPES.values() if type.name != "index"]
NARROW = [type for type in TYPES if type.kind == "float" and type.bits < 32]
INEXACT = {
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "sin", "cos", "tan", "sinh",
    "cosh", "tanh", "asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2", "erf", "erfc",
    "powf", "fpowi",
}  # fmt: skip
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class Case(NamedTuple):
    kind: Scalar
    types: tuple
    lanes: int
    #: The last operand, if it is a literal.
    last: object = None


def kernel(name, case, target, declarations):
    """``void name(i64 count, ptr result, ptr operands...)``, which maps the op over arrays."""
    code, lanes = Code(target, declarations), case.lanes
    with code.loop(i64(0), Operand("i64", "%count"), lanes) as i:
        operands = []
        for number, type in enumerate(case.types):
            place = code.offset(Operand("ptr", f"%x{number}"), memory_type(type), i)
            loaded = code.load(memory_type(type), lanes, place)
            operands.append(code.cast("trunc", loaded, register_type(type)))
        if case.last is not None:
            operands[-1] = constant(type, np.asarray(case.last).astype(type.dtype), lanes)
        type = case.kind.result_type(case.types)
        result = emit_scalar(code, case.kind, case.types, operands)
        assert (result.scalar, result.lanes) == (register_type(type), lanes)
        result = code.cast("zext" if type is I1 else "sext", result, memory_type(type))
        code.store(result, code.offset(Operand("ptr", "%result"), memory_type(type), i))
    parameters = "".join(f", ptr %x{number}" for number in range(len(case.types)))
    return (
        f"define void @{name}(i64 %count, ptr %result{parameters}) {{\n{code.text()}\nret void\n}}"
    )


def build(cases, target_name):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target, declarations = parse_target(target_name), {}
    kernels = [kernel(f"case{n}", case, target, declarations) for n, case in enumerate(cases)]
    module = llvm.parse_assembly("\n".join([*kernels, *declarations.values()]))
    module.triple = f"{target.arch}-unknown-linux-gnu"
    module.verify()
    machine = llvm.Target.from_triple(module.triple).create_target_machine(
        features=",".join(f"+{feature}" for feature in target.features),
        reloc="pic",
        codemodel="small",
    )
    return module, machine


def run(cases, target_name, inputs):
    """Each case with its operands and its result."""
    engine = llvm.create_mcjit_compiler(*build(cases, target_name))
    engine.finalize_object()
    for number, case in enumerate(cases):
        xs = inputs(case)
        xs = [np.resize(x, -(-len(x) // 64) * 64) for x in xs]
        if case.last is not None:
            xs[-1][:] = case.last
        result = np.empty(len(xs[0]), case.kind.result_type(case.types).dtype)
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (1 + len(xs)))
        function = prototype(engine.get_function_address(f"case{number}"))
        function(len(result), result.ctypes.data, *(x.ctypes.data for x in xs))
        yield case, xs, result


def random_bits(type, count, rng):
    raw = rng.integers(0, 1 << min(type.bits, 8), count * type.bytes, np.uint8)
    if type.kind == "int":
        return wrapped(raw.view(f"i{type.bytes}"), type)
    x = raw.view(type.dtype)
    return np.where(np.isnan(x), np.asarray(np.nan).astype(type.dtype), x)  # None signals.


def special(type):
    if type.kind == "int":
        low = -(1 << type.bits - 1)
        numbers = [0, 1, -1, 2, -2, 3, 7, -7, type.bits - 1, type.bits, low, low + 1, ~low]
        return wrapped(np.array(numbers), type)
    info = ml_dtypes.finfo(type.dtype)
    sizes = [0, 0.5, 1, 1.5, 2.5, 3, 200, 2**31, 2**32, 2**63, 2**64, np.inf, np.nan]
    sizes = np.array([*sizes, info.max, info.smallest_normal, info.smallest_subnormal], np.float64)
    return np.concatenate([sizes, -sizes]).astype(type.dtype)


def mixed_inputs(case):
    """Every combination of special values, then any bits, then moderate numbers."""
    rng = np.random.default_rng(0)
    grids = np.meshgrid(*(special(type) for type in case.types))
    xs = []
    for type, grid in zip(case.types, grids):
        moderate = rng.normal(size=256) * 10.0 ** rng.integers(-1, 3, 256)
        moderate = wrapped(moderate, type) if type.kind == "int" else moderate.astype(type.dtype)
        xs.append(np.concatenate([grid.ravel(), random_bits(type, 512, rng), moderate]))
    return xs


def ulps(actual, exact):
    """The error in units of the last place. Infinity counts as the number after the largest."""
    info = ml_dtypes.finfo(actual.dtype)
    beyond = min(2.0 * 2.0 ** (info.maxexp - 1), np.finfo(np.float64).max)
    actual, exact = (np.clip(x.astype(np.float64), -beyond, beyond) for x in (actual, exact))
    exponent = np.frexp(np.maximum(np.abs(exact), float(info.smallest_normal)))[1]
    error = np.abs(actual - exact) / np.ldexp(float(info.eps), exponent - 1)
    return np.where(np.isnan(actual) & np.isnan(exact), 0, error)


def check(cases, target_name, inputs=mixed_inputs):
    failures = []
    for case, xs, actual in run(cases, target_name, inputs):
        expected = evaluate(case.kind, case.types, xs)
        bits = [x.view(np.uint8).reshape(len(x), -1) for x in (actual, expected.copy())]
        right = (bits[0] == bits[1]).all(axis=1) | (np.isnan(actual) & np.isnan(expected))
        if actual.dtype.name.startswith(("float4", "float6")) and not case.kind.to:
            right |= (actual == 0) & (expected == 0)  # NaN, of either sign, becomes a zero.
        if case.kind.op.partition(".")[2] in INEXACT:
            close = ulps(actual, expected) <= (4 if actual.itemsize >= 4 else 1)
            right |= close & (np.signbit(actual) == np.signbit(expected))
        if not right.all():
            at = np.argmin(right)
            failures.append(f"{case}: {[x[at] for x in xs]} gave {actual[at]}, not {expected[at]}")
    assert not failures, "\n".join(failures)


def every_use():
    """Each row of the table on every combination of types that it takes."""
    for op, signature in SIGNATURES.items():
        letters, result = signature.split(":")
        distinct = sorted(set(letters))
        for chosen, to, predicate in itertools.product(
            itertools.product(TYPES, repeat=len(distinct)),
            TYPES if result.isupper() else [None],
            PREDICATES.get(op, [None]),
        ):
            kind = Scalar(op, to, predicate)
            types = tuple(chosen[distinct.index(letter)] for letter in letters)
            try:
                kind.result_type(types)
            except Error:
                continue
            if not (to and "complex" in (to.kind, types[0].kind)):
                yield kind, types


USES = list(every_use())


def test_every_op_has_a_use():
    assert {kind.op for kind, _ in USES} == set(SIGNATURES)


@pytest.mark.slow
def test_every_op_on_every_type():
    """Each op meets each type and predicate once, in a scalar or a vector on one of the targets."""
    rng = np.random.default_rng(0)
    chosen = {}
    for kind, types in (USES[number] for number in rng.permutation(len(USES))):
        for detail in (types[0], types[-1], kind.predicate, ("to", kind.to)):
            chosen.setdefault((kind.op, detail), (kind, types))
    uses = list(dict.fromkeys(chosen.values()))
    for number, target in enumerate(RUNNABLE):
        share = uses[number :: len(RUNNABLE)]
        check([Case(*use, int(rng.choice([1, 2]))) for use in share], target)


def uses_of(*types):
    return [(kind, ts) for kind, ts in USES if {*ts, kind.to} <= {*types, I1, None}]


@pytest.mark.parametrize("target", RUNNABLE)
def test_common_types_in_scalars_and_wide_vectors(target):
    check([Case(*use, lanes) for use in uses_of(F32, I8) for lanes in (1, 16)], target)


def test_literal_operands():
    numbers = {"int": [0, 1, -1, 3, -7, 40], "float": [0.0, -0.0, 0.5, 3, -6, np.nan]}
    ops = "divsi remsi ceildivsi floordivsi ceildivui shli ipowi fpowi powf maximumf minimumf"
    cases = [
        Case(kind, types, 4, number)
        for kind, types in uses_of(F32, F64, BF16, I32)
        if kind.op.partition(".")[2] in ops.split() and I1 not in types
        for number in numbers[types[-1].kind]
    ]
    check(cases, "host")


@pytest.mark.parametrize("type", [F32, F64, BF16])
def test_the_interpreter_raises_to_one_half_as_pow_does(type):
    bases = [-math.inf, -0.0, 4.0]
    operands = [np.array(bases, type.dtype), np.array(0.5, type.dtype)]
    got = evaluate(Scalar("math.powf"), (type, type), operands)
    assert got.tobytes() == np.array([math.pow(x, 0.5) for x in bases], type.dtype).tobytes()


def test_the_interpreter_takes_a_scalar_as_it_takes_an_array_of_it():
    edges = [0.0, -0.0, 0.5, -0.5, 1, -1, 2, 3, np.inf, -np.inf, np.nan]
    for kind, types in uses_of(F32, F64):
        if types in ((F32, F32), (F64, F64)) and kind.op != "complex.create":
            xs = np.array(edges, types[0].dtype)
            for x, order in itertools.product(xs, (1, -1)):
                one, many = (
                    evaluate(kind, types, [xs, other][::order]).astype(np.float64)
                    for other in (np.asarray(x), np.full_like(xs, x))
                )
                np.testing.assert_allclose(one, many, rtol=1e-15, err_msg=f"{kind.op} {x}")
                assert (np.signbit(one) == np.signbit(many))[one == 0].all(), (kind.op, x)


def test_small_literal_powers_are_products():
    for op, type in [("math.powf", F32), ("math.powf", F16), ("math.fpowi", I64)]:
        types = (F32 if type is I64 else type, type)
        text = kernel("cube", Case(Scalar(op), types, 8, 3), parse_target("x86-64-v3"), {})
        assert text.count("fmul") == 2 and "call" not in text


def rounding_inputs(case):
    """Every code of a narrow float; or in f32 each one, each tie, and their neighbours."""
    type = case.kind.to if case.types[0] is F32 else case.types[0]
    codes = np.arange(1 << type.bits).astype(f"u{type.bytes}").view(type.dtype)
    if case.types[0] is type:
        return [codes]
    values = np.unique(codes.astype(np.float64))
    values = values[np.isfinite(values)]
    beyond = values[-1] + (values[-1] - values[-2]) / 2
    points = np.r_[values, (values[1:] + values[:-1]) / 2, beyond, -beyond].astype(np.float32)
    return [np.r_[points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)]]


@pytest.mark.parametrize("target", RUNNABLE)
def test_narrow_floats_convert_as_ml_dtypes_does(target):
    cases = [Case(Scalar("arith.extf", F32), (type,), 8) for type in NARROW]
    cases += [Case(Scalar("arith.truncf", type), (F32,), 8) for type in NARROW]
    check(cases, target, rounding_inputs)


def dense_inputs(case):
    everywhere = np.arange(0, 2**32, 65521).astype(np.uint32).view(np.float32)
    near_roots = np.arange(1, 2**23, 997) * (np.pi / 2)
    ranges = [np.linspace(-limit, limit, 30001) for limit in (5, 160)]
    return [np.concatenate([everywhere, near_roots, *ranges, special(F32)], dtype=np.float32)]


@pytest.mark.parametrize("target", RUNNABLE)
def test_vector_transcendentals_are_within_4_ulp(target):
    names = ["exp", "exp2", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"]
    names += ["atan", "asin", "acos"]
    cases = [Case(Scalar(f"math.{name}"), (F32,), 32) for name in names]
    for name, (_, (x,), actual) in zip(names, run(cases, target, dense_inputs)):
        function = np.vectorize(math.erf) if name == "erf" else getattr(np, name)
        assert ulps(actual, function(x.astype(np.float64))).max() <= 4, name
        if name in ("tanh", "erf"):  # GELU multiplies 1 + erf(x) by x, however large.
            assert (actual[x < -10] == -1).all() and (actual[x > 10] == 1).all()
            assert np.nanmax(np.abs(actual)) == 1
        if name == "exp":  # Masked scores must get no weight.
            assert (actual[x < -105] == 0).all() and (actual[x == 0] == 1).all()


def test_the_interpreter_rounds_fma_once():
    x = np.float64(1 + 2**-52)
    assert evaluate(Scalar("math.fma"), [F64] * 3, [x, x, -(x * x)]) == 2.0**-104


@pytest.mark.parametrize("target", ["x86-64", "x86-64-v3", "x86-64-v4", "armv8-a"])
def test_only_libm_is_called(target, tmp_path):
    conversions = [use for use in uses_of(F16, BF16, F32, F64, I64) if use[0].to]
    cases = [Case(*use, 2) for use in conversions] + [Case(Scalar("math.exp"), (F32,), 64)]
    cases += [Case(kind, types, 1) for kind, types in uses_of(F16, I64) if not kind.predicate]
    module, machine = build(cases, target)
    (tmp_path / "ops.o").write_bytes(machine.emit_object(module))
    undefined = subprocess.check_output(["nm", "-uj", tmp_path / "ops.o"], text=True).split()
    libm = ctypes.CDLL("libm.so.6")
    assert "atanhf" in undefined
    assert [name for name in undefined if not hasattr(libm, name)] == []
