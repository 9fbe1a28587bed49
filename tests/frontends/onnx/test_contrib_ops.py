"""ONNX Runtime's own ops against NumPy, with attributes and optional inputs drawn at random.

Where ONNX Runtime is installed, it confirms what NumPy says.
"""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx_models import HAS_RUNTIME, assert_same, by_runtime, model_of, node, results_of

import ircomp

CASES = {}


class Draw:
    """Collects one node's inputs, in order."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.names, self.inputs, self.constants, self.dims = [], {}, {}, {}

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def maybe(self, x):
        return self.pick(x, None)

    def floats(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def levels(self, dtype, *shape):
        return np.asarray(
            self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape, dtype)
        )

    def scales(self, *shape):
        return np.asarray(self.rng.uniform(0.01, 0.05, shape), np.float32)

    def input(self, x, *dynamic):
        """``dynamic`` names the first dims."""
        self._add(self.inputs, x)
        if x is not None:
            self.dims[self.names[-1]] = [name or n for name, n in zip(dynamic + (0,) * 4, x.shape)]
        return x

    def constant(self, x):
        return self._add(self.constants, x)

    def quantized(self, dtype, *shape):
        """An input, its scale and its zero point. Gives the real numbers."""
        x = self.input(self.levels(dtype, *shape))
        scale, zero = self.constant(self.scales()), self.constant(self.levels(dtype))
        return (x.astype(np.float32) - zero) * scale

    def requantized(self, y, dtype):
        scale = self.constant(np.float32(abs(y).max() / 100))
        return quantize(y, scale, self.constant(self.levels(dtype)))

    def _add(self, where, x):
        self.names.append("-" if x is None else f"x{len(self.names)}")
        if x is not None:
            where[self.names[-1]] = x
        return x


def case(*ops):
    """The function draws inputs, and gives the attributes and the expected outputs."""

    def register(function):
        CASES.update({op: lambda d, op=op: function(d, op) for op in ops})
        return function

    return register


def or_zero(x):
    return 0 if x is None else x


def split(x, heads):
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def softmax(x, axis=-1):
    exponentials = np.exp(x - x.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


def attend(q, k, v, added, scale, softcap=0.0):
    k, v = (x.repeat(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    y = softmax(scores + added) @ v
    return y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1).astype(np.float32)


def rotate(x, angles, interleaved):
    half, y = angles.shape[-1], x.copy()
    first, second = (
        np.arange(2 * half).reshape(half, 2).T
        if interleaved
        else np.arange(2 * half).reshape(2, half)
    )
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles[:, None])
    y[..., first], y[..., second] = turned.real, turned.imag
    return y


@case("GroupQueryAttention")
def group_query_attention(d, _):
    shared, depth, before = d.pick(1, 2), d.pick(16, 32), d.pick(0, 1, 5)
    heads, count = shared * d.pick(1, 3), d.pick(1, 4)
    batch = 1 if before and count > 1 else d.pick(1, 3)
    total, is_rotary, interleaved = before + count, d.pick(0, 1), d.pick(0, 1)
    starts = np.array([before, *(d.rng.integers(before + 1) for _ in range(batch - 1))])
    parts = [d.floats(batch, count, n * depth) for n in (heads, shared, shared)]
    for x in d.pick(parts, [np.concatenate(parts, 2), None, None]):
        d.input(x, "batch", "count")
    room = d.pick(before, total + 2)
    pasts = [d.input(d.floats(batch, shared, room, depth), "batch", "", "room") for _ in range(2)]
    d.input(np.int32(starts + count - 1), "batch")
    d.input(np.array(total, np.int32))
    angles, places = (
        d.floats(12, depth // d.pick(2, 2, depth // 8)),
        starts[:, None] + np.arange(count),
    )
    for table in (np.cos(angles), np.sin(angles), None):
        d.constant(table if is_rotary else None)
    added = d.input(d.maybe(d.floats(d.pick(1, batch), d.pick(1, heads), count, total)))
    q, k, v = map(split, parts, (heads, shared, shared))
    if is_rotary:
        q, k = (rotate(x, angles[places], interleaved) for x in (q, k))
    presents = [np.pad(x, [(0, 0), (0, 0), (0, max(total - room, 0)), (0, 0)]) for x in pasts]
    for past, present, new in zip(pasts, presents, (k, v)):
        for n, start in enumerate(starts):
            past[n, :, start:] = present[n, :, start:] = 0  # What is there is left open.
            present[n, :, start : start + count] = new[n]
    window, scale, softcap = d.pick(-1, 2), d.pick(0.0, 0.4), d.pick(0.0, 2.0)
    behind = places[:, None, :, None] - np.arange(total)
    mask = np.where(
        (behind >= 0) & (behind < (window if window > 0 else total)), or_zero(added), -np.inf
    )
    y = attend(q, *(x[:, :, :total] for x in presents), mask, scale, softcap)
    attributes = {"num_heads": heads, "kv_num_heads": shared, "local_window_size": window}
    attributes |= {"scale": scale, "softcap": softcap}
    return attributes | {"do_rotary": is_rotary, "rotary_interleaved": interleaved}, [y, *presents]


def padding_and_bias(d, batch, heads, count, total, hidden):
    """The inputs that hide keys, and what they add to the scores."""
    lengths = d.rng.integers(1, total + 1, batch)
    seen = np.arange(total) < lengths[:, None]
    by_query = np.int32(seen)[:, None].repeat(count, 1)
    padding = d.pick(None, np.int32(lengths), np.int32(seen), by_query)
    added = d.maybe(d.floats(d.pick(1, batch), d.pick(1, heads), count, total))
    return (
        padding,
        added,
        or_zero(added) + (0 if padding is None else np.where(seen, 0, hidden)[:, None, None]),
    )


def causal(count, total):
    return np.where(np.tri(count, total, total - count), 0, -np.inf)


@case("MultiHeadAttention")
def multi_head_attention(d, _):
    batch, heads, count, before = d.pick(1, 2), d.pick(1, 3), d.pick(1, 4), d.pick(0, 0, 3)
    is_causal = d.pick(0, 1)
    keys, width = (count, 8) if is_causal or before else (d.pick(2, 7), d.pick(8, 4))
    parts = [
        d.input(d.floats(batch, n, heads * depth), "batch")
        for n, depth in ((count, 8), (keys, 8), (keys, width))
    ]
    bias = d.constant(d.maybe(d.floats(heads * (16 + width))))
    biases = [0, 0, 0] if bias is None else np.split(bias, [8 * heads, 16 * heads])
    q, k, v = (split(x + own, heads) for x, own in zip(parts, biases))
    hidden, scale = d.pick(-10000.0, -3.0), d.pick(0.0, 0.4)
    *given, mask = padding_and_bias(d, batch, heads, count, before + keys, hidden)
    for x in given:
        d.input(x)
    if before:
        pasts = [
            d.input(d.floats(batch, heads, before, 8), "batch", "", "before") for _ in range(2)
        ]
        k, v = (np.concatenate(pair, 2) for pair in zip(pasts, (k, v)))
    y = attend(q, k, v, mask + (causal(count, before + keys) if is_causal else 0), scale)
    attributes = {"num_heads": heads, "scale": scale, "unidirectional": is_causal}
    return attributes | {"mask_filter_value": hidden}, [y, k, v] if before else [y]


@case("Attention")
def projected_attention(d, _):
    batch, heads, count, before = d.pick(1, 2), d.pick(1, 3), d.pick(1, 4), d.pick(0, 3)
    sizes = [heads * n for n in (8, 8, 8 if before else d.pick(4, 8))]
    x, w = d.input(d.floats(batch, count, 10), "batch"), d.constant(d.floats(10, sum(sizes)) / 3)
    projected = x @ w + d.constant(d.floats(sum(sizes)))
    q, k, v = (split(part, heads) for part in np.split(projected, np.cumsum(sizes[:2]), 2))
    padding, added, mask = padding_and_bias(d, batch, heads, count, before + count, -10000)
    d.input(padding)
    if before:
        past = d.input(d.floats(2, batch, heads, before, 8), "", "batch", "", "before", "")
        k, v = (np.concatenate(pair, 2) for pair in zip(past, (k, v)))
        mask = mask - or_zero(added)  # ONNX Runtime takes no bias together with a past.
    else:
        d.input(None), d.input(added)
    is_causal = d.pick(0, 1)
    y = attend(q, k, v, mask + (causal(count, before + count) if is_causal else 0), 0)
    attributes = {"num_heads": heads, "unidirectional": is_causal, "qkv_hidden_sizes": sizes}
    return attributes, [y, np.stack([k, v])] if before else [y]


@case("RotaryEmbedding")
def rotary_embedding(d, _):
    batch, heads, count, half, interleaved = (
        2,
        d.pick(1, 3),
        d.pick(1, 5),
        d.pick(2, 4),
        d.pick(0, 1),
    )
    x, angles, is_split = d.floats(batch, count, heads * 8), d.floats(12, half), d.pick(0, 1)
    d.input(np.ascontiguousarray(split(x, heads)) if is_split else x, "batch")
    places = d.input(d.pick(np.array([3]), d.rng.integers(0, 12, (batch, count))))
    d.constant(np.cos(angles)), d.constant(np.sin(angles))
    y = rotate(
        split(x, heads),
        angles[places if places.ndim == 2 else 3 + np.arange(count)[None]],
        interleaved,
    )
    partial = {"num_heads": heads, "rotary_embedding_dim": 2 * half} if half < 4 else {}
    return {"interleaved": interleaved} | partial, [
        y if is_split else y.swapaxes(1, 2).reshape(x.shape)
    ]


def normalized(x, centred=True):
    x = x - x.mean(-1, keepdims=True) if centred else x
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(0.1))


@case("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def skip_normalization(d, op):
    total = d.input(d.floats(2, 3, 10), "batch") + d.input(
        d.floats(*d.pick((2, 3), (1, 3), (3,)), 10)
    )
    gamma, centred = d.constant(d.floats(10)), "Simplified" not in op
    beta = or_zero(d.constant(d.maybe(d.floats(10)))) if centred else 0
    total = total + or_zero(d.constant(d.maybe(d.floats(10))))
    return {"epsilon": 0.1}, [normalized(total, centred) * gamma + beta, None, None, total]


@case("EmbedLayerNormalization")
def embed_and_normalize(d, _):
    def ids(limit, batch=2):
        return d.rng.integers(0, limit, (batch, 5), np.int32)

    words, segments = (
        d.input(ids(20), "batch", "length"),
        d.input(d.maybe(ids(2)), "batch", "length"),
    )
    total, by_place = d.constant(d.floats(20, 12))[words], d.constant(d.floats(9, 12))
    by_segment = d.constant(None if segments is None else d.floats(2, 12))
    gamma, beta = d.constant(d.floats(12)), d.constant(d.floats(12))
    mask = d.input(d.maybe(np.int32(np.arange(5) < [[3], [5]])), "batch", "length")
    places = d.input(d.maybe(ids(9, d.pick(1, 2))))
    total = total + by_place[np.arange(5) if places is None else places]
    total = total + (0 if segments is None else by_segment[segments])
    lengths = np.int32([0, 0] if mask is None else [3, 5])
    return {"epsilon": 0.1}, [normalized(total) * gamma + beta, lengths, total]


@case("Gelu", "BiasGelu", "FastGelu", "QuickGelu")
def gelu(d, op):
    x = d.input(d.floats(3, 10) * 3, "batch")
    if op == "QuickGelu":
        return {"alpha": 1.5}, [x / (1 + np.exp(-1.5 * x))]
    x = x + or_zero(
        d.constant({"BiasGelu": d.floats(10), "FastGelu": d.maybe(d.floats(10))}.get(op))
    )
    by_tanh = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return {}, [
        np.float32(
            x / 2 * (1 + (by_tanh if op == "FastGelu" else np.vectorize(math.erf)(x / 2**0.5)))
        )
    ]


def packed(fields, bits):
    """As bytes along the last axis, lowest first, with the last byte filled up."""
    each = 8 // bits
    fields = np.pad(fields, [*[(0, 0)] * (fields.ndim - 1), (0, -fields.shape[-1] % each)])
    return (
        (fields.reshape(*fields.shape[:-1], -1, each) << np.arange(0, 8, bits))
        .sum(-1)
        .astype(np.uint8)
    )


@case("MatMulNBits")
def matmul_n_bits(d, _):
    bits, size, depth, width = (
        d.pick(4, 4, 8, 2),
        d.pick(16, 32),
        d.pick(32, 40, 96),
        d.pick(1, 5, 24),
    )
    blocks, x = -(-depth // size), d.input(d.floats(*d.pick((1,), (2, 3)), depth), "batch")
    levels, points = (d.rng.integers(0, 2**bits, (width, blocks, n)) for n in (size, 1))
    d.constant(packed(levels, bits))
    shape = d.pick((-1,), (width, -1))
    scales = d.constant(d.scales(width, blocks).reshape(shape)).reshape(points.shape)
    forms = [None, packed(points[..., 0], bits).reshape(shape)]
    if (
        d.constant(d.pick(*forms, *([np.float32(points).reshape(shape)] if bits == 4 else [])))
        is None
    ):
        points = 2 ** (bits - 1)
    d.constant(None)
    weights = ((levels - points) * scales).reshape(width, -1)[:, :depth]
    y = x @ weights.T + or_zero(d.constant(d.maybe(d.floats(width))))
    return {"K": depth, "N": width, "bits": bits, "block_size": size}, [np.float32(y)]


@case("GatherBlockQuantized")
def gather_block_quantized(d, _):
    dtype, width = d.pick(np.uint8, ml_dtypes.uint4, ml_dtypes.int4), d.pick(16, 48, 40)
    is_bytes, low = dtype is np.uint8, -8 if dtype is ml_dtypes.int4 else 0
    bits, along, axis = (d.pick(4, 8), 1, 0) if is_bytes else (4, d.pick(0, 1, -1), d.pick(0, 1))
    shape = [20, width]
    levels = d.rng.integers(low, low + 2**bits, shape)
    shape[along] = -(-shape[along] // 16)
    points = d.rng.integers(low, low + 2**bits, shape)
    d.constant(packed(levels, bits) if is_bytes else levels.astype(dtype))
    places = d.input(
        d.rng.integers(-16, 16, d.pick((3,), (2, 3)), d.pick(np.int32, np.int64)), "batch"
    )
    scales = d.constant(d.scales(*shape))
    if d.constant(d.maybe(packed(points, bits) if is_bytes else points.astype(dtype))) is None:
        points = np.full(shape, 2 ** (bits - 1) if is_bytes else 0)
    points, scales = (x.repeat(16, along)[:20, :width] for x in (points, scales))
    attributes = {"bits": bits, "block_size": 16, "gather_axis": axis, "quantize_axis": along}
    return attributes, [np.float32((levels - points) * scales).take(places, axis)]


def quantize(x, scale, zero):
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(x / scale) + zero, limits.min, limits.max).astype(zero.dtype)


def as_levels(x):
    """What is left of ``x`` after DynamicQuantizeLinear."""
    low, high = min(x.min(), 0), max(x.max(), 0)
    scale = np.float32((high - low) / 255) or np.float32(1)
    zero = np.uint8(np.rint(-low / scale))
    return (quantize(x, scale, zero).astype(np.float32) - zero) * scale


def weights_of(d, *shape):
    """Seven bits, since ONNX Runtime's sums of pairs may saturate on more."""
    return d.rng.integers(-64, 64, shape, np.int8)


