"""State that one function stores and another only multiplies with is packed once."""

import numpy as np
import pytest

import ircomp
from ircomp import pipeline

MODULE = """
util.global private mutable @keys : tensor<?x?xf32>
func.func @keep(%keys: tensor<?x?xf32>) {
  util.global.store %keys, @keys : tensor<?x?xf32>
  return
}
func.func @add_product(%x: tensor<?x?xf32>, %sums: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %keys = util.global.load @keys : tensor<?x?xf32>
  %y = linalg.matmul ins(%x, %keys : tensor<?x?xf32>, tensor<?x?xf32>)
                     outs(%sums : tensor<?x?xf32>) -> tensor<?x?xf32>
  return %y : tensor<?x?xf32>
}"""


@pytest.mark.parametrize(("precision", "element"), [("f32", "f32"), ("int8", "f16")])
def test_it_has_the_encoding_of_its_product(precision, element):
    module, rng = ircomp.parse(MODULE), np.random.default_rng(0)
    options = pipeline.options_of("host", precision)
    kept = pipeline.run_passes(module, pipeline.passes_until("encode-state"), options).globals
    assert kept["keys"].encoding.operand == 1 and kept["keys"].element.name == element
    program = ircomp.compile(module, precision=precision)
    for rows, depth, columns in [(3, 70, 33), (1, 5, 100), (20, 64, 1)]:
        keys, x, sums = (
            rng.integers(-9, 9, shape).astype(np.float32)
            for shape in [(depth, columns), (rows, depth), (rows, columns)]
        )
        program["keep"](keys)
        np.testing.assert_array_equal(program.copy()["add_product"](x, sums), x @ keys + sums)


def test_a_reshape_that_changes_several_extents_is_no_renaming():
    reshape = """%stored = util.global.load @keys : tensor<?x?xf32>
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %rows = tensor.dim %stored, %c0 : tensor<?x?xf32>
      %columns = tensor.dim %stored, %c1 : tensor<?x?xf32>
      %keys = flow.tensor.reshape %stored
        : tensor<?x?xf32>{%rows, %columns} -> tensor<?x?xf32>{%columns, %rows}"""
    text = MODULE.replace("%keys = util.global.load @keys : tensor<?x?xf32>", reshape)
    program = ircomp.compile(ircomp.parse(text))
    keys, x = np.arange(24, dtype=np.float32).reshape(2, 12), np.eye(12, dtype=np.float32)
    program["keep"](keys)
    found = program["add_product"](x, np.zeros((12, 2), np.float32))
    np.testing.assert_array_equal(found, keys.reshape(12, 2))
