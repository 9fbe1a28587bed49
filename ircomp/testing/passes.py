"""Checking a pass of one's own."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import hypothesis
from hypothesis.control import current_build_context

from ircomp import pipeline
from ircomp.analysis.patterns import Pattern
from ircomp.errors import Error
from ircomp.ir import Module
from ircomp.ops.rewrite import Rewriter
from ircomp.passes.own import name_of, returned_module
from ircomp.targets import Options, host_target
from ircomp.targets.options import OwnPass
from ircomp.testing import wanted
from ircomp.testing.case import Case
from ircomp.testing.checks import check_rest, isolated, warm_up
from ircomp.testing.reference import Reference
from ircomp.testing.shrinking import shrunk
from ircomp.testing.strategies import Subject, seeded_case

Pass = Callable[[Module], Module]
_SHRINKING_SECONDS = 10
_EXPLORING_SHARE = 0.35
_SAME_THEME_SHARE = 0.8


class Outcome(NamedTuple):
    case: Case
    given: str
    returned: str
    has_changed: bool
    fault: str


def _is_late(after: str | None) -> bool:
    """From here on the IR holds decisions, which mean nothing until later steps act on them."""
    return pipeline.find_pass("form-dispatches") in (pipeline.passes_until(after) if after else [])


def _fault(case: Case, given: Module, result: Module, after: str | None) -> str:
    reference = Reference(case)
    try:
        verified = pipeline.as_pass(OwnPass(after or "", "under test", lambda _: result))
        verified.run(given, Options(host_target()))
        reference.check(result, "after the pass")
    except Error as error:
        return f"after the pass, the IR is wrong: {error.message.partition('bad IR: ')[2] or error}"
    except AssertionError as error:
        return str(error)
    if not after or not _is_late(after):
        return ""
    warm_up()
    rest = pipeline.PASSES[len(pipeline.passes_until(after)) :]
    report = isolated(lambda: check_rest(reference, result, rest))
    last = report.strip().rpartition("AssertionError: ")[2]
    return last and f"the pass is wrong in what it leads to: {last}"


def try_pass(run: Pass, case: Case, after: str | None) -> Outcome:
    earlier = pipeline.passes_until(after) if after else []
    module = pipeline.run_passes(case.module, earlier, Options(host_target()))
    # Any rewriter drops dead ops, which is not what a pass is tested for.
    unchanged = str(module), str(Rewriter().module(module))
    try:
        result = returned_module(run(module))
    except Exception as error:
        error.add_note(f"\nThe pass was given:\n{unchanged[0]}")
        raise
    try:
        returned = str(result)
    except Exception as error:  # Verifying it tells why.
        returned = f"(what cannot be printed: {error!r})"
    has_changed = returned not in unchanged
    fault = _fault(case, module, result, after) if has_changed else ""
    return Outcome(case, unchanged[0], returned, has_changed, fault)


def check_pass(run: Pass, case: Case, after: str | None = None) -> bool:
    """Check that what ``run`` returns verifies, parses back and means the same, and tell whether
    it differs from what ``run`` was given.

    With ``after``, it is given the module as that pass of the default pipeline leaves it. From
    ``form-dispatches`` on, what it returns is also compiled and run.
    """
    __tracebackhide__ = True
    outcome = try_pass(run, case, after)
    if outcome.fault:
        raise _report(run, outcome, after)
    return outcome.has_changed


def _report(run: Pass, outcome: Outcome, after: str | None) -> AssertionError:
    def find(part: Case) -> str:
        with suppress(Exception):  # That would be another fault.
            return try_pass(run, part, after).fault
        return ""

    # Hypothesis shows only the last of the many failures that it meets while it shrinks.
    if not hypothesis.currently_in_test_context() or current_build_context().is_final:
        case, _ = shrunk(outcome.case, outcome.fault, find, _SHRINKING_SECONDS)
        outcome = try_pass(run, case, after)
    return AssertionError(
        f"{outcome.fault}\n\nThe pass was given:\n{outcome.given}\n"
        f"It returned:\n{outcome.returned}\nThe arguments:\n{outcome.case.calls_text()}"
    )


class _Search:
    """A program that the pass leaves alone tests nothing, so a likelier one takes its place."""

    def __init__(self, run: Pass, after: str | None, seed: int, explores: bool) -> None:
        self.run, self.after = run, after
        self.source = random.Random(seed)
        #: The subject and the seed of each program that the pass has changed.
        self.changed: list[tuple[Subject, int]] = []
        themes = self.source.sample(wanted.THEMES, len(wanted.THEMES))
        self.themes = itertools.cycle(map(Subject, themes)) if explores else None

    def _new(self, subject: Subject) -> Outcome:
        seed = self.source.getrandbits(32)
        outcome = try_pass(self.run, seeded_case(subject, seed), self.after)
        if outcome.has_changed:
            self.changed.append((subject, seed))
        return outcome

    def _likelier(self) -> Outcome | None:
        if self.themes and (not self.changed or self.source.random() < _EXPLORING_SHARE):
            return self._new(next(self.themes))
        if not self.changed:
            return None
        subject, seed = self.source.choice(self.changed)
        if self.themes and subject.names and self.source.random() < _SAME_THEME_SHARE:
            return self._new(subject)
        variation = 1 + self.source.getrandbits(32)
        return try_pass(self.run, seeded_case(subject, seed, variation), self.after)

    def example(self, subject: Subject) -> Outcome:
        outcome = self._new(subject)
        return outcome if outcome.has_changed else self._likelier() or outcome


def outcomes(run: Pass, subject: Subject, after: str | None, seed: int) -> Iterator[Outcome]:
    """Of endless random programs. Without a subject, every other program of a late pass has
    several dispatches."""
    is_open = not subject.names and not subject.pattern
    subjects = [subject]
    if is_open and _is_late(after):
        subjects.insert(0, Subject(["flow.dispatch.region"]))
    search = _Search(run, after, seed, explores=is_open)
    return (search.example(each) for each in itertools.cycle(subjects))


def fuzz_pass(
    run: Pass,
    containing: str | Iterable[str] | None = None,
    after: str | None = None,
    examples: int = 100,
    seed: int | None = None,
    around: Pattern | Callable[..., Pattern] | None = None,
) -> int:
    """Check ``run`` on random programs. It prints and returns how many of them ``run`` changed,
    and fails if that is none. ``around`` is by default the pattern of a rule."""
    __tracebackhide__ = True
    seed = random.randrange(10**9) if seed is None else seed
    subject = Subject.of(containing, around or getattr(run, "pattern", None))
    found, changed = outcomes(run, subject, after, seed), 0
    for number in range(1, examples + 1):
        try:
            if (outcome := next(found)).fault:
                raise _report(run, outcome, after)
        except Exception as error:
            error.add_note(f"That was program {number} of seed={seed}.")
            raise
        changed += outcome.has_changed
    if not changed:
        raise AssertionError(
            f"the pass changed none of {examples} programs, so it was not tested: "
            "name the ops that it rewrites in `containing`, or give its pattern as `around`"
        )
    print(f"{name_of(run)} changed {changed} of {examples} programs")
    return changed
