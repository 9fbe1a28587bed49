"""The state that a context keeps between calls: loading it, storing it, and knowing if it is sound.

A tensor's elements are in its buffer. Scalars and extents are in the context's state words, of
which the first says what condition the state is in.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from ircomp.backend.emit.host_values import HostValues
from ircomp.backend.emit.runtime_calls import (
    CONTEXT,
    PARAMETERS,
    return_if_failed,
)
from ircomp.backend.emit.steps import Base, Place
from ircomp.backend.emit.unit import Unit
from ircomp.backend.llvm.code import Code, Operand, held_as, i64, literal
from ircomp.ir import Leaf, TensorType, Type, Value
from ircomp.loops.nodes import Failure
from ircomp.ops.entropy import is_entropy

FRESH, READY, BROKEN = range(3)
#: The condition once some of the state is overwritten, until the call succeeds.
CHANGING = Leaf("changing")
#: The state words that a scalar takes, which has up to 128 bits.
_SCALAR_WORDS = 2
_REFUSAL = "an earlier call failed after it had changed the state: reset the context"


def state_layout(state: Mapping[str, Type]) -> tuple[dict[str, int], int]:
    """The first word of each global, and the number of words."""
    sizes = (len(t.shape) if isinstance(t, TensorType) else _SCALAR_WORDS for t in state.values())
    *starts, end = itertools.accumulate(sizes, initial=1)
    return dict(zip(state, starts)), end


def enter(unit: Unit, code: Code, initializer: str) -> Operand:
    """Refuse broken state, and initialize a fresh context's. Gives the value of ``CHANGING``."""
    condition = code.load("i64", 1, code.call("ptr", 1, "rt.state", CONTEXT))
    refusal = literal("i32", unit.status(Failure(_REFUSAL, None)))
    code.return_if(code.binary("icmp eq", condition, BROKEN), refusal)
    is_fresh = code.binary("icmp eq", condition, FRESH)
    with code.when(is_fresh):
        return_if_failed(code, code.emit("i32", 1, f"call i32 @{initializer}({PARAMETERS})"))
    return code.select(is_fresh, i64(FRESH), i64(BROKEN))


def leave(code: Code) -> None:
    code.store(i64(READY), code.call("ptr", 1, "rt.state", CONTEXT))


def mark_as_changing(values: HostValues) -> None:
    values.store_size(CHANGING.expr, Place(Base.STATE, 0))


def _word(number: int) -> Place:
    return Place(Base.STATE, 8 * number)


def load(values: HostValues, name: str, first_word: int, value: Value) -> None:
    code = values.code
    if is_entropy(name, value.type):
        return values.define(value, code.call("i64", 1, "rt.entropy", CONTEXT))
    words = (_word(first_word + axis) for axis in range(len(value.shape)))
    extents = [
        i64(n) if isinstance(n, int) else code.load("i64", 1, values.address(word))
        for n, word in zip(value.shape, words)
    ]
    place = values.address(value if value.is_tensor else _word(first_word))
    values.define(value, code.load(held_as(value), 1, place), extents)


def store(values: HostValues, first_word: int, value: Value) -> None:
    """All but a tensor's elements."""
    if not value.is_tensor:
        values.code.store(values.operand(value), values.address(_word(first_word)))
    for axis, extent in enumerate(value.shape):
        values.store_size(extent, _word(first_word + axis))
