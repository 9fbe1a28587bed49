"""Time ircomp beside ONNX Runtime, OpenVINO, IREE, PyTorch and OpenBLAS, interleaved in one run.

    python bench peers CASE... [--threads 1,2] [--only NAME,...] [--precision P] [--target T]
                          [--chart FILE.svg]

Prints a Markdown table with each case's times and the ratio to the fastest peer that is right, and
then the geometric mean and the worst of those ratios. With a lower precision, each time is followed
by that engine's error. Cases come from `python bench cases`.
"""

import argparse
import multiprocessing
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import common

import engines
import numpy as np

COLUMNS = ("ircomp", "ONNX Runtime", "OpenVINO", "IREE", "PyTorch", "OpenBLAS")
#: At a lower precision, a result counts as right up to this error.
LARGEST_ERROR = 0.25


def column_of(engine: str, case: str) -> str:
    library = "ONNX Runtime" if case.startswith("i4_") else "PyTorch"
    names = {"ort": "ONNX Runtime", "openvino": "OpenVINO", "library": library, "numpy": "OpenBLAS"}
    return "IREE" if engine in engines.IREE_FLAGS else names.get(engine, engine)


@dataclass
class Row:
    case: str
    compile_seconds: float
    #: By column: the best time, and at a lower precision the error.
    seconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)

    @property
    def speedup(self) -> float:
        peers = [seconds for name, seconds in self.seconds.items() if name != "ircomp"]
        return min(peers, default=float("nan")) / self.seconds["ircomp"]

    def cell(self, column: str) -> str:
        if column not in self.seconds:
            return ""
        error = f" ({self.errors[column]:.2g})" if column in self.errors else ""
        return f"{float(f'{1e3 * self.seconds[column]:.3g}'):g}{error}"


def measure(folder: Path, threads: int, args: argparse.Namespace) -> Row:
    settings, inputs, expected = common.load_case(folder)
    calls, compile_seconds, errors = {}, {}, {}
    for engine in dict.fromkeys(["ircomp", *args.only.split(",")]):
        options = threads, args.target, args.fresh, args.precision
        job = engines.Job(engine, folder, settings["function"], inputs, *options)
        try:
            built = engines.ENGINES[engine](job)
            got = built and built[0]()
        except Exception:
            if engine == "ircomp":
                raise
            continue  # A peer that cannot compile the case has no time.
        if built is None:
            continue
        got = np.asarray(got[0] if isinstance(got, list | tuple) else got)
        if engine == "library":
            is_right = True
        elif args.precision == "f32":
            is_right = np.allclose(got, expected, settings["rtol"], settings["atol"])
        else:
            error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
            errors[column_of(engine, folder.name)], is_right = error, error <= LARGEST_ERROR
        if is_right:
            calls[engine], compile_seconds[engine] = built
        elif engine == "ircomp":
            raise SystemExit(f"{folder.name}: ircomp's result is wrong")
    row = Row(folder.name, compile_seconds["ircomp"], errors=errors)
    times = common.best_times(calls, args.rounds, seconds=0.1, pause=0.05)
    for engine in sorted(times, key=times.__getitem__, reverse=True):
        row.seconds[column_of(engine, row.case)] = times[engine]
    return row


def measure_apart(folder: Path, threads: int, args: argparse.Namespace) -> Row:
    """In a child process, since IREE's runtime crashes on some modules. It is then left out."""

    def attempt(only: str) -> Row:
        chosen = argparse.Namespace(**{**vars(args), "only": only})
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            return child.submit(measure, folder, threads, chosen).result()

    try:
        return attempt(args.only)
    except BrokenProcessPool:
        return attempt(",".join(x for x in args.only.split(",") if x not in engines.IREE_FLAGS))


def table(rows: list[Row]) -> str:
    columns = [column for column in COLUMNS if any(column in row.seconds for row in rows)]
    lines = [["case", *columns, "speedup", "compile, s"], ["---", *["--:"] * (len(columns) + 2)]]
    for row in rows:
        ends = f"**{row.speedup:.2f}**", f"{row.compile_seconds:.1f}"
        lines.append([row.case, *map(row.cell, columns), *ends])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def summary(rows: list[Row]) -> str:
    rows = [row for row in rows if len(row.seconds) > 1]
    if not rows:
        return "No peer ran."
    worst = min(rows, key=lambda row: row.speedup)
    mean = common.geometric_mean([row.speedup for row in rows])
    return (
        f"The geometric mean is {mean:.2f}, and the worst is {worst.case} at {worst.speedup:.2f}."
    )


def draw(rows: list[Row], path: Path) -> None:
    from matplotlib import pyplot, rc_context

    rows = sorted(rows, key=lambda row: row.speedup)
    with rc_context({"svg.fonttype": "none"}):
        figure, axes = pyplot.subplots(figsize=(7, 0.28 * len(rows) + 0.9), layout="constrained")
        colors = ["#2a6f97" if row.speedup >= 1 else "#bc4749" for row in rows]
        bars = axes.barh([row.case for row in rows], [row.speedup for row in rows], color=colors)
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xlabel("time of the fastest peer / time of ircomp")
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--threads", default="1", help="a table for each of these counts")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default=",".join(engines.ENGINES))
    parser.add_argument("--precision", choices=("f32", "bf16", "int8"), default="f32")
    parser.add_argument("--target", default="host", help="for ircomp alone")
    parser.add_argument("--fresh", action="store_true", help="compile IREE's modules again")
    parser.add_argument("--chart", type=Path, help="draw the first table's ratios into this file")
    args = parser.parse_args()
    print(f"{common.hardware()}; times in ms", flush=True)
    for position, threads in enumerate(map(int, args.threads.split(","))):
        rows = [measure_apart(folder, threads, args) for folder in args.cases]
        print(f"\nThreads: {threads}", table(rows), summary(rows), sep="\n\n", flush=True)
        if args.chart and not position:
            draw(rows, args.chart)


if __name__ == "__main__":
    main()
