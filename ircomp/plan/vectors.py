"""The order of a nest's loops, which of them is the vector loop, and how threads share them.

Choices are ranked by their instructions, at the prices in the target's cost record.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import field, replace
from typing import NamedTuple

from ircomp.analysis.access import estimate, loop_variables, volume
from ircomp.host import CACHE_LINE
from ircomp.ir import Leaf, ScalarType, Size, index
from ircomp.plan.blocking import THREADS, derived, evaluate, steps_per_task
from ircomp.plan.shuffles import TRANSPOSED_STEPS, runs_of
from ircomp.records import record
from ircomp.targets import Target
from ircomp.targets.costs import Costs

#: Longer sums are added up in pieces, which keeps their rounding errors small.
LONGEST_SUM = 4096
#: The loop over a row of a window is written out, up to so many taps.
_MOST_TAPS = 32
#: Up to so many vectors are shuffled into one run and stored together.
_MOST_INTERLEAVED = 4


@record()
class Axis:
    """``leaf`` runs from ``low`` to below ``high``; ``aliases`` define other variables by it.

    With ``lanes``, that many steps run as one vector. With ``unroll``, that many are written out.
    Left-over steps of a vector loop are masked, ``tail_lanes`` at a time if set.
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

    @property
    def typical_span(self) -> int:
        """That of the first part, if the loop covers parts of its range."""
        first = index.substitute(self.span, dict.fromkeys(loop_variables(self.span), 0))
        steps, count = estimate(evaluate(first, {THREADS: 1})), estimate(self.leaf.count)
        return max(1, steps if 0 < steps < count else count)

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

    def stride_along(self, axis: Axis) -> Size | None:
        """None if it is irregular, or if the guard or a loaded index changes along the axis."""
        changing = self.through_data | index.leaves(*self.guard)
        if not changing.isdisjoint((axis.leaf, *axis.aliases)):
            return None
        return index.stride_of(index.substitute(self.offset, axis.aliases), axis.leaf)

    def gathers(self, axis: Axis) -> bool:
        """Whether it loads from places that data give for each step of the axis."""
        return not (self.is_store or self.through_data.isdisjoint((axis.leaf, *axis.aliases)))

    def is_transposable(self, inner: Axis) -> bool:
        is_plain = not (self.is_store or self.guard or self.through_data)
        return is_plain and self.stride_along(inner) == 1

    def interleaves(self, vector: Axis, inner: Axis) -> bool:
        """Whether a vector and the few steps of ``inner`` store one run between them."""
        if not self.is_store or self.guard or not _is_short(inner):
            return False
        return self.stride_along(inner) == 1 and self.stride_along(vector) == inner.high


def _can_be_merged(axis: Axis) -> bool:
    return axis.lanes == 1 and axis.is_whole and not axis.aliases


def _is_short(axis: Axis) -> bool:
    return axis.is_whole and isinstance(axis.high, int) and 1 < axis.high <= _MOST_INTERLEAVED


class _VectorAccess(NamedTuple):
    """An access for all lanes of a vector, whatever loop runs inside."""

    cost: float
    is_shuffled: bool
    is_masked: bool
    irregular_bounds: int
    #: Whether finding its place takes a division, and the divisors that only the run knows.
    divides: bool
    divisors: set[Size]


class Windows(NamedTuple):
    """Some steps of ``row`` are summed ``together``, with the loop over ``tap`` written out."""

    outer: list[Axis]
    row: Axis
    columns: Axis
    tap: Leaf
    together: int


def _divisions_by_symbols(leaf: Leaf, *sizes: Size) -> set[Size]:
    """The divisors that are no numbers, in the divisions that change with ``leaf``."""
    found: set[Size] = set()
    for atom in index.atoms(*sizes):
        if isinstance(atom, index.Compound) and leaf in atom.leaves:
            found |= _divisions_by_symbols(leaf, atom.left)
            if atom.operator in ("floordiv", "mod") and not isinstance(atom.right, int):
                found.add(atom.right)
    return found


def _overlap(offsets: Sequence[Size], row: Leaf, tap: Leaf) -> bool:
    """Whether a few steps along ``row`` and a few along ``tap`` lead to the same element."""
    if not isinstance(tap.count, int) or not 1 < tap.count <= _MOST_TAPS:
        return False
    strides = ((index.stride_of(offset, row), index.stride_of(offset, tap)) for offset in offsets)
    return any(
        step and gap and (step == gap * taps or step * (taps + 1) == gap)
        for step, gap in strides
        for taps in range(1, tap.count)
    )


