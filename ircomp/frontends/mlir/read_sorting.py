"""Sorting, top-k and arg-compare: the ops whose region says which of two elements goes first."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp import lib
from ircomp.analysis.bodies import needed_values
from ircomp.frontends.mlir.clauses import Clauses, lowers
from ircomp.ir import I1, I64, AffineMap, Block, Value
from ircomp.lib.formula import Term, applied, loop_index, on_terms, tabulate
from ircomp.lib.sorting import Order
from ircomp.ops import build
from ircomp.ops.builder import require, tensor_of
from ircomp.ops.movement import Concat


def _order(region: Block, by_last: bool) -> Order:
    """Where the region cannot tell two elements apart, one with a NaN goes last. Then the last
    tensor decides, if asked to."""
    used = needed_values(region, region.results)
    floats = (n for n, arg in enumerate(region.args) if arg in used and arg.element.kind == "float")
    keys = {n // 2 for n in floats}

    def says(a: Sequence[Term], b: Sequence[Term]) -> Term:
        return applied(region, *[x for pair in zip(a, b) for x in pair][: len(region.args)])[0]

    def precedes(a: Sequence[Term], b: Sequence[Term]) -> Term:
        mine, theirs = says(a, b), says(b, a)
        ahead = a[-1] < b[-1] if by_last else mine.like(False)
        for key in sorted(keys, reverse=True):
            ahead = a[key].is_nan().equals(b[key].is_nan()).select(ahead, b[key].is_nan())
        return mine.equals(theirs).select(ahead, mine)

    return precedes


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
    return [x.value for x in lib.sort(c.tensors(tensors), axis, _order(region, by_last=False))]


@lowers("iree_linalg_ext.topk", "iree_linalg_ext.topk_v2")
def _top(c: Clauses) -> Sequence[Value]:
    """The initial results compete too in the first version, and are ignored in the second."""
    is_first = c.name.endswith("topk")
    c.takes(range(1, 3), 2 if is_first else range(1, 3))
    _same_ranks([*c.ins, *c.outs])
    b = c.b
    values = c.ins[0]
    axis = c.axis(c.ins[0])
    region = c.body([values.element] * 2, [I1])
    to = c.outs[-1].element if c.outs[1:] else I64
    indices = c.ins[1:] or [tabulate(b, values.shape, to, lambda *at: at[axis].to(to))]
    require(indices[0].element.kind == "int", "the indices must be integers")
    tensors = [values, indices[0]]
    if is_first:
        tensors = [b.value(Concat(axis), out, tensor) for out, tensor in zip(c.outs, tensors)]
    best = lib.top_k(c.tensors(tensors), axis, c.outs[0].shape[axis], _order(region, by_last=True))
    return [x.value for x in best[: len(c.outs)]]


@lowers("iree_linalg_ext.arg_compare")
def _arg_compare(c: Clauses) -> Sequence[Value]:
    c.takes(range(1, 3), 2)
    b = c.b
    rank = len(c.ins[0].shape)
    axis = c.axis(c.ins[0])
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
