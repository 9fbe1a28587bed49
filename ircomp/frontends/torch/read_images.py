"""Resizing and sampling. The coordinates are those of PyTorch's CPU kernels, to the last bit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.fx.experimental.symbolic_shapes import optimization_hint

from ircomp import lib
from ircomp.analysis.bodies import accumulator_type
from ircomp.frontends.torch.numbers import Number, term
from ircomp.frontends.torch.readers import READERS, Node, reads
from ircomp.ir import F32, F64, I1, I8, I64, ScalarType, Size, index
from ircomp.lib import Tensor, Term, resize, sampling
from ircomp.ops.builder import require

#: PyTorch has a second kernel for results whose height and width add up to at most the first
#: number, and for images with at least the second number of channels, if those are stored last.
_SMALL_IMAGE, _MANY_CHANNELS = 128, 4


@reads("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    filter = (resize.LINEAR, None, resize.cubic(-0.75))[mode]
    how = sampling.Sampling(
        filter,
        ("zeros", "border", "reflection")[padding],
        align_corners,
        pads_place=filter in (resize.LINEAR, None),
        nan_is_last=x.rank == 5,
        keeps_nan=x.rank == 4,
    )
    return sampling.grid_sample(x, grid, how)


@dataclass(frozen=True, slots=True)
class _Axis:
    number: int
    count: Size
    scale: Number | None
    align_corners: bool

    def times(self, x: Tensor) -> int | None:
        """The scale, if it is whole."""
        extent = x.shape[self.number]
        times = self.count // extent if extent != 0 else 0
        is_whole = isinstance(times, int) and times * extent == self.count
        return (
            times if isinstance(times, int) and is_whole and self.scale in (None, times) else None
        )

    def grows(self, x: Tensor, times: int) -> Term:
        return term(x.b, self.count, I64).equals(term(x.b, x.shape[self.number] * times, I64))

    def step(self, x: Tensor, real: ScalarType) -> Term:
        """The distance in the source between neighbours of the result."""
        old, new = term(x.b, x.shape[self.number], real), term(x.b, self.count, real)
        if self.align_corners:
            return (new > 1).select((old - 1) / (new - 1), 0)
        return (1 / term(x.b, self.scale, F64)).cast(real) if self.scale else old / new


def _takes_second_kernel(node: Node, axes: Sequence[_Axis]) -> Term:
    traced = node.traced(0)
    has_channels_last = traced.dim() > 3 and optimization_hint(traced.stride(1)) == 1
    channels = term(node.b, node.size(traced.shape[1]), I64)
    is_wide = (channels >= _MANY_CHANNELS) & term(node.b, has_channels_last, I1)
    if len(axes) != 2:
        return is_wide
    return is_wide | (term(node.b, index.total(a.count for a in axes), I64) <= _SMALL_IMAGE)


def _nearest(x: Tensor, a: _Axis, is_exact: bool, is_second_kernel: Term) -> Tensor:
    if times := a.times(x):
        return lib.repeat_each(x, a.number, times)
    real = F64 if x.element is F64 else F32
    step, single = a.step(x, real), a.step(x, F32)
    if not is_exact:  # For the same size and for twice the size, the second ignores the scale.
        single = a.grows(x, 1).select(
            single.like(1), a.grows(x, 2).select(single.like(0.5), single)
        )

    def place(i: Term) -> Term:
        if is_exact:
            first = (i.cast(real) + 0.5).math("fma", step, -0.5) + 0.5
            return is_second_kernel.select((i.cast(F32) + 0.5) * single, first.cast(F32))
        return is_second_kernel.select(i.cast(F32) * single, (i.cast(real) * step).cast(F32))

    return resize.resize_nearest(x, a.number, a.count, place, lambda place: place.math("floor"))


def _weighted(x: Tensor, a: _Axis, is_cubic: bool, smooths: bool) -> Tensor:
    is_bytes = x.element is I8
    skips_same_size = smooths or is_bytes or not is_cubic
    if a.times(x) == 1 or (skips_same_size and a.count == x.shape[a.number]):
        return x
    real = F64 if is_bytes else accumulator_type(x.element)
    step = a.step(x, real)
    copies = a.grows(x, 1) if skips_same_size else None

    def place(i: Term) -> Term:
        if a.align_corners and not smooths:
            return i.cast(real) * step
        centre = (i.cast(real) + 0.5) * step - 0.5
        return centre if is_cubic or smooths else centre.max(0)

    filter = resize.cubic(-0.5 if smooths else -0.75) if is_cubic else resize.LINEAR
    stretch = step.max(1) if smooths else None
    taps = resize.taps(x, a.number, a.count, place, filter, stretch, smooths, copies)
    return (resize.resize_bytes if is_bytes else resize.resize_weighted)(x, a.number, taps)


def _scaled_extent(x: Tensor, axis: int, scale: Number) -> Size:
    if isinstance(scale, int | float) and scale % 1 == 0:
        return x.shape[axis] * int(scale)
    exact = term(x.b, x.shape[axis], F64) * term(x.b, scale, F64)
    return lib.size_of(exact.math("floor").cast(I64))


def _axes(
    x: Tensor, counts: Sequence[Size] | None, align_corners: bool, scales: Sequence[Any]
) -> list[_Axis]:
    """The scales come as one list or one by one. The last axis goes first, as in PyTorch."""
    if len(scales) != x.rank - 2 or isinstance(scales[0], Sequence):
        scales = scales[0] or [None] * (x.rank - 2)
    counts = counts or [_scaled_extent(x, axis, scale) for axis, scale in enumerate(scales, 2)]
    return [
        _Axis(axis, lib.as_extent(x.b, count), scale, align_corners)
        for axis, (count, scale) in enumerate(zip(counts, scales), 2)
    ][::-1]


def _cheapest_first(x: Tensor, axes: Sequence[_Axis]) -> list[_Axis]:
    order = resize.order_of_axes({a.number: (x.shape[a.number], a.count) for a in axes})
    return sorted(axes, key=lambda a: order.index(a.number))


def _pick(
    is_exact: bool, x: Tensor, counts: Sequence[Size] | None, *scales: Any, node: Node
) -> Tensor:
    axes = _axes(x, counts, False, scales)
    is_second_kernel = _takes_second_kernel(node, axes)
    for axis in _cheapest_first(x, axes):
        x = _nearest(x, axis, is_exact, is_second_kernel)
    return x


def _interpolate(
    is_cubic: bool, smooths: bool, x: Tensor, counts: Sequence[Size] | None, align_corners: bool,
    *scales: Any,
) -> Tensor:  # fmt: skip
    is_bytes = x.element is I8 and x.unsigned
    require(is_bytes or x.element.kind == "float", "only floats and uint8 can be interpolated")
    y = lib.widened(x)
    axes = _axes(x, counts, align_corners, scales)
    for axis in axes if is_bytes else _cheapest_first(x, axes):  # Bytes are rounded in each step.
        y = _weighted(y, axis, is_cubic, smooths)
    return y


for _rank, _name in zip("123", ("linear", "bilinear", "trilinear")):
    READERS[f"upsample_nearest{_rank}d"] = partial(_pick, False)
    READERS[f"_upsample_nearest_exact{_rank}d"] = partial(_pick, True)
    READERS[f"upsample_{_name}{_rank}d"] = partial(_interpolate, False, False)
READERS["upsample_bicubic2d"] = partial(_interpolate, True, False)
READERS["_upsample_bilinear2d_aa"] = partial(_interpolate, False, True)
READERS["_upsample_bicubic2d_aa"] = partial(_interpolate, True, True)
