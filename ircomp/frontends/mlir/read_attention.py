"""Attention, as two contractions with a softmax between them whose division comes last."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ircomp.frontends.mlir.clauses import Clauses, lowers
from ircomp.frontends.mlir.reader import Reader, reads
from ircomp.ir import I1, AffineMap, ScalarType, Value
from ircomp.lib.formula import Term, applied, compute, multiply_add
from ircomp.lib.normalization import exponentials, row_sums, wide_float
from ircomp.ops import build
from ircomp.ops.builder import require
from ircomp.ops.structured import Generic, LoopIndex


def _over(loops: Sequence[int], *maps: AffineMap) -> list[AffineMap]:
    """The maps for an op that has only ``loops``, in that order."""
    require(all(set(map.used) <= set(loops) for map in maps), "these are not attention's maps")
    return [map.after(AffineMap.select(map.dims, loops).inverse()) for map in maps]


def _maps(c: Clauses) -> tuple[AffineMap, ...]:
    """A map for each operand. Older text has none for the scale, or none at all."""
    if "indexing_maps" not in c.fields:
        value = (0, 4, 3) if c.flag("transpose_v") else (0, 3, 4)
        picks = [(0, 1, 2), (0, 3, 2), value, (0, 1, 4)]
        c.fields["indexing_maps"] = [AffineMap.select(5, dims) for dims in picks]
    given = c.get("indexing_maps", [AffineMap])
    if len(c.ins) > 3 and len(given) == len(c.ins) + len(c.outs) - 1:
        c.fields["indexing_maps"] = [*given[:3], AffineMap(given[0].dims, ()), *given[3:]]
    maps = c.maps(len(c.ins) + len(c.outs))
    for map, operand in zip(maps, (*c.ins, *c.outs)):
        require(len(map.results) == len(operand.shape), f"{operand.type} does not fit its map")
    require(None not in maps[len(c.ins)].positions, "the result's map must only pick dims")
    return maps


class _Attention:
    """The scores have the result's loops that the query or the key uses, then the keys' loops."""

    def __init__(self, c: Clauses, wide: ScalarType) -> None:
        self.c, self.b, self.wide = c, c.b, wide
        self.maps = _maps(c)
        # IREE computes in powers of two unless told otherwise, and its region can see that.
        base_two = c.get("decomposition_config", dict, {}).get("use_exp2") is not False
        self.exp = "math.exp2" if base_two else "math.exp"
        self.unit = math.log2(math.e) if base_two else 1.0
        query, key, value = self.maps[:3]
        self.result = self.maps[len(c.ins)]
        self.outer = [loop for loop in self.result.positions if loop is not None]
        self.keys = [loop for loop in key.used if loop in value.used and loop not in self.outer]
        scoring = {loop for map in (query, key, *self.maps[4 : len(c.ins)]) for loop in map.used}
        self.queries = [loop for loop in self.outer if loop in scoring]
        self.depth = [loop for loop in sorted(scoring) if loop not in self.outer + self.keys]
        self.rows = AffineMap.select(query.dims, self.queries)
        self.scores = AffineMap.select(query.dims, self.queries + self.keys)
        shapes = [operand.shape for operand in (*c.ins, *c.outs)]
        self.extents = Generic(self.maps, (False,) * query.dims, len(c.ins)).extents(shapes)

    def full(self, map: AffineMap, number: float) -> Value:
        return build.full(self.b, map(self.extents), self.wide, number)

    def masked_scores(self, factor: float = 1) -> Value:
        c = self.c
        b = self.b
        wide = self.wide
        loops = self.queries + self.keys
        maps = _over(loops + self.depth, *self.maps[:2], self.scores)
        products = compute(b, c.ins[:2], self.full(self.scores, 0), maps, multiply_add())
        c.r.scope.notes["attention loops"] = loops
        modify = c.body() if c.region_at is not None else None
        del c.r.scope.notes["attention loops"]

        def formula(score: Term, *rest: Term) -> Term:
            for scale in rest[:-1][:1]:
                score *= scale.to(wide)
            if modify:
                require(len(modify.args) == len(modify.results) == 1, "its region maps a score")
                if modify.results != modify.args:
                    given = (score * self.unit).to(modify.args[0].element)
                    score = applied(modify, given)[0].to(wide) / self.unit
            for mask in rest[1:-1]:
                is_bias = mask.type.kind == "float"
                score += mask.to(wide) if is_bias else mask.to(I1).select(score.like(0), -math.inf)
            return score if factor == 1 else score * factor

        maps = _over(loops, self.scores, *self.maps[3 : len(c.ins)], self.scores)
        out = build.empty(b, products.shape, wide)
        return compute(b, [products, *c.ins[3:]], out, maps, formula)

    def weighted_values(self, weights: Value, total: Value) -> Value:
        maps = _over(self.outer + self.keys, self.scores, self.maps[2], self.result)
        return compute(self.b, [weights, self.c.ins[2]], total, maps, multiply_add())


@lowers("iree_linalg_ext.attention")
def _attention(c: Clauses) -> Value:
    """As in IREE, a mask is added to the scores, so a row that it hides whole gives NaN."""
    c.takes(range(3, 6))
    a = _Attention(c, wide_float(c.outs[0].element))
    (rows,) = _over(a.queries + a.keys, a.rows)
    lowest = a.full(a.rows, float(np.finfo(a.wide.dtype).min))
    _, weights = exponentials(c.b, a.masked_scores(), rows, lowest)
    total = row_sums(c.b, weights, rows, a.full(a.rows, 0))
    values = a.weighted_values(weights, a.full(a.result, 0))
    maps = _over(a.outer, a.result, a.rows, a.result)
    return compute(c.b, [values, total], c.outs[0], maps, lambda x, s, out: (x / s).to(out.type))


@lowers("iree_linalg_ext.online_attention")
def _online_attention(c: Clauses) -> list[Value]:
    """One step of attention without the division. The maximum is in units of log2."""
    c.takes(range(4, 6), 3)
    b, (values, old_peak, total) = c.b, c.outs
    a = _Attention(c, wide_float(old_peak.element))
    peak_rows, total_rows = _over(a.queries + a.keys, *a.maps[-2:])
    peak, weights = exponentials(b, a.masked_scores(a.unit), peak_rows, old_peak, a.exp)

    def rescale(old: Term, new: Term, x: Term) -> Term:
        return x * (old - new).op(a.exp).to(x.type)

    def rescaled(earlier: Value, map: AffineMap) -> Value:
        maps = _over(map.used, a.maps[-2], a.maps[-2], map)
        return compute(b, [old_peak, peak], earlier, maps, rescale)

    total = row_sums(b, weights, total_rows, rescaled(total, a.maps[-1]))
    return [a.weighted_values(weights, rescaled(values, a.result)), peak, total]


@reads("iree_linalg_ext.index")
def _index(r: Reader) -> Value:
    loop = r.integer()
    loops = r.scope.notes.get("attention loops", [])
    r.expect(":", "index")
    require(loop in loops, "this is not a loop of an attention op's scores")
    return r.b.value(LoopIndex(loops.index(loop)))
