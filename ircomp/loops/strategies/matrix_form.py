"""Recognising a data-tiled contraction, and choosing its instruction."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ircomp.analysis import access
from ircomp.analysis.bodies import as_contraction
from ircomp.analysis.ranges import Range, Ranges
from ircomp.backend.emit.unit import Unit
from ircomp.ir import I8, Leaf, Size, Value, index
from ircomp.loops import nodes
from ircomp.loops.elements import Elements
from ircomp.loops.nodes import Load, Node
from ircomp.loops.reduction import converted
from ircomp.ops.movement import Unpack
from ircomp.ops.structured import generic_of
from ircomp.plan.schedule import Stage
from ircomp.targets.instructions import SMALL, Instruction, select_instruction

_WIDEST_TILE = 6


@dataclass(frozen=True, slots=True)
class MatrixForm:
    """A contraction as the kernel sees it. ``right`` is the factor that varies along ``column``."""

    instruction: Instruction
    vectors: int
    column: Leaf
    summed: tuple[Leaf, ...]
    left: Node
    #: The right factor, with some of the summed variables replaced.
    right: Callable[[dict[Leaf, Size]], Node]
    initial: Node
    #: Whether the left bytes have 128 added or taken away, to have the sign that is wanted.
    shifted: bool
    divisor: Node | None


def is_small(factor: Value) -> bool:
    return factor.element.kind == "int" and Ranges().of(factor).within(Range(-SMALL, SMALL))


def matrix_form(stage: Stage, elements: Elements, unit: Unit) -> MatrixForm | None:
    """None unless the stage is a data-tiled contraction."""
    op, unpack, contraction = stage.op, stage.unpack, as_contraction(stage.op)
    if not contraction or not unpack or not isinstance(unpack.kind, Unpack):
        return None
    tiles = [
        (size, axis)
        for axis, size in unpack.kind.tiles(unpack.operands).items()
        if isinstance(size, int)
    ]
    width, axis = max(tiles, default=(0, -1))
    if axis not in stage.free:
        return None
    column, maps = stage.free[axis], generic_of(op).maps
    point = access.loops_at(op, op.result, stage.element(op.result).at)
    sides = sorted((0, 1), key=lambda side: column in index.leaves(*maps[side](point)))
    summed = access.leaves_of([point[loop] for loop in contraction.roles.k])
    types = [*(contraction.types[side] for side in sides), contraction.types[2]]
    unsigned = [contraction.unsigned[side] for side in sides]
    small = bool(summed) and summed[-1].extent in (4, 8, 16) and is_small(op.operands[sides[1]])
    instruction = select_instruction(unit.target, types, unsigned, small)
    if (
        instruction
        and instruction.k > 1
        and (not summed or (summed[-1].count) % instruction.k != 0)
    ):
        instruction = (
            select_instruction(unit.target, [types[2]] * 3) if types[2].bits >= 32 else None
        )
    if not instruction or column in index.leaves(*maps[sides[0]](point)):
        return None
    vectors, rest = divmod(width, instruction.lanes(unit.target))
    if rest or not 1 <= vectors * instruction.m <= _WIDEST_TILE + 2:
        vectors = 1 if rest else max(1, 2 // instruction.m)
    vectors = 1 if unit.few_columns else vectors
    operand = instruction.operand

    def factor(position: int, replaced: dict[Leaf, Size]) -> Node:
        side = sides[position]
        at = tuple(index.substitute(size, replaced) for size in maps[side](point))
        return converted(elements.at(op.operands[side], at), operand, unsigned[position])

    left = factor(0, {})
    shifted = (
        operand is I8
        and unsigned[0] != instruction.unsigned[0]
        and not (unsigned[0] and types[0].bits < 8)
    )
    if shifted:
        left = nodes.apply("arith.xori", left, nodes.number(I8, -128))
    divisor = None
    if isinstance(left, nodes.Apply) and left.kind.op == "arith.divf":
        # A softmax's division is done once for each sum, so that its numerators are read in place.
        top, bottom = left.operands
        if (
            isinstance(top, Load)
            and not top.buffer.value
            and nodes.dependencies(bottom).isdisjoint(summed)
        ):
            counts = [leaf.count - 1 for leaf in summed]
            left, divisor = top, nodes.guarded(counts, bottom, nodes.number(operand, 1))
    initial, right = elements.at(op.operands[2], maps[2](point)), partial(factor, 1)
    return MatrixForm(
        instruction, vectors, column, tuple(summed), left, right, initial, shifted, divisor
    )
