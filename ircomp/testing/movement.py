"""Steps of random programs that move data. Each takes a tensor of any type, and returns another."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np

from ircomp.analysis.access import as_int
from ircomp.ir import INDEX, AffineMap, Size, TensorType, Value, affine, index
from ircomp.ops import build
from ircomp.ops.movement import (
    CollapseShape,
    Concat,
    ExpandShape,
    ExtractSlice,
    InsertSlice,
    Pack,
    Pad,
    Unpack,
)
from ircomp.ops.tensor import Barrier, FromElements
from ircomp.testing.draft import MOST_ELEMENTS, Draft


def _room(d: Draft, x: Value) -> float:
    """By what factor ``x`` may grow."""
    return MOST_ELEMENTS / math.prod(max(n, 1) for n in d.shape(x))


def transpose(d: Draft, x: Value) -> Value:
    """At times it also broadcasts, or reverses an axis."""
    rank, shape = len(x.shape), list(x.shape)
    shape += d.extents(1 if rank < 5 and d.chance(30) else 0, min(_room(d, x), 17))
    order = d.shuffled(range(len(shape)))
    reads = [affine.dim(order.index(axis)) for axis in range(rank)]
    if rank and d.chance(10) and isinstance(shape[-1], int) and len(shape) == rank:
        reads[-1] = shape[-1] - 1 - reads[-1]
    loops = AffineMap.select(len(shape), d.shuffled(range(len(shape)), 60))
    maps = [AffineMap(len(shape), tuple(reads)).after(loops), loops]
    out = build.empty(d, [shape[axis] for axis in order], x.element)
    return build.generic(d, [x], [out], maps, lambda v, _: [v])[0]


def reshape(d: Draft, x: Value) -> Value:
    """Join some axes, split one, or both."""
    rank = len(x.shape)
    joins = rank > 1 and d.chance(60)
    if joins:
        cuts = [0, *(axis for axis in range(1, rank) if d.chance(40)), rank]
        x = d.value(CollapseShape(tuple(tuple(range(a, b)) for a, b in pairwise(cuts))), x)
    if not x.shape:
        return build.reshape(d, x, [1])
    if len(x.shape) > 4 or (joins and d.chance(50)):
        return x
    axis = d.below(len(x.shape))
    part = d.pick([n for n in (*range(2, 33), 1) if d.shape(x)[axis] % n == 0])
    parts = d.shuffled([x.shape[axis] // part, part])
    shape = [*x.shape[:axis], *parts, *x.shape[axis + 1 :]]
    if d.chance(50):
        groups: list[tuple[int, ...]] = [(a,) for a in range(len(shape))]
        groups[axis : axis + 2] = [(axis, axis + 1)]
        return d.value(ExpandShape(tuple(groups)), x, *build.sizes(d, shape))
    return build.reshape(d, x, shape)


def barrier(d: Draft, x: Value) -> Value:
    return build.reshape(d, d.value(Barrier(), x), x.shape)


def _place(d: Draft, x: Value) -> list[int]:
    return [d.below(extent) for extent in d.shape(x)]


def insert(d: Draft, x: Value) -> Value:
    return x if 0 in d.shape(x) else build.insert(d, d.number(x.element), x, _place(d, x))


def from_elements(d: Draft, x: Value) -> Value:
    if 0 in d.shape(x):
        return x
    shape = (d.pick([2, 1, 3]), d.pick([2, 1]))
    elements = [build.extract(d, x, _place(d, x)) for _ in range(math.prod(shape))]
    return d.value(FromElements(TensorType(shape, x.element)), *elements)


def _window(d: Draft, x: Value) -> tuple[list[Value], tuple[int, ...]]:
    """Offsets, sizes and strides within ``x``, and unit axes to drop."""
    offsets: list[Value] = []
    sizes: list[Size] = []
    strides: list[Size] = []
    for symbolic, extent in zip(x.shape, d.shape(x)):
        cut = extent > 0 and d.chance(55)
        stride = d.pick([1, 1, 1, 2, 3]) if cut else 1
        offset = d.below(min(extent, 18)) if cut else 0
        if cut and d.chance(60):
            size = 1 + d.below((extent - offset - 1) // stride + 1)
            sizes.append(d.size(size) if d.chance(10) else size)
        else:
            sizes.append(index.ceildiv(symbolic - offset, stride))
        strides.append(stride)
        if cut and d.chance(15):
            wild = np.asarray(d.pick([offset, -1, extent, 2**40, -(2**40)]), np.int64)
            offsets.append(d.argument(wild, INDEX, scalar=True))
        else:
            offsets.append(Value.literal(offset))
    dropped = tuple(axis for axis, size in enumerate(sizes) if size == 1 and d.chance(30))
    return [*offsets, *build.sizes(d, [*sizes, *strides])], dropped


def _source(d: Draft, x: Value, *kinds: type, percent: int = 50) -> Value | None:
    """Often, if an op of these kinds has made ``x``: what it read. The next op may then undo that
    one, or nearly."""
    source = x.owner.operands[0] if x.owner and isinstance(x.kind, kinds) else None
    return source if source and d.chance(percent) else None


def _offsets(d: Draft, small: Value, large: Value) -> list[int]:
    return [d.below(n - part + 1) for part, n in zip(d.shape(small), d.shape(large))]


def _slice_beside(d: Draft, x: Value) -> Value | None:
    """Often, if ``x`` is a slice: another of that shape, as the parts of a split are."""
    whole = _source(d, x, ExtractSlice, percent=30)
    if not whole or len(whole.shape) != len(x.shape):
        return None
    d.results.append(x)
    return build.extract_slice(d, whole, _offsets(d, x, whole), x.shape)


def extract_slice(d: Draft, x: Value) -> Value:
    if beside := _slice_beside(d, x):
        return beside
    if (part := _source(d, x, InsertSlice, Pad, Concat)) and len(part.shape) == len(x.shape):
        return build.extract_slice(d, x, _offsets(d, part, x), part.shape)
    window, dropped = _window(d, x)
    return d.value(ExtractSlice(dropped), x, *window)


def insert_slice(d: Draft, x: Value) -> Value:
    """Into ``x``, or of ``x`` into something larger."""
    if (whole := _source(d, x, ExtractSlice)) and len(whole.shape) == len(x.shape):
        return build.insert_slice(d, x, whole, _offsets(d, x, whole))
    if (part := _source(d, x, InsertSlice)) and len(part.shape) == len(x.shape):
        return build.insert_slice(d, d.operand(d.shape(part), x.element), x, _offsets(d, part, x))
    if d.chance(50) and _room(d, x) > 1:
        margins = [d.below(3) for _ in x.shape]
        large = d.operand([n + more for n, more in zip(d.shape(x), margins)], x.element)
        return build.insert_slice(d, x, large, [d.below(more + 1) for more in margins])
    window, dropped = _window(d, x)
    old = d.value(ExtractSlice(dropped), x, *window)
    if d.chance(50):
        name = "arith.addf" if x.element.kind == "float" else "arith.addi"
        origin = build.sizes(d, [0] * len(x.shape))
        other = d.value(ExtractSlice(dropped), x, *origin, *window[len(x.shape) :])
        ins = [d.pick([old, other]), d.operand(d.shape(old), x.element)]
        new = build.elementwise(d, ins, x.element, lambda a, b: build.scalar(d, name, a, b))
    else:
        new = d.operand(d.shape(old), x.element)
    if dropped:  # Text tells which axes are dropped only through the source's static extents.
        new = build.cast(d, new, old.type)
    return d.value(InsertSlice(dropped), new, x, *window)


def pad(d: Draft, x: Value) -> Value:
    amounts = [0, 0, 1, 2, 7] if len(x.shape) < 3 else [0, 0, 0, 1]
    sides: list[list[Size]] = [[d.pick(amounts) for _ in x.shape] for _ in range(2)]
    if x.shape and d.chance(15):
        d.pick(sides)[-1] = d.size(d.below(10))
    return build.pad(d, x, d.number(x.element), *sides) if _room(d, x) > 1 else x


def concat(d: Draft, x: Value) -> Value:
    if not x.shape or _room(d, x) < 2:
        return x
    axis, shape, pieces = d.below(len(x.shape)), d.shape(x), [x]
    count = d.pick([1, 1, 2, 4])
    most = shape[axis] * _room(d, x) / (count + 1)
    for _ in range(count):
        shape[axis] = shape[axis] if d.chance(40) else d.extent(min(most, 33))
        pieces.append(d.operand(shape, x.element))
    return d.value(Concat(axis), *d.shuffled(pieces))


def _tiling(d: Draft, rank: int) -> tuple[dict[int, Size], list[int]]:
    axes = d.shuffled(range(rank))[: d.pick([1, 2])]
    return {axis: d.pick([2, 1, 3, 4, 8, 16]) for axis in axes}, d.shuffled(range(rank), 40)


def pack(d: Draft, x: Value) -> Value:
    if _source(d, x, Unpack):
        assert x.owner and isinstance(x.kind, Unpack)
        tiles = x.kind.tiles(x.owner.operands)
        return build.pack(d, x, tiles, d.shuffled(x.kind.outer, 30), d.number(x.element))
    if not 0 < len(x.shape) < 4 or _room(d, x) < 4:
        return x
    tiles, outer = _tiling(d, len(x.shape))
    packed = build.pack(d, x, tiles, outer, d.number(x.element))
    return build.unpack(d, packed, tiles, outer, x.shape) if d.chance(20) else packed


def _unpacked_like(d: Draft, x: Value, plain: Value) -> Value:
    """Into the shape that was packed, and where the extents allow it in another order."""
    packing = x.kind
    assert x.owner and isinstance(packing, Pack)
    sizes = list(packing.tiles(x.owner.operands).values())
    other = Pack(tuple(d.shuffled(packing.inner)), tuple(d.shuffled(packing.outer, 70)))
    fits = list(other.packed_shape(d.shape(plain), dict(zip(other.inner, sizes)))) == d.shape(x)
    kind = other if fits else packing
    return build.unpack(d, x, dict(zip(kind.inner, sizes)), kind.outer, plain.shape)


def unpack(d: Draft, x: Value) -> Value:
    """The last axes of ``x`` are taken as tiles."""
    if plain := _source(d, x, Pack):
        return _unpacked_like(d, x, plain)
    count = min(len(x.shape) // 2, d.pick([1, 2]))
    rank = len(x.shape) - count
    if not count or not all(isinstance(n, int) and n for n in x.shape[rank:]) or 0 in d.shape(x):
        return x
    tiles, outer = dict(zip(d.shuffled(range(rank)), x.shape[rank:])), d.shuffled(range(rank), 40)
    sizes = [as_int(tiles.get(axis, 1)) for axis in range(rank)]
    shape = [x.shape[outer.index(axis)] * n - d.below(n) for axis, n in enumerate(sizes)]
    return build.unpack(d, x, tiles, outer, shape)
