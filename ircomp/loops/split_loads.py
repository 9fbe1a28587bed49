"""Reading an element of 5 or 6 bits from the two nibbles that hold it."""

from __future__ import annotations

from ircomp.ir import I32, INDEX, SCALAR_TYPES, index
from ircomp.loops.nodes import Buffer, Load, Node, Position, apply, number
from ircomp.plan.bit_planes import NIBBLE, chunk_size, places


def from_planes(load: Load) -> Node:
    bits, nibble = load.type.bits, SCALAR_TYPES[f"i{NIBBLE}"]
    size = index.round_up(load.buffer.size, chunk_size(bits)) * bits // NIBBLE
    nibbles = Buffer(nibble, size, load.buffer.value, bits=NIBBLE)
    at = places(load.offset, bits)
    low, high = (
        apply("arith.extui", Load(nibble, nibbles, offset, load.guard), to=I32)
        for offset in (at.low, at.high)
    )
    shift = apply("arith.index_cast", Position(INDEX, NIBBLE - at.shift), to=I32)
    high = apply("arith.andi", apply("arith.shli", high, shift), number(I32, -1 << NIBBLE))
    return apply("arith.trunci", apply("arith.ori", low, high), to=load.type)
