"""How much of a model's error each of its weights causes, measured by switching its loss on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ircomp import lib
from ircomp.analysis.access import volume
from ircomp.analysis.bodies import has_windows
from ircomp.calibration.programs import results_of, running, shown, with_accessor
from ircomp.calibration.samples import Call
from ircomp.ir import F32, Array, Block, Function, Module, Op, TensorType, Value
from ircomp.lib.formula import Term
from ircomp.lib.tensor import Tensor
from ircomp.ops.builder import Builder
from ircomp.ops.control import GlobalLoad, GlobalStore
from ircomp.passes.precision import Lowerer
from ircomp.report.compare import difference
from ircomp.targets import Options
from ircomp.targets.calibration import weights_key

_SWITCHES = "calibration.switches"
#: Up to so many weights are measured one by one.
_MOST_ALONE = 48
#: More are measured by kind, and in so many runs of neighbours.
_RUNS = 12


class Layer(NamedTuple):
    """Weights that lose, with all the products and lookups that read them."""

    key: str
    name: str
    shape: tuple[int, ...]
    bits: int
    #: Whether it may have under 8 bits, which a table and a convolution's filters may not.
    has_groups: bool

    @property
    def size(self) -> int:
        return volume(self.shape)


def error_of(found: Sequence[Array], expected: Sequence[Array]) -> float:
    """The largest among the results that are floats, or else among all. It is at most 1."""
    pairs = [*zip(found, expected)]
    pairs = [(a, b) for a, b in pairs if "float" in b.dtype.name] or pairs
    errors = (difference(a, b).norm if a.shape == b.shape else 1 for a, b in pairs)
    return max((error if error < 1 else 1 for error in errors), default=0)


class _Switcher(Lowerer):
    """Computes each lossy result both ways. A global has a switch for each layer."""

    def __init__(self, options: Options, count: int) -> None:
        super().__init__(options)
        self.type = TensorType((count,), F32)
        self.layers: dict[str, Layer] = {}

    def function(self, function: Function) -> Function:
        self.outermost = function.body
        return super().function(function)

    def body(self, block: Block, args: Sequence[Value]) -> list[Value]:
        if block is self.outermost:
            self.switches = Tensor(self, self.value(GlobalLoad(_SWITCHES, self.type)))
        return super().body(block, args)

    def _switch(self, op: Op, weights: Value, bits: int) -> Term:
        data = self.constants[weights]
        name = " of ".join(filter(None, [weights.name, op.location.short if op.location else ""]))
        has_groups = weights not in self.plan.tables and not has_windows(op)
        key = weights_key(data)
        self.layers.setdefault(key, Layer(key, name or key, data.shape, bits, has_groups))
        return self.switches.at([*self.layers].index(key)) > 0

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.lookups:
            is_on = self._switch(op, op.operands[0], self.plan.table_bits(op.operands[0]))
            lossy, exact = (Term(self, value) for value in (*super().visit(op), *self.copy(op)))
            return [is_on.select(lossy, exact).value]
        if not (scheme := self.scheme_of(op)):
            return super().visit(op)
        if not scheme.weights:
            return self.copy(op)
        is_on = self._switch(op, scheme.weights.value, scheme.bits)
        both = (Tensor(self, value) for value in (*super().visit(op), *self.copy(op)))
        return [lib.apply(is_on.select, *both).value]


def _kinds(layers: Sequence[Layer]) -> list[list[int]]:
    """Where layers repeat, those of one role have the same shape, and so do their neighbours."""
    shapes = [None, *(x.shape for x in layers), None]
    kinds = defaultdict(list)
    for number in range(len(layers)):
        kinds[tuple(shapes[number : number + 3])].append(number)
    return list(kinds.values())


class Probe:
    def __init__(self, layers: list[Layer], run: Callable[[Call, Sequence[int]], list[Array]]):
        self.layers = layers
        self._run = run

    def exact(self, call: Call) -> list[Array]:
        return self._run(call, [])

    def squared_errors(self, calls: Sequence[Call], groups: Sequence[Sequence[int]]) -> Array:
        """With only the layers of each group losing."""
        expected = list(map(self.exact, calls))
        errors = [
            [error_of(self._run(call, group), exact) for call, exact in zip(calls, expected)]
            for group in shown(groups, "measuring layers")
        ]
        return np.square(errors).reshape(len(groups), len(calls)).mean(1)  # type: ignore[no-any-return]

    def shares(self, calls: Sequence[Call]) -> Array:
        """The squared error of each layer. Small errors are independent, so these add up. Of many
        layers, each is estimated from its kind's mean and from how its run compares with others."""
        count = len(self.layers)
        kinds = _kinds(self.layers)
        if count <= max(_MOST_ALONE, len(kinds) + _RUNS):
            return self.squared_errors(calls, [[number] for number in range(count)])
        runs = [run.tolist() for run in np.array_split(np.arange(count), _RUNS)]
        measured = self.squared_errors(calls, [*runs, *kinds])
        shares = np.ones(count)
        for _ in range(2):
            for group, total in zip([*runs, *kinds], measured):
                shares[group] *= total / (shares[group].sum() or 1)
        return shares


@contextmanager
def probing(module: Module, options: Options) -> Iterator[Probe]:
    """``module`` has been through the passes before ``lower-precision``."""

    def store(b: Builder, switches: Value) -> Sequence[Value]:
        return b.add(GlobalStore(_SWITCHES), [switches])

    def run(call: Call, group: Sequence[int]) -> list[Array]:
        switches = np.isin(np.arange(most), group).astype(np.float32)
        return results_of(program, call, partial(program.numeric[_SWITCHES], switches))

    most = sum(1 for function in module.functions for _ in function.body.walk()) + 1
    switcher = _Switcher(options, most)
    switched = switcher.module(module)
    switched = replace(switched, globals={**switched.globals, _SWITCHES: switcher.type})
    with running(with_accessor(switched, _SWITCHES, [switcher.type], store)) as program:
        yield Probe(list(switcher.layers.values()), run)
