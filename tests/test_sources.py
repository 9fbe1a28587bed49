"""`ircomp.build`, and libraries of several functions from several sources."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import command, output
from onnx_models import model_of, node

import ircomp

RNG = np.random.default_rng(0)
W = RNG.standard_normal((512, 1024), np.float32)
ROWS = RNG.standard_normal((40, 512), np.float32)
ONE = np.ones(2, np.float32)
COUNTER = """
util.global private mutable @total = {start} : i32
func.func private @step() -> i32 {{
  %step = arith.constant {step} : i32
  return %step : i32
}}
func.func @main() -> i32 {{
  %step = func.call @step() : () -> i32
  %old = util.global.load @total : i32
  %new = arith.addi %old, %step : i32
  util.global.store %new, @total : i32
  return %new : i32
}}"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_linear(name, rows, weight=W):
    nodes, dims = [node("MatMul", "x w", "y")], {"x": [rows, 512]}
    model = model_of(nodes, {"x": ROWS}, ["y"], {"w": weight}, dims=dims)
    onnx.save(model, f"{name}.onnx", save_as_external_data=True, location=f"{name}.data")
    return f"{name}.onnx"


def accumulating():
    nodes = [node("Add", "x past", "present"), node("Neg", "present", "y")]
    return model_of(nodes, {"x": ONE, "past": ONE}, ["y", "present"])


def test_functions_from_two_files_hold_each_weight_once():
    sources = [f"many={save_linear('a', 'batch')}", f"one={save_linear('b', 1)}"]
    output("compile", *sources, "--dim", "batch=40", "-o", "m.so")
    assert W.nbytes < Path("m.so").stat().st_size < 1.1 * W.nbytes
    program = ircomp.load("m.so")
    assert program.signatures["many"].arguments[0].shape == (40, 512)
    np.testing.assert_allclose(program["many"](ROWS), ROWS @ W, atol=1e-3)
    np.testing.assert_allclose(program["one"](ROWS[:1]), ROWS[:1] @ W, atol=1e-3)
    printed = output("opt", "b.onnx", "--until", "set-encoding")
    assert "any_rows = true" in str(ircomp.parse(printed))
    explained = json.loads(output("explain", *sources, "--json"))
    assert [x["constant_bytes"] for x in (explained, *explained["functions"])] == [W.nbytes] * 3


def test_targets_with_the_same_tiles_share_their_weights():
    ircomp.build(save_linear("a", 1), "m.so", target=["armv8-a", "armv8.2-a+dotprod"])
    assert W.nbytes < Path("m.so").stat().st_size < 1.2 * W.nbytes


def test_each_source_keeps_its_own_globals_and_functions():
    ones, tens = (ircomp.parse(COUNTER.format(start=5 * n, step=n)) for n in (1, 10))
    sources = {"step": ones, "main": tens, "again": ones}
    printed = ircomp.parse(str(ircomp.read(sources)))
    for program in (ircomp.compile(sources), ircomp.interpret(sources), ircomp.compile(printed)):
        assert list(program) == list(sources)
        assert [program[name]() for name in (*sources, *sources)] == [6, 60, 6, 7, 70, 7]


def test_state_goes_to_each_source_that_has_it():
    plain = model_of([node("Neg", "x", "y")], {"x": ONE}, ["y"])
    sources = {"a": accumulating(), "plain": plain, "b": accumulating()}
    program = ircomp.compile(sources, state={"past": "present"})
    assert [program[name](ONE)[0] for name in ("a", "a", "plain", "b", "a")] == [-1, -2, -1, -1, -3]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("a=a.onnx a.onnx", 2, "needs a name"),
        ("a=a.onnx a=a.onnx", 2, "two sources have the name a"),
        ("a=a.onnx b=absent.onnx", 1, "cannot read absent.onnx"),
        ("a=a.onnx --dim batch=1", 1, "no source has a dynamic dim 'batch'"),
        ("a=a.onnx --state past=present", 1, "no argument of any source matches 'past'"),
    ],
)
def test_bad_sources(arguments, status, message):
    save_linear("a", 1, W[:, :2])
    outcome = command("compile", *arguments.split(), "-o", "m.so")
    assert outcome.status == status and message in outcome.err


def test_build_writes_what_the_command_does():
    path = save_linear("a", "batch", W[:, :40])
    output("compile", path, "--dim", "batch=3", "--precision", "int8", "-o", "m.so")
    expected = [Path(name).read_bytes() for name in ("m.so", "m.h")]
    Path("m.so").unlink()
    ircomp.build(path, "m.so", dims={"batch": 3}, precision="int8")
    assert [Path(name).read_bytes() for name in ("m.so", "m.h")] == expected


@pytest.mark.parametrize("name", ["a.onnx", "a.data"])
def test_no_input_is_overwritten(name):
    path = save_linear("a", 1, W[:, :2])
    before = Path(name).read_bytes()
    with pytest.raises(ircomp.Error, match="cannot write"):
        ircomp.build({"f": accumulating(), "g": Path(path)}, name)
    assert command("compile", f"f={path}", "-o", name).status == 1
    assert Path(name).read_bytes() == before
