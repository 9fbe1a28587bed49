"""The tree ensembles of ``ai.onnx.ml``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ircomp.frontends.onnx.classical import (
    POST_TRANSFORMS,
    Listed,
    best_label,
    binary_label,
    binary_scores,
    data_of,
    integers_or_strings,
    ml,
    rows_of_features,
    table,
    transformed,
)
from ircomp.frontends.onnx.readers import Node, choice, reads
from ircomp.ir import F32, Array
from ircomp.lib.tensor import Tensor
from ircomp.lib.tree_tables import Branches, Test, Votes
from ircomp.lib.trees import tree_ensemble
from ircomp.ops.builder import require

_LEAF = -1
_MODES = {
    "BRANCH_LEQ": Test.AT_MOST, "BRANCH_LT": Test.BELOW, "BRANCH_GTE": Test.AT_LEAST,
    "BRANCH_GT": Test.ABOVE, "BRANCH_EQ": Test.EQUAL, "BRANCH_NEQ": Test.UNEQUAL, "LEAF": _LEAF,
}  # fmt: skip
#: In the order of TreeEnsemble's numbers for them.
_AGGREGATES = {"AVERAGE": "sum", "SUM": "sum", "MIN": "min", "MAX": "max"}


class _Forest(NamedTuple):
    roots: Array
    branches: Branches
    votes: Votes

    def scores(self, x: Tensor, targets: int, aggregate: str = "SUM") -> Tensor:
        how = choice(_AGGREGATES, aggregate)
        rows = rows_of_features(x, keeps_doubles=True)
        totals = tree_ensemble(rows, self.roots, self.branches, self.votes, targets, how)
        return totals / len(self.roots) if aggregate == "AVERAGE" else totals


def _columns(what: str, *lists: Listed) -> list[Array]:
    require(len(set(map(len, lists))) == 1, f"the attributes of its {what} differ in length")
    return list(map(np.asarray, lists))


def _flags(given: Listed, count: int) -> Array:
    return np.asarray(given, bool) if len(given) else np.zeros(count, bool)


def _from_ids(nodes: Sequence[Listed], modes: Sequence[str], votes: Sequence[Listed]) -> _Forest:
    """From lists in which a node goes by its tree's id and its own. A tree starts with its root."""
    codes = {mode: choice(_MODES, mode) for mode in set(modes)}
    trees, ids, features, values, if_true, if_false, missing, tests = _columns(
        "nodes", *nodes[:-1], _flags(nodes[-1], len(modes)), [codes[mode] for mode in modes]
    )
    require(len(trees), "it has no trees")
    *voters, targets, weights = _columns("leaves", *votes)
    tree_ids, roots = np.unique(trees, return_index=True)
    node_ids = np.unique(ids)

    def key(tree: Array, node: Array) -> Array:
        return np.searchsorted(tree_ids, tree) * len(node_ids) + np.searchsorted(node_ids, node)

    keys, order = np.unique(key(trees, ids), return_index=True)
    require(len(keys) == len(ids), "two nodes of a tree have the same id")
    is_branch = tests != _LEAF
    numbers = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))

    def number(tree: Array, node: Array) -> Array:
        found = order[np.searchsorted(keys, key(tree, node)).clip(max=len(keys) - 1)]
        exist = (trees[found] == tree) & (ids[found] == node)
        require(exist.all(), "it refers to a node that its tree does not have")
        return np.asarray(numbers[found])

    branches = Branches(
        features[is_branch],
        tests[is_branch],
        values[is_branch].astype(np.float64),
        missing[is_branch],
        number(trees[is_branch], if_true[is_branch]),
        number(trees[is_branch], if_false[is_branch]),
        members={},
    )
    leaves = ~number(*voters)
    counts = leaves >= 0  # Old converters give weights to branches too.
    targets = targets[counts].astype(np.int64)
    return _Forest(numbers[roots], branches, Votes(leaves[counts], targets, weights[counts]))


def _with_base(node: Node, scores: Tensor, base: Array) -> Tensor:
    require(len(base) in (0, 1, scores.shape[1]), f"expected {scores.shape[1]} base values")
    return (scores + table(node, base, scores.element) if len(base) else scores).to(F32)


@reads(ml("TreeEnsembleRegressor"))
def tree_regressor(
    x: Tensor, *, node: Node, n_targets: int, aggregate_function: str, post_transform: str,
    nodes_treeids: Listed, nodes_nodeids: Listed, nodes_featureids: Listed,
    nodes_modes: Sequence[str], nodes_truenodeids: Listed, nodes_falsenodeids: Listed,
    nodes_values: Listed = (), nodes_values_as_tensor: Tensor | None = None,
    nodes_missing_value_tracks_true: Listed = (),
    nodes_hitrates: Listed = (), nodes_hitrates_as_tensor: Tensor | None = None,
    target_treeids: Listed, target_nodeids: Listed, target_ids: Listed,
    target_weights: Listed = (), target_weights_as_tensor: Tensor | None = None,
    base_values: Listed = (), base_values_as_tensor: Tensor | None = None,
) -> Tensor:  # fmt: skip
    values = data_of(nodes_values_as_tensor or nodes_values)
    weights = data_of(target_weights_as_tensor or target_weights)
    nodes = [nodes_treeids, nodes_nodeids, nodes_featureids, values]
    nodes += [nodes_truenodeids, nodes_falsenodeids, nodes_missing_value_tracks_true]
    forest = _from_ids(nodes, nodes_modes, [target_treeids, target_nodeids, target_ids, weights])
    if n_targets == 1:  # skl2onnx repeats the votes for decision paths, and relies on this.
        _, firsts = np.unique(forest.votes.leaves, return_index=True)
        forest = forest._replace(votes=Votes(*(column[firsts] for column in forest.votes)))
    scores = forest.scores(x, n_targets, aggregate_function)
    base = data_of(base_values_as_tensor or base_values)
    return transformed(_with_base(node, scores, base), post_transform)


