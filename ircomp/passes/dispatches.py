"""Wrap each group of ops in a dispatch region, and give each dispatch its own cheap producers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ircomp.analysis.bodies import is_matrix_product, is_reduction
from ircomp.analysis.reuse import is_repeatable
from ircomp.analysis.uses import constant_values, users_in
from ircomp.ir import Block, Function, Module, Op, Value
from ircomp.ops import build
from ircomp.ops.control import Dispatch
from ircomp.ops.movement import AnyReshape, Pack
from ircomp.ops.rewrite import Rewriter
from ircomp.ops.structured import Generic, generic_of
from ircomp.plan.fusion import is_tensor_work, plan_groups


class _Former(Rewriter):
    def function(self, function: Function) -> Function:
        self.constants, self.inside = constant_values(function.body), False
        return super().function(function)

    def visit(self, op: Op) -> Sequence[Value]:
        outer, self.inside = self.inside, self.inside or isinstance(op.kind, Dispatch | Generic)
        results = self.copy(op)
        self.inside = outer
        return results

    def body(self, block: Block, args: Sequence[Value]) -> list[Value]:
        if self.inside:
            return super().body(block, args)
        self.bind(block.args, args)
        groups = {op: group for group in plan_groups(block, self.constants) for op in group.ops}
        for op in block.ops:
            if op not in groups:
                self.emit(op)
            elif op is groups[op].ops[-1]:
                self.location = (groups[op].contraction or op).location
                region = Block((), tuple(groups[op].ops), op.results)
                self.bind(op.results, build.dispatch(self, partial(super().body, region, [])))
        return self.mapped(block.results)


def form_dispatches(module: Module) -> Module:
    return _Former().module(module)


class _Cloner(Rewriter):
    def function(self, function: Function) -> Function:
        self.order = {op: n for n, op in enumerate(function.body.walk())}
        return super().function(function)

    def visit(self, op: Op) -> Sequence[Value]:
        if not isinstance(op.kind, Dispatch):
            return self.copy(op)
        cloned: set[Op] = set()
        pending = list(op.captures)
        while pending:
            producer = pending.pop().owner
            if (
                producer
                and producer not in cloned
                and is_tensor_work(producer)
                and is_repeatable(producer)
            ):
                cloned.add(producer)
                pending += producer.inputs
        (body,) = op.regions
        outer = {result: self[result] for producer in cloned for result in producer.results}
        region = Block((), (*sorted(cloned, key=self.order.__getitem__), *body.ops), body.results)
        results = build.dispatch(self, lambda: self.body(region, []))
        self.mapping.update(outer)
        return results


def clone_producers(module: Module) -> Module:
    return _Cloner().module(module)


class _Sinker(Rewriter):
    def body(self, block: Block, args: Sequence[Value]) -> list[Value]:
        users = users_in(block)

        def read_once(value: Value) -> bool:
            user, *others = users[value] or [None]
            if user is None or others or isinstance(user.kind, AnyReshape):
                return user is not None and not others and read_once(user.result)
            loops = (
                [op for op in user.regions[0].ops if is_reduction(op)]
                if isinstance(user.kind, Dispatch)
                else []
            )
            return (
                len(loops) == 1
                and is_matrix_product(loops[0])
                and not any(m.has_windows for m in generic_of(loops[0]).maps)
            )

        self.bind(block.args, args)
        for op in block.ops:
            work = (
                list(filter(is_tensor_work, op.regions[0].ops))
                if isinstance(op.kind, Dispatch)
                else []
            )
            packs = len(op.results) == 1 and work and isinstance(work[-1].kind, Pack)
            if packs and all(map(is_repeatable, work)) and read_once(op.result):
                self.bind(op.results, Rewriter.body(self, op.regions[0], []))
            else:
                self.emit(op)
        return self.mapped(block.results)


def sink_packs(module: Module) -> Module:
    """A pack that only one contraction reads moves back into its dispatch, where it fills
    cache-sized panels and takes no memory of its own."""
    return clone_producers(_Sinker().module(module))
