"""Putting loops around statements, as ``plan/vectors.py`` arranges them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ircomp.analysis.bodies import scalar_cost
from ircomp.loops import nodes
from ircomp.loops.nodes import Apply, Load, Loop, Reduce, Statement, Store, When
from ircomp.plan.vectors import Access, Axis, Workload
from ircomp.targets import Target


def wrap(axes: Sequence[Axis], body: Sequence[Statement]) -> list[Statement]:
    for axis in reversed(axes):
        body = [Loop(axis, body)]
    return list(body)


def _innermost(
    body: Sequence[Statement], loops: tuple[Axis, ...] = ()
) -> Iterator[tuple[Statement, tuple[Axis, ...]]]:
    for statement in body:
        if isinstance(statement, Loop):
            yield from _innermost(statement.body, (*loops, statement.axis))
        elif isinstance(statement, Reduce | When):
            yield from _innermost(statement.body, loops)
        else:
            yield statement, loops


def _steps(loops: Sequence[Axis]) -> int:
    return math.prod(axis.typical_span for axis in loops)


def _loops_around(load: Load, loops: Sequence[Axis]) -> Sequence[Axis]:
    """A load is emitted outside the inner loops that it does not depend on."""
    needed = nodes.dependencies(load).union(load.buffer.rewritten_in)
    while loops and needed.isdisjoint((loops[-1].leaf, *loops[-1].aliases)):
        loops = loops[:-1]
    return loops


def workload(body: Sequence[Statement], target: Target) -> Workload:
    accesses, arithmetic = [], 0
    for statement, loops in _innermost(body):
        touched: list[Store | Load] = [statement] if isinstance(statement, Store) else []
        for node in nodes.walk(*nodes.evaluated(statement)):
            if isinstance(node, Load):
                touched.append(node)
            elif isinstance(node, Apply):
                arithmetic += _steps(loops) * scalar_cost(node.kind.op)
        for x in touched:
            is_store = isinstance(x, Store)
            from_data = nodes.through_data(x.offset)
            times = _steps(_loops_around(x, loops) if isinstance(x, Load) else loops)
            accesses.append(Access(x.offset, x.guard, is_store, x.buffer.element, from_data, times))
    return Workload(accesses, arithmetic, any(isinstance(s, Reduce) for s in body), target)


def nest(axes: Sequence[Axis], body: Sequence[Statement], target: Target) -> list[Statement]:
    return wrap(workload(body, target).arranged(axes), body)
