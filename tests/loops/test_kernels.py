"""Each path that a product or a reduction can take, at sizes that reach it."""

import numpy as np
import pytest
from both_ways import ELEMENTS, check_body, random, type_of
from commands import EXAMPLES
from lib_programs import module_for
from sketch import matrices_of

import ircomp
from ircomp import lib
from ircomp.backend.library import jit
from ircomp.passes.normalize import normalize
from ircomp.pipeline import generate
from ircomp.targets import Options, host_target, parse_target

ROW_MAXIMUM = """
func.func @main(%x: tensor<4x100xf32>, %v: tensor<4xf32>, %i: tensor<4xindex>) -> tensor<4xf32> {
  %r:2 = linalg.generic {
      indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i)>],
      iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<4x100xf32>) outs(%v, %i : tensor<4xf32>, tensor<4xindex>) {
  ^bb0(%in: f32, %best: f32, %where: index):
    %j = linalg.index 1 : index
    %larger = arith.maximumf %in, %best : f32
    %wins = arith.cmpf ogt, %in, %best : f32
    %at = arith.select %wins, %j, %where : index
    linalg.yield %larger, %at : f32, index
  } -> (tensor<4xf32>, tensor<4xindex>)
  return %r#0 : tensor<4xf32>
}
"""
LONG_SUM = """
func.func @main(%x: tensor<?xf32>, %init: tensor<f32>) -> tensor<f32> {
  %r = linalg.reduce { arith.addf } ins(%x : tensor<?xf32>) outs(%init : tensor<f32>) dimensions = [0]
  return %r : tensor<f32>
}
"""


@pytest.fixture(scope="module", params=[1, 3], ids="{} threads".format)
def matmul(request):
    options = Options(host_target(), poison_padding=True, guard_pages=True)
    module = ircomp.read(EXAMPLES / "dynamic_matmul.ir")
    return jit(generate(module, options)[0], request.param)["main"]


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        *[(1, 1, 1), (1, 5003, 67), (1, 7, 300), (301, 1, 4099), (3, 1, 5)],
        *[(203, 2, 97), (50, 8, 801), (2, 4111, 33), (7, 130, 1200), (1031, 301, 3)],
        *[
            (1027, 2, 33),
            (515, 3, 4099),
            (2, 4, 64),
            (5, 7, 4093),
            (61, 17, 70),
            (13, 40, 600),
            (3, 41, 600),
        ],
        *[(130, 515, 777), (0, 9, 9), (9, 0, 9), (9, 20, 0), (1, 9, 0), (9, 1, 0)],
    ],
)
def test_one_dynamic_program_multiplies_every_shape(matmul, m, n, k):
    rng = np.random.default_rng(m + n + k)
    a, b = (rng.integers(-8, 9, shape).astype(np.float32) for shape in ((m, k), (k, n)))
    np.testing.assert_array_equal(matmul(a, b), a @ b)


@pytest.mark.parametrize("element", ["i4", "i2"])
@pytest.mark.parametrize("weights_first", [False, True])
def test_versions_for_one_row_or_column_read_weights_that_share_bytes(element, weights_first):
    rng = np.random.default_rng(0)
    w, wide = rng.integers(-2, 2, (40, 40)), "tensor<40x40xf32>"
    free = "tensor<40x?xf32>" if weights_first else "tensor<?x40xf32>"
    factors = f"%w, %x : {wide}, {free}" if weights_first else f"%x, %w : {free}, {wide}"
    main = ircomp.compile(
        ircomp.parse(f"""
func.func @main(%x: {free}, %c: {free}) -> {free} {{
  %q = arith.constant dense<{w.tolist()}> : tensor<40x40x{element}>
  %w = arith.sitofp %q : tensor<40x40x{element}> to {wide}
  %r = linalg.matmul ins({factors}) outs(%c : {free}) -> {free}
  return %r : {free}
}}""")
    )["main"]
    for size in (1, 2, 70):
        x = rng.integers(-8, 9, (40, size) if weights_first else (size, 40)).astype(np.float32)
        np.testing.assert_array_equal(main(x, x), x + (w @ x if weights_first else x @ w))


def test_a_maximum_loses_its_unused_index_and_so_can_be_vectorized():
    text = str(normalize(ircomp.parse(ROW_MAXIMUM)))
    assert "arith.maximumf" in text and "arith.select" not in text


def test_a_long_sum_keeps_its_small_terms():
    x = np.full(3_000_001, 0.1, np.float32)
    total = ircomp.compile(ircomp.parse(LONG_SUM))["main"](x, np.float32(0))
    np.testing.assert_allclose(total, x.sum(dtype=np.float64), rtol=2e-5)


def test_attention_reads_both_factors_of_both_products_in_place():
    _, (compiled,) = generate(ircomp.read(EXAMPLES / "attention.ir"), Options(host_target()))
    matrices = [problem for problem, _ in matrices_of(compiled)]
    assert [(m.fills_lhs, m.fills_rhs) for m in matrices] == [(False, False)] * 2


