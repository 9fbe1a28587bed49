"""Rules in which frameworks differ. Where ONNX Runtime is installed, it confirms each result."""

import numpy as np
import pytest
from onnx import TensorProto, ValueInfoProto, helper
from onnx_models import (
    HAS_RUNTIME,
    assert_same,
    by_runtime,
    declared,
    model_of,
    node,
    one_node,
    results_of,
)

import ircomp

LARGEST = np.finfo(np.float32).max
BOTH = ircomp.interpret, ircomp.compile


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def check(model, inputs, *expected, engines=(ircomp.interpret,)):
    expected = list(map(np.asarray, expected))
    for engine in engines:
        assert_same(results_of(engine(model), inputs), expected)
    if HAS_RUNTIME:
        assert_same(by_runtime(model, inputs), expected)


def check_fails(model, inputs, message):
    for engine in BOTH:
        with pytest.raises(ircomp.Error, match=message):
            results_of(engine(model), inputs)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bt,btd->bd", [(2, 1), (2, 5, 4)]),
        ("ij,jk", [(2, 3), (1, 2)]),
        ("ij,jk", [(2, 1), (0, 2)]),
        ("i,i,i->", [(1,), (3,), (1,)]),
    ],
)
def test_einsum_broadcasts_what_it_sums_over(equation, shapes, dynamic):
    operands = [floats(*shape) for shape in shapes]
    model, inputs = one_node("Einsum", operands, dynamic=dynamic, equation=equation)
    check(model, inputs, np.einsum(equation, *operands), engines=BOTH)


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "message"),
    [
        ("MatMul", [floats(2, 1), floats(3, 2)], {}, "1 is not 3|is 3, but must equal"),
        ("Div", [np.int64([7, 7]), np.int64([1, 0])], {}, "Div 'y0': .*divided by zero"),
        ("Div", [np.ones((3, 40), np.uint8), np.uint8(0)], {}, "divided by zero"),
        ("Mod", [np.int32(7), np.arange(-30, 9, dtype=np.int32)], {}, "divided by zero"),
        ("Mod", [np.int8([7]), np.int8([0])], {"fmod": 1}, "divided by zero"),
        ("Range", np.float32([5, 0, 0]), {}, "step must not be 0"),
        ("Range", np.int64([0, 0, 0]), {}, "step must not be 0"),
        ("Range", np.float32([0, np.nan, 1]), {}, "must be finite"),
        ("ReverseSequence", [floats(3, 2), np.int64([-1, 2])], {}, "length is out of range"),
        ("GridSample", [floats(1, 1, 2, 2), floats(2, 2, 2, 2)], {}, "grid does not fit"),
        ("RoiAlign", [floats(1, 1, 4, 4), floats(2, 4), [0]], {}, "a box for each image index"),
        ("NonMaxSuppression", [floats(1, 3, 4), floats(2, 1, 3), [3]], {}, "each batch of boxes"),
        ("ScatterElements", [floats(2, 3), [[0, 1, 0]], floats(3, 1)], {}, "update for each index"),
        ("MaxPool", [floats(1, 1, 3)], {"kernel_shape": [0]}, "must not be empty"),
        ("DFT", [floats(1, 5, 3)], {}, "too many parts"),
        (
            "RNN",
            [floats(3, 2, 2), floats(1, 2, 2), floats(1, 2, 2)],
            {"direction": "bidirectional"},
            "weights for each direction",
        ),
        ("Pad", [floats(0), np.int64([1, 1])], {"mode": "edge"}, "nothing to pad with"),
        (
            "RNN",
            [floats(3, 2, 2), floats(1, 2, 2), floats(1, 2, 2), None, np.int32([4, 2])],
            {"hidden_size": 2},
            "length is out of range",
        ),
    ],
)
def test_what_onnx_runtime_calls_an_error_is_one(op, operands, attributes, message):
    check_fails(*one_node(op, operands, dynamic=op != "Pad", **attributes), message)


