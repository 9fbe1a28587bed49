"""The weight of a score in a softmax, as nodes.

No exponent is positive, so it takes two thirds of the instructions of ``math.exp``.
"""

from __future__ import annotations

import math

from ircomp.ir import F32, I32
from ircomp.loops import nodes
from ircomp.loops.nodes import Node

#: Of ``exp(r)`` for ``|r| <= ln 2 / 2``, from the constant term up.
EXP_COEFFICIENTS = 1, 0.99999946, 0.49999145, 0.16668174, 0.041898537, 0.008262642
_FRACTION_BITS = 23
_EXPONENT_BIAS = 127
#: Two to the power of this rounds to zero.
_VANISHING = -151
#: Adding this to a float rounds it to an integer, which then stands in the low bits.
_ROUNDER = 1.5 * 2**_FRACTION_BITS


def higher(score: Node, peak: Node) -> Node:
    """One instruction. It ignores a score of NaN, whose weight is NaN all the same."""
    return nodes.select(nodes.compared("ogt", score, peak), score, peak)


def multiply_add(x: Node, factor: Node, addend: Node) -> Node:
    return nodes.apply("arith.addf", nodes.apply("arith.mulf", x, factor), addend)


def weight_of(score: Node, peak: Node) -> Node:
    """``exp(score - peak)``."""
    x = nodes.apply("arith.subf", score, peak)

    def number(value: float) -> Node:
        return nodes.number(x.type, value)

    if x.type is not F32:
        return nodes.apply("math.exp", x)
    # x = n ln 2 + r. The low bits of `biased` are n - _VANISHING, and become the exponent field of
    # `power`. At the lowest n that is zero, without an underflow that would slow the CPU down.
    x = higher(number(_VANISHING * math.log(2)), x)
    rounder = number(_ROUNDER - _VANISHING)
    biased = multiply_add(x, number(math.log2(math.e)), rounder)
    r = multiply_add(nodes.apply("arith.subf", biased, rounder), number(-math.log(2)), x)
    scaled = (math.ldexp(c, _EXPONENT_BIAS + _VANISHING) for c in reversed(EXP_COEFFICIENTS))
    polynomial, *others = map(number, scaled)
    for coefficient in others:
        polynomial = multiply_add(polynomial, r, coefficient)
    bits = nodes.apply("arith.bitcast", biased, to=I32)
    power = nodes.apply("arith.shli", bits, nodes.number(I32, _FRACTION_BITS))
    return nodes.apply("arith.mulf", polynomial, nodes.apply("arith.bitcast", power, to=F32))
