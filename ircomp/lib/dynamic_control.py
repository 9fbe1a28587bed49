"""Branches and loops of models, in which tensors may change their shapes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

from ircomp.errors import FIX_DIMS
from ircomp.ir import DYNAMIC, I1, INDEX, Block, Size, Symbol, TensorType, Type, Value, index
from ircomp.ir.limits import MAX_ELEMENTS
from ircomp.lib.folding import as_extent
from ircomp.lib.formula import Term, size_term
from ircomp.lib.movement import pad_axis
from ircomp.lib.tensor import Tensor
from ircomp.ops import build
from ircomp.ops.builder import Builder, require
from ircomp.ops.control import If, While
from ircomp.ops.scalar import constant_of

#: From a counter and the carried tensors to whether to go on, the next tensors, and items to stack.
Step: TypeAlias = Callable[..., tuple[Term, list[Tensor]]]

#: How many items there is room for at first, where their number is not known.
_FIRST_ROOM = 16


def _pinned(b: Builder, value: Value, shape: Sequence[Size | None]) -> Value:
    """``value`` with those of its extents that are known from outside its op."""
    return build.reshape(b, value, [own if n is None else n for own, n in zip(value.shape, shape)])


def _outer_shape(x: Tensor, block: Block) -> list[Size | None]:
    """The extents that do not depend on what happens in ``block``."""
    local = {*block.args, *(result for op in block.walk() for result in op.results)}

    def is_outer(extent: Size) -> bool:
        return not any(isinstance(s, Symbol) and s.source in local for s in index.leaves(extent))

    return [extent if is_outer(extent) else None for extent in x.shape]


def either(test: Term, *branches: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
    """What the first branch gives if ``test`` holds, or else what the second gives."""
    b, found = test.b, list[Sequence[Tensor]]()

    def body(branch: Callable[[], Sequence[Tensor]]) -> list[Value]:
        found.append(branch())
        return [x.value for x in found[-1]]

    blocks = [b.block([], partial(body, branch)) for branch in branches]
    require(
        [x.rank for x in found[0]] == [x.rank for x in found[1]],
        f"the branches give different ranks: fix the dims that choose between them {FIX_DIMS}",
    )
    results = []
    for value, x, y in zip(b.add(If(), [test.value], blocks), *found):
        shape = [n if n == other else None for n, other in zip(_outer_shape(x, blocks[0]), y.shape)]
        results.append(x.like(_pinned(b, value, shape)))
    return results


class _Body:
    """A loop's body, built once with as many extents pinned as stay the same in each round."""

    def __init__(self, b: Builder, initial: Sequence[Tensor], step: Step) -> None:
        self.b, self.initial, self.step = b, initial, step
        self.shapes: list[list[Size | None]] = [list(x.shape) for x in initial]
        while True:
            self.block: Block = b.block([INDEX, *self.types()], self._build)
            ranks = [x.rank for x in self.results[: len(initial)]]
            require(ranks == [x.rank for x in initial], "a carried tensor must keep its rank")
            kept = [
                [n if n == new else None for n, new in zip(shape, x.shape)]
                for shape, x in zip(self.shapes, self.results)
            ]
            if kept == self.shapes:
                break
            self.shapes = kept

    def types(self) -> list[TensorType]:
        shapes = ([DYNAMIC if n is None else n for n in shape] for shape in self.shapes)
        return [x.value.tensor.resized(shape) for x, shape in zip(self.initial, shapes)]

    def carried(self, values: Sequence[Value]) -> list[Tensor]:
        found = zip(self.initial, values, self.shapes)
        return [x.like(_pinned(self.b, value, shape)) for x, value, shape in found]

    def _build(self, counter: Value, *values: Value) -> list[Value]:
        goes_on, self.results = self.step(Term(self.b, counter), *self.carried(values))
        return [goes_on.value, *(x.value for x in self.results)]

    def item_shapes(self, runs: Term) -> list[list[Size]]:
        """Those that only the body can tell are found by running it once."""
        b, count = self.b, len(self.initial)
        shapes = [_outer_shape(x, self.block) for x in self.results[count:]]

        def measure() -> list[Value]:
            first = [build.index_value(b, 0), *(x.value for x in self.initial)]
            items = b.inline(self.block, first)[1 + count :]
            return [build.index_value(b, n) for item in items for n in item.shape]

        extents: Iterator[Size] = itertools.repeat(0)
        if any(None in shape for shape in shapes):
            zeros = b.block([], lambda: [build.index_value(b, 0)] * sum(map(len, shapes)))
            found = b.add(If(), [runs.value], [b.block([], measure), zeros])
            extents = (as_extent(b, value.size) for value in found)
        return [[m if n is None else n for n, m in zip(shape, extents)] for shape in shapes]


def _while(
    b: Builder, types: Sequence[Type], state: Sequence[Value], end: Term, body: build.Body
) -> list[Value]:
    """``state`` starts with a counter, which stays below ``end``, and with whether to go on."""

    def test(*args: Value) -> list[Value]:
        return [(Term(b, args[1]) & (Term(b, args[0]) < end)).value, *args]

    return list(b.add(While(), state, [b.block(types, test), b.block(types, body)]))


def stacking_loop(
    limit: Size | None, starts: Term, initial: Sequence[Tensor], step: Step
) -> list[Tensor]:
    """The last carried tensors, then the items of all rounds, stacked. There are at most ``limit``
    rounds."""
    b, count = starts.b, len(initial)
    body = _Body(b, initial, step)
    is_counted = limit is not None and all(
        constant_of(v) for v in (starts.value, body.block.results[0])
    )
    rounds = MAX_ELEMENTS if limit is None else as_extent(b, index.maximum(limit, 0))
    end, items = size_term(b, rounds), body.results[count:]
    shapes = body.item_shapes(starts & (end > 0))
    room = rounds if is_counted else 0
    types: list[Type] = [INDEX, I1, *body.types()]
    types += [
        x.value.tensor.resized([room if is_counted else DYNAMIC, *s]) for x, s in zip(items, shapes)
    ]

    def stacks(state: Sequence[Value]) -> list[Tensor]:
        first = room if is_counted else None
        return [
            x.like(_pinned(b, v, [first, *s])) for x, v, s in zip(items, state[2 + count :], shapes)
        ]

    def one_round(*state: Value) -> list[Value]:
        goes_on, *results = b.inline(body.block, [state[0], *state[2 : 2 + count]])
        longer = [
            stack.with_window(
                [state[0].size, *[0] * len(shape)], stack.like(item).reshape([1, *shape])
            )
            for stack, item, shape in zip(stacks(state), results[count:], shapes)
        ]
        tensors = [*body.carried(results), *longer]
        return [(Term(b, state[0]) + 1).value, goes_on, *(x.value for x in tensors)]

    def with_more_room(*state: Value) -> list[Value]:
        old = stacks(state)
        larger = [pad_axis(x, 0, 0, x.shape[0] + _FIRST_ROOM).value for x in old]
        until = end.min(size_term(b, larger[0].shape[0]))
        return _while(b, types, [*state[: 2 + count], *larger], until, one_round)

    empty = [x.zeros([room, *shape]) for x, shape in zip(items, shapes)]
    state = [build.index_value(b, 0), starts.value, *(x.value for x in (*initial, *empty))]
    if rounds != 0:
        has_room = is_counted or not items
        state = _while(b, types, state, end, one_round if has_room else with_more_room)
    done = rounds if is_counted else as_extent(b, state[0].size)
    return [*body.carried(state[2:]), *(x.slice(0, 0, done) for x in stacks(state))]
