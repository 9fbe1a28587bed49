"""Checking a pass of one's own."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import hypothesis
from hypothesis.control import current_build_context

from ircomp import pipeline
from ircomp.ir import Module
from ircomp.ops.rewrite import Rewriter
from ircomp.passes.own import returned_module
from ircomp.targets import Options, host_target
from ircomp.testing.case import Case
from ircomp.testing.reference import Reference
from ircomp.testing.shrinking import shrunk
from ircomp.testing.strategies import programs

Pass = Callable[[Module], Module]
_SHRINKING_SECONDS = 10


class _Outcome(NamedTuple):
    given: str
    returned: str
    has_changed: bool
    fault: str


def _try(run: Pass, case: Case, after: str | None) -> _Outcome:
    earlier = pipeline.passes_until(after) if after else []
    module = pipeline.run_passes(case.module, earlier, Options(host_target()))
    reference, given = Reference(case), str(module)
    # Any rewriter drops dead ops, which is not what a pass is tested for.
    unchanged = given, str(Rewriter().module(module))
    result = returned_module(run(module))
    try:
        reference.check(result, "after the pass")
        fault = ""
    except AssertionError as error:
        fault = str(error)
    returned = str(result)
    return _Outcome(given, returned, returned not in unchanged, fault)


def check_pass(run: Pass, case: Case, after: str | None = None) -> bool:
    """Check that what ``run`` returns verifies, parses back and means the same, and tell whether
    it differs from what ``run`` was given.

    With ``after``, it is given the module as that pass of the default pipeline leaves it.
    """
    __tracebackhide__ = True
    outcome = _try(run, case, after)
    if not outcome.fault:
        return outcome.has_changed

    def find(part: Case) -> str:
        with suppress(Exception):  # That would be another fault.
            return _try(run, part, after).fault
        return ""

    # Hypothesis shows only the last of the many failures that it meets while it shrinks.
    if not hypothesis.currently_in_test_context() or current_build_context().is_final:
        case, _ = shrunk(case, outcome.fault, find, _SHRINKING_SECONDS)
        outcome = _try(run, case, after)
    raise AssertionError(
        f"{outcome.fault}\n\nThe pass was given:\n{outcome.given}\n"
        f"It returned:\n{outcome.returned}\nThe arguments:\n{case.calls_text()}"
    )


def fuzz_pass(
    run: Pass,
    containing: str | Iterable[str] | None = None,
    after: str | None = None,
    examples: int = 100,
    seed: int | None = None,
) -> None:
    """Check ``run`` on random programs. It fails too if ``run`` changed none of them."""
    __tracebackhide__ = True
    changes = []

    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        report_multiple_bugs=False,
        phases=[phase for phase in hypothesis.Phase if phase is not hypothesis.Phase.explain],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs(containing))
    def test(case: Case) -> None:
        __tracebackhide__ = True
        changes.append(check_pass(run, case, after))

    (test if seed is None else hypothesis.seed(seed)(test))()
    if not any(changes):
        raise AssertionError(
            f"the pass changed none of {len(changes)} programs, so it was not tested: "
            "name the ops that it rewrites in `containing`"
        )
