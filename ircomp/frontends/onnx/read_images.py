"""Resizing, sampling, and the ops of detectors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce

import numpy as np

from ircomp import lib
from ircomp.errors import Error
from ircomp.frontends.onnx.read_windows import Ints, windows_of
from ircomp.frontends.onnx.readers import Node, choice, is_given, reads, scalar, size, sizes
from ircomp.ir import F32, F64, ScalarType, Size, index
from ircomp.lib import detection, resize, sampling
from ircomp.lib.formula import Term
from ircomp.lib.tensor import Formula, Tensor
from ircomp.ops.builder import Builder, require
from ircomp.ops.scalar import constant_of

#: A scale with a denominator up to this gives a size that the index algebra can follow.
_PLAIN_DENOMINATOR = 64
#: A place this near to a tie counts as one, as in ONNX Runtime, since the scale has been rounded.
_TIE = 1e-6


def _rounded(prefers_ceil: bool, place: Term) -> Term:
    below = place.math("floor")
    excess = place - below - 0.5
    return (excess >= -_TIE if prefers_ceil else excess > _TIE).select(below + 1, below)


_ROUNDINGS: dict[str, Formula] = {
    "round_prefer_floor": partial(_rounded, False),
    "round_prefer_ceil": partial(_rounded, True),
    "floor": lambda x: x.math("floor"),
    "ceil": lambda x: x.math("ceil"),
}


@dataclass(frozen=True, slots=True)
class _Axis:
    """One axis of a resize. All but ``count`` are floats of one type."""

    count: Size
    extent: Term
    scale: Term
    start: Term
    end: Term

    def _centred(self, i: Term, count: Term) -> Term:
        """In f64 from an offset in the axis's type, as in ONNX Runtime. That decides the ties."""
        offset = self.extent * 0.5 * (1 - count / (self.scale * self.extent))
        return (offset.cast(F64) + (i.cast(F64) + 0.5) / self.scale.cast(F64) - 0.5).cast(i.type)

    def source(self, mode: str, i: Term) -> Term:
        i, last = i.cast(self.extent.type), self.extent - 1
        count = lib.size_term(i.b, self.count).cast(i.type)
        centre = (i + 0.5) / self.scale - 0.5
        cropped = self.start * last + i * (self.end - self.start) * last / (count - 1)
        places = {
            "half_pixel": centre,
            "half_pixel_symmetric": self._centred(i, count),
            "pytorch_half_pixel": (count > 1).select(centre, 0),
            "align_corners": (count > 1).select(i * last / (count - 1), 0),
            "asymmetric": i / self.scale,
            "tf_half_pixel_for_nn": (i + 0.5) / self.scale,
            "tf_crop_and_resize": (count > 1).select(cropped, (self.start + self.end) * 0.5 * last),
        }
        return choice(places, mode)


def _scaled(extent: Size, scale: Term) -> Size:
    data = constant_of(scale.value)
    require(data is None or 0 < data < np.inf, "scales must be positive and finite")
    if data is not None and (ratio := Fraction(float(data))).denominator <= _PLAIN_DENOMINATOR:
        return extent * ratio.numerator // ratio.denominator
    return lib.size_of(lib.size_term(scale.b, extent).cast(F32) * scale)


