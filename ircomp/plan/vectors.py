"""The order of a nest's loops, which of them is the vector loop, and how threads share them.

Costs are in instructions. They rank choices, and come from reading the code that each one gives.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ircomp.analysis.access import estimate, loop_variables, volume
from ircomp.ir import Leaf, ScalarType, Size, index
from ircomp.plan.blocking import derived, steps_per_task
from ircomp.targets import Target

#: Accesses whose lanes are not contiguous: a store costs more for each lane than a load, and an
#: offset that is not a stride doubles that. A mask triples the cost.
_LANE_STORE, _IRREGULAR, _MASKED = 1.5, 2, 3
#: A load that all lanes share, and one that takes narrow elements out of words.
_BROADCAST, _FROM_WORDS = 0.25, 2
#: Taking the variable of a flattened loop apart again, and combining the lanes of a reduction.
_DIVISIONS, _COMBINING_LANES = 8, 8
#: Entering a vector loop costs this part of one step. A loop with fewer steps stays scalar.
_LOOP_START, _FEWEST_LANES = 0.5, 4
#: A body with arithmetic between these waits on its own results unless it runs several vectors.
_SHORT_BODY, _LONG_BODY = 10, 80
#: Outer loops are merged until there are so many steps for threads to share.
_ENOUGH_STEPS = 16
#: Longer sums are added up in pieces, which keeps their rounding errors small.
LONGEST_SUM = 4096
#: The rows that stream past a strip of totals at once, and those that share each load of a vector.
ROWS_AT_ONCE, ROWS_TOGETHER = 8, 4
#: Up to so many such groups of rows, a plain loop is used instead.
_FEW_GROUPS = 4


@dataclass(frozen=True, slots=True)
class Axis:
    """``leaf`` runs from ``low`` to below ``high``; ``aliases`` define other variables by it.

    With ``lanes``, that many steps run as one vector. With ``unroll``, that many are written out,
    and both ends are multiples of it. Left-over steps are masked, ``tail_lanes`` at a time if set.
    """

    leaf: Leaf
    low: Size
    high: Size
    aliases: dict[Leaf, Size] = field(default_factory=dict)
    lanes: int = 1
    unroll: int = 1
    tail_lanes: int = 0

    @staticmethod
    def over(leaf: Leaf) -> Axis:
        return Axis(leaf, 0, leaf.count)

    @property
    def is_whole(self) -> bool:
        return self.low == 0 and self.high == self.leaf.extent

    @property
    def span(self) -> Size:
        return self.high - self.low

    def part(self, low: Size, size: Size) -> Axis:
        """``size`` steps from ``low``, or as many as there are."""
        return replace(self, low=low, high=index.minimum(low + size, self.high))


def flattened(leaves: Sequence[Leaf]) -> Axis:
    """One loop that does the work of several."""
    if len(leaves) == 1:
        return Axis.over(leaves[0])
    extents = [leaf.count for leaf in leaves]
    flat = Leaf("flat", index.product(extents))
    return Axis(flat, 0, flat.count, dict(zip(leaves, index.delinearize(flat.expr, extents))))


def flattened_axes(axes: Sequence[Axis], name: str) -> Axis:
    """The same for loops that may cover only part of their ranges."""
    flat = Leaf(name, index.product(axis.span for axis in axes))
    digits = index.delinearize(flat.expr, [axis.span for axis in axes])
    return Axis(flat, 0, flat.count, {a.leaf: a.low + digit for a, digit in zip(axes, digits)})


class Access(NamedTuple):
    offset: Size
    guard: Sequence[Size]
    is_store: bool
    element: ScalarType
    #: The loops that reach the offset through loaded indices.
    through_data: frozenset[Leaf]
    #: How often it happens in one step of the nest.
    times: int


@dataclass(frozen=True, slots=True)
class Workload:
    """What one step of a nest does."""

    accesses: Sequence[Access]
    arithmetic: int
    reduces: bool
    target: Target

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // 4

    @property
    def instructions(self) -> int:
        return max(1, self.arithmetic + sum(access.times for access in self.accesses))

    def access_cost(self, axis: Axis, lanes: int) -> float:
        """Instructions for the accesses of one hardware vector along ``axis``."""
        lane, extent = Leaf("lane", lanes), axis.leaf.extent
        block = Leaf("block", None if extent is None else index.ceildiv(extent, lanes))
        origin = 0 if axis.low % lanes == 0 else Leaf("origin").expr
        ramp = {axis.leaf: origin + block.expr * lanes + lane.expr}
        ramp |= {leaf: index.substitute(size, ramp) for leaf, size in axis.aliases.items()}
        total, divides = 0.0, False
        for access in self.accesses:
            offset = index.substitute(access.offset, ramp)
            stride = index.stride_of(offset, lane) if access.through_data.isdisjoint(ramp) else None
            if stride in (0, 1):
                cost = 1.0 if stride else _BROADCAST
            elif not access.is_store and access.element.bytes < 4 and stride in (2, 4, 8, 16):
                cost = _FROM_WORDS
            else:
                cost = self.lanes * (_LANE_STORE if access.is_store else 1)
                cost *= _IRREGULAR if stride is None else 1
            guard = [index.substitute(bound, ramp) // lanes for bound in access.guard]
            total += access.times * cost * (_MASKED if lane in index.leaves(*guard) else 1)
            divides |= bool(axis.aliases) and index.stride_of(offset, block) is None
        return total + (_DIVISIONS if divides else 0)

    def cost(self, axis: Axis) -> float:
        """Instructions for one step of ``axis``, if it is the vector loop."""
        extent = max(1, axis.span if isinstance(axis.span, int) else estimate(axis.leaf.count))
        vectors = math.ceil(extent / self.lanes) + _LOOP_START
        return (self.access_cost(axis, self.lanes) + self.arithmetic) * vectors / extent

    def vectorized(self, axis: Axis, chains: int) -> Axis:
        """``axis`` as the vector loop, up to ``chains`` hardware vectors wide to hide latency."""
        extent, lanes = axis.leaf.extent, self.lanes
        if isinstance(extent, int) and extent < lanes:
            power_of_two = 1 << (extent - 1).bit_length()
            return replace(axis, lanes=1 if extent < _FEWEST_LANES else power_of_two)
        base = self.access_cost(axis, lanes)
        gathers = base > _MASKED * sum(access.times for access in self.accesses)
        for width in (lanes * chains, lanes * chains // 2):
            fits = not any(isinstance(n, int) and n < width for n in (axis.span, extent))
            if width > lanes and fits and not gathers and self.access_cost(axis, width) <= base:
                return replace(axis, lanes=width, tail_lanes=lanes)
        return replace(axis, lanes=lanes)

    def _by_strides(self, axes: Sequence[Axis]) -> list[Axis]:
        """Outermost first, by the strides of the first store."""
        stores = [access.offset for access in self.accesses if access.is_store]

        def stride(axis: Axis) -> int:
            offset = index.substitute(stores[0], axis.aliases)
            origin: dict[Leaf, Size] = dict.fromkeys(loop_variables(offset), 0)
            ends = (index.substitute(offset, origin | {axis.leaf: step}) for step in (1, 0))
            after, before = map(estimate, ends)
            return abs(after - before)

        return sorted(axes, key=stride, reverse=True) if stores else list(axes)

    def best(self, axes: Sequence[Axis]) -> tuple[float, list[Axis]]:
        """The cheapest order, with its cost. Its last loop is to be the vector loop."""
        orders = [[*axes[:n], *axes[n + 1 :], axes[n]] for n in reversed(range(len(axes)))]
        for n in reversed(range(len(axes) - 1)):
            if all(axis.is_whole and not axis.aliases for axis in axes[n:]):
                orders.append([*axes[:n], flattened([axis.leaf for axis in axes[n:]])])
        options = [(self.cost(order[-1]), order) for order in orders]
        return min(options, key=lambda option: option[0], default=(float(self.instructions), []))

    def arranged(self, axes: Sequence[Axis]) -> list[Axis]:
        """Independent loops in a good order, with the innermost as a vector."""
        _, order = self.best(self._by_strides(axes))
        waits = self.reduces or _SHORT_BODY < self.arithmetic < _LONG_BODY
        chains = 4 if waits else 2 if self.arithmetic < _LONG_BODY else 1
        return [*order[:-1], *(self.vectorized(axis, chains) for axis in order[-1:])]

    # Reductions, where this is the workload of one term

    def lanes_share_terms(
        self, summed: Sequence[Leaf], whole: Workload, epilogue: Workload, axes: Sequence[Axis]
    ) -> list[Axis]:
        """The order of the summed loops, if it is cheapest to vectorize the last of them. Empty if
        each lane should compute a ``whole`` result instead."""
        along, order = self.best(list(map(Axis.over, summed)))
        count = max(1, volume([leaf.count for leaf in summed]))
        shared = along * count + epilogue.instructions + _COMBINING_LANES
        return order if shared < whole.best(axes)[0] else []

    def strides_far(self, row: Leaf, columns: Axis) -> bool:
        """Whether going down a vector's columns would touch a page for every cache line."""
        if any(index.at_most(n, _FEW_GROUPS * ROWS_AT_ONCE) for n in (row.count, columns.high)):
            return False
        offsets = [index.substitute(access.offset, columns.aliases) for access in self.accesses]
        return columns.is_whole and any(
            index.stride_of(offset, columns.leaf) == 1
            and not index.at_most(index.stride_of(offset, row) or 0, 2 * columns.lanes)
            for offset in offsets
        )

    def shares_a_load(self, row: Axis, summed: Leaf) -> bool:
        """Whether all rows read one vector, as in a matrix-vector product."""
        loads = (index.leaves(a.offset, *a.guard) | a.through_data for a in self.accesses)
        shared = any(summed in used and row.leaf not in used for used in loads)
        return shared and row.is_whole and not index.at_most(row.high, _FEW_GROUPS * ROWS_TOGETHER)

    def contiguous_loop(self, own: Sequence[Leaf], shared: Sequence[Leaf]) -> Leaf | None:
        """The shared loop along which the terms are much cheaper to read than along their ``own``
        loops, as for a norm over each channel of a convolution's result."""
        along, _ = self.best(list(map(Axis.over, own)))
        costs = {leaf: self.cost(Axis.over(leaf)) for leaf in shared}
        return min((x for x in shared if 2 * costs[x] < along), key=costs.__getitem__, default=None)

    # Threads

    def shared_out(self, axes: Sequence[Axis], task: Leaf) -> tuple[list[Axis], Size]:
        """Give each task a part of the outer loops: the loops of one, and their number."""
        if not axes:
            return [], 1
        count = 1
        while count < len(axes) and axes[count].lanes == 1 and not axes[count].aliases:
            steps = index.product(axis.high for axis in axes[:count])
            if isinstance(steps, int) and steps >= _ENOUGH_STEPS:
                break
            count += 1
        outer = flattened([axis.leaf for axis in axes[:count]]) if count > 1 else axes[0]
        inner, lanes = index.product(a.high for a in axes[count:]), max(a.lanes for a in axes)
        work = self.instructions if lanes > 1 else max(1, self.instructions // self.lanes)
        chunk = steps_per_task(outer.high, inner * work // lanes + 1, outer.lanes, self.target)
        if chunk is None:
            return list(axes), 1
        tasks = derived(index.ceildiv(outer.high, chunk))
        return [outer.part(task.expr * chunk, chunk), *axes[count:]], tasks
