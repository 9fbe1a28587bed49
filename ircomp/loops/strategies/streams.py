"""Reading the weights of a product with few rows from several places at once.

Such a product waits for memory, and a core's prefetchers fetch more for several streams than for
one: on Zen 3, 20 GB/s for three against 15. So a task's tiles are cut into runs, and each call of
the kernel takes turns at one tile of each.
"""

from __future__ import annotations

from ircomp.ir import Leaf, Size, index
from ircomp.ir.index import ceildiv
from ircomp.plan.blocking import derived
from ircomp.plan.vectors import Axis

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
        self.most = 1 + (STREAMS - 1) * self.are_several
        total, first = ceildiv(columns.leaf.count, width), columns.low // width
        count = ceildiv(columns.high, width) - first
        length = index.maximum(ceildiv(count, self.most), 1)
        step, way = Leaf("step", total), Leaf("way", STREAMS)
        self.steps = Axis(step, 0, index.minimum(length, count))
        self.ways = Axis(way, 0, ceildiv(count - step.expr, length))
        #: The first tile of a step, and the distance of the others, in tiles.
        self.first, self.distance = first + step.expr, length * self.are_several
        self.columns = columns.part((self.first + way.expr * length) * width, width)
