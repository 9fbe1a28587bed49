"""Which buffer holds each tensor. Buffers are used again as soon as their tensor is dead.

A buffer grows to the largest tensor that it has held, so the same plan serves static, dynamic and
data-dependent sizes, and a repeated call allocates nothing.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ircomp.analysis.access import volume
from ircomp.ir import Block, Function, Op, Size, Symbol, Value, index
from ircomp.ops.control import Dispatch, For, If, While
from ircomp.ops.movement import AnyReshape, InsertSlice
from ircomp.ops.scalar import AffineApply, Constant, Scalar
from ircomp.ops.tensor import Barrier, Dim, FromElements


class Transfer(NamedTuple):
    """``source`` goes to buffer ``to``: by a swap with the buffer ``taken``, or else by a copy."""

    source: Value
    to: int
    taken: int | None


@dataclass
class MemoryPlan:
    #: For each buffer, the tensors that it holds in turn.
    tenants: list[list[Value]] = field(default_factory=list)
    buffer_of: dict[Value, int] = field(default_factory=dict)
    #: Tensors that are computed straight into the caller's memory, with the result's number.
    result_of: dict[Value, int] = field(default_factory=dict)
    #: Dispatches that insert a slice into a tensor that nothing needs afterwards.
    in_place: set[Op] = field(default_factory=set)
    #: Constants of 2 and 4 bits that only dispatches read, and that are stored several to a byte.
    bit_packed: set[Value] = field(default_factory=set)
    #: What enters a loop, and what leaves a block.
    transfers: dict[Op | Block, list[Transfer]] = field(default_factory=dict)

    def buffer_bytes(self) -> list[list[Size]]:
        return [[byte_size(value) for value in values] for values in self.tenants]


def byte_size(value: Value) -> Size:
    return index.product(value.shape) * value.element.bytes


def storage(value: Value) -> Value:
    """The tensor whose memory ``value`` is a view of."""
    while value.owner and isinstance(value.kind, AnyReshape | Barrier):
        value = value.owner.operands[0]
    return value


def shape_ops(function: Function) -> tuple[list[Op], list[bool]]:
    """The ops that compute from the arguments' extents alone, and for each result whether its
    shape is beyond them, so that it depends on data."""
    known: set[Value] = set()
    ops = []

    def is_known(*sizes: Size) -> bool:
        return all(
            isinstance(leaf, Symbol)
            and (leaf.source in known if leaf.axis is None else leaf.source in function.body.args)
            for leaf in index.leaves(*sizes)
        )

    for op in function.body.ops:
        scalar = isinstance(op.kind, Scalar | AffineApply | Constant) and not op.result.is_tensor
        if (
            is_known(op.result.size)
            if isinstance(op.kind, Dim)
            else scalar and known.issuperset(op.operands)
        ):
            known.add(op.result)
            ops.append(op)
    return ops, [not is_known(*value.shape) for value in function.body.results]


def inserted_into(op: Op) -> Value | None:
    """The outer tensor that a dispatch changes a slice of, if it reads it for nothing else."""
    (body,) = op.regions
    last = body.results[0].owner if len(body.results) == 1 else None
    if last is None or not isinstance(last.kind, InsertSlice):
        return None
    large = storage(last.operands[1])
    readers = [
        inner
        for inner in body.ops
        for value in inner.inputs
        if storage(value) is large and not isinstance(inner.kind, AnyReshape | Dim)
    ]
    return large if len(readers) == 1 else None


class _Planner:
    def __init__(self, plan: MemoryPlan) -> None:
        self.plan = plan
        self.free: list[int] = []
        self.capacity: list[int] = []

    def take(self, value: Value) -> int:
        """The free buffer that fits best, which is the largest if none is large enough."""
        need = volume(value.shape) * value.element.bytes
        if not self.free:
            self.free.append(len(self.capacity))
            self.capacity.append(0)
            self.plan.tenants.append([])
        best = min(
            reversed(self.free),
            key=lambda n: (self.capacity[n] < need, abs(self.capacity[n] - need)),
        )
        self.free.remove(best)
        self.capacity[best] = max(self.capacity[best], need)
        self.plan.tenants[best].append(value)
        return best

    def house(self, values: Sequence[Value]) -> None:
        for value in values:
            if value.is_tensor and value not in self.plan.result_of:
                self.plan.buffer_of[value] = self.take(value)

    def hand_over(
        self, key: Op | Block, values: Sequence[Value], to: Sequence[int], dying: set[Value]
    ) -> None:
        tensors = [value for value in values if value.is_tensor]
        counts = Counter(map(storage, tensors))
        self.plan.transfers[key] = [
            Transfer(
                value,
                buffer,
                self.plan.buffer_of[root] if root in dying and counts[root] == 1 else None,
            )
            for value, buffer in zip(tensors, to)
            for root in [storage(value)]
        ]

    def buffers(self, values: Sequence[Value]) -> list[int]:
        return [self.plan.buffer_of[value] for value in values if value.is_tensor]

    def block(self, block: Block, leaves_through: Sequence[int] = ()) -> None:
        plan = self.plan
        last_use = {storage(value): n for n, op in enumerate(block.ops) for value in op.inputs}
        last_use |= dict.fromkeys(map(storage, block.results), len(block.ops))
        owned = {arg for arg in block.args if arg in plan.buffer_of}
        reserved = set(self.buffers(list(owned)))
        for position, op in enumerate(block.ops):
            dying = {
                root
                for root in map(storage, op.inputs)
                if root in owned and last_use[root] == position
            }
            if isinstance(op.kind, Dispatch) and (large := inserted_into(op)) in dying:
                assert large
                plan.in_place.add(op)
                plan.result_of.pop(op.result, None)
                plan.buffer_of[op.result] = plan.buffer_of[large]
                dying.remove(large)
                owned.remove(large)
            elif isinstance(op.kind, Dispatch | FromElements):
                self.house(op.results)
            elif isinstance(op.kind, For | While | If):
                self.control(op, dying - set(map(storage, op.captures)))
            owned.update(result for result in op.results if result in plan.buffer_of)
            dying.update(
                result for result in op.results if result in owned and result not in last_use
            )
            self.free += sorted({plan.buffer_of[value] for value in dying} - reserved)
            owned -= dying
        self.hand_over(block, block.results, leaves_through, owned)
        self.free += sorted({plan.buffer_of[value] for value in owned} - reserved)

    def control(self, op: Op, dying: set[Value]) -> None:
        """A block's values never go straight to its own arguments, where one could overwrite
        another: they go to the results' buffers, which are swapped in for the next round."""
        self.house(op.results)
        if isinstance(op.kind, If):
            for block in op.regions:
                self.block(block, self.buffers(op.results))
            return
        for block in op.regions:
            self.house(block.args)
        entered = self.buffers(op.regions[0].args)
        self.hand_over(op, op.operands, entered, dying)
        for block, to in zip(op.regions, (self.buffers(op.results), entered)):
            self.block(block, to)
        self.free += [buffer for block in op.regions for buffer in self.buffers(block.args)]


def plan_memory(function: Function) -> MemoryPlan:
    plan = MemoryPlan()
    _, allocated = shape_ops(function)
    for number, value in enumerate(function.body.results):
        if isinstance(storage(value).kind, Dispatch) and not allocated[number]:
            plan.result_of.setdefault(storage(value), number)
    _Planner(plan).block(function.body)
    moved = [transfer.source for listed in plan.transfers.values() for transfer in listed]
    constants = (op.result for op in function.body.walk() if isinstance(op.kind, Constant))
    plan.bit_packed = {value for value in constants if value.element.bits in (2, 4)}
    plan.bit_packed -= set(map(storage, [*moved, *function.body.results]))
    return plan
