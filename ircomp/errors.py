"""The one exception that bad input raises, and the source locations that it carries."""

from __future__ import annotations

from dataclasses import dataclass, field

_EXCERPT_WIDTH = 160


@dataclass(frozen=True, slots=True)
class Location:
    """A place in a source file. Lines and columns count from 1."""

    file: str
    line: int
    column: int
    text: str = field(default="", repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"

    @property
    def short(self) -> str:
        return f"line {self.line}"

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


#: Endings of messages about two sizes, for where they must be equal and where in order.
NOT_EQUAL, NOT_AT_MOST = ": {} is not {}", ": {} is more than {}"


def split_sizes(message: str) -> tuple[str, str]:
    """A message's text, and its ending with room for two sizes if it has one."""
    ending = next((end for end in (NOT_EQUAL, NOT_AT_MOST) if message.endswith(end)), "")
    return message.removesuffix(ending), ending
