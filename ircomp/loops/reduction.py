"""Loops for a reduction that does not run on a matrix kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from ircomp.analysis.access import volume
from ircomp.analysis.bodies import accumulator_type, combiner
from ircomp.ir import Leaf, Op, ScalarType, Size, index
from ircomp.loops import nests, nodes
from ircomp.loops.elements import Elements
from ircomp.loops.nodes import Apply, Const, Load, Loop, Node, Reduce, Store, Update, Variable, When
from ircomp.loops.windows import Terms, side_by_side
from ircomp.loops.work import Body, Nest, Work
from ircomp.ops.movement import Index
from ircomp.ops.structured import generic_of
from ircomp.plan.blocking import THREADS, balanced, derived
from ircomp.plan.schedule import summing_only
from ircomp.plan.vectors import LONGEST_SUM, Axis
from ircomp.targets import Target

#: The extents of short windows, and of the words that hold narrow weights.
_UNROLLED_EXTENTS = (2, 3, 4, 8, 16)


def converted(node: Node, to: ScalarType, unsigned: bool = False) -> Node:
    if node.type is to:
        return node
    widen = "extf" if to.kind == "float" else "extui" if unsigned else "extsi"
    name = widen if to.bits > node.type.bits else "truncf" if to.kind == "float" else "trunci"
    return nodes.apply(f"arith.{name if to.bits != node.type.bits else 'index_cast'}", node, to=to)


def identity_of(name: str, type: ScalarType) -> Const:
    top = 2 ** (type.bits - 1)
    known = {
        "addf": -0.0, "mulf": 1, "muli": 1, "maximumf": -np.inf, "minimumf": np.inf,
        "maxnumf": np.nan, "minnumf": np.nan, "maxsi": -top, "minsi": top - 1,
        "minui": -1, "andi": -1,
    }  # fmt: skip
    return nodes.number(type, known.get(name.partition(".")[2], 0))


def added_to(initial: Node, total: Node, name: str) -> Node:
    """A reduction's result, from its initial value and the combination of its terms."""
    identity = identity_of(name, initial.type).data.tobytes()
    if isinstance(initial, Const) and initial.data.tobytes() == identity:
        return converted(total, initial.type)
    return converted(nodes.apply(name, converted(initial, total.type), total), initial.type)


def _factors(node: Node, depth: int = 3) -> list[Node]:
    if depth and isinstance(node, Apply) and node.kind.op == "arith.mulf":
        return [factor for operand in node.operands for factor in _factors(operand, depth - 1)]
    return [node]


def _product(factors: Sequence[Node]) -> Node:
    first, *others = factors
    return nodes.apply("arith.mulf", first, _product(others)) if others else first


def _unless_empty(inner: Iterable[Leaf], body: Body) -> Body:
    """An outer loop may be very long where an inner one is empty, and so must not run then."""
    bounds = nodes.open_bounds([leaf.count - 1 for leaf in inner])
    return [When(bounds, body)] if bounds else body


def _summing(axes: Sequence[Axis], body: Body) -> Body:
    return _unless_empty([axis.leaf for axis in axes[1:]], nests.wrap(axes, body))


def _unrolled(leaves: Sequence[Leaf]) -> list[Axis]:
    """Writing out a short innermost loop makes the shifts that unpack narrow data constant."""
    axes = [Axis.over(leaf) for leaf in leaves]
    if axes and isinstance(extent := axes[-1].high, int) and extent in _UNROLLED_EXTENTS:
        axes[-1] = replace(axes[-1], unroll=extent)
    return axes


def _in_order(leaves: Sequence[Leaf], name: str, term: Node, total: Variable) -> Body:
    """Accumulate one term after another. A scale that only outer loops change is applied to the
    sum of the inner ones."""
    factors = _factors(term) if name == "arith.addf" else []
    for depth in range(1, len(leaves)):
        scales = [f for f in factors if nodes.dependencies(f).isdisjoint(leaves[depth:])]
        if 0 < len(scales) < len(factors) - 1:
            inner = Variable(total.type)
            rest = _product([factor for factor in factors if factor not in scales])
            summing = _in_order(leaves[depth:], name, rest, inner)
            part = Reduce([inner], [identity_of(name, total.type)], summing)
            update = Update([total], [nodes.apply(name, total, _product([inner, *scales]))])
            outer = nests.wrap([Axis.over(leaf) for leaf in leaves[:depth]], [part, update])
            return _unless_empty(leaves[1:], outer)  # An empty sum times infinity would be NaN.
    counts = [leaf.count for leaf in leaves]
    if name == "arith.addf" and not index.at_most(index.product(counts), LONGEST_SUM):
        return _in_pieces(leaves, term, total)
    return _summing(_unrolled(leaves), [Update([total], [nodes.apply(name, total, term)])])


