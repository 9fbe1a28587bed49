"""What a library says of itself. It is JSON in a section that can be read without loading it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

from ircomp.errors import Error, Location
from ircomp.runtime.signature import Port, Signature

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

    def to_json(self) -> str:
        return json.dumps({"interface_version": INTERFACE_VERSION, **asdict(self)})

    @staticmethod
    def from_json(text: bytes) -> Description:
        fields = json.loads(text)
        if fields["interface_version"] != INTERFACE_VERSION:
            raise Error(
                f"it has version {fields['interface_version']} of the interface, "
                f"and this ircomp has version {INTERFACE_VERSION}"
            )
        return Description(
            fields["prefix"],
            fields["arch"],
            tuple(fields["targets"]),
            tuple(map(_export, fields["functions"])),
            tuple(fields["errors"]),
            fields["counters"],
        )

    def error(self, status: int) -> Error:
        fields = self.errors[status - 1]
        if "file" not in fields:
            return Error(fields["message"])
        cut = " " * (fields["column"] - _SOURCE_MARGIN) if fields["source"] else ""
        place = Location(fields["file"], fields["line"], fields["column"], cut + fields["source"])
        return Error(fields["message"], place)


def error_fields(error: Error) -> dict[str, Any]:
    if (at := error.location) is None:
        return {"message": error.message}
    source = at.text[max(0, at.column - _SOURCE_MARGIN) : at.column + _SOURCE_MARGIN]
    place = {"file": at.file, "line": at.line, "column": at.column, "source": source}
    return {"message": error.message, **place}


def _export(fields: dict[str, Any]) -> Export:
    signature = fields["signature"]
    arguments, results = (
        tuple(Port(**{**port, "shape": tuple(port["shape"])}) for port in signature[side])
        for side in ("arguments", "results")
    )
    return Export(
        Signature(signature["name"], arguments, results),
        tuple(fields["allocated"]),
        fields["call"],
        fields["shapes"],
    )
