"""Loops for a reduction that does not run on a matrix kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ircomp.analysis import access
from ircomp.analysis.bodies import combiner
from ircomp.codegen import loops, nodes
from ircomp.codegen.elements import Elements
from ircomp.codegen.loops import Axis, Workload
from ircomp.codegen.nodes import (
    Apply,
    Const,
    Load,
    Node,
    Reduce,
    Statement,
    Store,
    Update,
    Variable,
)
from ircomp.codegen.scratch import Scratch
from ircomp.ir import F32, Leaf, ScalarType, index
from ircomp.ops.structured import generic_of
from ircomp.plan.blocking import THREADS, balanced, derived
from ircomp.plan.schedule import Stage
from ircomp.targets import Target

#: Longer sums are added up in pieces, which keeps their rounding errors small.
_LONGEST_SUM = 4096
_ROWS_AT_ONCE = 8
#: What to do with a stage's finished elements, one for each result.
Finish = Callable[[Sequence[Node]], list[Statement]]


def accumulator_type(type: ScalarType) -> ScalarType:
    return F32 if type.kind == "float" and type.bits < 32 else type


def converted(node: Node, to: ScalarType, unsigned: bool = False) -> Node:
    if node.type is to:
        return node
    widen = "extf" if to.kind == "float" else "extui" if unsigned else "extsi"
    name = widen if to.bits > node.type.bits else "truncf" if to.kind == "float" else "trunci"
    return nodes.apply(f"arith.{name if to.bits != node.type.bits else 'index_cast'}", node, to=to)


def _identity(name: str, type: ScalarType) -> Const:
    top = 2 ** (type.bits - 1)
    known = {
        "addf": -0.0, "mulf": 1, "muli": 1, "maximumf": -np.inf, "minimumf": np.inf,
        "maxnumf": np.nan, "minnumf": np.nan, "maxsi": -top, "minsi": top - 1, "minui": -1, "andi": -1,
    }  # fmt: skip
    return nodes.number(type, known.get(name.partition(".")[2], 0))


def added_to(initial: Node, total: Node, name: str) -> Node:
    """A reduction's result, from its initial value and the combination of its terms."""
    if (
        isinstance(initial, Const)
        and initial.data.tobytes() == _identity(name, initial.type).data.tobytes()
    ):
        return converted(total, initial.type)
    return converted(nodes.apply(name, converted(initial, total.type), total), initial.type)


def _factors(node: Node, depth: int = 3) -> list[Node]:
    if depth and isinstance(node, Apply) and node.kind.op == "arith.mulf":
        return [factor for operand in node.operands for factor in _factors(operand, depth - 1)]
    return [node]


def _product(factors: Sequence[Node]) -> Node:
    first, *others = factors
    return nodes.apply("arith.mulf", first, _product(others)) if others else first


def _unrolled(leaves: Sequence[Leaf]) -> list[Axis]:
    """Writing out a short innermost loop turns the shifts that unpack narrow data into constants."""
    axes = [Axis.over(leaf) for leaf in leaves]
    if axes and isinstance(extent := axes[-1].high, int) and 0 < extent <= 16:
        axes[-1] = replace(axes[-1], unroll=extent if extent in (2, 3, 4, 8, 16) else 1)
    return axes


def _in_order(leaves: Sequence[Leaf], name: str, term: Node, total: Variable) -> list[Statement]:
    """Accumulate one term after another. A scale that only outer loops change is applied to the
    sum of the inner ones."""
    factors = _factors(term) if name == "arith.addf" else []
    for depth in range(1, len(leaves)):
        scales = [f for f in factors if nodes.dependencies(f).isdisjoint(leaves[depth:])]
        if 0 < len(scales) < len(factors) - 1:
            inner = Variable(total.type)
            rest = _product([factor for factor in factors if factor not in scales])
            part = Reduce(
                [inner], [_identity(name, total.type)], _in_order(leaves[depth:], name, rest, inner)
            )
            update = Update([total], [nodes.apply(name, total, _product([inner, *scales]))])
            return loops.wrap([Axis.over(leaf) for leaf in leaves[:depth]], [part, update])
    return loops.wrap(_unrolled(leaves), [Update([total], [nodes.apply(name, total, term)])])


def _strides_far(term: Node, row: Leaf, columns: Axis) -> bool:
    """Whether going down a vector's columns would touch a page, or worse, for every cache line."""
    if any(index.at_most(n, 4 * _ROWS_AT_ONCE) for n in (row.extent or 0, columns.high)):
        return False
    offsets = [
        index.substitute(n.offset, columns.aliases) for n in nodes.walk(term) if isinstance(n, Load)
    ]
    return columns.is_whole and any(
        index.stride_of(offset, columns.leaf) == 1
        and not index.at_most(index.stride_of(offset, row) or 0, 2 * columns.lanes)
        for offset in offsets
    )


