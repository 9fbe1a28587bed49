"""The ops that ONNX Runtime's tools write, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import assert_same, by_runtime, model_of, node, one_node, results_of

import ircomp

pytest.importorskip("onnxruntime")

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def levels(*shape, dtype=np.int8):
    """Of 7 bits, since ONNX Runtime's sums of pairs saturate on AVX2."""
    return RNG.integers(0 if dtype is np.uint8 else -60, 60, shape, dtype)


def scales(*shape):
    return np.float32(RNG.uniform(0.005, 0.01, shape))


CONV, GEMM = [floats(1, 2, 5, 5), floats(3, 2, 3, 3), floats(3)], [floats(3, 4), floats(5, 4)]
IMAGE, ZERO = levels(1, 5, 5, 2, dtype=np.uint8), np.uint8(20)
LSTM = [floats(4, 2, 5), levels(2, 5, 12), levels(2, 3, 12), floats(2, 24), None, floats(2, 2, 3)]
LSTM += [None, None, scales(2, 12), np.zeros((2, 12), np.int8), scales(2), np.zeros(2, np.int8)]
TABLES = [levels(*shape, dtype=np.uint8) for shape in ((9, 4), (5, 4), (2, 4), (4,), (4,))]
IDS, MASK = np.int32([[3, 8, 1]]), np.int32([[1, 1, 0]])
CASES = [
    ("FusedConv", [*CONV, floats(1, 3, 3, 3)], 1, {"activation": "Relu"}),
    (
        "FusedConv",
        CONV,
        1,
        {"activation": "Clip", "activation_params": [0.0, 2.0], "strides": [2, 1]},
    ),
    ("FusedConv", CONV, 1, {"activation": "HardSigmoid", "activation_params": [0.1, 0.3]}),
    ("FusedGemm", GEMM, 1, {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.3}),
    ("FusedGemm", [*GEMM, floats(5)], 1, {"transB": 1, "alpha": 0.5, "activation": "Tanh"}),
    ("NhwcMaxPool", [IMAGE], 1, {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1]}),
    (
        "QLinearConv",
        [IMAGE, scales(), ZERO, levels(3, 2, 3, 3), scales(3), np.int8(0), scales(), ZERO],
        1,
        {"channels_last": 1},
    ),
    ("MatMulInteger16", [levels(2, 3, dtype=np.int16) * 99, levels(3, 4, dtype=np.int16)], 1, {}),
    ("DynamicQuantizeLSTM", LSTM, 3, {"hidden_size": 3, "direction": "bidirectional"}),
    (
        "QAttention",
        [
            levels(1, 3, 4, dtype=np.uint8),
            levels(4, 12),
            floats(12),
            scales(),
            scales(12),
            MASK,
            ZERO,
        ],
        1,
        {"num_heads": 2},
    ),
    (
        "QEmbedLayerNormalization",
        [IDS, MASK, *TABLES, MASK, *scales(5), *[ZERO] * 5],
        2,
        {"epsilon": 1e-5},
    ),
]


@pytest.mark.parametrize(("op", "operands", "outputs", "attributes"), CASES)
def test_as_in_onnx_runtime(op, operands, outputs, attributes):
    model, inputs = one_node(f"com.microsoft.{op}", operands, outputs, **attributes)
    assert_same(results_of(ircomp.interpret(model), inputs), by_runtime(model, inputs))


def test_a_model_for_one_cpu_is_refused_with_the_way_out():
    model = model_of([node("com.microsoft.nchwc.ReorderInput", "x", "y")], {"x": CONV[0]}, ["y"])
    with pytest.raises(ircomp.Error, match="save it at ORT_ENABLE_EXTENDED"):
        ircomp.read(model)
