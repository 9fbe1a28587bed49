"""Random numbers, as a hash of a counter, which is a global. Without a seed it starts anywhere in
each call. With one it is state, so each context gives the same sequence."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ircomp.ir import F32, F64, I32, I64, Requirement, Size, index
from ircomp.lib.control import repeat
from ircomp.lib.folding import size_of
from ircomp.lib.formula import Term, loop_index, size_term
from ircomp.lib.indexing import cumulative
from ircomp.lib.reductions import maximum_of, widened
from ircomp.lib.tensor import Formula, Tensor, apply, full, generate
from ircomp.ops import build
from ircomp.ops.builder import Builder
from ircomp.ops.control import GlobalLoad, GlobalStore
from ircomp.ops.entropy import ENTROPY

#: The globals that a module needs if it uses these functions without a seed, and with one.
COUNTER, SEEDED_COUNTER = ENTROPY, "random.counter"


def _bits(number: Term) -> Term:
    """SplitMix64's output for the ``number``-th state."""
    x = (number + 1) * 0x9E3779B97F4A7C15
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ x.op("arith.shrui", shift)) * factor
    return x ^ x.op("arith.shrui", 31)


def _draw(b: Builder, shape: Sequence[Size], seed: int | None, formula: Formula) -> Tensor:
    """``formula`` takes two numbers from 0 to below 1, with 24 random bits each."""
    name = COUNTER if seed is None else SEEDED_COUNTER
    counter = Term(b, b.value(GlobalLoad(name, I64)))
    b.add(GlobalStore(name), [(counter + size_term(b, index.product(shape)).cast(I64)).value])
    first = counter + _bits(counter.like(seed or 0))

    def element(*at: Term) -> Term:
        bits = _bits(
            first + size_term(b, index.linearize([i.value.size for i in at], shape)).cast(I64)
        )
        parts = (bits.op("arith.shrui", shift).cast(I32) & 0xFFFFFF for shift in (40, 8))
        return formula(*(part.cast(F32) * 2.0**-24 for part in parts))

    return generate(b, shape, element)


def uniform(b: Builder, shape: Sequence[Size], seed: int | None = None) -> Tensor:
    return _draw(b, shape, seed, lambda u, _: u)


def normal(b: Builder, shape: Sequence[Size], seed: int | None = None) -> Tensor:
    """By the Box-Muller transform."""
    return _draw(
        b,
        shape,
        seed,
        lambda u, v: ((1 - u).math("log") * -2).math("sqrt") * (v * math.tau).math("cos"),
    )


def categorical(logits: Tensor, count: Size, seed: int | None = None) -> Tensor:
    """``count`` classes for each row, by a binary search of the running sums of their weights."""
    b = logits.b
    batch, classes = logits.shape
    wide = widened(logits)
    build.check(b, Requirement.at_most(1, classes, "there are no classes"))

    def weight(logit: Term, top: Term) -> Term:
        return logit.equals(top).select(top.like(0), logit - top).math("exp").cast(F64)

    sums = cumulative(apply(weight, wide, maximum_of(wide, [1])), 1, Term.__add__)
    shares = _draw(b, [batch, count], seed, lambda u, v: u.cast(F64) + v.cast(F64) * 2.0**-24)
    goals = shares * sums.slice(1, classes - 1, 1)
    bits = 64 - size_term(b, classes - 1).to(I64).math("ctlz")

    def halve(done: Term, passed: Tensor) -> list[Tensor]:
        step = bits.like(1).op("arith.shli", bits - 1 - done.cast(I64))

        def further(place: Term, goal: Term) -> Term:
            return (sums.at(loop_index(b, 0), place + step - 1) <= goal).select(place + step, place)

        return [apply(further, passed, goals)]

    found: Tensor = repeat(size_of(bits), [full(b, [batch, count], I64, 0)], halve)[0]
    return found
