"""``ircomp check``."""

import re
import sys

import numpy as np
import onnx
import pytest
from commands import EXAMPLES, command, output
from onnx_models import HAS_RUNTIME, model_of, node

from ircomp.frontends.onnx.readers import READERS

X = np.ones((2, 3), np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = [node("Exp", "x", "y"), node("ArgMax", "x", "best", axis=1)]
    onnx.save(model_of(nodes, {"x": X}, ["y", "best"], dims={"x": ["batch", 3]}), "m.onnx")


def test_it_prints_each_error_the_time_and_the_size():
    np.save("x.npy", X)
    lines = output("check", "m.onnx", "--input", "x=x.npy").splitlines()
    assert lines[0] == f"Against {'ONNX Runtime' if HAS_RUNTIME else 'onnx.reference'}:"
    assert re.fullmatch(r"y +2x3xf32 +\S+ +\S+ +1.000000 +agrees", lines[2])
    assert re.fullmatch(r"best +2x1xi64 +0 +0 +1.000000 +agrees", lines[3])
    assert re.fullmatch(r"[\d.]+ ms a call, .*B of weights", lines[4])


@pytest.mark.parametrize(
    ("reader", "verdict"),
    [
        (lambda x: x * x, r"DIFFERS in \d+ elements"),
        (lambda x: x.slice(1, 0, 1), "DIFFERS: expected 32x3"),
    ],
)
def test_a_disagreement_exits_with_one(reader, verdict, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setitem(READERS, "Exp", reader)
    status, out, _ = command("check", "m.onnx")
    assert status == 1 and out.startswith("Against onnx.reference, on random inputs:")
    assert re.search(f"\ny .*{verdict}.*\nbest .*agrees", out)


def test_text_is_compared_with_the_interpreter():
    assert re.match(r"Against the interpreter(?s:.*)agrees", output("check", EXAMPLES / "dense.ir"))


def test_it_says_when_nothing_else_can_run_the_model(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    onnx.save(model_of([node("com.microsoft.QuickGelu", "x", "y")], {"x": X}, ["y"]), "m.onnx")
    status, _, err = command("check", "m.onnx")
    assert status == 1 and "there is nothing to compare with:\n  onnx.reference: " in err


@pytest.mark.parametrize(
    ("last", "verdict"),
    [
        (node("Sqrt", "p", "y"), "DIFFERS in .* NaN or infinite"),
        (node("Mul", "p odd", "y"), "DIFFERS by as much as its own size"),
        (node("NonZero", "positive", "y"), "DIFFERS in its shape"),
        (node("Relu", "p", "y"), None),
    ],
)
def test_a_lower_precision_that_ruins_a_result_exits_with_one(last, verdict):
    """Half of the products are positive, but much smaller than the error of int8."""
    weights = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    x = np.float32([np.linalg.solve(weights.T.astype(float), np.tile([10, 1e-3], 32))])
    np.save("x.npy", x)
    nodes = [node("MatMul", "x w", "p"), node("Relu", "p", "positive"), last]
    constants = {"w": weights, "odd": np.float32([0, 1] * 32)}
    onnx.save(model_of(nodes, {"x": x}, ["y"], constants), "m.onnx")
    status, out, _ = command("check", "m.onnx", "--input", "x.npy", "--precision", "int8")
    assert status == (1 if verdict else 0) and re.search(verdict or r"int8 .*\d\n", out)
