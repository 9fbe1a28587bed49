"""MLIR text to IR. ``str(module)`` goes the other way."""

from __future__ import annotations

import io
import os
from typing import IO

from ircomp.errors import Error, Location
from ircomp.frontends import pickling  # noqa: F401
from ircomp.frontends.mlir import (  # noqa: F401  (each registers its readers)
    read_attention,
    read_contractions,
    read_control,
    read_core,
    read_indexed,
    read_linalg,
    read_outlined,
    read_quantized,
    read_scalars,
    read_sorting,
    read_tensor,
    read_transforms,
    read_util,
)
from ircomp.frontends.mlir.module import ModuleReader
from ircomp.frontends.mlir.text import parse_items
from ircomp.ir import Module


def read_stream(file: IO[bytes], name: str) -> Module:
    source, items = parse_items(file, name)
    try:
        return ModuleReader(source).read(items)
    except RecursionError:
        raise Error("calls and regions nest too deeply", Location(name, 1, 1)) from None


def parse(text: str, name: str = "<text>") -> Module:
    """Parse and verify MLIR text. ``name`` stands for the file in error messages."""
    return read_stream(io.BytesIO(text.encode(errors="replace")), name)


def read(path: str | os.PathLike[str]) -> Module:
    """Parse and verify a file of MLIR text."""
    try:
        with open(path, "rb") as file:
            return read_stream(file, os.fspath(path))
    except OSError as error:
        raise Error(f"cannot read {os.fspath(path)}: {error.strerror}") from None
