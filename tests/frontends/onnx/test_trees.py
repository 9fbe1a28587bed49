"""Random tree ensembles, against a walk in Python that compares in double precision."""

import operator
import random

import numpy as np
import pytest
from onnx import numpy_helper
from onnx_models import HAS_RUNTIME, assert_same, by_runtime, model_of, node, results_of

import ircomp

MODES = {
    "LEQ": operator.le, "LT": operator.lt, "GTE": operator.ge, "GT": operator.gt,
    "EQ": operator.eq, "NEQ": operator.ne, "MEMBER": lambda x, values: x in values,
}  # fmt: skip
VALUES = [-np.inf, -1e300, -2.5, -1e-45, -0.0, 0.0, 1e-45, 0.1, float(np.float32(0.1)), 3, np.inf]
FEATURES = 4


def grown(rng, depth, modes, targets, stops=0.2):
    """A leaf is a list of votes. A branch is a tuple."""
    if depth == 0 or rng.random() < stops:
        return [(rng.choice(targets), rng.randint(-8, 8) / 4)]
    mode = rng.choice(modes)
    value = rng.sample(VALUES, 3) if mode == "MEMBER" else rng.choice([*VALUES, np.nan])
    children = (grown(rng, depth - 1, modes, targets, stops) for _ in range(2))
    return rng.randrange(FEATURES), mode, value, rng.random() < 0.5, *children


def votes(tree, row):
    while isinstance(tree, tuple):
        feature, mode, value, missing_is_true, if_true, if_false = tree
        x = float(row[feature])
        tree = if_true if MODES[mode](x, value) or (missing_is_true and x != x) else if_false
    return tree


def scores(trees, x, targets, combine=sum):
    found = [[vote for tree in trees for vote in votes(tree, row)] for row in x]
    listed = [[[w for t, w in row if t == n] or [0] for n in range(targets)] for row in found]
    return np.array([list(map(combine, row)) for row in listed]).reshape(len(x), targets)


def rows(count, dtype=np.float32):
    with np.errstate(over="ignore"):
        return (
            np.random.default_rng(count).choice([*VALUES, np.nan], (count, FEATURES)).astype(dtype)
        )


def ml_model(op, outputs, x, version, **attributes):
    nodes = [node(f"ai.onnx.ml.{op}", "x", outputs, **attributes)]
    model = model_of(nodes, {"x": x}, outputs.split(), dims={"x": ["n", FEATURES]})
    model.opset_import[1].version = version
    return model


def by_ids(trees, prefix, in_order=False):
    """The attributes of the older ops. Unless ``in_order``, ids have gaps and run backwards."""
    nodes, leaves = [], []

    def add(tree, number):
        place = len(nodes)
        own = sum(x[0] == number for x in nodes) if in_order else 10**6 - 3 * place
        nodes.append((number, own, 0, "LEAF", 0.0, 0, 0, 0))
        if isinstance(tree, list):
            leaves.extend((number, own, *vote) for vote in tree)
        else:
            feature, mode, value, missing, *children = tree
            ids = [add(child, number) for child in children]
            nodes[place] = (number, own, feature, f"BRANCH_{mode}", value, int(missing), *ids)
        return own

    for number, tree in enumerate(trees):
        add(tree, number)
    names = "treeids nodeids featureids modes values missing_value_tracks_true"
    names = [f"nodes_{name}" for name in f"{names} truenodeids falsenodeids".split()]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    attributes = dict(zip(names, [*zip(*nodes), *zip(*leaves)]))
    doubles = numpy_helper.from_array(np.float64(attributes.pop("nodes_values")))
    return attributes | {"nodes_values_as_tensor": doubles}


@pytest.mark.parametrize(
    ("engine", "dtype", "depth", "aggregate", "per_tree"),
    [
        (ircomp.compile, np.float32, 5, "SUM", False),
        (ircomp.compile, np.float64, 4, "MAX", True),
        (ircomp.interpret, np.float32, 10, "MIN", False),
        (ircomp.interpret, np.float64, 3, "AVERAGE", True),
        (ircomp.interpret, np.float32, 0, "SUM", True),
    ],
)
def test_every_mode_at_the_edges_of_the_floats(engine, dtype, depth, aggregate, per_tree):
    rng, modes = random.Random(depth), list(MODES)[:-1]
    trees = [grown(rng, depth, modes, [n % 3] if per_tree else range(5), 0.05) for n in range(11)]
    attributes = by_ids(trees, "target") | {"aggregate_function": aggregate, "n_targets": 6}
    model = ml_model("TreeEnsembleRegressor", "y", rows(1, dtype), 3, **attributes)
    main = engine(model)["main"]
    combine = {"SUM": sum, "MIN": min, "MAX": max, "AVERAGE": lambda x: sum(x) / 11}[aggregate]
    for count in (0, 1, 2, 70):
        x = rows(count, dtype)
        assert_same([main(x)], [np.float32(scores(trees, x, 6, combine))])
    if engine is ircomp.compile:  # Several batches.
        np.testing.assert_array_equal(main(np.tile(x, (300, 1))), np.tile(main(x), (300, 1)))


