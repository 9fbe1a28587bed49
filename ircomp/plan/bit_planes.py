"""How a constant of 5 or 6 bits is stored, so that shifts and masks decode whole vectors of it.

The low four bits of its elements lie as those of a 4-bit constant do, in lines of 64 bytes. After
every few lines comes one with their high bits: each of its nibbles serves the nibbles at the same
place in those lines. Together these lines are a *chunk*.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ircomp.ir import Array, Size

SPLIT_WIDTHS = (5, 6)
#: The bits of the low plane, and the nibbles of a line.
NIBBLE, LINE = 4, 128


class Places(NamedTuple):
    """Which nibbles hold an element, and at which bit of the second its high bits start."""

    low: Size
    high: Size
    shift: Size


def low_bits(bits: int) -> int:
    """What an element takes in the plane that neighbours share words of."""
    return NIBBLE if bits in SPLIT_WIDTHS else bits


def chunk_size(bits: int) -> int:
    """The fewest elements that fill bytes of their own."""
    return LINE * NIBBLE // (bits - NIBBLE) if bits in SPLIT_WIDTHS else max(1, 8 // bits)


def places(offset: Size, bits: int) -> Places:
    size = chunk_size(bits)
    chunk = offset // size
    high = chunk * (size + LINE) + size + offset % LINE
    return Places(offset + chunk * LINE, high, offset // LINE % (size // LINE) * (bits - NIBBLE))


def as_nibbles(runs: Array, bits: int) -> Array:
    """Rows of elements as rows of what their nibbles hold, with a last chunk filled up."""
    size = chunk_size(bits)
    extra = bits - NIBBLE
    if short := -runs.shape[1] % size:
        runs = np.pad(runs, [(0, 0), (0, short)])
    lines = runs.reshape(-1, size // LINE, LINE)
    high = (lines >> NIBBLE) & np.uint8(2**extra - 1)
    high *= np.uint8(1) << np.arange(0, NIBBLE, extra, dtype=np.uint8)[:, None]
    joined = np.bitwise_or.reduce(high, axis=1, keepdims=True)
    return np.concatenate([lines, joined], axis=1).reshape(len(runs), -1)
