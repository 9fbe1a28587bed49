"""Loading a ``.pt2`` file as data. PyTorch's own loader would unpickle, import and evaluate."""

from __future__ import annotations

import io
import json
import os
import pickle
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.utils import _pytree as pytree

from ircomp.errors import Error, Location
from ircomp.frontends.torch.exports import Export, input_names, leaf_names
from ircomp.frontends.torch.vetting import attribute_path, vetted
from ircomp.ops.builder import require

_MODEL = "models/model.json"


class _Archive:
    """Its entries are in one folder, of any name."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        self.file = file
        self.entries = {name.partition("/")[2]: name for name in file.namelist()}

    def read(self, name: str) -> bytes:
        require(name in self.entries, f"it has no entry {name!r}")
        return self.file.read(self.entries[name])


def _unpickled(data: bytes) -> Any:
    """Tensors in Python's own containers, and nothing else."""
    with warnings.catch_warnings(action="ignore"):
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _examples(data: bytes) -> Any:
    """A model can do without them, as when they were in a class of the exporter's."""
    with suppress(Exception):  # PyTorch has many kinds.
        return _unpickled(data)
    return None


def _tensor(name: str, data: torch.Tensor, record: Mapping[str, Any]) -> torch.Tensor:
    meta = serialize._dict_to_dataclass(schema.TensorMeta, record["tensor_meta"])
    dtype = serialize.deserialize_scalar_type(meta.dtype)
    sizes = serialize.deserialize_size(meta.sizes)
    if 0 in sizes:
        x = torch.empty(sizes, dtype=dtype, device="cpu")
    else:
        require(len(data), f"{name!r} was saved without its values")
        strides = serialize.deserialize_stride(meta.strides)
        offset = serialize.deserialize_storage_offset(meta.storage_offset)
        x = data.view(dtype).as_strided(sizes, strides, offset)
    return torch.nn.Parameter(x, meta.requires_grad) if record["is_param"] else x


def _tensors(archive: _Archive, kind: str) -> dict[str, torch.Tensor]:
    """The weights or the constants."""
    if (older := f"data/{kind}/model.pt") in archive.entries:
        try:
            found = dict(_unpickled(data)) if (data := archive.read(older)) else {}
        except pickle.UnpicklingError:
            raise Error(f"its {kind} are pickled objects, and only tensors are read") from None
        return {attribute_path(name): x for name, x in found.items()}
    found, storages = {}, {}
    config = json.loads(archive.read(f"data/{kind}/model_{kind}_config.json"))["config"]
    for name, record in config.items():
        entry = f"data/{kind}/{record['path_name']}"
        is_plain = not record["use_pickle"]
        require(is_plain, f"{name!r} is a pickled object, and only plain tensors are read")
        if entry not in storages:
            raw = bytearray(archive.read(entry))
            storages[entry] = torch.frombuffer(raw, dtype=torch.uint8) if raw else torch.empty(0)
        found[attribute_path(name)] = _tensor(name, storages[entry], record)
    return found


def _tree(record: Mapping[str, Any], named_tuples: Mapping[str, Any]) -> pytree.TreeSpec:
    """With the keys of each container, but not its class."""
    if record["type"] is None:
        return pytree.treespec_leaf()
    context = record["context"]
    if record["type"] == "collections.namedtuple":
        context = named_tuples.get(context, {}).get("field_names")
    elif isinstance(context, str):
        with suppress(ValueError):
            context = json.loads(context)
    return pytree.TreeSpec(list, context, [_tree(x, named_tuples) for x in record["children_spec"]])


def _flat_signature(inputs: int, outputs: int) -> dict[str, Any]:
    def spec(tree: object) -> str:
        return str(pytree.treespec_dumps(pytree.tree_structure(tree)))

    specs = {"in_spec": spec(((0,) * inputs, {})), "out_spec": spec((0,) * outputs)}
    return {"fqn": "", "signature": {"inputs": [], "outputs": [], **specs}}


def _export(archive: _Archive) -> Export:
    require(_MODEL in archive.entries, "it is not a file that torch.export.save wrote")
    model = json.loads(archive.read(_MODEL))
    module = model["graph_module"]
    signature = module["module_call_graph"][0]["signature"]
    named_tuples = module.get("treespec_namedtuple_fields", {})
    given, returned = (
        _tree(json.loads(signature[name])[1], named_tuples) for name in ("in_spec", "out_spec")
    )
    inputs = input_names(given, signature.get("forward_arg_names"))
    outputs = list(leaf_names(returned))

    # PyTorch is given no containers, guards or example inputs: it would run all three.
    safe = vetted({name: model[name] for name in ("opset_version", "schema_version", "verifiers")})
    safe["range_constraints"] = {name: vetted(x) for name, x in model["range_constraints"].items()}
    safe["graph_module"] = vetted({name: module[name] for name in ("graph", "signature")})
    safe["graph_module"]["module_call_graph"] = [_flat_signature(len(inputs), len(outputs))]
    program = serialize.ExportedProgramDeserializer().deserialize(
        serialize._dict_to_dataclass(schema.ExportedProgram, safe),
        _tensors(archive, "weights"),
        _tensors(archive, "constants"),
    )
    examples = partial(_examples, archive.read("data/sample_inputs/model.pt"))
    return Export(program, inputs, outputs, list(map(str, model.get("guards_code", ()))), examples)


def load_program(path: str | os.PathLike[str]) -> Export:
    try:
        with zipfile.ZipFile(path) as file, warnings.catch_warnings(action="ignore"):
            return _export(_Archive(file))
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
    except zipfile.BadZipFile:
        raise Error(f"{path} is truncated or damaged, or it is not a .pt2 file") from None
    except Error as error:
        raise error.at(Location(os.fspath(path), 0, 0)) from None
    except Exception as error:  # A damaged description can raise any kind.
        raise Error(f"cannot load {path}: {reason_of(error)}") from error


def reason_of(error: BaseException) -> str:
    """The first line of the error that began it."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
