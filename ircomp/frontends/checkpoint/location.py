"""Where a checkpoint's files are."""

from __future__ import annotations

from pathlib import Path

from ircomp.errors import Error
from ircomp.frontends.checkpoint.gguf_header import shard_names
from ircomp.frontends.checkpoint.settings import Settings, in_file, read_json

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
#: What a folder may hold besides its weights that ircomp reads.
SMALL_FILES = (
    CONFIG, "generation_config.json", "tokenizer.json", "tokenizer_config.json",
    "special_tokens_map.json", "chat_template.jinja", "chat_template.json", INDEX,
)  # fmt: skip


def weight_files(path: Path) -> list[Path]:
    """The files of weights of a folder, or the parts of a GGUF file. They need not exist."""
    if not path.is_dir():
        return [path.with_name(name) for name in shard_names(path.name)]
    if (path / WEIGHTS).exists() or not (path / INDEX).exists():
        return [path / WEIGHTS]
    shards = Settings(read_json(path / INDEX), path / INDEX).section("weight_map")
    names = sorted({shards.text(tensor) for tensor in shards.values})
    for name in names:
        if Path(name).name != name or not name.isprintable():
            raise Error(f"the shard {name!r} must be in the same folder", in_file(path / INDEX))
    return [path / name for name in names]


def model_files(path: Path) -> list[Path]:
    """All that the decoder depends on."""
    return [path / CONFIG, *weight_files(path)] if path.is_dir() else weight_files(path)


def files_of(path: Path) -> list[Path]:
    """All that is read of a folder or a GGUF file."""
    small = [path / name for name in SMALL_FILES if (path / name).exists()]
    return [*small, *weight_files(path)]
