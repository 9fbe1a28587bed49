"""The state that a context keeps between calls: loading it, storing it, and knowing if it is sound.

A tensor's elements are in its buffer. Scalars and extents are in the context's state words, of
which the first says what condition the state is in.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from ircomp.backend.emit.host_values import CONTEXT, PARAMETERS, HostValues
from ircomp.backend.llvm.code import Operand, held_as, i64
from ircomp.ir import TensorType, Type, Value
from ircomp.ops.entropy import is_entropy

FRESH, READY, BROKEN = range(3)
#: The state words that a scalar takes, which has up to 128 bits.
_SCALAR_WORDS = 2
_REFUSAL = "an earlier call failed after it had changed the state: reset the context"


def state_layout(state: Mapping[str, Type]) -> tuple[dict[str, int], int]:
    """The first word of each global, and the number of words."""
    sizes = (len(t.shape) if isinstance(t, TensorType) else _SCALAR_WORDS for t in state.values())
    *starts, end = itertools.accumulate(sizes, initial=1)
    return dict(zip(state, starts)), end


class HostState:
    def __init__(self, values: HostValues, state: Mapping[str, Type]) -> None:
        self.values, self.code, (self.starts, _) = values, values.code, state_layout(state)
        self.words = self.code.call("ptr", 1, "rt.state", CONTEXT)
        #: The condition once some of the state is overwritten, until the call succeeds.
        self.changing = i64(FRESH)

    def word(self, name: str, number: int = 0) -> Operand:
        return self.code.offset(self.words, "i64", self.starts[name] + number)

    def enter(self, initializer: str) -> None:
        code, condition = self.code, self.code.load("i64", 1, self.words)
        self.values.fail_if(code.binary("icmp eq", condition, BROKEN), _REFUSAL, None)
        is_fresh = code.binary("icmp eq", condition, FRESH)
        with code.when(is_fresh):
            status = code.emit("i32", 1, f"call i32 @{initializer}({PARAMETERS})")
            code.return_if(code.binary("icmp ne", status, 0), status)
        self.changing = code.select(is_fresh, i64(FRESH), i64(BROKEN))

    def will_overwrite(self, buffer: int) -> None:
        if 0 <= buffer < len(self.starts):
            self.code.store(self.changing, self.words)

    def load(self, name: str, value: Value, record: Operand) -> None:
        code = self.code
        if is_entropy(name, value.type):
            return self.values.define(value, code.call("i64", 1, "rt.entropy", CONTEXT))
        extents = [code.load("i64", 1, self.word(name, axis)) for axis in range(len(value.shape))]
        place = record if value.is_tensor else self.word(name)
        self.values.define(value, code.load(held_as(value), 1, place), extents)

    def store(self, name: str, value: Value) -> None:
        """All but a tensor's elements."""
        values = self.values
        parts = (
            list(map(values.number, value.shape)) if value.is_tensor else [values.operand(value)]
        )
        for number, part in enumerate(parts):
            self.code.store(part, self.word(name, number))

    def leave(self) -> None:
        self.code.store(i64(READY), self.words)
