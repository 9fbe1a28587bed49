"""Which ops share a dispatch. The choice is the same for every target.

The rules here say what generated code can do. How often an op would be computed comes from
``tiling``, the scratch memory from ``schedule``, and whether that is worth it from ``cost``.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from ircomp.analysis import access, bodies
from ircomp.analysis.bodies import body_cost, has_windows, is_matrix_product, is_reduction
from ircomp.analysis.overwrites import next_overwrites, reads_only_what_it_writes
from ircomp.analysis.reuse import is_repeatable, largest_input, widens
from ircomp.analysis.uses import typed_form
from ircomp.ir import Block, Op, Value, affine
from ircomp.ops.encoding import SetEncoding
from ircomp.ops.movement import AnyReshape, Concat, InsertSlice, Movement, Pad, Piece
from ircomp.ops.scan import Scan
from ircomp.ops.structured import Generic, generic_of
from ircomp.ops.tensor import Empty
from ircomp.plan import cost, tiling
from ircomp.plan.groups import Group, Grouping
from ircomp.plan.schedule import schedule

T = TypeVar("T")

#: Bounds on a dispatch, which keep compile time linear in the program.
_MOST_INSTRUCTIONS, _MOST_OPS, _MOST_PATHS = 400, 32, 16
#: How many ops may be cloned along with one, and how many groups may lie within an attention.
_MOST_CLONED, _MOST_BETWEEN = 16, 8
#: From so many taps along an axis on, a copy with padding costs little beside the windows. Assumed.
_LONG_WINDOW = 64


def is_tensor_work(op: Op) -> bool:
    return isinstance(op.kind, Generic | Movement | Empty | Scan)


def _must_be_stored(op: Op) -> bool:
    return op.has_effect or isinstance(op.kind, InsertSlice | Scan)


def _is_convolution(op: Op | None) -> bool:
    return bool(op and is_matrix_product(op) and generic_of(op).maps[0].has_windows)


def _has_long_windows(op: Op) -> bool:
    """As a filter of a signal has. Its vectors run along the taps, and each would need a mask."""
    if not is_reduction(op):
        return False
    kind = generic_of(op)
    extents = tiling.extents_of(op)
    sliding = (affine.dims_in(at) for at in kind.maps[0].results)
    taps = (n for loops in sliding if len(loops) > 1 for n in loops if kind.reductions[n])
    return any(access.estimate(extents[loop]) >= _LONG_WINDOW for loop in taps)


class _Fusion(Grouping):
    def __init__(self, block: Block, constants: frozenset[Value]) -> None:
        super().__init__(block)
        self.constants = constants
        self.overwriter = next_overwrites(block)
        #: How often each element of an op's result is computed, and along how many paths.
        self.repeats: dict[Op, tuple[float, int]] = {}
        #: Why the last op of a group is not part of the groups that read it.
        self.refusals: dict[Op, str] = {}
        #: What has been worked out for groups of ops. Layers repeat, and so do the questions.
        self.answers: dict[Hashable, Any] = {}
        #: The ops that may be cloned, with how many ops each takes along.
        self.repeatable: dict[Op | None, int] = {}
        for op in filter(is_repeatable, block.ops):
            chain = 1 + sum(self.repeatable.get(value.owner, 0) for value in op.operands)
            if chain <= _MOST_CLONED and not self._is_better_stored(op):
                self.repeatable[op] = chain

    def _once(self, question: Hashable, ops: Sequence[Op], answer: Callable[[], T]) -> T:
        key = question, typed_form(ops, ops[-1].results)
        if key not in self.answers:
            self.answers[key] = answer()
        return self.answers[key]  # type: ignore[no-any-return]

    def _is_better_stored(self, op: Op) -> bool:
        """A convolution reads each element many times, and can only do so in place. An input is
        copied into its layout anyway, and may as well be padded then."""
        if isinstance(op.kind, Concat):
            return self._reaches(op, _is_convolution)
        if not isinstance(op.kind, Pad):
            return False
        if op.operands[0].owner is None and all(map(_is_convolution, self.users_of(op))):
            return True
        return self._reaches(op, _has_long_windows)

    def _reaches(self, op: Op, is_wanted: Callable[[Op], bool], depth: int = _MOST_CLONED) -> bool:
        """Whether such an op reads this one, directly or through ops that would be cloned."""
        return depth > 0 and any(
            is_wanted(user) or (is_repeatable(user) and self._reaches(user, is_wanted, depth - 1))
            for user in filter(None, self.users_of(op))
        )

    def _reads(self, op: Op, hoisted: bool = True) -> Iterator[tuple[Op, float]]:
        """Each read of ``op``: the reader, and how often it would have each element computed."""
        for user in filter(None, self.users_of(op)):
            if any(value.owner is op for value in user.captures):
                yield user, math.inf
            if tiling.is_tileable(user):
                counted = partial(cost.times_computed, op, user, hoisted)
                yield from ((user, times) for times in self._once(hoisted, [op, user], counted))
            else:
                yield from ((user, 1) for value in user.operands if value.owner is op)

    # 1. Consumers of contractions

    def _may_follow(self, op: Op) -> bool:
        """A widening op is better left to the contraction that reads it."""
        if op in self.group_of or _must_be_stored(op) or not is_tensor_work(op):
            return False
        return not (widens(op) and self._reaches(op, is_matrix_product))

    def take_consumers(self, root: Op) -> None:
        """For as long as each element of the sums leads to one element of theirs."""
        known = {root.result: Piece(root.result, access.variables(root.result.shape))}
        taken = [root]
        kept = 1
        end = len(self.ops)
        waiting: list[int] = []
        while len(taken) < _MOST_OPS and sum(map(body_cost, taken)) < _MOST_INSTRUCTIONS:
            for user in self.users_of(taken[-1]):
                if (position := self.position[user] if user else end) not in waiting:
                    heapq.heappush(waiting, position)
            if not waiting or (position := heapq.heappop(waiting)) == end:
                break
            op = self.ops[position]
            if not self._may_follow(op) or not (piece := access.follow(op, known)):
                break
            known[op.result] = piece
            taken.append(op)
            if not waiting:  # Nothing else reads the ops so far, so the group may end here.
                kept = len(taken)
        self.assign(Group([], root), taken[:kept])

    # 2. Producers of other ops

    def _repeats(self, op: Op) -> tuple[float, int]:
        """A reduction is computed once, into scratch memory, however often it is read."""
        if op not in self.repeats:
            most, paths = 0.0, 0
            for user, times in self._reads(op):
                group = self.group_of.get(user)
                is_stored = not is_tensor_work(user) or (group and group.contraction)
                once = is_stored or is_reduction(user)
                outer, ways = (1, 1) if once else self._repeats(user)
                most = max(most, outer * times)
                paths = paths + ways
            self.repeats[op] = most, paths
        return self.repeats[op]

    def _producer_refusal(self, op: Op, group: Group) -> str:
        """Why ``op`` should not join the one group that uses it, or the empty string."""
        if _must_be_stored(op) or not isinstance(op.kind, Generic):
            return "it has to be written to memory"
        if op.result in self.constants and group.ops[-1].result not in self.constants:
            return "it is computed at compile time"
        times, paths = self._repeats(op)
        instructions = sum(map(body_cost, [op, *group.ops]))
        if len(group.ops) >= _MOST_OPS or paths > _MOST_PATHS or instructions > _MOST_INSTRUCTIONS:
            return "the dispatch is large enough"
        if is_reduction(op):
            ops = self.closed([op, *group.ops])
            return self._once("stages", ops, lambda: stages_refusal(ops, ops[-1].results))
        if cost.worth_recomputing([op], times):
            return ""
        return f"each element would be computed {_count(times)} times"

    def _comes_too_late(self, op: Op) -> bool:
        """Whether some reader would need ``op``'s operand after that could be overwritten."""
        if (update := self.overwriter.get(op)) is None:
            return False
        for reader in self.readers_of(op):
            group = self.group_of.get(reader) if reader else None
            if group and self.position[group.ops[-1]] >= self.position[update]:
                ops = self.closed([op, *group.ops]) if group is self.only_sink(op) else []
                if ops[-1:] != [update] or not reads_only_what_it_writes(ops, update):
                    return True
        return False

    def place(self, op: Op) -> None:
        """Put ``op`` in its users' group or in a new one, or clone it. They are placed already."""
        sinks = self.sinks(op)
        group = self.only_sink(op)
        if self._comes_too_late(op):
            reason = "what it reads is overwritten before then"
        elif op in self.repeatable and (None not in sinks or isinstance(op.kind, AnyReshape)):
            return self.clone(op)
        elif group is None:
            reason = "it has other users"
        elif group.contraction:
            reason = ""  # Whether a contraction takes a producer is decided once that has a group.
        elif not (reason := self._producer_refusal(op, group)):
            return self.assign(group, [op])
        self.refusals[op] = reason
        self.repeats[op] = 1, 1
        self.assign(Group([]), [op])

    # 3. Two contractions

    def _up_to_next_contraction(self, first: Group) -> list[Group]:
        """The groups from ``first`` to the one contraction that all its results lead to."""
        between = {first}
        last = set()
        pending = [first]
        while pending and len(between) < _MOST_BETWEEN:
            for sink in self.sinks(pending.pop().ops[-1]):
                if sink is None:
                    return []
                if sink.contraction:
                    last.add(sink)
                elif sink not in between:
                    between.add(sink)
                    pending.append(sink)
        return [*between, *last] if len(last) == 1 and not pending else []

    def merge_attention(self, first: Group) -> None:
        """Two contractions with row-wise reductions between them run a few rows at a time, if the
        other factors are not weights, which would then be streamed again for each few rows."""
        groups = self._up_to_next_contraction(first)
        ops = [op for group in groups for op in group.ops]
        factors = [value for op in filter(is_matrix_product, ops) for value in op.operands[:2]]
        if len(factors) != 4 or not self.constants.isdisjoint(factors):
            return
        if sum(map(is_reduction, ops)) < 3 or any(map(_must_be_stored, ops)):
            return
        ops = self.closed(ops)
        root = self._once("root", ops, lambda: _root_of_shared_loops(ops))
        if root is not None and ops[root] is groups[-1].contraction:
            self.assign(groups[-1], ops)

    def merge_chain(self, first: Group) -> None:
        """The second product of an MLP takes its rows from the first while they are in cache.
        Convolutions gained nothing by that, since alone they overlap their loads with more work."""
        sink = self.only_sink(first.ops[-1])
        if not first.contraction or not sink or not sink.contraction:
            return
        ops, products = self.closed([*first.ops, *sink.ops]), [first.contraction, sink.contraction]
        weights = [op.operands[1] for op in products]
        if list(filter(is_reduction, ops)) != products or not self.constants.issuperset(weights):
            return
        if any(map(has_windows, products)) or any(op in self.overwriter for op in ops):
            return
        rows = {op.operands[0].shape[:-1] for op in products}
        if len(rows) == 1 and cost.worth_chaining(products[0].result, weights):
            root = self._once("root", ops, lambda: _root_of_shared_loops(ops))
            if root is not None and ops[root] is sink.contraction:
                self.assign(sink, ops)

    # 4. Producers of contractions

    def _repeats_in_panels(self, op: Op, contraction: Op) -> float:
        """Infinite if ``op`` is read otherwise than by the contraction, through clones."""
        most = 0.0
        for user, times in self._reads(op, hoisted=False):
            if user is not contraction:
                if user not in self.repeatable:
                    return math.inf
                times *= self._repeats_in_panels(user, contraction)
            most = max(most, times)
        return most

    def _factor_refusal(self, ops: Sequence[Op], sink: Group, contraction: Op) -> str:
        last = ops[-1]
        source = largest_input(last) if bodies.is_elementwise(last) else None
        if any(is_reduction(op) or _must_be_stored(op) for op in ops):
            return "it has loops of its own"
        if any(op in self.overwriter for op in ops):
            return "what it reads is overwritten later"
        if last.result in self.constants:
            return "it is computed at compile time"
        if source is None or source.element.bits > last.result.element.bits:
            return "its result is cheaper to read than its input"
        if has_windows(contraction) or sum(map(is_reduction, sink.ops)) > 1:
            return "each element would be computed many times"
        times = self._repeats_in_panels(last, contraction)
        if cost.worth_recomputing(ops, times):
            return ""
        return f"each element would be computed {_count(times)} times, over the cache blocks"

    def merge_factor(self, group: Group) -> None:
        """An elementwise producer fills a contraction's panels."""
        sink = self.only_sink(group.ops[-1])
        if sink and sink.contraction:
            if reason := self._factor_refusal(group.ops, sink, sink.contraction):
                self.refusals[group.ops[-1]] = self.refusals.get(group.ops[-1]) or reason
            else:
                self.assign(sink, group.ops)

    def note_refusals(self, group: Group) -> None:
        """Tell the groups that read this one's result why it is not part of them."""
        last = group.ops[-1]
        sinks = self.sinks(last)
        reason = self.refusals.get(last)
        if not reason and len(sinks) > 1:
            reason = "it has other users"
        elif not reason and group.contraction:
            reason = "it ends the dispatch of a contraction, which takes only elementwise consumers"
        if reason and self.constants.isdisjoint(last.results):
            name = f"%{last.result.name}" if last.results and last.result.name else last.kind.name
            place = f" ({last.location.short})" if last.location else ""
            for sink in filter(None, sinks):
                sink.notes.append(f"{name}{place}: {reason}")

    def unmerged(self) -> Iterator[Group]:
        """Each group that has not become part of another by the time its turn comes."""
        return (group for group in self.groups() if self.group_of[group.ops[-1]] is group)


