"""Convolutions, pooling, resizing and sampling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from ircomp import lib
from ircomp.frontends.torch.numbers import term
from ircomp.frontends.torch.readers import READERS, for_each_axis, reads
from ircomp.ir import F32, F64, I64, Size, index
from ircomp.lib import Tensor, Term, Window, resize
from ircomp.ops.builder import require

Ints: TypeAlias = Sequence[int]


def _windows(
    rank: int, sizes: Sequence[Size], strides: Ints, padding: Ints, dilations: Ints, ceil: bool
) -> list[Window]:
    """Without strides, the windows lie side by side."""
    lists = (for_each_axis(x, rank) for x in (sizes, strides or sizes, dilations, padding))
    return [Window(n, stride, dilation, pad, pad, ceil) for n, stride, dilation, pad in zip(*lists)]


@reads("convolution")
def convolution(
    x: Tensor, w: Tensor, bias: Tensor | None, strides: Ints, padding: Ints, dilations: Ints,
    is_transposed: bool, extra: Ints, groups: int,
) -> Tensor:  # fmt: skip
    windows = _windows(w.rank - 2, w.shape[2:], strides, padding, dilations, ceil=False)
    if is_transposed:
        pairs = zip(windows, for_each_axis(extra, len(windows)))
        y = lib.transposed_convolution(
            x, w, [replace(v, high=v.high - n) for v, n in pairs], groups
        )
    else:
        y = lib.convolution(x, w, windows, groups)
    return y + bias.to(y.element).along(1, y) if bias else y


def _batched(x: Tensor, rank: int) -> Tensor:
    return x.unsqueeze(0) if x.rank == rank + 1 else x


def _max_pool(
    rank: int, x: Tensor, sizes: Ints, strides: Ints, padding: Ints, dilations: Ints, ceil: bool
) -> list[Tensor]:
    windows, whole = _windows(rank, sizes, strides, padding, dilations, ceil), _batched(x, rank)
    steps = [0, 0, *(index.product(whole.shape[axis + 1 :]) for axis in range(2, whole.rank))]
    found = lib.max_pool(whole, windows), lib.max_pool_places(whole, windows, steps)
    return [y.reshape(y.shape[-x.rank :]) for y in found]


def _average_pool(
    rank: int, x: Tensor, sizes: Ints, strides: Ints, padding: Ints, ceil: bool,
    counts_padding: bool, divisor: int | None,
) -> Tensor:  # fmt: skip
    windows, whole = _windows(rank, sizes, strides, padding, [1], ceil), _batched(x, rank)
    if divisor:
        y = lib.sum_pool(whole, windows) / divisor
    else:
        y = lib.average_pool(whole, windows, counts_padding)
    return y.reshape(y.shape[-x.rank :])


def _adaptive_max_pool(x: Tensor, counts: Sequence[int]) -> list[Tensor]:
    """Each window is read up to the longest one's length, with its last element repeated."""
    outer, rank, extents = x.rank - len(counts), len(counts), x.shape[-len(counts) :]

    def places(at: Sequence[Term]) -> list[Size]:
        windows, taps = ([i.value.size for i in part] for part in (at[:rank], at[rank:]))
        return [
            index.minimum(i * n // count + tap, index.ceildiv((i + 1) * n, count) - 1)
            for i, tap, n, count in zip(windows, taps, extents, counts)
        ]

    lengths = [n // k if n % k == 0 else index.ceildiv(n, k) + 1 for n, k in zip(extents, counts)]
    shape, area = [*x.shape[:outer], *counts], index.product(lengths)
    terms = lib.generate(
        x.b, [*shape, *lengths], lambda *at: x.at(*at[:outer], *places(at[outer:]))
    )
    flat = lib.generate(
        x.b,
        [*counts, *lengths],
        lambda *at: lib.size_term(x.b, index.linearize(places(at), extents)),
    ).reshape([*counts, area])
    terms = terms.reshape([*shape, area])

    def position(tap: Term) -> Term:
        return flat.at(*(lib.loop_index(x.b, outer + n) for n in range(rank)), tap).cast(tap.type)

    best = lib.arg_extreme(terms, -1, largest=True, keep=False)
    return [lib.maximum_of(terms, [-1], keep=False), lib.apply(position, best)]


for _rank in (2, 3):
    READERS[f"max_pool{_rank}d_with_indices"] = partial(_max_pool, _rank)
    READERS[f"avg_pool{_rank}d"] = partial(_average_pool, _rank)
    READERS[f"_adaptive_avg_pool{_rank}d"] = lib.adaptive_average_pool
    READERS[f"adaptive_max_pool{_rank}d"] = _adaptive_max_pool


@reads("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return resize.grid_sample(x, grid, modes[mode], paddings[padding], align_corners)


# Resizing


def _resized_axis(
    mode: str, x: Tensor, axis: int, count: Size, scale: float | None, align_corners: bool
) -> Tensor:
    b, extent = x.b, x.shape[axis]
    times = count // extent
    is_whole = isinstance(times, int) and times * extent == count and scale in (None, times)
    if is_whole and (times == 1 or "nearest" in mode):
        return lib.repeat_each(x, axis, times)
    old, new = term(b, extent, F32), term(b, count, F32)
    if align_corners:
        step = (new > 1).select((old - 1) / (new - 1), 0)
    else:
        step = old.like(1 / scale) if scale else old / new
    if mode in ("nearest", "linear"):  # PyTorch then ignores the scale.
        step = new.equals(old).select(step.like(1), step)
    if "nearest" in mode:
        centre = 0.5 if mode == "nearest_exact" else 0
        return resize.resize_nearest(
            x, axis, count, lambda i: (i + centre) * step, lambda place: place.math("floor")
        )
    smooths = mode.endswith("_aa")

    def place(i: Term) -> Term:
        return i * step if align_corners and not smooths else (i + 0.5) * step - 0.5

    cubic = partial(resize.cubic_weight, a=-0.5 if smooths else -0.75)
    weight, reach = (cubic, 2) if "cubic" in mode else (resize.linear_weight, 1)
    shrink = (1 / step).min(1) if smooths else None
    return resize.resize_weighted(x, axis, count, place, weight, reach, shrink, smooths)


def _scaled_extent(x: Tensor, axis: int, scale: float) -> Size:
    if scale % 1 == 0:
        return x.shape[axis] * int(scale)
    return lib.size_of((term(x.b, x.shape[axis], F64) * scale).math("floor").cast(I64))


def _resize(mode: str, x: Tensor, counts: Sequence[Size] | None, *rest: Any) -> Tensor:
    """The scales follow ``align_corners``, if the mode has that, as a list or one by one."""
    scales: Any
    align_corners, *scales = (False, *rest) if "nearest" in mode else rest
    if len(scales) != x.rank - 2 or isinstance(scales[0], Sequence):
        scales = scales[0] or [None] * (x.rank - 2)
    require("nearest" in mode or x.element.kind == "float", "only floats can be interpolated")
    y = lib.widened(x)
    # The last axis goes first: its gathers cost the most, and an image that grows is still small.
    for axis in reversed(range(2, x.rank)):
        scale = scales[axis - 2]
        count = counts[axis - 2] if counts else _scaled_extent(x, axis, scale)
        y = _resized_axis(mode, y, axis, lib.as_extent(x.b, count), scale, align_corners)
    return y


_RESIZES = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in "123"},
    **{f"_upsample_nearest_exact{rank}d": "nearest_exact" for rank in "123"},
    **{f"upsample_{name}d": "linear" for name in ("linear1", "bilinear2", "trilinear3")},
    "upsample_bicubic2d": "cubic",
    "_upsample_bilinear2d_aa": "linear_aa",
    "_upsample_bicubic2d_aa": "cubic_aa",
}
READERS.update({name: partial(_resize, mode) for name, mode in _RESIZES.items()})
