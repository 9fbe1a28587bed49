"""Compile cases for any target, call them from C, and compare with their expected values.

Code that this CPU cannot run goes to qemu. AVX-512 and VNNI, which qemu lacks, are built as they
are and then run in a form rewritten for AVX2. bochs_cases.py runs their real machine code.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import ircomp
from ircomp.backend.library import write_library
from ircomp.ir import Module
from ircomp.pipeline import generate
from ircomp.frontends.mlir.parameters import bind_parameters
from ircomp.targets import Target, parse_target
from ircomp.targets import Options

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "helpers"))
from other_cpus import Unavailable, call_from_c, run_somewhere


def arrays(case: Path, stem: str) -> list[np.ndarray]:
    return [np.load(case / f"{stem}_{n}.npy") for n in range(len([*case.glob(f"{stem}_*.npy")]))]


def read_case(case: Path) -> tuple[Module, list[tuple[str, list[np.ndarray]]]]:
    """The program, and the call to make."""
    archives = [*case.glob("*.irpa"), *case.glob("*.safetensors")]
    function = json.loads((case / "case.json").read_text())["function"]
    module = bind_parameters(ircomp.read(case / "model.mlir"), archives)
    return module, [(function, arrays(case, "input"))]


def compare(case: Path, results: list[np.ndarray]) -> None:
    settings = json.loads((case / "case.json").read_text())
    for got, expected in zip(results, arrays(case, "expected"), strict=True):
        assert got.shape == expected.shape, f"the shape is {got.shape}, not {expected.shape}"
        if expected.dtype.kind in "fc":
            np.testing.assert_allclose(got, expected, settings["rtol"], settings["atol"])
        else:
            np.testing.assert_array_equal(got.view(expected.dtype), expected)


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="cases, or folders of cases")
    parser.add_argument("--target", action="append", required=True, help="may be repeated")
    parser.add_argument("--cpu", help="a CPU of qemu's to run on")
    args = parser.parse_args()
    cases = [found.parent for path in args.paths for found in sorted(path.rglob("case.json"))]
    targets, passed = [parse_target(name) for name in args.target], 0
    for case in cases:
        try:
            check(case, targets, args.cpu)
            passed += 1
        except (AssertionError, RuntimeError, ircomp.Error) as error:
            print(f"FAIL {case.name}: {' '.join(str(error).split())[:300]}", flush=True)
        except Unavailable as error:
            return parser.exit(2, f"{error}\n")
    print(f"{' '.join(args.target)}: {passed}/{len(cases)}")
    return 0 if cases and passed == len(cases) else 1


if __name__ == "__main__":
    sys.exit(main())
