"""The sweep that every pass is: build a new function from an old one through a value map."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ircomp.ir import Block, Function, Leaf, Module, Op, Size, Symbol, Value, index
from ircomp.ops.builder import Builder


class Rewriter(Builder):
    """Copies a function. Override ``visit`` to change it.

    Types are inferred again for every op, so the sizes of old values must not be used in new ops.
    """

    def __init__(self) -> None:
        super().__init__()
        self.mapping: dict[Value, Value] = {}

    def __getitem__(self, old: Value) -> Value:
        return self.mapping.get(old, old)

    def mapped(self, old: Iterable[Value]) -> list[Value]:
        return [self.mapping.get(value, value) for value in old]

    def visit(self, op: Op) -> Sequence[Value]:
        """Add the ops that replace ``op``, and return what replaces its results."""
        return self.copy(op)

    def copy(self, op: Op, operands: Sequence[Value] | None = None) -> Sequence[Value]:
        regions = [self.region(block) for block in op.regions]
        operands = self.mapped(op.operands) if operands is None else operands
        return self.add(op.kind, operands, regions)

    def copier(self) -> Rewriter:
        """A rewriter that changes nothing, and shares this one's current block and value map."""
        plain = Rewriter()
        plain.ops, plain.available, plain.mapping = self.ops, self.available, self.mapping
        plain.location = self.location
        return plain

    def emit(self, op: Op) -> None:
        self.location = op.location
        self.bind(op.results, self.visit(op))

    def bind(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        for before, after in zip(old, new):
            self.mapping[before] = after
            after.name = after.name or before.name

    def body(self, block: Block, args: Sequence[Value]) -> list[Value]:
        """Rewrite the ops of ``block`` into the current block."""
        self.bind(block.args, args)
        for op in block.ops:
            self.emit(op)
        return self.mapped(block.results)

    def region(self, block: Block) -> Block:
        return self.block([arg.type for arg in block.args], lambda *args: self.body(block, args))

    def arguments(self, old: Sequence[Value]) -> list[Value]:
        """New arguments, whose extents share symbols wherever the old ones' did."""
        renamed: dict[Leaf, Size] = {}
        new = [Value(arg.type, arg.name) for arg in old]
        for before, after in zip(old, new):
            if before.is_tensor:
                for axis, extent in enumerate(before.shape):
                    for leaf in index.leaves(self.representative(extent)):
                        renamed.setdefault(leaf, Symbol(after, axis).expr)
                shape = [index.substitute(self.representative(n), renamed) for n in before.shape]
                after.type = before.tensor.resized(shape)
        return new

    def representative(self, extent: Size) -> Size:
        return extent

    def function(self, function: Function) -> Function:
        self.location = function.location
        args = self.arguments(function.body.args)
        body = self.block_of(args, lambda *args: self.body(function.body, args))
        return replace(function, body=without_dead_ops(body))

    def module(self, module: Module) -> Module:
        return module.with_functions([self.function(function) for function in module.functions])


def without_dead_ops(block: Block) -> Block:
    """``block`` less the ops that nothing needs. Its values are taken over, not copied."""
    live, kept = set(block.results), []
    for op in reversed(block.ops):
        if not op.has_effect and live.isdisjoint(op.results):
            continue
        regions = tuple(map(without_dead_ops, op.regions))
        if any(new is not old for new, old in zip(regions, op.regions)):
            used = {v for region in regions for inner in region.ops for v in inner.inputs}
            used.update(value for region in regions for value in region.results)
            op = replace(op, regions=regions, captures=tuple(v for v in op.captures if v in used))
            for result in op.results:
                result.owner = op
        live.update(op.inputs)
        kept.append(op)
    kept.reverse()
    return block if tuple(kept) == block.ops else Block(block.args, tuple(kept), block.results)
