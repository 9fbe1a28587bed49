"""ircomp compiles linalg MLIR text to fast CPU code.

The names exported here, ``ircomp.testing``, the command and the C interface are public and stable.
Each function imports what it needs, so that loading a library does not load the compiler.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ircomp.errors import Error

if TYPE_CHECKING:
    from collections.abc import Sequence

    from ircomp.frontends.mlir.parameters import Parameters
    from ircomp.ir import Module
    from ircomp.runtime.signature import Program

__all__ = ["Error", "compile", "interpret", "load", "parse", "read"]


def parse(text: str) -> Module:
    """Parse and verify MLIR text. ``str(module)`` parses back."""
    from ircomp.frontends import mlir

    return mlir.parse(text)


def read(path: str | os.PathLike[str]) -> Module:
    """Parse and verify a file of MLIR text."""
    from ircomp.frontends import mlir

    return mlir.read(path)


def compile(
    module: Module,
    threads: int | None = None,
    target: str | Sequence[str] = "host",
    parameters: Parameters = None,
) -> Program:
    """Compile in this process, with no linker. ``threads`` defaults to the cores that the process
    may use. ``parameters`` are files of weights, or a mapping from names to arrays."""
    from ircomp.backend.library import jit
    from ircomp.frontends.mlir.parameters import bind_parameters
    from ircomp.pipeline import generate
    from ircomp.targets import Options, parse_target

    targets = [parse_target(name) for name in ([target] if isinstance(target, str) else target)]
    if not targets:
        raise Error("name at least one target")
    options = Options(targets[0], tuple(targets[1:]))
    return jit(generate(bind_parameters(_checked(module), parameters), options)[0], threads)


def load(path: str | os.PathLike[str], threads: int | None = None) -> Program:
    """Load a library that ``ircomp compile`` wrote."""
    from ircomp.runtime import library

    return library.load(path, threads)


def interpret(module: Module, parameters: Parameters = None) -> Program:
    """The NumPy reference, called as a compiled program is."""
    from ircomp.frontends.mlir.parameters import bind_parameters
    from ircomp.interp import Interpreted

    return Interpreted(bind_parameters(_checked(module), parameters))


def _checked(module: object) -> Module:
    from ircomp.ir import Module

    if not isinstance(module, Module):
        raise Error(f"expected a module from ircomp.read or parse, not a {type(module).__name__}")
    return module
