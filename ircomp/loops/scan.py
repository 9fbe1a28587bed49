"""Loops for running totals. The totals so far wait in scratch memory, and a few steps along the
axis are combined with each other first, so that only one of them has to wait for those."""

from __future__ import annotations

from functools import partial
from itertools import accumulate

from ircomp.ir import Leaf, Size, index
from ircomp.loops import nests, nodes
from ircomp.loops.nodes import Load, Loop, Node, Store
from ircomp.loops.reduction import identity_of
from ircomp.loops.work import Nest, Work
from ircomp.ops.scan import Scan
from ircomp.plan.blocking import THREADS, balanced, derived
from ircomp.plan.vectors import Axis, flattened


def lower_scan(work: Work) -> Nest:
    stage, kind, type = work.stage, work.stage.op.kind, work.stage.op.result.element
    assert isinstance(kind, Scan)
    combine, target = partial(nodes.apply, kind.combiner), work.target

    def term(replaced: dict[Leaf, Size]) -> Node:
        at = tuple(index.substitute(i, replaced) for i in stage.at)
        return work.elements.at(stage.op.operands[0], at)

    plain = nests.workload(body := work.finish([term({})]), target)
    if (row := stage.free.get(kind.axis)) is None:  # The axis has one step.
        return Nest(plain.arranged(work.axes), body)
    outer = [Axis.over(leaf) for axis, leaf in stage.free.items() if axis < kind.axis]
    inner = [leaf for axis, leaf in stage.free.items() if axis > kind.axis]
    columns = plain.vectorized(flattened(inner or [Leaf("column", 1)]), chains=1)
    width: Size = 1
    if inner:
        in_l1 = target.l1_bytes // 2 // type.bytes
        width = balanced(columns.high, in_l1, columns.lanes, THREADS.expr)
        strip = Leaf("strip", derived(index.ceildiv(columns.high, width)))
        outer = [*outer, Axis.over(strip)]
        columns = columns.part(strip.expr * width, width)
    place = columns.leaf.expr - columns.low
    totals = work.scratch.take(type, width, [columns.leaf])

    def steps(first: Size, count: int) -> Loop:
        held: Node = Load(type, totals, place)
        rows = [first + n for n in range(count)]
        terms = [term({row: at}) for at in rows]
        if kind.combiner == "arith.mulf":  # A few factors may overflow where the total does not.
            _, *sums = accumulate(terms, combine, initial=held)
        else:
            sums = [combine(held, part) for part in accumulate(terms, combine)]
        ends = (Loop(Axis(row, at, at + 1), work.finish([total])) for at, total in zip(rows, sums))
        return Loop(columns, [*ends, Store(totals, place, sums[-1])])

    body = [Loop(columns, [Store(totals, place, identity_of(kind.combiner, type))])]
    done: Size = 0
    costs = target.costs.reductions
    for count in costs.vector_scan_steps if columns.lanes > 1 else costs.scalar_scan_steps:
        group = Leaf("group", (row.count - done) // count)
        body.append(Loop(Axis.over(group), [steps(done + group.expr * count, count)]))
        done = row.count // count * count
    return Nest(outer, body)
