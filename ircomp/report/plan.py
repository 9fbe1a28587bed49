"""What tiling and fusing each group of ops would cost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any

from ircomp import host
from ircomp.analysis import access
from ircomp.analysis.bodies import is_matrix_product
from ircomp.ir import Function, Module, Op, index
from ircomp.plan import tiling
from ircomp.plan.cost import kernel_tiling
from ircomp.plan.search import Candidate, evaluate, search
from ircomp.plan.tiling import Figures, Tile
from ircomp.report.text import counted, printable, quantity, shape_text, source_text, table
from ircomp.targets import Target

_SHOWN_CANDIDATES, _SHOWN_OPS = 3, 12
_SAVINGS = {
    "arithmetic": "computes less",
    "traffic": "moves fewer bytes",
    "spills": "fits the cache better",
    "steps": "loses less between steps",
    "waiting": "keeps the threads busier",
}


@dataclass
class Entry:
    """One group. ``candidates`` start with the chosen or the given one."""

    function: Function
    candidates: list[Candidate]
    reason: str = ""
    #: The tiling nearest to the cache blocks of the compiled matrix kernel, and those blocks.
    compiled: Tile | None = None
    blocks: dict[str, int] = field(default_factory=dict)

    @cached_property
    def names(self) -> dict[Op, str]:
        """The ops that one line of the source expands to have no names of their own."""
        names, seen = {}, Counter[str]()
        for op in self.candidates[0].figures.ops:
            name = f"%{op.result.name}" if op.result.name else source_text(op.location)
            seen[name] += 1
            names[op] = name if seen[name] == 1 else f"{name} ({seen[name]})"
        return names


def _searched(function: Function, ops: tuple[Op, ...], target: Target, threads: int) -> Entry:
    products = list(filter(is_matrix_product, ops))
    kernel = len(products) == 1 and kernel_tiling(ops, products[0], target, threads)
    compiled, blocks = kernel or (None, {})
    found = search(ops, target, threads, [compiled] if compiled else [])
    rank = len(tiling.extents_of(ops[-1]))
    notable = [c for c in found if c.figures.plan.tile in (compiled, (0,) * rank)]
    shown = [c for n, c in enumerate(found) if n < _SHOWN_CANDIDATES or c in notable]
    return Entry(function, shown, _reason(shown, len(found)), compiled, blocks)


def _reason(shown: Sequence[Candidate], tried: int) -> str:
    best, *others = shown
    gains = []
    for other in others:
        saved = {part: getattr(other.cost, part) - getattr(best.cost, part) for part in _SAVINGS}
        part = max(saved, key=saved.__getitem__)
        gain = f"{_SAVINGS[part]} than" if saved[part] > 0 else "ties with"
        gains.append(f"{gain} {_label(other.figures)}")
    return f"It costs least of {tried} tried" + "".join(f"; it {gain}" for gain in gains) + "."


def entries(
    module: Module,
    tile: Sequence[int] | None,
    target: Target,
    function: str | None = None,
    threads: int | None = None,
) -> list[Entry]:
    """Without ``function``, the groups of every function."""
    threads = threads or host.usable_cpus()
    functions = [f for f in module.functions if function in (None, f.name)]
    homes = {group: f for f in functions for group in tiling.groups_in(f)}
    if tile is None:
        return [_searched(home, group, target, threads) for group, home in homes.items()]
    plans = tiling.plans_with(list(homes), tile)
    return [Entry(homes[plan.ops], [evaluate(plan, target, threads)]) for plan in plans]


# Output


def _times(ratio: Fraction) -> int | float:
    return int(ratio) if ratio.denominator == 1 else float(ratio)


def _label(figures: Figures) -> str:
    tile = figures.plan.tile
    label = ",".join(map(str, tile)) if any(tile) else "untiled"
    return f"{label} hoisted" if figures.hoists else label


def _candidate_data(entry: Entry, candidate: Candidate) -> dict[str, Any]:
    figures, plan = candidate.figures, candidate.figures.plan
    ops = {entry.names[op]: of for op, of in figures.ops.items()}
    producers = list(ops.items())[:-1]
    return {
        "tile": list(plan.tile),
        "hoisted": figures.hoists,
        "recompute": {name: _times(of.recompute) for name, of in producers},
        "loops": {name: list(of.loops) for name, of in ops.items()},
        "depth": {name: of.depth for name, of in ops.items()},
        "steps": figures.steps,
        "footprint_bytes": figures.footprint,
        "traffic_bytes": figures.traffic,
        "exact": figures.exact,
        "cost": round(candidate.cost.total),
    } | ({"compiled_blocks": entry.blocks} if plan.tile == entry.compiled else {})


def entry_data(entry: Entry) -> dict[str, Any]:
    candidates = [_candidate_data(entry, candidate) for candidate in entry.candidates]
    *_, last = entry.names.values()
    data = {"function": entry.function.name, "last": last, **candidates[0]}
    return data | ({"reason": entry.reason, "candidates": candidates} if entry.reason else {})


def _listed_ops(entry: Entry) -> list[Op]:
    """Of a large group, the last op and those that are repeated most."""
    ops = list(entry.names)
    worst = {op: max(c.figures.ops[op].recompute for c in entry.candidates) for op in ops}
    kept = {ops[-1], *sorted(ops[:-1], key=worst.__getitem__, reverse=True)[: _SHOWN_OPS - 1]}
    return [op for op in ops if op in kept]


def _totals(candidates: Sequence[Candidate]) -> list[list[object]]:
    figures = [candidate.figures for candidate in candidates]
    return [
        ["steps", *(f.steps for f in figures)],
        ["footprint", *(quantity(f.footprint, "B") for f in figures)],
        ["traffic", *(quantity(f.traffic, "B") for f in figures)],
    ]


def _given_lines(entry: Entry) -> list[str]:
    figures = entry.candidates[0].figures
    rows: list[list[object]] = [["value", "op", "depends on", "least depth", "computed"]]
    for op in _listed_ops(entry):
        loops, depth, _, times = figures.ops[op]
        depends = " ".join(f"d{loop}" for loop in loops) or "-"
        rows.append([entry.names[op], op.kind.name, depends, depth, f"{float(times):.4g}x"])
    totals = ", ".join(f"{name} {value}" for name, value in _totals(entry.candidates))
    return [*table(rows, "<<<>>"), f"tile {_label(figures)}: {totals}"]


def _compared_lines(entry: Entry) -> list[str]:
    candidates = entry.candidates
    labels = [_label(f) + ("*" if f.plan.tile == entry.compiled else "") for f, _ in candidates]
    rows: list[list[object]] = [["tile", *labels]]
    for op in _listed_ops(entry)[:-1]:
        times = (f"{float(c.figures.ops[op].recompute):.4g}x" for c in candidates)
        rows.append([f"{entry.names[op]} computed", *times])
    rows += [*_totals(candidates), ["cost", *(quantity(c.cost.total, "") for c in candidates)]]
    lines = table([[str(cell).strip() for cell in row] for row in rows], "<" + ">" * len(labels))
    chosen = f"Chosen: {_label(candidates[0].figures)}. {entry.reason}"
    lines += chosen.replace("; ", ";\n  ").splitlines()
    if entry.compiled:
        blocks = "{rows} rows, {columns} columns, {depth} deep".format(**entry.blocks)
        lines.append(f"* Nearest to the cache blocks of the compiled kernel: {blocks}.")
    return lines


def _entry_text(entry: Entry) -> str:
    *_, last = ops = list(entry.names)
    loops = shape_text(tiling.extents_of(last)) or "none"
    lines = _compared_lines(entry) if entry.reason else _given_lines(entry)
    if len(ops) > _SHOWN_OPS:
        lines.append(f"{len(ops) - _SHOWN_OPS} more ops are repeated no more; --json lists them.")
    if dynamic := index.leaves(*(extent for op in ops for extent in tiling.extents_of(op))):
        typical = sorted({access.estimate(leaf.expr) for leaf in dynamic})
        lines.append(f"Each ? is taken to be {' or '.join(map(str, typical))}.")
    if not all(candidate.figures.exact for candidate in entry.candidates):
        lines.append("Some tiles are too many and too irregular to count, and were sampled.")
    count = counted(len(ops), "op")
    head = f"@{entry.function.name}: {count} ending in {entry.names[last]}, loops {loops}"
    return "\n  ".join(map(printable, [head, *lines])) + "\n"


def entries_text(found: Sequence[Entry]) -> str:
    return "\n".join(map(_entry_text, found)) or "There is nothing to tile.\n"


def plan_text(module: Module, tile: Sequence[int] | None, target: Target) -> str:
    return entries_text(entries(module, tile, target))
