"""Quantized ops: the standard ones, and those that ONNX Runtime's quantizer writes."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, TypeAlias

from ircomp import lib
from ircomp.analysis.bodies import accumulator_type
from ircomp.errors import Error
from ircomp.frontends.onnx.files import element_type
from ircomp.frontends.onnx.read_layers import along_axis
from ircomp.frontends.onnx.read_reductions import transposed_if
from ircomp.frontends.onnx.read_windows import Ints, windows_of
from ircomp.frontends.onnx.readers import READERS, Reader, choice, microsoft, reads
from ircomp.frontends.onnx.survey import parameters_of
from ircomp.ir import F32, I8, SCALAR_TYPES, ScalarType, index
from ircomp.ir.derived_data import reshaped, unpacked
from ircomp.lib import packed
from ircomp.lib.formula import Term
from ircomp.lib.tensor import Tensor
from ircomp.ops import build
from ircomp.ops.builder import require
from ircomp.ops.scalar import data_of

Maybe: TypeAlias = Tensor | None


def _zero_like(scale: Tensor, element: ScalarType, unsigned: bool) -> Tensor:
    return lib.full(scale.b, scale.shape, element, 0).to(element, unsigned)


@reads("QuantizeLinear", microsoft("QuantizeLinear"))
def quantize_linear(
    x: Tensor, scale: Tensor, zero: Maybe = None, *, axis: int = 1, block_size: int = 0,
    saturate: int = 1, output_dtype: int = 0, precision: int = 0,
) -> Tensor:  # fmt: skip
    scale = scale.to(*element_type(precision)) if precision else scale
    zero = zero or _zero_like(scale, *(element_type(output_dtype) if output_dtype else (I8, True)))
    return lib.quantize(x, scale, zero, axis, block_size, bool(saturate))


@reads("DequantizeLinear", microsoft("DequantizeLinear"))
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Maybe = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    element = element_type(output_dtype)[0] if output_dtype else scale.element
    return lib.dequantize(x, scale, zero, element, axis, block_size)


@reads("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scale, zero = lib.dynamic_parameters(x)
    return lib.quantize(x, scale, zero), scale, zero


@reads("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Maybe = None, b_zero: Maybe = None) -> Tensor:
    return lib.matmul(lib.centred(a, a_zero, -2), lib.centred(b, b_zero, -1))


@reads("ConvInteger")
def conv_integer(
    x: Tensor, w: Tensor, x_zero: Maybe = None, w_zero: Maybe = None, *, group: int, auto_pad: str,
    kernel_shape: Ints = None, strides: Ints = None, dilations: Ints = None, pads: Ints = None,
) -> Tensor:  # fmt: skip
    windows = windows_of(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    return lib.convolution(lib.centred(x, x_zero, 1), lib.centred(w, w_zero, 0), windows, group)


def _scales(scale: Tensor, axis: int, like: Tensor) -> Tensor:
    """As f32. A list of them runs along ``axis``."""
    if index.product(scale.shape) == 1:
        return scale.reshape([]).to(F32)
    return (scale.along(axis, like) if scale.rank == 1 else scale).to(F32)


def _requantized(sums: Tensor, factors: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    def formula(total: Term, factor: Term, point: Term) -> Term:
        level = (total.cast(F32) * factor).math("roundeven") + point.cast(F32)
        return lib.saturated(level, point.type, point.unsigned)

    require(zero.element.kind == "int", "only integers are supported")
    return lib.apply(formula, sums, factors / scale.reshape([]).to(F32), zero.reshape([]))


@reads("QLinearMatMul")
def qlinear_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor,
    scale: Tensor, zero: Tensor,
) -> Tensor:  # fmt: skip
    sums = matmul_integer(a, b, a_zero, b_zero)
    return _requantized(sums, _scales(a_scale, -2, sums) * _scales(b_scale, -1, sums), scale, zero)


@reads("QLinearConv")
def qlinear_conv(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, w: Tensor, w_scale: Tensor, w_zero: Tensor,
    scale: Tensor, zero: Tensor, bias: Maybe = None, *, group: int, auto_pad: str,
    kernel_shape: Ints = None, strides: Ints = None, dilations: Ints = None, pads: Ints = None,
) -> Tensor:  # fmt: skip
    sums = conv_integer(
        x, w, x_zero, w_zero,
        group=group, auto_pad=auto_pad, strides=strides, dilations=dilations, pads=pads,
    )  # fmt: skip
    sums = sums + bias.along(1, sums) if bias else sums
    return _requantized(sums, _scales(x_scale, 1, sums) * _scales(w_scale, 1, sums), scale, zero)


@reads(microsoft("QGemm"))
def quantized_gemm(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor,
    c: Maybe = None, scale: Maybe = None, zero: Maybe = None, *,
    alpha: float = 1, transA: int = 0, transB: int = 0,
) -> Tensor:  # fmt: skip
    sums = matmul_integer(transposed_if(a, transA), transposed_if(b, transB), a_zero, b_zero)
    sums = sums + c if c else sums
    factors = _scales(a_scale, 0, sums) * alpha * _scales(b_scale, 1, sums)
    return _requantized(sums, factors, scale, zero) if scale and zero else sums.to(F32) * factors


@reads(microsoft("MatMulIntegerToFloat"))
def matmul_integer_to_float(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor,
    a_zero: Maybe = None, b_zero: Maybe = None, bias: Maybe = None,
) -> Tensor:  # fmt: skip
    sums = matmul_integer(a, b, a_zero, b_zero)
    y = sums.to(F32) * (_scales(a_scale, -1, sums) * _scales(b_scale, -1, sums))
    return (y + bias.to(F32) if bias else y).to(a_scale.element)


@reads(microsoft("DynamicQuantizeMatMul"))
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Maybe = None, bias: Maybe = None
) -> Tensor:
    levels, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(levels, b, scale, b_scale, zero, b_zero, bias)


# Float ops between a dequantization and a quantization


def _reals(triples: Sequence[Any]) -> list[Tensor]:
    """From tensors that are each followed by their scale and their zero point."""
    parts = list(zip_longest(triples[::3], triples[1::3], triples[2::3]))
    require(parts and all(x and scale for x, scale, _ in parts), "an input or a scale is missing")
    return [lib.dequantize(x, scale, zero, F32) for x, scale, zero in parts]


def _between(function: Reader, inputs: int = 1) -> Reader:
    """``function`` takes the inputs as floats, and the attributes."""

    def read(*given: Any, **attributes: Any) -> Tensor:
        require(len(given) > 3 * inputs and given[3 * inputs], "the result's scale is missing")
        y = function(*_reals(given[: 3 * inputs]), **attributes)
        scale = given[3 * inputs]
        zero = next(iter(given[3 * inputs + 1 :]), None)
        return lib.quantize(
            y, scale, zero or _zero_like(scale, given[0].element, given[0].unsigned)
        )

    attributes = [p for p in parameters_of(function).values() if p.kind is p.KEYWORD_ONLY]
    listed = inspect.Parameter("inputs", inspect.Parameter.VAR_POSITIONAL)
    read.__signature__ = inspect.Signature([listed, *attributes])  # type: ignore[attr-defined]
    return read


def _channels_first(x: Tensor, channels_last: int, pool: Callable[[Tensor], Tensor]) -> Tensor:
    return pool(x.moveaxis(-1, 1)).moveaxis(1, -1) if channels_last else pool(x)


def _average_pool(
    x: Tensor, *, kernel_shape: Sequence[int], auto_pad: str = "NOTSET", strides: Ints = None,
    pads: Ints = None, ceil_mode: int = 0, count_include_pad: int = 0, channels_last: int = 0,
) -> Tensor:  # fmt: skip
    extents = x.shape[1:-1] if channels_last else x.shape[2:]
    windows = windows_of(extents, kernel_shape, strides, None, pads, auto_pad, ceil_mode)
    return _channels_first(
        x, channels_last, lambda y: lib.average_pool(y, windows, bool(count_include_pad))
    )


def _mean(x: Tensor, *, axes: Sequence[int], keepdims: int) -> Tensor:
    return lib.mean_of(x, axes, bool(keepdims))


_BETWEEN: dict[str, Reader] = {
    "Mul": _between(operator.mul, 2),
    "Sigmoid": _between(READERS["Sigmoid"]),
    "LeakyRelu": _between(READERS["LeakyRelu"]),
    "Softmax": _between(lambda x, *, opset, axis=-1: along_axis(lib.softmax, x, axis, opset)),
    "ReduceMean": _between(_mean),
    "AveragePool": _between(_average_pool),
    "GlobalAveragePool": _between(
        lambda x, *, channels_last=0: _channels_first(
            x, channels_last, READERS["GlobalAveragePool"]
        )
    ),
}
READERS.update({microsoft(f"QLinear{name}"): reader for name, reader in _BETWEEN.items()})


@reads(microsoft("QLinearAdd"))
def qlinear_add(
    a: Tensor, a_scale: Tensor, a_zero: Maybe, b: Tensor, b_scale: Tensor, b_zero: Maybe,
    scale: Tensor, zero: Maybe = None,
) -> Tensor:  # fmt: skip
    """By the ratios of the scales, as ONNX Runtime defines it, so no element needs a division."""
    require(a.element.kind == b.element.kind == "int", "only integers are supported")
    zero = zero or _zero_like(scale, a.element, a.unsigned)
    a_ratio, b_ratio = (
        own.reshape([]).to(F32) / scale.reshape([]).to(F32) for own in (a_scale, b_scale)
    )
    offset = zero.reshape([]).to(F32)
    for ratio, point in (a_ratio, a_zero), (b_ratio, b_zero):
        offset = offset - ratio * point.reshape([]).to(F32) if point else offset

    def formula(x: Term, y: Term, x_ratio: Term, y_ratio: Term, offset: Term) -> Term:
        level = x.cast(F32) * x_ratio + (y.cast(F32) * y_ratio + offset)
        return lib.saturated(level.math("roundeven"), zero.element, zero.unsigned)

    return lib.apply(formula, a, b, a_ratio, b_ratio, offset)


@reads(microsoft("QLinearConcat"))
def qlinear_concat(scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    def is_same(one: Maybe, other: Tensor) -> bool:
        if not one or one.data is None or other.data is None or one.unsigned != other.unsigned:
            return False
        return one.element is other.element and one.data.tobytes() == other.data.tobytes()

    parts = [
        x
        if is_same(own_scale, scale) and is_same(own_zero, zero)
        else lib.quantize(real, scale, zero)
        for real, x, own_scale, own_zero in zip_longest(
            _reals(triples), *(triples[n::3] for n in range(3))
        )
    ]
    return lib.concatenate(parts, axis)


@reads(microsoft("QLinearWhere"))
def qlinear_where(condition: Tensor, *given: Tensor) -> Tensor:
    require(len(given) == 8 and all(given), "expected nine inputs")
    return lib.quantize(lib.apply(Term.select, condition, *_reals(given[:6])), given[6], given[7])


# Weights of few bits, with a scale for each block


def _unpacked(x: Tensor, bits: int) -> Tensor:
    """The unsigned fields of a constant's bytes, lowest first, along the last axis."""
    if x.element is not I8 or bits == 8:
        return x
    if (data := data_of(x.value)) is None or bits not in (2, 4):
        raise Error("packed weights must be constants of 2, 4 or 8 bits")
    element = SCALAR_TYPES[f"i{bits}"]
    shape = [*data.shape[:-1], data.shape[-1] * 8 // bits]
    return lib.constant(x.b, reshaped(unpacked(data, element), shape), element, unsigned=True)


def _block_values(levels: Tensor, scales: Tensor, zeros: Tensor | int) -> Tensor:
    wide = accumulator_type(scales.element)
    return (levels.to(wide) - (zeros if isinstance(zeros, int) else zeros.to(wide))) * scales.to(
        wide
    )


@reads(microsoft("MatMulNBits"), weight_prepacked=0)
def matmul_n_bits(
    a: Tensor, b: Tensor, scales: Tensor, zeros: Maybe = None, order: Maybe = None,
    bias: Maybe = None, *, K: int, N: int, block_size: int, bits: int = 4, accuracy_level: int = 0,
) -> Tensor:  # fmt: skip
    """``accuracy_level`` permits less accuracy than this has."""
    require(order is None, "weights in the order of g_idx are not supported")
    require(a.rank and block_size > 0 and bits > 0, "expected rows, and blocks of some bits")
    blocks = -(-K // block_size)
    levels = _unpacked(b, bits).reshape([N, blocks, block_size])
    points: Tensor | int = 1 << bits - 1
    if zeros:
        points = lib.reshape(_unpacked(zeros, bits), [N, -1, 1]).slice(1, 0, blocks)
    weights = _block_values(levels, scales.reshape([N, blocks, 1]), points)
    build.assert_equal(a.b, a.shape[-1], K, "the input does not fit the weights")
    padded = lib.pad_axis(lib.widened(a), -1, 0, blocks * block_size - K)
    rows = range(a.rank - 1)
    grouped = padded.reshape(a.resized(-1, blocks, block_size))
    y = lib.einsum([(grouped, [*rows, "g", "k"]), (weights, "ngk")], [*rows, "n"])
    return (y + bias.to(y.element) if bias else y).to(a.element)


@reads(microsoft("GatherBlockQuantized"))
def gather_block_quantized(
    data: Tensor, indices: Tensor, scales: Tensor, zeros: Maybe = None, *,
    bits: int = 4, block_size: int = 128, gather_axis: int = 0, quantize_axis: int = 1,
) -> Tensor:  # fmt: skip
    levels = _unpacked(data, bits)
    along = data.axis(quantize_axis)
    require(data.element.kind == "int" and block_size > 0, "expected blocks of integers")

    def gathered(x: Tensor, times: int = block_size) -> Tensor:
        each = lib.repeat_each(x, along, times).slice(along, 0, levels.shape[along])
        return lib.take(each, indices, gather_axis)

    points: Tensor | int = 1 << bits - 1 if data.element is I8 else 0
    if zeros:
        points = gathered(_unpacked(zeros, bits).window([0] * scales.rank, scales.shape))
    return _block_values(gathered(levels, 1), gathered(scales), points).to(scales.element)


@reads("DequantizePacked")
def dequantize_packed(
    x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Tensor:
    require(x.element is I8 and x.rank == 1, f"expected a list of bytes, found {x.value.type}")
    name = choice({f"gguf:{name.lower()}": name for name in packed.FORMATS}, format)
    raw = data_of(x.value) or x
    values = packed.dequantize_packed(x.b, raw, name, shape, name=x.value.name)
    return values.to(*element_type(output_dtype))
