"""A random program under construction. Zero is always the plainest choice, so failures shrink."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ircomp.analysis.access import as_int
from ircomp.frontends import mlir
from ircomp.interp.scalars import wrapped
from ircomp.ir import DYNAMIC, I1, Block, Function, Leaf, Module, Size, Type, Value, index
from ircomp.ir.core import INITIALIZER
from ircomp.ir.types import INDEX, SCALAR_TYPES, Array, ScalarType, TensorType
from ircomp.ops import build
from ircomp.ops.builder import Builder
from ircomp.ops.control import GlobalStore
from ircomp.ops.rewrite import without_dead_ops
from ircomp.ops.writer import write_module
from ircomp.testing.case import Call, Case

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

_SPECIAL = [np.nan, np.inf, -np.inf, -0.0, 0.0, 100, -100]
#: How many tokens later calls bring: mostly one, and at times more than a cache has room for.
_LENGTHS = [1, 1, 1, 1, 2, 5, 17, 40, 70, 0]


class Draft(Builder):
    def __init__(self, choose: Choose) -> None:
        super().__init__()
        self.choose_with(choose)
        self.arguments: dict[Value, Array] = {}
        #: How to make each argument for a later call.
        self._again: dict[Value, Callable[[], Array]] = {}
        self.results: list[Value] = []
        self.globals: dict[str, Type] = {}
        self.callees: list[Function] = []
        self._first_values: dict[str, Array] = {}
        self._has_conditions = False
        #: The tensors in scope that later ops may use.
        self.pool: list[Value] = []
        self._symbols: dict[Leaf, Size] = {}
        #: Whether extents are dynamic, by their value, so that equal ones mostly agree.
        self._dynamic: dict[int, bool] = {}
        self._dynamism = self.pick([0, 0, 0, 30, 60, 100])
        self._favourites = self.pick(_FAVOURITES)
        self._special = self.chance(45)
        self._usual_extent = 0

    # Choices

    def choose_with(self, choose: Choose) -> None:
        self.below = choose
        self.random = np.random.default_rng(choose(2**16))

    def pick(self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]

    def chance(self, percent: int) -> bool:
        return percent > 0 and self.below(100) >= 100 - percent

    def shuffled(self, items: Sequence[T], percent: int = 100) -> list[T]:
        rest = list(items)
        return [rest.pop(self.below(len(rest))) for _ in items] if self.chance(percent) else rest

    def prefer_equal_extents(self, percent: int) -> None:
        """In that share of programs. Types then no longer show that two axes were confused."""
        self._usual_extent = self.pick([3, 2, 4]) if self.chance(percent) else 0

    def prefer_empty_tensors(self, percent: int) -> None:
        if self.chance(percent):
            self._favourites, self._usual_extent = [0, 0, 0, 1], 0

    def extent(self, most: float) -> int:
        if self._usual_extent and not self.chance(6):
            return min(self._usual_extent, max(int(most), 1))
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
            data = self.random.integers(-most, most, shape)
            extreme = np.where(data < 0, -most, most - 1)
            return wrapped(np.where(self.random.random(shape) < 0.1, extreme, data), type)
        floats = np.array(self.random.normal(size=shape))
        if self.chance(12):  # Ties, and zeros of both signs.
            floats = np.array(np.round(floats * 2) / 2)
        if self._special and floats.size and self.chance(50):
            special = self.random.choice(_SPECIAL, count := self.pick([2, 4]))
            floats.flat[self.random.integers(floats.size, size=count)] = special
        return floats.astype(type.dtype)

    def _is_dynamic(self, extent: int) -> bool:
        if extent not in self._dynamic:
            self._dynamic[extent] = self.chance(self._dynamism)
        return self._dynamic[extent] != self.chance(self._dynamism // 10)

    def argument(self, data: Array, type: ScalarType, scalar: bool = False) -> Value:
        shape = tuple(DYNAMIC if self._is_dynamic(n) else n for n in data.shape)
        value = self._argument(data, type if scalar else TensorType(shape, type))
        self._again[value] = lambda: self.random.permutation(data.ravel()).reshape(data.shape)
        return value

    def sequence(self, shape: Sequence[int], axis: int, type: ScalarType) -> Value:
        """An argument whose extent along ``axis`` differs from call to call."""
        before, after = shape[:axis], shape[axis + 1 :]
        value = self._argument(self.data(shape, type), TensorType((*before, DYNAMIC, *after), type))
        self._again[value] = lambda: self.data(
            [*before, self.random.choice(_LENGTHS), *after], type
        )
        return value

    def condition(self, percent: int) -> Value:
        """An argument that is true in the first call, and in that share of the later ones."""
        value = self._argument(np.asarray(True), I1)
        self._again[value] = lambda: np.asarray(self.random.integers(100) < percent)
        self._has_conditions = True
        return value

    def _argument(self, data: Array, type: Type) -> Value:
        value = Value.fresh(type)
        for extent, n in zip(value.shape, data.shape):
            self._symbols |= dict.fromkeys(index.leaves(extent), n)
        self.arguments[value] = data
        return value

    def variable(self, type: Type) -> str:
        """A new global. At times an initializer gives it its first value."""
        name = f"state{len(self.globals)}"
        self.globals[name] = type
        if type.element is not INDEX and self.chance(30):
            shape = [n if isinstance(n, int) else 0 for n in type.shape]
            self._first_values[name] = self.data(shape, type.element)
        return name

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

    # The case

    def _initializer(self) -> Function:
        b = Builder()
        for name, data in self._first_values.items():
            type = TensorType(data.shape, self.globals[name].element)
            b.add(GlobalStore(name), [build.constant(b, type, data)])
        return Function(INITIALIZER, Block((), tuple(b.ops), ()), False, None, True)

    def _later_call(self, args: Sequence[Value]) -> Call:
        context = 1 if self.chance(20) else 0
        if self.chance(15):
            return Call(None, context)
        return Call(tuple(self._again[arg]() for arg in args), context)

    def finish(self, results: Sequence[Value]) -> Case:
        body = without_dead_ops(Block((), tuple(self.ops), tuple(dict.fromkeys(results))))
        used = {*body.results, *(value for op in body.ops for value in op.inputs)}
        args = tuple(arg for arg in self.arguments if arg in used)
        functions = [self._initializer()] if self._first_values else []
        functions += [*self.callees, Function("main", replace(body, args=args))]
        module = Module(tuple(functions), write_module, self.globals)
        calls = self.pick([2, 4, 6, 9]) if self.globals else 3 if self._has_conditions else 0
        later = tuple(self._later_call(args) for _ in range(calls))
        return Case(mlir.parse(str(module)), tuple(self.arguments[arg] for arg in args), later)
