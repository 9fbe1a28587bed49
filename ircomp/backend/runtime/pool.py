"""Running the tasks of a launch, on the caller's thread or on all of the pool's, and cancelling."""

from ircomp.backend.runtime.events import signal, wait
from ircomp.backend.runtime.language import (
    I32,
    I64,
    NULL,
    U64,
    Bool,
    Place,
    Pointer,
    break_if,
    call,
    counting,
    fill,
    function,
    inlined,
    loop,
    return_if,
    return_now,
    select,
    static,
    variable,
    when,
)
from ircomp.backend.runtime.memory import reserve
from ircomp.backend.runtime.primitives import has_threads, system, threading
from ircomp.backend.runtime.records import (
    CALLING,
    CANCELLED,
    OUT_OF_MEMORY,
    Context,
    Event,
    Pool,
    Share,
    Thread,
)
from ircomp.runtime.contexts import MAX_THREADS

#: In nanoseconds.
_TIME_BETWEEN_QUESTIONS = 200_000_000
#: Even a coarse clock takes as long as a small task, so while it stands still, polls skip it.
_SKIPPED_POLLS = 15


# Cancelling


@function
def context_cancel(context: Context) -> None:
    context.phase.replace(CALLING, CANCELLED)


@function
def context_watch(context: Context, watch: Pointer, argument: Pointer) -> None:
    context.watch = watch
    context.watch_argument = argument


@function
def ask_watch_if_due(context: Context) -> None:
    return_if(context.watch.is_null)
    now = system().coarse_clock()
    context.polls_to_skip = select(now == context.looked_at, I64(_SKIPPED_POLLS), 0)
    context.looked_at = now
    with when(context.asked_at == 0):
        context.asked_at = now
    return_if(now - context.asked_at < _TIME_BETWEEN_QUESTIONS)
    context.asked_at = now
    with when(call(I32, context.watch, context.watch_argument) != 0):
        context_cancel(context)


@inlined
def poll(context: Context, is_caller: Bool) -> I32:
    """Zero, or the status of a call that is cancelled."""
    with when(is_caller):
        context.polls_to_skip -= 1
        with when(context.polls_to_skip < 0):
            ask_watch_if_due(context)
    return context.phase.load() & CANCELLED


def _run_task(context: Context, thread: Thread, task: Pointer, closure: Pointer, n: I64) -> I32:
    status = variable(poll(context, thread.number == 0))
    with when(status.value == 0):
        status.value = call(I32, task, closure, n, thread.scratch.data)
    return status.value


# Workers


def common_pool() -> Place[Pool]:
    return static("common_pool", Pool)


@function
def use_pool(pool: Pool) -> None:
    """Later contexts use this one, which has ``MAX_THREADS`` shares."""
    common_pool().store(pool)


def _run_claimed_task(pool: Pool, thread: Thread, share: Share, is_own: Bool) -> None:
    number = variable(I64(0))
    with when(is_own):
        number.value = share.front
        share.front = number.value + 1
    with when(~is_own):
        number.value = share.end.update("sub", 1) - 1
    status = variable(I32(OUT_OF_MEMORY))
    with when(reserve(thread.scratch, pool.scratch_bytes)):
        context = Context.given(pool.context)
        status.value = _run_task(context, thread, pool.task, pool.closure, number.value)
    with when(status.value != 0):
        pool.status.store(status.value)


@function
def work(pool: Pool, thread: Thread, threads: I64) -> None:
    """Run the thread's own share, then what is left of the others'. The job is read only after a
    claim, and stays until the claim is reported, so a thread may come here at any time."""
    own = thread.number
    ran = variable(I64(0))
    for place in counting(own, own + threads):
        share = pool.shares[select(place < threads, place, place - threads)]
        with loop():
            break_if(share.unclaimed.load() <= 0)
            break_if(share.unclaimed.update("sub", 1, "acquire") <= 0)
            _run_claimed_task(pool, thread, share, place == own)
            ran.value += 1
    return_if(ran.value == 0)
    with when(pool.pending.update("sub", ran.value, "acq_rel") == ran.value):
        signal(pool.finished, 1)


