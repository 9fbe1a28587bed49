"""Compile random ONNX models, and compare with ONNX Runtime.

`graphs` are small and have many kinds of ops. Half of them get a few elements that are not finite,
or huge, and onnx.reference runs those that ONNX Runtime cannot. `layers` have the sizes of real
models, so they reach Winograd's method, skipped keys, dot products and the lower precisions.
"""

import itertools
import random
import time
import traceback

from onnx_graphs import check_graph, random_graph

from check import layers
from common import parser_of
from ircomp.testing.checks import warm_up


def graph_fault(seed: int) -> str:
    graph = random_graph(random.Random(seed))
    try:
        check_graph(graph)
    except Exception:
        return f"\n{graph!r}\n{traceback.format_exc()}"
    return ""


#: From a seed to what is wrong with its model, if anything.
FUZZERS = {"graphs": graph_fault, "layers": layers.fault_of}


def main() -> int:
    parser = parser_of(__doc__)
    parser.add_argument("kind", choices=FUZZERS)
    parser.add_argument("--minutes", type=float, default=10, help="0 tries one model")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="the first")
    args = parser.parse_args()
    warm_up()
    deadline = time.monotonic() + 60 * args.minutes
    failures = 0
    for seed in itertools.count(args.seed):
        if fault := FUZZERS[args.kind](seed):
            failures += 1
            print(f"seed {seed} fails: {fault}", flush=True)
        if time.monotonic() > deadline:
            break
    print(f"seeds {args.seed} to {seed}: {failures} failed")
    return 1 if failures else 0
