"""Gathers, scatters and searches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ircomp import lib
from ircomp.frontends.torch.numbers import Number, floor_divide
from ircomp.frontends.torch.read_reductions import sort
from ircomp.frontends.torch.readers import READERS, Node, reads, with_axis
from ircomp.ir import I1, I64, AffineMap, Requirement, Size, index
from ircomp.ir.limits import MAX_ELEMENTS
from ircomp.lib import Tensor, Term
from ircomp.lib.tensor import Formula, broadcast_map, structured
from ircomp.ops import build
from ircomp.ops.builder import require


def _from_start(indices: Tensor) -> Tensor:
    """Only subscripts may count from the end. In other ops, a negative index is out of range."""
    if indices.data is not None and indices.data.min(initial=0) >= 0:
        return indices
    return lib.apply(lambda i: (i >= 0).select(i.cast(I64), MAX_ELEMENTS), indices)


READERS["embedding"] = lambda table, indices, *_: lib.take(table, _from_start(indices), 0)
READERS["index_select"] = lambda x, axis, indices: lib.take(
    with_axis(x), _from_start(with_axis(indices)), axis
)
READERS["gather"] = lambda x, axis, indices: lib.take_along_axis(
    with_axis(x), _from_start(with_axis(indices)), axis
)


@reads("nonzero")
def nonzero(x: Tensor) -> Tensor:
    return lib.stack(lib.nonzero(with_axis(x)), 1).slice(1, 0, x.rank)


@reads("nonzero_static")
def first_nonzero(x: Tensor, *, size: Size, fill_value: int, node: Node) -> Tensor:
    found = nonzero(x)
    kept = found.slice(0, 0, lib.as_extent(x.b, index.minimum(found.shape[0], size)))
    return node.full([size, x.rank], fill_value).with_window([0, 0], kept)


@reads("bincount")
def count_bins(x: Tensor, weights: Tensor | None, least: Size, *, node: Node) -> Tensor:
    last = lib.maximum_of(x.to(I64), [0]).at(0).max(-1)
    counts = node.full([lib.as_extent(x.b, index.maximum(lib.size_of(last + 1), least))], 0)
    return scatter(counts, 0, x, weights.to(*node.type) if weights else 1, node=node, reduce="sum")


def _runs(flat: Tensor) -> list[Tensor]:
    """The value of each run of equal elements, the run of each element, and the runs' lengths."""
    b, count = flat.b, flat.shape[0]
    starts = lib.generate(b, [count], lambda i: i.equals(0) | ~flat.at(i).equals(flat.at(i - 1)))
    firsts = lib.flat_nonzero(starts)

    def length(i: Term) -> Term:
        is_last = (i + 1).equals(lib.size_term(b, firsts.shape[0]))
        return is_last.select(lib.size_term(b, count).cast(I64), firsts.at(i + 1)) - firsts.at(i)

    runs = lib.cumulative(starts.to(I64), 0, Term.__add__) - 1
    return [lib.apply(flat.at, firsts), runs, lib.generate(b, firsts.shape, length)]


@reads("unique_consecutive")
def unique_runs(x: Tensor, with_runs: bool, with_counts: bool, axis: int | None) -> list[Any]:
    require(axis is None or x.rank == 1, "only single elements can be compared")
    require(axis in (None, 0), "PyTorch traces a negative dim with the wrong shape: pass dim=0")
    values, runs, counts = _runs(x.reshape([index.product(x.shape)]))
    return [values, runs.reshape(x.shape) if with_runs else None, counts if with_counts else None]


@reads("_unique2")
def unique(x: Tensor, _sorted: bool, with_places: bool, with_counts: bool) -> list[Any]:
    ordered, places = sort(x.reshape([index.product(x.shape)]))
    values, runs, counts = _runs(ordered)
    runs = lib.put_along_axis(runs.zeros(), places, runs, 0, _replace).reshape(x.shape)
    return [values, runs if with_places else None, counts if with_counts else None]


