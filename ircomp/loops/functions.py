"""The loops of a whole module: each dispatch's launches, in all the versions that it has."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from ircomp.analysis.bodies import is_reduction
from ircomp.analysis.overwrites import storage
from ircomp.analysis.uses import form_of, outer_values
from ircomp.errors import Error
from ircomp.ir import (
    Block,
    Function,
    Kind,
    Leaf,
    Module,
    Op,
    Size,
    Type,
    Value,
    affine,
    index,
)
from ircomp.ir.core import symbol_of
from ircomp.loops.dispatch import Launch, lower_dispatch
from ircomp.loops.masks import is_moderate_constant
from ircomp.loops.nodes import Bounds, Failure
from ircomp.loops.strategies.versions import condition
from ircomp.ops import build
from ircomp.ops.builder import Builder
from ircomp.ops.control import Assert, Dispatch
from ircomp.ops.kernel import Kernel
from ircomp.ops.scalar import Constant, is_wide_integer
from ircomp.ops.structured import Generic
from ircomp.plan.blocking import Derived
from ircomp.plan.memory import is_appended_in_place, is_in_place, planned_buffers, stored_bits
from ircomp.targets import Options

#: What the values, symbols and failures of one dispatch stand for in another.
Renaming: TypeAlias = dict[Any, Any]
#: Two products, a maximum and a sum.
_REDUCTIONS_OF_AN_ATTENTION = 4


class Version(NamedTuple):
    """Launches for where every one of ``bounds`` is at least zero. They may have been made for a
    changed copy of the dispatch, and ``values`` says what that one's values stand for."""

    bounds: Bounds
    launches: list[Launch]
    values: dict[Value, Value]


class Repeat(NamedTuple):
    """The ``first`` dispatch of this form, in whose terms the versions are."""

    first: Op
    renaming: Renaming

    def own(self, size: Size) -> Size:
        """A size of those versions in terms of this dispatch's symbols."""
        if not self.renaming:
            return size
        leaves = sorted(index.leaves(size))
        for leaf in leaves:
            if isinstance(leaf, Derived) and leaf not in self.renaming:
                definition = self.own(leaf.definition)
                self.renaming[leaf] = leaf if definition == leaf.definition else Derived(definition)
        return index.substitute(size, {x: self.renaming.get(x, x).expr for x in leaves})


class LoweredFunction:
    """A dispatch is lowered when it is first asked for, so LLVM need not wait for the last."""

    def __init__(self, function: Function, module: Module, lowerer: _Lowerer) -> None:
        self.function, self.module, self._lowerer = function, module, lowerer
        self.buffers = planned_buffers(function.body, list(module.globals))
        self._found: dict[Op, tuple[list[Version], Repeat]] = {}

    @property
    def state(self) -> Mapping[str, Type]:
        return self.module.globals

    def versions(self, op: Op) -> tuple[list[Version], Repeat]:
        """The first version whose bounds hold is run. The last is the general one."""
        if op not in self._found:
            in_place = is_in_place(op, self.buffers) or is_appended_in_place(op, self.buffers)
            self._found[op] = self._lowerer.versions(op, in_place)
        return self._found[op]

    @cached_property
    def dispatches(self) -> dict[Op, list[Version]]:
        ops = (op for op in self.function.body.walk() if isinstance(op.kind, Dispatch))
        return {op: self.versions(op)[0] for op in ops}

    @cached_property
    def repeats(self) -> dict[Op, Repeat]:
        return {op: self.versions(op)[1] for op in self.dispatches}


