"""Patterns that are written as the formulas that they match.

    @formula
    def softmax(x):
        e = exp(x - maximum(x)).named("numerators")
        return e / total(e)

``softmax.match(value)`` gives the value that each name stands for, or None. A parameter matches
anything, and a name that occurs twice matches the same value both times. The operators are those
of floats and of integers. ``+`` and ``*`` match in either order, and ``a | b`` tries ``a`` first.

A match that starts at a scalar stays within its body. One that starts at a tensor goes from op to
op: a tensor is what its elementwise op yields, and an argument of that body is the operand. So a
formula matches however much of it is fused. Indexing maps are for the caller to check, unless
its ``Reads`` do that, as those of ``ircomp.rewrite`` do.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ircomp.analysis.bodies import COMBINERS, combiner, is_elementwise, is_reduction
from ircomp.analysis.overwrites import storage
from ircomp.ir import Op, Value
from ircomp.ops.scalar import scalar_of
from ircomp.ops.structured import generic_of
from ircomp.records import record

#: The value that each name stands for. The names of an alternative that was not taken are absent.
Match = Mapping[str, Value]


class Reads:
    """The operand behind each argument of the body that a search has entered."""

    __slots__ = ("operands",)

    def __init__(self, operands: Mapping[Value, Value]) -> None:
        self.operands = operands

    def inside(self, op: Op) -> Reads | None:
        """None if a search may not enter ``op``."""
        return Reads(dict(zip(op.regions[0].args, op.operands[: generic_of(op).inputs])))


_OUTSIDE = Reads({})


class Form(NamedTuple):
    """How a pattern was written, from which a fuzzer builds programs that hold it."""

    head: str
    parts: tuple[Form, ...] = ()
    #: The name that it gives, or those of the ops that it takes.
    words: tuple[str, ...] = ()

    def names(self) -> list[str]:
        own = self.words if self.head == "named" else ()
        return [*own, *(name for part in self.parts for name in part.names())]


@record(eq=False)
class Pattern:
    #: Yields each way in which a value extends the match so far.
    search: Callable[[Value, Reads, Match], Iterator[Match]]
    form: Form = Form("any")

    def matches(self, value: Value) -> Iterator[Match]:
        return self.search(value, _OUTSIDE, {})

    def match(self, value: Value) -> Match | None:
        return next(self.matches(value), None)

    def named(self, name: str) -> Pattern:
        def search(value: Value, reads: Reads, found: Match) -> Iterator[Match]:
            if found.get(name, value) is value:
                yield from self.search(value, reads, {**found, name: value})

        return Pattern(search, Form("named", (self.form,), (name,)))

    def where(self, holds: Callable[[Value], bool]) -> Pattern:
        def search(value: Value, reads: Reads, found: Match) -> Iterator[Match]:
            if holds(value):
                yield from self.search(value, reads, found)

        return Pattern(search, self.form)

    def __or__(self, other: Pattern) -> Pattern:
        def search(value: Value, reads: Reads, found: Match) -> Iterator[Match]:
            yield from self.search(value, reads, found)
            yield from other.search(value, reads, found)

        return Pattern(search, Form("either", (self.form, other.form)))

    def __add__(self, other: Pattern) -> Pattern:
        return one_of(["arith.addf", "arith.addi"], self, other)

    def __sub__(self, other: Pattern) -> Pattern:
        return one_of(["arith.subf", "arith.subi"], self, other)

    def __mul__(self, other: Pattern) -> Pattern:
        return one_of(["arith.mulf", "arith.muli"], self, other)

    def __truediv__(self, other: Pattern) -> Pattern:
        return one_of(["arith.divf"], self, other)


ANYTHING = Pattern(lambda value, reads, found: iter([found]))


def formula(write: Callable[..., Pattern]) -> Pattern:
    """The pattern that a function returns, given a hole for each of its parameters."""
    names = write.__code__.co_varnames[: write.__code__.co_argcount]
    return write(*map(ANYTHING.named, names))


def each(
    parts: Sequence[Pattern], values: Sequence[Value], reads: Reads, found: Match
) -> Iterator[Match]:
    if not parts:
        yield found
        return
    for more in parts[0].search(reads.operands.get(values[0], values[0]), reads, found):
        yield from each(parts[1:], values[1:], reads, more)


def one_of(names: Collection[str], *parts: Pattern) -> Pattern:
    """A scalar op of one of these names, with a pattern for each operand."""

    def search(value: Value, reads: Reads, found: Match) -> Iterator[Match]:
        if value.is_tensor and (op := value.owner) and is_elementwise(op):
            yielded = op.regions[0].results[op.results.index(value)]
            if scalar_of(yielded)[0] not in names or not (inner := reads.inside(op)):
                return
            value, reads = yielded, inner
        name, operands = scalar_of(value)
        if name in names:
            yield from each(parts, operands, reads, found)
            if name in COMBINERS:  # These all commute.
                yield from each(parts, operands[::-1], reads, found)

    return Pattern(search, Form("scalar", tuple(part.form for part in parts), tuple(names)))


def through(names: Collection[str], part: Pattern) -> Pattern:
    """``part`` under any number of these unary ops, or none. The most are tried first."""
    itself = Pattern(lambda value, reads, found: chain.search(value, reads, found), part.form)
    chain: Pattern = one_of(names, itself) | part
    return chain


def reshaped(part: Pattern) -> Pattern:
    """A tensor that matches ``part``, in its own shape or in any other."""
    form = Form("reshaped", (part.form,))
    return Pattern(lambda value, reads, found: part.search(storage(value), reads, found), form)


def reduced(combiners: Collection[str], term: Pattern) -> Pattern:
    """A reduction along any axes, from any initial value."""

    def search(value: Value, reads: Reads, found: Match) -> Iterator[Match]:
        op = value.owner
        if op and is_reduction(op) and (update := combiner(op, op.results.index(value))):
            name, combined = update
            if name in combiners and (inner := reads.inside(op)):
                yield from each([term], [combined], inner, found)

    return Pattern(search, Form("reduced", (term.form,), tuple(combiners)))


def exp(x: Pattern) -> Pattern:
    return one_of(["math.exp"], x)


def total(term: Pattern) -> Pattern:
    return reduced(["arith.addf", "arith.addi"], term)


def maximum(term: Pattern) -> Pattern:
    return reduced(["arith.maximumf", "arith.maxnumf"], term)
