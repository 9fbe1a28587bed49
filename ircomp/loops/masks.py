"""Attention skips the keys that its mask hides from all the rows of a step.

A hidden score is hugely negative, so it changes neither the maximum nor, after ``exp``, any sum.
The mask is not known by its shape or name: the compiled code looks for the first and the last key
that it lets through. That serves causal, sliding and padding masks, and caches of a fixed size.

A weight of zero times a NaN is still NaN, and a huge score may outweigh its mask. So the factors
that could bring those about are looked over first, and nothing is skipped unless all are moderate.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from ircomp.analysis.access import Start
from ircomp.analysis.bodies import combiner, has_windows, is_matrix_product, is_reduction
from ircomp.ir import F32, I1, I32, INDEX, Leaf, Op, Size, Value, index
from ircomp.loops import nests, nodes
from ircomp.loops.elements import Elements
from ircomp.loops.nodes import Apply, Buffer, Const, Guarded, Let, Load, Node, Position, Variable
from ircomp.loops.reduction import converted, in_lanes
from ircomp.loops.work import Body
from ircomp.ops.movement import Index, Piece
from ircomp.ops.scalar import Scalar, constant_of
from ircomp.ops.structured import generic_of
from ircomp.plan.schedule import Schedule, Stage, plain_index
from ircomp.plan.vectors import Axis
from ircomp.targets import Options, Target

#: A mask hides what it adds this much to, or less. Scaled by the second number, that still holds.
HIDING, _SMALLEST_SCALE = -1e30, 1e-6
#: Products of factors up to this size stay far from that, even when summed and scaled.
_MODERATE = 1e10
#: Keys are skipped so many at a time, and only where there are more than the second number.
_UNIT, _FEWEST_KEYS = 16, 64


class _Becomes(enum.Enum):
    VERY_NEGATIVE = enum.auto()
    ZERO = enum.auto()


class _Hidden(NamedTuple):
    """What a value is wherever one of the conditions under which a key is ``seen`` fails."""

    becomes: _Becomes
    seen: dict[Hashable, Node]


_IGNORED_BY = {
    "arith.maximumf": _Becomes.VERY_NEGATIVE,
    "arith.maxnumf": _Becomes.VERY_NEGATIVE,
    "arith.addf": _Becomes.ZERO,
}


def _fingerprint(node: Node) -> tuple[object, ...]:
    indices = tuple(_fingerprint(leaf.node) for leaf in nodes.from_data(*node.sizes))
    own = tuple(getattr(node, name, None) for name in ("kind", "buffer", "value"))
    data = node.data.tobytes() if isinstance(node, Const) else None
    return (
        type(node),
        data,
        own,
        tuple(node.sizes),
        indices,
        tuple(map(_fingerprint, node.children)),
    )


def _hides(node: Node) -> bool:
    return isinstance(node, Const) and float(node.data) <= HIDING


def _may_hide(added: Node) -> bool:
    """A constant bias, such as one for relative positions, is not worth a search."""
    data = (
        constant_of(added.buffer.value) if isinstance(added, Load) and added.buffer.value else None
    )
    return data is None or not (np.abs(data.astype(np.float64)) <= _MODERATE).all()


def _exceeds(node: Node, limit: float) -> Node:
    """NaN does too."""
    sides = converted(node, F32), nodes.number(F32, limit)
    return Apply(I1, Scalar("arith.cmpf", predicate="ugt"), sides)


def _negated(condition: Node) -> Node:
    return nodes.apply("arith.xori", condition, nodes.number(I1, True))


class _Scores:
    """Follows the scores of one row and one ``key`` through the stages after the first."""

    def __init__(self, first: Stage, ops: Sequence[Op], options: Options) -> None:
        ((axis, self.key),) = first.free.items()
        self.elements = Elements(ops, options)
        self.buffer = buffer = Buffer(first.op.result.element, self.key.count)
        self.maxima: set[Node] = set()
        #: What stands for the result of each reduction along the keys.
        self.totals: set[Node] = set()
        #: The masks that are added, and what the weights of the keys are multiplied with.
        self.added: dict[Hashable, Node] = {}
        self.weighed: dict[Hashable, Node] = {}
        #: Whether the scores can undo a mask, as they cannot one that selects minus infinity.
        self.may_outweigh = False

        def score(at: Index, guard: nodes.Bounds) -> Node:
            place = plain_index(first.op, first.unpack, Piece(first.op.result, at))
            return Load(buffer.element, buffer, place[axis])

        self.elements.provide(first.op.result, score)

    def read_by(self, node: Node) -> set[Size]:
        """The keys whose scores a value depends on."""
        loads = (x for x in nodes.walk(node) if isinstance(x, Load))
        return {load.offset for load in loads if load.buffer is self.buffer}

    def _is_given(self, node: Node) -> bool:
        """Whether a value is known before the scores are."""
        return not self.read_by(node) and self.totals.isdisjoint(nodes.walk(node))

    def _masked(self, scores: Node, seen: Node) -> _Hidden:
        inner = self.hidden(scores)
        earlier = inner.seen if inner and inner.becomes is _Becomes.VERY_NEGATIVE else {}
        return _Hidden(_Becomes.VERY_NEGATIVE, {**earlier, _fingerprint(seen): seen})

    def _chosen(self, condition: Node, first: Node, second: Node) -> _Hidden | None:
        for kept, other, seen in (first, second, condition), (second, first, _negated(condition)):
            if _hides(other) and self._is_given(condition):
                self.may_outweigh |= isinstance(other, Const) and float(other.data) > -math.inf
                return self._masked(kept, seen)
            if isinstance(other, Const) and other.is_zero:
                return self._only(_Becomes.ZERO, kept)
        return None

    def _only(self, becomes: _Becomes, node: Node) -> _Hidden | None:
        found = self.hidden(node)
        return found if found and found.becomes is becomes else None

    def _added(self, scores: Node, other: Node) -> _Hidden | None:
        if not self._is_given(other):
            return None
        if self.key not in nodes.dependencies(other) or not _may_hide(other):
            return self._only(_Becomes.VERY_NEGATIVE, scores)
        self.added[_fingerprint(other)], self.may_outweigh = other, True
        return self._masked(scores, _exceeds(other, HIDING))

    def _multiplied(self, weight: Node, factor: Node) -> _Hidden | None:
        """A factor that is the same for all keys does to those seen what it would to the others."""
        found = self._only(_Becomes.ZERO, weight)
        if not found or self.key not in nodes.dependencies(factor):
            return found
        self.weighed[_fingerprint(factor)] = factor
        return found if self._is_given(factor) else None

    def hidden(self, node: Node) -> _Hidden | None:
        if isinstance(node, Guarded):
            inside = nodes.guarded(node.bounds, nodes.number(I1, True), nodes.number(I1, False))
            return self._chosen(inside, node.inside, node.outside)
        if not isinstance(node, Apply) or not self.read_by(node):
            return None
        name, (first, *others) = node.kind.op, node.operands
        if name in ("arith.addf", "arith.mulf") and not self.read_by(first):
            first, others = others[0], [first]
        match name:
            case "arith.select":
                return self._chosen(first, *others)
            case "arith.addf":
                return self._added(first, others[0])
            case "arith.subf" if not self.maxima.isdisjoint(nodes.walk(others[0])):
                return self._only(_Becomes.VERY_NEGATIVE, first)
            case "math.exp" | "math.exp2":
                found = self._only(_Becomes.VERY_NEGATIVE, first)
                return found and found._replace(becomes=_Becomes.ZERO)
            case "arith.mulf" if isinstance(x := others[0], Const) and x.data >= _SMALLEST_SCALE:
                return self.hidden(first)
            case "arith.mulf":
                return self._multiplied(first, others[0])
            case "arith.divf" if self.key not in nodes.dependencies(others[0]):
                return self._only(_Becomes.ZERO, first)
            case "arith.extf" | "arith.truncf":
                return self.hidden(first)
        return None

    def ignored_by(self, stage: Stage) -> dict[Hashable, Node] | None:
        """The conditions without which a key's term changes nothing in a reduction."""
        found, counts = combiner(stage.op), [leaf.count for leaf in stage.summed]
        if not found or not counts or not all(isinstance(n, int) for n in counts[1:]):
            return None
        digits = dict(zip(stage.summed, index.delinearize(self.key.expr, counts)))
        point = tuple(index.substitute(at, digits) for at in stage.point)
        (term,) = self.elements.body(stage.op, point, [found[1]])
        hidden, wanted = self.hidden(term), _IGNORED_BY.get(found[0])
        self.totals.add(total := Variable(stage.op.result.element))
        self.maxima |= {total} if wanted is _Becomes.VERY_NEGATIVE else set()
        self.elements.provide_node(stage.op.result, total)
        covers = counts[0] == index.ceildiv(self.key.count, _keys_per_step(stage))
        is_ignored = hidden and hidden.becomes is wanted and self.read_by(term) == {self.key.expr}
        return hidden.seen if hidden and is_ignored and covers else None

    def is_keywise(self, stage: Stage) -> bool:
        """Whether a stage that is no reduction makes each element from that key's score alone."""
        leaves = list(stage.free.values())
        own = [{leaf.expr} for leaf in leaves if leaf.count == self.key.count]
        read = self.read_by(self.elements.at(stage.op.result, stage.at))
        return (own == [read] and len(leaves) == 1) if leaves else not read