@record()
class Workload:
    """What one step of a nest does."""

    accesses: Sequence[Access]
    arithmetic: int
    reduces: bool
    target: Target
    #: Many orders of the loops are weighed, and they have few vector loops between them.
    _vectors: dict[Hashable, list[_VectorAccess]] = field(default_factory=dict, init=False)
    _flat: dict[tuple[Leaf, ...], Axis] = field(default_factory=dict, init=False)

    @property
    def lanes(self) -> int:
        return self.target.f32_lanes

    @property
    def costs(self) -> Costs:
        return self.target.costs

    @property
    def instructions(self) -> int:
        return max(1, self.arithmetic + sum(access.times for access in self.accesses))

    def _crowding(self, stride: Size, element: ScalarType) -> float:
        """How much dearer a strided access is because its lanes fall into few sets of the cache."""
        distance = stride * element.bytes
        way_bytes = self.costs.memory.way_bytes
        paging = self.costs.access.far if abs(estimate(distance)) >= way_bytes else 1
        if not isinstance(distance, int):
            return paging
        in_one_set = self.lanes * math.gcd(distance, way_bytes) / way_bytes
        return max(paging, min(in_one_set / 2, self.costs.access.most_crowded))

    def _misses(self, access: Access, axis: Axis) -> bool:
        """Whether each lane has a cache line of its own, and L1 loses those before the loop comes
        back for their other elements."""
        stride = access.stride_along(axis)
        distance = abs(stride) * access.element.bytes if isinstance(stride, int) else 0
        if distance < CACHE_LINE:
            return False
        footprint = max(math.gcd(distance, self.costs.memory.way_bytes), CACHE_LINE)
        return axis.typical_span * footprint > self.target.l1_bytes

    def _in_vectors(self, axis: Axis, lanes: int) -> list[_VectorAccess]:
        key = (axis.leaf, axis.low, *axis.aliases.values(), lanes)
        if key not in self._vectors:
            lane, extent = Leaf("lane", lanes), axis.leaf.extent
            block = Leaf("block", None if extent is None else index.ceildiv(extent, lanes))
            origin = 0 if axis.low % lanes == 0 else Leaf("origin").expr
            ramp = {axis.leaf: origin + block.expr * lanes + lane.expr}
            ramp |= {leaf: index.substitute(size, ramp) for leaf, size in axis.aliases.items()}
            self._vectors[key] = [self._in_vector(x, ramp, block, lane) for x in self.accesses]
        return self._vectors[key]

    def _in_vector(
        self, access: Access, ramp: dict[Leaf, Size], block: Leaf, lane: Leaf
    ) -> _VectorAccess:
        prices = self.costs.access
        offset = index.substitute(access.offset, ramp)
        stride = index.stride_of(offset, lane) if access.through_data.isdisjoint(ramp) else None
        guard = [index.substitute(bound, ramp) for bound in access.guard]
        from_words = access.element.bytes < 4 and stride in (2, 4, 8, 16) and not access.is_store
        is_shuffled = stride not in (0, 1) and not access.is_store and not from_words
        if stride in (0, 1):
            cost = 1.0 if stride else prices.broadcast
        elif from_words:
            cost = prices.from_words
        elif is_shuffled and not access.through_data and (runs := runs_of(offset, lane)):
            cost = prices.run * len(runs.starts)
        else:
            cost = self.lanes * (prices.lane_store if access.is_store else 1)
            cost *= prices.irregular if stride is None else self._crowding(stride, access.element)
        return _VectorAccess(
            cost,
            is_shuffled,
            is_masked=any(lane in index.leaves(bound // lane.count) for bound in guard),
            irregular_bounds=sum(index.stride_of(bound, lane) is None for bound in guard),
            divides=len(ramp) > 1 and index.stride_of(offset, block) is None,
            divisors=_divisions_by_symbols(lane, offset, *guard),
        )

    def access_cost(self, axis: Axis, lanes: int, inner: Axis | None = None) -> float:
        """Instructions for the accesses of one hardware vector along ``axis``, in one step of the
        ``inner`` loop if there is one."""
        prices = self.costs.access
        vectors = self._in_vectors(axis, lanes)
        total = 0.0
        inner_divisors: set[Size] = set()
        for access, vector in zip(self.accesses, vectors):
            cost = vector.cost
            if inner:
                if vector.is_shuffled and access.is_transposable(inner):
                    cost = min(cost, prices.transposed) if _is_short(inner) else prices.transposed
                if access.gathers(axis) and not access.gathers(inner):  # The places are at hand.
                    cost = min(cost, self.lanes)
                if access.interleaves(axis, inner):
                    cost = prices.run * inner.typical_span
                if not access.is_store and access.stride_along(inner) == 0:
                    cost /= min(inner.typical_span, self.costs.loops.inner_steps)
                moved = index.substitute(access.offset, inner.aliases)
                inner_divisors |= _divisions_by_symbols(inner.leaf, moved)
            elif self._misses(access, axis):
                cost *= prices.irregular
            if vector.is_masked:
                is_run = vector.is_shuffled and not vector.irregular_bounds
                # Only the vectors at the two borders take the mask.
                share = min(1, 2 * lanes / axis.typical_span) if is_run else 1
                cost += cost * (prices.masked - 1) * share
                cost += vector.irregular_bounds * prices.lane_comparison
            total += access.times * cost
        if any(vector.divides for vector in vectors):
            total += prices.delinearizing
        divisors = {divisor for vector in vectors for divisor in vector.divisors}
        divisions = self.lanes * len(divisors) + len(inner_divisors)
        return total + prices.division_by_symbol * divisions

    def cost(self, axis: Axis, inner: Axis | None = None) -> float:
        """Instructions for one step of ``axis``, if it is the vector loop."""
        extent = axis.typical_span
        vectors = math.ceil(extent / self.lanes) + self.costs.loops.vector_start
        return (self.access_cost(axis, self.lanes, inner) + self.arithmetic) * vectors / extent

    def vectorized(self, axis: Axis, chains: int) -> Axis:
        """``axis`` as the vector loop, up to ``chains`` hardware vectors wide to hide latency."""
        extent, lanes = axis.leaf.extent, self.lanes
        if isinstance(extent, int) and extent < lanes:
            power_of_two = 1 << (extent - 1).bit_length()
            return replace(
                axis, lanes=1 if extent < self.costs.loops.fewest_lanes else power_of_two
            )
        base = self.access_cost(axis, lanes)
        # A reduction stores once, after the loops whose overhead wider vectors share.
        repeated = [x for x in self.accesses if not (self.reduces and x.is_store)]
        own = self if len(repeated) == len(self.accesses) else replace(self, accesses=repeated)
        limit = self.costs.access.masked * sum(access.times for access in repeated)
        gathers = own.access_cost(axis, lanes) > limit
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

    def best(self, axes: Sequence[Axis], inner: Axis | None = None) -> tuple[float, list[Axis]]:
        """The cheapest order, with its cost. Its last loop is to be the vector loop."""
        orders = [[*axes[:n], *axes[n + 1 :], axes[n]] for n in reversed(range(len(axes)))]
        for n in reversed(range(len(axes) - 1)):
            if all(axis.is_whole and not axis.aliases for axis in axes[n:]):
                if (leaves := tuple(axis.leaf for axis in axes[n:])) not in self._flat:
                    self._flat[leaves] = flattened(leaves)
                orders.append([*axes[:n], self._flat[leaves]])
        options = [(self.cost(order[-1], inner), order) for order in orders]
        return min(options, key=lambda option: option[0], default=(float(self.instructions), []))

    def is_across(self, rows: Axis, columns: Axis) -> bool:
        """Whether some tensor is contiguous along the rows, and scattered along the columns."""
        innermost = Axis.over([rows.leaf, *rows.aliases][-1])
        return rows.typical_span >= self.lanes and any(
            access.stride_along(innermost) == 1 and access.stride_along(columns) not in (0, 1)
            for access in self.accesses
        )

    def _around_a_loop(self, axes: list[Axis], plain: list[Axis], cost: float) -> list[Axis]:
        """An order that costs less than ``cost``, with a loop inside the vector loop. Scattered
        loads then happen once for all its steps, or are transposed from rows along it."""
        contiguous = sum(access.times for access in self.accesses)
        if self.reduces or len(axes) < 2 or self.access_cost(plain[-1], self.lanes) <= contiguous:
            return []
        options = [
            (*self.best([axis for axis in axes if axis is not inner], inner), inner)
            for inner in reversed(axes)
            if inner.typical_span >= TRANSPOSED_STEPS or _is_short(inner)
        ]
        if not (found := min(options, key=lambda x: x[0], default=None)) or found[0] >= cost:
            return []
        _, (*outer, vector), inner = found
        across = (access for access in self.accesses if access.stride_along(vector) not in (0, 1))
        if _is_short(inner):
            inner = replace(inner, unroll=inner.typical_span)
        elif any(access.is_transposable(inner) for access in across):
            inner = replace(inner, unroll=TRANSPOSED_STEPS)
        elif found[0] * self.costs.loops.inner_margin >= cost:
            return []
        steps = self.costs.loops.inner_steps
        if inner.is_whole and not index.at_most(inner.high, 2 * steps):
            piece = Leaf("piece", index.ceildiv(inner.high, steps))
            outer.append(Axis.over(piece))
            inner = inner.part(piece.expr * steps, steps)
        return [*outer, self.vectorized(vector, 1 if inner.unroll > 1 else 2), inner]

    def arranged(self, axes: Sequence[Axis]) -> list[Axis]:
        """Independent loops in a good order. The vector loop is the last, or the last but one."""
        axes = self._by_strides(axes)
        cost, order = self.best(axes)
        if found := self._around_a_loop(axes, order, cost):
            return found
        return [*order[:-1], *(self.vectorized(axis, self._chains()) for axis in order[-1:])]

    def _chains(self) -> int:
        """How many vectors run at once, so that none waits on its own results."""
        loops = self.costs.loops
        if self.reduces or loops.short_body < self.arithmetic < loops.long_body:
            return loops.chains
        return loops.chains // 2 if self.arithmetic < loops.long_body else 1

    # Reductions, where this is the workload of one term

    def lanes_share_terms(
        self, summed: Sequence[Leaf], whole: Workload, epilogue: Workload, axes: Sequence[Axis]
    ) -> list[Axis]:
        """The order of the summed loops, if it is cheapest to vectorize the last of them. Empty if
        each lane should compute a ``whole`` result instead."""
        along, order = self.best(list(map(Axis.over, summed)))
        count = max(1, volume([leaf.count for leaf in summed]))
        shared = along * count + epilogue.instructions + self.costs.loops.combining_lanes
        return order if shared < whole.best(axes)[0] else []

    def strides_far(self, row: Leaf, columns: Axis) -> bool:
        """Whether going down a vector's columns would touch a page for every cache line."""
        few = self.costs.reductions.few_groups * self.costs.reductions.rows_at_once
        if any(index.at_most(n, few) for n in (row.count, columns.high)):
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
        together = self.costs.reductions.rows_together
        is_long = not index.at_most(row.span, self.costs.reductions.few_groups * together)
        return shared and is_long and row.low % together == 0 and not row.aliases

    def overlapping(self, axes: Sequence[Axis], summed: Sequence[Leaf]) -> Windows | None:
        """If neighbouring results read overlapping windows: how to sum several at once, so that
        they share their loads. This is the workload of a whole result."""
        if len(axes) < 2 or not all(axis.is_whole and not axis.aliases for axis in axes):
            return None
        prices = self.costs.reductions
        axes = self._by_strides(axes)
        columns = min(reversed(axes), key=self.cost)
        offsets = [access.offset for access in self.accesses if not access.through_data]
        for row, tap in itertools.product(reversed(axes), reversed(summed)):
            extent = row.typical_span
            counts = [n for n in prices.windows_together if n <= extent]
            if row is columns or not counts or not _overlap(offsets, row.leaf, tap):
                continue
            if self.cost(columns) > prices.sharing_gain * self.best(axes)[0]:
                return None
            lone = prices.lone_window
            count = min(counts, key=lambda n: extent // n * (n + lone) + extent % n * lone)
            outer = [axis for axis in axes if axis is not row and axis is not columns]
            return Windows(outer, row, self.vectorized(columns, chains=1), tap, count)
        return None

    def contiguous_loop(self, own: Sequence[Leaf], shared: Sequence[Leaf]) -> Leaf | None:
        """The shared loop along which the terms are much cheaper to read than along their ``own``
        loops, as for a norm over each channel of a convolution's result."""
        along, _ = self.best(list(map(Axis.over, own)))
        costs = {leaf: self.cost(Axis.over(leaf)) for leaf in shared}
        cheaper = (x for x in shared if self.costs.loops.shared_loop_margin * costs[x] < along)
        return min(cheaper, key=costs.__getitem__, default=None)

    # Threads

    def shared_out(
        self, axes: Sequence[Axis], task: Leaf, terms: Size = 0
    ) -> tuple[list[Axis], Size]:
        """Give each task a part of the outer loops: the loops of one, and their number. ``terms``
        counts all that they sum, if only the call knows how long the sums are."""
        if not axes:
            return [], 1
        count = 1
        while count < len(axes) and all(map(_can_be_merged, axes[: count + 1])):
            steps = index.product(axis.high for axis in axes[:count])
            if isinstance(steps, int) and steps >= self.costs.tasks.enough_steps:
                break
            count += 1
        outer = flattened([axis.leaf for axis in axes[:count]]) if count > 1 else axes[0]
        part = self.costs.loops.inner_steps
        inner = index.product(a.high if a.is_whole else part for a in axes[count:])
        lanes = max(axis.lanes for axis in axes)
        work = self.instructions if lanes > 1 else max(1, self.instructions // self.lanes)
        per_step = inner * work // min(lanes, self.lanes) + 1
        if terms:  # Each vector of them takes a load and an op at least.
            per_step = derived(
                index.maximum(per_step, 2 * terms // self.lanes // index.maximum(outer.high, 1))
            )
        chunk = steps_per_task(outer.high, per_step, outer.lanes, self.target)
        if chunk is None:
            return list(axes), 1
        tasks = derived(index.ceildiv(outer.high, chunk))
        return [outer.part(task.expr * chunk, chunk), *axes[count:]], tasks
