"""From a module to generated code, with progress shown. The commands reach the compiler here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ircomp import pipeline
from ircomp.backend import library
from ircomp.backend.emit.host import CompiledFunction
from ircomp.backend.generated import Generated, Options
from ircomp.cli.terminal import progress
from ircomp.frontends.mlir.parameters import bind_parameters
from ircomp.ir import Module
from ircomp.pipeline import PASSES, Pass
from ircomp.targets import Target


@contextmanager
def compiling(targets: int = 1) -> Iterator[pipeline.Progress]:
    """Progress through reading, the passes, code generation and LLVM."""
    steps = len(pipeline.PORTABLE_PASSES) + targets * (len(pipeline.TARGET_PASSES) + 1) + 2
    with progress(steps) as step:
        step("read")
        yield step


@dataclass(frozen=True, slots=True)
class Build:
    """A compilation that keeps the module before the passes (``input``) and after each."""

    target: Target
    stages: dict[str, Module]
    generated: Generated
    functions: list[CompiledFunction]

    def before(self, name: str) -> Module:
        names = list(self.stages)
        return self.stages[names[names.index(name) - 1]]


def build(
    module: Module,
    target: Target,
    step: pipeline.Progress,
    passes: Sequence[Pass] = PASSES,
    options: Options | None = None,
) -> Build:
    module = bind_parameters(module, None)  # This names a weight that is missing.
    stages = {"input": module}
    for entry in passes:
        module = stages[entry.name] = pipeline.run_passes(module, [entry], target, step)
    done = [entry.name for entry in PASSES]
    return Build(target, stages, *pipeline.generate(module, [target], options, step, skip=done))


def code_text(module: Module, target: Target, form: str, passes: Sequence[Pass] = PASSES) -> str:
    """``form`` is ``llvm`` or ``asm``."""
    with compiling() as step:
        generated = build(module, target, step, passes).generated
        step("machine-code")
        return library.llvm_text(generated) if form == "llvm" else library.assembly(generated)
