"""A Hypothesis strategy of small ONNX graphs with varied attributes and dynamic dims.

A graph grows one step at a time, and each node is run as it is added, so that the next step knows
its shapes. Inputs are multiples of a quarter, which sums and products keep exact. Ops that jump,
such as comparisons, take only exact values, so that rounding cannot tip them.

In half of the graphs a few elements are wild: not finite, or huge. A node that reads one is kept only
if all oracles agree on it and rounding cannot tip it. The other elements must be as accurate as ever.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx
from hypothesis import strategies as st
from onnx import TensorProto, helper
from onnx_models import HAS_RUNTIME, by_reference, by_runtime, model_of, results_of

import ircomp

ORACLES = [by_runtime, by_reference] if HAS_RUNTIME else [by_reference]
STEPS = []
#: Tensors have fewer elements than this.
LARGEST = 20_000
WILD = [np.nan, np.inf, -np.inf, 2.0**100, -(2.0**100), 2.0**40, -9999]
#: Elements from this size on are huge, and do not loosen the tolerance for the others.
HUGE = 4096


class Graph(NamedTuple):
    model: onnx.ModelProto
    inputs: dict

    def __repr__(self):
        shapes = {name: x.shape for name, x in self.inputs.items()}
        return f"{onnx.printer.to_text(self.model)}\n{shapes}"


class Unfit(Exception):
    """The step does not apply, or no oracle can run it."""


def is_tame(x):
    return abs(x.astype(float)) < HUGE


def assert_close(found, expected, tolerance=1e-3):
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
    for ours, theirs in zip(found, expected):
        if theirs.dtype.kind == "f":
            scale = float(abs(theirs[is_tame(theirs)]).max(initial=1))
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance * scale)
        else:
            np.testing.assert_array_equal(ours, theirs)


class Draft:
    def __init__(self, random):
        self.r, self.rng = random, np.random.default_rng(random.randrange(2**32))
        self.opset = random.choice([21, 18, 13, 11])
        self.nodes, self.inputs, self.constants, self.dims = [], {}, {}, {}
        self.arrays, self.inexact = {}, set()
        self.is_wild = self.maybe()

    def maybe(self):
        return self.r.random() < 0.5

    def ints(self, count, low, high):
        return [self.r.randint(low, high) for _ in range(count)]

    def need(self, condition):
        if not condition:
            raise Unfit

    def data(self, shape):
        return (self.rng.integers(-8, 9, shape) / 4).astype(np.float32)

    def spoiled(self, array):
        if self.is_wild and array.size:
            for _ in range(self.r.randint(1, 3)):
                array.flat[self.r.randrange(array.size)] = self.r.choice(WILD)
        return array

    def constant(self, array, dtype=None):
        name = f"c{len(self.arrays)}"
        self.constants[name] = self.arrays[name] = np.array(array, dtype)
        return name

    def input(self, array):
        """Dynamic dims of equal size may share a name, or not."""
        name = f"x{len(self.arrays)}"
        self.inputs[name] = self.arrays[name] = np.asarray(array)
        self.dims[name] = [
            self.r.choice([n, f"size{n}", f"{name}_{axis}", None])
            for axis, n in enumerate(array.shape)
        ]
        return name

    def operand(self, *shape):
        array = self.spoiled(self.data(shape)) if self.r.random() < 0.1 else self.data(shape)
        return (self.input if self.maybe() else self.constant)(array)

    def confirm(self, model, feeds, results):
        """Raises unless the results are beyond doubt."""

        def nudged(x):
            if x.dtype.kind != "f":
                return x
            factors = np.where(is_tame(x), 1, self.rng.uniform(1 - 1e-5, 1 + 1e-5, x.shape))
            return np.asarray(x * factors, x.dtype)

        for oracle in ORACLES[1:]:
            assert_close(oracle(model, feeds), results)
        for _ in range(2):
            assert_close(ORACLES[0](model, {name: nudged(x) for name, x in feeds.items()}), results)

    def extent(self, x, axis):
        """As exporters write it: a list of one size that comes from a tensor's shape."""
        return self.add("Gather", self.add("Shape", x), self.constant([axis]))

    def sizes(self, x, listed):
        """A list of sizes, some of which are taken from the shape of ``x``."""
        shape = self.arrays[x].shape
        parts = [
            self.extent(x, shape.index(n)) if n in shape and self.maybe() else self.constant([n])
            for n in listed
        ]
        return self.add("Concat", *parts, axis=0) if parts else self.constant([], np.int64)

    def add(self, op, *inputs, outputs=1, exact=True, since=None, **attributes):
        """``since`` maps attributes to the opset from which they are inputs."""
        for name, opset in (since or {}).items():
            if self.opset >= opset:
                inputs = (*inputs, self.constant(attributes.pop(name), np.int64))
        names = [f"t{len(self.arrays)}_{n}" for n in range(outputs)]
        node = helper.make_node(op, inputs, names, **attributes)
        feeds = {name: self.arrays[name] for name in inputs if name}
        try:
            model = model_of([node], feeds, names, opset=self.opset)
            results = ORACLES[0](model, feeds)
            self.need(all(x.size < LARGEST for x in results))
            if all(is_tame(x).all() for x in feeds.values() if x.dtype.kind == "f"):
                self.need(all(is_tame(x).all() for x in results))
            else:
                self.confirm(model, feeds, results)
        except Exception as error:
            raise Unfit from error
        self.nodes.append(node)
        self.arrays.update(zip(names, results))
        others = (x[~np.isin(x, WILD) & (x == x)] for x in results)
        is_coarse = all((is_tame(x) & (x.astype(float) * 64 % 1 == 0)).all() for x in others)
        if op != "Shape" and not (exact and is_coarse and self.inexact.isdisjoint(inputs)):
            self.inexact.update(names)
        return self.r.choice(names)


