"""Keep a cache in f16 if only contractions read it. A long context then reads half the bytes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ircomp import lib
from ircomp.analysis.bodies import is_matrix_product
from ircomp.analysis.state import handed_over
from ircomp.ir import F16, F32, Module, Op, TensorType, Type, Value
from ircomp.lib.formula import compute, multiply_add
from ircomp.lib.tensor import Tensor
from ircomp.ops.control import GlobalLoad, GlobalStore
from ircomp.ops.movement import AnyReshape, Concat, ExtractSlice
from ircomp.ops.rewrite import TensorRewriter
from ircomp.ops.structured import generic_of
from ircomp.ops.tensor import Dim

_GROWING_USES, _READ_USES = {"store", "append", "product"}, {"product"}


def _use(op: Op, number: int, symbol: str) -> str:
    """What ``op`` does with its input of that number, which is a global or a view of it."""
    match op.kind:
        case GlobalStore(symbol=stored) if stored == symbol:
            return "store"
        case Concat() if number == 0:
            return "append"
        case AnyReshape() | ExtractSlice() if number == 0:
            return "view"
        case Dim():
            return "extent"
    is_factor = number < 2 and is_matrix_product(op) and op.result.element is F32
    return "product" if is_factor else "other"


def _caches(module: Module) -> set[str]:
    """The globals that are appended to, multiplied with, stored again, and put to no other use;
    and those that are handed over to functions that only multiply with them."""
    holds: dict[Value, str] = {}
    uses: dict[str, set[str]] = defaultdict(set)
    blocks = [function.body for function in module.functions]
    for op in (op for function in module.functions for op in function.body.walk()):
        blocks += op.regions
        if isinstance(op.kind, GlobalLoad):
            holds[op.result] = op.kind.symbol
        for number, value in enumerate(op.inputs):
            if symbol := holds.get(value):
                use = _use(op, number, symbol)
                uses[symbol].add(use)
                if use in ("append", "view"):
                    holds[op.result] = symbol
    yielded = {holds.get(value) for block in blocks for value in block.results}
    read_only = handed_over(module)
    return {
        symbol
        for symbol, found in uses.items()
        if found - {"view", "extent"} == (_READ_USES if symbol in read_only else _GROWING_USES)
        and module.globals[symbol].element is F32
        and symbol not in yielded
    }


def _halved(type: Type) -> Type:
    return TensorType(type.shape, F16)


class _Halver(TensorRewriter):
    def __init__(self, caches: set[str]) -> None:
        super().__init__()
        self.caches = caches

    def _rounded(self, piece: Value) -> Value:
        return lib.apply(lambda x: lib.saturated(x, F16), Tensor(self, piece)).value

    def visit(self, op: Op) -> Sequence[Value]:
        kind = op.kind
        operands = self.mapped(op.operands)
        if isinstance(kind, GlobalLoad) and kind.symbol in self.caches:
            return self.add(replace(kind, type=_halved(kind.type)))
        if isinstance(kind, GlobalStore) and kind.symbol in self.caches:
            is_halved = operands[0].element is F16
            return self.copy(op, operands if is_halved else [self._rounded(operands[0])])
        if all(new.element is old.element for new, old in zip(operands, op.operands)):
            return self.copy(op)
        if isinstance(kind, Concat):
            return self.copy(op, [operands[0], *map(self._rounded, operands[1:])])
        if is_matrix_product(op):
            return [compute(self, operands[:2], operands[2], generic_of(op).maps, multiply_add())]
        return self.copy(op)


def halve_caches(module: Module) -> Module:
    if not module.globals or not (caches := _caches(module)):
        return module
    types = {name: _halved(t) if name in caches else t for name, t in module.globals.items()}
    return replace(_Halver(caches).module(module), globals=types)
