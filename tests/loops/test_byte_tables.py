"""Quantized activations as tables of 256 bytes, against onnx.reference."""

import numpy as np
import pytest
from onnx_models import by_reference, model_of, node
from other_cpus import Unavailable, run_somewhere

import ircomp
from ircomp.loops.printer import loops_text
from ircomp.pipeline import generate
from ircomp.targets import Options, parse_target


@pytest.mark.parametrize("target", ["x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4", "armv8-a"])
def test_every_byte_in_whole_vectors_and_in_the_rest(target):
    x = np.arange(256 + 37).astype(np.uint8)
    constants = {"xs": np.float32(0.05), "xz": np.uint8(120)}
    constants |= {"ys": np.float32(0.029), "yz": np.int8(-110)}
    steps = [
        node("DequantizeLinear", "x xs xz", "real"),
        node("Sigmoid", "real", "gate"),
        node("Mul", "real gate", "gated"),
        node("QuantizeLinear", "gated ys yz", "y"),
    ]
    model = model_of(steps, {"x": x}, ["y"], constants, dims={"x": ["n"]})
    generated, lowered = generate(ircomp.read(model), Options(parse_target(target)))
    assert ("lookup(" in loops_text(lowered)) == (target != "x86-64")
    try:
        ((found,),) = run_somewhere(generated, [("main", [x])])
    except Unavailable as reason:
        pytest.skip(str(reason))
    np.testing.assert_array_equal(found, *by_reference(model, {"x": x}))
