"""The one exception that bad input raises, and the source locations that it carries."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

_EXCERPT_WIDTH = 160


@dataclass(frozen=True, slots=True)
class Location:
    """A place in a source file. Lines and columns count from 1. In a graph there are none: the
    line is then the number of a ``node``, which is given by its type and name."""

    file: str
    line: int
    column: int
    text: str = field(default="", repr=False, compare=False)
    node: str = ""

    def __str__(self) -> str:
        if self.node:
            return f"{self.file}: {self.node}"
        return f"{self.file}:{self.line}:{self.column}" if self.line else self.file

    @property
    def short(self) -> str:
        return self.node or f"line {self.line}"

    @property
    def op_type(self) -> str:
        """Of the node, or else the first op that the line names."""
        named = re.search(r"(?<![%#@!\w.])[a-z_]+\.[\w.]+", self.text)
        return self.node.partition(" ")[0] or (named[0] if named else "")

    def excerpt(self) -> str:
        """The source line, cut to a readable width, with a caret under the column."""
        start = max(0, self.column - 1 - _EXCERPT_WIDTH // 2)
        shown = self.text[start : start + _EXCERPT_WIDTH]
        shown = "".join(c if c.isprintable() else " " for c in shown).rstrip()
        return f"{shown}\n{' ' * (self.column - 1 - start)}^"


class Error(Exception):
    """A fault of the input: its text, its arguments, or what it asks of the compiler."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message, location)
        self.message = message
        self.location = location

    def at(self, location: Location | None) -> Error:
        """This error, placed at ``location`` unless it already has a place."""
        self.location = self.location or location
        return self

    def __str__(self) -> str:
        if self.location is None:
            return f"error: {self.message}"
        excerpt = f"\n{self.location.excerpt()}" if self.location.text else ""
        return f"{self.location}: error: {self.message}{excerpt}"


class Unsupported(Error):
    """The input may well be sound, but ircomp cannot read it."""


# A failed check has only its message, in printed IR and in a library. Code that acts on a kind of
# failure knows it by one of these phrases.
CANCELLED = "the call was cancelled"
OUT_OF_RANGE = "is out of range"
#: Advice for a failure that code for the call's exact sizes does not have.
FIX_DIMS = "with --dim"

#: Endings of messages about two sizes, for where they must be equal and where in order.
NOT_EQUAL, NOT_AT_MOST = ": {} is not {}", ": {} is more than {}"


def split_sizes(message: str) -> tuple[str, str]:
    """A message's text, and its ending with room for two sizes if it has one."""
    ending = next((end for end in (NOT_EQUAL, NOT_AT_MOST) if message.endswith(end)), "")
    return message.removesuffix(ending), ending
