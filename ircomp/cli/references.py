"""What a source's own runtime gives, for ``ircomp check`` to compare with."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import Any

import numpy as np

from ircomp.errors import Error
from ircomp.ir import Array
from ircomp.report.text import printable


def _onnx_runtime(path: str, feeds: Mapping[str, Array]) -> Any:
    runtime = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    # Its fusions of quantized ops change the results.
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return runtime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, feeds)


def _onnx_reference(path: str, feeds: Mapping[str, Array]) -> Any:
    from onnx.reference import ReferenceEvaluator

    with np.errstate(all="ignore"):
        return ReferenceEvaluator(path).run(None, dict(feeds))


def onnx_results(path: str, feeds: Mapping[str, Array]) -> tuple[str, list[Array]]:
    """The name of the runtime, and its results."""
    runtimes = {"onnx.reference": _onnx_reference}
    if importlib.util.find_spec("onnxruntime"):
        runtimes = {"ONNX Runtime": _onnx_runtime, **runtimes}
    failures = []
    for name, runtime in runtimes.items():
        try:
            return name, list(map(np.asarray, runtime(path, feeds)))
        except Exception as error:  # Each has many kinds of its own.
            failures.append(f"\n  {name}: {printable(str(error))[:300]}")
    raise Error(f"there is nothing to compare with:{''.join(failures)}")
