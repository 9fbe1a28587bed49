"""Steps of random programs that compute. Each takes a tensor of any type, and returns another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from ircomp.ir import AffineMap, Size, Value, affine
from ircomp.ir.types import F32, F64, I1, I8, I16, I32, I64, INDEX, SCALAR_TYPES, ScalarType
from ircomp.lib.formula import Term, loop_index, on_terms
from ircomp.lib.tensor import Formula
from ircomp.ops import build
from ircomp.ops.control import Assert, If
from ircomp.ops.movement import CollapseShape
from ircomp.ops.scalar import PREDICATES
from ircomp.ops.structured import LoopIndex
from ircomp.testing.draft import FLOATS, INTEGERS, MOST_ELEMENTS, Draft

_MOST_PRODUCTS = 400_000
_FLOAT_UNARY = "arith.negf math.absf math.exp math.tanh math.erf math.floor math.roundeven"
_POSITIVE_UNARY = "math.sqrt math.rsqrt math.log"
_BINARY = {
    "float": "addf mulf subf addf mulf maximumf minimumf divf maxnumf",
    "int": "addi muli subi addi maxsi minsi minui andi ori xori shli shrsi shrui divsi remsi divui",
}
_COMBINERS = {
    "float": "addf addf addf maximumf minimumf maxnumf",
    "int": "addi addi addi maxsi minsi maxui minui muli andi ori xori",
}
select = AffineMap.select


def _arith(d: Draft, name: str, *operands: Value) -> Value:
    return build.scalar(d, f"arith.{name}", *operands)


def _maps(rank: int, *picks: Iterable[int]) -> list[AffineMap]:
    return [select(rank, axes) for axes in picks]


def applied(
    d: Draft, x: Value, others: Sequence[tuple[Value, Sequence[int]]], formula: Formula
) -> Value:
    """An elementwise op on ``x`` and on tensors that have some of its axes."""
    ins, body = [x, *(value for value, _ in others)], on_terms(d, formula)
    maps = _maps(len(x.shape), range(len(x.shape)), *(axes for _, axes in others))
    return build.elementwise(d, ins, x.element, lambda *args: body(*args)[0], x.shape, maps)


def _along(d: Draft, x: Value, type: ScalarType, percent: int = 60) -> tuple[Value, list[int]]:
    """A tensor with some of the axes of ``x``."""
    axes = d.shuffled([axis for axis in range(len(x.shape)) if d.chance(percent)], 15)
    return d.operand([d.shape(x)[axis] for axis in axes], type), axes


def converted(d: Draft, x: Value, to: ScalarType, unsigned: bool = False) -> Value:
    if x.element is to:
        return x
    return build.elementwise(d, [x], to, lambda v: build.convert(d, v, to, unsigned))


def cast(d: Draft, x: Value) -> Value:
    return converted(d, x, d.element_type(), d.chance(30))


def _floating(d: Draft, x: Value) -> Value:
    return x if x.element.kind == "float" else converted(d, x, F32)


def _expression(d: Draft, values: list[Value], rank: int) -> Value:
    """Scalar code that uses all of ``values``, which have one type."""
    result, *unused = values
    kind = result.element.kind
    while unused or d.chance(45):
        other = unused.pop() if unused else d.pick([d.number(result.element), *values])
        result = _arith(d, d.pick(_BINARY[kind].split()), *d.shuffled([result, other], 30))
        match d.below(12):
            case 7 | 8 if kind == "float":
                result = build.scalar(d, d.pick(_FLOAT_UNARY.split()), result)
            case 9 if kind == "float":
                positive = build.scalar(d, "math.absf", result)
                result = build.scalar(d, d.pick(_POSITIVE_UNARY.split()), positive)
            case 10:
                predicate = d.pick(PREDICATES[f"arith.cmp{kind[0]}"])
                result = _either(d, build.compare(d, predicate, result, other), result, values[0])
            case 11 if rank:
                a, b = (d.value(LoopIndex(d.below(rank))) for _ in range(2))
                step = build.index_value(d, d.pick([1, 2, 3, 8, -1, -3]))
                name = d.pick(["addi", "subi", "muli", "divsi", "remsi", "remui", "maxsi"])
                position = _arith(d, name, _arith(d, "subi", a, step) if d.chance(30) else a, step)
                mask = build.compare(d, d.pick(PREDICATES["arith.cmpi"]), position, b)
                number = build.convert(d, build.convert(d, position, I64), result.element)
                result = _either(d, mask, result, number)
        values = [*values, result]
    return result


def _either(d: Draft, condition: Value, a: Value, b: Value) -> Value:
    if d.chance(10) and a.element.kind == "int":
        return d.add(If(), [condition], [d.block([], lambda: [a]), d.block([], lambda: [b])])[0]
    return _arith(d, "select", condition, a, b)


def elementwise(d: Draft, x: Value) -> Value:
    """With operands that are broadcast or transposed, and at times two results or an assertion."""
    rank, type = len(x.shape), x.element
    others = [_along(d, x, type, d.pick([100, 50])) for _ in range(d.pick([1, 0, 1, 2]))]
    orders = [d.shuffled(range(rank), 40) for _ in range(2 if d.chance(10) else 1)]
    outs = [build.empty(d, [x.shape[axis] for axis in order], type) for order in orders]
    reads_out = d.chance(8)
    if reads_out:
        outs[-1] = d.operand(d.shape(outs[-1]), type)

    def body(*args: Value) -> list[Value]:
        values = [*args[: -len(outs)], *(args[-1:] if reads_out else ())]
        if d.chance(3):
            always = build.compare(d, "ueq" if type.kind == "float" else "eq", args[0], args[0])
            d.add(Assert("a number differs from itself"), [always])
        return [_expression(d, values, rank) for _ in outs]

    maps = _maps(rank, range(rank), *(axes for _, axes in others), *orders)
    *more, result = build.generic(d, [x, *(value for value, _ in others)], outs, maps, body)
    d.pool += more
    return result


# Quantization


def dequantized(d: Draft, shape: Sequence[int], type: ScalarType, axis: int) -> Value:
    """Narrow integers with scales and perhaps zero points, at times in groups along ``axis``."""
    stored, unsigned = SCALAR_TYPES[d.pick(["i8", "i4", "i4", "i2"])], d.chance(50)
    group = d.pick([0, *(n for n in (2, 3, 4, 8, 16, 32, 64) if shape[axis] % n == 0)])
    wide = [*shape[:axis], shape[axis] // group, group, *shape[axis + 1 :]] if group else shape
    rank, within = len(wide), axis + 1 if group else axis
    axes = [a for a in range(rank) if a != within and not d.chance(15)]
    axes = [*range(rank)][axis : axis + 1] if d.chance(10) else axes
    ins = [d.operand(wide, stored), d.operand([wide[a] for a in axes], type)]
    ins += [d.operand([wide[a] for a in axes], t) for t in d.pick([[], [type], [stored]])]

    def body(number: Value, scale: Value, zero: Value | None = None) -> Value:
        if zero and zero.element is stored:
            number = (Term(d, number).to(I32, unsigned) - Term(d, zero).to(I32, unsigned)).value
        elif d.chance(70):
            number = build.convert(d, number, I32, unsigned)
        number = build.convert(d, number, type, unsigned and number.element is stored)
        centred = _arith(d, "subf", number, zero) if zero and zero.element is type else number
        return _arith(d, "mulf", centred, scale)

    maps = [AffineMap.identity(rank), *[select(rank, axes)] * (len(ins) - 1)]
    result = build.elementwise(d, ins, type, body, ins[0].shape, maps)
    if not group:
        return result
    groups = [(a,) for a in range(rank) if a != axis + 1]
    joined = tuple((axis, axis + 1) if g == (axis,) else g for g in groups)
    return d.value(CollapseShape(joined), result)


def _less_zero_point(d: Draft, x: Value) -> Value:
    """As ONNX's quantized operators arrive."""
    unsigned = d.chance(50)
    zero, axes = _along(d, x, x.element, 20)
    x, zero = (converted(d, value, I32, unsigned) for value in (x, zero))
    return applied(d, x, [(zero, axes)], Term.__sub__)


