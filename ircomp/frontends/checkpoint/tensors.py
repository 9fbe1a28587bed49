"""The tensors in a checkpoint's files, by transformers' names. Large ones stay in their files."""

from __future__ import annotations

import importlib.util
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ircomp.errors import Error, Unsupported
from ircomp.frontends.checkpoint.architecture import Architecture
from ircomp.frontends.checkpoint.gguf_architecture import DIVISORS, PARTS
from ircomp.frontends.checkpoint.gguf_header import Header
from ircomp.frontends.checkpoint.location import weight_files
from ircomp.frontends.checkpoint.settings import in_file
from ircomp.ir import BF16, F16, F32, F64, Size
from ircomp.ir.data import Data
from ircomp.ir.derived_data import Stacked
from ircomp.ir.file_data import File
from ircomp.lib.packed import FORMATS

FLOATS = {"F32": F32, "F16": F16, "BF16": BF16, "F64": F64}
EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"
#: The limit of the safetensors format.
_LONGEST_HEADER = 100_000_000


class Entry(NamedTuple):
    file: File
    start: int
    size: int
    type: str
    shape: tuple[int, ...]


class Stored(NamedTuple):
    """``data`` holds floats, or for one of GGUF's quantized types its bytes."""

    name: str
    data: Data
    type: str
    shape: tuple[int, ...]


class Tensors:
    def __init__(self, path: Path, entries: Mapping[str, Entry], spell: Callable[[str], str]):
        """``spell`` gives the files' name for one of transformers' names."""
        self.path = path
        self.entries = entries
        self.spell = spell
        self.unread = set(entries)

    def __contains__(self, name: str) -> bool:
        return self.spell(name) in self.entries

    def get(self, name: str, wanted: Sequence[Size]) -> Stored:
        name = self.spell(name)
        if (entry := self.entries.get(name)) is None:
            raise Error(f"the tensor {name} is missing", in_file(self.path))
        self.unread.discard(name)
        shape = entry.shape
        place = in_file(entry.file.name)
        if shape != tuple(wanted):
            stated = f"the settings call for {list(wanted)}"
            raise Error(f"{name} has the shape {list(shape)}, but {stated}", place)
        if entry.type in FORMATS and not self.path.is_dir():
            raw = entry.file.tensor(entry.start, [entry.size], np.dtype(np.uint8))
            return Stored(name, raw, entry.type, shape)
        if entry.type not in FLOATS:
            raise Unsupported(f"{name} has the type {entry.type}, which is not supported", place)
        element = FLOATS[entry.type]
        if entry.size != math.prod(shape) * element.bytes:
            raise Error(f"{name} has {entry.size} bytes, which does not fit its shape", place)
        return Stored(name, entry.file.tensor(entry.start, shape, element.dtype), entry.type, shape)

    def stack(self, experts: str, part: str, count: int, shape: Sequence[Size]) -> Stored:
        """One matrix of each expert, whether they are stored together or apart."""
        if f"{experts}.0.{part}.weight" not in self:
            return self.get(f"{experts}.{part}", [count, *shape])
        each = [self.get(f"{experts}.{n}.{part}.weight", shape) for n in range(count)]
        for other in each:
            if other.type != each[0].type:
                raise Error(f"{other.name} and {each[0].name} differ in type", in_file(self.path))
        name = self.spell(f"{experts}.{part}")
        return Stored(name, Stacked([x.data for x in each]), each[0].type, (count, *each[0].shape))

    def refuse_unread(self) -> None:
        for name in sorted(self.unread):
            message = f"the tensor {name} is not supported: the settings give it no use"
            raise Unsupported(message, in_file(self.entries[name].file.name))


def _check_ends(entries: Mapping[str, Entry]) -> None:
    for name, entry in entries.items():
        if (end := entry.start + entry.size) > entry.file.size:
            sizes = f"it has {entry.file.size} bytes, and {name} ends at {end}"
            raise Error(f"the file is truncated: {sizes}", in_file(entry.file.name))


