"""Constants, sizes, and ops that only move elements."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ircomp import lib
from ircomp.errors import FIX_DIMS
from ircomp.frontends.onnx.files import element_type
from ircomp.frontends.onnx.readers import (
    Integers,
    Node,
    choice,
    is_given,
    known,
    reads,
    scalar,
    size,
    sizes,
)
from ircomp.ir import F32, F64, I64, Size, index
from ircomp.lib.tensor import Tensor, check_stretch, listed, position_type
from ircomp.ops import build
from ircomp.ops.builder import Builder, require
from ircomp.ops.control import Assert
from ircomp.ops.scalar import made_of_extents


@reads("Constant")
def constant(
    *,
    node: Node,
    value: Tensor | None = None,
    sparse_value: Tensor | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Tensor:
    given = [(value_float, F32), (value_floats, F32), (value_int, I64), (value_ints, I64)]
    listed = [lib.constant(node.b, np.array(x, e.dtype), e) for x, e in given if x is not None]
    values = list(filter(None, [value, sparse_value, *listed]))
    require(len(values) == 1, "it must have exactly one value")
    return values[0]


def _extents(shape: Tensor) -> list[Size]:
    return [lib.as_extent(shape.b, extent) for extent in sizes(shape)]


@reads("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    if value is None:
        return lib.full(shape.b, _extents(shape), F32, 0)
    return value.like(build.fill(shape.b, scalar(value).value, value.zeros(_extents(shape)).value))


@reads("EyeLike")
def eye_like(x: Tensor, *, k: int, dtype: int | None = None) -> Tensor:
    type = element_type(dtype) if dtype else (x.element, x.unsigned)
    narrow = position_type(index.total(x.shape) + abs(k))
    return lib.generate(
        x.b, x.shape, lambda i, j: j.cast(narrow).equals((i + k).cast(narrow)).cast(*type)
    )


@reads("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    first, end, step = map(scalar, (start, limit, delta))
    stride = lib.size_of(step) if step.type.kind == "int" else None
    if isinstance(stride, int):
        require(stride, "the step must not be 0")
        span = (lib.size_of(end) - lib.size_of(first)) * (1 if stride > 0 else -1)
        count = index.ceildiv(span, abs(stride))
    elif stride is not None:  # In f64, ends beyond 2**53 would be rounded.
        lib.check_that(~step.equals(0), "the step must not be 0")
        count = lib.size_of((end.cast(I64) - first.cast(I64)).op("arith.ceildivsi", step.cast(I64)))
    else:
        steps = ((end.cast(F64) - first.cast(F64)) / step.cast(F64)).math("ceil")
        lib.check_that(abs(steps) < math.inf, "the step must not be 0, and the ends must be finite")
        count = lib.size_of(steps)
    return lib.arange(first, lib.as_extent(start.b, index.maximum(count, 0)), step)


def size_list(b: Builder, listed: Sequence[Size]) -> Tensor:
    if not listed:
        return lib.constant(b, np.zeros(0, np.int64), I64)
    key = ("size list", *listed)
    if key not in b.available:
        terms = [lib.size_term(b, n).cast(I64) for n in listed]
        b.available[key] = (lib.from_scalars(terms, [len(listed)], I64).value,)
    return Tensor(b, b.available[key][0])


@reads("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return size_list(x.b, x.shape[start:end])


@reads("Size")
def size_of_tensor(x: Tensor) -> Tensor:
    return listed(size_list(x.b, [index.product(x.shape)]).reshape([]))


@reads("Reshape")
def reshape(x: Tensor, shape: Tensor, *, node: Node, allowzero: int = 0) -> Tensor:
    if allowzero:
        return lib.reshape(x, sizes(shape))
    # A size that only the call can choose makes slower code of all that follows.
    return lib.reshape_copying_zeros(x, sizes(shape), may_choose=node.is_near_end)


@reads("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    require(abs(axis) <= x.rank, f"{x.value.type} has no axis {axis}")
    return x.reshape([index.product(x.shape[:axis]), index.product(x.shape[axis:])])


@reads("Squeeze")
def squeeze(x: Tensor, axes: Integers | None = None) -> Tensor:
    """Without axes the rank would depend on the sizes, so dynamic ones are taken not to be 1."""
    chosen = known(axes) if axes is not None else []
    if not chosen:
        chosen = [axis for axis, extent in enumerate(x.shape) if extent == 1]
        for extent in x.shape:
            if not isinstance(extent, int):
                message = f"without axes, a dynamic dim of 1 cannot be squeezed: fix it {FIX_DIMS}"
                x.b.add(Assert(message), [(~lib.size_term(x.b, extent).equals(1)).value])
    for axis in chosen:
        build.assert_equal(x.b, x.shape[x.axis(axis)], 1, "only dims of 1 can be squeezed")
    return x.reshape(x.without(*chosen))


@reads("Unsqueeze")
def unsqueeze(x: Tensor, axes: Integers) -> Tensor:
    return x.unsqueeze(*known(axes))


@reads("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return x.transpose(range(x.rank)[::-1] if perm is None else perm)


@reads("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    wanted = _extents(shape)
    common = lib.broadcast_shape(x.b, x.shape, wanted)
    for given, extent in zip(wanted[::-1], common[::-1]):
        check_stretch(x.b, given, extent)
    return x.broadcast_to(common)


@reads("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return lib.tile(x, sizes(repeats))


@reads("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return lib.concatenate(parts, axis)


@reads("Split")
def split(
    x: Tensor, split: Integers | None = None, *, node: Node, axis: int, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    if split is not None and (parts := sizes(split)):
        return tuple(lib.split(x, axis, parts))
    require(num_outputs in (0, len(node.outputs)), f"expected {num_outputs} outputs")
    return tuple(lib.chunks(x, axis, len(node.outputs)))


def _slice_end(b: Builder, end: Size, step: Size) -> Size:
    """As in ONNX Runtime, the greatest int32 or int64 is the end in either direction."""
    if index.nonnegative(step) or (made_of_extents(end) and not isinstance(end, int)):
        return end
    given = lib.size_term(b, end)
    is_endless = given.equals(2**31 - 1) | given.equals(2**63 - 1)
    return lib.size_of((is_endless & (lib.size_term(b, step) < 0)).select(-given, given))


@reads("Slice")
def slice_of(
    x: Tensor,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts = sizes(starts)
    chosen = range(len(firsts)) if axes is None else known(axes)
    strides = sizes(steps) if steps else [1] * len(firsts)
    lists = chosen, firsts, sizes(ends), strides
    require(len(set(map(len, lists))) == 1, "its starts, ends, axes and steps differ in length")
    for axis, first, end, step in zip(*lists):
        x = lib.slice_between(x, axis, first, _slice_end(x.b, end, step), step, clamps_start=True)
    return x


@reads("Pad")
def pad(
    x: Tensor,
    pads: Integers,
    constant_value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str,
    value: float = 0,
) -> Tensor:
    chosen = list(map(x.axis, known(axes)) if axes else range(x.rank))
    amounts = sizes(pads)
    require(len(amounts) == 2 * len(chosen), f"expected {2 * len(chosen)} pads")
    sides = dict(zip(chosen, amounts)), dict(zip(chosen, amounts[len(chosen) :]))
    low, high = ([side.get(axis, 0) for axis in range(x.rank)] for side in sides)
    if mode != "constant":
        return lib.pad_from_inside(x, low, high, mode)
    return lib.pad(x, low, high, scalar(constant_value) if is_given(constant_value) else value)


@reads("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return lib.depth_to_space(x, blocksize, choice({"DCR": False, "CRD": True}, mode))


@reads("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    order = choice({"DCR": [0, 3, 5, 1, 2, 4], "CRD": [0, 1, 3, 5, 2, 4]}, mode)
    parts = x.reshape([batch, channels, rows, blocksize, columns, blocksize]).transpose(order)
    return parts.reshape([batch, channels * blocksize**2, rows, columns])


@reads("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    return lib.triangle(x, size(k) if k else 0, bool(upper))
