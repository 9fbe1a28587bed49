"""Show the memory plan in the IR."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.ir import Function, Module, Op, Value
from ircomp.ops.control import Dispatch
from ircomp.ops.rewrite import Rewriter
from ircomp.plan.memory import plan_memory


class _Annotator(Rewriter):
    def function(self, function: Function) -> Function:
        self.plan = plan_memory(function)
        return super().function(function)

    def visit(self, op: Op) -> Sequence[Value]:
        if not isinstance(op.kind, Dispatch):
            return self.copy(op)
        buffers = tuple(self.plan.buffer_of.get(result, -1) for result in op.results)
        return self.add(Dispatch(buffers), self.mapped(op.operands), [self.region(op.regions[0])])


def assign_buffers(module: Module) -> Module:
    """Each result gets the number of its buffer, or -1 if it goes to the caller's memory."""
    return _Annotator().module(module)
