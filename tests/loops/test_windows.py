"""Neighbouring windows that are reduced together."""

import numpy as np
import pytest
from both_ways import random
from onnx_models import assert_same, by_reference, model_of, node, results_of

import ircomp
from ircomp.backend.library import jit
from ircomp.loops.printer import loops_text
from ircomp.pipeline import generate
from ircomp.targets import Options, host_target
from ircomp.testing import Case
from ircomp.testing.checks import check_compiler, isolated


@pytest.mark.parametrize(("taps", "stride", "dilation"), [(3, 1, 1), (5, 2, 1), (3, 1, 2)])
def test_a_depthwise_convolution_of_any_size_counts_its_padding(taps, stride, dilation):
    """A tap that is NaN spoils its channel everywhere, also where it meets the padding."""
    rng = np.random.default_rng(0)
    filters = rng.normal(size=(20, 1, taps, taps)).astype(np.float32)
    filters[3, 0, 0, 1] = filters[7, 0, -1, 0] = np.nan
    steps = {"strides": [stride] * 2, "dilations": [dilation] * 2}
    nodes = [
        node("Transpose", "x", "planes", perm=[0, 3, 1, 2]),
        node("Conv", "planes w", "sums", group=20, pads=[taps // 2 * dilation] * 4, **steps),
        node("Transpose", "sums", "y", perm=[0, 2, 3, 1]),
    ]
    sizes = [(1, 1), (2, 7), (1, 8), (6, 17), (3, 31)]
    images = [rng.normal(size=(1, *size, 20)).astype(np.float32) for size in sizes]
    model = model_of(nodes, {"x": images[0]}, ["y"], {"w": filters}, dims={"x": [1, "h", "w", 20]})
    program = ircomp.compile(model)
    for x in images:
        assert_same(results_of(program, {"x": x}), by_reference(model, {"x": x}))


def test_a_row_shorter_than_a_group_is_not_read_past_its_ends():
    """The ninth channel is left over after a vector, and its loads depend on no loop over those."""
    text = """
    func.func @main(%x: tensor<1x9x3x9xi8>, %w: tensor<1x2x9xi8>, %z: tensor<?x?x?x?xi8>) -> tensor<?x?x?x?xi8> {
      %y = linalg.depthwise_conv_2d_nhwc_hwc {strides = dense<[2, 1]> : tensor<2xi64>}
        ins(%x, %w : tensor<1x9x3x9xi8>, tensor<1x2x9xi8>) outs(%z : tensor<?x?x?x?xi8>) -> tensor<?x?x?x?xi8>
      return %y : tensor<?x?x?x?xi8>
    }"""
    rng = np.random.default_rng(0)
    x, w, z = (rng.integers(-5, 5, n, np.int8) for n in ((1, 9, 3, 9), (1, 2, 9), (1, 5, 2, 9)))
    case = Case(ircomp.parse(text), (x, w, z))
    assert isolated(lambda: check_compiler(case, host_target(), 1, None)) == ""
    expected = z + x[:, ::2, :2] * w[0, 0] + x[:, ::2, 1:] * w[0, 1]
    np.testing.assert_array_equal(ircomp.compile(case.module)["main"](x, w, z), expected)


def test_a_term_that_uses_each_value_twice_is_not_written_out_as_a_tree():
    steps = 12
    doubling = "\n".join(f"%t{n + 1} = arith.addi %t{n}, %t{n} : i32" for n in range(steps))
    text = f"""
    func.func @main(%x: tensor<20x32xi32>, %w: tensor<3xi32>, %z: tensor<18x32xi32>) -> tensor<18x32xi32> {{
      %y = linalg.generic {{
          indexing_maps = [affine_map<(i, c, j) -> (i + j, c)>, affine_map<(i, c, j) -> (j)>, affine_map<(i, c, j) -> (i, c)>],
          iterator_types = ["parallel", "parallel", "reduction"]}}
          ins(%x, %w : tensor<20x32xi32>, tensor<3xi32>) outs(%z : tensor<18x32xi32>) {{
        ^bb0(%t0: i32, %unused: i32, %sum: i32):
          {doubling}
          %new = arith.addi %sum, %t{steps} : i32
          linalg.yield %new : i32
      }} -> tensor<18x32xi32>
      return %y : tensor<18x32xi32>
    }}"""
    generated, lowered = generate(ircomp.parse(text), Options(host_target()))
    assert loops_text(lowered).count("addi") < 2**steps
    x, w, z = (random(*shape, dtype=np.int32) for shape in ((20, 32), (3,), (18, 32)))
    expected = z + (x[:-2] + x[1:-1] + x[2:] << steps)
    np.testing.assert_array_equal(jit(generated, 1)["main"](x, w, z), expected)
