"""Gathering the moments of each product's input, in globals that compiled code adds to."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ircomp import lib
from ircomp.calibration.fits import Moments, fit_of
from ircomp.calibration.programs import before_lowering, results_of, running, shown, with_accessor
from ircomp.calibration.samples import Call
from ircomp.ir import F32, Array, Function, Module, Op, Type, Value, index
from ircomp.ir.data import Data
from ircomp.ir.types import static_shape
from ircomp.lib.contraction import einsum_text
from ircomp.lib.formula import Term
from ircomp.lib.reductions import sum_of
from ircomp.lib.tensor import Tensor
from ircomp.ops.builder import Builder
from ircomp.ops.control import GlobalLoad, GlobalStore
from ircomp.passes.precision import Lowerer
from ircomp.plan.precision import Activations
from ircomp.targets import Options
from ircomp.targets.calibration import InputFit, input_key

_READER = "calibration.moments"
#: The outer products of all inputs have at most so many elements. To that end K is cut into
#: blocks, between which no correlation is seen.
_MOST_ELEMENTS = 1 << 27
_BLOCK_LIMITS = (4096, 2048, 1024, 512, 256, 128, 64, 32)
#: The squared norms of the rows that count.
_LEAST_NORM, _MOST_NORM = 1e-24, 1e36


def _block(depth: int, limit: int) -> int:
    return next(n for n in range(min(depth, limit), 0, -1) if depth % n == 0)


def _moments(x: Tensor, block: int) -> list[Tensor]:
    """Of the rows of a matrix, as ``Moments`` lists them."""

    def reciprocal_norm(square: Term) -> Term:
        counts = (square > _LEAST_NORM) & (square < _MOST_NORM)
        return counts.select(1 / square.math("sqrt"), 0)

    factors = lib.apply(reciprocal_norm, sum_of(x * x, [1]))
    units = lib.apply(lambda v, factor: (factor > 0).select(v * factor, 0), x, factors)
    blocks = x.resized(1, x.shape[1] // block, block)
    return [
        sum_of(lib.apply(lambda f: (f > 0).select(f.like(1), 0), factors), [0, 1], keep=False),
        sum_of(factors * factors, [0, 1], keep=False),
        sum_of(units * factors, [0], keep=False).reshape(blocks[1:]),
        einsum_text("rbi,rbj->bij", [units.reshape(blocks)] * 2),
    ]


class _Watcher(Lowerer):
    """Leaves each product exact. Those with the same weights or the same input share their sums."""

    def __init__(self, options: Options, limit: int) -> None:
        super().__init__(options)
        self.limit = limit
        self.variables = dict[str, Type]()
        #: The shape of K for each set of sums, and which set each ``input_key`` has.
        self.shapes: list[tuple[int, ...]] = []
        self.numbers: dict[str, int] = {}
        #: For each set, the weights whose scales span all of K, with their axes of K.
        self.bytewise: dict[int, dict[str, tuple[Data, list[int]]]] = defaultdict(dict)

    def function(self, function: Function) -> Function:
        self.added: dict[tuple[object, ...], list[int]] = {}
        return super().function(function)

    def visit(self, op: Op) -> Sequence[Value]:
        scheme = self.scheme_of(op)
        weights = scheme.weights if scheme and scheme.bits <= 8 else None
        if scheme and weights and (found := self.input_of(op, weights)):
            x, x_axes, w_axes = found
            data = self.constants[weights.value]
            self._watch(x, x_axes, key := input_key(data, w_axes))
            if scheme.activations is Activations.BYTES:
                self.bytewise[self.numbers[key]][key] = data, w_axes
        return self.copy(op)

    def _watch(self, x: Value, axes: list[int], key: str) -> None:
        shape = tuple(static_shape(x.tensor.resized([x.shape[axis] for axis in axes])))
        added = self.added.setdefault((x, *axes), [])
        number = self.numbers.setdefault(key, added[0] if added else len(self.shapes))
        if number == len(self.shapes):
            self.shapes.append(shape)
        if number in added:
            return
        added.append(number)
        others = [axis for axis in range(len(x.shape)) if axis not in axes]
        count = index.product(x.shape[axis] for axis in others)
        depth = math.prod(shape)
        rows = Tensor(self, x).to(F32).transpose([*others, *axes]).reshape([count, depth])
        for field, part in zip(Moments._fields, _moments(rows, _block(depth, self.limit))):
            name = f"{_READER}.{number}.{field}"
            self.variables[name] = part.value.type
            total = part + part.like(self.value(GlobalLoad(name, part.value.type)))
            self.add(GlobalStore(name), [total.value])


def _watched(module: Module, options: Options) -> tuple[Module, _Watcher]:
    def elements(limit: int) -> int:
        return sum(depth * _block(depth, limit) for depth in map(math.prod, watcher.shapes))

    def read(b: Builder) -> list[Value]:
        return [b.value(GlobalLoad(*item)) for item in watcher.variables.items()]

    watcher = _Watcher(options, _BLOCK_LIMITS[0])
    watched = watcher.module(module)
    limit = next((n for n in _BLOCK_LIMITS if elements(n) <= _MOST_ELEMENTS), _BLOCK_LIMITS[-1])
    if limit != watcher.limit:
        watcher = _Watcher(options, limit)
        watched = watcher.module(module)
    watched = replace(watched, globals={**watched.globals, **watcher.variables})
    return with_accessor(watched, _READER, [], read), watcher


def _totals(module: Module, calls: Sequence[Call]) -> list[Array]:
    totals: list[Array] = []
    with running(module) as program:
        for call in shown(calls, "calibrating"):
            results_of(program, call)
            parts = program.numeric[_READER]()
            for total, part in zip(totals, parts):
                total += part
            totals = totals or list(parts)
            del parts
    return totals


def _taken(totals: list[Array]) -> Iterator[Moments]:
    """Each is let go as soon as its fit is made."""
    while totals:
        yield Moments(*(totals.pop(0) for _ in Moments._fields))


def fits_of(module: Module, options: Options, calls: Sequence[Call]) -> dict[str, InputFit]:
    """Untrimmed, a last layer sees every token and not just the one that the result needs."""
    watched, watcher = _watched(before_lowering(module, options, "trim-unread"), options)
    if not watcher.shapes:
        return {}
    totals = _totals(watched, calls)
    weights = ([*watcher.bytewise[number].values()] for number in range(len(watcher.shapes)))
    fits = list(map(fit_of, _taken(totals), shown(watcher.shapes, "fitting"), weights))
    return {key: fit for key, number in watcher.numbers.items() if (fit := fits[number])}
