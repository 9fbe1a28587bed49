"""Putting loops around statements, as ``plan/vectors.py`` arranges them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ircomp.analysis.access import estimate
from ircomp.analysis.bodies import scalar_cost
from ircomp.loops import nodes
from ircomp.loops.nodes import Apply, Load, Loop, Reduce, Statement, Store, When
from ircomp.plan.vectors import Access, Axis, Workload
from ircomp.targets import Target


def wrap(axes: Sequence[Axis], body: Sequence[Statement]) -> list[Statement]:
    for axis in reversed(axes):
        body = [Loop(axis, body)]
    return list(body)


def _innermost(body: Sequence[Statement], times: int) -> Iterator[tuple[Statement, int]]:
    for statement in body:
        if isinstance(statement, Loop | Reduce | When):
            steps = estimate(statement.axis.leaf.count) if isinstance(statement, Loop) else 1
            yield from _innermost(statement.body, times * max(1, steps))
        else:
            yield statement, times


def workload(body: Sequence[Statement], target: Target) -> Workload:
    accesses, arithmetic = [], 0
    for statement, times in _innermost(body, 1):
        touched: list[Store | Load] = [statement] if isinstance(statement, Store) else []
        for node in nodes.walk(*nodes.evaluated(statement)):
            if isinstance(node, Load):
                touched.append(node)
            elif isinstance(node, Apply):
                arithmetic += times * scalar_cost(node.kind.op)
        for x in touched:
            is_store, from_data = isinstance(x, Store), nodes.through_data(x.offset)
            accesses.append(Access(x.offset, x.guard, is_store, x.buffer.element, from_data, times))
    return Workload(accesses, arithmetic, any(isinstance(s, Reduce) for s in body), target)


def nest(axes: Sequence[Axis], body: Sequence[Statement], target: Target) -> list[Statement]:
    return wrap(workload(body, target).arranged(axes), body)
