"""Loops and branches around dispatches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ircomp.backend.llvm.code import Operand, i64, register_type
from ircomp.ir import Block, Op, Value
from ircomp.ops.control import For, If

if TYPE_CHECKING:
    from ircomp.backend.emit.host import Host


class ControlFlow:
    """A loop or branch. Scalars and extents pass through stack slots, tensors through buffers."""

    def __init__(self, host: Host, op: Op) -> None:
        self.host, self.op, self.code = host, op, host.code

    def slots(self, values: Sequence[Value]) -> list[list[Operand]]:
        return [
            [self.code.local("i64") for _ in v.shape]
            if v.is_tensor
            else [self.code.local(register_type(v.element))]
            for v in values
        ]

    def send(self, values: Sequence[Value], slots: Sequence[Sequence[Operand]]) -> None:
        for value, places in zip(values, slots):
            parts = (
                map(self.host.number, value.shape)
                if value.is_tensor
                else [self.host.operand(value)]
            )
            for part, place in zip(parts, places):
                self.code.store(part, place)

    def receive(self, values: Sequence[Value], slots: Sequence[Sequence[Operand]]) -> None:
        host, code = self.host, self.code
        for value, places in zip(values, slots):
            if value.is_tensor:
                data = code.load("ptr", 1, host.record(host.plan.buffer_of[value]))
                host.define(value, data, [code.load("i64", 1, place) for place in places])
            else:
                host.define(value, code.load(register_type(value.element), 1, places[0]))

    def exchange(self, first: Sequence[Value], second: Sequence[Value]) -> None:
        for a, b in zip(first, second):
            if a.is_tensor:
                self.host.swap(self.host.plan.buffer_of[a], self.host.plan.buffer_of[b])

    def leave(
        self, block: Block, values: Sequence[Value], slots: Sequence[Sequence[Operand]]
    ) -> None:
        self.send(values, slots)
        self.host.transfer(block)

    def emit(self) -> None:
        host, op, code = self.host, self.op, self.code
        out = self.slots(op.results)
        if isinstance(op.kind, If):
            condition = host.operand(op.operands[0])
            for block, taken in zip(op.regions, (condition, code.binary("xor", condition, 1))):
                with host.inner_lines(), code.when(taken), host.scope():
                    host.run_ops(block)
                    self.leave(block, block.results, out)
        elif isinstance(op.kind, For):
            self._for(out)
        else:
            self._while(out)
        self.receive(op.results, out)

    def _for(self, out: Sequence[Sequence[Operand]]) -> None:
        host, op, code = self.host, self.op, self.code
        (body,) = op.regions
        counter, *carried = body.args
        low, high, step = (
            code.cast("sext", host.operand(value), "i64") for value in op.operands[:3]
        )
        host.fail_if(
            code.binary("icmp sle", step, 0), "the step of scf.for must be positive", op.location
        )
        span = code.binary("sub", code.binary("sub", high, low), 1)
        rounds = code.binary("add", code.binary("udiv", span, step), 1)
        rounds = code.select(code.binary("icmp slt", low, high), rounds, i64(0))
        self.send(op.operands[3:], out)
        host.transfer(op)
        with host.inner_lines(), code.loop(i64(0), rounds) as round, host.scope():
            position = code.binary("add", low, code.binary("mul", round, step))
            host.define(counter, code.cast("trunc", position, register_type(counter.element)))
            self.receive(carried, out)
            host.run_ops(body)
            self.leave(body, body.results, out)
            self.exchange(carried, op.results)
        self.exchange(carried, op.results)

    def _while(self, out: Sequence[Sequence[Operand]]) -> None:
        host, op, code = self.host, self.op, self.code
        before, after = op.regions
        entered, again = self.slots(before.args), code.fresh("again")
        self.send(op.operands, entered)
        host.transfer(op)
        with host.inner_lines(), host.scope():
            code.start(again)
            self.receive(before.args, entered)
            host.run_ops(before)
            condition = host.operand(before.results[0])
            self.leave(before, before.results[1:], out)
            with host.inner_lines(), code.when(condition), host.scope():
                self.exchange(op.results, after.args)
                self.receive(after.args, out)
                host.run_ops(after)
                self.leave(after, after.results, entered)
                code.line(f"br label %{again}\n{code.fresh('never')}:")
