"""Steps of random programs that have the form of a model's layers, which passes look for and
chance would hardly ever build."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ircomp.ir import F32, I64, INDEX, AffineMap, Size, TensorType, Value, affine
from ircomp.lib.formula import Term, multiply_add, on_terms
from ircomp.ops import build
from ircomp.ops.movement import Concat, ExtractSlice
from ircomp.ops.structured import LoopIndex
from ircomp.testing import arithmetic, movement
from ircomp.testing.draft import Draft

_MOST_PRODUCTS = 1_200_000


def replaced(shape: Sequence[Size], axis: int, *extents: Size) -> list[Size]:
    return [*shape[:axis], *extents, *shape[axis + 1 :]]


def product(d: Draft, x: Value, y: Value, spec: str) -> Value:
    """As ``np.einsum``."""
    words = spec.replace("->", ",").split(",")
    loops = list(dict.fromkeys(words[2] + words[0]))
    maps = [AffineMap.select(len(loops), map(loops.index, word)) for word in words]
    sizes = dict(zip(words[1], y.shape)) | dict(zip(words[0], x.shape))
    out = d.filled([sizes[letter] for letter in words[2]], x.element, 0)
    if d.chance(10):
        out = arithmetic.shifted(d, out)
    return build.generic(d, [x, y], [out], maps, on_terms(d, multiply_add()))[0]


def _constant(d: Draft, shape: Sequence[int], like: Value) -> Value:
    return build.constant(d, TensorType(tuple(shape), like.element), d.data(shape, like.element))


def _broadcast(d: Draft, x: Value, axis: int, extent: Size) -> Value:
    shape = [*x.shape[:axis], extent, *x.shape[axis:]]
    map = AffineMap.select(len(shape), (a for a in range(len(shape)) if a != axis))
    return build.elementwise(d, [x], x.element, lambda v: v, shape, [map])


def repeated(d: Draft, x: Value, axis: int, times: int) -> Value:
    """As ``np.repeat``, or at times ``np.tile``: how heads come to share their keys."""
    wide = _broadcast(d, x, axis if d.chance(15) else axis + 1, times)
    return build.reshape(d, wide, replaced(x.shape, axis, x.shape[axis] * times))


def scaled(d: Draft, x: Value) -> Value:
    if x.element.kind != "float" or not d.chance(40):
        return x
    factor = d.pick([0.125, 0.3, -1.0, 4.0])
    return build.elementwise(d, [x], x.element, lambda v: (Term(d, v) * factor).value)


def shared_heads(d: Draft, x: Value) -> Value:
    """A batch of products, several of which have the same right factor."""
    if len(x.shape) not in (3, 4) or d.chance(30):
        x = d.operand([d.pick([2, 4, 6]), *d.extents(2, 600)], d.element_type())
    *batch, _, depth = d.shape(x)
    times = d.pick([n for n in (2, 3, 4, batch[-1] or 1) if batch[-1] % n == 0])
    columns = d.extent(min(33, _MOST_PRODUCTS / max(math.prod(d.shape(x)), 1)))
    outer, inner = "ab"[: len(batch)], d.shuffled([("k", depth), ("n", columns)])
    y = d.operand([*batch[:-1], batch[-1] // times, *(n for _, n in inner)], x.element)
    y = scaled(d, repeated(d, scaled(d, y), len(batch) - 1, times))
    return product(d, x, y, f"{outer}mk,{outer}{''.join(c for c, _ in inner)}->{outer}mn")


def positions(d: Draft, x: Value) -> Value:
    """Adds what is computed from a constant that is repeated for each of a batch."""
    if len(x.shape) < 2:
        return x
    *rest, width = d.shape(x)[1:]
    if not d.chance(40):
        depth, rows = d.extent(9), "abcdef"[: len(rest) + 1]
        table = _broadcast(d, _constant(d, [*rest, depth], x), 0, x.shape[0])
        table = product(d, table, _constant(d, [depth, width], x), f"{rows}k,kn->{rows}n")
    else:
        table = _broadcast(d, _constant(d, [*rest, width], x), 0, x.shape[0])
    return _added(d, x, arithmetic.shifted(d, table))


def _added(d: Draft, x: Value, y: Value) -> Value:
    every = range(len(x.shape))
    return arithmetic.applied(d, x, [(y, every)], lambda a, b: a.by_kind("addf", "addi", b))


def group_norm(d: Draft, x: Value, axis: int = 1) -> Value:
    """Over all dims from ``axis`` on, with that one cut into groups."""
    if len(x.shape) <= axis or 0 in (extents := d.shape(x)):
        return x
    groups = d.pick([n for n in (4, 2, 8, 3, 1) if extents[axis] % n == 0])
    rest = [extents[axis] // groups, *x.shape[axis + 1 :]]
    x = build.reshape(d, x, replaced(x.shape, axis, extents[axis]))
    grouped = [*x.shape[:axis], groups, *(rest if d.chance(30) else [math.prod(rest)])]
    normal = arithmetic.normalization(d, build.reshape(d, x, grouped), range(axis + 1))
    return build.reshape(d, normal, x.shape)


def _convolved(d: Draft, x: Value, channel: int, keeps_size: bool) -> Value:
    """With constant filters, mostly of three taps each way, and at times a bias and a ReLU."""
    rank, usual = len(x.shape), d.pick([3, 3, 3, 3, 1, 5, 2, 4, 7])
    channels, features = d.shape(x)[channel], d.pick([16, 19, 32, 24, 8, 40])
    room = _MOST_PRODUCTS / max(math.prod(d.shape(x)) * features, 1)
    reads = [affine.dim(rank if axis == channel else axis) for axis in range(rank)]
    taps: list[int] = []
    low, high, shape = [0] * rank, [0] * rank, replaced(x.shape, channel, features)
    for axis in (axis for axis in range(1, rank) if axis != channel):
        count = d.pick([3, 1, 5]) if d.chance(15) else usual
        count = count if count * math.prod(taps) <= room else 1
        stride = 2 if not keeps_size and d.chance(10) else 1
        dilation = d.pick([2, 3]) if d.chance(12) else 1
        reach = (count - 1) * dilation
        if keeps_size or d.shape(x)[axis] <= reach or not d.chance(25):
            low[axis], high[axis] = reach // 2, reach - reach // 2
        reads[axis] = reads[axis] * stride + affine.dim(rank + 1 + len(taps)) * dilation
        shape[axis] = (shape[axis] + low[axis] + high[axis] - reach - 1) // stride + 1
        taps.append(count)
    if any(high):
        x = build.pad(d, x, build.constant(d, x.element, d.pick([0, 0, 0, 0, 1])), low, high)
    window = range(rank + 1, loops := rank + 1 + len(taps))
    order = [channel, rank, *window] if channel == 1 else [*window, rank, channel]
    sizes = {channel: features, rank: channels, **dict(zip(window, taps))}
    filters = _constant(d, [sizes[loop] for loop in order], x)
    maps = [AffineMap(loops, tuple(reads))]
    maps += [AffineMap.select(loops, axes) for axes in (order, range(rank))]
    x = arithmetic.sum_of_products(d, [x, filters], maps, shape)
    if d.chance(50):
        bias = d.operand([features], x.element)
        x = arithmetic.applied(d, x, [(bias, [channel])], lambda a, b: (a + b).max(0))
    return x


def linear(d: Draft, x: Value) -> Value:
    """With enough constant weights for a lower precision to apply."""
    fits = len(x.shape) in (2, 3) and x.element.kind == "float" and d.shape(x)[-1] >= 32
    if not fits or math.prod(d.shape(x)) > 3000:
        rows = d.pick([[1], [d.extent(33)], d.extents(2, 30)])
        shape = [*rows, d.pick([64, 32, 96, 33, 70, 128])]
        x = d.argument(d.data(shape, F32), F32)
    extents = {"k": d.shape(x)[-1], "n": d.pick([32, 48, 33, 64, 70])}
    word, rows_word = d.pick(["kn", "nk"]), "ab"[: len(x.shape) - 1]
    weights = _constant(d, [extents[letter] for letter in word], x)
    x = product(d, x, weights, f"{rows_word}k,{word}->{rows_word}n")
    return linear(d, arithmetic.shifted(d, x)) if d.chance(25) else x


def _picked(d: Draft, x: Value, axis: int) -> Value:
    """A few entries along one axis, by a slice or by a gather."""
    extent, rank = d.shape(x)[axis], len(x.shape)
    step = d.pick([1, 1, 2, 3])
    count = 1 + d.below(max(extent // (2 * step), 1)) if d.chance(50) else 1
    if d.chance(70):
        last = x.shape[axis] - 1 - (count - 1) * step
        start = d.pick([0, last, d.below(extent - (count - 1) * step)])
        lists = (
            replaced([0] * rank, axis, start),
            replaced(x.shape, axis, count),
            replaced([1] * rank, axis, step),
        )
        kind = ExtractSlice((axis,) if count == 1 and d.chance(40) else ())
        return d.value(kind, x, *build.sizes(d, [n for listed in lists for n in listed]))
    places = d.given(d.random.integers(-1, extent + 1, count, np.int64), I64)

    def element(place: Value) -> Value:
        at = [
            build.convert(d, place, INDEX) if n == axis else d.value(LoopIndex(n))
            for n in range(rank)
        ]
        return build.extract(d, x, at)

    shape = replaced(x.shape, axis, places.shape[0])
    return build.elementwise(
        d, [places], x.element, element, shape, [AffineMap.select(rank, [axis])]
    )


def read_in_part(d: Draft, x: Value) -> Value:
    """A product and what follows it, of which little is read, as of a classifier's last layer."""
    x = d.pick([arithmetic.contraction] * 3 + [arithmetic.window, arithmetic.attention])(d, x)
    following = [arithmetic.elementwise, arithmetic.normalization, arithmetic.contraction]
    following += [movement.reshape, movement.transpose, movement.pad, movement.concat]
    for _ in range(d.pick([0, 1, 1, 2])):
        x = d.pick(following)(d, x)
    axes = [axis for axis, extent in enumerate(d.shape(x)) if extent > 1]
    return _picked(d, x, d.pick(axes)) if axes else x


