"""Whether the buffers that the IR states give each op the tensors that it reads.

It follows what each buffer holds, through both arms of a branch and two rounds of a loop.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ircomp.analysis import overwrites
from ircomp.analysis.overwrites import storage
from ircomp.analysis.signatures import shape_ops
from ircomp.errors import Error
from ircomp.ir import Block, Function, Op, Value
from ircomp.ops.control import Dispatch, For, GlobalLoad, GlobalStore, If, While
from ircomp.ops.tensor import FromElements, Insert
from ircomp.plan.memory import CALLERS_MEMORY, byte_size, planned_buffers, result_held_in

#: The tensors that can still be read from their buffers.
_Intact = set[Value]


def _makers(block: Block) -> Iterator[tuple[Op, tuple[int, ...] | None]]:
    """The ops that name buffers, with those. What is inside a dispatch has none."""
    for op in block.ops:
        if isinstance(op.kind, Dispatch | FromElements):
            yield op, op.kind.buffers
        elif isinstance(op.kind, For | While | If):
            for region in op.regions:
                yield from _makers(region)


def is_planned(function: Function) -> bool:
    named = [buffers for _, buffers in _makers(function.body)]
    return bool(named) and None not in named


def _wrong(fault: str, op: Op | None = None) -> Error:
    return Error(f"the memory plan is wrong: {fault}", op.location if op else None)


def _name(value: Value) -> str:
    maker = f"what {value.kind.name} gives" if value.kind else "an argument"
    return f"%{value.name}" if value.name else f"{maker} ({value.type})"


def _tensors(values: Sequence[Value]) -> list[Value]:
    return [storage(value) for value in values if value.is_tensor]


def _overwritable(op: Op, is_state: bool) -> Iterator[Value]:
    """The tensors that a dispatch may update or extend while it reads them."""
    for body in op.regions:
        last = body.results[0].owner if len(body.results) == 1 else None
        if last and overwrites.reads_only_what_it_writes(body.ops, last):
            yield from overwrites.destinations(op)[:1]
        if is_state and (appended := overwrites.appended_to(op)):
            yield appended[0]


class _Follower:
    def __init__(self, function: Function, state: Sequence[str]) -> None:
        self.body, self.state = function.body, state
        self.allocated = shape_ops(function)[1]
        try:
            self.buffers = planned_buffers(function.body, state)
        except KeyError as missing:
            raise _wrong(f"{_name(missing.args[0])} is overwritten, and has no buffer") from None
        #: The tensor that was last written to each buffer.
        self.writers: dict[int, Value] = {}
        self.stored: dict[str, Value] = {}

    def function(self) -> None:
        intact: _Intact = set()
        self._block(self.body, intact)
        self._read(_tensors([*self.body.results, *self.stored.values()]), intact, None)
        for number, name in enumerate(self.state):
            if number in self.writers and name not in self.stored:
                raise _wrong(f"{_name(self.writers[number])} overwrites @{name}")
        for value, buffer in self.buffers.items():
            if buffer < 0:
                self._check_result_memory(value, buffer)

    def _check_result_memory(self, value: Value, buffer: int) -> None:
        results = list(map(storage, self.body.results))
        if buffer == CALLERS_MEMORY:
            fits = value in results
        else:
            number = result_held_in(buffer)
            fits = number < len(results) and self.buffers.get(results[number]) == buffer
            if fits and not self.allocated[number]:  # Printing forgets which symbols are equal.
                excess = byte_size(value) - byte_size(results[number])
                fits = not isinstance(excess, int) or excess <= 0
        if not fits:
            raise _wrong(f"{_name(value)} cannot be in the caller's memory", value.owner)

    def _read(self, values: Sequence[Value], intact: _Intact, op: Op | None) -> None:
        for value in values:
            if value in self.buffers and value not in intact:
                buffer, when = self.buffers[value], op.kind.name if op else "the end of its block"
                other = self.writers.get(buffer, value)
                cause = "been handed on" if other is value else f"been given to {_name(other)}"
                raise _wrong(f"{when} reads {_name(value)}, whose buffer {buffer} has {cause}", op)

    def _clear(self, values: Sequence[Value], intact: _Intact) -> None:
        taken = {self.buffers[value] for value in values} - {CALLERS_MEMORY}
        intact -= {value for value in intact if self.buffers[value] in taken}

    def _write(self, values: Sequence[Value], intact: _Intact, op: Op) -> None:
        self._clear(values, intact)
        places = [self.buffers[x] for x in values if self.buffers[x] != CALLERS_MEMORY]
        if len(set(places)) < len(places):
            raise _wrong(f"{op.kind.name} has one buffer for two tensors", op)
        self.writers |= {self.buffers[value]: value for value in values}
        intact.update(values)

    def _block(self, block: Block, intact: _Intact) -> None:
        for op in block.ops:
            self._op(op, intact)

    def _yield(self, block: Block, to: Sequence[Value], intact: _Intact, op: Op) -> None:
        """Run a region, whose results then exchange their buffers with those of ``to``."""
        self._block(block, intact)
        yielded = _tensors(block.results)
        self._read(yielded, intact, op)
        if len(set(yielded)) < len(yielded) or not all(x in self.buffers for x in yielded):
            raise _wrong(f"{op.kind.name} yields a tensor that has no buffer of its own", op)
        self._clear(yielded, intact)
        self._write(_tensors(to), intact, op)

    def _op(self, op: Op, intact: _Intact) -> None:
        kind, results = op.kind, _tensors(op.results)
        if isinstance(kind, For | While):
            self._read(_tensors(op.operands), intact, op)
            return self._loop(op, intact)
        if isinstance(kind, If):
            other = set(intact)
            self._yield(op.regions[0], op.results, intact, op)
            self._yield(op.regions[1], op.results, other, op)
            return intact.intersection_update(other)
        self._read(overwrites.tensors_read(op), intact, op)
        if isinstance(kind, Dispatch | FromElements):
            self._check_overlap(op)
        if isinstance(kind, Dispatch | FromElements | Insert):
            self._write(results, intact, op)
        elif isinstance(kind, GlobalStore):
            self.stored[kind.symbol] = op.operands[0]
        elif isinstance(kind, GlobalLoad) and self.state.index(kind.symbol) not in self.writers:
            intact.update(results)

    def _check_overlap(self, op: Op) -> None:
        read = [x for x in overwrites.tensors_read(op) if x in self.buffers]
        for result in op.results:
            buffer = self.buffers[result]
            for value in (x for x in read if self.buffers[x] == buffer != CALLERS_MEMORY):
                if value not in _overwritable(op, is_state=0 <= buffer < len(self.state)):
                    clash = f"{_name(result)} is written to buffer {buffer}"
                    raise _wrong(f"{clash} while {_name(value)} is read from it", op)

    def _loop(self, op: Op, intact: _Intact) -> None:
        first, last = op.regions[0], op.regions[-1]
        self._write(_tensors(first.args), intact, op)
        for _ in range(2):
            if isinstance(op.kind, While):
                self._yield(first, last.args, intact, op)
            self._yield(last, first.args, intact, op)
        if isinstance(op.kind, While):
            self._yield(first, op.results, intact, op)
        else:
            self._write(_tensors(op.results), intact, op)


def check_planned(function: Function, state: Sequence[str]) -> None:
    """``state`` has the names of the module's globals."""
    for op, buffers in _makers(function.body):
        if len(buffers or ()) != len(op.results):
            raise _wrong(f"{op.kind.name} needs one buffer for each result", op)
    _Follower(function, state).function()
