"""Write the memory plan into the IR: a buffer for each new tensor, and a dispatch for each copy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ircomp.ir import Block, Function, Module, Op, Value
from ircomp.ops import build
from ircomp.ops.control import Dispatch
from ircomp.ops.rewrite import TensorRewriter
from ircomp.ops.tensor import FromElements
from ircomp.plan.memory import MemoryPlan


class _Annotator(TensorRewriter):
    def module(self, module: Module) -> Module:
        self.state = list(module.globals)
        return super().module(module)

    def function(self, function: Function) -> Function:
        self.plan = MemoryPlan(function, self.state)
        return super().function(function)

    def _copied(self, user: Op | Block, old: Sequence[Value]) -> list[Value]:
        values = self.mapped(old)
        for number, value in enumerate(values):
            if (buffer := self.plan.copies.get((user, number))) is not None:
                copy = partial(build.copy, self, value)
                (values[number],) = build.dispatch(self, copy, Dispatch((buffer,)))
        return values

    def body(self, block: Block, args: Sequence[Value]) -> list[Value]:
        super().body(block, args)
        return self._copied(block, block.results)

    def visit(self, op: Op) -> Sequence[Value]:
        is_planned = not self.plan.buffers.keys().isdisjoint(op.results)
        if not is_planned or not isinstance(op.kind, Dispatch | FromElements):
            return self.copy(op, self._copied(op, op.operands))
        kind = replace(op.kind, buffers=tuple(self.plan.buffers[value] for value in op.results))
        return self.add(kind, self.mapped(op.operands), list(map(self.region, op.regions)))


def assign_buffers(module: Module) -> Module:
    return _Annotator().module(module)
