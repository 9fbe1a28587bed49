"""Layers repeat. What a pass has made of one dispatch, it can copy for the others like it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ircomp.analysis.uses import Form, form_of, known_scalar, outer_values
from ircomp.ir import INDEX, Block, Op, Value
from ircomp.ir.core import symbol_of
from ircomp.ops.builder import captures_of
from ircomp.ops.rewrite import Rewriter
from ircomp.records import record


def _steps(block: Block) -> list[Op]:
    """The ops that blocks of the same form have in common."""
    return [op for op in block.ops if not (op.results and known_scalar(op.result))]


def _is_size_or_constant(value: Value) -> bool:
    """Whether a copy of its op gives the same, so that the types that follow from it stay."""
    return bool(known_scalar(value) or (value.type is INDEX and not symbol_of(value.size, value)))


def _is_simple(op: Op) -> bool:
    if op.has_effect or op.kind.opaque_sizes or any(map(outer_values, op.regions)):
        return False
    return op.result.is_tensor or _is_size_or_constant(op.result)


def _bodies(block: Block) -> dict[Form, list[Block]]:
    """Those of its ops that need nothing from outside, by their forms."""
    found = defaultdict(list)
    own = set(block.ops)
    for op in block.ops:
        is_apart = not any(value.owner in own or not known_scalar(value) for value in op.captures)
        if len(op.regions) == 1 and is_apart:
            found[form_of(op.regions[0])].append(op.regions[0])
    return found


@record(eq=False)
class Rewritten:
    """``ops`` are what became of the body ``old``, when its tensors had become ``inputs``."""

    old: Block
    inputs: Sequence[Value]
    ops: Sequence[Op]

    def can_repeat(self, results: Sequence[Value]) -> bool:
        """Whether the ops are simple enough, and read no other tensors."""
        tensors = set(self.inputs)
        if len(tensors) < len(self.inputs) or not all(map(_is_simple, self.ops)):
            return False
        tensors.update(value for op in self.ops for value in op.results)
        read = (value for op in self.ops for value in op.operands if value.is_tensor)
        return tensors.issuperset(read) and tensors.issuperset(results)

    def repeat(self, b: Rewriter, old: Block, inputs: Sequence[Value]) -> dict[Value, Value]:
        """Add the ops for a body of the same form, and return what stands for each value."""
        pairs = list(zip(_steps(self.old), _steps(old), strict=True))
        locations = {first.location: own.location for first, own in pairs}
        names = {x.name: y.name for first, own in pairs for x, y in zip(first.results, own.results)}
        names |= {x.name: y.name for x, y in zip(self.inputs, inputs)}
        bodies = _bodies(old)
        values = dict(zip(self.inputs, inputs))
        for op in self.ops:
            operands = tuple(map(values.get, op.operands, op.operands))
            b.location = locations.get(op.location, b.location)
            if not op.result.is_tensor:
                values[op.result] = b.value(op.kind, *operands)
                continue
            new = op.reading(operands, op.regions, b.location)
            if op.regions:
                body = _unshared(b, op.regions[0], bodies, values)
                new = replace(new, regions=(body,), captures=captures_of(body)).owning_results()
            b.ops.append(new)
            for first, own in zip(op.results, new.results):
                values[first] = own
                own.name = first.name and names.get(first.name, "")
        return values


def _unshared(
    b: Rewriter, like: Block, spare: dict[Form, list[Block]], values: dict[Value, Value]
) -> Block:
    """A body of the same form, since no two ops may have the same one."""
    while spare.get(form_of(like)):
        if b.take_over(body := spare[form_of(like)].pop()):
            return body
    return b.repeated_region(like, values)
