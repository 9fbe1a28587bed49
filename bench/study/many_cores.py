"""Simulate a model on more cores than this machine has, and name the dispatches that limit it.

The compiled code cuts each launch into tasks as it would for so many threads. One core runs and
times them all, and those times are then replayed as the pool deals and steals tasks. Each launch
that is shared also pays for a barrier, which is measured on the cores at hand and taken to grow
with the logarithm of the threads. Code between launches stays serial.

Cores that compete for memory or for a shared cache are not simulated, nor is the time that a core
takes to fetch what another has written. The run on real threads shows how much that matters here.
"""

from __future__ import annotations

import argparse
import heapq
import math
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from enum import IntEnum
from pathlib import Path
from string import Template
from typing import NamedTuple

import numpy as np

from cases import arrays, function_of, source_of
from common import parser_of
from ircomp.backend.library import jit
from ircomp.pipeline import generate
from ircomp.report.explain import dispatch_reports
from ircomp.report.text import table
from ircomp.runtime.library import Compiled
from ircomp.sources import prepare
from ircomp.targets import Options, host_target

#: Nanoseconds of each task while the barrier is measured: long enough for every thread to get one.
BUSY = 20_000
LOG_WORDS = 1 << 24
REPLAY = Template(Path(__file__).with_suffix(".ll").read_text())


class Mode(IntEnum):
    REAL = 0
    #: Log each launch's count of tasks, its start, and the end of each task.
    RECORD = 1
    #: Give each thread one task that only spins, and log the launch's start and end.
    BARRIER = 2
    #: The clock reads the log, and moves on by a word with each launch. So the counters of a
    #: profile add up simulated times for each dispatch, whatever loops and branches there are.
    ATTRIBUTE = 3


class Trace(NamedTuple):
    """In nanoseconds: the tasks of each launch, and all the rest of a call."""

    launches: list[np.ndarray]
    serial: float

    def least(self, other: Trace) -> Trace:
        tasks = [np.minimum(*pair) for pair in zip(self.launches, other.launches, strict=True)]
        return Trace(tasks, min(self.serial, other.serial))


class Recorder:
    """A case, compiled once, for any number of threads."""

    def __init__(self, folder: Path, batch: int) -> None:
        inputs = arrays(folder, "input")
        self.inputs = [np.concatenate([x] * batch) if batch > 1 else x for x in inputs]
        self.function, target = function_of(folder), host_target()
        self.log, self.control = np.zeros(LOG_WORDS, np.int64), np.zeros(2, np.int64)
        options = Options(target, profile=True)
        generated, lowered = generate(prepare(source_of(folder)), options)
        places = {"mode": self.control, "cursor": self.control[1:], "last": self.log[-1:]}
        pointers = {name: f"inttoptr (i64 {x.ctypes.data} to ptr)" for name, x in places.items()}
        definitions = generated.variants[0].definitions
        for name in ("parallel", "clock"):
            definitions[:] = [x.replace(f"@rt.{name}(", f"@replay.{name}(") for x in definitions]
        definitions.insert(0, REPLAY.substitute(pointers, busy=BUSY))
        self.programs = {1: jit(generated, 1)}
        (called,) = (each for each in lowered if each.function.name == self.function)
        self.dispatches = dispatch_reports(called, target, self.inputs)

    def call(self, threads: int, mode: Mode) -> tuple[int, np.ndarray]:
        """Its nanoseconds, and what it logged."""
        if threads not in self.programs:
            self.programs[threads] = Compiled(self.programs[1]._contexts.image, threads)
        self.control[:] = mode, self.log.ctypes.data
        start = time.perf_counter_ns()
        self.programs[threads][self.function](*self.inputs)
        elapsed = time.perf_counter_ns() - start
        words = (self.control[1] - self.log.ctypes.data) // 8
        if words == LOG_WORDS - 1:
            raise SystemExit("this case has too many tasks to log")
        return elapsed, self.log[:words].copy()

    def trace(self, threads: int) -> Trace:
        whole, log = self.call(threads, Mode.RECORD)
        launches, at = [], 0
        while at < len(log):
            launches.append(np.diff(log[at + 1 : at + log[at] + 2]))
            at += log[at] + 2
        return Trace(launches, whole - sum(map(np.sum, launches)))

    def barrier(self, threads: int) -> float:
        _, log = self.call(threads, Mode.BARRIER)
        beyond = log[1::2] - log[::2] - BUSY
        shared = beyond[beyond < BUSY]  # In the others, one thread has run two tasks.
        return float(np.median(shared)) if len(shared) else math.inf

    def by_dispatch(self, per_launch: Sequence[float]) -> np.ndarray:
        self.log[: len(per_launch) + 1] = np.cumsum([0, *per_launch])
        self.programs[1].counters()
        self.call(1, Mode.ATTRIBUTE)
        return np.array(self.programs[1].counters()[: len(self.dispatches)])