def _row_by_row(
    axes: Sequence[Axis],
    row: Leaf,
    name: str,
    term: Node,
    finish: Callable[[Node], list[Statement]],
    scratch: Scratch,
    target: Target,
) -> tuple[list[Axis], list[Statement]]:
    """Stream a few rows at a time past a strip of totals in scratch memory."""
    *outer, columns = axes
    width = balanced(
        columns.high, target.l1_bytes // 2 // term.type.bytes, columns.lanes, THREADS.expr
    )
    strip = Leaf("strip", derived(index.ceildiv(columns.high, width)))
    group = Leaf("group", index.ceildiv(row.extent or 0, _ROWS_AT_ONCE))
    left, top = strip.expr * width, group.expr * _ROWS_AT_ONCE
    columns = replace(columns, low=left, high=index.minimum(left + width, columns.high))
    rows = Axis(row, top, index.minimum(top + _ROWS_AT_ONCE, row.extent or 0))
    totals, place = scratch.take(term.type, width, [columns.leaf]), columns.leaf.expr - left
    part, identity, held = (
        Variable(term.type),
        _identity(name, term.type),
        Load(term.type, totals, place),
    )
    step = [
        Reduce(
            [part], [identity], [rows.around([Update([part], [nodes.apply(name, part, term)])])]
        ),
        Store(totals, place, nodes.apply(name, held, part)),
    ]
    return [*outer, Axis.over(strip)], [
        columns.around([Store(totals, place, identity)]),
        Axis.over(group).around([columns.around(step)]),
        columns.around(finish(Load(term.type, totals, place))),
    ]


def lower_reduction(
    stage: Stage,
    axes: Sequence[Axis],
    elements: Elements,
    finish: Finish,
    scratch: Scratch,
    target: Target,
) -> tuple[list[Axis], list[Statement]]:
    """The parallel loops, arranged, and their body."""
    op, kind = stage.op, generic_of(stage.op)
    point = access.loops_at(op, op.result, stage.element(op.result).at)
    summed = access.leaves_of([at for at, reduces in zip(point, kind.reductions) if reduces])
    initial = [
        elements.at(out, map(point))
        for out, map in zip(op.operands[kind.inputs :], kind.output_maps)
    ]
    found = combiner(op) if len(op.results) == 1 and not op.has_effect else None
    body: list[Statement]
    if found is None:
        variables = [Variable(value.element) for value in op.results]
        values = elements.body(op, point, op.regions[0].results, (), variables)
        step = [*elements.checks(op, point, variables), Update(variables, values)]
        body = [
            Reduce(variables, initial, loops.wrap(list(map(Axis.over, summed)), step)),
            *finish(variables),
        ]
        return loops.arranged(axes, body, target), body

    name, total = found[0], Variable(accumulator_type(op.result.element))
    term = converted(elements.body(op, point, [found[1]])[0], total.type)

    def done(combined: Node) -> list[Statement]:
        return finish([added_to(initial[0], combined, name)])

    identity, after = _identity(name, total.type), done(total)
    body = [Reduce([total], [identity], _in_order(summed, name, term, total)), *after]

    # Either each lane has a result of its own, or the lanes share out one result's terms.
    update = Update([total], [nodes.apply(name, total, term)])
    terms, count = (
        Workload([update], target),
        max(1, access.volume([x.extent or 0 for x in summed])),
    )
    along, order = terms.best([Axis.over(leaf) for leaf in summed])
    across, _ = Workload(body, target).best(axes)
    if not order or across <= along * count + Workload(after, target).instructions + 8:
        arranged = loops.arranged(axes, body, target)
        if arranged and len(summed) == 1 and _strides_far(term, summed[0], arranged[-1]):
            return _row_by_row(arranged, summed[0], name, term, done, scratch, target)
        return arranged, body
    vector = terms.vectorized(order[-1], chains=4)
    vector = (
        replace(vector, tail_lanes=0) if total.type.bits < 8 else vector
    )  # Bits have no address.
    streams = (
        not index.at_most(access.volume([a.high for a in axes]) * count, target.l2_bytes // 4)
        and not index.at_most(vector.high, 256)
        or not isinstance(vector.high, int)
    )
    ahead = {vector.leaf: vector.leaf.expr + 2048 // total.type.bytes}
    early = nodes.prefetches(term, vector.leaf, ahead) if streams and axes else []
    if name != "arith.addf" or index.at_most(vector.high, _LONGEST_SUM):
        inner = loops.wrap([*order[:-1], vector], [*early, update])
        return list(axes), [Reduce([total], [identity], inner, vector.lanes, [name]), *after]
    piece, part = Leaf("piece", index.ceildiv(vector.high, _LONGEST_SUM)), Variable(total.type)
    low = piece.expr * _LONGEST_SUM
    vector = replace(vector, low=low, high=index.minimum(low + _LONGEST_SUM, vector.high))
    inner = [vector.around([*early, Update([part], [nodes.apply(name, part, term)])])]
    step = [
        Reduce([part], [identity], inner, vector.lanes, [name]),
        Update([total], [nodes.apply(name, total, part)]),
    ]
    return list(axes), [
        Reduce([total], [identity], loops.wrap([*order[:-1], Axis.over(piece)], step)),
        *after,
    ]
