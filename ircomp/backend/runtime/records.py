"""The runtime's data. All of it is zero at first.

Libraries share a pool, so a change in its layout or its use needs a new name in
``ircomp/runtime/pool.py``.
"""

from ircomp.backend.runtime.language import (
    I32,
    I64,
    U64,
    U256,
    Atomic,
    Bool,
    Field,
    Part,
    Pointer,
    Record,
)
from ircomp.host import CACHE_LINE

#: Some CPUs fetch cache lines in pairs.
_PAIR_OF_LINES = 2 * CACHE_LINE


class Buffer(Record):
    data = Field(Pointer)
    capacity = Field(U64)


class Event(Record, unit=_PAIR_OF_LINES):
    #: It is first, so the event's address is that of the word to sleep on.
    occurrences = Atomic(I32)
    sleepers = Atomic(I32)
    #: Whatever else the system needs for sleeping.
    spare = Part(Pointer, 120)


class Share(Record, unit=_PAIR_OF_LINES):
    """One thread's run of a job's tasks."""

    #: May fall below zero.
    unclaimed = Atomic(I64)
    #: Its own thread takes tasks from the front, and the others steal from the end.
    front = Field(I64)
    end = Atomic(I64)
    has_worker = Atomic(I32)


class Pool(Record):
    """It runs one job at a time, for whichever context holds it."""

    task = Field(Pointer)
    closure = Field(Pointer)
    #: Tasks that are not known to be finished.
    pending = Atomic(I64)
    #: That of a task that failed.
    status = Atomic(I32)
    #: The process of the caller that holds the pool, or zero, and that caller's context.
    holder = Atomic(I32)
    context = Field(Pointer)
    scratch_bytes = Field(U64)
    threads = Atomic(I64)
    #: The one in which the workers run.
    process = Atomic(I32)
    most_threads = Field(I64)
    #: A job was posted, is finished, or has another number of threads than the last.
    posted = Part(Event, alignment=_PAIR_OF_LINES)
    finished = Part(Event)
    resized = Part(Event)
    #: One for each thread follows. The first is the caller's.
    shares = Part(Share, 0)


class Thread(Record, unit=CACHE_LINE):
    scratch = Part(Buffer)
    context = Field(Pointer)
    number = Field(I64)
    handle = Field(Pointer)
    #: The one in which it was started.
    process = Field(I32)


class Context(Record, unit=_PAIR_OF_LINES):
    pool = Field(Pool)
    #: A worker belongs to the context that first needed it, so none outlives the code that it runs.
    has_workers = Field(Bool)
    dismisses_workers = Atomic(I32)
    thread_count = Field(I64)
    #: The first is the caller.
    threads = Field(Thread)
    buffers = Field(Buffer)
    #: The words of state follow them.
    counters = Field(Pointer)
    variant = Field(I64)
    #: ``IDLE``, ``CALLING`` or ``CANCELLED``.
    phase = Atomic(I32)

    # Workers read the fields above. Only the caller uses those below.

    #: That of the last call, the words between the two sizes that it failed on or null, and those.
    status = Field(I32, alignment=_PAIR_OF_LINES)
    relation = Field(Pointer)
    left_size = Field(I64)
    right_size = Field(I64)
    #: The function that long calls ask whether to end, or null.
    watch = Field(Pointer)
    watch_argument = Field(Pointer)
    #: When it was last asked, or the call began; zero until the first poll.
    asked_at = Field(I64)
    #: When a poll last read the clock, and how many are to skip that.
    looked_at = Field(I64)
    polls_to_skip = Field(I64)
    #: What one launch leaves for the next of its dispatch.
    partials = Part(Buffer)


IDLE, CALLING, CANCELLED = 0, 1, 2
#: The statuses that the runtime gives itself. A cancelled call has ``CANCELLED``.
OUT_OF_MEMORY, BUSY = 1, 3


class Variant(Record, unit=16):
    """A row of a library's table of targets, from the best to the least."""

    needed = Field(U256)
    number = Field(I64)


class Feature(Record, unit=16):
    """A row of the table of what the least target needs. An empty name ends it."""

    needed = Field(U256)
    name_with_space = Part(Pointer, 16)
