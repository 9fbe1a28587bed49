"""Memory for results, and the buffers of a context, which keep the largest size that they had."""

from ircomp.backend.runtime.language import (
    U64,
    Bool,
    Pointer,
    copy,
    fill,
    function,
    of_library,
    return_if,
    return_now,
    select,
    when,
)
from ircomp.backend.runtime.primitives import system
from ircomp.backend.runtime.records import Buffer

#: No system has as much, and sums of smaller sizes cannot overflow.
_TOO_LARGE = 1 << 48
#: Buffers of so many bytes are made of huge pages. One of those is resident whole, which would add
#: much to each of a model's many small caches, so buffers that keep their contents wait longer.
_HUGE_FROM, _KEPT_HUGE_FROM = 1 << 20, 32 << 20


def has_guard_pages() -> Bool:
    return of_library("guard_pages").place(Bool).value


def round_up(number: U64, power_of_two: U64) -> U64:
    return (number + power_of_two - 1) & -power_of_two


@function
def allocate(size: U64) -> Pointer:
    return system().allocate(size.at_least(1))


@function
def free(memory: Pointer) -> None:
    system().free(memory)


@function
def release(buffer: Buffer) -> None:
    data, capacity = buffer.data, buffer.capacity
    return_if(data.is_null)
    fill(buffer, 0, Buffer.stride)
    page = system().page_size()
    whole = round_up(capacity, page)
    system().unmap_pages(data + (capacity - whole), whole + page)


@function
def resize(buffer: Buffer, size: U64, huge_from: U64) -> Bool:
    """A buffer ends where a page does. One more page follows it, which may be a guard."""
    release(buffer)
    return_if(size > _TOO_LARGE, False)
    is_guarded = has_guard_pages()
    page = system().page_size()
    is_huge = (size >= huge_from) & bool(system().huge_page)
    unit = select(is_huge, U64(system().huge_page), page)
    capacity = select(is_guarded, size, round_up(size, unit))
    whole = round_up(capacity, page)
    start = system().map_pages(whole + page, is_huge)
    return_if(start.is_null, False)
    buffer.data = start + (whole - capacity)
    buffer.capacity = capacity
    with when(is_guarded):
        fill(buffer.data, -1, capacity)  # Fresh zeros would hide a missing store.
        return_now(system().forbid_page(start + whole))
    return Bool(1)


def _fits(buffer: Buffer, size: U64) -> Bool:
    capacity = buffer.capacity
    return select(has_guard_pages(), size == capacity, size <= capacity)


@function
def reserve(buffer: Buffer, size: U64) -> Bool:
    """The contents may be lost."""
    return_if(_fits(buffer, size), True)
    return resize(buffer, size, _HUGE_FROM)


@function
def extend(buffer: Buffer, size: U64) -> Bool:
    """The contents are kept. Room for half as much again makes copying them rare."""
    return_if(_fits(buffer, size), True)
    larger = Buffer.local()
    wanted = select(has_guard_pages(), size, size + (size >> 1))
    return_if(~resize(larger, wanted, _KEPT_HUGE_FROM), False)
    copy(larger.data, buffer.data, buffer.capacity.at_most(size))
    release(buffer)
    copy(buffer, larger, Buffer.stride)
    return Bool(1)
