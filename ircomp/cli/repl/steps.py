"""Passes as the REPL runs them: one from the user's file, and why one had nothing to do."""

from __future__ import annotations

import inspect
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ircomp import pipeline
from ircomp.analysis.bodies import is_matrix_product
from ircomp.errors import Error, Location
from ircomp.ir import Module, Op
from ircomp.ops.control import Dispatch, GlobalStore
from ircomp.ops.encoding import AnyEncodingChange
from ircomp.ops.structured import Generic
from ircomp.pipeline import Pass
from ircomp.targets import Options


def is_from_file(name: str) -> bool:
    return name.endswith(".py") or ".py:" in name


@contextmanager
def _located(path: str) -> Iterator[None]:
    """A failure of the user's code is an error at the last of their lines that ran."""
    try:
        yield
    except SyntaxError as error:
        place = Location(error.filename or path, error.lineno or 1, error.offset or 1)
        raise Error(error.msg, place) from None
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
        what = error.message if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        if not frames:
            raise Error(f"{path}: {what}") from None
        raise Error(
            what, Location(path, frames[-1].lineno or 1, 1 + (frames[-1].colno or 0))
        ) from None


def from_file(text: str) -> Pass:
    """``FILE.py:FUNCTION``, or ``FILE.py`` with one public function. The file is read anew."""
    file, _, name = text.rpartition(":") if ".py:" in text else (text, "", "")
    path = str(Path(file).expanduser())
    with _located(path):
        # The built-in exit() would close standard input.
        names = runpy.run_path(path, {"exit": sys.exit, "quit": sys.exit}, Path(path).stem)
    own = [
        key
        for key, x in names.items()
        if inspect.isfunction(x) and x.__code__.co_filename == path
        if not key.startswith(("_", "test_"))
    ]
    name = name or (own[0] if len(own) == 1 else "")
    if not callable(names.get(name)):
        known = f"it has {', '.join(own)}" if own else "it has none"
        raise Error(f"name a function from a module to a module, as {file}:FUNCTION: {known}")

    def run(module: Module, options: Options) -> Module:
        with _located(path):
            result = names[name](module)
        return pipeline.returned_module(result)

    return Pass(name, "", run)


class _Need(NamedTuple):
    what: str
    is_it: Callable[[Op], bool]
    #: The passes that make it, and that leave none of it.
    maker: str = ""
    remover: str = ""


def _is_plain_product(op: Op) -> bool:
    return is_matrix_product(op) and not op.result.tensor.encoding


_DISPATCH = _Need("dispatch", lambda op: isinstance(op.kind, Dispatch), "form-dispatches")
_ENCODING = _Need(
    "encoding",
    lambda op: isinstance(op.kind, AnyEncodingChange),
    "set-encoding",
    "materialize-encodings",
)
_LINALG = _Need("linalg op", lambda op: isinstance(op.kind, Generic))
_CONTRACTION = _Need("contraction", is_matrix_product)
_NEEDS = {
    "fuse-elementwise": [_LINALG],
    "defer-divisions": [_CONTRACTION, _Need("division", lambda op: op.kind.name == "arith.divf")],
    "narrow-contractions": [_Need("integer product", lambda op: op.kind.name == "arith.muli")],
    "encode-state": [_Need("state", lambda op: isinstance(op.kind, GlobalStore))],
    "form-dispatches": [_LINALG],
    "clone-producers": [_DISPATCH],
    "set-encoding": [_CONTRACTION, _Need("contraction without an encoding", _is_plain_product)],
    "propagate-encodings": [_CONTRACTION, _ENCODING],
    "hoist-encodings": [_CONTRACTION, _DISPATCH, _ENCODING],
    "fuse-encodings": [_CONTRACTION, _DISPATCH, _ENCODING],
    "materialize-encodings": [_CONTRACTION, _ENCODING],
    "plan-memory": [_DISPATCH],
    "tile-and-fuse": [_LINALG],
}


def obstacle(entry: Pass, module: Module, earlier: list[str]) -> str:
    """Why the pass cannot apply, if that is plain. ``earlier`` are the passes that have run."""
    ops = [op for function in module.functions for op in function.body.walk()]
    for need in _NEEDS.get(entry.name, ()):
        if not any(map(need.is_it, ops)):
            if need.remover in earlier:
                return f"{need.remover} has left no {need.what}"
            is_early = need.maker and need.maker not in earlier
            return f"there is no {need.what}" + (f" before {need.maker}" if is_early else "")
    return ""


def why_idle(entry: Pass, module: Module, earlier: list[str], options: Options) -> str:
    if entry.name == "lower-precision" and options.precision == "f32":
        return "the precision is f32, and `precision` sets a lower one"
    if reason := obstacle(entry, module, earlier):
        return reason
    if entry.name in earlier:
        return "it has run already"
    return f'nothing here fits "{entry.summary}"' if entry.summary else "it returned the same IR"
