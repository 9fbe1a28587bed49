"""The cases of `race ops`: for each ONNX op a usual one, which grows, and extreme ones.

An input is drawn at random, or is a constant, or is None and left out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from cases.ops import node, value

f4, i8, u1, s1 = np.float32, np.int64, np.uint8, np.int8
OPSET = 23
MICROSOFT = "com.microsoft."


@dataclass(frozen=True)
class Drawn:
    draw: Callable[[np.random.Generator], np.ndarray]
    is_constant: bool = False


@dataclass(frozen=True)
class Case:
    name: str
    #: From the scale of the size to the inputs.
    inputs: Callable[[int], Sequence[Any]]
    #: From the names of the inputs and of the outputs to the graph's nodes.
    nodes: Callable[[list[str], list[str]], list[onnx.NodeProto]]
    ops: Sequence[str]
    grows: bool
    outputs: int = 1
    opset: int = OPSET
    is_random: bool = False


CASES: list[Case] = []


def add(name: str, inputs: Any, outputs=1, opset=OPSET, is_random=False, **attributes: Any) -> None:
    """``name`` is an op, perhaps with a slash and a label. A function for ``inputs`` grows."""
    op, grows = name.partition("/")[0], callable(inputs)
    domain, _, op_type = op.rpartition(".")

    def nodes(given: list[str], results: list[str]) -> list[onnx.NodeProto]:
        return [helper.make_node(op_type, given, results, domain=domain, **attributes)]

    scaled = inputs if grows else lambda _: inputs
    CASES.append(Case(name, scaled, nodes, [op], grows, outputs, opset, is_random))


def add_graph(name: str, inputs: Callable[[int], Sequence[Any]], *nodes: onnx.NodeProto) -> None:
    """For ops that cannot stand alone. The inputs are x0, x1 and so on, and the output is y0."""
    ops = [f"{x.domain}.{x.op_type}".removeprefix(".") for x in nodes]
    CASES.append(Case(name, inputs, lambda *_: list(nodes), ops, grows=True))


def normal(*shape: int, dtype=f4) -> Drawn:
    return Drawn(lambda rng: rng.standard_normal(shape, f4).astype(dtype))


def uniform(low: float, high: float, *shape: int) -> Drawn:
    return Drawn(lambda rng: rng.random(shape, f4) * f4(high - low) + f4(low))


def integers(high: int, *shape: int, dtype=i8, low=0) -> Drawn:
    return Drawn(lambda rng: rng.integers(low, high, shape, dtype))


def flags(*shape: int, share=0.5) -> Drawn:
    return Drawn(lambda rng: rng.random(shape, f4) < share)


def given(array: np.ndarray) -> Drawn:
    return Drawn(lambda _: array)


def fixed(x: Drawn) -> Drawn:
    return replace(x, is_constant=True)


def weights(*shape: int) -> Drawn:
    return fixed(uniform(-0.1, 0.1, *shape))


def levels(*shape: int) -> Drawn:
    return integers(256, *shape, dtype=u1)


def weight_levels(*shape: int) -> Drawn:
    """Of seven bits, since ONNX Runtime's products of eight saturate on AVX2."""
    return fixed(integers(64, *shape, dtype=s1, low=-63))


def rows(n: int) -> Drawn:
    return normal(128 * n, 768)


def image(n: int) -> Drawn:
    return normal(n, 32, 56, 56)


def boxes(*shape: int, extent: float) -> Drawn:
    corners = uniform(0, extent, *shape, 2, 2)
    return Drawn(lambda rng: np.sort(corners.draw(rng), -2).reshape(*shape, 4))


def subgraph(inputs: list, outputs: list, *nodes: onnx.NodeProto) -> onnx.GraphProto:
    return helper.make_graph(nodes, "body", inputs, outputs)


CUBE, PLANE, LINE = normal(64, 64, 64), normal(1, 1, 512, 512), normal(1, 1, 200_000)
PAIRS, FRAME = normal(100_000, 2), uniform(0, 1, 1, 3, 480, 640)
#: Shapes and axes along which ops of one axis run.
AXES = {
    "first axis": (CUBE, 0),
    "middle axis": (CUBE, 1),
    "short rows": (PAIRS, 1),
    "long columns": (PAIRS, 0),
    "one row": (normal(1, 200_000), 1),
}


