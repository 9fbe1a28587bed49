"""The patterns that only rules use, and what a rule may ask of the tensors that it is given."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ircomp.analysis.bodies import as_contraction, is_copy
from ircomp.analysis.patterns import Form, Match, Pattern, Reads, each, one_of
from ircomp.errors import Error
from ircomp.interp.machine import Machine
from ircomp.ir import Array, Value
from ircomp.lib import Tensor
from ircomp.ops.scalar import SIGNATURES
from ircomp.ops.structured import generic_of
from ircomp.rewrite.views import Views

#: How many ops a constant may have been through.
_MOST_STEPS = 8


def _order(value: Value) -> list[int] | None:
    op = value.owner
    if not op or not is_copy(op) or len(op.operands) != 2 or len(op.results) != 1:
        return None
    (body,), (read, written) = op.regions, generic_of(op).maps
    is_whole = None not in (*read.positions, *written.positions)
    is_permutation = is_whole and read.is_projection and len(read.results) == read.dims
    if not is_permutation or body.results[0] is not body.args[0] or not op.operands[0].is_tensor:
        return None
    return [read.positions.index(loop) for loop in written.positions]


def order_of(x: Tensor) -> list[int]:
    """Of a tensor that ``transposed`` has matched: the argument of ``np.transpose``."""
    if (order := _order(x.value)) is None:
        raise Error("order_of takes a tensor that `transposed` has matched")
    return order


def transposed(part: Pattern) -> Pattern:
    def search(value: Value, reads: Reads, found: Match) -> Iterator[Match]:
        if value.owner and _order(value) is not None:
            yield from part.search(value.owner.operands[0], reads, found)

    return Pattern(search, Form("transposed", (part.form,)))


def elementwise(name: str, *parts: Pattern) -> Pattern:
    """A scalar op, such as ``math.tanh``, on each element."""
    if name not in SIGNATURES:
        raise Error(f"there is no scalar op {name!r}")
    if len(parts) != (count := SIGNATURES[name].index(":")):
        raise Error(f"{name} takes {count} operands, not {len(parts)}")
    return one_of([name], *parts)


def result_of(name: str, *parts: Pattern) -> Pattern:
    """The first result of an op of that name, with patterns for its first operands."""

    def search(value: Value, reads: Reads, found: Match) -> Iterator[Match]:
        op = value.owner
        if op and op.kind.name == name and value is op.result and len(op.operands) >= len(parts):
            yield from each(parts, op.operands, reads, found)

    return Pattern(search, Form("result", tuple(part.form for part in parts), (name,)))


def matmul(left: Pattern, right: Pattern) -> Pattern:
    """``left @ right``, with sums that start from zero and have the factors' type."""

    def search(value: Value, reads: Reads, found: Match) -> Iterator[Match]:
        op = value.owner
        contraction = as_contraction(op) if op else None
        if op and contraction and len(set(contraction.types)) == 1 and isinstance(reads, Views):
            for factors in reads.factors(op):
                yield from each([left, right], factors, reads, found)

    return Pattern(search, Form("matmul", (left.form, right.form)))


def is_constant(value: Value, steps: int = _MOST_STEPS) -> bool:
    op = value.owner
    if not op or not steps or op.has_effect:
        return value.is_literal
    return all(is_constant(source, steps - 1) for source in op.inputs)


def constant(part: Pattern) -> Pattern:
    """A tensor that is known when compiling. So is whatever a rule computes from such alone."""
    return Pattern(part.where(is_constant).search, Form("constant", (part.form,)))


def values_of(x: Tensor) -> Array:
    """The elements of a tensor that ``constant`` has matched."""
    if not is_constant(x.value):
        raise Error("values_of takes a tensor that `constant` has matched")
    machine = Machine()

    def compute(value: Value) -> None:
        if value.owner and value not in machine.values:
            for source in value.owner.inputs:
                compute(source)
            machine.step(value.owner)

    compute(x.value)
    return np.array(machine[x.value])
