"""Each front end reads one format and builds its ops with ``ircomp.lib``.

A front end, and even the IR, is imported only once a source needs it.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ircomp.errors import Error

if TYPE_CHECKING:
    from ircomp.ir import Module

HUB_PREFIX = "hf:"
_SUFFIXES = {
    ".onnx": "onnx",
    ".ort": "onnx",
    ".pt2": "torch",
    ".gguf": "checkpoint",
    ".safetensors": "checkpoint",
}
#: An ONNX model starts with the number of its first field, and PyTorch's is a zip archive.
_STARTS = {b"\x08": "onnx", b"PK\x03\x04": "torch", b"GGUF": "checkpoint"}


def is_on_hub(source: str | os.PathLike[str]) -> bool:
    return os.fspath(source).startswith(HUB_PREFIX) and not os.path.lexists(source)


def format_of(source: object) -> str:
    """The name of the front end for a path or a model."""
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if is_on_hub(source) or os.path.isdir(source):
            return "checkpoint"
        if path.suffix.lower() in _SUFFIXES:
            return _SUFFIXES[path.suffix.lower()]
        if path.is_file() and os.access(path, os.R_OK):
            with open(path, "rb") as file:
                start = file.read(8)
            if start[4:] == b"ORTM":
                return "onnx"
            return next((name for mark, name in _STARTS.items() if start.startswith(mark)), "mlir")
        return "mlir"
    if isinstance(source, bytes | bytearray | memoryview):
        return "onnx"
    if "onnx" in sys.modules and isinstance(source, sys.modules["onnx"].ModelProto):
        return "onnx"
    if "torch" in sys.modules and isinstance(source, sys.modules["torch"].export.ExportedProgram):
        return "torch"
    raise Error(f"expected a module, a path or a model, not a {type(source).__name__}")


def read(source: object, dims: Mapping[str, int] | None = None) -> Module:
    from ircomp.frontends import pickling  # noqa: F401
    from ircomp.ir import Module

    if not isinstance(source, Module) and (format := format_of(source)) != "mlir":
        if format == "torch" and not importlib.util.find_spec("torch"):
            raise Error(f"reading {source} needs PyTorch: pip install 'ircomp[torch]'")
        module: Module = importlib.import_module(f"ircomp.frontends.{format}").read(
            source, dims or {}
        )
        return module
    if dims:
        raise Error("dims can be fixed only in ONNX and PyTorch models, not in IR")
    if not isinstance(source, Module):
        source = importlib.import_module("ircomp.frontends.mlir").read(source)
    assert isinstance(source, Module)
    return source


def with_parameters(module: Module, parameters: Any = None) -> Module:
    """``module`` with a constant for each named weight, which only MLIR text has."""
    from ircomp.ops.tensor import Parameter

    ops = (op for function in module.functions for op in function.body.walk())
    if not parameters and not any(isinstance(op.kind, Parameter) for op in ops):
        return module
    binder = importlib.import_module("ircomp.frontends.mlir.parameters")
    bound: Module = binder.bind_parameters(module, parameters)
    return bound
