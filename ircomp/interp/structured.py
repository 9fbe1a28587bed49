"""Running a structured op. The body sees whole arrays, with one axis for each loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ircomp.analysis.access import as_int, leaves_of, on_arrays
from ircomp.analysis.bodies import accumulator_type, as_contraction, combiner, needed_ops
from ircomp.interp import scalars
from ircomp.ir import AffineMap, Array, Op, ScalarType, Value, affine, index
from ircomp.ops.scalar import Scalar
from ircomp.ops.structured import generic_of
from ircomp.plan.spans import compounds

#: Runs some ops of the body, given its arguments and the loop indices, and returns some values.
RunBody = Callable[[Sequence[Op], Sequence[Array], Sequence[Array], Sequence[Value]], list[Array]]


def apply_map(map: AffineMap, dims: Sequence[Array], symbols: Sequence[Array] = ()) -> list[Array]:
    values = dict(zip(affine.dim_leaves(len(dims)), dims))
    values |= zip(leaves_of([affine.symbol(n) for n in range(len(symbols))]), symbols)
    return [on_arrays(result, values) for result in map.results]


def loop_indices(extents: Sequence[int]) -> list[Array]:
    return list(np.ix_(*(np.arange(extent, dtype=np.int64) for extent in extents)))


def over_loops(array: Array, map: AffineMap, extents: Sequence[int]) -> Array:
    """``array`` with an axis for each loop, of length 1 where it does not vary."""
    offset = index.total(r * stride for r, stride in zip(map.results, array.strides))
    strides: list[Any] = [index.stride_of(offset, leaf) for leaf in affine.dim_leaves(map.dims)]
    shape = [extent if loop in map.used else 1 for loop, extent in enumerate(extents)]
    if all(isinstance(stride, int) for stride in strides) and not any(compounds(*map.results)):
        first = array[tuple(slice(i, None) for i in map([0] * map.dims)) or ...]
        as_bits = np.lib.stride_tricks.as_strided(first.view(f"V{array.itemsize}"), shape, strides)
        return as_bits.view(array.dtype)
    return np.asarray(array[tuple(apply_map(map, loop_indices(extents)))]).reshape(shape)


def from_loops(array: Array, map: AffineMap, extents: Sequence[int]) -> Array:
    """The inverse of ``over_loops``, for a projection."""
    kept = [loop for loop in map.positions if loop is not None]
    shape = [extent if loop in kept else 1 for loop, extent in enumerate(extents)]
    order = kept + [loop for loop in range(len(extents)) if loop not in kept]
    array = np.broadcast_to(array, shape).transpose(order)
    return array.reshape([1 if loop is None else extents[loop] for loop in map.positions])


def _sum_of_products(lhs: Array, rhs: Array, summed: Sequence[int], to: ScalarType) -> Array:
    rank = lhs.ndim
    shape = [1 if axis in summed else max(lhs.shape[axis], rhs.shape[axis]) for axis in range(rank)]
    if to.kind == "int":
        count = math.prod(max(lhs.shape[axis], rhs.shape[axis]) for axis in summed)
        peaks = [max(int(x.max()), -int(x.min())) for x in (lhs, rhs)]
        compute: Any = np.float64 if count * math.prod(peaks) < 2**53 else np.int64
    else:
        compute = np.float64 if to.bits == 64 else np.float32
    arguments: list[Any] = []
    for x in (lhs, rhs):
        axes = [axis for axis in range(rank) if x.shape[axis] > 1]
        arguments += [np.squeeze(x).astype(compute, copy=False), axes]
    kept = [axis for axis in range(rank) if shape[axis] > 1]
    total = np.asarray(np.einsum(*arguments, kept, optimize=True)).reshape(shape)
    return total.astype(np.int64) if to.kind == "int" else total


def _fold(name: str, type: ScalarType, terms: Array, init: Array, axes: Sequence[int]) -> Array:
    """Combine pairwise, which keeps rounding errors small. Narrow floats accumulate as f32."""
    wide = scalars.widened if type.kind == "float" else np.asarray
    work, terms = accumulator_type(type), wide(terms)

    def combine(a: Array, b: Array) -> Array:
        return scalars.evaluate(Scalar(name), [work, work], [a, b])

    for axis in axes:
        terms = np.moveaxis(terms, axis, 0)
        while len(terms) > 1:
            half = len(terms) // 2
            pairs = combine(terms[:half], terms[half : 2 * half])
            terms = np.concatenate([pairs, terms[2 * half :]])
        terms = np.moveaxis(terms, 0, axis)
    return combine(wide(init), terms).astype(type.dtype)


def _one_by_one(
    op: Op, arrays: Sequence[Array], extents: Sequence[int], run: RunBody
) -> list[Array]:
    """The definition itself, for bodies with control flow and for unusual output maps."""
    kind, (body,) = generic_of(op), op.regions
    arrays = [*arrays[: kind.inputs], *(np.array(out) for out in arrays[kind.inputs :])]
    for point in np.ndindex(*extents):
        places = [tuple(as_int(i) for i in map(point)) for map in kind.maps]
        args = [np.array(array[at]) for array, at in zip(arrays, places)]
        results = run(body.ops, args, [np.asarray(i, np.int64) for i in point], body.results)
        for out, at, result in zip(arrays[kind.inputs :], places[kind.inputs :], results):
            out[at] = result
    return arrays[kind.inputs :]


def run_generic(op: Op, arrays: Sequence[Array], run: RunBody) -> list[Array]:
    kind, (body,) = generic_of(op), op.regions
    extents = [as_int(n) for n in kind.extents([array.shape for array in arrays])]
    if 0 in extents:
        return list(arrays[kind.inputs :])
    written = {tuple(map.used) for map in kind.output_maps}
    covered = all(m.covers(out.shape) for m, out in zip(kind.output_maps, arrays[kind.inputs :]))
    if len(written) != 1 or not covered or any(inner.regions for inner in body.ops):
        return _one_by_one(op, arrays, extents, run)
    reduced = [loop for loop in range(kind.rank) if loop not in kind.output_maps[0].used]
    args = [over_loops(array, map, extents) for array, map in zip(arrays, kind.maps)]
    outs, grid = args[kind.inputs :], loop_indices(extents)
    combiners = [combiner(op, output) for output in range(len(outs))]
    if not reduced:
        outs = run(body.ops, args, grid, body.results)
    elif contraction := as_contraction(op):
        to = op.result.element
        lhs, rhs = (
            (scalars.unsigned if unsigned else scalars.signed)(x, type) if to.kind == "int" else x
            for x, type, unsigned in zip(args, contraction.types, contraction.unsigned)
        )
        total = _sum_of_products(lhs, rhs, reduced, to)
        total = total + outs[0].astype(total.dtype)
        outs = [scalars.wrapped(total, to) if to.kind == "int" else total.astype(to.dtype)]
    elif all(combiners) and not op.has_effect:
        names, values = zip(*filter(None, combiners))
        terms = run(needed_ops(body, values), args, grid, values)
        outs = [
            _fold(name, value.element, np.broadcast_to(term, extents), out, reduced)
            for name, value, term, out in zip(names, values, terms, outs)
        ]
    else:
        for point in np.ndindex(*(extents[loop] for loop in reduced)):
            now = dict(zip(reduced, point))

            def at(x: Array, now: dict[int, int] = now) -> Array:
                cuts = (now.get(loop) if n > 1 else None for loop, n in enumerate(x.shape))
                return x[tuple(slice(None) if i is None else slice(i, i + 1) for i in cuts)]

            inputs = [at(x) for x in args[: kind.inputs]]
            outs = run(body.ops, [*inputs, *outs], [at(x) for x in grid], body.results)
    return [from_loops(out, map, extents) for out, map in zip(outs, kind.output_maps)]
