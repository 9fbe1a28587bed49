"""Where the extents of a contraction's loops can be read, for printing ``encoding_dims``.

IREE wants them on each op that sets or unsets an encoding. They are not operands here, since they
would tie the encoding of one factor to the other factor, and so keep it from moving.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ircomp.ir import Block, Encoding, TensorType, Value

#: The loop that each of some axes of tensors is. The nearest come first.
Extents = dict[tuple[Value, int], int]


def _encoding(value: Value) -> Encoding | None:
    return value.type.encoding if isinstance(value.type, TensorType) else None


def _edges(block: Block) -> Iterator[tuple[Value, Value]]:
    """Each encoded tensor with those that it is computed from, in the program's order."""
    for op in block.ops:
        for region in op.regions:
            yield from _edges(region)
        for number, result in enumerate(op.results):
            if _encoding(result):
                yielded = [v for region in op.regions for v in region.results[number : number + 1]]
                yield from ((v, result) for v in (*op.operands, *yielded) if v.is_tensor)


def _own(tensor: Value, encoding: Encoding | None) -> Extents:
    loops = encoding.tensor_map.positions if encoding else ()
    if len(loops) != len(tensor.shape):
        return {}
    return {(tensor, axis): loop for axis, loop in enumerate(loops) if loop is not None}


def loop_extents(body: Block) -> dict[Value, Extents]:
    """For each encoded tensor, the dims of tensors around it that are loops of its contraction."""
    found: dict[Value, Extents] = defaultdict(dict)
    edges = list(_edges(body))
    for source, result in edges:
        found[result] |= _own(source, _encoding(source) or _encoding(result))
        found[result] |= found[source]
    for source, result in reversed(edges):
        if _encoding(source):
            found[source] |= found[result]
    return found