def _in_pieces(leaves: Sequence[Leaf], term: Node, total: Variable) -> Body:
    """A long sum, as the sum of those of pieces of its outermost loop."""
    (first, *others) = leaves
    name = "arith.addf"
    part = Variable(total.type)
    steps = max(1, LONGEST_SUM // max(1, volume([leaf.count for leaf in others])))
    piece = Leaf("piece", index.ceildiv(first.count, steps))
    within = Loop(
        Axis.over(first).part(piece.expr * steps, steps), _in_order(others, name, term, part)
    )
    step: Body = [
        Reduce([part], [identity_of(name, total.type)], [within]),
        Update([total], [nodes.apply(name, total, part)]),
    ]
    return _unless_empty(others, [Loop(Axis.over(piece), step)])


def _row_by_row(
    work: Work, axes: Sequence[Axis], row: Leaf, name: str, term: Node, done: Callable[..., Body]
) -> Nest:
    """Stream a few rows at a time past a strip of totals in scratch memory."""
    *outer, columns = axes
    at_once = work.target.costs.reductions.rows_at_once
    in_l1 = work.target.l1_bytes // 2 // term.type.bytes
    width = balanced(columns.high, in_l1, columns.lanes, THREADS.expr)
    strip = Leaf("strip", derived(index.ceildiv(columns.high, width)))
    group = Leaf("group", index.ceildiv(row.count, at_once))
    columns = columns.part(strip.expr * width, width)
    rows = Axis.over(row).part(group.expr * at_once, at_once)
    totals = work.scratch.take(term.type, width, [columns.leaf])
    part = Variable(term.type)
    place = columns.leaf.expr - columns.low
    identity = identity_of(name, term.type)
    held = Load(term.type, totals, place)
    step: Body = [
        Reduce([part], [identity], [Loop(rows, [Update([part], [nodes.apply(name, part, term)])])]),
        Store(totals, place, nodes.apply(name, held, part)),
    ]
    body: Body = [
        Loop(columns, [Store(totals, place, identity)]),
        Loop(Axis.over(group), [Loop(columns, step)]),
        Loop(columns, done(Load(term.type, totals, place))),
    ]
    return Nest([*outer, Axis.over(strip)], body)


def in_lanes(
    name: str, terms: dict[Variable, Node], order: Sequence[Axis], target: Target
) -> Reduce:
    """Each lane combines its share of the terms, and then the lanes are combined."""
    totals = list(terms)
    identities = [identity_of(name, total.type) for total in totals]

    def update(variables: Sequence[Variable], values: Iterable[Node]) -> Update:
        return Update(variables, [nodes.apply(name, *pair) for pair in zip(variables, values)])

    def across_lanes(variables: Sequence[Variable], axes: Sequence[Axis]) -> Reduce:
        inner = _summing(axes, [update(variables, terms.values())])
        return Reduce(variables, identities, inner, axes[-1].lanes, [name] * len(variables))

    work = nests.workload([update(totals, terms.values())], target)
    chains = target.costs.loops.chains
    vector = work.vectorized(order[-1], chains if len(totals) == 1 else chains // 2)
    if totals[0].type.bits < 8:  # The first lanes of such a vector have no address of their own.
        vector = replace(vector, tail_lanes=0)
    if name != "arith.addf" or index.at_most(vector.high, LONGEST_SUM):
        return across_lanes(totals, [*order[:-1], vector])
    piece = Leaf("piece", index.ceildiv(vector.high, LONGEST_SUM))
    parts = [Variable(total.type) for total in totals]
    vector = vector.part(piece.expr * LONGEST_SUM, LONGEST_SUM)
    step: Body = [across_lanes(parts, [vector]), update(totals, parts)]
    return Reduce(totals, identities, _summing([*order[:-1], Axis.over(piece)], step))


def summed_in_lanes(term: Node, along: Leaf, target: Target) -> tuple[Reduce, Variable]:
    """A statement that adds up integers, and the variable that then holds their sum."""
    total = Variable(term.type)
    return in_lanes("arith.addi", {total: term}, [Axis.over(along)], target), total


def _rows_together(
    axes: Sequence[Axis], terms: Terms, order: Sequence[Axis], target: Target
) -> Nest:
    """Reduce a few rows at once, so that they share each load of a vector."""
    *outer, row = axes
    together = target.costs.reductions.rows_together
    group = Leaf("group", index.ceildiv(row.high, together))
    first, last = group.expr * together, row.high - 1
    rows = [index.minimum(first + n, last) for n in range(together)]  # The last one repeats.
    each = {Variable(terms.identity.type): terms.at({row.leaf: at}) for at in rows}
    ends = [Loop(Axis(row.leaf, at, at + 1), terms.done(total)) for at, total in zip(rows, each)]
    groups = Axis(group, row.low // together, group.count)
    return Nest([*outer, groups], [in_lanes(terms.name, each, order, target), *ends])


def _step_by_step(
    op: Op, point: Index, summed: Sequence[Leaf], initial: Sequence[Node], elements: Elements
) -> Reduce:
    """For a body that is not known to allow another order."""
    variables = [Variable(value.element) for value in op.results]
    values = elements.body(op, point, op.regions[0].results, (), variables)
    step: Body = [*elements.checks(op, point, variables), Update(variables, values)]
    return Reduce(variables, initial, _summing(list(map(Axis.over, summed)), step))


def lower_reduction(work: Work) -> Nest:
    stage, axes = summing_only(work.stage, work.summed) if work.summed else work.stage, work.axes
    op, point, summed = stage.op, stage.point, stage.summed
    elements = work.elements
    target = work.target
    kind = generic_of(op)
    outs = zip(op.operands[kind.inputs :], kind.output_maps)
    initial = [elements.at(out, map(point)) for out, map in outs]
    found = combiner(op) if len(op.results) == 1 and not op.has_effect else None
    if found is None:
        reduce = _step_by_step(op, point, summed, initial, elements)
        body = [reduce, *work.finish(reduce.variables)]
        return Nest(nests.workload(body, target).arranged(axes), body)
    name, total = found[0], Variable(accumulator_type(op.result.element))
    # On x86, a minimum that keeps NaN and the sign of zero takes half the work of such a maximum.
    negated = name == "arith.maximumf" and target.arch == "x86_64"
    name = "arith.minimumf" if negated else name

    def signed(node: Node) -> Node:
        return nodes.apply("arith.negf", node) if negated else node

    def term_at(replaced: dict[Leaf, Size]) -> Node:
        moved = tuple(index.substitute(at, replaced) for at in point)
        return signed(converted(elements.body(op, moved, [found[1]])[0], total.type))

    def can_move(row: Axis) -> bool:
        """An earlier stage's scratch memory is read at the current row, whichever is asked for."""
        return row.leaf not in nodes.dependencies(term_at({row.leaf: 0}))

    def done(combined: Node) -> Body:
        return work.finish([added_to(initial[0], signed(combined), found[0])])

    term = term_at({})
    epilogue = done(total)
    terms = Terms(name, identity_of(name, total.type), summed, term_at, done)
    in_order = Reduce([total], [terms.identity], _in_order(summed, name, term, total))
    one_term = nests.workload([Update([total], [nodes.apply(name, total, term)])], target)
    whole = nests.workload([in_order, *epilogue], target)
    order = one_term.lanes_share_terms(summed, whole, nests.workload(epilogue, target), axes)
    if not order:
        if (windows := whole.overlapping(axes, summed)) and can_move(windows.row):
            return side_by_side(windows, terms, [in_order, *epilogue], target)
        arranged = whole.arranged(axes)
        if arranged and len(summed) == 1 and one_term.strides_far(summed[0], arranged[-1]):
            return _row_by_row(work, arranged, summed[0], name, term, done)
        return Nest(arranged, [in_order, *epilogue])
    if not axes or not one_term.shares_a_load(axes[-1], summed[-1]) or not can_move(axes[-1]):
        return Nest(axes, [in_lanes(name, {total: term}, order, target), *epilogue])
    return _rows_together(axes, terms, order, target)
