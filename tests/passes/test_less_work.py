"""Slices move up through their producers, and pointwise products up through an upsampling."""

import numpy as np
import pytest
from onnx_models import assert_same, by_reference, model_of, node, results_of

import ircomp
from ircomp.analysis.bodies import is_matrix_product
from ircomp.ir import index
from ircomp.ops.structured import loop_extents
from ircomp.pipeline import options_of, passes_until, run_passes

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def multiplications(model, inputs, until):
    module = run_passes(ircomp.read(model), passes_until(until), options_of("host", "f32"))
    assert str(ircomp.parse(str(module))) == str(module)
    body = module.functions[0].body
    extents = (
        pair for arg, x in zip(body.args, inputs.values()) for pair in zip(arg.shape, x.shape)
    )
    sizes = {index.as_atom(extent): n for extent, n in extents if not isinstance(extent, int)}
    products = filter(is_matrix_product, body.ops)
    return sum(index.substitute(index.product(loop_extents(op)), sizes) for op in products)


def check(model, inputs, step, at_most):
    """``at_most`` is the share of the multiplications that may remain, or 1 if all must."""
    share = multiplications(model, inputs, step) / multiplications(model, inputs, "normalize")
    assert share == 1 if at_most == 1 else share <= at_most
    assert_same(results_of(ircomp.compile(model), inputs), by_reference(model, inputs))


def encoder_layer(ending, constants, dynamic, outputs=("y",), inputs=None):
    """Attention and an MLP on flattened rows, from ``x`` to ``z``, and then ``ending``."""
    weights = {name: normal(8, 8) / 3 for name in ("wq", "wk", "wv")}
    weights |= {"up": normal(8, 64) / 3, "down": normal(64, 8) / 8, "gain": normal(8)}
    shapes = {"heads": np.int64([0, 0, 2, 4]), "rows": np.int64([-1, 8])}
    nodes = [node("Shape", "x", "shape")]
    for name, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])):
        nodes += [
            node("MatMul", f"x w{name}", f"{name}0"),
            node("Reshape", f"{name}0 heads", f"{name}1"),
            node("Transpose", f"{name}1", name, perm=order),
        ]
    nodes += [
        node("MatMul", "q k", "scores"),
        node("Softmax", "scores", "shares"),
        node("MatMul", "shares v", "mixed"),
        node("Transpose", "mixed", "merged", perm=[0, 2, 1, 3]),
        node("Reshape", "merged shape", "attended"),
        node("Add", "attended x", "sum"),
        node("LayerNormalization", "sum gain", "normed"),
        node("Reshape", "normed rows", "flat"),
        node("Gemm", "flat up", "wide"),
        node("Relu", "wide", "active"),
        node("Gemm", "active down", "narrow"),
        node("Reshape", "narrow shape", "update"),
        node("Add", "update normed", "z"),
    ]
    inputs = {"x": normal(3, 12, 8), **(inputs or {})}
    dims = {"x": ["batch", "length", 8]} if dynamic else None
    return model_of(
        [*nodes, *ending], inputs, outputs, weights | shapes | constants, dims=dims
    ), inputs


def sliced(start, end, step=1):
    names = dict(zip(("start", "end", "axis", "step"), ([start], [end], [1], [step])))
    return [node("Slice", "z start end axis step", "y")], {k: np.int64(v) for k, v in names.items()}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "ending",
    [
        ([node("Gather", "z first", "y", axis=1)], {"first": np.int64(0)}),
        ([node("Gather", "z some", "y", axis=1)], {"some": np.int64([7, -1, 2])}),
        sliced(-1, 2**62),
        sliced(9, 0, -4),
    ],
    ids=["first", "gathered", "last", "backwards"],
)
def test_only_the_tokens_that_are_read_go_through_a_layer(ending, dynamic):
    check(*encoder_layer(*ending, dynamic), "trim-unread", 0.4)


def test_places_may_come_with_the_call():
    ending = [node("Gather", "z places", "y", axis=1)]
    model, inputs = encoder_layer(ending, {}, True, inputs={"places": np.int64([[5], [0]])})
    check(model, inputs, "trim-unread", 0.4)
    with pytest.raises(ircomp.Error, match="range"):
        ircomp.compile(model)["main"](inputs["x"], np.int64([[12], [0]]))


def test_a_tensor_with_another_reader_stays_whole():
    check(*encoder_layer(*sliced(0, 1), False, outputs=("y", "z")), "trim-unread", 1)


def test_a_slice_stops_at_an_op_that_mixes_its_axis():
    ending, constants = sliced(0, 1)
    ending = [node("Softmax", "z", "mixed_tokens", axis=1), *ending]
    ending[1].input[0] = "mixed_tokens"
    check(*encoder_layer(ending, constants, False), "trim-unread", 1)


