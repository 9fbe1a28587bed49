"""Compile random ONNX graphs, and compare with ONNX Runtime, or else with onnx.reference.
Half of them get a few elements that are not finite, or huge.

python bench fuzz-onnx [--minutes 20] [--seed S]
"""

import random
import sys
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))

from common import fuzz
from onnx_graphs import check_graph, random_graph


def fault_of(seed):
    graph = random_graph(random.Random(seed))
    try:
        check_graph(graph)
    except Exception:
        return f"\n{graph!r}\n{traceback.format_exc()}"
    return ""


if __name__ == "__main__":
    sys.exit(fuzz(fault_of, __doc__, minutes=20))
