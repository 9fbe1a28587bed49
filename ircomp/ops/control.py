"""Loops, branches, calls, assertions and dispatch regions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import field

from ircomp.errors import Error, split_sizes
from ircomp.ir import (
    DYNAMIC,
    I1,
    INDEX,
    Block,
    Function,
    Kind,
    Op,
    Requirement,
    Type,
    Value,
    compatible,
)
from ircomp.ops.builder import require, sizes_of
from ircomp.ops.writer import Writer
from ircomp.records import record


def check_types(values: Sequence[Value], wanted: Sequence[Type], what: str) -> None:
    types = [value.type for value in values]
    if len(types) != len(wanted) or not all(map(compatible, types, wanted)):
        found, expected = (", ".join(map(str, listed)) for listed in (types, wanted))
        raise Error(f"expected {what} of type ({expected}), found ({found})")


def _check_passed(values: Sequence[Value], args: Sequence[Value], what: str) -> None:
    """Values that become a block's arguments must have every extent that those promise."""
    check_types(values, [arg.type for arg in args], what)
    for value, arg in zip(values, args):
        if any(isinstance(b, int) and a != b for a, b in zip(value.shape, arg.shape)):
            raise Error(f"expected {what} of type {arg.type}, found {value.type}")


def _assignments(args: Sequence[Value], values: Sequence[Value], writer: Writer) -> str:
    passed = writer.passed_as(values, [arg.type for arg in args])
    return ", ".join(f"{writer.define(a)} = {writer.value(v)}" for a, v in zip(args, passed))


@record()
class For(Kind):
    """Operands: the lower bound, the upper bound, the step, then the carried values."""

    mnemonic = "scf.for"
    opaque_sizes = True

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        (body,) = regions
        counter, *carried = body.args
        require(not counter.is_tensor and counter.element.kind == "int", "expected integer bounds")
        check_types(operands[:3], [counter.type] * 3, "bounds")
        _check_passed(operands[3:], carried, "initial values")
        _check_passed(body.results, carried, "yielded values")
        return [arg.type for arg in carried]

    def write(self, op: Op, writer: Writer) -> str:
        (body,) = op.regions
        low, high, step = map(writer.value, op.operands[:3])
        text = f"{writer.define(body.args[0])} = {low} to {high} step {step}"
        if op.results:
            carried = _assignments(body.args[1:], op.operands[3:], writer)
            text += f" iter_args({carried}) -> ({writer.types(op.results)})"
        if body.args[0].element.name != "index":
            text += f" : {body.args[0].type}"
        return f"{text} {writer.region(body, 'scf.yield', yields=op.results)}"


@record()
class If(Kind):
    mnemonic = "scf.if"
    opaque_sizes = True

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        then, otherwise = regions
        check_types(operands, [I1], "a condition")
        require(not then.args and not otherwise.args, "its regions take no arguments")
        ranked = [
            v.tensor.resized([DYNAMIC] * len(v.shape)) if v.is_tensor else v.type
            for v in then.results
        ]
        check_types(otherwise.results, ranked, "yielded values")
        return [
            a.tensor.resized([x if x == y else DYNAMIC for x, y in zip(a.shape, b.shape)])
            if a.is_tensor
            else a.type
            for a, b in zip(then.results, otherwise.results)
        ]

    def write(self, op: Op, writer: Writer) -> str:
        arrow = f" -> ({writer.types(op.results)})" if op.results else ""
        then, otherwise = (
            writer.region(block, "scf.yield", yields=op.results) for block in op.regions
        )
        return f"{writer.value(op.operands[0])}{arrow} {then} else {otherwise}"


@record()
class While(Kind):
    """The first region yields the condition, then the values for the second or for the results."""

    mnemonic = "scf.while"
    opaque_sizes = True

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        before, after = regions
        check_types(before.results[:1], [I1], "a condition")
        _check_passed(operands, before.args, "initial values")
        _check_passed(before.results[1:], after.args, "forwarded values")
        _check_passed(after.results, before.args, "yielded values")
        return [arg.type for arg in after.args]

    def write(self, op: Op, writer: Writer) -> str:
        before, after = op.regions
        forwarded = before.results[0], *after.args
        return (
            f"({_assignments(before.args, op.operands, writer)})"
            f" : ({writer.types(before.args)}) -> ({writer.types(op.results)})"
            f" {writer.region(before, 'scf.condition', yields=forwarded)}"
            f" do {writer.region(after, 'scf.yield', label=True, yields=before.args)}"
        )


