"""Compile cases to WebAssembly, run them in Node, and compare with their expected values.

With --peer, also time them against onnxruntime-web, both on one thread and in turns. That needs
`npm install --prefix FOLDER onnxruntime-web`.
"""

import json
import subprocess
import tempfile
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import ircomp
from cases import arrays, compare, function_of, source_of
from common import hardware
from run_on import cases_parser, check_all


def run_in_node(case: Path, module: Path, peer: Path | None, seconds: float) -> dict[str, float]:
    """Check the results. With a peer, returns each engine's shortest time in milliseconds."""
    inputs = arrays(case, "input")
    with tempfile.TemporaryDirectory() as folder:
        for number, array in enumerate(inputs):
            array.tofile(Path(folder, f"input_{number}"))
        job = {
            "loader": module.with_suffix(".mjs").resolve().as_uri(),
            "name": function_of(case),
            "inputs": [{"type": array.dtype.name, "shape": array.shape} for array in inputs],
            "peer": peer
            and {"folder": str(peer.resolve()), "model": str(source_of(case).resolve())},
            "seconds": seconds,
        }
        command = ["node", Path(__file__).resolve().with_suffix(".mjs"), json.dumps(job)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        report = json.loads(done.stdout)
        results = [
            np.fromfile(Path(folder, f"result_{number}"), like.dtype).reshape(shape)
            for number, (like, shape) in enumerate(zip(arrays(case, "expected"), report["shapes"]))
        ]
    compare(case, results)
    return report["times"]


def main() -> int:
    parser = cases_parser(__doc__)
    parser.add_argument("--peer", type=Path, metavar="FOLDER", help="the one given to npm")
    parser.add_argument("--seconds", type=float, default=4, help="to time each case for")
    parser.add_argument("--keep", type=Path, help="a folder for the modules; those in it are used")
    args, ratios = parser.parse_args(), []

    def check(case: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:
            module = Path(args.keep or folder, f"{case.name}.wasm")
            if not module.exists():
                module.parent.mkdir(parents=True, exist_ok=True)
                ircomp.build(source_of(case), module)
            times = run_in_node(case, module, args.peer, args.seconds)
        if times:
            ratios.append(times["onnxruntime-web"] / times["ircomp"])
            listed = ", ".join(f"{engine} {time:.2f} ms" for engine, time in times.items())
            print(f"{case.name}: {listed}: {ratios[-1]:.2f}x", flush=True)

    status = check_all(args.paths, check, "right")
    if ratios:
        node = subprocess.check_output(["node", "--version"], text=True).strip()
        print(f"geometric mean: {geometric_mean(ratios):.2f}x, in Node {node} on {hardware()}")
    return status
