"""Attention skips the keys that a mask hides, and gives what NumPy does."""

import numpy as np
import pytest
from lib_programs import module_for
from onnx_models import by_reference, model_of, node

import ircomp
from ircomp import lib
from ircomp.backend.library import jit
from ircomp.loops.printer import loops_text
from ircomp.pipeline import PASSES, generate, run_passes
from ircomp.targets import Options, host_target

LOWEST = np.finfo(np.float32).min


def skipping(module):
    """Skipping never shows in a result, so it is looked for in the loops."""
    generated, lowered = generate(module, Options(host_target(), poison_padding=True))
    assert "let end" in loops_text(lowered)
    return jit(generated, 2)["main"]


@np.errstate(invalid="ignore")
def attend(q, k, v, bias):
    scores = q.astype(np.float64) @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]) + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def factors(queries, keys, heads=2, shared=2):
    rng = np.random.default_rng(0)
    shapes = (1, heads, queries, 24), (1, shared, keys, 24), (1, shared, keys, 24)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def masks(queries, keys):
    i, j = np.ogrid[keys - queries : keys, :keys]
    rng = np.random.default_rng(1)
    causal, sliding, holes = j <= i, (j <= i) & (j > i - 37), rng.random((queries, keys)) < 0.1
    found = [causal, sliding, j < 5, j >= keys - 3, (j > 70) & (j < 99), holes | (j == 80), j >= 0]
    return [np.broadcast_to(mask, (queries, keys)).copy() for mask in found]


def exported(q, k, v, how, dims):
    """As exporters write it, with a mask that is added or one that selects."""
    steps = [
        node("Transpose", "k", "kt", perm=[0, 1, 3, 2]),
        node("MatMul", "q kt", "products"),
        node("Mul", "products scale", "scores"),
        node("Add", "scores mask", "masked")
        if how == "added"
        else node("Where", "mask scores lowest", "masked"),
        node("Softmax", "masked", "weights", axis=-1),
        node("MatMul", "weights v", "y"),
    ]
    mask = np.zeros((q.shape[2], k.shape[2]), np.float32 if how == "added" else bool)
    constants = {"scale": np.float32(24**-0.5), "lowest": LOWEST}
    return model_of(steps, {"q": q, "k": k, "v": v, "mask": mask}, ["y"], constants, dims=dims)


DYNAMIC = {"q": [1, 2, "m", 24], "k": [1, 2, "n", 24], "v": [1, 2, "n", 24], "mask": ["m", "n"]}


