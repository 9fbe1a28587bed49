"""Quantize a tensor in the dispatch that produces it, a row at a time while that is in cache.

Other dispatches have one result. These have several: the levels, the extremes that their scales
follow from, and the floats themselves if something else reads them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ircomp.analysis.bodies import is_elementwise, is_matrix_product
from ircomp.analysis.overwrites import next_overwrites
from ircomp.analysis.uses import users_in
from ircomp.ir import Block, Module, Op, Value
from ircomp.ops import build
from ircomp.ops.builder import Builder
from ircomp.ops.control import Dispatch
from ircomp.ops.movement import InsertSlice
from ircomp.ops.rewrite import TensorRewriter
from ircomp.ops.scan import Scan
from ircomp.plan.fusion import stages_refusal

#: A producer, a row's least and greatest element, and the quantization.
_MOST_DISPATCHES = 4


def _narrows(dispatch: Op) -> bool:
    """Whether its last op turns floats into a type of at most 16 bits."""
    op = dispatch.regions[0].results[0].owner
    if not op or not is_elementwise(op) or not 8 <= op.result.element.bits <= 16:
        return False
    return any(x.element.kind == "float" and x.element.bits == 32 for x in op.operands[:1])


def _may_merge(op: Op) -> bool:
    if not isinstance(op.kind, Dispatch) or op.has_effect or len(op.results) != 1:
        return False
    ops = op.regions[0].ops
    return not any(is_matrix_product(x) or isinstance(x.kind, InsertSlice | Scan) for x in ops)


class _Merger(TensorRewriter):
    def _merged(
        self, b: Builder, members: Sequence[Op], results: Sequence[Value]
    ) -> Sequence[Value]:
        inner = TensorRewriter()
        inner.ops = b.ops
        inner.available = b.available
        inner.location = members[0].location
        if b is self:
            inner.mapping, inner.kept = self.mapping, self.kept

        def inside() -> list[Value]:
            for member in members:
                inner.bind(member.results, inner.body(member.regions[0], []))
            return inner.mapped(results)

        notes = (note for m in members[:1] if isinstance(m.kind, Dispatch) for note in m.kind.notes)
        return build.dispatch(inner, inside, Dispatch(notes=tuple(notes)))

    def _plans(self, block: Block) -> Iterator[tuple[list[Op], list[Value]]]:
        """Dispatches that can become one in the place of the last, and its results."""
        users = users_in(block)
        position = {op: n for n, op in enumerate(block.ops)}
        overwriter = next_overwrites(block)
        taken = set[Op]()
        for last in (op for op in block.ops if _may_merge(op) and _narrows(op)):
            members = [last]
            best = None
            while len(members) < _MOST_DISPATCHES:
                read = {value.owner for op in members for value in op.captures if value.is_tensor}
                sources = [op for op in read if op in position and op not in members]
                first = max(filter(None, sources), key=position.__getitem__, default=None)
                if not first or first in taken or not _may_merge(first):
                    break
                waiting = [*users[first.result], overwriter.get(first)]
                if any(x and x not in members and position[x] < position[last] for x in waiting):
                    break
                members.insert(0, first)
                results = [
                    m.result for m in members if not set(members).issuperset(users[m.result])
                ]
                trial = Builder()
                self._merged(trial, members, results)
                body = trial.ops[-1].regions[0]
                if not stages_refusal(body.ops, body.results):
                    best = list(members), results
            if best:
                taken.update(best[0])
                yield best

    def body(self, block: Block, args: Sequence[Value]) -> list[Value]:
        has_dispatches = any(isinstance(op.kind, Dispatch) for op in block.ops)
        plans = {plan[0][-1]: plan for plan in self._plans(block)} if has_dispatches else {}
        merged = {op for members, _ in plans.values() for op in members}
        self.bind(block.args, args)
        for op in block.ops:
            if op in plans:
                self.bind(plans[op][1], self._merged(self, *plans[op]))
            elif op not in merged:
                self.emit(op)
        return self.mapped(block.results)


def fuse_quantization(module: Module) -> Module:
    dispatches = (op for f in module.functions for op in f.body.walk() if _may_merge(op))
    return _Merger().module(module) if any(map(_narrows, dispatches)) else module