def step(ranks=range(6), exact=False, opset=0, filled=True):
    """Register a step, which takes the draft, a float tensor's name and its shape."""

    def register(function):
        def checked(g, x):
            shape = g.arrays[x].shape
            g.need(len(shape) in ranks and g.opset >= opset and not (filled and 0 in shape))
            g.need(not (exact and x in g.inexact))
            y = function(g, x, list(shape))
            return y if g.arrays[y].dtype == np.float32 else g.add("Cast", y, to=TensorProto.FLOAT)

        STEPS.append(checked)
        return function

    return register


def any_axis(g, shape):
    return g.r.randrange(-len(shape), len(shape))


def broadcastable(g, shape):
    kept = shape[g.r.randint(0, len(shape)) :]
    return g.operand(*(1 if g.maybe() else n if n != 1 else g.r.randint(1, 3) for n in kept))


@step(filled=False)
def unary(g, x, shape):
    op = g.r.choice("Relu Neg Abs Sigmoid Tanh Erf Softplus Softsign Elu Selu HardSigmoid".split())
    return g.add(op, x, exact=op in ("Relu", "Neg", "Abs"))


@step(filled=False)
def binary(g, x, shape):
    pair = [x, broadcastable(g, shape)]
    return g.add(g.r.choice("Add Sub Mul Max Min".split()), *g.r.sample(pair, 2))


@step(exact=True)
def choose(g, x, shape):
    test = g.add(g.r.choice(["Less", "Greater", "Equal"]), x, broadcastable(g, shape))
    return g.add("Where", test, g.add(g.r.choice(["Floor", "Round", "Sign"]), x), g.operand())


@step(exact=True)
def integers(g, x, shape):
    dtype = np.dtype(g.r.choice([np.int32, np.int64, np.uint8]))
    g.need(abs(g.arrays[x]).max() < 128 and g.opset >= 18)
    whole = g.add("Abs", x) if dtype.kind == "u" else x
    whole = g.add("Cast", whole, to=helper.np_dtype_to_tensor_dtype(dtype))
    divisor = g.constant(g.r.choice([1, 3] if dtype.kind == "u" else [-2, 3]), dtype)
    return g.add(g.r.choice(["Div", "Mod", "Mul", "BitwiseXor"]), whole, divisor)


