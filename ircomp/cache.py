"""A folder of compiled programs, keyed by the module, the options and the compiler's own source.

An entry is one file: a checksum, then a pickle. It is written under another name and then renamed,
so processes need no lock. Loading one runs its code, so the folder must be as trusted as a library.
"""

from __future__ import annotations

import hashlib
import json
import os
import pickle
import re
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path

import llvmlite
import numpy as np

from ircomp.ir import Module, Type
from ircomp.ir.data import Data
from ircomp.ops.writer import Writer
from ircomp.runtime.library import Compiled, Image
from ircomp.targets import Options

#: Beyond this many bytes, the entries that were used longest ago are deleted.
MAX_BYTES = 4 << 30
_CHECKSUM_BYTES = hashlib.sha256().digest_size
#: An entry, or what a writer that was killed left of one. Other files are never deleted.
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.ircomp(\.\w+\.part)?")


class _HashingWriter(Writer):
    def constant(self, type: Type, source: Data) -> str:
        text = source.fingerprint() if source.shape else source.array().tobytes().hex()
        return f"{text} : {self.type(type)}"


@cache
def _compiler_version() -> str:
    """The source itself, since the version number stays the same while that is edited."""
    digest = hashlib.sha256(f"{llvmlite.__version__} {np.__version__}".encode())
    for path in sorted(Path(__file__).parent.rglob("*")):
        if path.suffix in (".py", ".ll") and path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()


def key_of(module: Module, options: Options) -> str:
    writer = _HashingWriter(module.globals)
    functions = list(map(writer.function, module.functions))
    # The errors of compiled code quote these.
    places = dict.fromkeys(op.location for f in module.functions for op in f.body.walk())
    quoted = [(str(place), place.excerpt()) for place in places if place]
    parts = [_compiler_version(), asdict(options), writer.preamble(), functions, quoted]
    text = json.dumps(parts, default=lambda x: sorted(x) if isinstance(x, frozenset) else repr(x))
    return hashlib.sha256(text.encode()).hexdigest()


def _load(path: Path) -> Image | None:
    """None if the entry is missing or damaged."""
    try:
        with open(path, "rb") as file:
            if file.read(_CHECKSUM_BYTES) != hashlib.file_digest(file, "sha256").digest():
                return None
            file.seek(_CHECKSUM_BYTES)
            image: Image = pickle.load(file)
    except OSError:
        return None
    with suppress(OSError):  # The folder may be read-only.
        os.utime(path)
    return image


def _store(path: Path, image: Image) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(".part", f"{path.name}.", path.parent)
    try:
        with open(descriptor, "w+b") as file:
            file.seek(_CHECKSUM_BYTES)
            pickle.dump(image, file, pickle.HIGHEST_PROTOCOL)
            file.seek(_CHECKSUM_BYTES)
            checksum = hashlib.file_digest(file, "sha256").digest()
            file.seek(0)
            file.write(checksum)
        if os.path.getsize(partial) <= MAX_BYTES:
            os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    entries = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # Another process may be trimming too.
            if _OWN_FILE.fullmatch(path.name):
                entries.append((path.stat().st_mtime_ns, path.stat().st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)


def image_of(program: object) -> Image:
    """The code and the weights, from which programs with any number of threads can be made."""
    assert isinstance(program, Compiled)
    return program._contexts.image


def cached(
    folder: str | os.PathLike[str], key: str, threads: int | None, compile: Callable[[], Compiled]
) -> Compiled:
    """The program under ``key``, or else the one that ``compile`` makes, which is then kept."""
    path = Path(folder).expanduser() / f"{key}.ircomp"
    if image := _load(path):
        return Compiled(image, threads)
    program = compile()
    try:
        _store(path, image_of(program))
        _trim(path.parent)
    except OSError as error:
        warnings.warn(f"cannot write to the cache in {folder}: {error.strerror}", stacklevel=3)
    return program
