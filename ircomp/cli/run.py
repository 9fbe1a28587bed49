"""``ircomp run``: call one function of a module or of a library."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import ircomp
from ircomp import sources
from ircomp.cli import edges, files, outputs
from ircomp.cli.random_inputs import first_call
from ircomp.cli.signals import stoppable
from ircomp.errors import Error
from ircomp.ir import Array
from ircomp.report.text import printable
from ircomp.runtime.signature import NARROW_INTEGERS, Signature

#: What a library refuses, with the defaults.
_COMPILING_OPTIONS = {
    "interpret": False, "profile": False, "parameters": [], "tuning": None, "dim": [], "state": [],
    "target": "host", "precision": "f32", "seed": None, "after": [], "skip": [],
    "calibration": [], "max_error": None,
}  # fmt: skip


def results_of(signature: Signature, returned: Any) -> list[Array]:
    """What a call returned, as a list. Narrow integers become bytes, which .npy files can hold."""
    arrays = [returned] if len(signature.results) == 1 else returned or ()
    return [
        array.astype(np.uint8 if port.element[0] == "u" else np.int8)
        if port.element in NARROW_INTEGERS
        else array
        for port, array in zip(signature.results, arrays)
    ]


def results_text(signature: Signature, results: Sequence[Array]) -> str:
    lines = []
    for number, (port, array) in enumerate(zip(signature.results, results)):
        sizes = "".join(f"{extent}x" for extent in array.shape)
        name = printable(port.name) if port.has_sign else f"result {number}"
        lines.append(f"{name}: {sizes}{'string' if array.dtype.kind == 'U' else port.element}")
        lines.append(np.array2string(array, max_line_width=100, precision=5, threshold=200))
    return "\n".join(lines or ["no results"])


def save_arrays(results: Sequence[Array], paths: Sequence[Path]) -> None:
    with ExitStack() as all_or_none:
        for array, path in zip(results, paths):
            with all_or_none.enter_context(outputs.replacing(path)).open("wb") as file:
                header = np.lib.format.header_data_from_array_1_0(array)
                if array.dtype.isbuiltin != 1 and array.dtype.kind != "U":
                    header["descr"] = f"|V{array.itemsize}"
                np.lib.format.write_array_header_1_0(file, header)
                file.write(array.reshape(-1).view(np.uint8).data)


def _arguments(args: Namespace, signature: Signature) -> list[Array] | None:
    if args.output and len(args.output) != len(signature.results):
        counts = f"{len(signature.results)} results, but {len(args.output)} outputs are named"
        raise Error(f"@{signature.name} has {counts}")
    return files.load_inputs(signature, args.input)


def _call_library(args: Namespace) -> tuple[Signature, Any]:
    for option, default in _COMPILING_OPTIONS.items():
        if getattr(args, option) != default:
            flag = "--" + option.replace("_", "-")
            raise Error(f"{args.file} is compiled already: {flag} needs the model or MLIR text")
    program = ircomp.load(args.file, args.threads)
    signature = files.choose_function(program.signatures, args.function)
    inputs = _arguments(args, signature)
    with stoppable():
        return signature, first_call(program, signature.name, inputs)[1]


def _call_text(args: Namespace) -> tuple[Signature, Any]:
    from ircomp.backend.library import jit
    from ircomp.cli.compiling import calibrated, compiling, options_from
    from ircomp.interp import Interpreted
    from ircomp.pipeline import generate, in_precision
    from ircomp.report.profile import profile_text

    options = replace(options_from(args), profile=args.profile)
    target = options.target
    threads = args.threads or (1 if args.profile else None)
    with compiling() as step:
        module = files.load_module(args)
        signature = files.choose_function(files.signatures_of(module), args.function)
        inputs = _arguments(args, signature)
        options = calibrated(args, module, options)
        if args.interpret:
            module = in_precision(module, options)
            step("interpret")
            return signature, first_call(Interpreted(module, target), signature.name, inputs)[1]
        generated, (lowered,) = generate(files.only(module, signature.name), options, step)
        step("machine-code")
        program = jit(generated, threads)
    with stoppable():
        inputs, returned = first_call(program, signature.name, inputs)
    if args.profile:
        print(profile_text(program, lowered, target, inputs, threads or 1))
    return signature, returned


def run(args: Namespace) -> int:
    outputs.refuse_overwriting(args, *args.output)
    is_library = sources.is_library(args.file) or args.file.endswith((".so", ".dll", ".dylib"))
    signature, returned = (_call_library if is_library else _call_text)(args)
    results = results_of(signature, returned)
    if signature.edge:
        results = edges.with_strings(signature, results, _arguments(args, signature))
    if signature.arguments and not args.input:
        print("note: the inputs were random, since no --input was given", file=sys.stderr)
    if args.output:
        save_arrays(results, args.output)
    elif not args.profile:
        print(results_text(signature, results))
    return 0
