"""Machine code on all cores. LLVM compiles the functions in batches, each a module of its own, and
starts on the first while the others are still being generated."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from ircomp import host
from ircomp.backend.assemble import declarations_of, separate_module, separate_runtime
from ircomp.backend.generated import Generated
from ircomp.backend.llvm import machine_code
from ircomp.backend.systems import System, system_for
from ircomp.runtime.description import Description

#: The characters of LLVM IR in a batch. Each module costs LLVM a few milliseconds, and the cores
#: wait for the last one. Batches do not depend on the cores, so neither does the library.
_BATCH_SIZE = 40_000
#: How long a thread that has come back from LLVM may have to wait for Python's lock, in seconds.
_SWITCH_INTERVAL = 0.0002


@cache
def _runtime_object(system: System) -> bytes:
    """It takes several times as long to compile as a small program."""
    return machine_code.object_code(separate_runtime(system), system.triple)


class Batches:
    def __init__(self, system: System, threads: ThreadPoolExecutor) -> None:
        self.system, self._threads = system, threads
        self._objects: list[Future[bytes]] = [threads.submit(_runtime_object, system)]
        self._waiting: list[str] = []
        self._declared: dict[str, str] = {}
        #: How many definitions of each variant have gone into batches.
        self._taken: Counter[int] = Counter()

    def catch_up(self, generated: Generated) -> None:
        """Take the functions that have been defined since the last call."""
        for number, variant in enumerate(generated.variants):
            new = variant.definitions[self._taken[number] :]
            self._taken[number] += len(new)
            self._declared |= declarations_of("\n".join(new))
            for definition in new:
                self._waiting.append(definition)
                if sum(map(len, self._waiting)) >= _BATCH_SIZE:
                    self._submit(generated)

    def _submit(self, generated: Generated, description: Description | None = None) -> None:
        text = separate_module(generated, self.system, self._waiting, self._declared, description)
        self._waiting = []
        self._objects.append(
            self._threads.submit(machine_code.object_code, text, self.system.triple)
        )

    def finish(self, generated: Generated, description: Description) -> None:
        self.catch_up(generated)
        self._submit(generated, description)

    def objects(self) -> Iterator[bytes]:
        """Each as soon as it is ready."""
        return (future.result() for future in self._objects)


@contextmanager
def batches(arch: str, output: Path | None = None, os_name: str | None = None) -> Iterator[Batches]:
    """For a file, or without one for this process."""
    system = system_for(arch, output, os_name) if output else system_for(arch).in_process()
    threads = ThreadPoolExecutor(host.usable_cpus(), "ircomp-llvm")
    interval = sys.getswitchinterval()
    is_first = interval > 2 * _SWITCH_INTERVAL  # Of the threads that are compiling.
    if is_first:
        sys.setswitchinterval(_SWITCH_INTERVAL)
    try:
        yield Batches(system, threads)
    finally:
        threads.shutdown(cancel_futures=True)
        if is_first:
            sys.setswitchinterval(interval)
