"""Sorting, top-k and arg-compare: the ops whose region says which of two elements goes first."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ircomp.frontends.mlir.clauses import Clauses, lowers
from ircomp.ir import I1, I32, I64, INDEX, AffineMap, Block, ScalarType, Value
from ircomp.lib.formula import (
    Term,
    applied,
    element_at,
    loop_index,
    on_terms,
    size_term,
    tabulate,
)
from ircomp.ops import build
from ircomp.ops.builder import Builder, require, tensor_of
from ircomp.ops.movement import Concat

Order = Callable[[Sequence[Term], Sequence[Term]], Term]


def _by_region(region: Block) -> Order:
    return lambda a, b: applied(
        region, *[x for pair in zip(a, b) for x in pair][: len(region.args)]
    )[0]


def _positions(b: Builder, like: Value, axis: int, to: ScalarType | None = None) -> Value:
    length = like.shape[axis]
    element = to or (I32 if isinstance(length, int) and length < 2**31 else I64)
    return tabulate(b, like.shape, element, lambda *at: at[axis].to(element))


def sort(b: Builder, tensors: Sequence[Value], axis: int, precedes: Order) -> Sequence[Value]:
    """Sort the tensors together. Where ``precedes`` does not decide, the last tensor ascends.

    This is a bitonic network in which every comparison points the same way, so the missing
    elements of a length that is not a power of two can be left out.
    """
    rank, length = len(tensors[0].shape), size_term(b, tensors[0].shape[axis])

    def exchange(current: Sequence[Value], pattern: Term) -> Sequence[Value]:
        def formula(*elements: Term) -> list[Term]:
            own, at = elements[: len(current)], [loop_index(b, loop) for loop in range(rank)]
            here, partner = at[axis], at[axis] ^ pattern
            at[axis], is_first = partner, here < partner
            other = [element_at(b, tensor, at) for tensor in current]
            mine, theirs = precedes(own, other), precedes(other, own)
            tied = mine.equals(theirs)
            ahead, behind = (
                tied.select(own[-1] < other[-1], mine),
                tied.select(other[-1] < own[-1], theirs),
            )
            swaps = is_first.select(behind, ahead) & (partner < length)
            return [swaps.select(y, x) for x, y in zip(own, other)]

        outs = [build.empty(b, tensor.shape, tensor.element) for tensor in current]
        maps = [AffineMap.identity(rank)] * (2 * len(current))
        return build.generic(b, current, outs, maps, on_terms(b, formula))

    def merge(counter: Value, *runs: Value) -> Sequence[Value]:
        level = Term(b, counter)

        def step(number: Value, *current: Value) -> Sequence[Value]:
            distance = level.like(1).op("arith.shli", level - Term(b, number))
            return exchange(current, Term(b, number).equals(0).select(distance * 2 - 1, distance))

        return build.loop(b, counter.size + 1, runs, step)

    levels = length.like(64) - (length.max(1) - 1).to(I64).op("math.ctlz").to(INDEX)
    return build.loop(b, levels.value.size, tensors, merge)


def _same_ranks(tensors: Sequence[Value]) -> None:
    require(len({len(tensor_of(value).shape) for value in tensors}) == 1, "the ranks must be equal")


@lowers("iree_linalg_ext.sort")
def _sort(c: Clauses) -> Sequence[Value]:
    """Older text has no ``ins``, and sorts its ``outs``."""
    tensors = c.ins or c.outs
    require(c.outs and len(tensors) == len(c.outs), "expected one result for each operand")
    _same_ranks(tensors)
    c.fields.setdefault("dimension", 0)
    axis = c.axis(tensors[0])
    region = c.body([value.element for value in tensors for _ in range(2)], [I1])
    return sort(c.b, [*tensors, _positions(c.b, tensors[0], axis)], axis, _by_region(region))[:-1]


@lowers("iree_linalg_ext.topk", "iree_linalg_ext.topk_v2")
def _top(c: Clauses) -> Sequence[Value]:
    """The initial results compete too in the first version, and are ignored in the second."""
    is_first = c.name.endswith("topk")
    c.takes(range(1, 3), range(1 + is_first, 3))
    _same_ranks([*c.ins, *c.outs])
    b, values, axis = c.b, c.ins[0], c.axis(c.ins[0])
    region = c.body([values.element] * 2, [I1])
    indices = c.ins[1:] or [_positions(b, values, axis, *(out.element for out in c.outs[1:]))]
    require(indices[0].element.kind == "int", "the indices must be integers")
    tensors = [values, indices[0]]
    if is_first:
        tensors = [b.value(Concat(axis), out, tensor) for out, tensor in zip(c.outs, tensors)]
    ordered = sort(b, tensors, axis, _by_region(region))
    origin = [0] * len(values.shape)
    return [build.extract_slice(b, x, origin, out.shape) for x, out in zip(ordered, c.outs)]


@lowers("iree_linalg_ext.arg_compare")
def _arg_compare(c: Clauses) -> Sequence[Value]:
    c.takes(range(1, 3), 2)
    b, rank, axis = c.b, len(c.ins[0].shape), c.axis(c.ins[0])
    region = c.body([c.ins[0].element] * 2, [I1])
    base = c.get("index_base", [Value], ())

    def formula(x: Term, *rest: Term) -> list[Term]:
        *given, best, where = rest
        position = given[0] if given else loop_index(b, axis)
        for offset in base:
            position += Term(b, offset)
        (wins,) = applied(region, x, best)
        return [wins.select(x, best), wins.select(position.to(where.type), where)]

    kept = AffineMap.select(rank, (loop for loop in range(rank) if loop != axis))
    maps = [AffineMap.identity(rank)] * len(c.ins) + [kept] * 2
    return build.generic(b, c.ins, c.outs, maps, on_terms(b, formula))
