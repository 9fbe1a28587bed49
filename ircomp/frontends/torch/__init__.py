"""PyTorch's exported programs to IR. docs/pytorch.md says what is supported."""

from __future__ import annotations

import os
from collections.abc import Mapping

from torch.export import ExportedProgram

from ircomp.frontends.torch import (  # noqa: F401  (each registers its readers)
    read_control,
    read_elementwise,
    read_images,
    read_indexing,
    read_layers,
    read_reductions,
    read_shapes,
    read_signals,
    read_solvers,
    read_strided,
    read_windows,
)
from ircomp.frontends.torch.exports import export_of
from ircomp.frontends.torch.files import load_program
from ircomp.frontends.torch.program import read_program
from ircomp.ir import Module


def read(source: str | os.PathLike[str] | ExportedProgram, dims: Mapping[str, int]) -> Module:
    """``dims`` fixes dynamic dims of the inputs, by name."""
    if isinstance(source, ExportedProgram):
        return read_program(export_of(source), "<model>", dims)
    return read_program(load_program(source), os.fspath(source), dims)