def quantize(d: Draft, x: Value) -> Value:
    def body(number: Value) -> Value:
        rounded = (Term(d, number) / 0.03).op("math.roundeven")
        return rounded.max(-128).min(d.pick([127, 255])).to(I8).value

    return build.elementwise(d, [_floating(d, x)], I8, body)


# Sums of products


def _factor(d: Draft, shape: Sequence[int], like: ScalarType, axis: int) -> Value:
    """The other factor, made in one of the ways in which weights arrive."""
    match d.below(10) if shape else 0:
        case 5 | 6 if like.kind == "float":
            return dequantized(d, shape, like, axis)
        case 7:
            axes = d.shuffled([a for a in range(len(shape)) if not d.chance(25)])
            source, map = d.operand([shape[a] for a in axes], like), select(len(shape), axes)
            return build.elementwise(d, [source], like, lambda v: v, shape, [map])
        case 8:
            x = d.operand(shape, like)
            return build.elementwise(d, [x], like, lambda v: _expression(d, [v], len(shape)))
        case 9:
            other = d.operand(shape, d.pick(FLOATS if like.kind == "float" else INTEGERS))
            return converted(d, other, like, d.chance(50)) if d.chance(50) else other
    return d.operand(shape, like)


def shifted(d: Draft, x: Value) -> Value:
    number = Term(d, build.constant(d, x.element, d.pick([1, -3])))
    return applied(d, x, [], lambda v: v.by_kind("addf", "addi", number))