@case("QLinearAdd", "QLinearMul")
def qlinear_binary(d, op):
    dtype = d.pick(np.uint8, np.int8)
    x, y = d.quantized(dtype, 2, 3, 5), d.quantized(dtype, *d.pick((2, 3, 5), (3, 1), ()))
    return {}, [d.requantized(x + y if op == "QLinearAdd" else x * y, dtype)]


@case("QLinearSigmoid", "QLinearLeakyRelu")
def qlinear_unary(d, op):
    dtype = d.pick(np.uint8, np.int8)
    x = d.quantized(dtype, 3, 20)
    if op == "QLinearSigmoid":
        return {}, [d.requantized(1 / (1 + np.exp(-x)), dtype)]
    return {"alpha": 0.3}, [d.requantized(np.maximum(x, 0.3 * x), dtype)]


@case("QLinearSoftmax")
def qlinear_softmax(d, _):
    dtype, opset, axis = d.pick(np.uint8, np.int8), d.pick(11, 13), d.pick(-1, 1)
    x = d.quantized(dtype, 2, 3, 4)
    y = softmax(x, (1, 2) if (opset, axis) == (11, 1) else axis)
    scale, zero = d.constant(np.float32(1 / 256)), d.constant(dtype(np.iinfo(dtype).min))
    return {"opset": opset, "axis": axis}, [quantize(y, scale, zero)]


