"""Ensembles of decision trees, without jumps. Nodes are data, so code does not grow with them.

There are two ways to find the slot of each tree's leaf (see ``tree_tables``). A *walk* gathers one
node for each step down, with trees or rows in its lanes. A *sweep* has rows in its lanes and goes
through all branches of a tree in order, with no gather. It wins on small trees and many rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ircomp.ir import F32, I32, I64, AffineMap, Array, Requirement, ScalarType, index
from ircomp.lib.control import repeat
from ircomp.lib.dynamic_control import either
from ircomp.lib.formula import Term, compute, loop_index, size_term
from ircomp.lib.lookup import to_round_length
from ircomp.lib.movement import concatenate, stored
from ircomp.lib.reductions import maximum_of, reduce_axes
from ircomp.lib.tensor import Formula, Tensor, apply, constant, full, generate, structured
from ircomp.lib.tree_tables import Branches, Votes, by_group, lay_out, visits
from ircomp.ops import build
from ircomp.ops.builder import Builder, require

#: For each way to combine votes: the same for terms and in NumPy, and the value of no vote.
_COMBINERS = {
    "sum": (Term.__add__, np.add, 0.0),
    "min": (Term.min, np.minimum, math.inf),
    "max": (Term.max, np.maximum, -math.inf),
}
#: The rows that share the lanes: four vectors of AVX2.
_BLOCK_ROWS = 32
#: A leaf's weights are padded to a multiple of this many, so that no load is masked.
_VECTOR_FLOATS = 8
#: Rows go through in batches whose keys and slots take about this many bytes.
_BATCH_BYTES = 1 << 20
_FEWEST_BATCH_ROWS = 256
#: So few trees get one plain loop. Bagging and isolation forests have hundreds of such ensembles.
_FEW_TREES = 2


def _table(b: Builder, data: Array, element: ScalarType) -> Tensor:
    return constant(b, np.ascontiguousarray(data, element.dtype), element)


def _descent(inputs: Sequence[Tensor], roots: Tensor, step: Formula) -> Tensor:
    """``step(*elements, slot)`` for each column of the inputs, which have a row for each tree."""
    loops = roots.rank + 1
    maps = [AffineMap.select(loops, [1, loops - 1][-x.rank :]) for x in inputs]
    maps.append(AffineMap.select(loops, range(roots.rank)))
    # Fused with its users, the loop would take their order and their tasks.
    return stored(roots.like(compute(roots.b, [x.value for x in inputs], roots.value, maps, step)))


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
        self.depth = reached.depth
        found = self.slots.nodes[reached.slots]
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
        self.weights = weights.astype(x.element.dtype)

        inner = by_group(reached.trees[~is_leaf], reached.slots[~is_leaf], len(roots), -1)
        #: For each tree, the slots of its branches. Parents come first, and -1 fills the rest.
        self.inner = inner[self.trees.ravel()]
        #: How many rows could be walked in the time that a sweep takes for a block of them. A
        #: step of a walk for one row takes about as long as a branch of a sweep.
        self.sweep_cost = inner.shape[1] / (max(self.depth, 1))

    def keys(self, x: Tensor) -> Tensor:
        """``x`` has its features along axis 1, and the result has the columns there."""
        b, (features, missing, sets) = self.b, self.columns
        ordered = len(features) - len(sets)
        key_type = self.key_type

        def along_columns(data: Array, element: ScalarType) -> Tensor:
            return _table(b, data.reshape(*data.shape, *[1] * (x.rank - 2)), element)

        def picked(columns: Array) -> Tensor:
            given = _table(b, columns, I32), AffineMap.select(x.rank, [1])
            return structured(b, [given], x.resized(1, len(columns)), partial(x.at_loops_but, 1))[0]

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

    def _roots(self, *later_axes: int) -> Tensor:
        return _table(self.b, self.trees.reshape(-1, *later_axes), I32)

    def _walked(self, roots: Tensor, key_of: Formula) -> Tensor:
        """``key_of`` takes a column."""
        b, slots = self.b, self.slots
        column_bits = int(slots.columns.max()).bit_length()
        links = slots.children << column_bits | slots.columns
        is_packed = self.key_type is I32 and links.max() < 2**31  # One gather then gets both.
        words = links << 32 | slots.limits.view(np.uint32) if is_packed else links
        nodes = _table(b, to_round_length(words), I64)
        limits = _table(b, to_round_length(slots.limits), self.key_type)

        def step(level: Term, slot: Term) -> Term:
            node = nodes.at(slot)
            link = node.op("arith.shrui", 32).cast(I32) if is_packed else node
            limit = node.cast(I32) if is_packed else limits.at(slot)
            is_above = key_of(link & (1 << column_bits) - 1) > limit
            return link.op("arith.shrui", column_bits).cast(I32) + is_above.cast(I32)

        return _descent([full(b, [self.depth], I32, 0)], roots, step)

    def _swept(self, roots: Tensor, key_of: Formula) -> Tensor:
        def step(own: Term, column: Term, limit: Term, child: Term, slot: Term) -> Term:
            return slot.equals(own).select(child + (key_of(column) > limit).cast(I32), slot)

        tables = [
            _table(self.b, self.inner, I32),
            _table(self.b, self.slots.columns[self.inner], I32),
            _table(self.b, self.slots.limits[self.inner], self.key_type),
            _table(self.b, self.slots.children[self.inner], I32),
        ]
        return _descent(tables, roots, step)

    def row_by_row(self, x: Tensor) -> Tensor:
        keys = self.keys(x)
        roots = self._roots().broadcast_to([x.shape[0], self.trees.size])
        return self.totals(self._walked(roots, lambda at: keys.at(loop_index(self.b, 0), at)))

    def many_rows(self, x: Tensor) -> Tensor:
        b, (rows, features), trees = self.b, x.shape, self.trees.size
        blocks = index.ceildiv(rows, _BLOCK_ROWS)

        def in_blocks(block: Term, feature: Term, lane: Term) -> Term:
            return x.at(block * _BLOCK_ROWS + lane, feature)

        def key_of(block_axis: int, column: Term) -> Term:
            return keys.at(loop_index(b, block_axis), column, loop_index(b, 2))

        keys = self.keys(generate(b, [blocks, features, _BLOCK_ROWS], in_blocks))
        if self.sweep_cost < _BLOCK_ROWS:
            roots = self._roots(1).broadcast_to([blocks, trees, _BLOCK_ROWS])
            slots = self._swept(roots, partial(key_of, 0))
        else:  # A large tree stays in cache while all blocks go through it.
            roots = self._roots(1, 1).broadcast_to([trees, blocks, _BLOCK_ROWS])
            slots = self._walked(roots, partial(key_of, 1)).moveaxis(0, 1)
        totals = self.totals(slots)
        return totals.reshape([blocks * _BLOCK_ROWS, totals.shape[-1]]).slice(0, 0, rows)

    def totals(self, slots: Tensor) -> Tensor:
        """``slots`` has the trees along axis 1. The result lacks it, and ends with the targets."""
        b, nodes = self.b, self.slots.nodes
        slots = slots.reshape(slots.resized(1, *self.trees.shape))
        leaves = to_round_length(np.where(nodes < 0, ~nodes, -1))
        if self.width == 1:
            listed = self.weights[leaves]
        else:  # Most leaves of a forest are pure, so few rows differ, and they stay in cache.
            whole_rows = self.weights.view(f"V{self.weights[0].nbytes}").ravel()
            _, firsts, rows = np.unique(whole_rows, return_index=True, return_inverse=True)
            slots = stored(apply(_table(b, rows[leaves], I32).at, slots))
            spare = -self.width % min(_VECTOR_FLOATS, 1 << (self.width - 1).bit_length())
            listed = np.pad(self.weights[to_round_length(firsts)], [(0, 0), (0, spare)])
        shape = [*slots.shape, listed.shape[1]]
        weights = _table(b, listed, self.element)
        given = slots, AffineMap.select(len(shape), range(slots.rank))
        (votes,) = structured(b, [given], shape, lambda n: weights.at(n, loop_index(b, slots.rank)))
        totals = reduce_axes(votes, [2], self.combine, self.nothing, keep=False)
        totals = stored(totals).slice(-1, 0, self.width).moveaxis(1, -2)
        return totals.reshape([*totals.shape[:-2], len(self.trees) * self.width])


def _in_batches(x: Tensor, size: int, width: int, score: Callable[[Tensor], Tensor]) -> Tensor:
    """``score`` gives ``width`` columns for each of at most ``size`` rows."""
    rows = x.shape[0]
    if isinstance(rows, int) and 0 < rows <= size:
        return score(x)

    def one_batch(number: Term, done: Tensor) -> list[Tensor]:
        first = number.value.size * size
        # Where there is known to be a row, no read needs a guard.
        count = 1 if size == 1 else index.maximum(index.minimum(rows - first, size), 1)
        return [done.with_window([first, 0], score(x.slice(0, first, count)))]

    scores: Tensor = repeat(index.ceildiv(rows, size), [x.zeros([rows, width])], one_batch)[0]
    return scores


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
    size = max(_BATCH_BYTES // row_bytes, _FEWEST_BATCH_ROWS) // _BLOCK_ROWS * _BLOCK_ROWS
    one_by_one = partial(_in_batches, x, 1, targets, ensemble.row_by_row)
    together = partial(_in_batches, x, size, targets, ensemble.many_rows)
    few = min(max(1, int(ensemble.sweep_cost)), _BLOCK_ROWS)
    if len(roots) <= _FEW_TREES:
        totals = ensemble.row_by_row(x)
    elif isinstance(rows, int):
        totals = one_by_one() if rows <= few else together()
    else:
        (totals,) = either(size_term(b, rows) <= few, lambda: [one_by_one()], lambda: [together()])
    if how == "sum":
        return totals
    return apply(lambda total: total.equals(ensemble.nothing).select(total.like(0), total), totals)
