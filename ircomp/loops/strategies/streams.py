"""Reading the weights of a product with few rows from several places at once.

Such a product waits for memory, and a core's prefetchers fetch more for several streams than for
one: on Zen 3, 20 GB/s for three against 15. So a task's tiles are cut into runs, and each call of
the kernel takes turns at one tile of each.
"""

from __future__ import annotations

from dataclasses import replace

from ircomp.analysis.access import volume
from ircomp.analysis.overwrites import storage
from ircomp.ir import Leaf, Size, index
from ircomp.ir.index import ceildiv
from ircomp.loops.nodes import Address, Loop, Multiply, TileShape
from ircomp.loops.strategies.operands import PackedTiles, Rows
from ircomp.loops.strategies.product import Product
from ircomp.ops.scalar import data_of
from ircomp.plan.blocking import derived
from ircomp.plan.vectors import Axis
from ircomp.records import record

#: Two to four did about as well, and six worse. Timed, as is the lead.
STREAMS = 3
#: A tile of up to so many rows does too little arithmetic to hide the reading of its RHS.
STREAMING_ROWS = 3
#: How far ahead each stream is prefetched, in bytes.
STREAM_LEAD = 768


class Streams:
    """The tiles of some ``columns``, as ``steps`` that each have one tile of all ``ways``."""

    def __init__(self, columns: Axis, width: int, rows: Size, tallest: int) -> None:
        #: 1 if there are few rows, and 0 if there are more and so only one stream.
        self.are_several = derived(index.clamp(min(STREAMING_ROWS, tallest) + 1 - rows, 1))
        self.most = index.select(self.are_several, STREAMS, 1)
        total = ceildiv(columns.leaf.count, width)
        first = columns.low // width
        count = ceildiv(columns.high, width) - first
        length = index.maximum(ceildiv(count, self.most), 1)
        step, way = Leaf("step", total), Leaf("way", STREAMS)
        self.steps = Axis(step, 0, index.minimum(length, count))
        self.ways = Axis(way, 0, ceildiv(count - step.expr, length))
        #: The first tile of a step, and the distance of the others, in tiles.
        self.first, self.distance = first + step.expr, length * self.are_several
        self.columns = columns.part((self.first + way.expr * length) * width, width)


@record()
class StreamedShape(TileShape):
    """The kernel for one row and a tile of each stream. They are ``rhs_step`` apart, and their sums
    ``sums_pitch``."""


def suit(product: Product, lhs: Rows | None, rhs: PackedTiles | None, rows: Size) -> bool:
    """Whether a product on the plain kernel may be one row times weights that come from memory:
    large ones, or narrow ones that it widens, which pays only where the product waits for them."""
    weights = rhs.load.buffer.value if rhs and not rhs.outer else None
    if not weights or not data_of(storage(weights)) or (lhs and lhs.segments):
        return False
    size = volume(weights.shape) * weights.element.bytes
    is_large = size >= product.work.target.costs.memory.streamed_bytes
    is_plain = product.instruction.m == 1 and not product.shifted
    may_be_one = rows != 0 and not index.at_most(2, rows)
    return is_plain and may_be_one and (is_large or bool(rhs and rhs.extension))


def if_one_row(rows: Size) -> Size:
    return derived(index.minimum(rows, index.clamp(2 - rows, 1)))


def in_streams(call: Multiply, tiles: Axis, is_one_row: Size) -> tuple[list[Loop], Axis]:
    """``call`` is for one of the ``tiles``. Gives a loop over as many as make equal streams, which
    is none unless ``is_one_row`` is 1, and the tiles that are then left."""
    if is_one_row == 0:
        return [], tiles
    length = tiles.span // STREAMS * is_one_row
    shape = call.shape

    def distance(start: Address) -> Size:
        return index.substitute(start.offset, {tiles.leaf: tiles.leaf.expr + length}) - start.offset

    streamed = replace(
        call,
        shape=StreamedShape(shape.instruction, shape.vectors, shape.stored, shape.extension),
        heights=frozenset([1]),
        rows=1,
        rhs_step=distance(call.rhs),
        sums_pitch=distance(call.sums),
        upcoming=call.rhs,
    )
    loop = Loop(replace(tiles, high=tiles.low + length), [streamed])
    return [loop], replace(tiles, low=tiles.low + STREAMS * length)