@case("QLinearAveragePool", "QLinearGlobalAveragePool")
def qlinear_pool(d, op):
    dtype, attributes = d.pick(np.uint8, np.int8), {"channels_last": d.pick(0, 1)}
    x = np.moveaxis(d.quantized(dtype, 2, 5, 6, 7), -1 if attributes["channels_last"] else 1, 1)
    y = x.mean((2, 3), keepdims=True)
    if op == "QLinearAveragePool":
        counts_padding = d.pick(0, 1)
        attributes |= {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}
        attributes["count_include_pad"] = counts_padding
        padded = np.pad(
            x, [(0, 0), (0, 0), (1, 1), (0, 1)], constant_values=0 if counts_padding else np.nan
        )
        y = np.nanmean(np.lib.stride_tricks.sliding_window_view(padded, (3, 2), (2, 3)), (4, 5))[
            :, :, ::2
        ]
    return attributes, [
        d.requantized(np.moveaxis(y, 1, -1 if attributes["channels_last"] else 1), dtype)
    ]


@case("QLinearConcat")
def qlinear_concat(d, _):
    dtype, axis = d.pick(np.uint8, np.int8), d.pick(0, -1)
    scale, zero = d.constant(d.scales()), d.constant(d.levels(dtype))
    parts = [d.quantized(dtype, 3, 4) for _ in range(d.pick(2, 3))]
    return {"axis": axis}, [quantize(np.concatenate(parts, axis), scale, zero)]


