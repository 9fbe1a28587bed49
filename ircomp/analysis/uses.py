"""Who uses each value, which values are constant, and which ops are the same."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from ircomp.ir import Block, Kind, Op, Value
from ircomp.ops.control import GlobalLoad
from ircomp.ops.scalar import Constant
from ircomp.ops.tensor import Barrier

#: Larger constants count as equal only if they share their memory.
_COMPARED_ELEMENTS = 1024


def users_in(block: Block) -> dict[Value, list[Op | None]]:
    """The ops of ``block`` that use each value, once each. None stands for its terminator."""
    users: dict[Value, list[Op | None]] = defaultdict(list)
    for op in block.ops:
        for value in dict.fromkeys(op.inputs):
            users[value].append(op)
    for value in dict.fromkeys(block.results):
        users[value].append(None)
    return users


def constant_values(block: Block) -> set[Value]:
    """The values, at any depth, that hold the same data in every call, whatever their extents."""
    found: set[Value] = set()
    for op in block.walk():
        data = [value for value in op.inputs if value.is_tensor or value in op.captures]
        data = data if any(result.is_tensor for result in op.results) else list(op.inputs)
        sourced = op.inputs or isinstance(op.kind, Constant) or any(r.is_tensor for r in op.results)
        if sourced and not isinstance(op.kind, Barrier | GlobalLoad) and found.issuperset(data):
            found.update(op.results)
    return found


def fingerprint(
    kind: Kind,
    operands: Sequence[Value],
    regions: Sequence[Block],
    local: dict[Value, int] | None = None,
) -> Hashable:
    """Equal for ops that compute the same from the same values."""
    local = {} if local is None else local

    def key(value: Value) -> Hashable:
        if value.is_literal:
            return ("size", value.size)
        if isinstance(value.kind, Constant) and not value.is_tensor:
            return fingerprint(value.kind, (), ())
        return local.get(value, value)

    def block_key(block: Block) -> Hashable:
        local.update({arg: len(local) + n for n, arg in enumerate(block.args)})
        steps = []
        for op in block.ops:
            steps.append(fingerprint(op.kind, op.operands, op.regions, local))
            local.update({result: len(local) + n for n, result in enumerate(op.results)})
        types = tuple(str(arg.type) for arg in block.args)
        return types, tuple(steps), tuple(map(key, block.results))

    if isinstance(kind, Constant):
        data = kind.data
        if data.size <= _COMPARED_ELEMENTS:
            return kind.type, data.tobytes()
        return kind.type, data.__array_interface__["data"], data.strides
    return kind, tuple(map(key, operands)), tuple(map(block_key, regions))
