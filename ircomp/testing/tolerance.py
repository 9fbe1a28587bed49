"""How far a correct result may be from the interpreter's, worked out beside the computation.

Each element has a bound. It is zero for what is exact, and infinite for what rounding leaves open,
such as a comparison of two nearly equal sums. Any such element of an integer tensor is infinite.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from ircomp.analysis.access import as_int
from ircomp.analysis.bodies import combiner, has_windows, is_matrix_product, needed_ops
from ircomp.analysis.quantized import grouped_factor
from ircomp.analysis.uses import constant_values
from ircomp.interp import scalars
from ircomp.interp.machine import Machine
from ircomp.interp.movement import move
from ircomp.interp.structured import from_loops, loop_indices, over_loops
from ircomp.ir import F32, F64, Array, Block, Module, Op, ScalarType
from ircomp.ops.control import GlobalStore
from ircomp.ops.movement import Movement
from ircomp.ops.scalar import Scalar
from ircomp.ops.structured import Generic, generic_of
from ircomp.ops.tensor import Extract, FromElements, Insert
from ircomp.plan.winograd import windows_of

_TRANSCENDENTAL = """cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh
    tanh asinh acosh atanh erf erfc powf fpowi atan2"""
#: Units in the last place by which two right answers may differ, where that is not zero.
_ULPS = {
    **dict.fromkeys(("arith.addf", "arith.subf", "arith.mulf", "math.sqrt", "math.fma"), 1),
    **dict.fromkeys(("arith.divf", "math.rsqrt"), 3),
    **{f"math.{name}": 5 for name in _TRANSCENDENTAL.split()},
}
#: Ops whose extremes need not lie at their operands' extremes.
_ERRATIC = {
    *(f"math.{name}" for name in "sin cos tan powf fpowi atan2 copysign".split()),
    *("arith.remf", "arith.bitcast", "complex.create"),
}
#: Winograd's transforms may add this share of a window's largest input times a filter's norm.
_WINOGRAD_ERROR = 1e-4
_ZERO_POINT_ULPS = 4


def _rounding(size: Array, type: ScalarType, ulps: float) -> Array:
    """The error of rounding numbers up to ``size``, which is unbounded if they may overflow."""
    limits = ml_dtypes.finfo(type.dtype)  # type: ignore[no-untyped-call]
    ulps = ulps if type.bits >= 32 else 1
    error = ulps * float(limits.eps) * np.maximum(size, float(limits.tiny))
    return np.where(np.isfinite(size), np.where(size + error < float(limits.max), error, np.inf), 0)


def _distance(a: Array, b: Array) -> Array:
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))


def _erratic_bound(op: Op, kind: Scalar, xs: Sequence[Array], bounds: Sequence[Array]) -> Array:
    unknown = np.asarray(sum(bounds)) > 0
    if kind.op in ("arith.bitcast", "math.copysign"):  # The bits of a NaN are not specified.
        unknown = unknown | np.isnan(xs[-1])
    if kind.op not in _ULPS:
        return np.where(unknown, np.inf, 0)
    result = scalars.evaluate(kind, [value.element for value in op.operands], xs)
    error = _rounding(np.abs(result.astype(np.float64)), op.result.element, _ULPS[kind.op])
    return np.where(unknown, np.inf, error)


def _scalar_bound(op: Op, xs: Sequence[Array], bounds: Sequence[Array]) -> Array:
    """An op's extremes lie at its operands' extremes, or where they are nearest to zero."""
    kind, to = op.kind, op.result.element
    assert isinstance(kind, Scalar)
    if kind.op == "arith.select":
        return np.where(bounds[0] > 0, np.inf, np.where(xs[0], bounds[1], bounds[2]))
    unknown = np.asarray(sum(np.isinf(bound) for bound in bounds)) > 0
    if op.operands[0].element.kind != "float":
        return np.where(unknown, np.inf, 0)
    if kind.op in _ERRATIC:
        return _erratic_bound(op, kind, xs, bounds)
    xs = [x.astype(np.float64) for x in xs]
    if kind.predicate:
        reach = bounds[0] + bounds[1]
        return np.where(unknown | ((reach > 0) & (np.abs(xs[0] - xs[1]) <= reach)), np.inf, 0)
    wide = replace(kind, to=F64) if kind.to and to.kind == "float" else kind
    ends = [(x - e, x + e) if e.any() else (x,) for x, e in zip(xs, bounds)]
    # Both ends of a wide interval may be outside the domain of an op such as asin.
    least = [np.clip(0, x - e, x + e) if e.any() else x for x, e in zip(xs, bounds)]
    points = (xs, least, *itertools.product(*ends))
    centre, *corners = (scalars.evaluate(wide, [F64] * len(xs), at) for at in points)
    if to.kind == "int":  # Narrow integers wrap, so equal ends prove nothing of a wide interval.
        differs = np.any([corner != centre for corner in corners], axis=0)
        return np.where(unknown | differs | (bounds[0] >= 1), np.inf, 0)
    if kind.op in ("arith.divf", "math.rsqrt"):
        unknown = unknown | (np.abs(xs[-1]) <= bounds[-1])
    spread = np.max(np.broadcast_arrays(*(_distance(c, centre) for c in corners)), axis=0)
    if kind.op in _ULPS or kind.op == "arith.truncf":
        error = _rounding(np.abs(centre) + spread, to, _ULPS.get(kind.op, 1))
        if kind.op in ("arith.addf", "arith.subf", "arith.mulf"):
            error = np.where(_is_exactly_zero(kind, xs, centre) & (sum(bounds) == 0), 0, error)
        if kind.op in ("arith.mulf", "math.fma"):  # A product may be fused with a sum, or not.
            product = xs[0] * xs[1]
            unknown = unknown | (np.isinf(product) & np.isfinite(xs[0]) & np.isfinite(xs[1]))
            error = error + (_rounding(np.abs(product), to, 1) if kind.op == "math.fma" else 0)
        spread = spread + (error if kind.op in _ULPS else np.where(spread > 0, error, 0))
    return np.where(unknown, np.inf, spread)


def _is_exactly_zero(kind: Scalar, xs: Sequence[Array], result: Array) -> Array:
    """Such a result is not rounded, so it has a sign that can be checked."""
    if kind.op == "arith.mulf":
        return np.asarray((result == 0) & ((xs[0] == 0) | (xs[1] == 0)))
    return np.asarray(result == 0)


def _with_constant_filters(block: Block) -> list[Op]:
    constants = constant_values(block)
    convolutions = (op for op in block.walk() if is_matrix_product(op) and has_windows(op))
    floating = (op for op in convolutions if op.result.element is F32)
    return [op for op in floating if not constants.isdisjoint(op.operands[:2])]


def _winograd_error(op: Op, arrays: Sequence[Array]) -> Array:
    """What a convolution with constant filters may add to a result, given that result's window."""
    kind = generic_of(op)
    extents = [as_int(n) for n in kind.extents([array.shape for array in arrays])]
    image, filters = (0, 1) if kind.maps[0].has_windows else (1, 0)
    windows = windows_of([kind.maps[image], kind.maps[filters], kind.maps[2]]) or ()
    if 0 in extents or not any(w.stride == 1 and extents[w.tap] > 1 for w in windows):
        return np.zeros(())
    summed = tuple(loop for loop in range(kind.rank) if kind.reductions[loop])
    sizes = [np.nan_to_num(np.abs(x.astype(np.float64)), posinf=0) for x in arrays[:2]]
    inputs, taps = (over_loops(sizes[n], kind.maps[n], extents) for n in (image, filters))
    largest = inputs.max(summed, keepdims=True) * np.sqrt(np.square(taps).sum(summed).max())
    return from_loops(_WINOGRAD_ERROR * largest, kind.maps[2], extents)