@case("QLinearWhere")
def qlinear_where(d, _):
    dtype, chosen = d.pick(np.uint8, np.int8), d.input(d.floats(3, 4) > 0)
    y = np.where(chosen, d.quantized(dtype, 3, 4), d.quantized(dtype, d.pick(1, 3), 4))
    return {}, [d.requantized(y, dtype)]


@case("QGemm")
def quantized_gemm(d, _):
    dtype, each = d.pick(np.uint8, np.int8), d.pick((), (6,))
    attributes = {"transA": d.pick(0, 1), "transB": d.pick(0, 1), "alpha": d.pick(1.0, 0.5)}
    x, w = d.quantized(dtype, *((9, 4) if attributes["transA"] else (4, 9))), weights_of(d, 9, 6)
    d.constant(w.T.copy() if attributes["transB"] else w)
    scales, zero = d.constant(d.scales(*each)), d.constant(weights_of(d, *each))
    bias = or_zero(d.constant(d.maybe(d.rng.integers(-999, 999, 6, np.int32)))) * d.constants["x1"]
    y = (
        ((x.T if attributes["transA"] else x) @ (w - np.float32(zero)) + bias)
        * scales
        * attributes["alpha"]
    )
    return attributes, [d.requantized(y, dtype) if d.pick(0, 1) else np.float32(y)]


