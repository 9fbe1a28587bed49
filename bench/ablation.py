"""What propagating encodings and fusing them into producers are worth, in time and memory.

    python bench/ablation.py CASE...

Each case is compiled with the whole pipeline, and with those passes left out. Without them,
packing stays inside the contraction's dispatch, and is done again in every call.
"""

import argparse
from pathlib import Path

import common
import numpy as np

import ircomp
from ircomp.backend.library import jit
from ircomp.pipeline import generate
from ircomp.targets import host_target

from ircomp.report.explain import report
from ircomp.targets import Options
from ircomp import pipeline

FUSION = ("hoist-encodings", "fuse-encodings")
VARIANTS = {
    "all passes": (),
    "no propagation": ("propagate-encodings",),
    "no fusion": FUSION,
    "neither": ("propagate-encodings", *FUSION),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", type=Path)
    print(f"{'case':20}{'variant':16}{'ms':>9}{'ratio':>7}{'workspace':>12}{'constants':>12}")
    for folder in parser.parse_args().cases:
        settings, inputs, expected = common.load_case(folder)
        module, calls, memory = ircomp.read(folder / "model.mlir"), {}, {}
        for name, skipped in VARIANTS.items():
            passes = [entry for entry in pipeline.PASSES if entry.name not in skipped]
            generated, (lowered,) = generate(module, Options(host_target()), passes=passes)
            function = jit(generated, 1)[settings["function"]]
            np.testing.assert_allclose(
                function(*inputs), expected, settings["rtol"], settings["atol"]
            )
            calls[name] = lambda function=function, inputs=inputs: function(*inputs)
            memory[name] = (
                report(lowered, host_target(), inputs).workspace_bytes,
                generated.weights.size,
            )
        times = common.best_times(calls, rounds=5, seconds=0.1)
        for name, seconds in times.items():
            sizes = "".join(f"{size / 2**20:8.2f} MiB" for size in memory[name])
            ratio = seconds / times["all passes"]
            print(f"{folder.name:20}{name:16}{seconds * 1e3:9.3f}{ratio:7.2f}{sizes}", flush=True)


if __name__ == "__main__":
    main()
