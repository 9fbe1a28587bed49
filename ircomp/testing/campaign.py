"""A seeded search for programs that the compiler gets wrong.

It makes the choices itself, since more than half of what Hypothesis tries is a near repeat and
each trial costs a compilation.
"""

from __future__ import annotations

import random
from dataclasses import dataclass, replace

from ircomp.targets import Target
from ircomp.testing import shrinking
from ircomp.testing.case import Case
from ircomp.testing.chains import random_case
from ircomp.testing.checks import check_compiler, isolated
from ircomp.testing.targets import random_target

_PRECISIONS = (*["f32"] * 12, "bf16", "int8", "int8", "int4")


@dataclass(frozen=True, slots=True)
class Trial:
    case: Case
    target: Target
    threads: int
    foreign: Target | None
    precision: str = "f32"

    def fault(self) -> str:
        """What goes wrong, or the empty string."""
        settings = self.target, self.threads, self.foreign, self.precision
        return isolated(lambda: check_compiler(self.case, *settings))


def random_trial(seed: int) -> Trial:
    choose = random.Random(seed).randrange
    target, foreign, threads = random_target(choose), random_target(choose, False), 1 + choose(4)
    precision = _PRECISIONS[choose(len(_PRECISIONS))]
    case = random_case(choose, has_weights=precision != "f32")
    return Trial(case, target, threads, foreign if threads == 3 else None, precision)


def shrunk(trial: Trial, fault: str, seconds: float) -> tuple[Trial, str]:
    case, fault = shrinking.shrunk(
        trial.case, fault, lambda part: replace(trial, case=part).fault(), seconds
    )
    return replace(trial, case=case), fault
