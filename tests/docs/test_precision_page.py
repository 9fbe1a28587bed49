"""What docs/precision.md says of convolutions under int8."""

import numpy as np
import pytest
from onnx_models import model_of, node

import ircomp

RNG = np.random.default_rng(0)


def compiled_and_exact(channels, size, groups):
    x = RNG.standard_normal((2, channels, 8, 8), np.float32)
    filters = RNG.standard_normal((64, channels // groups, size, size), np.float32)
    nodes = [node("Conv", "x w", "y", strides=[2, 2], pads=[size // 2] * 4, group=groups)]
    model = model_of(nodes, {"x": x}, ["y"], {"w": filters})
    lower = ircomp.compile(model, precision="int8", threads=1)
    return x, lower["main"], ircomp.interpret(model)["main"]


@pytest.mark.parametrize(("size", "groups"), [(1, 1), (3, 1), (3, 2)])
def test_an_images_group_shares_one_scale(size, groups):
    x, lower, exact = compiled_and_exact(64, size, groups)
    x[0, 0, 0, 0], spoiled = 1e4, np.s_[0, : 64 // groups]
    errors = abs(lower(x) - exact(x))[..., 2:, 2:] / exact(x)[1].std()
    assert errors[spoiled].mean() > 0.5
    errors[spoiled] = 0
    assert 1e-3 < errors.max() < 0.1
    x[0, 0, 0, 0] = np.nan
    is_nan = np.isnan(lower(x))
    assert is_nan[spoiled].all() and is_nan.sum() == is_nan[spoiled].size


@pytest.mark.parametrize(("channels", "groups"), [(15, 1), (64, 64)])
def test_few_channels_stay_exact(channels, groups):
    x, lower, exact = compiled_and_exact(channels, 3, groups)
    np.testing.assert_allclose(lower(x), exact(x), atol=1e-4)