def _keys_per_step(stage: Stage) -> int:
    """Of a reduction's outermost loop."""
    return math.prod(leaf.count for leaf in stage.summed[1:] if isinstance(leaf.count, int))


def _ends_in_reductions(plan: Schedule, ops: Sequence[Op]) -> bool:
    """Whether the scores reach the results only as terms of reductions."""
    derived: set[Value] = {plan.stages[0].op.result}
    for op in (op for op in ops if not derived.isdisjoint(op.inputs)):
        if len(op.results) != 1 or (is_reduction(op) and op.operands[-1] in derived):
            return False
        derived |= set() if is_reduction(op) else {op.result}
    return derived.isdisjoint(plan.reached)


@dataclass(frozen=True, slots=True)
class SeenKeys:
    """``search`` finds the units of keys from ``first`` to below ``end``, which some row sees."""

    search: Body
    first: Leaf
    end: Leaf
    unit: int

    def _part(self, leaf: Leaf, keys_per_step: int) -> Axis:
        steps = self.unit // keys_per_step
        return Axis(leaf, self.first.expr * steps, index.minimum(self.end.expr * steps, leaf.count))

    def loop_of(self, stage: Stage, is_first: bool) -> Axis | None:
        """The part of a stage's loop along the keys that has to run."""
        if is_reduction(stage.op) and not is_first:
            return self._part(stage.summed[0], _keys_per_step(stage))
        return next((self._part(leaf, 1) for leaf in stage.free.values()), None)


