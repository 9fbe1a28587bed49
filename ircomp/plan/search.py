"""The search for a group's best tiling, at the prices by which dispatches are formed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ircomp import host
from ircomp.analysis import access
from ircomp.ir import Module, Op
from ircomp.plan import tiling
from ircomp.plan.cost import computing, moving
from ircomp.plan.tiling import Figures, Plan, Tile
from ircomp.targets import Target

#: How many ops a search may measure, summed over its candidates.
_EFFORT = 1500


class Cost(NamedTuple):
    """``spills`` is for what does not fit in cache, and ``waiting`` for threads without a task."""

    arithmetic: float
    traffic: float
    spills: float
    steps: float
    waiting: float

    @property
    def total(self) -> float:
        return sum(self)


class Candidate(NamedTuple):
    figures: Figures
    cost: Cost


def evaluate(plan: Plan, target: Target, threads: int) -> Candidate:
    """The cost is that of one thread."""
    figures = tiling.measure(plan)
    work = {op: of.iterations * computing(op, target) for op, of in figures.ops.items()}
    # A register tile loads about a byte for each term of a sum.
    terms = sum(of.iterations for op, of in figures.ops.items() if tiling.summed_loops(op))
    missed = max(0, 1 - target.l2_bytes / max(figures.footprint, 1))
    spills = moving(missed * (2 * figures.handed_on + terms), target)
    # Each step starts each op, and fetches its tiles from the cache.
    fetching = figures.footprint / target.costs.memory.cached_bytes_per_instruction
    starts = figures.steps * (target.costs.loops.tile_start * len(figures.ops) + fetching)
    parts = [sum(work.values()), moving(figures.traffic, target), spills, starts]
    tasks = max(figures.tasks, 1)
    idle = math.ceil(tasks / threads) * threads / tasks - 1
    # What is hoisted out of every loop runs on one thread.
    alone = sum(work[op] for op, of in figures.ops.items() if plan.hoisted and not of.depth)
    waiting = idle * (sum(parts) - alone) + (threads - 1) * alone
    shares = (part / threads for part in (*parts, waiting))
    return Candidate(figures, Cost(*shares))


def _neighbours(op: Op, tile: Tile) -> Iterator[Tile]:
    """Tilings that differ in one loop."""
    for loop, extent in enumerate(map(access.estimate, tiling.extents_of(op))):
        now = tile[loop] or extent
        for size in (1, -(-now // 2), -(-now // 16), math.isqrt(now), now * 2):
            other = (*tile[:loop], size if 0 < size < extent else 0, *tile[loop + 1 :])
            if tiling.keeps_order(op, other):
                yield other


def search(
    ops: Sequence[Op], target: Target, threads: int, seeds: Sequence[Tile] = ()
) -> list[Candidate]:
    """The plans that were tried, best first. From no tiling and from ``seeds``, the search moves
    to the best neighbour until none is better. A large group gets fewer tries."""
    tried: dict[Tile, Candidate] = {}
    untiled = (0,) * len(tiling.extents_of(ops[-1]))
    pending = [untiled, *seeds]
    best = None
    while pending:
        for tile in pending:
            if tile not in tried and len(tried) < max(4, _EFFORT // len(ops)):
                tried[tile] = evaluate(Plan(tuple(ops), tile, hoisted=True), target, threads)
        before, best = best, min(tried, key=lambda tile: tried[tile].cost.total)
        pending = [] if best == before else list(_neighbours(ops[-1], best))
    return sorted(tried.values(), key=lambda candidate: candidate.cost.total)


def choose_plans(module: Module, target: Target, tile: Sequence[int] | None = None) -> list[Plan]:
    """For each largest group, the given tiling or else the best."""
    groups = [group for function in module.functions for group in tiling.groups_in(function)]
    if tile is not None:
        return tiling.plans_with(groups, tile)
    return [search(group, target, host.usable_cpus())[0].figures.plan for group in groups]
