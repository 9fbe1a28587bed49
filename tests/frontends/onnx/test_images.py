"""Ties and edges in resizing and sampling, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnx_models import assert_same, by_reference, by_runtime, model_of, node, one_node, results_of

import ircomp

pytest.importorskip("onnxruntime")


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.mark.parametrize(
    ("placing", "rounding"),
    [
        ("half_pixel", "round_prefer_floor"),
        ("half_pixel", "round_prefer_ceil"),
        ("half_pixel_symmetric", "floor"),
    ],
)
def test_nearest_ties(placing, rounding):
    attributes = {"coordinate_transformation_mode": placing, "nearest_mode": rounding}
    nodes = [node("Resize", "x0 - - x3", "y", **attributes)]
    model = model_of(nodes, {"x0": ramp(14), "x3": np.int64([19])}, ["y"], dims={"x0": ["n"]})
    program = ircomp.compile(model)
    for old, new in itertools.product([2, 6, 14, 22, 26], [3, 11, 19, 25, 38]):
        inputs = {"x0": ramp(old), "x3": np.int64([new])}
        assert_same(results_of(program, inputs), by_runtime(model, inputs))


def test_an_old_resize_rounds_up_where_it_shrinks():
    model, inputs = one_node("Resize", [ramp(5, 7), np.float32([0.6, 1.7])], opset=10)
    assert_same(results_of(ircomp.interpret(model), inputs), by_runtime(model, inputs))


def test_antialiasing_reads_only_its_windows():
    x = ramp(1, 1, 9, 13)
    x[..., 4, 6] = np.nan
    operands = [x, None, None, np.int64([1, 1, 9, 6])]
    model, inputs = one_node("Resize", operands, mode="linear", antialias=1)
    assert_same(results_of(ircomp.interpret(model), inputs), by_runtime(model, inputs))


def test_doubles_are_resized_as_doubles():
    x = np.random.default_rng(0).standard_normal(30)
    model, inputs = one_node("Resize", [x, None, None, np.int64([70])], mode="linear")
    assert_same(results_of(ircomp.interpret(model), inputs), by_reference(model, inputs), 1e-12)


def test_a_far_place_is_on_the_border():
    grid = np.float32([[[[1e8, -1], [1e8, 1e8], [-np.inf, 1]]]])
    model, inputs = one_node("GridSample", [ramp(1, 1, 4, 4), grid], padding_mode="border")
    assert results_of(ircomp.interpret(model), inputs)[0].ravel().tolist() == [3, 15, 12]


def test_too_few_sizes_are_refused():
    model, _ = one_node("Resize", [ramp(3, 4), None, None, np.int64([5])])
    with pytest.raises(ircomp.Error, match="expected 2 sizes"):
        ircomp.read(model)
