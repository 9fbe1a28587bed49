"""Affine maps: functions from loop indices to tensor indices."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache

from ircomp.ir.index import Leaf, Size, as_atom, leaves, substitute
from ircomp.records import record

_positions: dict[object, int] = {}
_maps: dict[object, AffineMap] = {}


@cache
def _dim_leaf(position: int) -> Leaf:
    if position:
        _dim_leaf(position - 1)  # Creation order is printing order.
    leaf = Leaf(f"d{position}")
    _positions[leaf] = position
    return leaf


@cache
def _symbol_leaf(position: int) -> Leaf:
    if position:
        _symbol_leaf(position - 1)
    return Leaf(f"s{position}", nonnegative=False)


@cache
def dim(position: int) -> Size:
    return _dim_leaf(position).expr


def dim_leaves(count: int) -> list[Leaf]:
    return [_dim_leaf(position) for position in range(count)]


def symbol(position: int) -> Size:
    return _symbol_leaf(position).expr


def dim_position(size: Size) -> int | None:
    """``n`` if ``size`` is exactly ``dn``."""
    return _positions.get(as_atom(size))


def dims_in(*sizes: Size) -> list[int]:
    """The positions of the dims that the sizes use, in order."""
    return sorted(_positions[leaf] for leaf in leaves(*sizes) if leaf in _positions)


class AffineMap:
    """There is one object for each map, so maps are compared by identity."""

    __slots__ = ("_inverse", "dims", "has_windows", "is_projection", "positions", "results",
                 "symbols", "used")  # fmt: skip
    dims: int
    results: tuple[Size, ...]
    symbols: int
    #: For each result, the dim that it is, or None where it is anything else.
    positions: tuple[int | None, ...]
    #: The dims that the results use, in order.
    used: list[int]
    #: Whether the results are distinct dims and zeros.
    is_projection: bool
    has_windows: bool
    _inverse: AffineMap | None

    def __new__(cls, dims: int, results: tuple[Size, ...], symbols: int = 0) -> AffineMap:
        if found := _maps.get(form := (dims, results, symbols)):
            return found
        self = super().__new__(cls)
        self.dims, self.results, self.symbols = form
        self.positions = tuple(map(dim_position, results))
        self.used = dims_in(*results)
        picked = [position for position, result in zip(self.positions, results) if result != 0]
        self.is_projection = None not in picked and len(set(picked)) == len(picked)
        self.has_windows = any(len(dims_in(result)) > 1 for result in results)
        self._inverse = None
        return _maps.setdefault(form, self)

    def __repr__(self) -> str:
        return str(self)

    @staticmethod
    @cache
    def identity(rank: int) -> AffineMap:
        return AffineMap.select(rank, range(rank))

    @staticmethod
    def select(rank: int, positions: Iterable[int]) -> AffineMap:
        """The map that picks the given dims."""
        return AffineMap(rank, tuple(map(dim, positions)))

    def __call__(self, index: Sequence[Size], symbols: Sequence[Size] = ()) -> tuple[Size, ...]:
        if None not in self.positions and len(index) == self.dims:
            return tuple([index[position] for position in self.positions if position is not None])
        values = {_dim_leaf(n): value for n, value in enumerate(index)}
        values |= {_symbol_leaf(n): value for n, value in enumerate(symbols)}
        return tuple(substitute(result, values) for result in self.results)

    def after(self, first: AffineMap) -> AffineMap:
        """The map that applies ``first``, then this one."""
        return _composed(self, first)

    def covers(self, shape: Sequence[Size]) -> bool:
        """Whether this is a projection that reaches every element of a tensor of ``shape``."""
        reached = (position is not None or n == 1 for position, n in zip(self.positions, shape))
        return self.is_projection and all(reached)

    def inverse(self) -> AffineMap:
        """From results back to dims. A dim that is not a result becomes zero."""
        if self._inverse is None:
            where = {p: axis for axis, p in enumerate(self.positions) if p is not None}
            results = tuple(dim(where[p]) if p in where else 0 for p in range(self.dims))
            self._inverse = AffineMap(len(self.results), results)
        return self._inverse

    def __str__(self) -> str:
        dims = ", ".join(f"d{n}" for n in range(self.dims))
        symbols = ", ".join(f"s{n}" for n in range(self.symbols))
        results = ", ".join(map(str, self.results))
        return f"affine_map<({dims}){f'[{symbols}]' if symbols else ''} -> ({results})>"


@lru_cache(maxsize=4096)
def _composed(second: AffineMap, first: AffineMap) -> AffineMap:
    return AffineMap(first.dims, second(first.results))


@record()
class LoopRoles:
    """The loops of a contraction, by which of its three operands use them.

    Parallel loops are in the result's order. In ``k`` a convolution's window comes first, so the
    last loop of each role is the one along which data is best kept contiguous.
    """

    batch: tuple[int, ...]
    m: tuple[int, ...]
    n: tuple[int, ...]
    k: tuple[int, ...]

    @staticmethod
    def of(maps: Sequence[AffineMap]) -> LoopRoles:
        return LoopRoles._of(*maps)

    @staticmethod
    @lru_cache(maxsize=1024)
    def _of(lhs: AffineMap, rhs: AffineMap, out: AffineMap) -> LoopRoles:
        left = lhs.used
        right = rhs.used
        parallel = [loop for loop in out.positions if loop is not None]
        summed = [loop for loop in range(out.dims) if loop not in parallel]
        return LoopRoles(
            tuple(loop for loop in parallel if (loop in left) == (loop in right)),
            tuple(loop for loop in parallel if loop in left and loop not in right),
            tuple(loop for loop in parallel if loop in right and loop not in left),
            tuple(sorted(summed, key=lambda k: k in lhs.positions and k in rhs.positions)),
        )
