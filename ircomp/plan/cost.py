"""What the planner's figures are worth on a machine, and the search for the best tiling.

Costs are in vector instructions. They rank plans, and do not predict times.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ircomp.analysis import access
from ircomp.analysis.bodies import as_contraction, body_cost, is_matrix_product
from ircomp.analysis.overwrites import storage
from ircomp.analysis.ranges import Ranges
from ircomp.ir import Module, Op, Value
from ircomp.ops.movement import AnyReshape
from ircomp.ops.scalar import Constant
from ircomp.plan import tiling
from ircomp.plan.blocking import MatrixProblem, choose_blocks
from ircomp.plan.kernels import choose_tiles, encoding_of
from ircomp.plan.tiling import Figures, Plan, Tile
from ircomp.records import record
from ircomp.targets import Target, parse_target

#: Bytes that memory, and that the cache, delivers in the time of one instruction.
_MEMORY_RATE, _CACHE_RATE = 16, 64
#: A tensor that outgrows a core's cache between two dispatches moves so many times as slowly.
_BEYOND_CACHE = 3
#: Instructions that it takes to start an op on a tile.
_START = 50
#: Scratch memory is used again at once, so the shared cache is near enough. It is taken to be so
#: many times a core's own.
_SHARED_CACHE = 8
#: How many ops a search may measure, summed over its candidates.
_EFFORT = 1500


@record()
class Machine:
    vector_bytes: int
    cache_bytes: int
    threads: int = 1

    @staticmethod
    def of(target: Target, threads: int | None = None) -> Machine:
        """By default there is a thread for each core that this process may use."""
        threads = threads or len(os.sched_getaffinity(0))
        return Machine(target.vector_bytes, target.l2_bytes, threads)

    def computing(self, op: Op, iterations: float) -> float:
        if isinstance(op.kind, AnyReshape):
            return 0
        instructions = 1 if as_contraction(op) else max(1, body_cost(op))
        widest = max(value.element.bytes for value in op.results)
        return iterations * instructions * widest / self.vector_bytes

    def moving(self, bytes: float) -> float:
        return bytes / _MEMORY_RATE


# Groups


#: Dispatches are formed before the target is known, so they are to suit one CPU of each family.
_FAMILIES = [parse_target(name) for name in ("armv8-a", "x86-64-v3", "x86-64-v4")]
_MACHINES = [Machine.of(target, threads=1) for target in _FAMILIES]


def worth_recomputing(ops: Sequence[Op], times: float) -> bool:
    """Whether computing ``ops`` that often is no dearer than storing their result and loading it
    again. After the second load, it is taken to be in the nearest cache."""
    results = ops[-1].results
    moved = (1 + min(times, 2)) * sum(value.element.bytes for value in results)
    footprint = sum(access.volume(value.shape) * value.element.bytes for value in results)
    extra = (times - 1) * sum(machine.computing(op, 1) for op in ops for machine in _MACHINES)
    slowness = (_BEYOND_CACHE if footprint > machine.cache_bytes else 1 for machine in _MACHINES)
    return extra <= sum(machine.moving(moved) * n for machine, n in zip(_MACHINES, slowness))


def stays_cached(scratch_bytes: int) -> bool:
    return all(scratch_bytes <= _SHARED_CACHE * machine.cache_bytes for machine in _MACHINES)


def worth_threads(op: Op) -> bool:
    """Whether a structured op reads so much that it should not be left to one thread."""
    read = access.volume(tiling.extents_of(op)) * op.result.element.bytes
    return any(read > machine.cache_bytes for machine in _MACHINES)


def in_blocks(ops: Sequence[Op], product: Op, rows: int, columns: int, depth: int = 0) -> Tile:
    """The tiling that comes nearest to giving the group's contraction blocks of that size."""
    contraction, extents = as_contraction(product), tiling.extents_of(ops[-1])
    assert contraction
    roles, tile = contraction.roles, [0] * len(extents)
    # Only where the contraction is the last op can its sum be tiled.
    moves: list[set[int]] = [{loop} for loop in range(len(extents))]
    if product is not ops[-1]:
        nest = tiling.Nest(Plan(tuple(ops), tiling.unit_tile(ops[-1])))
        box = next((place.box for place in nest.places if place.op is product), ())
        moves = [{loop.position for loop in nest.loops_of((span,))} for span in box]
    for role, size in ((roles.batch, 1), (roles.m, rows), (roles.n, columns), (roles.k, depth)):
        loops = sorted({moved for loop in role if moves for moved in moves[loop]})
        for loop in reversed(loops) if size else ():
            extent = max(1, access.estimate(extents[loop]))
            tile[loop], size = size if size < extent else 0, -(-size // extent)
    return tuple(tile)


def kernel_tiling(
    ops: Sequence[Op], product: Op, target: Target, threads: int = 1, fused: Value | None = None
) -> tuple[Tile, dict[str, int]] | None:
    """The tiling nearest to the cache blocks of the matrix kernel for ``product``, and those
    blocks. A factor takes a panel if it is not constant, or if it is ``fused``."""
    tiles = choose_tiles(encoding_of(product, 0, Ranges()), target)
    contraction, extents = as_contraction(product), tiling.extents_of(product)
    if not contraction or not tiles.instruction:
        return None
    roles, rhs = contraction.roles, product.operands[tiles.rhs]
    sides = (roles.m, roles.n) if tiles.rhs else (roles.n, roles.m)
    by_role = (roles.batch, *sides, roles.k)
    batch, m, n, k = (access.volume([extents[loop] for loop in loops]) for loops in by_role)
    fills_lhs = fused is not None and fused is not rhs
    fills_rhs = not isinstance(storage(rhs).kind, Constant)
    shape = MatrixProblem(batch, m, n, k, tiles.instruction, tiles.vectors, fills_lhs, fills_rhs)
    rows, columns, depth = map(min, choose_blocks(shape, target).estimates(threads), (m, n, k))
    upright = (rows, columns) if tiles.rhs else (columns, rows)
    named = {"rows": rows, "columns": columns, "depth": depth}
    return in_blocks(ops, product, *upright, depth), named


def times_computed(producer: Op, user: Op, hoisted: bool) -> list[float]:
    """For each read by ``user``, how often each element of a fused ``producer`` is computed.

    A matrix kernel fills its panels once for each cache block. Other loops compute an element
    where they need it, which if it is ``hoisted`` is outside the loops that it ignores.
    """
    kernels = _FAMILIES if is_matrix_product(user) else []
    found = (kernel_tiling([user], user, target, fused=producer.result) for target in kernels)
    plans = [Plan((user,), tile) for tile in {blocks[0] for blocks in found if blocks}]
    plans = plans or [Plan((user,), tiling.unit_tile(user), hoisted)]
    counts = zip(*(tiling.times_read(plan, producer) for plan in plans))
    return [float(sum(times) / len(plans)) for times in counts]


# Tiles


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


def evaluate(plan: Plan, machine: Machine) -> Candidate:
    """The cost is that of one thread."""
    figures = tiling.measure(plan)
    work = {op: machine.computing(op, of.iterations) for op, of in figures.ops.items()}
    # A register tile loads about a byte for each term of a sum.
    terms = sum(of.iterations for op, of in figures.ops.items() if tiling.summed_loops(op))
    missed = max(0, 1 - machine.cache_bytes / max(figures.footprint, 1))
    spills = machine.moving(missed * (2 * figures.handed_on + terms))
    # Each step starts each op, and fetches its tiles from the cache.
    starts = figures.steps * (_START * len(figures.ops) + figures.footprint / _CACHE_RATE)
    parts = [sum(work.values()), machine.moving(figures.traffic), spills, starts]
    tasks = max(figures.tasks, 1)
    idle = math.ceil(tasks / machine.threads) * machine.threads / tasks - 1
    # What is hoisted out of every loop runs on one thread.
    alone = sum(work[op] for op, of in figures.ops.items() if plan.hoisted and not of.depth)
    waiting = idle * (sum(parts) - alone) + (machine.threads - 1) * alone
    shares = (part / machine.threads for part in (*parts, waiting))
    return Candidate(figures, Cost(*shares))


def _neighbours(op: Op, tile: Tile) -> Iterator[Tile]:
    """Tilings that differ in one loop."""
    for loop, extent in enumerate(map(access.estimate, tiling.extents_of(op))):
        now = tile[loop] or extent
        for size in (1, -(-now // 2), -(-now // 16), math.isqrt(now), now * 2):
            other = (*tile[:loop], size if 0 < size < extent else 0, *tile[loop + 1 :])
            if tiling.keeps_order(op, other):
                yield other


def search(ops: Sequence[Op], machine: Machine, seeds: Sequence[Tile] = ()) -> list[Candidate]:
    """The plans that were tried, best first. From no tiling and from ``seeds``, the search moves
    to the best neighbour until none is better. A large group gets fewer tries."""
    tried: dict[Tile, Candidate] = {}
    pending, best = [(0,) * len(tiling.extents_of(ops[-1])), *seeds], None
    while pending:
        for tile in pending:
            if tile not in tried and len(tried) < max(4, _EFFORT // len(ops)):
                tried[tile] = evaluate(Plan(tuple(ops), tile, hoisted=True), machine)
        before, best = best, min(tried, key=lambda tile: tried[tile].cost.total)
        pending = [] if best == before else list(_neighbours(ops[-1], best))
    return sorted(tried.values(), key=lambda candidate: candidate.cost.total)


def choose_plans(module: Module, machine: Machine, tile: Sequence[int] | None = None) -> list[Plan]:
    """For each largest group, the given tiling or else the best."""
    groups = [group for function in module.functions for group in tiling.groups_in(function)]
    if tile is not None:
        return tiling.plans_with(groups, tile)
    return [search(group, machine)[0].figures.plan for group in groups]
