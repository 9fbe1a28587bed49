"""Shorthands for building ops. Each takes the builder first."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

import numpy as np

from ircomp.dtypes import rounded
from ircomp.ir import AffineMap, Kind, Op, Requirement, Size, Symbol, Value, affine, index
from ircomp.ir.data import Data
from ircomp.ir.types import F32, I64, INDEX, Array, Encoding, ScalarType, Type
from ircomp.ops.builder import Builder
from ircomp.ops.control import Assert, Dispatch, For
from ircomp.ops.kernel import Kernel
from ircomp.ops.movement import ExtractSlice, InsertSlice, Pack, Pad, Reshape, Unpack
from ircomp.ops.scalar import AffineApply, Constant, Scalar
from ircomp.ops.structured import Generic, LoopIndex, Spelling
from ircomp.ops.tensor import Dim, Empty, Extract, Insert

Body = Callable[..., Sequence[Value]]


def constant(b: Builder, type: Type, number: complex | Array | Data) -> Value:
    """A scalar, or a static tensor that ``number`` broadcasts to."""
    if isinstance(number, Data):
        return b.value(Constant(type, number))
    element = type.element
    if isinstance(number, int) and element.kind == "int":
        half = 1 << (element.bits - 1)
        number = (number + half) % (2 * half) - half
    data = np.asarray(number)
    if data.dtype != element.dtype:
        data = rounded(data, element.dtype)
    shape = tuple([extent for extent in type.shape if isinstance(extent, int)])
    return b.value(Constant(type, data if data.shape == shape else np.broadcast_to(data, shape)))


def scalar(b: Builder, name: str, *operands: Value, to: ScalarType | None = None) -> Value:
    return b.value(Scalar(name, to), *operands)


def compare(b: Builder, predicate: str, left: Value, right: Value) -> Value:
    name = "arith.cmpf" if left.element.kind == "float" else "arith.cmpi"
    return b.value(Scalar(name, predicate=predicate), left, right)


def select(b: Builder, condition: Value, chosen: Value, otherwise: Value) -> Value:
    return scalar(b, "arith.select", condition, chosen, otherwise)


def once(b: Builder, key: object, make: Callable[[], Value]) -> Value:
    """What ``make`` builds, unless a value that was built under ``key`` is still in scope."""
    if key not in b.available:
        b.available[key] = (make(),)
    return b.available[key][0]


def convert(b: Builder, value: Value, to: ScalarType, unsigned: bool = False) -> Value:
    """A scalar cast as the named linalg ops do it."""
    source = value.element
    sign = "ui" if unsigned else "si"
    if source is to:
        return value
    if source.kind == to.kind == "float":
        if source.bits == to.bits:
            return convert(b, convert(b, value, F32), to)
        name = "extf" if to.bits > source.bits else "truncf"
    elif source.kind != to.kind:
        if INDEX in (source, to):
            return convert(b, convert(b, value, I64, unsigned), to, unsigned)
        name = f"{sign}tofp" if source.kind == "int" else f"fpto{sign}"
    elif INDEX in (source, to):
        name = "index_castui" if unsigned else "index_cast"
    else:
        name = f"ext{sign}" if to.bits > source.bits else "trunci"
    return scalar(b, f"arith.{name}", value, to=to)


def index_value(b: Builder, size: Size) -> Value:
    """An ``index`` that holds ``size``, computed from the values that its symbols stand for."""
    return once(b, ("size", size), lambda: _compute_size(b, size))


def _compute_size(b: Builder, size: Size) -> Value:
    if isinstance(size, int):
        return constant(b, INDEX, size)
    atom = index.as_atom(size)
    if isinstance(atom, Symbol):
        if atom.axis is None:
            return convert(b, atom.source, INDEX)
        return b.value(Dim(), atom.source, index_value(b, atom.axis))
    if isinstance(atom, index.Compound) and atom.operator in ("min", "max"):
        sides = index_value(b, atom.left), index_value(b, atom.right)
        return scalar(b, f"arith.{atom.operator}si", *sides)
    whole = atom
    operands = dict[index.Atom, Size]()

    def abstract(part: Size) -> Size:
        terms = sorted(index.terms_of(part).items())
        return index.total(index.product(map(factor, m)) * scale for m, scale in terms)

    def factor(atom: index.Atom) -> Size:
        if isinstance(atom, index.Compound):
            is_opened = atom is whole or not atom.is_named
            if is_opened and atom.operator in ("floordiv", "mod"):
                return index.OPERATORS[atom.operator](abstract(atom.left), abstract(atom.right))
        return operands.setdefault(atom, affine.symbol(len(operands)))

    result = abstract(size)
    values = [index_value(b, atom.expr) for atom in operands]
    return b.value(AffineApply(AffineMap(0, (result,), len(values))), *values)


def sizes(b: Builder, extents: Sequence[Size]) -> list[Value]:
    """Operands for a list of sizes, in which the static ones need no op."""
    return [Value.literal(n) if isinstance(n, int) else index_value(b, n) for n in extents]


def empty(
    b: Builder, shape: Sequence[Size], element: ScalarType, encoding: Encoding | None = None
) -> Value:
    return b.value(Empty(element, encoding), *sizes(b, shape))


def generic(
    b: Builder,
    ins: Sequence[Value],
    outs: Sequence[Value],
    maps: Sequence[AffineMap],
    body: Body,
    spelling: Spelling | None = None,
    kernel: Kernel | None = None,
) -> tuple[Value, ...]:
    """A structured op. The loops that no output uses are its reductions."""
    written = {loop for map in maps[len(ins) :] for loop in map.used}
    reductions = tuple(loop not in written for loop in range(maps[0].dims if maps else 0))
    block = b.block([value.element for value in (*ins, *outs)], body)
    kind = Generic(tuple(maps), reductions, len(ins), spelling, kernel)
    return b.add(kind, [*ins, *outs], [block])


def elementwise(
    b: Builder,
    ins: Sequence[Value],
    element: ScalarType,
    body: Callable[..., Value],
    shape: Sequence[Size] | None = None,
    maps: Sequence[AffineMap] | None = None,
) -> Value:
    """A new tensor of ``body(*elements)``. By default it has the first tensor's shape, and the
    maps are identities, or empty for operands of rank 0."""
    if shape is None:
        shape = max((value.shape for value in ins), key=len)
    whole = AffineMap.identity(len(shape))
    if maps is None:
        maps = [whole if value.shape else AffineMap(len(shape), ()) for value in ins]
    out = empty(b, shape, element)
    return generic(b, ins, [out], [*maps, whole], lambda *args: [body(*args[:-1])])[0]


def generate(
    b: Builder, shape: Sequence[Size], element: ScalarType, body: Callable[..., Value]
) -> Value:
    """A new tensor of ``body(*indices)``."""
    loops = range(len(shape))
    return elementwise(b, [], element, lambda: body(*(b.value(LoopIndex(n)) for n in loops)), shape)


def fill(b: Builder, value: Value, out: Value) -> Value:
    rank = len(out.shape)
    spelling = Spelling("linalg.fill")
    maps = [AffineMap(rank, ()), AffineMap.identity(rank)]
    return generic(b, [value], [out], maps, lambda x, _: [convert(b, x, out.element)], spelling)[0]


def copy(b: Builder, source: Value) -> list[Value]:
    return [elementwise(b, [source], source.element, lambda x: x)]


def full(b: Builder, shape: Sequence[Size], element: ScalarType, number: complex) -> Value:
    return fill(b, constant(b, element, number), empty(b, shape, element))


def extract(b: Builder, source: Value, at: Sequence[Value | int]) -> Value:
    indices = [index_value(b, i) if isinstance(i, int) else convert(b, i, INDEX) for i in at]
    return b.value(Extract(), source, *indices)


def reshape(b: Builder, source: Value, shape: Sequence[Size]) -> Value:
    return source if source.shape == tuple(shape) else b.value(Reshape(), source, *sizes(b, shape))


def check(b: Builder, needed: Requirement, about: str = "") -> None:
    """Assert what is not certain, with a message that gives both sizes."""
    if not needed.is_certain:
        sides = index_value(b, needed.left), index_value(b, needed.right)
        holds = compare(b, "eq" if needed.exact else "sle", *sides)
        message = f"{about}: {needed.message}" if about else needed.message
        is_static = isinstance(needed.left, int) and isinstance(needed.right, int)
        ending = needed.ending.format(needed.left, needed.right) if is_static else needed.ending
        b.add(Assert(message + ending), [holds])


def assert_equal(b: Builder, left: Size, right: Size, message: str) -> None:
    check(b, Requirement.equal(left, right, message))


def assert_shape(b: Builder, shape: Sequence[Size], wanted: Sequence[Size], message: str) -> None:
    for left, right in zip(shape, wanted):
        assert_equal(b, left, right, message)


def cast(b: Builder, source: Value, declared: Type) -> Value:
    """``source`` with the static extents of a compatible type, which are checked at run time."""
    shape = [new if isinstance(new, int) else old for old, new in zip(source.shape, declared.shape)]
    for axis, (old, new) in enumerate(zip(source.shape, shape)):
        if old != new:
            assert_equal(b, old, new, f"dimension {axis} is not that of {declared}")
    return reshape(b, source, shape)


def _window(b: Builder, offsets: Sequence[Size], shape: Sequence[Size]) -> list[Value]:
    return sizes(b, [*offsets, *shape, *[1] * len(shape)])


def extract_slice(
    b: Builder, source: Value, offsets: Sequence[Size], shape: Sequence[Size]
) -> Value:
    return b.value(ExtractSlice(), source, *_window(b, offsets, shape))


def insert_slice(b: Builder, source: Value, into: Value, offsets: Sequence[Size]) -> Value:
    return b.value(InsertSlice(), source, into, *_window(b, offsets, source.shape))


def insert(b: Builder, element: Value, into: Value, at: Sequence[Size]) -> Value:
    return b.value(Insert(), element, into, *(index_value(b, i) for i in at))


def pad(
    b: Builder, source: Value, value: Value, low: Sequence[Size], high: Sequence[Size]
) -> Value:
    return b.value(Pad(), source, value, *sizes(b, [*low, *high]))


def pack(
    b: Builder, source: Value, tiles: dict[int, Size], outer: Sequence[int], padding: Value | None
) -> Value:
    kind = Pack(tuple(tiles), tuple(outer))
    out = empty(b, kind.packed_shape(source.shape, tiles), source.element)
    return b.value(kind, source, out, *sizes(b, list(tiles.values())), *filter(None, [padding]))


def unpack(
    b: Builder, source: Value, tiles: dict[int, Size], outer: Sequence[int], shape: Sequence[Size]
) -> Value:
    out = empty(b, shape, source.element)
    kind = Unpack(tuple(tiles), tuple(outer))
    return b.value(kind, source, out, *sizes(b, list(tiles.values())))


def loop(
    b: Builder, count: Size, carried: Sequence[Value], body: Body, step: int = 1
) -> tuple[Value, ...]:
    """``scf.for`` from zero. ``body`` takes the counter and the carried values, and returns the
    next ones, which must keep their shapes; so do the results."""
    bounds = [index_value(b, size) for size in (0, count, step)]

    def keep_shapes(values: Sequence[Value]) -> list[Value]:
        return [reshape(b, value, first.shape) for value, first in zip(values, carried)]

    types = [INDEX, *(value.type for value in carried)]
    block = b.block(types, lambda counter, *args: keep_shapes(body(counter, *keep_shapes(args))))
    return tuple(keep_shapes(b.add(For(), [*bounds, *carried], [block])))


def sized_by(value: Value, ops: Container[Op]) -> bool:
    """Whether an extent of ``value`` is known only once one of ``ops`` has run."""
    symbols = (leaf for leaf in index.leaves(*value.shape) if isinstance(leaf, Symbol))
    return any(symbol.source.owner in ops for symbol in symbols)


def dispatch(
    b: Builder, body: Callable[[], Sequence[Value]], kind: Kind | None = None
) -> tuple[Value, ...]:
    block = b.block([], body)
    extents = [extent for value in block.results for extent in value.shape]
    return b.add(kind or Dispatch(), sizes(b, extents), [block])