@step(range(1, 6))
def reshape(g, x, shape):
    cut = g.r.randrange(len(shape))
    merged = [*shape[:cut], math.prod(shape[cut : cut + 2]), *shape[cut + 2 :]]
    factor = g.r.choice([n for n in range(1, 5) if merged[-1] % n == 0])
    wanted = [*merged[:-1], factor, merged[-1] // factor][: 5 if factor == 1 else 6]
    if g.maybe():
        wanted[g.r.randrange(len(wanted))] = -1
    if cut and g.maybe():
        wanted[0] = 0
    return g.add("Reshape", x, g.sizes(x, wanted))


@step(range(1, 5), filled=False)
def regroup(g, x, shape):
    if 1 in shape and g.maybe():
        return g.add("Squeeze", x, axes=[shape.index(1)], since={"axes": 13})
    if g.maybe():
        return g.add("Unsqueeze", x, axes=[any_axis(g, [*shape, 1])], since={"axes": 13})
    return g.add("Transpose", x, perm=g.r.sample(range(len(shape)), len(shape)))


@step(range(1, 6), filled=False)
def cut(g, x, shape):
    axis, stride = any_axis(g, shape), g.r.choice([1, 1, 2, 3, -1, -2])
    end = g.r.choice([2**63 - 1 if stride > 0 else -(2**63), *range(-4, 9), shape[axis]])
    start = g.r.randint(-9 if HAS_RUNTIME else -min(shape[axis], 4), 5)
    lists = g.constant([start]), g.sizes(x, [end]), g.constant([axis]), g.constant([stride])
    return g.add("Slice", x, *lists)


@step(range(1, 6), filled=False)
def join(g, x, shape):
    axis = any_axis(g, shape)
    shape[axis] = g.r.randint(0, 3)
    return g.add(
        "Concat", *g.r.sample([x, g.operand(*shape), x], 3)[: g.r.randint(2, 3)], axis=axis
    )


@step(range(1, 6))
def split(g, x, shape):
    axis = any_axis(g, shape)
    first = g.r.randint(0, shape[axis])
    parts = [first, shape[axis] - first]
    return g.add("Split", x, outputs=2, axis=axis, split=parts, since={"split": 13})


@step(range(4))
def repeat(g, x, shape):
    if shape and g.maybe():
        return g.add("Tile", x, g.constant(g.ints(len(shape), 1, 3)))
    wanted = [g.r.randint(1, 3) if n == 1 else g.r.choice([1, n]) for n in [1, *shape]]
    return g.add("Expand", x, g.sizes(x, wanted))


@step(range(1, 5))
def pad(g, x, shape):
    mode = g.r.choice(["constant", "edge", "reflect", *(["wrap"] if g.opset >= 19 else [])])
    amounts = [g.r.randint(0, min(n - 1, 3)) for n in shape * 2]
    return g.add("Pad", x, g.constant(amounts), g.constant(0.5, np.float32), mode=mode)


@step(range(1, 4))
def gather(g, x, shape):
    axis, op = any_axis(g, shape), g.r.choice(["Gather", "GatherElements"])
    wanted = g.ints(g.r.randint(0, 2), 1, 3) if op == "Gather" else shape
    places = np.asarray(g.rng.integers(-shape[axis], shape[axis], wanted))
    return g.add(op, x, (g.input if g.maybe() else g.constant)(places), axis=axis)


@step(range(1, 4), opset=18)
def scatter(g, x, shape):
    axis, reduction = any_axis(g, shape), g.r.choice(["add", "mul", "max", "min"])
    if g.maybe():
        places = g.input(g.rng.integers(0, shape[0], (3, 1)))
        g.dims[places][-1] = 1  # It decides the rank of the updates.
        return g.add("ScatterND", x, places, g.operand(3, *shape[1:]), reduction="add")
    places = g.input(g.rng.integers(-shape[axis], shape[axis], shape))
    return g.add("ScatterElements", x, places, g.operand(*shape), axis=axis, reduction=reduction)


@step(range(1, 6))
def reduce(g, x, shape):
    op = g.r.choice("Sum Mean Max Min L1 L2 SumSquare LogSumExp".split())
    axes = g.r.sample(range(len(shape)), g.r.randint(1, len(shape)))
    since, exact = {"axes": 13 if op == "Sum" else 18}, op in ("Sum", "Max", "Min")
    return g.add(f"Reduce{op}", x, axes=axes, keepdims=g.maybe(), since=since, exact=exact)


@step(range(1, 5), exact=True, opset=13)
def rank(g, x, shape):
    axis = any_axis(g, shape)
    if g.maybe():
        count = g.constant([g.r.randint(1, shape[axis])])
        return g.add("TopK", x, count, outputs=2, axis=axis, largest=g.maybe())
    op = g.r.choice(["ArgMax", "ArgMin"])
    return g.add(op, x, axis=axis, keepdims=g.maybe(), select_last_index=g.maybe())


@step(range(1, 4), exact=True)
def by_data(g, x, shape):
    if g.maybe():
        return g.add("NonZero", g.add("Relu", x))
    axis = any_axis(g, shape)
    return g.add("Compress", x, g.input(g.rng.random(shape[axis]) < 0.6), axis=axis)


@step(range(1, 5))
def running_sum(g, x, shape):
    axis = g.constant(any_axis(g, shape))
    return g.add("CumSum", x, axis, exclusive=g.maybe(), reverse=g.maybe())


@step(range(1, 5), opset=13)
def softmax(g, x, shape):
    return g.add(g.r.choice(["Softmax", "LogSoftmax"]), x, axis=any_axis(g, shape), exact=False)


@step(range(1, 5))
def matmul(g, x, shape):
    width = g.r.choice([1, 3, 17, 40])
    if len(shape) == 2 and g.maybe():
        operands = x, g.operand(width, shape[0]), g.operand(width)
        return g.add("Gemm", *operands, transA=1, transB=1, alpha=0.5, beta=2.0)
    batch = [g.r.choice([1, n]) for n in shape[:-2]][g.r.randint(0, 2) :]
    return g.add("MatMul", x, g.operand(*batch, shape[-1], width))


@step(range(1, 4), opset=13)
def einsum(g, x, shape):
    own = "abc"[: len(shape)]
    other = g.operand(*(g.r.choice([1, n]) if n > 1 else g.r.randint(1, 3) for n in shape), 3)
    # The oracles sum before they multiply, which tells only with an infinity.
    g.need(not any(np.isinf(g.arrays[name]).any() for name in (x, other)))
    kept = "".join(g.r.sample(own, g.r.randrange(len(own))))
    return g.add("Einsum", x, other, equation=f"{own},{own}n->{kept}n")


def window(g, rank, dilates=True):
    sizes = g.ints(rank, 1, 3)
    found = {"kernel_shape": sizes, "strides": g.ints(rank, 1, 3)}
    if g.r.random() < 0.2:
        found["strides"] = list(map(min, found["strides"], sizes))
        return found | {"auto_pad": g.r.choice(["SAME_UPPER", "VALID"])}
    found["pads"] = [g.r.randrange(n) for n in sizes * 2]
    return found | ({"dilations": g.ints(rank, 1, 2)} if dilates else {})


def fits(g, shape, attributes):
    steps = attributes.get("dilations", [1] * len(shape))
    g.need(all((k - 1) * d < n for k, d, n in zip(attributes["kernel_shape"], steps, shape[2:])))


@step(range(3, 6))
def convolution(g, x, shape):
    groups = g.r.choice([n for n in range(1, shape[1] + 1) if shape[1] % n == 0])
    each, attributes = g.r.choice([1, 2, 16]), window(g, len(shape) - 2)
    fits(g, shape, attributes)
    filters = g.operand(groups * each, shape[1] // groups, *attributes["kernel_shape"])
    return g.add("Conv", x, filters, g.operand(groups * each), group=groups, **attributes)


@step()
def wide_convolution(g, x, shape):
    """Of a new image, which is large enough for Winograd's method."""
    image, size = g.input(g.spoiled(g.data([1, 32, *g.ints(2, 12, 24)]))), g.r.choice([3, 3, 5])
    g.dims[image][1] = 32
    filters = g.constant(g.data((32, 32, size, size)) / 4)
    return g.add("Conv", image, filters, pads=g.ints(4, 0, size // 2), exact=False)


@step(range(3, 5))
def transposed_convolution(g, x, shape):
    groups = g.r.choice([1, shape[1]]) if HAS_RUNTIME else 1
    each, attributes = g.r.randint(1, 3), window(g, len(shape) - 2)
    if "pads" in attributes and HAS_RUNTIME:
        attributes["output_padding"] = [g.r.randrange(n) for n in attributes["strides"]]
    filters = g.operand(shape[1], each, *attributes["kernel_shape"])
    return g.add("ConvTranspose", x, filters, group=groups, **attributes)


@step(range(3, 6))
def pool(g, x, shape):
    op = g.r.choice(["MaxPool", "AveragePool"])
    # The oracles skip a NaN in a maximum, which the standard leaves open. ircomp hands it on.
    g.need(op == "AveragePool" or not np.isnan(g.arrays[x]).any())
    attributes = window(g, len(shape) - 2, dilates=op == "MaxPool" and HAS_RUNTIME)
    fits(g, shape, attributes)
    if "pads" in attributes and HAS_RUNTIME:
        attributes["ceil_mode"] = g.maybe()
    if op == "AveragePool":
        attributes["count_include_pad"] = g.maybe()
    g.need(HAS_RUNTIME or op == "AveragePool" or not any(attributes.get("pads", ())))
    return g.add(op, x, exact=op == "MaxPool", **attributes)


@step(range(3, 5), opset=18)
def normalize(g, x, shape):
    if g.maybe():
        axis = any_axis(g, shape)
        scale, bias = g.operand(*shape[axis:]), g.operand(*shape[axis:])
        return g.add("LayerNormalization", x, scale, bias, axis=axis, epsilon=0.1, exact=False)
    scale, bias = g.operand(shape[1]), g.operand(shape[1])
    return g.add("InstanceNormalization", x, scale, bias, epsilon=0.1, exact=False)


@step([4], opset=13)
def resize(g, x, shape):
    mode = g.r.choice(["nearest", "linear", "cubic"])
    placing = g.r.choice(["half_pixel", "asymmetric", "pytorch_half_pixel", "align_corners"])
    rounding = g.r.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    # With other ratios, the nearest element may depend on the rounding of its place.
    if mode == "nearest" or g.maybe():
        g.need(placing != "align_corners")
        scales = [g.r.choice([0.5, 1, 2, 4] if n % 2 == 0 else [1, 2]) for n in shape[2:]]
        given = [g.constant([1, 1, *scales], np.float32)]
    else:
        given = ["", g.sizes(x, [*shape[:2], *g.ints(2, 2, 9)])]
    attributes = {"coordinate_transformation_mode": placing, "nearest_mode": rounding}
    return g.add("Resize", x, "", *given, mode=mode, exact=mode == "nearest", **attributes)


@step([4])
def depth_to_space(g, x, shape):
    deeper = g.add("Concat", x, g.add("Neg", x), g.add("Relu", x), x, axis=1)
    return g.add("DepthToSpace", deeper, blocksize=2, mode=g.r.choice(["DCR", "CRD"]))


@step(range(2, 5), exact=True, opset=21)
def quantize(g, x, shape):
    axis, dtype = any_axis(g, shape), g.r.choice([np.int8, np.uint8])
    count = g.r.choice([(), (shape[axis],)])
    scale = g.constant(2.0 ** g.rng.integers(-6, 2, count), np.float32)
    zero = g.constant(g.rng.integers(0, 100, count), dtype)
    levels = g.add("QuantizeLinear", x, scale, zero, axis=axis)
    if not count and g.maybe():
        weights = g.constant(g.rng.integers(-60, 60, (shape[-1], 5)), np.int8)
        return g.add("MatMulInteger", levels, weights, zero)
    return g.add("DequantizeLinear", levels, scale, zero, axis=axis)


@step([3])
def recurrent(g, x, shape):
    op, gates = g.r.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    direction = g.r.choice(["forward", "reverse", "bidirectional"]) if HAS_RUNTIME else "forward"
    ways, size = 2 if direction == "bidirectional" else 1, g.r.randint(1, 5)
    weights = [g.constant(g.data((ways, gates * size, n)) / 4) for n in (shape[2], size)]
    lengths = g.rng.integers(1, shape[0] + 1, shape[1]).astype(np.int32)
    given = [g.operand(ways, 2 * gates * size), g.input(lengths) if HAS_RUNTIME else ""]
    attributes = {"linear_before_reset": g.maybe()} if op == "GRU" else {}
    attributes |= {"hidden_size": size, "direction": direction, "outputs": 2, "exact": False}
    return g.add(op, x, *weights, *given, g.operand(ways, shape[1], size), **attributes)


@step(range(1, 4), opset=13)
def loop(g, x, shape):
    # The reference stacks a loop's items along an axis of their own only if they are vectors.
    g.need(HAS_RUNTIME)
    tag = len(g.arrays)
    i, on, carried, same, new, item = (f"{name}{tag}" for name in "i on s same new item".split())
    grows = g.maybe()
    nodes = [
        helper.make_node("Identity", [on], [same]),
        helper.make_node("Concat", [carried, carried], [new], axis=0)
        if grows
        else helper.make_node("Add", [carried, carried], [new]),
        helper.make_node("ReduceMax", [new], [item], keepdims=0),
    ]
    types = (
        (i, TensorProto.INT64, []),
        (on, TensorProto.BOOL, []),
        (carried, TensorProto.FLOAT, None),
    )
    inputs = [helper.make_tensor_value_info(*entry) for entry in types]
    body = helper.make_graph(
        nodes, "body", inputs, [onnx.ValueInfoProto(name=n) for n in (same, new, item)]
    )
    count = (g.input if g.maybe() else g.constant)(np.array(g.r.randint(1, 3)))
    return g.add(
        "Loop", count, g.input(np.array(True)) if g.maybe() else "", x, body=body, outputs=2
    )


def random_graph(random):
    g = Draft(random)
    extents = [1, 2, 2, 3, 4, 5, 8, 17]
    shape = [random.choice(extents) for _ in range(random.choice([4, 3, 2, 1]))]
    x = g.input(g.spoiled(g.data(shape if math.prod(shape) < LARGEST else shape[1:])))
    outputs = [g.add("Identity", x)]
    for _ in range(random.randint(2, 10)):
        try:
            outputs.append(random.choice(STEPS)(g, random.choice([outputs[-1], *outputs[-2:]])))
        except Unfit:
            continue
    results = list(dict.fromkeys([outputs[-1], random.choice(outputs)]))
    return Graph(model_of(g.nodes, g.inputs, results, g.constants, g.opset, g.dims), g.inputs)


def graphs():
    return st.randoms(use_true_random=False).map(random_graph)


def check_graph(graph):
    """The printed IR in the interpreter, and the compiled code, agree with an oracle."""
    module = ircomp.read(graph.model)
    expected = ORACLES[0](*graph)
    for program in (ircomp.interpret(ircomp.parse(str(module))), ircomp.compile(module, threads=2)):
        assert_close(results_of(program, graph.inputs), expected)
