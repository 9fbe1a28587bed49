"""Sequences and optionals. A sequence is a list if its length is known, or else a ``Pile``."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from ircomp import lib
from ircomp.frontends.onnx.readers import READERS, Item, Node, known, reads, scalar, size, sizes
from ircomp.frontends.onnx.survey import MAX_NODES
from ircomp.ir import I1, I64, index
from ircomp.lib.sequences import Pile
from ircomp.lib.tensor import Tensor
from ircomp.ops.builder import require

Items: TypeAlias = list[Tensor] | Pile


def _position(given: Tensor, length: int, room: int) -> int:
    (position,) = known([size(given)], "position")
    require(-length <= position < room, f"a sequence of {length} has no position {position}")
    return position + length if position < 0 else position


@reads("SequenceAt")
def sequence_at(items: Items, position: Tensor) -> Tensor:
    if isinstance(items, Pile):
        return items.at(scalar(position))
    if isinstance(size(position), int):
        return items[_position(position, len(items), len(items))]
    if len({x.shape for x in items}) > 1:
        return Pile.of(items, items[0]).at(scalar(position))
    require(items, "the sequence is empty")
    return lib.take(lib.stack(items), position.reshape([]), 0)


@reads("SequenceInsert")
def sequence_insert(items: Items, x: Tensor, position: Tensor | None = None) -> Items:
    if isinstance(items, list) and position and not isinstance(size(position), int):
        items = Pile.of(items, x)
    if isinstance(items, Pile):
        return items.inserted(x, scalar(position)) if position else items.appended(x)
    place = _position(position, len(items), len(items) + 1) if position else len(items)
    return [*items[:place], x, *items[place:]]


@reads("SequenceErase")
def sequence_erase(items: Items, position: Tensor | None = None) -> Items:
    if isinstance(items, list) and items and position and not isinstance(size(position), int):
        items = Pile.of(items, items[0])
    if isinstance(items, Pile):
        return items.erased(scalar(position) if position else items.length - 1)
    place = _position(position, len(items), len(items)) if position else len(items) - 1
    return [*items[:place], *items[place + 1 :]]


@reads("SplitToSequence")
def split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int, keepdims: int) -> Items:
    if split and split.rank:
        return lib.split(x, axis, sizes(split))
    extent = x.shape[x.axis(axis)]
    each = size(split) if split else 1
    require(not index.at_most(each, 0), "the size of a part must be positive")
    if each == 1 and not isinstance(extent, int):
        rows = x.moveaxis(axis, 0)
        return Pile.of_rows(rows.unsqueeze(1 + x.axis(axis)) if split or keepdims else rows)
    (count,) = known([index.ceildiv(extent, each)], "number of parts")
    require(count <= MAX_NODES, f"a sequence may have at most {MAX_NODES} parts")
    parts = [x.slice(axis, n * each, index.minimum(each, extent - n * each)) for n in range(count)]
    return parts if split or keepdims else [part.reshape(x.without(axis)) for part in parts]


@reads("ConcatFromSequence")
def concat_from_sequence(items: Items, *, axis: int, new_axis: int) -> Tensor:
    if isinstance(items, Pile):
        return items.joined(axis, bool(new_axis))
    require(items, "the sequence is empty")
    return (lib.stack if new_axis else lib.concatenate)(items, axis)


@reads("SequenceLength")
def sequence_length(items: Items, *, node: Node) -> Tensor:
    if isinstance(items, Pile):
        return lib.from_scalars([items.length], [], I64)
    return lib.constant(node.b, np.array(len(items)), I64)


@reads("OptionalHasElement")
def optional_has_element(x: Item = None, *, node: Node) -> Tensor:
    return lib.constant(node.b, np.array(x is not None), I1)


READERS["SequenceEmpty"] = lambda *, dtype=0: []
READERS["SequenceConstruct"] = lambda *items: list(items)
READERS["Optional"] = READERS["Identity"] = lambda x=None, *, type=None: x
READERS["OptionalGetElement"] = lambda x: x
