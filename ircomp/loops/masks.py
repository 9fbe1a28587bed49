"""Attention skips the keys that its mask hides from all the rows of a step.

A hidden score is hugely negative, so it changes neither the maximum nor, after ``exp``, any sum.
The mask is not known by its shape or name: the compiled code looks for the first and the last key
that it lets through. That serves causal, sliding and padding masks, and caches of a fixed size.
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
from ircomp.plan.schedule import Schedule, Stage, plain_index
from ircomp.plan.vectors import Axis
from ircomp.targets import Options, Target

#: A mask hides what it adds this much to, or less. Scaled by the second number, that still holds.
HIDING, _SMALLEST_SCALE = -1e30, 1e-6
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
    return data is None or bool((data.astype(np.float64) <= HIDING).any())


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
        sides = converted(other, F32), nodes.number(F32, HIDING)
        return self._masked(scores, Apply(I1, Scalar("arith.cmpf", predicate="ugt"), sides))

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
            case "arith.mulf" | "arith.divf":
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


def _search(seen: Node, key: Leaf, rows: Axis, unit: int, target: Target) -> SeenKeys:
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
    varies = not nodes.dependencies(seen).isdisjoint((rows.leaf, *rows.aliases))
    search = nodes.Reduce(most, [zero, zero], nests.wrap([rows] if varies else [], row))
    (up_to, from_on, end), first = map(Leaf, ("up_to_last", "from_first", "end")), Start("first")
    named = [
        *zip((up_to, from_on), (nodes.apply("arith.index_cast", n, to=INDEX) for n in most)),
        (first, Position(INDEX, (key.count - from_on.expr) // unit)),
        (end, Position(INDEX, index.ceildiv(up_to.expr, unit))),
    ]
    return SeenKeys([search, *(Let(*pair) for pair in named)], first, end, unit)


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
    unit = math.lcm(_UNIT, *map(_keys_per_step, later))
    return _search(seen, scores.key, rows, unit, options.target)
