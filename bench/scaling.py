"""How compile time and memory grow with the program, and what one call costs.

    python bench scaling [OPS...]

Each program is one chain, so it is as deep as it is long. Each is compiled in a process of its own.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import common
import numpy as np

import ircomp

TYPE = "tensor<24x24xf32>"
STEPS = {
    "elementwise": ["arith.addf {x}, %w : {t}", "math.tanh {x} : {t}", "arith.mulf {x}, %x0 : {t}"],
    "layers": [
        "linalg.matmul ins({x}, %w : {t}, {t}) outs(%x0 : {t}) -> {t}",
        "math.tanh {x} : {t}",
        "linalg.transpose ins({x} : {t}) outs(%x0 : {t}) permutation = [1, 0]",
        "linalg.softmax dimension(1) ins({x} : {t}) outs(%x0 : {t}) -> {t}",
    ],
}


def chain(steps: list[str], count: int) -> str:
    lines = (
        f"  %x{n + 1} = {steps[n % len(steps)].format(x=f'%x{n}', t=TYPE)}\n" for n in range(count)
    )
    head = f"func.func @main(%x0: {TYPE}, %w: {TYPE}) -> {TYPE}"
    return f"{head} {{\n{''.join(lines)}  return %x{count} : {TYPE}\n}}"


def compile_chain(kind: str, count: int) -> tuple[float, float]:
    """Processor seconds, and peak megabytes."""
    start = time.process_time()
    program = ircomp.compile(ircomp.parse(chain(STEPS[kind], count)), threads=1)
    seconds, x = time.process_time() - start, np.full((24, 24), 0.01, np.float32)
    assert np.isfinite(program["main"](x, x)).all()
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", type=int, default=(2_000, 6_000, 20_000))
    counts = parser.parse_args().ops
    for kind in STEPS:
        for count in counts:
            with ProcessPoolExecutor(1) as pool:
                seconds, megabytes = pool.submit(compile_chain, kind, count).result()
            per_op = f"{seconds / count * 1e3:.2f} ms and {megabytes / count * 1024:.0f} KiB per op"
            print(
                f"{kind:12}{count:7} ops {seconds:7.1f} s {megabytes:6.0f} MiB   {per_op}",
                flush=True,
            )
    x = np.ones((24, 24), np.float32)
    trivial = ircomp.compile(ircomp.parse(chain(STEPS["elementwise"], 1)))["main"]
    times = common.best_times({"": lambda: [trivial(x, x) for _ in range(1000)]}, 5, 0.05)
    print(f"a trivial call from Python: {times[''] * 1e3:.1f} µs")


if __name__ == "__main__":
    main()
