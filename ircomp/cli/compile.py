"""``ircomp compile``: a model or MLIR text to a shared library or an object file, and its
header."""

from __future__ import annotations

from argparse import Namespace

from ircomp.backend.library import write_library
from ircomp.cli import files
from ircomp.cli.compiling import compiling
from ircomp.errors import Error
from ircomp.pipeline import generate
from ircomp.targets import Options


def run(args: Namespace) -> int:
    names = dict.fromkeys(args.target or ["host"])
    targets = [files.load_target(name, args.tuning) for name in names]
    if not args.output.name or not args.output.parent.is_dir():
        raise Error(f"cannot write {args.output}: name a file in a folder that exists")
    for source in (args.file, *args.parameters):
        files.refuse_overwriting(source, args.output, args.output.with_suffix(".h"))
    options = Options(targets[0], tuple(targets[1:]), args.precision)
    with compiling(len(targets)) as step:
        # No variable holds the module, so that its weights are freed once they are packed.
        generated = generate(files.load_module(args), options, step)[0]
        step("machine-code")
        write_library(generated, args.output)
    return 0
