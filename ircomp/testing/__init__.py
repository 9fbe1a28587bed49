"""Fuzzing for people who write passes. It needs Hypothesis: ``pip install ircomp[fuzz]``."""

from ircomp.testing.checks import check_pass
from ircomp.testing.draft import Case
from ircomp.testing.strategies import programs

__all__ = ["Case", "check_pass", "programs"]
