"""Grids of coordinates."""

from __future__ import annotations

from ircomp import lib
from ircomp.frontends.onnx.readers import reads, sizes
from ircomp.lib.formula import Term
from ircomp.lib.tensor import Tensor
from ircomp.ops.builder import require


@reads("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int) -> Tensor:
    """The op's function body squeezes a batch of 1 away, and then fails."""
    b, shape = theta.b, [lib.as_extent(theta.b, n) for n in sizes(size)]
    require(len(shape) in (4, 5), "its size must have 4 or 5 elements")
    extents, rank = shape[2:], len(shape) - 2
    matrices = lib.widened(theta).reshape([shape[0], rank, rank + 1])

    def coordinate(n: Term, *at: Term) -> Term:
        *pixel, row = at
        total = matrices.at(n, row, rank)
        for column, (i, extent) in enumerate(zip(pixel[::-1], extents[::-1])):
            place, count = i.cast(total.type), lib.size_term(b, extent).cast(total.type)
            unit = place * 2 / (count - 1).max(1) if align_corners else (place * 2 + 1) / count
            total += matrices.at(n, row, column) * (unit - 1)
        return total.cast(theta.element)

    return lib.generate(b, [shape[0], *extents, rank], coordinate)
