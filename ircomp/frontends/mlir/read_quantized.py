"""Affine quantization and its inverse."""

from __future__ import annotations

from ircomp.frontends.mlir.clauses import Clauses, lowers
from ircomp.ir import I16, I32, I64, Value
from ircomp.lib.formula import Term, compute
from ircomp.lib.normalization import wide_float
from ircomp.ops.builder import require


@lowers("iree_linalg_ext.quantize_affine")
def _quantize(c: Clauses) -> Value:
    c.takes(range(2, 4))
    c.flag("zp_unsigned")  # It may be stated without a zero point.
    low, high = c.get("quant_min", int), c.get("quant_max", int)
    wide = wide_float(max((value.element for value in c.ins[:2]), key=lambda t: t.bits))

    def formula(x: Term, scale: Term, *rest: Term) -> Term:
        level = (x.to(wide) / scale.to(wide)).op("math.roundeven")
        for zero in rest[:-1]:
            level += zero.to(wide, c.flag("zp_unsigned"))
        level = level.op("arith.maxnumf", low).op("arith.minnumf", high)
        return level.to(rest[-1].type, c.flag("storage_unsigned"))

    return compute(c.b, c.ins, c.outs[0], c.maps(len(c.ins) + 1), formula)


@lowers("iree_linalg_ext.dequantize_affine")
def _dequantize(c: Clauses) -> Value:
    c.takes(range(2, 4))
    c.flag("zp_unsigned")
    c.unread -= {"quant_min", "quant_max"}  # They only describe the input.
    stored = c.ins[0].element
    require(stored.kind == "int", f"expected integers, found {stored}")
    exact = I16 if stored.bits <= 8 else I32 if stored.bits <= 16 else I64
    wide = wide_float(max(c.ins[1].element, c.outs[0].element, key=lambda t: t.bits))

    def formula(x: Term, scale: Term, *rest: Term) -> Term:
        level = x.to(exact, c.flag("input_unsigned"))
        for zero in rest[:-1]:
            level -= zero.to(exact, c.flag("zp_unsigned"))
        return (level.to(wide) * scale.to(wide)).to(rest[-1].type)

    return compute(c.b, c.ins, c.outs[0], c.maps(len(c.ins) + 1), formula)
