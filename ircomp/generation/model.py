"""A checkpoint that is ready to generate, from the cache if it has been before."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from ircomp import frontends
from ircomp.cache.libraries import Inputs
from ircomp.errors import Error
from ircomp.frontends.checkpoint import hub
from ircomp.frontends.checkpoint.location import files_of, model_files
from ircomp.frontends.checkpoint.tokenizer import load_tokenizer, require_tokenizers
from ircomp.runtime.signature import Program

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from ircomp.frontends.checkpoint.text_settings import TextSettings


def _downloaded(source: str) -> Path:
    """The hub is not asked again for a snapshot that was once whole, and still is. Its files alone
    cannot say so, since another program may have downloaded only some."""

    def listing() -> list[str]:
        path = hub.local_path(source)
        return list(map(str, [path, *files_of(path)]))

    fresh = None if hub.cached_snapshot(source) else listing()
    key = os.fsencode(f"{source} {hub.cached_snapshot(source)}")
    paths = Inputs([key]).remembered("snapshot", lambda: fresh or listing())
    return Path(paths[0]) if all(map(os.path.exists, paths)) else hub.local_path(source)


def _located(source: str) -> Path:
    if frontends.is_on_hub(source):
        return _downloaded(source)
    if not os.path.exists(source):
        hint = f"; for the hub's model, write hf:{source}" if source.count("/") == 1 else ""
        raise Error(f"cannot read {source}: there is no such file or folder{hint}")
    if frontends.format_of(source) != "checkpoint":
        raise Error(f"{source} is not a checkpoint: name a folder, a GGUF file or hf:OWNER/NAME")
    return hub.local_path(source)


class Model:
    def __init__(self, source: str) -> None:
        require_tokenizers("generating text")
        if not importlib.util.find_spec("jinja2"):
            raise Error("generating text needs jinja2: pip install 'ircomp[chat]'")
        self.path = _located(source)
        files = files_of(self.path)
        # The same bytes mean something else under another of a folder's names.
        names = [file.name for file in files] if self.path.is_dir() else []
        self.settings = cast("TextSettings", Inputs(files).remembered(["text", names], self._read))

    def _read(self) -> TextSettings:
        from ircomp.frontends.checkpoint.text_settings import text_settings

        return text_settings(self.path)

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.path, self.settings)

    def decoder(
        self, precision: str, threads: int | None, on_miss: Callable[[], None], **options: Any
    ) -> Program:
        """For one sequence. ``on_miss`` is called before compiling, with these ``options``."""

        def source() -> Path:
            on_miss()
            return self.path

        # What calibration makes of text depends on the tokenizer too.
        inputs = Inputs((files_of if options.get("calibration") else model_files)(self.path))
        return inputs.compiled(source, threads, precision=precision, dims={"batch": 1}, **options)
