"""Everything besides the program that a compilation depends on."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ircomp.targets.target import Target


@dataclass(frozen=True, slots=True)
class Options:
    #: With its tuning, if there is any.
    target: Target
    #: Each gets a variant of its own in the same library.
    other_targets: tuple[Target, ...] = ()
    #: Add up the time of each dispatch in the context's counters.
    profile: bool = False
    #: For tests: unspecified padding holds poison, as in the interpreter, rather than zeros.
    poison_padding: bool = False
    #: For tests: every buffer of the workspace ends at a page that may not be touched.
    guard_pages: bool = False

    def for_each_target(self) -> list[Options]:
        targets = (self.target, *self.other_targets)
        return [replace(self, target=target, other_targets=()) for target in targets]
