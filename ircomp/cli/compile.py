"""``ircomp compile``: a model or MLIR text to a shared library or an object file, and its
header."""

from __future__ import annotations

from argparse import Namespace

from ircomp.backend.outputs import check_output
from ircomp.backend.systems import default_target
from ircomp.cli import files
from ircomp.cli.compiling import calibrated, compiling, options_from
from ircomp.cli.outputs import refuse_overwriting
from ircomp.pipeline import compile_to_file


def run(args: Namespace) -> int:
    targets = list(dict.fromkeys(args.target or [default_target(args.output, args.os)]))
    options = options_from(args, targets)
    refuse_overwriting(args, args.output)
    check_output(args.output, args.os)
    with compiling(len(targets), args.timings) as step:
        module = files.load_module(args)
        compile_to_file(module, calibrated(args, module, options), args.output, step, args.os)
    return 0
