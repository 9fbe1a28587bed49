"""Which buffer holds each tensor, and where a copy is needed because a tensor lives on.

A buffer is used again as soon as its tensor is dead, and grows to the largest that it has held. So
one plan serves static, dynamic and data-dependent sizes, and a repeated call allocates nothing.
An update overwrites its destination, and state that grows is extended where it lies. A loop keeps
each tensor that it carries in the buffer of the initial value, and a block that yields from
another buffer exchanges the two. Results are computed where the caller will find them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ircomp.analysis import overwrites
from ircomp.analysis.access import volume
from ircomp.analysis.overwrites import appended_to, destinations, storage
from ircomp.analysis.signatures import shape_ops
from ircomp.errors import Error
from ircomp.host import CACHE_LINE
from ircomp.ir import Block, Function, Op, Size, Value, index
from ircomp.ops.control import Dispatch, For, GlobalLoad, GlobalStore, If, While
from ircomp.ops.scalar import Constant
from ircomp.ops.tensor import FromElements, Insert
from ircomp.plan.bit_planes import SPLIT_WIDTHS
from ircomp.plan.results import Lineage

#: In place of a buffer: the result is computed straight into the caller's memory.
CALLERS_MEMORY = -1
#: Buffers and constants start at a cache line.
ALIGNMENT = CACHE_LINE


def result_memory(number: int) -> int:
    """In place of a buffer: the memory of that result, for all the tensors that lead to it."""
    return CALLERS_MEMORY - 1 - number


def result_held_in(buffer: int) -> int:
    return CALLERS_MEMORY - 1 - buffer


def byte_size(value: Value) -> Size:
    return index.product(value.shape) * value.element.bytes


def stored_bits(value: Value) -> int | None:
    """What an element takes if several share a byte, as they do in narrow constants."""
    bits = value.element.bits
    is_packed = bits in (2, 4) or (bits in SPLIT_WIDTHS and value.element.kind == "int")
    return bits if is_packed and isinstance(storage(value).kind, Constant) else None


def element_bits(value: Value) -> int:
    return stored_bits(value) or 8 * value.element.bytes


def _tensors(values: Sequence[Value]) -> list[Value]:
    return [value for value in values if value.is_tensor]


class MemoryPlan:
    """The first buffers are those of the ``state``, one for each global, and hold nothing else."""

    def __init__(self, function: Function, state: Sequence[str]) -> None:
        #: The buffer of each tensor that a dispatch or ``tensor.from_elements`` makes.
        self.buffers: dict[Value, int] = {}
        #: The operands of ops, and the results of blocks, that are copied first; and to where.
        self.copies: dict[tuple[Op | Block, int], int] = {}
        self._state, self._capacities = state, [0] * len(state)
        self._stored = {
            op.kind.symbol for op in function.body.ops if isinstance(op.kind, GlobalStore)
        }
        self._busy: set[int] = set()
        body, (_, allocated) = function.body, shape_ops(function)
        later = {storage(v) for v, is_allocated in zip(body.results, allocated) if is_allocated}
        self._returned = set(map(storage, body.results)) - later
        self._updated: dict[Value, Value] = {}
        self._block(body, {})
        self._into_results(body, allocated)
        for number, value in enumerate(body.results):
            if stored_bits(value):
                self.copies[body, number] = self._take(value)

    def _into_results(self, body: Block, allocated: Sequence[bool]) -> None:
        """Memory that the caller brings has room for the result alone. The library's is allocated
        for whichever tensor is the first."""
        lineage = Lineage(self._updated, self.copies)
        seen = set[Value]()
        for number, value in enumerate(body.results):
            if not value.is_tensor or storage(value) in seen:
                continue
            seen.add(storage(value))
            if self.buffers.get(storage(value)) == CALLERS_MEMORY:
                continue
            writes = lineage.writes(value, body) or []
            if allocated[number] or all(byte_size(x) == byte_size(value) for _, x in writes):
                for site, _ in writes:
                    if isinstance(site, Value):
                        self.buffers[site] = result_memory(number)
                    else:
                        self.copies[site] = result_memory(number)

    def _take(self, value: Value) -> int:
        """The free buffer that fits best, which is the largest if none is large enough."""
        need, capacities = volume(value.shape) * value.element.bytes, self._capacities
        free = [n for n in range(len(self._state), len(capacities)) if n not in self._busy]
        if not free:
            free.append(len(capacities))
            capacities.append(0)
        best = min(free, key=lambda n: (capacities[n] < need, abs(capacities[n] - need)))
        capacities[best] = max(capacities[best], need)
        self._busy.add(best)
        return best

    def _take_over(
        self, user: Op | Block, values: Sequence[Value], dying: dict[Value, int]
    ) -> list[int]:
        """For each tensor a buffer that holds it and may be overwritten: its own, or a copy's."""
        taken = []
        for number, value in enumerate(values):
            if storage(value) in dying and value.is_tensor:
                taken.append(dying.pop(storage(value)))
            elif value.is_tensor:
                taken.append(self._take(value))
                self.copies[user, number] = taken[-1]
        return taken

    def _block(self, block: Block, owned: dict[Value, int]) -> dict[Value, int]:
        """``owned`` has the tensors that end with this block. Returns those that it yields."""
        reads = list(map(overwrites.tensors_read, block.ops))
        last_use = {value: n for n, values in enumerate(reads) for value in values}
        last_use |= dict.fromkeys(map(storage, block.results), len(reads))

        def keep_if_used(placed: dict[Value, int]) -> dict[Value, int]:
            self._busy -= {buffer for value, buffer in placed.items() if value not in last_use}
            return {value: buffer for value, buffer in placed.items() if value in last_use}

        owned = keep_if_used(owned)
        for n, op in enumerate(block.ops):
            dying = {v: owned.pop(v) for v in reads[n] if v in owned and last_use[v] == n}
            placed = dict(zip(_tensors(op.results), self._op(op, dying)))
            self._busy -= set(dying.values())
            owned |= keep_if_used(placed)
        return owned

    def _region(self, block: Block, owned: dict[Value, int]) -> list[int]:
        """Plan a nested block, and return the buffers that it yields from."""
        outside = self._busy - set(owned.values())
        yielded = self._take_over(block, block.results, self._block(block, dict(owned)))
        self._busy = outside | set(yielded)
        return yielded

    def _op(self, op: Op, dying: dict[Value, int]) -> list[int]:
        """The buffers of the op's tensors. What it takes over is removed from ``dying``."""
        match op.kind:
            case Dispatch() | FromElements():
                for result in op.results:
                    self.buffers[result] = self._result(op, result, dying)
                return [self.buffers[result] for result in op.results]
            case GlobalLoad() if op.kind.symbol in self._stored:
                return [self._state.index(op.kind.symbol)]
            case Insert() | GlobalStore():
                return self._take_over(op, op.operands, dying)
            case If():
                before = set(self._busy)
                self._region(op.regions[1], dying)
                self._busy = before
                yielded = self._region(op.regions[0], dying)
                dying.clear()
                return yielded
            case For() | While():
                return self._loop(op, dying)
        return []

    def _result(self, op: Op, result: Value, dying: dict[Value, int]) -> int:
        if isinstance(op.kind, FromElements):
            return self._take(result)
        (body,), large = op.regions, next(iter(destinations(op)), None)
        last = body.results[0].owner if len(body.results) == 1 else None
        if large in dying and last and overwrites.reads_only_what_it_writes(body.ops, last):
            self._updated[result] = large
            return dying.pop(large)
        is_state = any(0 <= buffer < len(self._state) for buffer in dying.values())
        if (
            is_state
            and (found := appended_to(op))
            and 0 <= dying.get(found[0], -1) < len(self._state)
        ):
            self._updated[result] = found[0]
            return dying.pop(found[0])
        return CALLERS_MEMORY if result in self._returned else self._take(result)

    def _loop(self, op: Op, dying: dict[Value, int]) -> list[int]:
        read_inside = {v: dying.pop(v) for v in overwrites.captures_read(op) if v in dying}
        carried = self._take_over(op, op.operands, dying)
        outside, passed = self._busy - set(carried), [carried]
        for block in op.regions:
            passed.append(self._region(block, dict(zip(_tensors(block.args), passed[-1]))))
        results = passed[1] if isinstance(op.kind, While) else carried
        self._busy = outside | set(results)
        dying |= read_inside
        return results


