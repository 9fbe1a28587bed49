"""Random numbers, as a hash of a counter, which is a global. Without a seed it starts anywhere in
each call. With one it is state, so each context gives the same sequence."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ircomp.ir import F32, I32, I64, Size, index
from ircomp.lib.formula import Term, size_term
from ircomp.lib.reductions import arg_extreme
from ircomp.lib.tensor import Formula, Tensor, generate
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
    """``count`` classes for each row, by the Gumbel-max trick."""
    batch, classes = logits.shape
    noise = _draw(
        logits.b,
        [batch, count, classes],
        seed,
        lambda u, _: -(-(u + 2.0**-26).math("log")).math("log"),
    )
    return arg_extreme(logits.to(F32).unsqueeze(1) + noise, 2, largest=True, keep=False)
