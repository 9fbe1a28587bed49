"""Symbolic integers: sizes, affine maps and addresses all use this one algebra.

A ``Size`` is a plain ``int`` or an ``Expr``, a polynomial whose atoms are loop variables, symbols,
and the quotients, remainders and extremes that would not simplify. Arithmetic keeps a normal form,
and there is one object for each form, so ``==`` is identity and what is found out about a size is
found once. Divisors are taken to be positive, and division rounds down.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from operator import attrgetter, mul
from typing import Any, TypeAlias, TypeVar

from ircomp.errors import Error
from ircomp.ir.limits import MAX_SIZE_TERMS

T = TypeVar("T")

#: A size whose atoms nest deeper than this is named: see ``Compound.is_named``.
_DEEPEST = 3
#: Nested quotients are merged up to this divisor, far from where 64 bits would wrap.
_LARGEST_DIVISOR = 2**32

_serials = itertools.count()
_by_key, _by_age, _leaves_of = attrgetter("key"), attrgetter("serial"), attrgetter("leaves")
_varies = attrgetter("varies")
_NO_LEAVES: frozenset[Leaf] = frozenset()


class Atom:
    """A factor of a polynomial's term. Atoms are ordered by ``key``."""

    __slots__ = ("depth", "expr", "forms", "key", "leaves", "serial", "varies")
    key: tuple[Any, ...]
    leaves: frozenset[Leaf]
    #: How many levels of other atoms lie inside, and whether a loop variable does.
    depth: int
    varies: bool
    expr: Expr
    #: Those of its newest leaf: its number, and the one object for each form in which no leaf is
    #: newer. Kept there, a form goes when that leaf does.
    serial: int
    forms: dict[Hashable, Expr]

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key


class Leaf(Atom):
    """An unknown. With an ``extent`` it lies in ``[0, extent)``."""

    __slots__ = ("extent", "name", "nonnegative")

    def __init__(self, name: str, extent: Size | None = None, nonnegative: bool = True) -> None:
        self.name, self.extent, self.nonnegative = name, extent, nonnegative
        self.serial = next(_serials)
        self.forms = {}
        self.key = (0, self.serial)
        self.leaves = frozenset((self,))
        self.depth = 0
        self.varies = extent is not None
        self.expr = Expr({(self,): 1}, self.leaves, self)

    @property
    def count(self) -> Size:
        """The extent of a loop's variable, which always has one."""
        assert self.extent is not None
        return self.extent

    def __repr__(self) -> str:
        return self.name


