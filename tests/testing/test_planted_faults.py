"""The faults that bench/planted_faults.py plants still have a place in the package."""

import runpy

from commands import ROOT


def test_each_fault_replaces_text_of_exactly_one_file():
    sources = [file.read_text() for file in (ROOT / "ircomp").rglob("*.py")]
    for name, right, _ in runpy.run_path(str(ROOT / "bench" / "planted_faults.py"))["FAULTS"]:
        assert sum(right in source for source in sources) == 1, name
