"""Convolutions and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from ircomp import lib
from ircomp.frontends.torch.readers import READERS, for_each_axis, reads
from ircomp.ir import Size, index
from ircomp.lib import Tensor, Term, Window, adaptive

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
    windows = _windows(rank, sizes, strides, padding, dilations, ceil)
    whole = _batched(x, rank)
    steps = [0, 0, *(index.product(whole.shape[axis + 1 :]) for axis in range(2, whole.rank))]
    found = lib.max_pool(whole, windows), lib.max_pool_places(whole, windows, steps, last_nan=True)
    return [y.reshape(y.shape[-x.rank :]) for y in found]


def _average_pool(
    rank: int, x: Tensor, sizes: Ints, strides: Ints, padding: Ints, ceil: bool,
    counts_padding: bool, divisor: int | None,
) -> Tensor:  # fmt: skip
    windows = _windows(rank, sizes, strides, padding, [1], ceil)
    whole = _batched(x, rank)
    if divisor:
        y = lib.sum_pool(whole, windows) / divisor
    else:
        y = lib.average_pool(whole, windows, counts_padding)
    return y.reshape(y.shape[-x.rank :])


def _adaptive_max_pool(x: Tensor, counts: Sequence[int]) -> list[Tensor]:
    """Each window is read up to the longest one's length, with its last element repeated. Of
    equal numbers the first counts, and of NaNs the last."""
    outer = x.rank - len(counts)
    rank = len(counts)
    extents = x.shape[-len(counts) :]

    def places(at: Sequence[Term]) -> list[Size]:
        windows, taps = ([i.value.size for i in part] for part in (at[:rank], at[rank:]))
        edges = map(adaptive.window, windows, extents, counts)
        return [index.minimum(first + tap, end - 1) for tap, (first, end) in zip(taps, edges)]

    if 0 in counts:
        return [x.zeros([*x.shape[:outer], *counts])] * 2
    lengths = list(map(adaptive.longest_window, extents, counts))
    shape = [*x.shape[:outer], *counts]
    area = index.product(lengths)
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

    best = lib.maximum_of(terms, [-1], keep=False)
    first, last = (lib.arg_extreme(terms, -1, True, last, keep=False) for last in (False, True))
    taps = lib.apply(lambda value, i, j: value.is_nan().select(j, i), best, first, last)
    return [best, lib.apply(position, taps)]


for _rank in (2, 3):
    READERS[f"max_pool{_rank}d_with_indices"] = partial(_max_pool, _rank)
    READERS[f"avg_pool{_rank}d"] = partial(_average_pool, _rank)
    READERS[f"_adaptive_avg_pool{_rank}d"] = lib.adaptive_average_pool
    READERS[f"adaptive_max_pool{_rank}d"] = _adaptive_max_pool