class Compound(Atom):
    """``floordiv``, ``mod``, ``min`` or ``max`` of two sizes. ``_compound`` makes them."""

    __slots__ = ("bounds", "is_named", "left", "operator", "right")

    def __init__(self, operator: str, left: Size, right: Size) -> None:
        self.operator, self.left, self.right = operator, left, right
        self.key = (1, operator, _key(left), _key(right))
        self.leaves = leaves(left, right)
        newest = max(self.leaves, key=_by_age)
        self.serial, self.forms = newest.serial, newest.forms
        self.varies = any(leaf.varies for leaf in self.leaves)
        depth = 1 + max((atom.depth for atom in atoms(left, right)), default=0)
        #: Each layer of a network may wrap the size that it is given. The algebra does not look
        #: inside a named atom, and knows only its range, so no question takes many steps.
        self.is_named = depth > _DEEPEST and not self.varies
        self.depth = 0 if self.is_named else depth
        self.expr = Expr({(self,): 1}, self.leaves, self)
        #: The lower and the upper bound, once they are known.
        self.bounds: dict[bool, Size | None] = {}
        if self.is_named:
            high = _bound_of_compound(self, upper=True)
            self.bounds[True] = high if isinstance(high, int) else None
            self.bounds[False] = _least(_bound_of_compound(self, upper=False))

    def __repr__(self) -> str:
        return text(self.expr)


Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A polynomial that is not constant. ``polynomial`` makes them."""

    __slots__ = ("atom", "known", "leaves", "terms")

    def __init__(
        self, terms: dict[Monomial, int], leaves: frozenset[Leaf], atom: Atom | None = None
    ) -> None:
        self.terms, self.leaves = terms, leaves
        #: The atom that it is, if it is just one.
        self.atom = atom
        #: The answers of ``remembered`` functions.
        self.known: dict[Hashable, Any] = {}

    def __add__(self, other: Size) -> Size:
        if isinstance(other, int):
            return _plus(self, other) if other else self
        terms = self.terms.copy()
        for monomial, scale in other.terms.items():
            terms[monomial] = terms.get(monomial, 0) + scale
        return polynomial(terms)

    def __sub__(self, other: Size) -> Size:
        if isinstance(other, int):
            return _plus(self, -other) if other else self
        terms = self.terms.copy()
        for monomial, scale in other.terms.items():
            terms[monomial] = terms.get(monomial, 0) - scale
        return polynomial(terms)

    def __rsub__(self, other: Size) -> Size:
        return self * -1 + other

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            return self if other == 1 else _times(self, other)
        if not (self.atom and other.atom) and _length(self) * _length(other) > MAX_SIZE_TERMS:
            raise Error("a size is too intricate a product of others")
        product: dict[Monomial, int] = {}
        for (a, x), (b, y) in itertools.product(self.terms.items(), other.terms.items()):
            monomial = tuple(sorted(a + b, key=_by_key))
            product[monomial] = product.get(monomial, 0) + x * y
        return polynomial(product)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __floordiv__(self, other: Size) -> Size:
        return _quotient(self, other) if isinstance(other, int) else _floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return _remainder(self, other) if isinstance(other, int) else _mod(self, other)

    def __rmod__(self, other: Size) -> Size:
        return _mod(other, self)

    def __repr__(self) -> str:
        return text(self)


Size: TypeAlias = int | Expr


def polynomial(terms: dict[Monomial, int]) -> Size:
    """It may keep ``terms``, whose order then depends on the way that first led to them."""
    if 0 in terms.values():
        terms = {monomial: scale for monomial, scale in terms.items() if scale}
    if len(terms) <= 1:
        monomial, scale = next(iter(terms.items()), ((), 0))
        if not monomial:
            return scale
        if scale == 1 and len(monomial) == 1:
            return monomial[0].expr
    form = frozenset(terms.items())
    factors = [*itertools.chain(*terms)]
    forms = max(factors, key=_by_age).forms
    return forms.get(form) or forms.setdefault(
        form, Expr(terms, _NO_LEAVES.union(*map(_leaves_of, factors)))
    )


def _compound(operator: str, left: Size, right: Size) -> Expr:
    form = (operator, left, right)
    forms = max(leaves(left, right), key=_by_age).forms
    return forms.get(form) or forms.setdefault(form, Compound(*form).expr)


def remembered(function: Callable[..., T]) -> Callable[..., T]:
    """For a function of an ``Expr`` and of numbers. The answer lives as long as the ``Expr``."""

    def lookup(size: Expr, *numbers: int) -> T:
        key = (function, numbers)
        if key not in size.known:
            size.known[key] = function(size, *numbers)
        return size.known[key]  # type: ignore[no-any-return]

    return lookup


@remembered
def _plus(size: Expr, number: int) -> Size:
    return polynomial(size.terms | {(): size.terms.get((), 0) + number})


@remembered
def _times(size: Expr, number: int) -> Size:
    return polynomial({monomial: scale * number for monomial, scale in size.terms.items()})


@remembered
def _length(size: Expr) -> int:
    return sum(len(monomial) + 1 for monomial in size.terms)


def terms_of(size: Size) -> Mapping[Monomial, int]:
    return {(): size} if isinstance(size, int) else size.terms


@remembered
def in_order(size: Expr) -> list[tuple[Monomial, int]]:
    """The terms, in an order that is the same in every run."""
    return sorted(size.terms.items(), key=lambda term: tuple(map(_by_key, term[0])))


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
    return math.prod(sizes)


def leaves(*sizes: Size) -> frozenset[Leaf]:
    """The unknowns that the sizes depend on."""
    found: frozenset[Leaf] = frozenset()
    for size in sizes:
        if isinstance(size, Expr):
            found = found | size.leaves if found else size.leaves
    return found


def atoms(*sizes: Size) -> list[Atom]:
    """The factors of the sizes' terms, without what lies inside those."""
    return [atom for size in sizes for monomial in terms_of(size) for atom in monomial]