def test_a_divisor_that_is_a_constant_or_a_size_is_checked_too():
    check_fails(*one_node("Div", [np.int32([7]), np.int32([0])], constants=[1]), "by zero")
    nodes = [node("Shape", "x", "shape"), node("Div", "six shape", "y")]
    model = model_of(nodes, {"x": floats(2)}, ["y"], {"six": [6]}, dims={"x": ["n"]})
    assert "linalg.generic" not in str(ircomp.read(model))
    check(model, {"x": floats(2)}, [3])
    check_fails(model, {"x": floats(0)}, "by zero")


@pytest.mark.parametrize("constants", [[3], [1, 2, 3, 4]])
def test_slices_that_go_backwards(constants):
    x = floats(5)
    for start, end, expected in [(-10, -10, x[:1]), (-10, 0, x[:0]), (3, 2**63 - 1, x[3::-1])]:
        operands = [x, *np.int64([[start], [end], [0], [-1]])]
        check(*one_node("Slice", operands, constants=constants), expected, engines=BOTH)
    operands[-1] = np.int64([0])
    check_fails(*one_node("Slice", operands, constants=constants), "step must not be 0")


@pytest.mark.parametrize(
    ("op", "operands", "expected"),
    [
        ("ReduceMean", [np.int32([2**30] * 4)], np.int32([2**30])),
        ("ReduceMean", [np.int32([-7, -7, 1])], np.int32([-4])),
        ("ReduceMean", [np.int64([2**62] * 4)], [2**62]),
        ("ReduceMean", [np.int64([9, -1, -1])], [2]),
        ("ReduceMean", [np.int64([-9, 2, 2])], [-1]),
        ("Range", np.int64([2**60, 2**60 + 5, 2]), 2**60 + np.int64([0, 2, 4])),
        ("Range", np.int32([7, 0, -3]), np.int32([7, 4, 1])),
        ("ReduceL2", [np.int32([60_000, 80_000])], np.int32([100_000])),
        ("Clip", [np.float32([np.inf, -np.inf]), np.float32(0)], np.float32([LARGEST, 0])),
        (
            "QuantizeLinear",
            [np.float32([np.nan, np.inf, -1e30]), np.float32(2), np.int8(3)],
            np.int8([-128, 127, -128]),
        ),
    ],
)
def test_values_at_the_limits(op, operands, expected):
    check(*one_node(op, operands), expected, engines=BOTH)


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("extents", [(3, 4), (2, 3, 4)])
def test_an_affine_grid_for_a_batch_of_one(extents, aligned):
    theta = floats(1, len(extents), len(extents) + 1)
    axes = [np.linspace(-1, 1, n) * (1 if aligned else 1 - 1 / n) for n in extents]
    points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(extents)], -1)
    model, inputs = one_node("AffineGrid", [theta, [1, 1, *extents]], align_corners=aligned)
    check(model, inputs, np.float32(points @ theta[0].T)[None])


def test_an_empty_sequence_ends_with_zeros():
    x, (w, r, h) = floats(1, 2, 2), floats(3, 1, 2, 2)
    last = np.tanh(x @ w.mT + h @ r.mT) * np.float32([[0], [1]])
    operands = [x, w, r, None, np.int32([0, 1]), h]
    check(*one_node("RNN", operands, outputs=2, hidden_size=2), last[None], last)


@pytest.mark.parametrize(("shape", "condition"), [([1], "go"), ([], "-")])
def test_a_loop_counts_in_the_declared_rank_and_stops_when_its_body_says(shape, condition):
    nodes = [node("Less", "i two", "goes_on"), node("Identity", "i", "item")]
    ports = [declared("i", np.zeros(shape, np.int64)), declared("on", np.zeros(shape, bool))]
    body = helper.make_graph(nodes, "b", ports, [ValueInfoProto(name=n.output[0]) for n in nodes])
    inputs = {"n": np.full(shape, 9)}
    loop = node("Loop", f"n {condition}", "y", body=body)
    model = model_of([loop], inputs, ["y"], {"two": 2, "go": [True]})
    check(model, inputs, np.arange(3).reshape(3, *shape))


