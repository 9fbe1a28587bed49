"""Everything besides the program that a compilation depends on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ircomp.errors import Error
from ircomp.ir import Module
from ircomp.targets.calibration import Calibration
from ircomp.targets.target import Target

PRECISIONS = ("f32", "bf16", "int8", "int4")


class OwnPass(NamedTuple):
    """A user's pass, which runs after the pipeline's pass of the name ``place``."""

    place: str
    name: str
    run: Callable[[Module], Module]
    #: ``FILE.py:FUNCTION``, if it was read from there.
    source: str = ""


@dataclass(frozen=True, slots=True)
class Options:
    #: With its tuning, if there is any.
    target: Target
    #: Each gets a variant of its own in the same library.
    other_targets: tuple[Target, ...] = ()
    #: What contractions may lose. How is decided for the first target, and holds for all.
    precision: str = "f32"
    #: The user's passes, and the names of the pipeline's that are left out.
    after: tuple[OwnPass, ...] = ()
    skip: frozenset[str] = frozenset()
    #: For code in this process: large constants are shared with the other programs that say so.
    shares_weights: bool = False
    #: Add up the time of each dispatch in the context's counters.
    profile: bool = False
    #: For tests: unspecified padding holds poison, as in the interpreter, rather than zeros.
    poison_padding: bool = False
    #: For tests: every buffer of the workspace ends at a page that may not be touched.
    guard_pages: bool = False
    #: What samples have told of the model, for a lower precision.
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise Error(f"unknown precision {self.precision!r}: choose {', '.join(PRECISIONS)}")

    def for_each_target(self) -> list[Options]:
        targets = (self.target, *self.other_targets)
        return [replace(self, target=target, other_targets=()) for target in targets]
