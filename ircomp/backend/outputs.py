"""An output and the files beside it. Only finished ones are moved into place, which also spares a
library that is loaded."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ircomp import host
from ircomp.backend.formats.weights_file import weights_written_ahead
from ircomp.backend.header import MARK
from ircomp.backend.systems import STATIC_SUFFIXES, System, kind_of
from ircomp.backend.weights import Weights
from ircomp.errors import Error


def is_static(output: Path) -> bool:
    return output.suffix.lower() in STATIC_SUFFIXES


def companions_of(output: Path, system: type[System]) -> list[Path]:
    return [output.with_suffix(x) for x in ((".h",) if is_static(output) else system.companions)]


def _check_companion(path: Path) -> None:
    """No one names that file, so only one that ircomp has written may be lost."""
    if path.is_file():
        with path.open("rb") as file:
            if MARK.encode() in file.readline(2 * len(MARK)):
                return
    if os.path.lexists(path):
        what = f"the header {path}" if path.suffix == ".h" else path
        raise Error(
            f"cannot write {what}: a file that ircomp did not write has that name. "
            "Move it, or name another output"
        )


@contextmanager
def _reporting_failures(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write {output}: {error.strerror or error}") from None


def check_output(output: Path, os_name: str | None = None) -> None:
    """Refuse what can be told before any code is generated."""
    system = kind_of(output, os_name)
    with _reporting_failures(output):
        if not output.name or not output.parent.is_dir():
            raise Error(f"cannot write {output}: name a file in a folder that exists")
        companions = companions_of(output, system)
        if output in companions:
            raise Error(f"cannot write {output}: name a {system.suffix} or .o file")
        for path in (output, *companions):
            if path.exists() and not path.is_file():
                raise Error(f"cannot write {path}: it is not a regular file")
        for path in companions:
            _check_companion(path)
    if not is_static(output) and (missing := system.missing_tool()):
        raise Error(f"cannot write {output}: {missing}")


class Draft(NamedTuple):
    """A file that is to become the output, and the weights that are on their way into it."""

    path: Path
    weights: Weights

    def finish(self, output: Path) -> None:
        others = [path for path in self.path.parent.iterdir() if path != self.path]
        for path in others:
            _check_companion(output.with_name(path.name))
        try:
            self.path.replace(output)
        except PermissionError:
            if host.SYSTEM != "windows" or not os.access(output, os.W_OK):
                raise
            raise Error(
                f"cannot replace {output}, which is in use: "
                "end the programs that have loaded it, or name another output"
            ) from None
        for path in others:
            path.replace(output.with_name(path.name))


@contextmanager
def draft_of(output: Path, os_name: str | None = None) -> Iterator[Draft]:
    check_output(output, os_name)
    start = None if is_static(output) else kind_of(output, os_name).weights_offset
    with (
        _reporting_failures(output),
        tempfile.TemporaryDirectory(prefix=".ircomp-", dir=output.parent) as folder,
    ):
        path = Path(folder, output.name)
        if start is None:
            yield Draft(path, Weights())
        else:
            with weights_written_ahead(path, start) as weights:
                yield Draft(path, weights)
