"""The numbers of the cost model, by which the planner ranks its choices.

Each says where it comes from:

- *timed*: ``python bench study costs`` prints it beside a measurement on the machine at hand;
- *counted*: read off the code that ircomp generates;
- *tuned*: a threshold that was set by the run times of whole programs;
- *assumed*: a round figure for common cores, or for common programs.

Unless another unit is named, a cost is in vector instructions. What is decided without a target
at hand reads ``USUAL_COSTS``.
"""

from __future__ import annotations

from typing import NamedTuple


class CoreCosts(NamedTuple):
    #: Vector multiply-adds that issue in a cycle. Assumed.
    multiplies: float = 2
    #: Loads that issue in a cycle. Assumed.
    loads: float = 1.75
    #: Cycles until the sum of a multiply-add is ready. Timed.
    latency: float = 4


class ScalarCosts(NamedTuple):
    """Ops in a body, on one vector. Plain arithmetic costs 1."""

    #: A division, a remainder or a square root. Timed.
    division: int = 6
    #: A function that is a polynomial, such as ``exp``. Timed.
    polynomial: int = 16
    #: Looking a byte up in a table of 256, if a loop runs on sixteen lanes at least. Counted.
    byte_table: int = 24
    #: Loading an element, or computing an index. Counted.
    other: int = 2
    #: Each consumer of a widening op may repeat it if it costs no more than this. Tuned.
    repeatable: int = 8


class MemoryCosts(NamedTuple):
    #: Bytes of a tensor that one dispatch hands to the next in the time of an instruction. Timed.
    bytes_per_instruction: float = 16
    #: The same for a tile that is in a core's nearest cache. Timed.
    cached_bytes_per_instruction: float = 64
    #: A tensor that outgrows L2 between two dispatches moves so many times as slowly. Timed.
    beyond_l2: float = 3
    #: The shared cache over a core's L2. Scratch memory is used again at once, so it may lie
    #: there. Assumed.
    shared_cache_over_l2: int = 8
    #: Addresses that are a multiple of so many bytes apart share a set of L1. Assumed.
    way_bytes: int = 4096
    #: Weights of this size come from beyond L2. Assumed.
    streamed_bytes: int = 2 << 20
    #: Fetching a weight from memory takes as long as multiplying it with so many rows. Timed.
    fetch_rows: int = 7
    #: How many bytes ahead a product with one row prefetches. Tuned.
    prefetch_bytes: int = 1024
    #: The cycles of each call that one more byte in the library has to save. Tuned: on ResNet-50
    #: with AVX2, Winograd's filters save 0.07 at 7×7 pixels, and 0.36 at 14×14.
    library_byte: float = 0.05


class AccessCosts(NamedTuple):
    """Loads and stores of one vector. A contiguous one costs 1, and a gather 1 for each lane."""

    #: A load that all lanes share. Counted.
    broadcast: float = 0.25
    #: A load that takes narrow elements out of words. Counted.
    from_words: float = 2
    #: Loading one run of neighbours and shuffling it into place. Timed.
    run: float = 2
    #: With more runs than this, loading each lane is as fast. Counted.
    most_runs: int = 4
    #: A vector's share of a tile that is transposed in registers. Timed.
    transposed: float = 7
    #: Storing one lane on its own. Counted.
    lane_store: float = 1.5
    #: The factor for lanes whose offsets are no stride. Counted.
    irregular: float = 2
    #: The factor for lanes in different pages. Tuned.
    far: float = 1.2
    #: The largest factor for lanes that crowd into one set of L1. Tuned.
    most_crowded: float = 4
    #: The factor for a mask. Counted.
    masked: float = 3
    #: Testing a bound whose lanes do not follow from the first, as in a flattened loop. Counted.
    lane_comparison: float = 3
    #: Taking the variable of a flattened loop apart again. Counted.
    delinearizing: float = 8
    #: Dividing one lane's index by a size that only the run knows. Assumed.
    division_by_symbol: float = 12


class LoopCosts(NamedTuple):
    #: Starting an op on one tile of ``tile-and-fuse``. Timed.
    tile_start: float = 50
    #: Entering a vector loop, as a part of one step. Counted.
    vector_start: float = 0.5
    #: A loop with fewer steps stays scalar. Tuned.
    fewest_lanes: int = 4
    #: Combining the lanes of a reduction. Counted.
    combining_lanes: float = 8
    #: A body with arithmetic between these two waits on its own results, unless it runs on several
    #: vectors at once. Tuned.
    short_body: int = 10
    long_body: int = 80
    #: The vectors that then run at once. Any other short body runs on half as many. Tuned.
    chains: int = 4
    #: A loop that transposes nothing goes inside the vector loop if it wins by this factor. Tuned.
    inner_margin: float = 1.2
    #: It then runs so many steps at a time. Tuned.
    inner_steps: int = 64
    #: A stage is vectorized along a loop that it shares if that wins by this factor. Tuned.
    shared_loop_margin: float = 2
    #: Fewer channels would not fill a vector, and stay ahead of the spatial dims. Assumed.
    fewest_channels_last: int = 8


class ReductionCosts(NamedTuple):
    #: The rows that stream past a strip of totals at once. Tuned.
    rows_at_once: int = 8
    #: The rows of a matrix that share each load of a vector. Tuned.
    rows_together: int = 4
    #: Up to so many groups of either kind, a plain loop is as fast. Tuned.
    few_groups: int = 4
    #: How many neighbouring windows may be summed at once. Tuned.
    windows_together: tuple[int, ...] = (8, 7, 6, 5, 4)
    #: Their shared loads make up for a vector loop that costs so many times the best one. Tuned.
    sharing_gain: float = 1.5
    #: A window on its own, and the start of a group of them, in windows of a group. Counted.
    lone_window: int = 3
    #: A scan's steps at a time while so many are left, on elements and on vectors. Tuned.
    scalar_scan_steps: tuple[int, ...] = (16, 4, 1)
    vector_scan_steps: tuple[int, ...] = (4, 1)