@function
def worker(thread: Thread) -> Pointer:
    """One that the present jobs have no share for waits apart, so they do not keep it awake."""
    context = Context.given(thread.context)
    pool = context.pool
    with loop():
        jobs = pool.posted.occurrences.load("acquire")
        resizings = pool.resized.occurrences.load("acquire")
        break_if(context.dismisses_workers.load() != 0)
        threads = pool.threads.load()
        is_wanted = thread.number < threads
        with when(is_wanted):
            work(pool, thread, threads)
            wait(pool.posted, jobs, True)
        with when(~is_wanted):
            wait(pool.resized, resizings, True)
    return NULL


def _wake_all(pool: Pool) -> None:
    signal(pool.posted, MAX_THREADS)
    signal(pool.resized, MAX_THREADS)


def _start_workers(context: Context, process: I32) -> None:
    """Give each of the context's shares a worker, unless it has one: in a forked child none has.
    The share of a worker that cannot be started is stolen like any other."""
    pool, threads = context.pool, context.thread_count
    pool.most_threads = pool.most_threads.at_least(threads)
    with when(pool.process.load() != process):
        events = pool.posted, pool.finished, pool.resized
        fill(events[0], 0, pool.most_threads * Share.stride + len(events) * Event.stride)
        for event in events:
            threading().prepare_event(event)
        pool.process.store(process)
    with when(pool.threads.load() != threads):
        pool.threads.store(threads)
        _wake_all(pool)
    for number in counting(1, threads):
        share, thread = pool.shares[number], context.threads[number]
        with when(share.has_worker.load("acquire") == 0):
            share.has_worker.store(1)
            context.has_workers = True
            thread.context = context
            thread.number = number
            thread.process = process
            thread.handle = threading().start_thread(worker.address, thread)


def end_workers(context: Context) -> None:
    """Those that it has started in this process."""
    pool = context.pool
    process = threading().process()
    with when(context.has_workers):
        context.dismisses_workers.store(1)
        with when(pool.process.load() == process):
            _wake_all(pool)
        for number in counting(1, context.thread_count):
            thread = context.threads[number]
            with when(thread.process == process):
                with when(~thread.handle.is_null):
                    threading().join_thread(thread.handle)
                pool.shares[number].has_worker.store(0, "release")


# Launches


def _share_out(context: Context, first: I64, count: I64) -> I32:
    """Thread t gets the t-th run of tasks, so it meets the same data from one job to the next."""
    pool, threads = context.pool, context.thread_count
    pool.context = context
    pool.pending.store(count)
    pool.status.store(0)
    seen = pool.finished.occurrences.load()
    even = count // threads
    odd = count % threads
    front = variable(first)
    for number in counting(0, threads):
        share = pool.shares[number]
        size = even + I64.of(number < odd)
        share.front = front.value
        front.value += size
        share.end.store(front.value)
        share.unclaimed.store(size, "release")
    signal(pool.posted, I32.of(count.at_most(threads)) - 1)
    work(pool, context.threads, threads)
    wait(pool.finished, seen, False)
    return pool.status.load()


@function
def parallel(
    context: Context, task: Pointer, closure: Pointer, count: I64, scratch: U64, backwards: Bool
) -> I32:
    """While another call holds the pool, the caller runs its tasks alone and tries again after
    each. So no call waits for another, and one may be made from another's watching function."""
    return_if(count < 1, 0)
    caller = context.threads
    is_single = context.thread_count == 1
    return_if(~reserve(caller.scratch, scratch), OUT_OF_MEMORY)
    for done in counting(0, count):
        left = count - done
        if has_threads():
            with when(~is_single & (left > 1)):
                pool = context.pool
                process = threading().process()
                # A holder from before a fork is gone.
                with when(pool.holder.update("xchg", process, "acquire") != process):
                    _start_workers(context, process)
                    pool.task = task
                    pool.closure = closure
                    pool.scratch_bytes = scratch
                    status = _share_out(context, done, left)
                    pool.holder.store(0, "release")
                    return_now(status)
        number = select(is_single & backwards, left - 1, done)
        status = _run_task(context, caller, task, closure, number)
        return_if(status != 0, status)
    return I32(0)
