"""Softmax and the normalizations. Floats narrower than 32 bits are computed as f32."""

from __future__ import annotations

import math

from ircomp.analysis.bodies import accumulator_type
from ircomp.ir import AffineMap, ScalarType, Value
from ircomp.lib.formula import compute
from ircomp.lib.tensor import Tensor, structured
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
    b, wide, whole = x.b, wide_float(x.element), AffineMap.identity(x.rank)
    rows = AffineMap.select(x.rank, [other for other in range(x.rank) if other != x.axis(axis)])
    _, weights = exponentials(b, x.value, rows, build.full(b, rows(x.shape), wide, -math.inf))
    total = row_sums(b, weights, rows, build.full(b, rows(x.shape), wide, 0))
    parts = [(Tensor(b, weights), whole), (Tensor(b, total), rows)]
    return structured(b, parts, x.shape, lambda weight, total: (weight / total).to(x.element))[0]
