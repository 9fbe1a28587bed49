"""The reverse of cutting an image into windows: each output sums the terms that fall on it.

There is a term for each *place* of a window and each of its *taps*. An output visits only those
that can fall on it, so the work is in proportion to the terms.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple, TypeAlias

from ircomp.ir import Size, index
from ircomp.lib.formula import Term, size_term
from ircomp.lib.movement import pad, pad_axis
from ircomp.lib.reductions import sum_of
from ircomp.lib.tensor import Tensor, generate
from ircomp.lib.windows import Window
from ircomp.ops.builder import Builder

#: A term, by batch, places, taps and channel.
Terms: TypeAlias = Callable[[Size, Sequence[Size], Sequence[Size], Size], Term]


class Overlap(NamedTuple):
    """Along one axis: so many ``places`` of a window give ``length`` outputs."""

    window: Window
    places: Size
    length: Size

    @property
    def _taps_apart(self) -> int:
        """Between taps that fall on one output."""
        return self.window.stride // math.gcd(self.window.stride, self.window.dilation)

    @property
    def visits_places(self) -> bool:
        """Whether an output tries each place, since they are fewer than its taps."""
        return index.at_most(self.places + 1, index.ceildiv(self.window.size, self._taps_apart))

    @property
    def steps(self) -> Size:
        taps = index.ceildiv(self.window.size, self._taps_apart)
        return self.places if self.visits_places else taps

    def source(self, strides: Size, phase: Size, step: Size) -> tuple[Size, Size, Size]:
        """For the output so many ``strides`` and a ``phase`` into the padded axis: a place and a
        tap, which may be out of range, and a bound that is negative if they miss it."""
        stride, dilation, apart = self.window.stride, self.window.dilation, self._taps_apart
        if self.visits_places:
            offset = (strides - step) * stride + phase
            return step, offset // dilation, -(offset % dilation)
        common = stride // apart
        first = phase // common * pow(dilation // common, -1, apart) % apart
        place = strides - (first * dilation - phase) // stride - step * (dilation // common)
        return place, first + step * apart, -(phase % common)


def _where_all_hold(b: Builder, bounds: Sequence[Size], term: Term) -> Term:
    holds: Term = reduce(Term.__and__, (size_term(b, bound) >= 0 for bound in bounds))
    return holds.select(term, 0)


def add_by_channels(
    b: Builder, terms: Terms, axes: Sequence[Overlap], batch: Size, channels: Size
) -> Tensor:
    """For terms whose channels are neighbours, and are enough to fill a vector."""
    rank = len(axes)

    def term(*at: Term) -> Term:
        n, *rest = (i.value.size for i in at)
        outputs, channel, steps = rest[:rank], rest[rank], rest[rank + 1 :]
        places, taps, bounds = [], [], []
        for axis, output, step in zip(axes, outputs, steps):
            w, position = axis.window, output + axis.window.low
            place, tap, hits = axis.source(position // w.stride, position % w.stride, step)
            places.append(place)
            taps.append(tap)
            bounds += [place, axis.places - 1 - place, tap, w.size - 1 - tap, hits]
        return _where_all_hold(b, bounds, terms(n, places, taps, channel))

    shape = [batch, *(a.length for a in axes), channels, *(a.steps for a in axes)]
    return sum_of(generate(b, shape, term), range(-rank, 0), keep=False).moveaxis(-1, 1)


def add_by_planes(terms: Tensor, axes: Sequence[Overlap], taps_last: bool = False) -> Tensor:
    """``terms`` is batch by channels by taps by places, or with ``taps_last`` by places by taps.
    Strides and phases get loops of their own, and what is out of range is padding, so that vectors
    along either read neighbours."""
    b, rank = terms.b, len(axes)
    ends = [index.maximum(a.window.low + a.length, 0) for a in axes]
    counts = [index.ceildiv(end, a.window.stride) for a, end in zip(axes, ends)]
    early_places, late_places, early_taps, late_taps = [], [], [], []
    for a, count in zip(axes, counts):
        w, spare = a.window, (a.places - 1) * a.window.stride
        reach = index.ceildiv((a.steps * w.stride + w.stride) * w.dilation, w.stride)
        early_places.append(0 if a.visits_places else reach)
        late_places.append(0 if a.visits_places else index.maximum(count - a.places, 0) + 1)
        early_taps.append(index.maximum(spare, 0) if a.visits_places else 0)
        late_taps.append(
            index.maximum(count * w.stride - w.size, 0) if a.visits_places else w.stride
        )

    def in_order(places: Sequence[Size], taps: Sequence[Size]) -> list[Size]:
        return [*places, *taps] if taps_last else [*taps, *places]

    low = [0, 0, *in_order(early_places, early_taps)]
    padded = pad(terms, low, [0, 0, *in_order(late_places, late_taps)])

    def term(*at: Term) -> Term:
        n, channel, *rest = (i.value.size for i in at)
        loops = rest[: 2 * rank : 2], rest[1 : 2 * rank : 2], rest[2 * rank :]
        places, taps, hits = zip(*map(Overlap.source, axes, *loops))
        place = (i + before for i, before in zip([n, channel, *in_order(places, taps)], low))
        return _where_all_hold(b, hits, padded.at(*place))

    split = [n for a, count in zip(axes, counts) for n in (count, a.window.stride)]
    shape = [*terms.shape[:2], *split, *(a.steps for a in axes)]
    y = sum_of(generate(b, shape, term), range(-rank, 0), keep=False)
    y = y.reshape([*y.shape[:2], *(count * a.window.stride for a, count in zip(axes, counts))])
    return cropped(y, axes)


def cropped(y: Tensor, axes: Sequence[Overlap]) -> Tensor:
    """Without the windows' padding. Outputs that no window reaches are zero."""
    for number, (w, _, length) in enumerate(axes, 2):
        missing = index.maximum(w.low + length - y.shape[number], 0)
        y = pad_axis(y, number, index.maximum(-w.low, 0), missing)
        y = y.slice(number, index.maximum(w.low, 0), length)
    return y
