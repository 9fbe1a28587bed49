"""Making and ending contexts, the choice of a target, and the way into a call."""

from ircomp.backend.runtime.language import (
    I32,
    I64,
    NULL,
    U64,
    Pointer,
    call,
    counting,
    fill,
    function,
    inlined,
    of_library,
    return_if,
    return_now,
    seldom_run,
    select,
    variable,
    when,
)
from ircomp.backend.runtime.memory import allocate, free, has_guard_pages, release
from ircomp.backend.runtime.pool import common_pool, end_workers
from ircomp.backend.runtime.primitives import has_threads, system, threading
from ircomp.backend.runtime.records import (
    BUSY,
    CALLING,
    IDLE,
    Buffer,
    Context,
    Pool,
    Share,
    Thread,
    Variant,
)
from ircomp.runtime.contexts import MAX_THREADS


def _count(things: str) -> I64:
    return of_library(f"{things}_count").place(I64).value


@seldom_run
def best_variant() -> I64:
    """Its number, or -1 if this CPU can run none."""
    present = system().processor.features()
    for row in counting(0, _count("variant")):
        variant = Variant.given(of_library("variants"))[row]
        return_if(variant.needed & present == variant.needed, variant.number)
    return I64(-1)


def _thread_count(wanted: I32) -> I64:
    if not has_threads():
        return I64(1)
    count = variable(I64.of(wanted))
    with when(wanted <= 0):
        count.value = threading().cores().at_least(1)
    return count.value.at_most(MAX_THREADS)


@seldom_run
def context_create(wanted_threads: I32) -> Context:
    """One block holds the context, a pool of its own, and its threads, buffers and words."""
    variant = best_variant()
    return_if(variant < 0, NULL)
    return_if(~system().open_weights().is_null, NULL)
    thread_count = _thread_count(wanted_threads)
    threads_at = thread_count * Share.stride + (Context.stride + Pool.stride)
    buffers_at = threads_at + thread_count * Thread.stride
    counters_at = buffers_at + _count("buffer") * Buffer.stride
    size = counters_at + (_count("counter") + _count("state")) * I64.size
    context = Context.given(allocate(size))
    return_if(context.is_null, NULL)
    fill(context, 0, size)
    context.variant = variant
    context.thread_count = thread_count
    context.threads = context + threads_at
    context.buffers = context + buffers_at
    context.counters = context + counters_at
    # Other libraries' workers have no guard pages.
    common = common_pool().load()
    context.pool = select(common.is_null | has_guard_pages(), context + Context.stride, common)
    return context


@seldom_run
def context_destroy(context: Context) -> None:
    return_if(context.is_null)
    if has_threads():
        end_workers(context)
    for number in counting(0, context.thread_count):
        release(context.threads[number].scratch)
    for number in counting(0, _count("buffer")):
        release(context.buffers[number])
    release(context.partials)
    free(context)


@function
def context_reset(context: Context) -> None:
    """The next call initializes the state, in the memory that it has now."""
    state(context).place(I64).value = 0


@function
def enter(context: Context, arguments: Pointer, results: Pointer, variants: Pointer) -> I32:
    """Call the context's variant of a function, in the default floating-point environment, which
    workers start with. In a forked child, a call from before never ends, and has left its job and
    its buffers half changed."""
    context.relation = NULL
    with when(~context.phase.replace(IDLE, CALLING, "acquire")):
        context.status = BUSY
        return_now(BUSY)
    context.asked_at = context.looked_at = context.polls_to_skip = 0
    processor = system().processor
    callers_floats = processor.exchange_floats(U64(processor.default_floats))
    status = call(I32, variants.place(Pointer, context.variant).value, context, arguments, results)
    processor.exchange_floats(callers_floats)
    context.status = status
    context.phase.store(IDLE, "release")
    return status


# What generated code reads


@inlined
def threads(context: Context) -> I64:
    return context.thread_count


@inlined
def buffers(context: Context) -> Buffer:
    return context.buffers


@inlined
def partials(context: Context) -> Buffer:
    return context.partials


@inlined
def counters(context: Context) -> Pointer:
    return context.counters


@inlined
def state(context: Context) -> Pointer:
    return context.counters + _count("counter") * I64.size


@function
def clock() -> I64:
    return system().clock()


@seldom_run
def entropy(context: Context) -> I64:
    """Where the system gives no random bits, the time and the address still tell calls apart."""
    bits = variable(clock() * (I64.of(context) + 1))
    system().randomize(bits)
    return bits.value