def _root_of_shared_loops(ops: Sequence[Op]) -> int | None:
    plan = schedule(ops, ops[-1].results)
    return ops.index(plan.root.op) if plan and plan.shared else None


def _count(times: float) -> str:
    return "many" if math.isinf(times) else f"{times:.0f}" if times > 9 else f"{times:.2g}"


def stages_refusal(ops: Sequence[Op], results: Sequence[Value]) -> str:
    """Why reductions should not be computed a few rows at a time within their consumer's loops."""
    updates = isinstance(ops[-1].kind, InsertSlice | SetEncoding)  # The latter is of state.
    plan = None if updates else schedule(ops, results)
    steps = access.volume([leaf.count for leaf in plan.shared]) if plan else 0
    serial = plan and plan.stages and steps <= access.TYPICAL_BATCH
    computing = (op for op in ops if isinstance(op.kind, Generic) and body_cost(op))
    if not plan or (serial and any(map(cost.worth_threads, computing))):
        return "its loops cannot be shared"
    held = (stage.elements * v.element.bytes for stage in plan.stages for v in stage.op.results)
    footprint = sum(map(access.estimate, held))
    return "" if cost.stays_cached(footprint) else "its results would not stay in cache"


def plan_groups(block: Block, constants: frozenset[Value]) -> list[Group]:
    """The dispatches of one block. ``constants`` are the values that are the same in every call."""
    fusion = _Fusion(block, constants)
    for op in filter(is_matrix_product, block.ops):
        fusion.take_consumers(op)
    for op in reversed(block.ops):
        if is_tensor_work(op) and op not in fusion.group_of:
            fusion.place(op)
    for group in fusion.unmerged():
        if group.contraction:
            fusion.merge_attention(group)
    for group in fusion.unmerged():
        fusion.merge_chain(group)
    for group in fusion.unmerged():
        if not group.contraction:
            fusion.merge_factor(group)
    for group in (groups := fusion.groups()):
        fusion.note_refusals(group)
    return groups
