"""Whole products and convolutions on every kind of CPU, against NumPy."""

import platform
from types import SimpleNamespace
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from other_cpus import Unavailable, call_from_c, run_somewhere

import ircomp
from ircomp.backend.library import assembly
from ircomp.pipeline import generate
from ircomp.targets import Options, host_target, parse_target
from ircomp.targets.features import aarch64_features

FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}


class Form(NamedTuple):
    """``m`` is a number of rows, or an image's side if there is a ``window``."""

    m: int
    n: int
    k: int
    constant: bool = True
    dynamic: bool = False
    window: int = 0


FORMS = {
    "weights": Form(13, 70, 37),
    "arguments": Form(11, 35, 21, constant=False),
    "vector": Form(1, 70, 40),
    "few rows": Form(3, 33, 64),
    "few columns": Form(21, 3, 19),
    "dynamic": Form(15, 67, 29, constant=False, dynamic=True),
    "dynamic rows": Form(17, 40, 24, dynamic=True),
    "convolution": Form(7, 19, 8, window=3),
    "thin convolution": Form(6, 9, 3, window=2),
}


def values(name, shape, rng):
    """Integers reach the ends of their ranges. Sums of the floats are exact, even in bf16."""
    if name in FLOATS:
        return rng.integers(-1, 3, shape).astype(FLOATS[name])
    bits = int(name[1:])
    low, high = (0, 2**bits - 1) if name[0] == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    drawn = rng.integers(low, high, shape, endpoint=True)
    drawn = np.where(rng.random(shape) < 0.5, drawn, rng.choice([low, high], shape))
    return drawn.astype(f"{name[0]}{max(bits // 8, 1)}")


def conversion(value, name, to):
    source = name.replace("u", "i")
    if source == to:
        return "", value
    op = "extf" if name in FLOATS else "{}itofp" if to in FLOATS else "ext{}i"
    op = op.format("u" if name[0] == "u" else "s")
    return f"{value}.wide = arith.{op} {value} : {source} to {to}", f"{value}.wide"


def case(function, product, form):
    """The text of a function, its arguments, and its result."""
    (left, right, out), rng, w = product.split(), np.random.default_rng(1), form.window
    a = values(left, (form.m, form.m, form.k) if w else (form.m, form.k), rng)
    b = values(right, (w, w, form.k, form.n) if w else (form.k, form.n), rng)
    exact = np.float64 if out in FLOATS else np.int64
    wide = a.astype(exact), b.astype(exact)
    if w:
        windows = np.lib.stride_tricks.sliding_window_view(wide[0], (w, w), (0, 1))
        sums = np.einsum("hwkyx,yxkn->hwn", windows, wide[1])
        dims, places = "h, w, n, y, x, k", ["h + y, w + x, k", "y, x, k, n", "h, w, n"]
    else:
        sums, dims, places = wide[0] @ wide[1], "m, n, k", ["m, k", "k, n", "m, n"]
    c = values(out, sums.shape, rng)
    unknown = (0, 0, 0) if not form.dynamic else (1, 0, 1) if form.constant else (2, 2, 2)
    ta, tb, tc = (
        f"tensor<{'?x' * n}{''.join(f'{e}x' for e in x.shape[n:])}{name.replace('u', 'i')}>"
        for x, n, name in zip((a, b, c), unknown, (left, right, out))
    )
    listed = wide[1] if right not in FLOATS else b.astype(np.float64)
    listed = listed.astype(np.float64 if right in FLOATS else np.int64).tolist()
    weights = f"%b = arith.constant dense<{listed}> : {tb}" if form.constant else ""
    maps = ", ".join(f"affine_map<({dims}) -> ({place})>" for place in places)
    kinds = ['"parallel"'] * c.ndim + ['"reduction"'] * (3 if w else 1)
    (widen_x, x), (widen_y, y) = conversion("%x", left, out), conversion("%y", right, out)
    suffix = "f" if out in FLOATS else "i"
    text = f"""
    func.func @{function}(%a: {ta}, %c: {tc}{"" if form.constant else f", %b: {tb}"}) -> {tc} {{
      {weights}
      %r = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{", ".join(kinds)}]}}
          ins(%a, %b : {ta}, {tb}) outs(%c : {tc}) {{
      ^bb0(%x: {left.replace("u", "i")}, %y: {right.replace("u", "i")}, %z: {out}):
        {widen_x}
        {widen_y}
        %p = arith.mul{suffix} {x}, {y} : {out}
        %s = arith.add{suffix} %z, %p : {out}
        linalg.yield %s : {out}
      }} -> {tc}
      return %r : {tc}
    }}"""
    if right == "u4":
        b = (b.view(np.int8) << 4) >> 4
    return text, [a, c] if form.constant else [a, c, b], (sums + c.astype(exact)).astype(c.dtype)


