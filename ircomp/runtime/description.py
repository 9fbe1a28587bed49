"""What a library says of itself. It is JSON in a section that can be read without loading it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

from ircomp.dtypes import DTYPES
from ircomp.errors import Error, Location
from ircomp.runtime.signature import Port, Signature, restore_fields

INTERFACE_VERSION = 1
SECTION = ".ircomp.description"
#: The extents that the C interface's tensor has room for.
MAX_INTERFACE_RANK = 16
#: A line that holds weights is megabytes long, so only this much is kept around a column.
_SOURCE_MARGIN = 160


@dataclass(frozen=True, slots=True)
class Export:
    """A public function, with the symbols of its call and of its shape query."""

    signature: Signature
    allocated: tuple[bool, ...]
    call: str
    shapes: str


@dataclass(frozen=True, slots=True)
class Description:
    prefix: str
    arch: str
    targets: tuple[str, ...]
    functions: tuple[Export, ...]
    #: Status ``n`` is ``errors[n - 1]``, in the form of ``error_fields``.
    errors: tuple[dict[str, Any], ...]
    counters: int
    #: Whether a context holds anything from one call to the next.
    has_state: bool = False
    #: Whether it has ``context_cancel`` and ``context_watch``, which older libraries lack.
    can_cancel: bool = False
    #: Whether it has ``context_copy``, ``context_truncate`` and ``context_select``.
    can_branch: bool = False
    #: The source's own keys and values.
    metadata: tuple[tuple[str, str], ...] = ()
    #: As ``--os`` spells it.
    system: str = "linux"

    __setstate__ = restore_fields

    def to_json(self) -> str:
        fields = asdict(self) | {"metadata": dict(self.metadata)}
        return json.dumps({"interface_version": INTERFACE_VERSION, **fields})

    @staticmethod
    def from_json(text: bytes) -> Description:
        fields = json.loads(text)
        if fields["interface_version"] != INTERFACE_VERSION:
            raise Error(
                f"it has version {fields['interface_version']} of the interface, "
                f"and this ircomp has version {INTERFACE_VERSION}"
            )
        description = Description(
            fields["prefix"],
            fields["arch"],
            tuple(fields["targets"]),
            tuple(map(_export, fields["functions"])),
            tuple(fields["errors"]),
            fields["counters"],
            fields.get("has_state", False),
            fields.get("can_cancel", False),
            fields.get("can_branch", False),
            tuple(dict(fields.get("metadata", {})).items()),
            fields.get("system", "linux"),
        )
        description._check()
        return description

    def _check(self) -> None:
        """Raise as damaged JSON does, now and not in the middle of a call."""
        texts = [self.prefix, self.arch, self.system, self.targets[0]]
        for export in self.functions:
            signature = export.signature
            texts += [signature.name, export.call, export.shapes]
            ports = (*signature.arguments, *signature.results)
            if len(export.allocated) != len(signature.results) or not all(map(_is_sound, ports)):
                raise ValueError(signature.name)
        texts += [str(self.error(status + 1)) for status in range(len(self.errors))]
        if not all(isinstance(text, str) for text in texts) or not isinstance(self.counters, int):
            raise TypeError(self.prefix)

    def error(self, status: int) -> Error:
        if status > len(self.errors):
            return Error(f"the call failed with status {status}, which the library does not list")
        fields = self.errors[status - 1]
        if "file" not in fields:
            return Error(fields["message"])
        cut = " " * (fields["column"] - _SOURCE_MARGIN) if fields["source"] else ""
        place = fields["file"], fields["line"], fields["column"], cut + fields["source"]
        return Error(fields["message"], Location(*place, fields.get("node", "")))


def error_fields(error: Error) -> dict[str, Any]:
    if (at := error.location) is None:
        return {"message": error.message}
    source = at.text[max(0, at.column - _SOURCE_MARGIN) : at.column + _SOURCE_MARGIN]
    place = {"file": at.file, "line": at.line, "column": at.column, "source": source}
    return {"message": error.message, **place, "node": at.node}


def _export(fields: dict[str, Any]) -> Export:
    signature = fields["signature"]
    arguments, results = (
        tuple(Port(**{**port, "shape": tuple(port["shape"])}) for port in signature[side])
        for side in ("arguments", "results")
    )
    return Export(
        Signature(signature["name"], arguments, results, signature.get("edge", "")),
        tuple(fields["allocated"]),
        fields["call"],
        fields["shapes"],
    )


def _is_sound(port: Port) -> bool:
    extents = all(n is None or isinstance(n, str) or 0 <= n < 2**63 for n in port.shape)
    return extents and len(port.shape) <= MAX_INTERFACE_RANK and DTYPES[port.element] == port.dtype
