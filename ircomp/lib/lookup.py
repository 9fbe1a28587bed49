"""Finding elements in a constant list."""

from __future__ import annotations

import numpy as np

from ircomp.ir import F64, I32, I64, AffineMap, Array
from ircomp.lib.formula import Term, compute
from ircomp.lib.tensor import Tensor, apply, constant, full

#: A table by key may have this many entries for each key, and this many besides.
_ENTRIES_PER_KEY, _SPARE_ENTRIES = 8, 256
#: A long table is padded only to a multiple of this.
_ROUND_ENOUGH = 1024


def to_round_length(table: Array) -> Array:
    """The last entry repeats up to a power of two, so that code is shared by similar tables."""
    spare = (1 << (len(table) - 1).bit_length()) - len(table)
    return np.pad(table, (0, min(spare, -len(table) % _ROUND_ENOUGH)), "edge")


def place_among(x: Tensor, keys: Array) -> Tensor:
    """As i32: where in ``keys`` each element last is, or else ``len(keys)``. NaN equals NaN."""
    b, missing = x.b, len(keys)
    if not missing:
        return full(b, x.shape, I32, 0)
    is_float = x.element.kind == "float" or keys.dtype.kind == "f"
    element = F64 if is_float else I64
    distinct, places = np.unique(keys[::-1].astype(element.dtype), return_index=True)
    x = x.to(element)
    places = (missing - 1 - places).astype(np.int32)
    is_small = not is_float and distinct[0] >= 0
    if is_small and distinct[-1] < _ENTRIES_PER_KEY * missing + _SPARE_ENTRIES:
        by_key = np.full(distinct[-1] + 3, missing, np.int32)  # Others are clamped to its ends.
        by_key[distinct + 1] = places
        by_key = to_round_length(by_key)
        table = constant(b, by_key, I32)
        return apply(lambda key: table.at(key.min(len(by_key)) + 1), x)

    # A binary search for the last key that is not above the element. A NaN is sorted last.
    distinct, places = to_round_length(distinct), to_round_length(places)
    ordered, results = constant(b, distinct, element), constant(b, places, I32)
    steps = 1 << np.arange(len(distinct).bit_length(), dtype=np.int32)[::-1]

    def halve(key: Term, step: Term, low: Term) -> Term:
        return ((ordered.at(low + step) <= key) | key.is_nan()).select(low + step, low)

    def place(key: Term, at: Term) -> Term:
        found = ordered.at(at)
        is_same = found.equals(key) | (found.is_nan() & key.is_nan())
        return is_same.select(results.at(at), missing)

    own, last = AffineMap.select(x.rank + 1, range(x.rank)), AffineMap.select(x.rank + 1, [x.rank])
    inputs = [x.value, constant(b, steps, I32).value]
    start = full(b, x.shape, I32, 0)
    return apply(place, x, start.like(compute(b, inputs, start.value, [own, last, own], halve)))
