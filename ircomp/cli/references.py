"""What a source's own runtime gives, for ``ircomp check`` to compare with."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ircomp import frontends
from ircomp.errors import Error
from ircomp.ir import Array
from ircomp.report.text import printable
from ircomp.runtime.signature import Signature, checked_arguments

Feeds: TypeAlias = Mapping[str, Array]
#: From inputs by name to the runtime's name and its results.
Runtime: TypeAlias = Callable[[Feeds], tuple[str, list[Array]]]


def _onnx_runtime(path: str, feeds: Feeds) -> Any:
    runtime = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    # Its fusions of quantized ops change the results.
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return runtime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, feeds)


def _onnx_reference(path: str, feeds: Feeds) -> Any:
    from onnx.reference import ReferenceEvaluator

    with np.errstate(all="ignore"):
        return ReferenceEvaluator(path).run(None, dict(feeds))


def onnx_results(path: str, feeds: Feeds) -> tuple[str, list[Array]]:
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


def _torch_results(run: Callable[[Feeds], list[Array]], feeds: Feeds) -> tuple[str, list[Array]]:
    try:
        return "eager PyTorch", run(feeds)
    except Exception as error:  # It has many kinds.
        reason = printable(str(error))[:300]
        raise Error(f"there is nothing to compare with:\n  PyTorch: {reason}") from None


def of_source(path: str, signature: Signature) -> tuple[Runtime | None, list[Array] | None]:
    """A model's runtime, and the example inputs in its file if there are any that fit."""
    format = "mlir" if path == "-" else frontends.format_of(path)
    if format != "torch":
        return partial(onnx_results, path) if format == "onnx" else None, None
    from ircomp.frontends.torch import eager, files

    program, examples = files.load_program(path), None
    saved = eager.example_inputs(program)
    with suppress(Error, KeyError):
        examples = checked_arguments(signature, [saved[port.name] for port in signature.arguments])
    return partial(_torch_results, partial(eager.run, program)), examples