def reshaping(dims, picks, followers):
    """Reshapes to those of its input's extents, with -1 for whatever is left."""
    nodes = [
        node("Shape", "x", "shape"),
        node("Concat", "shape rest", "choices", axis=0),
        node("Gather", "choices picks", "wanted"),
        node("Reshape", "x wanted", "y0"),
        *(node("Neg", f"y{n}", f"y{n + 1}") for n in range(followers)),
    ]
    constants, outputs = {"rest": [-1], "picks": picks}, [f"y{followers}"]
    return model_of(nodes, {"x": floats(*[1] * len(dims))}, outputs, constants, dims={"x": dims})


@pytest.mark.parametrize(
    ("dims", "picks", "given", "expected"),
    [
        ([2, 6, "n", 5], [-1, 2, 3], (2, 6, 0, 5), (0, 6, 5)),
        ([2, 6, "n", 5], [-1, 2, 3], (2, 6, 3, 5), (12, 3, 5)),
        ([3, "n"], [1, -1], (3, 0), (3, 0)),
        (["n", "n", 3], [2, 0, 1], (0, 0, 3), (3, 0, 3)),
    ],
)
def test_a_computed_zero_copies_a_dim(dims, picks, given, expected):
    x = floats(*given)
    check(reshaping(dims, picks, 2), {"x": x}, x.reshape(expected), engines=BOTH)


def test_far_from_the_outputs_sizes_stay_plain_and_a_copy_fails_the_call():
    model, x = reshaping([2, 6, "n", 5], [-1, 2, 3], 20), floats(2, 6, 3, 5)
    assert "-> tensor<12x?x5xf32>" in str(ircomp.read(model))
    check(model, {"x": x}, x.reshape(12, 3, 5))
    check_fails(model, {"x": x[:, :, :0]}, "Reshape 'y0': .*computed size of 0")


# ONNX Runtime's attention ops


def weights_seen(queries, keys, mask=None, **attributes):
    """All scores are equal and the values are one-hot, so the result shows which keys are seen."""
    q, k = (np.zeros((1, count, keys), np.float32) for count in (queries, keys))
    operands = [q, k, np.eye(keys, dtype=np.float32)[None], None, mask]
    return one_node("com.microsoft.MultiHeadAttention", operands, num_heads=1, **attributes)


def evenly(*rows):
    seen = np.float32([rows])
    return seen / np.maximum(seen.sum(-1, keepdims=True), 1)


@pytest.mark.parametrize(
    ("mask", "attributes", "seen"),
    [
        ([[1, 0, 1]], {"mask_filter_value": -np.inf}, [[1, 0, 1]]),
        ([[-1, 2, 1]], {}, [[0, 1, 1]]),
        ([2, 0, 1, 0, 3], {}, [[1, 1, 0]]),
        (None, {"unidirectional": 1}, [[1, 1, 1]]),
        (None, {"unidirectional": 1}, [[1, 0, 0], [1, 1, 1]]),
    ],
)
def test_the_keys_that_multi_head_attention_sees(mask, attributes, seen):
    check(*weights_seen(len(seen), 3, mask and np.int32(mask), **attributes), evenly(*seen))


def test_attention_with_padding_on_the_left():
    eye = np.eye(4, dtype=np.float32)
    operands = [
        eye[None],
        np.pad(eye, [(0, 0), (8, 0)]),
        np.zeros(12, np.float32),
        np.int32([3, 1]),
    ]
    model, inputs = one_node("com.microsoft.Attention", operands, num_heads=1, do_rotary=0)
    check(model, inputs, evenly(*[[0, 1, 1, 0]] * 4))


def grouped(operands, **attributes):
    op = "com.microsoft.GroupQueryAttention"
    return one_node(op, operands, outputs=3, num_heads=1, kv_num_heads=1, **attributes)


