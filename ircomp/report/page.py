"""``ircomp explain --html``: one page that needs no other file. ``page.html`` draws the data."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from importlib.resources import files

from ircomp.ir import Module, highlight
from ircomp.ops.control import Dispatch
from ircomp.pipeline import PASSES
from ircomp.report import explain_text
from ircomp.report.explain import DispatchReport, FunctionReport
from ircomp.report.listing import Listing, changes


def _dispatch(dispatch: DispatchReport, text: str) -> dict[str, object]:
    grids = [(role, t, t.grid()) for role, t in dispatch.layouts if not t.moves_nothing]
    return {
        "row": explain_text.row(dispatch),
        "facts": explain_text.facts(dispatch),
        "producers": dispatch.producers,
        "operations": dispatch.operations,
        "grids": [{"title": f"{role}: {t}", **grid._asdict()} for role, t, grid in grids if grid],
        "text": text,
    }


def page(title: str, modules: Mapping[str, Module], reports: Sequence[FunctionReport]) -> str:
    """``modules`` has the ``input``, and what each pass made of it."""
    listings = {name: Listing(module) for name, module in modules.items()}
    # Most lines outlive many passes, so each is stored once.
    numbers: dict[str, int] = {}
    summaries = {"input": "the program as it was read"} | {x.name: x.summary for x in PASSES}
    stages, previous = [], listings["input"]
    for name, listing in listings.items():
        marked, previous = changes(previous, listing), listing
        summary = summaries.get(name, "a pass of your own")
        marks = "".join(mark for mark, _ in marked)
        lines = [numbers.setdefault(line, len(numbers)) for _, line in marked]
        stages.append({"name": name, "summary": summary, "marks": marks, "lines": lines})
    bodies, functions = {f.name: f.body for f in previous.module.functions}, []
    for report in reports:
        ops = (op for op in bodies[report.name].walk() if isinstance(op.kind, Dispatch))
        texts = (previous.with_aliases(previous.ops[op]) for op in ops)
        summary, shown = explain_text.summary(report), [*map(_dispatch, report.dispatches, texts)]
        functions.append({"name": report.name, "summary": summary, "dispatches": shown})
    data = {
        "title": title,
        "token": highlight.TOKEN.pattern.replace("(?P<", "(?<"),
        "colours": {kind: css for kind, (_, css) in highlight.COLOURS.items()},
        "functions": functions,
        "stages": stages,
        "lines": list(numbers),
    }
    # Without a "<", no text of the user's can end the script element that holds it.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return files("ircomp.report").joinpath("page.html").read_text("utf-8").replace("{{data}}", text)