class KernelCosts(NamedTuple):
    """A strategy costs its cycles for each vector of multiply-adds that the IR states."""

    #: On a matrix kernel. Timed.
    gemm: float = 0.5
    #: Cycles to compute and store one vector of a panel, which all rows then share. Counted.
    filling: float = 2
    #: On bytes that are summed a group at a time. Counted.
    scaled: float = 0.25
    #: As dot products, where those suit. Counted.
    dots: float = 0.6
    #: In plain loops, where each waits for a load, or also for what computes the RHS. Counted.
    loops_from_memory: float = 1
    loops_computed: float = 2
    #: An unusual width of register tile has to win by this factor, as the model is rough. Tuned.
    width_margin: float = 1.03
    #: Shorter runs of K spend more time on pointers than a copy into a panel would take. Tuned.
    shortest_run: int = 8
    #: From this K on, it matters little how a tile's sums are stored. Tuned.
    short_sum: int = 64
    #: Sums that take more rounds along K are held in scratch memory. Tuned.
    few_rounds: int = 8
    #: What a dynamic M and N are taken to be. Assumed.
    typical_rows: int = 64
    typical_columns: int = 4096


class WinogradCosts(NamedTuple):
    #: Cycles to transform one vector of a tile, on the way in and on the way out. Counted.
    transform_in: float = 3.5
    transform_out: float = 4
    #: It has to win by this factor, since it rounds more. Tuned.
    margin: float = 1.15
    #: The filters stream past once for each block, which has at least so many tiles. Tuned.
    fewest_tiles: int = 24
    #: What a dynamic spatial extent is taken to be. Assumed.
    typical_extent: int = 56


class BlockCosts(NamedTuple):
    """The limits of cache blocks, in elements. Tuned, on Zen 3."""

    #: Where the RHS stays in L2.
    rows_in_l1: int = 96
    #: A strip has tiles of rows until they meet so much of the RHS in all, or are so many.
    elements_per_strip: int = 8192
    tiles_per_strip: int = 8
    #: Where a panel of the RHS stays in L2.
    rows_per_panel: int = 1024
    panel_depth: int = 512
    #: A cache line that two threads write takes as long as reading so many elements.
    shared_line: int = 256
    #: A panel that few rows use stays small: so many elements for each row, and for some more.
    panel_per_row: int = 2048
    extra_rows: int = 12
    #: Where the RHS streams past once, as it lies or through a panel.
    rows_per_stream: int = 256
    streamed_columns: int = 64
    widening_for_streams: int = 24
    streamed_panel_depth: int = 768
    columns_per_panel: int = 256
    #: Up to so many rows, a packed RHS is unpacked one tile at a time.
    few_rows: int = 64
    #: An epilogue that transposes takes whole vectors of rows, and columns that stay cached.
    transposed_rows: int = 48
    transposed_columns: int = 256
    #: Dot products transpose their narrow factor again for each so many rows of the large one.
    rows_per_dots: int = 512
    #: How many times its L2 a core's scratch memory may be.
    scratch_over_l2: int = 4


class TaskCosts(NamedTuple):
    #: Each thread after the first brings so many, so that a slow one holds up less. Tuned.
    per_thread: int = 4
    #: The longest, well under a millisecond. A call is cancelled between tasks. Assumed.
    longest: int = 1 << 20
    #: Outer loops are merged until threads have so many steps to share. Tuned.
    enough_steps: int = 16
    #: A product with fewer register tiles than that is also cut along K, if K is so long. Assumed.
    shortest_cut_sum: int = 1024
    #: With pieces so long, adding them up is about 2% of the work. Counted.
    shortest_piece: int = 256
    #: Threads may be idle for one part in so many before a second extent is cut. Assumed.
    idle_one_in: int = 8


class AttentionCosts(NamedTuple):
    """How a softmax between two products goes through its keys. Assumed."""

    #: Keys are skipped only where there may be more than this.
    fewest_to_skip: int = 64
    #: A block of keys holds at most so many, and its scores fill at most one in so many of L2.
    most_keys: int = 512
    one_in_l2: int = 4
    #: A task that has only some of the keys has at least so many, and so many for each of its rows.
    fewest_keys_in_a_task: int = 128
    fewest_keys_per_row: int = 8
    #: Skipped keys are looked over once in a task, which takes another run of rows for so many.
    keys_per_run: int = 2048
    #: Without a window, that costs little beside the keys that are seen, and so many runs will do.
    most_causal_runs: int = 4


class ConversionCosts(NamedTuple):
    """Below these extents of a contraction, a lower precision costs more than it saves. Tuned."""

    fewest_columns: int = 32
    shortest_sum: int = 32
    #: Of a convolution that is quantized, and of one that is rounded to bf16.
    fewest_channels: int = 16
    fewest_rounded_channels: int = 3


class Costs(NamedTuple):
    core: CoreCosts = CoreCosts()
    scalars: ScalarCosts = ScalarCosts()
    memory: MemoryCosts = MemoryCosts()
    access: AccessCosts = AccessCosts()
    loops: LoopCosts = LoopCosts()
    reductions: ReductionCosts = ReductionCosts()
    kernels: KernelCosts = KernelCosts()
    winograd: WinogradCosts = WinogradCosts()
    blocks: BlockCosts = BlockCosts()
    tasks: TaskCosts = TaskCosts()
    conversions: ConversionCosts = ConversionCosts()
    attention: AttentionCosts = AttentionCosts()


USUAL_COSTS = Costs()
