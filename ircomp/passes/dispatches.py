"""Wrap each group of ops in a dispatch region, and give each dispatch its own cheap producers."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.analysis.reuse import is_repeatable
from ircomp.analysis.uses import constant_values, outside_bodies
from ircomp.ir import Block, Function, Module, Op, Value
from ircomp.ops import build
from ircomp.ops.control import Dispatch
from ircomp.ops.rewrite import TensorRewriter
from ircomp.ops.structured import Generic
from ircomp.plan.fusion import plan_groups
from ircomp.plan.groups import Group


class _Former(TensorRewriter):
    def function(self, function: Function) -> Function:
        self.constants = constant_values(function.body)
        return super().function(function)

    def visit(self, op: Op) -> Sequence[Value]:
        return self.copier().copy(op) if isinstance(op.kind, Dispatch | Generic) else self.copy(op)

    def body(self, block: Block, args: Sequence[Value]) -> list[Value]:
        self.bind(block.args, args)
        planned = plan_groups(block, self.constants)
        groups = {op: group for group in planned for op in group.ops}
        for op in block.ops:
            if op not in groups:
                self.emit(op)
            elif op is groups[op].ops[-1]:
                self.bind(op.results, self._dispatch(groups[op]))
        return self.mapped(block.results)

    def _dispatch(self, group: Group) -> Sequence[Value]:
        self.location = (group.contraction or group.ops[-1]).location
        region = Block((), tuple(group.ops), group.ops[-1].results)
        kind = Dispatch(notes=tuple(group.notes))
        return build.dispatch(self, lambda: self.copier().body(region, []), kind)


def form_dispatches(module: Module) -> Module:
    return _Former().module(module)


class _Cloner(TensorRewriter):
    def function(self, function: Function) -> Function:
        self.order = {op: n for n, op in enumerate(outside_bodies(function.body))}
        return super().function(function)

    def visit(self, op: Op) -> Sequence[Value]:
        if not isinstance(op.kind, Dispatch):
            return self.copy(op)
        cloned: set[Op] = set()
        pending = list(op.captures)
        while pending:
            producer = pending.pop().owner
            if producer and producer not in cloned and is_repeatable(producer):
                cloned.add(producer)
                pending += producer.inputs
        if not cloned:
            return self.copier().copy(op)
        (body,) = op.regions
        outer = {result: self[result] for producer in cloned for result in producer.results}
        region = Block((), (*sorted(cloned, key=self.order.__getitem__), *body.ops), body.results)
        results = build.dispatch(self, lambda: self.body(region, []), op.kind)
        self.mapping.update(outer)
        return results


def clone_producers(module: Module) -> Module:
    return _Cloner().module(module)
