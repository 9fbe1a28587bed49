"""The memory that each thread has to itself while it runs a kernel."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.backend.generated import ALIGNMENT
from ircomp.ir import Leaf, ScalarType, Size, index
from ircomp.loops.nodes import Buffer
from ircomp.plan.blocking import derived


class Scratch:
    def __init__(self) -> None:
        self.bytes: Size = 0
        #: How many steps of the innermost shared loop the stages hold at once.
        self.rows: Size = 1
        #: The padded length of a stage's innermost dimension.
        self.pitches: dict[Buffer, Size] = {}

    def take(
        self,
        element: ScalarType,
        count: Size,
        rewritten_in: Sequence[Leaf] = (),
        reserve: bool = True,
    ) -> Buffer:
        """The next free bytes. Unless they are reserved, they are handed out again."""
        buffer = Buffer(element, count, start=self.bytes, rewritten_in=tuple(rewritten_in))
        if reserve:
            self.reserve(buffer)
        return buffer

    def reserve(self, buffer: Buffer) -> None:
        end = buffer.start + index.round_up(buffer.size * buffer.element.bytes, ALIGNMENT)
        self.bytes = derived(end)
