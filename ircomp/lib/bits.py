"""Flags as the bits of words, so that a scalar loop can pass over those that are not set."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ircomp.ir import I32, INDEX, Size
from ircomp.lib.control import Carried, repeat, repeat_while
from ircomp.lib.formula import Term, loop_index
from ircomp.lib.reductions import reduce_axes
from ircomp.lib.tensor import Tensor, apply

WORD_BITS = 32


def packed_bits(flags: Tensor, axis: int) -> Tensor:
    """A word for the ``WORD_BITS`` flags along an axis."""

    def bit(flag: Term) -> Term:
        place = loop_index(flags.b, axis).cast(I32)
        return flag.select(place.like(1).op("arith.shli", place), 0)

    return reduce_axes(apply(bit, flags), [axis], Term.__or__, 0, keep=False)


def for_set_bits(
    count: Size,
    word_at: Callable[[Term], Term],
    carried: Sequence[Carried],
    body: Callable[..., Sequence[Carried]],
) -> list[Carried]:
    """Like ``repeat``, over the places of the bits that are set in ``count`` words."""

    def each_word(n: Term, *carried: Carried) -> list[Carried]:
        def lowest(word: Term, *carried: Carried) -> list[Carried]:
            place = n * WORD_BITS + word.math("cttz").cast(INDEX)
            return [word & (word - 1), *body(place, *carried)]

        return repeat_while(lambda word, *_: ~word.equals(0), [word_at(n), *carried], lowest)[1:]

    return repeat(count, carried, each_word)
