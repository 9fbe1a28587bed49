"""Ensembles of decision trees, without jumps. Nodes are data, so code does not grow with them.

There are two ways to find the slot of each tree's leaf (see ``tree_tables``). A *walk* has trees in
its lanes and gathers one node for each step down. A *sweep* has rows in its lanes and goes through
all branches of a tree in order, with no gather: it wins for small trees, once there are some rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ircomp.ir import F32, I32, I64, AffineMap, Array, Requirement, ScalarType, index
from ircomp.lib.control import repeat
from ircomp.lib.dynamic_control import either
from ircomp.lib.formula import Term, compute, loop_index, size_term
from ircomp.lib.movement import concatenate
from ircomp.lib.reductions import maximum_of, reduce_axes
from ircomp.lib.tensor import Formula, Tensor, apply, constant, full, structured
from ircomp.lib.tree_tables import Branches, Votes, by_group, lay_out, visits
from ircomp.ops import build
from ircomp.ops.builder import Builder, require

#: For each way to combine votes: the same for terms and in NumPy, and the value of no vote.
_COMBINERS = {
    "sum": (Term.__add__, np.add, 0.0),
    "min": (Term.min, np.minimum, math.inf),
    "max": (Term.max, np.maximum, -math.inf),
}
#: The rows that a sweep takes at once: four vectors of AVX2.
_SWEPT_ROWS = 32
#: One step of a walk for one row takes about as long as a sweep over this many branches.
_BRANCHES_PER_STEP = 1.0
#: Rows go through in batches whose keys and slots take about this many bytes.
_BATCH_BYTES = 1 << 20
_FEWEST_BATCH_ROWS = 256


def _table(b: Builder, data: Array, element: ScalarType) -> Tensor:
    return constant(b, np.ascontiguousarray(data, element.dtype), element)


def _descent(inputs: Sequence[Tensor], roots: Tensor, tree_axis: int, step: Formula) -> Tensor:
    """``step(*elements, slot)`` for each column of the inputs, which have a row for each tree."""
    loops = roots.rank + 1
    maps = [AffineMap.select(loops, [tree_axis, loops - 1][-x.rank :]) for x in inputs]
    maps.append(AffineMap.select(loops, range(roots.rank)))
    return roots.like(compute(roots.b, [x.value for x in inputs], roots.value, maps, step))


class _Ensemble:
    """Trees are in groups of equal size, each of which votes for ``width`` targets of its own."""

    def __init__(
        self, x: Tensor, roots: Array, branches: Branches, votes: Votes, targets: int, how: str
    ) -> None:
        self.b, self.element = x.b, x.element
        self.key_type = I32 if x.element is F32 else I64
        self.combine, merge, self.nothing = _COMBINERS[how]
        nodes = np.concatenate([roots, branches.if_true, branches.if_false, ~votes.leaves])
        silent_leaf = int((~nodes).max(initial=0)) + 1
        roots = np.append(roots, ~silent_leaf)  # A tree that fills up the groups.
        self.columns, self.slots = lay_out(roots, branches, np.dtype(x.element.dtype))
        reached = visits(self.slots, len(roots))
        self.depth, found = reached.depth, self.slots.nodes[reached.slots]
        is_leaf = found < 0

        # Boosting grows each tree for one class, so a leaf then needs one weight only.
        first, last = np.full(silent_leaf + 1, targets), np.full(silent_leaf + 1, -1)
        np.minimum.at(first, votes.leaves, votes.targets)
        np.maximum.at(last, votes.leaves, votes.targets)
        low, high = np.full(len(roots), targets), np.full(len(roots), -1)
        np.minimum.at(low, reached.trees[is_leaf], first[~found[is_leaf]])
        np.maximum.at(high, reached.trees[is_leaf], last[~found[is_leaf]])
        self.width = 1 if (high <= low).all() else targets
        voting = np.flatnonzero(high >= 0)
        groups = high[voting] // self.width
        self.trees = by_group(groups, voting, targets // self.width, len(roots) - 1)
        weights = np.full((silent_leaf + 1, self.width), self.nothing)
        merge.at(weights, (votes.leaves, votes.targets % self.width), votes.weights)
        self.weights = weights

        inner = by_group(reached.trees[~is_leaf], reached.slots[~is_leaf], len(roots), -1)
        #: For each tree, the slots of its branches. Parents come first, and -1 fills the rest.
        self.inner = inner[self.trees.ravel()]

    def keys(self, x: Tensor) -> Tensor:
        """``x`` has its features along axis 1, and the result has the columns there."""
        b, (features, missing, sets) = self.b, self.columns
        ordered, key_type = len(features) - len(sets), self.key_type

        def along_columns(data: Array, element: ScalarType) -> Tensor:
            return _table(b, data.reshape(*data.shape, *[1] * (x.rank - 2)), element)

        def picked(columns: Array) -> Tensor:
            def element(feature: Term) -> Term:
                return x.at(*(feature if n == 1 else loop_index(b, n) for n in range(x.rank)))

            given = _table(b, columns, I32), AffineMap.select(x.rank, [1])
            return structured(b, [given], x.resized(1, len(columns)), element)[0]

        def place(value: Term, if_missing: Term) -> Term:
            magnitude = abs(value).bitcast(key_type)
            return value.is_nan().select(if_missing, (value < 0).select(-magnitude, magnitude))

        def is_member(value: Term, member: Term, if_missing: Term) -> Term:
            return value.is_nan().select(if_missing, value.equals(member).cast(key_type))

        parts = []
        if ordered:
            if_missing = along_columns(missing[:ordered], key_type)
            parts.append(apply(place, picked(features[:ordered]), if_missing))
        if len(sets):
            members = along_columns(sets.T[:, None], self.element)
            if_missing = along_columns(missing[ordered:], key_type)
            hits = apply(is_member, picked(features[ordered:]), members, if_missing)
            parts.append(maximum_of(hits, [0], keep=False))
        return concatenate(parts, 1) if parts else full(b, x.resized(1, 1), key_type, 0)

    def walk(self, x: Tensor) -> Tensor:
        b, slots, keys = self.b, self.slots, self.keys(x)
        column_bits = int(slots.columns.max()).bit_length()
        link_type = I32 if len(slots.nodes) << column_bits < 2**31 else I64
        links = _table(b, slots.children << column_bits | slots.columns, link_type)
        limits = _table(b, slots.limits, self.key_type)

        def step(level: Term, slot: Term) -> Term:
            link = links.at(slot)
            key = keys.at(loop_index(b, 0), link & (1 << column_bits) - 1)
            child = link.op("arith.shrui", column_bits).cast(I32)
            return child + (key > limits.at(slot)).cast(I32)

        roots = _table(b, self.trees.ravel(), I32).broadcast_to([x.shape[0], self.trees.size])
        return self.totals(_descent([full(b, [self.depth], I32, 0)], roots, 1, step))

    def sweep(self, x: Tensor) -> Tensor:
        b, slots, (rows, features) = self.b, self.slots, x.shape
        blocks = index.ceildiv(rows, _SWEPT_ROWS)

        def in_blocks() -> Term:
            block, feature, lane = (loop_index(b, n) for n in range(3))
            return x.at(block * _SWEPT_ROWS + lane, feature)

        keys = self.keys(structured(b, [], [blocks, features, _SWEPT_ROWS], in_blocks)[0])

        def step(own: Term, column: Term, limit: Term, child: Term, slot: Term) -> Term:
            key = keys.at(loop_index(b, 0), column, loop_index(b, 2))
            return slot.equals(own).select(child + (key > limit).cast(I32), slot)

        tables = [
            _table(b, self.inner, I32),
            _table(b, slots.columns[self.inner], I32),
            _table(b, slots.limits[self.inner], self.key_type),
            _table(b, slots.children[self.inner], I32),
        ]
        roots = _table(b, self.trees.reshape(-1, 1), I32)
        roots = roots.broadcast_to([blocks, self.trees.size, _SWEPT_ROWS])
        totals = self.totals(_descent(tables, roots, 1, step))
        return totals.reshape([blocks * _SWEPT_ROWS, totals.shape[-1]]).slice(0, 0, rows)

    def totals(self, slots: Tensor) -> Tensor:
        """``slots`` has the trees along axis 1. The result lacks it, and ends with the targets."""
        b, nodes = self.b, self.slots.nodes
        slots = slots.reshape(slots.resized(1, *self.trees.shape))
        shape = [*slots.shape, self.width]
        weights = _table(b, self.weights[np.where(nodes < 0, ~nodes, -1)], self.element)
        given = slots, AffineMap.select(len(shape), range(slots.rank))
        (votes,) = structured(b, [given], shape, lambda n: weights.at(n, loop_index(b, slots.rank)))
        totals = reduce_axes(votes, [2], self.combine, self.nothing, keep=False).moveaxis(1, -2)
        return totals.reshape([*totals.shape[:-2], len(self.trees) * self.width])

    def batch(self, x: Tensor) -> Tensor:
        fewest_rows = self.inner.shape[1] / (_BRANCHES_PER_STEP * max(self.depth, 1))
        if fewest_rows > _SWEPT_ROWS or index.at_most(x.shape[0], int(fewest_rows)):
            return self.walk(x)
        if index.at_most(int(fewest_rows) + 1, x.shape[0]):
            return self.sweep(x)
        are_few = size_term(self.b, x.shape[0]) <= int(fewest_rows)
        return either(are_few, lambda: [self.walk(x)], lambda: [self.sweep(x)])[0]


def tree_ensemble(
    x: Tensor, roots: Array, branches: Branches, votes: Votes, targets: int, how: str = "sum"
) -> Tensor:
    """For each row of ``x``, which is f32 or f64, and each target: the ``sum``, the ``min`` or the
    ``max`` of the votes of the leaves that the row reaches, or 0 if there are none."""
    b, (rows, features) = x.b, x.shape
    require(branches.features.min(initial=0) >= 0, "a feature's number is negative")
    needed = int(branches.features.max(initial=-1)) + 1
    build.check(b, Requirement.at_most(needed, features, "the rows have too few features"))
    are_targets = (votes.targets >= 0) & (votes.targets < targets)
    require(targets > 0 and are_targets.all(), f"a leaf votes for none of the {targets} targets")
    ensemble = _Ensemble(x, roots, branches, votes, targets, how)
    row_bytes = 4 * ensemble.trees.size + x.element.bytes * len(ensemble.columns.features)
    size = index.round_up(max(_BATCH_BYTES // row_bytes, _FEWEST_BATCH_ROWS), _SWEPT_ROWS)

    def one_batch(number: Term, done: Tensor) -> list[Tensor]:
        first = number.value.size * size
        part = x.slice(0, first, index.minimum(rows - first, size))
        return [done.with_window([first, 0], ensemble.batch(part))]

    if index.at_most(rows, size):
        totals = ensemble.batch(x)
    else:
        (totals,) = repeat(index.ceildiv(rows, size), [x.zeros([rows, targets])], one_batch)
    if how == "sum":
        return totals
    return apply(lambda total: total.equals(ensemble.nothing).select(total.like(0), total), totals)
