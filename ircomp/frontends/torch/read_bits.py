"""Viewing a tensor's bytes as another type. The low bytes of an element come first."""

from __future__ import annotations

from functools import reduce
from typing import Any

from ircomp import lib
from ircomp.frontends.torch.read_signals import as_pairs, from_pairs
from ircomp.frontends.torch.readers import Node, reads, with_axis
from ircomp.ir import I1, SCALAR_TYPES, ScalarType
from ircomp.lib import Tensor, Term
from ircomp.ops.scalar import real_type


def _word(element: ScalarType) -> ScalarType:
    return SCALAR_TYPES[f"i{8 * element.bytes}"]


def _as_words(x: Tensor) -> Tensor:
    if x.element.kind == "complex":
        x = as_pairs(x).reshape(x.resized(-1, x.shape[-1] * 2))
    word = _word(x.element)
    return lib.apply(lambda v: v.cast(word) if v.type is I1 else v.bitcast(word), x).to(word, True)


def _split(x: Tensor, word: ScalarType) -> Tensor:
    def part(*at: Term) -> Term:
        return x.at(*at[:-1]).op("arith.shrui", (at[-1] * word.bits).cast(x.element)).cast(word)

    parts = x.element.bits // word.bits
    return lib.generate(x.b, [*x.shape, parts], part).reshape(x.resized(-1, x.shape[-1] * parts))


def _joined(x: Tensor, word: ScalarType) -> Tensor:
    def whole(*parts: Term) -> Term:
        shifted = (v.cast(word).op("arith.shli", n * v.type.bits) for n, v in enumerate(parts))
        return reduce(Term.__or__, shifted)

    parts = word.bits // x.element.bits
    return lib.apply(whole, *(x.slice(-1, n, x.shape[-1] // parts, parts) for n in range(parts)))


@reads("view.dtype")
def reinterpret(x: Tensor, _dtype: Any, *, node: Node) -> Tensor:
    element = node.type[0]
    if element is x.element:
        return x
    real = real_type(element) if element.kind == "complex" else element
    y, word = _as_words(with_axis(x)), _word(real)
    if word is not y.element:
        y = (_split if word.bits < y.element.bits else _joined)(y, word)
    y = y if real is I1 else lib.apply(lambda v: v.bitcast(real), y)
    return y if real is element else from_pairs(y.reshape(y.resized(-1, y.shape[-1] // 2, 2)))
