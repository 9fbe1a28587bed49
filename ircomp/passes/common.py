"""What several passes build on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ircomp.analysis.bodies import inputs_of, needed_ops
from ircomp.analysis.uses import fingerprint
from ircomp.ir import Block, Function, Op, Size, Value
from ircomp.ir.types import unencoded
from ircomp.ops import build
from ircomp.ops.builder import Builder, open_requirements
from ircomp.ops.control import Assert, Call, GlobalLoad, GlobalStore
from ircomp.ops.rewrite import Rewriter


class Deduplicating(Rewriter):
    """Adding an op that is already in scope gives that op's results."""

    def append(self, op: Op) -> tuple[Value, ...]:
        if op.kind.opaque_sizes or (op.kind.has_effect and not isinstance(op.kind, Assert)):
            return super().append(op)
        found = self.available.setdefault(fingerprint(op), op.results)
        return super().append(op) if found is op.results else found


class Unencoding(Rewriter):
    """The arguments of functions and of regions lose their encodings."""

    def arguments(self, old: Sequence[Value]) -> Sequence[Value]:
        is_encoded = any(arg.is_tensor and arg.tensor.encoding for arg in old)
        return self.new_arguments(old) if is_encoded else old

    def new_arguments(self, old: Sequence[Value]) -> list[Value]:
        new = super().new_arguments(old)
        for arg in new:
            arg.type = unencoded(arg.type)
        return new

    def region(self, block: Block) -> Block:
        types = [unencoded(arg.type) for arg in block.args]
        return self.block(types, lambda *args: self.body(block, args))


class Renamer(Rewriter):
    """Loads, stores and calls refer to these globals and functions by their new names."""

    def __init__(self, variables: Mapping[str, str], functions: Mapping[str, str]) -> None:
        super().__init__()
        self.variables = variables
        self.functions = functions

    def visit(self, op: Op) -> Sequence[Value]:
        kind = op.kind
        if isinstance(kind, GlobalLoad | GlobalStore) and kind.symbol in self.variables:
            kind = replace(kind, symbol=self.variables[kind.symbol])
        elif isinstance(kind, Call) and kind.callee in self.functions:
            kind = replace(kind, callee=self.functions[kind.callee])
        else:
            return self.copy(op)
        return self.add(kind, self.mapped(op.operands))


def check_sizes(b: Builder, op: Op, new_size: Callable[[Size], Size]) -> None:
    """Assert what an op needs of its sizes. Ops on parts of its operands would not notice."""
    for needed in open_requirements(op):
        renamed = needed._replace(left=new_size(needed.left), right=new_size(needed.right))
        build.check(b, renamed, op.kind.name)


def part_of_body(b: Rewriter, op: Op, value: Value, elements: Sequence[Value]) -> Value:
    """Compute one value of ``op``'s body again, from an element of each of its ``inputs_of``.
    Further elements are ignored."""
    (body,) = op.regions
    args = [body.args[number] for number in inputs_of(op, value)]
    part = Block((*args, *op.captures), tuple(needed_ops(body, [value])), (value,))
    return b.inline(part, [*elements[: len(args)], *b.mapped(op.captures)])[0]


def inline_call(b: Rewriter, callee: Function, operands: Sequence[Value]) -> list[Value]:
    body = callee.body
    return b.body(body, [build.cast(b, value, arg.type) for value, arg in zip(operands, body.args)])
