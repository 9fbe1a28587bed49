"""Compile cases to DLLs, call them on two threads from a MinGW program under Wine, and compare with
their expected values.

    python bench/wine_cases.py CASES...
"""

import argparse
import sys
from pathlib import Path

import common
from qemu_cases import compare

import ircomp
from ircomp.pipeline import generate, options_of
from ircomp.sources import prepare

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "helpers"))
from other_cpus import Unavailable
from wine import call_through_dll


def check(case: Path, targets: list[str]) -> None:
    settings, inputs, _ = common.load_case(case)
    generated, _ = generate(prepare(common.source_of(case)), options_of(targets, "f32"))
    call = settings.get("function", "main"), inputs
    for results in call_through_dll(generated, [call, call]):  # The second reuses the buffers.
        compare(case, results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="cases, or folders of cases")
    parser.add_argument("--target", action="append", help="may be repeated")
    args = parser.parse_args()
    cases = [found.parent for path in args.paths for found in sorted(path.rglob("case.json"))]
    passed = 0
    for case in cases:
        try:
            check(case, args.target or ["host"])
            passed += 1
        except (AssertionError, RuntimeError, ircomp.Error) as error:
            print(f"FAIL {case.name}: {' '.join(str(error).split())[:300]}", flush=True)
        except Unavailable as error:
            return parser.exit(2, f"{error}\n")
    print(f"through a DLL: {passed}/{len(cases)}")
    return 0 if cases and passed == len(cases) else 1


if __name__ == "__main__":
    sys.exit(main())
