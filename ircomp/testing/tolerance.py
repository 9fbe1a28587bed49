"""How far a correct result may be from the interpreter's, worked out beside the computation.

Each element has a bound. It is zero for what is exact, and infinite for what rounding leaves open,
such as a comparison of two nearly equal sums. Any such element of an integer tensor is infinite.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from ircomp.analysis.access import as_int
from ircomp.analysis.bodies import combiner, needed_ops
from ircomp.interp import scalars
from ircomp.interp.machine import Machine
from ircomp.interp.movement import move
from ircomp.interp.structured import _from_loops, _grid, _over_loops
from ircomp.ir import F32, F64, Array, Module, Op, ScalarType
from ircomp.ops.movement import Movement
from ircomp.ops.scalar import Scalar
from ircomp.ops.structured import Generic, generic_of
from ircomp.ops.tensor import Extract

#: Units in the last place by which two right answers may differ, where that is not zero.
_ULPS = {
    **dict.fromkeys(("arith.addf", "arith.subf", "arith.mulf", "math.sqrt"), 1),
    **dict.fromkeys(("arith.divf", "math.rsqrt"), 3),
    **dict.fromkeys(("math.exp", "math.log", "math.tanh", "math.erf"), 5),
}


def _rounding(size: Array, type: ScalarType, ulps: float) -> Array:
    """The error of rounding numbers up to ``size``, which is unbounded if they may overflow."""
    limits = ml_dtypes.finfo(type.dtype)  # type: ignore[no-untyped-call]
    ulps = ulps if type.bits >= 32 else 1
    error = ulps * float(limits.eps) * np.maximum(size, float(limits.tiny))
    return np.where(np.isfinite(size), np.where(size + error < float(limits.max), error, np.inf), 0)


def _distance(a: Array, b: Array) -> Array:
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))


def _scalar_bound(op: Op, xs: Sequence[Array], bounds: Sequence[Array]) -> Array:
    """The ops of random programs are monotonic, so the extremes lie at the operands' extremes."""
    kind, to = op.kind, op.result.element
    assert isinstance(kind, Scalar)
    if kind.op == "arith.select":
        return np.where(bounds[0] > 0, np.inf, np.where(xs[0], bounds[1], bounds[2]))
    unknown = np.asarray(sum(np.isinf(bound) for bound in bounds)) > 0
    if op.operands[0].element.kind != "float":
        return np.where(unknown, np.inf, 0)
    xs = [x.astype(np.float64) for x in xs]
    if kind.predicate:
        reach = bounds[0] + bounds[1]
        return np.where(unknown | ((reach > 0) & (np.abs(xs[0] - xs[1]) <= reach)), np.inf, 0)
    wide = replace(kind, to=F64) if kind.to and to.kind == "float" else kind
    ends = [(x - e, x + e) if e.any() else (x,) for x, e in zip(xs, bounds)]
    points = (xs, *itertools.product(*ends))
    centre, *corners = (scalars.evaluate(wide, [F64] * len(xs), at) for at in points)
    if to.kind == "int":  # Narrow integers wrap, so equal ends prove nothing of a wide interval.
        differs = np.any([corner != centre for corner in corners], axis=0)
        return np.where(unknown | differs | (bounds[0] >= 1), np.inf, 0)
    if kind.op in ("arith.divf", "math.rsqrt"):
        unknown = unknown | (np.abs(xs[-1]) <= bounds[-1])
    spread = np.max(np.broadcast_arrays(*(_distance(c, centre) for c in corners)), axis=0)
    if kind.op in _ULPS or kind.op == "arith.truncf":
        error = _rounding(np.abs(centre) + spread, to, _ULPS.get(kind.op, 1))
        spread = spread + (error if kind.op in _ULPS else np.where(spread > 0, error, 0))
    return np.where(unknown, np.inf, spread)


def _sum_bound(terms: Array, start: Array, axes: tuple[int, ...], type: ScalarType) -> Array:
    """For any order of summation. Narrow floats are summed as f32."""
    terms, start = terms.astype(np.float64), start.astype(np.float64)
    size = np.where(np.isfinite(terms), np.abs(terms), 0).sum(axes, keepdims=True)
    size = size + np.where(np.isfinite(start), np.abs(start), 0)
    count = math.prod(terms.shape[axis] for axis in axes) + 4
    total = terms.sum(axes, keepdims=True) + start
    error = _rounding(size, type if type.bits >= 32 else F32, count)
    error = error + _rounding(np.abs(total) + error, type, 1)
    # An infinite scale gives NaN inside a sum, where outside it gives infinity.
    return np.where(np.isnan(total) & np.isinf(terms).any(axes, keepdims=True), np.inf, error)