def decoder_head(mode, dynamic, between=(), taps=1, outputs=("y",)):
    nodes = [
        node("Resize", "small - scales", "large", mode=mode),
        *between,
        node("Concat", f"skip {between[-1].output[0] if between else 'large'}", "both", axis=1),
        node("Conv", "both filters bias", "y", pads=[taps // 2] * 4),
    ]
    inputs = {"small": normal(2, 12, 3, 5), "skip": normal(2, 4, 6, 10)}
    constants = {"filters": normal(9, 16, taps, taps), "bias": normal(9)}
    dims = {"small": ["n", 12, "h", "w"], "skip": ["n", 4, "H", "W"]} if dynamic else None
    constants["scales"] = np.float32([1, 1, 2, 2])
    return model_of(nodes, inputs, outputs, constants, dims=dims), inputs


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_channels_are_mixed_before_they_are_upsampled(mode, dynamic):
    model, inputs = decoder_head(mode, dynamic)
    check(model, inputs, "shrink-products", 0.7)
    if dynamic:
        with pytest.raises(ircomp.Error):
            ircomp.compile(model)["main"](normal(2, 12, 4, 5), inputs["skip"])


@pytest.mark.parametrize(
    "change",
    [{"between": [node("Relu", "large", "bent")]}, {"taps": 3}, {"outputs": ("y", "large")}],
    ids=["not linear", "not pointwise", "needed anyway"],
)
def test_other_products_stay_after_an_upsampling(change):
    check(*decoder_head("linear", False, **change), "shrink-products", 1)


@pytest.mark.parametrize(("rows", "dispatches"), [(3001, 1), (100, 2)])
@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_the_products_of_an_mlp_share_a_dispatch_if_its_middle_is_large(
    rows, dispatches, precision
):
    nodes = [
        node("MatMul", "x up", "wide"),
        node("Relu", "wide", "active"),
        node("MatMul", "active down", "update"),
        node("Add", "update x", "y"),
    ]
    inputs, weights = {"x": normal(rows, 20)}, {"up": normal(20, 100), "down": normal(100, 20)}
    model = model_of(nodes, inputs, ["y"], weights)
    module = run_passes(
        ircomp.read(model), passes_until("form-dispatches"), options_of("host", "f32")
    )
    assert str(module).count("flow.dispatch.region") == dispatches
    found = results_of(ircomp.compile(model, precision=precision), inputs)
    assert_same(found, by_reference(model, inputs), 1e-4 if precision == "f32" else 2e-2)


def test_an_upsampling_that_is_weighted_by_its_own_source_is_not_linear():
    weights, x = RANDOM.integers(-3, 3, (4, 4)).astype(np.float32), normal(4, 3)
    text = f"""
    func.func @main(%x: tensor<4x3xf32>) -> tensor<4x12xf32> {{
      %weights = arith.constant dense<{weights.tolist()}> : tensor<4x4xf32>
      %zeros = arith.constant dense<0.0> : tensor<4x12xf32>
      %large = linalg.generic {{
        indexing_maps = [affine_map<(c, p) -> (0, p floordiv 4)>, affine_map<(c, p) -> (c, p)>],
        iterator_types = ["parallel", "parallel"]
      }} ins(%x : tensor<4x3xf32>) outs(%zeros : tensor<4x12xf32>) {{
      ^bb0(%gate: f32, %unused: f32):
        %c = linalg.index 0 : index
        %p = linalg.index 1 : index
        %source = affine.apply affine_map<(p) -> (p floordiv 4)>(%p)
        %pixel = tensor.extract %x[%c, %source] : tensor<4x3xf32>
        %gated = arith.mulf %pixel, %gate : f32
        linalg.yield %gated : f32
      }} -> tensor<4x12xf32>
      %y = linalg.generic {{
        indexing_maps = [affine_map<(f, p, c) -> (c, p)>, affine_map<(f, p, c) -> (f, c)>,
                         affine_map<(f, p, c) -> (f, p)>],
        iterator_types = ["parallel", "parallel", "reduction"]
      }} ins(%large, %weights : tensor<4x12xf32>, tensor<4x4xf32>) outs(%zeros : tensor<4x12xf32>) {{
      ^bb0(%a: f32, %b: f32, %sum: f32):
        %product = arith.mulf %a, %b : f32
        %next = arith.addf %sum, %product : f32
        linalg.yield %next : f32
      }} -> tensor<4x12xf32>
      return %y : tensor<4x12xf32>
    }}"""
    found = ircomp.compile(ircomp.parse(text))["main"](x)
    assert_same([found], [weights @ (x * x[0]).repeat(4, 1)])
