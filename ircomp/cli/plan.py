"""``ircomp plan``: what tiling and fusing each group of ops would cost."""

from __future__ import annotations

import json
from argparse import Namespace

from ircomp.cli import files
from ircomp.pipeline import in_precision
from ircomp.report.plan import entries, entries_text, entry_data
from ircomp.targets import Options, parse_target


def run(args: Namespace) -> int:
    target, module = parse_target(args.target), files.read_module(args)
    module = in_precision(module, Options(target, precision=args.precision))
    name = args.function and files.choose_function(files.signatures_of(module), args.function).name
    found = entries(module, args.tile, target, name)
    if args.json:
        print(json.dumps(list(map(entry_data, found)), indent=2))
    else:
        print(entries_text(found).rstrip())
    return 0