def elementwise() -> None:
    for op in """Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish
        Identity IsInf IsNaN LeakyRelu Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin
        Sinh Softplus Softsign Tan Tanh ThresholdedRelu com.microsoft.Gelu com.microsoft.FastGelu
        com.microsoft.QuickGelu""".split():
        add(op, lambda n: [rows(n)], opset=21)
    for op in "Acos Asin Atanh Log Sqrt".split():
        add(op, lambda n: [uniform(0.01, 0.99, 128 * n, 768)])
    add("Acosh", lambda n: [uniform(1, 9, 128 * n, 768)])
    for op, opset in {"Expm1": 29, "Log1p": 29, "Swish": 24}.items():
        add(op, lambda n: [uniform(0, 1, 128 * n, 768)], opset=opset)
    for op, opset in {"SwiGLU": 28, "GeGLU": 29}.items():
        add(op, lambda n: [rows(n), rows(n)], opset=opset)
    for op in """Add Sub Mul Div Max Min Mean Sum Equal Greater GreaterOrEqual Less LessOrEqual
        PRelu""".split():
        add(op, lambda n: [rows(n), rows(n)])
    for op in "And Or Xor".split():
        add(op, lambda n: [flags(512 * n, 768)] * 2)
    for op in "BitwiseAnd BitwiseOr BitwiseXor Mod Div/integers".split():
        add(op, lambda n: [integers(999, 128 * n, 768, dtype=np.int32, low=1)] * 2)
    add("Not", lambda n: [flags(512 * n, 768)])
    add("BitwiseNot", lambda n: [levels(512 * n, 768)])
    add("BitShift", lambda n: [integers(8, 128 * n, 768, dtype=u1)] * 2, direction="LEFT")
    add("Sin/large angles", [uniform(0, 1e6, 128, 768)])
    add("Sin/doubles", [normal(128, 768, dtype="f8")])
    add("Exp/doubles", [normal(128, 768, dtype="f8")])
    add("Tanh/halves", [normal(128, 768, dtype="f2")])
    add("Add/short rows", [normal(100_000, 3), normal(3)])
    add("Add/short columns", [normal(100_000, 3), normal(100_000, 1)])
    add("Add/outer", [normal(500, 1), normal(1, 500)])
    add("Add/bytes", [levels(512, 768)] * 2)
    add("Mul/longs", [integers(999, 128, 768)] * 2)
    add("Div/longs", [integers(999, 128, 768, low=1)] * 2)
    add("Mod/floats", [rows(1), uniform(1, 2, 128, 768)], fmod=1)
    add("Pow", lambda n: [uniform(0.1, 2, 128 * n, 768), rows(n)])
    for exponent in 2, 3, 0.5:
        add(f"Pow/to {exponent}", [uniform(0.1, 2, 128, 768), f4(exponent)])
    add("Pow/integers", [integers(9, 128, 768), integers(9, 128, 768)])
    add("Clip", lambda n: [rows(n), f4(0), f4(6)])
    add("Where", lambda n: [flags(128 * n, 768), rows(n), rows(n)])
    add("Cast", lambda n: [rows(n)], to=TensorProto.FLOAT16)
    for name in "INT64", "INT32", "UINT8", "BOOL", "DOUBLE":
        add(f"Cast/to {name}", [uniform(0, 200, 256, 768)], to=getattr(TensorProto, name))
    add("Cast/from longs", [integers(999, 256, 768)], to=TensorProto.FLOAT)
    add("Cast/from bytes", [levels(256, 768)], to=TensorProto.FLOAT)
    add("CastLike", lambda n: [rows(n), np.int32(0)])
    add("BitCast", lambda n: [rows(n)], opset=26, to=TensorProto.INT32)
    add("Dropout", lambda n: [rows(n)])
    add(f"{MICROSOFT}BiasGelu", lambda n: [rows(n), weights(768)])


def reductions() -> None:
    for op in "Sum Mean Max Min Prod L1 L2 SumSquare LogSum LogSumExp".split():
        add(f"Reduce{op}", lambda n: [uniform(0.9, 1.1, 128 * n, 768), i8([1])])
    for label, (x, axis) in AXES.items():
        for op in "ReduceSum", "ReduceMax", "ReduceLogSumExp":
            add(f"{op}/{label}", [x, i8([axis])])
        for op in "ArgMax Softmax LogSoftmax Hardmax LpNormalization".split():
            add(f"{op}/{label}", [x], axis=axis)
        add(f"CumSum/{label}", [x, i8(axis)])
        add(f"TopK/{label}", [x, i8([2])], outputs=2, axis=axis)
    add("ReduceMean/outer axes", [CUBE, i8([0, 2])])
    add("ReduceMean/longs", [integers(999, 128, 768), i8([1])])
    add("ReduceMax/bytes", [levels(512, 768), i8([1])])
    for op in "ArgMax ArgMin Softmax LogSoftmax Hardmax LpNormalization".split():
        add(op, lambda n: [rows(n)], axis=1)
    add("CumSum", lambda n: [rows(n), i8(1)])
    add("CumSum/backwards", [rows(1), i8(1)], reverse=1, exclusive=1)
    add("CumProd", lambda n: [uniform(0.9, 1.1, 128 * n, 768), i8(1)], opset=26)
    add("LogCumSumExp", lambda n: [rows(n)], opset=29, axis=1)
    add("TopK", lambda n: [rows(n), i8([10])], outputs=2)
    add("TopK/all", [rows(1), i8([768])], outputs=2)
    add("TopK/thousands", [normal(1, 200_000), i8([5000])], outputs=2)
    add("TopK/all of one row", [normal(1, 100_000), i8([100_000])], outputs=2)
    add("Unique", lambda n: [integers(5000, 20_000 * n)], outputs=4)
    add("Unique/few labels", [integers(50, 200_000)])
    add("Unique/distinct", [normal(50_000)], outputs=4)
    add("Unique/as they come", [integers(5000, 20_000)], outputs=4, sorted=0)
    add("Unique/rows", [integers(8, 10_000, 3)], outputs=4, axis=0)
    for op in "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss":
        add(op, lambda n: [rows(n), integers(768, 128 * n)])


def normalizations() -> None:
    scales, channels = [weights(768)] * 2, [fixed(uniform(1, 2, 32))] * 4
    add("LayerNormalization", lambda n: [rows(n), *scales])
    add("LayerNormalization/short rows", [normal(50_000, 4), weights(4), weights(4)])
    add("LayerNormalization/one row", [LINE, weights(200_000)])
    add("RMSNormalization", lambda n: [rows(n), scales[0]])
    add("SimplifiedLayerNormalization", lambda n: [rows(n), scales[0]])
    for op in "SkipLayerNormalization", "SkipSimplifiedLayerNormalization":
        add(MICROSOFT + op, lambda n: [normal(n, 128, 768), normal(n, 128, 768), scales[0]])
    tables = [weights(2000, 768), weights(128, 768), None, *scales]
    words = lambda n: [integers(2000, n, 128, dtype=np.int32), None, *tables]  # noqa: E731
    add(f"{MICROSOFT}EmbedLayerNormalization", words, outputs=2)
    add("BatchNormalization", lambda n: [image(n), *channels])
    add("BatchNormalization/no pixels", [normal(4000, 32), *channels])
    add("InstanceNormalization", lambda n: [image(n), *channels[:2]])
    add("InstanceNormalization/one channel", [PLANE, weights(1), weights(1)])
    add("GroupNormalization", lambda n: [image(n), *channels[:2]], num_groups=8)
    add("MeanVarianceNormalization", lambda n: [image(n)])
    add("LRN", lambda n: [image(n)], size=5)
    add("LRN/wide", [normal(1, 256, 28, 28)], size=127)


