"""Loading a ``.pt2`` file."""

from __future__ import annotations

import os
import re
import warnings
import zipfile
from typing import Any
from unittest import mock

from torch.export import ExportedProgram
from torch.export.pt2_archive._package import load_pt2
from torch.utils import _pytree as pytree

from ircomp.errors import Error
from ircomp.ops.builder import require

#: The name of a container in the description of a model's inputs and outputs.
_CONTAINER = re.compile(r'\\"type\\": \\"([^\\]+)\\"')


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


def _unknown_containers(path: str | os.PathLike[str]) -> set[str]:
    with zipfile.ZipFile(path) as archive:
        models = [name for name in archive.namelist() if re.search(r"/models/.*\.json$", name)]
        require(models, f"{path} is not a file that torch.export.save wrote")
        names = {name for x in models for name in _CONTAINER.findall(archive.read(x).decode())}
    return names - set(pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE)


def load_program(path: str | os.PathLike[str]) -> ExportedProgram:
    try:
        stand_ins = dict.fromkeys(_unknown_containers(path), _Container)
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
