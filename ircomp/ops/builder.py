"""Creating ops. Every op is verified, and its result types inferred, as it is added."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from ircomp.errors import Error, Location
from ircomp.ir import INDEX, Block, Kind, Op, Requirement, Size, TensorType, Type, Value, remembered
from ircomp.ir.limits import MAX_ELEMENTS, MAX_RANK


def require(condition: object, message: str) -> None:
    if not condition:
        raise Error(message)


def check_limits(type: Type) -> None:
    if len(type.shape) > MAX_RANK:
        raise Error(f"tensors may have at most {MAX_RANK} dimensions")
    static = [extent for extent in type.shape if extent and isinstance(extent, int)]
    if static and min(static) < 0:
        raise Error(f"{type} has a negative extent")
    if math.prod(static) > MAX_ELEMENTS:
        raise Error(f"{type} is too large: tensors may have at most 2^48 elements")


@remembered
def captures_of(block: Block) -> tuple[Value, ...]:
    """The values from outside that ``block`` uses, in the order of their first use."""
    local = set(block.args)
    used = list[Value]()
    for op in block.ops:
        used += op.inputs
        local.update(op.results)
    distinct = dict.fromkeys([*used, *block.results])
    return tuple([value for value in distinct if value not in local and not value.is_literal])


def _captures(regions: Sequence[Block]) -> tuple[Value, ...]:
    if len(regions) == 1:
        return captures_of(regions[0])
    return tuple(dict.fromkeys([value for block in regions for value in captures_of(block)]))


@remembered
def open_requirements(op: Op) -> tuple[Requirement, ...]:
    """What must hold of the op's sizes and cannot be proved."""
    return tuple([needed for needed in op.kind.requirements(op) if not needed.is_certain])


class Builder:
    """Appends ops to the block under construction."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.location: Location | None = None
        #: Values that are in scope here and may be used again, under keys of the caller's choice.
        self.available: dict[object, tuple[Value, ...]] = {}

    def add(
        self, kind: Kind, operands: Sequence[Value] = (), regions: Sequence[Block] = ()
    ) -> tuple[Value, ...]:
        try:
            types = kind.infer(operands, regions)
            if kind.opaque_sizes:
                results = tuple([Value.fresh(type) for type in types])
            else:
                size = kind.result_size(operands)
                results = tuple([Value(type, "", size) for type in types])
            effect = kind.has_effect
            captures = tuple[Value, ...]()
            if regions:
                effect = effect or any(op.has_effect for block in regions for op in block.ops)
                captures = _captures(regions)
            op = Op(kind, tuple(operands), results, tuple(regions), self.location, captures, effect)
            for result in op.owning_results().results:
                if result.is_tensor:
                    check_limits(result.type)
            for needed in open_requirements(op):
                if isinstance(needed.right - needed.left, int):
                    raise Error(needed.message + needed.ending.format(needed.left, needed.right))
        except Error as error:
            raise Error(f"{kind.name}: {error.message}", error.location or self.location) from None
        return self.append(op)

    def append(self, op: Op) -> tuple[Value, ...]:
        """Add an op that is verified already."""
        self.ops.append(op)
        return op.results

    def value(self, kind: Kind, *operands: Value) -> Value:
        """Add an op that has one result."""
        (result,) = self.add(kind, operands)
        return result

    def block(self, types: Sequence[Type], body: Callable[..., Sequence[Value]]) -> Block:
        """Build a nested block. ``body`` takes its arguments and returns what it yields."""
        return self.block_of([Value.fresh(type) for type in types], body)

    def block_of(self, args: Sequence[Value], body: Callable[..., Sequence[Value]]) -> Block:
        outer = (self.ops, self.location)
        in_scope = len(self.available)
        self.ops = []
        try:
            results = tuple(body(*args))
            return Block(tuple(args), tuple(self.ops), results)
        finally:
            self.ops, self.location = outer
            while len(self.available) > in_scope:
                self.available.popitem()

    def inline(self, block: Block, args: Sequence[Value]) -> list[Value]:
        """Repeat the ops of ``block`` here, and return what it yields."""
        require(len(args) == len(block.args), f"expected a region with {len(args)} arguments")
        mapping = dict(zip(block.args, args))
        location = self.location
        for op in block.ops:
            self.location = op.location
            regions = [self.repeated_region(region, mapping) for region in op.regions]
            operands = [mapping.get(value, value) for value in op.operands]
            mapping.update(zip(op.results, self.add(op.kind, operands, regions)))
        self.location = location
        return [mapping.get(value, value) for value in block.results]

    def repeated_region(self, region: Block, mapping: Mapping[Value, Value]) -> Block:
        """A copy of ``region`` that captures what ``mapping`` gives for its values."""
        outer = [value for value in captures_of(region) if value in mapping]
        closed = Block((*region.args, *outer), region.ops, region.results)
        return self.block(
            [arg.type for arg in region.args],
            lambda *args: self.inline(closed, [*args, *(mapping[value] for value in outer)]),
        )


def sizes_of(values: Sequence[Value]) -> tuple[Size, ...]:
    """The sizes that a list of ``index`` operands stands for."""
    for value in values:
        if value.type is not INDEX:
            raise Error(f"expected an index, found {value.type}")
    return tuple([value.size for value in values])


def tensor_of(value: Value) -> TensorType:
    if not isinstance(value.type, TensorType):
        raise Error(f"expected a tensor, found {value.type}")
    return value.type
