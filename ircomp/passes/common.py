"""Rewriters that several passes start from."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.analysis.uses import fingerprint
from ircomp.ir import Block, Kind, Op, Value
from ircomp.ops import build
from ircomp.ops.control import Assert, Dispatch
from ircomp.ops.rewrite import Rewriter


class Deduplicating(Rewriter):
    """Adding an op that is already in scope gives that op's results."""

    def add(
        self, kind: Kind, operands: Sequence[Value] = (), regions: Sequence[Block] = ()
    ) -> tuple[Value, ...]:
        if kind.opaque_sizes or (kind.has_effect and not isinstance(kind, Assert)):
            return super().add(kind, operands, regions)
        key = fingerprint(kind, operands, regions)
        found = self.available.get(key)
        if found is None:
            found = self.available[key] = super().add(kind, operands, regions)
        return found


class InsideDispatches(Rewriter):
    """Calls ``visit_inside`` for the ops that stand directly in a dispatch."""

    dispatch: Block

    def visit(self, op: Op) -> Sequence[Value]:
        if not isinstance(op.kind, Dispatch):
            return self.copy(op)
        (self.dispatch,) = op.regions
        self.enter(op)
        return build.dispatch(self, self._inside)

    def _inside(self) -> list[Value]:
        body = self.dispatch  # A dispatch within this one changes the attribute.
        for op in body.ops:
            self.location = op.location
            self.bind(op.results, self.visit_inside(op))
        return self.mapped(body.results)

    def enter(self, op: Op) -> None:
        """Add what must come before a dispatch."""

    def visit_inside(self, op: Op) -> Sequence[Value]:
        return self.copy(op)
