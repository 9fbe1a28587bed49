"""Keep a cache in f16 if only contractions read it. A long context then reads half the bytes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ircomp import lib
from ircomp.analysis.bodies import is_matrix_product
from ircomp.ir import F16, F32, Module, Op, TensorType, Type, Value
from ircomp.lib.formula import compute, multiply_add
from ircomp.lib.tensor import Tensor
from ircomp.ops.control import GlobalLoad, GlobalStore
from ircomp.ops.movement import AnyReshape, Concat, ExtractSlice
from ircomp.ops.rewrite import TensorRewriter
from ircomp.ops.structured import generic_of
from ircomp.ops.tensor import Dim


def _caches(module: Module) -> set[str]:
    """The globals that are appended to, multiplied with, stored again, and put to no other use."""
    holds: dict[Value, str] = {}
    uses: dict[str, set[str]] = defaultdict(set)
    for op in (op for function in module.functions for op in function.body.walk()):
        kind, read = op.kind, list(op.inputs)
        first = holds.get(read[0]) if op.operands else None
        if isinstance(kind, GlobalLoad):
            holds[op.result] = kind.symbol
        elif isinstance(kind, GlobalStore) and first == kind.symbol:
            uses[kind.symbol].add("store")
            read = []
        elif first and isinstance(kind, AnyReshape | ExtractSlice | Concat):
            holds[op.result], read = first, read[1:]
            uses[first] |= {"append"} if isinstance(kind, Concat) else set()
        elif is_matrix_product(op) and op.result.element is F32:
            for name in filter(None, map(holds.get, read[:2])):
                uses[name].add("product")
            read = read[2:]
        for name in () if isinstance(kind, Dim) else filter(None, map(holds.get, read)):
            uses[name].add("other")
    blocks = [block for f in module.functions for op in f.body.walk() for block in op.regions]
    yielded = (x for block in (*blocks, *(f.body for f in module.functions)) for x in block.results)
    found = {name for name, kinds in uses.items() if kinds == {"store", "append", "product"}}
    return {n for n in found if module.globals[n].element is F32} - set(map(holds.get, yielded))


def _halved(type: Type) -> Type:
    return TensorType(type.shape, F16)


class _Halver(TensorRewriter):
    def __init__(self, caches: set[str]) -> None:
        super().__init__()
        self.caches = caches

    def _rounded(self, piece: Value) -> Value:
        return lib.apply(lambda x: lib.saturated(x, F16), Tensor(self, piece)).value

    def visit(self, op: Op) -> Sequence[Value]:
        kind, operands = op.kind, self.mapped(op.operands)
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
    if not (caches := _caches(module) if module.globals else set()):
        return module
    types = {name: _halved(t) if name in caches else t for name, t in module.globals.items()}
    return replace(_Halver(caches).module(module), globals=types)
