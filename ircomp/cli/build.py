"""From a file to generated code, with progress shown. The commands reach the compiler here."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ircomp import pipeline
from ircomp.cli.terminal import progress
from ircomp.codegen import library
from ircomp.ir import Module
from ircomp.targets import Target


@contextmanager
def compiling(targets: int = 1) -> Iterator[pipeline.Progress]:
    """Progress through reading, the passes, code generation and LLVM."""
    steps = len(pipeline.PORTABLE_PASSES) + targets * (len(pipeline.TARGET_PASSES) + 1) + 2
    with progress(steps) as step:
        step("read")
        yield step


def code_text(module: Module, target: Target, form: str) -> str:
    """``form`` is ``llvm`` or ``asm``."""
    with compiling() as step:
        generated = pipeline.generate(module, [target], progress=step)[0]
        step("machine-code")
        return library.llvm_text(generated) if form == "llvm" else library.assembly(generated)
