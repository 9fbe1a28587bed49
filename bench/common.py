"""What the benchmarks share: interleaved timing, a description of the machine, a fuzzer's loop."""

import argparse
import itertools
import json
import math
import os
import platform
import random
import re
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # Either would handicap OpenBLAS.
    os.environ.pop(_name, None)


def best_times(
    calls: Mapping[str, Callable[[], object]], rounds: int, seconds: float, pause: float = 0.0
) -> dict[str, float]:
    """The shortest time of each call, in seconds. They take turns, to see the same machine.

    ``pause`` lets one engine's workers stop spinning before the next engine starts. A call that is
    four times as slow as another gets one round only.
    """
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            if 4 * min(best.values()) < best[name] < float("inf"):
                continue
            time.sleep(pause)
            until, runs = time.perf_counter() + seconds, 0
            while (start := time.perf_counter()) < until or not runs:
                call()
                best[name], runs = min(best[name], time.perf_counter() - start), runs + 1
    return best


def hardware() -> str:
    from ircomp.targets import host_target

    target = host_target()
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{model[1] if model else platform.machine()} ({target.tune}), "
        f"{8 * target.vector_bytes}-bit vectors, {target.l2_bytes >> 10} KiB of L2, "
        f"{len(os.sched_getaffinity(0))} cores"
    )


def load_case(folder: Path) -> tuple[dict, list, object]:
    """A case's settings, inputs and expected result."""
    import numpy as np

    count = len(list(folder.glob("input_*.npy")))
    inputs = [np.load(folder / f"input_{number}.npy") for number in range(count)]
    settings = json.loads((folder / "case.json").read_text())
    return settings, inputs, np.load(folder / "expected_0.npy")


def source_of(folder: Path) -> Path:
    """The file that ircomp is given."""
    return folder / ("model.onnx" if (folder / "model.onnx").exists() else "model.mlir")


def geometric_mean(ratios: Collection[float]) -> float:
    return math.prod(ratios) ** (1 / len(ratios))


def fuzz(fault_of: Callable[[int], str], description: str, minutes: float) -> int:
    """A fuzzer's command: try one seed after another, and return the exit status."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--minutes", type=float, default=minutes)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9))
    args = parser.parse_args()
    deadline, failures = time.monotonic() + 60 * args.minutes, 0
    for seed in itertools.count(args.seed):
        if fault := fault_of(seed):
            failures += 1
            print(f"seed {seed} fails: {fault}", flush=True)
        if time.monotonic() > deadline:
            break
    print(f"seeds {args.seed} to {seed}: {failures} failed")
    return 1 if failures else 0
