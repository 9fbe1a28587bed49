"""Which keys the mask of an attention hides, and when they may be skipped.

A hidden score is hugely negative, so it changes neither the maximum nor, after ``exp``, any sum.
The mask is not known by its shape or name. Comparisons of a key's position are solved for it, and
for any other condition the compiled code looks for the first and the last key that passes. That
serves causal, sliding and padding masks, and caches of a fixed size.

A weight of zero times a NaN is still NaN, and a huge score may outweigh its mask. So whatever could
bring those about is looked over, and keys are skipped only if all of it is moderate.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from ircomp.ir import F32, F64, I1, I32, INDEX, Array, Leaf, Size, Value, index
from ircomp.loops import nests, nodes
from ircomp.loops.nodes import Apply, Const, Guarded, Load, Node, Position, Reduce, Update, Variable
from ircomp.loops.reduction import converted, in_lanes
from ircomp.loops.softmax import reads_products
from ircomp.loops.work import Body
from ircomp.ops.scalar import data_of, is_wide_integer
from ircomp.plan.vectors import Axis
from ircomp.targets import Target

#: A mask hides what it adds this much to, or less.
HIDING = -1e30
#: Scaled by this, a hidden score still counts for nothing beside one above ``_LEAST_SEEN``.
_SMALLEST_SCALE = 1e-6
_LEAST_SEEN = -1e20
#: Products of factors up to this size stay far from those, even when summed.
_MODERATE = 1e10
#: They still do when they are scaled by this.
_LARGEST_SCALE = 1e4
#: Of moderate operands, these give a moderate result.
_KEEP_MODERATE = (
    "arith.addf", "arith.subf", "arith.negf", "arith.maximumf", "arith.minimumf", "arith.select",
    "arith.extf", "arith.truncf", "arith.sitofp", "math.tanh",
)  # fmt: skip
#: A position that comes from data is limited to this, so that sums of such cannot wrap.
_FARTHEST = 1 << 48
#: ``a predicate b`` is ``sign * (a - b) - gap >= 0``.
_SIGN_AND_GAP = {"sge": (1, 0), "sgt": (1, 1), "sle": (-1, 0), "slt": (-1, 1)}


def _exceeds(node: Node, limit: float) -> Node:
    """NaN does too."""
    if isinstance(node, Const):
        return nodes.number(I1, not float(node.data) <= limit)
    return nodes.compared("ugt", converted(node, F32), nodes.number(F32, limit))


def _hides(node: Node) -> bool:
    return isinstance(node, Const) and float(node.data) <= HIDING


def _is(node: Node, truth: bool) -> bool:
    return isinstance(node, Const) and bool(node.data) is truth


def _are_moderate(numbers: Array) -> bool:
    return bool((np.abs(numbers.astype(np.float64)) <= _MODERATE).all())


def is_moderate_constant(tensor: Value) -> bool:
    """As a bias for relative positions is."""
    data = data_of(tensor)
    return data is not None and data.everywhere("moderate", _are_moderate)


def _is_moderate(added: Node) -> bool:
    if isinstance(added, Load) and added.buffer.value:
        return is_moderate_constant(added.buffer.value)
    return isinstance(added, Const) and _are_moderate(added.data)


def _is_large(node: Node, limit: float) -> Node:
    """Whether its magnitude exceeds the limit."""
    if isinstance(node, Const):
        return nodes.number(I1, not abs(float(node.data)) <= limit)
    return _exceeds(nodes.apply("math.absf", node), limit)


def _reciprocal(node: Node) -> Node:
    if isinstance(node, Const) and float(node.data):
        return nodes.number(F64, 1 / float(node.data))
    return nodes.apply("arith.divf", nodes.number(node.type, 1), node)


def _hazards(score: Node) -> list[Node]:
    """Conditions under which a score may be huge or NaN, although its product is moderate."""
    found: list[Node] = []
    always = nodes.number(I1, True)
    while score.type.kind == "float" and (not isinstance(score, Load) or score.buffer.value):
        name = score.kind.op if isinstance(score, Apply) else "arith.select"
        inner = [x for x in score.children if reads_products(x)]
        others = [x for x in score.children if x not in inner and x.type.kind == "float"]
        if len(inner) != 1:
            return [always]
        if name in _KEEP_MODERATE:
            found += [_is_large(x, _MODERATE) for x in others if not _is_moderate(x)]
        elif name == "arith.mulf":
            found.append(_is_large(others[0], _LARGEST_SCALE))
        elif name == "arith.divf" and inner[0] is score.children[0]:
            found.append(_is_large(_reciprocal(others[0]), _LARGEST_SCALE))
        else:
            return [always]
        (score,) = inner
    return [condition for condition in found if not _is(condition, False)]


def _may_hide(added: Node, key: Leaf) -> bool:
    """What is looked up in a table is a bias, and too costly to compute for a search."""
    loads = (node for node in nodes.walk(added) if isinstance(node, Load))
    gathers = any(key in nodes.through_data(load.offset) for load in loads)
    return key in nodes.dependencies(added) and not gathers


def _choice(node: Node) -> Sequence[Node]:
    """The condition and the two sides, if the node selects."""
    if isinstance(node, Guarded):
        truths = nodes.number(I1, True), nodes.number(I1, False)
        return nodes.guarded(node.bounds, *truths), node.inside, node.outside
    return node.operands if isinstance(node, Apply) and node.kind.op == "arith.select" else ()


def _varies(node: Node, axis: Axis) -> bool:
    return not nodes.dependencies(node).isdisjoint((axis.leaf, *axis.aliases))


def _as_size(node: Node, key: Leaf) -> Size | None:
    """An integer in the index algebra, if the key enters it through sums alone."""
    if not is_wide_integer(node.type):
        return None
    if isinstance(node, Position) and not nodes.from_data(node.size):
        return node.size
    if key not in nodes.dependencies(node):
        high = nodes.apply("arith.minsi", node, Position(node.type, _FARTHEST))
        limited = nodes.apply("arith.maxsi", high, Position(node.type, -_FARTHEST))
        return nodes.Computed(limited, None).expr
    signs = {"arith.addi": (1, 1), "arith.subi": (1, -1), "arith.index_cast": (1,)}
    if not isinstance(node, Apply) or node.kind.op not in signs:
        return None
    sizes = [size for x in node.operands if (size := _as_size(x, key)) is not None]
    if len(sizes) != len(node.operands):
        return None
    return index.total(size * sign for size, sign in zip(sizes, signs[node.kind.op]))


def _conjuncts(condition: Node, holds: bool, key: Leaf) -> Iterator[Node | Size]:
    """What must all be so for the condition to hold, or to fail: bounds, and other conditions."""
    if _is(condition, holds):
        return
    if isinstance(condition, Guarded) and _is(condition.outside, False):
        if holds:
            yield from condition.bounds
            yield from _conjuncts(condition.inside, True, key)
            return
        if len(condition.bounds) == 1 and _is(condition.inside, True):
            yield -condition.bounds[0] - 1
            return
    if isinstance(condition, Apply):
        name, operands = condition.kind.op, condition.operands
        if name == ("arith.andi" if holds else "arith.ori"):
            yield from (part for x in operands for part in _conjuncts(x, holds, key))
            return
        if name == "arith.xori" and _is(operands[1], True):
            yield from _conjuncts(operands[0], not holds, key)
            return
        if name == "arith.cmpi" and condition.kind.predicate in _SIGN_AND_GAP:
            left, right = (_as_size(x, key) for x in operands)
            if left is not None and right is not None:
                sign, gap = _SIGN_AND_GAP[condition.kind.predicate]
                bound = (left - right) * sign - gap
                yield bound if holds else -bound - 1
                return
    yield condition if holds else nodes.apply("arith.xori", condition, nodes.number(I1, True))


@dataclass
class Mask:
    """A ``key`` is hidden if it is below one of ``lows``, not below one of ``highs``, or fails one
    of ``conditions``."""

    key: Leaf
    lows: list[Size] = field(default_factory=list)
    highs: list[Size] = field(default_factory=list)
    conditions: list[Node] = field(default_factory=list)
    #: Whether a hidden score may be finite, and so count in a row that sees no key.
    is_finite: bool = False
    #: Whether a hidden score depends on its product, and what else could undo a mask if it holds.
    keeps_products: bool = False
    undoing: list[Node] = field(default_factory=list)
    #: How many of the conditions test a term that is added whatever its value.
    searched_terms: int = 0

    def __len__(self) -> int:
        return len(self.lows) + len(self.highs) + len(self.conditions)

    def _require(self, condition: Node, holds: bool) -> None:
        for part in _conjuncts(condition, holds, self.key):
            if isinstance(part, Node):
                self.conditions.append(part)
                continue
            is_direct = self.key not in nodes.through_data(part)
            stride = index.stride_of(part, self.key) if is_direct else None
            if stride == 1:
                self.lows.append(self.key.expr - part)
            elif stride == -1:
                self.highs.append(part + self.key.expr + 1)
            else:
                self.conditions.append(nodes.holds(part))

    def _selected(self, node: Node) -> Node | None:
        """The other side, if the node chooses a constant that hides."""
        if not (choice := _choice(node)) or reads_products(choice[0]):
            return None
        condition, if_true, if_false = choice
        for kept, other, holds in (if_true, if_false, True), (if_false, if_true, False):
            if isinstance(other, Const) and _hides(other):
                self.is_finite |= float(other.data) > -math.inf
                self._require(condition, holds)
                return kept
        return None

    def _sum(self, score: Apply, inner: Node, added: Node) -> Node:
        known, is_under_a_mask = len(self), self.keeps_products
        while (kept := self._selected(added)) is not None:
            added = kept
        is_unknown = not _is_moderate(added)
        is_searched = is_unknown and _may_hide(added, self.key)
        if is_searched:
            self.conditions.append(_exceeds(added, HIDING))
            self.searched_terms += 1
            self.is_finite = True
        self.keeps_products |= len(self) > known
        inner = self.take_from(inner)
        if is_unknown and (is_under_a_mask or len(self) > known + is_searched):
            self.undoing.append(_exceeds(added, _MODERATE))
        is_nothing = isinstance(added, Const) and added.is_zero
        return inner if is_nothing else Apply(score.type, score.kind, (inner, added))

    def take_from(self, score: Node) -> Node:
        """Note the masks in a score. Returns the score of a key that passes them all."""
        if (kept := self._selected(score)) is not None:
            return self.take_from(kept)
        if isinstance(score, Apply) and (unmasked := self._through(score)) is not None:
            return unmasked
        if self.keeps_products:
            self.undoing += _hazards(score)
        return score

    def _through(self, score: Apply) -> Node | None:
        """The same, or None unless the op leaves a hidden score hidden."""
        name, (inner, *others) = score.kind.op, score.operands
        if name in ("arith.addf", "arith.mulf") and not reads_products(inner):
            inner, others = others[0], [inner]
        if name == "arith.addf" and not reads_products(others[0]):
            return self._sum(score, inner, others[0])
        factor = float(others[0].data) if others and isinstance(others[0], Const) else math.nan
        scales = name == "arith.mulf" and _SMALLEST_SCALE <= factor <= _LARGEST_SCALE
        divides = name == "arith.divf" and 1 / _LARGEST_SCALE <= factor <= 1 / _SMALLEST_SCALE
        if scales or divides or name in ("arith.extf", "arith.truncf"):
            return Apply(score.type, score.kind, (self.take_from(inner), *others))
        return None

    @property
    def limits_keys(self) -> bool:
        """A condition on the row alone hides all keys or none, which is not worth a search."""
        return bool(self.lows or self.highs) or self.key in nodes.dependencies(*self.conditions)

    @property
    def may_always_be_undone(self) -> bool:
        """As when it is added to a power of the product, which no look at the factors bounds."""
        return any(_is(condition, True) for condition in self.undoing)

    def is_searched_by(self, rows: Axis) -> bool:
        """Whether the conditions have to be searched for each row."""
        return any(_varies(condition, rows) for condition in self.conditions)

    def risks(self, value: Node, factors: Sequence[Node]) -> list[Node]:
        """What has to be moderate for a key to be skipped. ``factors`` are those of its product."""
        return [value, *(factors if self.keeps_products else ()), *map(_alarm, self.undoing)]


def _alarm(condition: Node) -> Node:
    return nodes.select(condition, nodes.number(F32, math.inf), nodes.number(F32, 0))


def sees_nothing(peak: Node) -> Node:
    """A risk: a row whose maximum is this low may weigh its hidden keys too."""
    return _alarm(_exceeds(nodes.apply("arith.negf", peak), -_LEAST_SEEN))


class Seen(NamedTuple):
    """No row sees a key before ``first`` or from ``end`` on. Every row sees those from
    ``clear_first`` to below ``clear_end``."""

    first: Size
    end: Size
    clear_first: Size
    clear_end: Size

    def within(self, other: Seen, body: Body) -> Seen:
        extremes = zip([index.maximum, index.minimum] * 2, self, other)
        return Seen.named([extreme(*sides) for extreme, *sides in extremes], body)

    @staticmethod
    def named(sizes: Sequence[Size | Node], body: Body) -> Seen:
        return Seen(*(let(body, f"seen_{name}", size) for name, size in zip(Seen._fields, sizes)))


def let(body: Body, name: str, value: Size | Node, kind: type[Leaf] = Leaf) -> Size:
    """Give an index a name, unless it has one or is a number. It must not be negative."""
    if not isinstance(value, Node):
        if isinstance(value, int) or isinstance(index.as_atom(value), Leaf):
            return value
        value = Position(INDEX, value)
    body.append(nodes.Let(leaf := kind(name), converted(value, INDEX)))
    return leaf.expr


def solve(mask: Mask, rows: Axis) -> tuple[Body, Seen]:
    """What the comparisons of positions let some rows see."""
    count = mask.key.count
    lows: list[Size] = [0, *mask.lows]
    low = Position(INDEX, reduce(index.maximum, lows))
    high = Position(INDEX, index.maximum(reduce(index.minimum, mask.highs, count), 0))
    extremes = [("minsi", low), ("maxsi", high), ("maxsi", low), ("minsi", high)]
    totals = {x: Variable(INDEX) for x in extremes if _varies(x[1], rows)}
    starts = [Position(INDEX, count if name == "minsi" else 0) for name, _ in totals]
    steps = [nodes.apply(f"arith.{name}", total, term) for (name, term), total in totals.items()]
    loop = nests.wrap([rows], [Update([*totals.values()], steps)])
    body: Body = [Reduce([*totals.values()], starts, loop)] if totals else []
    found = [totals.get(extreme) or extreme[1].size for extreme in extremes]
    return body, Seen.named(found, body)


def search(mask: Mask, rows: Axis, keys: Axis, target: Target) -> tuple[Body, Seen]:
    """Which of some keys the other conditions let some rows see. It counts the keys up to the last
    one that is seen, from the first one on, and in all."""
    seen = reduce(partial(nodes.apply, "arith.andi"), mask.conditions)
    key = mask.key.expr
    count = mask.key.count
    zero = nodes.number(I32, 0)
    by_row = mask.is_searched_by(rows)
    counts = [key + 1, count - key] if by_row else [key + 1, count - key, 1]
    totals, names = [Variable(I32) for _ in counts], ["arith.maxsi", "arith.maxsi", "arith.addi"]
    terms = [nodes.select(seen, converted(Position(INDEX, n), I32), zero) for n in counts]
    update = Update(totals, list(map(nodes.apply, names, totals, terms)))
    keys = nests.workload([update], target).vectorized(keys, 1)
    loops = nests.wrap([rows, keys] if by_row else [keys], [update])
    body: Body = [Reduce(totals, [zero] * len(totals), loops, keys.lanes, names[: len(totals)])]
    end, from_first, *in_all = (let(body, "counted", total) for total in totals)
    first = count - from_first
    if by_row:
        return body, Seen(first, end, 0, 0)
    has_holes = let(body, "has_holes", index.clamp(end - first - in_all[0], 1))
    return body, Seen(first, end, first, index.select(has_holes, 0, end))


def look_over(
    risks: Sequence[Node], units: Axis, axes: Sequence[Axis], target: Target
) -> tuple[Body, Node]:
    """Statements, and whether they found a risk that is not moderate. Those of ``axes`` that a risk
    varies along are its loops, and one of them may be a part of each step of ``units``."""
    largest = Variable(I32)
    zero = nodes.number(I32, 0)
    checks: Body = []
    for risk in (risk for risk in risks if risk.type.kind == "float"):
        # The bits of magnitudes are in their order, and those of NaN are the highest.
        magnitude = nodes.apply("math.absf", converted(risk, F32))
        bits = nodes.apply("arith.bitcast", magnitude, to=I32)
        own = Variable(I32)
        loops = [axis for axis in axes if _varies(risk, axis)] or [Axis.over(Leaf("once", 1))]
        _, order = nests.workload([Update([own], [bits])], target).best(loops)
        outer = [units] if any(units.leaf in index.leaves(x.low) for x in loops) else []
        checks.append(in_lanes("arith.maxsi", {own: bits}, [*outer, *order], target))
        checks.append(Update([largest], [nodes.apply("arith.maxsi", largest, own)]))
    is_wild = _exceeds(nodes.apply("arith.bitcast", largest, to=F32), _MODERATE)
    return [Reduce([largest], [zero], checks)], is_wild
