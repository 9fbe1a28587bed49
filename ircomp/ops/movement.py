"""Ops that only move data. Each is index arithmetic: ``out[i] = valid(i) ? in[f(i)] : fill``.

Sizes and offsets are operands, one for each dimension; static ones are ``Value.literal``.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple, TypeAlias

from ircomp.errors import Error
from ircomp.ir import DYNAMIC, Block, Kind, Op, Requirement, Size, TensorType, Type, Value, index
from ircomp.ops.builder import require, sizes_of, tensor_of
from ircomp.ops.writer import Writer
from ircomp.records import record

Index: TypeAlias = tuple[Size, ...]
#: The message of a pass that takes a concatenation apart, and so has to check its pieces.
UNEQUAL_PIECES = "tensor.concat: the other extents must be equal"


class Piece(NamedTuple):
    """An element of ``value``. It applies where every one of ``bounds`` is at least zero."""

    value: Value
    at: Index
    bounds: tuple[Size, ...] = ()


class Movement(Kind):
    __slots__ = ()

    def pull(self, op: Op, at: Index) -> list[Piece]:
        """Where the result's element comes from: the first piece that applies."""
        raise NotImplementedError

    def push(self, op: Op, at: Index) -> Piece | None:
        """Where the first operand's element goes, if the result has no other source but padding."""
        return None


def _types_text(op: Op, word: str, writer: Writer) -> str:
    """``: A to B``, from the first operand's type to the result's."""
    return f": {writer.type(op.operands[0].type)} {word} {writer.type(op.result.type)}"


def _same_sizes(a: Sequence[Size], b: Sequence[Size], message: str) -> Iterator[Requirement]:
    return (Requirement.equal(x, y, message) for x, y in zip(a, b) if x != y)


def _same_volume(op: Op, message: str) -> Requirement:
    before, after = (index.product(value.shape) for value in (op.operands[0], op.result))
    return Requirement.equal(before, after, message)


def not_negative(shape: Sequence[Size]) -> Iterator[Requirement]:
    doubtful = (extent for extent in shape if not index.nonnegative(extent))
    return (Requirement.at_most(0, extent, "an extent is negative") for extent in doubtful)


# Reshapes


def _matching_runs(a: Sequence[Size], b: Sequence[Size]) -> Iterator[tuple[slice, slice]]:
    """Split two shapes of equal volume into the shortest runs of equal volume."""
    i = j = 0
    while i < len(a) or j < len(b):
        volumes = list(accumulate(b[j:], mul))
        runs = (
            (x, j + 1 + volumes.index(volume))
            for x, volume in enumerate(accumulate(a[i:], mul), i + 1)
            if volume in volumes
        )
        x, y = next(runs, (len(a), len(b)))
        yield slice(i, x), slice(j, y)
        i, j = x, y


def reindex(at: Index, shape: Sequence[Size], new_shape: Sequence[Size]) -> Index:
    """The index in ``new_shape`` of the same row-major position."""
    found: list[Size] = []
    for old, new in _matching_runs(shape, new_shape):
        found += index.delinearize(index.linearize(at[old], shape[old]), new_shape[new])
    return tuple(found)


class AnyReshape(Movement):
    """The same elements in the same order, so in memory the result is a view."""

    __slots__ = ()

    def requirements(self, op: Op) -> Iterator[Requirement]:
        yield from not_negative(op.result.shape)
        yield _same_volume(op, "the number of elements changes")

    def pull(self, op: Op, at: Index) -> list[Piece]:
        source = op.operands[0]
        return [Piece(source, reindex(at, op.result.shape, source.shape))]

    def push(self, op: Op, at: Index) -> Piece | None:
        return Piece(op.result, reindex(at, op.operands[0].shape, op.result.shape))


def _check_groups(groups: Sequence[Sequence[int]], wide: Sequence[Size]) -> None:
    axes = [axis for group in groups for axis in group]
    in_order = axes == list(range(len(wide))) and all(groups)
    require(in_order or not groups, "the reassociation must list every dimension once, in order")


