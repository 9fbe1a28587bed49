"""Inverses, determinants and linear systems, which models use on small matrices."""

from __future__ import annotations

from ircomp import lib
from ircomp.frontends.torch.readers import READERS, Node, reads
from ircomp.ir import I1, I32
from ircomp.lib import Tensor, solvers
from ircomp.lib.activations import sign
from ircomp.ops.control import Assert


def _identity(like: Tensor) -> Tensor:
    return lib.generate(like.b, like.shape[-2:], lambda i, j: i.equals(j).cast(I1)).to(like.element)


def _first_zero(pivots: Tensor) -> Tensor:
    """LAPACK's ``info``: which pivot is zero, from 1, or 0 if none is."""
    if pivots.shape[-1] == 0:
        return lib.full(pivots.b, pivots.shape[:-1], I32, 0)
    zeros = lib.apply(lambda p: p.equals(0).cast(I32), pivots)
    place = lib.arg_extreme(zeros, -1, True, keep=False).to(I32)
    return (place + 1) * lib.maximum_of(zeros, [-1], False)


@reads("_linalg_check_errors")
def check_info(info: Tensor, name: str, *, is_matrix: bool = True) -> None:
    worst = lib.maximum_of(info, range(info.rank), False).at().max(0)
    info.b.add(Assert(f"{name}: a matrix is singular"), [worst.equals(0).value])


@reads("linalg_inv_ex")
def inverse(a: Tensor, *, check_errors: bool) -> list[Tensor]:
    result, _, _, info = solve(a, _identity(a).unsqueeze(*range(a.rank - 2)), True, check_errors)
    assert result and info
    return [result, info]


def solve(a: Tensor, right: Tensor, left: bool, check_errors: bool) -> list[Tensor | None]:
    result, pivots = solvers.solve(*(x if left else x.moveaxis(-1, -2) for x in (a, right)))
    own = a.unsqueeze(*range(result.rank - a.rank)).shape[:-1]  # It may have been broadcast.
    info = _first_zero(pivots.window([0] * pivots.rank, own).reshape(a.shape[:-1]))
    if check_errors:
        check_info(info, "solving")
    return [result if left else result.moveaxis(-1, -2), None, None, info]


@reads("_linalg_solve_ex")
def solve_system(
    a: Tensor, right: Tensor, *, left: bool, check_errors: bool, node: Node
) -> list[Tensor | None]:
    is_vector = node.fx.meta["val"][0].dim() == a.rank - 1
    result, *rest = solve(a, right.unsqueeze(-1) if is_vector else right, left, check_errors)
    assert result
    return [result.reshape(result.shape[:-1]) if is_vector else result, *rest]


@reads("linalg_solve_triangular")
def solve_triangular(
    a: Tensor, right: Tensor, *, upper: bool, left: bool, unitriangular: bool
) -> Tensor | None:
    if unitriangular:
        a = lib.triangle(a, 1 if upper else -1, upper) + _identity(a)
    else:
        a = lib.triangle(a, 0, upper)
    return solve(a, right, left, False)[0]


READERS["_linalg_det"] = solvers.determinant


@reads("_linalg_slogdet")
def sign_and_logarithm(a: Tensor) -> list[Tensor]:
    factors = solvers.signed_pivots(a)
    signs = lib.apply(lambda x: sign(x, keeps_nan=False), factors)
    sizes = lib.apply(lambda x: abs(x).math("log"), factors)
    return [lib.product_of(signs, [-1], False), lib.sum_of(sizes, [-1], False)]