def planned_buffers(
    block: Block, state: Sequence[str] = (), found: dict[Value, int] | None = None
) -> dict[Value, int]:
    """The buffer of each tensor in the workspace, as IR whose memory is planned states it."""
    buffers = {} if found is None else found

    def share(values: Sequence[Value], sources: Sequence[Value]) -> None:
        pairs = zip(_tensors(values), _tensors(sources))
        buffers.update({value: buffers[storage(source)] for value, source in pairs})

    for op in block.ops:
        if isinstance(op.kind, Dispatch | FromElements):
            if op.kind.buffers is None:
                raise Error("code is generated after plan-memory", op.location)
            buffers.update(zip(op.results, op.kind.buffers))
        elif isinstance(op.kind, GlobalLoad) and op.result.is_tensor:
            buffers[op.result] = state.index(op.kind.symbol)
        elif isinstance(op.kind, Insert | For | While | If):
            passed = op.operands
            for region in op.regions:
                share(region.args, passed)
                planned_buffers(region, state, buffers)
                passed = region.results
            from_region = isinstance(op.kind, While | If)
            share(op.results, op.regions[0].results if from_region else op.operands)
    return buffers


def is_in_place(dispatch: Op, buffers: Mapping[Value, int]) -> bool:
    """Whether the result of a dispatch has the buffer of the tensor that it updates."""
    places = {buffers.get(large) for large in destinations(dispatch)} - {CALLERS_MEMORY}
    return any(buffers[result] in places for result in dispatch.results)


def is_appended_in_place(dispatch: Op, buffers: Mapping[Value, int]) -> bool:
    """Whether the result of a dispatch has the buffer of the tensor that it extends."""
    own = [buffers[result] for result in dispatch.results if buffers[result] >= 0]
    shares = any(buffers.get(storage(value)) in own for value in dispatch.captures)
    found = appended_to(dispatch) if shares else None
    return found is not None and buffers.get(found[0]) in own
