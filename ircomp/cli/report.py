"""What was decided for a function, as plain data, read off the plan that is really compiled."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ircomp.analysis.bodies import as_contraction, is_copy, is_elementwise, is_reduction
from ircomp.codegen.host import CompiledDispatch, CompiledFunction
from ircomp.ir import Array, Leaf, Op, Size, Symbol, index
from ircomp.ops.movement import Movement
from ircomp.ops.tensor import Empty
from ircomp.plan import blocking


@dataclass
class DispatchReport:
    kind: str


@dataclass
class FunctionReport:
    name: str
    workspace_bytes: int | None
    constant_bytes: int
    dispatches: list[DispatchReport]


def _tensor_ops(dispatch: Op) -> list[Op]:
    ops = (op for op in dispatch.regions[0].ops if op.results and op.result.is_tensor)
    return [op for op in ops if op.operands and not isinstance(op.kind, Empty)]


def _kind(ops: Sequence[Op]) -> str:
    if any(map(as_contraction, ops)):
        return "contraction"
    if any(map(is_reduction, ops)):
        return "reduction"
    computing = [op for op in ops if not isinstance(op.kind, Movement) and not is_copy(op)]
    if not computing:
        return "relayout"
    return "elementwise" if all(map(is_elementwise, computing)) else "other"


class _Reporter:
    def __init__(self, compiled: CompiledFunction, inputs: Sequence[Array] | None) -> None:
        self.compiled = compiled
        self.known: dict[Leaf, Size] = {blocking.THREADS: 1}
        for arg, array in zip(compiled.function.body.args, inputs or ()):
            for extent, given in zip(arg.shape, array.shape):
                if isinstance(symbol := index.as_atom(extent), Symbol):
                    self.known[symbol] = given

    def number(self, size: Size) -> int | None:
        found = blocking.evaluate(size, self.known)
        return found if isinstance(found, int) else None

    def largest(self, sizes: Iterable[Size]) -> int | None:
        numbers = list(map(self.number, sizes))
        return None if None in numbers else max(filter(None, numbers), default=0)

    def dispatch(self, dispatch: CompiledDispatch) -> DispatchReport:
        return DispatchReport(_kind(_tensor_ops(dispatch.op)))

    def function(self) -> FunctionReport:
        compiled = self.compiled
        scratch = [kernel.scratch.bytes for d in compiled.dispatches for kernel in d.kernels]
        parts = list(map(self.largest, [*compiled.memory.buffer_bytes(), scratch]))
        return FunctionReport(
            compiled.function.name,
            None if None in parts else sum(filter(None, parts)),
            sum(compiled.constants.values()),
            list(map(self.dispatch, compiled.dispatches)),
        )


def report(compiled: CompiledFunction, inputs: Sequence[Array] | None = None) -> FunctionReport:
    """Without ``inputs``, a figure that depends on dynamic sizes is None."""
    return _Reporter(compiled, inputs).function()