def depthwise(d: Draft, _: Value) -> Value:
    """A depthwise convolution or a pooling of a new image, with rows that hold many windows."""
    channel, element = d.pick([1, 3]), d.pick([F32, F32, d.element_type()])
    image = [d.pick([1, 1, 2]), 1 + d.below(9), d.pick([8, 5, 14, 17, 33, 40])]
    image.insert(channel, d.pick([8, 16, 3, 19, 32]))
    x = d.argument(d.data(image, element), element)
    return arithmetic.window(d, x, d.pick(["depthwise", "depthwise", "pool"]), channel)


def upsampled(d: Draft, _: Value) -> Value:
    """Channels are mixed after an upsampling, at times together with those of a larger image."""
    image = [d.pick([1, 2]), d.pick([4, 16, 9]), 1 + d.below(5), 1 + d.below(5)]
    x = d.argument(d.data(image, F32), F32)
    for axis in (2, 3):
        x = repeated(d, x, axis, d.pick([2, 2, 3, 1]))
    if d.chance(50):
        other = d.operand([image[0], d.pick([3, 8]), *d.shape(x)[2:]], F32)
        x = d.value(Concat(1), *d.shuffled([x, other]))
    return product(d, x, _constant(d, [d.pick([4, 17]), d.shape(x)[1]], x), "bchw,fc->bfhw")


