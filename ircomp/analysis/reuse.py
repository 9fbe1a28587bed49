"""How often an op reads each element of an operand, and which ops are cheap enough to repeat."""

from __future__ import annotations

from ircomp.analysis.access import volume
from ircomp.analysis.bodies import body_cost, is_copy, is_map
from ircomp.analysis.quantized import as_dequantization
from ircomp.ir import Op, Value, remembered
from ircomp.ops.movement import InsertSlice, Movement
from ircomp.ops.structured import generic_of, loop_extents
from ircomp.ops.tensor import Empty
from ircomp.targets.costs import USUAL_COSTS


def reads_per_element(op: Op, number: int) -> float:
    return volume(loop_extents(op)) / max(1, volume(op.operands[number].shape))


def largest_input(op: Op) -> Value | None:
    inputs = [value for value in op.operands[: generic_of(op).inputs] if value.is_tensor]
    return max(inputs, key=lambda value: (volume(value.shape), -value.element.bits), default=None)


@remembered
def widens(op: Op) -> bool:
    """Like a dequantization or a broadcast: cheap, and its result is larger than its inputs."""
    if not is_map(op) or any(value.is_tensor for value in op.captures):
        return False
    cost = body_cost(op)
    most = USUAL_COSTS.scalars.repeatable
    # Most of a dequantization's body is computed only once for each group.
    if cost > most and not (cost <= 2 * most and as_dequantization(op.result)):
        return False
    source = largest_input(op)
    bits = volume(source.shape) * source.element.bits if source else 0
    return bits < volume(op.result.shape) * op.result.element.bits


@remembered
def is_repeatable(op: Op) -> bool:
    """Whether each consumer should compute this op for itself, rather than read its result."""
    if isinstance(op.kind, Movement | Empty):
        return not isinstance(op.kind, InsertSlice)
    return widens(op) or (is_copy(op) and len(op.results) == 1)