@pytest.mark.parametrize(
    ("last", "attributes", "seen"),
    [
        (1, {"qk_output": 0, "k_quant_type": "NONE"}, [[1, 0, 0], [1, 1, 0], [1, 1, 0]]),
        (1, {"causal": 0}, [[1, 1, 0]] * 3),
        (0, {"local_window_size": 2}, [[1, 0, 0], [1, 0, 0], [0, 0, 0]]),
    ],
)
def test_the_keys_that_a_padded_prompt_sees(last, attributes, seen):
    zeros, values = np.zeros((1, 3, 16), np.float32), np.eye(3, 16, dtype=np.float32)[None]
    operands = [zeros, zeros, values, None, None, np.int32([last]), np.int32(3)]
    check(*grouped(operands, **attributes), evenly(*seen) @ values, zeros[None], values[None])


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_shared_cache_is_read_and_kept(dynamic):
    zeros, past = np.zeros((1, 2, 16), np.float32), np.eye(3, 16, dtype=np.float32)[None, None]
    operands = [zeros, zeros[:, :0], zeros[:, :0], past, past, np.int32([2]), np.int32(3)]
    check(*grouped(operands, dynamic=dynamic), evenly([1, 1, 0], [1, 1, 1]) @ past[0], past, past)


def test_a_first_prompt_counts_from_its_first_position():
    zeros, table = np.zeros((2, 2, 16), np.float32), floats(9, 8)
    operands = [
        zeros,
        zeros + 1,
        zeros,
        None,
        None,
        np.int32([1, 1]),
        np.int32(2),
        table,
        table * 0,
    ]
    model, inputs = grouped([*operands, np.int64([[4, 1], [7, 0]])], do_rotary=1)
    check(model, inputs, zeros, np.tile(table[4:6], (2, 1, 1, 2)), zeros[:, None])


def test_a_position_does_not_count_from_the_end():
    operands = [floats(1, 2, 8), np.int64([[0, -1]]), floats(9, 4), floats(9, 4)]
    check_fails(*one_node("com.microsoft.RotaryEmbedding", operands), "out of range")


def test_an_attribute_is_refused_only_with_another_value_than_its_default():
    model, _ = grouped([floats(1, 1, 48), *[None] * 4, np.int32([0]), np.int32(1)], qk_output=1)
    with pytest.raises(ircomp.Error, match="with its attribute 'qk_output'"):
        ircomp.read(model)
    parts = list(floats(3, 1, 1, 2, 4))
    spelled, _ = one_node("Attention", parts, opset=23, softmax_precision=TensorProto.FLOAT)
    assert str(ircomp.read(spelled)) == str(ircomp.read(one_node("Attention", parts, opset=23)[0]))


@pytest.mark.parametrize("length", [6, 7])
def test_an_inverse_real_transform_reads_only_half_of_its_terms(length):
    x = floats(2, 6, 2)
    expected = np.fft.irfft(x[..., 0] + 1j * x[..., 1], length).astype(np.float32)
    x[:, 0, 1] = x[:, 4:] = np.nan
    model, inputs = one_node("DFT", [x, length], constants=[1], inverse=1, onesided=1)
    assert_same(results_of(ircomp.interpret(model), inputs), [expected[..., None]])


@pytest.mark.parametrize(
    ("op", "operands", "settings", "shape"),
    [
        ("Unique", [floats(0)], {}, [0]),
        ("Hardmax", [floats(2, 0)], {}, [2, 0]),
        ("InstanceNormalization", [floats(2, 0, 3), floats(0), floats(0)], {}, [2, 0, 3]),
        ("RNN", [floats(0, 1, 2), floats(1, 1, 2), floats(1, 1, 1)], {}, [0, 1, 1, 1]),
        ("RoiAlign", [floats(1, 2, 4, 4), floats(0, 4), np.int64([])], {}, [0, 2, 1, 1]),
        ("NonMaxSuppression", [floats(1, 0, 4), floats(1, 1, 0), [3]], {}, [0, 3]),
        ("Resize", [floats(0, 2), None, None, [0, 4]], {"constants": [3]}, [0, 4]),
        ("Resize", [floats(2, 2), None, None, [0, 4]], {"mode": "linear", "antialias": 1}, [0, 4]),
    ],
)
def test_a_dim_that_is_known_to_be_empty(op, operands, settings, shape):
    model, inputs = one_node(op, operands, **settings)
    assert list(results_of(ircomp.interpret(model), inputs)[0].shape) == shape
