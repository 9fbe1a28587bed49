"""Libraries in the user's cache, found by their sources' contents without the compiler.

A hit imports NumPy and the runtime, and maps the library. A large file is hashed once, and then
known by its stamp. A copy is hashed again but not compiled again, so a cache can move into an
image or to another machine. A folder that cannot be written only costs time.
"""

from __future__ import annotations

import ctypes
import hashlib
import itertools
import json
import os
import stat
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from ircomp import host
from ircomp.cache import folder
from ircomp.errors import Error
from ircomp.runtime.library import Compiled, load
from ircomp.runtime.pe import WEIGHTS_SUFFIX
from ircomp.stamps import current_stamp, stamp_of, status_of, wait_until_settled

_DEFAULT_GIB = 16
#: A smaller file is hashed about as fast as its digest is looked up.
_FEWEST_REMEMBERED_BYTES = 1 << 18
#: The lines of /proc/cpuinfo that decide the host's target.
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "CPU imp", "CPU part", "Features")
_BRAND_ON_MACOS = b"machdep.cpu.brand_string"

#: A file's path, or its contents.
Input: TypeAlias = str | os.PathLike[str] | bytes


def _max_bytes() -> int:
    text = os.environ.get("IRCOMP_CACHE_GIB") or _DEFAULT_GIB
    try:
        return int(float(text) * 2**30)
    except (ValueError, OverflowError):
        raise Error(f"IRCOMP_CACHE_GIB must be a number, not {text!r}") from None


@cache
def _host() -> list[str]:
    """What tells this CPU from those with another target, without asking LLVM."""
    if host.SYSTEM == "windows":
        return [host.ARCH, os.environ.get("PROCESSOR_IDENTIFIER", "")]
    if host.SYSTEM == "macos":
        brand = ctypes.create_string_buffer(256)
        size = ctypes.byref(ctypes.c_size_t(len(brand)))
        host.c_library().sysctlbyname(_BRAND_ON_MACOS, brand, size, None, ctypes.c_size_t(0))
        return [host.ARCH, brand.value.decode(errors="replace")]
    lines = [host.ARCH]
    with suppress(OSError), open("/proc/cpuinfo") as file:
        first_cpu = itertools.takewhile(str.strip, file)
        lines += [line for line in first_cpu if line.startswith(_CPU_FIELDS)]
    return lines


def _entry(where: Path, suffix: str, *key: object) -> Path:
    return where / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()}{suffix}"


def _recall(entry: Path) -> Any:
    """None if the entry is missing or damaged."""
    with suppress(OSError):
        checksum, _, text = entry.read_bytes().partition(b"\n")
        if checksum == hashlib.sha256(text).hexdigest().encode():
            return json.loads(text)
    return None


def _note(entry: Path, value: object) -> None:
    text = json.dumps(value).encode()
    with suppress(OSError), folder.replacing(entry) as file:
        file.write(hashlib.sha256(text).hexdigest().encode() + b"\n" + text)


