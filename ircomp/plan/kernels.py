"""Each contraction's instruction and register tile.

They follow from the encoding alone, so that a producer in another dispatch arrives at the same
layout. The rest of a kernel's plan depends on where its factors lie: see ``loops/strategies``.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from ircomp.analysis.access import volume
from ircomp.analysis.bodies import as_contraction
from ircomp.analysis.quantized import scaled_factors
from ircomp.analysis.ranges import Range, Ranges
from ircomp.analysis.reuse import is_repeatable, largest_input, widens
from ircomp.analysis.views import stack_of, tail_of
from ircomp.ir import (
    F16,
    F32,
    I8,
    I32,
    AffineMap,
    Array,
    Encoding,
    LoopRoles,
    Op,
    ScalarType,
    Value,
)
from ircomp.ops.encoding import UnsetEncoding
from ircomp.ops.movement import Movement
from ircomp.ops.scalar import data_of
from ircomp.ops.structured import generic_of, loop_extents
from ircomp.ops.tensor import Empty
from ircomp.plan.bit_planes import LINE, NIBBLE, SPLIT_WIDTHS, low_bits
from ircomp.records import record
from ircomp.targets import Target
from ircomp.targets.costs import USUAL_COSTS
from ircomp.targets.instructions import LARGEST_PAIR, SMALL, Instruction, select_instruction

#: An M or N up to this is too narrow to fill vectors, or to keep the multipliers busy.
NARROW = 4

#: A factor that grows along K does so by tiles this deep, each of which the kernel reads in a call.
GROWTH_TILE = 64

#: The kernel widens an RHS of these types as it loads it. For bf16 that takes too long.
WIDENED = (I8, F16)


def _stored_type(value: Value) -> ScalarType:
    """The element type in memory, before any widening on the way to the contraction."""
    while (op := value.owner) and is_repeatable(op) and not isinstance(op.kind, Empty):
        source = op.operands[0] if isinstance(op.kind, Movement) else largest_input(op)
        if source is None or not (widens(op) or source.element is value.element):
            break
        value = source
    return value.element


def _has_small_pairs(value: Value, map: AffineMap, loop: int) -> bool:
    """Whether a constant keeps to ``LARGEST_PAIR`` along a loop."""
    stack = stack_of(value) if map.positions[:1] != (loop,) else None
    data = data_of(stack[0] if stack else value)
    if data is None or loop not in map.positions or not map.is_projection:
        return False
    axis = map.positions.index(loop)

    def keeps_to_it(part: Array) -> bool:
        runs = np.moveaxis(part, axis, 0)
        sums = np.add(runs[: len(runs) - 1 : 2], runs[1::2], dtype=np.int16)
        return bool(np.abs(sums).max(initial=0) <= LARGEST_PAIR)

    return data.everywhere(("small pairs", axis), keeps_to_it, [axis])


def encoding_of(op: Op, operand: int, ranges: Ranges) -> Encoding:
    """All that the layouts of a contraction's operands may depend on."""
    contraction = as_contraction(op)
    assert contraction
    types, small = list(contraction.types), []
    maps, signs = generic_of(op).maps, contraction.unsigned
    for n, (value, unsigned) in enumerate(zip(op.operands, signs)):
        if value.element.kind == "float" and _stored_type(value).kind == "int":
            types[n] = _stored_type(value)
        least = 0 if unsigned else -SMALL
        is_small = value.element is I8 and ranges.of(value).within(Range(least, SMALL))
        if value.element is I8 and not is_small and not unsigned:
            is_small = _has_small_pairs(value, maps[n], contraction.roles.k[-1])
        small.append(is_small)
    sizes = tuple(n if isinstance(n, int) else None for n in loop_extents(op))
    encoding = Encoding(operand, tuple(types), maps, None, sizes, None, signs, tuple(small))
    if factors := scaled_factors(op):
        stored = (I8, factors[1].levels.element, types[2])
        signs = False, factors[1].is_read_unsigned
        return replace(encoding, element_types=stored, unsigned=signs, scaled=True)
    for number, value in enumerate(op.operands[:2]):  # State has its encoding already.
        given = _encoding_of_state(value)
        if given and replace(encoding, operand=number, growing=given.growing) == given:
            return replace(encoding, growing=given.growing)
    return encoding


def serves_any_rows(encoding: Encoding, weights: Value) -> bool:
    """Whether a constant factor is packed as for many rows, so that all functions share one copy.

    A single row then waits for memory as long as with its own, wider tile. Where the kernel widens
    the weights it does not: with bf16 on AVX2 it took 1.5 times as long.
    """
    is_direct = encoding.element_types in ((F32, F32, F32), (I8, I8, I32))
    size = volume(weights.shape) * weights.element.bytes
    return is_direct and size >= USUAL_COSTS.memory.streamed_bytes


def _encoding_of_state(value: Value) -> Encoding | None:
    op = (tail[0] if (tail := tail_of(value)) else value).owner
    return op.operands[0].tensor.encoding if op and isinstance(op.kind, UnsetEncoding) else None


