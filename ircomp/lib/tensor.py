"""A tensor value with NumPy's habits: operators, broadcasting, reductions and views."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import TypeAlias

import numpy as np

from ircomp.errors import Error
from ircomp.ir import (
    I1,
    I32,
    I64,
    INDEX,
    AffineMap,
    Array,
    ScalarType,
    Size,
    TensorType,
    Value,
    affine,
    index,
)
from ircomp.ir.data import Data
from ircomp.ir.types import static_shape
from ircomp.lib.folding import SHAPE_LIKE, element_of
from ircomp.lib.formula import Term, loop_index, size_term
from ircomp.ops import build
from ircomp.ops.builder import Builder, require
from ircomp.ops.movement import ExtractSlice
from ircomp.ops.scalar import Constant, constant_of
from ircomp.ops.structured import Generic
from ircomp.ops.tensor import FromElements, Insert
from ircomp.records import record

#: The most pieces that a list may have, such as the sizes of a split.
_LONGEST_LIST = 4096

Formula: TypeAlias = Callable[..., Term]


def _operator(
    formula: Formula, swapped: bool = False
) -> Callable[[Tensor, Tensor | float], Tensor]:
    def method(self: Tensor, other: Tensor | float) -> Tensor:
        if isinstance(other, Tensor):
            return apply(formula, self, other)
        return apply(lambda x: formula(x.like(other), x) if swapped else formula(x, other), self)

    return method


@record(eq=False)
class Tensor:
    """Each operation adds its ops to ``b``. The IR's integers have no sign, so it is kept here."""

    b: Builder
    value: Value
    unsigned: bool = False

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.value.shape

    @property
    def rank(self) -> int:
        return len(self.value.shape)

    @property
    def data(self) -> Array | None:
        """The elements, if this is a constant."""
        return constant_of(self.value)

    @property
    def element(self) -> ScalarType:
        return self.value.element

    def like(self, value: Value) -> Tensor:
        return Tensor(self.b, value, self.unsigned)

    def axis(self, axis: int) -> int:
        """Negative axes count from the end."""
        rank = self.rank
        if not -rank <= axis < rank:
            raise Error(f"{self.value.type} has no axis {axis}")
        return axis % rank

    __add__, __radd__ = _operator(Term.__add__), _operator(Term.__add__, swapped=True)
    __sub__, __rsub__ = _operator(Term.__sub__), _operator(Term.__sub__, swapped=True)
    __mul__, __rmul__ = _operator(Term.__mul__), _operator(Term.__mul__, swapped=True)
    __truediv__, __rtruediv__ = _operator(Term.__truediv__), _operator(Term.__truediv__, True)

    def to(self, element: ScalarType, unsigned: bool = False) -> Tensor:
        """As NumPy's ``astype``."""
        if element is self.element:
            return Tensor(self.b, self.value, unsigned)
        return apply(lambda x: x.cast(element, unsigned), self)

    def reshape(self, shape: Sequence[Size]) -> Tensor:
        return self.like(build.reshape(self.b, self.value, shape))

    def unsqueeze(self, *axes: int) -> Tensor:
        """The axes count in the result."""
        rank, rest = self.rank + len(axes), iter(self.shape)
        added = {axis % rank for axis in axes if -rank <= axis < rank}
        require(len(added) == len(axes), f"{list(axes)} are not distinct axes of the result")
        return self.reshape([1 if axis in added else next(rest) for axis in range(rank)])

    def without(self, *axes: int) -> list[Size]:
        """The shape, less some axes."""
        dropped = set(map(self.axis, axes))
        return [extent for axis, extent in enumerate(self.shape) if axis not in dropped]

    def resized(self, axis: int, *extents: Size) -> list[Size]:
        """The shape, with some extents in place of one axis."""
        return [*self.shape[: self.axis(axis)], *extents, *self.shape[self.axis(axis) + 1 :]]

    def along(self, axis: int, like: Tensor) -> Tensor:
        """These elements as a list along one axis of ``like``, so that they broadcast against
        it."""
        return self.reshape([index.product(self.shape), *[1] * (like.rank - 1 - like.axis(axis))])

    def slice(self, axis: int, start: Size, count: Size, step: Size = 1) -> Tensor:
        axis = self.axis(axis)
        offsets, steps = (
            [n if a == axis else other for a in range(self.rank)]
            for n, other in ((start, 0), (step, 1))
        )
        if (start, count, step) == (0, self.shape[axis], 1):
            return self
        lists = build.sizes(self.b, [*offsets, *self.resized(axis, count), *steps])
        return self.like(self.b.value(ExtractSlice(), self.value, *lists))

    def broadcast_to(self, shape: Sequence[Size]) -> Tensor:
        if self.shape == tuple(shape):
            return self
        return structured(self.b, [broadcast_map(self, shape)], shape, lambda x: x)[0]

    def transpose(self, order: Sequence[int]) -> Tensor:
        require(sorted(order) == list(range(self.rank)), f"{list(order)} is not an order of axes")
        if list(order) == sorted(order):
            return self
        shape = [self.shape[axis] for axis in order]
        source = AffineMap.select(self.rank, order)
        moved = build.elementwise(
            self.b, [self.value], self.element, lambda x: x, shape, [source.inverse()]
        )
        return self.like(moved)

    def moveaxis(self, axis: int, to: int) -> Tensor:
        order = [other for other in range(self.rank) if other != self.axis(axis)]
        order.insert(self.axis(to), self.axis(axis))
        return self.transpose(order)

    def window(self, offsets: Sequence[Size], shape: Sequence[Size]) -> Tensor:
        return self.like(build.extract_slice(self.b, self.value, offsets, shape))

    def with_window(self, offsets: Sequence[Size], part: Tensor) -> Tensor:
        return self.like(build.insert_slice(self.b, part.value, self.value, offsets))

    def at(self, *place: Term | Size) -> Term:
        """One element. Indices are clamped."""
        return Term(self.b, build.extract(self.b, self.value, self._indices(place)), self.unsigned)

    def at_loops_but(self, axis: int, place: Term) -> Term:
        """In a formula: the element at the loops' indices, but at ``place`` along one axis."""
        return self.at(*(place if n == axis else loop_index(self.b, n) for n in range(self.rank)))

    def with_element(self, place: Sequence[Term | Size], element: Term) -> Tensor:
        return self.like(self.b.value(Insert(), element.value, self.value, *self._indices(place)))

    def _indices(self, place: Sequence[Term | Size]) -> list[Value]:
        return [
            (i.cast(INDEX) if isinstance(i, Term) else size_term(self.b, i)).value for i in place
        ]

    def zeros(self, shape: Sequence[Size] | None = None) -> Tensor:
        return self.like(build.empty(self.b, self.shape if shape is None else shape, self.element))


