"""Data movement in plain NumPy, independent of the index arithmetic that compiled code uses."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ircomp.analysis.access import as_int
from ircomp.ir import Array, Op
from ircomp.ops import movement
from ircomp.ops.encoding import AnyEncodingChange


def _window(shape: Sequence[int], numbers: Sequence[Array]) -> tuple[Array, ...]:
    rank, ranges = len(shape), []
    for axis, extent in enumerate(shape):
        offset, size, stride = (int(numbers[axis + part * rank]) for part in range(3))
        first = as_int(movement.AnySlice.start(extent, offset, size, stride))
        ranges.append(first + np.arange(size) * stride)
    return np.ix_(*ranges)


def _pad(source: Array, fill: Array, low: Sequence[int], shape: Sequence[int]) -> Array:
    """A negative amount crops."""
    if tuple(shape) == source.shape and not any(low):
        return source
    result = np.full(shape, fill, source.dtype)
    spans = [(max(a, 0), min(a + n, size)) for a, n, size in zip(low, source.shape, shape)]
    if all(start < stop for start, stop in spans):
        taken = tuple(slice(start - a, stop - a) for (start, stop), a in zip(spans, low))
        result[tuple(slice(*span) for span in spans)] = source[taken]
    return result


def _split_axes(kind: movement.AnyPack, packed_shape: Sequence[int]) -> tuple[list[int], list[int]]:
    """For each plain axis in turn, its packed axes; and the padded plain shape."""
    rank, order, padded = len(kind.outer), [], []
    for axis in range(rank):
        parts = [kind.outer.index(axis)]
        parts += [rank + kind.inner.index(axis)] if axis in kind.inner else []
        order += parts
        padded.append(int(np.prod([packed_shape[part] for part in parts])))
    return order, padded


def move(op: Op, operands: Sequence[Array], shape: Sequence[int]) -> Array:
    """The result of a movement op, whose ``shape`` is known and whose requirements hold."""
    kind, source = op.kind, operands[0]
    if 0 in shape:
        return np.empty(shape, source.dtype)
    if isinstance(kind, movement.InsertSlice) and not source.size:
        return operands[1]
    match kind:
        case movement.AnyReshape() | AnyEncodingChange():
            return source.reshape(shape)
        case movement.ExtractSlice():
            return np.asarray(source[_window(source.shape, operands[1:])]).reshape(shape)
        case movement.InsertSlice():
            result, window = np.array(operands[1]), _window(shape, operands[2:])
            result[window] = source.reshape([axis.size for axis in window])
            return result
        case movement.Pad():
            return _pad(source, operands[1], [int(n) for n in operands[2 : 2 + len(shape)]], shape)
        case movement.Concat():
            return np.concatenate(operands, kind.axis)
        case movement.Pack():
            order, padded = _split_axes(kind, shape)
            whole = _pad(source, operands[-1], [0] * source.ndim, padded)
            return whole.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
    assert isinstance(kind, movement.Unpack)
    order, padded = _split_axes(kind, source.shape)
    return np.asarray(source.transpose(order).reshape(padded)[tuple(map(slice, shape))])
