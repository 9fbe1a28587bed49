"""Tables and readable numbers."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.errors import Location

_SOURCE_WIDTH = 48


def printable(text: str) -> str:
    """Names from the user's files must not drive the terminal."""
    return "".join(c if c.isprintable() else "?" for c in text)


def table(rows: Sequence[Sequence[object]], alignments: str) -> list[str]:
    """``alignments`` has ``<`` or ``>`` for each column."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    padded = ((f"{c:{a}{w}}" for c, a, w in zip(row, alignments, widths)) for row in cells)
    return ["  ".join(row).rstrip() for row in padded]


def counted(count: int, noun: str, ending: str = "s") -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}{ending}"


def shape_text(shape: Sequence[object]) -> str:
    return "x".join(str(extent) if isinstance(extent, int) else "?" for extent in shape)


def type_text(shape: Sequence[object], element: str) -> str:
    return f"{shape_text(shape)}x{element}" if shape else element


def quantity(number: float | None, unit: str) -> str:
    """Three digits and a metric prefix; ``?`` for what depends on sizes that are not known."""
    if number is None:
        return "?"
    prefixes = ["", *"kMGTPE"]
    while number >= 999.5 and len(prefixes) > 1:
        number, prefixes = number / 1000, prefixes[1:]
    return f"{number:.3g} {prefixes[0]}{unit}"


def source_text(place: Location | None) -> str:
    """For a column of a table. The end of a node's name says the most."""
    if place is None or len(place.short) <= _SOURCE_WIDTH:
        return place.short if place else ""
    return f"{place.op_type} …{place.short[len(place.op_type) + 2 - _SOURCE_WIDTH :]}"
