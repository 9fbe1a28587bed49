"""An op on f16 or bf16 gives what it gives on the same numbers in f32, rounded once."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_models import HAS_RUNTIME, by_reference, by_runtime, one_node, results_of

import ircomp

MS = "com.microsoft."
IDS = np.int32([[3, 1, 4, 1, 5, 2]])
HEADS = {"num_heads": 2}

#: The op, its operands, of which floats are given by their shapes, and its attributes.
CASES = [
    ("Sum", [(64,)] * 4, {}),
    ("Mean", [(64,)] * 3, {}),
    ("Einsum", [(6, 9), (9, 7), (7, 6)], {"equation": "ij,jk,kl->il"}),
    ("Einsum", [(9, 9), (9, 9)], {"equation": "ij,kl->ik"}),
    ("Einsum", [(40, 9)], {"equation": "ij->i"}),
    ("Gemm", [(8, 9), (9, 8), (8,)], {"alpha": 0.3, "beta": 0.7}),
    ("BatchNormalization", [(4, 32, 3), *[(32,)] * 4], {"training_mode": 1, "outputs": 3}),
    ("LRN", [(1, 6, 3, 3)], {"size": 3, "alpha": 0.7}),
    ("AveragePool", [(1, 2, 40)], {"kernel_shape": [3], "dilations": [2], "count_include_pad": 1}),
    ("Col2Im", [(1, 5, 30), np.int64([34]), np.int64([5])], {}),
    ("ReduceLogSumExp", [(64,)], {}),
    ("STFT", [(1, 40, 1), np.int64(4), (8,)], {}),
    ("MeanVarianceNormalization", [(2, 3, 4, 4)], {}),
    ("Shrink", [(64,)], {"bias": 0.3, "lambd": 0.1}),
    ("Swish", [(64,)], {"alpha": 1.3, "opset": 24}),
    ("SoftmaxCrossEntropyLoss", [(6, 9), np.int64(IDS[0])], {"outputs": 2}),
    ("AffineGrid", [(1, 2, 3), np.int64([1, 1, 5, 7])], {}),
    ("Attention", [(1, 2, 6, 8)] * 3, {"opset": 23, "outputs": 4}),
    (MS + "FusedMatMul", [(8, 9), (9, 8)], {"alpha": 0.3}),
    (MS + "SkipLayerNormalization", [(1, 4, 16)] * 2 + [(16,)] * 3, {}),
    (MS + "SkipSimplifiedLayerNormalization", [(1, 4, 16)] * 2 + [(16,)] * 2, {}),
    (MS + "EmbedLayerNormalization", [IDS, IDS % 2, (6, 16), (6, 16), (2, 16), (16,), (16,)], {"outputs": 3}),
    (MS + "MultiHeadAttention", [(1, 4, 16)] * 3 + [(48,)], HEADS),
    (MS + "Attention", [(1, 4, 6), (6, 48), (48,)], HEADS),
]  # fmt: skip


@pytest.mark.parametrize(("op", "operands", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_an_op_rounds_once(op, operands, attributes):
    if op.startswith(MS) and not HAS_RUNTIME:
        pytest.skip("needs ONNX Runtime")
    if attributes.get("opset", 0) > onnx.defs.onnx_opset_version():
        pytest.skip("needs a newer onnx")
    rng = np.random.default_rng(0)
    fixed = [n for n, x in enumerate(operands) if not isinstance(x, tuple)]
    # Multiples of 1/64 below 2, which all three types hold.
    given = [
        x if n in fixed else np.float32(rng.integers(-127, 128, x) / 64)
        for n, x in enumerate(operands)
    ]
    oracle = by_runtime if HAS_RUNTIME else by_reference
    exact = oracle(*one_node(op, given, constants=fixed, **attributes))
    for dtype in (np.float16, ml_dtypes.bfloat16):
        narrow = [x if n in fixed else x.astype(dtype) for n, x in enumerate(given)]
        model, inputs = one_node(op, narrow, constants=fixed, **attributes)
        engine = ircomp.compile if dtype is np.float16 and len(operands) == 3 else ircomp.interpret
        for ours, theirs in zip(results_of(engine(model), inputs), exact, strict=True):
            assert ours.dtype == (dtype if theirs.dtype.kind == "f" else theirs.dtype)
            best = abs(np.float64(theirs.astype(ours.dtype)) - theirs)
            noise = 1e-5 * max(2, abs(theirs).max())
            np.testing.assert_array_less(abs(ours.astype(float) - theirs), best + noise)
