"""What propagating encodings and fusing them into producers are worth, in time and memory.

    python bench ablation CASE... [--precision P]

Each case is compiled with the whole pipeline, and with those passes left out. Without them, packing
stays inside the contraction's dispatch, and is done again in every call. At a lower precision, the
activations are also quantized by dispatches of their own, and not by their producers.
"""

import argparse
from pathlib import Path

import common
import numpy as np

import ircomp
from ircomp import pipeline
from ircomp.backend.library import jit
from ircomp.report.explain import report
from ircomp.targets import Options, host_target

FUSION = ("hoist-encodings", "fuse-encodings")
VARIANTS = {
    "all passes": (),
    "no fuse-quantization": ("fuse-quantization",),
    "no propagate-encodings": ("propagate-encodings",),
    "no hoist- or fuse-encodings": FUSION,
    "none of these": ("fuse-quantization", "propagate-encodings", *FUSION),
}


def compare(folder: Path, precision: str) -> None:
    settings, inputs, expected = common.load_case(folder)
    module, calls, facts = ircomp.read(common.source_of(folder)), {}, {}
    for name, skipped in VARIANTS.items():
        if precision == "f32" and skipped == ("fuse-quantization",):
            continue
        passes = [entry for entry in pipeline.PASSES if entry.name not in skipped]
        options = Options(host_target(), precision=precision)
        generated, (lowered,) = pipeline.generate(module, options, passes=passes)
        function = jit(generated, 1)[settings["function"]]
        got = function(*inputs)
        if precision == "f32":
            np.testing.assert_allclose(got, expected, settings["rtol"], settings["atol"])
        error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
        calls[name] = lambda function=function: function(*inputs)
        workspace = report(lowered, generated, inputs).workspace_bytes
        facts[name] = f"{len(lowered.dispatches)} | {workspace / 2**20:.2f} | {error:.2g}"
    times = common.best_times(calls, rounds=7, seconds=0.1)
    for name, seconds in times.items():
        ratio = seconds / times["all passes"]
        line = f"{folder.name} | {name} | {seconds * 1e3:.3g} | {ratio:.2f} | {facts[name]}"
        print(f"| {line} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--precision", choices=("f32", "bf16", "int8", "int4"), default="f32")
    args = parser.parse_args()
    print("| case | pipeline | ms | ratio | dispatches | workspace, MiB | error |")
    print("| --- | --- | --: | --: | --: | --: | --: |")
    for folder in args.cases:
        compare(folder, args.precision)


if __name__ == "__main__":
    main()
