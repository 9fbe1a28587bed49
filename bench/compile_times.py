"""How long `ircomp compile` takes, beside loading the same file in OpenVINO and ONNX Runtime.

    python bench compile-times FOLDER... [--rounds 3]

Each folder has a model.onnx, whose sizes are left dynamic. A figure is the shortest of several
rounds, in seconds of a whole process with its imports. Brackets hold a peer's time without those.
A decoder from `decode.py export` is compiled with its cache as state.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common

#: Each prints the seconds that it took after its import.
PEERS = {
    "OpenVINO": ("openvino", "peer.Core().compile_model(model, 'CPU').create_infer_request()"),
    "ONNX Runtime": ("onnxruntime", "peer.InferenceSession(model)"),
}
LOADING = """import sys, time, {} as peer
model, start = sys.argv[1], time.perf_counter()
{}
print(time.perf_counter() - start)"""


def timed(*arguments: str | Path) -> tuple[float, str] | None:
    """The seconds of a Python process, and what it printed. None if it failed."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    return None if done.returncode else (time.perf_counter() - start, done.stdout)


def measure(folder: Path, rounds: int) -> dict[str, tuple[float, str] | None]:
    model = folder / "model.onnx"
    state = ["--state", "past_key_values.*=present.*"] if (folder / "tokens.npy").exists() else []
    with tempfile.TemporaryDirectory() as scratch:
        commands = {"ircomp": ["-m", "ircomp", "compile", model, "-o", f"{scratch}/m.so", *state]}
        commands |= {name: ["-c", LOADING.format(*peer), model] for name, peer in PEERS.items()}
        runs = [{name: timed(*line) for name, line in commands.items()} for _ in range(rounds)]
    return {name: min(filter(None, (run[name] for run in runs)), default=None) for name in commands}


def cell(run: tuple[float, str] | None) -> str:
    if not run:
        return "fails"
    seconds, loading = run
    return f"{seconds:.2f} ({float(loading):.2f})" if loading else f"{seconds:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(common.hardware(), end="\n\n")
    print(f"| case | ircomp | {' | '.join(PEERS)} | over OpenVINO |\n| --- |{' --: |' * 4}")
    ratios = []
    for folder in args.folders:
        row, ratio = measure(folder, args.rounds), ""
        if row["ircomp"] and row["OpenVINO"]:
            ratios.append(row["ircomp"][0] / row["OpenVINO"][0])
            ratio = f"{ratios[-1]:.1f}"
        print(f"| {folder.name} | {' | '.join(map(cell, row.values()))} | {ratio} |", flush=True)
    if ratios:
        print(f"\nIn geometric mean, {common.geometric_mean(ratios):.1f} times OpenVINO's time.")


if __name__ == "__main__":
    main()
