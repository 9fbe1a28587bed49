"""What ``ircomp check`` adds when it fails: who is at fault, and a small program that shows it."""

from __future__ import annotations

import shlex
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from ircomp import frontends
from ircomp.cli import outputs, references
from ircomp.cli.random_inputs import first_call
from ircomp.cli.run import save_arrays
from ircomp.cli.terminal import progress
from ircomp.errors import Error, Location
from ircomp.interp import Interpreted
from ircomp.ir import Array, Module
from ircomp.report.blame import Differs, Example, blame
from ircomp.report.text import printable
from ircomp.targets import Options


def _new_path(args: Namespace, suffix: str) -> Path:
    folder = args.output or Path()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror}") from None
    return outputs.unused_name(folder, "failure", suffix)


def _tell(culprit: str, node: Location | None) -> None:
    if node:
        line = f"\n    {printable(node.text.strip())[:160]}" if node.text else ""
        print(f"The first value that differs is that of {node}{line}")
    print(culprit, flush=True)


def _tell_command(path: Path, words: Sequence[str]) -> None:
    print(f"This shows it: {shlex.join(['ircomp', 'check', str(path), *words])}")


def _of_reader(
    args: Namespace, example: Example, feeds: references.Feeds, differs: Differs
) -> None:
    found = node = None
    format = frontends.format_of(args.file)
    if format == "onnx":
        from ircomp.cli import onnx_nodes

        found = onnx_nodes.first_misread(args.file, feeds, example, differs)
        node = found.location if found else None
    elif format == "torch":
        from ircomp.cli import torch_nodes

        node = torch_nodes.first_misread(args.file, feeds, example, differs)
    _tell("The program differs as it is read, before any pass.", node)
    if found:
        with outputs.replacing(path := _new_path(args, ".onnx")) as partial:
            partial.write_bytes(found.model)
        _tell_command(path, [])


def _of_compiler(args: Namespace, example: Example, options: Options, differs: Differs) -> None:
    with progress(1) as step:
        step("find the guilty pass")
        found = blame(example, options, differs)
    if not found:
        print("No one step is at fault: small errors add up, or calls differ from each other.")
        return
    culprit, node, small = found
    if culprit:
        _tell(f"The first pass after which the program differs is {culprit.title}.", node)
    else:
        _tell("The IR is right after every pass, so the generated code is not.", node)
    path = _new_path(args, ".ir")
    inputs = [path.with_suffix(f".{number}.npy") for number in range(len(small.inputs))]
    outputs.write_text(path, str(small.module))
    save_arrays(small.inputs, inputs)
    given = [("--input", str(x)) for x in inputs]
    given += [("--after", f"{mine.place}={mine.source}") for mine in options.after]
    given += [("--skip", name) for name in sorted(options.skip)]
    given += [("--target", args.target)] if args.target != "host" else []
    given += [("--threads", str(args.threads))] if args.threads else []
    given += [("--tuning", args.tuning)] if args.tuning else []
    given += [("--precision", options.precision)] if options.precision != "f32" else []
    _tell_command(path, [word for pair in given for word in pair])


def find(
    args: Namespace,
    example: Example,
    options: Options,
    differs: Differs,
    source: tuple[references.Feeds, Sequence[Array]] | None = None,
) -> None:
    """``source`` has the inputs and the results of the source's own runtime, if it has one."""
    sys.stdout.flush()
    try:
        read = example.results(Interpreted(example.module)) if source else ()
        if source and any(map(differs, read, source[1])):
            _of_reader(args, example, source[0], differs)
        else:
            _of_compiler(args, example, options, differs)
    except Error as error:
        print(f"note: the search for the cause stopped: {error.message}", file=sys.stderr)


def find_for_failed_call(
    args: Namespace, module: Module, given: list[Array] | None, options: Options
) -> None:
    """The compiled code has raised an error. If the source does too, no pass is at fault."""
    source = Interpreted(module, options.target)
    try:
        inputs, _ = first_call(source, next(iter(source.signatures)), given)
    except Error:
        return
    find(args, Example(module, inputs), options, differs=lambda *_: False)
