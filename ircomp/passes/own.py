"""A user's pass: reading it from a file, running it, and verifying what it returns."""

from __future__ import annotations

import inspect
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ircomp.errors import Error, Location
from ircomp.ir import Module
from ircomp.ops.verify import verify
from ircomp.targets.options import OwnPass


def is_from_file(text: str) -> bool:
    return text.endswith(".py") or ".py:" in text


def file_of(text: str) -> str:
    """Of ``FILE.py:FUNCTION`` or ``FILE.py``."""
    return str(Path(os.path.expanduser(text.rpartition(":")[0] if ".py:" in text else text)))


def name_of(run: object) -> str:
    run = getattr(run, "func", run)  # Of a partial.
    return getattr(run, "__name__", type(run).__name__)


@contextmanager
def _located(path: str, lead: str = "") -> Iterator[None]:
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
            raise Error(f"{lead or f'{path}: '}{what}") from None
        place = Location(path, frames[-1].lineno or 1, 1 + (frames[-1].colno or 0))
        raise Error(f"{what} ({lead.rstrip(': ')})" if lead else what, place) from None


def _lies_in(folder: Path, name: str) -> bool:
    """Whether the imported module of that name is a file or a package directly in ``folder``."""
    names = getattr(sys.modules[name], "__dict__", {})
    is_file = names.get("__file__") == str(folder / f"{name}.py")
    return is_file or ("." not in name and str(folder / name) in (names.get("__path__") or ()))


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """As a script does, a pass may import the files beside it. They are read anew each time."""
    known, writes_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.path.append(str(folder))
    sys.dont_write_bytecode = True  # It would hide an edit within the same second.
    try:
        yield
    finally:
        sys.dont_write_bytecode = writes_bytecode
        new = set(sys.modules) - known
        beside = {name for name in new if _lies_in(folder, name)}
        sys.path.remove(str(folder))
        for name in new:
            if name.partition(".")[0] in beside:
                del sys.modules[name]


def _is_defined_in(item: Any, path: str) -> bool:
    return inspect.isfunction(item) and inspect.unwrap(item).__code__.co_filename == path


def from_file(text: str, place: str = "") -> OwnPass:
    """``FILE.py:FUNCTION``, or ``FILE.py`` with one public function. The file is read anew."""
    if not is_from_file(text):
        raise Error(f"expected a pass as FILE.py:FUNCTION, not {text!r}")
    path, name = file_of(text), text.rpartition(":")[2] if ".py:" in text else ""
    if not os.path.isfile(path):
        raise Error(f"cannot read {path}: No such file or directory")
    folder = Path(path).resolve().parent
    with _located(path), _importing_from(folder):
        # The built-in exit() would close standard input.
        names = runpy.run_path(path, {"exit": sys.exit, "quit": sys.exit}, Path(path).stem)
    public = (key for key in names if not key.startswith(("_", "test_")))
    own = [key for key in public if _is_defined_in(names[key], path)]
    name = name or (own[0] if len(own) == 1 else "")
    if not callable(names.get(name)):
        known = f"it has {', '.join(own)}" if own else "it has none"
        raise Error(f"name a function from a module to a module, as {path}:FUNCTION: {known}")

    def run(module: Module) -> Any:
        with _located(path, f"in the pass {name}: "), _importing_from(folder):
            return names[name](module)

    return OwnPass(place, name, run, text)


def own_pass(place: str, given: str | Callable[[Module], Module]) -> OwnPass:
    if isinstance(given, str):
        return from_file(given, place)
    if not callable(given):
        raise Error(f"the pass after {place} is a {type(given).__name__}, not a function")

    def run(module: Module) -> Module:
        try:
            return given(module)
        except Error as error:
            message = f"{error.message} (in the pass {name_of(given)})"
            raise Error(message, error.location) from error

    return OwnPass(place, name_of(given), run)


def returned_module(result: object, who: str = "the pass") -> Module:
    if not isinstance(result, Module):
        what = "None" if result is None else f"an object of type {type(result).__name__}"
        hint = "; ircomp.parse makes one of text" if isinstance(result, str) else ""
        raise Error(f"{who} returned {what}, but it must return a Module{hint}")
    return result


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"the pass {name} returned bad IR: {error.message}", error.location) from None


def run_verified(own: OwnPass, module: Module) -> Module:
    result = returned_module(own.run(module), f"the pass {own.name}")
    with blaming(own.name):
        try:
            verify(result, module)
        except (AttributeError, TypeError, LookupError) as error:  # Parts of the wrong classes.
            raise Error(f"it is malformed ({error})") from error
    return replace(result, metadata=result.metadata or module.metadata)
