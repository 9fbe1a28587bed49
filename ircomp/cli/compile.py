"""``ircomp compile``: a model or MLIR text to a shared library or an object file, and its
header."""

from __future__ import annotations

from argparse import Namespace

from ircomp.backend.library import check_output, write_library
from ircomp.cli import files
from ircomp.cli.compiling import compiling
from ircomp.cli.outputs import refuse_overwriting
from ircomp.pipeline import generate
from ircomp.targets import Options


def run(args: Namespace) -> int:
    names = dict.fromkeys(args.target or ["host"])
    targets = [files.load_target(name, args.tuning) for name in names]
    refuse_overwriting(args, args.output)
    check_output(args.output)
    options = Options(targets[0], tuple(targets[1:]), args.precision)
    with compiling(len(targets)) as step:
        # No variable holds the module, so that its weights are freed once they are packed.
        generated = generate(files.load_module(args), options, step)[0]
        step("machine-code")
        write_library(generated, args.output)
    return 0
