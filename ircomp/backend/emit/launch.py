"""Kernels as functions, and what their callers must pass them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ircomp.analysis.bodies import as_contraction
from ircomp.analysis.uses import fingerprint
from ircomp.backend.emit.statements import Vectorizer
from ircomp.backend.emit.unit import Unit
from ircomp.backend.llvm.code import Code, Operand, register_type
from ircomp.errors import Error
from ircomp.ir import Block, Leaf, Op, Symbol, Value, index
from ircomp.loops import nodes
from ircomp.loops.dispatch import Kernel, lower_dispatch
from ircomp.loops.strategies.matrix_form import is_small
from ircomp.ops import build
from ircomp.ops.builder import Builder
from ircomp.ops.control import Dispatch
from ircomp.ops.scalar import is_wide_integer

#: The bytes of an entry in a closure, and of a buffer's record.
SLOT = 16


class Closure:
    """Collects what a kernel needs from its caller, in the order of first use."""

    def __init__(self, code: Code, unit: Unit) -> None:
        self.code, self.status = code, unit.status
        self.items: list[Leaf | Value] = []

    def _entry(self, item: Leaf | Value, scalar: str) -> Operand:
        self.items.append(item)
        place = self.code.offset(Operand("ptr", "%closure"), "i8", SLOT * (len(self.items) - 1))
        return self.code.load(scalar, 1, place)

    def symbol(self, leaf: Leaf) -> Operand:
        return self._entry(leaf, "i64")

    def value(self, value: Value) -> Operand:
        return self._entry(value, "ptr" if value.is_tensor else register_type(value.element))


def _with_unit_extent(op: Op, symbol: Leaf) -> tuple[Op, dict[Leaf | Value, Leaf | Value]]:
    """A dispatch as it is where ``symbol`` is 1, and what each of its outer values stands for."""
    b, one = Builder(), {symbol: 1}

    def fixed(value: Value) -> Value:
        if value.is_tensor:  # As a view, it keeps its range and the way that it is stored.
            return build.reshape(b, value, [index.substitute(n, one) for n in value.shape])
        depends = is_wide_integer(value.type) and symbol in index.leaves(value.size)
        return Value(value.type, size=index.substitute(value.size, one)) if depends else value

    captures, (body,) = list(map(fixed, op.captures)), op.regions
    closed = Block(op.captures, body.ops, body.results)
    results = build.dispatch(b, lambda: b.inline(closed, captures))
    return b.ops[-1], dict(zip((*captures, *results), (*op.captures, *op.results)))


class Launch(NamedTuple):
    kernel: Kernel
    function: str
    needs: list[Leaf | Value]

    def renamed(self, names: dict[Leaf | Value, Leaf | Value]) -> Launch:
        return self._replace(needs=[names.get(item, item) for item in self.needs])


class Launcher:
    """Models repeat their layers, so dispatches that differ only in tensors are lowered once."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self._lowered: dict[Hashable, tuple[list[Value], list[Launch]]] = {}

    def _emit(self, kernel: Kernel) -> Launch:
        code = self.unit.code()
        needs = Closure(code, self.unit)
        emitter = Vectorizer(code, needs)
        emitter.bind(kernel.task, Operand("i64", "%task"))
        emitter.run(kernel.body)
        code.line(f"ret {code.load('i32', 1, emitter.status)}")
        name = self.unit.define("dispatch", "i32", "ptr %closure, i64 %task, ptr %scratch", code)
        return Launch(kernel, name, needs.items)

    def narrow_versions(
        self, op: Op, general: Sequence[Launch]
    ) -> list[tuple[nodes.Bounds, list[Launch]]]:
        """Versions for where a dynamic M or N turns out so small that the usual tiles or panels
        would cost more than the arithmetic. Each is for when its bounds are at least zero."""
        matrices = [matrix for launch in general for matrix in launch.kernel.matrices]
        if len(matrices) != 1 or not matrices[0].problem.parallel or op.has_effect:
            return []
        problem = matrices[0].problem
        versions: list[tuple[nodes.Bounds, list[Launch]]] = []
        for extent in dict.fromkeys([problem.n, problem.m] if problem.fills_rhs else [problem.n]):
            if isinstance(symbol := index.as_atom(extent), Symbol):
                try:
                    special, originals = _with_unit_extent(op, symbol)
                except Error:  # One of its ops requires another extent.
                    continue
                launches = [launch.renamed(originals) for launch in self.launches(special, False)]
                versions.append(((extent - 1, 1 - extent), launches))
        if problem.fills_rhs and not isinstance(problem.n, int) and problem.nr > problem.lanes:
            self.unit.few_columns = True
            # Tiles of one vector are slower by a sixth, but pad less.
            wide, narrow = (index.round_up(problem.n, n) for n in (problem.nr, problem.lanes))
            versions.append(((5 * wide - 6 * narrow,), self.launches(op, False)))
            self.unit.few_columns = False
        return versions

    def launches(self, op: Op, in_place: bool) -> list[Launch]:
        tensors = [value for value in (*op.captures, *op.results) if value.is_tensor]
        key = (
            fingerprint(Dispatch(), (), op.regions, {value: n for n, value in enumerate(tensors)}),
            tuple((value.type, self.unit.stored_bits(value)) for value in tensors),
            tuple(
                is_small(v) for x in op.regions[0].ops if as_contraction(x) for v in x.operands[:2]
            ),
            in_place,
            self.unit.few_columns,
            op if op.has_effect else None,  # Each assertion reports its own location.
        )
        if key not in self._lowered:
            kernels = lower_dispatch(op, in_place, self.unit)
            self._lowered[key] = tensors, [self._emit(kernel) for kernel in kernels]
        first, launches = self._lowered[key]
        return [launch.renamed(dict(zip(first, tensors))) for launch in launches]
