"""Symbolic integers: sizes, affine maps and addresses all use this one algebra.

A ``Size`` is a plain ``int`` or an ``Expr``, a polynomial whose atoms are loop variables, symbols,
and the quotients, remainders and extremes that would not simplify. Arithmetic keeps a normal form,
so ``==`` decides most equalities. Divisors are taken to be positive, and division rounds down.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from ircomp.errors import Error
from ircomp.ir.limits import MAX_SIZE_TERMS

_serials = itertools.count()


class Atom:
    """A factor of a polynomial's term. Atoms are ordered and compared by ``key``."""

    __slots__ = ("_hash", "key", "leaves")
    key: tuple[Any, ...]
    leaves: frozenset[Leaf]

    def _identify(self, key: tuple[Any, ...]) -> None:
        self.key, self._hash = key, hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Atom) and self.key == other.key)

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    @property
    def expr(self) -> Expr:
        return Expr({(self,): 1})


class Leaf(Atom):
    """An unknown. With an ``extent`` it lies in ``[0, extent)``."""

    __slots__ = ("extent", "name", "nonnegative")

    def __init__(self, name: str, extent: Size | None = None, nonnegative: bool = True) -> None:
        self.name, self.extent, self.nonnegative = name, extent, nonnegative
        self._identify((0, next(_serials)))
        self.leaves = frozenset((self,))

    @property
    def count(self) -> Size:
        """The extent of a loop's variable, which always has one."""
        assert self.extent is not None
        return self.extent

    def __repr__(self) -> str:
        return self.name


