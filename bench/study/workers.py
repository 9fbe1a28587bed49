"""Time a task in a process pool, when the program travels with it and when it does not."""

import timeit
from concurrent.futures import ProcessPoolExecutor

import ircomp
from common import parser_of
from ircomp.cli.random_inputs import random_inputs


def keep(function) -> None:
    global kept
    kept = function


def call_kept(*inputs):
    return kept(*inputs)


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("library")
    parser.add_argument("--tasks", type=int, default=10)
    args = parser.parse_args()
    function = ircomp.load(args.library, threads=1)["main"]
    inputs = random_inputs(function.signature)
    with ProcessPoolExecutor(1, initializer=keep, initargs=(function,)) as pool:

        def seconds(task) -> float:
            return timeit.timeit(lambda: pool.submit(task, *inputs).result(), number=1)

        turns = [(seconds(function), seconds(call_kept)) for _ in range(args.tasks)]
    each, once = map(min, zip(*turns))
    print(f"sent once: {once * 1e3:.1f} ms")
    print(f"sent with each task: {each * 1e3:.1f} ms, {each / once:.0f} times as long")