@record()
class Call(Kind):
    """The callee's definition is found by name in the module."""

    mnemonic = "func.call"
    opaque_sizes = True
    has_effect = True
    callee: str
    arguments: tuple[Type, ...]
    results: tuple[Type, ...]

    @staticmethod
    def of(function: Function) -> Call:
        arguments = tuple(arg.type for arg in function.body.args)
        return Call(function.name, arguments, tuple(value.type for value in function.body.results))

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        check_types(operands, self.arguments, "arguments")
        return self.results

    def write(self, op: Op, writer: Writer) -> str:
        passed = writer.passed_as(op.operands, self.arguments)
        types = f"({writer.types(passed)}) -> ({writer.types(op.results)})"
        return f"{writer.symbol(self.callee)}({writer.values(passed)}) : {types}"


@record()
class Assert(Kind):
    """A message may end with room for the two sizes that the condition compares."""

    mnemonic = "cf.assert"
    has_effect = True
    message: str

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        check_types(operands, [I1], "a condition")
        return []

    def compared(self, op: Op) -> Sequence[Value]:
        """The sizes that the message is to give, if any."""
        test = op.operands[0].owner
        is_sized = split_sizes(self.message)[1] and test and test.kind.name == "arith.cmpi"
        return test.operands if test and is_sized and test.operands[0].type is INDEX else ()

    def write(self, op: Op, writer: Writer) -> str:
        return f"{writer.value(op.operands[0])}, {writer.string(self.message)}"


@record()
class GlobalLoad(Kind):
    mnemonic = "util.global.load"
    opaque_sizes = True
    has_effect = True
    symbol: str
    type: Type

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        return [self.type]

    def write(self, op: Op, writer: Writer) -> str:
        return f"{writer.symbol(self.symbol)} : {writer.type(self.type)}"


@record()
class GlobalStore(Kind):
    mnemonic = "util.global.store"
    has_effect = True
    symbol: str

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        return []

    def write(self, op: Op, writer: Writer) -> str:
        (value,) = writer.passed_as(op.operands, [writer.globals[self.symbol]])
        return f"{writer.value(value)}, {writer.symbol(self.symbol)} : {writer.type(value.type)}"


@record()
class Dispatch(Kind):
    """Ops that run as one kernel. The operands are the extents of each result in turn.

    ``buffers`` says which buffer of the workspace each result goes to, once memory is planned.
    """

    mnemonic = "flow.dispatch.region"
    buffers: tuple[int, ...] | None = None
    #: Why producers of its inputs are not part of it. Like locations, these are not printed.
    notes: tuple[str, ...] = field(default=(), compare=False)

    @staticmethod
    def extents(operands: Sequence[Value], body: Block) -> list[Sequence[Value]]:
        rest = iter(operands)
        require(len(operands) == sum(len(v.shape) for v in body.results), "expected every extent")
        return [[next(rest) for _ in value.shape] for value in body.results]

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        (body,) = regions
        require(not body.args, "its region takes no arguments")
        return [
            value.tensor.resized(sizes_of(extents)) if value.is_tensor else value.type
            for value, extents in zip(body.results, self.extents(operands, body))
        ]

    def requirements(self, op: Op) -> Iterator[Requirement]:
        for outer, inner in zip(op.results, op.regions[0].results):
            for a, b in zip(outer.shape, inner.shape):
                if a != b and isinstance(a, int) and isinstance(b, int):
                    yield Requirement.equal(b, a, f"it returns {inner.type}, not {outer.type}")

    def write(self, op: Op, writer: Writer) -> str:
        (body,) = op.regions
        extents = self.extents(op.operands, body)
        types = ", ".join(writer.shaped(v.type, sizes) for v, sizes in zip(op.results, extents))
        plan = f" attributes {{ircomp.buffers = {list(self.buffers)}}}" if self.buffers else ""
        return f"-> ({types}){plan} {writer.region(body, 'flow.return')}"
