"""What the commands share: arguments, timing in turns, tables, and facts about the machine."""

import argparse
import math
import multiprocessing
import os
import platform
import re
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

IRCOMP = [sys.executable, "-m", "ircomp"]
#: Seconds that let one engine's workers stop spinning before the next engine starts.
PAUSE = 0.05


def parser_of(description: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def race_parser(description: str, rounds: int) -> argparse.ArgumentParser:
    parser = parser_of(description)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=rounds, help="each engine's best counts")
    return parser


def best_times(
    calls: Mapping[str, Callable[[], object]], rounds: int, seconds: float, pause: float = PAUSE
) -> dict[str, float]:
    """The shortest time of each call, in seconds. They take turns, to see the same machine.

    A turn repeats its call for ``seconds``. One that is four times as slow as another gets one
    round only.
    """
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            if 4 * min(best.values()) < best[name] < math.inf:
                continue
            time.sleep(pause)
            until = time.perf_counter() + seconds
            while True:
                start = time.perf_counter()
                call()
                end = time.perf_counter()
                best[name] = min(best[name], end - start)
                if end >= until:
                    break
    return best


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    """The norm of the difference over that of the expected values."""
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def print_head(*titles: str) -> None:
    """Start a Markdown table of a name and figures."""
    print_row(*titles)
    print_row("---", *["--:"] * (len(titles) - 1))


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def hardware() -> str:
    from ircomp.targets import host_target

    target = host_target()
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{model[1] if model else platform.machine()} ({target.tune}), "
        f"{8 * target.vector_bytes}-bit vectors, {target.l2_bytes >> 10} KiB of L2, "
        f"{len(os.sched_getaffinity(0))} cores"
    )


def memory_bytes(field: str, process: int | str = "self") -> int:
    """``VmRSS`` is the resident memory, ``VmHWM`` its peak, ``RssAnon`` the part of it that is no
    file's, and ``VmSize`` all that is mapped. A process that has ended has none."""
    found = re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) << 10 if found else 0


def in_child(start_method: str, function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as child:
        return child.submit(function, *arguments).result()


def ort_session(model: Path | bytes, threads: int, optimizes: bool = True) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Errors are raised anyway.
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options)
