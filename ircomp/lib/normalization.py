"""Softmax and the normalizations. Floats narrower than 32 bits are computed as f32."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ircomp.analysis.bodies import accumulator_type
from ircomp.ir import AffineMap, ScalarType, Size, Value
from ircomp.lib.formula import compute
from ircomp.lib.movement import repeat_each
from ircomp.lib.reductions import maximum_of, mean_of, sum_of, widened
from ircomp.lib.tensor import Tensor, apply, structured
from ircomp.ops import build
from ircomp.ops.builder import Builder, require


def wide_float(element: ScalarType) -> ScalarType:
    require(element.kind == "float", f"expected floats, found {element}")
    return accumulator_type(element)


def exponentials(
    b: Builder, scores: Value, rows: AffineMap, peak: Value, exp: str = "math.exp"
) -> tuple[Value, Value]:
    """The maximum of each row, starting from ``peak``, and ``exp(scores - maximum)``."""
    whole, wide = AffineMap.identity(rows.dims), peak.element
    peak = compute(b, [scores], peak, [whole, rows], lambda x, most: most.max(x.to(wide)))
    out = build.empty(b, scores.shape, wide)
    return peak, compute(
        b, [scores, peak], out, [whole, rows, whole], lambda x, most, _: (x.to(wide) - most).op(exp)
    )


def row_sums(b: Builder, terms: Value, rows: AffineMap, total: Value) -> Value:
    return compute(b, [terms], total, [AffineMap.identity(rows.dims), rows], lambda x, s: s + x)


def softmax(x: Tensor, axis: int) -> Tensor:
    b = x.b
    wide = wide_float(x.element)
    whole = AffineMap.identity(x.rank)
    rows = AffineMap.select(x.rank, [other for other in range(x.rank) if other != x.axis(axis)])
    _, weights = exponentials(b, x.value, rows, build.full(b, rows(x.shape), wide, -math.inf))
    total = row_sums(b, weights, rows, build.full(b, rows(x.shape), wide, 0))
    parts = [(Tensor(b, weights), whole), (Tensor(b, total), rows)]
    return structured(b, parts, x.shape, lambda weight, total: (weight / total).to(x.element))[0]


def log_softmax(x: Tensor, axis: int) -> Tensor:
    wide = widened(x)
    peak = maximum_of(wide, [axis])
    total = sum_of(apply(lambda v, m: (v - m).math("exp"), wide, peak), [axis])
    return apply(lambda v, m, s: (v - m - s.math("log")).cast(x.element), wide, peak, total)


def statistics(
    x: Tensor, axes: Sequence[int], centred: bool = True
) -> tuple[Tensor | None, Tensor]:
    """The mean, if it is to be taken away, and the mean square of what is left; in the wide
    type."""
    wide = widened(x)
    if not centred:
        return None, mean_of(apply(lambda v: v * v, wide), axes)
    mean = mean_of(wide, axes)
    return mean, mean_of(apply(lambda v, m: (v - m) * (v - m), wide, mean), axes)


def inverse_deviation(variance: Tensor, epsilon: float) -> Tensor:
    return apply(lambda v: (v + epsilon).math("rsqrt"), widened(variance))


def affine_of(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x * scale.to(x.element) if scale else x
    return x + bias.to(x.element) if bias else x


def layer_norm(
    x: Tensor,
    axes: Sequence[int],
    scale: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    centred: bool = True,
) -> list[Tensor]:
    """The result, the mean and the inverse deviation. Unless ``centred``, this is an RMS norm."""
    mean, variance = statistics(x, axes, centred)
    inverse = inverse_deviation(variance, epsilon)
    y = (widened(x) - mean if mean else widened(x)) * inverse
    return [affine_of(y, scale, bias).to(x.element), mean or inverse.zeros(), inverse]


def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
) -> Tensor:
    """The other tensors have an element for each channel."""
    wide = widened(x)
    factor = affine_of(inverse_deviation(variance, epsilon).to(wide.element), scale, None)
    centred = wide - mean.to(wide.element).along(1, x)
    return affine_of(centred, factor.along(1, x), bias and bias.along(1, x)).to(x.element)


def group_norm(
    x: Tensor, groups: Size, scale: Tensor | None, bias: Tensor | None, epsilon: float
) -> Tensor:
    """Sums are taken for each channel first, so that it does not matter how channels are laid
    out."""
    if 0 in x.shape:
        return x
    wide = widened(x)
    spatial = range(2, x.rank)
    batch, channels, *_ = x.shape
    build.assert_equal(
        x.b, channels // groups * groups, channels, "groups must divide the channels"
    )

    def group_mean(terms: Tensor) -> Tensor:
        each = mean_of(terms, spatial)
        if groups == channels:
            return each
        means = mean_of(each.reshape([batch, groups, channels // groups]), [2], keep=False)
        return repeat_each(means, 1, channels // groups).reshape(each.shape)

    mean = group_mean(wide)
    inverse = inverse_deviation(
        group_mean(apply(lambda v, m: (v - m) * (v - m), wide, mean)), epsilon
    )
    factor = affine_of(inverse, scale and scale.along(1, x), None)
    return affine_of(wide - mean, factor, bias and bias.along(1, x)).to(x.element)
