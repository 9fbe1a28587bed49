"""``ircomp compile``: a model or MLIR text to a shared library or an object file, and its
header."""

from __future__ import annotations

from argparse import Namespace

from ircomp.backend.library import check_output
from ircomp.cli import files
from ircomp.cli.compiling import compiling
from ircomp.cli.outputs import refuse_overwriting
from ircomp.pipeline import compile_to_file
from ircomp.targets import Options


def run(args: Namespace) -> int:
    names = dict.fromkeys(args.target or ["host"])
    targets = [files.load_target(name, args.tuning) for name in names]
    refuse_overwriting(args, args.output)
    check_output(args.output)
    options = Options(targets[0], tuple(targets[1:]), args.precision)
    with compiling(len(targets), args.timings) as step:
        compile_to_file(files.load_module(args), options, args.output, step)
    return 0
