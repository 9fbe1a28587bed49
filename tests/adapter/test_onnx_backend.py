"""ONNX's backend interface. tests/frontends/onnx covers the ops."""

import unittest

import numpy as np
import onnx.backend.test
import pytest
from onnx.backend.test import runner
from onnx.backend.test.loader import load_model_tests
from onnx_models import model_of, node

from ircomp import onnx_backend

X = np.float32([[1, -2], [3, 4]])


def test_a_model_and_a_node():
    model = model_of([node("Neg", "x", "y"), node("Abs", "x", "z")], {"x": X}, ["y", "z"])
    prepared = onnx_backend.prepare(model)
    for inputs in (X, [X], {"x": X}):
        results = prepared.run(inputs)
        np.testing.assert_array_equal([results[0], results["z"]], [-X, abs(X)])
    (total,) = onnx_backend.run_node(node("ReduceSum", "x axes", "y"), [X, np.int64([1])])
    np.testing.assert_array_equal(total, X.sum(1, keepdims=True))
    with pytest.raises(RuntimeError, match="CUDA"):
        onnx_backend.prepare(model, "CUDA")


def test_the_runner_of_onnx(monkeypatch):
    # Making the node tests takes many seconds.
    monkeypatch.setattr(
        runner,
        "load_model_tests",
        lambda kind: load_model_tests(kind=kind) if kind == "simple" else [],
    )
    tests = onnx.backend.test.BackendTest(onnx_backend).include("test_(single_relu|sign)_model_cpu")
    tests.test_suite.run(result := unittest.TestResult())
    assert result.wasSuccessful(), result.errors
    assert sum(1 for case in tests.test_suite if "relu_model_cpu" in str(case)) == 1
    assert not [case for case, _ in result.skipped if "relu_model_cpu" in str(case)]