class Compound(Atom):
    """``floordiv``, ``mod``, ``min`` or ``max`` of two sizes."""

    __slots__ = ("left", "operator", "right")

    def __init__(self, operator: str, left: Size, right: Size) -> None:
        self.operator, self.left, self.right = operator, left, right
        self._identify((1, operator, _key(left), _key(right)))
        self.leaves = leaves(left) | leaves(right)

    def __repr__(self) -> str:
        return text(self.expr)


Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A polynomial that is not constant."""

    __slots__ = ("_hash", "_leaves", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash: int | None = None
        self._leaves: frozenset[Leaf] | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        return total((self, other))

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            return self if other == 1 else polynomial({m: c * other for m, c in self.terms.items()})
        if math.prod(sum(len(m) + 1 for m in e.terms) for e in (self, other)) > MAX_SIZE_TERMS:
            raise Error("a size is too intricate a product of others")
        product: dict[Monomial, int] = {}
        for (a, x), (b, y) in itertools.product(self.terms.items(), other.terms.items()):
            monomial = tuple(sorted(a + b))
            product[monomial] = product.get(monomial, 0) + x * y
        return polynomial(product)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: Size) -> Size:
        return self * -1 + other

    def __floordiv__(self, other: Size) -> Size:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return _mod(self, other)

    def __rmod__(self, other: Size) -> Size:
        return _mod(other, self)

    def __repr__(self) -> str:
        return text(self)


Size: TypeAlias = int | Expr


def polynomial(terms: Mapping[Monomial, int]) -> Size:
    kept = {monomial: scale for monomial, scale in terms.items() if scale}
    return Expr(kept) if any(kept) else kept.get((), 0)


def terms_of(size: Size) -> Mapping[Monomial, int]:
    return {(): size} if isinstance(size, int) else size.terms


def total(sizes: Iterable[Size]) -> Size:
    terms: dict[Monomial, int] = {}
    number = 0
    for size in sizes:
        if isinstance(size, int):
            number += size
        else:
            for monomial, scale in size.terms.items():
                terms[monomial] = terms.get(monomial, 0) + scale
    if not terms:
        return number
    terms[()] = terms.get((), 0) + number
    return polynomial(terms)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def leaves(*sizes: Size) -> frozenset[Leaf]:
    """The unknowns that the sizes depend on."""
    found: frozenset[Leaf] = frozenset()
    for size in sizes:
        if isinstance(size, Expr):
            if size._leaves is None:
                size._leaves = frozenset().union(*(a.leaves for m in size.terms for a in m))
            found = found | size._leaves if found else size._leaves
    return found


def as_atom(size: Size) -> Atom | None:
    """The atom that ``size`` is, if it is just one."""
    if isinstance(size, Expr) and len(size.terms) == 1:
        ((monomial, scale),) = size.terms.items()
        if scale == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def _key(size: Size) -> tuple[Any, ...]:
    return tuple(sorted((tuple(a.key for a in m), c) for m, c in terms_of(size).items()))


def text(size: Size, name: Callable[[Leaf], str] = repr) -> str:
    """In the syntax of an affine map, with ``name`` for each unknown."""

    def grouped(part: Size) -> str:
        is_plain = isinstance(part, int) or isinstance(as_atom(part), Leaf)
        return text(part, name) if is_plain else f"({text(part, name)})"

    def spelled(atom: Atom) -> str:
        if isinstance(atom, Leaf):
            return name(atom)
        assert isinstance(atom, Compound)
        if atom.operator in ("min", "max"):
            return f"{atom.operator}({text(atom.left, name)}, {text(atom.right, name)})"
        return f"{grouped(atom.left)} {atom.operator} {grouped(atom.right)}"

    result = ""
    for monomial, scale in sorted(terms_of(size).items(), key=lambda term: (not term[0], term[0])):
        alone = len(monomial) == 1 and scale == 1
        factors = [spelled(atom) if alone else grouped(atom.expr) for atom in monomial]
        shown = abs(scale) if result else scale
        factors += [str(shown)] if shown != 1 or not factors else []
        sign = "" if not result else " - " if scale < 0 else " + "
        result += sign + " * ".join(factors)
    return result


# Bounds


def _atom_bound(atom: Atom, upper: bool) -> Size | None:
    if isinstance(atom, Leaf):
        if upper:
            return None if atom.extent is None else atom.extent - 1
        return 0 if atom.nonnegative else None
    assert isinstance(atom, Compound)
    if atom.operator == "mod":
        return atom.right - 1 if upper else 0
    left = bound(atom.left, upper)
    if atom.operator == "floordiv":
        if not upper and (isinstance(atom.right, Expr) or not _varies(atom)):
            return 0 if nonnegative(atom.left) else None
        return None if left is None else left // atom.right
    right = bound(atom.right, upper)
    if (atom.operator == "min") == upper:  # Either side bounds it; a number says more.
        return right if left is None or isinstance(right, int) else left
    if isinstance(left, int) and isinstance(right, int):
        return max(left, right) if upper else min(left, right)
    return 0 if not upper and nonnegative(atom.left) and nonnegative(atom.right) else None


def _bound_atoms(size: Size, upper: bool, wanted: Callable[[Atom], bool]) -> Size | None:
    parts: list[Size] = []
    for monomial, scale in terms_of(size).items():
        part: Size = scale
        if len(monomial) > 1 and any(map(wanted, monomial)):
            lows = [_atom_bound(atom, False) for atom in monomial]
            if any(low is None or not nonnegative(low) for low in lows):
                return None
        for atom in monomial:
            factor = _atom_bound(atom, upper == (scale > 0)) if wanted(atom) else atom.expr
            if factor is None:
                return None
            part = part * factor
        parts.append(part)
    return total(parts)


def _varies(atom: Atom) -> bool:
    return any(leaf.extent is not None for leaf in atom.leaves)


def bound(size: Size, upper: bool) -> Size | None:
    """An upper or lower bound in terms of symbols alone, or None if there is none to be found."""
    return size if isinstance(size, int) else _bound_atoms(size, upper, _varies)


def nonnegative(size: Size) -> bool:
    """Whether ``size >= 0`` can be proved."""
    if isinstance(size, int):
        return size >= 0
    low = bound(size, upper=False)
    for _ in range(4):  # Each round opens one level of nested atoms.
        if not isinstance(low, Expr):
            break
        low = _bound_atoms(low, False, lambda atom: True)
    return isinstance(low, int) and low >= 0


def at_most(small: Size, large: Size) -> bool:
    return nonnegative(large - small)


# Division and extremes


def _divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    """The quotient of the terms that ``divisor`` divides, and the other terms."""
    if len(terms_of(divisor)) != 1:
        return _divide_by_sum(size, divisor)
    ((factors, unit),) = terms_of(divisor).items()
    whole: dict[Monomial, int] = {}
    rest: dict[Monomial, int] = {}
    for monomial, scale in terms_of(size).items():
        others = list(monomial)
        for factor in factors:
            if factor in others:
                others.remove(factor)
        if not monomial and not factors:
            whole[()], rest[()] = divmod(scale, unit)
        elif scale % unit == 0 and len(others) == len(monomial) - len(factors):
            whole[tuple(others)] = scale // unit
        else:
            rest[monomial] = scale
    return polynomial(whole), polynomial(rest)


def _divide_by_sum(size: Size, divisor: Size) -> tuple[Size, Size]:
    leading = max(terms_of(divisor), key=lambda monomial: (len(monomial), monomial))
    whole, _ = _divide(size, polynomial({leading: terms_of(divisor)[leading]}))
    rest = size - whole * divisor
    return (whole, rest) if len(terms_of(rest)) <= len(terms_of(size)) else (0, size)


def _common_step(size: Size, divisor: Size) -> tuple[Size, Size, Size] | None:
    """Write ``size`` as ``step * coarse + fine`` with ``0 <= fine < step``, step dividing too."""
    if len(terms_of(divisor)) != 1:
        return None
    ((factors, unit),) = terms_of(divisor).items()
    steps = {
        (tuple(a for a in factors if a in monomial), math.gcd(scale, unit))
        for monomial, scale in terms_of(size).items()
        if monomial
    }
    for shared, number in sorted(steps - {((), 1)}, key=lambda s: (len(s[0]), s[1]), reverse=True):
        step = polynomial({shared: number})
        coarse, fine = _divide(size, step)
        if coarse != 0 and nonnegative(fine) and at_most(fine + 1, step):
            return step, coarse, fine
    return None


def _floordiv(size: Size, divisor: Size) -> Size:
    if divisor == 1:
        return size
    whole, rest = _divide(size, divisor)
    if rest == 0 or (nonnegative(rest) and at_most(rest + 1, divisor)):
        return whole
    if rest == -1:
        return whole - 1
    if found := _common_step(rest, divisor):
        return whole + found[1] // _divide(divisor, found[0])[0]
    inner = as_atom(rest)
    if isinstance(inner, Compound) and inner.operator == "floordiv":
        return whole + inner.left // (inner.right * divisor)
    if isinstance(inner, Compound) and inner.operator == "mod":
        count, left_over = _divide(inner.right, divisor)
        if left_over == 0:
            return whole + inner.left // divisor % count
    return whole + Compound("floordiv", rest, divisor).expr


def _mod(size: Size, divisor: Size) -> Size:
    if divisor == 1:
        return 0
    _, rest = _divide(size, divisor)
    if rest == 0 or (nonnegative(rest) and at_most(rest + 1, divisor)):
        return rest
    if found := _common_step(rest, divisor):
        step, coarse, fine = found
        return coarse % _divide(divisor, step)[0] * step + fine
    inner = as_atom(rest)
    is_remainder = isinstance(inner, Compound) and inner.operator == "mod"
    if is_remainder and isinstance(inner, Compound) and _divide(inner.right, divisor)[1] == 0:
        return inner.left % divisor
    return Compound("mod", rest, divisor).expr


def ceildiv(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def round_up(size: Size, multiple: Size) -> Size:
    return ceildiv(size, multiple) * multiple


def minimum(left: Size, right: Size) -> Size:
    if at_most(left, right):
        return left
    return right if at_most(right, left) else Compound("min", left, right).expr


def maximum(left: Size, right: Size) -> Size:
    if at_most(left, right):
        return right
    return left if at_most(right, left) else Compound("max", left, right).expr


def clamp(size: Size, highest: Size) -> Size:
    """``size`` limited to ``[0, highest]``."""
    return maximum(minimum(size, highest), 0)


OPERATORS: dict[str, Callable[[Size, Size], Size]] = {
    "floordiv": lambda a, b: a // b if b != 0 else 0,
    "mod": lambda a, b: a % b if b != 0 else 0,
    "min": minimum,
    "max": maximum,
}


# Rewriting


def substitute(size: Size, values: Mapping[Leaf, Size]) -> Size:
    """``size`` with some unknowns replaced, simplified again."""
    if isinstance(size, int) or leaves(size).isdisjoint(values):
        return size

    def replace(atom: Atom) -> Size:
        if isinstance(atom, Leaf):
            return values.get(atom, atom.expr)
        assert isinstance(atom, Compound)
        if atom.leaves.isdisjoint(values):
            return atom.expr
        return OPERATORS[atom.operator](
            substitute(atom.left, values), substitute(atom.right, values)
        )

    if (atom := as_atom(size)) is not None:
        return replace(atom)
    return recombine(total(product(map(replace, m)) * c for m, c in size.terms.items()))


def recombine(size: Size) -> Size:
    """Undo a split where all its parts are present: ``x // n * n + x % n`` is ``x``."""
    for monomial, scale in terms_of(size).items():
        for position, atom in enumerate(monomial):
            if isinstance(atom, Compound) and atom.operator == "mod":
                factor = polynomial({monomial[:position] + monomial[position + 1 :]: scale})
                quotient = factor * (atom.left // atom.right) * atom.right
                if all(terms_of(size).get(m) == c for m, c in terms_of(quotient).items()):
                    return recombine(size + factor * (atom.left - atom.expr) - quotient)
    return size


def stride_of(size: Size, leaf: Leaf) -> Size | None:
    """How much ``size`` grows per step of ``leaf``, or None if that is not uniform."""
    stride: dict[Monomial, int] = {}
    for monomial, scale in terms_of(size).items():
        others = tuple(atom for atom in monomial if leaf not in atom.leaves)
        if len(others) == len(monomial):
            continue
        if len(others) != len(monomial) - 1 or leaf not in monomial:
            return None
        stride[others] = scale
    return polynomial(stride)


def linearize(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major position of ``index``."""
    flat: Size = 0
    for position, extent in zip(index, shape, strict=True):
        flat = recombine(flat * extent + position)
    return flat


def delinearize(flat: Size, shape: Sequence[Size]) -> tuple[Size, ...]:
    """The index at row-major position ``flat``."""
    if 0 in shape:
        return (0,) * len(shape)
    first = next((axis for axis, extent in enumerate(shape) if extent != 1), len(shape))
    index: list[Size] = [0] * first
    for axis in range(first, len(shape)):
        quotient = flat // product(shape[axis + 1 :])
        index.append(quotient if axis == first else quotient % shape[axis])
    return tuple(index)
