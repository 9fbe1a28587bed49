"""Gathers, scatters and scans: the ops whose indices come from data or from earlier steps."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from ircomp import lib
from ircomp.frontends.mlir.clauses import Clauses, lowers
from ircomp.frontends.mlir.reader import Reader, reads
from ircomp.ir import I1, INDEX, AffineMap, Size, Value
from ircomp.lib.formula import Term, applied, compute, element_at, loop_index, size_term, tabulate
from ircomp.lib.tensor import Formula, Tensor
from ircomp.ops import build
from ircomp.ops.builder import Builder, require, tensor_of


def _coordinates(
    b: Builder, indices: Value, at: Sequence[Term], axes: Sequence[int]
) -> dict[int, Term]:
    """The index on each of ``axes``. A lone coordinate needs no dimension of its own."""
    require(indices.element.kind == "int", "the indices must be integers")
    rank = len(indices.shape)
    fits = indices.shape[len(at) :] == (len(axes),) or (rank == len(at) and len(axes) == 1)
    require(fits, f"{indices.type} does not hold {len(axes)} coordinates for each window")
    places = ([*at, size_term(b, n)][:rank] for n in range(len(axes)))
    return {axis: element_at(b, indices, place).to(INDEX) for axis, place in zip(axes, places)}


def _offsets(found: dict[int, Term], rank: int) -> list[Size]:
    return [found[axis].value.size if axis in found else 0 for axis in range(rank)]


def _check_axes(axes: Sequence[int], large: Value) -> None:
    known = set(range(len(tensor_of(large).shape))).intersection(axes)
    require(axes and len(known) == len(axes), f"expected distinct dimensions of {large.type}")


# iree_linalg_ext


def _batch_rank(c: Clauses, small: Value, large: Value) -> tuple[tuple[int, ...], int]:
    """The indexed axes, and how many leading dimensions of ``small`` count windows."""
    axes = c.get("dimension_map", [int])
    indices = tensor_of(c.ins[1])
    _check_axes(axes, large)
    rank = len(small.shape) - len(large.shape) + len(axes)
    if not 0 <= rank <= len(indices.shape):  # Older windows may extend along indexed axes.
        rank = len(indices.shape) - 1
    require(0 <= len(small.shape) - rank <= len(large.shape) and rank >= 0, "the ranks do not fit")
    message = "the number of indices is not that of the windows"
    build.assert_shape(c.b, small.shape[:rank], indices.shape, message)
    return axes, rank


def _masked(c: Clauses, at: Sequence[Term], new: Term, old: Term) -> Term:
    return element_at(c.b, c.ins[2], at).to(I1).select(new, old) if c.ins[2:] else new


@lowers("iree_linalg_ext.scatter")
def _scatter_windows(c: Clauses) -> Value:
    c.takes(range(2, 4))
    updates, into = c.ins[0], c.outs[0]
    axes, rank = _batch_rank(c, updates, into)
    region = c.body([into.element] * 2, [into.element])
    window = [*[1] * (len(into.shape) - len(updates.shape) + rank), *updates.shape[rank:]]

    def place(at: Sequence[Term]) -> tuple[list[Size], Formula]:
        offsets = _offsets(_coordinates(c.b, c.ins[1], at, axes), len(window))
        return offsets, lambda new, old: _masked(c, at, applied(region, new, old)[0], old)

    batch = updates.shape[:rank]
    return lib.scatter(Tensor(c.b, into), Tensor(c.b, updates), batch, window, place).value


@lowers("iree_linalg_ext.gather")
def _gather_windows(c: Clauses) -> Value:
    c.takes(range(2, 4))
    b = c.b
    source = c.ins[0]
    out = c.outs[0]
    axes, rank = _batch_rank(c, out, source)
    region = None if c.region_at is None else c.body([out.element] * 2, [out.element])

    def formula(old: Term) -> Term:
        at = [loop_index(b, loop) for loop in range(len(out.shape))]
        where = [size_term(b, 0)] * (len(source.shape) - len(at) + rank) + at[rank:]
        for axis, start in _coordinates(b, c.ins[1], at[:rank], axes).items():
            where[axis] = start + where[axis] if where[axis] in at else start
        new = element_at(b, source, where)
        return _masked(c, at[:rank], applied(region, new, old)[0] if region else new, old)

    return compute(b, [], out, [AffineMap.identity(len(out.shape))], formula)


def _inside(b: Builder, at: Sequence[Term], tensor: Value, holds: Term) -> Term:
    bounds = (i.compare("ult", size_term(b, extent)) for i, extent in zip(at, tensor.shape))
    return reduce(Term.__and__, bounds, holds)


@lowers("iree_linalg_ext.map_load", "iree_linalg_ext.map_gather")
def _map_load(c: Clauses) -> Value:
    c.takes(1)
    b = c.b
    source = c.ins[0]
    out = c.outs[0]
    region = c.body([INDEX] * len(out.shape), [*[INDEX] * len(source.shape), out.element])

    def formula(*at: Term) -> Term:
        *where, padding = (Term(b, value) for value in b.inline(region, [i.value for i in at]))
        inside = _inside(b, where, source, Term(b, build.constant(b, I1, True)))
        return inside.select(element_at(b, source, where), padding)

    return tabulate(b, out.shape, out.element, formula)


@lowers("iree_linalg_ext.map_store", "iree_linalg_ext.map_scatter")
def _map_store(c: Clauses) -> Value:
    c.takes(1)
    b = c.b
    source = c.ins[0]
    into = c.outs[0]
    region = c.body([INDEX] * len(source.shape), [*[INDEX] * len(into.shape), I1])

    def place(at: Sequence[Term]) -> tuple[list[Size], Formula]:
        *where, stores = b.inline(region, [i.value for i in at])
        return [i.size for i in where], Term(b, stores).select

    window = [1] * len(into.shape)
    return lib.scatter(Tensor(b, into), Tensor(b, source), source.shape, window, place).value


@lowers("iree_linalg_ext.scan")
def _scan(c: Clauses) -> Sequence[Value]:
    """The second result starts an exclusive scan, and ends as the last slice of the first."""
    c.takes(1, 2)
    b = c.b
    source = c.ins[0]
    out, start = c.outs
    axis = c.axis(source)
    inclusive = c.get("inclusive", bool)
    region = c.body([source.element] * 2, [source.element])
    require(len(out.shape) == len(start.shape) + 1 == len(source.shape), "the ranks do not fit")
    build.assert_shape(b, source.shape, out.shape, "a scan's result must have its operand's shape")
    terms, first = c.tensors([source, start])
    initial = None if inclusive else first
    result = lib.scan(terms, axis, lambda *xs: applied(region, *xs)[0], initial)
    length = source.shape[axis]

    def last(*at: Term) -> Term:
        found = result.at(*at[:axis], length - 1, *at[axis:])
        return (size_term(b, length) > 0).select(found, first.at(*at))

    return [result.value, tabulate(b, start.shape, start.element, last)]


# tensor


def _indexed(r: Reader, keyword: str, large: Value, indices: Value) -> tuple[int, ...]:
    axes = r.expect(keyword).enclosed("(", Reader.integers)
    r.accept("unique")
    _check_axes(axes, large)
    require(tensor_of(indices).shape[-1:] == (len(axes),), f"expected {len(axes)} coordinates")
    return axes


@reads("tensor.gather")
def _gather(r: Reader) -> Sequence[Value]:
    b = r.b
    source = r.value()
    indices = r.enclosed("[", Reader.value)
    axes = _indexed(r, "gather_dims", source, indices)
    batch = indices.shape[:-1]
    outputs = r.signature([source, indices])

    def element(*at: Term) -> Term:
        where = dict(enumerate(at[len(batch) :])) | _coordinates(b, indices, at[: len(batch)], axes)
        return element_at(b, source, list(where.values()))

    window = [1 if axis in axes else n for axis, n in enumerate(source.shape)]
    result = tabulate(b, [*batch, *window], source.element, element)
    if outputs and len(outputs[0].shape) < len(result.shape):
        kept = [n for axis, n in enumerate(source.shape) if axis not in axes]
        result = build.reshape(b, result, [*batch, *kept])
    return r.results([result], outputs)


@reads("tensor.scatter")
def _scatter_slices(r: Reader) -> Sequence[Value]:
    b, updates = r.b, r.value()
    into = r.expect("into").value()
    indices = r.enclosed("[", Reader.value)
    axes = _indexed(r, "scatter_dims", into, indices)
    outputs = r.signature([updates, into, indices])
    window = [1 if axis in axes else n for axis, n in enumerate(into.shape)]

    def place(at: Sequence[Term]) -> tuple[list[Size], Formula]:
        return _offsets(_coordinates(b, indices, at, axes), len(window)), lambda new, _: new

    result = lib.scatter(Tensor(b, into), Tensor(b, updates), indices.shape[:-1], window, place)
    return r.results([result.value], outputs)
