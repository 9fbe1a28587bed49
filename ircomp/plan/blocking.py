"""Cache blocks and parallel tasks. The formulas hold for dynamic extents too: what depends on them,
or on the number of threads, is worked out by the compiled code before each dispatch."""

from __future__ import annotations

from ircomp.analysis.access import estimate
from ircomp.ir import Leaf, Size, index
from ircomp.ir.index import ceildiv, maximum, minimum, round_up
from ircomp.records import record
from ircomp.targets import Choice, Target
from ircomp.targets.instructions import Instruction

THREADS = Leaf("threads")
#: Each thread after the first brings this many tasks, so that a slow one holds the others up less.
_TASKS_PER_THREAD = 4
#: Instructions in the longest task, well under a millisecond's. A call is cancelled between tasks.
_LONGEST_TASK = 1 << 20
#: A block of K is a multiple of this, which is a multiple of every instruction's depth.
DEPTH_UNIT = 8


class Derived(Leaf):
    """A size that is computed once, ahead of the kernel that uses it."""

    __slots__ = ("definition",)

    def __init__(self, definition: Size) -> None:
        super().__init__("derived")
        self.definition = definition


def derived(size: Size) -> Size:
    is_plain = isinstance(size, int) or isinstance(index.as_atom(size), Leaf)
    return size if is_plain else Derived(size).expr


def evaluate(size: Size, values: dict[Leaf, Size]) -> Size:
    """``size`` for the given symbols and thread count."""
    inner = (leaf for leaf in index.leaves(size) if isinstance(leaf, Derived))
    return index.substitute(size, values | {x: evaluate(x.definition, values) for x in inner})


