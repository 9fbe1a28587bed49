"""``ircomp import``: an ONNX model to linalg text, through IREE's importer."""

from __future__ import annotations

import importlib.util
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
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if line[:1].strip()]
        lines = [x for x in lines if not x.startswith("Traceback")] or ["it gave no reason"]
        shown = "".join(f"\n  {line[:_SHOWN_WIDTH]}" for line in lines[:_SHOWN_LINES])
        raise Error(f"IREE cannot {what}:{shown}")


def run(args: Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("onnx", "iree"))):
        raise Error("`ircomp import` needs IREE's importer: pip install 'ircomp[onnx]'")
    files.refuse_overwriting(args.file, args.output)
    with (
        files.replacing(args.output) as output,
        tempfile.TemporaryDirectory(prefix="ircomp-") as folder,
        progress(3) as step,
    ):
        step("read")
        model = _load(args.file)
        model.graph.name = "main"  # It becomes the function's name.
        dynamic = _fix_dims(model.graph, dict(args.dim))
        fixed, imported = Path(folder, "model.onnx"), Path(folder, "torch.mlir")
        fixed.write_bytes(model.SerializeToString())
        del model
        step("import")
        _run_tool(
            f"import {args.file}", "import_onnx", fixed, "-o", imported,
            f"--data-dir={Path(args.file).absolute().parent}", f"--opset-version={_OLDEST_OPSET}",
        )  # fmt: skip
        step("lower to linalg")
        _run_tool(
            f"lower {args.file} to linalg", "scripts.iree_compile", imported, "--compile-to=input",
            "--iree-torch-emit-async-entry-points=false", "--mlir-disable-threading",
            "-o", output.absolute(),
        )  # fmt: skip
    if dynamic:
        names = ", ".join(dynamic)
        print(f"note: these dims stay dynamic, unless --dim fixes them: {names}", file=sys.stderr)
    return 0
