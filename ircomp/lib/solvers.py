"""Determinants and linear systems, by elimination with the largest pivot of each column."""

from __future__ import annotations

from ircomp.ir import INDEX, index
from ircomp.lib.control import repeat
from ircomp.lib.folding import as_extent
from ircomp.lib.formula import Term
from ircomp.lib.movement import concatenate
from ircomp.lib.reductions import arg_extreme, product_of, widened
from ircomp.lib.tensor import Tensor, broadcast_shape, generate
from ircomp.ops.builder import require


def signed_pivots(x: Tensor) -> Tensor:
    """Those of Gaussian elimination, negated where rows were exchanged. Narrow floats give f32."""
    require(x.element.kind == "float", "only real matrices are supported")
    b = x.b
    batch = index.product(x.shape[:-2])
    size = x.shape[-1]
    matrices = widened(x).reshape([batch, size, size])

    def eliminate(done: Term, a: Tensor, spare: Tensor, pivots: Tensor) -> list[Tensor]:
        """What is left of each matrix moves to its first rows and columns."""
        left = as_extent(b, size - 1 - done.value.size)
        candidates = generate(b, [batch, left + 1], lambda n, i: abs(a.at(n, i, 0)))
        best = arg_extreme(candidates, 1, largest=True, keep=False)
        later = a.slice(2, 1, left)

        def reduced(n: Term, i: Term, j: Term) -> Term:
            p = best.at(n).cast(INDEX)
            row = (i + 1).equals(p).select(p.like(0), i + 1)
            pivot = a.at(n, p, 0)
            factor = pivot.equals(0).select(pivot, a.at(n, row, 0) / pivot)
            return later.at(n, row, j) - factor * later.at(n, p, j)

        def signed(_: Term, n: Term) -> Term:
            p = best.at(n).cast(INDEX)
            return p.equals(0).select(a.at(n, p, 0), -a.at(n, p, 0))

        rest = spare.with_window([0, 0, 0], generate(b, [batch, left, left], reduced))
        return [rest, a, pivots.with_window([done.value.size, 0], generate(b, [1, batch], signed))]

    start = [matrices, matrices.zeros(), matrices.zeros([size, batch])]
    pivots: Tensor = repeat(size, start, eliminate)[2]
    return pivots.moveaxis(0, 1).reshape(x.shape[:-1])


def determinant(x: Tensor) -> Tensor:
    return product_of(signed_pivots(x), [-1], keep=False).to(x.element)


def solve(a: Tensor, right: Tensor) -> list[Tensor]:
    """Gauss-Jordan elimination with row exchanges: the solution of ``a @ x = right``, and the
    pivots, which are negated where rows were exchanged."""
    require(a.element.kind == "float", "only real matrices are supported")
    b, size = a.b, a.shape[-1]
    batch = broadcast_shape(b, a.shape[:-2], right.shape[:-2])
    if size == 0:
        return [right.broadcast_to([*batch, *right.shape[-2:]]), a.zeros([*batch, 0])]
    joined = concatenate([x.broadcast_to([*batch, *x.shape[-2:]]) for x in (a, right)], -1)

    def step(k: Term, rows: Tensor, pivots: Tensor) -> list[Tensor]:
        def candidate(*at: Term) -> Term:
            return (at[-1] >= k).select(abs(rows.at(*at, k)), -1)

        best = arg_extreme(generate(b, [*batch, size], candidate), -1, True, keep=False)

        def pivot(*at: Term) -> Term:
            row = best.at(*at[:-1]).cast(k.type)
            value = rows.at(*at[:-1], row, k)
            return at[-1].equals(k).select(row.equals(k).select(value, -value), pivots.at(*at))

        def updated(*at: Term) -> Term:
            *outer, i, j = at
            row = best.at(*outer).cast(k.type)
            source = i.equals(row).select(k, i)
            divisor = rows.at(*outer, row, k)
            scaled = rows.at(*outer, row, j) / divisor
            rest = rows.at(*outer, source, j) - rows.at(*outer, source, k) * scaled
            return i.equals(k).select(scaled, rest)

        return [generate(b, rows.shape, updated), generate(b, pivots.shape, pivot)]

    rows, pivots = repeat(size, [joined, joined.zeros([*batch, size])], step)
    return [rows.slice(-1, size, right.shape[-1]), pivots]
