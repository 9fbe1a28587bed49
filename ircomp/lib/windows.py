"""Convolutions and pooling, on tensors of batch, channels and any number of spatial axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ircomp.analysis.access import estimate, volume
from ircomp.ir import I1, I64, AffineMap, ScalarType, Size, affine, index
from ircomp.lib.contraction import contract
from ircomp.lib.formula import Term, loop_index, on_terms, size_term
from ircomp.lib.movement import pad
from ircomp.lib.reductions import limits, widened
from ircomp.lib.tensor import Formula, Tensor, apply, generate
from ircomp.ops import build
from ircomp.ops.builder import require

#: A group with so few output channels would leave most of a matrix kernel's lanes idle.
_FEW_FEATURES = (2, 4, 8)
#: Storing a pass of pooling costs as much as so many taps.
_PASS = 4
#: A long window is pooled in blocks of up to so many taps, for each step of its stride.
_LARGEST_BLOCK = 8


@dataclass(frozen=True, slots=True)
class Window:
    """Along one axis: ``size`` taps that are ``dilation`` apart, on an axis with padding."""

    size: Size
    stride: int = 1
    dilation: int = 1
    low: Size = 0
    high: Size = 0
    #: Whether a last window that sticks out beyond the padding counts.
    ceil: bool = False

    @property
    def span(self) -> Size:
        return (self.size - 1) * self.dilation + 1

    def count(self, extent: Size) -> Size:
        room = extent + self.low + self.high - self.span
        if not self.ceil:
            return room // self.stride + 1
        # None may start in the padding at the end.
        return (
            index.minimum(index.ceildiv(room, self.stride), (extent + self.low - 1) // self.stride)
            + 1
        )


def _check_windows(x: Tensor, windows: Sequence[Window]) -> None:
    require(all(w.stride > 0 and w.dilation > 0 for w in windows), "steps must be positive")
    require(not any(index.at_most(w.size, 0) for w in windows), "a window must not be empty")
    require(windows and x.rank >= len(windows) + 2, "expected a batch, channels and spatial axes")


def _slid(x: Tensor, windows: Sequence[Window], fill: Term | float) -> tuple[Tensor, list[Size]]:
    """``x``, padded as far as the windows reach; and how many there are along each axis."""
    _check_windows(x, windows)
    spatial = x.shape[-len(windows) :]
    outer = [0] * (x.rank - len(windows))
    counts = [window.count(extent) for window, extent in zip(windows, spatial)]
    high = [
        index.maximum((count - 1) * w.stride + w.span - w.low - extent, 0) if w.ceil else w.high
        for w, count, extent in zip(windows, counts, spatial)
    ]
    return pad(x, [*outer, *(w.low for w in windows)], [*outer, *high], fill), counts


def _places(windows: Sequence[Window], outputs: Sequence[Size], taps: Sequence[Size]) -> list[Size]:
    return [at * w.stride + tap * w.dilation for w, at, tap in zip(windows, outputs, taps)]


def _across_groups(
    padded: Tensor, filters: Tensor, windows: Sequence[Window], counts: Sequence[Size], each: Size
) -> Tensor:
    """With one loop over the output channels of all groups, as a depthwise convolution has."""
    rank = len(windows)
    features, depth, *_ = filters.shape
    n, feature, *rest = (affine.dim(loop) for loop in range(3 + 2 * rank))
    outputs, channel, taps = rest[:rank], rest[rank], rest[rank + 1 :]
    reads = (
        (n, feature // each * depth + channel, *_places(windows, outputs, taps)),
        (feature, channel, *taps),
        (n, feature, *outputs),
    )
    maps = [AffineMap(3 + 2 * rank, results) for results in reads]
    return contract(padded, filters, maps, [padded.shape[0], features, *counts])


def convolution(x: Tensor, filters: Tensor, windows: Sequence[Window], groups: int = 1) -> Tensor:
    """``filters`` is output channels by input channels of a group by taps. Narrow floats give
    f32."""
    rank = len(windows)
    features, depth, *sizes = filters.shape
    require(x.rank == filters.rank == rank + 2 and groups > 0, "the filters do not fit the input")
    build.assert_equal(x.b, x.shape[1], depth * groups, "the filters do not fit the channels")
    x = x.reshape(x.resized(1, depth * groups))
    padded, counts = _slid(x, windows, 0)
    is_narrow = features // groups in _FEW_FEATURES and isinstance(depth, int)
    if groups > 1 and is_narrow and x.element.kind == "float":
        return _across_groups(padded, filters, windows, counts, features // groups)
    # Only the loops that do any work are kept: a depthwise convolution sums over no channels.
    extents = {"g": groups, "f": features // groups, "c": depth}
    letters = [name for name, n in extents.items() if (n != 1 if groups > 1 else name != "g")]
    summed = [name for name in letters if name == "c"]
    loops = [
        "n",
        *(name for name in letters if name != "c"),
        *range(rank),
        *summed,
        *range(-rank, 0),
    ]
    dims = {name: affine.dim(position) for position, name in enumerate(loops)}
    outputs, taps = [dims[n] for n in range(rank)], [dims[n] for n in range(-rank, 0)]

    def channels(names: str) -> tuple[list[Size], list[Size]]:
        kept = [name for name in names if name in letters]
        return [extents[name] for name in kept], [dims[name] for name in kept]

    (x_shape, x_dims), (w_shape, w_dims), (y_shape, y_dims) = map(channels, ("gc", "gfc", "gf"))
    reads = (
        [dims["n"], *x_dims, *_places(windows, outputs, taps)],
        [*w_dims, *taps],
        [dims["n"], *y_dims, *outputs],
    )
    maps = [AffineMap(len(loops), tuple(results)) for results in reads]
    factors = padded.reshape(padded.resized(1, *x_shape)), filters.reshape([*w_shape, *sizes])
    return contract(*factors, maps, [x.shape[0], *y_shape, *counts]).reshape(
        [x.shape[0], features, *counts]
    )


def _pooled(
    x: Tensor,
    windows: Sequence[Window],
    starts: Sequence[tuple[ScalarType, float]],
    combine: Callable[..., Any],
) -> list[Tensor]:
    """``combine(term, *totals)`` over each window. The padding is the first of the ``starts``."""
    b = x.b
    padded, counts = _slid(x, windows, starts[0][1])
    rank = x.rank + len(windows)
    dims = [affine.dim(loop) for loop in range(rank)]
    reads = AffineMap(rank, (*dims[:2], *_places(windows, dims[2 : x.rank], dims[x.rank :])))
    maps = [reads, AffineMap.select(rank, range(x.rank, rank))]
    maps += [AffineMap.select(rank, range(x.rank))] * len(starts)
    ins = [padded.value, build.empty(b, [w.size for w in windows], I1)]
    outs = [build.full(b, [*x.shape[:2], *counts], *start) for start in starts]

    def formula(term: Term, _: Term, *totals: Term) -> Any:
        return combine(Term(b, term.value, x.unsigned), *totals)

    return [x.like(value) for value in build.generic(b, ins, outs, maps, on_terms(b, formula))]


def _blocks(w: Window, extent: Size) -> tuple[float, int]:
    """The taps that pooling a line costs, and the size of the blocks that are best pooled first.
    Neighbouring windows then share those."""
    count = max(1, estimate(w.count(extent)))
    if not isinstance(w.size, int):
        return count * (estimate(w.size) + _PASS), 1
    options = [(float(count * (w.size + _PASS)), 1)]
    for block in range(2, min(w.size // 2, _LARGEST_BLOCK * w.stride) + 1):
        blocks = (count * w.stride + estimate(w.span)) / math.gcd(w.stride, block * w.dilation)
        whole, rest = divmod(w.size, block)
        later = min(whole, 2 * math.sqrt(whole) + _PASS) + (rest + _PASS if rest else 0)
        options.append((blocks * (block + _PASS) + count * (later + _PASS), block))
    return min(options)


def _pooled_along(x: Tensor, axis: int, w: Window, start: float, combine: Formula) -> Tensor:
    """``axis`` counts among the spatial ones, and the window has no padding."""

    def only(window: Window) -> list[Window]:
        return [window if n == axis else Window(1) for n in range(x.rank - 2)]

    if (block := _blocks(w, x.shape[2 + axis])[1]) == 1:
        return x if w == Window(1) else _pooled(x, only(w), [(x.element, start)], combine)[0]
    count = w.count(x.shape[2 + axis])
    whole, rest, apart = w.size // block, w.size % block, block * w.dilation
    step = math.gcd(w.stride, apart)
    (y,) = _pooled(x, only(Window(block, step, w.dilation)), [(x.element, start)], combine)
    y = _pooled_along(y, axis, Window(whole, w.stride // step, apart // step), start, combine)
    y = y.slice(2 + axis, 0, count)
    if rest == 0:
        return y
    tail = x.slice(2 + axis, whole * apart, x.shape[2 + axis] - whole * apart)
    tail = _pooled_along(tail, axis, Window(rest, w.stride, w.dilation), start, combine)
    return apply(combine, y, tail.slice(2 + axis, 0, count))


def _pooled_in_any_order(
    x: Tensor, windows: Sequence[Window], start: float, combine: Formula
) -> Tensor:
    """In one pass, or if that is cheaper an axis at a time. Each result still combines exactly the
    terms of its own window."""
    _check_windows(x, windows)
    shape, apart = list(x.shape[2:]), 0.0
    for axis, w in enumerate(windows):
        lines = volume([*shape[:axis], *shape[axis + 1 :]])
        apart += 0 if w == Window(1) else lines * _blocks(w, shape[axis])[0]
        shape[axis] = w.count(shape[axis])
    if volume(shape) * (volume([w.size for w in windows]) + _PASS) <= apart:
        return _pooled(x, windows, [(x.element, start)], combine)[0]
    x, counts = _slid(x, windows, start)  # Now, so that only the first pass has borders.
    for axis, w in enumerate(windows):
        x = _pooled_along(x, axis, Window(w.size, w.stride, w.dilation), start, combine)
        x = x.slice(2 + axis, 0, counts[axis])
    return x


def max_pool(x: Tensor, windows: Sequence[Window]) -> Tensor:
    return _pooled_in_any_order(x, windows, limits(x.element, x.unsigned)[0], Term.max)


def max_pool_places(
    x: Tensor, windows: Sequence[Window], strides: Sequence[Size], last_nan: bool = False
) -> Tensor:
    """Where the first maximum of each window is, if the axes of ``x`` have those strides. Of
    several NaNs it is the first too, or the last."""

    def combine(term: Term, best: Term, where: Term) -> list[Term]:
        at = [loop_index(x.b, loop).value.size for loop in range(x.rank + len(windows))]
        places = [
            i - w.low for i, w in zip(_places(windows, at[2 : x.rank], at[x.rank :]), windows)
        ]
        wins = (term.max(best).equals(best) | best.is_nan()).select(where < 0, True)
        if last_nan:
            wins |= term.is_nan()
        for place, extent in zip(places, x.shape[2:]):
            wins &= size_term(x.b, place).compare("ult", size_term(x.b, extent))
        flat = index.total(i * stride for i, stride in zip([*at[:2], *places], strides))
        return [wins.select(term, best), wins.select(size_term(x.b, flat).cast(I64), where)]

    starts = [(x.element, limits(x.element, x.unsigned)[0]), (I64, -1)]
    return _pooled(x, windows, starts, combine)[1].to(I64)


def sum_pool(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Narrow floats give f32."""
    return _pooled_in_any_order(widened(x), windows, 0, Term.__add__)


def average_pool(x: Tensor, windows: Sequence[Window], count_padding: bool) -> Tensor:
    total = sum_pool(x, windows)

    def taps(*at: Term) -> Term:
        count: Size = 1
        for w, i, extent in zip(windows, at, x.shape[2:]):
            first, end = (0, w.low + extent + w.high) if count_padding else (w.low, w.low + extent)
            ends = (
                index.ceildiv(edge - i.value.size * w.stride, w.dilation) for edge in (first, end)
            )
            before, within = (index.clamp(n, w.size) for n in ends)
            count *= within - before
        return size_term(x.b, count).cast(total.element)

    is_whole = all(not w.ceil and (count_padding or w.low == w.high == 0) for w in windows)
    size = size_term(x.b, index.product(w.size for w in windows))
    if is_whole:
        return apply(lambda s: (s / size.cast(s.type)).cast(x.element), total)
    return (total / generate(x.b, total.shape[2:], taps)).to(x.element)