@reads(ml("TreeEnsembleClassifier"))
def tree_classifier(
    x: Tensor, *, node: Node, post_transform: str,
    classlabels_int64s: Listed = (), classlabels_strings: Sequence[str] = (),
    nodes_treeids: Listed, nodes_nodeids: Listed, nodes_featureids: Listed,
    nodes_modes: Sequence[str], nodes_truenodeids: Listed, nodes_falsenodeids: Listed,
    nodes_values: Listed = (), nodes_values_as_tensor: Tensor | None = None,
    nodes_missing_value_tracks_true: Listed = (),
    nodes_hitrates: Listed = (), nodes_hitrates_as_tensor: Tensor | None = None,
    class_treeids: Listed, class_nodeids: Listed, class_ids: Listed,
    class_weights: Listed = (), class_weights_as_tensor: Tensor | None = None,
    base_values: Listed = (), base_values_as_tensor: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    values = data_of(nodes_values_as_tensor or nodes_values)
    weights = data_of(class_weights_as_tensor or class_weights)
    nodes = [nodes_treeids, nodes_nodeids, nodes_featureids, values]
    nodes += [nodes_truenodeids, nodes_falsenodeids, nodes_missing_value_tracks_true]
    forest = _from_ids(nodes, nodes_modes, [class_treeids, class_nodeids, class_ids, weights])
    labels = integers_or_strings(node, classlabels_int64s, classlabels_strings, "labels")
    classes = len(classlabels_strings) or len(classlabels_int64s)
    base = data_of(base_values_as_tensor or base_values)
    if classes != 2 or np.any(class_ids):
        scores = _with_base(node, forest.scores(x, classes), base)
        return best_label(labels, scores), transformed(scores, post_transform)

    # The one score is the second class's. ONNX Runtime takes it for a probability if it can be.
    score = _with_base(node, forest.scores(x, 1), base[:1])
    total = 1 if weights.min(initial=0) >= 0 else 0
    return binary_label(labels, score, total / 2), binary_scores(score, total, post_transform)


@reads(ml("TreeEnsemble"))
def tree_ensemble_by_places(
    x: Tensor, *, n_targets: int, aggregate_function: int, post_transform: int, tree_roots: Listed,
    nodes_featureids: Listed, nodes_modes: Tensor, nodes_splits: Tensor,
    nodes_truenodeids: Listed, nodes_trueleafs: Listed,
    nodes_falsenodeids: Listed, nodes_falseleafs: Listed,
    nodes_missing_value_tracks_true: Listed = (), nodes_hitrates: Tensor | None = None,
    membership_values: Tensor | None = None, leaf_targetids: Listed, leaf_weights: Tensor,
) -> Tensor:  # fmt: skip
    features, tests, splits, missing, *ways = _columns(
        "nodes", nodes_featureids, data_of(nodes_modes), data_of(nodes_splits),
        _flags(nodes_missing_value_tracks_true, len(nodes_featureids)),
        nodes_truenodeids, nodes_trueleafs, nodes_falsenodeids, nodes_falseleafs,
    )  # fmt: skip
    targets, weights = _columns("leaves", leaf_targetids, data_of(leaf_weights))
    require(len(tree_roots), "it has no trees")
    require(np.isin(tests, list(Test)).all(), "a node has an unknown mode")
    require(0 <= aggregate_function < len(_AGGREGATES), "its aggregate function is unknown")
    require(0 <= post_transform < len(POST_TRANSFORMS), "its post transform is unknown")

    def numbers(places: Array, are_leaves: Array) -> Array:
        exist = (places >= 0) & (places < np.where(are_leaves, len(targets), len(tests)))
        require(exist.all(), "it refers to a node that it does not have")
        return np.where(are_leaves, ~places, places)

    listed = data_of(membership_values).astype(np.float64)
    sets = np.split(listed, np.flatnonzero(np.isnan(listed)) + 1)
    askers = np.flatnonzero(tests == Test.MEMBER).tolist()
    require(len(sets) >= len(askers), "it has too few sets of members")
    branches = Branches(
        features, tests, splits.astype(np.float64), missing,
        numbers(*ways[:2]), numbers(*ways[2:]), dict(zip(askers, sets)),
    )  # fmt: skip
    votes = Votes(np.arange(len(targets)), targets, weights)
    forest = _Forest(numbers(np.asarray(tree_roots), np.array(False)), branches, votes)
    scores = forest.scores(x, n_targets, list(_AGGREGATES)[aggregate_function])
    return transformed(scores, list(POST_TRANSFORMS)[post_transform]).to(x.element)
