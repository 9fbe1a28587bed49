"""The part of every library that is not generated from the program: contexts, memory, the thread
pool and errors. It is written in ``language.py``, over the primitives in ``primitives.py``."""

from __future__ import annotations

from functools import cache
from typing import Any

from ircomp.backend.runtime import contexts, memory, messages, pool
from ircomp.backend.runtime.language import Function, Module
from ircomp.backend.runtime.primitives import Primitives

#: What generated code and the C interface call. The others come with them.
_OFFERED: list[Function[Any]] = [
    *(memory.allocate, memory.free, memory.reserve, memory.extend),
    *(pool.parallel, pool.poll, pool.use_pool, pool.context_cancel, pool.context_watch),
    *(contexts.context_create, contexts.context_destroy, contexts.context_reset, contexts.enter),
    *(contexts.threads, contexts.buffers, contexts.partials, contexts.counters, contexts.state),
    *(contexts.clock, contexts.entropy),
    *(messages.context_error, messages.note_sizes, messages.metadata),
]


@cache
def runtime_of(system: Primitives) -> Module:
    runtime = Module(system, [*_OFFERED, *system.entry_points()])
    runtime.definitions |= system.support()
    runtime.offered += system.support()
    return runtime
