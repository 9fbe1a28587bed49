"""Creating ops. Every op is verified, and its result types inferred, as it is added."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Sequence

from ircomp.errors import Error, Location
from ircomp.ir import Block, Kind, Op, Size, TensorType, Type, Value
from ircomp.ir.limits import MAX_ELEMENTS, MAX_RANK


def require(condition: object, message: str) -> None:
    if not condition:
        raise Error(message)


def check_limits(type: Type) -> None:
    require(len(type.shape) <= MAX_RANK, f"tensors may have at most {MAX_RANK} dimensions")
    static = [extent for extent in type.shape if isinstance(extent, int)]
    if any(extent < 0 for extent in static):
        raise Error(f"{type} has a negative extent")
    if math.prod(extent or 1 for extent in static) > MAX_ELEMENTS:
        raise Error(f"{type} is too large: tensors may have at most 2^48 elements")


def _captures(regions: Sequence[Block]) -> tuple[Value, ...]:
    found: dict[Value, None] = {}
    for block in regions:
        local = {*block.args, *(result for op in block.ops for result in op.results)}
        used = [*(value for op in block.ops for value in op.inputs), *block.results]
        found |= {value: None for value in used if value not in local and not value.is_literal}
    return tuple(found)


class Builder:
    """Appends ops to the block under construction."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.location: Location | None = None
        #: Values that are in scope here and may be used again, under keys of the caller's choice.
        self.available: ChainMap[object, tuple[Value, ...]] = ChainMap()

    def add(
        self, kind: Kind, operands: Sequence[Value] = (), regions: Sequence[Block] = ()
    ) -> tuple[Value, ...]:
        try:
            types = kind.infer(operands, regions)
            size = kind.result_size(operands)
            if kind.opaque_sizes:
                results = tuple(Value.fresh(type) for type in types)
            else:
                results = tuple(Value(type, size=size) for type in types)
            effect = kind.has_effect or any(op.has_effect for b in regions for op in b.ops)
            op = Op(
                kind, tuple(operands), results, tuple(regions), self.location,
                _captures(regions), effect,
            )  # fmt: skip
            for result in results:
                result.owner = op
                if isinstance(result.type, TensorType):
                    check_limits(result.type)
            for needed in kind.requirements(op):
                if not needed.is_certain and isinstance(needed.right - needed.left, int):
                    raise Error(needed.message + needed.ending.format(needed.left, needed.right))
        except Error as error:
            raise Error(f"{kind.name}: {error.message}", error.location or self.location) from None
        self.ops.append(op)
        return results

    def value(self, kind: Kind, *operands: Value) -> Value:
        """Add an op that has one result."""
        (result,) = self.add(kind, operands)
        return result

    def block(self, types: Sequence[Type], body: Callable[..., Sequence[Value]]) -> Block:
        """Build a nested block. ``body`` takes its arguments and returns what it yields."""
        return self.block_of([Value.fresh(type) for type in types], body)

    def block_of(self, args: Sequence[Value], body: Callable[..., Sequence[Value]]) -> Block:
        outer = self.ops, self.available, self.location
        self.ops, self.available = [], self.available.new_child()
        try:
            results = tuple(body(*args))
            return Block(tuple(args), tuple(self.ops), results)
        finally:
            self.ops, self.available, self.location = outer

    def inline(self, block: Block, args: Sequence[Value]) -> list[Value]:
        """Repeat the ops of ``block`` here, and return what it yields."""
        require(len(args) == len(block.args), f"expected a region with {len(args)} arguments")
        mapping = dict(zip(block.args, args))
        location = self.location
        for op in block.ops:
            self.location = op.location
            regions = [self._inlined_region(region, mapping) for region in op.regions]
            operands = [mapping.get(value, value) for value in op.operands]
            mapping.update(zip(op.results, self.add(op.kind, operands, regions)))
        self.location = location
        return [mapping.get(value, value) for value in block.results]

    def _inlined_region(self, region: Block, mapping: dict[Value, Value]) -> Block:
        outer = [value for value in _captures([region]) if value in mapping]
        closed = Block((*region.args, *outer), region.ops, region.results)
        return self.block(
            [arg.type for arg in region.args],
            lambda *args: self.inline(closed, [*args, *(mapping[value] for value in outer)]),
        )


def sizes_of(values: Sequence[Value]) -> tuple[Size, ...]:
    """The sizes that a list of ``index`` operands stands for."""
    for value in values:
        if value.is_tensor or value.element.name != "index":
            raise Error(f"expected an index, found {value.type}")
    return tuple(value.size for value in values)


def tensor_of(value: Value) -> TensorType:
    if not isinstance(value.type, TensorType):
        raise Error(f"expected a tensor, found {value.type}")
    return value.type
