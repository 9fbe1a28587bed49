"""LLVM's linker, for the formats that ircomp does not link itself."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ircomp.errors import Error

_INSTALLING = "`apt install lld`, `brew install lld` or `conda install -c conda-forge lld`"


def _program() -> str | None:
    """Every name of it takes ``-flavor``."""
    return next(filter(None, map(shutil.which, ("lld", "ld.lld", "ld64.lld", "wasm-ld"))), None)


def missing() -> str | None:
    return None if _program() else f"it needs LLVM's linker: install that with {_INSTALLING}"


def run(flavor: str, arguments: Sequence[str | os.PathLike[str]], cwd: Path | None = None) -> None:
    """``flavor`` is ``darwin`` or ``wasm``."""
    program = _program()
    if program is None:
        raise Error(f"cannot link: {missing()}")
    command = [os.path.abspath(program), "-flavor", flavor, *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, errors="replace")
    if done.returncode:
        raise Error(f"cannot link with {program}: {done.stderr.strip()}")