class _Specializer(Builder):
    """Builds a dispatch again, with another kernel for its one contraction."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel

    def add(
        self, kind: Kind, operands: Sequence[Value] = (), regions: Sequence[Block] = ()
    ) -> tuple[Value, ...]:
        if isinstance(kind, Generic) and kind.kernel:
            kind = replace(kind, kernel=self.kernel)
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
    """Models repeat their layers, so dispatches that differ only in inputs are lowered once."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._lowered: dict[Hashable, tuple[Op, Sequence[object], list[Version]]] = {}

    def _special(self, op: Op, general: Sequence[Launch]) -> Iterator[Version]:
        """The versions that the dispatch's kernel lists."""
        kernels = {x: x.kind.kernel for x in op.regions[0].ops if isinstance(x.kind, Generic)}
        matrices = [matrix for launch in general for matrix in launch.matrices]
        for inner, kernel in kernels.items():
            for version in kernel.versions if kernel else ():
                if len(matrices) != 1 or not matrices[0].problem.parallel or op.has_effect:
                    message = "only a dispatch's one product on a matrix kernel can have versions"
                    raise Error(message, inner.location)
                bounds, known = condition(version, matrices[0].problem, self.options.target)
                try:
                    special, values = _Specializer(version).rebuilt(op, known)
                except Error:  # One of its ops requires another extent, so it would never run.
                    continue
                yield Version(bounds, lower_dispatch(special, False, self.options), values)

    def versions(self, op: Op, in_place: bool) -> tuple[list[Version], Repeat]:
        form, inputs = shape_of(op)
        if (key := (form, in_place)) not in self._lowered:
            general = lower_dispatch(op, in_place, self.options)
            versions = [*self._special(op, general), Version((), general, {})]
            self._lowered[key] = op, inputs, versions
        first, theirs, versions = self._lowered[key]
        return versions, Repeat(first, dict(zip(theirs, inputs)))


class Shape(NamedTuple):
    """Dispatches with the same ``key`` have the same loops, each on its own ``inputs``."""

    key: Hashable
    inputs: list[object]


def shape_of(dispatch: Op) -> Shape:
    (body,) = dispatch.regions
    values = [*outer_values(body), *dispatch.results]
    sizes = [size for value in values for size in _sizes_of(value)]
    symbols = [*sorted(index.leaves(*sizes)), *_symbols_defined_in(body)]
    anonymous = _anonymous(symbols)
    key = (
        form_of(body),
        tuple([(value.element, len(value.shape), _stored_as(value)) for value in values]),
        tuple([index.substitute(size, anonymous) for size in sizes]),
        _moderate_biases(body, values),
    )
    return Shape(key, [*values, *symbols, *_failures(dispatch)])


def _moderate_biases(body: Block, values: Sequence[Value]) -> tuple[bool, ...]:
    """All that lowering knows of the contents of constants. It matters only to an attention."""
    if sum(map(is_reduction, body.ops)) < _REDUCTIONS_OF_AN_ATTENTION:
        return ()
    floats = (value for value in values if value.is_tensor and value.element.kind == "float")
    return tuple(map(is_moderate_constant, floats))


def _symbols_defined_in(body: Block) -> list[Leaf]:
    integers = (value for op in body.ops for value in op.results if is_wide_integer(value.type))
    return [symbol for value in integers if (symbol := symbol_of(value.size, value))]


def _failures(dispatch: Op) -> list[Failure]:
    ops = dispatch.regions[0].walk() if dispatch.has_effect else ()
    return [Failure.of(op.kind.message, op.location) for op in ops if isinstance(op.kind, Assert)]


def _sizes_of(value: Value) -> Sequence[Size]:
    return [value.size] if is_wide_integer(value.type) else value.shape


def _stored_as(value: Value) -> Hashable:
    return value.is_tensor and (stored_bits(value), isinstance(storage(value).kind, Constant))


def _anonymous(symbols: Sequence[Leaf]) -> dict[Leaf, Size]:
    """Stand-ins that are the same for every dispatch, and of which as much is known."""
    return {x: (affine.dim if x.nonnegative else affine.symbol)(n) for n, x in enumerate(symbols)}


def lower_module(module: Module, options: Options) -> list[LoweredFunction]:
    """``module`` has been through all the passes."""
    lowerer = _Lowerer(options)
    return [LoweredFunction(function, module, lowerer) for function in module.functions]
