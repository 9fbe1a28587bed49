"""DequantizePacked, against ONNX's reference."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import ircomp
from ircomp import pipeline
from ircomp.lib.packed import FORMATS

pytestmark = pytest.mark.skipif(not onnx.defs.has("DequantizePacked"), reason="onnx is too old")


def product_with(format, size, depth=256):
    """No byte is above 47, so every float among them is finite and moderate."""
    raw = np.random.default_rng(0).integers(0, 48, size, np.uint8)
    nodes = [
        helper.make_node("DequantizePacked", ["raw"], ["w"], format=format, shape=[16, depth]),
        helper.make_node("Transpose", ["w"], ["columns"]),
        helper.make_node("MatMul", ["x", "columns"], ["y"]),
    ]
    x, y, w = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in (("x", [1, depth]), ("y", [1, 16]), ("w", [16, depth]))
    )
    graph = helper.make_graph(nodes, "main", [x], [y, w], [numpy_helper.from_array(raw, "raw")])
    return helper.make_model(graph)


@pytest.mark.parametrize(("name", "depth"), [("Q8_1", 64), ("Q8_K", 512), ("Q4_K", 256)])
def test_a_product_reads_the_stored_levels(name, depth):
    form, x = FORMATS[name], np.random.default_rng(1).normal(size=(1, depth)).astype(np.float32)
    model = product_with(
        f"gguf:{name.lower()}", 16 * depth // form.levels.count * form.bytes, depth
    )
    expected_y, expected_w = ReferenceEvaluator(model).run(None, {"x": x})
    y, w = ircomp.compile(model, precision="int8")["main"](x)
    np.testing.assert_array_equal(w, expected_w)
    assert np.linalg.norm(y - expected_y) < 0.03 * np.linalg.norm(expected_y)
    del model.graph.output[1]
    options = pipeline.options_of("x86-64-v3", "int8")
    assert '"scaled"' in str(pipeline.run_passes(ircomp.read(model), pipeline.PASSES, options))


def test_another_format_is_refused_by_name():
    with pytest.raises(ircomp.Error, match="gguf:iq1_s"):
        ircomp.compile(product_with("gguf:iq1_s", 16 * 50))
