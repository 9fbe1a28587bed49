"""Each path that a product or a reduction can take, at sizes that reach it."""

import numpy as np
import pytest
from commands import EXAMPLES

import ircomp
from ircomp.codegen.generated import Options
from ircomp.codegen.library import jit
from ircomp.passes.normalize import normalize
from ircomp.pipeline import generate
from ircomp.targets import host_target

DYNAMIC = """
func.func @main(%a: tensor<?x?xf32>, %b: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %m = tensor.dim %a, %c0 : tensor<?x?xf32>
  %n = tensor.dim %b, %c1 : tensor<?x?xf32>
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty(%m, %n) : tensor<?x?xf32>
  %init = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x?xf32>) -> tensor<?x?xf32>
  %c = linalg.matmul ins(%a, %b : tensor<?x?xf32>, tensor<?x?xf32>) outs(%init : tensor<?x?xf32>) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}
"""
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
    options = Options(poison_padding=True, guard_pages=True)
    return jit(generate(ircomp.parse(DYNAMIC), [host_target()], options)[0], request.param)["main"]


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        *[(1, 1, 1), (1, 5003, 67), (1, 7, 300), (301, 1, 4099), (3, 1, 5)],
        *[(203, 2, 97), (50, 8, 801), (2, 4111, 33), (7, 130, 1200), (1031, 301, 3)],
        *[(130, 515, 777), (0, 9, 9), (9, 0, 9), (9, 20, 0), (1, 9, 0), (9, 1, 0)],
    ],
)
def test_one_dynamic_program_multiplies_every_shape(matmul, m, n, k):
    rng = np.random.default_rng(m + n + k)
    a, b = (rng.integers(-8, 9, shape).astype(np.float32) for shape in ((m, k), (k, n)))
    np.testing.assert_array_equal(matmul(a, b), a @ b)


def test_a_maximum_loses_its_unused_index_and_so_can_be_vectorized():
    text = str(normalize(ircomp.parse(ROW_MAXIMUM)))
    assert "arith.maximumf" in text and "arith.select" not in text


def test_a_long_sum_keeps_its_small_terms():
    x = np.full(3_000_001, 0.1, np.float32)
    total = ircomp.compile(ircomp.parse(LONG_SUM))["main"](x, np.float32(0))
    np.testing.assert_allclose(total, x.sum(dtype=np.float64), rtol=2e-5)


def test_attention_reads_both_factors_of_both_products_in_place():
    _, (compiled,) = generate(ircomp.read(EXAMPLES / "attention.ir"), [host_target()])
    matrices = [m for d in compiled.dispatches for kernel in d.kernels for m in kernel.matrices]
    assert [(m.problem.fills_lhs, m.problem.fills_rhs) for m in matrices] == [(False, False)] * 2
