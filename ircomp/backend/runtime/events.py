"""How the pool's threads wait for each other."""

from ircomp.backend.runtime.language import (
    I32,
    I64,
    Bool,
    counting,
    function,
    loop,
    return_if,
    select,
    variable,
    when,
)
from ircomp.backend.runtime.primitives import system, threading
from ircomp.backend.runtime.records import Event

#: Waking a thread costs more than a small job, so it spins for so many nanoseconds first.
_SPIN_TIME = 250_000
_SPINS_PER_LOOK_AT_THE_CLOCK = 256


@function
def wait(event: Event, seen: I32, is_polite: Bool) -> None:
    """Until it has occurred other than ``seen`` times. A polite thread offers its core."""
    began = variable(I64(0))
    with loop():
        for _ in counting(0, _SPINS_PER_LOOK_AT_THE_CLOCK):
            return_if(event.occurrences.load("acquire") != seen)
            system().processor.pause()
        now = system().clock()
        began.value = select(began.value == 0, now, began.value)
        is_late = now - began.value > _SPIN_TIME
        with when(is_polite & ~is_late):
            threading().yield_core()
        with when(is_late):
            event.sleepers.update("add", 1, "seq_cst")
            threading().sleep(event, seen)
            event.sleepers.update("sub", 1, "seq_cst")


@function
def signal(event: Event, wanted_threads: I32) -> None:
    event.occurrences.update("add", 1, "seq_cst")
    with when(event.sleepers.load("seq_cst") != 0):
        threading().wake(event, wanted_threads)
