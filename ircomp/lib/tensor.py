"""A tensor value with NumPy's habits: operators, broadcasting, reductions and views."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from ircomp.ir import INDEX, AffineMap, ScalarType, Size, Value, affine
from ircomp.lib.formula import Term, compute, loop_index, size_term
from ircomp.ops import build
from ircomp.ops.builder import Builder, require
from ircomp.ops.structured import Generic
from ircomp.ops.tensor import Insert

Formula: TypeAlias = Callable[..., Term]


def _operator(
    formula: Formula, swapped: bool = False
) -> Callable[[Tensor, Tensor | float], Tensor]:
    def method(self: Tensor, other: Tensor | float) -> Tensor:
        if isinstance(other, Tensor):
            return apply(formula, self, other)
        return apply(lambda x: formula(x.like(other), x) if swapped else formula(x, other), self)

    return method


@dataclass(frozen=True, slots=True, eq=False)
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
    def element(self) -> ScalarType:
        return self.value.element

    def like(self, value: Value) -> Tensor:
        return Tensor(self.b, value, self.unsigned)

    def axis(self, axis: int) -> int:
        """Negative axes count from the end."""
        require(-self.rank <= axis < self.rank, f"{self.value.type} has no axis {axis}")
        return axis % self.rank

    __add__, __radd__ = _operator(Term.__add__), _operator(Term.__add__, swapped=True)
    __sub__, __rsub__ = _operator(Term.__sub__), _operator(Term.__sub__, swapped=True)
    __mul__, __rmul__ = _operator(Term.__mul__), _operator(Term.__mul__, swapped=True)
    __truediv__ = _operator(Term.__truediv__)

    def to(self, element: ScalarType, unsigned: bool = False) -> Tensor:
        """As NumPy's ``astype``."""
        if element is self.element:
            return Tensor(self.b, self.value, unsigned)
        return apply(lambda x: x.cast(element, unsigned), self)

    def reshape(self, shape: Sequence[Size]) -> Tensor:
        return self.like(build.reshape(self.b, self.value, shape))

    def transpose(self, order: Sequence[int]) -> Tensor:
        require(sorted(order) == list(range(self.rank)), f"{list(order)} is not an order of axes")
        if list(order) == sorted(order):
            return self
        shape, source = [self.shape[axis] for axis in order], AffineMap.select(self.rank, order)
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
        found = formula(*(Term(b, arg, x.unsigned) for arg, (x, _) in zip(args, inputs)))
        terms.extend([found] if isinstance(found, Term) else found)
        return [term.value for term in terms]

    block = b.block([x.element for x, _ in inputs], body)
    outs = [build.empty(b, shape, term.type) for term in terms]
    maps = (*(map for _, map in inputs), *[AffineMap.identity(len(shape))] * len(outs))
    block = replace(block, args=(*block.args, *(Value(term.type) for term in terms)))
    kind = Generic(maps, (False,) * len(shape), len(inputs))
    results = b.add(kind, [*(x.value for x, _ in inputs), *outs], [block])
    return [Tensor(b, value, term.unsigned) for value, term in zip(results, terms)]


def generate(b: Builder, shape: Sequence[Size], formula: Formula) -> Tensor:
    """A tensor of ``formula(*indices)``."""
    return structured(
        b, [], shape, lambda: formula(*(loop_index(b, n) for n in range(len(shape))))
    )[0]


def broadcast_shape(*tensors: Tensor) -> list[Size]:
    rank = max(x.rank for x in tensors)
    extents = zip(*([*[1] * (rank - x.rank), *x.shape] for x in tensors))
    return [next((n for n in choices if n != 1), 1) for choices in extents]


def broadcast_map(x: Tensor, shape: Sequence[Size]) -> tuple[Tensor, AffineMap]:
    """How loops over ``shape`` read ``x``."""
    loops = range(len(shape) - x.rank, len(shape))
    results = (0 if n == 1 else affine.dim(loop) for loop, n in zip(loops, x.shape))
    return x, AffineMap(len(shape), tuple(results))


def apply(formula: Formula, *tensors: Tensor) -> Tensor:
    """``formula`` of an element of each tensor, which are broadcast against each other."""
    shape = broadcast_shape(*tensors)
    return structured(tensors[0].b, [broadcast_map(x, shape) for x in tensors], shape, formula)[0]


def reduce_axes(
    x: Tensor,
    axes: Sequence[int],
    combine: Formula,
    start: float,
    element: ScalarType | None = None,
) -> Tensor:
    """``combine(total, term)`` along ``axes``, which the result keeps with an extent of 1."""
    b, summed, element = x.b, set(map(x.axis, axes)), element or x.element
    kept = AffineMap.select(x.rank, [axis for axis in range(x.rank) if axis not in summed])

    def formula(term: Term, total: Term) -> Term:
        term = Term(b, term.value, x.unsigned).cast(element, x.unsigned)
        return combine(Term(b, total.value, x.unsigned), term)

    first = build.full(b, kept(x.shape), element, start)
    total = compute(b, [x.value], first, [AffineMap.identity(x.rank), kept], formula)
    return x.like(total).reshape([1 if axis in summed else n for axis, n in enumerate(x.shape)])
