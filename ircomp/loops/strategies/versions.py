"""Further kernels for one contraction, for dynamic extents that turn out small at run time. There,
tiles and panels cost more than the arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ircomp.analysis.bodies import has_windows
from ircomp.errors import Error
from ircomp.ir import Leaf, Size, Symbol, index
from ircomp.loops.nodes import Bounds
from ircomp.loops.strategies import dots
from ircomp.loops.strategies.product import Product
from ircomp.ops.kernel import LOOPS, MEMORY, Kernel
from ircomp.plan.blocking import SUMS, MatrixProblem, needs_pieces
from ircomp.plan.kernels import NARROW
from ircomp.targets import Target


class Condition(NamedTuple):
    """It holds where all ``bounds`` are at least zero, and then some symbols are ``known``."""

    bounds: Bounds
    known: dict[Leaf, Size]


def _is_one(extent: Size) -> Condition:
    symbol = index.as_atom(extent)
    return Condition((extent - 1, 1 - extent), {symbol: 1} if isinstance(symbol, Symbol) else {})


def _is_narrow(p: MatrixProblem, target: Target) -> Condition:
    """Dot products win on few columns, with K long enough to pay for adding up the lanes."""
    return Condition((NARROW - p.n, p.k - p.instruction.lanes(target) * p.n), {})


def _pads_much(p: MatrixProblem, target: Target) -> Condition:
    """Tiles of one vector are slower by a sixth, but pad less."""
    lanes = p.instruction.lanes(target)
    wide, narrow = (index.round_up(p.n, width) for width in (p.vectors * lanes, lanes))
    return Condition((5 * wide - 6 * narrow,), {})


_ONE_ROW, _ONE_COLUMN = "M == 1", "N == 1"
_NARROW, _PADS_MUCH = f"N <= {NARROW} and K >= N * lanes", "5 * tiles(N) >= 6 * vectors(N)"
_FEW_TILES = "few tiles and long K"
_CONDITIONS: dict[str, Callable[[MatrixProblem, Target], Condition]] = {
    _ONE_ROW: lambda problem, target: _is_one(problem.m),
    _ONE_COLUMN: lambda problem, target: _is_one(problem.n),
    _NARROW: _is_narrow,
    _PADS_MUCH: _pads_much,
    _FEW_TILES: lambda problem, target: Condition(needs_pieces(problem, target), {}),
}


def condition(version: Kernel, general: MatrixProblem, target: Target) -> Condition:
    if version.when not in _CONDITIONS:
        listed = ", ".join(f'"{when}"' for when in _CONDITIONS)
        raise Error(f'unknown condition "{version.when}": the conditions are {listed}')
    return _CONDITIONS[version.when](general, target)


def _may_need_pieces(product: Product, problem: MatrixProblem) -> bool:
    """An image is seldom so small that it would be worth the time to compile this."""
    tiles, depth = needs_pieces(problem, product.work.target)
    if has_windows(product.stage.op) or index.at_most(depth, -1):
        return False
    most = index.substitute(tiles, dict.fromkeys(index.leaves(tiles), 1))
    return not index.at_most(most, -1)


def worth_having(product: Product, kernel: Kernel, problem: MatrixProblem) -> list[Kernel]:
    """For the general ``kernel``. What they leave open is still to be planned."""
    plain = Kernel("vector-loops", tasks=LOOPS)
    tile = Kernel("gemm", kernel.instruction, kernel.vectors, kernel.rhs)
    fills_rhs = kernel.sources[1] != MEMORY
    versions = []
    if _is_one(problem.n).known:
        versions.append(replace(plain, when=_ONE_COLUMN))
    if fills_rhs and _is_one(problem.m).known:
        versions.append(replace(plain, when=_ONE_ROW))
    if fills_rhs and not isinstance(problem.n, int):
        is_shallow = index.at_most(problem.k + 1, product.instruction.lanes(product.work.target))
        if not is_shallow and dots.runs_along_k(product, product.lhs()):
            versions.append(replace(tile, when=_NARROW, strategy="dots"))
        if kernel.vectors > 1:
            versions.append(replace(tile, when=_PADS_MUCH, vectors=1))
    if product.fits_instruction and _may_need_pieces(product, problem):
        versions.append(replace(tile, when=_FEW_TILES, tasks=SUMS))
    return versions
