"""Writing files: whole or not at all, and never over what the command reads."""

from __future__ import annotations

import os
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ircomp import frontends
from ircomp.cli.files import is_library
from ircomp.errors import Error

_STDIN = 0


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to. Only if the block succeeds does that file take the place of ``path``."""
    try:
        if path.is_dir():
            raise Error(f"cannot write {path}: it is a folder")
        if path.exists() and not path.is_file():
            yield path  # A device or a pipe must stay what it is.
            return
        real = path.resolve()
        with tempfile.TemporaryDirectory(prefix=".ircomp-", dir=real.parent) as folder:
            yield Path(folder, real.name)
            Path(folder, real.name).replace(real)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")


def _inputs(args: Namespace) -> list[str]:
    """The paths that the command line may name. One may stand behind ``NAME=``."""
    given = [*args.parameters, *args.input]
    named = [text[at + 1 :] for text in given for at, sign in enumerate(text) if sign == "="]
    return list(filter(None, [args.file, args.tuning, *given, *named]))


def _weight_files(model: str) -> Sequence[Path]:
    if model == "-" or not Path(model).is_file() or frontends.format_of(model) != "onnx":
        return []
    from ircomp.frontends.onnx.files import external_files

    return external_files(model)


def _is_same(output: Path, source: str | Path) -> bool:
    with suppress(OSError, ValueError):
        return os.path.samestat(output.stat(), os.stat(_STDIN if source == "-" else source))
    return False


def refuse_overwriting(args: Namespace, *outputs: Path) -> None:
    """No output may be a file that ``args`` name for reading, or that their model refers to."""
    places = [os.path.realpath(output) for output in outputs]
    for output, place in zip(outputs, places):
        if places.count(place) > 1 and (output.is_file() or not output.exists()):
            raise Error(f"cannot write {output}: it is named for two outputs")
        if not output.is_file():
            continue
        if any(_is_same(output, path) for path in _inputs(args)):
            raise Error(f"cannot write {output}: it is the input")
        # Listing a model's weights takes as long as parsing it, so recompiling does without.
        weights = [] if is_library(str(output)) else _weight_files(args.file)
        if any(_is_same(output, path) for path in weights):
            raise Error(f"cannot write {output}: it holds weights of {args.file}")
