"""Cache blocks and parallel tasks. The formulas hold for dynamic extents too: what depends on them,
or on the number of threads, is worked out by the compiled code before each dispatch."""

from __future__ import annotations

from dataclasses import replace
from math import ceil
from typing import NamedTuple, TypeAlias

from ircomp.analysis.access import as_int, estimate
from ircomp.ir import Leaf, Size, index
from ircomp.ir.index import ceildiv, maximum, minimum, round_up
from ircomp.records import record
from ircomp.targets import Choice, Target
from ircomp.targets.instructions import Instruction

THREADS = Leaf("threads")
#: A block of K is a multiple of this, which is a multiple of every instruction's depth.
DEPTH_UNIT = 8
#: The height of most register tiles.
_USUAL_HEIGHT = 6
#: The tasks of a kernel whose threads share the pieces of K as well as the blocks.
SUMS = "sums"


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
    tasks = 1 + target.costs.tasks.per_thread * (threads - 1)
    most = target.costs.tasks.longest // maximum(work_per_step, 1)
    return None if threads == 1 else balanced(steps, most, multiple, tasks)


#: For a block's rows, columns and depth. 0 leaves one to a formula of the extents.
Limits: TypeAlias = tuple[int, ...]


def if_static(limit: Size) -> int:
    return limit if isinstance(limit, int) else 0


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
    fills_lhs: bool = False
    fills_rhs: bool = False
    #: Whether the tensors that the RHS is computed from are stored in tiles.
    rhs_is_packed: bool = False
    #: Blocks of K are multiples of this.
    depth_unit: Size = DEPTH_UNIT
    #: Whether the blocks are shared among threads.
    parallel: bool = True
    #: Whether the epilogue reads or writes a tensor in which the rows are neighbours.
    transposes: bool = False
    #: 1 if a single row reads the RHS in several streams, for which blocks are made wider, else 0.
    in_streams: Size = 0
    #: K is cut into so many pieces, of this depth, which different tasks sum.
    pieces: Size = 1
    piece_depth: Size = 0

    @property
    def deepest(self) -> Size:
        """How much of K one task sums."""
        return self.piece_depth or self.k

    def register_tile(self, target: Target) -> tuple[int, int]:
        """Its rows and its columns."""
        rows = self.instruction.rows(self.vectors, target)
        return rows, self.vectors * self.instruction.lanes(target)


@record()
class Cut:
    """An extent in ``count`` blocks. With ``units``, it is that many times ``unit`` long, and the
    blocks differ by one of those at most. Otherwise all but the last have the full ``size``."""

    count: Size
    size: Size
    units: Size = 0
    unit: int = 1

    @staticmethod
    def into(extent: Size, size: Size) -> Cut:
        return Cut(derived(ceildiv(extent, size)), size)

    def start(self, block: Size) -> Size:
        return block * self.units // self.count * self.unit if self.units else block * self.size

    def sizes(self, extent: int) -> set[int] | None:
        """Those that the blocks may have, or None if only the run knows."""
        count, size = self.count, self.size
        if not isinstance(count, int) or not isinstance(size, int):
            return None
        last = extent - as_int(self.start(count - 1))
        is_even = not self.units or self.units % count == 0
        return {size, last} if is_even else {size, size - self.unit, last}


@record()
class Blocks:
    """A task is ``rows`` by ``columns`` of the result, summed ``depth`` at a time. Each tile of
    columns is applied to ``strip`` rows before the next tile is."""

    rows: Size
    columns: Size
    depth: Size
    strip: Size
    #: The most that the first three may be, as a plan states it.
    limits: Limits
    #: Where the blocks of the rows and of the columns lie, unless they are all of one size.
    cuts: tuple[Cut, Cut] | None = None

    def estimates(self, threads: int = 1) -> list[int]:
        """The rows, columns and depth, with a typical value for each dynamic size."""
        sizes = self.rows, self.columns, self.depth
        return [estimate(evaluate(size, {THREADS: threads})) for size in sizes]


def _given(p: MatrixProblem, target: Target, stated: Limits) -> Choice:
    """The limits that a plan states, or else those of a tuning file."""
    return Choice(0, *stated) if stated else target.choice(p.n, p.k)


