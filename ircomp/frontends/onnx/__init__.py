"""ONNX models to IR. docs/onnx.md says what is supported."""

from __future__ import annotations

import os
from collections.abc import Mapping

from onnx import ModelProto

from ircomp.frontends.onnx import (  # noqa: F401  (each registers its readers)
    read_attention,
    read_control,
    read_elementwise,
    read_features,
    read_fused,
    read_images,
    read_indexing,
    read_layers,
    read_linear_models,
    read_quantized,
    read_reductions,
    read_runtime_attention,
    read_sequences,
    read_shapes,
    read_signals,
    read_trees,
    read_windows,
)
from ircomp.frontends.onnx.files import ModelFiles, parsed
from ircomp.frontends.onnx.model import read_model
from ircomp.ir import Module


def read(source: str | os.PathLike[str] | bytes | ModelProto, dims: Mapping[str, int]) -> Module:
    """``dims`` fixes dynamic dims of the inputs, by name."""
    if isinstance(source, bytes | bytearray | memoryview):
        source = parsed(bytes(source), "<model>")
    if isinstance(source, ModelProto):
        return read_model(source, "<model>", None, dims)
    files = ModelFiles(source)
    return read_model(files.model(), os.fspath(source), files, dims)
