"""``ircomp import``: an exported model to linalg text."""

from __future__ import annotations

import importlib.util
import os
import signal
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from ircomp import frontends
from ircomp.cli import outputs
from ircomp.cli.terminal import progress
from ircomp.errors import Error
from ircomp.report.text import printable
from ircomp.sources import read_source

_TO_LINALG = (
    "--compile-to=input",
    "--iree-torch-emit-async-entry-points=false",
    "--iree-input-demote-f64-to-f32=false",
    "--mlir-disable-threading",
)
_OTHER_DIALECTS = (".mlir", ".mlirbc")
_SHOWN_LINES, _SHOWN_WIDTH = 6, 240


def _through_iree(source: str, output: Path) -> None:
    compiler = [sys.executable, "-m", "iree.compiler.tools.scripts.iree_compile"]
    command = [*compiler, str(Path(source).absolute()), *_TO_LINALG, "-o", str(output.absolute())]
    pipes: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    group: dict[str, Any] = {} if sys.platform == "win32" else {"process_group": 0}
    with subprocess.Popen(command, errors="replace", **group, **pipes) as tool:
        try:
            _, complaints = tool.communicate()
        except BaseException:
            if sys.platform != "win32":  # There Ctrl-C reaches all of a console's processes.
                os.killpg(tool.pid, signal.SIGKILL)  # The tool has a child of its own.
            raise
    if tool.returncode:
        lines = [line for line in complaints.splitlines() if line[:1].strip()]
        lines = [x for x in lines if not x.startswith("Traceback")] or ["it gave no reason"]
        shown = "".join(f"\n  {line[:_SHOWN_WIDTH]}" for line in lines[:_SHOWN_LINES])
        raise Error(f"IREE cannot lower {source} to linalg:{shown}")


def _import_model(args: Namespace, output: Path) -> None:
    if frontends.format_of(args.file) == "checkpoint":
        module = read_source(args.file, dict(args.dim))
    else:
        from ircomp.frontends import onnx

        module = onnx.read(args.file, dict(args.dim))
    output.write_text(str(module), encoding="utf-8")
    if dims := dict.fromkeys(
        n for label in module.functions[0].argument_labels for n in label.dims if n
    ):
        names = printable(", ".join(dims))
        print(f"note: these dims stay dynamic, unless --dim fixes them: {names}", file=sys.stderr)


def run(args: Namespace) -> int:
    is_mlir = Path(args.file).suffix in _OTHER_DIALECTS
    if is_mlir and args.dim:
        args.usage_error("--dim is for ONNX models")
    if not Path(args.file).is_file() and frontends.format_of(args.file) != "checkpoint":
        raise Error(f"cannot read {args.file}: there is no such file")
    if is_mlir and not importlib.util.find_spec("iree"):
        raise Error("torch and StableHLO text needs IREE's importer: pip install 'ircomp[iree]'")
    outputs.refuse_overwriting(args, args.output)
    with outputs.replacing(args.output) as output, progress(1) as step:
        step("import")
        if is_mlir:
            _through_iree(args.file, output)
        else:
            _import_model(args, output)
    return 0