def image_layers(d: Draft, _: Value) -> Value:
    """Convolutions of a new image with many channels, and what stands between them."""
    sides = d.pick([[12, 12]] * 5 + [[60], [4, 6, 6]])
    image = [d.pick([1, 1, 1, 2]), *(most - d.below(most) for most in sides)]
    channel = len(image) if d.chance(35) else 1
    image.insert(channel, d.pick([16, 17, 24, 32, 3, 8]))
    x = d.argument(d.data(image, F32), F32)
    x = _convolved(d, x, channel, False)
    for _step in range(d.pick([0, 1, 1, 2])):
        d.pool += [x] if d.chance(15) else []
        match d.below(5):
            case 0:
                x = group_norm(d, x, channel)
            case 1:
                pieces = [x, _convolved(d, x, channel, True)]
                pieces += [arithmetic.shifted(d, x)] if d.chance(30) else []
                x = d.value(Concat(channel), *d.shuffled(pieces, 40))
            case 2:
                y = _convolved(d, x, channel, True)
                x = _added(d, x, y) if d.shape(x) == d.shape(y) else y
            case 3:
                x = arithmetic.window(d, x)
        if len(x.shape) == len(image) and 0 not in d.shape(x) and d.chance(70):
            x = _convolved(d, x, channel, False)
    return x
