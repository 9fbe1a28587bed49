"""Fuzzing for people who write passes. It needs Hypothesis: ``pip install ircomp[fuzz]``."""

from ircomp.testing.case import Call, Case
from ircomp.testing.passes import check_pass, fuzz_pass
from ircomp.testing.strategies import programs

__all__ = ["Call", "Case", "check_pass", "fuzz_pass", "programs"]
