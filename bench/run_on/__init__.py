"""Running cases on other CPUs and systems, with the tests' helpers for those."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from other_cpus import Unavailable

import ircomp
from cases import find_cases
from common import parser_of


def cases_parser(description: str, count: str = "+") -> argparse.ArgumentParser:
    parser = parser_of(description)
    parser.add_argument("paths", nargs=count, type=Path, help="cases, or folders of cases")
    return parser


def check_all(paths: list[Path], check: Callable[[Path], None], where: str) -> int:
    """Print each case that fails, and the count. The status is 2 if a tool is missing."""
    cases, passed = find_cases(paths), 0
    for case in cases:
        try:
            check(case)
            passed += 1
        except (AssertionError, RuntimeError, ircomp.Error) as error:
            print(f"FAIL {case.name}: {' '.join(str(error).split())[:500]}", flush=True)
        except Unavailable as error:
            print(error, file=sys.stderr)
            return 2
    print(f"{where}: {passed}/{len(cases)}")
    return 0 if cases and passed == len(cases) else 1