def as_atom(size: Size) -> Atom | None:
    """The atom that ``size`` is, if it is just one."""
    return size.atom if isinstance(size, Expr) else None


def _key(size: Size) -> tuple[Any, ...]:
    return (((), size),) if isinstance(size, int) else _key_of_terms(size)


@remembered
def _key_of_terms(size: Expr) -> tuple[Any, ...]:
    return tuple((tuple(map(_by_key, monomial)), scale) for monomial, scale in in_order(size))


def text(size: Size, name: Callable[[Any], str] | None = None) -> str:
    """In the syntax of an affine map, with ``name`` for each unknown and each named atom."""

    def grouped(part: Size) -> str:
        is_plain = isinstance(part, int) or isinstance(as_atom(part), Leaf)
        return text(part, name) if is_plain else f"({text(part, name)})"

    def spelled(atom: Atom) -> str:
        if isinstance(atom, Leaf):
            return name(atom) if name else atom.name
        assert isinstance(atom, Compound)
        if atom.is_named and name:
            return name(atom)
        if atom.operator in ("min", "max"):
            return f"{atom.operator}({text(atom.left, name)}, {text(atom.right, name)})"
        return f"{grouped(atom.left)} {atom.operator} {grouped(atom.right)}"

    result = ""
    for monomial, scale in sorted(terms_of(size).items(), key=lambda term: (not term[0], term[0])):
        alone = len(monomial) == 1 and scale == 1
        factors = [spelled(atom) if alone else grouped(atom.expr) for atom in monomial]
        shown = abs(scale) if result else scale
        factors += [str(shown)] if shown != 1 or not factors else []
        if result:
            result += " - " if scale < 0 else " + "
        result += " * ".join(factors)
    return result


# Bounds


def _atom_bound(atom: Atom, upper: bool) -> Size | None:
    if isinstance(atom, Leaf):
        if upper:
            return None if atom.extent is None else atom.extent - 1
        return 0 if atom.nonnegative else None
    assert isinstance(atom, Compound)
    if upper not in atom.bounds:
        atom.bounds[upper] = _bound_of_compound(atom, upper)
    return atom.bounds[upper]


def _bound_of_compound(atom: Compound, upper: bool) -> Size | None:
    if atom.operator == "mod":
        return atom.right - 1 if upper else 0
    left = bound(atom.left, upper)
    if atom.operator == "floordiv":
        if not upper and (isinstance(atom.right, Expr) or not atom.varies):
            return 0 if nonnegative(atom.left) else None
        if not atom.varies:
            return atom.expr
        return None if left is None else left // atom.right
    right = bound(atom.right, upper)
    if (atom.operator == "min") == upper:  # Either side bounds it; a number says more.
        return right if left is None or isinstance(right, int) else left
    if isinstance(left, int) and isinstance(right, int):
        return max(left, right) if upper else min(left, right)
    return 0 if not upper and nonnegative(atom.left) and nonnegative(atom.right) else None


def _bound_atoms(size: Expr, upper: bool, all_atoms: bool) -> Size | None:
    """Put bounds in place of all atoms, or of those that vary."""
    terms: dict[Monomial, int] = {}
    for monomial, scale in size.terms.items():
        if not (all_atoms or any(map(_varies, monomial))):
            terms[monomial] = terms.get(monomial, 0) + scale
            continue
        if len(monomial) > 1:
            lows = [_atom_bound(atom, False) for atom in monomial]
            if any(low is None or not nonnegative(low) for low in lows):
                return None
        part: Size = 1
        for atom in monomial:
            is_bounded = all_atoms or atom.varies
            factor = _atom_bound(atom, upper == (scale > 0)) if is_bounded else atom.expr
            if factor is None:
                return None
            part = part * factor
        for own, times in terms_of(part).items():
            terms[own] = terms.get(own, 0) + times * scale
    return polynomial(terms)


_bound_of_loops = remembered(lambda size, upper: _bound_atoms(size, upper, all_atoms=False))


def bound(size: Size, upper: bool) -> Size | None:
    """An upper or lower bound in terms of symbols alone, or None if there is none to be found."""
    return size if isinstance(size, int) else _bound_of_loops(size, upper)


