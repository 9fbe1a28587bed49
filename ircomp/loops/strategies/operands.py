"""Whether the matrix kernel can read a contraction's factors where they lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ircomp.analysis.bodies import EXTENSIONS
from ircomp.ir import SCALAR_TYPES, Leaf, ScalarType, Size, index
from ircomp.loops import nodes
from ircomp.loops.nodes import Apply, Const, Guarded, Load, Node, Variable
from ircomp.plan.kernels import GROWTH_TILE, WIDENED
from ircomp.plan.vectors import flattened
from ircomp.records import record
from ircomp.targets.costs import USUAL_COSTS
from ircomp.targets.instructions import Instruction


@record()
class Rows:
    """An LHS in memory. ``load`` is the start of a run along K, of which there is one for
    each value of ``segments``. Where its guard fails, the run is all ``fill``."""

    load: Load
    segments: tuple[Leaf, ...]
    run: Size
    fill: Node


def rows_in_memory(node: Node, summed: Sequence[Leaf], instruction: Instruction) -> Rows | None:
    bounds: nodes.Bounds = ()
    fill: Node = nodes.number(node.type, 0)
    if isinstance(node, Guarded) and isinstance(node.outside, Const | Variable):
        bounds, fill, node = node.bounds, node.outside, node.inside
    if not isinstance(node, Load) or node.type is not instruction.operand or node.buffer.bits:
        return None
    guard = tuple(dict.fromkeys((*bounds, *node.guard)))
    shortest = USUAL_COSTS.kernels.shortest_run
    for split in range(max(len(summed), 1)):
        inner = summed[split:]
        run = flattened(inner)
        too_short = split and isinstance(run.high, int) and run.high < shortest
        if too_short or run.high % instruction.k != 0:
            return None
        fixed = index.leaves(*guard) | nodes.through_data(node.offset)
        stride = index.stride_of(index.substitute(node.offset, run.aliases), run.leaf)
        if fixed.isdisjoint(inner) and (stride == 1 or not inner):
            start = index.substitute(node.offset, dict.fromkeys(inner, 0))
            return Rows(
                Load(node.type, node.buffer, start, guard), tuple(summed[:split]), run.high, fill
            )
    return None


@record()
class PackedTiles:
    """An RHS that is stored as the kernel reads it. ``load`` is where ``tile`` starts. If K lies
    in several pieces, ``outer`` counts them, and each is ``run`` deep."""

    load: Load
    tile: Leaf
    outer: Sequence[Leaf]
    run: Size
    extension: str = ""


def _tile_start(
    load: Load, column: Leaf, tile: Leaf, summed: Sequence[Leaf], width: int, k: int
) -> Size | None:
    depth = flattened(summed)
    step, lane, within = Leaf("step", depth.high // k), Leaf("lane", width), Leaf("within", k)
    split = {column: tile.expr * width + lane.expr, depth.leaf: step.expr * k + within.expr}
    offset = index.substitute(index.substitute(load.offset, depth.aliases), split)
    start = index.substitute(offset, {step: 0, lane: 0, within: 0})
    packed = start + (step.expr * width + lane.expr) * k + within.expr
    unit = {leaf: 0 for leaf in (step, within) if leaf.extent == 1}
    is_inside = index.at_most(packed + 1, load.buffer.size)
    return start if is_inside and index.substitute(offset - packed, unit) == 0 else None


def packed_tiles(
    load: Load, column: Leaf, summed: Sequence[Leaf], width: int, k: int
) -> PackedTiles | None:
    """``k`` neighbours along K are to lie together."""
    if load.guard or not nodes.through_data(load.offset).isdisjoint((column, *summed)):
        return None
    tile = Leaf("tile", index.ceildiv(column.count, width))
    grows = len(summed) > 1 and summed[-1].count == GROWTH_TILE
    for outer in (summed[:0], summed[:-1]) if grows else (summed[:0],):
        inner = summed[len(outer) :]
        if (start := _tile_start(load, column, tile, inner, width, k)) is not None:
            run = index.product(leaf.count for leaf in inner)
            return PackedTiles(Load(load.type, load.buffer, start), tile, outer, run)
    return None


def tiles_in_memory(
    node: Node, column: Leaf, summed: Sequence[Leaf], width: int, instruction: Instruction
) -> PackedTiles | None:
    extension = ""
    if isinstance(node, Apply) and node.kind.op in EXTENSIONS and node.operands[0].type in WIDENED:
        extension, node = node.kind.op, node.operands[0]
    if not isinstance(node, Load) or node.buffer.bits:
        return None
    found = packed_tiles(node, column, summed, width, instruction.k)
    # One call of the kernel goes from tile to tile by a fixed step.
    if not found or index.stride_of(found.load.offset, found.tile) is None:
        return None
    return replace(found, extension=extension)


def lies_in_rows(node: Node, column: Leaf, summed: Sequence[Leaf]) -> bool:
    """Whether an RHS is made from plain rows, which are best read from end to end."""
    offsets = (load.offset for load in nodes.walk(node) if isinstance(load, Load))
    along_k = (offset for offset in offsets if not index.leaves(offset).isdisjoint(summed[-1:]))
    return any(index.stride_of(offset, column) == 1 for offset in along_k)


def word_type(instruction: Instruction) -> ScalarType:
    """Holds the elements along K that the instruction takes from one column."""
    operand = instruction.operand
    return operand if instruction.k == 1 else SCALAR_TYPES[f"i{operand.bits * instruction.k}"]


def joined(elements: Sequence[Node], word: ScalarType) -> Node:
    """Neighbours along K in one word, the first in the low bits."""
    if len(elements) == 1:
        return elements[0]
    bits, parts = elements[0].type.bits, []
    for position, element in enumerate(elements):
        if element.type.kind == "float":
            element = nodes.apply("arith.bitcast", element, to=SCALAR_TYPES[f"i{bits}"])
        wide = nodes.apply("arith.extui", element, to=word)
        parts.append(nodes.apply("arith.shli", wide, nodes.number(word, position * bits)))
    while len(parts) > 1:
        parts.append(nodes.apply("arith.ori", parts.pop(0), parts.pop(0)))
    return parts[0]
