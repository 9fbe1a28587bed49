"""Recognising attention: a softmax of scores, which a contraction multiplies by the values."""

from __future__ import annotations

from ircomp.analysis.bodies import as_contraction, is_map
from ircomp.analysis.patterns import Pattern, exp, formula, maximum, reshaped, through, total
from ircomp.ir import AffineMap, Op, Value
from ircomp.ops.structured import generic_of
from ircomp.records import record


@formula
def _softmax(scores: Pattern) -> Pattern:
    x = through(["arith.extf"], reshaped(scores))
    e = exp(x - reshaped(maximum(x))).named("numerators")
    return e / total(e).named("sums")


@record()
class Attention:
    """``(numerators / sums) @ values``. The scores may be any tensor, so the product of queries and
    keys may have been scaled, capped or masked in any way."""

    #: ``exp(scores - maximum)``, which is at most 1. The contraction's LHS map indexes it.
    numerators: Value
    sums: Value
    #: From the contraction's loops to the sums. It uses no loop of K.
    sums_map: AffineMap


def as_attention(op: Op) -> Attention | None:
    """If ``op`` is a contraction whose LHS is a softmax along K."""
    contraction = as_contraction(op)
    if not contraction or not (found := _softmax.match(op.operands[0])):
        return None
    divide = op.operands[0].owner
    if not divide or not is_map(divide) or len(divide.operands) != 3:
        return None
    *input_maps, result_map = generic_of(divide).maps
    map_of = dict(zip(divide.operands, input_maps))
    numerators, sums = found["numerators"], found["sums"]
    if map_of[numerators] != result_map or not map_of[sums].is_projection:
        return None
    sums_map = map_of[sums].after(result_map.inverse()).after(generic_of(op).maps[0])
    if not set(sums_map.used).isdisjoint(contraction.roles.k):
        return None
    return Attention(numerators, sums, sums_map)
