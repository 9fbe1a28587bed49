"""How far two sets of results are apart, in words."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ircomp.dtypes import float_info
from ircomp.ir import Array


def verdict(found: Sequence[Array], expected: Sequence[Array]) -> str:
    """Integers must be equal. Floats may differ in the later half of their digits, counted from
    the largest expected value, since sums are reordered."""
    if [x.shape for x in found] != [x.shape for x in expected]:
        return "DIFFERS in the shapes of its results"
    largest = 0.0
    for number, (ours, theirs) in enumerate(zip(found, expected)):
        wrong = ours != theirs
        if theirs.dtype.kind not in "iub":
            a, b = (x.astype(complex if x.dtype.kind == "c" else float) for x in (ours, theirs))
            wrong &= ~(np.isnan(a) & np.isnan(b))
            distance = abs(a[wrong] - b[wrong])
            largest = max(largest, distance.max(initial=0))
            scale = abs(b[np.isfinite(b)]).max(initial=0)
            wrong = ~(distance <= scale * float(float_info(theirs.dtype).eps) ** 0.5)
        if wrong.any():
            return f"DIFFERS in {wrong.sum()} of the {theirs.size} elements of result {number}"
    return f"matches, within {largest:.2g}" if largest else "matches exactly"
