"""Writing files: whole or not at all, and never over what the command reads."""

from __future__ import annotations

import itertools
import os
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ircomp import sources
from ircomp.cli import files
from ircomp.errors import Error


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


def unused_name(folder: Path, stem: str, suffix: str) -> Path:
    """No file has its stem, since those of an earlier run may have been edited."""
    stems = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return next(folder / f"{x}{suffix}" for x in stems if not any(folder.glob(f"{x}.*")))


def refuse_overwriting(args: Namespace, *outputs: Path) -> None:
    """No output may be a file that ``args`` name for reading, or that their model refers to."""
    places = [os.path.realpath(output) for output in outputs]
    for output, place in zip(outputs, places):
        if places.count(place) > 1 and (output.is_file() or not output.exists()):
            raise Error(f"cannot write {output}: it is named for two outputs")
        models = files.named_sources(args) or {"": args.file}
        passes = [source.rpartition(".py")[0] + ".py" for _, source in args.after]
        others = filter(
            None, [args.tuning, *args.parameters, *args.input, *args.calibration, *passes]
        )
        sources.refuse_overwriting(output, list(filter(None, models.values())), list(others))