def _zero_point_error(op: Op, arrays: Sequence[Array]) -> Array:
    """The scaled kernel sums a group's levels as they are stored, and takes their zero point off
    afterwards. So each term rounds as if it had the group's largest weight, even that of a zero."""
    kind = generic_of(op)
    extents = [as_int(n) for n in kind.extents([array.shape for array in arrays])]
    if 0 in extents:
        return np.zeros(())
    summed = tuple(loop for loop in range(kind.rank) if kind.reductions[loop])
    sizes = (np.nan_to_num(np.abs(x.astype(np.float64)), posinf=0) for x in arrays[:2])
    a, b = (over_loops(x, map, extents) for x, map in zip(sizes, kind.maps))
    group = summed[-1]
    size = np.maximum(a * b.max(group, keepdims=True), b * a.max(group, keepdims=True))
    error = _rounding(size.sum(summed, keepdims=True), F32, _ZERO_POINT_ULPS)
    return from_loops(error, kind.maps[2], extents)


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


class Bounding(Machine):
    """Bounds belong to arrays rather than values, so they follow them through control flow."""

    def __init__(self, module: Module, observe: Callable[..., None] | None = None) -> None:
        super().__init__(module, observe=observe)
        self._bounds: dict[int, tuple[Array, Array]] = {}
        self._plain = Machine(module)
        self._plain.values = self.values
        self._convolutions = {op for f in module.functions for op in _with_constant_filters(f.body)}
        ops = (op for f in module.functions for op in f.body.walk())
        self._scaled = {op for op in ops if grouped_factor(op, 0) and grouped_factor(op, 1)}
        #: Whether something that has no rule, such as a branch, depended on rounding.
        self.lost = False

    def bound(self, array: Array) -> Array:
        return np.broadcast_to(self._bounds.get(id(array), (array, 0.0))[1], array.shape)

    def result_bound(self, array: Array) -> Array:
        return self.bound(array) + (np.inf if self.lost else 0)

    def _with(self, array: Array, bound: Array) -> Array:
        array = np.broadcast_to(array, np.broadcast_shapes(array.shape, bound.shape))
        self._bounds[id(array)] = array, bound
        return array

    def evaluate(self, op: Op, operands: list[Array]) -> Sequence[Array]:
        bounds = [self.bound(array) for array in operands]
        if isinstance(op.kind, Generic):
            results = self._plain.evaluate(op, operands)
            found = self._generic(op, operands)
            if op in self._convolutions:
                found[0] = found[0] + _winograd_error(op, operands)
            if op in self._scaled:
                found[0] = found[0] + _zero_point_error(op, operands)
            return list(map(self._with, results, found))
        if isinstance(op.kind, GlobalStore):
            self.globals[op.kind.symbol] = operands[0]
            return []
        results = super().evaluate(op, operands)
        if isinstance(op.kind, Scalar):
            return [self._with(results[0], _scalar_bound(op, operands, bounds))]
        if isinstance(op.kind, Extract):
            (bound,) = super().evaluate(op, [bounds[0], *operands[1:]])
            return [self._with(results[0], np.asarray(bound + sum(bounds[1:])))]
        if isinstance(op.kind, Insert):
            bound = np.array(bounds[1])
            at = tuple(np.clip(i, 0, n - 1) for i, n in zip(operands[2:], bound.shape))
            bound[at] = bounds[0]
            self.lost |= any(e.any() for e in bounds[2:])
            return [self._with(results[0], bound)]
        if isinstance(op.kind, FromElements):
            return [self._with(results[0], np.reshape(bounds, results[0].shape))]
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
            self._with(*(over_loops(x, map, extents) for x in (array, self.bound(array))))
            for array, map in zip(arrays, kind.maps)
        ]
        names, values = zip(*filter(None, combiners))
        terms = self.evaluate_body(
            body, needed_ops(body, values), args, loop_indices(extents), values
        )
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
        return [from_loops(e, map, extents) for e, map in zip(found, kind.output_maps)]


def wrong_elements(found: Array, expected: Array, bound: Array) -> Array:
    if expected.dtype.kind in "biu":
        return np.asarray((found != expected) & (bound == 0))
    if expected.dtype.kind == "c":
        real = wrong_elements(found.real, expected.real, bound)
        return np.asarray(real | wrong_elements(found.imag, expected.imag, bound))
    with np.errstate(all="ignore"):
        found, expected = found.astype(np.float64), expected.astype(np.float64)
        other_zero = (bound == 0) & (expected == 0) & (np.signbit(found) != np.signbit(expected))
        return np.asarray((_distance(found, expected) > bound) | other_zero)
