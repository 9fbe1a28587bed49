"""Ops that make tensors, and ops that only move their elements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from ircomp import lib
from ircomp.frontends.torch.numbers import Number, calculate, is_float, term
from ircomp.frontends.torch.readers import READERS, Node, reads, with_axis
from ircomp.frontends.torch.sizes import expression
from ircomp.frontends.torch.tensors import constant
from ircomp.ir import F64, I1, I8, I64, Requirement, Size, index
from ircomp.lib import Tensor, Term, random
from ircomp.lib.reinterpret import reinterpreted
from ircomp.ops import build
from ircomp.ops.builder import require

#: Conversions are among these, since every result is given its type.
_COPIES = "alias clone detach detach_copy lift_fresh_copy _to_copy prims.convert_element_type"
READERS.update(dict.fromkeys(_COPIES.split(), lambda x, *_: x))

READERS["full"] = lambda shape, value, *, node: node.full(shape, value)
READERS["full_like"] = READERS["fill.Scalar"] = lambda x, value, *, node: node.full(x.shape, value)
READERS["scalar_tensor"] = lambda value, *, node: node.full([], value)
READERS["empty"] = READERS["empty_strided"] = lambda shape, *_, node: node.full(shape, 0)
READERS["empty_permuted"] = READERS["empty"]
READERS["copy"] = lambda x, source, _: source.broadcast_to(x.shape)

READERS["view.default"] = READERS["_unsafe_view"] = lib.reshape
READERS["permute"] = lambda x, order: x.transpose(list(map(x.axis, order)))
READERS["unsqueeze"] = Tensor.unsqueeze
READERS["flip"] = lambda x, axes: reduce(lib.flip, axes if x.rank else (), x)
READERS["split_with_sizes"] = lambda x, sizes, axis: lib.split(x, axis, sizes)
READERS["tril"] = lambda x, diagonal: lib.triangle(x, diagonal, upper=False)
READERS["triu"] = lambda x, diagonal: lib.triangle(x, diagonal, upper=True)


@reads("view.dtype")
def reinterpret(x: Tensor, _dtype: Any, *, node: Node) -> Tensor:
    """A bool takes a byte."""
    element = node.type[0]
    bytes_or_wider = with_axis(x.to(I8) if x.element is I1 else x)
    return reinterpreted(bytes_or_wider, I8 if element is I1 else element)


@reads("arange.start_step")
def arange(start: Number, end: Number, step: Number, *, node: Node) -> Tensor:
    b, (element, _) = node.b, node.type
    if element is I64:  # Only for this type does PyTorch count the steps in integers.
        start, end, step = (
            calculate(b, "trunc", x) if is_float(x) else x for x in (start, end, step)
        )
    count = calculate(b, "sub", end, start)
    if isinstance(step, int) and not is_float(count):
        count = calculate(
            b, "floordiv", calculate(b, "mul", count, -1 if step > 0 else 1), abs(step)
        )
        count = calculate(b, "neg", count)
    else:
        count = calculate(b, "ceil", calculate(b, "truediv", count, step))
    assert isinstance(count, Size)
    are_floats = element.kind == "float" and any(map(is_float, (start, step)))
    first, delta = (term(b, x, F64 if are_floats else I64) for x in (start, step))
    return lib.arange(first, lib.as_extent(b, count), delta)


@reads("bartlett_window", "kaiser_window", "fft_fftfreq", "fft_rfftfreq", "range")
def table(*_: Number, node: Node) -> Tensor:
    """It depends on fixed numbers alone, so it is a constant, like a weight."""
    require(not node.fx.all_input_nodes, "its length must be known when compiling")
    return constant(node.b, node.fx.target(*node.fx.args, **node.fx.kwargs))


def _shape(node: Node, sizes: Sequence[Size]) -> list[Size]:
    return [lib.as_extent(node.b, size) for size in sizes]


def _below_one(shape: Sequence[Size], *, node: Node) -> Tensor:
    """Cut to the bits of the result's type, so that none is rounded up to 1."""
    steps = {"f16": 2**11, "bf16": 2**8}.get(node.type[0].name)
    x = random.uniform(node.b, _shape(node, shape))
    return lib.apply(lambda u: (u * steps).math("floor") / steps, x) if steps else x


READERS["rand.default"] = _below_one
READERS["randn.default"] = lambda shape, *, node: random.normal(node.b, _shape(node, shape))
READERS["rand_like.default"] = lambda x, *, node: _below_one(x.shape, node=node)
READERS["randn_like.default"] = lambda x: random.normal(x.b, x.shape)
READERS["randperm.default"] = lambda count, *, node: lib.largest(
    random.uniform(node.b, _shape(node, [count])), 0, lib.as_extent(node.b, count)
)[1]


@reads("squeeze.dim", "squeeze.dims")
def squeeze(x: Tensor, axes: int | Sequence[int], *, node: Node) -> Tensor:
    """A dynamic dim stays, even where it was fixed at 1 after the export."""
    if not x.rank:
        return x
    given = [axes] if isinstance(axes, int) else axes
    return x.reshape(x.without(*(n for n in given if expression(node.traced(0).shape[n]) == 1)))


@reads("expand")
def expand(x: Tensor, sizes: Sequence[Size], *, node: Node) -> Tensor:
    own = [*[1] * (len(sizes) - x.rank), *x.shape]
    return x.broadcast_to(_shape(node, [old if n == -1 else n for n, old in zip(sizes, own)]))


