"""Convolutions and pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from ircomp import lib
from ircomp.frontends.onnx.readers import READERS, Node, choice, reads, sizes
from ircomp.ir import Size, index
from ircomp.lib import Window
from ircomp.lib.formula import Term
from ircomp.lib.overlaps import Overlap, add_by_planes
from ircomp.lib.tensor import Tensor
from ircomp.ops.builder import require

Ints: TypeAlias = Sequence[int] | None


def windows_of(
    extents: Sequence[Size],
    kernel_shape: Sequence[Size],
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[Window]:
    rank, windows = len(extents), []
    is_same = choice({"NOTSET": 0, "": 0, "VALID": 0, "SAME_UPPER": 1, "SAME_LOWER": 1}, auto_pad)
    pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
    lists = kernel_shape, strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:]
    require(all(len(x) == rank for x in lists), f"its attributes must be for {rank} spatial axes")
    for extent, *fields in zip(extents, *lists):
        w = Window(*fields, ceil=bool(ceil_mode) and not is_same)  # type: ignore[misc]
        require(w.stride > 0 and w.dilation > 0, "steps must be positive")
        if is_same:
            total = index.maximum(
                (index.ceildiv(extent, w.stride) - 1) * w.stride + w.span - extent, 0
            )
            low = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            w = replace(w, low=low, high=total - low)
        windows.append(w)
    return windows


def _with_bias(y: Tensor, bias: Tensor | None, like: Tensor) -> Tensor:
    if bias:
        y += bias.to(y.element).reshape(y.shape[1:2]).along(1, y)
    return y.to(like.element)


@reads("Conv")
def conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, auto_pad: str = "NOTSET",
    kernel_shape: Ints = None, strides: Ints = None, dilations: Ints = None, pads: Ints = None,
) -> Tensor:  # fmt: skip
    w = w.reshape([*w.shape[:2], *kernel_shape]) if kernel_shape else w
    windows = windows_of(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    return _with_bias(lib.convolution(x, w, windows, group), bias, x)


@reads("ConvTranspose")
def conv_transpose(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int, auto_pad: str,
    kernel_shape: Ints = None, strides: Ints = None, dilations: Ints = None, pads: Ints = None,
    output_padding: Ints = None, output_shape: Ints = None,
) -> Tensor:  # fmt: skip
    extents, windows = x.shape[2:], []
    given = windows_of(extents, kernel_shape or w.shape[2:], strides, dilations, pads)
    for listed in filter(None, (output_padding, output_shape)):
        require(len(listed) >= len(extents), f"its attributes must be for {len(extents)} axes")
    for axis, (window, extent) in enumerate(zip(given, extents)):
        extra = output_padding[axis] if output_padding else 0
        low, high = window.low, window.high
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - len(extents)] if output_shape else extent * window.stride
            total = (extent - 1) * window.stride + window.span + extra - wanted
            low = index.maximum(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
            high = total - low
        windows.append(replace(window, low=low, high=high - extra))
    return _with_bias(lib.transposed_convolution(x, w, windows, group), bias, x)


@reads("MaxPool")
def max_pool(
    x: Tensor, *, node: Node, kernel_shape: Sequence[int], auto_pad: str, strides: Ints = None,
    dilations: Ints = None, pads: Ints = None, ceil_mode: int = 0, storage_order: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    spatial = x.shape[2:]
    windows = windows_of(spatial, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if not node.wants(1):
        return (lib.max_pool(x, windows),)
    steps = [index.product(x.shape[axis + 1 :]) for axis in range(x.rank)]
    if storage_order:
        steps[2:] = [index.product(spatial[:axis]) for axis in range(len(spatial))]
    return lib.max_pool(x, windows), lib.max_pool_places(x, windows, steps)


@reads("AveragePool")
def average_pool(
    x: Tensor, *, kernel_shape: Sequence[int], auto_pad: str = "NOTSET", strides: Ints = None,
    dilations: Ints = None, pads: Ints = None, ceil_mode: int = 0, count_include_pad: int = 0,
) -> Tensor:  # fmt: skip
    windows = windows_of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if count_include_pad and any(w.dilation > 1 for w in windows):
        # ONNX's tests count what sticks out in ceil mode as padding. Without dilations, models come
        # from PyTorch and run in ONNX Runtime, and neither of those does.
        return (lib.sum_pool(x, windows) / math.prod(kernel_shape)).to(x.element)
    return lib.average_pool(x, windows, bool(count_include_pad))


def lp_norms(x: Tensor, p: int, total: Callable[[Tensor], Tensor]) -> Tensor:
    sums = total(lib.apply(lambda v: abs(v).math("powf", p), lib.widened(x)))
    return lib.apply(lambda s: s.math("powf", 1 / p), sums)


@reads("LpPool")
def lp_pool(
    x: Tensor, *, p: int, kernel_shape: Sequence[int], auto_pad: str, strides: Ints = None,
    dilations: Ints = None, pads: Ints = None, ceil_mode: int = 0,
) -> Tensor:  # fmt: skip
    windows = windows_of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return lp_norms(x, p, lambda terms: lib.sum_pool(terms, windows)).to(x.element)


READERS["GlobalAveragePool"] = lambda x: lib.mean_of(x, range(2, x.rank))
READERS["GlobalMaxPool"] = lambda x: lib.maximum_of(x, range(2, x.rank))


@reads("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int) -> Tensor:
    return lp_norms(x, p, lambda terms: lib.sum_of(terms, range(2, x.rank))).to(x.element)


@reads("MaxUnpool")
def max_unpool(
    x: Tensor, indices: Tensor, output_shape: Tensor | None = None, *,
    kernel_shape: Sequence[int], strides: Ints = None, pads: Ints = None,
) -> Tensor:  # fmt: skip
    windows = windows_of(x.shape[2:], kernel_shape, strides, None, pads)
    spatial = [(n - 1) * w.stride + w.span - w.low - w.high for n, w in zip(x.shape[2:], windows)]
    given = sizes(output_shape) if output_shape else [*x.shape[:2], *spatial]
    shape = [lib.as_extent(x.b, n) for n in given]
    zeros = x.like(lib.full(x.b, [index.product(shape)], x.element, 0).value)
    return lib.put(zeros, [indices], x.shape, x, lambda new, old: new).reshape(shape)


@reads("Col2Im")
def columns_to_image(
    x: Tensor, image_shape: Tensor, block_shape: Tensor, *,
    strides: Ints = None, dilations: Ints = None, pads: Ints = None,
) -> Tensor:  # fmt: skip
    """Each pixel sums the taps that fall on it."""
    b, (batch, depth, _) = x.b, x.shape
    image, block = ([lib.as_extent(b, n) for n in sizes(s)] for s in (image_shape, block_shape))
    require(0 not in block, "a block must not be empty")
    windows = windows_of(image, block, strides, dilations, pads)
    counts = [w.count(n) for w, n in zip(windows, image)]
    channels = depth // index.product(block)
    columns = x.reshape([batch, channels, *block, *counts])
    return add_by_planes(columns, list(map(Overlap, windows, counts, image)))


@reads("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    wide, rest = lib.widened(x), index.product(x.shape[2:])
    squares = (wide * wide).reshape([x.shape[0], 1, x.shape[1], rest])
    sums = lib.sum_pool(squares, [Window(size, low=(size - 1) // 2, high=size // 2), Window(1)])

    def formula(v: Term, total: Term) -> Term:
        return (v * (total * (alpha / size) + bias).math("powf", -beta)).cast(x.element)

    return lib.apply(formula, wide, sums.reshape(x.shape))
