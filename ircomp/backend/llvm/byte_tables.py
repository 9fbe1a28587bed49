"""Looking up a table of 256 bytes for all the lanes of a vector, sixteen entries at a time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import xor

from ircomp.backend.llvm.lanes import Lanes
from ircomp.backend.llvm.lookups import shuffled_bytes

_ROW, _HALF = 16, 128


def looked_up(table: Sequence[int], places: Lanes) -> Lanes:
    """``table[place]`` for each unsigned byte."""
    code, lanes = places.code, places.operand.lanes
    if lanes % _ROW:
        given = code.splat(places.operand, _ROW) if lanes == 1 else places.operand
        repeated = code.shuffle(given, None, [n % lanes for n in range(lanes + -lanes % _ROW)])
        return Lanes(code, code.lanes(looked_up(table, Lanes(code, repeated)).operand, 0, lanes))
    parts = []
    for start in range(0, len(table), _ROW):
        row = table[start : start + _ROW]
        if code.target.arch != "x86_64":  # The shuffle gives zero for any place beyond the row.
            at = places - start
        elif start % _HALF == 0:
            # x86's does so only for a negative one. So a lane meets the rows of its half up to its
            # own, and each row holds its difference from the one before.
            at = places ^ start
        else:
            at = at.intrinsic("ssub.sat", _ROW)
            row = list(map(xor, row, table[start - _ROW : start]))
        parts.append(Lanes(code, shuffled_bytes(code, row, at.operand)))
    return reduce(xor, parts)
