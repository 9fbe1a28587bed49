"""Time `ircomp compile` and watch its memory, beside loading the file in OpenVINO and ONNX Runtime.

A time is the seconds of a whole process with its imports, and brackets hold a peer's time without
those. Memory is the peak of the compiler's anonymous memory. A decoder is compiled with its cache
as state. The error is that of the library's first result, where the case has an expected one. The
exit status is 1 if a compilation fails or takes more than 1 GiB.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import ircomp
from cases import arrays, function_of, source_of
from cases.decoders import STATE
from common import IRCOMP, hardware, memory_bytes, parser_of, print_head, print_row, relative_error

MOST_BYTES = 1 << 30
SAMPLING_SECONDS = 0.01
#: By the package's name, how it loads a model.
PEERS = {
    "openvino": "peer.Core().compile_model(model, 'CPU').create_infer_request()",
    "onnxruntime": "peer.InferenceSession(model)",
}
#: Prints the seconds that the peer took after its import.
LOADING = """import sys, time, {} as peer
model, start = sys.argv[1], time.perf_counter()
{}
print(time.perf_counter() - start)"""


class Run(NamedTuple):
    seconds: float
    anonymous_bytes: int
    printed: str


def watched(command: list) -> Run | None:
    """None if it fails."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        while child.poll() is None:
            peak = max(peak, memory_bytes("RssAnon", child.pid))
            time.sleep(SAMPLING_SECONDS)
        run = Run(time.perf_counter() - start, peak, child.stdout.read())
    return None if child.returncode else run


def fastest_runs(case: Path, library: Path, args: argparse.Namespace) -> dict[str, Run]:
    """Of ircomp and the peers, unless they fail."""
    source = source_of(case)
    commands = {
        "ircomp": [*IRCOMP, "compile", source, "-o", library, "--precision", args.precision]
    }
    if source.suffix == ".onnx":
        if (case / "tokens.npy").exists():
            commands["ircomp"] += ["--state", STATE]
        for peer in args.peers:
            commands[peer] = [sys.executable, "-c", LOADING.format(peer, PEERS[peer]), source]
    fastest = {}
    for _ in range(args.rounds):
        for name, command in commands.items():
            if run := watched(command):
                fastest[name] = min(run, fastest.get(name, run))
    return fastest


def error_cell(case: Path, library: Path) -> str:
    if not (expected := arrays(case, "expected")):
        return ""
    found = ircomp.load(library)[function_of(case)](*arrays(case, "input"))
    first = found[0] if isinstance(found, tuple) else found
    return f"{relative_error(first, expected[0]):.1e}"


def peer_cell(run: Run | None) -> str:
    return f"{run.seconds:.2f} ({float(run.printed):.2f})" if run else ""


def main() -> int:
    parser = parser_of(__doc__)
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[])
    parser.add_argument("--precision", default="f32")
    parser.add_argument("--rounds", type=int, default=3, help="the shortest counts")
    args = parser.parse_args()
    print(hardware(), end="\n\n")
    print_head("case", "seconds", "memory, MiB", "library, MiB", "error", *args.peers)
    ratios, status = {}, 0
    for case in args.cases:
        with tempfile.TemporaryDirectory(dir=case) as scratch:  # /tmp may be too small.
            library = Path(scratch, "model.so")
            runs = fastest_runs(case, library, args)
            if not (ours := runs.pop("ircomp", None)):
                print_row(case.name, "fails")
                status = 1
                continue
            sizes = (
                f"{size / 2**20:.1f}" for size in (ours.anonymous_bytes, library.stat().st_size)
            )
            peers = (peer_cell(runs.get(peer)) for peer in args.peers)
            print_row(case.name, f"{ours.seconds:.2f}", *sizes, error_cell(case, library), *peers)
        status |= ours.anonymous_bytes > MOST_BYTES
        for peer, run in runs.items():
            ratios.setdefault(peer, []).append(ours.seconds / run.seconds)
    for peer, each in ratios.items():
        print(f"\nIn geometric mean, {geometric_mean(each):.1f} times the time of {peer}.")
    return status