class Inputs:
    """The files of a source, as they are now. Nothing is kept that was made after one changed."""

    def __init__(self, files: Sequence[Input] = (), is_cached: bool = True) -> None:
        self._folder = folder.users_folder() if is_cached else None
        self._digests: list[str] = []
        self._stamps: dict[str, tuple[int, ...] | None] = {}
        self.add(files)

    def add(self, files: Sequence[Input]) -> None:
        """More of them, such as those that the first ones name."""
        for file in files:
            if self._folder is None:
                return
            try:
                self._digests.append(self._digest(self._folder, file))
            except (OSError, ValueError):  # The front end will say what is wrong with it.
                self._folder = None

    def _digest(self, where: Path, source: Input) -> str:
        if isinstance(source, bytes):
            return hashlib.sha256(source).hexdigest()
        status = status_of(source)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("it may not be the same when it is read again")
        wait_until_settled(status)
        self._stamps[os.path.abspath(source)] = stamp_of(status)
        entry = _entry(where, ".json", "digest", stamp_of(status))
        is_large = status.st_size >= _FEWEST_REMEMBERED_BYTES
        if is_large and (known := _recall(entry)):
            return str(known)
        with open(source, "rb", buffering=0) as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if is_large and self._are_unchanged():
            _note(entry, digest)
            with suppress(OSError):
                folder.trim(where, sys.maxsize)
        return digest

    def _are_unchanged(self) -> bool:
        return all(current_stamp(path) == stamp for path, stamp in self._stamps.items())

    def _entry(self, where: Path, suffix: str, *key: object) -> Path:
        return _entry(where, suffix, folder.compiler_version(), self._digests, *key)

    def remembered(self, question: object, answer: Callable[[], Any]) -> Any:
        """What ``answer`` says of these files. The question and the answer must fit into JSON."""
        if self._folder is None:
            return json.loads(json.dumps(answer()))
        entry = self._entry(self._folder, ".json", question)
        if (value := _recall(entry)) is None:
            value = json.loads(json.dumps(answer()))
            if self._are_unchanged():
                _note(entry, value)
        return value

    def compiled(
        self,
        source: Callable[[], Any],
        threads: int | None = None,
        variant: object = None,
        **options: Any,
    ) -> Compiled:
        """The program of these files. Only if the cache lacks it is ``source()`` compiled, with the
        ``options`` of ``ircomp.compile``. ``variant`` is all else that ``source`` depends on."""
        options.setdefault("target", (os.environ.get("IRCOMP_TARGET") or "host").split(","))
        # Files are known by their contents. Arrays are too, but only in the cache of modules.
        samples = options.get("calibration") or []
        samples = samples if isinstance(samples, list | tuple) else [samples]
        if all(isinstance(sample, str) for sample in samples):
            self.add(samples)
        else:
            self._folder = None
        # Only running a user's pass tells what it does now.
        if self._folder is not None and not options.get("after"):
            names = [options["target"]] if isinstance(options["target"], str) else options["target"]
            cpu = _host() if {"host", "native"}.intersection(names) else None
            key = cpu, variant, sorted(options.items())
            entry = self._entry(self._folder, host.LIBRARY_SUFFIX, *key)
            if (program := _open(entry, threads)) is None:
                program = self._build(entry, source, threads, options)
            if program is not None:
                return program
        import ircomp

        in_memory = ircomp.compile(source(), threads, **options)
        assert isinstance(in_memory, Compiled)
        return in_memory

    def _build(
        self,
        entry: Path,
        source: Callable[[], Any],
        threads: int | None,
        options: Mapping[str, Any],
    ) -> Compiled | None:
        """None if the folder does not take it."""
        import ircomp

        max_bytes = _max_bytes()
        try:
            (draft := folder.part_of(entry)).mkdir()
        except OSError:
            return None
        try:
            ircomp.build(source(), library := draft / f"cached{entry.suffix}", **options)
            # Windows moves no file that is loaded.
            program = None if host.SYSTEM == "windows" else _loaded(library, threads)
            if self._are_unchanged():
                with suppress(OSError):
                    for made in _with_weights(library):
                        folder.seal(made)
                        made.replace(entry.with_name(made.name.replace(library.name, entry.name)))
                    folder.trim(entry.parent, max_bytes, spared=_with_weights(entry))
            return _open(entry, threads) if program is None else program
        except Error as error:
            if error.message.startswith(f"cannot write {draft}"):
                return None
            raise
        finally:
            folder.remove(draft)


def _with_weights(library: Path) -> list[Path]:
    """A large DLL has its weights beside it. They come first, so that it is never without them."""
    weights = library.with_name(library.name + WEIGHTS_SUFFIX)
    return [weights, library] if weights.exists() else [library]


def _loaded(library: Path, threads: int | None) -> Compiled:
    """From a file system that allows no code, it is copied into memory."""
    if sys.platform != "linux" or not os.statvfs(library).f_flag & os.ST_NOEXEC:
        return load(library, threads)
    with open(os.memfd_create("ircomp"), "wb") as copy:
        copy.write(library.read_bytes())
        copy.flush()
        return load(f"/proc/self/fd/{copy.fileno()}", threads)


def _open(entry: Path, threads: int | None) -> Compiled | None:
    """None if the entry is missing or damaged."""
    with suppress(OSError, Error):
        files = _with_weights(entry)
        if all(folder.is_untouched(file.stat()) for file in files):
            program = _loaded(entry, threads)
            with suppress(OSError):  # The folder may be read-only.
                for file in files:
                    folder.mark_as_used(file)
            return program
    return None
