"""Which tensors may lie in a result's memory, so that it needs no copy at the end of a call."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import TypeAlias

from ircomp.analysis.overwrites import storage
from ircomp.ir import Block, Op, Value
from ircomp.ops.control import Dispatch, For, If, While
from ircomp.ops.tensor import Insert
from ircomp.records import record

#: An operand of an op, or a result of a block.
Use: TypeAlias = tuple[Op | Block, int]
#: A dispatch's result or a copy, and the tensor that it writes.
Write: TypeAlias = tuple[Value | Use, Value]


@record()
class Lineage:
    """Follows a tensor back through loops, branches and updates that work in place."""

    #: For each result of a dispatch that works in place, the tensor that it overwrites.
    updated: Mapping[Value, Value]
    copies: Container[Use]

    def writes(
        self, value: Value, block: Block, carried: Value | None = None
    ) -> list[Write] | None:
        """What writes the memory of ``value``, if that all happens in ``block`` and nothing
        exchanges the memory. In a loop's body, it must be that of ``carried`` all along."""
        found: list[Write] = []
        while (value := storage(value)) is not carried:
            op = value.owner
            if op is None or op not in block.ops:
                return None
            if value in self.updated:
                found.append((value, value))
                value = self.updated[value]
                continue
            if isinstance(op.kind, Dispatch | If):
                first = None if carried else self._new(op, value)
                return None if first is None else found + first
            if isinstance(op.kind, Insert):
                number = 1
            elif isinstance(op.kind, For | While):
                position = op.results.index(value)
                if (rounds := self._in_rounds(op, position)) is None:
                    return None
                found += rounds
                number = len(op.operands) - len(op.results) + position
            else:
                return None
            value = op.operands[number]
            if (op, number) in self.copies:
                return None if carried else [*found, ((op, number), value)]
        return found

    def _in_rounds(self, loop: Op, position: int) -> list[Write] | None:
        """A counter or a condition comes before what a block carries, so places count from the
        end."""
        found: list[Write] = []
        back = len(loop.results) - position
        for block in loop.regions:
            if back > min(len(block.args), len(block.results)):
                return None
            own = self.writes(block.results[-back], block, block.args[-back])
            if own is None or (block, len(block.results) - back) in self.copies:
                return None
            found += own
        return found

    def _new(self, op: Op, value: Value) -> list[Write] | None:
        if isinstance(op.kind, Dispatch):
            return [(value, value)]
        found: list[Write] = []
        for block in op.regions:
            use = block, op.results.index(value)
            yielded = block.results[use[1]]
            own = [(use, yielded)] if use in self.copies else self.writes(yielded, block)
            if own is None:
                return None
            found += own
        return found
