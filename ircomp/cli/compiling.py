"""From a module to generated code, with progress shown. The commands reach the compiler here."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ircomp import pipeline
from ircomp.backend import library
from ircomp.cli.terminal import progress
from ircomp.cli.timings import Timings
from ircomp.frontends import with_parameters
from ircomp.ir import Module
from ircomp.pipeline import PASSES, Pass, generate
from ircomp.targets import Options


def options_from(args: Namespace, targets: Sequence[str] = (), precision: str = "") -> Options:
    """Those on the command line, unless they are given here."""
    after: dict[str, list[str]] = {}
    for place, source in args.after:
        after.setdefault(place, []).append(source)
    skip = [name for names in args.skip for name in names.split(",")]
    precision = precision or args.precision
    return pipeline.options_of(targets or args.target, precision, args.tuning, after, skip)


def calibrated(args: Namespace, module: Module, options: Options) -> Options:
    """With what the samples on the command line tell, if there are any."""
    if not args.calibration and args.max_error is None:
        return options
    from ircomp.calibration import Calibrator

    return Calibrator(with_parameters(module), args.file, args.calibration, args.max_error)(options)


@contextmanager
def compiling(targets: int = 1, timed: bool = False) -> Iterator[pipeline.Progress]:
    """Progress through reading, the passes, code generation and LLVM."""
    steps = len(pipeline.PORTABLE_PASSES) + targets * (len(pipeline.TARGET_PASSES) + 1) + 2
    timings = Timings()
    with progress(steps) as show:

        def step(name: str) -> None:
            timings.start(name)
            show(name)

        step("read")
        yield step
    if timed:
        print(timings.table(), file=sys.stderr)


def code_text(module: Module, options: Options, form: str, passes: Sequence[Pass] = PASSES) -> str:
    """``form`` is ``loops``, ``llvm`` or ``asm``."""
    with compiling() as step:
        generated, functions = generate(with_parameters(module), options, step, passes)
        if form == "loops":
            from ircomp.loops.printer import loops_text

            return loops_text(functions)
        step("machine-code")
        return library.llvm_text(generated) if form == "llvm" else library.assembly(generated)