def _varies(node: Node, axis: Axis) -> bool:
    return not nodes.dependencies(node).isdisjoint((axis.leaf, *axis.aliases))


def _as_index(node: Node) -> Node:
    return converted(node, INDEX, unsigned=True)


def _search(seen: Node, key: Leaf, rows: Axis, target: Target) -> tuple[Body, Leaf, Leaf]:
    """Counts the keys up to the last one that is seen, and from the first one on. A row that sees
    none needs them all, since it may weigh them evenly."""

    def counted(size: Size) -> Node:
        return nodes.apply("arith.index_cast", Position(INDEX, size), to=I32)

    zero, counts = nodes.number(I32, 0), (key.expr + 1, key.count - key.expr)
    terms = {Variable(I32): nodes.apply("arith.select", seen, counted(n), zero) for n in counts}
    is_blind = Apply(I1, Scalar("arith.cmpi", predicate="sle"), (next(iter(terms)), zero))
    needed = [nodes.apply("arith.select", is_blind, counted(key.count), n) for n in terms]
    most = [Variable(I32) for _ in terms]
    update = nodes.Update(most, [nodes.apply("arith.maxsi", *pair) for pair in zip(most, needed)])
    row: Body = [in_lanes("arith.maxsi", terms, [Axis.over(key)], target), update]
    search = nodes.Reduce(
        most, [zero, zero], nests.wrap([rows] if _varies(seen, rows) else [], row)
    )
    up_to, from_on = Leaf("up_to_last"), Leaf("from_first")
    return [search, *map(Let, (up_to, from_on), map(_as_index, most))], up_to, from_on