def movement() -> None:
    add("Reshape", lambda n: [rows(n), i8([-1, 12, 64])])
    add("Flatten", lambda n: [image(n)])
    add("Squeeze", lambda n: [normal(128 * n, 1, 768), i8([1])])
    add("Unsqueeze", lambda n: [rows(n), i8([1])])
    add("Transpose", lambda n: [rows(n)])
    add("Transpose/channels last", [FRAME], perm=[0, 2, 3, 1])
    add("Transpose/channels first", [normal(1, 480, 640, 3)], perm=[0, 3, 1, 2])
    add("Transpose/bytes", [levels(1, 480, 640, 3)], perm=[0, 3, 1, 2])
    add("Transpose/square of bytes", [levels(1024, 1024)])
    add("Transpose/heads", [normal(2, 128, 12, 64)], perm=[0, 2, 1, 3])
    add("Transpose/reversed", [normal(*[8] * 6)])
    add("Transpose/power of two", [normal(1024, 1024)])
    add("Concat", lambda n: [image(n)] * 2, axis=1)
    add("Concat/short rows", [normal(50_000, 1)] * 4, axis=1)
    add("Concat/many", [normal(128, 16)] * 64, axis=1)
    add("Split", lambda n: [rows(n)], outputs=3, axis=1, num_outputs=3)
    add("Split/short rows", [normal(50_000, 4)], outputs=4, axis=1, num_outputs=4)
    add("Slice", lambda n: [rows(n), i8([64]), i8([704]), i8([1])])
    add("Slice/strided", [PLANE, i8([0, 0]), i8([512, 512]), i8([2, 3]), i8([2, 2])])
    add("Slice/backwards", [rows(1), i8([-1]), i8([-999]), i8([1]), i8([-1])])
    add("Slice/colours", [levels(480, 640, 3), i8([-1]), i8([-9]), i8([2]), i8([-1])])
    add("Expand", lambda n: [normal(128 * n, 1), i8([1, 768])])
    add("Expand/short rows", [normal(50_000, 1), i8([1, 3])])
    add("Tile", lambda n: [normal(64 * n, 384), i8([2, 2])])
    add("Tile/short rows", [normal(1000, 3), i8([1, 50])])
    add("Pad", lambda n: [image(n), i8([0, 0, 1, 1] * 2)])
    for mode in "constant", "reflect", "edge", "wrap":
        add(f"Pad/{mode}", [FRAME, i8([0, 0, 30, 30] * 2)], mode=mode)
    add("Pad/short rows", [normal(50_000, 3), i8([0, 0, 0, 1])])
    add("CenterCropPad", lambda n: [normal(n, 3, 256, 256), i8([224, 224])], axes=[2, 3])
    add("DepthToSpace", lambda n: [image(n)], blocksize=2)
    add("DepthToSpace/wide", [normal(1, 192, 32, 32)], blocksize=8, mode="CRD")
    add("SpaceToDepth", lambda n: [image(n)], blocksize=2)
    add("SpaceToDepth/wide", [FRAME], blocksize=16)
    add("Trilu", lambda n: [normal(n, 320, 320)])
    add("EyeLike", lambda n: [rows(n)])
    add("ConstantOfShape", lambda n: [given(i8([128 * n, 768]))])
    add("Range", lambda n: [i8(0), given(np.array(50_000 * n)), i8(1)])
    add("OneHot", lambda n: [integers(768, 128 * n), i8(768), f4([0, 1])])
    add("OneHot/few classes", [integers(3, 50_000), i8(3), f4([0, 1])])
    add("OneHot/first axis", [integers(20, 10_000), i8(20), f4([0, 1])], axis=0)
    add("ReverseSequence", lambda n: [normal(50, 8 * n, 256), integers(50, 8 * n, low=1)])
    for op in "Shape", "Size":
        add(op, lambda n: [rows(n)])
    add_graph("Constant", lambda n: [rows(n)], node("Constant", "", "c", value_float=2.0),
              node("Mul", "x0 c", "y0"))  # fmt: skip


def indexing() -> None:
    add("Gather", lambda n: [weights(5000, 768), integers(5000, 128 * n)])
    add("Gather/elements", [normal(100_000), integers(100_000, 100_000)])
    add("Gather/last axis", [rows(1), integers(768, 768)], axis=1)
    add("Gather/short rows", [normal(50_000, 3), integers(50_000, 50_000)])
    add("Gather/table of bytes", [levels(256), integers(256, 200_000, dtype=np.int32)])
    add("GatherElements", lambda n: [rows(n), integers(768, 128 * n, 768)], axis=1)
    add("GatherElements/first axis", [rows(1), integers(128, 128, 768)])
    add("GatherND", lambda n: [CUBE, integers(64, 2000 * n, 2)])
    add("GatherND/elements", [CUBE, integers(64, 50_000, 3)])
    spread = lambda n: [rows(n), integers(768, 128 * n, 256), normal(128 * n, 256)]  # noqa: E731
    add("Scatter", spread, opset=10, axis=1)
    add("ScatterElements", spread, axis=1)
    add("ScatterElements/sums", [rows(1), integers(128, 128, 768), rows(1)], reduction="add")
    add(
        "ScatterND",
        lambda n: [rows(n), given(np.arange(0, 128 * n, 2)[:, None]), normal(64 * n, 768)],
    )
    add("ScatterND/elements", [CUBE, integers(64, 50_000, 3), normal(50_000)], reduction="add")
    short = [normal(5000, 4), integers(5000, 50_000, 1), normal(50_000, 4)]
    add("ScatterND/short rows", short, reduction="max")
    cache = lambda n: [normal(n, 8, 256, 64), normal(n, 8, 4, 64), integers(200, n)]  # noqa: E731
    add("TensorScatter", cache, opset=24)
    add("TensorScatter/circular", cache(1), opset=24, mode="circular")
    add("NonZero", lambda n: [flags(128 * n, 768)])
    add("NonZero/sparse", [flags(1, 1, 512, 512, share=0.001)])
    add("Compress", lambda n: [rows(n), flags(128 * n)], axis=0)
    add("Compress/elements", [normal(200_000), flags(200_000)])
    add("Compress/sparse", [normal(200_000), flags(200_000, share=0.001)])