def structured(
    b: Builder,
    inputs: Sequence[tuple[Tensor, AffineMap]],
    shape: Sequence[Size],
    formula: Callable[..., Term | Sequence[Term]],
) -> list[Tensor]:
    """New tensors of ``shape`` that hold what ``formula`` gives for an element of each input."""
    terms: list[Term] = []

    def body(*args: Value) -> list[Value]:
        found = formula(
            *(Term(b, arg, x.unsigned or x.element is I1) for arg, (x, _) in zip(args, inputs))
        )
        terms.extend([found] if isinstance(found, Term) else found)
        return [term.value for term in terms]

    block = b.block([x.element for x, _ in inputs], body)
    outs = [build.empty(b, shape, term.type) for term in terms]
    maps = (*(map for _, map in inputs), *[AffineMap.identity(len(shape))] * len(outs))
    block = replace(block, args=(*block.args, *(Value(term.type) for term in terms)))
    kind = Generic(maps, (False,) * len(shape), len(inputs))
    results = b.add(kind, [*(x.value for x, _ in inputs), *outs], [block])
    return [
        Tensor(b, value, term.unsigned and term.type is not I1)
        for value, term in zip(results, terms)
    ]


def generate(b: Builder, shape: Sequence[Size], formula: Formula) -> Tensor:
    """A tensor of ``formula(*indices)``."""
    return structured(
        b, [], shape, lambda: formula(*(loop_index(b, n) for n in range(len(shape))))
    )[0]


def constant(b: Builder, data: Array | Data, element: ScalarType, unsigned: bool = False) -> Tensor:
    return Tensor(b, build.constant(b, TensorType(data.shape, element), data), unsigned)


def full(b: Builder, shape: Sequence[Size], element: ScalarType, number: float) -> Tensor:
    return Tensor(b, build.full(b, shape, element, number))


def from_scalars(terms: Sequence[Term], shape: Sequence[Size], element: ScalarType) -> Tensor:
    """There is at least one term."""
    b = terms[0].b
    data = [constant_of(term.value) for term in terms]
    type = TensorType(tuple(shape), element)
    if any(x is None for x in data):
        return Tensor(b, b.value(FromElements(type), *(x.value for x in terms)), terms[0].unsigned)
    return constant(b, np.array(data).reshape(static_shape(type)), element, terms[0].unsigned)


