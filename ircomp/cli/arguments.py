"""The commands and their options."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

#: As in `targets/options.py`, which is too slow to import for --help.
_PRECISIONS = ("f32", "bf16", "int8", "int4")
_SOURCE = "--dim --state --parameters --precision --seed"
_PASSES = "--after --skip"
_SAMPLES = "--calibration --max-error"
_TARGET = "host (the default), or GCC's -march spelling; see `ircomp targets`"


def count(text: str) -> int:
    if not 1 <= int(text) <= 1024:
        raise argparse.ArgumentTypeError("must be from 1 to 1024")
    return int(text)


def minutes(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be a positive number")
    return float(text)


def _number(kind: type, holds: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not holds(value := kind(text)):
            raise argparse.ArgumentTypeError(f"must be {wanted}")
        return value

    return number


def tile(text: str) -> tuple[int, ...]:
    sizes = text.split(",")
    if not all(size.strip().isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError("expected sizes such as 1,4,7")
    return tuple(map(int, sizes))


def dim(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal() or int(size) >= 1 << 48:
        raise argparse.ArgumentTypeError("expected a name and a size, such as batch=1")
    return name, int(size)


def pair(text: str) -> tuple[str, str]:
    taken, _, given = text.partition("=")
    if not taken or not given:
        raise argparse.ArgumentTypeError(
            "expected an argument and a result, such as past.*=present.*"
        )
    return taken, given


def own_pass(text: str) -> tuple[str, str]:
    place, _, source = text.partition("=")
    if not place or not (source.endswith(".py") or ".py:" in source):
        raise argparse.ArgumentTypeError(
            "expected a pass and a function to run after it, such as normalize=mine.py:swap"
        )
    return place, source


def _repeated(metavar: str, help: str, **more: Any) -> dict[str, Any]:
    return dict(action="append", default=[], metavar=metavar, help=f"{help}; may repeat", **more)


#: Options that mean the same in several commands.
_SHARED: dict[str, dict[str, Any]] = {
    "file": {
        "metavar": "FILE",
        "help": "an ONNX model, a .pt2 file, a checkpoint, MLIR text, or - for standard input",
    },
    "more_files": {
        "nargs": "*",
        "default": [],
        "metavar": "NAME=FILE",
        "help": "with FILE in this form too: several sources, each a function of that name",
    },
    "--target": {"default": "host", "metavar": "T", "help": _TARGET},
    "--parameters": _repeated("FILE", "a .safetensors or .irpa file of named weights"),
    "--function": {"metavar": "F", "help": "default: the only public function, or else main"},
    "--input": _repeated(
        "X", "a .npy file or a number: the next argument, or with NAME=X that one"
    ),
    "--dim": _repeated("NAME=SIZE", "fix a dynamic dim of a model", type=dim),
    "--state": _repeated("IN=OUT", "keep result OUT as the next call's argument IN", type=pair),
    "--seed": {
        "type": int,
        "metavar": "S",
        "help": "make random ops repeat their numbers; default: new ones each time",
    },
    "--precision": {
        "choices": _PRECISIONS,
        "default": "f32",
        "help": "what contractions may lose; the default, f32, is exact",
    },
    "--calibration": {
        "action": "extend",
        "nargs": "+",
        "default": [],
        "metavar": "FILE",
        "help": "real calls, each an .npz file of its arguments, or text for a checkpoint",
    },
    "--max-error": {
        "type": _number(float, lambda e: 0 < e < 1, "between 0 and 1"),
        "metavar": "E",
        "help": "choose each contraction's precision so that the error on such calls is within E",
    },
    "--after": _repeated("PASS=FILE.py:F", "run your function F after that pass", type=own_pass),
    "--skip": _repeated("PASS", "leave that pass out; see `ircomp opt --list-passes`"),
    "--threads": {"type": count, "metavar": "N", "help": "default: the cores that may be used"},
    "--tile": {"type": tile, "metavar": "1,4,7", "help": "a tile size for each loop"},
    "--tuning": {
        "metavar": "FILE",
        "help": "use the tiles and the calibration that `ircomp tune` found",
    },
    "--json": {"action": "store_true", "help": "print JSON"},
}


def no_options() -> dict[str, Any]:
    """What says how a source is read, where a command does not take it."""
    repeated = ("parameters", "dim", "state", "input", "calibration", "after", "skip")
    lists: dict[str, Any] = {name: [] for name in repeated}
    return lists | dict.fromkeys(("tuning", "max_error", "seed", "more_files"))


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print("ircomp", version("ircomp"))
        parser.exit()


def _add_generating_options(sub: argparse.ArgumentParser) -> None:
    forms = sub.add_mutually_exclusive_group()
    forms.add_argument("--system", metavar="TEXT", help="the chat's system message")
    forms.add_argument("--raw", action="store_true", help="continue the text, with no template")
    sub.add_argument(
        "--max-tokens",
        type=_number(int, lambda n: n > 0, "at least 1"),
        metavar="N",
        help="the most that an answer has",
    )
    sampling = sub.add_argument_group("sampling, which by default is the checkpoint's")
    sampling.add_argument(
        "--temperature",
        type=_number(float, lambda t: 0 <= t < math.inf, "0 or more"),
        metavar="T",
        help="0 takes the likeliest token",
    )
    sampling.add_argument(
        "--top-k",
        type=_number(int, lambda k: k >= 0, "0 or more"),
        metavar="K",
        help="draw from the K likeliest tokens, or with 0 from all",
    )
    sampling.add_argument(
        "--top-p",
        type=_number(float, lambda p: 0 <= p <= 1, "from 0 to 1"),
        metavar="P",
        help="draw from the likeliest tokens whose probabilities add up to P",
    )
    sampling.add_argument("--seed", type=int, metavar="S", help="default: a random one")


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="ircomp",
        description="Compile ONNX, PyTorch and linalg MLIR models to fast CPU shared libraries.",
        epilog="`ircomp COMMAND --help` lists a command's options.",
    )
    top.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, summary: str, shared: str, module: str = "") -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        sub = commands.add_parser(name, help=summary, description=description)
        sub.set_defaults(module=module or name, usage_error=sub.error, **no_options())
        shared = shared.replace("SAMPLES", _SAMPLES)
        for option in shared.replace("SOURCE", _SOURCE).replace("PASSES", _PASSES).split():
            sub.add_argument(option, **_SHARED[option])
        return sub

    def output(sub: argparse.ArgumentParser, metavar: str, help: str) -> None:
        sub.add_argument("-o", "--output", type=Path, required=True, metavar=metavar, help=help)

    sub = command(
        "import", "turn an exported model into linalg text", "--dim", module="import_model"
    )
    sub.add_argument(
        "file", metavar="FILE", help="ONNX, a checkpoint, or .mlir of torch or StableHLO"
    )
    output(sub, "OUT.ir", "where to write the text")

    sub = command(
        "compile",
        "write a shared library and its header",
        "file more_files SOURCE SAMPLES --tuning PASSES",
    )
    output(sub, "OUT.so", "a .so, .dll, .dylib, .wasm, .a or .o; OUT.h is written too")
    sub.add_argument(
        "--os",
        choices=["linux", "windows", "macos"],
        help="the system of a .a or a .o (default: this one)",
    )
    sub.add_argument("--target", **_repeated("T", _TARGET))
    sub.add_argument("--timings", action="store_true", help="print the time that each stage took")

    sub = command(
        "run",
        "call a function, on random inputs if none are given",
        "--function --input --threads --target SOURCE SAMPLES --tuning PASSES",
    )
    sub.add_argument("file", metavar="FILE", help="a model, MLIR text, a compiled library, or -")
    sub.add_argument("--output", **_repeated("Y.npy", "save the next result", type=Path))
    modes = sub.add_mutually_exclusive_group()
    modes.add_argument("--interpret", action="store_true", help="use the NumPy reference")
    modes.add_argument("--profile", action="store_true", help="print the time of each dispatch")

    sub = command(
        "generate", "generate text from a checkpoint, or chat", "--precision SAMPLES --threads"
    )
    sub.add_argument("source", metavar="SOURCE", help="a folder, a GGUF file, or hf:OWNER/NAME")
    prompt = "- reads it from standard input; without one, each line of that is a message of a chat"
    # With nargs="?", Python before 3.12 would not find a prompt that follows an option.
    sub.add_argument("prompt", metavar="[PROMPT]", help=prompt).required = False
    _add_generating_options(sub)

    sub = command(
        "check",
        "compare the compiled code with the source's own runtime, and time it",
        "file --function --input --threads --target --dim --parameters SAMPLES --tuning PASSES",
    )
    sub.add_argument(
        "--output", type=Path, metavar="DIR", help="where to write a small program that fails"
    )
    lower = "compare that precision with f32 instead"
    sub.add_argument("--precision", **_repeated("P", lower, choices=_PRECISIONS))
    sub.set_defaults(seed=0)  # Results can be compared only if they draw the same numbers.

    sub = command("opt", "run passes and print the IR", "--target SOURCE SAMPLES --tile PASSES")
    sub.add_argument("file", nargs="?", **_SHARED["file"])
    which = sub.add_mutually_exclusive_group()
    which.add_argument("--passes", metavar="A,B,C", help="default: the whole pipeline")
    which.add_argument("--until", metavar="PASS", help="the pipeline up to and including PASS")
    which.add_argument("--emit", choices=["loops", "llvm", "asm"], help="print the generated code")
    which.add_argument("--list-passes", action="store_true", help="list the passes")
    sub.add_argument("--print-after-all", action="store_true", help="print IR after every pass")
    sub.add_argument("--elide", action="store_true", help="leave large constants out")

    sub = command(
        "explain",
        "show the dispatches, layouts and memory",
        "file more_files --target SOURCE SAMPLES --tuning --function --input --json PASSES",
    )
    sub.add_argument("--html", type=Path, metavar="FILE", help="write a self-contained page")

    command(
        "plan",
        "show what a tiling would cost",
        "file --tile --json --target --function --dim --state --precision",
    )

    sub = command("repl", "step through the passes interactively", "--target SOURCE PASSES")
    sub.add_argument("file", nargs="?", metavar="FILE", help="a model or MLIR text to load")

    sub = command("targets", "list the targets, their instructions and tiles", "")
    sub.add_argument("names", nargs="*", metavar="T", help="show these targets in full")

    sub = command(
        "tune",
        "measure candidate tiles and keep the best",
        "file --target SOURCE SAMPLES --input --function --threads",
    )
    output(sub, "tuning.json", "where to write them, for `compile --tuning`")

    sub = command("fuzz", "compare compiled and interpreted random programs", "")
    sub.add_argument("--minutes", type=minutes, default=1.0, metavar="N", help="default: 1")
    sub.add_argument("--seed", type=int, metavar="S", help="default: a random one")
    sub.add_argument("--output", type=Path, metavar="DIR", help="where to keep failing programs")
    return top
