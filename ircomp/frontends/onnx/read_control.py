"""Branches, loops, sequences and optionals. A sequence's length must be known when compiling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from ircomp import lib
from ircomp.frontends.onnx.read_windows import Ints
from ircomp.frontends.onnx.readers import (
    READERS,
    Item,
    Node,
    Subgraph,
    is_given,
    known,
    reads,
    scalar,
    size,
    sizes,
)
from ircomp.frontends.onnx.survey import MAX_NODES
from ircomp.ir import I1, I64, Size, index
from ircomp.lib.dynamic_control import either, stacking_loop
from ircomp.lib.formula import Term
from ircomp.lib.tensor import Tensor
from ircomp.ops import build
from ircomp.ops.builder import require
from ircomp.ops.scalar import constant_of


def _tensors(items: Sequence[Item]) -> list[Tensor]:
    found = [x for x in items if isinstance(x, Tensor)]
    require(all(type(x) is Tensor for x in found), "branches and loops cannot give strings or maps")
    require(len(found) == len(items), "a sequence or an optional must not depend on the run")
    return found


def _as_tensor(term: Term, declared_rank: int) -> Tensor:
    return lib.from_scalars([term], [1] if declared_rank else [], term.type)


@reads("If")
def branch(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Item, ...]:
    test = scalar(condition)
    if (taken := constant_of(test.value)) is not None:
        return tuple((then_branch if taken else else_branch).read())
    return tuple(
        either(test, lambda: _tensors(then_branch.read()), lambda: _tensors(else_branch.read()))
    )


@reads("Loop")
def loop(
    limit: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Item,
    node: Node,
    body: Subgraph,
) -> tuple[Item, ...]:
    b, count = node.b, size(limit) if is_given(limit) else None
    always = Term(b, build.constant(b, I1, 1))
    require(len(body.ranks) == 2 + len(initial), f"expected a body with {2 + len(initial)} inputs")

    def one_round(counter: Term, *carried: Item) -> list[Item]:
        """The body may declare its counter and its condition as lists of one."""
        given = (_as_tensor(counter.cast(I64), body.ranks[0]), _as_tensor(always, body.ranks[1]))
        results = body.read(*given, *carried)
        require(len(results) > len(carried), "its body has too few outputs")
        return results

    starts = scalar(condition) if condition else always
    if not all(isinstance(x, Tensor) for x in initial):
        return _unrolled(count, starts, initial, one_round)

    def step(counter: Term, *carried: Tensor) -> tuple[Term, list[Tensor]]:
        goes_on, *results = _tensors(one_round(counter, *carried))
        return scalar(goes_on), results

    return tuple(stacking_loop(count, starts, _tensors(initial), step))


def _unrolled(
    count: Size | None,
    condition: Term,
    carried: Sequence[Item],
    one_round: Callable[..., list[Any]],
) -> tuple[Item, ...]:
    b, rounds, unknown = (
        condition.b,
        list[Sequence[Any]](),
        "a loop over sequences must have a known count",
    )
    while count != len(rounds):
        goes_on = constant_of(condition.value)
        require(goes_on is not None and isinstance(count, int | None), unknown)
        if not goes_on:
            break
        next_condition, *results = one_round(lib.size_term(b, len(rounds)), *carried)
        condition = scalar(*_tensors([next_condition]))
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
        states, scanned = given[:-num_scan_inputs], list(given[-num_scan_inputs:])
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
        return always, _tensors(body(*carried, *rows))

    return stacking_loop(count, always, states, step)


def _position(given: Tensor, length: int, room: int) -> int:
    (position,) = known([size(given)], "position")
    require(-length <= position < room, f"a sequence of {length} has no position {position}")
    return position + length if position < 0 else position


@reads("SequenceAt")
def sequence_at(items: list[Tensor], position: Tensor) -> Tensor:
    if isinstance(size(position), int):
        return items[_position(position, len(items), len(items))]
    return lib.take(lib.stack(items), position.reshape([]), 0)


@reads("SequenceInsert")
def sequence_insert(items: list[Tensor], x: Tensor, position: Tensor | None = None) -> list[Tensor]:
    place = _position(position, len(items), len(items) + 1) if position else len(items)
    return [*items[:place], x, *items[place:]]


@reads("SequenceErase")
def sequence_erase(items: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    place = _position(position, len(items), len(items)) if position else len(items) - 1
    return [*items[:place], *items[place + 1 :]]


@reads("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int, keepdims: int
) -> list[Tensor]:
    if split and split.rank:
        return lib.split(x, axis, sizes(split))
    extent, each = x.shape[x.axis(axis)], size(split) if split else 1
    require(not index.at_most(each, 0), "the size of a part must be positive")
    (count,) = known([index.ceildiv(extent, each)], "number of parts")
    require(count <= MAX_NODES, f"a sequence may have at most {MAX_NODES} parts")
    parts = [x.slice(axis, n * each, index.minimum(each, extent - n * each)) for n in range(count)]
    return parts if split or keepdims else [part.reshape(x.without(axis)) for part in parts]


@reads("ConcatFromSequence")
def concat_from_sequence(items: list[Tensor], *, axis: int, new_axis: int) -> Tensor:
    return (lib.stack if new_axis else lib.concatenate)(items, axis)


@reads("OptionalHasElement")
def optional_has_element(x: Item = None, *, node: Node) -> Tensor:
    return lib.constant(node.b, np.array(x is not None), I1)


READERS["SequenceEmpty"] = lambda *, dtype=0: []
READERS["SequenceConstruct"] = lambda *items: list(items)
READERS["SequenceLength"] = lambda items, *, node: lib.constant(node.b, np.array(len(items)), I64)
READERS["Optional"] = READERS["Identity"] = lambda x=None, *, type=None: x
READERS["OptionalGetElement"] = lambda x: x
