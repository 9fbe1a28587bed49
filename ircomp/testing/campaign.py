"""A seeded search for programs that the compiler gets wrong.

It makes the choices itself, since more than half of what Hypothesis tries is a near repeat and
each trial costs a compilation.
"""

from __future__ import annotations

import random
from dataclasses import dataclass, replace

from ircomp.backend.library import jit
from ircomp.frontends.mlir import parse
from ircomp.pipeline import generate
from ircomp.targets import Options, Target, host_target
from ircomp.testing import shrinking
from ircomp.testing.case import Case
from ircomp.testing.chains import random_case
from ircomp.testing.checks import check_compiler, isolated
from ircomp.testing.targets import random_target


@dataclass(frozen=True, slots=True)
class Trial:
    case: Case
    target: Target
    threads: int
    foreign: Target | None

    def fault(self) -> str:
        """What goes wrong, or the empty string."""
        return isolated(lambda: check_compiler(self.case, self.target, self.threads, self.foreign))


def random_trial(seed: int) -> Trial:
    choose = random.Random(seed).randrange
    target, foreign, threads = random_target(choose), random_target(choose, False), 1 + choose(4)
    return Trial(random_case(choose), target, threads, foreign if threads == 3 else None)


def warm_up() -> None:
    """Compile the runtime here, rather than in each child process."""
    jit(generate(parse("func.func @main() { return }"), Options(host_target()))[0], 1)


def shrunk(trial: Trial, fault: str, seconds: float) -> tuple[Trial, str]:
    case, fault = shrinking.shrunk(
        trial.case, fault, lambda part: replace(trial, case=part).fault(), seconds
    )
    return replace(trial, case=case), fault