def _groups_text(groups: Sequence[Sequence[int]]) -> str:
    return str([list(group) for group in groups])


@record()
class Reshape(AnyReshape):
    mnemonic = "flow.tensor.reshape"

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        return [tensor_of(operands[0]).resized(sizes_of(operands[1:]))]

    def write(self, op: Op, writer: Writer) -> str:
        source = op.operands[0]
        result = writer.shaped(op.result.type, op.operands[1:])
        return f"{writer.value(source)} : {writer.measured(source)} -> {result}"


@record()
class ExpandShape(AnyReshape):
    mnemonic = "tensor.expand_shape"
    groups: tuple[tuple[int, ...], ...]

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        source = tensor_of(operands[0])
        shape = sizes_of(operands[1:])
        _check_groups(self.groups, shape)
        require(len(self.groups) == len(source.shape), "expected one group for each dimension")
        return [source.resized(shape)]

    def requirements(self, op: Op) -> Iterator[Requirement]:
        yield from AnyReshape.requirements(self, op)
        joined = [index.product(op.result.shape[axis] for axis in group) for group in self.groups]
        message = "a group's extents do not multiply out"
        yield from _same_sizes(joined, op.operands[0].shape, message)

    def write(self, op: Op, writer: Writer) -> str:
        shape = f"{_groups_text(self.groups)} output_shape {writer.mixed(op.operands[1:])}"
        return f"{writer.value(op.operands[0])} {shape} {_types_text(op, 'into', writer)}"


@record()
class CollapseShape(AnyReshape):
    mnemonic = "tensor.collapse_shape"
    groups: tuple[tuple[int, ...], ...]

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        source = tensor_of(operands[0])
        _check_groups(self.groups, source.shape)
        return [source.resized([index.product(source.shape[a] for a in g) for g in self.groups])]

    def stated_types(self, op: Op) -> Sequence[Type]:
        """To MLIR, zero times a dynamic extent is dynamic."""
        shape = op.operands[0].shape
        is_static = [all(isinstance(shape[axis], int) for axis in group) for group in self.groups]
        stated = [n if static else DYNAMIC for n, static in zip(op.result.shape, is_static)]
        return [op.result.tensor.resized(stated)]

    def write(self, op: Op, writer: Writer) -> str:
        source = writer.value(op.operands[0])
        return f"{source} {_groups_text(self.groups)} {_types_text(op, 'into', writer)}"


# Slices


