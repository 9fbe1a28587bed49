"""Reductions that run on no matrix kernel."""

import numpy as np
from both_ways import check, random

SCALED_GROUPS = """
func.func @main(%a: tensor<4x?x32xf32>, %b: tensor<4x?x32xf32>, %s: tensor<4xf32>, %z: tensor<32xf32>) -> tensor<32xf32> {
  %y = linalg.generic {
      indexing_maps = [affine_map<(g, k, n) -> (g, k, n)>, affine_map<(g, k, n) -> (g, k, n)>,
                       affine_map<(g, k, n) -> (g)>, affine_map<(g, k, n) -> (n)>],
      iterator_types = ["reduction", "reduction", "parallel"]}
      ins(%a, %b, %s : tensor<4x?x32xf32>, tensor<4x?x32xf32>, tensor<4xf32>) outs(%z : tensor<32xf32>) {
    ^bb0(%x: f32, %w: f32, %scale: f32, %sum: f32):
      %product = arith.mulf %x, %w : f32
      %term = arith.mulf %product, %scale : f32
      %new = arith.addf %sum, %term : f32
      linalg.yield %new : f32
  } -> tensor<32xf32>
  return %y : tensor<32xf32>
}"""


def test_the_scale_of_an_empty_group_is_not_applied():
    empty, start = random(4, 0, 32), random(32)
    check(SCALED_GROUPS, [empty, empty, np.full(4, np.inf, np.float32), start], [start])
