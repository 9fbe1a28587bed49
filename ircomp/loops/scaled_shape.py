"""Which scaled kernel is meant, and how it brings stored levels into its instruction's range."""

from __future__ import annotations

from typing import NamedTuple

from ircomp.ir import I8, ScalarType
from ircomp.loops.nodes import TileShape
from ircomp.plan.bit_planes import low_bits
from ircomp.records import record
from ircomp.targets.instructions import LARGEST_PAIR, Instruction


class Decoding(NamedTuple):
    """The instruction is given each level's value plus ``bias``."""

    bias: int = 0
    #: Levels of the wrong sign have these bits flipped, and uneven ones are looked up.
    flipped: int = 0
    table: tuple[int, ...] = ()
    #: If not 0, so many steps of the instruction's ``in_halves`` fit into 16 bits.
    short_steps: int = 0
    #: Whether the weights stay signed and get the signs of the activations, whose magnitudes are
    #: then the unsigned operand. No two such products saturate.
    moves_signs: bool = False


def decoding_for(
    instruction: Instruction, bits: int, unsigned: bool, table: tuple[int, ...], reach: int
) -> Decoding | None:
    """None if the instruction could saturate. ``reach`` bounds the other factor's magnitude."""
    half, wants_unsigned = 1 << bits - 1, instruction.unsigned[1]
    if table:
        bias = -min(table) if wants_unsigned else 0
        found = Decoding(bias, table=tuple(x + bias for x in table))
        largest = max(table) + bias
    elif bits < 8:
        found = Decoding() if unsigned else Decoding(half, half)
        largest = 2 * half - 1
    elif instruction.operand is I8 and unsigned != wants_unsigned:
        found = Decoding(half if wants_unsigned else -half, half)
        largest = 2 * half - 1
    else:
        found = Decoding()
        largest = 2 * half - 1
    if not instruction.saturates:
        return found
    if largest <= LARGEST_PAIR:
        if_clamped = (2**15 - 1) // max(2 * reach * largest, 1)
        return found._replace(short_steps=max(LARGEST_PAIR // max(largest, 1), if_clamped))
    return Decoding(table=table, moves_signs=True) if table and min(table) > -128 else None


@record()
class ScaledShape(TileShape):
    #: So many products are summed in integers, and then added to floats with two scales.
    group: int = 0
    #: Whether each group of a row also has an offset, and whether each column has a factor for it.
    offsets: bool = False
    zero_points: bool = False
    decoding: Decoding = Decoding()
    #: The type of the columns' scales, if they are read where they lie. Else each of the call's
    #: tiles has a panel of f32.
    stored_scales: ScalarType | None = None

    @property
    def phases(self) -> int:
        """The steps that share a word of narrow weights. Each takes every so-manyth element."""
        bits = low_bits(self.stored.bits)
        return self.instruction.operand.bits // bits if bits < 8 else 1
