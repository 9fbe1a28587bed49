"""Random programs, as chains of steps with branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ircomp.analysis.bodies import needed_values
from ircomp.frontends.mlir.read_contractions import NAMES, operand_letters
from ircomp.ir import DYNAMIC, I1, INDEX, Block, Function, Value
from ircomp.ops import build
from ircomp.ops.builder import Builder
from ircomp.ops.control import Call, If, While
from ircomp.ops.scalar import SIGNATURES
from ircomp.testing import arithmetic, edges, layers, movement, named, state
from ircomp.testing.case import Case
from ircomp.testing.draft import FLOATS, MOST_ELEMENTS, Choose, Draft

Step = Callable[[Draft, Value], Value]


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
            new = d.pick(STRAIGHT_STEPS)(d, new)
        results.append(_reshaped_like(d, new, value))
    d.pool = outer
    return results


def _carried(d: Draft, x: Value) -> list[Value]:
    return [x, d.operand(d.shape(x), x.element)] if d.chance(35) else [x]


def for_loop(d: Draft, x: Value) -> Value:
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


def branch(d: Draft, x: Value) -> Value:
    condition = d.argument(np.asarray(d.chance(50)), I1, scalar=True)
    branches = [d.block([], lambda: _region(d, [x])) for _ in range(2)]
    return build.reshape(d, d.add(If(), [condition], branches)[0], x.shape)


def while_loop(d: Draft, x: Value) -> Value:
    limit = d.argument(np.asarray(d.pick([2, 3, 1, 0]), np.int64), INDEX, scalar=True)
    start = [build.index_value(d, 0), *_carried(d, x)]

    def before(counter: Value, *carried: Value) -> list[Value]:
        return [build.compare(d, "slt", counter, limit), counter, *carried]

    def after(counter: Value, *carried: Value) -> list[Value]:
        shaped = [build.reshape(d, new, old.shape) for new, old in zip(carried, start[1:])]
        return [build.index_value(d, counter.size + 1), *_region(d, shaped)]

    regions = [d.block([value.type for value in start], body) for body in (before, after)]
    return build.reshape(d, d.add(While(), start, regions)[-1], start[-1].shape)


def twice(d: Draft, x: Value, step: Step | None = None, side_by_side: bool = False) -> Value:
    """A step, then the same but for other data and perhaps one choice, as layers repeat."""
    choose, choices = d.below, []

    def record(count: int) -> int:
        choices.append(choose(count))
        return choices[-1]

    step = step or d.pick(STRAIGHT_STEPS)
    d.below = record
    first = step(d, x)
    changed, again = choose((1 if side_by_side else 2) * len(choices) + 1), enumerate(choices)

    def replay(count: int) -> int:
        position, choice = next(again, (changed, 0))
        return choose(count) if position == changed else choice % count

    d.below = replay
    if side_by_side and d.chance(50):  # Few choices of a small step matter.
        d.below = choose
    second = step(d, first if d.shape(first) == d.shape(x) and not side_by_side else x)
    d.below = choose
    d.pool.append(first)
    return second


def fork(d: Draft, x: Value) -> Value:
    """Two dispatches read one intermediate tensor, which has to outlive the first."""
    steps = [arithmetic.contraction, arithmetic.contraction, arithmetic.window]
    shared = d.pick(steps)(d, x)
    d.pool.append(d.pick(steps)(d, shared))
    return d.pick(steps)(d, d.pick(steps)(d, shared))


def dispatches(d: Draft, x: Value) -> Value:
    """Several that share an input, or of which one reads another's result."""
    if d.chance(60):
        return fork(d, x)
    step = d.pick(
        [arithmetic.reduction, arithmetic.elementwise, arithmetic.softmax, movement.transpose]
    )
    return twice(d, x, step, side_by_side=True)