def sum_of_products(
    d: Draft, ins: Sequence[Value], maps: Sequence[AffineMap], shape: Sequence[Size]
) -> Value:
    bits, kind = max(value.element.bits for value in ins), ins[0].element.kind
    if kind == "float":
        widest = (value.element for value in ins if value.element.bits == bits)
        type = d.pick([F64 if bits == 64 else F32, *widest])
    elif all(value.element is I8 for value in ins) and d.chance(25):
        ins, type = [_less_zero_point(d, value) for value in ins], d.pick([I64, I32])
    else:
        type = d.pick([t for t in (I32, I32, I32, I32, I32, I64, I16, I8) if t.bits >= bits])
    out = d.filled(shape, type, 0)
    if d.chance(30):
        start, axes = _along(d, out, type, d.pick([100, 50]))
        out = build.elementwise(d, [start], type, lambda v: v, shape, [select(len(shape), axes)])

    def body(a: Value, b: Value, total: Value) -> list[Value]:
        factors = [build.convert(d, v, type, kind == "int" and d.chance(30)) for v in (a, b)]
        return [_arith(d, f"add{kind[0]}", total, _arith(d, f"mul{kind[0]}", *factors))]

    sides = d.shuffled([0, 1], 25)
    ordered = [*(maps[side] for side in sides), maps[2]]
    return build.generic(d, [ins[side] for side in sides], [out], ordered, body)[0]


def contraction(d: Draft, x: Value) -> Value:
    """Each axis of ``x`` is a batch, an M or a K dimension."""
    extents, rank = d.shape(x), len(x.shape)
    if not rank:
        return x
    last = rank - 1 - (d.below(rank) if d.chance(25) else 0)
    others = "mmmbbk" if rank > 2 else "mmmmmmbk"
    roles = ["k" if axis == last else d.pick(others) for axis in range(rank)]
    batch, m, k = ([a for a in range(rank) if roles[a] == role] for role in "bmk")
    volumes = [max(math.prod(extents[a] for a in axes), 1) for axes in (batch + m, batch + k)]
    most = min(MOST_ELEMENTS / max(volumes), _MOST_PRODUCTS / max(math.prod(extents), 1))
    extents += d.extents(d.pick([1, 1, 1, 1, 2, 0]), most)
    n = list(range(rank, len(extents)))
    right = d.shuffled([*batch, *(n + k if d.chance(40) else k + n)], 15)
    if len(right) > 1 and d.chance(8):  # It is then broadcast along a dimension of any role.
        right.remove(d.pick([axis for axis in right if axis != last]))
    out = d.shuffled([*batch, *m, *n], 20)
    weights = [extents[a] for a in right], x.element, right.index(last)
    if d.chance(25):  # Neither factor's padding stays zero, so it has to be masked.
        y = (dequantized if x.element.kind == "float" else _factor)(d, *weights)
        x, y = shifted(d, x), shifted(d, y)
    else:
        y = _factor(d, *weights)
    order = d.shuffled([*batch, *m, *n, *k], 15)
    maps = [select(len(order), map(order.index, axes)) for axes in (range(rank), right, out)]
    sizes = dict(enumerate(extents)) | dict(zip(right, y.shape)) | dict(enumerate(x.shape))
    shape = [sizes[axis] for axis in out]
    return sum_of_products(d, [x, y], maps, shape)


