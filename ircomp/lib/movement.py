"""Operations that only move elements: slices, joins, padding, tiling and regrouping."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.analysis.bodies import accumulator_type
from ircomp.ir import Requirement, Size, index
from ircomp.ir.limits import MAX_ELEMENTS
from ircomp.lib.checks import check_that
from ircomp.lib.folding import as_extent
from ircomp.lib.formula import Term, loop_index, size_term
from ircomp.lib.tensor import Tensor, apply, generate
from ircomp.ops import build
from ircomp.ops.builder import Builder, require
from ircomp.ops.movement import Concat
from ircomp.ops.scalar import made_of_extents
from ircomp.ops.tensor import Barrier

#: An end of a slice that is this far out stands for the end of the axis.
_ENDLESS = 2**31 - 1
#: The middle of a longer row is copied apart from its borders, so that it needs no gathers.
_SHORT_ROW = 64


def around(x: Tensor, axis: int) -> Tensor:
    """With three axes: all those before ``axis`` as one, itself, and all those after it."""
    axis = x.axis(axis)
    return x.reshape(
        [index.product(x.shape[:axis]), x.shape[axis], index.product(x.shape[axis + 1 :])]
    )


def stored(x: Tensor) -> Tensor:
    """``x`` in memory as its axes say, and not fused into what reads it."""
    return x.like(x.b.value(Barrier(), x.value)).reshape(x.shape)


def wrapped(b: Builder, position: Size, extent: Size) -> Size:
    """A negative position counts from the end."""
    if index.nonnegative(position):
        return position
    if index.at_most(position, -1):
        return position + extent
    return position + index.clamp(-position, 1) * extent


def slice_between(
    x: Tensor, axis: int, start: Size, stop: Size, step: Size = 1, clamps_start: bool = False
) -> Tensor:
    """As Python's ``x[start:stop:step]``, which is empty if it goes backwards from before the first
    element. With ``clamps_start`` it then starts at that element."""
    b, extent = x.b, x.shape[x.axis(axis)]
    require(step != 0, "a step must not be 0")
    if not isinstance(step, int):
        check_that(~size_term(b, step).equals(0), "a step must not be 0")
    backwards = index.clamp(-step, 1)

    def place(position: Size) -> Size:
        beyond = extent + 1 if isinstance(extent, int) else _ENDLESS
        if isinstance(position, int) and abs(position) >= beyond:
            return (extent if position > 0 else 0) - backwards
        if not made_of_extents(position):  # Keeps the arithmetic below from overflowing.
            position = size_term(b, position).clamp(-MAX_ELEMENTS, MAX_ELEMENTS).value.size
        return index.clamp(wrapped(b, position, extent) + backwards, extent) - backwards

    if isinstance(step, int):
        step = max(-MAX_ELEMENTS, min(step, MAX_ELEMENTS))
    first, sign = place(start), 1 - 2 * backwards
    if clamps_start and backwards != 0:
        first = index.maximum(first, index.minimum(extent - 1, 0))
    count = index.maximum(index.ceildiv((place(stop) - first) * sign, step * sign), 0)
    return x.slice(axis, first, as_extent(b, count), 1 if count == 1 else step)


def split(x: Tensor, axis: int, sizes: Sequence[Size]) -> list[Tensor]:
    sizes = [as_extent(x.b, size) for size in sizes]
    build.assert_equal(x.b, index.total(sizes), x.shape[x.axis(axis)], "the parts must add up")
    return [x.slice(axis, index.total(sizes[:n]), size) for n, size in enumerate(sizes)]


def chunks(x: Tensor, axis: int, count: int) -> list[Tensor]:
    """Parts of equal size, but for a smaller last one."""
    extent = x.shape[x.axis(axis)]
    size = index.ceildiv(extent, count)
    return split(x, axis, [*[size] * (count - 1), extent - size * (count - 1)])


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    kept = [x for x in parts if x.shape[x.axis(axis)] != 0] or [first]
    if len(kept) == 1:
        return kept[0]
    return first.like(first.b.value(Concat(kept[0].axis(axis)), *(x.value for x in kept)))


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concatenate([x.unsqueeze(axis) for x in parts], axis)


def flip(x: Tensor, axis: int) -> Tensor:
    extent = x.shape[x.axis(axis)]
    return x.slice(axis, index.maximum(extent - 1, 0), extent, -1)


def tile(x: Tensor, repeats: Sequence[Size]) -> Tensor:
    require(len(repeats) == x.rank, f"expected {x.rank} repeats")
    pairs = [(as_extent(x.b, times), extent) for times, extent in zip(repeats, x.shape)]
    apart = x.unsqueeze(*range(0, 2 * x.rank, 2)).broadcast_to([n for pair in pairs for n in pair])
    return apart.reshape([times * extent for times, extent in pairs])


def repeat_each(x: Tensor, axis: int, times: Size) -> Tensor:
    """As NumPy's ``repeat``."""
    axis = x.axis(axis)
    apart = x.unsqueeze(axis + 1).broadcast_to(x.resized(axis, x.shape[axis], times))
    return apart.reshape(x.resized(axis, x.shape[axis] * times))


