"""Following a program's own 64-bit arithmetic in the algebra of sizes.

The algebra's integers never wrap and its divisors are positive. A program's may wrap, and its
division or remainder by zero gives zero.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ircomp.ir import index
from ircomp.ir.index import Atom, Compound, Leaf, Size

#: How large a dynamic extent, or a product of different ones, is taken to get.
_LARGE_EXTENT = 2**26


def _magnitude(size: Size, large: Leaf | None) -> int:
    """A bound on its absolute value, if one symbol is ``large`` and the others are 1."""
    return sum(
        abs(scale) * math.prod(_magnitude_of_atom(atom, large) for atom in monomial)
        for monomial, scale in index.terms_of(size).items()
    )


def _magnitude_of_atom(atom: Atom, large: Leaf | None) -> int:
    if isinstance(atom, Leaf) and atom.extent is not None:
        return _magnitude(atom.extent, large)
    if not isinstance(atom, Compound) or atom.is_named:
        return _LARGE_EXTENT if large in atom.leaves else 1
    right = _magnitude(atom.right, large)
    if atom.operator == "mod":
        return right
    left = _magnitude(atom.left, large)
    if atom.operator == "floordiv":
        return left // max(right, 1) + 1 if isinstance(atom.right, int) else left
    if atom.operator == "min" and index.nonnegative(atom.expr):
        return min(left, right)
    return max(left, right)


def may_wrap(size: Size) -> bool:
    """Whether it may not fit 64 bits, as the square of a position times a hash's factor does."""
    leaves = index.leaves(size)
    in_extents = index.leaves(*(leaf.extent for leaf in leaves if leaf.extent is not None))
    return any(_magnitude(size, large) >= 2**63 for large in (None, *leaves, *in_extents))


def _is_positive(divisor: Size, dividend: Size) -> bool:
    """It counts as such if a divisor of zero would leave one of the dividend's loops empty."""
    if index.at_most(1, divisor):
        return True
    extents = (leaf.extent for leaf in index.leaves(dividend) if leaf.extent is not None)
    return index.product(extents) % divisor == 0


def _over_itself(divisor: Size) -> Size:
    """1, or 0 where the divisor is."""
    return divisor // index.maximum(divisor, 1)


def quotient(dividend: Size, divisor: Size) -> Size:
    """Rounded down. The divisor must not be negative."""
    found = dividend // divisor
    atom = index.as_atom(found)
    is_uncancelled = (
        isinstance(atom, Compound) and atom.operator == "floordiv" and atom.right == divisor
    )
    if is_uncancelled or _is_positive(divisor, dividend):
        return found
    return found * _over_itself(divisor)


def remainder(dividend: Size, divisor: Size) -> Size:
    """Neither may be negative."""
    found = dividend % divisor
    if found == 0 or _is_positive(divisor, dividend):
        return found
    return dividend % index.maximum(divisor, 1)


def with_quotients_cancelled(shape: Sequence[Size]) -> list[Size]:
    """A shape in which ``n * 12 / n`` is 12, if the tensor is empty anyway where ``n`` is zero.
    That is how exporters work out the -1 of a reshape."""

    def is_idle(atom: Atom, others: Size) -> bool:
        if not isinstance(atom, Compound) or atom.operator != "floordiv":
            return False
        return atom.right == index.maximum(atom.left, 1) and others % atom.left == 0

    cancelled = list(shape)
    for axis, extent in enumerate(shape):
        others = index.product([*cancelled[:axis], *cancelled[axis + 1 :]])
        cancelled[axis] = index.total(
            scale * index.product(atom.expr for atom in monomial if not is_idle(atom, others))
            for monomial, scale in index.terms_of(extent).items()
        )
    return cancelled
