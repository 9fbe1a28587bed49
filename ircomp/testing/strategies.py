"""Random programs, as chains of steps with branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from hypothesis import strategies as st

from ircomp.ir import I1, INDEX, Value
from ircomp.ops import build
from ircomp.ops.control import If, While
from ircomp.testing import arithmetic, movement
from ircomp.testing.draft import FLOATS, MOST_ELEMENTS, Case, Choose, Draft


def _reshaped_like(d: Draft, x: Value, like: Value) -> Value:
    """``x`` repeated or cut to the type of ``like``, which is what a region has to yield."""
    x, shape = arithmetic.converted(d, x, like.element), d.shape(like)
    if d.shape(x) == shape:
        return build.reshape(d, x, like.shape)

    def body(*at: Value) -> Value:
        zeros = [build.index_value(d, 0)] * len(x.shape)
        return build.extract(d, x, [*zeros, *at][len(at) :])

    return build.generate(d, like.shape, like.element, body)


def _region(d: Draft, carried: Sequence[Value]) -> list[Value]:
    """New values of the same types. They may also be swapped, or passed on as they are."""
    outer, d.pool = d.pool, [*d.pool, *carried]
    results = []
    for value in carried:
        new = d.pick(carried)
        for _ in range(d.pick([1, 1, 2, 0])):
            new = d.pick(_STRAIGHT_STEPS)(d, new)
        results.append(_reshaped_like(d, new, value))
    d.pool = outer
    return results


def _carried(d: Draft, x: Value) -> list[Value]:
    return [x, d.operand(d.shape(x), x.element)] if d.chance(35) else [x]


def _for(d: Draft, x: Value) -> Value:
    count = d.pick([2, 3, 1, 0])

    def body(counter: Value, *carried: Value) -> list[Value]:
        first, *others = _region(d, carried)
        if first.shape and d.shape(first)[0] and d.chance(40):
            offsets = [counter.size, *[0] * (len(first.shape) - 1)]
            row = build.extract_slice(d, first, offsets, [1, *first.shape[1:]])
            first = build.insert_slice(d, row, carried[0], offsets)
        return [first, *others]

    *others, result = build.loop(d, count, _carried(d, x), body)
    d.pool += others
    return result


def _if(d: Draft, x: Value) -> Value:
    condition = d.argument(np.asarray(d.chance(50)), I1, scalar=True)
    branches = [d.block([], lambda: _region(d, [x])) for _ in range(2)]
    return build.reshape(d, d.add(If(), [condition], branches)[0], x.shape)


def _while(d: Draft, x: Value) -> Value:
    limit = d.argument(np.asarray(d.pick([2, 3, 1, 0]), np.int64), INDEX, scalar=True)
    start = [build.index_value(d, 0), *_carried(d, x)]

    def before(counter: Value, *carried: Value) -> list[Value]:
        return [build.compare(d, "slt", counter, limit), counter, *carried]

    def after(counter: Value, *carried: Value) -> list[Value]:
        shaped = [build.reshape(d, new, old.shape) for new, old in zip(carried, start[1:])]
        return [build.index_value(d, counter.size + 1), *_region(d, shaped)]

    regions = [d.block([value.type for value in start], body) for body in (before, after)]
    return build.reshape(d, d.add(While(), start, regions)[-1], start[-1].shape)


def _twice(d: Draft, x: Value) -> Value:
    """A step, then the same but for other data and perhaps one choice, as layers repeat."""
    choose, choices = d.below, []

    def record(count: int) -> int:
        choices.append(choose(count))
        return choices[-1]

    step = d.pick(_STRAIGHT_STEPS)
    d.below = record
    first = step(d, x)
    changed, again = choose(2 * len(choices) + 1), enumerate(choices)

    def replay(count: int) -> int:
        position, choice = next(again, (changed, 0))
        return choose(count) if position == changed else choice % count

    d.below = replay
    second = step(d, first if d.shape(first) == d.shape(x) else x)
    d.below = choose
    d.pool.append(first)
    return second


def _fork(d: Draft, x: Value) -> Value:
    """Two dispatches read one intermediate tensor, which has to outlive the first."""
    steps = [arithmetic.contraction, arithmetic.contraction, arithmetic.window]
    shared = d.pick(steps)(d, x)
    d.pool.append(d.pick(steps)(d, shared))
    return d.pick(steps)(d, d.pick(steps)(d, shared))


_STRAIGHT_STEPS: list[Callable[[Draft, Value], Value]] = [
    *[arithmetic.elementwise] * 6,
    *[arithmetic.contraction] * 9,
    *[arithmetic.window] * 4,
    *[arithmetic.reduction, arithmetic.cast, movement.transpose, movement.reshape] * 2,
    arithmetic.quantize,
    arithmetic.argmax,
    arithmetic.softmax,
    arithmetic.normalization,
    arithmetic.attention,
    arithmetic.gather,
    arithmetic.scatter,
    arithmetic.with_scalar,
    movement.extract_slice,
    movement.insert_slice,
    movement.pad,
    movement.concat,
    movement.pack,
    movement.unpack,
]
_STEPS = [*_STRAIGHT_STEPS, _for, _if, _while, *[_twice, _fork] * 3]


def random_case(choose: Choose) -> Case:
    d = Draft(choose)
    shape = d.extents(d.pick([2, 2, 2, 3, 3, 4, 4, 1]), MOST_ELEMENTS / d.pick([8, 2]))
    if d.chance(12):
        x = arithmetic.dequantized(d, shape, d.pick(FLOATS), len(shape) - 1)
    else:
        x = d.operand(shape, d.element_type())
    made: list[Value] = []
    while not made or (len(made) < 8 and d.chance(72)):
        x = d.pick(_STEPS)(d, d.pick([x, *d.pool]) if d.chance(15) else x)
        made.append(x)
        d.pool.append(x)
    used = {value for op in d.ops for value in op.inputs}
    computed = [v for v in dict.fromkeys(d.pool) if v.owner and v is not x]
    return d.finish([*(v for v in computed if v not in used or d.chance(8)), x])


def programs() -> st.SearchStrategy[Case]:
    """Well-typed programs, each with arguments on which it runs without an error."""

    @st.composite
    def case(draw: st.DrawFn) -> Case:
        return random_case(lambda count: draw(st.integers(0, count - 1)))

    return case()
