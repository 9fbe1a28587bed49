"""Measure or check ircomp. Each command takes --help, and bench/README.md has examples."""

import ast
import importlib
import os
import sys
from pathlib import Path

BENCH = Path(__file__).resolve().parent
#: Each command is the function ``main`` of that module.
COMMANDS = {
    "cases": "cases.write",
    "race cases": "race.cases",
    "race ops": "race.ops",
    "race matmul": "race.matmul",
    "race torch": "race.torch",
    "race decode": "race.decode",
    "race transformers": "race.transformers",
    "race compile": "race.compile",
    "study costs": "study.costs",
    "study many-cores": "study.many_cores",
    "study arm-kernels": "study.arm_kernels",
    "study workers": "study.workers",
    "run-on qemu": "run_on.qemu",
    "run-on bochs": "run_on.bochs",
    "run-on wine": "run_on.wine",
    "run-on web": "run_on.web",
    "check fuzz": "check.fuzz",
    "check opinfo": "check.opinfo",
    "check memory": "check.memory",
    "wrong-passes": "wrong_passes",
    "planted-faults": "planted_faults",
}


def summary(module: str) -> str:
    """The first line of its docstring. Importing it would need its packages."""
    file = BENCH.joinpath(*module.split(".")).with_suffix(".py")
    return ast.get_docstring(ast.parse(file.read_text())).splitlines()[0]


def prepare_process() -> None:
    """This has to come before NumPy is imported."""
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # Either would handicap OpenBLAS.
        os.environ.pop(name, None)
    # OpenBLAS's workers would spin for 0.1 s after each call, on the cores that ircomp is timed on.
    os.environ["OPENBLAS_THREAD_TIMEOUT"] = "20"  # As a power of two, in cycles.
    sys.path.append(str(BENCH.parent / "tests" / "helpers"))


def main() -> int | None:
    for command, module in COMMANDS.items():
        end = 1 + len(command.split())
        if sys.argv[1:end] == command.split():
            sys.argv[:end] = [f"python bench {command}"]
            prepare_process()
            return importlib.import_module(module).main()
    asks_for_help = sys.argv[1:] in ([], ["-h"], ["--help"])
    listing = (f"  {command:18} {summary(module)}" for command, module in COMMANDS.items())
    usage = f"usage: python bench COMMAND ...\n\n{__doc__}\n"
    print(usage, *listing, sep="\n", file=sys.stdout if asks_for_help else sys.stderr)
    return 0 if asks_for_help else 2


if __name__ == "__main__":
    sys.exit(main())
