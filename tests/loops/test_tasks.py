"""How a product is cut into tasks: any number of threads gives NumPy's result, to the same bits."""

from dataclasses import replace

import numpy as np
import pytest
from both_ways import random
from commands import ROOT
from onnx_models import assert_same, by_reference, model_of, node

import ircomp
from ircomp.backend.library import jit
from ircomp.ir import index
from ircomp.pipeline import generate
from ircomp.plan.blocking import THREADS, evaluate
from ircomp.runtime.library import Compiled
from ircomp.targets import Choice, Options, host_target

OPTIONS = Options(host_target(), poison_padding=True, guard_pages=True)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def compiled(source):
    """Its function for several numbers of threads, and the versions of its last dispatch."""
    generated, (lowered,) = generate(ircomp.read(source), OPTIONS)
    image = jit(generated, 1)._contexts.image
    functions = [Compiled(image, threads)["main"] for threads in (1, 2, 3, 16)]
    return functions, [*lowered.dispatches.values()][-1]


def tasks_of(launch, threads, size=1):
    """With every dynamic extent at ``size``."""
    tasks = evaluate(launch.tasks, {THREADS: threads})
    return index.substitute(tasks, dict.fromkeys(index.leaves(tasks), size))


@pytest.fixture(scope="module")
def dynamic():
    return compiled(ROOT / "examples" / "dynamic_matmul.ir")[0]


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        *[(1100, 30, 2), (2100, 5, 8), (2100, 3, 7), (700, 75, 33), (7, 21, 3)],  # Part of a tile.
        *[(5, 20, 3001), (2, 9, 1024), (13, 33, 1500)],  # Pieces of K.
        *[(300, 1, 900), (1, 700, 300), (131, 3, 900), (100, 273, 130), (50, 600, 70)],
    ],
)
def test_dynamic_extents(dynamic, m, n, k):
    a, b = random(m, k), random(k, n)
    assert all(np.array_equal(function(a, b), a @ b) for function in dynamic)
    a, b = normal(m, k), normal(k, n)
    assert len({function(a, b).tobytes() for function in dynamic}) == 1


@pytest.mark.parametrize("dims", [None, ["rows", 4099]])
def test_a_small_result_of_long_sums_is_cut_along_k(dims):
    inputs = {"x": normal(2, 4099)}
    constants = {"w": normal(4099, 40) / 64, "b": normal(40)}
    steps = [node("Gemm", "x w b", "p"), node("Tanh", "p", "y")]
    model = model_of(steps, inputs, ["y"], constants, dims={"x": dims})
    functions, versions = compiled(model)
    results = [function(**inputs) for function in functions]
    assert_same(results[:1], by_reference(model, inputs))
    assert len({result.tobytes() for result in results}) == 1
    summing, _ = versions[0].launches
    assert tasks_of(summing, 16) >= 14


def test_a_convolution_of_bytes_is_cut_between_its_taps():
    inputs, constants = (
        {"x": random(1, 128, 2, 2, dtype=np.int8)},
        {"w": random(16, 128, 3, 3, dtype=np.int8)},
    )
    model = model_of([node("ConvInteger", "x w", "y", pads=[1] * 4)], inputs, ["y"], constants)
    functions, (version,) = compiled(model)
    assert len(version.launches) == 2
    for function in functions:
        assert_same([function(**inputs)], by_reference(model, inputs))


@pytest.mark.parametrize(("m", "n", "k"), [(784, 64, 128), (196, 272, 1024), (49, 512, 512)])
def test_sixteen_threads_get_equal_numbers_of_tasks_or_many(m, n, k):
    inputs = {"x": random(m, k)}
    model = model_of([node("MatMul", "x w", "y")], inputs, ["y"], {"w": random(k, n)})
    functions, (version,) = compiled(model)
    tasks = tasks_of(version.launches[0], 16)
    assert tasks % 16 == 0 or tasks >= 32
    assert all(np.array_equal(f(**inputs), inputs["x"] @ random(k, n)) for f in functions)


@pytest.mark.parametrize("m", [33, 38])
def test_blocks_of_rows_that_differ_in_height(m):
    """The rows are too few for threads to matter, so the uneven cut is made at compile time."""
    tuning = (("*", Choice(vectors=2, rows=5, columns=16)),)
    target = replace(host_target(), tuning=tuning, l2_bytes=4096, smallest_task=1)
    x, w = random(m, 40), random(40, 48)
    model = model_of([node("MatMul", "x w", "y")], {"x": x}, ["y"], {"w": w})
    generated, _ = generate(ircomp.read(model), replace(OPTIONS, target=target))
    np.testing.assert_array_equal(jit(generated, 2)["main"](x), x @ w)
