"""Compile cases for any target, call them from C, and compare with their expected values.

Code that this CPU cannot run goes to qemu. AVX-512 and VNNI, which qemu lacks, are built as they
are and then run in a form rewritten for AVX2. `run-on bochs` runs their real machine code.
"""

import tempfile
from pathlib import Path

import numpy as np
from other_cpus import call_from_c, run_somewhere

import ircomp
from cases import arrays, compare, function_of
from ircomp.backend.library import write_library
from ircomp.frontends.mlir.parameters import bind_parameters
from ircomp.ir import Module
from ircomp.pipeline import generate
from ircomp.targets import Options, Target, parse_target
from run_on import cases_parser, check_all


def read_case(case: Path) -> tuple[Module, list[tuple[str, list[np.ndarray]]]]:
    """The program, and the call to make."""
    archives = [*case.glob("*.irpa"), *case.glob("*.safetensors")]
    module = bind_parameters(ircomp.read(case / "model.mlir"), archives)
    return module, [(function_of(case), arrays(case, "input"))]


def check(case: Path, targets: list[Target], cpu: str | None) -> None:
    module, calls = read_case(case)
    generated, _ = generate(module, Options(targets[0], tuple(targets[1:]), poison_padding=True))
    if any("avx512f" in t.features or "avxvnni" in t.features for t in targets):
        with tempfile.TemporaryDirectory() as folder:
            write_library(generated, Path(folder, "out.o"))
    one = len(targets) == 1 and not cpu
    (results,) = run_somewhere(generated, calls) if one else call_from_c(generated, calls, cpu)
    compare(case, results)


def main() -> int:
    parser = cases_parser(__doc__)
    parser.add_argument("--target", action="append", required=True, help="may be repeated")
    parser.add_argument("--cpu", help="a CPU of qemu's to run on")
    args = parser.parse_args()
    targets = [parse_target(name) for name in args.target]
    return check_all(args.paths, lambda case: check(case, targets, args.cpu), " ".join(args.target))
