"""Make a constant of whatever depends on constants alone, such as packed weights.

Large ones are not computed here, but as the library is written.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ircomp.analysis.access import volume
from ircomp.analysis.bodies import as_contraction, combiner
from ircomp.errors import Error
from ircomp.interp.deferred import Constants
from ircomp.ir import Module, Op, Value
from ircomp.ir.data import Data
from ircomp.ops.control import Dispatch
from ircomp.ops.movement import AnyReshape
from ircomp.ops.rewrite import TensorRewriter
from ircomp.ops.scalar import Constant, Scalar, data_of
from ircomp.ops.structured import Generic, loop_extents
from ircomp.ops.tensor import Extract, FromElements

#: A result may be this many times the size of its inputs, plus so many bytes; beyond that it is
#: cheaper to compute it than to store it.
_GROWTH, _SLACK = 3, 1 << 18
#: The interpreter's budget for one dispatch, in elements, and what a step in Python counts for.
_MOST_STEPS, _PYTHON_STEP = 1 << 28, 10**5
#: NumPy does so many multiply-adds of a contraction in the time of another step.
_PRODUCTS_PER_STEP = 128


def _bytes(values: Sequence[Value]) -> int:
    return sum(volume(value.shape) * value.element.bits for value in values) // 8


def _steps(op: Op) -> int:
    """Roughly the interpreter's work. A reduction that it cannot reorder runs step by step."""
    if not isinstance(op.kind, Generic):
        return 0
    extents = loop_extents(op)
    if as_contraction(op):
        return volume(extents) // _PRODUCTS_PER_STEP
    if all(combiner(op, output) for output in range(len(op.results))):
        return volume(extents)
    summed = [extent for extent, reduces in zip(extents, op.kind.reductions) if reduces]
    return volume(extents) + _PYTHON_STEP * (volume(summed) - 1)


def _is_worth_folding(op: Op) -> bool:
    if not isinstance(op.kind, Dispatch):
        return isinstance(op.kind, AnyReshape | Scalar | Extract | FromElements)
    steps = sum(map(_steps, op.regions[0].ops))
    return _bytes(op.results) <= _GROWTH * _bytes(op.inputs) + _SLACK and steps <= _MOST_STEPS


class _Evaluator(TensorRewriter):
    def _constant(self, old: Value, data: Data, sources: Iterable[Value]) -> Value:
        """Packed weights keep the name that they had before."""
        new = self.value(Constant(old.type, data))
        if not old.name and (tensors := [value for value in sources if value.is_tensor]):
            new.name = self[max(tensors, key=lambda value: volume(value.shape))].name
        return new

    def visit(self, op: Op) -> Sequence[Value]:
        data = {value: data_of(self[value]) for value in op.inputs if not value.is_literal}
        known = {value: found for value, found in data.items() if found is not None}
        static = all(isinstance(n, int) for result in op.results for n in result.shape)
        if len(known) == len(data) and static and _is_worth_folding(op):
            try:
                results = zip(op.results, Constants(known).step(op))
                return [self._constant(old, new, known) for old, new in results]
            except Error:
                pass  # A failed assertion is an error of each call, not of compiling.
        return self.copier().copy(op) if isinstance(op.kind, Dispatch) else self.copy(op)


def evaluate_constants(module: Module) -> Module:
    return _Evaluator().module(module)
