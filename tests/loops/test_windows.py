"""Neighbouring windows that are reduced together."""

import numpy as np
import pytest
from onnx_models import assert_same, by_reference, model_of, node, results_of

import ircomp


@pytest.mark.parametrize(("taps", "stride", "dilation"), [(3, 1, 1), (5, 2, 1), (3, 1, 2)])
def test_a_depthwise_convolution_of_any_size_counts_its_padding(taps, stride, dilation):
    """A tap that is NaN spoils its channel everywhere, also where it meets the padding."""
    random = np.random.default_rng(0)
    filters = random.normal(size=(20, 1, taps, taps)).astype(np.float32)
    filters[3, 0, 0, 1] = filters[7, 0, -1, 0] = np.nan
    steps = {"strides": [stride] * 2, "dilations": [dilation] * 2}
    nodes = [
        node("Transpose", "x", "planes", perm=[0, 3, 1, 2]),
        node("Conv", "planes w", "sums", group=20, pads=[taps // 2 * dilation] * 4, **steps),
        node("Transpose", "sums", "y", perm=[0, 2, 3, 1]),
    ]
    sizes = [(1, 1), (2, 7), (1, 8), (6, 17), (3, 31)]
    images = [random.normal(size=(1, *size, 20)).astype(np.float32) for size in sizes]
    model = model_of(nodes, {"x": images[0]}, ["y"], {"w": filters}, dims={"x": [1, "h", "w", 20]})
    program = ircomp.compile(model)
    for x in images:
        assert_same(results_of(program, {"x": x}), by_reference(model, {"x": x}))
