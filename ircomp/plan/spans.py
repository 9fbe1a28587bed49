"""Ranges of indices whose ends depend on the counters of loops, and their sizes over all steps."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple, TypeAlias

import numpy as np

from ircomp.analysis.access import as_int, on_arrays
from ircomp.ir import Leaf, Size, index
from ircomp.ir.index import Compound

#: A union with more quotients and extremes than this becomes the whole axis.
_MOST_COMPOUNDS = 40
#: Steps that are gone through one by one, and how often a longer range is cut before sampling it.
_LISTED_STEPS, _MOST_CUTS = 1 << 14, 200


class Span(NamedTuple):
    start: Size
    stop: Size

    @property
    def size(self) -> Size:
        return self.stop - self.start


Box: TypeAlias = tuple[Span, ...]


def whole(shape: Sequence[Size]) -> Box:
    return tuple(Span(0, extent) for extent in shape)


def shape_of(box: Box) -> list[Size]:
    return [span.size for span in box]


def compounds(*sizes: Size) -> Iterator[Compound]:
    for atom in index.atoms(*sizes):
        if isinstance(atom, Compound):
            yield atom
            yield from compounds(atom.left, atom.right)


def ends(size: Size, ranges: Mapping[Leaf, Span]) -> tuple[Size, Size] | None:
    """The least and the greatest that ``size`` may be while its variables stay in ``ranges``."""
    low: Size = 0
    high: Size = 0
    for monomial, scale in index.terms_of(size).items():
        moving = [atom for atom in monomial if not atom.leaves.isdisjoint(ranges)]
        factor = index.product(atom.expr for atom in monomial if atom not in moving) * scale
        found = _atom_ends(moving[0], ranges) if moving else (1, 1)
        rising = not moving or index.nonnegative(factor)
        if found is None or len(moving) > 1 or not (rising or index.nonnegative(-factor)):
            return None
        least, greatest = found if rising else reversed(found)
        low, high = low + factor * least, high + factor * greatest
    return low, high


def _atom_ends(atom: index.Atom, ranges: Mapping[Leaf, Span]) -> tuple[Size, Size] | None:
    if isinstance(atom, Leaf):
        return ranges[atom].start, ranges[atom].stop - 1
    assert isinstance(atom, Compound)
    left, right = ends(atom.left, ranges), ends(atom.right, ranges)
    if not left or not right or (atom.operator in ("floordiv", "mod") and right[0] != right[1]):
        return None
    (low, high), divisor, apply = left, right[0], index.OPERATORS[atom.operator]
    if atom.operator == "mod" and low // divisor != high // divisor:
        # If the range wraps around, these come to 0 and divisor - 1.
        least = index.maximum(low - high // divisor * divisor, 0)
        return least, index.minimum(high - low // divisor * divisor, divisor - 1)
    return apply(low, right[0]), apply(high, right[1])


def reach(size: Size, ranges: Mapping[Leaf, Span], extent: Size, may_miss: bool) -> Span:
    """The part of an axis that holds every index ``size``, or each that does not miss the axis."""
    leaf = index.as_atom(size)
    if isinstance(leaf, Leaf) and leaf in ranges and (leaf.extent == extent or not may_miss):
        return ranges[leaf]
    low, high = ends(size, ranges) or (0, extent - 1)
    start, stop = index.clamp(low, extent), index.clamp(high + 1, extent)
    in_order = index.at_most(low, high + 1)
    return Span(start, stop if in_order else index.maximum(stop, start))


def union(spans: Iterable[Span], extent: Size) -> Span:
    distinct = dict.fromkeys(spans)
    if Span(0, extent) in distinct:
        return Span(0, extent)
    starts, stops = zip(*distinct)
    span = Span(reduce(index.minimum, starts), reduce(index.maximum, stops))
    return span if sum(1 for _ in compounds(*span)) <= _MOST_COMPOUNDS else Span(0, extent)


# Counting


class Tally(NamedTuple):
    """A box's elements summed over all steps, and in its largest step."""

    total: int
    largest: int
    exact: bool = True


