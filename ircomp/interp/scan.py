"""Running totals, by distances that double."""

from __future__ import annotations

import numpy as np

from ircomp.interp import scalars
from ircomp.ir import Array, ScalarType
from ircomp.ops.scalar import Scalar
from ircomp.ops.scan import Scan


def run_scan(kind: Scan, element: ScalarType, terms: Array) -> Array:
    if kind.combiner == "arith.mulf":  # A few factors may overflow where the total does not.
        with np.errstate(all="ignore"):
            return np.multiply.accumulate(terms, kind.axis, terms.dtype)
    totals, distance = np.array(np.moveaxis(terms, kind.axis, 0)), 1
    while distance < len(totals):
        pairs = [totals[:-distance], totals[distance:]]
        totals[distance:] = scalars.evaluate(Scalar(kind.combiner), [element] * 2, pairs)
        distance *= 2
    return np.moveaxis(totals, 0, kind.axis)
