"""Random layers at the sizes of real models, for `check fuzz layers`.

Each trial also draws the precision, the target, the threads, and which dims are dynamic.
"""

import itertools
import random
from functools import partial

import numpy as np
from onnx_models import by_runtime, model_of, node

import ircomp
from common import relative_error
from ircomp.backend.library import jit
from ircomp.pipeline import generate
from ircomp.targets import Options
from ircomp.testing.checks import guarded, isolated
from ircomp.testing.targets import random_target

#: The largest error at each precision, as a part of the result's norm.
BOUNDS = {"f32": 2e-5, "bf16": 0.03, "int8": 0.08, "int4": 0.3}


class Layers:
    """A chain of nodes. ``last`` names its result so far."""

    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.inputs, self.constants, self.dims = [], {}, {}, {}
        self.names, self.last = (f"v{n}" for n in itertools.count()), ""

    def normal(self, *shape, scale=1.0):
        return (self.rng.standard_normal(shape) * scale).astype(np.float32)

    def input(self, array, dims):
        self.inputs[name := next(self.names)], self.dims[name] = array, dims
        return name

    def constant(self, array):
        self.constants[name := next(self.names)] = array
        return name

    def maybe_dynamic(self, name, extent):
        return name if self.random.random() < 0.4 else extent

    def add(self, op, *inputs, **attributes):
        self.last = next(self.names)
        self.nodes.append(node(op, " ".join(inputs), self.last, **attributes))
        return self.last


def convolutions(g):
    pick, rank = g.random.choice, g.random.choice((1, 2, 2, 2))
    channels, batch = pick((3, 16, 24, 40, 64, 96)), pick((1, 1, 2))
    sizes = [g.random.randint(12, 44 if rank == 2 else 300) for _ in range(rank)]
    dims = [g.maybe_dynamic("n", batch), channels, *map(g.maybe_dynamic, "hw", sizes)]
    g.last = g.input(g.normal(batch, channels, *sizes), dims)
    for _ in range(pick((1, 2, 3))):
        x, taps = g.last, pick((1, 3, 3, 3, 5, 7))
        stride, dilation = pick((1, 1, 1, 2)), pick((1, 1, 1, 2))
        groups = pick((1, 1, 1, channels, 8 if channels % 8 == 0 else 1))
        features = channels if groups > 1 else pick((2, 32, 33, 48, 64, 80))
        shape = features, channels // groups, *[taps] * rank
        w = g.constant(g.normal(*shape, scale=np.prod(shape[1:]) ** -0.5))
        window = {"pads": [taps // 2 * dilation] * 2 * rank, "dilations": [dilation] * rank}
        bias = g.constant(g.normal(features, scale=0.1))
        g.add("Conv", x, w, bias, group=groups, strides=[stride] * rank, **window)
        after = pick(("", "Relu", "Add", "Concat", "MaxPool", "AveragePool", "Resize"))
        if after == "Relu":
            g.add(after, g.last)
        elif after == "Add" and stride == 1 and features == channels:
            g.add(after, g.last, x)
        elif after == "Concat" and stride == 1:
            g.add(after, g.last, x, axis=1)
            features += channels
        elif after.endswith("Pool"):
            steps = [pick((1, 2))] * rank
            g.add(after, g.last, kernel_shape=[3] * rank, pads=[1] * 2 * rank, strides=steps)
        elif after == "Resize" and rank == 2:
            scales = g.constant(np.float32([1, 1, 2, 2]))
            g.add(after, g.last, "-", scales, mode=pick(("linear", "nearest")))
        channels = features


def linear_layers(g):
    pick = g.random.choice
    rows, width = [pick((1, 2, 3)), pick((1, 2, 3, 7, 45, 130, 600))], pick((48, 64, 100, 257, 512))
    g.last = g.input(g.normal(*rows, width), [*map(g.maybe_dynamic, "bm", rows), width])
    for final in [False] * pick((0, 1, 2)) + [True]:
        x, out = g.last, pick((2, 3, 4, 33, 200) if final else (width, 96, 131))
        if pick((False, True)):
            g.add("LayerNormalization", x, g.constant(1 + g.normal(width, scale=0.1)))
        w = g.normal(width, out, scale=width**-0.5)
        given = pick((False, False, True))
        dims = [width, g.maybe_dynamic("n", out) if final else out]
        g.add("MatMul", g.last, g.input(w, dims) if given else g.constant(w))
        if not final:
            g.add("Add", g.last, x) if out == width else g.add(pick(("Gelu", "Relu")), g.last)
        width = out


def attention(g):
    pick, keys = g.random.choice, g.random.randint(60, 400)
    queries = pick((1, 3, keys, g.random.randint(1, keys)))
    batch, heads, width = pick((1, 2)), pick((1, 3)), pick((16, 24, 64))
    b, m, n = map(g.maybe_dynamic, "bmn", (batch, queries, keys))
    q = g.input(g.normal(batch, heads, queries, width, scale=width**-0.5), [b, heads, m, width])
    k, v = (g.input(g.normal(batch, heads, keys, width), [b, heads, n, width]) for _ in range(2))
    i, j = np.ogrid[keys - queries : keys, :keys]
    low, high = sorted(g.random.sample(range(keys), 2))
    seen = pick((j <= i, (j <= i) & (j >= i - low), (low <= j) & (j <= high), j < i - low))
    seen = np.broadcast_to(seen, (batch, 1, *seen.shape)).copy()
    seen[0] = np.roll(seen[0], pick((0, low)), -1)
    dims, lowest = [b, 1, m if len(seen[0, 0]) == queries else 1, n], np.finfo(np.float32).min
    scores = g.add("MatMul", q, g.add("Transpose", k, perm=[0, 1, 3, 2]))
    if pick((False, True)):
        g.add("Where", g.input(seen, dims), scores, g.constant(lowest))
    else:
        g.add("Add", scores, g.input(np.where(seen, np.float32(0), lowest), dims))
    g.add("MatMul", g.add("Softmax", g.last), v)


def check(g, model, expected):
    precision = g.random.choice(("f32", "f32", *BOUNDS))
    target, threads = random_target(g.random.randrange), g.random.randint(1, 3)
    options = Options(target, precision=precision, poison_padding=True, guard_pages=True)
    function = jit(generate(ircomp.read(model), options)[0], threads)["main"]
    for at_end in (True, False):
        found = function(*(guarded(x, at_end) for x in g.inputs.values()))
        assert found.shape == expected.shape
        error = relative_error(found, expected)
        assert error < BOUNDS[precision], f"the error is {error} in {precision} on {target.name}"


def fault_of(seed):
    g = Layers(seed)
    g.random.choice((convolutions, linear_layers, attention))(g)
    model = model_of(g.nodes, g.inputs, [g.last], g.constants, dims=g.dims)
    (expected,) = by_runtime(model, g.inputs)
    fault = isolated(partial(check, g, model, expected))
    return fault and f"{[x.op_type for x in g.nodes]} {g.dims}\n{fault}"
