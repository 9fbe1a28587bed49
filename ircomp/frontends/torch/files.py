"""Loading a ``.pt2`` file."""

from __future__ import annotations

import importlib
import json
import os
import re
import warnings
import zipfile
from contextlib import suppress
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive._package import load_pt2
from torch.utils import _pytree as pytree

from ircomp.errors import Error, Location
from ircomp.frontends.torch.graph import refuse, source_line
from ircomp.ops.builder import require

#: The name of a container in the description of a model's inputs and outputs.
_CONTAINER = re.compile(r'\\"type\\": \\"([^\\]+)\\"')
_OP = re.compile(r"torch\.ops\.((\w+)\.(\w+).*)")
#: By namespace, where the custom ops that have readers come from.
_DEFINING_MODULES = {"transformers": "transformers.integrations.moe"}


class _Container:
    """Stands in for a class that only the exporting process knew, such as a model's output."""

    def __init__(self, children: Any, context: Any) -> None:
        self.children, self.context = list(children), context


pytree.register_pytree_node(
    _Container,
    lambda x: (x.children, x.context),
    _Container,
    serialized_type_name="ircomp.Container",
    flatten_with_keys_fn=lambda x: (
        [(pytree.SequenceKey(n), child) for n, child in enumerate(x.children)],
        x.context,
    ),
)


def _descriptions(path: str | os.PathLike[str]) -> list[str]:
    """The models in the file, as JSON."""
    with zipfile.ZipFile(path) as archive:
        models = [name for name in archive.namelist() if re.search(r"/models/.*\.json$", name)]
        require(models, f"{path} is not a file that torch.export.save wrote")
        return [archive.read(name).decode() for name in models]


def _check_ops(description: str, file: str) -> None:
    """PyTorch cannot load a custom op that this process has not defined."""
    uses = []

    def visit(record: dict[str, Any]) -> dict[str, Any]:
        if found := _OP.fullmatch(str(record.get("target"))):
            if found[2] in _DEFINING_MODULES:
                with suppress(ImportError):
                    importlib.import_module(_DEFINING_MODULES[found[2]])
            if not hasattr(getattr(torch.ops, found[2]), found[3]):
                uses.append((found[1], source_line(record["metadata"]) or "an unknown line"))
        return record

    json.loads(description, object_hook=visit)
    try:
        refuse(uses, ", and PyTorch does not know them")
    except Error as error:
        raise error.at(Location(file, 0, 0)) from None


def load_program(path: str | os.PathLike[str]) -> ExportedProgram:
    try:
        containers = set[str]()
        for description in _descriptions(path):
            _check_ops(description, os.fspath(path))
            containers.update(_CONTAINER.findall(description))
        unknown = containers - set(pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE)
        stand_ins = dict.fromkeys(unknown, _Container)
        with (
            mock.patch.dict(pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE, stand_ins),
            warnings.catch_warnings(action="ignore"),
            open(path, "rb") as file,
        ):
            return load_pt2(file).exported_programs["model"]
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
    except zipfile.BadZipFile:
        raise Error(f"{path} is truncated or damaged, or it is not a .pt2 file") from None
    except Error:
        raise
    except Exception as error:  # PyTorch has many kinds.
        raise Error(f"PyTorch cannot load {path}: {reason_of(error)}") from error


def reason_of(error: BaseException) -> str:
    """The first line of the error that began it."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