def products() -> None:
    add("MatMul", lambda n: [normal(64 * n, 384), weights(384, 384)])
    add("MatMul/vector", [normal(1, 1024), weights(1024, 1024)])
    add("MatMul/dot", [normal(200_000)] * 2)
    add("MatMul/outer", [normal(500, 1), normal(1, 500)])
    add("MatMul/many small", [normal(10_000, 4, 4)] * 2)
    add("MatMul/points", [normal(50_000, 3), normal(3, 3)])
    add("MatMul/long sums", [normal(8, 20_000), normal(20_000, 8)])
    add("MatMul/doubles", [normal(192, 192, dtype="f8")] * 2)
    add("MatMul/integers", [integers(9, 128, 128, dtype=np.int32)] * 2)
    add("Gemm", lambda n: [normal(64 * n, 384), weights(384, 384), weights(384)], transB=1)
    add("Gemm/both transposed", [normal(256, 256)] * 2, transA=1, transB=1)
    add(f"{MICROSOFT}FusedMatMul", lambda n: [normal(4 * n, 128, 64)] * 2, transB=1, alpha=0.1)
    add("Einsum", lambda n: [normal(4 * n, 128, 64)] * 2, equation="bqd,bkd->bqk")
    add("Einsum/rows", [rows(1)] * 2, equation="ij,ij->i")
    add("Einsum/diagonal", [CUBE], equation="bii->bi")
    add("Einsum/chain", [normal(200, 200), normal(200, 200), normal(200)], equation="ij,jk,k->i")
    experts = lambda n: [normal(64 * n, 256), weights(4, 256, 256), integers(4, 64 * n, 2)]  # noqa: E731
    add("GroupedMatMul", experts, opset=29)
    add("Det", lambda n: [normal(2000 * n, 3, 3)])
    add("Det/large", [uniform(-0.25, 0.25, 128, 128)])


def convolutions() -> None:
    add("Conv", lambda n: [image(n), weights(32, 32, 3, 3)], pads=[1] * 4)
    add("Conv/pointwise", [image(1), weights(64, 32, 1, 1)])
    add("Conv/depthwise", [image(1), weights(32, 1, 3, 3)], group=32, pads=[1] * 4)
    add("Conv/wide depthwise", [image(1), weights(32, 1, 31, 31)], group=32, pads=[15] * 4)
    add("Conv/groups", [image(1), weights(32, 4, 3, 3)], group=8, pads=[1] * 4)
    add("Conv/dilated", [image(1), weights(32, 32, 3, 3)], dilations=[12, 12], pads=[12] * 4)
    add("Conv/patches", [normal(1, 3, 224, 224), weights(96, 3, 16, 16)], strides=[16, 16])
    add("Conv/long strides", [image(4), weights(32, 32, 3, 3)], strides=[8, 8])
    add("Conv/one channel", [PLANE, weights(1, 1, 5, 5)], pads=[2] * 4)
    add("Conv/to one channel", [image(1), weights(1, 32, 3, 3)], pads=[1] * 4)
    add("Conv/long filter", [normal(1, 1, 20_000), weights(1, 1, 513)])
    add("Conv/filter bank", [normal(1, 1, 32_000), weights(128, 1, 400)], strides=[160])
    add("Conv/volume", [normal(1, 8, 16, 24, 24), weights(16, 8, 3, 3, 3)], pads=[1] * 6)
    add("Conv/given filters", [image(1), normal(32, 32, 3, 3)], pads=[1] * 4)
    small, doubling = normal(1, 32, 28, 28), {"strides": [2, 2], "pads": [1] * 4}
    add("ConvTranspose", lambda n: [normal(n, 32, 28, 28), weights(32, 32, 4, 4)], **doubling)
    add("ConvTranspose/odd", [small, weights(32, 32, 3, 3)], **doubling)
    add("ConvTranspose/given filters", [small, normal(32, 32, 4, 4)], **doubling)
    add("ConvTranspose/depthwise", [image(1), weights(32, 1, 4, 4)], group=32, **doubling)
    add("ConvTranspose/to one channel", [image(1), weights(32, 1, 3, 3)], **doubling)
    add("ConvTranspose/dilated", [small, weights(32, 32, 3, 3)], strides=[2, 2], dilations=[3, 3])
    add("ConvTranspose/far taps", [small, weights(32, 32, 3, 3)], dilations=[16, 16])
    add("ConvTranspose/one pixel", [normal(48, 40, 1, 1), weights(40, 1, 24, 24)])
    add("ConvTranspose/few pixels", [normal(8, 64, 3, 3), weights(64, 8, 12, 12)])
    add("ConvTranspose/long strides", [small, weights(32, 4, 3, 3)], strides=[8, 8])
    add("ConvTranspose/upsampling", [normal(1, 8, 16, 16), weights(8, 8, 32, 32)], strides=[16, 16])
    add("ConvTranspose/overlap", [normal(1, 130, 200), weights(130, 1, 400)], strides=[160])
    add(
        "ConvTranspose/volume", [normal(1, 16, 8, 12, 12), weights(16, 8, 3, 3, 3)], strides=[2] * 3
    )
    add(
        "DeformConv",
        lambda n: [normal(n, 32, 28, 28), weights(32, 32, 3, 3), normal(n, 18, 26, 26)],
    )
    add("CausalConvWithState", lambda n: [normal(n, 256, 400), weights(256, 1, 4)], 2, opset=29)
    add("Col2Im", lambda n: [normal(n, 16 * 9, 30 * 30), i8([32, 32]), i8([3, 3])])
    add("Col2Im/patches", [normal(1, 3 * 256, 196), i8([224, 224]), i8([16, 16])], strides=[16, 16])
    add("Col2Im/overlap", [normal(1, 512, 200), i8([1, 25_984]), i8([1, 512])], strides=[1, 128])


