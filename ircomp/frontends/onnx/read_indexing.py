"""Gathers, scatters, sorting, and ops whose sizes depend on data."""

from __future__ import annotations

import operator
from collections.abc import Callable

from ircomp import lib
from ircomp.errors import OUT_OF_RANGE
from ircomp.frontends.onnx.readers import choice, reads, size
from ircomp.ir import F64, I64, INDEX, index
from ircomp.lib.activations import remainder
from ircomp.lib.distinct import distinct_rows, in_ascending_order
from ircomp.lib.formula import Term
from ircomp.lib.indexing import put_runs
from ircomp.lib.tensor import Formula, Tensor
from ircomp.ops import build
from ircomp.ops.builder import require

_MERGES: dict[str, Formula] = {
    "none": lambda new, old: new,
    "add": operator.add,
    "mul": operator.mul,
    "max": Term.max,
    "min": Term.min,
}


@reads("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return lib.take(x, indices, axis)


@reads("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return lib.take_along_axis(x, indices, axis)


@reads("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    for own, given in zip(x.shape[:batch_dims], indices.shape):
        build.assert_equal(x.b, own, given, "the batch dims differ")
    return lib.gather(x, lib.coordinates(x, indices, batch_dims), indices.shape[:-1], batch_dims)


def _scattered(
    x: Tensor, updates: Tensor, reduction: str, put: Callable[[Tensor, Tensor, Formula], Tensor]
) -> Tensor:
    if reduction != "mean":
        return put(x, updates, choice(_MERGES, reduction))
    wide = I64 if x.element.kind == "int" else F64
    counts = put(
        lib.full(x.b, x.shape, wide, 1), lib.full(x.b, updates.shape, wide, 1), operator.add
    )
    totals = put(x.to(wide, x.unsigned), updates.to(wide, x.unsigned), operator.add)
    floor = "divui" if x.unsigned else "floordivsi"
    return lib.apply(
        lambda s, n: s.by_kind("divf", floor, n).cast(x.element, x.unsigned), totals, counts
    )


@reads("Scatter", "ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    build.assert_shape(x.b, updates.shape, indices.shape, "expected an update for each index")
    return _scattered(
        x,
        updates,
        reduction,
        lambda x, new, merge: lib.put_along_axis(x, indices, new, axis, merge),
    )


@reads("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    places = lib.coordinates(x, indices)
    return _scattered(
        x,
        updates,
        reduction,
        lambda x, new, merge: lib.put(x, places, indices.shape[:-1], new, merge),
    )


@reads("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str
) -> Tensor:
    b, axis = cache.b, cache.axis(axis)
    require(axis > 0, "the first axis is the batch")
    require(update.rank == cache.rank, "the update must have the rank of the cache")
    room, count = cache.shape[axis], update.shape[axis]
    first = (starts or lib.full(b, cache.shape[:1], I64, 0)).reshape([cache.shape[0], 1])
    if choice({"linear": False, "circular": True}, mode):
        steps = lib.generate(b, [count], lambda i: i.cast(I64))
        places = lib.apply(
            lambda i: remainder(i, lib.size_term(b, room).cast(I64), True), first + steps
        )
        places = places.reshape(
            [cache.shape[0], *(count if n == axis else 1 for n in range(1, cache.rank))]
        )
        return lib.put_along_axis(
            cache, places.broadcast_to(update.shape), update, axis, _MERGES["none"]
        )
    return put_runs(cache, update, first.reshape(cache.shape[:1]), axis)


@reads("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int) -> Tensor:
    b = indices.b
    count = lib.as_extent(indices.b, size(depth))
    off, on = lib.scalars_of(values.reshape([2]))
    spread = indices.unsqueeze(axis)

    def formula(given: Term) -> Term:
        i = given.cast(INDEX)
        place = (i < 0).select(i + lib.size_term(b, count), i)
        return place.equals(lib.loop_index(b, spread.axis(axis))).select(on, off)

    return lib.apply(formula, spread.broadcast_to(spread.resized(axis, count)))


@reads("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    def element(length: Term) -> Term:
        at = [lib.loop_index(x.b, axis) for axis in range(x.rank)]
        t = at[time_axis].cast(I64)
        at[time_axis] = (t < length).select(length - 1 - t, t)
        return x.at(*at)

    time_axis = x.axis(time_axis)
    require(x.axis(batch_axis) != time_axis, "its two axes must differ")
    lengths = lib.checked_between(lengths, 0, x.shape[time_axis], f"a length {OUT_OF_RANGE}")
    return lib.apply(element, lengths.along(batch_axis, x).broadcast_to(x.shape))


@reads("NonZero")
def nonzero(x: Tensor) -> Tensor:
    return lib.stack(lib.nonzero(x if x.rank else x.reshape([1]))).slice(0, 0, x.rank)


@reads("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x = x if axis is not None else x.reshape([index.product(x.shape)])
    return lib.take(x, lib.flat_nonzero(condition), axis or 0)


@reads("TopK")
def top_k(
    x: Tensor, k: Tensor | int, *, axis: int, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, ...]:
    count = lib.as_extent(x.b, size(k))
    return tuple(lib.largest(x, axis, count, bool(largest), nan_is_largest=True))


@reads("Unique")
def unique(x: Tensor, *, sorted: int, axis: int | None = None) -> tuple[Tensor, ...]:
    x, axis = (x, axis) if axis is not None else (x.reshape([index.product(x.shape)]), 0)
    rows = x.moveaxis(axis, 0).reshape([x.shape[axis], index.product(x.without(axis))])
    found = distinct_rows(rows)
    found = in_ascending_order(rows, found) if sorted else found
    return lib.take(x, found.firsts, axis), found.firsts, found.groups, found.counts
