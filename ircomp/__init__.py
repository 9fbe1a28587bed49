"""ircomp compiles ONNX models, PyTorch programs and linalg MLIR text to fast CPU code.

The names exported here, ``ircomp.rewrite``, ``ircomp.testing``, the command and the C interface are
public and stable.
Each function imports what it needs, so that loading a library does not load the compiler.
"""

from __future__ import annotations

from os import PathLike
from typing import TYPE_CHECKING, Any

from ircomp.errors import Error

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping, Sequence
    from typing import TypeAlias

    from onnx import ModelProto
    from torch.export import ExportedProgram

    from ircomp.frontends.mlir.parameters import Parameters
    from ircomp.ir import Module
    from ircomp.pipeline import After
    from ircomp.runtime.signature import Program
    from ircomp.targets import Options

    OneSource: TypeAlias = Module | str | PathLike[str] | bytes | ModelProto | ExportedProgram
    #: Several sources are each a function of the name that they are given.
    Source: TypeAlias = OneSource | Mapping[str, OneSource]
    #: Each is a call's arguments by name, an ``.npz`` file of those, or text for a checkpoint.
    Sample: TypeAlias = Mapping[str, Any] | str | PathLike[str]
    Samples: TypeAlias = Sample | Iterable[Sample]

__all__ = ["Error", "build", "compile", "interpret", "load", "parse", "read"]


def __getattr__(name: str) -> Any:
    """The interfaces of other projects need no import of their own."""
    import importlib

    if name not in ("onnx_backend", "onnxruntime", "rewrite", "transformers"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def parse(text: str) -> Module:
    """Parse and verify MLIR text. ``str(module)`` parses back."""
    from ircomp.frontends import mlir

    return mlir.parse(text)


def read(path: Source, dims: Mapping[str, int] | None = None) -> Module:
    """Read an ONNX or PyTorch model, or a file of MLIR text. ``dims`` fixes dims by name."""
    from ircomp.sources import read_source, without_files

    return without_files(read_source(path, dims))


def _calibrator(
    module: Module, source: Source, samples: Samples | None, max_error: float | None
) -> Callable[[Options], Options] | None:
    if samples is None and max_error is None:
        return None
    import importlib

    # By name, since the cache of libraries imports this file and lies below that package.
    calibration = importlib.import_module(f"{__name__}.calibration")
    return calibration.Calibrator(module, source, samples, max_error)  # type: ignore[no-any-return]


def compile(
    module: Source,
    threads: int | None = None,
    target: str | Sequence[str] = "host",
    parameters: Parameters = None,
    state: Mapping[str, str] | None = None,
    cache: str | PathLike[str] | None = None,
    precision: str = "f32",
    seed: int | None = None,
    dims: Mapping[str, int] | None = None,
    *,
    after: After | None = None,
    skip: str | Sequence[str] = (),
    calibration: Samples | None = None,
    max_error: float | None = None,
) -> Program:
    """Compile in this process, with no files. ``threads`` defaults to the cores that the process
    may use. ``parameters`` are files of weights, or a mapping from names to arrays. ``cache``
    is a folder that keeps compiled code for later calls and other processes. ``precision`` is
    ``f32``, which is exact, or ``bf16``, ``int8`` or ``int4``, with which contractions lose. With a
    ``seed``, random ops give the same sequence in each context and after each reset. ``after``
    maps the names of passes to functions to run after them, and ``skip`` names those to leave out.
    ``calibration`` is some real calls, which lower the loss, and with which ``max_error`` chooses
    each contraction's precision.
    """
    from ircomp.cache.modules import compiled
    from ircomp.garbage import collecting_seldom
    from ircomp.pipeline import options_of
    from ircomp.sources import prepare

    options = options_of(target, precision, after=after, skip=skip)
    with collecting_seldom():
        prepared = prepare(module, parameters, state, seed, dims)
        calibrator = _calibrator(prepared, module, calibration, max_error)
        return compiled(prepared, options, threads, cache, calibrator)


def build(
    source: Source,
    output: str | PathLike[str],
    *,
    target: str | Sequence[str] | None = None,
    os: str | None = None,
    parameters: Parameters = None,
    state: Mapping[str, str] | None = None,
    precision: str = "f32",
    seed: int | None = None,
    dims: Mapping[str, int] | None = None,
    tuning: str | PathLike[str] | None = None,
    after: After | None = None,
    skip: str | Sequence[str] = (),
    calibration: Samples | None = None,
    max_error: float | None = None,
) -> None:
    """Write what the output's suffix names, and its header, as ``ircomp compile`` does. ``os`` is
    the system of a ``.a`` or a ``.o``. The ``target`` is this CPU, if that system runs on it.
    ``tuning`` is a file from ``ircomp tune``, and the rest is as for ``compile``."""
    from pathlib import Path

    from ircomp.backend.outputs import check_output
    from ircomp.backend.systems import default_target
    from ircomp.garbage import collecting_seldom
    from ircomp.pipeline import compile_to_file, options_of
    from ircomp.sources import paths_in, prepare, refuse_overwriting

    target = default_target(Path(output), os) if target is None else target
    options = options_of(target, precision, tuning, after, skip)
    refuse_overwriting(Path(output), paths_in(source), paths_in([tuning, parameters, calibration]))
    check_output(Path(output), os)
    with collecting_seldom():
        module = prepare(source, parameters, state, seed, dims)
        if calibrator := _calibrator(module, source, calibration, max_error):
            options = calibrator(options)
        compile_to_file(module, options, Path(output), os_name=os)


def load(path: str | PathLike[str], threads: int | None = None) -> Program:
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
    from ircomp.passes.normalize import normalize
    from ircomp.sources import prepare, without_files

    return Interpreted(without_files(prepare(module, parameters, state, seed)), normalize=normalize)
