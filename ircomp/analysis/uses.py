"""Who uses each value, which values are constant, and which ops are the same."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from ircomp.ir import Block, Op, Value, remembered
from ircomp.ops.builder import captures_of
from ircomp.ops.control import GlobalLoad
from ircomp.ops.scalar import Constant, Poison
from ircomp.ops.structured import Generic
from ircomp.ops.tensor import Barrier


def users_in(block: Block) -> dict[Value, list[Op | None]]:
    """The ops of ``block`` that use each value, once each. None stands for its terminator."""
    users: dict[Value, list[Op | None]] = defaultdict(list)
    for op in block.ops:
        for value in dict.fromkeys(op.inputs):
            users[value].append(op)
    for value in dict.fromkeys(block.results):
        users[value].append(None)
    return users


def outside_bodies(block: Block) -> list[Op]:
    """The ops at any depth, but for those in the bodies of structured ops."""
    found = []
    for op in block.ops:
        found.append(op)
        if op.regions and not isinstance(op.kind, Generic):
            found += [inner for region in op.regions for inner in outside_bodies(region)]
    return found


@remembered
def constant_values(block: Block) -> frozenset[Value]:
    """The values outside of bodies that are made of constants alone. An op that gives a tensor may
    still have any scalars as operands, so the extents, offsets or fill may differ between calls."""
    found: set[Value] = set()
    for op in outside_bodies(block):
        if not op.results or isinstance(op.kind, Barrier | GlobalLoad):
            continue
        if op.results[0].is_tensor or any(result.is_tensor for result in op.results[1:]):
            data = [value for value in op.operands if value.is_tensor or value in op.captures]
            is_constant = found.issuperset(data) and found.issuperset(op.captures)
        else:
            is_sourced = bool(op.inputs) or isinstance(op.kind, Constant)
            is_constant = is_sourced and found.issuperset(op.inputs)
        if is_constant:
            found.update(op.results)
    return frozenset(found)


class Form:
    """What a block computes, whichever values it captures. Its hash is worked out once."""

    __slots__ = ("_hash", "parts")

    def __init__(self, *parts: Hashable) -> None:
        self.parts = parts
        self._hash = hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Form) and self.parts == other.parts


@remembered
def _constant_key(op: Op) -> Hashable:
    kind = op.kind
    assert isinstance(kind, Constant)
    return kind.type, kind.source if kind.type.shape else kind.data.tobytes()


def known_scalar(value: Value) -> Hashable | None:
    """What a literal or a constant scalar is."""
    if value.is_literal:
        return "size", value.size
    if value.owner and isinstance(value.kind, Constant) and not value.is_tensor:
        return _constant_key(value.owner)
    return value.kind if isinstance(value.kind, Poison) else None


@remembered
def outer_values(block: Block) -> tuple[Value, ...]:
    """What it captures, less the constant scalars, which are part of its form."""
    return tuple([x for x in captures_of(block) if x.is_tensor or not known_scalar(x)])


def _described(op: Op, names: Mapping[Value, int]) -> Hashable:
    if isinstance(op.kind, Constant):
        return _constant_key(op)
    inputs = op.operands
    for block in op.regions:
        inputs += outer_values(block)
    keys = [names.get(x, x) if x.is_tensor else known_scalar(x) or names.get(x, x) for x in inputs]
    return op.kind, *keys, *map(form_of, op.regions)


@remembered
def form_of(block: Block) -> Form:
    names = {value: n for n, value in enumerate((*block.args, *outer_values(block)))}
    steps = []
    for op in block.ops:
        if op.operands or op.regions or not (op.results and known_scalar(op.result)):
            steps.append(_described(op, names))
            for result in op.results:
                names[result] = len(names)
    types = tuple([str(arg.type) if arg.is_tensor else arg.type for arg in block.args])
    return Form(types, *steps, *[known_scalar(x) or names[x] for x in block.results])


def typed_form(ops: Sequence[Op], results: Sequence[Value]) -> Hashable:
    """Equal for ops that differ only in which tensors they read, as those of repeated layers do."""
    block = Block((), tuple(ops), tuple(results))
    return form_of(block), *[x.type if x.is_tensor else x for x in outer_values(block)]


def fingerprint(op: Op) -> Hashable:
    """Equal for ops that compute the same from the same values."""
    return _described(op, {})
