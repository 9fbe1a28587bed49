"""The primitives in the words of POSIX. Each system has its own numbers for them."""

from typing import ClassVar

from ircomp.backend.runtime.language import (
    I32,
    I64,
    NULL,
    U64,
    Bool,
    Field,
    Part,
    Pointer,
    Record,
    call,
    run,
    select,
    variable,
    when,
)
from ircomp.backend.runtime.primitives import Threads
from ircomp.backend.runtime.records import Event

_PROT_NONE, _PROT_READ_WRITE, _MAP_PRIVATE = 0, 3, 2


class _Time(Record):
    seconds = Field(I64)
    nanoseconds = Field(I64)


class _Sleeping(Record):
    """The spare bytes of an event. No system's types are larger."""

    condition = Part(Pointer, 48)
    mutex = Part(Pointer, 64)


class Posix(Threads):
    map_anonymous: ClassVar[int]
    clock_id: ClassVar[int]
    coarse_clock_id: ClassVar[int]

    def allocate(self, size: U64) -> Pointer:
        memory = variable(NULL)
        error = call(I32, "posix_memalign", memory.address, U64(64), size)
        return select(error == 0, memory.value, NULL)

    def free(self, memory: Pointer) -> None:
        run("free", memory)

    def page_size(self) -> U64:
        return U64.of(call(I32, "getpagesize"))

    def map_pages(self, size: U64, are_huge: Bool) -> Pointer:
        flags = _MAP_PRIVATE | self.map_anonymous
        start = call(Pointer, "mmap", NULL, size, _PROT_READ_WRITE, flags, -1, I64(0))
        return select(I64.of(start) == -1, NULL, start)

    def unmap_pages(self, start: Pointer, size: U64) -> None:
        call(I32, "munmap", start, size)

    def forbid_page(self, start: Pointer) -> Bool:
        return call(I32, "mprotect", start, self.page_size(), _PROT_NONE) == 0

    def _time(self, clock_id: int) -> I64:
        time = _Time.local()
        call(I32, "clock_gettime", clock_id, time)
        return time.seconds * 10**9 + time.nanoseconds

    def clock(self) -> I64:
        return self._time(self.clock_id)

    def coarse_clock(self) -> I64:
        return self._time(self.coarse_clock_id)

    def process(self) -> I32:
        return call(I32, "getpid")

    def start_thread(self, function: Pointer, argument: Pointer) -> Pointer:
        handle = variable(NULL)
        error = call(I32, "pthread_create", handle.address, NULL, function, argument)
        return select(error == 0, handle.value, NULL)

    def join_thread(self, handle: Pointer) -> None:
        call(I32, "pthread_join", handle, NULL)

    def yield_core(self) -> None:
        call(I32, "sched_yield")

    def prepare_event(self, event: Event) -> None:
        sleeping = _Sleeping.given(event.spare)
        call(I32, "pthread_mutex_init", sleeping.mutex, NULL)
        call(I32, "pthread_cond_init", sleeping.condition, NULL)

    def sleep(self, event: Event, seen: I32) -> None:
        sleeping = _Sleeping.given(event.spare)
        call(I32, "pthread_mutex_lock", sleeping.mutex)
        with when(event.occurrences.load("seq_cst") == seen):
            call(I32, "pthread_cond_wait", sleeping.condition, sleeping.mutex)
        call(I32, "pthread_mutex_unlock", sleeping.mutex)

    def wake(self, event: Event, count: I32) -> None:
        sleeping = _Sleeping.given(event.spare)
        call(I32, "pthread_mutex_lock", sleeping.mutex)
        call(I32, "pthread_cond_broadcast", sleeping.condition)
        call(I32, "pthread_mutex_unlock", sleeping.mutex)