def test_only_small_weights_take_the_saturating_instruction():
    """The two products differ in nothing but the range of their weights."""
    ops, weights = [], [np.full((8, 16), limit, np.int8) for limit in (64, -65)]
    for n, w in enumerate(weights):
        w[:, ::2] *= -1
        ops.append(f"""
  %w{n} = arith.constant dense<{w.tolist()}> : tensor<8x16xi8>
  %r{n} = linalg.generic {{indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (k, n)>, affine_map<(m, n, k) -> (m, n)>],
      iterator_types = ["parallel", "parallel", "reduction"]}} ins(%x, %w{n} : tensor<64x8xi8>, tensor<8x16xi8>) outs(%c : tensor<64x16xi32>) {{
  ^bb0(%a: i8, %b: i8, %s: i32):
    %u = arith.extui %a : i8 to i32
    %v = arith.extsi %b : i8 to i32
    %p = arith.muli %u, %v : i32
    %t = arith.addi %s, %p : i32
    linalg.yield %t : i32
  }} -> tensor<64x16xi32>""")
    results = "tensor<64x16xi32>, tensor<64x16xi32>"
    module = ircomp.parse(
        f"func.func @main(%x: tensor<64x8xi8>, %c: tensor<64x16xi32>) -> ({results}) {{"
        f"{''.join(ops)}\n  return %r0, %r1 : {results}\n}}"
    )
    _, (compiled,) = generate(module, Options(parse_target("x86-64-v3")))
    matrices = [problem for problem, _ in matrices_of(compiled)]
    assert [m.instruction.mnemonic for m in matrices] == ["vpmaddubsw", "pmaddwd"]
    x = np.full((64, 8), 255, np.uint8)
    for got, w in zip(ircomp.compile(module)["main"](x, np.zeros((64, 16), np.int32)), weights):
        np.testing.assert_array_equal(got, x.astype(np.int32) @ w)


@pytest.mark.parametrize("channels", [8, 70])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_softmax_down_the_columns_of_memory_runs_across_them(channels, dynamic):
    x = np.random.default_rng(0).standard_normal((3, 45, channels), np.float32)
    c = "?" if dynamic else channels
    stored, seen = f"tensor<3x45x{c}xf32>", f"tensor<3x{c}x45xf32>"
    module = ircomp.parse(f"""
func.func @main(%x: {stored}, %out: {seen}) -> {seen} {{
  %t = linalg.transpose ins(%x : {stored}) outs(%out : {seen}) permutation = [0, 2, 1]
  %r = linalg.softmax dimension(2) ins(%t : {seen}) outs(%out : {seen}) -> {seen}
  return %r : {seen}
}}""")
    generated, (function,) = generate(module, Options(host_target(), guard_pages=True))
    assert [
        version.launches[0].scratch.rows > 1 for (version,) in function.dispatches.values()
    ] == [True]
    powers = np.exp(x.transpose(0, 2, 1))
    expected = powers / powers.sum(2, keepdims=True)
    np.testing.assert_allclose(jit(generated, 2)["main"](x, expected), expected, rtol=1e-5)


@pytest.mark.parametrize("element", ["int8", "int16", "float32", "float64"])
def test_the_last_vector_of_a_row_stores_exactly_what_is_left(element):
    type = f"tensor<?x?x{ELEMENTS[element]}>"
    module = ircomp.parse(f"""
func.func @main(%x: {type}, %into: {type}) -> {type} {{
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %m = tensor.dim %x, %c0 : {type}
  %n = tensor.dim %x, %c1 : {type}
  %r = tensor.insert_slice %x into %into[0, 0] [%m, %n] [1, 1] : {type} into {type}
  return %r : {type}
}}""")
    main = ircomp.compile(module)["main"]
    for width in range(40):
        x, expected = random(3, width, dtype=element), np.full((3, 48), 77, element)
        found = main(x, expected)
        expected[:, :width] = x
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("fill", [0.0, 5.0])
def test_a_depthwise_convolution_is_right_inside_and_at_its_padded_border(fill):
    x, w = random(1, 9, 7, 44), random(5, 3, 44)
    padded = np.pad(x, [(0, 0), (2, 2), (1, 1), (0, 0)], constant_values=fill)
    expected = sum(padded[:, i : i + 9, j : j + 7] * w[i, j] for i in range(5) for j in range(3))
    body = f"""
  %fill = arith.constant {fill} : f32
  %p = tensor.pad %a low[0, 2, 1, 0] high[0, 2, 1, 0] {{
  ^bb0(%n: index, %h: index, %w: index, %channel: index):
    tensor.yield %fill : f32
  }} : $A to {type_of(padded)}
  %zeros = arith.constant dense<0.0> : $0
  %r0 = linalg.depthwise_conv_2d_nhwc_hwc ins(%p, %b : {type_of(padded)}, $B) outs(%zeros : $0) -> $0"""
    check_body(body, [x, w], [expected])


def test_rows_that_read_an_earlier_stage_are_not_summed_together():
    """The first normalization runs across the rows, and the second along them."""

    def normalized(x, scale):
        return lib.layer_norm(x, [-1], scale, None, 1e-6, centred=False)[0]

    def twice(x, y, scale):
        return [normalized(normalized(x.transpose([0, 2, 1]), scale) + y, scale)]

    def expected(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale

    rng = np.random.default_rng(0)
    x, y, scale = (rng.standard_normal(n, np.float32) for n in ((2, 32, 20), (2, 20, 32), 32))
    found = ircomp.compile(module_for(twice, [x, y, scale]))["main"](x, y, scale)
    np.testing.assert_allclose(found, expected(expected(x.mT) + y), atol=1e-5)
