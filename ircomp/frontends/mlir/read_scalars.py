"""The arith, math, complex and affine ops that are formulas of the core scalar ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

from ircomp.dtypes import float_info
from ircomp.errors import Error
from ircomp.frontends.mlir import literals
from ircomp.frontends.mlir.cursor import Cursor
from ircomp.frontends.mlir.read_core import map_operands, skip_flags
from ircomp.frontends.mlir.reader import Reader, reads
from ircomp.ir import F32, F64, I32, I64, INDEX, SCALAR_TYPES, AffineMap, ScalarType, Value
from ircomp.lib.formula import Term, on_terms
from ircomp.ops import build
from ircomp.ops.builder import Builder, require, sizes_of
from ircomp.ops.scalar import SIGNATURES, AffineApply, Lookup, Scalar, real_type

Formula = Callable[..., Term | Sequence[Term]]

# Integers and floats


def _multiply_extended(x: Term, y: Term, unsigned: bool) -> list[Term]:
    """The low and the high half of a product."""

    def high(v: Term, bits: int = 32) -> Term:
        return v.op("arith.shrui", bits)

    if x.type.bits < 64:
        product = x.to(I64, unsigned) * y.to(I64, unsigned)
        return [product.to(x.type), high(product, x.type.bits).to(x.type)]
    low_x, low_y = x & 0xFFFFFFFF, y & 0xFFFFFFFF
    first = high(x) * low_y + high(low_x * low_y)
    upper = high(x) * high(y) + high(first) + high(low_x * high(y) + (first & 0xFFFFFFFF))
    return [x * y, upper if unsigned else upper - (x < 0).select(y, 0) - (y < 0).select(x, 0)]


def _add_extended(x: Term, y: Term) -> list[Term]:
    total = x.op("arith.addi", y)
    return [total, total.compare("ult", x)]


def _magnitude(x: Term) -> Term:
    require(x.type.kind == "float", f"expected a float, found {x.type}")
    return abs(x if x.type.bits >= 32 else x.to(F32))


def _is_tiny(x: Term) -> Term:
    size = _magnitude(x)
    return size < float(float_info(x.type.dtype).smallest_normal)


def _unless_nan(x: Term, y: Term, extreme: Callable[[Term, Term], Term]) -> Term:
    return extreme(x.equals(x).select(x, y), y.equals(y).select(y, x))


def scaled(x: Term, scale: Term, to: ScalarType, how: Callable[[Term, Term], Term]) -> Term:
    """Only the exponent of a scale counts."""
    wide = F64 if F64 in (x.type, to) else F32
    if scale.type.bits >= 16:
        scale = (scale.to(F32).bitcast(I32) & 0x7F800000).bitcast(F32)
    return how(x.to(wide), scale.to(wide)).to(to)


# Complex numbers


def _modulus(z: Term) -> Term:
    x, y = (abs(part) for part in z.parts)
    large = x.max(y)
    ratio = x.min(y) / large
    finite = large * (ratio.equals(ratio).select(ratio * ratio, 0) + 1).op("math.sqrt")
    return (x.equals(math.inf) | y.equals(math.inf)).select(x.like(math.inf), finite)


def _angle(z: Term) -> Term:
    x, y = z.parts
    return y.op("math.atan2", x)


def _exp(z: Term) -> Term:
    x, y = z.parts
    size = x.op("math.exp")
    general = (size * y.op("math.cos")).plus_i(y.equals(0).select(y, size * y.op("math.sin")))
    limit = size.plus_i(size.equals(0).select(size, math.nan))
    return (abs(x).equals(math.inf) & ~(abs(y) < math.inf)).select(limit, general)


def _expm1(z: Term) -> Term:
    x, y = z.parts
    half = (y * 0.5).op("math.sin")
    return (x.op("math.expm1") * y.op("math.cos") - half * half * 2).plus_i(_exp(z).parts[1])


def _log(z: Term) -> Term:
    return _modulus(z).op("math.log").plus_i(_angle(z))


def _log1p(z: Term) -> Term:
    x, y = z.parts
    real, imaginary = _log(z + 1).parts
    near = (x * (x + 2) + y * y).op("math.log1p") * 0.5
    return (_modulus(z) < 0.5).select(near, real).plus_i(imaginary)


def _sqrt(z: Term) -> Term:
    x, y = z.parts
    large = (_modulus(z) * 0.5 + abs(x) * 0.5).op("math.sqrt")
    small = large.equals(0).select(large, abs(y) / (large * 2))
    large, small = (abs(y).equals(math.inf).select(abs(y), part) for part in (large, small))
    return (x < 0).select(small, large).plus_i((x < 0).select(large, small).op("math.copysign", y))


def _times_i(z: Term, sign: int = 1) -> Term:
    x, y = z.parts
    return (y * -sign).plus_i(x * sign)


def _sin(z: Term) -> Term:
    x, y = z.parts
    return (x.op("math.sin") * y.op("math.cosh")).plus_i(x.op("math.cos") * y.op("math.sinh"))


def _cos(z: Term) -> Term:
    x, y = z.parts
    return (x.op("math.cos") * y.op("math.cosh")).plus_i(-x.op("math.sin") * y.op("math.sinh"))


def _tanh(z: Term) -> Term:
    x, y = z.parts
    a, b = x.op("math.tanh"), y.op("math.tan")
    return abs(x).equals(math.inf).select(a.plus_i(0), a.plus_i(b) / a.like(1).plus_i(a * b))


def _power(z: Term, w: Term) -> Term:
    general = _exp(w * _log(z))
    vanishes = z.equals(0) & (w.parts[0] > 0)
    x, exponent = z.parts[0], w.parts[0]
    is_real = z.parts[1].equals(0) & w.parts[1].equals(0) & x.equals(math.inf)
    general = is_real.select(x.op("math.powf", exponent).plus_i(0), general)
    return (w.equals(0) | z.equals(1)).select(z.like(1), vanishes.select(z.like(0), general))


def _sign(z: Term) -> Term:
    size = _modulus(z)
    return z.equals(0).select(z, (z.parts[0] / size).plus_i(z.parts[1] / size))


def _bitcast_complex(x: Term, to: ScalarType) -> Term:
    require(x.type.bits == to.bits == 64 or x.type is to, f"cannot convert {x.type} to {to}")
    if x.type.kind == "complex":
        low, high = (part.bitcast(I32).to(I64, unsigned=True) for part in x.parts)
        x = x if x.type is to else low | high.op("arith.shli", 32)
    if x.type is to or to.kind != "complex":
        return x.bitcast(to)
    x = x.bitcast(I64)
    return x.to(I32).bitcast(F32).plus_i(x.op("arith.shrui", 32).to(I32).bitcast(F32))


#: For each op, how many operands it has and what it computes.
FORMULAS: dict[str, tuple[int, Formula]] = {
    "arith.maxf": (2, Term.max),
    "arith.minf": (2, Term.min),
    "arith.maximumnumf": (2, lambda x, y: _unless_nan(x, y, Term.max)),
    "arith.minimumnumf": (2, lambda x, y: _unless_nan(x, y, Term.min)),
    "arith.addui_extended": (2, _add_extended),
    "arith.subui_extended": (2, lambda x, y: [x - y, x.compare("ult", y)]),
    "arith.mulsi_extended": (2, lambda x, y: _multiply_extended(x, y, unsigned=False)),
    "arith.mului_extended": (2, lambda x, y: _multiply_extended(x, y, unsigned=True)),
    "arith.flush_denormals": (1, lambda x: _is_tiny(x).select(x * 0, x)),
    "math.abs": (1, abs),
    "math.clampf": (3, lambda x, low, high: x.min(high).max(low)),
    "math.isnan": (1, lambda x: x.compare("uno", x)),
    "math.isinf": (1, lambda x: _magnitude(x).equals(math.inf)),
    "math.isfinite": (1, lambda x: _magnitude(x) < math.inf),
    "math.isnormal": (1, lambda x: (_magnitude(x) < math.inf) & ~_is_tiny(x)),
    "math.sincos": (1, lambda x: [x.op("math.sin"), x.op("math.cos")]),
    "complex.add": (2, Term.__add__),
    "complex.sub": (2, Term.__sub__),
    "complex.mul": (2, Term.__mul__),
    "complex.div": (2, Term.__truediv__),
    "complex.eq": (2, Term.equals),
    "complex.neq": (2, lambda z, w: ~z.equals(w)),
    "complex.neg": (1, lambda z: (-z.parts[0]).plus_i(-z.parts[1])),
    "complex.conj": (1, lambda z: z.parts[0].plus_i(-z.parts[1])),
    "complex.abs": (1, _modulus),
    "complex.angle": (1, _angle),
    "complex.sign": (1, _sign),
    "complex.exp": (1, _exp),
    "complex.expm1": (1, _expm1),
    "complex.log": (1, _log),
    "complex.log1p": (1, _log1p),
    "complex.sqrt": (1, _sqrt),
    "complex.rsqrt": (1, lambda z: z.like(1) / _sqrt(z)),
    "complex.sin": (1, _sin),
    "complex.cos": (1, _cos),
    "complex.tan": (1, lambda z: _times_i(_tanh(_times_i(z)), -1)),
    "complex.tanh": (1, _tanh),
    "complex.pow": (2, _power),
    "complex.powi": (2, lambda z, n: _power(z, n.to(z.type))),
    "complex.atan2": (2, lambda y, x: _times_i(_log((x + _times_i(y)) / _sqrt(x * x + y * y)), -1)),
}
#: The same for ops that state their result type, which their formulas take last.
CASTS: dict[str, tuple[int, Formula]] = {
    "arith.convertf": (1, Term.to),
    "arith.scaling_extf": (2, lambda x, scale, to: scaled(x, scale, to, Term.__mul__)),
    "arith.scaling_truncf": (2, lambda x, scale, to: scaled(x, scale, to, Term.__truediv__)),
    "complex.bitcast": (1, _bitcast_complex),
}


def scalar_formula(b: Builder, name: str, to: ScalarType, args: Sequence[Value]) -> Sequence[Value]:
    """Any scalar op, by name. ``to`` matters only to casts."""
    if name in SIGNATURES:
        return [b.value(Scalar(name, to if SIGNATURES[name][-1].isupper() else None), *args)]
    if name not in FORMULAS and name not in CASTS:
        raise Error(f"unsupported op {name}")
    arity, formula = FORMULAS.get(name) or CASTS[name]
    require(len(args) == arity, f"{name} takes {arity} operands")
    alike = name in CASTS or name == "complex.powi" or len({arg.element for arg in args}) == 1
    require(alike, f"the operands of {name} must have one type")
    result_type = [to] if name in CASTS else []
    return on_terms(b, lambda *terms: formula(*terms, *result_type))(*args)


@reads(*FORMULAS, *CASTS)
def _formula(r: Reader) -> Sequence[Value]:
    b, operands = r.b, r.values()
    if r.name == "math.clampf" and r.accept("to"):
        operands += r.listed("[", Reader.value)
    require(operands, f"{r.name} needs operands")
    skip_flags(r)
    r.check(operands[0], r.expect(":").separated(Cursor.type)[0])
    to = r.type().element if r.name in CASTS and r.accept("to") else operands[0].element

    def body(*args: Value) -> Sequence[Value]:
        return scalar_formula(b, r.name, to, args[: len(operands)])

    if not operands[0].is_tensor:
        return body(*operands)
    types = [value.element for value in b.block([v.element for v in operands], body).results]
    outs = [build.empty(b, operands[0].shape, type) for type in types]
    whole = AffineMap.identity(len(operands[0].shape))
    return build.generic(b, operands, outs, [whole] * (len(operands) + len(outs)), body)


@reads("complex.constant")
def _complex_constant(r: Reader) -> Value:
    def part(inner: Reader) -> str:
        text = inner.take("NUMBER", "a number").text
        if inner.accept(":"):
            inner.type()
        return text

    parts, type = r.listed("[", part), r.expect(":").type()
    require(len(parts) == 2 and type is SCALAR_TYPES.get(str(type)), "expected a complex number")
    require(type.element.kind == "complex", "expected a complex type")
    real, imaginary = (literals.number(text, real_type(type.element)) for text in parts)
    return build.constant(r.b, type, complex(real, imaginary))


# Indices


def applied_map(b: Builder, map: AffineMap, operands: Sequence[Value]) -> list[Term]:
    require(map.results, "its map needs a result")
    kinds = (AffineApply(AffineMap(map.dims, (result,), map.symbols)) for result in map.results)
    return [Term(b, b.value(kind, *operands)) for kind in kinds]


@reads("affine.min", "affine.max")
def _extreme(r: Reader) -> Value:
    terms = applied_map(r.b, *map_operands(r))
    return reduce(Term.min if r.name == "affine.min" else Term.max, terms).value


def _basis(r: Reader) -> list[Term]:
    basis = sizes_of(r.mixed("("))
    require(all(not isinstance(n, int) or n > 0 for n in basis), "the basis must be positive")
    return [Term(r.b, build.index_value(r.b, extent)) for extent in basis]


@reads("affine.delinearize_index")
def _delinearize(r: Reader) -> list[Value]:
    rest = Term(r.b, r.check(r.value(), INDEX))
    basis = _basis(r.expect("into"))
    count, digits = len(r.expect(":").types()), []
    require(count - len(basis) in (0, 1), "expected a result for each element of the basis")
    for extent in basis[::-1][: count - 1]:
        quotient = rest.op("arith.floordivsi", extent)
        digits.append(rest - quotient * extent)
        rest = quotient
    return [term.value for term in (rest, *reversed(digits))]


@reads("affine.linearize_index")
def _linearize(r: Reader) -> Value:
    r.accept("disjoint")
    digits = [Term(r.b, r.check(value, INDEX)) for value in r.listed("[", Reader.value)]
    basis = _basis(r.expect("by"))
    require(digits and len(digits) - len(basis) in (0, 1), "expected a basis for each index")
    total = digits[0]
    for digit, extent in zip(digits[1:], basis[len(basis) - len(digits) + 1 :]):
        total = total * extent + digit
    return r.stated(total.value)


@reads("ircomp.lookup")
def _lookup(r: Reader) -> Value:
    table = r.integers()
    level = r.expect(",").value()
    r.check_all([level], [r.expect(":").type()])
    result = r.b.value(Lookup(table=table), level)
    r.check_all([result], [r.expect("to").type()])
    return result
