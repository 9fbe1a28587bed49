"""A stage of the fast Fourier transform, and Winograd's transforms for 6×6 tiles of 3×3 filters."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ircomp.frontends.mlir.clauses import Clauses, lowers
from ircomp.ir import INDEX, AffineMap, Array, Size, TensorType, Value, affine, index
from ircomp.lib.formula import Term, compute, element_at, loop_index, multiply_add, on_terms
from ircomp.ops import build
from ircomp.ops.builder import require


@lowers("iree_linalg_ext.fft")
def _butterflies(c: Clauses) -> Sequence[Value]:
    """The operands are the stage, and perhaps the real and imaginary twiddle factors."""
    c.takes(range(1, 4, 2), 2)
    b = c.b
    rank = len(c.outs[0].shape)
    stage = Term(c.b, c.r.check(c.ins[0], INDEX))
    require(rank and c.outs[0].element.kind == "float", "expected floats with a dimension")
    half = stage.like(1).op("arith.shli", stage - 1)

    def formula(real: Term, _: Term) -> list[Term]:
        *outer, i = (loop_index(b, loop) for loop in range(rank))
        angle = (i & (half - 1)).to(real.type) * -math.pi / half.to(real.type)
        given = [element_at(b, factors, [i & (half - 1)]) for factors in c.ins[1:]]
        cos, sin = given or (angle.op("math.cos"), angle.op("math.sin"))
        x, y = (element_at(b, part, [*outer, i | half]) for part in c.outs)
        even = [element_at(b, part, [*outer, i & ~half]) for part in c.outs]
        odd = cos * x - sin * y, cos * y + sin * x
        return [(i & half).equals(0).select(u + t, u - t) for u, t in zip(even, odd)]

    outs = [build.empty(b, out.shape, out.element) for out in c.outs]
    return build.generic(b, [], outs, [AffineMap.identity(rank)] * 2, on_terms(b, formula))


_POINTS = np.array([0, 1, -1, 2, -2, 0.5, -0.5])


def _input_matrix() -> Array:
    """Each row is the polynomial that vanishes at the other points; the last, at all of them."""
    rows = [np.append(np.poly(np.delete(_POINTS, n))[::-1], 0) for n in range(7)]
    return np.array([-rows[0], *rows[1:], np.poly(_POINTS)[::-1]])


def _output_matrix() -> Array:
    return np.column_stack([np.vander(_POINTS, 6, increasing=True).T, np.arange(6) == 5])


def _both_sides(
    c: Clauses,
    matrix: Array,
    source: Value,
    reads: Sequence[Size],
    writes: Sequence[int],
    shape: Sequence[Size],
) -> Value:
    """``matrix @ tile @ matrix.T``. Loops 0 and 1 are the new tile's, 6 and 7 the old one's."""
    element = c.outs[0].element
    data = np.einsum("ai,bj->abij", matrix, matrix)
    factors = build.constant(c.b, TensorType(data.shape, element), data)
    maps = [AffineMap(8, tuple(reads)), *(AffineMap.select(8, p) for p in ((0, 1, 6, 7), writes))]
    return compute(c.b, [source, factors], build.full(c.b, shape, element, 0), maps, multiply_add())


@lowers("iree_linalg_ext.winograd.input_transform", "iree_linalg_ext.winograd.output_transform")
def _winograd(c: Clauses) -> Value:
    """The transformed tensor is 8 × 8 × batch × rows of tiles × columns of tiles × channels."""
    c.takes(1)
    b = c.b
    source = c.ins[0]
    out = c.outs[0]
    axes = c.get("image_dimensions", [int])
    sizes = c.get("output_tile_size", int), c.get("kernel_size", int)
    require(sizes == (6, 3), "only output_tile_size(6) with kernel_size(3) is supported")
    image, tiles = (source, out) if "input" in c.name else (out, source)
    fits = len(image.shape) == 4 and len(tiles.shape) == 6 and axes in ((1, 2), (2, 3))
    require(fits, "expected an NHWC or NCHW image and tiles of rank 6")
    _, _, batch, rows, columns, channels = tiles.shape
    d = [affine.dim(n) for n in range(8)]
    order = (0, 1, 2, 3) if axes == (1, 2) else (0, 3, 1, 2)
    arrange = AffineMap.select(4, order)
    if image is source:
        needed = arrange([batch, rows * 6 + 2, columns * 6 + 2, channels])
        lacking = [index.maximum(a - n, 0) for a, n in zip(needed, image.shape)]
        extra = [n if axis in axes else 0 for axis, n in enumerate(lacking)]
        padded = build.pad(b, image, build.constant(b, image.element, 0), [0] * 4, extra)
        reads = arrange([d[2], d[3] * 6 + d[6], d[4] * 6 + d[7], d[5]])
        return _both_sides(c, _input_matrix(), padded, reads, range(6), tiles.shape)
    loops = [[(2,), (3, 0), (4, 1), (5,)][axis] for axis in order]
    writes = [loop for group in loops for loop in group]
    extents = [6, 6, *tiles.shape[2:]]
    shape = [extents[loop] for loop in writes]
    result = _both_sides(c, _output_matrix(), tiles, [*d[6:], *d[2:6]], writes, shape)
    whole = build.reshape(b, result, arrange([batch, rows * 6, columns * 6, channels]))
    return build.extract_slice(b, whole, [0] * 4, image.shape)