def test_members_and_a_shared_child():
    splits, members = np.float32([0, 0, 0.1]), np.float32([3, -2.5, np.nan, 0, np.inf, np.nan])
    third = (2, "LT", float(splits[2]), False, [(0, 1)], [(1, 2)])
    tree = (0, "MEMBER", [3, -2.5], True, third, (1, "MEMBER", [0, np.inf], False, third, [(0, 4)]))
    x = rows(99)
    model = ml_model(
        "TreeEnsemble", "y", x, 5, n_targets=2, tree_roots=[0], nodes_featureids=[0, 1, 2],
        nodes_modes=numpy_helper.from_array(np.uint8([6, 6, 1])),
        nodes_splits=numpy_helper.from_array(splits),
        membership_values=numpy_helper.from_array(members),
        nodes_missing_value_tracks_true=[1, 0, 0], nodes_truenodeids=[2, 2, 0],
        nodes_trueleafs=[0, 0, 1], nodes_falsenodeids=[1, 2, 1], nodes_falseleafs=[0, 1, 1],
        leaf_targetids=[0, 1, 0], leaf_weights=numpy_helper.from_array(np.float32([1, 2, 4])),
    )  # fmt: skip
    main = ircomp.interpret(model)["main"]
    for part in (x, x[:1]):
        assert_same([main(part)], [np.float32(scores([tree], part, 2))])


@pytest.mark.skipif(not HAS_RUNTIME, reason="the conventions are ONNX Runtime's")
@pytest.mark.parametrize(
    ("classes", "targets", "transform", "base"),
    [
        (2, [0], "LOGISTIC", [0.3]),
        (2, [0], "NONE", None),
        (2, [0], "SOFTMAX", None),
        (3, [0, 1, 2], "SOFTMAX", [0.1, 0.2, 0.4]),
        (3, [0, 1, 2], "SOFTMAX_ZERO", None),
    ],
)
def test_labels_and_transforms(classes, targets, transform, base):
    rng, x = random.Random(classes), np.random.default_rng(0).normal(size=(40, 4)).astype("f")
    trees = [grown(rng, 3, ["LEQ"], [target]) for target in targets * 3]
    attributes = by_ids(trees, "class", in_order=True) | {"classlabels_int64s": [7, 3, 5][:classes]}
    with np.errstate(over="ignore"):
        values = np.float32(numpy_helper.to_array(attributes.pop("nodes_values_as_tensor")))
    attributes |= {
        "nodes_values": values.tolist(),
        "post_transform": transform,
        "base_values": base,
    }
    model = ml_model("TreeEnsembleClassifier", "label y", x, 3, **attributes)
    assert_same(results_of(ircomp.interpret(model), {"x": x}), by_runtime(model, {"x": x}))


def test_the_code_does_not_grow_with_the_nodes():
    def ops(count, depth):
        trees = [grown(random.Random(n), depth, ["LEQ"], [0], 0) for n in range(count)]
        model = ml_model(
            "TreeEnsembleRegressor", "y", rows(1), 3, n_targets=1, **by_ids(trees, "target")
        )
        return len(ircomp.read(model).functions[0].body.walk())

    assert ops(50, 6) <= ops(5, 3) + 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [10**6, 0, 0]}, "a tree has a cycle"),
        ({"nodes_truenodeids": [5, 0, 0]}, "a node that its tree does not have"),
        ({"nodes_featureids": [4, 0, 0]}, "too few features"),
        ({"nodes_featureids": [0]}, "differ in length"),
        ({"target_ids": [0, 2]}, "votes for none of the 2 targets"),
    ],
)
def test_a_damaged_tree_is_refused(change, message):
    attributes = by_ids([(0, "LT", 1, False, [(0, 1.0)], [(1, 2.0)])], "target") | change
    with pytest.raises(ircomp.Error, match=f"TreeEnsembleRegressor 'y'.*{message}"):
        ircomp.read(ml_model("TreeEnsembleRegressor", "y", rows(1), 3, n_targets=2, **attributes))
