"""The numbers of the cost model, by which the planner ranks its choices.

Each says where it comes from:

- *timed*: ``bench/costs.py`` prints it beside a measurement on the machine at hand;
- *counted*: read off the code that ircomp generates;
- *tuned*: a threshold that was set by the run times of whole programs;
- *assumed*: a round figure for common cores, or for common programs.

Unless another unit is named, a cost is in vector instructions. What is decided before the target
is known reads ``USUAL_COSTS``.
"""

from __future__ import annotations

from typing import NamedTuple


class ScalarCosts(NamedTuple):
    """Ops in a body, on one vector. Plain arithmetic costs 1."""

    #: A division, a remainder or a square root. Timed.
    division: int = 6
    #: A function that is a polynomial, such as ``exp``. Timed.
    polynomial: int = 16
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


class AccessCosts(NamedTuple):
    """Loads and stores of one vector. A contiguous one costs 1, and a gather 1 for each lane."""

    #: A load that all lanes share. Counted.
    broadcast: float = 0.25
    #: A load that takes narrow elements out of words. Counted.
    from_words: float = 2
    #: Loading one run of neighbours and shuffling it into place. Timed.
    run: float = 2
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
    #: A loop goes inside the vector loop if that wins by this factor. Tuned.
    inner_margin: float = 1.2
    #: It then runs so many steps at a time. Tuned.
    inner_steps: int = 64
    #: A stage is vectorized along a loop that it shares if that wins by this factor. Tuned.
    shared_loop_margin: float = 2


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


class TaskCosts(NamedTuple):
    #: Outer loops are merged until threads have so many steps to share. Tuned.
    enough_steps: int = 16


class ConversionCosts(NamedTuple):
    """Below these extents of a contraction, a lower precision costs more than it saves. Tuned."""

    fewest_columns: int = 32
    shortest_sum: int = 32
    #: Of a convolution that is quantized, and of one that is rounded to bf16.
    fewest_channels: int = 16
    fewest_rounded_channels: int = 3


class Costs(NamedTuple):
    scalars: ScalarCosts = ScalarCosts()
    memory: MemoryCosts = MemoryCosts()
    access: AccessCosts = AccessCosts()
    loops: LoopCosts = LoopCosts()
    reductions: ReductionCosts = ReductionCosts()
    tasks: TaskCosts = TaskCosts()
    conversions: ConversionCosts = ConversionCosts()


USUAL_COSTS = Costs()