@record()
class AnySlice(Movement):
    """The last operands are offsets, sizes and strides. The small tensor lacks the unit
    dimensions ``dropped``. A window that would stick out is moved back inside."""

    dropped: tuple[int, ...] = ()

    def large(self, operands: Sequence[Value]) -> Value:
        raise NotImplementedError

    def lists(self, operands: Sequence[Value]) -> list[Sequence[Value]]:
        rank = len(tensor_of(self.large(operands)).shape)
        given = [value for value in operands if not value.is_tensor]
        require(len(given) == 3 * rank, f"expected {rank} offsets, sizes and strides")
        return [given[part * rank : (part + 1) * rank] for part in range(3)]

    def kept(self, items: Sequence[Size]) -> Index:
        return tuple(item for axis, item in enumerate(items) if axis not in self.dropped)

    def widened(self, at: Index) -> Index:
        rest = iter(at)
        rank = len(at) + len(self.dropped)
        return tuple(0 if axis in self.dropped else next(rest) for axis in range(rank))

    @staticmethod
    def room(extent: Size, size: Size, stride: Size) -> tuple[Size, Size]:
        """The lowest offset at which the window fits, and how much higher the offset may be."""
        if stride == 1:
            return 0, extent - size
        span = index.maximum(size - 1, 0) * stride
        backwards = index.maximum(-span, 0) if not index.nonnegative(stride) else 0
        return backwards, extent - index.minimum(size, 1) - span - 2 * backwards

    @staticmethod
    def start(extent: Size, offset: Size, size: Size, stride: Size) -> Size:
        if offset == 0 and index.nonnegative(stride):
            return 0
        lowest, room = AnySlice.room(extent, size, stride)
        return lowest + index.clamp(offset - lowest, room)

    def window(self, op: Op) -> list[tuple[Size, Size, Size]]:
        """For each dimension of the large tensor: the first index, the count and the step."""
        lists = map(sizes_of, self.lists(op.operands))
        return [
            (self.start(extent, offset, size, stride), size, stride)
            for extent, offset, size, stride in zip(self.large(op.operands).shape, *lists)
        ]

    def requirements(self, op: Op) -> Iterator[Requirement]:
        _, sizes, strides = map(sizes_of, self.lists(op.operands))
        yield from not_negative(sizes)
        for axis, extent in enumerate(self.large(op.operands).shape):
            _, room = self.room(extent, sizes[axis], strides[axis])
            message = f"the slice does not fit in dimension {axis}"
            yield Requirement.at_most(extent - room, extent, message)
            if axis in self.dropped:
                yield Requirement.equal(sizes[axis], 1, "only unit dimensions may be dropped")

    def in_large(self, op: Op, at: Index) -> Index:
        """The index in the large tensor of the small one's element ``at``."""
        window = zip(self.window(op), self.widened(at))
        return tuple(first + i * step for (first, _, step), i in window)

    def window_text(self, op: Op, writer: Writer) -> str:
        lists = " ".join(map(writer.mixed, self.lists(op.operands)))
        return writer.value(self.large(op.operands)) + lists


@record()
class ExtractSlice(AnySlice):
    mnemonic = "tensor.extract_slice"

    def large(self, operands: Sequence[Value]) -> Value:
        return operands[0]

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        return [tensor_of(operands[0]).resized(self.kept(sizes_of(self.lists(operands)[1])))]

    def pull(self, op: Op, at: Index) -> list[Piece]:
        return [Piece(op.operands[0], self.in_large(op, at))]

    def write(self, op: Op, writer: Writer) -> str:
        return f"{self.window_text(op, writer)} {_types_text(op, 'to', writer)}"


@record()
class InsertSlice(AnySlice):
    """Not a function of the index alone: it is a copy of the large tensor, then a store."""

    mnemonic = "tensor.insert_slice"

    def large(self, operands: Sequence[Value]) -> Value:
        return operands[1]

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        small, large = tensor_of(operands[0]), tensor_of(operands[1])
        if small.element is not large.element:
            raise Error(f"cannot insert {small} into {large}")
        rank = len(self.kept(sizes_of(self.lists(operands)[1])))
        require(len(small.shape) == rank, f"expected a source of rank {rank}")
        return [large]

    def requirements(self, op: Op) -> Iterator[Requirement]:
        yield from AnySlice.requirements(self, op)
        sizes = self.kept(sizes_of(self.lists(op.operands)[1]))
        yield from _same_sizes(sizes, op.operands[0].shape, "the source does not have those sizes")

    def write(self, op: Op, writer: Writer) -> str:
        source, large = op.operands[:2]
        window = source.tensor.resized(self.kept(sizes_of(self.lists(op.operands)[1])))
        (small,) = writer.passed_as([source], [window])
        types = f"{writer.type(small.type)} into {writer.type(large.type)}"
        return f"{writer.value(small)} into {self.window_text(op, writer)} : {types}"


# Padding and concatenation