class _Subscript:
    """``x[indices]``, where None stands for a whole axis. The indices are broadcast to ``batch``,
    whose axes take their place if they are neighbours, and otherwise come first."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        listed: list[Tensor | None] = []
        for given in indices:
            is_mask = given and given.element.bits <= 8
            if given and is_mask:
                build.assert_shape(
                    x.b, given.shape, x.shape[len(listed) :], "the mask does not fit"
                )
            listed += lib.nonzero(given) if given and is_mask else [given]
        self.indices = {axis: given for axis, given in enumerate(listed) if given}
        axes = list(self.indices)
        self.first = axes[0] if axes[-1] - axes[0] + 1 == len(axes) else 0
        self.batch = lib.broadcast_shape(x.b, *(given.shape for given in self.indices.values()))
        self.batch_axes = range(self.first, self.first + len(self.batch))
        rest = x.without(*axes)
        self.shape = [*rest[: self.first], *self.batch, *rest[self.first :]]
        self.places = [lib.checked(given, x.shape[axis]) for axis, given in self.indices.items()]


@reads("index.Tensor", "_unsafe_index")
def subscript(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    s = _Subscript(x, indices)

    def formula(*found: Term) -> Term:
        loops = (lib.loop_index(x.b, n) for n in range(len(s.shape)) if n not in s.batch_axes)
        given = dict(zip(s.indices, found))
        return x.at(*(given[n] if n in given else next(loops) for n in range(x.rank)))

    own = AffineMap.select(len(s.shape), s.batch_axes)
    maps = [(place, map.after(own)) for place, map in (broadcast_map(p, s.batch) for p in s.places)]
    return structured(x.b, maps, s.shape, formula)[0]


def _replace(new: Term, old: Term) -> Term:
    return new


@reads("index_put", "_unsafe_index_put")
def put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, adds: bool) -> Tensor:
    merge: Formula = Term.__add__ if adds else _replace
    mask = indices[-1]
    values = values.to(x.element, x.unsigned)
    if mask and mask.element is I1 and not any(indices[:-1]) and set(values.shape) <= {1}:
        mask = mask.reshape([*mask.shape, *[1] * (x.rank - mask.rank - len(indices) + 1)])
        return lib.apply(
            lambda old, hit, new: hit.select(merge(new, old), old), x, mask, values.reshape([])
        )
    s = _Subscript(x, indices)
    values = values.reshape(values.shape[max(values.rank - len(s.shape), 0) :]).broadcast_to(
        s.shape
    )
    updates = values.transpose(sorted(range(values.rank), key=lambda n: n not in s.batch_axes))
    if list(s.indices) == list(range(len(s.indices))):
        return lib.put(x, s.places, s.batch, updates, merge)
    places = {axis: place.broadcast_to(s.batch) for axis, place in zip(s.indices, s.places)}

    def place(at: Sequence[Term]) -> tuple[list[Size], Formula]:
        return [lib.size_of(places[n].at(*at)) if n in places else 0 for n in range(x.rank)], merge

    window = [1 if axis in places else extent for axis, extent in enumerate(x.shape)]
    return lib.scatter(x, updates, s.batch, window, place)


_MERGES: dict[str | None, Formula] = {
    None: _replace, "add": Term.__add__, "sum": Term.__add__, "mean": Term.__add__,
    "multiply": Term.__mul__, "prod": Term.__mul__, "amax": Term.max, "amin": Term.min,
}  # fmt: skip


@reads("scatter")
def scatter(
    x: Tensor, axis: int, indices: Tensor, source: Tensor | Number, *,
    node: Node, reduce: str | None = None,
) -> Tensor:  # fmt: skip
    indices = _from_start(with_axis(indices))
    if not isinstance(source, Tensor):
        source = node.full(indices.shape, source)
    for needed, extent in zip(indices.shape, source.shape):
        build.check(x.b, Requirement.at_most(needed, extent, "there are too many indices"))
    updates = with_axis(source).window([0] * indices.rank, indices.shape)
    return lib.put_along_axis(with_axis(x), indices, updates, axis, _MERGES[reduce])


READERS["scatter_add"] = lambda *operands, node: scatter(*operands, node=node, reduce="sum")


@reads("scatter_reduce")
def scatter_reduce(
    x: Tensor, axis: int, indices: Tensor, source: Tensor, reduce: str, *,
    include_self: bool, node: Node,
) -> Tensor:  # fmt: skip
    def merged(into: Tensor, updates: Tensor | Number, how: str | None = None) -> Tensor:
        return scatter(into, axis, indices, updates, node=node, reduce=how)

    low, high = lib.limits(x.element, x.unsigned)
    neutral = {"prod": 1, "amax": low, "amin": high}.get(reduce, 0)
    total = merged(x if include_self else merged(x, neutral), source, reduce)
    if reduce != "mean":
        return total
    counts = merged(node.full(x.shape, 1 if include_self else 0), 1, "sum")
    divide = floor_divide if x.element.kind == "int" else Term.__truediv__
    return lib.apply(lambda s, n: divide(s, n.max(1)), total, counts)


@reads("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = lib.broadcast_shape(x.b, x.shape, mask.shape)
    flags = mask.broadcast_to(shape).to(I64).reshape([index.product(shape)])
    count = lib.sum_of(flags, [0]).at(0)
    flat = source.reshape([index.product(source.shape)])
    build.check(
        x.b, Requirement.at_most(lib.size_of(count), flat.shape[0], "the source is too short")
    )
    places = lib.cumulative(flags, 0, Term.__add__, first=0).reshape(shape)
    return lib.apply(lambda old, hit, i: hit.cast(I1).select(flat.at(i), old), x, mask, places)


def _count_before(edges: Tensor, values: Tensor, with_equal: bool) -> Tensor:
    """A binary search of the last axis of ``edges``, written out for each bit of its extent."""
    b, extent = edges.b, edges.shape[-1]
    bits = extent.bit_length() if isinstance(extent, int) else 32

    def formula(value: Term) -> Term:
        row = [lib.loop_index(b, n) for n in range(edges.rank - 1)]
        limit = lib.size_term(b, extent).cast(I64)
        count = limit.like(0)
        for bit in reversed(range(bits)):
            more = count + (1 << bit)
            edge = edges.at(*row, more - 1)
            is_before = ~(edge > value if with_equal else edge >= value)
            count = ((more <= limit) & is_before).select(more, count)
        return count

    return lib.apply(formula, values)


@reads("searchsorted.Tensor")
def search_sorted(
    edges: Tensor, values: Tensor, *, right: bool, side: str | None, sorter: Tensor | None,
    node: Node,
) -> Tensor:  # fmt: skip
    edges = lib.take_along_axis(edges, _from_start(sorter), -1) if sorter else edges
    common = node.operand_type
    return _count_before(edges.to(*common), values.to(*common), right or side == "right")


READERS["bucketize.Tensor"] = lambda values, edges, *, right, node: search_sorted(
    edges, values, right=right, side=None, sorter=None, node=node
)


def _positions(like: Tensor, count: Size) -> Tensor:
    return lib.generate(like.b, [count], lambda i: i.cast(I64))


@reads("repeat_interleave.Tensor")
def repeated_positions(times: Tensor, *, output_size: Size | None) -> Tensor:
    wide = times.to(I64)
    least, total = (lib.size_of(f(wide, [0]).at(0)) for f in (lib.minimum_of, lib.sum_of))
    build.check(times.b, Requirement.at_most(0, index.minimum(least, 0), "a repeat is negative"))
    ends = lib.cumulative(wide, 0, Term.__add__)
    return _count_before(ends, _positions(times, lib.as_extent(times.b, total)), with_equal=True)


@reads("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    table: Tensor, indices: Tensor, offsets: Tensor, _scales_gradient: Any, mode: int, _sparse: Any,
    weights: Tensor | None, has_last_offset: bool, padding: int,
) -> Tensor:  # fmt: skip
    """The modes are sum, mean and maximum. Padding goes to one more bag, which is dropped."""
    count = offsets.shape[0] - 1 if has_last_offset else offsets.shape[0]
    bags = _count_before(offsets.to(I64), _positions(table, indices.shape[0]), with_equal=True) - 1
    spare = lib.size_term(table.b, count).cast(I64)
    bags = lib.apply(lambda bag, i: i.equals(padding).select(spare, bag), bags, indices)

    def merged(rows: Tensor, merge: Formula, first: float) -> Tensor:
        start = lib.full(table.b, [count + 1, rows.shape[1]], rows.element, first)
        return lib.put(start, [bags], bags.shape, rows, merge).slice(0, 0, count)

    rows = lib.widened(lib.take(table, _from_start(indices), 0))
    rows = rows * lib.widened(weights).unsqueeze(1) if weights else rows
    sizes = merged(lib.full(table.b, [rows.shape[0], 1], rows.element, 1), Term.__add__, 0)
    if mode == 2:
        largest = merged(rows, Term.max, lib.limits(rows.element)[0])
        return lib.apply(lambda v, n: (n > 0).select(v, 0), largest, sizes)
    total = merged(rows, Term.__add__, 0)
    return lib.apply(lambda v, n: v / n.max(1), total, sizes) if mode == 1 else total