class _Bounding(Machine):
    """Bounds belong to arrays rather than values, so they follow them through control flow."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._bounds: dict[int, tuple[Array, Array]] = {}
        self._plain = Machine(module)
        self._plain.values = self.values
        #: Whether something that has no rule, such as a branch, depended on rounding.
        self.lost = False

    def bound(self, array: Array) -> Array:
        return np.broadcast_to(self._bounds.get(id(array), (array, 0.0))[1], array.shape)

    def _with(self, array: Array, bound: Array) -> Array:
        array = np.broadcast_to(array, np.broadcast_shapes(array.shape, bound.shape))
        self._bounds[id(array)] = array, bound
        return array

    def _run(self, op: Op, operands: list[Array]) -> Sequence[Array]:
        bounds = [self.bound(array) for array in operands]
        if isinstance(op.kind, Generic):
            results = self._plain._run(op, operands)
            return list(map(self._with, results, self._generic(op, operands)))
        results = super()._run(op, operands)
        if isinstance(op.kind, Scalar):
            return [self._with(results[0], _scalar_bound(op, operands, bounds))]
        if isinstance(op.kind, Extract):
            (bound,) = super()._run(op, [bounds[0], *operands[1:]])
            return [self._with(results[0], np.asarray(bound + sum(bounds[1:])))]
        if isinstance(op.kind, Movement):
            sizes = [not value.is_tensor and value.element.name == "index" for value in op.operands]
            moved = [x if is_size else e for x, e, is_size in zip(operands, bounds, sizes)]
            self.lost |= any(e.any() for e, is_size in zip(bounds, sizes) if is_size)
            return [self._with(results[0], move(op, moved, results[0].shape))]
        self.lost |= any(e.any() for e, value in zip(bounds, op.operands) if not value.is_tensor)
        return results

    def _generic(self, op: Op, arrays: Sequence[Array]) -> list[Array]:
        kind, (body,) = generic_of(op), op.regions
        extents = [as_int(n) for n in kind.extents([array.shape for array in arrays])]
        if 0 in extents:
            return [self.bound(array) for array in arrays[kind.inputs :]]
        regular = all(map.is_projection for map in kind.output_maps)
        summed = tuple(loop for loop in range(kind.rank) if kind.reductions[loop])
        combiners = [combiner(op, n) if summed else ("", v) for n, v in enumerate(body.results)]
        if not regular or not all(combiners) or any(inner.regions for inner in body.ops):
            read = (*arrays, *(self[value] for value in op.captures))
            rounds = any(inner.kind.name in _ULPS for inner in body.walk())
            inexact = rounds or any(self.bound(array).any() for array in read)
            return [np.asarray(np.inf if inexact else 0.0)] * len(op.results)
        args = [
            self._with(*(_over_loops(x, map, extents) for x in (array, self.bound(array))))
            for array, map in zip(arrays, kind.maps)
        ]
        names, values = zip(*filter(None, combiners))
        terms = self._body(body, needed_ops(body, values), args, _grid(extents), values)
        found = []
        for name, term, start, result in zip(names, terms, args[kind.inputs :], op.results):
            bound = np.broadcast_to(self.bound(term), extents)
            if name == "arith.addf":
                bound = bound.sum(summed, keepdims=True) + self.bound(start)
                bound += _sum_bound(np.broadcast_to(term, extents), start, summed, result.element)
            elif name:
                bound = np.maximum(bound.max(summed, keepdims=True), self.bound(start))
                bound = bound + (np.inf if name in _ULPS else 0)
            found.append(bound)
        return [_from_loops(e, map, extents) for e, map in zip(found, kind.output_maps)]


def expected_results(module: Module, arguments: Sequence[Array]) -> list[tuple[Array, Array]]:
    """Each result of ``main``, with the bounds of its elements."""
    machine = _Bounding(module)
    results = machine.call("main", arguments)
    return [(x, machine.bound(x) + (np.inf if machine.lost else 0)) for x in results]


def wrong_elements(found: Array, expected: Array, bound: Array) -> Array:
    if expected.dtype.kind in "biu":
        return np.asarray((found != expected) & (bound == 0))
    with np.errstate(all="ignore"):
        return np.asarray(_distance(found.astype(np.float64), expected.astype(np.float64)) > bound)