@record()
class Pad(Movement):
    """Operands: the source, the fill, the low amounts, the high amounts."""

    mnemonic = "tensor.pad"

    @staticmethod
    def amounts(operands: Sequence[Value]) -> tuple[Sequence[Value], Sequence[Value]]:
        rank = len(operands[0].shape)
        require(len(operands) == 2 + 2 * rank, f"expected {rank} low and high amounts")
        return operands[2 : 2 + rank], operands[2 + rank :]

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        source = tensor_of(operands[0])
        require(operands[1].type is source.element, f"the padding must be {source.element}")
        low, high = map(sizes_of, self.amounts(operands))
        return [source.resized([a + n + b for a, n, b in zip(low, source.shape, high)])]

    def requirements(self, op: Op) -> Iterator[Requirement]:
        return not_negative(op.result.shape)

    def pull(self, op: Op, at: Index) -> list[Piece]:
        source, fill = op.operands[:2]
        low, high = map(sizes_of, self.amounts(op.operands))
        inner = tuple(i - a for i, a in zip(at, low))
        bounds = [i for i, a in zip(inner, low) if a != 0]
        bounds += [n - 1 - i for i, n, b in zip(inner, source.shape, high) if b != 0]
        return [Piece(source, inner, tuple(bounds)), Piece(fill, ())]

    def write(self, op: Op, writer: Writer) -> str:
        source, fill = op.operands[:2]
        low, high = map(writer.mixed, self.amounts(op.operands))
        body = writer.constant_region(len(source.shape), "tensor.yield", fill)
        return f"{writer.value(source)} low{low} high{high} {body} {_types_text(op, 'to', writer)}"


@record()
class Concat(Movement):
    mnemonic = "tensor.concat"
    axis: int

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        require(operands, "expected an operand")
        first, *others = types = [tensor_of(value) for value in operands]
        if not 0 <= self.axis < len(first.shape):
            raise Error(f"{first} has no dimension {self.axis}")
        for other in others:
            if other.element is not first.element or len(other.shape) != len(first.shape):
                raise Error(f"cannot join {first} and {other}")
        shape = list(first.shape)
        shape[self.axis] = index.total(type.shape[self.axis] for type in types)
        return [TensorType(tuple(shape), first.element)]

    def requirements(self, op: Op) -> Iterator[Requirement]:
        for value in op.operands:
            shape = list(value.shape)
            shape[self.axis] = op.result.shape[self.axis]
            yield from _same_sizes(shape, op.result.shape, "the other extents must be equal")

    def pull(self, op: Op, at: Index) -> list[Piece]:
        pieces = []
        position = at[self.axis]
        for value in op.operands:
            inner = (*at[: self.axis], position, *at[self.axis + 1 :])
            position = position - value.shape[self.axis]
            pieces.append(Piece(value, inner, (-position - 1,)))
        return pieces

    def write(self, op: Op, writer: Writer) -> str:
        types = f"({writer.types(op.operands)}) -> {writer.type(op.result.type)}"
        return f"dim({self.axis}) {writer.values(op.operands)} : {types}"


# Packing


