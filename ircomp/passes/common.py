"""What several passes build on."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.analysis.bodies import inputs_of, needed_ops
from ircomp.analysis.uses import fingerprint
from ircomp.ir import Block, Function, Op, Value
from ircomp.ops import build
from ircomp.ops.control import Assert
from ircomp.ops.rewrite import Rewriter


class Deduplicating(Rewriter):
    """Adding an op that is already in scope gives that op's results."""

    def append(self, op: Op) -> tuple[Value, ...]:
        if op.kind.opaque_sizes or (op.kind.has_effect and not isinstance(op.kind, Assert)):
            return super().append(op)
        found = self.available.setdefault(fingerprint(op), op.results)
        return super().append(op) if found is op.results else found


def part_of_body(b: Rewriter, op: Op, value: Value, elements: Sequence[Value]) -> Value:
    """Compute one value of ``op``'s body again, from an element of each of its ``inputs_of``.
    Further elements are ignored."""
    (body,) = op.regions
    args = [body.args[number] for number in inputs_of(op, value)]
    part = Block((*args, *op.captures), tuple(needed_ops(body, [value])), (value,))
    return b.inline(part, [*elements[: len(args)], *b.mapped(op.captures)])[0]


def inline_call(b: Rewriter, callee: Function, operands: Sequence[Value]) -> list[Value]:
    body = callee.body
    return b.body(body, [build.cast(b, value, arg.type) for value, arg in zip(operands, body.args)])
