"""``ircomp check``: the compiled code's error against its source, its time and its size."""

from __future__ import annotations

import re
import sys
import timeit
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ircomp.backend.library import jit
from ircomp.calibration.samples import Call
from ircomp.cli import edges, files, guilty, losses, references
from ircomp.cli.compiling import compiling
from ircomp.cli.random_inputs import first_call
from ircomp.cli.signals import stoppable
from ircomp.errors import Error
from ircomp.interp import Interpreted
from ircomp.ir import Array, Module
from ircomp.lib import random
from ircomp.passes.seed import SEEDED
from ircomp.pipeline import generate
from ircomp.report.blame import Differs, Example
from ircomp.report.compare import difference, ruin
from ircomp.report.text import printable, quantity, table, type_text
from ircomp.runtime.signature import Port, Program, Signature, as_returned
from ircomp.targets import Options

_SECONDS, _FEWEST_CALLS = 0.5, 3
#: Where a model rounds to levels, a last digit may tip a level, and later layers spread that.
_QUANTIZED_ERROR = 0.05
_QUANTIZING = re.compile("Quantize|QLinear|QGemm")
_AGREES = "agrees"


def _listed(signature: Signature, returned: Any) -> list[Array]:
    return [returned] if len(signature.results) == 1 else list(returned or ())


def _feeds(signature: Signature, inputs: Sequence[Array]) -> references.Feeds:
    return {port.name: as_returned(port, x) for port, x in zip(signature.arguments, inputs)}


def _differs(allowed: float | None, ours: Array, theirs: Array) -> bool:
    is_alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return not is_alike or difference(ours, theirs, allowed).wrong > 0


def _expected(
    runtime: references.Runtime | None,
    module: Module,
    signature: Signature,
    inputs: Sequence[Array],
) -> tuple[str, list[Array]]:
    if runtime:
        return runtime(_feeds(signature, inputs))
    return "the interpreter", _listed(
        signature, Interpreted(module).numeric[signature.name](*inputs)
    )


def _rounds_to_levels(module: Module) -> bool:
    ops = (op for function in module.functions for op in function.body.walk())
    return any(
        _QUANTIZING.search(op.location.op_type) and op.kind.name == "math.roundeven"
        for op in ops
        if op.location
    )


class _Trial(NamedTuple):
    program: Program
    inputs: list[Array]
    results: list[Array]
    seconds: float
    weights: int


def _try(
    module: Module,
    signature: Signature,
    given: list[Array] | None,
    args: Namespace,
    options: Options,
) -> _Trial:
    with compiling() as step:
        generated = generate(module, options, step)[0]
        step("machine-code")
        program = jit(generated, args.threads)
    function = program.numeric[signature.name]
    with stoppable():
        try:
            inputs, returned = first_call(program, signature.name, given)
        except Error:
            if options.after:
                guilty.find_for_failed_call(args, module, given, options)
            raise
        timer = timeit.Timer(lambda: function(*inputs), program.reset)  # A cache would fill up.
        calls = max(_FEWEST_CALLS, min(1000, int(_SECONDS / timer.timeit(1))))
        seconds = min(timer.repeat(calls, 1))
    return _Trial(program, inputs, _listed(signature, returned), seconds, generated.constant_bytes)


def _precision_rows(signature: Signature, trials: dict[str, _Trial]) -> Iterator[list[str]]:
    """Each result of each precision, against that of f32."""
    exact = trials["f32"]
    yield ["precision", "ms", "speed", "weights", "result", "error", "cosine", ""]
    for name, (*_, results, seconds, weights) in trials.items():
        lead = [
            name,
            f"{seconds * 1e3:.3f}",
            f"{exact.seconds / seconds:.2f}x",
            quantity(weights, "B"),
        ]
        for port, ours, theirs in zip(signature.results, results, exact.results):
            apart = difference(ours, theirs) if ours.shape == theirs.shape else None
            cells = [f"{apart.norm:.2g}", f"{apart.cosine:.6f}"] if apart else ["", ""]
            yield [*lead, printable(port.name), *cells, ruin(ours, theirs)]
            lead = [""] * len(lead)


