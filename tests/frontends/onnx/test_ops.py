"""Ops that importers often get wrong, against NumPy; and random ops."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from onnx import TensorProto, ValueInfoProto, helper
from onnx_models import assert_same, declared, model_of, node, results_of

import ircomp


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def levels(dtype, *shape):
    return np.random.default_rng(shape).integers(
        np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype
    )


def check(one_node, inputs, constants, *expected, dims=None, opset=21):
    """``dims`` declares the first input."""
    dims = {next(iter(inputs)): dims}
    module = ircomp.read(model_of([one_node], inputs, one_node.output, constants, opset, dims))
    for program in (ircomp.interpret(ircomp.parse(str(module))), ircomp.compile(module)):
        assert_same(results_of(program, inputs), expected)


def test_pixel_shuffle():
    x, y = floats(2, 8, 3, 5), np.zeros((2, 2, 6, 10), np.float32)
    for c, i, j in np.ndindex(2, 2, 2):
        y[:, c, i::2, j::2] = x[:, c * 4 + i * 2 + j]
    check(
        node("DepthToSpace", "x", "y", blocksize=2, mode="CRD"),
        {"x": x},
        {},
        y,
        dims=["n", 8, "h", "w"],
    )


@pytest.mark.parametrize(
    ("op", "attributes"), [("InstanceNormalization", {}), ("GroupNormalization", {"num_groups": 2})]
)
def test_normalization_of_dynamic_images(op, attributes):
    x, (scale, bias) = floats(2, 6, 5, 7) + 3, floats(2, 6)
    groups = x.reshape(2, attributes.get("num_groups", 6), -1)
    y = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    y = y.reshape(x.shape) * scale[:, None, None] + bias[:, None, None]
    check(
        node(op, "x s b", "y", **attributes),
        {"x": x},
        {"s": scale, "b": bias},
        y,
        dims=["n", 6, "h", "w"],
    )


def test_quantized_convolution_with_a_scale_for_each_channel_and_a_bias():
    x, w = levels(np.uint8, 1, 3, 6, 6), levels(np.int8, 4, 3, 3, 3)
    scales, bias = np.float32(2.0 ** -np.arange(6, 10)), np.int32([9000, -7000, 0, 30000])
    windows = sliding_window_view(
        np.pad(np.int32(x) - 120, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3)
    )
    sums = np.einsum("nchwij,fcij->nhwf", windows, w) + bias
    y = np.uint8(np.clip(np.rint(sums * scales / 8) + 100, 0, 255)).transpose(0, 3, 1, 2)
    constants = {
        "xs": np.float32(0.5),
        "xz": np.uint8(120),
        "w": w,
        "ws": scales,
        "wz": np.zeros(4, np.int8),
    }
    constants |= {"ys": np.float32(4), "yz": np.uint8(100), "b": bias}
    check(
        node("QLinearConv", " ".join(["x", *constants]), "y", pads=[1] * 4), {"x": x}, constants, y
    )


def test_gru_with_sequence_lengths():
    x, w, r, lengths = floats(4, 3, 2), floats(2, 15, 2), floats(2, 15, 5), np.int32([4, 1, 3])
    y, last = np.zeros((4, 2, 3, 5), np.float32), np.zeros((2, 3, 5), np.float32)
    for way, n in np.ndindex(2, 3):
        h = last[way, n]
        for t in range(lengths[n])[:: -1 if way else 1]:
            given = w[way] @ x[t, n]
            update, reset = 1 / (1 + np.exp(-given[:10] - r[way, :10] @ h)).reshape(2, 5)
            h[:] = y[t, way, n] = (1 - update) * np.tanh(
                given[10:] + r[way, 10:] @ (reset * h)
            ) + update * h
    gru = node("GRU", "x w r - lengths", "y last", hidden_size=5, direction="bidirectional")
    check(gru, {"x": x, "lengths": lengths}, {"w": w, "r": r}, y, last, dims=["steps", 3, 2])


@pytest.mark.parametrize(
    "mean", [node("GlobalAveragePool", "x", "y"), node("ReduceMean", "x", "y")]
)
def test_a_mean_of_f16_neither_stalls_nor_overflows(mean):
    x = np.full((1, 1, 300, 300), 3, np.float16)
    check(mean, {"x": x}, {}, x[..., :1, :1], dims=[1, 1, "h", "w"])


def test_dequantization_by_blocks():
    x, scales, zeros = levels(np.int8, 3, 10), floats(3, 3), levels(np.int8, 3, 3)
    y = (np.float32(x) - zeros.repeat(4, 1)[:, :10]) * scales.repeat(4, 1)[:, :10]
    check(
        node("DequantizeLinear", "x s z", "y", block_size=4), {"x": x}, {"s": scales, "z": zeros}, y
    )


def test_stft():
    x, window = floats(2, 50), np.float32(np.hanning(12))
    terms = np.fft.rfft(sliding_window_view(x, 12, 1)[:, ::5] * window)
    y = np.stack([terms.real, terms.imag], -1)
    stft = node("STFT", "x step w", "y")
    check(stft, {"x": x[..., None]}, {"step": 5, "w": window}, y, dims=["n", "samples", 1])


def test_a_negative_real_term_has_the_phase_pi():
    """PyTorch's exporter chooses between pi and -pi by whether the imaginary part is above zero."""
    x = floats(1, 200, 1)
    model = model_of(
        [node("STFT", "x step - length", "y")], {"x": x}, ["y"], {"step": 5, "length": 20}
    )
    real, imaginary = ircomp.compile(model)["main"](x)[0, :, ::10].T
    assert (real < 0).any() and ((imaginary > 0) == (real < 0)).all()


