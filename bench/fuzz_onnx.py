"""Compile random ONNX graphs, and compare with ONNX Runtime, or else with onnx.reference.

python bench/fuzz_onnx.py [--minutes 20] [--seed S]
"""

import argparse
import itertools
import random
import sys
import time
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))

from onnx_graphs import check_graph, random_graph


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9))
    args = parser.parse_args()
    deadline, failures = time.monotonic() + 60 * args.minutes, 0
    for seed in itertools.count(args.seed):
        graph = random_graph(random.Random(seed))
        try:
            check_graph(graph)
        except Exception:
            failures += 1
            print(f"seed {seed} fails:\n{graph!r}\n{traceback.format_exc()}", flush=True)
        if time.monotonic() > deadline:
            break
    print(f"seeds {args.seed} to {seed}: {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
