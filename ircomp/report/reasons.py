"""Why a fusion or data tiling did not happen, in words."""

from __future__ import annotations

from collections.abc import Iterator

from ircomp.analysis.bodies import as_contraction, is_elementwise, is_matrix_product
from ircomp.analysis.uses import constant_values, users_in
from ircomp.ir import Block, Function, Op, Value
from ircomp.ops.control import Dispatch
from ircomp.ops.structured import Generic
from ircomp.plan.fusion import is_tensor_work, plan_groups
from ircomp.plan.groups import Group
from ircomp.targets import Target
from ircomp.targets.instructions import select_instruction
from ircomp.targets.layouts import loop_tiles


def _planned_blocks(block: Block) -> Iterator[Block]:
    yield block
    for op in block.ops:
        if not isinstance(op.kind, Dispatch | Generic):
            for region in op.regions:
                yield from _planned_blocks(region)


def _stored_inputs(group: Group, group_of: dict[Op, Group]) -> dict[Value, Op]:
    """What a group reads from other groups, through ops that are cloned, with a reader of each."""
    found, seen = {}, set(group.ops)
    pending = [(value, op) for op in reversed(group.ops) for value in op.inputs]
    while pending:
        value, reader = pending.pop()
        if (op := value.owner) and op not in seen and is_tensor_work(op):
            seen.add(op)
            if op in group_of:
                found[value] = reader
            else:
                pending += [(source, reader) for source in op.inputs]
    return found


def unfused(function: Function) -> Iterator[tuple[Group, list[str]]]:
    """Each group of a function that has no dispatches yet, and why its producers are not in it."""
    constants = constant_values(function.body)
    for block in _planned_blocks(function.body):
        groups, users = plan_groups(block, constants), users_in(block)
        group_of = {op: group for group in groups for op in group.ops}
        for group in groups:
            notes = []
            for value, reader in _stored_inputs(group, group_of).items():
                assert value.owner
                reason = group.refusals.get(value)
                if not reason and any(
                    u is None or group_of.get(u, group) is not group for u in users[value]
                ):
                    reason = "it has other users"
                elif not reason and group_of[value.owner].contraction:
                    reason = "it ends the dispatch of a contraction" + (
                        ", which takes only elementwise consumers" * (not is_elementwise(reader))
                    )
                if reason and value not in constants:
                    place = value.owner.location
                    name = f"%{value.name}" if value.name else value.owner.kind.name
                    notes.append(f"{name}{f' (line {place.line})' if place else ''}: {reason}")
            yield group, notes


def untiled(op: Op, target: Target) -> str:
    """Why a contraction, with its encodings set, is not tiled, or else the empty string."""
    contraction = as_contraction(op)
    assert contraction
    if not is_matrix_product(op):
        return "it uses each element once, so packing would gain nothing"
    if select_instruction(target, contraction.types, contraction.unsigned) is None:
        lhs, rhs, out = contraction.types
        return f"{target.name} has no matrix instruction for {lhs} x {rhs} -> {out}"
    encoding = op.result.tensor.encoding
    if encoding is None or not loop_tiles(encoding, target):
        return "no dim of its result is both wider than one element and free of windows"
    return ""