def call(d: Draft, x: Value) -> Value:
    """Of a private function that combines two tensors."""
    b, y = Builder(), d.operand(d.shape(x), x.element)
    name = "arith.subf" if x.element.kind == "float" else "arith.subi"

    def body(*args: Value) -> list[Value]:
        return [build.elementwise(b, args, x.element, lambda *xs: build.scalar(b, name, *xs))]

    type = x.tensor.resized([DYNAMIC] * len(x.shape))
    d.callees.append(Function(f"callee{len(d.callees)}", b.block([type, type], body), False))
    return build.reshape(d, d.value(Call.of(d.callees[-1]), x, y), x.shape)


def _named_contraction(d: Draft, x: Value) -> Value:
    """Half the time a matmul, since that is what most passes look for."""
    fitting = [name for name in NAMES if len(operand_letters(name)[0]) == len(x.shape)]
    usual = {2: "linalg.matmul", 3: "linalg.batch_matmul", 4: "linalg.conv_2d_nchw_fchw"}
    name = d.pick(fitting or NAMES) if d.chance(50) else usual.get(len(x.shape), "linalg.matmul")
    return named.contraction(d, x, name)


def _any_scalar_op(d: Draft, x: Value) -> Value:
    return edges.on_tensor(d, x, d.pick(list(SIGNATURES)))


STRAIGHT_STEPS: list[Step] = [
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
    movement.insert,
    *[_named_contraction] * 5,
    *[_any_scalar_op] * 2,
    named.elementwise,
    named.transpose,
    named.broadcast,
    named.copy,
    state.accumulator,
]
_STEPS: list[Step] = [
    *STRAIGHT_STEPS,
    *[twice, fork, state.cache, layers.image_layers] * 3,
    *[state.accumulator, layers.shared_heads] * 2,
    *[layers.read_in_part, layers.depthwise] * 2,
    layers.upsampled,
    layers.linear,
    layers.group_norm,
    layers.positions,
    for_loop,
    branch,
    while_loop,
    call,
    state.guard,
    movement.barrier,
    movement.from_elements,
]


class Chain:
    """Steps, each of which takes the last one's result or at times an earlier one's."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self._made: list[Value] = []
        #: These are returned too, unless a result depends on them.
        self.needed: list[Value] = []
        self.restart()

    def restart(self) -> None:
        """Go on from a new tensor."""
        d = self.draft
        shape = d.extents(d.pick([2, 2, 2, 3, 3, 4, 4, 1]), MOST_ELEMENTS / d.pick([8, 2]))
        if d.chance(12):
            self.last = arithmetic.dequantized(d, shape, d.pick(FLOATS), len(shape) - 1)
        else:
            self.last = d.operand(shape, d.element_type())

    def extend(self, step: Step | None = None) -> Value:
        d = self.draft
        step = step or d.pick(_STEPS)
        return self.add(step(d, d.pick([self.last, *d.pool]) if d.chance(15) else self.last))

    def add(self, made: Value) -> Value:
        d, self.last = self.draft, made
        self._made.append(self.last)
        d.pool.append(self.last)
        if d.globals and d.chance(25):
            self.last = state.guard(d, self.last)
        return self._made[-1]

    def finish(self) -> Case:
        d = self.draft
        if not self._made and d.results:
            return d.finish(d.results)
        used = {value for op in d.ops for value in op.inputs}
        computed = [v for v in dict.fromkeys(d.pool) if v.owner and v is not self.last]
        loose = [v for v in computed if v not in used or d.chance(8)]
        results = [*loose, *d.results, self.last]
        live = needed_values(Block((), tuple(d.ops), ()), results)
        return d.finish([*(value for value in self.needed if value not in live), *results])


def random_case(choose: Choose, has_weights: bool = False) -> Case:
    """With ``has_weights``, it starts with a layer that a lower precision is likely to change."""
    d = Draft(choose)
    d.prefer_equal_extents(6)
    chain = Chain(d)
    if has_weights:
        chain.extend(d.pick([layers.linear, layers.linear, layers.linear, layers.image_layers]))
    if d.chance(4):  # A call that fails here must leave any state as it was.
        d.results.append(state.guard(d, chain.last))
    for _ in range(d.below(4) if has_weights else 8):
        chain.extend()
        if not d.chance(72):
            break
    if d.chance(15):
        edges.on_edges(d, d.pick(list(SIGNATURES)))
    return chain.finish()
