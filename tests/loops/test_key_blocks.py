"""Attention that meets its keys in blocks, and shares them among threads, gives what NumPy does."""

import re

import numpy as np
import pytest
from lib_programs import check
from onnx_models import model_of, node

import ircomp
from ircomp import lib
from ircomp.backend.library import jit
from ircomp.frontends.models import module_of
from ircomp.ir import DYNAMIC, F32, Function, Label, TensorType
from ircomp.ir.core import labelled_arguments
from ircomp.lib.folding import FoldingBuilder
from ircomp.lib.heads import causal_attention
from ircomp.loops.printer import loops_text
from ircomp.pipeline import PASSES, generate, run_passes
from ircomp.sources import prepare
from ircomp.targets import Options, host_target

DEPTH = 16
LOWEST = np.finfo(np.float32).min


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def generated_for(module, **options):
    options = Options(host_target(), poison_padding=True, guard_pages=True, **options)
    generated, lowered = generate(module, options)
    loops = loops_text(lowered)
    assert "key_block" in loops
    return generated, loops


@np.errstate(invalid="ignore", over="ignore")
def attend(q, k, v, bias, clears_nan=False):
    scores = q.astype(np.float64) @ k.swapaxes(-1, -2) + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    weights /= weights.sum(-1, keepdims=True)
    return (np.where(np.isnan(weights), 0, weights) if clears_nan else weights) @ v


def exported(clears_nan):
    """As PyTorch's exporters write it. The newer one puts zero for a weight of NaN."""
    steps = [
        node("Transpose", "k", "kt", perm=[0, 2, 1]),
        node("MatMul", "q kt", "scores"),
        node("Add", "scores bias", "masked"),
        node("Softmax", "masked", "weights", axis=-1),
        node("IsNaN", "weights", "is_nan"),
        node("Where", "is_nan zero weights", "cleared"),
        node("MatMul", "cleared v" if clears_nan else "weights v", "y"),
    ]
    q, k, v, bias = normal((3, 2, DEPTH), (3, 5, DEPTH), (3, 5, DEPTH), (2, 5))
    dims = {"q": [3, "m", DEPTH], "k": [3, "n", DEPTH], "v": [3, "n", DEPTH], "bias": ["m", "n"]}
    inputs = {"q": q, "k": k, "v": v, "bias": bias}
    return ircomp.read(model_of(steps, inputs, ["y"], {"zero": np.float32(0)}, dims=dims))


@pytest.mark.parametrize("clears_nan", [False, True])
def test_blocks_and_shares_of_keys_merge_as_one_softmax(clears_nan):
    generated, loops = generated_for(exported(clears_nan))
    assert "%partials" in loops
    assert loops.count("@main #") == 1  # Few queries read their keys and values where those lie.
    q, k, v = normal((3, 7, DEPTH), (3, 1500, DEPTH), (3, 1500, DEPTH))
    bias = np.zeros((7, 1500), np.float32)
    bias[0] = np.linspace(-300, 300, 1500)  # Each block outweighs those before it.
    bias[1, :900] = bias[2] = -np.inf
    bias[3] = LOWEST
    bias[4, 1000] = np.nan
    bias[5, 700] = np.inf
    bias[6, 30:] = LOWEST
    wild = v.copy()
    wild[1, 1499, 3] = np.inf
    wild[2, 30:, 5] = 1e30
    for threads in 1, 2, 16:
        function = jit(generated, threads)["main"]
        for rows, keys, values in [(slice(7), n, v) for n in (0, 1, 67, 1500)] + [
            (slice(1, 7), 1500, wild),
            (slice(6, 7), 1500, wild),
        ]:
            given = q[:, rows], k[:, :keys], values[:, :keys], bias[rows, :keys]
            got = function(*given)
            np.testing.assert_allclose(got, attend(*given, clears_nan), 2e-4, 2e-5)
            np.testing.assert_array_equal(function(*given), got)


def test_a_plan_states_the_keys_of_a_block():
    options = Options(host_target())
    planned = str(run_passes(exported(False), PASSES, options))

    def with_keys(count):
        return ircomp.parse(re.sub(r"keys = \d+", f"keys = {count}", planned))

    assert "keys = 192" in str(run_passes(with_keys(192), PASSES, options))
    with pytest.raises(ircomp.Error, match="keys of a block must be a multiple of"):
        run_passes(with_keys(7), PASSES, options)


def test_weights_that_are_padded_with_ones_are_no_softmax():
    def build(q, k, v):
        weights = lib.softmax(lib.matmul(q, k), -1)
        padded = lib.concatenate([weights, lib.full(q.b, [9, 2], F32, 1)], 1)
        return [lib.einsum_text("iab,abd->id", [padded.reshape([9, 4, 5]), v])]

    q, k, v = normal((9, DEPTH), (DEPTH, 18), (4, 5, 32))
    rows = v.reshape(20, 32)
    expected = attend(q, k.T, rows[:18], 0) + rows[18:].sum(0)
    check(build, [q, k, v], [expected], tolerance=1e-4)