def replayed(tasks: np.ndarray, threads: int, barrier: float) -> float:
    """Each thread takes its own run of tasks from the front, then its neighbours' from the back."""
    if threads == 1 or len(tasks) < 2:
        return float(tasks.sum())
    shares = [deque(share.tolist()) for share in np.array_split(tasks, threads)]
    free_at = [(0.0, thread) for thread in range(threads)]
    for _ in tasks:
        now, thread = free_at[0]
        share = next(filter(None, shares[thread:] + shares[:thread]))
        task = share.popleft() if share is shares[thread] else share.pop()
        heapq.heapreplace(free_at, (now + task, thread))
    return max(free_at)[0] + barrier


def limits(
    recorder: Recorder, alone: Trace, shared: Trace, times: list[float], threads: int
) -> Iterator[list[str]]:
    """A row for each dispatch, from the one that is furthest from a perfect share."""
    sums = [[tasks.sum() for tasks in trace.launches] for trace in (alone, shared)]
    counts = [len(tasks) for tasks in shared.launches]
    one, work, tasks, many = map(recorder.by_dispatch, (*sums, counts, times))
    lost = many - one / threads
    yield ["#", "kind", "result", "1 thread", "tasks", "their sum", "simulated", "speedup", "lost"]
    for n in np.argsort(-lost):
        dispatch = recorder.dispatches[n]
        spent = [f"{x[n] / 1e3:,.0f} µs" for x in (one, work, many, lost)]
        speedup = f"{one[n] / max(many[n], 1):.1f}"
        named = [f"#{n}", dispatch.kind, ", ".join(dispatch.results)]
        yield [*named, spent[0], str(tasks[n]), *spent[1:3], speedup, spent[3]]


def simulate(folder: Path, args: argparse.Namespace) -> None:
    threads, batch = args.threads, args.batch
    recorder, cores = Recorder(folder, batch), min(threads, len(os.sched_getaffinity(0)))
    traces: dict[int, Trace] = {}
    real = math.inf
    for _ in range(args.rounds):
        for count in dict.fromkeys((1, threads, cores)):
            trace = recorder.trace(count)
            traces[count] = trace.least(traces.get(count, trace))
        real = min(real, *(recorder.call(cores, Mode.REAL)[0] for _ in range(2)))  # One wakes them.
    barrier = args.barrier * 1e3 or min(recorder.barrier(cores) for _ in range(3))
    if barrier == math.inf:
        raise SystemExit("the cores are too busy to measure a barrier: give --barrier")
    times, totals = {}, {}
    for count, trace in traces.items():
        cost = barrier * math.log2(count) / math.log2(cores)
        times[count] = [replayed(tasks, count, cost) for tasks in trace.launches]
        totals[count] = sum(times[count]) + trace.serial
    print(f"{folder.name}, batch × {batch}: {totals[1] / 1e6:.2f} ms on 1 thread")
    print(f"  {cores} real threads: {real / 1e6:.2f} ms, with barriers of {barrier / 1e3:.2f} µs")
    for count in dict.fromkeys((cores, threads)):
        speedup = totals[1] / totals[count]
        print(f"  {count} threads, simulated: {totals[count] / 1e6:.2f} ms, {speedup:.1f} times")
    print(f"  outside of tasks: {traces[threads].serial / 1e3:.0f} µs")
    rows = list(limits(recorder, traces[1], traces[threads], times[threads], threads))
    print(*table(rows[: args.dispatches + 1], "<<<>>>>>>"), sep="\n", flush=True)


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--batch", type=int, default=1, help="repeat the inputs along dim 0")
    parser.add_argument("--rounds", type=int, default=7, help="each task's least time counts")
    parser.add_argument("--dispatches", type=int, default=10, help="how many to name")
    parser.add_argument("--barrier", type=float, default=0, help="in µs, not to measure it")
    args = parser.parse_args()
    if min(args.threads, len(os.sched_getaffinity(0))) < 2:
        parser.error("it takes two cores to measure a barrier, and two threads to simulate")
    for folder in args.cases:
        simulate(folder, args)