def pad(x: Tensor, low: Sequence[Size], high: Sequence[Size], fill: Term | float = 0) -> Tensor:
    """A negative amount crops."""
    if all(amount == 0 for amount in (*low, *high)):
        return x
    value = fill.value if isinstance(fill, Term) else build.constant(x.b, x.element, fill)
    high = [as_extent(x.b, a + n + z) - a - n for a, n, z in zip(low, x.shape, high)]
    return x.like(build.pad(x.b, x.value, value, low, high))


def pad_axis(x: Tensor, axis: int, low: Size, high: Size) -> Tensor:
    """With zeros."""
    before, after = [0] * x.axis(axis), [0] * (x.rank - 1 - x.axis(axis))
    return pad(x, [*before, low, *after], [*before, high, *after])


def pad_from_inside(x: Tensor, low: Sequence[Size], high: Sequence[Size], mode: str) -> Tensor:
    """NumPy's modes ``edge``, ``reflect`` and ``wrap``. A negative amount crops first."""
    require(mode in ("edge", "reflect", "wrap"), f"unknown mode of padding '{mode}'")
    x = pad(x, [index.minimum(n, 0) for n in low], [index.minimum(n, 0) for n in high])
    low, high = ([index.maximum(amount, 0) for amount in side] for side in (low, high))
    for before, extent, after in zip(low, x.shape, high):
        least = index.minimum(before + after, 1)
        build.check(
            x.b, Requirement.at_most(least, extent, "an empty axis has nothing to pad with")
        )

    def window(x: Tensor, firsts: Sequence[Size], shape: Sequence[Size]) -> Tensor:
        """The part of the padded tensor that starts at ``firsts``, counted from ``x``'s start."""

        def source(at: Term, first: Size, count: Size, extent: Size) -> Term | Size:
            i = at.value.size + first
            period = index.maximum(2 * extent - 2, 1)
            if mode == "edge" or (first == 0 and count == extent):
                return i
            return i % extent if mode == "wrap" else index.minimum(i % period, period - i % period)

        return generate(x.b, shape, lambda *at: x.at(*map(source, at, firsts, shape, x.shape)))

    padded = [axis for axis in range(x.rank) if low[axis] != 0 or high[axis] != 0]
    if mode == "edge" or all(isinstance(x.shape[axis], int) for axis in padded):
        shape = [as_extent(x.b, a + n + z) for a, n, z in zip(low, x.shape, high)]
        firsts = [-amount for amount in low]
        width = x.shape[-1] if x.rank else 0
        if x.rank - 1 not in padded or index.at_most(width, _SHORT_ROW):
            return window(x, firsts, shape)
        parts = (firsts[-1], low[-1]), (0, width), (width, high[-1])
        return concatenate([window(x, [*firsts[:-1], i], [*shape[:-1], n]) for i, n in parts], -1)
    for axis in padded:  # A remainder by a dynamic size is slow, so only the borders take one.
        head, tail = (
            window(x, [first if n == axis else 0 for n in range(x.rank)], x.resized(axis, count))
            for first, count in ((-low[axis], low[axis]), (x.shape[axis], high[axis]))
        )
        x = concatenate([head, x, tail], axis)
    return x


def depth_to_space(x: Tensor, block: int, channels_first: bool) -> Tensor:
    """With ``channels_first``, each channel's block is contiguous, as in PyTorch's PixelShuffle."""
    batch, depth, height, width = x.shape
    channels = depth // (block * block)
    if channels_first:
        parts = x.reshape([batch, channels, block, block, height, width]).transpose(
            [0, 1, 4, 2, 5, 3]
        )
    else:
        parts = x.reshape([batch, block, block, channels, height, width]).transpose(
            [0, 3, 4, 1, 5, 2]
        )
    return parts.reshape([batch, channels, height * block, width * block])


def triangle(x: Tensor, diagonal: Size, upper: bool) -> Tensor:
    require(x.rank >= 2, "expected at least a matrix")

    def formula(element: Term) -> Term:
        offset = loop_index(x.b, x.rank - 1) - loop_index(x.b, x.rank - 2)
        limit = size_term(x.b, diagonal)
        return (offset >= limit if upper else offset <= limit).select(element, 0)

    return apply(formula, x)


def arange(start: Term, count: Size, step: Term) -> Tensor:
    wide = accumulator_type(start.type)
    first, delta = start.cast(wide), step.cast(wide)
    return generate(
        start.b, [count], lambda i: (first + i.cast(wide) * delta).cast(start.type, start.unsigned)
    )
