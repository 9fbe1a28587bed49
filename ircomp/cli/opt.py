"""``ircomp opt``: run passes and print the IR or the generated code."""

from __future__ import annotations

import sys
from argparse import Namespace

from ircomp import pipeline
from ircomp.cli import files
from ircomp.cli.compiling import calibrated, code_text, options_from
from ircomp.cli.terminal import progress
from ircomp.report.text import table


def _passes(args: Namespace) -> list[pipeline.Pass]:
    names = (args.passes or "").replace(",", " ").split()
    if args.tile and pipeline.tile_and_fuse().name not in names:
        args.usage_error("--tile is for --passes tile-and-fuse")
    if args.passes is not None:
        return [pipeline.find_pass(name, args.tile) for name in names]
    return pipeline.PASSES if args.until is None else pipeline.passes_until(args.until)


def run(args: Namespace) -> int:
    if args.list_passes:
        rows = [(p.name, p.summary) for p in pipeline.PASSES]
        rows += [(p.name, f"{p.summary} (only when named)") for p in pipeline.OTHER_PASSES]
        print("\n".join(table(rows, "<<")))
        return 0
    if args.file is None and sys.stdin.isatty():
        args.usage_error("name a FILE, or pipe the IR in")
    options, passes = options_from(args), _passes(args)
    for mine in options.after:
        if all(entry.name != mine.place for entry in passes):
            print(f"note: {mine.name} is not run, since {mine.place} is not", file=sys.stderr)
    module = files.read_module(args)
    options = calibrated(args, module, options)
    if args.print_after_all:
        for entry, after in pipeline.stages(module, passes, options):
            print(f"// ----- IR after {entry.name} -----\n{after.printer(after, args.elide)}")
    elif not args.emit:
        with progress(len(passes)) as step:
            module = pipeline.run_passes(module, passes, options, step)
        sys.stdout.write(module.printer(module, args.elide))
    if args.emit:
        sys.stdout.write(code_text(module, options, args.emit))
    return 0
