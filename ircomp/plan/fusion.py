"""Which ops share a dispatch. The choice is the same for every target.

Every group has one last op, which all its other ops lead to, so it can stand where that op stood.
Ops that are cheap to repeat belong to no group unless they lie between its ops: they are cloned
into each consumer afterwards.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field

from ircomp.analysis import access
from ircomp.analysis.bodies import (
    as_contraction,
    body_cost,
    is_elementwise,
    is_matrix_product,
    is_reduction,
)
from ircomp.analysis.reuse import is_repeatable, largest_input, reads_per_element, widens
from ircomp.analysis.uses import users_in
from ircomp.ir import Block, Op, Value
from ircomp.ops.movement import AnyReshape, InsertSlice, Movement, Pad, Piece
from ircomp.ops.structured import Generic, generic_of, loop_extents
from ircomp.ops.tensor import Empty
from ircomp.plan.schedule import schedule, scratch_elements

#: Bounds on a dispatch, which keep compile time linear in the program.
_MOST_INSTRUCTIONS, _MOST_OPS, _LONGEST_REPEATED, _MOST_PATHS = 400, 32, 8, 16
#: Instructions that writing a vector to memory and reading it back are worth.
_ROUND_TRIP = 4
#: Elements of scratch memory that fit in a typical L2 cache, and the side of a typical cache block.
_CACHED, _BLOCK = 1 << 17, 256


@dataclass(eq=False)
class Group:
    ops: list[Op]
    contraction: Op | None = None
    #: Why the producers of some of its inputs were left out.
    refusals: dict[Value, str] = field(default_factory=dict)


def is_tensor_work(op: Op) -> bool:
    return isinstance(op.kind, Generic | Movement | Empty)


class _Planner:
    def __init__(self, block: Block, constants: set[Value]) -> None:
        self.ops, self.users, self.constants = block.ops, users_in(block), constants
        self.position = {op: n for n, op in enumerate(block.ops)}
        self.group_of: dict[Op, Group] = {}
        #: The groups that a repeatable op is needed in; None stands for memory.
        self.sinks: dict[Op, set[Group | None]] = {}
        #: How often each element of an op's result is computed, and along how many paths.
        self.repeats: dict[Op, tuple[float, int]] = {}
        self.repeatable: set[Op] = set()
        depth: dict[Op | None, int] = {}
        for op in filter(is_repeatable, block.ops):
            chain = 1 + sum(depth.get(value.owner, 0) for value in op.operands)
            if chain <= 2 * _LONGEST_REPEATED and not self._pads_an_input(op):
                depth[op] = chain
                self.repeatable.add(op)

    def _pads_an_input(self, op: Op) -> bool:
        """An input is copied into a convolution's layout anyway, and may as well be padded then."""
        readers = self.users[op.result]
        return (
            isinstance(op.kind, Pad)
            and op.operands[0].owner is None
            and all(
                user and is_matrix_product(user) and generic_of(user).maps[0].has_windows
                for user in readers
            )
        )

    def users_of(self, op: Op) -> list[Op | None]:
        return [user for result in op.results for user in self.users[result]]

    def sinks_of(self, op: Op) -> set[Group | None]:
        found: set[Group | None] = set()
        for user in self.users_of(op):
            found |= (
                {self.group_of[user]}
                if user in self.group_of and user
                else self.sinks.get(user, {None})
                if user
                else {None}
            )
        return found

    def closed(self, ops: Iterable[Op]) -> list[Op]:
        """With the repeatable ops between them, in order."""
        found = set(ops)
        last = max(found, key=self.position.__getitem__)
        pending = [op for op in found if op is not last]
        while pending:
            for user in self.users_of(pending.pop()):
                if user and user not in found:
                    found.add(user)
                    pending.append(user)
        return sorted(found, key=self.position.__getitem__)

    def assign(self, group: Group, ops: Iterable[Op]) -> None:
        group.ops = self.closed([*group.ops, *ops])
        self.group_of.update(dict.fromkeys(group.ops, group))

    # Consumers of contractions

    def _feeds_contraction(self, op: Op) -> bool:
        return any(
            user
            and (
                is_matrix_product(user)
                or (user in self.repeatable and self._feeds_contraction(user))
            )
            for user in self.users_of(op)
        )

    def epilogue(self, root: Op) -> None:
        """Take consumers for as long as each element of the sums leads to one element of theirs."""
        known = {root.result: Piece(root.result, access.variables(root.result.shape))}
        taken, kept, end = [root], 1, len(self.ops)
        waiting: list[int] = []
        while len(taken) < _MOST_OPS and sum(map(body_cost, taken)) < _MOST_INSTRUCTIONS:
            for user in self.users_of(taken[-1]):
                if (position := self.position[user] if user else end) not in waiting:
                    heapq.heappush(waiting, position)
            if not waiting or (position := heapq.heappop(waiting)) == end:
                break
            op = self.ops[position]
            stays = op in self.group_of or op.has_effect or isinstance(op.kind, InsertSlice)
            piece = None if stays or not is_tensor_work(op) else access.follow(op, known)
            if piece is None or (
                isinstance(op.kind, Generic) and widens(op) and self._feeds_contraction(op)
            ):
                break
            known[op.result] = piece
            taken.append(op)
            kept = kept if waiting else len(taken)
        self.assign(Group([], root), taken[:kept])

    # Producers

    def _repeats(self, op: Op) -> tuple[float, int]:
        most, paths = 0.0, 0
        for user in filter(None, self.users_of(op)):
            times, ways = (1, 1) if is_reduction(user) else self.repeats.get(user, (1, 1))
            for number, value in enumerate(user.operands):
                if value.owner is op:
                    most = max(most, times * reads_per_element(user, number, hoisting=True))
                    paths += ways
            if any(value.owner is op for value in user.captures):
                most = float("inf")
        return most, paths

    def _refusal(self, op: Op, group: Group) -> str:
        """Why ``op`` should not join the one group that uses it, or the empty string."""
        times, paths = self.repeats[op]
        if op.has_effect or isinstance(op.kind, InsertSlice) or not isinstance(op.kind, Generic):
            return "it has to be written to memory"
        if op.result in self.constants and group.ops[-1].result not in self.constants:
            return "it is computed at compile time"
        if (
            len(group.ops) >= _MOST_OPS
            or paths > _MOST_PATHS
            or sum(map(body_cost, [op, *group.ops])) > _MOST_INSTRUCTIONS
        ):
            return "the dispatch is large enough"
        if not is_reduction(op):
            costly = (times - 1) * max(1, body_cost(op)) > _ROUND_TRIP * min(times, 1.5)
            return f"each element would be computed {times:.0f} times" * costly
        ops = self.closed([op, *group.ops])
        plan = None if isinstance(ops[-1].kind, InsertSlice) else schedule(ops, ops[-1].results)
        if plan is None or plan.stages and not plan.shared and max(map(self._work, ops)) > _CACHED:
            return "its loops cannot be shared"
        if sum(access.estimate(scratch_elements(stage)) for stage in plan.stages) > 8 * _CACHED:
            return "its results would not stay in cache"
        return ""

    def _work(self, op: Op) -> int:
        return access.volume(loop_extents(op)) if is_reduction(op) else 0

    def place(self, op: Op) -> None:
        sinks = self.sinks_of(op)
        self.repeats[op] = self._repeats(op)
        if op in self.repeatable and (None not in sinks or isinstance(op.kind, AnyReshape)):
            self.sinks[op] = sinks
            return
        group = next(iter(sinks)) if len(sinks) == 1 else None
        if group and not group.contraction and not (refusal := self._refusal(op, group)):
            self.assign(group, [op])
            return
        for sink in filter(None, sinks):
            reason = "it has other users" if group is None else "" if sink.contraction else refusal
            sink.refusals.update(dict.fromkeys(op.results, reason))
        self.repeats[op] = 1, 1
        self.assign(Group([]), [op])

    # Whole groups

    def current_sinks(self, op: Op) -> set[Group | None]:
        found: set[Group | None] = set()
        for user in self.users_of(op):
            passes_on = user in self.sinks and user not in self.group_of
            found |= (
                self.current_sinks(user)
                if user and passes_on
                else {self.group_of.get(user) if user else None}
            )
        return found

    def merge_attention(self, first: Group) -> None:
        """Two contractions with row-wise reductions between them run a few rows at a time, if the
        other factors are not weights, which would then be streamed again for each few rows."""
        between, last, pending = {first}, set(), [first]
        while pending and len(between) < _LONGEST_REPEATED:
            for sink in self.current_sinks(pending.pop().ops[-1]):
                if sink is None:
                    return
                if sink.contraction:
                    last.add(sink)
                elif sink not in between:
                    between.add(sink)
                    pending.append(sink)
        ops = [op for group in (*between, *last) for op in group.ops]
        if (
            pending
            or len(last) != 1
            or sum(map(is_reduction, ops)) < 3
            or any(op.has_effect for op in ops)
        ):
            return
        (second,) = last
        factors = [value for op in filter(is_matrix_product, ops) for value in op.operands[:2]]
        if (
            len(factors) != 4
            or not self.constants.isdisjoint(factors)
            or any(isinstance(op.kind, InsertSlice) for op in ops)
        ):
            return
        ops = self.closed(ops)
        plan = schedule(ops, ops[-1].results)
        if plan and plan.shared and plan.root.op is second.contraction:
            self.assign(second, ops)

    def merge_factor(self, group: Group) -> None:
        """An elementwise producer fills a contraction's panels, once for each block of the other side."""
        last, sinks = group.ops[-1], self.current_sinks(group.ops[-1])
        sink = next(iter(sinks)) if len(sinks) == 1 else None
        if (
            not sink
            or not sink.contraction
            or not (contraction := as_contraction(sink.contraction))
        ):
            return
        extents, roles = loop_extents(sink.contraction), contraction.roles
        blocks = max(
            -(-access.volume([extents[loop] for loop in side]) // _BLOCK)
            for side in (roles.m, roles.n)
        )
        source = largest_input(last) if is_elementwise(last) else None
        if any(
            is_reduction(op) or op.has_effect or isinstance(op.kind, InsertSlice)
            for op in group.ops
        ):
            reason = "it has loops of its own"
        elif last.result in self.constants:
            reason = "it is computed at compile time"
        elif source is None or source.element.bits > last.result.element.bits:
            reason = "its result is cheaper to read than its input"
        elif sum(map(is_reduction, sink.ops)) > 1 or any(
            map.has_windows for map in generic_of(sink.contraction).maps
        ):
            reason = "each element would be computed many times"
        elif (blocks - 1) * sum(map(body_cost, group.ops)) > _ROUND_TRIP or self._overcomputed(
            last, sink.contraction
        ):
            reason = "it would be computed again for each cache block"
        else:
            return self.assign(sink, group.ops)
        sink.refusals[last.result] = reason

    def _overcomputed(self, op: Op, contraction: Op) -> bool:
        """Whether ``op`` is broadcast, or read otherwise than as a factor."""
        return any(
            user is None
            or (
                user is not contraction
                and (user not in self.repeatable or self._overcomputed(user, contraction))
            )
            or access.volume(user.result.shape)
            > access.volume(op.result.shape) * (1 if user is not contraction else float("inf"))
            for user in self.users_of(op)
        )

    def groups(self) -> list[Group]:
        return list(dict.fromkeys(self.group_of[op] for op in self.ops if op in self.group_of))


def plan_groups(block: Block, constants: set[Value]) -> list[Group]:
    """The dispatches of one block. ``constants`` are the values that are the same in every call."""
    planner = _Planner(block, constants)
    for op in filter(is_matrix_product, block.ops):
        planner.epilogue(op)
    for op in reversed(block.ops):
        if is_tensor_work(op) and op not in planner.group_of:
            planner.place(op)
    for merge in (planner.merge_attention, planner.merge_factor):
        for group in planner.groups():
            intact = planner.group_of[group.ops[-1]] is group
            if intact and bool(group.contraction) == (merge == planner.merge_attention):
                merge(group)
    return planner.groups()
