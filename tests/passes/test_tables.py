"""A loop over a stack of weights finds each matrix converted and packed."""

import numpy as np
import pytest
from sketch import ops

import ircomp
from ircomp import pipeline
from ircomp.targets import Options, parse_target

WEIGHTS = np.random.default_rng(0).standard_normal((3, 64, 64), np.float32) / 8
X = np.random.default_rng(1).standard_normal((5, 64), np.float32)


def layers(rounds, place="%i, 0, 0"):
    return f"""
    func.func @main(%x: tensor<5x64xf32>, %n: index) -> tensor<5x64xf32> {{
      %stack = arith.constant dense<"0x{WEIGHTS.tobytes().hex()}"> : tensor<3x64x64xf32>
      %zeros = arith.constant dense<0.0> : tensor<5x64xf32>
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c3 = arith.constant 3 : index
      %y = scf.for %i = %c0 to {rounds} step %c1 iter_args(%h = %x) -> tensor<5x64xf32> {{
        %entry = tensor.extract_slice %stack[{place}] [1, 64, 64] [1, 1, 1]
          : tensor<3x64x64xf32> to tensor<1x64x64xf32>
        %w = tensor.collapse_shape %entry [[0, 1], [2]] : tensor<1x64x64xf32> into tensor<64x64xf32>
        %next = linalg.matmul ins(%h, %w : tensor<5x64xf32>, tensor<64x64xf32>)
          outs(%zeros : tensor<5x64xf32>) -> tensor<5x64xf32>
        scf.yield %next : tensor<5x64xf32>
      }}
      return %y : tensor<5x64xf32>
    }}"""


@pytest.mark.parametrize("precision", ["f32", "bf16", "int8", "int4"])
def test_no_round_packs_its_weights(precision):
    options = Options(parse_target("x86-64-v3"), precision=precision)
    module = pipeline.run_passes(ircomp.parse(layers("%c3")), pipeline.PASSES, options)
    assert ops(module, "scf.for")
    assert all(np.prod(op.result.shape) < 64 * 64 for op in ops(module, "linalg.pack"))


@pytest.mark.parametrize(
    ("rounds", "precision", "error"),
    [("%c3", "f32", 1e-5), ("%c3", "int8", 0.04), ("%c3", "int4", 0.25), ("%n", "int8", 0.04)],
)
def test_each_round_has_its_own_weights(rounds, precision, error):
    found = ircomp.compile(ircomp.parse(layers(rounds)), precision=precision)["main"](X, 3)
    expected = X @ WEIGHTS[0] @ WEIGHTS[1] @ WEIGHTS[2]
    assert np.linalg.norm(found - expected) < error * np.linalg.norm(expected)


def test_an_entry_that_a_round_works_out_is_packed_ahead_and_clamped():
    picking = "%j = arith.muli %i, %n : index\n%entry ="
    module = ircomp.parse(layers("%n", "%j, 0, 0").replace("%entry =", picking))
    planned = pipeline.run_passes(module, pipeline.PASSES, Options(parse_target("x86-64-v3")))
    assert all(np.prod(op.result.shape) < 64 * 64 for op in ops(planned, "linalg.pack"))
    main = ircomp.compile(module)["main"]
    np.testing.assert_allclose(main(X, 2), X @ WEIGHTS[0] @ WEIGHTS[2], 1e-4, 1e-4)
    np.testing.assert_allclose(main(X, 3), X @ WEIGHTS[0] @ WEIGHTS[2] @ WEIGHTS[2], 1e-4, 1e-4)


def test_weights_that_depend_on_an_entry_beyond_their_stack():
    scaling = """
        %wide = arith.index_cast %i : index to i64
        %number = arith.sitofp %wide : i64 to f32
        %numbers = tensor.splat %number : tensor<64x64xf32>
        %scaled = arith.addf %w, %numbers : tensor<64x64xf32>
        %next = linalg.matmul ins(%x, %scaled"""
    text = layers("%n").replace("%next = linalg.matmul ins(%h, %w", scaling)
    found = ircomp.compile(ircomp.parse(text))["main"](X, 5)
    np.testing.assert_allclose(found, X @ (WEIGHTS[2] + 4), 1e-4, 1e-4)


def test_an_entry_that_the_counter_does_not_choose():
    main = ircomp.compile(ircomp.parse(layers("%c3", "%n, 0, 0")))["main"]
    expected = X @ np.linalg.matrix_power(WEIGHTS[2], 3)
    np.testing.assert_allclose(main(X, 2), expected, 1e-4, 1e-4)
