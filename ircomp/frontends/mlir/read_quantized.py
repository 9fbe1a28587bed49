"""Affine quantization and its inverse."""

from __future__ import annotations

from ircomp.frontends.mlir.clauses import Clauses, lowers
from ircomp.frontends.mlir.read_linalg import accumulator_type
from ircomp.ir import I16, I32, I64, Value
from ircomp.lib.formula import Term, compute
from ircomp.ops.builder import require


@lowers("iree_linalg_ext.quantize_affine")
def _quantize(c: Clauses) -> Value:
    c.takes(range(2, 4))
    low, high = c.get("quant_min", int), c.get("quant_max", int)
    wide = accumulator_type(max((value.element for value in c.ins[:2]), key=lambda t: t.bits))

    def formula(x: Term, scale: Term, *rest: Term) -> Term:
        level = (x.to(wide) / scale.to(wide)).op("math.roundeven")
        for zero in rest[:-1]:
            level += zero.to(wide, "zp_unsigned" in c.fields)
        level = level.op("arith.maxnumf", low).op("arith.minnumf", high)
        return level.to(rest[-1].type, "storage_unsigned" in c.fields)

    return compute(c.b, c.ins, c.outs[0], c.maps(len(c.ins) + 1), formula)


@lowers("iree_linalg_ext.dequantize_affine")
def _dequantize(c: Clauses) -> Value:
    c.takes(range(2, 4))
    stored = c.ins[0].element
    require(stored.kind == "int", f"expected integers, found {stored}")
    exact = I16 if stored.bits <= 8 else I32 if stored.bits <= 16 else I64
    wide = accumulator_type(max(c.ins[1].element, c.outs[0].element, key=lambda t: t.bits))

    def formula(x: Term, scale: Term, *rest: Term) -> Term:
        level = x.to(exact, "input_unsigned" in c.fields)
        for zero in rest[:-1]:
            level -= zero.to(exact, "zp_unsigned" in c.fields)
        return (level.to(wide) * scale.to(wide)).to(rest[-1].type)

    return compute(c.b, c.ins, c.outs[0], c.maps(len(c.ins) + 1), formula)