def test_causal_attention_with_a_past_and_shared_heads():
    q, (k, v) = floats(1, 4, 2, 8), floats(2, 1, 2, 5, 8)
    weights = np.exp(q @ k.repeat(2, 1).mT / 8**0.5) * np.tri(2, 5, 3, np.float32)
    y = weights / weights.sum(-1, keepdims=True) @ v.repeat(2, 1)
    inputs = {"pk": k[:, :, :3], "pv": v[:, :, :3], "q": q, "k": k[:, :, 3:], "v": v[:, :, 3:]}
    attention = node("Attention", "q k v - pk pv", "y keys values", is_causal=1)
    check(attention, inputs, {}, y, k, v, dims=[1, 2, "past", 8], opset=23)


@pytest.mark.parametrize(("limit", "rounds"), [(9, 4), (2, 2), (0, 0)])
def test_a_loop_stacks_its_items_until_it_stops(limit, rounds):
    x = np.float32([1, 3])
    nodes = [
        node("Add", "old old", "new"),
        node("ReduceMax", "new", "most", keepdims=0),
        node("Less", "most bound", "goes_on"),
        node("Neg", "old", "item"),
    ]
    inputs = [declared("i", np.array(0)), declared("on", np.array(True)), declared("old", x)]
    body = helper.make_graph(
        nodes, "body", inputs, [ValueInfoProto(name=n) for n in ("goes_on", "new", "item")]
    )
    items = -x * 2 ** np.arange(rounds, dtype=np.float32)[:, None]
    loop = node("Loop", "limit yes x", "y items", body=body)
    check(
        loop,
        {"x": x, "limit": np.array(limit)},
        {"bound": np.float32(40), "yes": True},
        x * 2**rounds,
        items,
    )


def test_size_arithmetic_does_not_reach_run_time():
    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape zero", "rows"),
        node("Mul", "rows two", "more"),
        node("Concat", "more rest", "wanted", axis=0),
        node("Reshape", "x wanted", "y"),
    ]
    x, constants = floats(3, 8), {"zero": [0], "two": [2], "rest": [-1]}
    module = ircomp.read(model_of(nodes, {"x": x}, ["y"], constants, dims={"x": ["n", 8]}))
    assert "xi64>" not in str(module)
    assert_same([ircomp.interpret(module)["main"](x)], [x.reshape(6, 4)])


def test_equal_nodes_are_read_once_unless_they_are_random():
    nodes = [
        node(op, given, f"{op}{n}")
        for op, given in (("Shape", "x"), ("Neg", "Shape0"), ("RandomUniformLike", "four"))
        for n in range(2)
    ]
    x, outputs = floats(3), [n.output[0] for n in nodes[2:]]
    module = ircomp.read(model_of(nodes, {"x": x}, outputs, {"four": floats(4)}, dims={"x": ["n"]}))
    *sizes, first, second = ircomp.compile(module, seed=0)["main"](x)
    assert str(module).count("arith.subi") == 1
    assert [size.tolist() for size in sizes] == [[-3], [-3]] and (first != second).all()


def test_random_numbers_have_their_distributions_and_belong_to_a_context():
    nodes = [
        node("RandomUniform", "", "uniform", shape=[20_000], low=2.0, high=4.0),
        node("RandomNormalLike", "p", "normal", mean=1.0, scale=3.0),
        node("Bernoulli", "p", "coin", dtype=TensorProto.BOOL),
        node("Multinomial", "logits", "classes", sample_size=20_000),
    ]
    p, logits = np.full(20_000, 0.3, np.float32), np.log(np.float32([[0.2, 0.8]]))
    model = model_of(nodes, {"p": p}, [n.output[0] for n in nodes], {"logits": logits})
    program = ircomp.compile(model, threads=2, seed=0)
    uniform, normal, coin, classes = first = program["main"](p)
    assert 2 <= uniform.min() < 2.01 and 3.99 < uniform.max() <= 4
    found = [uniform.mean(), normal.mean() / 3, normal.std() / 3, coin.mean(), classes.mean()]
    np.testing.assert_allclose(found, [3, 1 / 3, 1, 0.3, 0.8], atol=0.03)
    assert (
        abs(np.corrcoef([uniform, normal, coin, program["main"](p)["uniform"]]) - np.eye(4)).max()
        < 0.03
    )
    assert_same(program.context()["main"](p), first)
    assert_same(ircomp.interpret(model, seed=0)["main"](p)[:3], first[:3])
    program.reset()
    assert_same(program["main"](p), first)