def _threads(p: MatrixProblem, target: Target, fetches: bool = False) -> Size:
    """``fetches`` says that the RHS comes from beyond L2."""
    rows = p.m + (target.costs.memory.fetch_rows if fetches else 0)
    work = p.batch * rows * p.n * p.k // p.instruction.lanes(target) // 2
    return _worth_sharing(work, target) if p.parallel else 1


def _parts_of_a_product(p: MatrixProblem, target: Target, fetches: bool = False) -> Size:
    """A batch needs fewer, but enough tasks in all that a few left over hold up little."""
    threads = _threads(p, target, fetches)
    if threads == 1 or p.batch == 1:
        return threads
    tasks = target.costs.tasks.per_thread * threads
    return derived(minimum(threads, ceildiv(tasks, maximum(p.batch, 1))))


class _Extent(NamedTuple):
    """Its blocks are multiples of ``unit``, up to about ``limit``."""

    size: Size
    limit: Size
    unit: int
    #: Threads do not get blocks of fewer units than this.
    fewest: Size = 1

    def alone(self) -> Cut:
        return Cut.into(self.size, balanced(self.size, self.limit, self.unit))

    def shared(self, parts: Size, at_least: Size = 1) -> Cut:
        """In a multiple of ``parts`` blocks, as far as it is long enough."""
        units = derived(maximum(ceildiv(self.size, self.unit), 1))
        is_finest = index.at_most(self.limit // self.unit, 1)
        if is_finest or index.at_most(units, 2 * self.fewest - 1) or parts == at_least == 1:
            return self.alone()
        fitting = derived(ceildiv(units, derived(maximum(self.limit // self.unit, 1))))
        wanted = maximum(derived(round_up(fitting, parts)), at_least)
        count = derived(maximum(minimum(wanted, units // self.fewest), fitting))
        return Cut(count, derived(ceildiv(units, count)) * self.unit, units, self.unit)


def _cuts(
    first: _Extent, second: _Extent, parts: Size, target: Target, second_parts: Size = 1
) -> tuple[Cut, Cut]:
    """Threads share the ``first`` extent. Where that would leave them idle for too much of the
    time, the second is cut as well, until each has several tasks."""
    if parts == 1:
        return first.alone(), second.shared(second_parts)
    one = first.shared(parts)
    units = one.units or one.count
    slots = derived(round_up(units, parts))
    one_in = target.costs.tasks.idle_one_in
    is_uneven = derived(index.clamp((one_in - 1) * slots - one_in * units, 1))
    enough = derived(ceildiv(target.costs.tasks.per_thread * parts, maximum(one.count, 1)))
    return one, second.shared(second_parts, is_uneven * enough)


def piece_depth(p: MatrixProblem, unit: Size, target: Target) -> Size:
    """A multiple of ``unit``. It does not depend on the threads, so that the sums do not."""
    tasks = target.costs.tasks
    tiles = derived(maximum(_tile_count(p, target), 1))
    wanted = ceildiv(tasks.per_thread * tasks.enough_steps, tiles)
    pieces = derived(maximum(minimum(wanted, p.k // tasks.shortest_piece), 1))
    return derived(maximum(ceildiv(ceildiv(p.k, unit), pieces), 1)) * unit


def _tile_count(p: MatrixProblem, target: Target) -> Size:
    """How many register tiles cover the result: the most tasks that it can be cut into."""
    mr, nr = p.register_tile(target)
    return p.batch * ceildiv(p.m, mr) * ceildiv(p.n, nr)


def needs_pieces(p: MatrixProblem, target: Target) -> tuple[Size, ...]:
    """Bounds that hold where the result has too few tasks for many cores, and K is long."""
    tasks = target.costs.tasks
    return tasks.enough_steps - 1 - _tile_count(p, target), p.k - tasks.shortest_cut_sum


def _depth_within(p: MatrixProblem, limit: Size) -> Size:
    if index.at_most(p.k, limit):
        return p.k
    return balanced(ceildiv(p.k, p.depth_unit), limit // p.depth_unit, 1) * p.depth_unit


def _limits(rows: Size, columns: Size, depth: Size = 0) -> Limits:
    return if_static(rows), if_static(columns), if_static(depth)


class _Blocking:
    """The three ways to block a product, by where its RHS is held. ``given`` overrides limits."""

    def __init__(self, p: MatrixProblem, target: Target, given: Choice) -> None:
        self.p, self.target, self.given = p, target, given
        self.tuned = target.costs.blocks
        #: The rows and the columns of a register tile.
        self.mr, self.nr = p.register_tile(target)
        if p.transposes:
            self.mr = self.tuned.transposed_rows
        #: In elements of the factors.
        self.half_l1 = target.l1_bytes // 2 // p.instruction.operand.bytes
        self.half_l2 = target.l2_bytes // 2 // p.instruction.operand.bytes
        self.padded_n = round_up(p.n, self.nr)

    def _strip(self) -> Size:
        """With a small RHS, one tile of rows is too little work for a call of the kernel."""
        if self.p.transposes:
            return self.mr
        per_tile = derived(maximum((self.p.k + DEPTH_UNIT) * self.padded_n, 1))
        tiles = minimum(self.tuned.elements_per_strip // per_tile, self.tuned.tiles_per_strip)
        return derived(maximum(tiles, 1)) * self.mr

    def resident(self) -> Blocks:
        """The RHS stays in L2, and a few rows of the LHS in L1 while they meet all of it."""
        p, given, tuned = self.p, self.given, self.tuned
        most_rows = given.rows or tuned.rows_in_l1
        most_columns = given.columns or (tuned.transposed_columns if p.transposes else p.n)
        deepest = given.depth or p.k
        # One strip by so small an RHS is a short task already, so threads share only the rows.
        down = _Extent(p.m, most_rows, self.mr).shared(_parts_of_a_product(p, self.target))
        across = _Extent(p.n, most_columns, self.nr).alone()
        depth = _depth_within(p, deepest)
        limits = _limits(most_rows, most_columns, deepest)
        return Blocks(down.size, across.size, depth, self._strip(), limits, (down, across))

    def in_panels(self) -> Blocks:
        """The same for a panel of the RHS. With few rows, filling it is most of the work, and goes
        fastest if it is shallow, so that long runs are read, but still takes a good part of L1."""
        p, given, tuned = self.p, self.given, self.tuned
        in_l1 = self.half_l1 // maximum(self.padded_n, 1)
        wanted = maximum(maximum(p.m * 2, in_l1), DEPTH_UNIT)
        deepest = given.depth or derived(minimum(wanted, tuned.panel_depth))
        depth = _depth_within(p, deepest)
        strip = self._strip()
        elements = minimum(self.half_l2, (p.m + tuned.extra_rows) * tuned.panel_per_row)
        most_rows = given.rows or tuned.rows_per_panel
        most_columns = given.columns or derived(elements // maximum(depth, 1))
        parts = _parts_of_a_product(p, self.target, fetches=True)
        # Threads that share the rows each fill the whole panel. Those that share the columns each
        # read the whole LHS, and meet in a cache line of every row of the result.
        excess = p.m * (p.k + tuned.shared_line) - 2 * p.n * p.k
        is_tall = 0 if parts == 1 else derived(index.clamp(excess, 1))
        by_rows = derived(index.select(is_tall, parts, 1))
        fewest = derived(maximum(index.select(is_tall, 0, tuned.few_rows // self.mr), 1))
        columns = _Extent(p.n, most_columns, self.nr)
        rows = _Extent(p.m, most_rows, self.mr, fewest)
        across, down = _cuts(columns, rows, derived(parts // by_rows), self.target, by_rows)
        limits = _limits(most_rows, most_columns, deepest)
        return Blocks(down.size, across.size, depth, strip, limits, (down, across))

    def streamed(self) -> Blocks:
        """The RHS streams past once, each tile of it meeting all the rows while it is in cache."""
        p, given, tuned = self.p, self.given, self.tuned
        usual_depth = tuned.streamed_panel_depth if p.fills_rhs else self.half_l2 // 2 // self.nr
        widest = tuned.columns_per_panel if p.fills_lhs or p.fills_rhs else tuned.streamed_columns
        most_rows = given.rows or tuned.rows_per_stream
        most_columns = given.columns or widest
        deepest = given.depth or usual_depth
        depth = _depth_within(p, deepest)
        widened = derived(most_columns * index.select(p.in_streams, tuned.widening_for_streams, 1))
        unit = p.instruction.lanes(self.target) if p.transposes else 1
        fewest = ceil((tuned.few_rows if p.fills_rhs else 2 * self.mr) / unit)
        columns = _Extent(p.n, widened, self.nr)
        rows = _Extent(p.m, most_rows, unit, fewest)
        parts = _parts_of_a_product(p, self.target, fetches=True)
        across, down = _cuts(columns, rows, parts, self.target)
        limits = _limits(most_rows, most_columns, deepest)
        return Blocks(down.size, across.size, depth, down.size, limits, (down, across))


def choose_blocks(p: MatrixProblem, target: Target, stated: Limits = ()) -> Blocks:
    one_piece = replace(p, batch=p.batch * p.pieces, k=p.deepest)
    blocking = _Blocking(one_piece, target, _given(p, target, stated))
    if not p.fills_rhs:
        fits_l2 = index.at_most(p.deepest * blocking.padded_n, blocking.half_l2)
        return blocking.resident() if fits_l2 else blocking.streamed()
    unpacks_tile_by_tile = p.rhs_is_packed and index.at_most(p.m, target.costs.blocks.few_rows)
    return blocking.streamed() if unpacks_tile_by_tile else blocking.in_panels()


def winograd_blocks(p: MatrixProblem, target: Target, stated: Limits) -> Blocks:
    """The rows are tiles of the image, and the batch is the positions in a tile. All positions of
    a block's transformed input and of one tile of its sums are to stay in L2."""
    mr, nr = p.register_tile(target)
    fitting = target.l2_bytes // 2 // (p.batch * (p.k + nr) * p.instruction.operand.bytes)
    fewest, in_l1 = target.costs.winograd.fewest_tiles, target.costs.blocks.rows_in_l1
    most = _given(p, target, stated).rows or maximum(minimum(fitting, in_l1), fewest)
    threads = _threads(p, target)
    # Each thread that takes other columns transforms the same inputs again, so rows come first.
    by_rows = derived(maximum(minimum(threads, p.m // (fewest // 2)), 1))
    across = derived(ceildiv(threads, by_rows))
    down = derived(threads // across)
    rows = derived(minimum(balanced(p.m, most, mr, down), ceildiv(maximum(p.m, 1), down)))
    columns = balanced(p.n, p.n, nr, across)
    return Blocks(rows, columns, p.k, rows, _limits(most, 0))


def scaled_blocks(p: MatrixProblem, target: Target, stated: Limits) -> Blocks:
    """Each task prepares its rows for all of K, so it takes as many columns as it can."""
    mr, nr = p.register_tile(target)
    given = _given(p, target, stated)
    fitting = maximum(target.l2_bytes // 2 // (p.k * p.instruction.operand.bytes), mr)
    most_rows = given.rows or minimum(fitting, target.costs.blocks.rows_per_stream)
    most_columns = given.columns or p.n
    rows = balanced(p.m, most_rows, 1)
    columns = balanced(p.n, most_columns, nr, _parts_of_a_product(p, target))
    return Blocks(rows, columns, p.k, rows, _limits(most_rows, most_columns))


def rows_per_dots(rows: Size, terms: Size, multiple: int, target: Target) -> Size:
    """``terms`` counts the products of one row."""
    threads = _worth_sharing(rows * terms // target.f32_lanes, target)
    return balanced(rows, target.costs.blocks.rows_per_dots, multiple, threads)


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


def rows_in_scratch(row_bytes: Size, target: Target) -> Size:
    """The most rows of an attention that a task holds. They may spill from L2, since the other
    factors are fetched again for each task."""
    tuned = target.costs.blocks
    room = tuned.scratch_over_l2 * target.l2_bytes
    fitting = derived(index.clamp(room // maximum(row_bytes, 1), tuned.rows_in_l1))
    return maximum(fitting, tuned.rows_in_l1 // 2)


def rows_per_step(rows: Size, outer: Size, limit: Size) -> Size:
    parts = derived(ceildiv(THREADS.expr, maximum(outer, 1)))
    return balanced(rows, limit, _USUAL_HEIGHT, parts)
