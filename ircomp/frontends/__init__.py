"""Each front end reads one format and builds its ops with ``ircomp.lib``.

A front end is imported only once a source needs it.
"""

from __future__ import annotations

import copyreg
import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ircomp.errors import Error
from ircomp.ir import Module
from ircomp.ops.tensor import Parameter

_SUFFIXES = {".onnx": "onnx", ".pt2": "torch"}
#: An ONNX model starts with the number of its first field, and PyTorch's is a zip archive.
_STARTS = {b"\x08": "onnx", b"PK\x03\x04": "torch"}


def format_of(source: object) -> str:
    """The name of the front end for a path or a model."""
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if path.suffix.lower() in _SUFFIXES:
            return _SUFFIXES[path.suffix.lower()]
        if path.is_file() and os.access(path, os.R_OK):
            with open(path, "rb") as file:
                start = file.read(4)
            return next((name for mark, name in _STARTS.items() if start.startswith(mark)), "mlir")
        return "mlir"
    if "onnx" in sys.modules and isinstance(source, sys.modules["onnx"].ModelProto):
        return "onnx"
    if "torch" in sys.modules and isinstance(source, sys.modules["torch"].export.ExportedProgram):
        return "torch"
    raise Error(f"expected a module, a path or a model, not a {type(source).__name__}")


def read(source: object, dims: Mapping[str, int] | None = None) -> Module:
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
    ops = (op for function in module.functions for op in function.body.walk())
    if not parameters and not any(isinstance(op.kind, Parameter) for op in ops):
        return module
    binder = importlib.import_module("ircomp.frontends.mlir.parameters")
    bound: Module = binder.bind_parameters(module, parameters)
    return bound


def _as_text(module: Module) -> tuple[Any, ...]:
    return importlib.import_module("ircomp.frontends.mlir").parse, (str(module),)


copyreg.pickle(Module, _as_text)
