"""From a module to generated code, with progress shown. The commands reach the compiler here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ircomp import pipeline
from ircomp.backend import library
from ircomp.cli.terminal import progress
from ircomp.frontends.mlir.parameters import bind_parameters
from ircomp.ir import Module
from ircomp.loops.printer import loops_text
from ircomp.pipeline import PASSES, Pass, generate
from ircomp.targets import Options


@contextmanager
def compiling(targets: int = 1) -> Iterator[pipeline.Progress]:
    """Progress through reading, the passes, code generation and LLVM."""
    steps = len(pipeline.PORTABLE_PASSES) + targets * (len(pipeline.TARGET_PASSES) + 1) + 2
    with progress(steps) as step:
        step("read")
        yield step


def code_text(module: Module, options: Options, form: str, passes: Sequence[Pass] = PASSES) -> str:
    """``form`` is ``loops``, ``llvm`` or ``asm``."""
    with compiling() as step:
        generated, functions = generate(bind_parameters(module, None), options, step, passes)
        if form == "loops":
            return loops_text(functions)
        step("machine-code")
        return library.llvm_text(generated) if form == "llvm" else library.assembly(generated)
