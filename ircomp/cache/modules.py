"""A folder of compiled programs, keyed by the module, the options and the compiler's own source.

An entry is a checksum, then a pickle. Its large weights are in files of their own, which entries
share and which are mapped, not read.
"""

from __future__ import annotations

import hashlib
import io
import json
import mmap
import os
import pickle
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO

import llvmlite
import numpy as np

from ircomp.backend.blocks import Block
from ircomp.cache.folder import compiler_version, is_untouched, mark_as_used, replacing, trim
from ircomp.ir import Module, Type
from ircomp.ir.data import Data, text_digest
from ircomp.ops.writer import Writer
from ircomp.pipeline import (
    PASSES,
    PORTABLE_PASSES,
    compile_in_process,
    passes_until_own,
    run_passes,
)
from ircomp.runtime.library import Compiled, Image
from ircomp.targets import Options

#: Beyond this many bytes, the entries that were used longest ago are deleted.
MAX_BYTES = 4 << 30
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class _HashingWriter(Writer):
    def constant(self, type: Type, source: Data) -> str:
        text = source.fingerprint() if source.shape else source.array().tobytes().hex()
        return f"{text} : {self.type(type)}"


def _compiler_version() -> str:
    return f"{compiler_version()} {llvmlite.__version__} {np.__version__}"


def key_of(module: Module, options: Options) -> str:
    writer = _HashingWriter(module.globals)
    functions = list(map(writer.function, module.functions))
    # The errors of compiled code quote these.
    places = dict.fromkeys(op.location for f in module.functions for op in f.body.walk())
    quoted = [(str(place), place.excerpt()) for place in places if place]
    settings = asdict(replace(options, after=())), [mine.place for mine in options.after]
    parts = [
        _compiler_version(),
        settings,
        writer.preamble(),
        functions,
        quoted,
        {**module.metadata},
    ]
    text = json.dumps(parts, default=lambda x: sorted(x) if isinstance(x, frozenset) else repr(x))
    return hashlib.sha256(text.encode()).hexdigest()


def _weights_path(folder: Path, name: str) -> Path:
    return folder / f"{text_digest(_compiler_version(), name)}.weights"


def _is_sound(status: os.stat_result, size: int) -> bool:
    return status.st_size == size and is_untouched(status)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, folder: Path) -> None:
        super().__init__(file)
        self.folder = folder

    def persistent_load(self, pid: Any) -> Block:
        name, offsets, size = pid
        with open(_weights_path(self.folder, name), "rb") as file:
            if not _is_sound(os.fstat(file.fileno()), size):
                raise OSError("the weights are damaged")
            with suppress(OSError):  # The folder may be read-only.
                mark_as_used(Path(file.name))
            if block := Block.named(name):
                return block
            memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
            return Block(offsets, size, memory).offered()


class _Pickler(pickle.Pickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.blocks: dict[Block, object] = {}

    def persistent_id(self, obj: Any) -> object:
        if not isinstance(obj, Block):
            return None
        return self.blocks.setdefault(obj, (obj.name, obj.offsets, obj.size))


def _load(path: Path) -> Image | None:
    """None if the entry is missing or damaged, or its weights are."""
    try:
        with open(path, "rb") as file:
            if file.read(_CHECKSUM_BYTES) != hashlib.file_digest(file, "sha256").digest():
                return None
            file.seek(_CHECKSUM_BYTES)
            image: Image = _Unpickler(file, path.parent).load()
    except OSError:
        return None
    with suppress(OSError):  # The folder may be read-only.
        os.utime(path)
    return image


def _store_block(path: Path, block: Block) -> None:
    with suppress(OSError):
        if _is_sound(path.stat(), block.size):
            return mark_as_used(path)
    with replacing(path, is_sealed=True) as file:
        file.write(memoryview(block.memory)[: block.size])


def _store(path: Path, image: Image) -> None:
    pickler = _Pickler(entry := io.BytesIO())
    pickler.dump(image)
    if entry.tell() + sum(block.size for block in pickler.blocks) > MAX_BYTES:
        return
    for block in pickler.blocks:
        _store_block(_weights_path(path.parent, block.name), block)
    with replacing(path) as file:
        file.write(hashlib.sha256(entry.getbuffer()).digest())
        file.write(entry.getbuffer())


def image_of(program: object) -> Image:
    """The code and the weights, from which programs with any number of threads can be made."""
    assert isinstance(program, Compiled)
    return program._contexts.image


def compiled(
    module: Module,
    options: Options,
    threads: int | None,
    folder: str | os.PathLike[str] | None,
    calibrator: Callable[[Options], Options] | None = None,
) -> Compiled:
    """The program from the folder, if there is one and it has it. Else it is compiled and kept.
    The ``calibrator`` is known by its text, and runs only if there is something to compile."""
    early = passes_until_own(options)
    if folder is None or len(early) > len(PORTABLE_PASSES):
        return compile_in_process(module, calibrator(options) if calibrator else options, threads)
    options = replace(options, shares_weights=True)
    key = key_of(module, options)
    key = text_digest(key, calibrator) if calibrator else key
    if calibrator and early:
        options = calibrator(options)
        calibrator = None
    if early:  # A user's pass may depend on anything, so it is known by what it returns.
        module = run_passes(module, early, options)
        key = text_digest(key, key_of(module, options))
    path = Path(folder).expanduser() / f"{key}.ircomp"
    if image := _load(path):
        return Compiled(image, threads)
    options = calibrator(options) if calibrator else options
    program = compile_in_process(module, options, threads, PASSES[len(early) :])
    try:
        _store(path, image_of(program))
        trim(path.parent, MAX_BYTES)
    except OSError as error:
        warnings.warn(f"cannot write to the cache in {folder}: {error.strerror}", stacklevel=3)
    return program
