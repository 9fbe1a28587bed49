"""Programs for testing a pass, from a seed or as a Hypothesis strategy.

Hypothesis draws only a seed and a number of choices for each step. If it made every choice itself,
shrinking would take thousands of trials.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from hypothesis import strategies as st

from ircomp.analysis.patterns import Pattern, formula
from ircomp.ops.scalar import SIGNATURES
from ircomp.testing import around as instances
from ircomp.testing import chains, edges, wanted
from ircomp.testing.case import Case
from ircomp.testing.draft import Choose, Draft

_MOST_STEPS = 6
_ALL_RANDOM = 10_000
_VARIED_SHARE = 0.06
_PLAIN_TO_RICH = (0, 1, 2, 4, 8, 16, 32, *[_ALL_RANDOM] * 25)
_SCALARS = [*SIGNATURES, *(name for name in SIGNATURES if name.startswith("arith."))]
#: How many choices are random, and their seed.
Recipe = tuple[int, int]
_recipes = st.tuples(st.sampled_from(_PLAIN_TO_RICH), st.integers(0, 2**16 - 1))


class Subject(NamedTuple):
    """What each program holds."""

    names: Sequence[str] = ()
    pattern: Pattern | None = None

    @staticmethod
    def of(
        containing: str | Iterable[str] | None, around: Pattern | Callable[..., Pattern] | None
    ) -> Subject:
        names = [containing] if isinstance(containing, str) else list(containing or ())
        pattern = around if around is None or isinstance(around, Pattern) else formula(around)
        return Subject(wanted.checked(names), pattern)


def _chooser(recipe: Recipe, place: object, variation: int) -> Choose:
    """Once its random choices are used up, it makes the plainest. A ``variation`` other than zero
    changes a few, and always the first, which seeds the step's data."""
    count_of_random, seed = recipe
    source = random.Random(f"{seed} {place}")
    other = random.Random(f"{seed} {place} {variation}")
    made = itertools.count()

    def choose(count: int) -> int:
        position, share = next(made), source.random()
        if variation and (position == 0 or other.random() < _VARIED_SHARE):
            share = other.random()
        return int(share * count) if position < count_of_random else 0

    return choose


def _case(
    subject: Subject,
    one: Callable[[], Recipe],
    some: Callable[[int, int], list[Recipe]],
    variation: int = 0,
) -> Case:
    """``some`` gives a number of recipes between two limits."""
    names, pattern = subject
    d = Draft(_chooser(one(), "start", variation))
    structural = [name for name in names if name not in SIGNATURES]
    if structural or pattern or not names:
        d.prefer_equal_extents(55 if structural or pattern else 25)
    if not names and not pattern:
        d.prefer_empty_tensors(15)
    is_tight = bool(structural) and d.chance(70)
    chain = chains.Chain(d)

    def repeat(least: int, most: int, place: str, step: Callable[[], object]) -> None:
        for recipe in some(least, most):
            d.choose_with(_chooser(recipe, place, variation))
            step()

    if names or pattern:
        others = 1 if is_tight or pattern else _MOST_STEPS // 3
        repeat(0, others, "step", chain.extend)
        if pattern:
            repeat(1, 3, "pattern", lambda: instances.include(chain, pattern.form))
        if is_tight:
            repeat(1, 2, "run", lambda: wanted.include_together(chain, structural))
        for name in (name for name in names if not is_tight or name not in structural):
            repeat(1, wanted.most(name), name, lambda: wanted.include(chain, name, names))  # noqa: B023
        repeat(0, others, "step", chain.extend)
    else:
        repeat(0, _MOST_STEPS, "step", chain.extend)
        repeat(0, _MOST_STEPS, "scalar", lambda: edges.on_edges(d, d.pick(_SCALARS)))
    d.choose_with(_chooser(one(), "end", variation))
    return chain.finish()


def seeded_case(subject: Subject, seed: int, variation: int = 0) -> Case:
    """The variations of one seed are nearly the same program, with other data."""
    source = random.Random(seed)

    def one() -> Recipe:
        return _ALL_RANDOM, source.getrandbits(32)

    def some(least: int, most: int) -> list[Recipe]:
        return [one() for _ in range(source.randint(least, most))]

    return _case(subject, one, some, variation)


def programs(
    containing: str | Iterable[str] | None = None,
    around: Pattern | Callable[..., Pattern] | None = None,
) -> st.SearchStrategy[Case]:
    """Well-typed programs, each with arguments on which it runs without an error.

    Each of the ops that ``containing`` names is in every program, and a result depends on it. So
    it does on an instance of the pattern ``around``, or on a near miss.
    """
    subject = Subject.of(containing, around)

    @st.composite
    def case(draw: st.DrawFn) -> Case:
        def some(least: int, most: int) -> list[Recipe]:
            return draw(st.lists(_recipes, min_size=least, max_size=most))

        return _case(subject, lambda: draw(_recipes), some)

    return case()
