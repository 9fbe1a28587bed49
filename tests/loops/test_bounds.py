"""No access outside a tensor, and no work for a tensor that is empty."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest
from commands import output

import ircomp
from ircomp.backend.library import jit
from ircomp.pipeline import generate
from ircomp.targets import Options, host_target, parse_target
from ircomp.testing.checks import guarded, isolated

COMBINERS = {"minsi": np.min, "maxsi": np.max, "minui": np.min, "maxui": np.max, "addi": np.sum}
COMBINERS |= {"andi": np.bitwise_and.reduce, "ori": np.bitwise_or.reduce, "muli": np.prod}
FLOAT_COMBINERS = {"addf": np.sum, "maximumf": np.max, "minnumf": np.min}
TYPES = {
    "i8": "int8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "f16": "f2",
    "f32": "f4",
    "f64": "f8",
}
CASES = [(op, t) for t in TYPES for op in (COMBINERS if t[0] == "i" else FLOAT_COMBINERS)]


def reductions(extent):
    return "".join(
        f"""func.func @{op}_{t}(%a: tensor<{extent}x{t}>, %c: tensor<{t}>) -> tensor<{t}> {{
          %r = linalg.reduce {{ arith.{op} }} ins(%a : tensor<{extent}x{t}>) outs(%c : tensor<{t}>) dimensions = [0]
          return %r : tensor<{t}> }}"""
        for op, t in CASES
    )


@pytest.mark.parametrize(("extent", "lengths"), [("?", (1, 17, 255)), (77, (77,))])
def test_the_last_vector_of_a_reduction_stays_inside(extent, lengths):
    program = ircomp.compile(ircomp.parse(reductions(extent)), threads=1)

    def run_all():
        for (op, t), length in itertools.product(CASES, lengths):
            x = (np.arange(length) % 3 + 1).astype(TYPES[t])
            found = program[f"{op}_{t}"](guarded(x, at_end=True), x[0, ...])
            expected = (COMBINERS | FLOAT_COMBINERS)[op](np.append(x, x[0]))
            assert found == expected.astype(x.dtype), (op, t, length)

    assert isolated(run_all) == ""


def test_avx512_keeps_the_masks_of_its_loads():
    text = output("opt", "--emit", "asm", "--target", "x86-64-v4", stdin=reductions("?"))
    functions = re.findall(r"^dispatch\.\S+:.*?^\.Lfunc_end", text, re.S | re.M)
    blocks = [block for body in functions for block in re.split(r"^\.LBB\w+:", body, flags=re.M)]
    tails = [block for block in blocks if re.search(r"\), %[xyz]mm\d+ \{%k\d\} \{z\}", block)]
    whole_load = r"vmov(dq[ua]\d*|[ua]p[sd])\s+[-\d]*\((?!%r[isb]p)[^)]+\), %[xyz]mm\d+$"
    assert len(tails) >= len(CASES)
    assert not [block for block in tails if re.search(whole_load, block, re.M)]


EMPTY_WORK = {
    "elementwise": "%r = math.exp %a : !t",
    "softmax": "%r = linalg.softmax dimension(AXIS) ins(%a : !t) outs(%a : !t) -> !t",
    "sum": """%z = arith.constant dense<0.0> : tensor<f32>
      %s = linalg.reduce { arith.addf } ins(%a : !t) outs(%z : tensor<f32>) dimensions = [0, 1]
      %e = tensor.extract %s[] : tensor<f32>
      %ok = arith.cmpf oeq, %e, %e : f32
      cf.assert %ok, "not a number"
      %r = arith.negf %a : !t""",
    "sort": """%r = iree_linalg_ext.sort dimension(AXIS) outs(%a : !t) { ^bb0(%x: f32, %y: f32):
      %c = arith.cmpf olt, %x, %y : f32
      iree_linalg_ext.yield %c : i1 } -> !t""",
    "scan": """%first = tensor.empty(SIZE) : !row
      %r, %last = iree_linalg_ext.scan dimension(0) inclusive(true) ins(%a : !t) outs(%a, %first : !t, !row) {
      ^bb0(%x: f32, %y: f32):
      %c = arith.addf %x, %y : f32
      iree_linalg_ext.yield %c : f32 } -> !t, !row""",
    "matmul": """%w = tensor.empty() : tensor<0x0xf32>
      %r = linalg.matmul ins(%a, %w : !t, tensor<0x0xf32>) outs(%a : !t) -> !t""",
}


@pytest.mark.parametrize("body", EMPTY_WORK.values(), ids=EMPTY_WORK)
@pytest.mark.parametrize("static", [False, True])
def test_a_long_axis_of_an_empty_tensor_is_not_walked(body, static):
    shape, row = (f"{2**40}x0", "0") if static else ("?x?", "?")
    body = body.replace("AXIS", "0").replace("SIZE", "" if static else "%n")
    module = ircomp.parse(f"""!t = tensor<{shape}xf32>
      !row = tensor<{row}xf32>
      func.func @main(%a: !t) -> !t {{
        %n = arith.constant 0 : index
        {body}
        return %r : !t }}""")
    x = np.empty((2**40, 0), np.float32)

    def run_both():
        for engine in (ircomp.compile, ircomp.interpret):
            assert engine(module)["main"](x).shape == x.shape

    assert isolated(run_both) == ""


@pytest.mark.skipif("avx2" not in host_target().features, reason="this CPU has no AVX2")
def test_a_load_that_is_split_never_reads_the_half_that_is_masked_off():
    image, out = "tensor<?x?x?x?xf32>", "tensor<?x?x?x16xf32>"
    w = np.random.default_rng(0).integers(-2, 3, (3, 3, 8, 16)).astype(np.float32)
    module = ircomp.parse(f"""func.func @main(%x: {image}, %c: {out}) -> {out} {{
      %w = arith.constant dense<{w.tolist()}> : tensor<3x3x8x16xf32>
      %y = linalg.conv_2d_nhwc_hwcf ins(%x, %w : {image}, tensor<3x3x8x16xf32>) outs(%c : {out}) -> {out}
      return %y : {out} }}""")
    twice_as_wide = replace(parse_target("x86-64-v3"), vector_bytes=64, registers=32)
    main = jit(generate(module, Options(twice_as_wide))[0], 1)["main"]

    def run():
        x = guarded(np.ones((1, 11, 8, 8), np.float32), at_end=True)
        found = main(x, np.zeros((1, 9, 6, 16), np.float32))
        np.testing.assert_allclose(found, np.broadcast_to(w.sum((0, 1, 2)), found.shape), atol=1e-3)

    assert isolated(run) == ""