def _compare_precisions(
    args: Namespace,
    module: Module,
    signature: Signature,
    given: list[Array] | None,
    variants: Mapping[str, Options],
    origin: str,
) -> int:
    # The yardstick is the default pipeline's, or else a wrong pass would agree with itself.
    default = replace(variants["f32"], after=(), skip=frozenset())
    exact = _try(module, signature, given, args, default)
    trials = {
        name: exact if name == "f32" else _try(module, signature, exact.inputs, args, options)
        for name, options in variants.items()
    }
    print(f"Against f32{origin}:")
    print("\n".join(table(list(_precision_rows(signature, trials)), "<>>><>><")))
    for name, trial in trials.items():
        if any(map(ruin, trial.results, exact.results)):
            example = Example(module, exact.inputs)
            guilty.find(args, example, variants[name], lambda *xs: bool(ruin(*xs)))
            return 1
    results = {name: trial.results for name, trial in trials.items()}
    for line in losses.logits_lines(signature, results):
        print(line, flush=True)
    *_, lowest = variants
    call = Call("the inputs", signature.name, exact.inputs)
    for line in losses.layer_lines(module, lowest, variants[lowest], call):
        print(line)
    return 0


def _result_row(port: Port, ours: Array, theirs: Array, allowed: float | None) -> list[str]:
    lead = [printable(port.name), type_text(ours.shape, port.element)]
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        expected = type_text(theirs.shape, theirs.dtype.name)
        return [*lead, "", "", "", f"DIFFERS: expected {expected}"]
    apart = difference(ours, theirs, allowed)
    outcome = f"DIFFERS in {apart.wrong} elements" if apart.wrong else _AGREES
    return [*lead, f"{apart.absolute:.2g}", f"{apart.relative:.2g}", f"{apart.cosine:.6f}", outcome]


def _keeps_state(
    args: Namespace, example: Example, program: Program, options: Options, differs: Differs
) -> bool:
    """Only a second call shows what the first has stored."""
    try:
        expected = example.results(Interpreted(example.module))
    except Error:  # The source itself takes no second call, as when its cache is full.
        return True
    program.reset()
    if not any(map(differs, example.results(program), expected)):
        return True
    print("A second call DIFFERS from the interpreter's, so the state is wrong.")
    guilty.find(args, example, options, differs)
    return False


def run(args: Namespace) -> int:
    module = files.load_module(args)
    signature = files.choose_function(files.signatures_of(module), args.function)
    inputs = files.load_inputs(signature, args.input)
    variants = losses.variants(args, module)
    module = files.only(module, signature.name)
    runtime, examples = references.of_source(args.file, signature)
    if runtime and signature.edge:
        runtime = edges.on_numbers(runtime, signature, inputs)
    origin = "" if args.input else ", on random inputs"
    if examples and not args.input:
        inputs, origin = examples, ", on the inputs that it was exported with"
    if len(variants) > 1:
        return _compare_precisions(args, module, signature, inputs, variants, origin)
    program, inputs, found, seconds, weights = _try(
        module, signature, inputs, args, variants["f32"]
    )
    source, expected = _expected(runtime, module, signature, inputs)
    allowed = _QUANTIZED_ERROR if _rounds_to_levels(module) else None
    rows = list(map(partial(_result_row, allowed=allowed), signature.results, found, expected))
    agrees = all(row[-1] == _AGREES for row in rows)
    heading = ["result", "type", "error", "relative", "cosine", ""]
    print(f"Against {source}{origin}:")
    print("\n".join(table([heading, *rows], "<<>>><")))
    print(f"{seconds * 1e3:.3f} ms a call, {quantity(weights, 'B')} of weights")
    if runtime and module.globals.keys() & {SEEDED, random.SEEDED_COUNTER}:
        print("note: the model draws random numbers, which no two runtimes share", file=sys.stderr)
    elif not agrees:
        own = (_feeds(signature, inputs), expected) if runtime else None
        guilty.find(args, Example(module, inputs), variants["f32"], partial(_differs, allowed), own)
    elif module.globals and (not runtime or variants["f32"].after):
        second = Example(module, inputs, calls=2)
        agrees = _keeps_state(args, second, program, variants["f32"], partial(_differs, allowed))
    return 0 if agrees else 1
