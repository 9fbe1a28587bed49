"""Recognising attention: a softmax of scores, which a contraction multiplies by the values."""

from __future__ import annotations

from ircomp.analysis.bodies import as_contraction, is_map
from ircomp.analysis.overwrites import storage
from ircomp.analysis.patterns import Pattern, exp, formula, maximum, reshaped, through, total
from ircomp.ir import AffineMap, Op, Size, Value, index
from ircomp.ops.structured import generic_of
from ircomp.records import record


@formula
def _softmax(scores: Pattern) -> Pattern:
    x = through(["arith.extf"], reshaped(scores))
    e = exp(x - reshaped(maximum(x).named("maxima"))).named("numerators")
    return e / total(e).named("sums")


@record()
class Attention:
    """``(numerators / sums) @ values``. The scores may be any tensor, so the product of queries and
    keys may have been scaled, capped or masked in any way."""

    #: The reduction that finds the maximum of each row, from any initial value.
    maximum: Op
    #: ``exp(scores - maximum)``, which is at most 1. The contraction's LHS map indexes it.
    numerators: Value
    sums: Value
    #: From the contraction's loops to the sums. It uses no loop of K.
    sums_map: AffineMap


def _source(value: Value) -> Value:
    """What it is before any reshapes and unary ops, which leave the elements in their order."""
    value = storage(value)
    if (op := value.owner) and is_map(op) and len(op.operands) == 2:
        given, result = generic_of(op).maps
        if given == result:
            return _source(op.operands[0])
    return value


def _rows(op: Op, whole: int, per_row: int) -> list[tuple[Size, Size]] | None:
    """How ``op`` pairs the elements of two operands, whatever their shapes: the extent of each run
    of axes of operand ``whole``, and its stride in operand ``per_row``, which is 0 along a row."""
    kind, shapes = generic_of(op), [operand.shape for operand in op.operands]
    if not all(kind.maps[number].covers(shapes[number]) for number in (whole, per_row)):
        return None
    extents = kind.extents(shapes)
    loops = [loop for loop in kind.maps[per_row].positions if loop is not None]
    strides = {x: index.product(extents[y] for y in loops[n + 1 :]) for n, x in enumerate(loops)}
    runs: list[tuple[Size, Size]] = []
    for loop in kind.maps[whole].positions:
        if loop is None or extents[loop] == 1:
            continue
        extent, stride = extents[loop], strides.get(loop, 0)
        if runs and runs[-1][1] == extent * stride:
            extent *= runs.pop()[0]
        runs.append((extent, stride))
    return runs


def _have_same_rows(largest: Op, summed: Op) -> bool:
    """Whether each sum is of the scores of one maximum, which is the one taken from them."""
    subtract = _source(summed.operands[0]).owner
    if not subtract or not is_map(subtract):
        return False
    if [len(op.operands) for op in (largest, subtract, summed)] != [2, 3, 2]:
        return False
    scores, maxima = (0, 1) if storage(subtract.operands[1]) is largest.result else (1, 0)
    pairs = [
        (_rows(largest, 0, 1), _rows(subtract, scores, maxima)),
        (_rows(summed, 0, 1), _rows(subtract, 2, maxima)),
    ]
    return (
        storage(subtract.operands[maxima]) is largest.result
        and _source(subtract.operands[scores]) is _source(largest.operands[0])
        and all(one is not None and one == other for one, other in pairs)
    )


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
    largest, summed = found["maxima"].owner, sums.owner
    if not largest or not summed or not _have_same_rows(largest, summed):
        return None
    return Attention(largest, numerators, sums, sums_map)