def _look_over(
    factor: Node, units: Axis, axes: Sequence[Axis], largest: Variable, target: Target
) -> Body:
    """Update ``largest``, which holds the bits of a magnitude. Those of NaN are the highest."""
    if factor.type.kind != "float":
        return []
    magnitude = nodes.apply("math.absf", converted(factor, F32))
    bits, own = nodes.apply("arith.bitcast", magnitude, to=I32), Variable(I32)
    loops = [axis for axis in axes if _varies(factor, axis)] or [Axis.over(Leaf("once", 1))]
    _, order = nests.workload([nodes.Update([own], [bits])], target).best(loops)
    outer = [units] if any(not index.leaves(x.low).isdisjoint(units.aliases) for x in loops) else []
    update = nodes.Update([largest], [nodes.apply("arith.maxsi", largest, own)])
    return [in_lanes("arith.maxsi", {own: bits}, [*outer, *order], target), update]


def _skipping(seen: Node, scores: _Scores, plan: Schedule, rows: Axis, target: Target) -> SeenKeys:
    (product, *later), key, largest = (*plan.stages, plan.root), scores.key, Variable(I32)
    unit = math.lcm(_UNIT, *map(_keys_per_step, later))
    search, up_to, from_on = _search(seen, key, rows, target)
    first, end = (key.count - from_on.expr) // unit, index.ceildiv(up_to.expr, unit)
    count = index.ceildiv(key.count, unit)
    step, part = Leaf("step"), Leaf("unit", count)
    keys = Axis.over(key).part(part.expr * unit, unit)
    past_the_seen = step.expr + index.clamp(step.expr + 1 - first, 1) * (end - first)
    skipped = Axis(step, 0, count - (end - first), {part: past_the_seen})
    columns = [Axis.over(leaf) for leaf in plan.root.free.values() if leaf not in plan.shared]
    checks: Body = []
    for factor in scores.weighed.values():
        checks += _look_over(factor, skipped, [rows, keys, *columns], largest, target)
    if scores.may_outweigh:
        every = Axis(step, 0, count, {part: step.expr})
        axes = [rows, keys, *map(Axis.over, product.summed)]
        for operand, reads in zip(product.op.operands[:2], generic_of(product.op).maps):
            factor = scores.elements.at(operand, reads(product.point))
            checks += _look_over(factor, every, axes, largest, target)
    checking = nodes.When((skipped.high - 1,), checks)
    is_wild = _exceeds(nodes.apply("arith.bitcast", largest, to=F32), _MODERATE)
    lets = [
        Let(leaf, nodes.apply("arith.select", is_wild, Position(INDEX, whole), Position(INDEX, n)))
        for leaf, whole, n in ((Start("first"), 0, first), (Leaf("end"), count, end))
    ]
    body = [*search, nodes.Reduce([largest], [nodes.number(I32, 0)], [checking]), *lets]
    return SeenKeys(body, lets[0].leaf, lets[1].leaf, unit)


def seen_keys(plan: Schedule, ops: Sequence[Op], rows: Axis, options: Options) -> SeenKeys | None:
    """None unless the schedule is a product, and then reductions that a mask keeps keys from."""
    first, *later = (*plan.stages, plan.root)
    if not is_matrix_product(first.op) or has_windows(first.op) or len(first.free) != 1:
        return None
    scores, found = _Scores(first, ops, options), []
    if index.at_most(scores.key.count, _FEWEST_KEYS) or not _ends_in_reductions(plan, ops):
        return None
    for stage in later:
        if is_reduction(stage.op) and (stage is plan.root or not stage.free):
            found.append(scores.ignored_by(stage))
        elif is_reduction(stage.op) or not scores.is_keywise(stage):
            return None
    if not found or not found[0] or any(not x or x.keys() != found[0].keys() for x in found):
        return None
    seen = reduce(lambda a, b: nodes.apply("arith.andi", a, b), found[0].values())
    for mask in scores.added.values() if len(found[0]) > 1 else ():  # One may undo another.
        seen = nodes.apply("arith.ori", seen, _exceeds(mask, _MODERATE))
    return _skipping(seen, scores, plan, rows, options.target)
