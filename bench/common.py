"""What the benchmarks share: interleaved timing, and a description of the machine."""

import json
import math
import os
import platform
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