@case("DynamicQuantizeMatMul", "MatMulIntegerToFloat")
def matmul_to_float(d, op):
    is_dynamic, each = op == "DynamicQuantizeMatMul", d.pick((), (6,))
    x = d.input(d.floats(2, 3, 9) if is_dynamic else d.levels(np.uint8, 2, 3, 9), "batch")
    w = d.constant(weights_of(d, 9, 6))
    scale = 1 if is_dynamic else d.constant(d.scales())
    scales = d.constant(d.scales(*each))
    x = (
        as_levels(x)
        if is_dynamic
        else np.float32(x) - or_zero(d.constant(d.maybe(d.levels(np.uint8))))
    )
    w = np.float32(w) - or_zero(d.constant(d.maybe(weights_of(d, *each))))
    return {}, [x @ w * scale * scales + or_zero(d.constant(d.maybe(d.floats(6))))]


def assert_close(found, expected):
    """Rounding may tip a few quantized values to the next level."""
    for ours, theirs in zip(found, expected, strict=True):
        if theirs.itemsize > 1:
            assert_same([ours], [theirs])
        else:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            apart = abs(np.int32(ours) - theirs)
            assert apart.max() <= 1 and apart.sum() <= 1 + apart.size // 20


def drawn(op, seed):
    d = Draw([seed, *op.encode()])
    attributes, expected = CASES[op](d)
    names = ["-" if y is None else f"y{n}" for n, y in enumerate(expected)]
    given = " ".join(d.names).rstrip(" -")
    nodes = [node(f"com.microsoft.{op}", given, " ".join(names), **attributes)]
    model = model_of(
        nodes, d.inputs, [name for name in names if name != "-"], d.constants, dims=d.dims
    )
    return model, d.inputs, [y for y in expected if y is not None]


@pytest.mark.parametrize("op", CASES)
def test_op(op):
    for seed, engine in enumerate([ircomp.compile, *[ircomp.interpret] * 3]):
        model, inputs, expected = drawn(op, seed)
        assert_close(results_of(engine(model), inputs), expected)
        if HAS_RUNTIME:
            assert_close(by_runtime(model, inputs), expected)
