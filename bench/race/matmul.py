"""Time matmul shapes from 1 to 4096 through one dynamically shaped program, against OpenBLAS.

Both operands are arguments. Shapes that take under 50 µs are not counted.
"""

import math
import random
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from threadpoolctl import threadpool_limits

import ircomp
from common import best_times, parser_of

MATMUL = Path(__file__).resolve().parents[2] / "examples" / "dynamic_matmul.ir"
NARROW = (1, 1, 2, 3, 4, 5, 8)
PRIMES = (7, 13, 31, 61, 127, 251, 509, 1021, 2039, 4093)
#: Shorter calls mostly measure Python.
SHORTEST = 50e-6


def shapes(count: int, seed: int) -> Iterator[tuple[int, int, int]]:
    rng = random.Random(seed)

    def extent() -> int:
        kinds = (rng.choice(NARROW), rng.choice(PRIMES), 2 ** rng.randint(4, 12))
        return rng.choice((*kinds, round(2 ** rng.uniform(0, 12)), rng.randint(1, 4096)))

    for _ in range(count):
        yield extent(), extent(), extent()


def sweep(count: int, seed: int, threads: int) -> dict[tuple[int, int, int], tuple[float, float]]:
    """For each (M, N, K): our time, and OpenBLAS's over it."""
    threadpool_limits(threads, "blas")
    matmul = ircomp.compile(ircomp.read(MATMUL), threads=threads)["main"]
    rng = np.random.default_rng(0)
    results = {}
    for m, n, k in shapes(count, seed):
        a, b = (rng.standard_normal(shape, dtype=np.float32) for shape in ((m, k), (k, n)))
        np.testing.assert_allclose(matmul(a, b), a @ b, rtol=1e-3, atol=1e-4 * math.sqrt(k))
        calls = {"ircomp": lambda a=a, b=b: matmul(a, b), "blas": lambda a=a, b=b: a @ b}
        times = best_times(calls, rounds=2 if m * n * k > 4e9 else 5, seconds=0.01, pause=0.001)
        results[m, n, k] = times["ircomp"], times["blas"] / times["ircomp"]
    return results


def summary(results: dict[tuple[int, int, int], tuple[float, float]]) -> str:
    timed = {shape: ratio for shape, (seconds, ratio) in results.items() if seconds > SHORTEST}
    if not timed:
        return "No shape takes over 50 µs."
    worst = min(timed, key=timed.__getitem__)
    return (
        f"Of {len(results)} shapes, {len(timed)} take over 50 µs. On those, the speed against "
        f"OpenBLAS has a geometric mean of {geometric_mean(timed.values()):.2f}; "
        f"{sum(ratio < 0.8 for ratio in timed.values())} are below 0.8, and the lowest is "
        f"{timed[worst]:.2f}, for M×N×K = {'×'.join(map(str, worst))}."
    )


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--shapes", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--verbose", action="store_true", help="print every shape, slowest first")
    args = parser.parse_args()
    results = sweep(args.shapes, args.seed, args.threads)
    for shape, (seconds, ratio) in sorted(results.items(), key=lambda item: item[1][1]):
        if args.verbose and seconds > SHORTEST:
            print(f"{shape!s:20} {seconds * 1e3:9.3f} ms {ratio:5.2f}")
    print(summary(results))
