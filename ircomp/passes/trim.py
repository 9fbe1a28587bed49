"""Compute only what is read: move a slice or a gather up through its producers.

The smaller ops stand where the slice stood, since only there are its places known.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ircomp.analysis.parts import Part, Picks, operand_parts, partly_read, picked_by
from ircomp.ir import AffineMap, Function, Module, Op, Size, Value, index
from ircomp.ops import build
from ircomp.ops.movement import AnyReshape, ExtractSlice, Movement
from ircomp.ops.rewrite import TensorRewriter
from ircomp.ops.structured import LoopIndex
from ircomp.ops.tensor import Empty
from ircomp.passes.canonical import uniform_value
from ircomp.passes.common import check_sizes


def _place(value: Value, part: Part) -> tuple[int, Size]:
    found = part.place(value.shape)
    assert found, "the analysis gives only parts that have a place"
    return found


class _Trimmer(TensorRewriter):
    """Every op is copied, and those that only a slice needed then die."""

    def function(self, function: Function) -> Function:
        self.parts = partly_read(function.body)
        self.waiting: dict[Picks, list[Op]] = defaultdict(list)
        #: For old values, new ones that hold the part that is read.
        self.trimmed: dict[Value, Value] = {}
        return super().function(function) if self.parts else function

    def visit(self, op: Op) -> Sequence[Value]:
        if part := self.parts.get(op):
            self.waiting[part.picks].append(op)
        elif (picked := picked_by(op)) and picked[0].owner in self.parts:
            source, axis, picks = picked
            self._check_sizes(op)
            for producer in self.waiting.pop(picks, []):
                self.location = producer.location
                self._check_sizes(producer)
                self.trimmed[producer.result] = self._in_part(producer)
            self.location = op.location
            result = self._rest_of(op, self.trimmed[source], axis)
            if picks.places is not None:
                result = self._zero_if_empty(result, self.renaming.size(picks.extent))
            return [result]
        return self.copy(op)

    def _sizes(self, old: Sequence[Size]) -> list[Size]:
        return list(map(self.renaming.size, old))

    def _check_sizes(self, op: Op) -> None:
        if isinstance(op.kind, Movement):  # `normalize` has checked the structured ops.
            check_sizes(self, op, self.renaming.size)

    def _shape(self, value: Value, part: Part) -> list[Size]:
        shape = list(value.shape)
        axis, _ = _place(value, part)
        is_whole = shape[axis] == part.picks.extent
        shape[axis] = (1 if is_whole else shape[axis] // part.picks.extent) * part.picks.taken
        return self._sizes(shape)

    def _rest_of(self, op: Op, source: Value, axis: int) -> Value:
        """What a slice or gather does besides picking along ``axis``."""
        if not isinstance(op.kind, ExtractSlice):
            return build.reshape(self, source, self._sizes(op.result.shape))
        offsets, sizes, steps = map(self.mapped, op.kind.lists(op.operands))
        offsets[axis], steps[axis] = build.sizes(self, [0, 1])
        return self.value(op.kind, source, *offsets, *sizes, *steps)

    def _zero_if_empty(self, gathered: Value, extent: Size) -> Value:
        """A gather from an empty tensor gives zeros, and not what its producers make of zeros."""
        if index.at_most(1, extent):
            return gathered
        sides = build.index_value(self, extent), build.index_value(self, 0)
        exists = build.compare(self, "sgt", *sides)

        def element(x: Value) -> Value:
            return build.select(self, exists, x, build.constant(self, x.element, 0))

        return build.elementwise(self, [gathered], gathered.element, element)

    def _picked(self, source: Value, axis: int, picks: Picks) -> Value:
        rank = len(source.shape)
        start, taken, step = self._sizes([picks.start, picks.taken, picks.step])
        shape = [taken if n == axis else extent for n, extent in enumerate(source.shape)]
        if picks.places is None:
            offsets = [start if n == axis else 0 for n in range(rank)]
            steps = [step if n == axis else 1 for n in range(rank)]
            window = build.sizes(self, [*offsets, *shape, *steps])
            return self.value(ExtractSlice(), source, *window)

        def element(place: Value) -> Value:
            at = [place if n == axis else self.value(LoopIndex(n)) for n in range(rank)]
            return build.extract(self, source, at)

        places = build.reshape(self, self[picks.places], [taken])
        maps = [AffineMap.select(rank, [axis])]
        return build.elementwise(self, [places], source.element, element, shape, maps)

    def _operand(self, old: Value, part: Part | None) -> Value:
        if part is None or old in self.trimmed:
            return self.trimmed.get(old, self[old])
        whole = self[old]
        shape = self._shape(old, part)
        if isinstance(old.kind, Empty):
            return build.empty(self, shape, old.element)
        if isinstance(scalar := uniform_value(whole), Value):
            return build.fill(self, scalar, build.empty(self, shape, old.element))
        axis, within = _place(old, part)
        if old.shape[axis] != part.picks.extent:
            digits = [old.shape[axis] // (part.picks.extent * within), part.picks.extent, within]
            split = self._sizes([*old.shape[:axis], *digits, *old.shape[axis + 1 :]])
            whole = build.reshape(self, whole, split)
            axis = axis + 1
        return build.reshape(self, self._picked(whole, axis, part.picks), shape)

    def _in_part(self, op: Op) -> Value:
        part = self.parts[op]
        operands = list(map(self._operand, op.operands, operand_parts(op, part) or ()))
        shape = self._shape(op.result, part)
        if isinstance(op.kind, AnyReshape):
            return build.reshape(self, operands[0], shape)
        if isinstance(op.kind, ExtractSlice):
            offsets, _, steps = op.kind.lists(operands)
            extents = iter(shape)
            sizes = [1 if n in op.kind.dropped else next(extents) for n in range(len(offsets))]
            operands = [operands[0], *offsets, *build.sizes(self, sizes), *steps]
        return self.copy(op, operands)[0]


def trim_unread(module: Module) -> Module:
    return _Trimmer().module(module)
