"""The strategies that the cost model takes for special shapes, against onnx.reference."""

import numpy as np
import pytest
from onnx_models import assert_same, by_reference, model_of, node

import ircomp
from ircomp.backend.library import jit
from ircomp.pipeline import generate
from ircomp.report.explain import report
from ircomp.targets import Options, host_target


def normal(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


def dispatches_of(model, inputs, tolerance=1e-5):
    """Checks the result too."""
    options = Options(host_target(), poison_padding=True, guard_pages=True)
    generated, (lowered,) = generate(ircomp.read(model), options)
    assert_same([jit(generated, 2)["main"](**inputs)], by_reference(model, inputs), tolerance)
    return report(lowered, generated, list(inputs.values())).dispatches


def strategies_of(model, inputs):
    return [name for dispatch in dispatches_of(model, inputs) for name in dispatch.strategies]


@pytest.mark.parametrize(
    ("image", "filters", "attributes", "dims"),
    [
        ((1, 48, 23, 30), (40, 48, 3, 3), {"pads": [1, 1, 1, 1]}, None),
        ((2, 64, 9, 11), (64, 64, 3, 3), {"pads": [0, 1, 2, 1]}, ["n", 64, "h", "w"]),
        ((1, 64, 301), (64, 64, 7), {"dilations": [3], "pads": [9, 9]}, None),
    ],
)
def test_winograd(image, filters, attributes, dims):
    inputs, constants = {"x": normal(*image)}, {"w": normal(*filters), "b": normal(filters[0])}
    steps = [node("Conv", "x w b", "c", **attributes), node("Relu", "c", "y")]
    (strategy,) = strategies_of(model_of(steps, inputs, ["y"], constants, dims={"x": dims}), inputs)
    assert strategy.startswith("winograd")


@pytest.mark.parametrize(("rows", "columns"), [((2, 523), 3), ((77,), 2), ((1, 9), 4)])
def test_dot_products_for_a_few_outputs(rows, columns):
    inputs, constants = {"x": normal(*rows, 131)}, {"w": normal(131, columns), "b": normal(columns)}
    steps = [node("MatMul", "x w", "p"), node("Add", "p b", "y")]
    assert strategies_of(model_of(steps, inputs, ["y"], constants), inputs) == ["dots"]


def test_a_product_of_constants_that_are_repeated_over_a_dynamic_batch_is_not_run():
    inputs = {"x": normal(3, 20, 24)}
    constants = {"table": normal(1, 20, 32), "w": normal(32, 24), "ones": np.int64([1, 1])}
    steps = [
        node("Shape", "x", "batch", end=1),
        node("Concat", "batch ones", "repeats", axis=0),
        node("Tile", "table repeats", "repeated"),
        node("MatMul", "repeated w", "p"),
        node("Add", "x p", "y"),
    ]
    model = model_of(steps, inputs, ["y"], constants, dims={"x": ["batch", 20, 24]})
    assert [dispatch.kind for dispatch in dispatches_of(model, inputs)] == ["elementwise"]


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (5, 2), (5, 3), (9, 40)])
def test_a_factor_that_is_repeated_for_a_group_of_heads(rows, columns):
    module = ircomp.parse("""
    func.func @main(%q: tensor<6x?x64xf32>, %k: tensor<?x?x64xf32>, %sum: tensor<6x?x?xf32>)
        -> tensor<6x?x?xf32> {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %groups = tensor.dim %k, %c0 : tensor<?x?x64xf32>
      %keys = tensor.dim %k, %c1 : tensor<?x?x64xf32>
      %empty = tensor.empty(%groups, %keys) : tensor<?x3x?x64xf32>
      %repeated = linalg.broadcast ins(%k : tensor<?x?x64xf32>)
        outs(%empty : tensor<?x3x?x64xf32>) dimensions = [1]
      %heads = tensor.collapse_shape %repeated [[0, 1], [2], [3]]
        : tensor<?x3x?x64xf32> into tensor<?x?x64xf32>
      %y = linalg.batch_matmul_transpose_b ins(%q, %heads : tensor<6x?x64xf32>, tensor<?x?x64xf32>)
        outs(%sum : tensor<6x?x?xf32>) -> tensor<6x?x?xf32>
      return %y : tensor<6x?x?xf32>
    }""")
    q, k, start = normal(6, rows, 64), normal(2, columns, 64), normal(6, rows, columns)
    expected = start + q @ k.repeat(3, axis=0).transpose(0, 2, 1)
    assert_same([ircomp.compile(module)["main"](q, k, start)], [expected], 1e-5)
