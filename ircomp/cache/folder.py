"""The files of a cache's folder: how they are named, written, checked and deleted."""

from __future__ import annotations

import hashlib
import os
import re
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from ircomp import host

#: An entry, or what a writer that was killed left of one. Other files are never deleted.
_OWN_FILE = re.compile(
    r"[0-9a-f]{64}\.(ircomp|weights|so|dylib|dll(\.weights)?|json)(\.\w+\.part)?"
)
#: The time of modification that a file without a checksum is given, in nanoseconds. A write shows.
_UNTOUCHED = 10**18
#: After so many seconds, no writer is still at work on a part.
_ABANDONED = 6 * 3600
#: Notes are small, so they are counted. Each copy of a large file leaves one.
MAX_NOTES = 4096


def users_folder() -> Path | None:
    """None if the cache is turned off, or the user has no home."""
    if chosen := os.environ.get("IRCOMP_CACHE"):
        return None if chosen == "off" else Path(os.path.expanduser(chosen)).absolute()
    variable = "LOCALAPPDATA" if host.SYSTEM == "windows" else "XDG_CACHE_HOME"
    base = Path(os.environ.get(variable) or os.path.expanduser("~/.cache"))
    return base / "ircomp" if base.is_absolute() else None


@cache
def compiler_version() -> str:
    """The source itself, since the version number stays the same while that is edited."""
    digest = hashlib.sha256()
    if archive := getattr(__spec__.loader, "archive", None):  # It was imported from a zip file.
        digest.update(Path(archive).read_bytes())
    for folder, inner, names in os.walk(Path(__file__).parent.parent):
        inner[:] = sorted(set(inner) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".pyc")):
                with open(f"{folder}/{name}", "rb", buffering=0) as file:
                    digest.update(file.readall())
    return digest.hexdigest()


def is_untouched(status: os.stat_result) -> bool:
    return status.st_mtime_ns == _UNTOUCHED


def mark_as_used(file: Path) -> None:
    os.utime(file, ns=(time.time_ns(), _UNTOUCHED))


def seal(path: Path) -> None:
    """For a file that is too large for a checksum, so that nothing would show a loss of power."""
    with open(path, "r+b") as file:
        os.fsync(file.fileno())
    mark_as_used(path)


def part_of(path: Path) -> Path:
    """A name of its own for what is to become ``path``. The folder is made if it is missing."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path.with_name(f"{path.name}.{os.urandom(8).hex()}.part")


@contextmanager
def replacing(path: Path, is_sealed: bool = False) -> Iterator[BinaryIO]:
    part = part_of(path)
    try:
        with open(part, "xb") as file:
            yield file
        if is_sealed:
            seal(part)
        os.replace(part, path)
    finally:
        part.unlink(missing_ok=True)


def remove(path: Path) -> None:
    import shutil

    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def trim(folder: Path, max_bytes: int, spared: Container[Path] = ()) -> None:
    """Beyond ``max_bytes``, delete the files that were used longest ago."""
    entries = []
    notes = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # Another process may be trimming too.
            if not _OWN_FILE.fullmatch(path.name):
                continue
            status = path.stat()
            if path.suffix == ".json":
                notes.append((status.st_mtime_ns, path))
            elif path.suffix != ".part":
                used = status.st_atime_ns if is_untouched(status) else status.st_mtime_ns
                entries.append((used, status.st_size, path))
            elif time.time() - status.st_ctime > _ABANDONED:
                remove(path)
    for _, path in sorted(notes)[:-MAX_NOTES]:
        path.unlink(missing_ok=True)
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > max_bytes and path not in spared:
            with suppress(PermissionError):  # Windows deletes no file that is in use.
                path.unlink(missing_ok=True)
