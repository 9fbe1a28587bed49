"""The sweep that every pass is: build a new function from an old one through a value map.

Ops are never changed, so the new function shares with the old one all that stays the same.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ircomp.ir import (
    Block,
    Function,
    Leaf,
    Module,
    Op,
    Size,
    Symbol,
    TensorType,
    Type,
    Value,
    index,
    remembered,
)
from ircomp.ir.core import symbol_of
from ircomp.ops.builder import Builder, captures_of
from ircomp.ops.scalar import is_wide_integer
from ircomp.ops.structured import Generic


class Rewriter(Builder):
    """Hands on a function's ops. Override ``visit`` to change them.

    An op whose operands get other types has its own inferred again, so the sizes of old values
    must not be used in new ops.
    """

    #: Whether ``visit`` is always shown the scalar ops in the bodies of structured ops.
    visits_bodies = True

    def __init__(self) -> None:
        super().__init__()
        self.mapping: dict[Value, Value] = {}
        #: The old ops and arguments that are part of the new function. Each can be so only once.
        self.kept: set[Op | Value | None] = set()
        self.renaming = _Renaming()

    def __getitem__(self, old: Value) -> Value:
        return self.mapping.get(old, old)

    def mapped(self, old: Iterable[Value]) -> list[Value]:
        values = tuple(old)
        return list(map(self.mapping.get, values, values))

    def visit(self, op: Op) -> Sequence[Value]:
        """Add the ops that replace ``op``, and return what replaces its results."""
        return self.copy(op)

    def copy(
        self, op: Op, operands: Sequence[Value] | None = None, visit_body: bool = True
    ) -> Sequence[Value]:
        """``op`` on the new operands. It is verified again only if their types are really new."""
        operands = tuple(self.mapped(op.operands) if operands is None else operands)
        regions = op.regions
        is_alike = True
        if regions:
            skips = isinstance(op.kind, Generic) and not (visit_body and self.visits_bodies)
            if not (skips and self.take_over(regions[0])):
                is_alike = skips and tuple(self.mapped(op.captures)) == op.captures
                regions = tuple(map((self.copier() if is_alike else self).region, regions))
                is_alike = is_alike or regions == op.regions
        is_same = operands == op.operands and regions == op.regions
        if is_same and op not in self.kept and _owns_results(op):
            self.kept.add(op)
            return self.append(op)
        if is_alike and _gives_no_sizes(op) and len(operands) == len(op.operands):
            if all(map(_is_alike, op.operands, operands)):
                return self.append(op.reading(operands, regions, self.location))
            if types := self.renaming.result_types(op, operands):
                return self.append(op.reading(operands, regions, self.location, types))
        results = self.add(op.kind, operands, regions)
        if not _gives_no_sizes(op):
            self.renaming.note(op.results, results)
        return results

    def may_take_over(self, body: Block) -> bool:
        """Whether an old block can be part of the new function as it is."""
        if (captures := captures_of(body)) and tuple(self.mapped(captures)) != captures:
            return False
        return self.kept.isdisjoint(body.args + body.ops) and _is_live(body)

    def take_over(self, body: Block) -> bool:
        if is_taken := self.may_take_over(body):
            self.kept.update(body.args, body.ops)
        return is_taken

    def copier(self) -> Rewriter:
        """A rewriter that changes nothing, and shares this one's current block and value map."""
        plain = TensorRewriter()
        plain.ops, plain.available, plain.location = self.ops, self.available, self.location
        plain.mapping, plain.kept, plain.renaming = self.mapping, self.kept, self.renaming
        return plain

    def emit(self, op: Op) -> None:
        self.location = op.location
        self.bind(op.results, self.visit(op))

    def bind(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        for before, after in zip(old, new):
            self.mapping[before] = after
            if before.name and not after.name and self.kept.isdisjoint((after, after.owner)):
                after.name = before.name

    def body(self, block: Block, args: Sequence[Value]) -> list[Value]:
        """Rewrite the ops of ``block`` into the current block."""
        self.bind(block.args, args)
        for op in block.ops:
            self.emit(op)
        return self.mapped(block.results)

    def region(self, block: Block) -> Block:
        is_free = self.kept.isdisjoint(block.args)
        args = block.args if is_free else [Value.fresh(arg.type) for arg in block.args]
        return self._rewritten(block, args)

    def _rewritten(self, block: Block, args: Sequence[Value]) -> Block:
        if args is block.args:
            self.kept.update(args)
        new = self.block_of(args, lambda *args: self.body(block, args))
        is_same = (new.args, new.ops, new.results) == (block.args, block.ops, block.results)
        return block if is_same and _is_live(block) else new

    def arguments(self, old: Sequence[Value]) -> Sequence[Value]:
        """Those of the new function."""
        return old

    def new_arguments(self, old: Sequence[Value]) -> list[Value]:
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
        self.kept.clear()
        body = self._rewritten(function.body, self.arguments(function.body.args))
        return replace(function, body=without_dead_ops(body))

    def module(self, module: Module) -> Module:
        return module.with_functions([self.function(function) for function in module.functions])


class TensorRewriter(Rewriter):
    """For a pass that leaves the bodies of structured ops alone."""

    visits_bodies = False


def _owns_results(op: Op) -> bool:
    """One that a pass has made with ``replace`` does not."""
    return not op.results or op.results[0].owner is op


class _Renaming:
    """The copy of an op that defines a size gives it a new symbol, and so changes the types of all
    that follows. Those ops are as valid as they were."""

    def __init__(self) -> None:
        self._symbols: dict[Leaf, Size] = {}
        self._sizes: dict[Size, Size] = {}

    def note(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        for before, after in zip(old, new):
            pairs = list(zip(before.shape, after.shape))
            if is_wide_integer(before.type) and before.type is after.type:
                pairs = [(before.size, after.size)]
            for was, now in pairs:
                symbol = symbol_of(was, before)
                if symbol and symbol_of(now, after):
                    self._symbols[symbol] = now
                    self._sizes.clear()

    def size(self, size: Size) -> Size:
        if size not in self._sizes:
            self._sizes[size] = index.substitute(size, self._symbols)
        return self._sizes[size]

    def _type(self, type: Type) -> Type:
        if not isinstance(type, TensorType):
            return type
        shape = tuple(map(self.size, type.shape))
        return type if shape == type.shape else type.resized(shape)

    def result_types(self, op: Op, operands: Sequence[Value]) -> list[Type] | None:
        """Those of ``op`` on these operands, or None if they have to be inferred."""
        if not self._symbols or (op.regions and not isinstance(op.kind, Generic)):
            return None
        for old, new in zip(op.operands, operands):
            if self._type(old.type) != new.type:
                return None
            if is_wide_integer(old.type) and self.size(old.size) != new.size:
                return None
        return [self._type(result.type) for result in op.results]


def _gives_no_sizes(op: Op) -> bool:
    scalars = [result.type for result in op.results if not result.is_tensor]
    return not op.kind.opaque_sizes and not any(map(is_wide_integer, scalars))


def _is_alike(old: Value, new: Value) -> bool:
    if old is new:
        return True
    if old.type is not new.type and old.type != new.type:
        return False
    return old.is_tensor or not is_wide_integer(old.type) or old.size == new.size


@remembered
def _is_live(block: Block) -> bool:
    """Whether something needs each op, at any depth."""
    live = set(block.results)
    for op in reversed(block.ops):
        if not op.has_effect and live.isdisjoint(op.results):
            return False
        if op.regions and not all(map(_is_live, op.regions)):
            return False
        live.update(op.inputs)
    return True


def without_dead_ops(block: Block) -> Block:
    """``block`` less the ops that nothing needs. An op with such ops inside it is replaced by one
    that takes over its results, and so it must not be part of another function."""
    if _is_live(block):
        return block
    live = set(block.results)
    kept = []
    for op in reversed(block.ops):
        if not op.has_effect and live.isdisjoint(op.results):
            continue
        if op.regions and not all(map(_is_live, op.regions)):
            regions = tuple(map(without_dead_ops, op.regions))
            used = {value for region in regions for value in captures_of(region)}
            captures = tuple(value for value in op.captures if value in used)
            op = replace(op, regions=regions, captures=captures).owning_results()
        live.update(op.inputs)
        kept.append(op)
    return Block(block.args, tuple(reversed(kept)), block.results)
