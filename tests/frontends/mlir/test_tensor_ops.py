"""The tensor and flow ops that are lowered as they are read, and the other loops and branches."""

import numpy as np
import pytest
from both_ways import check, check_body, random

import ircomp


def test_making_and_updating_tensors():
    a = random(3, 4, dtype=np.int64)
    inserted, updated = a.copy(), a.copy()
    inserted[2, 1], updated[1:, 2:] = 77, a[:2, :2]
    check_body(
        """%zero = arith.constant 0 : index
        %one = arith.constant 1 : index
        %two = arith.constant 2 : index
        %r0 = tensor.insert %b into %a[%two, %one] : $A
        %r1 = tensor.splat %b : $1
        %r2 = tensor.generate {
          ^bb0(%i: index, %j: index):
          %x = tensor.extract %a[%j, %i] : $A
          tensor.yield %x : i64
        } : $2
        %corner = flow.tensor.slice %a[%zero, %zero for %two, %two] : $A -> tensor<2x2xi64>
        %r3 = flow.tensor.update %corner, %a[%one, %two] : tensor<2x2xi64> -> %a as $A""",
        [a, np.int64(77)],
        [inserted, np.full(5, 77), a.T, updated],
    )


def test_a_shape_that_depends_on_data():
    text = """func.func @main(%x: tensor<?xf32>, %shape: tensor<2xi32>) -> tensor<?x?xf32> {
      %y = tensor.reshape %x(%shape) : (tensor<?xf32>, tensor<2xi32>) -> tensor<?x?xf32>
      return %y : tensor<?x?xf32>
    }"""
    check(text, [random(12), np.int32([4, 3])], [random(12).reshape(4, 3)])
    with pytest.raises(ircomp.Error, match="number of elements"):
        ircomp.interpret(ircomp.parse(text))["main"](random(12), np.int32([5, 3]))


def test_bit_casts():
    a = np.random.default_rng(0).normal(size=(2, 4)).astype(np.float32)
    raw = a.view(np.uint8).reshape(-1)
    check_body(
        """%r0 = tensor.bitcast %a : $A to $0
        %r1 = flow.tensor.bitcast %a : $A -> $1
        %r2 = flow.tensor.bitcast %r1 : $1 -> $2
        %r3 = iree_tensor_ext.bitcast %a : $A -> $3
        %r4 = iree_tensor_ext.bitcast %r3 : $3 -> $4
        %nibbles = flow.tensor.bitcast %a : $A -> tensor<64xi4>
        %r5 = arith.extui %nibbles : tensor<64xi4> to $5""",
        [a],
        [
            a.view(np.int32),
            raw,
            a.view(np.int64),
            a.view(np.complex64),
            a,
            np.stack([raw & 15, raw >> 4], 1).ravel(),
        ],
    )


def test_forall():
    a = random(6, 4)
    check_body(
        """%r0 = scf.forall (%i, %j) = (0, 0) to (6, 4) step (2, 2) shared_outs(%o = %a) -> ($A) {
          %tile = tensor.extract_slice %a[%i, %j] [2, 2] [1, 1] : $A to tensor<2x2xf32>
          %square = arith.mulf %tile, %tile : tensor<2x2xf32>
          scf.forall.in_parallel {
            tensor.parallel_insert_slice %square into %o[%i, %j] [2, 2] [1, 1] : tensor<2x2xf32> into $A
          }
        }""",
        [a],
        [a * a],
    )


@pytest.mark.parametrize("n", [2, 9])
def test_affine_control_and_switch(n):
    check_body(
        """%n = arith.index_cast %a : i64 to index
        %r0 = affine.for %i = 1 to min affine_map<()[s] -> (s * 2, 12)>()[%n] step 2 iter_args(%sum = %a) -> (i64) {
          %next = affine.if affine_set<(i) : (i >= 3, i mod 3 == 0)>(%i) -> i64 {
            %term = arith.index_cast %i : index to i64
            %more = arith.addi %sum, %term : i64
            affine.yield %more : i64
          } else {
            affine.yield %sum : i64
          }
          affine.yield %next : i64
        }
        %r1 = scf.index_switch %n -> i64
        case 2 {
          scf.yield %r0 : i64
        }
        default {
          scf.yield %a : i64
        }""",
        [np.int64(n)],
        {2: [np.int64(5), np.int64(5)], 9: [np.int64(21), np.int64(9)]}[n],
    )
