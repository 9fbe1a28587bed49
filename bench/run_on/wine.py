"""Compile cases to DLLs, and call them on two threads from a MinGW program under Wine."""

import sys
from pathlib import Path

import common
from cases import compare
from run_on import check_all, parser_of

from ircomp.pipeline import generate, options_of
from ircomp.sources import prepare

from wine import call_through_dll


def check(case: Path, targets: list[str]) -> None:
    settings, inputs, _ = common.load_case(case)
    generated, _ = generate(prepare(common.source_of(case)), options_of(targets, "f32"))
    call = settings.get("function", "main"), inputs
    for results in call_through_dll(generated, [call, call]):  # The second reuses the buffers.
        compare(case, results)


def main() -> int:
    parser = parser_of(__doc__)
    parser.add_argument("--target", action="append", help="may be repeated")
    args = parser.parse_args()
    return check_all(args.paths, lambda case: check(case, args.target or ["host"]), "through a DLL")


if __name__ == "__main__":
    sys.exit(main())