def window(d: Draft, x: Value, style: str = "", channel: int = 0) -> Value:
    """A dense, grouped or depthwise convolution, or a pooling. Channels are first or last."""
    rank = len(x.shape)
    if rank < 2:
        return x
    first = 1 if rank > 2 and not d.chance(20) else 0
    channel = channel or d.pick([rank - 1, first])
    spatial = [axis for axis in range(first, rank) if axis != channel][-2:]
    if d.chance(60):
        amounts = [[d.pick([1, 0, 2]) for _ in range(rank)] for _ in range(2)]
        low, high = ([n if a in spatial else 0 for a, n in enumerate(side)] for side in amounts)
        fill = d.number(x.element) if d.chance(15) else build.constant(d, x.element, 0)
        x = build.pad(d, x, fill, low, high)
    style = style or d.pick(["dense", "dense", "dense", "depthwise", "grouped", "pool"])
    extents = d.shape(x)
    reads, shape = [affine.dim(axis) for axis in range(rank)], list(x.shape)
    for axis in spatial:
        stride, dilation = d.pick([1, 1, 2, 3]), d.pick([1, 1, 1, 2])
        size = d.pick([n for n in (3, 1, 2, 3, 5) if (n - 1) * dilation < max(extents[axis], 1)])
        reads[axis] = reads[axis] * stride + affine.dim(len(extents)) * dilation
        shape[axis] = (shape[axis] - (size - 1) * dilation - 1) // stride + 1
        extents.append(size)
    taps, out = list(range(rank, len(extents))), list(range(rank))
    weights = [*taps, channel] if channel == rank - 1 else [channel, *taps]
    if style in ("dense", "grouped"):
        most = MOST_ELEMENTS * max(extents[channel], 1) / max(math.prod(extents[:rank]), 1)
        features = d.extent(min(most, _MOST_PRODUCTS / max(math.prod(extents), 1), 65))
        out[channel], shape[channel] = len(extents), features
        weights.insert(len(weights) if channel == rank - 1 else 0, len(extents))
        extents.append(features)
    if style == "grouped":
        groups = d.pick([n for n in (2, 3, 4, 1) if extents[channel] % n == 0])
        extents[channel] //= groups
        split = [*x.shape[:channel], groups, extents[channel], *x.shape[channel + 1 :]]
        x = build.reshape(d, x, split)
        reads.insert(channel, affine.dim(len(extents)))
        out.insert(channel, len(extents))
        shape.insert(channel, groups)
        weights.insert(0, len(extents))
        extents.append(groups)
    order = [*out, *(loop for loop in range(len(extents)) if loop not in out)]
    loops = select(len(order), map(order.index, range(len(order))))
    read = AffineMap(len(order), tuple(reads)).after(loops)
    if style == "pool":
        ins = [x, build.empty(d, [extents[tap] for tap in taps], x.element)]
        maps = [read, *(select(len(order), axes).after(loops) for axes in (taps, out))]
        return _combined(d, ins, maps, shape, d.pick(_COMBINERS[x.element.kind].split()))
    y = _factor(d, [extents[loop] for loop in weights], x.element, weights.index(channel))
    maps = [read, *(select(len(order), axes).after(loops) for axes in (weights, out))]
    result = sum_of_products(d, [x, y], maps, shape)
    joined = [*shape[:channel], math.prod(shape[channel : channel + 2]), *shape[channel + 2 :]]
    return build.reshape(d, result, joined) if style == "grouped" else result


# Reductions


