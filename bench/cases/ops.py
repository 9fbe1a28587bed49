"""ONNX graphs of a few ops that users reported to be slow in other compilers."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from cases import by_onnxruntime, generator_for, write_case

Rng = np.random.Generator
Shape = tuple[int | str, ...]


@dataclass
class Case:
    model: onnx.ModelProto
    inputs: list[np.ndarray]
    tolerance: float = 1e-4


def normal(rng: Rng, *shape: int, scale: float = 1.0) -> np.ndarray:
    return (rng.standard_normal(shape) * scale).astype(np.float32)


def node(op: str, inputs: str, outputs: str = "y", **attributes) -> onnx.NodeProto:
    """Names are separated by spaces, and `_` is an input that is left out."""
    names = ["" if name == "_" else name for name in inputs.split()]
    return helper.make_node(op, names, outputs.split(), **attributes)


def value(name: str, dtype, shape: Shape) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def like(**arrays: np.ndarray) -> list[onnx.ValueInfoProto]:
    return [value(name, array.dtype, array.shape) for name, array in arrays.items()]


def result(dtype, *shape: int | str) -> list[onnx.ValueInfoProto]:
    return [value("y", dtype, shape)]


def model(nodes: list, inputs: list, outputs: list, opset: int = 19, **weights) -> onnx.ModelProto:
    constants = [
        numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    ]
    graph = helper.make_graph(nodes, "main", inputs, outputs, constants)
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def quantized_convolution(rng: Rng) -> Case:
    """microsoft/onnxruntime#20052: a convolution between quantize and dequantize pairs."""
    x = normal(rng, 1, 64, 56, 56)
    nodes = [
        node("QuantizeLinear", "x xs zero", "xq"),
        node("DequantizeLinear", "xq xs zero", "xd"),
        node("DequantizeLinear", "w ws w0", "wd", axis=0),
        node("Conv", "xd wd", "c", pads=[1] * 4),
        node("QuantizeLinear", "c ys zero", "cq"),
        node("DequantizeLinear", "cq ys zero"),
    ]
    weights = {
        "w": rng.integers(-63, 64, (64, 64, 3, 3), np.int8),
        "w0": np.zeros(64, np.int8),
        "zero": np.uint8(128),
    }
    scales = {
        "xs": np.float32(0.03),
        "ws": rng.uniform(1e-4, 2e-4, 64).astype(np.float32),
        "ys": np.float32(0.005),
    }
    tolerance = 0.006  # One step of ys.
    return Case(model(nodes, like(x=x), like(y=x), **weights, **scales), [x], tolerance)


def nearest_upsampling(rng: Rng) -> Case:
    """microsoft/onnxruntime#3297: doubling an image, with the sizes given instead of the scales."""
    x, sizes = normal(rng, 1, 128, 40, 40), (1, 128, 80, 80)
    resize = node(
        "Resize", "x _ _ sizes", nearest_mode="floor", coordinate_transformation_mode="asymmetric"
    )
    return Case(model([resize], like(x=x), result("f4", *sizes), sizes=np.int64(sizes)), [x])


def transposed_convolution(rng: Rng) -> Case:
    """pytorch/pytorch#120982: the overlap and add of an audio model, with a long stride."""
    x, w = normal(rng, 1, 130, 100), normal(rng, 130, 1, 128, scale=0.05)
    nodes = [node("ConvTranspose", "x w", strides=[32], kernel_shape=[128])]
    return Case(model(nodes, like(x=x), result("f4", 1, 1, 99 * 32 + 128), w=w), [x])


def depthwise_block(rng: Rng) -> Case:
    """iree-org/iree#22674: one block of MobileNetV2."""
    x = normal(rng, 1, 24, 56, 56)
    nodes = [
        node("Conv", "x expand", "a"),
        node("Clip", "a low high", "b"),
        node("Conv", "b depthwise", "c", group=144, pads=[1] * 4, strides=[2, 2]),
        node("Clip", "c low high", "d"),
        node("Conv", "d project"),
    ]
    shapes = {"expand": (144, 24, 1, 1), "depthwise": (144, 1, 3, 3), "project": (32, 144, 1, 1)}
    weights = {name: normal(rng, *shape, scale=0.2) for name, shape in shapes.items()}
    outputs = result("f4", 1, 32, 28, 28)
    return Case(
        model(nodes, like(x=x), outputs, low=np.float32(0), high=np.float32(6), **weights), [x]
    )


def scatter_add(rng: Rng) -> Case:
    """pytorch/pytorch#108220: a graph network sums each edge's message into its node."""
    x, at, messages = normal(rng, 200, 32), rng.integers(0, 200, (1000, 1)), normal(rng, 1000, 32)
    nodes = [
        node("Expand", "at shape", "wide"),
        node("ScatterElements", "x wide messages", reduction="add"),
    ]
    inputs = like(x=x, at=at, messages=messages)
    return Case(model(nodes, inputs, like(y=x), shape=np.int64(messages.shape)), [x, at, messages])


def half_precision_matmul(rng: Rng) -> Case:
    """iree-org/iree#9516: a batch of f16 products."""
    a, b = (
        normal(rng, 4, 96, 160, scale=0.1).astype(np.float16),
        normal(rng, 4, 160, 1024).astype(np.float16),
    )
    return Case(
        model([node("MatMul", "a b")], like(a=a, b=b), result("f2", 4, 96, 1024)), [a, b], 3e-2
    )


def top_k(rng: Rng) -> Case:
    """iree-org/iree#20772: the eight best of a vocabulary's logits."""
    x = rng.permutation(50000).astype(np.float32)[None]
    outputs = [*result("f4", 1, 8), value("at", "i8", (1, 8))]
    return Case(model([node("TopK", "x k", "y at")], like(x=x), outputs, k=np.int64([8])), [x])


def cumulative_sum(rng: Rng) -> Case:
    """jax-ml/jax#4135: running sums along long rows."""
    x = rng.random((16, 48000), np.float32)
    return Case(model([node("CumSum", "x axis")], like(x=x), like(y=x), axis=np.int64(1)), [x])


CASES = (
    quantized_convolution,
    nearest_upsampling,
    transposed_convolution,
    depthwise_block,
    scatter_add,
    half_precision_matmul,
    top_k,
    cumulative_sum,
)
NAMES = {make.__name__: make for make in CASES}


def write(name: str, folder: Path, args: argparse.Namespace) -> None:
    case = NAMES[name](generator_for(name, args.seed))
    onnx.checker.check_model(case.model, full_check=True)
    names = [argument.name for argument in case.model.graph.input]
    feeds = dict(zip(names, case.inputs, strict=True))
    expected = by_onnxruntime(case.model.SerializeToString(), feeds)
    write_case(folder, case.inputs, expected, case.tolerance, case.tolerance)
    onnx.save(case.model, folder / "model.onnx")
