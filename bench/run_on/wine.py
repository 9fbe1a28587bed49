"""Compile cases to DLLs, and call them on two threads from a MinGW program under Wine."""

from pathlib import Path

from wine import call_through_dll

from cases import arrays, compare, function_of, source_of
from ircomp.pipeline import generate, options_of
from ircomp.sources import prepare
from run_on import cases_parser, check_all


def check(case: Path, targets: list[str]) -> None:
    generated, _ = generate(prepare(source_of(case)), options_of(targets, "f32"))
    call = function_of(case), arrays(case, "input")
    for results in call_through_dll(generated, [call, call]):  # The second reuses the buffers.
        compare(case, results)


def main() -> int:
    parser = cases_parser(__doc__)
    parser.add_argument("--target", action="append", help="may be repeated")
    args = parser.parse_args()
    return check_all(args.paths, lambda case: check(case, args.target or ["host"]), "through a DLL")
