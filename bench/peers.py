"""Time ircomp beside IREE, ONNX Runtime, PyTorch and OpenBLAS, interleaved in one run.

    python bench/peers.py CASE... [--threads 1,2] [--only NAME,...] [--target T] [--write]

Prints each case's times, the ratio to the fastest peer that is right, and the share of the core's
measured FMA peak. `--write` also runs the sweep, and puts the table and the chart into
docs/performance.md. Cases come from kernel_cases.py --size bench and from export_models.py.
"""

import argparse
import multiprocessing
import re
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import common

import engines
import numpy as np
import sweep

import ircomp
from ircomp.analysis.bodies import is_matrix_product
from ircomp.backend.peak import measure_peak
from ircomp.ir import index
from ircomp.ops.structured import loop_extents
from ircomp.passes.normalize import normalize
from ircomp.targets import parse_target

DOCS = Path(__file__).parents[1] / "docs"
COLUMNS = ("ircomp", "IREE", "ONNX Runtime", "PyTorch", "OpenBLAS")


def column_of(engine: str, case: str) -> str:
    library = "ONNX Runtime" if case.startswith("i4_") else "PyTorch"
    names = {"ircomp": "ircomp", "ort": "ONNX Runtime", "library": library, "numpy": "OpenBLAS"}
    return names.get(engine, "IREE")


@dataclass
class Row:
    case: str
    threads: int
    flops: int
    #: By column: the best time, and how long that engine took to compile.
    seconds: dict[str, float] = field(default_factory=dict)
    compile_seconds: dict[str, float] = field(default_factory=dict)

    @property
    def speedup(self) -> float:
        peers = [seconds for name, seconds in self.seconds.items() if name != "ircomp"]
        return min(peers, default=float("nan")) / self.seconds["ircomp"]

    def cells(self, peak: float) -> list[str]:
        times = [
            f"{float(f'{1e3 * self.seconds[c]:.3g}'):g}" if c in self.seconds else ""
            for c in COLUMNS
        ]
        share = self.flops / self.seconds["ircomp"] / 1e9 / (peak * self.threads)
        built = (self.compile_seconds.get(name) for name in COLUMNS[:2])
        compiling = " / ".join(f"{seconds:.1f}" for seconds in built if seconds)
        return [
            self.case,
            str(self.threads),
            *times,
            f"**{self.speedup:.2f}**",
            f"{share:.0%}",
            compiling,
        ]


def contraction_flops(folder: Path, inputs: list[np.ndarray]) -> int:
    (function,) = normalize(ircomp.read(folder / "model.mlir")).functions
    sizes = {
        leaf: extent
        for arg, array in zip(function.body.args, inputs)
        for size, extent in zip(arg.shape, array.shape)
        for leaf in index.leaves(size)
    }
    products = filter(is_matrix_product, function.body.walk())
    return sum(2 * index.substitute(index.product(loop_extents(op)), sizes) for op in products)


def measure(folder: Path, threads: int, args: argparse.Namespace) -> Row:
    settings, inputs, expected = common.load_case(folder)
    calls, built_in = {}, {}
    for engine in dict.fromkeys(["ircomp", *args.only.split(",")]):
        job = engines.Job(
            engine, folder, settings["function"], inputs, threads, args.target, args.fresh
        )
        try:
            built = engines.ENGINES[engine](job)
            got = built and built[0]()
        except Exception:
            if engine == "ircomp":
                raise
            continue  # A peer that cannot compile the case has no time.
        if built is None:
            continue
        got = got[0] if isinstance(got, list | tuple) else got
        if engine == "library" or np.allclose(
            np.asarray(got), expected, settings["rtol"], settings["atol"]
        ):
            calls[engine], built_in[engine] = built
        elif engine == "ircomp":
            raise SystemExit(f"{folder.name}: ircomp's result is wrong")
    row = Row(folder.name, threads, contraction_flops(folder, inputs))
    times = common.best_times(calls, args.rounds, seconds=0.1, pause=0.05)
    for engine in sorted(times, key=times.__getitem__, reverse=True):
        row.seconds[column_of(engine, row.case)] = times[engine]
        row.compile_seconds[column_of(engine, row.case)] = built_in[engine]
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


def table_line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def draw(rows: list[Row], path: Path) -> None:
    from matplotlib import pyplot, rc_context

    rows = sorted((row for row in rows if row.threads == 1), key=lambda row: row.speedup)
    with rc_context({"svg.fonttype": "none"}):
        figure, axes = pyplot.subplots(figsize=(7, 0.28 * len(rows) + 0.9), layout="constrained")
        colors = ["#2a6f97" if row.speedup >= 1 else "#bc4749" for row in rows]
        bars = axes.barh([row.case for row in rows], [row.speedup for row in rows], color=colors)
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xlabel("time of the fastest peer / time of ircomp, one thread")
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def write_page(rows: list[Row], table: list[str], peak: float) -> None:
    draw(rows, DOCS / "performance.svg")
    lost = [f"{row.case} on {row.threads} ({row.speedup:.2f})" for row in rows if row.speedup < 1]
    measured = [
        f"Hardware: {common.hardware()}. Measured FMA peak of one core: {peak:.0f} GFLOP/s.",
        "![Speedup over the fastest peer](performance.svg)",
        "\n".join(table),
        f"A peer wins, by case and thread count: {', '.join(lost)}."
        if lost
        else "No peer wins a row.",
        f"**Matmul sweep.** {sweep.summary(sweep.sweep(200, seed=0))}",
    ]
    page = DOCS / "performance.md"
    between = re.compile(r"(?<=<!-- measured -->\n).*(?=<!-- end -->)", re.DOTALL)
    page.write_text(between.sub(lambda _: "\n\n".join(measured) + "\n", page.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--threads", default="1", help="the counts after the first are for models")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default=",".join(engines.ENGINES))
    parser.add_argument("--target", default="host", help="for ircomp alone")
    parser.add_argument("--fresh", action="store_true", help="compile IREE's modules again")
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    peak = measure_peak(parse_target(args.target))
    header = ["case", "threads", *COLUMNS, "speedup", "of peak", "compile, s: ircomp / IREE"]
    table, rows = [table_line(header), table_line(["---"] + ["--:"] * (len(header) - 1))], []
    print(f"{common.hardware()}; FMA peak {peak:.0f} GFLOP/s; times in ms", *table, sep="\n")
    for position, threads in enumerate(map(int, args.threads.split(","))):
        for folder in args.cases:
            if not position or (folder / "model.onnx").exists():
                rows.append(measure_apart(folder, threads, args))
                table.append(table_line(rows[-1].cells(peak)))
                print(table[-1], flush=True)
    if args.write:
        write_page(rows, table, peak)


if __name__ == "__main__":
    main()
