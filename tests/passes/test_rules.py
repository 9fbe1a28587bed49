"""Rules of ircomp.rewrite, whose functions get their tensors as NumPy would need them."""

import runpy

import numpy as np
import pytest
from commands import EXAMPLES

import ircomp
from ircomp.frontends.models import module_of
from ircomp.ir import F32, Function, TensorType
from ircomp.ops.builder import Builder
from ircomp.rewrite import Tensor, elementwise, lib, result_of, rule, total

EXAMPLE = runpy.run_path(str(EXAMPLES / "custom_pass.py"))
RANDOM = np.random.default_rng(0)
X, W = RANDOM.standard_normal((2, 3, 3), np.float32)


def module_with(formula, *arrays):
    b = Builder()
    types = [TensorType(x.shape, F32) for x in arrays]
    body = b.block(types, lambda *args: [formula(*(Tensor(b, x) for x in args)).value])
    return ircomp.parse(str(module_of(Function("main", body))))


def count(module, name):
    return sum(op.kind.name == name for op in module.functions[0].body.walk())


def test_transposes_cancel_only_if_they_undo_each_other():
    cube = RANDOM.standard_normal((2, 2, 2), np.float32)
    for second, left in (([2, 0, 1], 0), ([1, 2, 0], 1)):
        module = module_with(lambda x, to=second: x.transpose([1, 2, 0]).transpose(to), cube)
        merged = EXAMPLE["merge_transposes"](module)
        assert count(merged, "linalg.generic") == left
        expected = cube.transpose(1, 2, 0).transpose(second)
        np.testing.assert_array_equal(ircomp.interpret(merged)["main"](cube), expected)


@pytest.mark.parametrize(("shape", "is_folded"), [((3,), True), ((), True), ((3, 1), False)])
def test_a_scale_of_columns_is_folded_into_transposed_weights(shape, is_folded):
    scale = np.asarray(RANDOM.standard_normal(shape), np.float32)

    def formula(x):
        weights, factor = (lib.constant(x.b, data, F32) for data in (W, scale))
        return factor * lib.einsum([(x, "mk"), (weights, "nk")], "mn")

    module = module_with(formula, X)
    last = EXAMPLE["fold_scale"](module).functions[0].body.results[0].owner
    assert any(last.kind.reductions) == is_folded
    program = ircomp.compile(module, after={"normalize": EXAMPLE["fold_scale"]})
    np.testing.assert_allclose(program["main"](X), X @ W.T * scale, atol=1e-5)


def test_a_reduced_axis_comes_last():
    @rule(lambda x: total(elementwise("arith.negf", x)) | total(x))
    def again(x):
        return lib.sum_of(x, [-1]).reshape(x.shape[:-1])

    tall = RANDOM.standard_normal((5, 3), np.float32)
    module = module_with(lambda x: lib.sum_of(x, [0]).reshape([3]), tall)
    rewritten = again(module)
    assert str(rewritten) != str(module)
    np.testing.assert_allclose(ircomp.interpret(rewritten)["main"](tall), tall.sum(0), atol=1e-6)


def test_mistakes_in_a_rule_get_messages():
    with pytest.raises(ircomp.Error, match="the pattern has no 'y': it names x"):
        rule(lambda x: x + x)(lambda y: y)
    whole = rule(lambda x: result_of("tensor.extract_slice", x))(lambda x: x)
    with pytest.raises(ircomp.Error, match="gives tensor<3x3xf32> in place of tensor<2x3xf32>"):
        whole(module_with(lambda x: x.slice(0, 0, 2), X))
