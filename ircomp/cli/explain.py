"""``ircomp explain``: the dispatches, layouts and memory of a module."""

from __future__ import annotations

import json
from argparse import Namespace
from dataclasses import asdict

from ircomp.cli import files
from ircomp.cli.report import report
from ircomp.pipeline import generate


def run(args: Namespace) -> int:
    target = files.load_target(args.target, args.tuning)
    module = files.load_module(args.file, args.parameters)
    inputs = {}
    if args.input:
        signature = files.choose_function(files.signatures_of(module), args.function)
        inputs[signature.name] = files.load_inputs(signature, args.input)
    reports = [report(f, inputs.get(f.function.name)) for f in generate(module, [target])[1]]
    print(json.dumps({"target": target.name, "functions": list(map(asdict, reports))}, indent=2))
    return 0