def _extent(encoding: Encoding, loops: Sequence[int]) -> int | None:
    sizes = [encoding.iteration_sizes[loop] if encoding.iteration_sizes else None for loop in loops]
    return None if None in sizes else math.prod(size for size in sizes if size is not None)


def register_vectors(
    instruction: Instruction, rows: int | None, columns: int | None, target: Target
) -> int:
    """The width of the register tile that takes the fewest cycles for these extents."""
    core, kernels = target.costs.core, target.costs.kernels
    lanes = instruction.lanes(target)
    # In vectors: the width that large matrices get, and the widest that is worth trying.
    has_many_registers = target.registers >= 32
    has_few_rows = bool(rows and rows <= NARROW)
    usual = 4 if has_many_registers else 2
    widest = 4 if has_many_registers or has_few_rows else 3

    def cycles(vectors: int) -> tuple[float, int]:
        height = min(instruction.rows(vectors, target), rows or kernels.typical_rows)
        interleaving = height // instruction.m if instruction.m > 1 else 0
        multiplying = (height * vectors + interleaving) / core.multiplies
        loading = (height + vectors) / core.loads
        per_step = max(multiplying, loading, core.latency)
        width = vectors * lanes
        across = math.ceil(columns / width) if columns else kernels.typical_columns / width
        down = math.ceil(rows / height) if rows and rows <= 2 * NARROW else 1 / height
        margin = 1 if vectors == usual else kernels.width_margin
        return round(per_step * across * down * margin, 6), -vectors

    return min(range(1, widest + 1), key=cycles)


def _word_depth(bits: int, extent: int | None) -> int:
    """Weights narrower than a byte fill one 32-bit word per column, so that a shift unpacks them,
    unless that pads a short group by more than an eighth."""
    depth = 32 // low_bits(bits) if low_bits(bits) in (2, 4) else 1
    while extent and 8 * (-extent % depth) > extent:
        depth //= 2
    return depth


@record()
class Tiles:
    """``sizes`` has a tile for some of a contraction's loops, or is None to leave its layouts."""

    sizes: Mapping[int, int] | None
    instruction: Instruction | None = None
    vectors: int = 0
    #: The operand that is read a vector at a time. The kernel's columns are that operand's loops.
    rhs: int = 1
    why_untiled: str = ""


@lru_cache(maxsize=1024)
def choose_tiles(encoding: Encoding, target: Target) -> Tiles:
    """One factor is tiled to the register tile's width. The other is read one number at a time,
    and the kernel reads its rows where they lie, so its tile is one row high."""
    roles, types = LoopRoles.of(encoding.maps), encoding.element_types
    windows = [map.has_windows for map in encoding.maps[:2]]
    m, n = _extent(encoding, roles.m), _extent(encoding, roles.n)
    is_narrow = n is not None and n <= NARROW and (m is None or m > n)
    lhs, rhs = (1, 0) if windows[1] or (is_narrow and not windows[0]) else (0, 1)
    rows, columns = (roles.m, roles.n) if rhs else (roles.n, roles.m)
    why = "no dim of its result is both wider than one element and free of windows"
    if not columns or len(types) != 3 or not roles.k or all(windows):
        return Tiles({} if any(windows) else None, why_untiled=why)
    signs, small = encoding.unsigned, encoding.small[rhs] or types[rhs].bits < 8
    ordered = [types[lhs], types[rhs], types[2]]
    scaled = None
    if encoding.scaled and rhs == 1:
        scaled = select_instruction(target, [*types[:2], I32], signs, small, scaled=True)
    instruction = scaled or select_instruction(target, ordered, (signs[lhs], signs[rhs]), small)
    if instruction is None:
        product = "{} x {} -> {}".format(*types)
        return Tiles(None, why_untiled=f"{target.name} has no matrix instruction for {product}")
    height, width, depth = (_extent(encoding, loops) for loops in (rows, columns[-1:], roles.k))
    if width is not None and width <= 1:
        return Tiles(None, why_untiled=why)
    tuned = target.choice(width, depth).vectors
    tiled_rows = None if encoding.any_rows else height
    vectors = tuned or register_vectors(instruction, tiled_rows, width, target)
    if scaled and types[rhs].bits in SPLIT_WIDTHS:  # Each step along K reads whole lines.
        per_line = LINE * NIBBLE // 8 // target.vector_bytes
        vectors = max(1, vectors // per_line) * per_line
    sizes = {**dict.fromkeys(rows[-1:], 1), columns[-1]: vectors * instruction.lanes(target)}
    in_words = _word_depth(types[rhs].bits, _extent(encoding, roles.k[-1:]))
    sizes[roles.k[-1]] = max(instruction.k, in_words)
    if encoding.growing == roles.k[-1]:
        sizes[roles.k[-1]] = GROWTH_TILE
    if any(windows):
        sizes = {loop: size for loop, size in sizes.items() if size > 1}
    return Tiles(sizes, instruction, vectors, rhs)