def tally(shape: Sequence[Size], counters: Sequence[Leaf]) -> Tally:
    """``shape`` depends on ``counters`` alone. Axes that share no counter are counted apart."""
    parts: dict[frozenset[Leaf], list[Size]] = {}
    for size in shape:
        linked = [used for used in parts if used & index.leaves(size) or used == index.leaves(size)]
        sizes = [size, *(other for used in linked for other in parts.pop(used))]
        parts[index.leaves(*sizes)] = sizes
    found = [_Counter().count(sizes, sorted(used)) for used, sizes in parts.items()]
    idle = math.prod(as_int(leaf.extent) for leaf in set(counters) - index.leaves(*shape))
    total, largest = math.prod(x.total for x in found), math.prod(x.largest for x in found)
    return Tally(idle * total, largest, all(part.exact for part in found))


class _Counter:
    """Sizes repeat with some period, except near edges. So a long range of steps is cut into
    periods, and then into halves until the algebra finds that a part's periods are all alike."""

    def __init__(self) -> None:
        self.cuts = 0

    def count(self, shape: Sequence[Size], counters: Sequence[Leaf]) -> Tally:
        used = sorted(index.leaves(*shape))
        steps = math.prod(as_int(leaf.extent) for leaf in counters)
        if not used or not steps:
            volume = math.prod(map(as_int, shape)) if steps else 0
            return Tally(steps * volume, volume)
        distinct = math.prod(as_int(leaf.extent) for leaf in used)
        if distinct <= _LISTED_STEPS or self.cuts >= _MOST_CUTS:
            return _listed(shape, used, steps)
        self.cuts += 1
        leaf = max(used, key=lambda leaf: as_int(leaf.extent))
        others = [other for other in counters if other is not leaf]
        extent = as_int(leaf.extent)
        period = _period(shape, leaf)
        if not 1 < period <= extent // 2:
            period = extent // 2
            pieces = [(0, 1, period), (period, 1, extent - period)]
        else:
            pieces = [(0, extent // period, period), (extent - extent % period, 1, extent % period)]
        found = []
        for first, *extents in pieces:
            coarse, fine = (Leaf("step", n) for n in extents)
            step = first + fine.expr + (coarse.expr * period if extents[0] > 1 else 0)
            part = [_factored(index.substitute(size, {leaf: step})) for size in shape]
            found.append(self.count(part, [*others, coarse, fine]))
        totals, largest, exact = zip(*found)
        return Tally(sum(totals), max(largest), all(exact))


def _factored(size: Size) -> Size:
    """With ``max(x + a, x + b)`` as ``x + max(a, b)``, so that ``x`` may cancel."""

    def factor(atom: index.Atom) -> Size:
        if not isinstance(atom, Compound):
            return atom.expr
        left, right = _factored(atom.left), _factored(atom.right)
        shared = index.terms_of(left).items() & index.terms_of(right).items()
        common = index.polynomial(dict(shared)) if atom.operator in ("min", "max") else 0
        return common + index.OPERATORS[atom.operator](left - common, right - common)

    return index.total(index.product(map(factor, m)) * c for m, c in index.terms_of(size).items())


def _period(shape: Sequence[Size], leaf: Leaf) -> int:
    """After how many steps of ``leaf`` the innermost quotients have all grown by whole numbers."""
    periods = [
        atom.right // math.gcd(atom.right, stride)
        for atom in compounds(*shape)
        if atom.operator in ("floordiv", "mod") and isinstance(atom.right, int)
        if isinstance(stride := index.stride_of(atom.left, leaf), int)
    ]
    return math.lcm(*periods)


def _listed(shape: Sequence[Size], used: Sequence[Leaf], steps: int) -> Tally:
    extents = [as_int(leaf.extent) for leaf in used]
    exact = math.prod(extents) <= _LISTED_STEPS
    if exact:
        points = np.indices(extents).reshape(len(used), -1)
    else:
        points = np.random.default_rng(0).integers(0, extents, (_LISTED_STEPS, len(used))).T
    values = dict(zip(used, points))
    volumes = np.asarray(math.prod(on_arrays(size, values).astype(object) for size in shape))
    return Tally(int(volumes.sum()) * steps // volumes.size, int(volumes.max()), exact)
