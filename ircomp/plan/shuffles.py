"""Loads whose lanes are not contiguous, but which a few plain loads and shuffles can serve."""

from __future__ import annotations

from typing import NamedTuple

from ircomp.analysis.access import as_int
from ircomp.ir import Leaf, Size, index
from ircomp.targets.costs import USUAL_COSTS

#: So many steps of a loop inside the vector loop are read at once for each lane, and transposed.
TRANSPOSED_STEPS = 4


class Runs(NamedTuple):
    """Runs of ``width`` elements that hold what all lanes read. Their ``starts`` and the lanes'
    ``places`` count from the first lane's element. No run reaches beyond the outermost lanes."""

    width: int
    starts: list[int]
    places: list[int]


def runs_of(offset: Size, lane: Leaf) -> Runs | None:
    """As for a short stride, a reversal, or an element that neighbouring lanes share."""
    lanes = as_int(lane.extent)
    stride = index.stride_of(offset, lane)
    places = [0]
    first = index.substitute(offset, {lane: 0}) if stride is None else 0
    for n in range(1, lanes):
        place = index.substitute(offset, {lane: n}) - first if stride is None else stride * n
        if not isinstance(place, int):
            return None
        places.append(place)
    end = max(places) + 1
    width = min(lanes, 1 << (end - min(places)).bit_length() - 1)
    starts: list[int] = []
    for place in sorted(places):
        if not starts or place >= starts[-1] + width:
            starts.append(min(place, end - width))
    is_few = len(starts) <= min(USUAL_COSTS.access.most_runs, lanes // 2)
    return Runs(width, starts, places) if is_few and width > 1 else None