def pools() -> None:
    for op in "MaxPool", "AveragePool", "LpPool":
        add(op, lambda n: [image(n)], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        add(f"{op}/wide", [normal(1, 1, 256, 256)], kernel_shape=[31, 31], pads=[15] * 4)
        add(f"{op}/long", [normal(1, 1, 20_000)], kernel_shape=[501], pads=[250] * 2)
        add(f"{op}/tiles", [FRAME], kernel_shape=[16, 16], strides=[16, 16])
        add(f"{op}/dilated", [image(1)], kernel_shape=[3, 3], dilations=[8, 8])
        add(f"{op}/volume", [normal(1, 4, 32, 32, 32)], kernel_shape=[5] * 3, pads=[2] * 6)
        add(f"Global{op}", lambda n: [image(n)], opset=21)
        add(f"Global{op}/few pixels", [normal(1, 2048, 7, 7)], opset=21)
    for op in "MaxPool", "AveragePool":
        add(f"{op}/halving", [image(2)], kernel_shape=[2, 2], strides=[2, 2])
        add(f"{op}/same", [image(1)], kernel_shape=[3, 3], pads=[1] * 4)
        add(f"{op}/pyramid", [normal(1, 128, 20, 20)], kernel_shape=[13, 13], pads=[6] * 4)
        add(f"{op}/wide strided", [PLANE], kernel_shape=[32, 32], strides=[4, 4])
        add(f"{op}/long strides", [FRAME], kernel_shape=[2, 2], strides=[9, 9])
        add(f"{op}/whole rows", [image(2)], kernel_shape=[1, 56])
    add("MaxPool/places", [image(1)], outputs=2, kernel_shape=[2, 2], strides=[2, 2])
    add("MaxPool/wide places", [normal(1, 1, 128, 128)], outputs=2, kernel_shape=[15, 15])
    add("MaxPool/bytes", [levels(1, 32, 56, 56)], kernel_shape=[3, 3], strides=[2, 2])
    places = lambda n: given(np.arange(n * 32 * 784).reshape(n, 32, 28, 28) * 4)  # noqa: E731
    add(
        "MaxUnpool",
        lambda n: [normal(n, 32, 28, 28), places(n)],
        kernel_shape=[2, 2],
        strides=[2, 2],
    )


def images() -> None:
    def to(x: Drawn, *shape: int) -> list[Any]:
        return [x, None, None, i8(shape)]

    add("Resize", lambda n: [image(n), None, f4([1, 1, 2, 2])], mode="linear")
    add("Upsample", lambda n: [image(n), f4([1, 1, 2, 2])], opset=9)
    for mode in "nearest", "linear", "cubic":
        add(f"Resize/{mode} shrinking", to(FRAME, 1, 3, 224, 224), mode=mode)
        add(f"Resize/{mode} halving", to(FRAME, 1, 3, 240, 320), mode=mode)
        add(f"Resize/{mode} thumbnail", to(FRAME, 1, 3, 32, 32), mode=mode)
        add(f"Resize/{mode} growing", to(normal(1, 8, 20, 20), 1, 8, 250, 250), mode=mode)
        add(f"Resize/{mode} rows only", to(FRAME, 1, 3, 300, 640), mode=mode)
    for mode in "linear", "cubic":
        add(f"Resize/{mode} smooth", to(FRAME, 1, 3, 224, 224), mode=mode, antialias=1)
    add("Resize/smooth thumbnail", to(FRAME, 1, 3, 32, 32), mode="linear", antialias=1)
    add("Resize/channels last", to(normal(1, 480, 640, 3), 1, 224, 224, 3), mode="linear")
    add("Resize/bytes", to(levels(1, 480, 640, 3), 1, 224, 224, 3), mode="linear")
    add("Resize/volume", to(normal(1, 2, 24, 24, 24), 1, 2, 40, 40, 40), mode="linear")
    grid = lambda n, side: uniform(-1, 1, n, side, side, 2)  # noqa: E731
    add("GridSample", lambda n: [image(n), grid(n, 56)])
    add("GridSample/one channel", [PLANE, grid(1, 256)])
    add("GridSample/nearest", [image(1), grid(1, 56)], mode="nearest")
    add("GridSample/cubic", [image(1), grid(1, 28)], mode="cubic", padding_mode="reflection")
    add("GridSample/volume", [normal(1, 4, 24, 24, 24), uniform(-1, 1, 1, 24, 24, 24, 3)])
    add("AffineGrid", lambda n: [normal(n, 2, 3), i8([n, 3, 224, 224])])

    def regions(count: int, channels: int = 64) -> list[Any]:
        return [normal(1, channels, 50, 50), boxes(count, extent=49), integers(1, count)]

    bins = {"output_height": 7, "output_width": 7, "opset": 21}
    add("RoiAlign", lambda n: regions(20 * n), sampling_ratio=2, **bins)
    add("RoiAlign/adaptive", regions(40), **bins)
    add("RoiAlign/maxima", regions(40), mode="max", **bins)
    add("RoiAlign/one channel", regions(200, 1), output_height=28, output_width=28, opset=21)
    add("RoiAlign/one bin", regions(40), opset=21)

    def detections(count: int, classes: int, most: int, least: float) -> list[Any]:
        scores = uniform(0, 1, 1, classes, count)
        return [boxes(1, count, extent=640), scores, i8([most]), f4([0.5]), f4([least])]

    add("NonMaxSuppression", lambda n: detections(2000 * n, 1, 100, 0.25))
    add("NonMaxSuppression/few pass", detections(8400, 80, 100, 0.999))
    add("NonMaxSuppression/no limit", detections(3000, 1, 3000, 0))


def signals() -> None:
    add("DFT", lambda n: [normal(16 * n, 1024, 2)])
    add("DFT/long", [normal(1, 65_536, 2)])
    add("DFT/short", [normal(5000, 8, 2)])
    add("DFT/real", [normal(64, 512, 1)], onesided=1)
    add("DFT/inverse", [normal(16, 1024, 2)], inverse=1)
    add("DFT/composite", [normal(4, 6000, 2)])
    add("DFT/prime", [normal(2, 10_007, 2)])
    add("DFT/columns", [normal(1, 256, 64, 2), None, i8(1)])
    add("STFT", lambda n: [normal(1, 16_000 * n, 1), i8(160), weights(400)])
    add("STFT/music", [normal(1, 44_100, 1), i8(1024), weights(4096)])
    add("STFT/short", [normal(1, 16_000, 1), i8(4), weights(16)])
    for op in "HannWindow", "HammingWindow", "BlackmanWindow":
        add(op, lambda n: [given(np.array(4096 * n))])
    add(
        "MelWeightMatrix", lambda n: [given(np.array(80)), i8(512 * n), i8(16_000), f4(0), f4(8000)]
    )
    for op in "RandomNormalLike", "RandomUniformLike", "Bernoulli":
        add(op, lambda n: [uniform(0, 1, 128 * n, 768)], opset=21, is_random=True)
    for op in "RandomNormal", "RandomUniform":
        add(op, [], opset=21, is_random=True, shape=[128, 768])
    add("Multinomial", lambda n: [rows(n)], opset=21, is_random=True)
    add("Multinomial/many", [normal(4, 5000)], opset=21, is_random=True, sample_size=2000)


def sequences() -> None:
    for op, gates in {"RNN": 1, "GRU": 3, "LSTM": 4}.items():

        def cell(steps: int, batch: int, size: int, gates=gates) -> list[Any]:
            return [normal(steps, batch, size), *[weights(1, gates * size, size)] * 2]

        add(op, lambda n, cell=cell: cell(20 * n, 1, 128), opset=21, hidden_size=128)
        add(f"{op}/batch", cell(10, 32, 128), opset=21, hidden_size=128)
        add(f"{op}/narrow", cell(1000, 1, 8), opset=21, hidden_size=8)
    heads = lambda n: [normal(n, 4, 128, 64)] * 3  # noqa: E731
    tokens = lambda n: [normal(n, 128, 256)] * 3  # noqa: E731
    add("Attention", heads)
    add("Attention/causal", [normal(1, 2, 512, 64)] * 3, is_causal=1)
    add("Attention/one query", [normal(1, 8, 1, 64), *[normal(1, 8, 1024, 64)] * 2])
    add(f"{MICROSOFT}MultiHeadAttention", tokens, num_heads=4)
    add(f"{MICROSOFT}Attention", lambda n: [normal(n, 128, 256), weights(256, 768), weights(768)],
        num_heads=4)  # fmt: skip

    def grouped(n: int) -> list[Any]:
        lengths = given(np.int32([127] * n)), given(np.array(128, np.int32))
        return [normal(n, 128, 256), *[normal(n, 128, 128)] * 2, None, None, *lengths]

    add(f"{MICROSOFT}GroupQueryAttention", grouped, outputs=3, num_heads=4, kv_num_heads=2)
    add(
        "LinearAttention",
        tokens,
        outputs=2,
        opset=29,
        q_num_heads=4,
        kv_num_heads=4,
        update_rule="linear",
    )
    angles = [weights(128, 32)] * 2
    add("RotaryEmbedding", lambda n: [normal(n, 12, 128, 64), *angles, integers(128, n, 128)])
    add("RotaryEmbedding/interleaved", [normal(1, 12, 128, 64), *angles, integers(128, 1, 128)],
        interleaved=1)  # fmt: skip
    add(
        f"{MICROSOFT}RotaryEmbedding",
        lambda n: [normal(n, 12, 128, 64), integers(128, n, 128), *angles],
    )


def quantized() -> None:
    how, signed = [f4(0.05), u1(128)], [f4(0.002), s1(0)]
    for domain in "", MICROSOFT:
        add(f"{domain}QuantizeLinear", lambda n: [rows(n), *how])
        add(f"{domain}DequantizeLinear", lambda n: [levels(128 * n, 768), *how])
    add("QuantizeLinear/by column", [rows(1), fixed(uniform(0.1, 1, 768))])
    add("QuantizeLinear/blocks", [rows(1), fixed(uniform(0.1, 1, 128, 24))], block_size=32)
    add("DequantizeLinear/blocks", [levels(128, 768), weights(128, 24)], block_size=32)
    add("Pack", lambda n: [integers(8, 128 * n, 768, dtype=u1)], opset=29, bits=3)
    add("Unpack", lambda n: [levels(128 * n, 288), i8(768)], opset=29, bits=3)
    add("DynamicQuantizeLinear", lambda n: [rows(n)], outputs=3)
    matrix, filters = weight_levels(384, 384), weight_levels(32, 32, 3, 3)
    left, pixels = (lambda n: levels(64 * n, 384)), (lambda n: levels(n, 32, 56, 56))
    add("MatMulInteger", lambda n: [left(n), matrix, u1(128)])
    add("QLinearMatMul", lambda n: [left(n), *how, matrix, *signed, *how])
    add("ConvInteger", lambda n: [pixels(n), fixed(levels(32, 32, 3, 3)), u1(128)])
    add("QLinearConv", lambda n: [pixels(n), *how, filters, *signed, *how], pads=[1] * 4)
    depthwise = [pixels(1), *how, weight_levels(32, 1, 3, 3), *signed, *how]
    add("QLinearConv/depthwise", depthwise, pads=[1] * 4, group=32)

    def contrib(op: str, inputs: Any, **attributes: Any) -> None:
        add(MICROSOFT + op, inputs, **attributes)

    contrib("QGemm", lambda n: [left(n), *how, matrix, *signed])
    contrib("MatMulIntegerToFloat", lambda n: [left(n), matrix, how[0], signed[0], how[1]])
    contrib("DynamicQuantizeMatMul", lambda n: [normal(64 * n, 384), matrix, signed[0]])
    nibbles = [fixed(levels(768, 24, 16)), weights(768 * 24)]
    contrib("MatMulNBits", lambda n: [normal(n, 768), *nibbles], K=768, N=768, block_size=32)
    table = fixed(levels(2000, 384))
    contrib("GatherBlockQuantized", lambda n: [table, integers(2000, 128 * n), weights(2000, 6)])
    for op in "QLinearAdd", "QLinearMul":
        contrib(op, lambda n: [pixels(n), *how, pixels(n), *how, *how])
    for op in "QLinearLeakyRelu", "QLinearSigmoid", "QLinearGlobalAveragePool":
        contrib(op, lambda n: [pixels(n), *how, *how])
    contrib("QLinearAveragePool", lambda n: [pixels(n), *how, *how], kernel_shape=[3, 3])
    contrib("QLinearReduceMean", lambda n: [pixels(n), *how, *how], axes=[3], keepdims=1)
    contrib("QLinearConcat", lambda n: [*how, pixels(n), *how, pixels(n), f4(0.1), u1(9)], axis=1)
    contrib("QLinearWhere", lambda n: [flags(n, 32, 56, 56), *[pixels(n), *how] * 2, *how])
    softmax = node("QLinearSoftmax", "x0 x1 x2 x3 x4", "y0", domain=MICROSOFT[:-1], opset=13)
    add_graph(f"{MICROSOFT}QLinearSoftmax", lambda n: [left(n), *how, f4(1 / 256), u1(0)], softmax)


def fused() -> None:
    """What ONNX Runtime's optimizer and quantizer leave in the files that they save."""
    how, signed, matrix = [f4(0.05), u1(128)], [f4(0.002), s1(0)], weights(384, 384)

    def contrib(op: str, inputs: Any, **attributes: Any) -> None:
        add(MICROSOFT + op, inputs, **attributes)

    contrib("BiasAdd", lambda n: [normal(n, 128, 640), weights(640), normal(n, 128, 640)])
    contrib("BiasSoftmax", lambda n: [rows(n), normal(768)], axis=1, is_inner_broadcast=0)
    contrib("CDist", lambda n: [normal(100 * n, 64), weights(200, 64)], metric="sqeuclidean")
    contrib("FusedConv", lambda n: [image(n), weights(32, 32, 3, 3)], activation="Relu")
    contrib("FusedGemm", lambda n: [normal(64 * n, 384), matrix], activation="Relu")
    contrib("GemmFastGelu", lambda n: [normal(64 * n, 384), matrix])
    contrib("TransposeMatMul", lambda n: [normal(64 * n, 384), matrix], transB=1)
    shorts = fixed(integers(99, 128, 128, dtype=np.int16))
    contrib("MatMulInteger16", lambda n: [integers(99, 64 * n, 128, dtype=np.int16), shorts])
    contrib("NhwcMaxPool", lambda n: [levels(n, 56, 56, 64)], kernel_shape=[3, 3], strides=[2, 2])
    filters = [weight_levels(32, 32, 3, 3), *signed]
    contrib("QLinearConv", lambda n: [levels(n, 56, 56, 32), *how, *filters, *how], channels_last=1)
    projection = [weight_levels(256, 768), weights(768), f4(0.01), signed[0], None, how[1]]
    contrib("QAttention", lambda n: [levels(n, 128, 256), *projection], num_heads=4)
    cell = [*[weight_levels(1, 128, 512)] * 2, *[None] * 5, *[f4([0.002]), s1([0])] * 2]
    contrib("DynamicQuantizeLSTM", lambda n: [normal(20 * n, 1, 128), *cell], hidden_size=128)
    tables = [fixed(levels(2000, 768)), fixed(levels(128, 768)), None, *[fixed(levels(768))] * 2]
    tables += [None, *(None if n == 2 else x for x in how for n in range(5))]
    contrib(
        "QEmbedLayerNormalization",
        lambda n: [integers(2000, n, 128, dtype=np.int32), None, *tables],
        outputs=2,
    )


def classical() -> None:
    rng, features = np.random.default_rng(0), 32

    def ml(
        op: str, inputs: Any = lambda n: [normal(2000 * n, features)], **attributes: Any
    ) -> None:
        add(f"ai.onnx.ml.{op}", inputs, **attributes)

    def numbers(count: int) -> list[float]:
        return rng.standard_normal(count).tolist()

    ml("ArrayFeatureExtractor", lambda n: [normal(2000 * n, features), i8([3, 1, 20, 7])])
    ml("Binarizer")
    ml("FeatureVectorizer", lambda n: [normal(2000 * n, 16)] * 2, inputdimensions=[16, 16])
    ml("Imputer", imputed_value_floats=numbers(features), replaced_value_float=np.nan)
    ml("Normalizer", norm="L2")
    ml("Scaler", offset=numbers(features), scale=numbers(features))
    for label, count in {"": 20, "/many": 5000}.items():
        keys = (rng.permutation(count) * 7).tolist()
        drawn = lambda n, keys=keys: [Drawn(lambda rng: rng.choice(keys, 20_000 * n))]  # noqa: E731
        ml(f"LabelEncoder{label}", drawn, keys_int64s=keys, values_floats=numbers(count))
    ml("OneHotEncoder", lambda n: [integers(20, 5000 * n)], cats_int64s=range(20))
    ml("LinearRegressor", coefficients=numbers(features), intercepts=[1.0])
    ml("LinearClassifier", outputs=2, coefficients=numbers(10 * features), intercepts=numbers(10),
       classlabels_ints=range(10), post_transform="SOFTMAX")  # fmt: skip
    vectors = {"kernel_type": "RBF", "kernel_params": [0.03, 0.0, 3.0], "rho": [0.1]}
    vectors |= {"support_vectors": numbers(100 * features), "coefficients": numbers(100)}
    ml("SVMRegressor", n_supports=100, **vectors)
    ml("SVMClassifier", outputs=2, vectors_per_class=[50, 50], classlabels_ints=[0, 1], **vectors)
    trees, branches = 30, 63
    tree, place = np.divmod(np.arange(trees * (2 * branches + 1)), 2 * branches + 1)
    is_leaf = place >= branches
    forest = {
        "nodes_treeids": tree, "nodes_nodeids": place, "nodes_values": numbers(len(tree)),
        "nodes_featureids": rng.integers(0, features, len(tree)),
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ").tolist(),
        "nodes_truenodeids": (2 * place + 1) * ~is_leaf,
        "nodes_falsenodeids": (2 * place + 2) * ~is_leaf,
    }  # fmt: skip

    def leaves(stem: str, count: int) -> dict[str, Any]:
        fields = {"treeids": tree[is_leaf], "nodeids": place[is_leaf], "ids": tree[is_leaf] % count}
        fields["weights"] = numbers(is_leaf.sum())
        return {f"{stem}_{name}": field for name, field in fields.items()}

    ml("TreeEnsembleRegressor", n_targets=1, **forest, **leaves("target", 1))
    ml(
        "TreeEnsembleClassifier",
        outputs=2,
        classlabels_int64s=range(3),
        **forest,
        **leaves("class", 3),
    )
    grams = {"pool_int64s": range(200), "ngram_counts": [0, 100], "ngram_indexes": range(150)}
    add("TfIdfVectorizer", lambda n: [integers(200, 50 * n, 100)], mode="TF", min_gram_length=1,
        max_gram_length=2, max_skip_count=0, **grams)  # fmt: skip


def control() -> None:
    def vectors(*names: str) -> list[onnx.ValueInfoProto]:
        return [value(name, f4, [768]) for name in names]

    def branch(op: str) -> onnx.GraphProto:
        return subgraph([], [value(op, f4, None)], node(op, "x1", op))

    choice = node("If", "x0", "y0", then_branch=branch("Relu"), else_branch=branch("Neg"))
    add_graph("If", lambda n: [given(np.array(True)), rows(n)], choice)
    step = [node("Add", "total term", "next"), node("Neg", "next", "item")]
    body = subgraph(vectors("total", "term"), vectors("next", "item"), *step)
    add("Scan", lambda n: [normal(768), rows(n)], outputs=2, body=body, num_scan_inputs=1)
    body = subgraph(
        [value("i", i8, []), value("on", bool, []), *vectors("total")],
        [value("still", bool, []), *vectors("next", "item")],
        node("Identity", "on", "still"), node("Abs", "total", "term"), *step,
    )  # fmt: skip
    add(
        "Loop",
        lambda n: [given(np.array(100 * n)), np.array(True), uniform(-1, 0, 768)],
        2,
        body=body,
    )
    each = subgraph([value("a", f4, None)], [value("b", f4, None)], node("Relu", "a", "b"))
    add_graph(
        "SequenceConstruct", lambda n: [rows(n), rows(n), i8(0)],
        node("SequenceConstruct", "x0 x1", "both"), node("SequenceErase", "both x2", "second"),
        node("SequenceAt", "second x2", "item"), node("SequenceEmpty", "", "none"),
        node("SequenceInsert", "none item", "one"), node("SequenceLength", "one", "count"),
        node("SequenceInsert", "one x0 count", "two"),
        node("ConcatFromSequence", "two", "y0", axis=0),
    )  # fmt: skip
    add_graph(
        "SplitToSequence", lambda n: [rows(n), i8(192)],
        node("SplitToSequence", "x0 x1", "parts", axis=1),
        node("SequenceMap", "parts", "mapped", body=each),
        node("ConcatFromSequence", "mapped", "y0", axis=0),
    )  # fmt: skip
    add_graph(
        "Optional", lambda n: [rows(n)],
        node("Optional", "x0", "maybe"), node("OptionalHasElement", "maybe", "has"),
        node("OptionalGetElement", "maybe", "item"), node("Where", "has item x0", "y0"),
    )  # fmt: skip


for _family in (
    elementwise, reductions, normalizations, movement, indexing, products, convolutions, pools,
    images, signals, sequences, quantized, fused, classical, control,
):  # fmt: skip
    _family()
