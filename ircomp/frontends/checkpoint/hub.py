"""``hf:OWNER/NAME[@REVISION][/FILE.gguf]``: a checkpoint of the Hugging Face hub, in its cache."""

from __future__ import annotations

import glob
import importlib.util
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ircomp.errors import Error
from ircomp.frontends import is_on_hub
from ircomp.frontends.checkpoint.gguf_header import shard_names
from ircomp.frontends.checkpoint.location import CONFIG, SMALL_FILES, WEIGHTS, weight_files

_NAME = re.compile(r"hf:([\w.-]+/[\w.-]+)(?:@([\w.-]+))?(?:/(.+\.gguf))?", re.ASCII)


def _parts(source: str) -> tuple[str, str, str | None]:
    if not (found := _NAME.fullmatch(source)) or ".." in source:
        raise Error(f"{source} must be hf:OWNER/NAME, perhaps with @REVISION and /FILE.gguf")
    return found[1], found[2] or "main", found[3]


def cached_snapshot(source: str) -> Path | None:
    """Where the hub's cache last put that revision. Its client takes longer to import than a small
    model takes to answer, so this follows the cache's documented layout."""
    repository, revision, _ = _parts(source)
    caches = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.environ.get("HF_HOME", f"{caches}/huggingface")
    cache = os.environ.get("HF_HUB_CACHE", os.environ.get("HUGGINGFACE_HUB_CACHE", f"{home}/hub"))
    folder = Path(os.path.expanduser(cache), f"models--{repository.replace('/', '--')}").absolute()
    with suppress(OSError, ValueError):
        revision = (folder / "refs" / revision).read_text().strip()
    snapshot = folder / "snapshots" / revision
    return snapshot if os.path.isdir(snapshot) else None


def _download(source: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import are_progress_bars_disabled
    from tqdm import tqdm

    from ircomp.frontends.checkpoint.families import folder_architecture

    class Bar(tqdm):  # type: ignore[type-arg]
        """Only a terminal sees it, and only during a wait."""

        def __init__(self, *args: Any, **options: Any) -> None:
            options.update(disable=are_progress_bars_disabled() or None, leave=False, delay=1)
            super().__init__(*args, **options)

    repository, revision, file = _parts(source)

    def fetch(*names: str) -> Path:
        wanted = list(map(glob.escape, names))
        return Path(
            snapshot_download(repository, revision=revision, allow_patterns=wanted, tqdm_class=Bar)
        )

    if file:
        if not (path := fetch(*shard_names(file)) / file).exists():
            raise Error(f"{repository} has no file {file}")
        return path
    folder = fetch(*SMALL_FILES)
    if not (folder / CONFIG).exists():
        raise Error(f"{repository} has no config.json: name a file, as in {source}/model.gguf")
    folder_architecture(folder)  # What would be refused is not worth its download.
    if not all(path.exists() for path in weight_files(folder)):
        fetch(WEIGHTS)  # It goes before the shards, whose index may be left from another model.
    missing = [path.name for path in weight_files(folder) if not path.exists()]
    return fetch(*missing) if missing and missing != [WEIGHTS] else folder


def local_path(source: str | os.PathLike[str]) -> Path:
    """The folder or the GGUF file, which is downloaded if need be."""
    if not is_on_hub(source):
        if Path(source).suffix.lower() == ".safetensors" and not os.path.isdir(source):
            raise Error(f"{source} holds only weights: name the folder that has its config.json")
        return Path(source)
    if not importlib.util.find_spec("huggingface_hub"):
        raise Error(f"reading {source} needs huggingface_hub: pip install 'ircomp[chat]'")
    try:
        return _download(os.fspath(source))
    except Error:
        raise
    except Exception as error:  # The client and its transport have many kinds.
        reason = " ".join(str(error).split())[:400]
        raise Error(f"cannot download {source}: {reason}") from None
