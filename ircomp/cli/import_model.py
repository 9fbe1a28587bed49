"""``ircomp import``: an exported model to linalg text, through IREE's importers."""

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
from ircomp.errors import Error

#: IREE cannot lower some ops of older sets, so those are converted first.
_OLDEST_OPSET = 17
_TO_LINALG = (
    "--compile-to=input",
    "--iree-torch-emit-async-entry-points=false",
    "--iree-input-demote-f64-to-f32=false",
    "--mlir-disable-threading",
)
_SHOWN_LINES, _SHOWN_WIDTH = 6, 240


def _load(path: str) -> Any:
    import onnx

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except Exception:  # Which one depends on the implementation of protobuf.
        model = onnx.ModelProto()
    if not model.graph.output:
        raise Error(f"{path} is not an ONNX model, or it is damaged")
    return model


def _fix_dims(graph: Any, sizes: Mapping[str, int]) -> list[str]:
    """Return the names of the inputs' dims that stay dynamic. One without a name of its own is
    called after its input and axis, as in ``x:0``."""

    def dynamic(values: Any) -> list[tuple[str, Any]]:
        return [
            (dim.dim_param or f"{value.name}:{axis}", dim)
            for value in values
            for axis, dim in enumerate(value.type.tensor_type.shape.dim)
            if not dim.HasField("dim_value") or dim.dim_value < 0
        ]

    names = list(dict.fromkeys(name for name, _ in dynamic(graph.input)))
    for name in sizes:
        if name not in names:
            raise Error(
                f"the model has no dynamic dim '{name}': it has {', '.join(names) or 'none'}"
            )
    for name, dim in dynamic([*graph.input, *graph.output, *graph.value_info]):
        if name in sizes:
            dim.dim_value = sizes[name]
    return [name for name in names if name not in sizes]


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


def _import_onnx(path: str, sizes: Mapping[str, int], imported: Path) -> list[str]:
    """Write the model in the torch dialect, and return the dims that stay dynamic."""
    model, fixed = _load(path), imported.with_suffix(".onnx")
    model.graph.name = "main"  # It becomes the function's name.
    dynamic = _fix_dims(model.graph, sizes)
    fixed.write_bytes(model.SerializeToString())
    del model
    flags = f"--data-dir={Path(path).absolute().parent}", f"--opset-version={_OLDEST_OPSET}"
    _run_tool(f"import {path}", "import_onnx", fixed, *flags, "-o", imported)
    return dynamic


def run(args: Namespace) -> int:
    source, dynamic = Path(args.file).absolute(), []
    is_mlir = source.suffix in (".mlir", ".mlirbc")
    if is_mlir and args.dim:
        args.usage_error("--dim is for ONNX models")
    if not source.is_file():
        raise Error(f"cannot read {args.file}: there is no such file")
    if not all(map(importlib.util.find_spec, ("onnx", "iree"))):
        raise Error("`ircomp import` needs IREE's importer: pip install 'ircomp[onnx]'")
    files.refuse_overwriting(args.file, args.output)
    with (
        files.replacing(args.output) as output,
        tempfile.TemporaryDirectory(prefix="ircomp-") as folder,
        progress(2) as step,
    ):
        step("import")
        if not is_mlir:
            source = Path(folder, "torch.mlir")
            dynamic = _import_onnx(args.file, dict(args.dim), source)
        step("lower to linalg")
        what = f"lower {args.file} to linalg"
        _run_tool(what, "scripts.iree_compile", source, *_TO_LINALG, "-o", output.absolute())
    if dynamic:
        names = ", ".join(dynamic)
        print(f"note: these dims stay dynamic, unless --dim fixes them: {names}", file=sys.stderr)
    return 0