def _least(size: Size | None) -> int | None:
    """A number that a size without loop variables is never below."""
    for _ in range(_DEEPEST + 1):  # Each round opens one level of nested atoms.
        if isinstance(size, Expr):
            size = _bound_atoms(size, upper=False, all_atoms=True)
    return size if isinstance(size, int) else None


def _without_rounding(size: Expr) -> Size | None:
    """A size that is at least zero only if this one is, with its quotients multiplied out.

    ``x // n`` lies between ``(x - n + 1) / n`` and ``x / n``, and an integer above -1 is at least
    zero. This is what relates the sizes before and after a stride.
    """
    quotients = {
        atom: atom.right
        for atom in (monomial[0] for monomial in size.terms if len(monomial) == 1)
        if isinstance(atom, Compound) and atom.operator == "floordiv" and not atom.is_named
        if isinstance(atom.right, int) and atom.right > 0
    }
    if not quotients:
        return None
    multiple = math.lcm(*quotients.values())
    scaled = size * multiple + (multiple - 1)
    for atom, divisor in quotients.items():
        scale = size.terms[atom,] * multiple
        dividend = atom.left - (divisor - 1) if scale > 0 else atom.left
        scaled += dividend * (scale // divisor) - atom.expr * scale
    return scaled


@remembered
def _is_nonnegative(size: Expr) -> bool:
    low = bound(size, upper=False)
    if not isinstance(low, Expr):
        return low is not None and low >= 0
    if low is not size:
        return _is_nonnegative(low)
    if (least := _least(low)) is not None and least >= 0:
        return True
    exact = _without_rounding(low)
    return exact is not None and nonnegative(exact)


def nonnegative(size: Size) -> bool:
    """Whether ``size >= 0`` can be proved."""
    return size >= 0 if isinstance(size, int) else _is_nonnegative(size)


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
    for shared, number in sorted(
        steps - {((), 1)}, key=lambda s: (len(s[0]), s[1], s[0]), reverse=True
    ):
        step = polynomial({shared: number})
        coarse, fine = _divide(size, step)
        if coarse != 0 and nonnegative(fine) and at_most(fine + 1, step):
            return step, coarse, fine
    return None


def _opened(size: Size) -> Compound | None:
    """The compound atom that ``size`` is, if the algebra may look inside."""
    atom = as_atom(size)
    return atom if isinstance(atom, Compound) and not atom.is_named else None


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
    offset = terms_of(rest).get((), 0)
    inner = _opened(rest - offset)
    if inner and inner.operator == "floordiv":
        # So the size after any number of strides is one quotient.
        both = inner.right * divisor
        can_merge = 0 < both <= _LARGEST_DIVISOR if isinstance(both, int) else offset == 0
        if can_merge:
            return whole + (inner.left + inner.right * offset) // both
    if inner and inner.operator == "mod" and offset == 0:
        count, left_over = _divide(inner.right, divisor)
        if left_over == 0:
            return whole + inner.left // divisor % count
    return whole + _compound("floordiv", rest, divisor)


def _mod(size: Size, divisor: Size) -> Size:
    if divisor == 1:
        return 0
    _, rest = _divide(size, divisor)
    if rest == 0 or (nonnegative(rest) and at_most(rest + 1, divisor)):
        return rest
    if found := _common_step(rest, divisor):
        step, coarse, fine = found
        return coarse % _divide(divisor, step)[0] * step + fine
    inner = _opened(rest)
    if inner and inner.operator == "mod" and _divide(inner.right, divisor)[1] == 0:
        return inner.left % divisor
    return _compound("mod", rest, divisor)


_quotient, _remainder = remembered(_floordiv), remembered(_mod)


def ceildiv(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def round_up(size: Size, multiple: Size) -> Size:
    return ceildiv(size, multiple) * multiple


def minimum(left: Size, right: Size) -> Size:
    if at_most(left, right):
        return left
    return right if at_most(right, left) else _compound("min", left, right)


def maximum(left: Size, right: Size) -> Size:
    if at_most(left, right):
        return right
    return left if at_most(right, left) else _compound("max", left, right)


def clamp(size: Size, highest: Size) -> Size:
    """``size`` limited to ``[0, highest]``."""
    return maximum(minimum(size, highest), 0)


def select(flag: Size, if_one: Size, if_zero: Size) -> Size:
    """``flag`` must be 1 or 0."""
    return if_zero + flag * (if_one - if_zero)


OPERATORS: dict[str, Callable[[Size, Size], Size]] = {
    "floordiv": lambda a, b: a // b if b != 0 else 0,
    "mod": lambda a, b: a % b if b != 0 else 0,
    "min": minimum,
    "max": maximum,
}


# Rewriting


def substitute(size: Size, values: Mapping[Leaf, Size]) -> Size:
    """``size`` with some unknowns replaced, simplified again."""
    if isinstance(size, int) or values.keys().isdisjoint(size.leaves):
        return size
    return _substituted(size, values, {})


def _substituted(size: Size, values: Mapping[Any, Size], known: dict[Atom, Size]) -> Size:
    """``known`` has the compound atoms that are done, since one may stand in many others."""
    if isinstance(size, int):
        return size
    terms: dict[Monomial, int] = {}
    for monomial, scale in size.terms.items():
        kept: Monomial = ()
        factor: Size = 1
        for atom in monomial:
            if values.keys().isdisjoint(atom.leaves):
                kept += (atom,)
                continue
            if isinstance(atom, Compound) and atom not in known:
                sides = (_substituted(side, values, known) for side in (atom.left, atom.right))
                known[atom] = OPERATORS[atom.operator](*sides)
            new = known[atom] if isinstance(atom, Compound) else values[atom]
            factor = new if factor == 1 else factor * new
        if size.atom:
            return size if kept else factor
        for own, times in terms_of(factor).items():
            joined = tuple(sorted(own + kept, key=_by_key)) if own and kept else own or kept
            terms[joined] = terms.get(joined, 0) + times * scale
    return recombine(polynomial(terms))


def recombine(size: Size) -> Size:
    """Undo a split where all its parts are present: ``x // n * n + x % n`` is ``x``."""
    return size if isinstance(size, int) else _recombined(size)


@remembered
def _recombined(size: Expr) -> Size:
    if not any(atom.depth for monomial in size.terms for atom in monomial):
        return size
    for monomial, scale in in_order(size):
        for position, atom in enumerate(monomial):
            if isinstance(atom, Compound) and atom.operator == "mod" and not atom.is_named:
                factor = polynomial({monomial[:position] + monomial[position + 1 :]: scale})
                quotient = factor * (atom.left // atom.right) * atom.right
                if all(size.terms.get(m) == c for m, c in terms_of(quotient).items()):
                    return recombine(size + factor * (atom.left - atom.expr) - quotient)
    return size


def stride_of(size: Size, leaf: Leaf) -> Size | None:
    """How much ``size`` grows per step of ``leaf``, or None if that is not uniform."""
    if isinstance(size, int) or leaf not in size.leaves:
        return 0
    stride: dict[Monomial, int] = {}
    for monomial, scale in size.terms.items():
        others = tuple(atom for atom in monomial if leaf not in atom.leaves)
        if len(others) == len(monomial):
            continue
        if len(others) != len(monomial) - 1 or leaf not in monomial:
            return None
        stride[others] = scale
    return polynomial(stride)


def linearize(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major position of ``index``."""
    if len(index) == 1:
        return recombine(index[0])
    flat: Size = 0
    if not any(atom.depth for atom in atoms(*index)):  # There is nothing to recombine.
        strides = itertools.accumulate([1, *reversed(shape)], mul)
        return recombine(total(map(mul, reversed(index), strides)))
    for position, extent in zip(index, shape, strict=True):
        flat = recombine(flat * extent + position)
    return flat


def delinearize(flat: Size, shape: Sequence[Size]) -> tuple[Size, ...]:
    """The index at row-major position ``flat``."""
    if 0 in shape:
        return (0,) * len(shape)
    if len(shape) == 1:
        return (0 if shape[0] == 1 else flat,)
    first = next((axis for axis, extent in enumerate(shape) if extent != 1), len(shape))
    index: list[Size] = [0] * first
    for axis in range(first, len(shape)):
        quotient = flat // product(shape[axis + 1 :])
        index.append(quotient if axis == first else quotient % shape[axis])
    return tuple(index)
