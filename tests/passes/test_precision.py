"""Lower precisions: their error against NumPy, their size, and their kernels on every target."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from commands import output
from onnx_models import by_reference, model_of, node
from other_cpus import Unavailable, run_somewhere

import ircomp
from ircomp import pipeline
from ircomp.analysis.bodies import is_matrix_product
from ircomp.analysis.state import values_that_meet_state
from ircomp.report.explain import report
from ircomp.sources import prepare
from ircomp.targets import Options, host_target, parse_target

#: Several times the error of rounding normally distributed numbers, but less than the next's.
BOUNDS = {"bf16": 0.005, "int8": 0.025, "int4": 0.11}
LOSSY = list(BOUNDS)
#: With the instruction that each takes for int8 and for int4.
TARGETS = {
    "x86-64": ("pmaddwd", "pmaddwd"),
    "x86-64-v3": ("vpmaddubsw", "vpmaddubsw"),
    "x86-64-v3+avxvnni": ("vpdpbusd", "vpdpbusd"),
    "x86-64-v4": ("vpmaddubsw", "vpmaddubsw"),
    "x86-64-v4+avx512vnni+avx512bf16": ("vpdpbusd", "vpdpbusd"),
    "armv8-a": ("smlal", "fmla"),
    "armv8.2-a+dotprod": ("sdot", "sdot"),
    "armv8.6-a": ("smmla", "sdot"),
}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def linear(w, rows="rows", dtype=np.float32):
    x = np.zeros((1, len(w)), dtype)
    nodes = [node("MatMul", "x w", "y")]
    return model_of(nodes, {"x": x}, ["y"], {"w": w.astype(dtype)}, dims={"x": [rows, len(w)]})


def compiled(model, precision, target="host", state=None):
    """The generated code, and the report on it."""
    module = prepare(model, None, state, None)
    options = Options(parse_target(target), precision=precision, poison_padding=True)
    generated, (lowered,) = pipeline.generate(module, options)
    return generated, report(lowered, generated)


def lowered(model, precision, until="lower-precision", target="host"):
    options = Options(parse_target(target), precision=precision)
    return pipeline.run_passes(ircomp.read(model), pipeline.passes_until(until), options)


def instructions(explained):
    return [matrix.instruction for dispatch in explained.dispatches for matrix in dispatch.matrices]


@pytest.mark.parametrize("precision", LOSSY)
@pytest.mark.parametrize(("depth", "columns"), [(256, 128), (69, 37)])
def test_a_matmul_stays_within_its_bound(precision, depth, columns):
    w = normal(depth, columns)
    function = ircomp.compile(linear(w), precision=precision)["main"]
    for rows in (1, 13, 300):
        x = normal(rows, depth)
        assert 1e-4 < error(function(x), x @ w) < BOUNDS[precision]
    assert function(normal(0, depth)).shape == (0, columns)


@pytest.mark.parametrize(("precision", "most"), [("bf16", 0.51), ("int8", 0.27), ("int4", 0.15)])
def test_the_weights_shrink(precision, most):
    w = normal(256, 128)
    assert compiled(linear(w), precision)[0].constant_bytes < most * w.nbytes


@pytest.mark.parametrize("precision", LOSSY)
@pytest.mark.parametrize("until", ["lower-precision", "fuse-encodings", "plan-memory"])
def test_the_ir_prints_parses_and_interprets(precision, until):
    x, w = normal(5, 64), normal(64, 48)
    text = str(lowered(linear(w), precision, until))
    assert str(ircomp.parse(text)) == text
    for engine in (ircomp.interpret, ircomp.compile):
        assert 1e-4 < error(engine(ircomp.parse(text))["main"](x), x @ w) < BOUNDS[precision]


def test_bf16_is_numpys_rounding():
    x, w = normal(7, 64), normal(64, 48)
    rounded_x, rounded_w = (a.astype(ml_dtypes.bfloat16).astype("f8") for a in (x, w))
    for target, expected in (("x86-64-v3", x @ rounded_w), ("armv8.6-a", rounded_x @ rounded_w)):
        module = lowered(linear(w), "bf16", target=target)
        np.testing.assert_allclose(ircomp.interpret(module)["main"](x), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_each_target_takes_its_best_instruction(target, precision):
    w = normal(96, 70)
    w[:, 0], w[:, 1] = 1, -1  # With a row of ones, these would saturate 16 bits.
    x = normal(15, 96)
    x[0] = 1
    generated, explained = compiled(linear(w), precision, target)
    assert instructions(explained) == [TARGETS[target][precision == "int4"]]
    check_elsewhere(generated, lowered(linear(w), precision, target=target), x, x @ w, precision)


def check_elsewhere(generated, module, x, expected, precision):
    try:
        (many,), (one,) = run_somewhere(generated, [("main", [x]), ("main", [x[:1]])])
    except Unavailable as reason:
        pytest.skip(str(reason))
    assert error(many, expected) < BOUNDS[precision]
    np.testing.assert_allclose(many, ircomp.interpret(module)["main"](x), atol=2e-3)
    np.testing.assert_allclose(one, many[:1], atol=2e-3)


@pytest.mark.parametrize(
    ("target", "mnemonic"),
    [("x86-64-v4+avx512bf16", "vdpbf16ps"), ("armv8.6-a", "bfmmla"), ("x86-64-v3", "vfmadd")],
)
def test_bf16_on_other_targets(target, mnemonic):
    x, w = normal(15, 96), normal(96, 70)
    generated, explained = compiled(linear(w), "bf16", target)
    assert instructions(explained) == [mnemonic]
    check_elsewhere(generated, lowered(linear(w), "bf16", target=target), x, x @ w, "bf16")


@pytest.mark.parametrize("precision", LOSSY)
def test_special_rows_leave_the_others_alone(precision):
    x, w = normal(6, 64), normal(64, 48)
    w[:, 7] = 0
    x[0], x[1, 3], x[2, 40], x[3, 5], x[4] = 0, np.nan, -np.inf, 1e6, x[4] * 1e-20
    for program in (
        ircomp.compile(linear(w), precision=precision),
        ircomp.interpret(lowered(linear(w), precision)),
    ):
        y = program["main"](x)
        assert not y[0].any() and not y[3:, 7].any()
        assert np.isnan(y[1]).all() and not np.isfinite(y[2]).any()
        for row in (3, 4, 5):
            assert error(y[row].astype("f8"), x[row].astype("f8") @ w) < 1.5 * BOUNDS[precision]


@pytest.mark.parametrize("precision", LOSSY)
def test_weights_that_are_not_finite_stay(precision):
    x, w = normal(3, 64), normal(64, 48)
    w[5, 6] = np.inf
    found = ircomp.compile(linear(w), precision=precision)["main"](x)
    np.testing.assert_allclose(found, x @ w, atol=1e-4)


def test_half_precision_models_and_weights_on_the_left():
    x, w = normal(9, 64), normal(64, 48)
    found = ircomp.compile(linear(w, dtype=np.float16), precision="int4")["main"](x.astype("f2"))
    assert found.dtype == np.float16 and 0.01 < error(found.astype("f4"), x @ w) < BOUNDS["int4"]
    left = model_of(
        [node("Gemm", "w x b", "y", transA=1, transB=1)], {"x": x}, ["y"], {"w": w, "b": x[:, 0]}
    )
    for precision in LOSSY:
        found = ircomp.compile(left, precision=precision)["main"](x)
        assert 1e-4 < error(found, w.T @ x.T + x[:, 0]) < BOUNDS[precision]


@pytest.mark.parametrize("precision", LOSSY)
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (3, 2)])
def test_convolutions(precision, size, stride):
    x = normal(2, 40, 9, 11) * np.float32([1, 100]).reshape(2, 1, 1, 1)
    constants = {"w": normal(48, 40, size, size), "b": normal(48)}
    nodes = [node("Conv", "x w b", "y", strides=[stride] * 2, pads=[size // 2] * 4)]
    model = model_of(nodes, {"x": x}, ["y"], constants)
    found = ircomp.compile(model, precision=precision)["main"](x)
    for ours, theirs in zip(found, *by_reference(model, {"x": x})):
        assert 1e-4 < error(ours, theirs) < BOUNDS[precision]


def language_model():
    """A tied embedding around a layer, with a running sum that can be state."""
    constants = {"table": normal(512, 64), "w": normal(64, 64) / 8}
    nodes = [
        node("Gather", "table ids", "x"),
        node("MatMul", "x w", "h"),
        node("Add", "h past", "present"),
        node("Gemm", "present table", "logits", transB=1),
    ]
    inputs = {"ids": np.array([3, 511, 0]), "past": np.zeros((3, 64), np.float32)}
    return model_of(nodes, inputs, ["logits", "present"], constants), inputs


@pytest.mark.parametrize(("precision", "most"), [("bf16", 0.51), ("int8", 0.3), ("int4", 0.3)])
@pytest.mark.parametrize("state", [None, {"past": "present"}])
def test_a_tied_embedding_is_stored_once(precision, most, state):
    model, inputs = language_model()
    # This target's tiles divide the extents. Others pad them, which would count here.
    generated, _ = compiled(model, precision, "x86-64-v4+avx512vnni+avx512bf16", state)
    assert generated.constant_bytes < most * 4 * (512 + 64) * 64
    function = ircomp.compile(model, precision=precision, state=state)["main"]
    found = function(inputs["ids"]) if state else function(**inputs)[0]
    assert 1e-4 < error(found, by_reference(model, inputs)[0]) < BOUNDS[precision]


@pytest.mark.parametrize(("target", "mnemonic"), [("x86-64-v3", "pmaddwd"), ("armv8.4-a", "sdot")])
def test_a_model_with_state_keeps_more_of_its_activations(target, mnemonic):
    model, inputs = language_model()
    generated, explained = compiled(model, "int8", target, {"past": "present"})
    assert instructions(explained) == [mnemonic] * 2
    try:
        ((found,),) = run_somewhere(generated, [("main", [inputs["ids"]])])
    except Unavailable as reason:
        pytest.skip(str(reason))
    assert error(found, by_reference(model, inputs)[0]) < 0.015


#: Ways in which the product ``y`` of ``x`` and ``w`` may have to do with the state.
STATE_USES = {
    "apart": ([node("Add", "past past", "present"), node("MatMul", "x w", "y")], False),
    "shares an input": ([node("Add", "past x", "present"), node("MatMul", "x w", "y")], False),
    "reads it": ([node("Add", "past x", "present"), node("MatMul", "present w", "y")], True),
    "goes into it": ([node("MatMul", "x w", "y"), node("Add", "past y", "present")], True),
    "meets it later": (
        [node("Add", "past x", "present"), node("MatMul", "x w", "q"), node("Mul", "q past", "y")],
        True,
    ),
}


@pytest.mark.parametrize(("nodes", "meets_state"), STATE_USES.values(), ids=STATE_USES)
def test_only_a_product_that_meets_state_keeps_more_bits(nodes, meets_state):
    inputs = {"x": normal(3, 64), "past": np.zeros((3, 64), np.float32)}
    model = model_of(nodes, inputs, ["y", "present"], {"w": normal(64, 64)})
    _, explained = compiled(model, "int8", "x86-64-v3", {"past": "present"})
    assert instructions(explained) == ["pmaddwd" if meets_state else "vpmaddubsw"]


def test_state_is_followed_through_a_loop_and_from_a_product_that_is_only_stored():
    square = "tensor<4x4xf32>"
    product = f": {square}, {square}) outs(%x : {square}) -> {square}"
    (function,) = ircomp.parse(f"""
    util.global private mutable @cache : {square}
    func.func @main(%x: {square}, %n: index) -> ({square}, {square}) {{
      %zero = arith.constant 0 : index
      %one = arith.constant 1 : index
      %keys = linalg.matmul ins(%x, %x {product}
      util.global.store %keys, @cache : {square}
      %y = scf.for %i = %zero to %n step %one iter_args(%h = %keys) -> {square} {{
        %inside = linalg.matmul ins(%h, %x {product}
        scf.yield %inside : {square}
      }}
      %after = linalg.matmul ins(%y, %x {product}
      %apart = linalg.matmul ins(%x, %x {product}
      return %after, %apart : {square}, {square}
    }}""").functions
    products = [op.result for op in function.body.walk() if is_matrix_product(op)]
    found = values_that_meet_state(function.body)
    assert [value.name for value in products if value in found] == ["keys", "inside", "after"]


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_activations_are_quantized_once_where_they_are_produced(precision):
    x, constants = normal(20, 64), {"scale": normal(64), "u": normal(64, 64), "v": normal(64, 64).T}
    nodes = [
        node("LayerNormalization", "x scale", "n"),
        node("MatMul", "n u", "a"),
        node("MatMul", "n v", "b"),
        node("Add", "b n", "c"),
    ]
    model = model_of(nodes, {"x": x}, ["a", "c"], constants)
    first, *others = compiled(model, precision)[1].dispatches
    assert [dispatch.kind for dispatch in others] == ["contraction"] * 2
    assert first.results[0] == "20x64xf32" and first.results[-1].endswith("xi8")
    found = ircomp.compile(model, precision=precision)["main"](x)
    for ours, theirs in zip(found, by_reference(model, {"x": x})):
        assert error(ours, theirs) < BOUNDS[precision]


def quantized_convolution(dtype, weight_zero):
    rng, x = np.random.default_rng(0), normal(1, 16, 7, 6)
    constants = {
        "xs": np.float32(0.02), "xz": dtype(37), "ws": rng.uniform(0.01, 0.02, 40).astype("f4"),
        "w": rng.integers(-128, 128, (40, 16, 3, 3), np.int8), "wz": np.full(40, weight_zero, np.int8),
    }  # fmt: skip
    nodes = [
        node("QuantizeLinear", "x xs xz", "q"),
        node("DequantizeLinear", "q xs xz", "d"),
        node("DequantizeLinear", "w ws wz", "f", axis=0),
        node("Conv", "d f", "y", pads=[1, 2, 0, 1]),
    ]
    return model_of(nodes, {"x": x}, ["y"], constants), x


@pytest.mark.parametrize(("dtype", "weight_zero"), [(np.uint8, 0), (np.int8, 0), (np.uint8, 5)])
def test_a_model_that_comes_quantized_runs_in_integers_and_is_left_alone(dtype, weight_zero):
    model, x = quantized_convolution(dtype, weight_zero)
    assert instructions(compiled(model, "f32", "x86-64-v4+avx512vnni")[1]) == ["vpdpbusd"]
    found = ircomp.compile(model)["main"](x)
    np.testing.assert_allclose(found, by_reference(model, {"x": x})[0], atol=1e-3)
    for precision in LOSSY:
        assert str(lowered(model, precision)) == str(lowered(model, "f32"))


@pytest.mark.parametrize(("bits", "block", "zeros"), [(4, 32, False), (4, 16, True), (4, 128, True), (8, 32, False), (2, 64, False)])  # fmt: skip
def test_weights_that_come_in_blocks_run_on_the_scaled_kernel(bits, block, zeros):
    rng, x, (columns, blocks) = np.random.default_rng(0), normal(7, 256), (40, 256 // block)

    def packed(fields):
        parts = fields.reshape(columns, -1, 8 // bits) << np.arange(0, 8, bits)
        return parts.sum(-1).astype(np.uint8)

    levels = rng.integers(0, 1 << bits, (columns, blocks, block))
    points = rng.integers(0, 1 << bits, (columns, blocks, 1)) if zeros else 1 << bits - 1
    scales = rng.uniform(0.5, 1, (columns, blocks, 1)).astype("f4")
    constants = {"w": packed(levels).reshape(columns, blocks, -1), "s": scales.ravel()}
    constants |= {"z": packed(points)} if zeros else {}
    attributes = {"K": 256, "N": columns, "bits": bits, "block_size": block}
    nodes = [node("com.microsoft.MatMulNBits", f"x {' '.join(constants)}", "y", **attributes)]
    model = model_of(nodes, {"x": x}, ["y"], constants)
    expected = x @ ((levels - points) * scales).reshape(columns, -1).T
    assert error(ircomp.compile(model)["main"](x), expected) < 1e-5
    assert 1e-4 < error(ircomp.compile(model, precision="int8")["main"](x), expected) < 0.01
    assert instructions(compiled(model, "int8", "x86-64-v3+avxvnni")[1]) == ["vpdpbusd"]


def test_an_unknown_precision_is_an_error():
    with pytest.raises(ircomp.Error, match="unknown precision 'fp8': choose f32, bf16"):
        ircomp.compile(linear(normal(4, 4)), precision="fp8")
    assert Options(host_target()).precision == "f32"


def test_the_commands_take_a_precision(tmp_path):
    x, w, path = normal(5, 64), normal(64, 48), tmp_path / "model.onnx"
    onnx.save(linear(w), path)
    np.save(tmp_path / "x.npy", x)
    given = ["--input", tmp_path / "x.npy"]
    text = output("check", path, "--precision", "int8", "--precision", "int4", *given)
    rows = {row.split()[0]: row.split() for row in text.splitlines()[2:]}
    assert list(rows) == ["f32", "int8", "int4"] and float(rows["f32"][-2]) == 0
    for mode in ([], ["--interpret"]):
        output("run", path, "--precision", "int4", *given, *mode, "--output", tmp_path / "y.npy")
        loss = error(np.load(tmp_path / "y.npy"), x @ w)
        assert loss == pytest.approx(float(rows["int4"][-2]), rel=0.05) and loss > 0.01
    explained = output("explain", path, "--precision", "int4", "--target", "x86-64-v3")
    assert "i8 × ui4, summed in i32 for each group" in explained and "2x32x48xi4" in explained


@pytest.mark.parametrize(("columns", "least", "most"), [(64, 1e-3, 1e-2), (4096, 1e-5, 1e-4)])
def test_a_table_has_a_second_byte_where_that_is_cheap(columns, least, most):
    constants, inputs = {"table": normal(512, 64), "w": normal(64, columns)}, {"ids": np.arange(9)}
    nodes = [node("Gather", "table ids", "rows"), node("MatMul", "rows w", "y")]
    model = model_of(nodes, inputs, ["rows", "y"], constants)
    rows, _ = ircomp.compile(model, precision="int8")["main"](**inputs)
    assert least < error(rows, constants["table"][:9]) < most
