"""A random program under construction. Zero is always the plainest choice, so failures shrink."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ircomp.analysis.access import as_int
from ircomp.frontends import mlir
from ircomp.interp.scalars import wrapped
from ircomp.ir import Block, Function, Leaf, Module, Size, Value, index
from ircomp.ir.types import INDEX, SCALAR_TYPES, Array, ScalarType, TensorType
from ircomp.ops import build
from ircomp.ops.builder import Builder

T = TypeVar("T")
#: Given ``n``, chooses a number below it.
Choose = Callable[[int], int]

FLOATS = [SCALAR_TYPES[name] for name in ["f32"] * 7 + ["f16", "bf16", "f64"]]
INTEGERS = [SCALAR_TYPES[f"i{bits}"] for bits in (32, 8, 8, 8, 8, 32, 16, 64, 4, 2, 1)]
MOST_ELEMENTS = 12_000
#: Small ones, and those around the edges of vectors and tiles.
_EXTENTS = [2, 1, *range(3, 10), 12, 13, 15, 16, 17, 24, 25, 31, 32, 33, 48, 49, 64, 65]
_EXTENTS += [97, 128, 257]
#: Each program prefers one set of these, so that rare extents meet each other.
_FAVOURITES = [[], [], [1], [1, 2], [0, 1, 3], *[[8, 16, 32]] * 2, [4], [9, 17], [1, 2100, 5000]]


@dataclass(frozen=True, slots=True, eq=False)
class Case:
    """A module, and arguments for its function ``main``."""

    module: Module
    arguments: tuple[Array, ...]

    def __repr__(self) -> str:
        listed = ", ".join(f"{x.dtype}{list(x.shape)}" for x in self.arguments)
        return f"\n// Arguments: {listed}\n{self.module}"


class Draft(Builder):
    def __init__(self, choose: Choose) -> None:
        super().__init__()
        self.below = choose
        self.arguments: dict[Value, Array] = {}
        #: The tensors in scope that later ops may use.
        self.pool: list[Value] = []
        self._symbols: dict[Leaf, Size] = {}
        #: Whether extents are dynamic, by their value, so that equal ones mostly agree.
        self._dynamic: dict[int, bool] = {}
        self._dynamism = self.pick([0, 0, 0, 30, 60, 100])
        self._favourites = self.pick(_FAVOURITES)
        self._special = self.chance(15)
        self._random = np.random.default_rng(self.below(100))

    # Choices

    def pick(self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]

    def chance(self, percent: int) -> bool:
        return percent > 0 and self.below(100) >= 100 - percent

    def shuffled(self, items: Sequence[T], percent: int = 100) -> list[T]:
        rest = list(items)
        return [rest.pop(self.below(len(rest))) for _ in items] if self.chance(percent) else rest

    def extent(self, most: float) -> int:
        if self.chance(6):  # Kernels have versions of their own for a dynamic extent of one.
            return 1
        if self._favourites and self.chance(35):
            return min(self.pick(self._favourites), max(int(most), 1))
        return self.pick([n for n in _EXTENTS if n <= max(most, 1)])

    def extents(self, rank: int, volume: float = MOST_ELEMENTS) -> list[int]:
        shape: list[int] = []
        for left in reversed(range(rank)):
            shape.insert(0, self.extent(volume / 3**left / max(math.prod(shape), 1)))
        return shape

    def element_type(self) -> ScalarType:
        return self.pick(INTEGERS if self.chance(35) else FLOATS)

    # Operands

    def shape(self, value: Value) -> list[int]:
        """The extents that ``value`` has for this case's arguments."""
        return [as_int(index.substitute(extent, self._symbols)) for extent in value.shape]

    def data(self, shape: Sequence[int], type: ScalarType) -> Array:
        if type.kind == "int":
            most = 2 ** self.pick([min(type.bits, 8) - 1, type.bits - 1, 1])
            data = self._random.integers(-most, most, shape)
            extreme = np.where(data < 0, -most, most - 1)
            return wrapped(np.where(self._random.random(shape) < 0.1, extreme, data), type)
        floats = np.array(self._random.normal(size=shape))
        if self._special and floats.size and self.chance(50):
            special = self._random.choice([np.nan, np.inf, -np.inf, -0.0, 0.0, 100, -100], 2)
            floats.flat[self._random.integers(floats.size, size=2)] = special
        return floats.astype(type.dtype)

    def _is_dynamic(self, extent: int) -> bool:
        if extent not in self._dynamic:
            self._dynamic[extent] = self.chance(self._dynamism)
        return self._dynamic[extent] != self.chance(self._dynamism // 10)

    def argument(self, data: Array, type: ScalarType, scalar: bool = False) -> Value:
        shape = tuple(Leaf("?").expr if self._is_dynamic(n) else n for n in data.shape)
        value = Value.fresh(type if scalar else TensorType(shape, type))
        for extent, n in zip(value.shape, data.shape):
            self._symbols |= dict.fromkeys(index.leaves(extent), n)
        self.arguments[value] = data
        return value

    def size(self, extent: int) -> Size:
        """An extent that comes from data."""
        size = self.argument(np.asarray(extent, np.int64), INDEX, scalar=True).size
        self._symbols |= dict.fromkeys(index.leaves(size), extent)
        return size

    def given(self, data: Array, type: ScalarType) -> Value:
        """An argument or a constant."""
        if self.chance(35):
            return build.constant(self, TensorType(data.shape, type), data)
        return self.argument(data, type)

    def number(self, type: ScalarType) -> Value:
        data = self.data((), type)
        if self.chance(25):
            return self.argument(data, type, scalar=True)
        return build.constant(self, type, data)

    def operand(self, shape: Sequence[int], type: ScalarType) -> Value:
        """A tensor that exists already, or a new one."""
        fitting = [v for v in self.pool if v.element is type and self.shape(v) == list(shape)]
        if fitting and self.chance(60):
            return self.pick(fitting)
        if self.chance(4):
            return build.fill(self, self.number(type), build.empty(self, shape, type))
        self.pool.insert(0, self.given(self.data(shape, type), type))
        return self.pool[0]

    def filled(self, shape: Sequence[Size], type: ScalarType, number: float) -> Value:
        """One fill serves as the ``outs`` of many ops, as in exported models."""
        key = (tuple(shape), type, number)
        return build.once(self, key, lambda: build.full(self, shape, type, number))

    def finish(self, results: Sequence[Value]) -> Case:
        body = Block(tuple(self.arguments), tuple(self.ops), tuple(results))
        module = mlir.parse("func.func @main() { return }").with_functions([Function("main", body)])
        return Case(mlir.parse(str(module)), tuple(self.arguments.values()))
