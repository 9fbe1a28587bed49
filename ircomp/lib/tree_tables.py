"""Decision trees as tables in which every branch asks the same question: is a key above a limit?

A row has one integer *key* for each *column*. For a threshold, the key is the feature's place among
the floats, and a missing value gets the least or the greatest key, as the column says. For a set of
values it is 1 or 0. Nodes lie in *slots*, and the two children of a branch are neighbours. So one
step down any tree is ``slot = child[slot] + (keys[column[slot]] > limit[slot])``. A leaf leads to
itself.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from ircomp.ir import Array
from ircomp.ops.builder import require

#: Thresholds have a multiple of this many columns, so that similar trees share their code.
_ROUND_COLUMNS = 8


class Test(IntEnum):
    """How a branch compares its feature with its threshold, or with its ``members``."""

    AT_MOST, BELOW, AT_LEAST, ABOVE, EQUAL, UNEQUAL, MEMBER = range(7)


class Branches(NamedTuple):
    """An entry for each branch. A node is given as a branch's number, or as ``~leaf``."""

    features: Array
    tests: Array
    thresholds: Array
    missing_is_true: Array
    if_true: Array
    if_false: Array
    members: Mapping[int, Array]


class Votes(NamedTuple):
    """An entry for each weight that a leaf gives to a target."""

    leaves: Array
    targets: Array
    weights: Array


class Columns(NamedTuple):
    """Those of thresholds come first, and then one for each row of ``sets``, padded with NaN."""

    features: Array
    missing_keys: Array
    sets: Array


class Slots(NamedTuple):
    """The roots come first. The children of branch ``n`` follow them, at ``2 * n``."""

    #: The branch or the leaf in each slot.
    nodes: Array
    columns: Array
    limits: Array
    children: Array


class Visits(NamedTuple):
    """The slots that each tree can reach, level by level."""

    trees: Array
    slots: Array
    depth: int


def _keys(values: Array) -> Array:
    """Neighbouring floats get neighbouring integers, and both zeros the same one."""
    magnitudes = np.abs(values).view(f"i{values.itemsize}")
    return np.where(values < 0, -magnitudes, magnitudes)


def _limits(branches: Branches, dtype: np.dtype[Any]) -> Array:
    """The greatest key on the lower side of each threshold, which ``dtype`` need not hold."""
    tests, exact = branches.tests, branches.thresholds
    with np.errstate(over="ignore"):
        near = exact.astype(dtype)
    is_strict = np.isin(tests, (Test.BELOW, Test.AT_LEAST))
    limits = _keys(near) - np.where(is_strict, near >= exact, near > exact)
    infinity = _keys(np.array(np.inf, dtype))
    never_true = np.where(np.isin(tests, (Test.AT_MOST, Test.BELOW)), -infinity - 1, infinity)
    return np.where(np.isnan(exact), never_true, limits)


def _columns(
    branches: Branches, missing_is_high: Array, dtype: np.dtype[Any]
) -> tuple[Columns, Array]:
    """The distinct columns, and that of each branch."""
    is_ordered = branches.tests < Test.EQUAL
    key_range = np.iinfo(f"i{dtype.itemsize}")
    own = np.zeros(len(is_ordered), np.int64)
    kinds = branches.features * 2 + missing_is_high
    ordered, own[is_ordered] = np.unique(kinds[is_ordered], return_inverse=True)
    ordered = np.pad(ordered, (0, -len(ordered) % _ROUND_COLUMNS))
    sets: dict[tuple[int, tuple[float, ...]], int] = {}
    for branch in np.flatnonzero(~is_ordered).tolist():
        values = branches.members.get(branch, branches.thresholds[branch : branch + 1])
        with np.errstate(over="ignore"):
            possible = tuple(values[values.astype(dtype) == values].tolist())
        own[branch] = len(ordered) + sets.setdefault((int(kinds[branch]), possible), len(sets))
    padded = np.full(
        (len(sets), max((len(values) for _, values in sets), default=0)), np.nan, dtype
    )
    for row, (_, possible) in zip(padded, sets):
        row[: len(possible)] = possible
    of_sets = np.array([kind for kind, _ in sets], np.int64)
    missing = [np.where(ordered % 2, key_range.max, key_range.min), of_sets % 2]
    features = np.concatenate([ordered, of_sets]) // 2
    return Columns(features, np.concatenate(missing).astype(key_range.dtype), padded), own


def lay_out(roots: Array, branches: Branches, dtype: np.dtype[Any]) -> tuple[Columns, Slots]:
    """For features of that float type."""
    tests = branches.tests
    high_is_true = np.isin(tests, (Test.AT_LEAST, Test.ABOVE, Test.EQUAL, Test.MEMBER))
    missing_is_true = branches.missing_is_true | (tests == Test.UNEQUAL)
    columns, own = _columns(branches, missing_is_true == high_is_true, dtype)
    limits = np.where(tests < Test.EQUAL, _limits(branches, dtype), 0)
    pairs = np.stack([branches.if_true, branches.if_false], 1)
    nodes = np.concatenate([roots, np.where(high_is_true[:, None], pairs[:, ::-1], pairs).ravel()])
    is_leaf = nodes < 0
    entries = np.where(is_leaf, -1, nodes)  # The last entry stands for a leaf.
    return columns, Slots(
        nodes,
        np.append(own, 0)[entries],
        np.append(limits, np.iinfo(limits.dtype).max)[entries].astype(limits.dtype),
        np.where(is_leaf, np.arange(len(nodes)), len(roots) + 2 * nodes),
    )


def visits(slots: Slots, trees: int) -> Visits:
    """Branches may share a child. A slot then comes once for each level at which it is reached."""
    count, levels = len(slots.nodes), list[Array]()
    level = np.arange(trees) * (count + 1)
    seen = np.zeros(count, bool)
    while len(level):
        levels.append(level)
        tree, slot = np.divmod(level, count)
        seen[slot] = True
        require(len(levels) <= np.count_nonzero(seen), "a tree has a cycle")
        first = (tree * count + slots.children[slot])[slots.nodes[slot] >= 0]
        level = np.unique(np.concatenate([first, first + 1]))
    tree, slot = np.divmod(np.concatenate(levels), count)
    return Visits(tree, slot, len(levels) - 1)


def by_group(groups: Array, items: Array, count: int, fill: int) -> Array:
    """A row with the items of each group, in their order, and ``fill`` after them."""
    order = np.argsort(groups, kind="stable")
    sizes = np.bincount(groups, minlength=count)
    table = np.full((count, sizes.max(initial=1)), fill, items.dtype)
    table[np.arange(table.shape[1]) < sizes[:, None]] = items[order]
    return table
