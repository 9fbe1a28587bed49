"""``ircomp explain``: the dispatches, layouts and memory of a module."""

from __future__ import annotations

import json
from argparse import Namespace
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

from ircomp import pipeline
from ircomp.cli import files, outputs
from ircomp.cli.compiling import calibrated, compiling, options_from
from ircomp.errors import Location
from ircomp.report.explain import report
from ircomp.report.explain_text import report_text, widths_text
from ircomp.report.layouts import Tiling
from ircomp.report.page import page
from ircomp.report.text import quantity


def _as_json(item: Any) -> object:
    if isinstance(item, Location):
        return str(item)
    if isinstance(item, Tiling):
        levels = list(map(asdict, item.layout))
        return {"shape": item.shape, "element": item.element, "packs": levels}
    assert is_dataclass(item)
    return vars(item)


def run(args: Namespace) -> int:
    options = options_from(args)
    target = options.target
    outputs.refuse_overwriting(args, *filter(None, [args.html]))
    with compiling() as step:
        module = files.load_module(args)
        signatures, inputs = files.signatures_of(module), {}
        names = list(signatures)
        if args.input or args.function:
            signature = files.choose_function(signatures, args.function)
            names = [signature.name] if args.function else names
            inputs[signature.name] = files.load_inputs(signature, args.input)
        options = calibrated(args, module, options)
        stages = {"input": module}
        for entry, result in pipeline.stages(module, pipeline.PASSES, options, step):
            module = stages[entry.title] = result
        step("report")
        generated, lowered = pipeline.generate(module, options, passes=())
        functions = {f.function.name: f for f in lowered}
        reports = [report(functions[name], generated, inputs.get(name)) for name in names]
        if args.html:
            title = f"{Path(args.file).name} for {target.name}"
            outputs.write_text(args.html, page(title, stages, reports))
    widths = list(options.calibration.widths.values()) if options.calibration else []
    if args.json:
        whole = {"target": target.name, "constant_bytes": generated.constant_bytes}
        whole |= {"widths": [width._asdict() for width in widths]} if widths else {}
        print(json.dumps({**whole, "functions": reports}, indent=2, default=_as_json))
    elif not args.html:
        print("\n\n".join(report_text(one, target.name) for one in reports))
        if len(reports) > 1:
            print(f"\nconstants of all functions: {quantity(generated.constant_bytes, 'B')}")
        if widths:
            print(f"\n{widths_text(widths)}")
    return 0
