"""Branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import repeat
from typing import Any

from ircomp import lib
from ircomp.frontends.onnx.carriers import Carrier, holds_sequences, only_tensors
from ircomp.frontends.onnx.read_windows import Ints
from ircomp.frontends.onnx.readers import (
    Item,
    Node,
    Subgraph,
    is_given,
    reads,
    scalar,
    size,
)
from ircomp.ir import I1, I64, INDEX, Size, Value, index
from ircomp.lib.dynamic_control import either, stacking_loop
from ircomp.lib.formula import Term
from ircomp.lib.tensor import Tensor
from ircomp.ops import build
from ircomp.ops.builder import Builder, require
from ircomp.ops.scalar import constant_of

_MOST_UNROLLED = 64


class _GivesSequences(Exception):
    pass


def _tried(b: Builder, read: Callable[[Term], Sequence[Item]]) -> list[Item]:
    """What ``read`` gives for any counter. Only the types are of use: its ops are dropped."""
    found: list[Item] = []

    def body(counter: Value) -> list[Value]:
        found.extend(read(Term(b, counter)))
        return []

    b.block([INDEX], body)
    return found


def _as_tensor(term: Term, declared_rank: int) -> Tensor:
    return lib.from_scalars([term], [1] if declared_rank else [], term.type)


@reads("If")
def branch(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Item, ...]:
    test = scalar(condition)
    if (taken := constant_of(test.value)) is not None:
        return tuple((then_branch if taken else else_branch).read())
    b = test.b
    branches = (then_branch.read, else_branch.read)

    def plain(read: Callable[[], list[Item]]) -> list[Tensor]:
        if holds_sequences(results := read()):
            raise _GivesSequences
        return only_tensors(results)

    with suppress(_GivesSequences):
        return tuple(either(test, *(partial(plain, read) for read in branches)))
    first, second = branches
    carrier = Carrier(_tried(b, lambda _: first()), _tried(b, lambda _: second()))
    found = either(test, lambda: carrier.tensors(first()), lambda: carrier.tensors(second()))
    return tuple(carrier.items(found))


@reads("Loop")
def loop(
    limit: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Item,
    node: Node,
    body: Subgraph,
) -> tuple[Item, ...]:
    b = node.b
    count = size(limit) if is_given(limit) else None
    always = Term(b, build.constant(b, I1, 1))
    require(len(body.ranks) == 2 + len(initial), f"expected a body with {2 + len(initial)} inputs")

    def one_round(counter: Term, *carried: Item) -> list[Item]:
        """The body may declare its counter and its condition as lists of one."""
        given = (_as_tensor(counter.cast(I64), body.ranks[0]), _as_tensor(always, body.ranks[1]))
        results = body.read(*given, *carried)
        require(len(results) > len(carried), "its body has too few outputs")
        return results

    starts = scalar(condition) if condition else always
    carrier = Carrier(initial)
    if not all(isinstance(x, Tensor) for x in initial):
        unrolled = _unrolled(count, starts, initial, one_round)
        # Without a round, nothing tells the types of the stacked results.
        if unrolled is not None and len(unrolled) >= len(node.outputs):
            return unrolled
        carrier = Carrier(initial, _tried(b, lambda counter: one_round(counter, *initial))[1:])

    def step(counter: Term, *carried: Tensor) -> tuple[Term, list[Tensor]]:
        goes_on, *results = one_round(counter, *carrier.items(carried, in_loop=True))
        return scalar(*only_tensors([goes_on])), carrier.tensors(results)

    return tuple(carrier.items(stacking_loop(count, starts, carrier.tensors(initial), step)))


def _unrolled(
    count: Size | None,
    condition: Term,
    carried: Sequence[Item],
    one_round: Callable[..., list[Any]],
) -> tuple[Item, ...] | None:
    """Each sequence stays a list, whose items may differ in rank. None if the rounds are many, or
    if only the run can count them. What was read until then is not used."""
    b, rounds = condition.b, list[Sequence[Any]]()
    while count is None or not index.at_most(count, len(rounds)):
        goes_on = constant_of(condition.value)
        if goes_on is None or not isinstance(count, int | None) or len(rounds) > _MOST_UNROLLED:
            return None
        if not goes_on:
            break
        next_condition, *results = one_round(lib.size_term(b, len(rounds)), *carried)
        condition = scalar(*only_tensors([next_condition]))
        carried = results[: len(carried)]
        rounds.append(results[len(carried) :])
    return *carried, *map(lib.stack, zip(*rounds))


@reads("Scan")
def scan(
    *inputs: Any, node: Node, body: Subgraph, num_scan_inputs: int, directions: Ints = None,
    scan_input_axes: Ints = None, scan_input_directions: Ints = None,
    scan_output_axes: Ints = None, scan_output_directions: Ints = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    def once(*given: Tensor) -> list[Tensor]:
        states = given[:-num_scan_inputs]
        scanned = list(given[-num_scan_inputs:])
        scanned = [x.moveaxis(axis, 0) for x, axis in zip(scanned, scan_input_axes or repeat(0))]
        results = _over_rows(
            states, _flipped(scanned, scan_input_directions or directions), body.read
        )
        stacked = _flipped(results[len(states) :], scan_output_directions)
        axes = scan_output_axes or repeat(0)
        return [*results[: len(states)], *(x.moveaxis(0, axis) for x, axis in zip(stacked, axes))]

    if node.opset > 8:
        return tuple(once(*inputs))
    require(inputs[0] is None, "the lengths of sequences are not supported")
    return tuple(_over_rows([], inputs[1:], once))  # The first version had a batch axis.


def _flipped(tensors: Sequence[Tensor], backwards: Ints) -> list[Tensor]:
    return [lib.flip(x, 0) if way else x for x, way in zip(tensors, backwards or repeat(0))]


def _over_rows(
    states: Sequence[Tensor], scanned: Sequence[Tensor], body: Callable[..., list[Any]]
) -> list[Tensor]:
    require(scanned and all(x.rank for x in scanned), "there is no axis to scan along")
    b, count = scanned[0].b, scanned[0].shape[0]
    always = Term(b, build.constant(b, I1, 1))
    for x in scanned:
        build.assert_equal(b, x.shape[0], count, "the inputs differ in length")

    def step(counter: Term, *carried: Tensor) -> tuple[Term, list[Tensor]]:
        rows = (x.slice(0, lib.size_of(counter), 1).reshape(x.shape[1:]) for x in scanned)
        return always, only_tensors(body(*carried, *rows))

    return stacking_loop(count, always, states, step)