@record()
class AnyPack(Movement):
    """Operands: the source, the destination, a tile size for each of ``inner``, then for a pack
    perhaps the padding. The packed shape is the tile counts in the order ``outer``, then the tiles.
    """

    inner: tuple[int, ...]
    outer: tuple[int, ...]

    def tiles(self, operands: Sequence[Value]) -> dict[int, Size]:
        return dict(zip(self.inner, sizes_of(operands[2 : 2 + len(self.inner)])))

    def check(self, operands: Sequence[Value], plain: TensorType, packed: TensorType) -> None:
        rank = len(plain.shape)
        require(sorted(self.outer) == list(range(rank)), "outer_dims_perm is not a permutation")
        distinct = len(set(self.inner) & set(range(rank))) == len(self.inner)
        require(distinct, "inner_dims_pos must name distinct dimensions")
        require(len(self.tiles(operands)) == len(self.inner), "expected a tile for each position")
        require(len(packed.shape) == rank + len(self.inner), "the packed tensor has the wrong rank")
        require(plain.element is packed.element, "the element types differ")
        for tile in self.tiles(operands).values():
            require(not isinstance(tile, int) or tile > 0, "tiles must be positive")

    def packed_shape(self, shape: Sequence[Size], tiles: dict[int, Size]) -> Index:
        counts = [index.ceildiv(shape[axis], tiles.get(axis, 1)) for axis in self.outer]
        return (*counts, *tiles.values())

    def to_packed(self, op: Op, at: Index) -> Index:
        tiles = self.tiles(op.operands)
        counts = [at[axis] // tiles.get(axis, 1) for axis in self.outer]
        return (*counts, *(at[axis] % tile for axis, tile in tiles.items()))

    def to_plain(self, op: Op, at: Index, plain: Value, packed: Value) -> Piece:
        tiles = self.tiles(op.operands)
        counts = dict(zip(self.outer, packed.shape))
        where = dict(zip(self.outer, at))
        for (axis, tile), within in zip(tiles.items(), at[len(self.outer) :]):
            where[axis] = index.recombine(where[axis] * tile + within)
        bounds = [
            plain.shape[axis] - 1 - where[axis]
            for axis in self.outer
            if counts[axis] * tiles.get(axis, 1) != plain.shape[axis]
        ]
        return Piece(plain, tuple(where[axis] for axis in sorted(where)), tuple(bounds))

    def size_requirements(self, op: Op, plain: Value, packed: Value) -> Iterator[Requirement]:
        tiles = self.tiles(op.operands)
        for tile in tiles.values():
            yield Requirement.at_most(1, tile, "tiles must be positive")
        rank = len(self.outer)
        yield from _same_sizes(list(tiles.values()), packed.shape[rank:], "the tile sizes disagree")
        for count, needed in zip(packed.shape, self.packed_shape(plain.shape, tiles)[:rank]):
            yield Requirement.at_most(needed, count, "the packed tensor has too few tiles")

    def write(self, op: Op, writer: Writer) -> str:
        source, destination, *rest = op.operands
        tiles, padding = rest[: len(self.inner)], rest[len(self.inner) :]
        text = writer.value(source)
        if padding:
            text += f" padding_value({writer.typed(padding)})"
        if list(self.outer) != sorted(self.outer):
            text += f" outer_dims_perm = {list(self.outer)}"
        text += f" inner_dims_pos = {list(self.inner)} inner_tiles = {writer.mixed(tiles)}"
        return f"{text} into {writer.value(destination)} {_types_text(op, '->', writer)}"


@record()
class Pack(AnyPack):
    mnemonic = "linalg.pack"

    def padding(self, operands: Sequence[Value]) -> Value | None:
        return operands[-1] if len(operands) > 2 + len(self.inner) else None

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        plain, packed = tensor_of(operands[0]), tensor_of(operands[1])
        self.check(operands, plain, packed)
        fill = self.padding(operands)
        require(fill is None or fill.type is plain.element, f"the padding must be {plain.element}")
        return [packed]

    def requirements(self, op: Op) -> Iterator[Requirement]:
        yield from self.size_requirements(op, op.operands[0], op.result)
        if self.padding(op.operands) is None:
            yield _same_volume(op, "tiles that do not divide need a padding_value")

    def pull(self, op: Op, at: Index) -> list[Piece]:
        piece = self.to_plain(op, at, op.operands[0], op.result)
        fill = self.padding(op.operands)
        return [piece._replace(bounds=())] if fill is None else [piece, Piece(fill, ())]

    def push(self, op: Op, at: Index) -> Piece | None:
        return Piece(op.result, self.to_packed(op, at))


@record()
class Unpack(AnyPack):
    mnemonic = "linalg.unpack"

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        self.check(operands, tensor_of(operands[1]), tensor_of(operands[0]))
        return [operands[1].type]

    def requirements(self, op: Op) -> Iterator[Requirement]:
        return self.size_requirements(op, op.result, op.operands[0])

    def pull(self, op: Op, at: Index) -> list[Piece]:
        return [Piece(op.operands[0], self.to_packed(op, at))]

    def push(self, op: Op, at: Index) -> Piece | None:
        return self.to_plain(op, at, op.result, op.operands[0])
