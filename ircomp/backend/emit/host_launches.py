"""The code around a dispatch's kernels: it finds room for the results, picks a version, and shares
out the tasks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ircomp.backend.emit.host_state import mark_as_changing
from ircomp.backend.emit.host_values import HostValues, Input
from ircomp.backend.emit.indices import operand_or_true
from ircomp.backend.emit.runtime_calls import (
    CONTEXT,
    Room,
    make_room,
    return_if_failed,
)
from ircomp.backend.emit.statements import SLOT, Need, emit_launch
from ircomp.backend.emit.steps import Base, Place
from ircomp.backend.emit.unit import Unit
from ircomp.backend.llvm.code import Operand, literal
from ircomp.ir import Leaf, Op, Size, Value
from ircomp.loops.dispatch import Launch
from ircomp.loops.functions import Renaming, Repeat, Version
from ircomp.loops.nodes import Prepared
from ircomp.loops.partials import Partials
from ircomp.plan.memory import byte_size


class Setting(NamedTuple):
    """What the memory plan and the options add to a dispatch."""

    rooms: tuple[Room, ...]
    changes_state: bool
    #: Where its time is added up, if anywhere.
    counter: int | None


def _with_room(values: HostValues, record: Operand, size: Size, room: Room) -> Operand:
    """The data of a buffer that has so many bytes."""
    code = values.code
    if room is not Room.THERE_ALREADY:
        make_room(code, room, record, values.number(size))
    return code.load("ptr", 1, record)


def allocate(values: HostValues, value: Value, room: Room) -> None:
    """Define a new tensor, in the memory that is planned for it."""
    values.define(value, _with_room(values, values.address(value), byte_size(value), room))


def renamed(item: Input, renaming: Renaming) -> Input:
    if isinstance(item, Prepared):
        return Prepared(item.type, renaming.get(item.source, item.source), item.prepare)
    own: Input = renaming.get(item, item)
    return own


def _given(values: HostValues, item: Input, repeat: Repeat) -> Operand:
    if isinstance(item, Leaf):
        return values.number(repeat.own(item.expr))
    if isinstance(item, Partials):
        record = values.code.call("ptr", 1, "rt.partials", CONTEXT)
        size = repeat.own(item.shape[0] * item.element.bytes)
        return _with_room(values, record, size, Room.RESERVED)
    own = renamed(item, repeat.renaming)
    return values.operand(own) if isinstance(own, Value) else values.address(own)


class Launcher:
    """Each launch's function is emitted once for all the functions of a variant."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self._tasks: dict[Launch, tuple[str, list[Need]]] = {}

    def dispatch(
        self,
        values: HostValues,
        op: Op,
        versions: Sequence[Version],
        setting: Setting,
        repeat: Repeat,
        odd_round: Operand,
    ) -> None:
        """``odd_round`` says whether the innermost loop around it is in an odd round."""
        code = values.code
        if setting.changes_state:
            mark_as_changing(values)
        for result, room in zip(op.results, setting.rooms):
            allocate(values, result, room)
        start = None if setting.counter is None else code.call("i64", 1, "rt.clock")
        self._first_of(values, versions, repeat, odd_round)
        if start and setting.counter is not None:
            counter = values.address(Place(Base.COUNTERS, 8 * setting.counter))
            elapsed = code.binary("sub", code.call("i64", 1, "rt.clock"), start)
            code.store(code.binary("add", code.load("i64", 1, counter), elapsed), counter)

    def _first_of(
        self, values: HostValues, versions: Sequence[Version], repeat: Repeat, odd: Operand
    ) -> None:
        first, *others = versions
        if others:
            holds = operand_or_true(values.emit.all_hold(list(map(repeat.own, first.bounds))))
            arms = (partial(self._first_of, values, x, repeat, odd) for x in ([first], others))
            return values.emit.branch(holds, *arms)
        code = values.code
        for launch in first.launches:
            if launch not in self._tasks:
                self._tasks[launch] = emit_launch(launch, self.unit)
            name, needs = self._tasks[launch]
            closure = values.closure(len(needs))
            for position, item in enumerate(needs):
                given = _given(values, renamed(item, first.values), repeat)
                code.store(given, code.offset(closure, "i8", SLOT * position))
            counts = [values.number(repeat.own(n)) for n in (launch.tasks, launch.scratch.bytes)]
            order = odd if launch.alternates else literal("i1", 0)
            task = Operand("ptr", f"@{name}")
            status = code.call("i32", 1, "rt.parallel", CONTEXT, task, closure, *counts, order)
            return_if_failed(code, status)
