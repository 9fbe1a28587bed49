"""The Hypothesis strategy of programs.

Hypothesis draws only a seed and a number of choices for each step. If it made every choice itself,
shrinking would take thousands of trials.
"""

from __future__ import annotations

import random
from collections.abc import Iterable

from hypothesis import strategies as st

from ircomp.ops.scalar import SIGNATURES
from ircomp.testing import chains, edges, wanted
from ircomp.testing.case import Case
from ircomp.testing.draft import Choose, Draft

_MOST_STEPS = 6
_PLAIN_TO_RICH = (0, 1, 2, 4, 8, 16, 32, *[10_000] * 25)
#: How many choices are random, and their seed.
_recipes = st.tuples(st.sampled_from(_PLAIN_TO_RICH), st.integers(0, 2**16 - 1))


def _chooser(recipe: tuple[int, int], place: object) -> Choose:
    """Once its random choices are used up, it makes the plainest."""
    left, source = recipe[0], random.Random(f"{recipe[1]} {place}")

    def choose(count: int) -> int:
        nonlocal left
        left -= 1
        return source.randrange(count) if left >= 0 else 0

    return choose


def programs(containing: str | Iterable[str] | None = None) -> st.SearchStrategy[Case]:
    """Well-typed programs, each with arguments on which it runs without an error.

    Each of the ops that ``containing`` names is in every program, and a result depends on it.
    """
    names = wanted.checked([containing] if isinstance(containing, str) else list(containing or ()))
    scalars = st.sampled_from([*SIGNATURES, *(x for x in SIGNATURES if x.startswith("arith."))])

    @st.composite
    def case(draw: st.DrawFn) -> Case:
        d = Draft(_chooser(draw(_recipes), "start"))
        chain = chains.Chain(d)

        def extend(least: int, most: int) -> None:
            for recipe in draw(st.lists(_recipes, min_size=least, max_size=most)):
                d.choose_with(_chooser(recipe, "step"))
                chain.extend()

        def include(name: str, recipe: tuple[int, int]) -> None:
            d.choose_with(_chooser(recipe, name))
            wanted.include(chain, name, names)

        if names:
            extend(0, _MOST_STEPS // 3)
            for name in names:
                for recipe in draw(st.lists(_recipes, min_size=1, max_size=wanted.most(name))):
                    include(name, recipe)
            extend(0, _MOST_STEPS // 3)
        else:
            extend(0, _MOST_STEPS)
            for name, recipe in draw(st.lists(st.tuples(scalars, _recipes))):
                d.choose_with(_chooser(recipe, name))
                edges.on_edges(d, name)
        d.choose_with(_chooser(draw(_recipes), "end"))
        return chain.finish()

    return case()
