"""ircomp compiles ONNX models, PyTorch programs and linalg MLIR text to fast CPU code.

The names exported here, ``ircomp.testing``, the command and the C interface are public and stable.
Each function imports what it needs, so that loading a library does not load the compiler.
"""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING

from ircomp.errors import Error

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import TypeAlias

    from onnx import ModelProto
    from torch.export import ExportedProgram

    from ircomp.frontends.mlir.parameters import Parameters
    from ircomp.ir import Module
    from ircomp.runtime.signature import Program

    Source: TypeAlias = Module | str | os.PathLike[str] | ModelProto | ExportedProgram

__all__ = ["Error", "compile", "interpret", "load", "parse", "read"]


def parse(text: str) -> Module:
    """Parse and verify MLIR text. ``str(module)`` parses back."""
    from ircomp.frontends import mlir

    return mlir.parse(text)


def read(path: Source, dims: Mapping[str, int] | None = None) -> Module:
    """Read an ONNX or PyTorch model, or a file of MLIR text. ``dims`` fixes dims by name."""
    from ircomp import frontends
    from ircomp.sources import without_files

    return without_files(frontends.read(path, dims))


def compile(
    module: Source,
    threads: int | None = None,
    target: str | Sequence[str] = "host",
    parameters: Parameters = None,
    state: Mapping[str, str] | None = None,
    cache: str | os.PathLike[str] | None = None,
    precision: str = "f32",
    seed: int | None = None,
) -> Program:
    """Compile in this process, with no files. ``threads`` defaults to the cores that the process
    may use. ``parameters`` are files of weights, or a mapping from names to arrays. ``cache``
    is a folder that keeps compiled code for later calls and other processes. ``precision`` is
    ``f32``, which is exact, or ``bf16``, ``int8`` or ``int4``, with which contractions lose. With a
    ``seed``, random ops give the same sequence in each context and after each reset."""
    from ircomp.cache import cached, key_of
    from ircomp.pipeline import collecting_seldom, compile_in_process
    from ircomp.sources import prepare
    from ircomp.targets import Options, parse_target

    targets = [parse_target(name) for name in ([target] if isinstance(target, str) else target)]
    if not targets:
        raise Error("name at least one target")
    options = Options(targets[0], tuple(targets[1:]), precision)
    with collecting_seldom():
        prepared = prepare(module, parameters, state, seed)
        compiled = partial(compile_in_process, prepared, options, threads)
        if cache is None:
            return compiled()
        return cached(cache, key_of(prepared, options), threads, compiled)


def load(path: str | os.PathLike[str], threads: int | None = None) -> Program:
    """Load a library that ``ircomp compile`` wrote."""
    from ircomp.runtime import library

    return library.load(path, threads)


def interpret(
    module: Source,
    parameters: Parameters = None,
    state: Mapping[str, str] | None = None,
    seed: int | None = None,
) -> Program:
    """The NumPy reference, called as a compiled program is."""
    from ircomp.interp import Interpreted
    from ircomp.sources import prepare, without_files

    return Interpreted(without_files(prepare(module, parameters, state, seed)))
