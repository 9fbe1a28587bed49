"""Operands as NumPy would take them, so that a rule need not look at indexing maps.

An op may read an operand transposed or broadcast. A rule's pattern then meets a view that spells
this out, which is dead, and so dropped, unless the rule uses it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from ircomp.analysis.bodies import combiner, is_copy, is_reduction
from ircomp.analysis.patterns import Reads
from ircomp.ir import AffineMap, Op, Value
from ircomp.lib import Tensor
from ircomp.ops import build
from ircomp.ops.builder import Builder
from ircomp.ops.scalar import Constant, constant_of
from ircomp.ops.structured import generic_of
from ircomp.ops.tensor import Empty
from ircomp.passes.canonical import uniform_value


def _starts_from(op: Op, number: float) -> bool:
    initial = op.operands[-1]
    if isinstance(initial.kind, Empty):
        return number == 0
    same = uniform_value(initial) or initial
    data = same.data if isinstance(same, Constant) else constant_of(same)
    return data is not None and bool((data == number).all())


def _before_broadcast(value: Value, read: AffineMap) -> tuple[Value, AffineMap]:
    while (op := value.owner) and value.is_tensor and is_copy(op) and len(op.operands) == 2:
        (body,), (source, written) = op.regions, generic_of(op).maps
        is_passed_on = len(op.results) == 1 and body.results[0] is body.args[0]
        if not is_passed_on or len(source.used) == source.dims or None in written.positions:
            break
        value, read = op.operands[0], source.after(written.inverse()).after(read)
    return value, read


def _varies(value: Value, read: AffineMap, loop: int) -> bool:
    """If not, a view would lose that loop's extent."""
    return loop in _before_broadcast(value, read)[1].used


class Views(Reads):
    def __init__(self, b: Builder, operands: Mapping[Value, Value] | None = None) -> None:
        super().__init__(operands or {})
        self.b = b

    def _view(self, value: Value, read: AffineMap, loops: Sequence[int | None]) -> Value | None:
        """With an axis for each of ``loops``. It is 1 where the operand does not vary."""
        value, read = _before_broadcast(value, read)
        if not read.covers(value.shape) or not set(read.used) <= set(loops):
            return None

        axes = tuple(read.positions.index(n) if n in read.used else None for n in loops)
        kept = [axis for axis in axes if axis is not None]

        def make() -> Value:
            b = self.b
            x = Tensor(
                b,
                value
                if value.is_tensor
                else build.fill(b, value, build.empty(b, (), value.element)),
            )
            if kept != sorted(kept):
                x = x.transpose([*kept, *(axis for axis in range(x.rank) if axis not in kept)])
            return x.reshape([1 if axis is None else value.shape[axis] for axis in axes]).value

        return build.once(self.b, ("view", value, axes), make)

    def inside(self, op: Op) -> Views | None:
        """A reduction must be along one axis, which then comes last, and start from nothing."""
        kind, (body,) = generic_of(op), op.regions
        summed = [loop for loop in range(kind.rank) if kind.reductions[loop]]
        if len(op.results) != 1:
            return None
        if is_reduction(op):
            name, _ = combiner(op) or ("", None)
            if len(summed) != 1 or not _starts_from(op, 0 if "add" in name else -math.inf):
                return None
        loops, everywhere = [*kind.maps[-1].positions, *summed], AffineMap(kind.rank, ())
        given = dict(zip(body.args, zip(op.operands[: kind.inputs], kind.maps)))
        given |= {value: (value, everywhere) for value in op.captures if not value.is_tensor}
        for inner in body.ops:
            if isinstance(inner.kind, Constant):
                given[inner.result] = self.b.value(inner.kind), everywhere
        if summed and not any(_varies(*operand, summed[0]) for operand in given.values()):
            return None
        views = {x: self._view(value, read, loops) for x, (value, read) in given.items()}
        return Views(self.b, {x: view for x, view in views.items() if view})

    def factors(self, op: Op) -> Iterator[Sequence[Value]]:
        kind = generic_of(op)
        summed, out = [n for n in range(kind.rank) if kind.reductions[n]], kind.maps[2].positions
        if len(summed) != 1 or len(out) < 2 or not _starts_from(op, 0):
            return
        if not all(_varies(op.operands[n], kind.maps[n], summed[0]) for n in (0, 1)):
            return
        wanted = [*out[:-1], *summed], [*out[:-2], *summed, out[-1]]
        for sides in ((0, 1), (1, 0)):
            left, right = (
                self._view(op.operands[n], kind.maps[n], x) for n, x in zip(sides, wanted)
            )
            if left and right:
                yield left, right
