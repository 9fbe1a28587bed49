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
from ircomp.backend.emit.host import CompiledFunction
from ircomp.backend.library import jit
from ircomp.ir import Size, index
from ircomp.pipeline import generate
from ircomp.plan import blocking
from ircomp.targets import host_target

FUSION = ("hoist-encodings", "fuse-encodings")
VARIANTS = {
    "all passes": (),
    "no propagation": ("propagate-encodings",),
    "no fusion": FUSION,
    "neither": ("propagate-encodings", *FUSION),
}


def workspace_bytes(compiled: CompiledFunction, inputs: list[np.ndarray]) -> int:
    values = {blocking.THREADS: 1}
    for arg, array in zip(compiled.function.body.args, inputs):
        values |= {x: n for size, n in zip(arg.shape, array.shape) for x in index.leaves(size)}

    def largest(sizes: list[Size]) -> int:
        return max((blocking.evaluate(size, values) for size in sizes), default=0)

    scratch = [kernel.scratch.bytes for d in compiled.dispatches for kernel in d.kernels]
    return sum(map(largest, [*compiled.memory.buffer_bytes(), scratch]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", type=Path)
    print(f"{'case':20}{'variant':16}{'ms':>9}{'ratio':>7}{'workspace':>12}{'constants':>12}")
    for folder in parser.parse_args().cases:
        settings, inputs, expected = common.load_case(folder)
        module, calls, memory = ircomp.read(folder / "model.mlir"), {}, {}
        for name, skipped in VARIANTS.items():
            generated, (compiled,) = generate(module, [host_target()], skip=skipped)
            function = jit(generated, 1)[settings["function"]]
            np.testing.assert_allclose(
                function(*inputs), expected, settings["rtol"], settings["atol"]
            )
            calls[name] = lambda function=function, inputs=inputs: function(*inputs)
            memory[name] = workspace_bytes(compiled, inputs), generated.weights.size
        times = common.best_times(calls, rounds=5, seconds=0.1)
        for name, seconds in times.items():
            sizes = "".join(f"{size / 2**20:8.2f} MiB" for size in memory[name])
            ratio = seconds / times["all passes"]
            print(f"{folder.name:20}{name:16}{seconds * 1e3:9.3f}{ratio:7.2f}{sizes}", flush=True)


if __name__ == "__main__":
    main()
