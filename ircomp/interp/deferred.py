"""The results of ops on constants, as data that is computed a box at a time, on demand."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from ircomp.analysis.access import as_int
from ircomp.analysis.uses import form_of
from ircomp.interp.machine import Machine
from ircomp.interp.movement import move
from ircomp.ir import Array, Op, Value, affine, boxes
from ircomp.ir.boxes import Box
from ircomp.ir.data import FEW, Computed, Data, Held
from ircomp.ir.derived_data import reshaped
from ircomp.ir.types import static_shape
from ircomp.ops.builder import open_requirements
from ircomp.ops.control import Dispatch
from ircomp.ops.encoding import AnyEncodingChange
from ircomp.ops.movement import (
    AnyPack,
    AnyReshape,
    AnySlice,
    Concat,
    ExtractSlice,
    Pack,
    Pad,
    Unpack,
)
from ircomp.ops.scalar import Constant
from ircomp.ops.structured import Generic, LoopIndex, generic_of
from ircomp.ops.tensor import Empty
from ircomp.ops.writer import Writer

#: A result that takes more steps is computed at once. That bounds the depth of recursion, and the
#: work that is repeated where several ops read one result.
_MOST_STEPS = 200


class _NamelessWriter(Writer):
    def define(self, value: Value) -> str:
        return self.names.setdefault(value, f"%{len(self.names)}")


class _Result(Computed):
    """One result of an op. Its inputs are those of the op, less the literals."""

    __slots__ = ("number", "op")

    def __init__(self, op: Op, number: int, inputs: Sequence[Data]) -> None:
        type = op.results[number].type
        super().__init__(static_shape(type), type.element.dtype, inputs)
        self.op, self.number = op, number

    def recipe(self) -> Hashable:
        op = self.op
        operands = [value.size if value.is_literal else value.element for value in op.inputs]
        return op.kind, self.number, *operands, *map(form_of, op.regions)

    def recipe_text(self) -> str:
        writer = _NamelessWriter({})
        inputs = writer.values([value for value in self.op.inputs if not value.is_literal])
        return f"{self.number} {inputs} {writer.op(self.op)} {writer.preamble()}"

    def numbers(self) -> list[int]:
        """The operands that are sizes and offsets."""
        given = iter(self.inputs)
        operands = [x.size if x.is_literal else next(given) for x in self.op.operands]
        first = 2 if isinstance(self.op.kind, Pad | AnyPack) else 1
        count = len(self.op.kind.inner) if isinstance(self.op.kind, AnyPack) else len(operands)
        chosen = operands[first : first + count]
        return [int(x.array()) if isinstance(x, Data) else as_int(x) for x in chosen]


class _Structured(_Result):
    """A loop can be cut short if it is parallel, and each operand has it as a plain index."""

    __slots__ = ()

    def _free_loops(self) -> set[int]:
        kind = generic_of(self.op)
        free = {loop for loop in range(kind.rank) if not kind.reductions[loop]}
        for map in kind.output_maps:
            free &= set(map.positions)
        for map in kind.maps:
            for result, position in zip(map.results, map.positions):
                free -= set(affine.dims_in(result) if position is None else ())
        inner = (op.kind for op in self.op.regions[0].walk())
        return free - {kind.loop for kind in inner if isinstance(kind, LoopIndex)}

    def _cuts(self, box: Box) -> dict[int | None, range]:
        free = self.fact("free loops", self._free_loops)
        positions = generic_of(self.op).output_maps[self.number].positions
        return {loop: axis for loop, axis in zip(positions, box) if loop in free}

    def _operand_box(self, number: int, cuts: dict[int | None, range]) -> Box:
        positions = generic_of(self.op).maps[number].positions
        return tuple(cuts.get(x, range(n)) for x, n in zip(positions, self.inputs[number].shape))

    def covering(self, box: Box) -> Box:
        return self._operand_box(generic_of(self.op).inputs + self.number, self._cuts(box))

    def needs(self, box: Box) -> Sequence[tuple[Data, Box]]:
        cuts, count = self._cuts(box), len(self.op.operands)
        return [
            (data, self._operand_box(n, cuts) if n < count else boxes.whole(data.shape))
            for n, data in enumerate(self.inputs)
        ]

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        machine, count = Machine(), len(self.op.operands)
        machine.values.update(zip(self.op.captures, parts[count:]))
        return machine.results(self.op, list(parts[:count]))[self.number]


class _Packed(_Result):
    __slots__ = ()

    def covering(self, box: Box) -> Box:
        rank = len(self.inputs[0].shape)
        return (*box[:rank], *boxes.whole(self.shape[rank:]))

    def needs(self, box: Box) -> Sequence[tuple[Data, Box]]:
        kind, source = self.op.kind, self.inputs[0]
        assert isinstance(kind, Pack)
        counts, tiles = dict(zip(kind.outer, box)), dict(zip(kind.inner, box[len(kind.outer) :]))
        plain = []
        for axis, extent in enumerate(source.shape):
            tile = len(tiles[axis]) if axis in tiles else 1
            plain.append(range(extent)[counts[axis].start * tile : counts[axis].stop * tile])
        padding = [(self.inputs[-1], ())] if kind.padding(self.op.operands) else []
        return [(source, tuple(plain)), *padding]

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        return move(self.op, parts, boxes.shape_of(box))


class _Unpacked(_Result):
    __slots__ = ()

    def _tiles(self) -> list[int]:
        assert isinstance(self.op.kind, Unpack)
        tiles = dict(zip(self.op.kind.inner, self.inputs[0].shape[len(self.shape) :]))
        return [tiles.get(axis, 1) for axis in range(len(self.shape))]

    def covering(self, box: Box) -> Box:
        return tuple(range(x.start // n * n, x.stop) for x, n in zip(box, self._tiles()))

    def needs(self, box: Box) -> Sequence[tuple[Data, Box]]:
        kind, source = self.op.kind, self.inputs[0]
        assert isinstance(kind, Unpack)
        counts = [range(x.start // n, -(-x.stop // n)) for x, n in zip(box, self._tiles())]
        tiles = boxes.whole(source.shape[len(box) :])
        return [(source, (*(counts[axis] for axis in kind.outer), *tiles))]

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        return move(self.op, parts, boxes.shape_of(box))


class _Sliced(_Result):
    __slots__ = ()

    def _taken(self, box: Box) -> list[range]:
        """The indices that are read along each axis of the source."""
        kind, numbers, shape = self.op.kind, self.numbers(), self.inputs[0].shape
        assert isinstance(kind, ExtractSlice)
        wanted, taken = iter(box), []
        for axis, extent in enumerate(shape):
            offset, size, stride = numbers[axis :: len(shape)]
            first = as_int(AnySlice.start(extent, offset, size, stride))
            part = range(1) if axis in kind.dropped else next(wanted)
            # A stride of zero repeats one element.
            stop = first + part.stop * stride if stride else first + 1
            taken.append(range(first + part.start * stride, stop, stride or 1))
        return taken

    def needs(self, box: Box) -> Sequence[tuple[Data, Box]]:
        ends = (sorted((axis[0], axis[-1])) for axis in self._taken(box))
        return [(self.inputs[0], tuple(range(low, high + 1) for low, high in ends))]

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        assert isinstance(self.op.kind, ExtractSlice)
        taken = parts[0][tuple(slice(None, None, axis.step) for axis in self._taken(box))]
        return np.broadcast_to(taken.squeeze(self.op.kind.dropped), boxes.shape_of(box))


def _overlap(wanted: range, start: int, extent: int) -> range:
    """Which indices of something that lies from ``start`` on are ``wanted``."""
    return range(extent)[max(wanted.start - start, 0) : max(wanted.stop - start, 0)]


class _Padded(_Result):
    __slots__ = ()

    def needs(self, box: Box) -> Sequence[tuple[Data, Box]]:
        source, fill = self.inputs[:2]
        return [(source, tuple(map(_overlap, box, self.numbers(), source.shape))), (fill, ())]

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        low = [np.asarray(max(start - axis.start, 0)) for start, axis in zip(self.numbers(), box)]
        return move(self.op, [*parts, *low], boxes.shape_of(box))


class _Joined(_Result):
    __slots__ = ()

    def needs(self, box: Box) -> Sequence[tuple[Data, Box]]:
        assert isinstance(self.op.kind, Concat)
        axis, start, needed = self.op.kind.axis, 0, []
        for data in self.inputs:
            part = _overlap(box[axis], start, data.shape[axis])
            needed.append((data, (*box[:axis], part, *box[axis + 1 :])))
            start += data.shape[axis]
        return needed

    def compute(self, box: Box, parts: Sequence[Array]) -> Array:
        return move(self.op, parts, boxes.shape_of(box))


_RESULTS: dict[type, type[_Result]] = {
    Generic: _Structured,
    Pack: _Packed,
    Unpack: _Unpacked,
    ExtractSlice: _Sliced,
    Pad: _Padded,
    Concat: _Joined,
}


def _cannot_fail(op: Op) -> bool:
    inner = (op, *(x for region in op.regions for x in region.walk()))
    is_static = all(isinstance(n, int) for x in (*op.inputs, *op.results) for n in x.shape)
    has_loop = any(x.regions for x in inner[1:])
    return is_static and not (op.has_effect or has_loop or open_requirements(op))


class Constants:
    """The data of values that depend on constants alone."""

    def __init__(self, known: Mapping[Value, Data] | None = None) -> None:
        self.known = dict(known or {})

    def __getitem__(self, value: Value) -> Data:
        """Of a value that is ``known``, or else is computed from such values and constants."""
        if value.is_literal:
            return Held(np.asarray(value.size, np.int64))
        if value not in self.known:
            assert value.owner
            self.step(value.owner)
        return self.known[value]

    def step(self, op: Op) -> Sequence[Data]:
        """The op's results. Any error is raised now, not when they are computed."""
        results = self._results(op, [self[x] for x in op.inputs if not x.is_literal])
        self.known.update(zip(op.results, results))
        return results

    def _results(self, op: Op, inputs: Sequence[Data]) -> Sequence[Data]:
        kind = op.kind
        if isinstance(kind, Constant):
            return [kind.source]
        if isinstance(kind, Dispatch):
            for inner in op.regions[0].ops:
                self.step(inner)
            return [self[value] for value in op.regions[0].results]
        if op.results and op.result.is_tensor and _cannot_fail(op):
            shape = static_shape(op.result.type)
            if isinstance(kind, Empty):
                return [Held(np.broadcast_to(np.zeros((), kind.element.dtype), shape))]
            if isinstance(kind, AnyReshape | AnyEncodingChange):
                return [reshaped(inputs[0], shape)]
            if self._is_worth_deferring(op, inputs):
                return [_RESULTS[type(kind)](op, n, inputs) for n in range(len(op.results))]
        machine = Machine()
        given = (value for value in op.inputs if not value.is_literal)
        machine.values.update(zip(given, (data.array() for data in inputs)))
        machine.step(op)
        return [Held(machine[result]) for result in op.results]

    @staticmethod
    def _is_worth_deferring(op: Op, inputs: Sequence[Data]) -> bool:
        if type(op.kind) not in _RESULTS or sum(data.steps for data in inputs) > _MOST_STEPS:
            return False
        if isinstance(op.kind, Generic) and any(value.is_literal for value in op.operands):
            return False
        size = boxes.count(boxes.whole(static_shape(op.result.type)))
        return size > FEW or any(data.held is None for data in inputs)
