"""A function's report in words, for the terminal and for the page."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Sequence

from ircomp.report.explain import DispatchReport, FunctionReport, MatrixReport
from ircomp.report.sizes import total
from ircomp.report.text import counted, printable, quantity, shape_text, source_text, table
from ircomp.targets.calibration import WIDTHS, Width

_WIDTH = 100


def _ranges(numbers: Sequence[int]) -> str:
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ", ".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def _kernel(matrix: MatrixReport) -> str:
    panels = ("", ", one factor through panels", ", both factors through panels")[matrix.panels]
    tiles = f"{shape_text(matrix.tile)} in registers, {shape_text(matrix.block)} in cache"
    return f"{matrix.instruction}, {tiles}{panels}"


def summary(report: FunctionReport) -> str:
    count = counted(len(report.dispatches), "dispatch", "es")
    operations = total(dispatch.operations for dispatch in report.dispatches)
    return (
        f"{count}, arithmetic {quantity(operations, 'FLOP')}, "
        f"workspace {quantity(report.workspace_bytes, 'B')}, "
        f"constants {quantity(report.constant_bytes, 'B')}"
    )


def facts(dispatch: DispatchReport) -> list[tuple[str, str]]:
    """Labelled lines, which say what a row of the table has no room for."""
    is_tiled = bool(dispatch.layouts) and not dispatch.not_tiled
    listed = [
        ("ops", ", ".join(dispatch.ops)),
        ("lines", _ranges(dispatch.lines)),
        ("nodes", ", ".join(dispatch.nodes)),
        ("reads", ", ".join(f"#{number}" for number in dispatch.producers)),
        (
            "runs",
            "in a loop or branch; the figures are for one time" if dispatch.conditional else "",
        ),
        *(("precision", text) for text in dispatch.precisions),
        ("state", "appended to in place" if dispatch.appends else ""),
        *((role, str(tiling)) for role, tiling in dispatch.layouts),
        *(("strategy", name) for name in dispatch.strategies if name != "gemm"),
        *(("kernel", _kernel(matrix)) for matrix in dispatch.matrices),
        ("kernel", "vector loops on the tiles" if is_tiled and not dispatch.matrices else ""),
        *(("not fused", note) for note in dispatch.not_fused),
        *(("not tiled", note) for note in dispatch.not_tiled),
    ]
    return [(label, text) for label, text in listed if text]


def row(dispatch: DispatchReport) -> list[str]:
    return [
        dispatch.kind,
        source_text(dispatch.location),
        ", ".join(dispatch.results),
        quantity(dispatch.operations, "FLOP"),
        quantity(dispatch.bytes, "B"),
    ]


def widths_text(widths: Sequence[Width]) -> str:
    """What ``--max-error`` has chosen."""
    rows = [[f"int{bits}" if bits < 16 else WIDTHS[bits], printable(name)] for bits, name in widths]
    return "\n".join(table([["chosen", "weights"], *rows], "<<"))


def report_text(report: FunctionReport, target: str) -> str:
    heading = ["#", "kind", "source", "result", "arithmetic", "traffic"]
    rows = [[f"#{number}", *row(dispatch)] for number, dispatch in enumerate(report.dispatches)]
    head, *tabled = table([heading, *rows], "<<<<>>")
    lines = [f"@{printable(report.name)} for {target}: {summary(report)}"]
    lines += ["", head] if rows else []
    for line, dispatch in zip(tabled, report.dispatches):
        lines.append(line)
        for label, text in facts(dispatch):
            lead = f"      {label:11}"
            wrapper = textwrap.TextWrapper(_WIDTH, lead, " " * len(lead))
            lines += wrapper.wrap(printable(text))
    if report.workspace_bytes is None or any(d.bytes is None for d in report.dispatches):
        lines += ["", "? depends on dynamic sizes, which --input supplies"]
    return "\n".join(lines)
