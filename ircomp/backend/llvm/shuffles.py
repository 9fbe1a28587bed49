"""Putting loaded pieces together as vectors."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.backend.llvm.code import Code, Operand
from ircomp.plan.shuffles import Runs


def picked(code: Code, runs: Runs, loaded: Sequence[Operand]) -> Operand:
    """Each lane's element, out of the run that holds it."""
    lanes = len(runs.places)
    result = None
    for start, run in zip(runs.starts, loaded):
        holds = [0 <= place - start < runs.width for place in runs.places]
        own = [place - start if held else 0 for place, held in zip(runs.places, holds)]
        part = code.shuffle(run, None, own)
        merged = [lane + lanes if held else lane for lane, held in enumerate(holds)]
        result = code.shuffle(result, part, merged) if result else part
    assert result
    return result


def joined(code: Code, parts: Sequence[Operand]) -> Operand:
    """A power of two of equal vectors, end to end."""
    while len(parts) > 1:
        order = range(2 * parts[0].lanes)
        parts = [code.shuffle(a, b, order) for a, b in zip(parts[::2], parts[1::2])]
    return parts[0]


def interleaved(code: Code, parts: Sequence[Operand]) -> Operand:
    """The first lane of each part, then the second of each, and so on."""
    count = len(parts)
    lanes = parts[0].lanes
    spare = [parts[0]._replace(ref="poison")] * ((1 << (count - 1).bit_length()) - count)
    order = [part * lanes + lane for lane in range(lanes) for part in range(count)]
    return code.shuffle(joined(code, [*parts, *spare]), None, order)


def transposed(code: Code, rows: Sequence[Operand]) -> Operand:
    """The columns of short rows, end to end. Rows are joined first, so that each shuffle after that
    stays within blocks of a row's width, which is the cheapest kind."""
    width = rows[0].lanes
    lanes = len(rows)
    vectors = [joined(code, rows[first::width]) for first in range(width)]
    half = width // 2
    lows = [n // width * width + n % width // 2 + n % 2 * lanes for n in range(lanes)]
    for _ in range(width.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:])
        vectors = [code.shuffle(a, b, [n + up for n in lows]) for a, b in pairs for up in (0, half)]
    return joined(code, vectors)