def _ratio(b: Builder, count: Size, extent: Size, real: ScalarType) -> Term:
    is_whole = extent != 0 and count % extent == 0
    above, below = (count // extent, 1) if is_whole else (count, extent)
    return lib.size_term(b, above).cast(real) / lib.size_term(b, below).cast(real)


def _resized_axes(
    x: Tensor,
    axes: Sequence[int],
    roi: Tensor | None,
    scales: Tensor | None,
    counts: Tensor | None,
    policy: str,
    real: ScalarType,
) -> list[_Axis]:
    b = x.b
    extents = [lib.size_term(x.b, x.shape[axis]).cast(real) for axis in axes]
    if is_given(counts):
        wanted = sizes(counts)
        require(len(wanted) == len(axes), f"expected {len(axes)} sizes, found {len(wanted)}")
        factors = [
            _ratio(b, count, x.shape[axis], real) for count, axis in zip(wanted, axes, strict=True)
        ]
        if policy != "stretch":
            common = reduce(
                choice({"not_larger": Term.min, "not_smaller": Term.max}, policy), factors
            )
            factors = [common] * len(axes)
            wanted = [lib.size_of(common * n + 0.5) for n in extents]
    elif is_given(scales):
        factors = lib.scalars_of(scales)
        require(len(factors) == len(axes), f"expected {len(axes)} scales, found {len(factors)}")
        wanted = [_scaled(x.shape[axis], s) for axis, s in zip(axes, factors, strict=True)]
        factors = [factor.cast(real) for factor in factors]
    else:
        raise Error("expected scales or sizes")
    whole = [extents[0].like(n) for n in (0, 1) for _ in axes]
    ends = lib.scalars_of(roi.to(real)) if is_given(roi) else whole
    require(len(ends) == 2 * len(axes), f"expected a start and an end for {len(axes)} axes")
    fields = zip(wanted, extents, factors, ends, ends[len(axes) :], strict=False)
    return [_Axis(lib.as_extent(b, count), *rest) for count, *rest in fields]


@reads("Resize", "Upsample")
def resize_image(
    x: Tensor, roi: Tensor | None = None, scales: Tensor | Sequence[float] | None = None,
    counts: Tensor | None = None, *, node: Node, mode: str, axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "asymmetric", nearest_mode: str = "floor",
    antialias: int = 0, exclude_outside: int = 0, cubic_coeff_a: float = -0.75,
    extrapolation_value: float = 0, keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:  # fmt: skip
    if isinstance(scales, Sequence):
        scales = lib.constant(x.b, np.array(scales, np.float32), F32)
    if node.opset < 11:
        roi, scales = None, scales or roi
    placing = coordinate_transformation_mode
    axes = list(map(x.axis, axes or range(x.rank)))
    crops, y = placing == "tf_crop_and_resize", x
    is_fine = x.element is F64 or (x.element.kind == "int" and x.element.bits >= 32)
    real = F64 if is_fine and mode != "nearest" else F32
    if mode != "nearest":
        y = x.to(real)
    roi = roi if crops else None
    found = _resized_axes(x, axes, roi, scales, counts, keep_aspect_ratio_policy, real)
    by_axis = dict(zip(axes, found))
    require(len(by_axis) == len(axes), "an axis is repeated")
    if any(a.count == 0 for a in found):
        return x.zeros([by_axis[n].count if n in by_axis else own for n, own in enumerate(x.shape)])
    for axis in resize.order_of_axes({n: (x.shape[n], a.count) for n, a in by_axis.items()}):
        a = by_axis[axis]
        scale = constant_of(a.scale.value)
        place = partial(a.source, placing)
        copies = None if crops or placing == "tf_half_pixel_for_nn" else a.scale.equals(1)
        if copies and scale == 1:
            continue
        if mode != "nearest":
            is_cubic = choice({"linear": False, "bilinear": False, "cubic": True}, mode)
            filter = resize.cubic(cubic_coeff_a) if is_cubic else resize.LINEAR
            stretch = (a.scale > 0).select(1 / a.scale, 1).max(1) if antialias else None
            taps = resize.taps(
                y, axis, a.count, place, filter, stretch, bool(exclude_outside), copies
            )
            y = resize.resize_weighted(y, axis, taps)
        elif scale is not None and scale == int(scale) and _repeats(placing, nearest_mode):
            y = lib.repeat_each(y, axis, int(scale))
        else:
            is_old = node.opset < 11
            rounding = partial(_rounded_by_scale, a) if is_old else choice(_ROUNDINGS, nearest_mode)
            y = resize.resize_nearest(y, axis, a.count, place, rounding)
    for axis, a in zip(axes, found if crops else ()):
        y = lib.apply(partial(_extrapolated, a, axis, extrapolation_value), y)
    if x.element.kind == "int" and mode != "nearest":
        return lib.apply(lambda v: lib.saturated(v.math("roundeven"), x.element, x.unsigned), y)
    return y.to(x.element, x.unsigned)


def _rounded_by_scale(a: _Axis, place: Term) -> Term:
    """Before opset 11 no rounding is named, and ONNX Runtime goes up where the image shrinks."""
    return (a.scale < 1).select(place.math("ceil"), place.math("floor"))


def _repeats(placing: str, rounding: str) -> bool:
    """Whether a whole scale repeats each element that many times."""
    if placing in ("asymmetric", "tf_half_pixel_for_nn"):
        return rounding == "floor"
    return "half_pixel" in placing and rounding.startswith("round")


def _extrapolated(a: _Axis, axis: int, fill: float, element: Term) -> Term:
    place = a.source("tf_crop_and_resize", lib.loop_index(element.b, axis))
    return ((place >= 0) & (place <= a.extent - 1)).select(element, fill)


@reads("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int) -> Tensor:
    """The op's function body squeezes a batch of 1 away, and then fails."""
    b = theta.b
    shape = [lib.as_extent(theta.b, n) for n in sizes(size)]
    require(len(shape) in (4, 5), "its size must have 4 or 5 elements")
    extents, rank = shape[2:], len(shape) - 2
    matrices = lib.widened(theta).reshape([shape[0], rank, rank + 1])

    def coordinate(n: Term, *at: Term) -> Term:
        *pixel, row = at
        total = matrices.at(n, row, rank)
        for column, (i, extent) in enumerate(zip(pixel[::-1], extents[::-1])):
            place, count = i.cast(total.type), lib.size_term(b, extent).cast(total.type)
            unit = place * 2 / (count - 1).max(1) if align_corners else (place * 2 + 1) / count
            total += matrices.at(n, row, column) * (unit - 1)
        return total.cast(theta.element)

    return lib.generate(b, [shape[0], *extents, rank], coordinate)


@reads("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int
) -> Tensor:
    filters = {"nearest": None, "linear": resize.LINEAR, "cubic": resize.cubic(-0.75)}
    mode = mode.removeprefix("bi")
    pads_place = padding_mode == "border" and mode != "cubic"
    how = sampling.Sampling(
        choice(filters, mode),
        padding_mode,
        bool(align_corners),
        pads_place,
        nan_is_last=False,
        keeps_nan=False,
    )
    return sampling.grid_sample(x, grid, how)


@reads("RoiAlign")
def roi_align(
    x: Tensor, rois: Tensor, batches: Tensor, *, mode: str, output_height: int, output_width: int,
    sampling_ratio: int, spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:  # fmt: skip
    is_aligned = choice(
        {"half_pixel": True, "output_half_pixel": False}, coordinate_transformation_mode
    )
    boxes = lib.widened(rois) * spatial_scale
    takes_maximum = choice({"avg": False, "max": True}, mode)
    bins = output_height, output_width
    return detection.roi_align(x, boxes, batches, bins, sampling_ratio, is_aligned, takes_maximum)


@reads("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor, scores: Tensor, most: Tensor | None = None, overlap: Tensor | None = None,
    least: Tensor | None = None, *, center_point_box: int,
) -> Tensor:  # fmt: skip
    first, second = lib.chunks(boxes.reshape([*boxes.shape[:2], 4]), 2, 2)
    if center_point_box:
        low, high = first - second * 0.5, first + second * 0.5
    else:
        low, high = lib.apply(Term.min, first, second), lib.apply(Term.max, first, second)
    limit = size(most) if is_given(most) else 0
    most_overlap = scalar(overlap) if is_given(overlap) else 0
    least_score = scalar(least) if is_given(least) else None
    return detection.suppress(low, high, scores, limit, most_overlap, least_score)


@reads("DeformConv")
def deform_conv(
    x: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None = None, mask: Tensor | None = None,
    *, group: int, offset_group: int, kernel_shape: Ints = None, strides: Ints = None,
    dilations: Ints = None, pads: Ints = None,
) -> Tensor:  # fmt: skip
    windows = windows_of(x.shape[2:], w.shape[2:], strides, dilations, pads)
    samples = detection.deformed_windows(x, offsets, mask, windows, offset_group)
    batch = x.shape[0]
    features, *rest = w.shape
    counts = samples.shape[3:]
    columns = samples.reshape([batch, group, index.product(rest), index.product(counts)])
    filters = lib.widened(w).reshape([group, features // group, index.product(rest)])
    y = lib.matmul(filters, columns).reshape([batch, features, *counts])
    return (y + bias.to(y.element).along(1, y) if bias else y).to(x.element)
