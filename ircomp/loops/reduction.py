"""Loops for a reduction that does not run on a matrix kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from ircomp.analysis import access
from ircomp.analysis.bodies import combiner
from ircomp.ir import F32, Leaf, Op, ScalarType, Size, index
from ircomp.loops import nests, nodes
from ircomp.loops.elements import Elements
from ircomp.loops.nests import Axis, Workload
from ircomp.loops.nodes import (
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
from ircomp.loops.scratch import Scratch
from ircomp.ops.movement import Index
from ircomp.ops.structured import generic_of
from ircomp.plan.blocking import THREADS, balanced, derived
from ircomp.plan.schedule import Stage
from ircomp.targets import Target

#: Longer sums are added up in pieces, which keeps their rounding errors small.
_LONGEST_SUM = 4096
_ROWS_AT_ONCE, _ROWS_TOGETHER = 8, 4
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
        "maxnumf": np.nan, "minnumf": np.nan, "maxsi": -top, "minsi": top - 1,
        "minui": -1, "andi": -1,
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
    """Writing out a short innermost loop makes the shifts that unpack narrow data constant."""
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
            return nests.wrap([Axis.over(leaf) for leaf in leaves[:depth]], [part, update])
    return nests.wrap(_unrolled(leaves), [Update([total], [nodes.apply(name, total, term)])])


def _strides_far(term: Node, row: Leaf, columns: Axis) -> bool:
    """Whether going down a vector's columns would touch a page, or worse, for every cache line."""
    if any(index.at_most(n, 4 * _ROWS_AT_ONCE) for n in (row.count, columns.high)):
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
    group = Leaf("group", index.ceildiv(row.count, _ROWS_AT_ONCE))
    left, top = strip.expr * width, group.expr * _ROWS_AT_ONCE
    columns = replace(columns, low=left, high=index.minimum(left + width, columns.high))
    rows = Axis(row, top, index.minimum(top + _ROWS_AT_ONCE, row.count))
    totals, place = scratch.take(term.type, width, [columns.leaf]), columns.leaf.expr - left
    part, identity, held = (
        Variable(term.type),
        _identity(name, term.type),
        Load(term.type, totals, place),
    )
    step: list[Statement] = [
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


def _in_lanes(
    name: str, terms: dict[Variable, Node], order: Sequence[Axis], target: Target
) -> Reduce:
    """Each lane combines its share of the terms, and then the lanes are combined."""
    totals = list(terms)
    identities = [_identity(name, total.type) for total in totals]

    def update(variables: Sequence[Variable], values: Iterable[Node]) -> Update:
        return Update(variables, [nodes.apply(name, *pair) for pair in zip(variables, values)])

    def across_lanes(variables: Sequence[Variable], axes: Sequence[Axis]) -> Reduce:
        inner = nests.wrap(axes, [update(variables, terms.values())])
        return Reduce(variables, identities, inner, axes[-1].lanes, [name] * len(variables))

    work = Workload([update(totals, terms.values())], target)
    vector = work.vectorized(order[-1], chains=4 if len(totals) == 1 else 2)
    if totals[0].type.bits < 8:  # The first lanes of such a vector have no address of their own.
        vector = replace(vector, tail_lanes=0)
    if name != "arith.addf" or index.at_most(vector.high, _LONGEST_SUM):
        return across_lanes(totals, [*order[:-1], vector])
    piece, parts = (
        Leaf("piece", index.ceildiv(vector.high, _LONGEST_SUM)),
        [Variable(t.type) for t in totals],
    )
    low = piece.expr * _LONGEST_SUM
    vector = replace(vector, low=low, high=index.minimum(low + _LONGEST_SUM, vector.high))
    step: list[Statement] = [across_lanes(parts, [vector]), update(totals, parts)]
    return Reduce(totals, identities, nests.wrap([*order[:-1], Axis.over(piece)], step))


def _shares_a_load(term: Node, row: Axis, summed: Leaf) -> bool:
    """Whether all rows read one vector, as in a matrix-vector product."""
    loads = [nodes.dependencies(node) for node in nodes.walk(term) if isinstance(node, Load)]
    shared = any(summed in used and row.leaf not in used for used in loads)
    return shared and row.is_whole and not index.at_most(row.high, 4 * _ROWS_TOGETHER)


def _step_by_step(
    op: Op, point: Index, summed: Sequence[Leaf], initial: Sequence[Node], elements: Elements
) -> Reduce:
    """For a body that is not known to allow another order."""
    variables = [Variable(value.element) for value in op.results]
    values = elements.body(op, point, op.regions[0].results, (), variables)
    step: list[Statement] = [*elements.checks(op, point, variables), Update(variables, values)]
    return Reduce(variables, initial, nests.wrap(list(map(Axis.over, summed)), step))


def _loops_of(stage: Stage) -> tuple[Index, list[Leaf]]:
    """A point of the op's loops, and the variables in it that are summed over."""
    op, reductions = stage.op, generic_of(stage.op).reductions
    point = access.loops_at(op, op.result, stage.element(op.result).at)
    return point, access.leaves_of([at for at, reduces in zip(point, reductions) if reduces])


def contiguous_loop(
    stage: Stage, shared: Sequence[Leaf], elements: Elements, target: Target
) -> Leaf | None:
    """The shared loop along which a reduction's inputs are much cheaper to read than along its
    own loops, as for a norm over each channel of a convolution's result."""
    kind, (point, summed) = generic_of(stage.op), _loops_of(stage)
    inputs = zip(stage.op.operands[: kind.inputs], kind.maps)
    terms = [elements.at(value, map(point)) for value, map in inputs]
    work = Workload([Update([], [n for n in nodes.walk(*terms) if isinstance(n, Load)])], target)
    own = [leaf for leaf in (*stage.free.values(), *summed) if leaf not in shared]
    along, _ = work.best(list(map(Axis.over, own)))
    costs = {leaf: work.cost(Axis.over(leaf)) for leaf in shared}
    return min((x for x in shared if 2 * costs[x] < along), key=costs.__getitem__, default=None)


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
    point, summed = _loops_of(stage)
    outs = zip(op.operands[kind.inputs :], kind.output_maps)
    initial = [elements.at(out, map(point)) for out, map in outs]
    found = combiner(op) if len(op.results) == 1 and not op.has_effect else None
    if found is None:
        reduce = _step_by_step(op, point, summed, initial, elements)
        body = [reduce, *finish(reduce.variables)]
        return nests.arranged(axes, body, target), body
    name, total = found[0], Variable(accumulator_type(op.result.element))

    # On x86, a minimum that keeps NaN and the sign of zero takes half the work of such a maximum.
    negated = name == "arith.maximumf" and target.arch == "x86_64"
    name = "arith.minimumf" if negated else name

    def signed(node: Node) -> Node:
        return nodes.apply("arith.negf", node) if negated else node

    def term_at(replaced: dict[Leaf, Size]) -> Node:
        moved = tuple(index.substitute(at, replaced) for at in point)
        return signed(converted(elements.body(op, moved, [found[1]])[0], total.type))

    def done(combined: Node) -> list[Statement]:
        return finish([added_to(initial[0], signed(combined), found[0])])

    # Either each lane has a result of its own, or the lanes share out one result's terms.
    term, after = term_at({}), done(total)
    body = [
        Reduce([total], [_identity(name, total.type)], _in_order(summed, name, term, total)),
        *after,
    ]
    across, _ = Workload(body, target).best(axes)
    along, order = Workload([Update([total], [nodes.apply(name, total, term)])], target).best(
        list(map(Axis.over, summed))
    )
    count = max(1, access.volume([leaf.count for leaf in summed]))
    if not order or across <= along * count + Workload(after, target).instructions + 8:
        arranged = nests.arranged(axes, body, target)
        if arranged and len(summed) == 1 and _strides_far(term, summed[0], arranged[-1]):
            return _row_by_row(arranged, summed[0], name, term, done, scratch, target)
        return arranged, body
    if not axes or not _shares_a_load(term, axes[-1], summed[-1]):
        return list(axes), [_in_lanes(name, {total: term}, order, target), *after]
    # The last group of rows repeats the last row.
    *outer, row = axes
    group = Leaf("group", index.ceildiv(row.high, _ROWS_TOGETHER))
    rows = [
        index.minimum(group.expr * _ROWS_TOGETHER + n, row.high - 1) for n in range(_ROWS_TOGETHER)
    ]
    terms = {Variable(total.type): term_at({row.leaf: at}) for at in rows}
    ends = [Axis(row.leaf, at, at + 1).around(done(variable)) for at, variable in zip(rows, terms)]
    return [*outer, Axis.over(group)], [_in_lanes(name, terms, order, target), *ends]
