"""The same bits as another type: complex numbers as pairs, and elements split or joined."""

from __future__ import annotations

from functools import reduce

from ircomp.ir import SCALAR_TYPES, ScalarType
from ircomp.lib.formula import Term
from ircomp.lib.tensor import Tensor, apply, generate
from ircomp.ops.builder import require
from ircomp.ops.scalar import real_type


def as_pairs(x: Tensor) -> Tensor:
    """A new last axis holds the real and the imaginary part."""
    return generate(x.b, [*x.shape, 2], lambda *at: at[-1].equals(0).select(*x.at(*at[:-1]).parts))


def from_pairs(x: Tensor) -> Tensor:
    return apply(Term.plus_i, *(x.slice(-1, n, 1).reshape(x.shape[:-1]) for n in range(2)))


def _word(element: ScalarType) -> ScalarType:
    name = f"i{element.bits}"
    is_whole = name in SCALAR_TYPES and element.bits.bit_count() == 1
    require(is_whole, f"cannot reinterpret elements of {element.bits} bits")
    return SCALAR_TYPES[name]


def _split(x: Tensor, element: ScalarType) -> Tensor:
    old, new = _word(x.element), _word(element)
    parts = old.bits // new.bits

    def part(*at: Term) -> Term:
        shift = (at[-1] * new.bits).to(old)
        return x.at(*at[:-1]).bitcast(old).op("arith.shrui", shift).to(new).bitcast(element)

    return generate(x.b, [*x.shape, parts], part).reshape(x.resized(-1, x.shape[-1] * parts))


def _joined(x: Tensor, element: ScalarType) -> Tensor:
    old, new = _word(x.element), _word(element)
    parts = new.bits // old.bits

    def whole(*at: Term) -> Term:
        pieces = (x.at(*at[:-1], at[-1] * parts + n).bitcast(old) for n in range(parts))
        wide = (piece.to(new, unsigned=True) for piece in pieces)
        shifted = (piece.op("arith.shli", n * old.bits) for n, piece in enumerate(wide))
        return reduce(Term.__or__, shifted).bitcast(element)

    return generate(x.b, x.resized(-1, x.shape[-1] // parts), whole)


def reinterpreted(x: Tensor, element: ScalarType) -> Tensor:
    """The last axis grows or shrinks with the number of bits. The low bits come first."""
    if element is x.element:
        return x
    if x.element.kind == "complex":
        return reinterpreted(as_pairs(x).reshape(x.resized(-1, x.shape[-1] * 2)), element)
    if element.kind == "complex":
        parts = reinterpreted(x, real_type(element))
        return from_pairs(parts.reshape(parts.resized(-1, parts.shape[-1] // 2, 2)))
    if element.bits == x.element.bits:
        return apply(lambda value: value.bitcast(element), x)
    return _split(x, element) if element.bits < x.element.bits else _joined(x, element)
