"""``ircomp run --profile``: each dispatch's time, beside what the hardware allows."""

from __future__ import annotations

import time
import timeit
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from ircomp.backend.peak import measure_peak
from ircomp.ir import Array
from ircomp.loops.functions import LoweredFunction
from ircomp.report.explain import DispatchReport, dispatch_reports
from ircomp.report.text import counted, printable, quantity, source_text, table
from ircomp.runtime.library import Compiled
from ircomp.targets import Target

_SECONDS, _FEWEST_CALLS = 0.5, 5
#: Copies are measured between 2 to these powers in bytes: from within L1 to beyond the caches.
_SMALLEST_COPY, _LARGEST_COPY = 15, 27


@cache
def _copy_speed(log_bytes: int) -> float:
    """Bytes read and written per second by a copy that touches so much memory."""
    source, copy = np.ones((2, 1 << log_bytes - 1), np.uint8)
    times = max(1, (4 << 20) >> log_bytes)
    seconds = min(timeit.repeat(lambda: np.copyto(copy, source), number=times, repeat=5))
    return times * (1 << log_bytes) / seconds


def _fastest(program: Compiled, call: Callable[[], object]) -> tuple[Array, float, int]:
    """The least seconds of each counter and of a whole call, and the number of calls."""
    program.counters()
    whole: list[float] = []
    counters, end = [], time.perf_counter() + _SECONDS
    while len(whole) < _FEWEST_CALLS or time.perf_counter() < end:
        program.reset()
        start = time.perf_counter()
        call()
        whole.append(time.perf_counter() - start)
        counters.append(program.counters())
    return np.min(counters, axis=0) / 1e9, min(whole), len(whole)


def _speed(
    dispatch: DispatchReport, seconds: float, flops_per_product: float, lanes: int, threads: int
) -> list[str]:
    """The rate and the share of the limit, by arithmetic or by memory, whichever binds."""
    if dispatch.conditional or not seconds or not dispatch.bytes or dispatch.operations is None:
        return ["", ""]
    products = max((matrix.products for matrix in dispatch.matrices), default=lanes)
    computing = dispatch.operations / (flops_per_product * products)
    size = min(max(dispatch.bytes.bit_length() - 1, _SMALLEST_COPY), _LARGEST_COPY)
    moving = dispatch.bytes / _copy_speed(size)
    amount, unit = (dispatch.operations, "FLOP") if computing > moving else (dispatch.bytes, "B")
    share = max(computing, moving) / threads / seconds
    return [f"{amount / seconds / 1e9:.1f} G{unit}/s", f"{share:.0%}"]


def profile_text(
    program: Compiled,
    lowered: LoweredFunction,
    target: Target,
    inputs: Sequence[Array],
    threads: int,
) -> str:
    """``program`` has that one function, and counts the time of its dispatches."""
    name = lowered.function.name
    counters, whole, calls = _fastest(program, lambda: program.numeric[name](*inputs))
    times, peak, lanes = counters.tolist(), measure_peak(target), target.f32_lanes
    rows = [["#", "source", "kind", "result", "time", "share", "rate", "of limit"]]
    found = enumerate(zip(dispatch_reports(lowered, target, inputs), times))
    by_op = defaultdict[str, list[float]](list)

    def spent(seconds: float) -> list[str]:
        return [f"{seconds * 1e6:,.1f} µs", f"{seconds / (sum(times) or 1):.1%}"]

    for n, (dispatch, seconds) in sorted(found, key=lambda entry: -entry[1][1]):
        place = dispatch.location
        source = (
            f"{Path(place.file).name}:{place.line}"
            if place and not place.node
            else source_text(place)
        )
        speed = _speed(dispatch, seconds, peak * 1e9 / lanes, lanes, threads)
        rows.append(
            [f"#{n}", source, dispatch.kind, ", ".join(dispatch.results), *spent(seconds), *speed]
        )
        by_op[(place and place.op_type) or dispatch.kind].append(seconds)
    totals = [["source op", "dispatches", "time", "share"]]
    for op, each in sorted(by_op.items(), key=lambda entry: -sum(entry[1])):
        totals.append([op, str(len(each)), *spent(sum(each))])
    timing = f"{whole * 1e3:.3f} ms on {counted(threads, 'thread')}, the best of {calls} calls"
    memory = quantity(_copy_speed(_LARGEST_COPY), "B/s")
    limits = f"limits of one core: {peak:.1f} GFLOP/s in f32, {memory} from memory"
    return "\n".join(
        [
            *table(rows, "<<<<>>>>"),
            "",
            *table(totals, "<>>>"),
            "",
            f"@{printable(name)}: {timing}",
            limits,
        ]
    )