def _worth_sharing(work: Size, target: Target) -> Size:
    """How many threads can be kept busy."""
    if isinstance(work, int) and work < 2 * target.smallest_task:
        return 1
    return derived(maximum(minimum(THREADS.expr, work // target.smallest_task), 1))


def balanced(extent: Size, limit: Size, multiple: int, parts: Size = 1) -> Size:
    """A size up to about ``limit`` that cuts ``extent`` evenly, into a multiple of ``parts``."""
    units = derived(maximum(ceildiv(extent, multiple), 1))
    most = derived(maximum(limit // multiple, 1))
    count = derived(round_up(derived(ceildiv(units, most)), parts))
    return derived(ceildiv(units, count)) * multiple


def steps_per_task(steps: Size, work_per_step: Size, multiple: int, target: Target) -> Size | None:
    """How to share a loop among threads, or None if one task should run all of it."""
    threads = _worth_sharing(steps * work_per_step, target)
    tasks = 1 + _TASKS_PER_THREAD * (threads - 1)
    most = _LONGEST_TASK // maximum(work_per_step, 1)
    return None if threads == 1 else balanced(steps, most, multiple, tasks)


@record()
class MatrixProblem:
    """``batch`` products of M×K with K×N, on a register tile that is ``vectors`` wide."""

    batch: Size
    m: Size
    n: Size
    k: Size
    instruction: Instruction
    vectors: int
    #: Whether each factor is computed into a panel, rather than read where it lies.
    fills_lhs: bool
    fills_rhs: bool
    #: Whether the tensors that the RHS is computed from are stored in tiles.
    rhs_is_packed: bool = False
    #: Blocks of K are multiples of this.
    depth_unit: Size = DEPTH_UNIT
    #: Whether the blocks are shared among threads.
    parallel: bool = True
    #: Whether the epilogue reads or writes a tensor in which the rows are neighbours.
    transposes: bool = False


@record()
class Blocks:
    """A task is ``rows`` by ``columns`` of the result, summed ``depth`` at a time. Each tile of
    columns is applied to ``strip`` rows before the next tile is."""

    rows: Size
    columns: Size
    depth: Size
    strip: Size

    def estimates(self, threads: int = 1) -> list[int]:
        """The rows, columns and depth, with a typical value for each dynamic size."""
        sizes = self.rows, self.columns, self.depth
        return [estimate(evaluate(size, {THREADS: threads})) for size in sizes]


# The limits of blocks, in elements. Each was the best in measurements on Zen 3.
_ROWS_IN_L1, _ROWS_PER_PANEL, _ROWS_PER_STREAM = 96, 1024, 256
_PANEL_DEPTH, _STREAMED_PANEL_DEPTH = 512, 768
_STREAMED_COLUMNS, _COLUMNS_PER_PANEL = 64, 256
#: Up to so many rows, a packed RHS is unpacked one tile at a time.
_FEW_ROWS = 64
#: A panel that few rows use stays small: this many elements for each row, and for 12 rows more.
_PANEL_PER_ROW, _EXTRA_ROWS = 2048, 12
#: An epilogue that transposes takes whole vectors of rows, and no more columns than stay cached.
_TRANSPOSED_ROWS, _TRANSPOSED_COLUMNS = 48, 256
#: Winograd's filters stream past once for each block, which therefore has at least so many tiles.
_FEWEST_TILES = 24
#: The height of most register tiles, and how many times its L2 a core's scratch memory may be.
_USUAL_HEIGHT, _SCRATCH_OVER_L2 = 6, 4


def choose_blocks(p: MatrixProblem, target: Target) -> Blocks:
    lanes, element_bytes = p.instruction.lanes(target), p.instruction.operand.bytes
    mr, nr = p.instruction.rows(p.vectors, target), p.vectors * lanes
    choice, half_l2 = target.choice(p.n, p.k), target.l2_bytes // 2 // element_bytes
    threads = _worth_sharing(p.batch * p.m * p.n * p.k // lanes // 2, target) if p.parallel else 1
    parts = 1 if threads == 1 else derived(ceildiv(threads, maximum(p.batch, 1)))

    mr = _TRANSPOSED_ROWS if p.transposes else mr
    most_columns = choice.columns or (_TRANSPOSED_COLUMNS if p.transposes else 0)

    def depth_within(limit: Size) -> Size:
        limit = choice.depth or limit
        if index.at_most(p.k, limit):
            return p.k
        return balanced(ceildiv(p.k, p.depth_unit), limit // p.depth_unit, 1) * p.depth_unit

    if not p.fills_rhs and index.at_most(p.k * round_up(p.n, nr), half_l2):
        # The RHS stays in L2, and a few rows of the LHS in L1 while they meet all of it.
        rows = balanced(p.m, choice.rows or _ROWS_IN_L1, mr, parts * 2 - 1)
        return Blocks(rows, balanced(p.n, most_columns or p.n, nr), depth_within(p.k), mr)
    if p.fills_rhs and not (index.at_most(p.m, _FEW_ROWS) and p.rhs_is_packed):
        # The same, for a panel. With few rows, filling it is most of the work, and goes fastest
        # if it is shallow, so that long runs are read, but still takes a good part of L1.
        in_l1 = target.l1_bytes // 2 // element_bytes // maximum(round_up(p.n, nr), 1)
        wanted = maximum(maximum(p.m * 2, in_l1), DEPTH_UNIT)
        depth = depth_within(derived(minimum(wanted, _PANEL_DEPTH)))
        elements = minimum(half_l2, (p.m + _EXTRA_ROWS) * _PANEL_PER_ROW)
        fitting = derived(elements // maximum(depth, 1))
        columns = balanced(p.n, choice.columns or fitting, nr, parts)
        return Blocks(balanced(p.m, choice.rows or _ROWS_PER_PANEL, mr), columns, depth, mr)
    # The RHS streams past once, each tile of it meeting all the rows while it is in cache.
    depth = depth_within(_STREAMED_PANEL_DEPTH if p.fills_rhs else half_l2 // 2 // nr)
    rows = balanced(p.m, choice.rows or _ROWS_PER_STREAM, lanes if p.transposes else 1)
    widest = _COLUMNS_PER_PANEL if p.fills_lhs or p.fills_rhs else _STREAMED_COLUMNS
    return Blocks(rows, balanced(p.n, choice.columns or widest, nr, parts), depth, rows)


def winograd_blocks(p: MatrixProblem, target: Target) -> Blocks:
    """The rows are tiles of the image, and the batch is the positions in a tile. All positions of
    a block's transformed input and of one tile of its sums are to stay in L2."""
    lanes, choice = p.instruction.lanes(target), target.choice(p.n, p.k)
    mr, nr = p.instruction.rows(p.vectors, target), p.vectors * lanes
    fitting = target.l2_bytes // 2 // (p.batch * (p.k + nr) * p.instruction.operand.bytes)
    most = index.maximum(index.minimum(fitting, _ROWS_IN_L1), _FEWEST_TILES)
    threads = _worth_sharing(p.batch * p.m * p.n * p.k // lanes // 2, target)
    down = derived(minimum(threads, ceildiv(maximum(p.m, 1), _FEWEST_TILES)))
    rows = balanced(p.m, choice.rows or most, mr, down)
    return Blocks(rows, balanced(p.n, p.n, nr, derived(ceildiv(threads, down))), p.k, rows)


def scaled_blocks(p: MatrixProblem, target: Target) -> Blocks:
    """Each task prepares its rows for all of K, so it takes as many columns as it can."""
    lanes, choice = p.instruction.lanes(target), target.choice(p.n, p.k)
    mr, nr = p.instruction.rows(p.vectors, target), p.vectors * lanes
    threads = _worth_sharing(p.batch * p.m * p.n * p.k // lanes // 2, target)
    fitting = maximum(target.l2_bytes // 2 // (p.k * p.instruction.operand.bytes), mr)
    rows = balanced(p.m, choice.rows or minimum(fitting, _ROWS_PER_STREAM), 1)
    parts = 1 if threads == 1 else derived(ceildiv(threads, maximum(p.batch, 1)))
    return Blocks(rows, balanced(p.n, choice.columns or p.n, nr, parts), p.k, rows)


def candidate_choices(blocks: Choice) -> list[Choice]:
    """Neighbours of the given blocks that are worth measuring."""
    rows, columns, depth = blocks.rows, blocks.columns, blocks.depth
    return [
        *(Choice(vectors=vectors) for vectors in (1, 2, 3, 4)),
        *(Choice(rows=max(1, n)) for n in (rows // 2, rows * 4)),
        *(Choice(columns=max(1, n)) for n in (columns // 2, columns * 4)),
        Choice(depth=depth * 2, columns=max(1, columns // 2)),
        Choice(depth=max(DEPTH_UNIT, depth // 2), columns=columns * 2),
        Choice(depth=max(DEPTH_UNIT, depth // 4), columns=columns * 8),
    ]


def rows_per_step(rows: Size, outer: Size, row_bytes: Size, target: Target) -> Size:
    """How many rows of a dispatch with several matrix stages are in scratch memory at once. They
    may spill from L2, since the other factors are fetched again for each step."""
    room = _SCRATCH_OVER_L2 * target.l2_bytes
    fitting = derived(index.clamp(room // maximum(row_bytes, 1), _ROWS_IN_L1))
    parts = derived(ceildiv(THREADS.expr, maximum(outer, 1)))
    limit = target.choice("?", "?").rows or maximum(fitting, _ROWS_IN_L1 // 2)
    return balanced(rows, limit, _USUAL_HEIGHT, parts)
