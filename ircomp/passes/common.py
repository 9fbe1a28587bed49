"""Rewriters that several passes start from."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.analysis.uses import fingerprint
from ircomp.ir import Block, Function, Kind, Value
from ircomp.ops import build
from ircomp.ops.control import Assert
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


def inline_call(b: Rewriter, callee: Function, operands: Sequence[Value]) -> list[Value]:
    body = callee.body
    return b.body(body, [build.cast(b, value, arg.type) for value, arg in zip(operands, body.args)])