def compiled(targets, products):
    """Generated code, calls, and what they should give."""
    cases = [case(f"f{n}", product, FORMS[form]) for n, (product, form) in enumerate(products)]
    module = ircomp.parse("\n".join(text for text, _, _ in cases))
    # Guard pages are no use under qemu-x86_64, whose vmaskmov reads the masked lanes too.
    guarded = "arm" in targets[0] or (len(targets) == 1 and "avx2" in host_target().features)
    first, *others = map(parse_target, targets)
    options = Options(first, tuple(others), poison_padding=True, guard_pages=guarded)
    generated, _ = generate(module, options)
    calls = [(f"f{n}", arguments) for n, (_, arguments, _) in enumerate(cases)]
    return generated, calls, [expected for _, _, expected in cases]


def check(run, generated, calls, expected):
    try:
        results = run(generated, calls)
    except Unavailable as reason:
        pytest.skip(str(reason))
    for (function, _), (got,), wanted in zip(calls, results, expected, strict=True):
        np.testing.assert_array_equal(got, wanted, function)


#: For each target, the products that take another path there than on the targets before it.
PRODUCTS = {
    "x86-64": [("f32 f32 f32", "weights"), ("u8 i8 i32", "few rows"), ("f16 f16 f32", "vector")],
    "x86-64-v2": [("i32 i32 i32", "few columns")],
    "x86-64-v3": [("i16 i16 i32", "arguments"), ("i64 i64 i64", "few rows")],
    "x86-64-v3+avxvnni": [("i8 i8 i32", "weights")],
    "x86-64-v4": [("f32 f32 f32", "convolution"), ("i8 u8 i32", "few rows"), ("f32 i4 f32", "vector")],
    "x86-64-v4+avx512vnni+avx512bf16": [
        ("i8 i8 i32", "convolution"), ("u8 i8 i32", "vector"), ("u8 u8 i32", "few columns"),
        ("i8 u8 i32", "few rows"), ("bf16 bf16 f32", "few rows"),
    ],
    "armv8-a": [("f32 f32 f32", "dynamic rows"), ("i8 u8 i32", "weights"), ("f32 i8 f32", "vector"), ("f64 f64 f64", "few columns")],
    "armv8.2-a+dotprod+fp16": [("u8 i8 i32", "thin convolution"), ("i8 u8 i32", "vector"), ("f16 f16 f16", "weights")],
    "armv8.6-a+i8mm+bf16": [("u8 i8 i32", "arguments"), ("u8 u8 i32", "convolution"), ("bf16 bf16 f32", "weights")],
    "wasm32": [("f32 f32 f32", "convolution"), ("u8 i8 i32", "dynamic rows"), ("f32 i4 f32", "vector"), ("f16 f16 f32", "dynamic")],
}  # fmt: skip


@pytest.mark.parametrize("target", PRODUCTS)
def test_products(target):
    check(run_somewhere, *compiled([target], PRODUCTS[target]))


def test_the_real_avx512_code_builds_with_its_instructions():
    products = [("i8 i8 i32", "few rows"), ("bf16 bf16 f32", "vector")]
    text = assembly(compiled(["x86-64-v4+avx512vnni+avx512bf16"], products)[0])
    assert "vpdpbusd\t%zmm" in text and "vdpbf16ps\t" in text


@pytest.mark.parametrize(
    ("targets", "cpus"),
    [
        (["armv8.6-a", "armv8-a", "armv8.2-a+dotprod"], ["cortex-a53", "neoverse-n1", "max"]),
        (["x86-64", "x86-64-v4+avx512vnni", "x86-64-v3"], ["Nehalem", "Haswell"]),
    ],
)
def test_each_cpu_finds_its_own_layout_in_one_library(targets, cpus):
    program = compiled(targets, [("i8 i8 i32", "few rows")])
    for cpu in cpus:
        check(lambda generated, calls, cpu=cpu: call_from_c(generated, calls, cpu), *program)


def test_names():
    assert (
        parse_target("armv8.6-a").features == parse_target("armv8.2-a+dotprod+i8mm+bf16").features
    )
    assert parse_target("x86-64+avx512vnni").features > parse_target("x86-64-v4").features
    assert parse_target("native") is host_target() and host_target().arch == platform.machine()
    for name, message in [("pentium", "unknown target"), ("armv8-a+avxvnni", "unknown extension")]:
        with pytest.raises(ircomp.Error, match=message):
            parse_target(name)


def test_an_aarch64_host_has_the_features_that_the_kernel_reports(monkeypatch):
    words = {16: 3 | 3 << 9 | 1 << 20 | -(1 << 31), 26: 1 << 13}
    monkeypatch.setattr("ctypes.CDLL", lambda name: SimpleNamespace(getauxval=words.get))
    assert aarch64_features() == {"neon", "fullfp16", "dotprod", "i8mm"}
