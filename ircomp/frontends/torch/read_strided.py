"""Ops that address a tensor's memory. Its layout is the one that PyTorch traced."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import optimization_hint

from ircomp import lib
from ircomp.frontends.torch.readers import Node, reads
from ircomp.ir import I64, Requirement, Size, index
from ircomp.lib import Tensor, Term
from ircomp.ops import build
from ircomp.ops.control import Assert

_OUTSIDE = "it reaches memory that is no element of its input"


def viewed(node: fx.Node) -> list[fx.Node]:
    """``node``, what it is a view of, and so on to the tensor that has the memory."""
    maker = node.args[0] if node.target is operator.getitem else node
    return [node, *viewed(node.args[0])] if getattr(maker.target, "is_view", False) else [node]


def _reads_alike(x: object, y: torch.Tensor) -> bool:
    if not isinstance(x, torch.Tensor):
        return False
    return (x.dtype, x.is_conj(), x.is_neg()) == (y.dtype, y.is_conj(), y.is_neg())


def address_whole_tensors(module: fx.GraphModule) -> None:
    """``as_strided`` of a view may reach all that the view was taken from, so it is given that."""
    for inner in module.modules():
        if isinstance(inner, fx.GraphModule):
            target = torch.ops.aten.as_strided.default
            for node in inner.graph.find_nodes(op="call_function", target=target):
                result = node.meta["val"]
                bases = [x for x in viewed(node.args[0]) if _reads_alike(x.meta.get("val"), result)]
                node.update_arg(0, bases[-1] if bases else node.args[0])


class _Memory:
    """Where the elements of an op's first argument lie."""

    def __init__(self, x: Tensor, node: Node) -> None:
        traced = node.traced(0)
        hints = list(map(optimization_hint, traced.stride()))
        self.x = x
        self.start = node.size(traced.storage_offset())
        #: By axis, from the widest stride to the narrowest. The other axes have one element.
        self.strides = {
            axis: node.size(traced.stride(axis))
            for axis in sorted(range(x.rank), key=lambda axis: -hints[axis])
            if hints[axis] and x.shape[axis] != 1
        }
        self.order = [*(n for n in range(x.rank) if n not in self.strides), *self.strides]
        extents = [x.shape[axis] for axis in self.order]
        self.is_dense = all(
            extents[n] == 1 or self.strides.get(axis) == index.product(extents[n + 1 :])
            for n, axis in enumerate(self.order)
        )

    def flat(self) -> Tensor:
        """The elements in the order of memory, without the gaps."""
        return self.x.transpose(self.order).reshape([index.product(self.x.shape)])

    def unflattened(self, flat: Tensor) -> Tensor:
        moved = flat.reshape([self.x.shape[axis] for axis in self.order])
        return moved.transpose([self.order.index(axis) for axis in range(self.x.rank)])

    def places(self, shape: Sequence[Size], strides: Sequence[Size], offset: Size) -> Tensor:
        """In ``flat``, of each element of a strided view."""
        b, first = self.x.b, offset - self.start
        if 0 not in shape:
            build.check(b, Requirement.at_most(0, first, _OUTSIDE))
        if 0 not in shape and self.is_dense:
            last = first + index.total((n - 1) * stride for n, stride in zip(shape, strides))
            build.check(b, Requirement.at_most(last + 1, index.product(self.x.shape), _OUTSIDE))

        def place(*at: Term) -> Term:
            steps = (i.value.size * stride for i, stride in zip(at, strides))
            address = lib.size_term(b, first + index.total(steps)).cast(I64)
            return address if self.is_dense else self._without_gaps(address)

        return lib.generate(b, shape, place)

    def _without_gaps(self, address: Term) -> Term:
        b, place = self.x.b, address.like(0)
        for axis, size in self.strides.items():
            stride, extent = (lib.size_term(b, n).cast(I64) for n in (size, self.x.shape[axis]))
            steps = (address / stride).min(extent - 1)
            address = address - steps * stride
            place = place * extent + steps
        b.add(Assert(_OUTSIDE), [address.equals(0).value])
        return place


@reads("as_strided")
def as_strided(
    x: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None, *, node: Node
) -> Tensor:
    memory = _Memory(x, node)
    if offset is None:
        offset = node.size(node.fx.meta["val"].storage_offset())
    return lib.apply(memory.flat().at, memory.places(shape, strides, offset))


@reads("as_strided_scatter")
def as_strided_scatter(
    x: Tensor, part: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None,
    *, node: Node,
) -> Tensor:  # fmt: skip
    memory = _Memory(x, node)
    places = memory.places(shape, strides, memory.start if offset is None else offset)
    return memory.unflattened(lib.put(memory.flat(), [places], shape, part, lambda new, old: new))