def _combined(
    d: Draft, ins: Sequence[Value], maps: Sequence[AffineMap], shape: Sequence[Size], name: str
) -> Value:
    type = ins[0].element
    out = d.filled(shape, type, -np.inf if name in ("maximumf", "maxnumf") else 0)
    if d.chance(20):
        out = d.operand(d.shape(out), type)
    return build.generic(d, ins, [out], maps, lambda v, *a: [_arith(d, name, v, a[-1])])[0]


def reduced(d: Draft, x: Value, kept: Sequence[int], name: str) -> Value:
    maps = _maps(len(x.shape), range(len(x.shape)), kept)
    return _combined(d, [x], maps, [x.shape[axis] for axis in kept], name)


def _kept_axes(d: Draft, x: Value) -> list[int]:
    rank = len(x.shape)
    return [a for a in range(rank) if not d.chance(40)] if d.chance(40) else [*range(rank - 1)]


def reduction(d: Draft, x: Value) -> Value:
    """At times of an expression, with two results, or with the reduced axes kept as ones."""
    rank, type, kept = len(x.shape), x.element, d.shuffled(_kept_axes(d, x), 15)
    results = [affine.dim(axis) for axis in kept]
    shape = [x.shape[axis] for axis in kept]
    if d.chance(25):
        results, shape = [*results, 0], [*shape, 1]
    others = [_along(d, x, type) for _ in range(d.pick([0, 0, 1, 2]))]
    outs = [d.filled(shape, type, d.pick([0, 1])) for _ in range(2 if d.chance(15) else 1)]

    def body(*args: Value) -> list[Value]:
        names = [d.pick(_COMBINERS[type.kind].split()) for _ in outs]
        terms, totals = list(args[: -len(outs)]), args[-len(outs) :]
        return [_arith(d, n, _expression(d, terms, rank), total) for n, total in zip(names, totals)]

    maps = _maps(rank, range(rank), *(axes for _, axes in others))
    maps += [AffineMap(rank, tuple(results))] * len(outs)
    *more, result = build.generic(d, [x, *(value for value, _ in others)], outs, maps, body)
    d.pool += more
    return result


def argmax(d: Draft, x: Value) -> Value:
    rank, type = len(x.shape), x.element
    if not rank:
        return x
    axis = rank - 1 - d.below(rank)
    kept = [a for a in range(rank) if a != axis]
    outs = [d.filled([x.shape[a] for a in kept], t, -1) for t in (type, I64)]

    def formula(number: Term, best: Term, place: Term) -> list[Term]:
        better = number.compare("ogt" if type.kind == "float" else "sgt", best)
        here = loop_index(d, axis).to(I64)
        return [better.select(number, best), better.select(here, place)]

    maps = _maps(rank, range(rank), kept, kept)
    return d.pick(build.generic(d, [x], outs, maps, on_terms(d, formula)))


def softmax(d: Draft, x: Value, kept: Sequence[int] | None = None) -> Value:
    x, kept = _floating(d, x), _kept_axes(d, x) if kept is None else kept
    peak = reduced(d, x, kept, "maximumf")
    lowered = applied(d, x, [(peak, kept)], Term.__sub__)
    powers = applied(d, lowered, [], lambda a: a.op("math.exp"))
    total = reduced(d, powers, kept, "addf")
    d.pool += [peak, powers, total] if d.chance(20) else []
    return applied(d, powers, [(total, kept)], Term.__truediv__)


def normalization(d: Draft, x: Value, kept: Sequence[int] | None = None) -> Value:
    x, kept = _floating(d, x), _kept_axes(d, x) if kept is None else kept
    small = Term(d, build.constant(d, x.element, 0.03))
    if d.chance(60):
        x = applied(d, x, [(reduced(d, x, kept, "addf"), kept)], lambda a, b: a - b * small)
    squares = reduced(d, applied(d, x, [], lambda a: a * a), kept, "addf")
    scale = applied(d, squares, [], lambda a: (a + small).op("math.rsqrt"))
    return applied(d, x, [(scale, kept), _along(d, x, x.element)], lambda a, b, c: a * b * c)


def _masked_by_position(d: Draft, scores: Value, past: int) -> Value:
    """Causal, and at times within a window."""
    low = Term(d, build.constant(d, scores.element, d.pick([-np.inf, -1e4])))
    rank, window = len(scores.shape), d.pick([0, 0, 3, 40])

    def masked(score: Term) -> Term:
        age = loop_index(d, rank - 2) + max(past, 0) - loop_index(d, rank - 1)
        score = age.compare("sge", age.like(0)).select(score, low)
        return age.compare("slt", age.like(window)).select(score, low) if window else score

    return applied(d, scores, [], masked)