def position_type(extent: Size) -> ScalarType:
    """The narrowest that surely holds the extent, so that a vector has more lanes."""
    return I32 if index.at_most(extent, 2**31 - 1) else I64


def _must_equal(small: Size, large: Size) -> bool:
    """Whether ``small`` is ``large`` cut to a length above 1, and so is 1 only where that is."""
    atom = index.as_atom(small)
    if not isinstance(atom, index.Compound) or atom.operator != "min":
        return False
    limits = {atom.left, atom.right} - {large}
    return len(limits) == 1 and index.at_most(2, limits.pop())


def _common_extent(b: Builder, x: Size, y: Size) -> Size:
    """Two dynamic extents may be equal, or either may turn out to be 1."""
    if x == y or y == 1 or (isinstance(x, int) and x != 1) or _must_equal(y, x):
        return x
    if isinstance(y, int) or x == 1 or _must_equal(x, y):
        return y
    key = ("common extent", frozenset((x, y)))
    if key not in b.available:
        first = size_term(b, x)
        b.available[key] = (common,) = (abs(first.equals(1).select(size_term(b, y), first)).value,)
        b.available.update(
            {("common extent", frozenset((n, common.size))): (common,) for n in (x, y)}
        )
    return b.available[key][0].size


def broadcast_shape(b: Builder, *shapes: Sequence[Size]) -> list[Size]:
    rank = max(map(len, shapes))
    choices = zip(*([*[1] * (rank - len(shape)), *shape] for shape in shapes))
    return [reduce(partial(_common_extent, b), extents) for extents in choices]


def check_stretch(b: Builder, own: Size, extent: Size) -> bool:
    """Assert that ``own`` is 1 or ``extent``. True if only the run can tell which."""
    if own in (1, extent):
        return False
    is_open = not (isinstance(own, int) or _must_equal(own, extent) or extent == 1)
    if is_open:
        given = size_term(b, own)
        own = given.equals(1).select(size_term(b, extent), given).value.size
    build.assert_equal(b, own, extent, "the shapes cannot be broadcast")
    return is_open


def stretched(x: Tensor, axis: int, extent: Size) -> Tensor:
    """``x`` with that extent along an axis, unless its own is known to be 1."""
    own = x.shape[axis]
    if own == extent:
        return x
    step = index.clamp(own - 1, 1) if check_stretch(x.b, own, extent) else 1
    return x if own == 1 else x.slice(axis, 0, extent, step)


def broadcast_map(x: Tensor, shape: Sequence[Size]) -> tuple[Tensor, AffineMap]:
    """How loops over ``shape`` read ``x``."""
    if x.rank > len(shape):
        raise Error(f"{x.value.type} cannot be broadcast to rank {len(shape)}")
    loops = range(len(shape) - x.rank, len(shape))
    for axis, loop in enumerate(loops):
        x = stretched(x, axis, shape[loop])
    results = (affine.dim(loop) if n == shape[loop] else 0 for loop, n in zip(loops, x.shape))
    return x, AffineMap(len(shape), tuple(results))


def apply(formula: Formula, *tensors: Tensor) -> Tensor:
    """``formula`` of an element of each tensor, which are broadcast against each other."""
    shape = broadcast_shape(tensors[0].b, *(x.shape for x in tensors))
    return structured(tensors[0].b, [broadcast_map(x, shape) for x in tensors], shape, formula)[0]


def scalars_of(x: Tensor) -> list[Term]:
    """Each element of a small tensor, as well known as can be."""
    shape = [extent for extent in x.shape if isinstance(extent, int)]
    if len(shape) < x.rank:
        raise Error(f"the length of {x.value.type} must be known when compiling")
    if math.prod(shape) > _LONGEST_LIST:
        raise Error(f"{x.value.type} is too long for a list of sizes")
    found = ((element_of(x.b, x.value, at, floats=True), at) for at in np.ndindex(*shape))
    return [Term(x.b, value, x.unsigned) if value else x.at(*at) for value, at in found]


def is_listed(x: Tensor) -> bool:
    """Whether each element is at hand as a scalar."""
    return isinstance(x.value.kind, Constant | FromElements)


def listed(x: Tensor) -> Tensor:
    """``x`` as a list of scalars, if it is small and they can be worked out."""
    count = index.product(x.shape)
    if is_listed(x) or not isinstance(count, int) or not 0 < count <= SHAPE_LIKE:
        return x
    places = np.ndindex(*static_shape(x.value.type))
    found = [element_of(x.b, x.value, at, floats=True) for at in places]
    terms = [Term(x.b, value, x.unsigned) for value in found if value]
    return from_scalars(terms, x.shape, x.element) if len(terms) == count else x