@reads("prims.broadcast_in_dim")
def broadcast_in_dim(x: Tensor, shape: Sequence[Size], axes: Sequence[int]) -> Tensor:
    return x.unsqueeze(*(n for n in range(len(shape)) if n not in axes)).broadcast_to(shape)


@reads("repeat")
def repeat(x: Tensor, times: Sequence[Size]) -> Tensor:
    return lib.tile(x.unsqueeze(*range(len(times) - x.rank)), times)


@reads("cat")
def concatenate(parts: Sequence[Tensor], axis: int, *, node: Node) -> Tensor:
    """An empty list of elements may stand beside tensors of any rank."""
    kept = [x.to(*node.type) for x in parts if x.shape != (0,)]
    return lib.concatenate(kept, axis) if kept else parts[0]


@reads("slice.Tensor")
def slice_axis(x: Tensor, axis: int, start: Size | None, end: Size | None, step: Size) -> Tensor:
    return lib.slice_between(x, axis, start or 0, x.shape[axis] if end is None else end, step)


def _position(x: Tensor, axis: int, position: Size) -> Size:
    place = lib.wrapped(x.b, position, x.shape[axis])
    message = "an index is out of range"
    build.check(x.b, Requirement.at_most(0, place, message))
    build.check(x.b, Requirement.at_most(place + 1, x.shape[axis], message))
    return place


@reads("select.int")
def select(x: Tensor, axis: int, position: Size) -> Tensor:
    return x.slice(axis, _position(x, axis, position), 1).reshape(x.without(axis))


def _with_part(x: Tensor, part: Tensor, axis: int, start: Size, step: Size = 1) -> Tensor:
    axis, part = x.axis(axis), part.to(x.element, x.unsigned)
    if step == 1:
        return x.with_window([start if n == axis else 0 for n in range(x.rank)], part)

    def formula(old: Term) -> Term:
        at: list[Any] = [lib.loop_index(x.b, n) for n in range(x.rank)]
        offset = at[axis].value.size - start
        at[axis] = place = lib.size_term(x.b, offset // step)
        is_hit = lib.size_term(x.b, offset % step).equals(0)
        is_inside = place.compare("ult", lib.size_term(x.b, part.shape[axis]))
        return (is_hit & is_inside).select(part.at(*at), old)

    return x if 0 in part.shape else lib.apply(formula, x)


@reads("select_scatter")
def select_scatter(x: Tensor, part: Tensor, axis: int, position: Size) -> Tensor:
    part = part.broadcast_to(x.without(axis)).unsqueeze(x.axis(axis))
    return _with_part(x, part, axis, _position(x, axis, position))


@reads("slice_scatter")
def slice_scatter(
    x: Tensor, part: Tensor, axis: int, start: Size | None, end: Size | None, step: Size
) -> Tensor:
    extent, count = x.shape[axis], slice_axis(x, axis, start, end, step).shape[axis]
    build.assert_equal(x.b, part.shape[axis], count, "the part does not fit its slice")
    first = index.clamp(lib.wrapped(x.b, start or 0, extent), extent)
    return _with_part(x, part.broadcast_to(x.resized(axis, part.shape[axis])), axis, first, step)


def _widths(x: Tensor, amounts: Sequence[Size]) -> tuple[list[Size], list[Size]]:
    """They are given in pairs, from the last axis on."""
    all_amounts = [*amounts, *[0] * (2 * x.rank - len(amounts))]
    return all_amounts[::2][::-1], all_amounts[1::2][::-1]


@reads("constant_pad_nd")
def pad(x: Tensor, amounts: Sequence[Size], value: Number) -> Tensor:
    return lib.pad(x, *_widths(x, amounts), term(x.b, value, x.element, x.unsigned))


def _pad_from_inside(mode: str, x: Tensor, amounts: Sequence[Size]) -> Tensor:
    """Unlike NumPy's, a negative amount crops last."""
    low, high = _widths(x, [index.maximum(amount, 0) for amount in amounts])
    crops = _widths(x, [index.minimum(amount, 0) for amount in amounts])
    return lib.pad(lib.pad_from_inside(x, low, high, mode), *crops)


for _rank in "123":
    READERS[f"reflection_pad{_rank}d"] = partial(_pad_from_inside, "reflect")
    READERS[f"replication_pad{_rank}d"] = partial(_pad_from_inside, "edge")


@reads("unfold")
def unfold(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    if not x.rank:
        return x.reshape([1]).slice(0, 0, size)
    axis = x.axis(axis)
    shape = [*x.resized(axis, (x.shape[axis] - size) // step + 1), size]
    return lib.generate(
        x.b, shape, lambda *at: x.at(*at[:axis], at[axis] * step + at[-1], *at[axis + 1 : -1])
    )


@reads("diagonal.default")
def diagonal(x: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    starts = {x.axis(rows): max(-offset, 0), x.axis(columns): max(offset, 0)}
    length = index.maximum(index.minimum(*(x.shape[n] - start for n, start in starts.items())), 0)

    def formula(*at: Term) -> Term:
        others = iter(at)
        return x.at(*(at[-1] + starts[n] if n in starts else next(others) for n in range(x.rank)))

    return lib.generate(x.b, [*x.without(rows, columns), length], formula)
