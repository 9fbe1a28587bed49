"""``python -m ircomp.onnxruntime app.py``: run a program with ircomp in ONNX Runtime's place."""

from __future__ import annotations

import importlib.util
import os
import runpy
import sys
from typing import NoReturn

from ircomp.onnxruntime import install

_USAGE = """\
usage: python -m ircomp.onnxruntime (SCRIPT | -m MODULE) [ARGUMENT...]

Run a Python program in which `import onnxruntime` gives ircomp.onnxruntime."""


def _refuse(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(2)


def _run_module(name: str, arguments: list[str]) -> None:
    if not importlib.util.find_spec(name.partition(".")[0] or "__none__"):
        _refuse(f"error: there is no module {name!r}")
    sys.argv = [name, *arguments]
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run_script(path: str, arguments: list[str]) -> None:
    if not os.path.exists(path):
        _refuse(f"error: there is no file {path}")
    if not sys.flags.safe_path:  # In place of the working folder, as Python itself has it.
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    sys.argv = [path, *arguments]
    runpy.run_path(os.path.abspath(path), run_name="__main__")


def main() -> None:
    install()
    match sys.argv[1:]:
        case ["-h" | "--help", *_]:
            print(_USAGE)
        case ["-m", name, *arguments]:
            _run_module(name, arguments)
        case [path, *arguments] if not path.startswith("-"):
            _run_script(path, arguments)
        case _:
            _refuse(_USAGE)


if __name__ == "__main__":
    main()
