"""Pooling to given sizes. Along an axis, window ``i`` of ``n`` runs from ``floor(i * extent / n)``
to ``ceil((i + 1) * extent / n)``."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.ir import I32, Size, index
from ircomp.lib.formula import Term, size_term
from ircomp.lib.reductions import mean_of, widened
from ircomp.lib.resize import UNREAD, Taps, resize_weighted
from ircomp.lib.tensor import Tensor, generate


def window(i: Size, extent: Size, count: Size) -> tuple[Size, Size]:
    """Its start and its end."""
    return i * extent // count, index.ceildiv((i + 1) * extent, count)


def longest_window(extent: Size, count: Size) -> Size:
    """Or one more."""
    return extent // count if extent % count == 0 else index.ceildiv(extent, count) + 1


def _averaged(x: Tensor, axis: int, count: Size) -> Tensor:
    b, extent = x.b, x.shape[axis]
    if count == 0:
        return x.slice(axis, 0, 0)
    if isinstance(count, int) and extent % count == 0:
        return mean_of(x.reshape(x.resized(axis, count, extent // count)), [axis + 1], keep=False)

    def source(i: Term, tap: Term) -> Term:
        first, end = (size_term(b, edge) for edge in window(i.value.size, extent, count))
        return (first + tap < end).select(first + tap, UNREAD).cast(I32)

    def share(i: Term, _: Term) -> Term:
        first, end = window(i.value.size, extent, count)
        return 1 / size_term(b, end - first).cast(x.element)

    shape = [count, longest_window(extent, count)]
    taps = Taps(generate(b, shape, source), generate(b, shape, share), is_ragged=True)
    return resize_weighted(x, axis, taps)


def adaptive_average_pool(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    y = widened(x)
    for axis, count in enumerate(sizes, x.rank - len(sizes)):
        y = _averaged(y, axis, count)
    return y.to(x.element)
