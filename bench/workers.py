"""The time of a task in a process pool, when the program travels with it and when it does not.

python bench workers LIBRARY.so [--tasks N]
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor

import ircomp
from ircomp.cli.random_inputs import random_inputs


def keep(function) -> None:
    global kept
    kept = function


def call_kept(*inputs):
    return kept(*inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    parser.add_argument("--tasks", type=int, default=10)
    args = parser.parse_args()
    function = ircomp.load(args.library, threads=1)["main"]
    inputs = random_inputs(function.signature)
    ways = {"with each task": function, "once": call_kept}
    best = dict.fromkeys(ways, float("inf"))
    with ProcessPoolExecutor(1, initializer=keep, initargs=(function,)) as pool:
        for _ in range(args.tasks):
            for way, task in ways.items():
                start = time.perf_counter()
                pool.submit(task, *inputs).result()
                best[way] = min(best[way], time.perf_counter() - start)
    for way, seconds in best.items():
        print(f"sent {way}: {seconds * 1000:.1f} ms, {seconds / best['once']:.0f}x")


if __name__ == "__main__":
    main()
