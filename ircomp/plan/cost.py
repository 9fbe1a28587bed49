"""What computing and moving data cost on a target, and so whether a fusion pays.

Costs are in vector instructions. They rank plans, and do not predict times.
"""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.analysis import access
from ircomp.analysis.bodies import as_contraction, body_cost, is_matrix_product
from ircomp.analysis.overwrites import storage
from ircomp.analysis.ranges import Ranges
from ircomp.ir import Op, Value
from ircomp.ops.movement import AnyReshape
from ircomp.ops.scalar import Constant
from ircomp.plan import tiling
from ircomp.plan.blocking import MatrixProblem, choose_blocks
from ircomp.plan.kernels import choose_tiles, encoding_of
from ircomp.plan.tiling import Plan, Tile
from ircomp.targets import Target, parse_target

#: Dispatches are formed before the target is known, so they are to suit one CPU of each family.
_FAMILIES = [parse_target(name) for name in ("armv8-a", "x86-64-v3", "x86-64-v4")]


def computing(op: Op, target: Target) -> float:
    """One iteration of ``op``."""
    if isinstance(op.kind, AnyReshape):
        return 0
    instructions = 1 if as_contraction(op) else max(1, body_cost(op))
    widest = max(value.element.bytes for value in op.results)
    return instructions * widest / target.vector_bytes


def moving(bytes: float, target: Target) -> float:
    return bytes / target.costs.memory.bytes_per_instruction


def worth_recomputing(ops: Sequence[Op], times: float) -> bool:
    """Whether computing ``ops`` that often is no dearer than storing their result and loading it
    again. After the second load, it is taken to be in the nearest cache."""
    results = ops[-1].results
    moved = (1 + min(times, 2)) * sum(value.element.bytes for value in results)
    footprint = sum(access.volume(value.shape) * value.element.bytes for value in results)

    def storing(target: Target) -> float:
        slowness = target.costs.memory.beyond_l2 if footprint > target.l2_bytes else 1
        return moving(moved, target) * slowness

    once = sum(computing(op, target) for op in ops for target in _FAMILIES)
    return (times - 1) * once <= sum(map(storing, _FAMILIES))


def stays_cached(scratch_bytes: int) -> bool:
    rooms = (target.costs.memory.shared_cache_over_l2 * target.l2_bytes for target in _FAMILIES)
    return scratch_bytes <= min(rooms)


def worth_chaining(between: Value, weights: Sequence[Value]) -> bool:
    """Whether two products should go through their rows together. The tensor between them then
    stays in cache, but their weights are read again for every few rows."""
    stored, *read = (access.volume(x.shape) * x.element.bytes for x in (between, *weights))
    largest_l2 = max(target.l2_bytes for target in _FAMILIES)
    return max(sum(read), largest_l2) < stored and sum(read) <= 2 * largest_l2


def worth_threads(op: Op) -> bool:
    """Whether a structured op reads so much that it should not be left to one thread."""
    read = access.volume(tiling.extents_of(op)) * op.result.element.bytes
    return any(read > target.l2_bytes for target in _FAMILIES)


def in_blocks(ops: Sequence[Op], product: Op, rows: int, columns: int, depth: int = 0) -> Tile:
    """The tiling that comes nearest to giving the group's contraction blocks of that size."""
    contraction = as_contraction(product)
    extents = tiling.extents_of(ops[-1])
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
            tile[loop] = size if size < extent else 0
            size = -(-size // extent)
    return tuple(tile)


def kernel_tiling(
    ops: Sequence[Op], product: Op, target: Target, threads: int = 1, fused: Value | None = None
) -> tuple[Tile, dict[str, int]] | None:
    """The tiling nearest to the cache blocks of the matrix kernel for ``product``, and those
    blocks. A factor takes a panel if it is not constant, or if it is ``fused``."""
    tiles = choose_tiles(encoding_of(product, 0, Ranges()), target)
    contraction = as_contraction(product)
    extents = tiling.extents_of(product)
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
