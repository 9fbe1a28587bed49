"""Fourier transforms, as products with a matrix. A last axis holds real and imaginary parts."""

from __future__ import annotations

import math

from ircomp.ir import F64, Size, index
from ircomp.lib.contraction import matmul
from ircomp.lib.folding import as_extent
from ircomp.lib.formula import Term, size_term
from ircomp.lib.reductions import widened
from ircomp.lib.tensor import Tensor, generate


def dft(x: Tensor, axis: int, length: Size, count: Size, inverse: bool = False) -> Tensor:
    """The first ``count`` terms. The axis is cut, or padded with zeros, to ``length`` first."""
    b, axis, wide = x.b, x.axis(axis), widened(x)
    wide = wide.slice(axis, 0, index.minimum(x.shape[axis], length))
    size = size_term(b, length)

    def root(n: Term, part: Term) -> Term:
        angle = n.cast(F64) / size.cast(F64) * (math.tau if inverse else -math.tau)
        value = part.equals(0).select(angle.math("cos"), angle.math("sin"))
        return (value / size.cast(F64) if inverse else value).cast(wide.element)

    def factor(j: Term, given: Term, k: Term, part: Term) -> Term:
        value = roots.at((j * k).op("arith.remui", size), given ^ part)
        return (given > part).select(-value, value)

    roots = generate(b, [length, 2], root)
    matrix = generate(b, [wide.shape[axis], x.shape[-1], count, 2], factor)
    moved = wide.moveaxis(axis, -2)
    rows = moved.reshape([*moved.shape[:-2], index.product(moved.shape[-2:])])
    product = matmul(rows, matrix.reshape([rows.shape[-1], 2 * count]))
    return product.reshape([*moved.shape[:-2], count, 2]).moveaxis(-2, axis).to(x.element)


def frames(x: Tensor, length: Size, step: Size) -> Tensor:
    """From batch, time and parts to batch, frames, time within a frame and parts."""
    batch, time, parts = x.shape
    hop = size_term(x.b, step)
    shape = [batch, as_extent(x.b, (time - length) // step + 1), length, parts]
    return generate(x.b, shape, lambda n, frame, t, part: x.at(n, frame * hop + t, part))
