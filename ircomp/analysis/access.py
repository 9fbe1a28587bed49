"""Which elements of its operands an op's element comes from, and which element each goes to."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ircomp.analysis.bodies import is_elementwise
from ircomp.ir import Array, Leaf, Op, Size, Symbol, Value, index
from ircomp.ops.movement import Index, InsertSlice, Movement, Piece
from ircomp.ops.structured import Generic, generic_of, loop_extents

#: What a dynamic size is taken to be, where choices are ranked.
TYPICAL_SIZE = 128
#: The first extent of an argument of rank 3 or more is most often small. With rank 4 or more, the
#: others are large enough to be halved five times.
TYPICAL_BATCH, _TYPICAL_SIDE = 2, 384
_ON_ARRAYS = {"floordiv": np.floor_divide, "mod": np.mod, "min": np.minimum, "max": np.maximum}


def variables(extents: Sequence[Size], name: str = "i") -> Index:
    """An index that ranges over ``extents``."""
    return tuple(0 if n == 1 else Leaf(f"{name}{axis}", n).expr for axis, n in enumerate(extents))


def leaves_of(at: Sequence[Size]) -> list[Leaf]:
    """The variables of an index made by ``variables``."""
    return [leaf for size in at if isinstance(leaf := index.as_atom(size), Leaf)]


def loop_variables(*sizes: Size) -> frozenset[Leaf]:
    return frozenset(leaf for leaf in index.leaves(*sizes) if leaf.extent is not None)


def loops_at(op: Op, result: Value, at: Index) -> Index:
    """The loop indices that compute an element of a result. Reduction loops get new variables."""
    kind = generic_of(op)
    parallel = kind.output_maps[op.results.index(result)].inverse()(at)
    if not any(kind.reductions):
        return parallel
    summed = variables([n if r else 1 for n, r in zip(loop_extents(op), kind.reductions)], "k")
    return tuple(p + k for p, k in zip(parallel, summed))


def sources(op: Op, result: Value, at: Index) -> list[Piece]:
    """What one element of a result reads. Of ``tensor.extract`` in a body, that is anything."""
    if isinstance(op.kind, Movement) and not isinstance(op.kind, InsertSlice):
        return op.kind.pull(op, at)
    found = []
    if isinstance(op.kind, Generic):
        loops = loops_at(op, result, at)
        found = [Piece(value, map(loops)) for value, map in zip(op.operands, op.kind.maps)]
    whole = op.captures if found else op.inputs
    return found + [Piece(value, variables(value.shape)) for value in whole if value.is_tensor]


def follow(op: Op, known: dict[Value, Piece]) -> Piece | None:
    """The one element of ``op``'s result that the ``known`` elements of its operands give, if
    there is a one-to-one relation. Its bounds include theirs."""
    if len(op.results) != 1 or not known.keys().isdisjoint(op.captures):
        return None
    given = [number for number, value in enumerate(op.operands) if value in known]
    if not given:
        return None
    first = known[op.operands[given[0]]]
    if isinstance(op.kind, InsertSlice):
        # A tensor that is inserted into itself covers all of it.
        is_source = all(op.operands[number] is op.operands[0] for number in given)
        found = Piece(op.result, op.kind.in_large(op, first.at)) if is_source else None
    elif isinstance(op.kind, Movement):
        found = op.kind.push(op, first.at) if given == [0] else None
    elif is_elementwise(op):
        maps = generic_of(op).maps
        moving = {loop for loop, extent in enumerate(loop_extents(op)) if extent != 1}
        anchor = maps[given[0]]
        if not anchor.covers(first.value.shape) or not moving <= set(anchor.used):
            return None
        loops = anchor.inverse()(first.at)
        if any(maps[number](loops) != known[op.operands[number]].at for number in given):
            return None
        found = Piece(op.result, maps[-1](loops))
    else:
        return None
    bounds = [bound for number in given for bound in known[op.operands[number]].bounds]
    return found and found._replace(bounds=tuple(dict.fromkeys((*bounds, *found.bounds))))


def follow_all(ops: Sequence[Op], start: Sequence[Piece]) -> dict[Value, Piece] | None:
    """Where some elements go, through all of ``ops`` that depend on them; None if they spread."""
    known = {piece.value: piece for piece in start}
    for op in ops:
        if not known.keys().isdisjoint(op.inputs):
            piece = follow(op, known)
            if piece is None:
                return None
            known[op.result] = piece
    return known


def as_int(size: Size | None) -> int:
    """A size that is known to be static."""
    assert isinstance(size, int)
    return size


def on_arrays(size: Size, values: Mapping[Leaf, Array]) -> Array:
    """``size`` for an array of values of each unknown, in wrapping 64-bit arithmetic."""

    def factor(atom: index.Atom) -> Any:
        if isinstance(atom, Leaf):
            return values[atom]
        assert isinstance(atom, index.Compound)
        sides = on_arrays(atom.left, values), on_arrays(atom.right, values)
        return _ON_ARRAYS[atom.operator](*sides)

    total = np.int64(0)
    with np.errstate(all="ignore"):
        for monomial, scale in index.terms_of(size).items():
            wrapped = np.int64((scale + 2**63) % 2**64 - 2**63)
            total = total + math.prod(map(factor, monomial), start=wrapped)
    return np.asarray(total)


class Start(Leaf):
    """Where a range begins that is only known at run time. It is typically zero."""


def estimate(size: Size) -> int:
    """A number to rank by, with a typical value for each unknown."""
    return size if isinstance(size, int) else _estimate(size)


@index.remembered
def _estimate(size: index.Expr) -> int:
    return as_int(index.substitute(size, {leaf: _typical(leaf) for leaf in size.leaves}))


def _typical(leaf: Leaf) -> int:
    if isinstance(leaf, Symbol) and leaf.axis is not None and leaf.source.owner is None:
        rank = len(leaf.source.shape)
        if rank >= 3 and leaf.axis == 0:
            return TYPICAL_BATCH
        if rank >= 4:
            return _TYPICAL_SIDE
    return 0 if isinstance(leaf, Start) else TYPICAL_SIZE


def volume(shape: Sequence[Size]) -> int:
    return math.prod(map(estimate, shape))
