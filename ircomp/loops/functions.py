"""The loops of a whole module: each dispatch's launches, in all the versions that it has."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ircomp.analysis.overwrites import storage
from ircomp.analysis.uses import form_of, known_scalar
from ircomp.errors import Error
from ircomp.ir import Block, Function, Kind, Leaf, Module, Op, Size, Symbol, Type, Value, index
from ircomp.loops.dispatch import Launch, lower_dispatch
from ircomp.loops.nodes import Bounds
from ircomp.ops import build
from ircomp.ops.builder import Builder
from ircomp.ops.control import Dispatch
from ircomp.ops.scalar import Constant, is_wide_integer
from ircomp.ops.structured import Generic, Kernel
from ircomp.plan.kernels import DOTS, FEW_COLUMNS, ONE_ROW, dots_bounds, few_columns_bound
from ircomp.plan.memory import is_appended_in_place, is_in_place, planned_buffers, stored_bits
from ircomp.targets import Options


class Version(NamedTuple):
    """Launches for where every one of ``bounds`` is at least zero. They may have been made for
    another dispatch, and ``values`` says what that one's values stand for here."""

    bounds: Bounds
    launches: list[Launch]
    values: dict[Value, Value]


@dataclass(frozen=True, slots=True)
class LoweredFunction:
    function: Function
    module: Module
    buffers: dict[Value, int]
    #: The first version whose bounds hold is run. The last is the general one.
    dispatches: dict[Op, list[Version]]

    @property
    def state(self) -> Mapping[str, Type]:
        return self.module.globals


class _Specializer(Builder):
    """Builds a dispatch again, with ``change`` applied to its kernel."""

    def __init__(self, change: Callable[[Kernel], Kernel | None]) -> None:
        super().__init__()
        self.change = change

    def add(
        self, kind: Kind, operands: Sequence[Value] = (), regions: Sequence[Block] = ()
    ) -> tuple[Value, ...]:
        if isinstance(kind, Generic) and kind.kernel:
            kind = replace(kind, kernel=self.change(kind.kernel))
        return super().add(kind, operands, regions)

    def rebuilt(self, op: Op, known: dict[Leaf, Size]) -> tuple[Op, dict[Value, Value]]:
        """The dispatch with some sizes known, and what each of its outer values stands for."""

        def fixed(value: Value) -> Value:
            if value.is_tensor:  # As a view, it keeps the way that it is stored.
                return build.reshape(self, value, [index.substitute(n, known) for n in value.shape])
            if is_wide_integer(value.type) and not index.leaves(value.size).isdisjoint(known):
                return Value(value.type, size=index.substitute(value.size, known))
            return value

        captures, (body,) = list(map(fixed, op.captures)), op.regions
        closed = Block(op.captures, body.ops, body.results)
        results = build.dispatch(self, lambda: self.inline(closed, captures))
        return self.ops[-1], dict(zip((*captures, *results), (*op.captures, *op.results)))


class _Lowerer:
    """Models repeat their layers, so dispatches that differ only in tensors are lowered once."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._lowered: dict[Hashable, tuple[list[Value], list[Version]]] = {}

    def _special(self, op: Op, general: Sequence[Launch]) -> Iterator[Version]:
        """The versions that the dispatch's kernel asks for."""
        problems = [problem for launch in general for problem, _ in launch.matrices]
        if len(problems) != 1 or not problems[0].parallel or op.has_effect:
            return
        problem, kinds = problems[0], (inner.kind for inner in op.regions[0].ops)
        kernel = next(x.kernel for x in kinds if isinstance(x, Generic) and x.kernel)
        for name in kernel.versions:
            extent = problem.m if name == ONE_ROW else problem.n
            lanes = problem.instruction.lanes(self.options.target)
            if name == DOTS:
                bounds: Bounds = dots_bounds(extent, problem.k, lanes)
                special, values = _Specializer(partial(replace, strategy=DOTS)).rebuilt(op, {})
            elif name == FEW_COLUMNS:
                bounds = (few_columns_bound(extent, problem.vectors * lanes, lanes),)
                special, values = _Specializer(partial(replace, vectors=1)).rebuilt(op, {})
            elif isinstance(symbol := index.as_atom(extent), Symbol):
                bounds = (extent - 1, 1 - extent)
                try:
                    special, values = _Specializer(lambda kernel: None).rebuilt(op, {symbol: 1})
                except Error:  # One of its ops requires another extent.
                    continue
            else:
                continue
            yield Version(bounds, lower_dispatch(special, False, self.options), values)

    def versions(self, op: Op, in_place: bool) -> list[Version]:
        tensors = [value for value in (*op.captures, *op.results) if value.is_tensor]
        key = (
            form_of(op.regions[0]),
            tuple(known_scalar(v) or v for v in op.captures if not v.is_tensor),
            tuple((v.type, stored_bits(v), isinstance(storage(v).kind, Constant)) for v in tensors),
            in_place,
            op if op.has_effect else None,  # Each assertion reports its own location.
        )
        if key not in self._lowered:
            general = lower_dispatch(op, in_place, self.options)
            same = Version((), general, {value: value for value in tensors})
            self._lowered[key] = tensors, [*self._special(op, general), same]
        first, versions = self._lowered[key]
        here = dict(zip(first, tensors))
        return [
            version._replace(values={k: here.get(v, v) for k, v in version.values.items()})
            for version in versions
        ]

    def function(self, function: Function, module: Module) -> LoweredFunction:
        buffers, dispatches = planned_buffers(function.body, list(module.globals)), {}
        for op in function.body.walk():
            if isinstance(op.kind, Dispatch):
                in_place = is_in_place(op, buffers) or is_appended_in_place(op, buffers)
                dispatches[op] = self.versions(op, in_place)
        return LoweredFunction(function, module, buffers, dispatches)


def lower_module(module: Module, options: Options) -> list[LoweredFunction]:
    """``module`` has been through all the passes."""
    lowerer = _Lowerer(options)
    return [lowerer.function(function, module) for function in module.functions]
