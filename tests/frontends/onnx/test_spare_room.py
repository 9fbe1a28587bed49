"""GroupQueryAttention does not read its cache beyond a sequence's length, or before its window."""

import numpy as np
import pytest
from onnx_models import HAS_RUNTIME, assert_same, by_runtime, model_of, node

import ircomp


@pytest.mark.skipif(not HAS_RUNTIME, reason="needs ONNX Runtime")
@pytest.mark.parametrize("room", [100, "room"])
def test_nan_beyond_the_length(room):
    rng, lengths = np.random.default_rng(0), np.int32([90, 7])
    shapes = {"q": (2, 1, 64), "k": (2, 1, 32), "v": (2, 1, 32)}
    shapes |= dict.fromkeys(["keys", "values"], (2, 2, 100, 16))
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    for batch, length in enumerate(lengths):
        inputs["keys"][batch, :, length:] = inputs["values"][batch, :, length:] = np.nan
    inputs |= {"lengths": lengths, "total": np.array(91, np.int32)}
    op = "com.microsoft.GroupQueryAttention"
    step = node(op, " ".join(inputs), "y new_keys new_values", num_heads=4, kv_num_heads=2)
    dims = dict.fromkeys(["keys", "values"], (2, 2, room, 16))
    model = model_of([step], inputs, ["y"], dims=dims)
    assert_same([ircomp.compile(model)["main"](**inputs)], by_runtime(model, inputs))


@pytest.mark.skipif(not HAS_RUNTIME, reason="needs ONNX Runtime")
@pytest.mark.parametrize("room", [300, "room"])
def test_nan_well_before_the_window(room):
    rng = np.random.default_rng(0)
    shapes = {"q": (2, 1, 64), "k": (2, 1, 32), "v": (2, 1, 32)}
    shapes |= dict.fromkeys(["keys", "values"], (2, 2, 300, 16))
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    inputs |= {"lengths": np.int32([290, 170]), "total": np.array(291, np.int32)}
    attributes = {"num_heads": 4, "kv_num_heads": 2, "local_window_size": 43}
    op = "com.microsoft.GroupQueryAttention"
    step = node(op, " ".join(inputs), "y new_keys new_values", **attributes)
    dims = dict.fromkeys(["keys", "values"], (2, 2, room, 16))
    model = model_of([step], inputs, ["y"], dims=dims)
    expected = by_runtime(model, inputs)
    inputs["keys"][:, :, :128] = inputs["values"][:, :, :128] = np.nan
    assert_same([ircomp.compile(model)["main"](**inputs)], expected)
