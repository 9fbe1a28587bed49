"""``ircomp import``: an exported model to linalg text."""

from __future__ import annotations

import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ircomp.cli import files
from ircomp.cli.terminal import progress
from ircomp.errors import Error, Unsupported
from ircomp.report.text import printable

#: IREE cannot lower some ops of older sets, so those are converted first.
_OLDEST_OPSET = 17
_TO_LINALG = (
    "--compile-to=input",
    "--iree-torch-emit-async-entry-points=false",
    "--iree-input-demote-f64-to-f32=false",
    "--mlir-disable-threading",
)
_OTHER_DIALECTS = (".mlir", ".mlirbc")
_SHOWN_LINES, _SHOWN_WIDTH = 6, 240


def _with_dims(path: str, sizes: Mapping[str, int]) -> bytes:
    """The model, with those dims fixed wherever it names them."""
    from ircomp.frontends.onnx.files import load_model

    model = load_model(path)
    graph = model.graph
    graph.name = "main"  # It becomes the function's name.
    for value in (*graph.input, *graph.output, *graph.value_info):
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if (name := dim.dim_param or f"{value.name}:{axis}") in sizes:
                dim.dim_value = sizes[name]
    contents: bytes = model.SerializeToString()
    return contents


def _run_tool(what: str, module: str, *arguments: object) -> None:
    command = [sys.executable, "-m", f"iree.compiler.tools.{module}", *map(str, arguments)]
    pipes: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, errors="replace", process_group=0, **pipes) as tool:
        try:
            _, complaints = tool.communicate()
        except BaseException:
            os.killpg(tool.pid, signal.SIGKILL)  # The tool has a child of its own.
            raise
    if tool.returncode:
        lines = [line for line in complaints.splitlines() if line[:1].strip()]
        lines = [x for x in lines if not x.startswith("Traceback")] or ["it gave no reason"]
        shown = "".join(f"\n  {line[:_SHOWN_WIDTH]}" for line in lines[:_SHOWN_LINES])
        raise Error(f"IREE cannot {what}:{shown}")


def _through_iree(args: Namespace, output: Path) -> None:
    source = Path(args.file).absolute()
    with tempfile.TemporaryDirectory(prefix="ircomp-") as folder:
        if source.suffix not in _OTHER_DIALECTS:
            fixed, data = Path(folder, "fixed.onnx"), f"--data-dir={source.parent}"
            fixed.write_bytes(_with_dims(args.file, dict(args.dim)))
            source, opset = Path(folder, "torch.mlir"), f"--opset-version={_OLDEST_OPSET}"
            _run_tool(f"import {args.file}", "import_onnx", fixed, data, opset, "-o", source)
        what = f"lower {args.file} to linalg"
        _run_tool(what, "scripts.iree_compile", source, *_TO_LINALG, "-o", output.absolute())


def _import_model(args: Namespace, output: Path, has_iree: bool) -> None:
    from ircomp.frontends import onnx

    try:
        module = onnx.read(args.file, dict(args.dim))
    except Unsupported as refusal:
        if not has_iree:
            raise
        reason = str(refusal).replace("error: ", "", 1)
        print(
            f"warning: IREE's importer takes over, so check the results. {reason}", file=sys.stderr
        )
        _through_iree(args, output)
        return
    output.write_text(str(module), encoding="utf-8")
    if dims := dict.fromkeys(
        n for label in module.functions[0].argument_labels for n in label.dims if n
    ):
        names = printable(", ".join(dims))
        print(f"note: these dims stay dynamic, unless --dim fixes them: {names}", file=sys.stderr)


def run(args: Namespace) -> int:
    is_mlir, has_iree = (
        Path(args.file).suffix in _OTHER_DIALECTS,
        bool(importlib.util.find_spec("iree")),
    )
    if is_mlir and args.dim:
        args.usage_error("--dim is for ONNX models")
    if not Path(args.file).is_file():
        raise Error(f"cannot read {args.file}: there is no such file")
    if is_mlir and not has_iree:
        raise Error("torch and StableHLO text needs IREE's importer: pip install 'ircomp[iree]'")
    files.refuse_overwriting(args.file, args.output)
    with files.replacing(args.output) as output, progress(1) as step:
        step("import")
        if is_mlir:
            _through_iree(args, output)
        else:
            _import_model(args, output, has_iree)
    return 0
