"""The compiler's work follows what differs in a model. It is counted here, and timed in bench/."""

import gc
import os
import re
import subprocess
import weakref

import numpy as np
import onnx
import pytest
from commands import COMMAND, EXAMPLES, command
from onnx_models import by_reference, model_of, node

import ircomp
from ircomp import pipeline, sources
from ircomp.backend.library import llvm_text
from ircomp.loops import functions
from ircomp.ops.builder import Builder
from ircomp.ops.rewrite import Rewriter
from ircomp.targets import Options, host_target

OPTIONS = Options(host_target())
WIDTH = 32
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32) / 4


def decoder(layers):
    """Each layer appends to its own cache, attends to it, and has its own weights."""
    nodes, weights = [], {}
    inputs, dims = {"x0": normal(2, WIDTH)}, {"x0": ["length", WIDTH]}
    for n in range(layers):
        weights |= {f"{name}{n}": normal(WIDTH, WIDTH) for name in ("wk", "wo")}
        inputs[f"past.{n}"], dims[f"past.{n}"] = normal(0, WIDTH), ["before", WIDTH]
        nodes += [
            node("MatMul", f"x{n} wk{n}", f"k{n}"),
            node("Concat", f"past.{n} k{n}", f"present.{n}", axis=0),
            node("Transpose", f"present.{n}", f"t{n}"),
            node("MatMul", f"x{n} t{n}", f"s{n}"),
            node("Softmax", f"s{n}", f"p{n}"),
            node("MatMul", f"p{n} present.{n}", f"a{n}"),
            node("MatMul", f"a{n} wo{n}", f"o{n}"),
            node("Add", f"x{n} o{n}", f"x{n + 1}"),
        ]
    outputs = [f"x{layers}", *(f"present.{n}" for n in range(layers))]
    return model_of(nodes, inputs, outputs, weights, dims=dims), inputs


def strided(layers):
    """Convolutions and pools on an image of any size, with a resized skip connection."""
    nodes, weights = [], {"w": normal(4, 4, 3, 3), "twice": np.float32([1, 1, 2, 2])}
    for n in range(layers):
        nodes += [
            node("Conv", f"x{n} w", f"c{n}", strides=[2, 2], pads=[1, 1, 1, 1]),
            node("AveragePool", f"c{n}", f"p{n}", kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
            node("Resize", f"p{n} - twice", f"x{n + 1}"),
        ]
    inputs = {"x0": normal(1, 4, 13, 10)}
    return model_of(nodes, inputs, [f"x{layers}"], weights, dims={"x0": [1, 4, "h", "w"]}), inputs


def saved(model, folder):
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx"


def counting(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(1) or function(*given))
    return calls


def test_a_pass_hands_on_what_it_does_not_change(tmp_path, monkeypatch):
    module = sources.prepare(saved(decoder(2)[0], tmp_path))
    module = pipeline.run_passes(module, pipeline.passes_until("clone-producers"), OPTIONS)
    verified = counting(monkeypatch, Builder, "add")
    (before,), (after,) = module.functions, Rewriter().module(module).functions
    assert after.body.walk() == before.body.walk() and not verified


@pytest.mark.parametrize("state", [None, {"past.*": "present.*"}], ids=["plain", "state"])
def test_repeated_layers_are_lowered_and_emitted_once(state, tmp_path, monkeypatch):
    lowered, work = counting(monkeypatch, functions, "lower_dispatch"), []
    for layers in (3, 12):
        lowered.clear()
        module = sources.prepare(saved(decoder(layers)[0], tmp_path), state=state)
        generated, _ = pipeline.generate(module, OPTIONS)
        steps = re.findall(r"^define .*@(?:step|dispatch)\.", llvm_text(generated), re.M)
        work.append((len(lowered), len(steps), llvm_text(generated).count("\n")))
    (*few, short), (*many, long) = work
    assert few == many and all(few) and long < 1.1 * short


def test_shared_steps_keep_each_layer_apart(tmp_path):
    model, inputs = decoder(5)
    program = ircomp.compile(saved(model, tmp_path), state={"past.*": "present.*"})
    for length in (3, 1, 2):
        inputs["x0"] = normal(length, WIDTH)
        expected, *caches = by_reference(model, inputs)
        np.testing.assert_allclose(program["main"](inputs["x0"]), expected, atol=1e-4)
        inputs |= {f"past.{n}": cache for n, cache in enumerate(caches)}


def test_a_shared_dispatch_reports_the_layer_that_failed(tmp_path):
    nodes = [node("Gather", f"table{n} i{n}", f"y{n}", name=f"layer{n}") for n in range(3)]
    inputs = {f"i{n}": np.int64([0, 3]) for n in range(3)}
    tables = {f"table{n}": normal(4, 8) for n in range(3)}
    main = ircomp.compile(saved(model_of(nodes, inputs, ["y0", "y1", "y2"], tables), tmp_path))[
        "main"
    ]
    for n in range(3):
        with pytest.raises(ircomp.Error, match=f"layer{n}"):
            main(**inputs | {f"i{n}": np.int64([0, 4])})


def test_a_deep_network_on_images_of_any_size(tmp_path):
    model, inputs = strided(8)
    main = ircomp.compile(saved(model, tmp_path))["main"]
    for x in (inputs["x0"], normal(1, 4, 1, 37)):
        (expected,) = by_reference(model, {"x0": x})
        np.testing.assert_allclose(main(x), expected, 1e-4, 1e-4)


def test_sizes_do_not_keep_a_model_alive(tmp_path):
    module = sources.prepare(saved(strided(2)[0], tmp_path))
    pipeline.generate(module, OPTIONS)
    constants = (
        op.kind.source for op in module.functions[0].body.ops if hasattr(op.kind, "source")
    )
    weights = weakref.ref(next(data.held for data in constants if data.size > 100))
    del module, constants
    gc.collect()
    assert weights() is None


@pytest.mark.slow
def test_a_library_depends_on_neither_the_process_nor_its_cores(tmp_path):
    source, libraries = saved(strided(3)[0], tmp_path), set()
    for seed, cores in enumerate([os.sched_getaffinity(0), [min(os.sched_getaffinity(0))]]):
        subprocess.run(
            [*COMMAND, "compile", source, "-o", tmp_path / "m.so"],
            env=os.environ | {"PYTHONHASHSEED": str(seed)},
            preexec_fn=lambda cores=cores: os.sched_setaffinity(0, cores),
            check=True,
        )
        libraries.add((tmp_path / "m.so").read_bytes())
    assert len(libraries) == 1


def test_timings_name_each_stage_and_add_up(tmp_path):
    outcome = command("compile", EXAMPLES / "dense.ir", "-o", tmp_path / "m.so", "--timings")
    rows = {line.split()[0]: float(line.split()[1]) for line in outcome.err.splitlines()}
    passes = [entry.name for entry in pipeline.PASSES]
    assert list(rows) == ["read", *passes, "lower-and-emit", "machine-code", "total"]
    assert rows.pop("total") == pytest.approx(sum(rows.values()), abs=0.001 * len(rows))