def attention(d: Draft, x: Value) -> Value:
    rank = len(x.shape)
    if rank < 2:
        return x
    *batch, rows, depth = d.shape(x)
    most = MOST_ELEMENTS / max(math.prod(batch) * max(rows, depth), 1)
    keys, outer = d.extent(min(most, 130)), [*range(rank - 2)]
    if most > 200 and d.chance(20):  # Several blocks of keys, which threads may share.
        keys = d.pick([n for n in (200, 257, 400, 770) if n <= most])
    m, n, k = range(rank - 2, rank + 1)

    def product(left: Value, summed: int, columns: int) -> Value:
        axes = [*(outer[1:] if d.chance(15) else outer), *d.shuffled([k, n])]
        extents = [*batch, rows, columns, summed]
        shape = [extents[axis] for axis in axes]
        right = d.argument(d.data(shape, left.element), left.element)
        maps = _maps(rank + 1, [*outer, m, k], axes, [*outer, m, n])
        result = [*left.shape[:-1], right.shape[axes.index(n)]]
        return sum_of_products(d, [left, right], maps, result)

    scores = product(_floating(d, x), depth, keys)
    if d.chance(50):
        low = Term(d, build.constant(d, scores.element, d.pick([-1e4, -np.inf])))
        scores = applied(
            d, scores, [_along(d, scores, I1, 80)], lambda a, keep: keep.select(a, low)
        )
    elif d.chance(50):
        scores = _masked_by_position(d, scores, keys - rows)
    weights = softmax(d, scores, range(rank - 1))
    return product(weights, keys, d.extent(min(most * depth / max(keys, depth, 1), 65)))


def scatter(d: Draft, x: Value) -> Value:
    """Updates that land on the same element, in an order that is part of the meaning."""
    if len(x.shape) != 2 or x.element.kind != "int" or math.prod(d.shape(x)) > 300:
        return x
    i, j = affine.dim(0), affine.dim(1)
    place = d.pick([(i + j,), (i, j // 2), (j,), (j, j)])
    rows, columns = d.shape(x)
    shape = [rows + columns if at == i + j else rows if at == i else columns for at in place]
    out = d.operand(shape, x.element)
    maps = [AffineMap.identity(2), AffineMap(2, place)]
    return build.generic(d, [x], [out], maps, lambda v, a: [_expression(d, [a, v], 2)])[0]


def with_scalar(d: Draft, x: Value) -> Value:
    """One element is taken out, changed, and applied to all."""
    number = build.extract(d, x, [d.below(n + 1) for n in d.shape(x)])
    number = _expression(d, [number], 0)
    return build.elementwise(d, [x], x.element, lambda v: _expression(d, [v, number], len(x.shape)))


def gather(d: Draft, x: Value) -> Value:
    """Along one axis, with indices that may lie far outside."""
    rank, extents = len(x.shape), d.shape(x)
    if not rank:
        return x
    axis, type = d.below(rank), d.pick([I64, I32, I8])
    extents[axis], n = 1, extents[axis]
    extents[axis] = d.extent(min(MOST_ELEMENTS / max(math.prod(extents), 1), 65))
    axes = list(range(rank)) if d.chance(25) else [axis]
    data = d.data([extents[a] for a in axes], type)
    near = (data.astype(np.int64) % (n + 2) - 1).astype(type.dtype)
    indices = d.given(data if d.chance(40) else near, type)

    def body(place: Value) -> Value:
        at = [d.value(LoopIndex(loop)) for loop in range(rank)]
        place = build.convert(d, place, INDEX)
        at[axis] = d.pick([place, place, _arith(d, "addi", place, at[axis]), at[axis], at[0]])
        return build.extract(d, x, at)

    shape = [*x.shape[:axis], indices.shape[axes.index(axis)], *x.shape[axis + 1 :]]
    return build.elementwise(d, [indices], x.element, body, shape, [select(rank, axes)])