@pytest.mark.parametrize(
    ("how", "queries", "keys", "dims"),
    [("added", 200, 211, None), ("selects", 1, 1100, None), ("added", 105, 1100, DYNAMIC)],
)
def test_any_mask_gives_the_right_result(how, queries, keys, dims):
    q, k, v = factors(queries, keys)
    function = skipping(ircomp.read(exported(q, k, v, how, dims)))
    for seen in masks(queries, keys):
        bias = np.where(seen, np.float32(0), LOWEST)
        mask = bias if how == "added" else seen
        expected = attend(q, k, v, bias)
        np.testing.assert_allclose(function(q, k, v, mask), expected, 1e-4, 1e-5)
        for key, outlier in (0, np.nan), (keys - 1, np.inf), (keys // 2, 1e30):
            wild_k, wild_v = k.copy(), v.copy()
            wild_k[0, 0, key, 23], wild_v[0, 1, key, 17] = outlier, outlier
            # A mask that selects drops the score of a hidden key, but not its value.
            is_dropped = how == "selects" and not seen[0, key]
            wanted = attend(q, k if is_dropped else wild_k, wild_v, bias)
            np.testing.assert_allclose(function(q, wild_k, wild_v, mask), wanted, 1e-4, 1e-5)


def test_a_huge_score_outweighs_its_mask():
    q, k, v = factors(9, 150)
    function = skipping(ircomp.read(exported(q, k, v, "added", None)))
    bias = np.where(np.tri(9, 150, dtype=bool), np.float32(0), np.float32(-1e30))
    k[0, 0, 140] *= 1e33
    q[0, 1, 4] *= 1e33
    np.testing.assert_allclose(function(q, k, v, bias), attend(q, k, v, bias), 1e-4, 1e-5)


def test_a_second_mask_that_undoes_the_first():
    def masked(q, k, v, *masks):
        return [lib.attention(q, k, v, masks)]

    q, k, v = factors(9, 150)
    bias = np.where(np.tri(9, 150, dtype=bool), np.float32(0), -np.inf)
    other = np.zeros_like(bias)
    other[3, 120] = np.nan
    found = skipping(module_for(masked, [q, k, v, bias, other]))(q, k, v, bias, other)
    np.testing.assert_allclose(found, attend(q, k, v, bias + other), 1e-4, 1e-5)


def _masked_layer(n, *scoring):
    """``scoring`` makes ``s`` of the products ``p``, and the mask is added to that."""
    return [
        node("MatMul", f"q{n} k{n}", f"p{n}"),
        *scoring,
        node("Add", f"s{n} mask", f"m{n}"),
        node("Softmax", f"m{n}", f"w{n}", axis=-1),
        node("MatMul", f"w{n} v{n}", f"y{n}"),
    ]


def _layer_inputs(*layers):
    q, k, v = (x[0, 0] for x in factors(9, 150))
    inputs = {f"{name}{n}": x for n in layers for name, x in zip("qkv", (q, k.T.copy(), v))}
    return inputs | {"mask": np.where(np.tri(9, 150, dtype=bool), np.float32(0), -np.inf)}


@pytest.mark.parametrize("op", ["Mul", "Div", "Sub", "Pow"])
def test_a_score_that_is_nan_under_an_added_mask_spoils_its_row(op):
    inputs = _layer_inputs(0) | {"by_key": np.ones(150, np.float32)}
    model = model_of(_masked_layer(0, node(op, "p0 by_key", "s0")), inputs, ["y0"])
    module = ircomp.read(model)
    function = ircomp.compile(module)["main"] if op == "Pow" else skipping(module)
    for number in 1, 0, 0.5, np.nan, -np.inf:
        inputs["by_key"][140] = number
        with np.errstate(all="ignore"):
            (expected,) = by_reference(model, inputs)
        np.testing.assert_allclose(function(**inputs), expected, 1e-4, 1e-5)


@pytest.mark.parametrize(("op", "skips"), [("Tanh", "true"), ("Exp", "false")])
def test_the_plan_skips_no_keys_if_a_score_can_always_outweigh_its_mask(op, skips):
    model = model_of(_masked_layer(0, node(op, "p0", "s0")), _layer_inputs(0), ["y0"])
    planned = run_passes(ircomp.read(model), PASSES, Options(host_target()))
    assert f"skips_hidden_keys = {skips}" in str(planned)


def test_a_layer_does_not_trust_its_bias_because_an_earlier_one_was_moderate():
    biases = {f"b{n}": np.random.default_rng(n).random((9, 150), np.float32) for n in (0, 1)}
    biases["b1"][3, 140] = np.nan
    steps = [x for n in (0, 1) for x in _masked_layer(n, node("Add", f"p{n} b{n}", f"s{n}"))]
    inputs = _layer_inputs(0, 1)
    model = model_of(steps, inputs, ["y0", "y1"], biases)
    got = skipping(ircomp.read(model))(**inputs)
    np.testing.assert_allclose(got, by_reference(model, inputs), 1e-4, 1e-5)


def test_a_row_that_sees_nothing_weighs_all_keys_evenly():
    q, k, v = factors(9, 150)
    bias = np.where(np.arange(150) < np.arange(9)[:, None], np.float32(0), LOWEST)
    got = ircomp.compile(exported(q, k, v, "added", None))["main"](q, k, v, bias)
    np.testing.assert_allclose(got[:, :, 0], v.mean(2), 1e-4, 1e-5)
    np.testing.assert_allclose(got[:, :, 1:], attend(q, k, v, bias)[:, :, 1:], 1e-4, 1e-5)


def test_a_mask_that_is_computed_with_heads_that_share_their_keys():
    def causal(q, k, v):
        return [lib.attention(q, k, v, [lib.causal_mask(q.b, q.shape[2], k.shape[2])])]

    q, k, v = factors(70, 300, heads=4)
    bias = np.where(np.tri(70, 300, dtype=bool), 0, -np.inf)
    expected = attend(q, k.repeat(2, 1), v.repeat(2, 1), bias)
    k[:, :, 70:], v[:, :, 70:] = np.nan, 1e30
    got = skipping(module_for(causal, [q, k, v]))(q, k, v)
    np.testing.assert_allclose(got, expected, 1e-4, 1e-5)


def test_weights_that_are_changed_after_the_mask_are_all_used():
    q, k, v = factors(9, 150)
    model = exported(q, k, v, "added", None)
    model.graph.node[-1].input[0] = "lifted"
    model.graph.node.insert(5, node("Add", "weights scale", "lifted"))
    bias = np.where(np.tri(9, 150, dtype=bool), np.float32(0), LOWEST)
    expected = attend(q, k, v, bias) + 24**-0.5 * v.sum(2, keepdims=True)
    np.testing.assert_allclose(ircomp.compile(model)["main"](q, k, v, bias), expected, 1e-4, 1e-4)


def test_heads_that_lie_inside_the_queries():
    """The innermost shared loop is then a batch, and the one outside it has the rows."""

    def attention(q, k, v):
        scores = lib.einsum_text("ihd,jhd->hij", [q, k])
        return [lib.einsum_text("hij,jhd->ihd", [lib.softmax(scores, -1), v])]

    given = [np.ascontiguousarray(x[0].swapaxes(0, 1)) for x in factors(20, 30, 4, 4)]
    found = ircomp.compile(module_for(attention, given))["main"](given[0] * 24**-0.5, *given[1:])
    expected = attend(*factors(20, 30, 4, 4), 0)[0].swapaxes(0, 1)
    np.testing.assert_allclose(found, expected, atol=1e-5)
