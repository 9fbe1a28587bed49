"""Cache blocks and parallel tasks. The formulas hold for dynamic extents too: what depends on them,
or on the number of threads, is worked out by the compiled code before each dispatch."""

from __future__ import annotations

from dataclasses import dataclass

from ircomp.ir import Leaf, Size, index
from ircomp.ir.index import ceildiv, maximum, minimum, round_up
from ircomp.targets import Choice, Target
from ircomp.targets.instructions import Instruction

THREADS = Leaf("threads")


class Derived(Leaf):
    """A size that is computed once, ahead of the kernel that uses it."""

    __slots__ = ("definition",)

    def __init__(self, definition: Size) -> None:
        super().__init__("derived")
        self.definition = definition


def derived(size: Size) -> Size:
    return (
        size
        if isinstance(size, int) or isinstance(index.as_atom(size), Leaf)
        else Derived(size).expr
    )


def evaluate(size: Size, values: dict[Leaf, Size]) -> Size:
    """``size`` for the given symbols and thread count."""
    inner = {
        x: evaluate(x.definition, values) for x in index.leaves(size) if isinstance(x, Derived)
    }
    return index.substitute(size, values | inner)


def _worth_sharing(work: Size, target: Target) -> Size:
    """How many threads can be kept busy."""
    return (
        1
        if isinstance(work, int) and work < 2 * target.smallest_task
        else derived(maximum(minimum(THREADS.expr, work // target.smallest_task), 1))
    )


def balanced(extent: Size, limit: Size, multiple: int, parts: Size = 1) -> Size:
    """A size up to about ``limit`` that cuts ``extent`` evenly, into a multiple of ``parts``."""
    units = derived(maximum(ceildiv(extent, multiple), 1))
    count = derived(
        round_up(derived(ceildiv(units, derived(maximum(limit // multiple, 1)))), parts)
    )
    return derived(ceildiv(units, count)) * multiple


def steps_per_task(steps: Size, work_per_step: Size, multiple: int, target: Target) -> Size | None:
    """How to share a loop among threads, or None if one task should run all of it."""
    threads = _worth_sharing(steps * work_per_step, target)
    return None if threads == 1 else balanced(steps, steps, multiple, threads * 4 - 3)


@dataclass(frozen=True, slots=True)
class MatrixProblem:
    """``batch`` products of M×K with K×N, on a register tile that is ``vectors`` wide."""

    batch: Size
    m: Size
    n: Size
    k: Size
    instruction: Instruction
    vectors: int
    #: Whether each side is computed into a panel, rather than read where it lies.
    fills_lhs: bool
    fills_rhs: bool
    #: Whether what the right side is made from lies in tiles already.
    rhs_is_packed: bool = False
    #: Blocks of K are multiples of this.
    depth_unit: Size = 8
    #: Whether the blocks are shared among threads.
    parallel: bool = True


@dataclass(frozen=True, slots=True)
class Blocks:
    """A task is ``rows`` by ``columns`` of the result, summed ``depth`` at a time. Each tile of
    columns is applied to ``strip`` rows before the next tile is."""

    rows: Size
    columns: Size
    depth: Size
    strip: Size


# The limits of blocks, in elements. Each was the best in measurements on Zen 3.
_ROWS_IN_L1, _ROWS_PER_PANEL, _ROWS_PER_STREAM = 96, 1024, 256
_PANEL_DEPTH, _STREAMED_PANEL_DEPTH = 512, 768
_STREAMED_COLUMNS, _COLUMNS_PER_PANEL = 64, 256
#: Up to so many rows, a packed right side is unpacked one tile at a time.
_FEW_ROWS = 64


def choose_blocks(p: MatrixProblem, target: Target) -> Blocks:
    lanes, element_bytes = p.instruction.lanes(target), p.instruction.operand.bytes
    mr, nr = p.instruction.rows(p.vectors, target), p.vectors * lanes
    choice, half_l2 = target.choice(p.n, p.k), target.l2_bytes // 2 // element_bytes
    threads = _worth_sharing(p.batch * p.m * p.n * p.k // lanes // 2, target) if p.parallel else 1
    parts = 1 if threads == 1 else derived(ceildiv(threads, maximum(p.batch, 1)))

    def depth_within(limit: Size) -> Size:
        limit = choice.depth or limit
        if index.at_most(p.k, limit):
            return p.k
        return balanced(ceildiv(p.k, p.depth_unit), limit // p.depth_unit, 1) * p.depth_unit

    if not p.fills_rhs and index.at_most(p.k * round_up(p.n, nr), half_l2):
        # The right side stays in L2, and a few rows of the left in L1 while they meet all of it.
        rows = balanced(p.m, choice.rows or _ROWS_IN_L1, mr, parts * 2 - 1)
        return Blocks(rows, balanced(p.n, choice.columns or p.n, nr), depth_within(p.k), mr)
    if p.fills_rhs and not (index.at_most(p.m, _FEW_ROWS) and p.rhs_is_packed):
        # The same, for a panel. With few rows, filling it is most of the work, and goes fastest
        # if it is shallow, so that long runs are read, but still takes a good part of L1.
        in_l1 = target.l1_bytes // 2 // element_bytes // maximum(round_up(p.n, nr), 1)
        depth = depth_within(derived(minimum(maximum(maximum(p.m * 2, in_l1), 8), _PANEL_DEPTH)))
        fitting = derived(minimum(half_l2, (p.m + 12) * 2048) // maximum(depth, 1))
        columns = balanced(p.n, choice.columns or fitting, nr, parts)
        return Blocks(balanced(p.m, choice.rows or _ROWS_PER_PANEL, mr), columns, depth, mr)
    # The right side streams past once, each tile of it meeting all the rows while it is in cache.
    depth = depth_within(_STREAMED_PANEL_DEPTH if p.fills_rhs else half_l2 // 2 // nr)
    rows = balanced(p.m, choice.rows or _ROWS_PER_STREAM, 1)
    widest = _COLUMNS_PER_PANEL if p.fills_lhs or p.fills_rhs else _STREAMED_COLUMNS
    return Blocks(rows, balanced(p.n, choice.columns or widest, nr, parts), depth, rows)


def candidate_choices(blocks: Choice) -> list[Choice]:
    """Neighbours of the given blocks that are worth measuring."""
    rows, columns, depth = blocks.rows, blocks.columns, blocks.depth
    return [
        *(Choice(vectors=vectors) for vectors in (1, 2, 3, 4)),
        *(Choice(rows=max(1, n)) for n in (rows // 2, rows * 4)),
        *(Choice(columns=max(1, n)) for n in (columns // 2, columns * 4)),
        Choice(depth=depth * 2, columns=max(1, columns // 2)),
        Choice(depth=max(8, depth // 2), columns=columns * 2),
        Choice(depth=max(8, depth // 4), columns=columns * 8),
    ]


def rows_per_step(rows: Size, outer: Size, row_bytes: Size, target: Target) -> Size:
    """How many rows of a dispatch with several matrix stages are in scratch memory at once. They
    may spill from L2, since the other factors are fetched again for each step."""
    fitting = derived(index.clamp(4 * target.l2_bytes // maximum(row_bytes, 1), _ROWS_IN_L1))
    parts = derived(ceildiv(THREADS.expr, maximum(outer, 1)))
    return balanced(
        rows, target.choice("?", "?").rows or maximum(fitting, _ROWS_IN_L1 // 2), 6, parts
    )
