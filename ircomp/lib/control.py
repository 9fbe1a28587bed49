"""Loops whose bodies are Python functions of scalars and tensors. Tensors keep their shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ircomp.ir import Size, Value, index
from ircomp.lib.formula import Term
from ircomp.lib.tensor import Tensor
from ircomp.ops import build
from ircomp.ops.control import While

Carried: TypeAlias = Any  # A Term or a Tensor, the same in each round.


def _like(old: Sequence[Carried], values: Sequence[Value]) -> list[Carried]:
    return [
        type(x)(x.b, build.reshape(x.b, value, x.value.shape), x.unsigned)
        for x, value in zip(old, values)
    ]


def _values(carried: Sequence[Carried]) -> list[Value]:
    return [x.value for x in carried]


def repeat(
    count: Size, carried: Sequence[Carried], body: Callable[..., Sequence[Carried]]
) -> list[Carried]:
    """``body`` takes a counter and the carried values, and returns the next ones."""
    if count == 0:  # The body may not even be valid, as when it takes a row of an empty tensor.
        return list(carried)
    b = carried[0].b

    def step(counter: Value, *values: Value) -> list[Value]:
        return _values(body(Term(b, counter), *_like(carried, values)))

    return _like(carried, build.loop(b, count, _values(carried), step))


def repeat_while(
    condition: Callable[..., Term],
    carried: Sequence[Carried],
    body: Callable[..., Sequence[Carried]],
) -> list[Carried]:
    b, types = carried[0].b, [x.value.type for x in carried]
    before = b.block(types, lambda *args: [condition(*_like(carried, args)).value, *args])
    after = b.block(types, lambda *args: _values(body(*_like(carried, args))))
    return _like(carried, b.add(While(), _values(carried), [before, after]))


def unless_empty(count: Size, x: Tensor) -> Size:
    """For a loop that has nothing to do if ``x`` is empty, however long its other axes are."""
    return count * index.minimum(index.product(x.shape), 1)