def _safetensors(path: Path) -> dict[str, Entry]:
    if not path.is_file():
        raise Error(f"the file {path.name} is missing", in_file(path.parent))
    file = File(path)
    entries = {}
    first = 8 + int.from_bytes(file.bytes_at(0, 8), "little")
    if first > min(file.size, _LONGEST_HEADER):
        raise Error("the file is truncated, or is not in the safetensors format", in_file(path))
    try:
        for name, stated in json.loads(file.bytes_at(8, first - 8)).items():
            if name != "__metadata__":
                start, end = stated["data_offsets"]
                shape = tuple(stated["shape"])
                if not all(type(n) is int and n >= 0 for n in (start, end - start, *shape)):
                    raise ValueError
                entries[name] = Entry(file, first + start, end - start, str(stated["dtype"]), shape)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Error("its header is damaged", in_file(path)) from None
    _check_ends(entries)
    return entries


def folder_tensors(folder: Path, architecture: Architecture) -> Tensors:
    entries = {k: x for path in weight_files(folder) for k, x in _safetensors(path).items()}

    def ending_in(name: str, usual: str) -> str:
        return min((key for key in entries if key.endswith(name)), key=len, default=usual)

    prefix = ending_in(EMBEDDING, f"model.{EMBEDDING}").removesuffix(EMBEDDING)
    head = ending_in(HEAD, HEAD)
    tensors = Tensors(folder, entries, lambda name: head if name == HEAD else prefix + name)
    # Beside the decoder's parts there may be a tower for images, or layers that were cut off.
    parts = ["embed_tokens", "norm", *(f"layers.{n}" for n in range(len(architecture.layers)))]
    own = (head.removesuffix("weight"), *(f"{prefix}{part}." for part in parts))
    tensors.unread = {x for x in entries if x.startswith(own) and "rotary_emb" not in x}
    return tensors


def _gguf_spelling(header: Header, architecture: Architecture) -> Callable[[str], str]:
    outer = {EMBEDDING: "token_embd", "norm.weight": "output_norm", HEAD: "output"}
    parts = dict(PARTS)
    if architecture.normalizes_results:
        parts["post_attention_layernorm"] = "post_attention_norm"
        parts["pre_feedforward_layernorm"] = "ffn_norm"
        parts["post_feedforward_layernorm"] = "post_ffw_norm"
    if "blk.0.ffn_gate.weight" not in header.tensors and "blk.0.attn_qkv.weight" in header.tensors:
        parts["gate_up_proj"] = "ffn_up"

    def spell(name: str) -> str:
        if name in outer:
            return f"{outer[name]}.weight"
        if found := re.fullmatch(r"layers\.(\d+)\.mlp\.experts\.(\w+)_proj", name):
            return f"blk.{found[1]}.ffn_{found[2]}_exps.weight"
        _, number, *_, part, suffix = name.split(".")
        return f"blk.{number}.{parts[part]}.{suffix}" if part in parts else name

    return spell


def gguf_tensors(path: Path, header: Header, architecture: Architecture) -> Tensors:
    if not importlib.util.find_spec("gguf"):
        raise Error(f"reading {path} needs the gguf package: pip install 'ircomp[chat]'")
    from gguf import GGML_QUANT_SIZES

    types = {type.value: (type.name, *sizes) for type, sizes in GGML_QUANT_SIZES.items()}
    files = {shard: File(shard) for shard in weight_files(path)}
    entries = {}
    for name, (shard, start, shape, number) in header.tensors.items():
        if number not in types:
            raise Unsupported(f"{name} has the unknown type {number}", in_file(shard))
        type, block, block_bytes = types[number]
        if math.prod(shape[-1:]) % block:
            raise Error(f"the rows of {name} are not whole blocks of {type}", in_file(shard))
        size = math.prod(shape) // block * block_bytes
        entries[name] = Entry(files[shard], start, size, type, shape)
    _check_ends(entries)
    tensors = Tensors(path, entries, _gguf_spelling(header, architecture))
    tensors.unread -= set(DIVISORS)
    return tensors
