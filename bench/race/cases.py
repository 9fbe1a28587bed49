"""Time cases in ircomp, ONNX Runtime, OpenVINO, IREE, PyTorch and OpenBLAS, in turns in one run.

The table has each case's times and the ratio to the fastest peer. One that is not installed, cannot
compile the case or gets it wrong is left out. With a lower precision, each time is followed by that
engine's error. --without shows what passes are worth: it adds a column for ircomp without them, as
in `--without hoist-encodings,fuse-encodings`.
"""

import argparse
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from cases import arrays, function_of, settings_of
from common import (
    best_times,
    hardware,
    in_child,
    print_head,
    print_row,
    race_parser,
    relative_error,
)
from race.engines import IREE_FLAGS, PEERS, Call, Job, build_ircomp

PEER_COLUMNS = ("ONNX Runtime", "OpenVINO", "IREE", "PyTorch", "OpenBLAS")
#: At a lower precision, a result counts as right up to this error.
LARGEST_ERROR = 0.25


def column_of(engine: str, case: str) -> str:
    library = "ONNX Runtime" if case.startswith("i4_") else "PyTorch"
    names = {"ort": "ONNX Runtime", "openvino": "OpenVINO", "library": library, "numpy": "OpenBLAS"}
    return "IREE" if engine in IREE_FLAGS else names.get(engine, engine)


@dataclass
class Row:
    case: str
    compile_seconds: float
    #: By column: the best time, and at a lower precision the error.
    seconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)

    @property
    def speedup(self) -> float | None:
        peers = [self.seconds[column] for column in PEER_COLUMNS if column in self.seconds]
        return min(peers) / self.seconds["ircomp"] if peers else None

    def cell(self, column: str) -> str:
        if column not in self.seconds:
            return ""
        error = f" ({self.errors[column]:.2g})" if column in self.errors else ""
        return f"{float(f'{1e3 * self.seconds[column]:.3g}'):g}{error}"


def measure(folder: Path, peers: list[str], args: argparse.Namespace) -> Row:
    settings, expected = settings_of(folder), arrays(folder, "expected")[0]
    inputs = arrays(folder, "input")
    job = Job(folder, function_of(folder), inputs, args.threads, args.target, args.precision)
    ours, compile_seconds = build_ircomp(job)
    row = Row(folder.name, compile_seconds)

    def is_right(engine: str, call: Call) -> bool:
        got = call()
        got = np.asarray(got[0] if isinstance(got, list | tuple) else got)
        if engine == "library":  # It has other weights.
            return True
        if args.precision == "f32":
            return np.allclose(got, expected, settings["rtol"], settings["atol"])
        error = row.errors[column_of(engine, row.case)] = relative_error(got, expected)
        return error <= LARGEST_ERROR

    calls = {"ircomp": ours}
    for passes in args.without:
        calls[f"without {passes}"], _ = build_ircomp(job, passes.split(","))
    for engine, call in calls.items():
        if not is_right(engine, call):
            raise SystemExit(f"{row.case}: the result is wrong ({engine})")
    for engine in peers:
        try:
            if (call := PEERS[engine](job)) and is_right(engine, call):
                calls[engine] = call
        except Exception:
            continue  # A peer that cannot compile the case has no time.
    times = best_times(calls, args.rounds, seconds=0.1)
    for engine in sorted(times, key=times.get, reverse=True):  # Of IREE's, the best comes last.
        row.seconds[column_of(engine, row.case)] = times[engine]
    return row


def measure_apart(folder: Path, args: argparse.Namespace) -> Row:
    """In a child process, since IREE's runtime crashes on some modules. It is then left out."""
    try:
        return in_child("fork", measure, folder, args.peers, args)
    except BrokenProcessPool:
        others = [engine for engine in args.peers if engine not in IREE_FLAGS]
        return in_child("fork", measure, folder, others, args)


def main() -> None:
    parser = race_parser(__doc__, rounds=5)
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--precision", choices=("f32", "bf16", "int8"), default="f32")
    parser.add_argument("--target", default="host", help="for ircomp alone")
    parser.add_argument("--without", action="append", default=[], metavar="PASS,...")
    args = parser.parse_args()
    print(f"{hardware()}; {args.threads} threads; times in ms\n", flush=True)
    rows = [measure_apart(folder, args) for folder in args.cases]
    columns = ["ircomp", *(f"without {passes}" for passes in args.without)]
    columns += [column for column in PEER_COLUMNS if any(column in row.seconds for row in rows)]
    print_head("case", *columns, "speedup", "compile, s")
    for row in rows:
        speedup = f"**{row.speedup:.2f}**" if row.speedup else ""
        print_row(row.case, *map(row.cell, columns), speedup, f"{row.compile_seconds:.1f}")
    if speedups := {row.case: row.speedup for row in rows if row.speedup}:
        worst, mean = min(speedups, key=speedups.get), geometric_mean(speedups.values())
        print(
            f"\nThe geometric mean is {mean:.2f}, and the worst is {worst}: {speedups[worst]:.2f}."
        )
