"""The first node of an exported program that is read as something other than PyTorch computes."""

from __future__ import annotations

from ircomp.cli import references
from ircomp.errors import Error, Location
from ircomp.frontends.torch import eager, files
from ircomp.report.blame import Differs, Example


def first_misread(
    path: str, feeds: references.Feeds, example: Example, differs: Differs
) -> Location | None:
    """None if the fault is in a decomposition, which both sides then share."""
    export = files.load_program(path)
    try:
        theirs = eager.tensors_by_node(export, feeds)
    except Exception as error:  # PyTorch has many kinds.
        raise Error(f"PyTorch cannot run its nodes: {files.reason_of(error)}") from None
    for value, ours in example.values().items():
        expected = theirs.get(value.name)
        if not value.owner or expected is None or ours.itemsize != expected.itemsize:
            continue
        if differs(ours.view(expected.dtype), expected):
            return value.owner.location
    return None