def sliding_decoder(window):
    """Two heads of queries share the keys and values, which grow as state."""
    b, names = FoldingBuilder(), ["q", "k", "v", "past_k", "past_v"]
    types = [TensorType((1, 2 if name == "q" else 1, DYNAMIC, DEPTH), F32) for name in names]

    def body(*arguments):
        q, k, v, past_k, past_v = (lib.Tensor(b, value) for value in arguments)
        k, v = (x.reshape(x.resized(2, q.shape[2])) for x in (k, v))
        k = lib.concatenate([past_k, k], 2)
        v = lib.concatenate([past_v.reshape(past_k.shape), v], 2)
        return [causal_attention(q, k, v, window, scale=1).value, k.value, v.value]

    labels = tuple(Label(name, False) for name in names)
    results = tuple(Label(name, False) for name in ("y", "now_k", "now_v"))
    block = b.block_of(labelled_arguments(types, labels), body)
    module = module_of(Function("main", block, True, None, False, labels, results))
    return prepare(module, state={"past_*": "now_*"})


def test_a_sliding_window_over_a_growing_cache():
    window, count = 150, 4400
    generated, loops = generated_for(sliding_decoder(window))
    assert "rhs = &scratch" not in loops  # The window is read where it lies.
    q, k, v = normal((1, 2, count, DEPTH), (1, 1, count, DEPTH), (1, 1, count, DEPTH))

    def expected(row):
        seen = slice(max(row + 1 - window, 0), row + 1)
        return attend(q[:, :, row : row + 1], k[:, :, seen], v[:, :, seen], 0)[:, :, 0]

    def call(program, values, first, end):
        return program["main"](q[:, :, first:end], k[:, :, first:end], values[:, :, first:end])

    for threads in 1, 3:
        program = jit(generated, threads)
        for first, end in (0, 1), (1, 4200), (4200, 4201), (4201, 4202), (4202, count):
            got = call(program, v, first, end)
            for row in {*range(first, end, 37), end - 1}:
                np.testing.assert_allclose(got[:, :, row - first], expected(row), 2e-4, 2e-5)

    # Within a call, a hidden NaN is multiplied by zero. A later call does not read it.
    program, wild = jit(generated, 1), v.copy()
    wild[:, :, 2000, 1] = np.nan
    got = call(program, wild, 0, 4200)
    assert np.isnan(got[..., 1]).all() and not np.isnan(got[..., 0]).any()
    got = call(program, wild, 4200, 4201)
    np.testing.assert_allclose(got[:, :, 0], expected(4200), 2e-4, 2e-5)


def test_a_causal_mask_with_padding_on_either_side_or_within():
    q, k, v = normal((1, 1, 700, DEPTH), (1, 1, 700, DEPTH), (1, 1, 700, DEPTH))
    steps = [
        node("Range", "zero count one", "j"),
        node("Unsqueeze", "j last", "i"),
        node("LessOrEqual", "j i", "causal"),
        node("And", "causal real", "seen"),
        node("Where", "seen nothing lowest", "bias"),
        node("Attention", "q k v bias", "y", scale=1.0),
    ]
    numbers = {"zero": 0, "count": 700, "one": 1, "last": [1]}
    constants = {name: np.int64(n) for name, n in numbers.items()}
    constants |= {"nothing": np.float32(0), "lowest": LOWEST}
    j = np.arange(700)
    model = model_of(steps, {"q": q, "k": k, "v": v, "real": j >= 0}, ["y"], constants, opset=23)
    function = jit(generated_for(ircomp.read(model))[0], 2)["main"]
    for real in j >= 0, j < 333, j >= 401, j % 97 != 5, j < 0:
        bias = np.where((j <= j[:, None]) & real, 0, LOWEST)
        np.testing.assert_allclose(function(q, k, v, real), attend(q, k, v, bias), 2e-4, 2e-5)


@pytest.mark.parametrize("hiding", [LOWEST, -1e4])
def test_huge_values_do_not_overflow_the_sums_of_hidden_keys(hiding):
    """Among themselves, the keys of a hidden block or share all have the highest weight."""
    generated, _ = generated_for(exported(False))
    q, k, v = normal((3, 2, DEPTH), (3, 3000, DEPTH), (3, 3000, DEPTH))
    bias = np.zeros((2, 3000), np.float32)
    bias[0, :2990] = bias[1, 10:] = hiding
    k[:, 10:2990] = 0
    v[:, 10:2990] = np.finfo(np.float32).max
    for threads in 1, 16:
        got = jit(generated, threads)["main"](q, k, v, bias)
        np.testing.assert_allclose(got, attend(q, k, v, bias), 2e-4, 1e-3)


@pytest.mark.parametrize("keys", [3, 1500])
def test_the_least_weights_keep_their_digits(keys):
    generated, _ = generated_for(exported(False))
    q, k, v = normal((3, 2, DEPTH), (3, keys, DEPTH), (3, keys, DEPTH))
    bias = np.full((2, keys), -85, np.float32)
    bias[:, -1] = v[:, -1] = q[:] = 0
    v = np.abs(v) * 1e30
    for threads in 1, 16:
        got = jit(generated, threads)["main"](q, k, v, bias)
        np.testing.assert_allclose(got, attend(q, k, v, bias), 1e-5)
