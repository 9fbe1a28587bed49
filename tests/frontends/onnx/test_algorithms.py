"""Ops whose algorithm changes with the sizes or the data of a call."""

import numpy as np
import onnx
import pytest
from onnx_models import one_node

import ircomp


def compiled(text, opset=21):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> main {text}')
    return model, ircomp.compile(model)["main"]


def runtime_result(model, *arrays):
    session = pytest.importorskip("onnxruntime").InferenceSession(model.SerializeToString())
    return session.run(None, {x.name: array for x, array in zip(model.graph.input, arrays)})[0]


def boxes(rng, *shape, low, high):
    return np.sort(rng.uniform(low, high, (*shape, 2, 2)), -2).reshape(*shape, 4).astype("f4")


def test_roi_align_of_few_boxes_and_of_many():
    model, main = compiled("""(float[2, 9, 40, 30] x, float[n, 4] boxes, int64[n] images)
        => (float[n, 9, 3, 2] y) { y = RoiAlign<output_height = 3, output_width = 2>(x, boxes, images) }""")
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 9, 40, 30), "f4")
    for count, high in (2, 6), (40, 45):
        given = x, boxes(rng, count, low=-4, high=high), rng.integers(0, 2, count)
        given[1][0] = 3  # An empty box has no samples.
        np.testing.assert_allclose(main(*given), runtime_result(model, *given), atol=1e-5)
    assert main(x, np.zeros((0, 4), "f4"), np.zeros(0, "i8")).shape == (0, 9, 3, 2)


def test_suppression_with_ties_and_classes_in_which_nothing_passes():
    model, main = (
        compiled("""(float[2, n, 4] boxes, float[2, 3, n] scores, int64[1] most, float[1] least)
        => (int64[m, 3] y) <float[1] overlap = {0.3}> { y = NonMaxSuppression(boxes, scores, most, overlap, least) }""")
    )
    rng = np.random.default_rng(0)
    for count, most, least in (300, 20, 0.5), (300, 999, -9), (1, 1, -9), (50, 5, 9):
        scores = rng.standard_normal((2, 3, count), "f4").round(1)
        scores[0, 1] -= 8
        given = boxes(rng, 2, count, low=0, high=99), scores, np.int64([most]), np.float32([least])
        np.testing.assert_array_equal(main(*given), runtime_result(model, *given))


def test_determinants_of_any_size():
    _, main = compiled("(float[b, n, n] x) => (float[b] y) { y = Det(x) }")
    for shape in (3, 0, 0), (3, 1, 1), (11, 2, 2), (2, 19, 19):
        x = np.random.default_rng(0).standard_normal(shape, "f4")
        x[0, :, 1:2] = 0
        np.testing.assert_allclose(main(x), np.linalg.det(x.astype("f8")), rtol=1e-4)


@pytest.mark.skipif(not onnx.defs.has("GroupedMatMul"), reason="onnx is too old")
def test_grouped_matmul_with_an_unused_group():
    signature = (
        "(float[m, 5] x, float[4, 6, 5] w, int64[m, 2] g, float[4, 6] b) => (float[m, 2, 6] y)"
    )
    _, main = compiled(signature + "{ y = GroupedMatMul<transB = 1>(x, w, g, b) }", 29)
    rng = np.random.default_rng(0)
    x, w, bias = (rng.standard_normal(shape, "f4") for shape in ((9, 5), (4, 6, 5), (4, 6)))
    groups = rng.choice([0, 1, 3], (9, 2))
    wanted = np.einsum("mk,msnk->msn", x, w[groups]) + bias[groups]
    np.testing.assert_allclose(main(x, w, groups, bias), wanted, atol=1e-5)
    with pytest.raises(ircomp.Error, match="a group is out of range"):
        main(x, w, groups - 1, bias)


def test_a_transposed_convolution_refuses_padding_that_leaves_less_than_nothing():
    x, filters = np.ones((1, 2, 4), np.float32), np.ones((2, 1, 3), np.float32)
    model, _ = one_node("ConvTranspose", [x, filters], pads=[5, 2])
    with pytest.raises(ircomp.Error, match="the padding is longer than the result"):
        ircomp.compile(model)
