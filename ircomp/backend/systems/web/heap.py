"""An allocator over WebAssembly's one memory, which can only grow.

The free blocks form a list in the order of their addresses, so that neighbours can be merged.
"""

from ircomp.backend.formats.wasm import MOST_BYTES, PAGE
from ircomp.backend.runtime.language import (
    I32,
    NULL,
    U32,
    U64,
    Bool,
    Field,
    Pointer,
    Record,
    break_if,
    call,
    function,
    instruction,
    loop,
    return_if,
    return_now,
    static,
    variable,
    when,
)
from ircomp.backend.runtime.memory import round_up

#: Growing takes the engine a while, so memory grows by at least so much where it can.
_LEAST_GROWTH = 4 << 20


class _Block(Record, unit=64):
    """What comes before the memory that is handed out."""

    #: It is first, so a pointer to the first free block serves as the block before that one.
    following = Field(Pointer)
    #: In bytes, with this header.
    extent = Field(U64)


def _start_of_list() -> _Block:
    return _Block.given(static("free_blocks", Pointer).address)


def _merge_with_following(block: _Block) -> None:
    following = _Block.given(block.following)
    with when(block + block.extent == following):
        block.extent += following.extent
        block.following = following.following


@function
def give_back(block: _Block) -> None:
    before = variable(_start_of_list())
    with loop():
        following = before.value.following
        break_if(following.is_null | (U64.of(following) > U64.of(block)))
        before.value = following
    block.following = before.value.following
    before.value.following = block
    _merge_with_following(block)
    with when(before.value != _start_of_list()):
        _merge_with_following(before.value)


@function
def grow(size: U64) -> Bool:
    """Whether the heap has got so many more bytes."""
    added = round_up(size, U64(PAGE))
    pages_before = call(I32, "llvm.wasm.memory.grow.i32", 0, I32.of(added // PAGE))
    return_if(pages_before < 0, False)
    block = _Block.given(instruction(Pointer, f"inttoptr {U32.given(pages_before) * PAGE} to ptr"))
    block.extent = added
    give_back(block)
    return Bool(1)


@function
def take(wanted: U64) -> Pointer:
    """The front of the first free block that is large enough, or null."""
    return_if(wanted > MOST_BYTES, NULL)
    size = round_up(wanted, U64(_Block.stride)) + _Block.stride
    before = variable(_start_of_list())
    with loop():
        block = _Block.given(before.value.following)
        break_if(block.is_null)
        with when(block.extent >= size):
            before.value.following = block.following
            with when(block.extent > size):
                rest = _Block.given(block + size)
                rest.extent = block.extent - size
                rest.following = block.following
                before.value.following = rest
            block.extent = size
            return_now(block[1])
        before.value = block
    lacking = size - _free_at_the_end(before.value)
    with when(~grow(lacking.at_least(_LEAST_GROWTH))):
        return_if(~grow(lacking), NULL)
    again: Pointer = take(wanted)
    return again


def _free_at_the_end(last: _Block) -> U64:
    end = U64.of(call(U32, "llvm.wasm.memory.size.i32", 0)) * PAGE
    free = variable(U64(0))
    with when(last != _start_of_list()), when(U64.of(last) + last.extent == end):
        free.value = last.extent
    return free.value


def release(memory: Pointer) -> None:
    with when(~memory.is_null):
        give_back(_Block.given(memory)[-1])
