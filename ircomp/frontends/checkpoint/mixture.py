"""A mixture of experts, in which an expert multiplies only the tokens that chose it."""

from __future__ import annotations

from collections.abc import Callable

from ircomp import lib
from ircomp.frontends.checkpoint.architecture import Experts
from ircomp.ir import I32, INDEX, Size
from ircomp.lib import Tensor, Term

#: From the number of an expert and some rows to what it makes of them.
Expert = Callable[[Size, Tensor], Tensor]


def _choices(scores: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """For each token, the weights of its experts and their numbers."""
    weights, chosen = lib.largest(lib.softmax(scores, -1), -1, experts.chosen)
    return weights / lib.sum_of(weights, [-1]) if experts.normalizes else weights, chosen


def mix(x: Tensor, scores: Tensor, experts: Experts, expert: Expert) -> Tensor:
    """``x`` and the router's ``scores`` have a row for each token.

    The choices are put in the order of their experts, so that each expert has one run of rows.
    """
    b = x.b
    tokens, width = x.shape
    total = experts.total
    weights, chosen = _choices(scores, experts)
    count = tokens * experts.chosen
    flat = chosen.reshape([count])
    matches = lib.generate(b, [total, count], lambda e, i: flat.at(i).cast(INDEX).equals(e))
    counts = lib.sum_of(matches.to(I32), [1], keep=False)
    starts = lib.cumulative(counts, 0, Term.__add__, 0)
    used = lib.flat_nonzero(counts)

    def place_one(i: Term, free: Tensor, places: Tensor, owners: Tensor) -> list[Tensor]:
        place = free.at(flat.at(i))
        token = (i / experts.chosen).cast(I32)
        return [
            free.with_element([flat.at(i)], place + 1),
            places.with_element([i], place),
            owners.with_element([place], token),
        ]

    unset = [starts.zeros([count]) for _ in range(2)]
    _, places, owners = lib.repeat(count, [starts, *unset], place_one)

    def run_one(i: Term, results: Tensor) -> list[Tensor]:
        number = used.at(i)
        start, length = (
            lib.as_extent(b, lib.size_of(each.at(number))) for each in (starts, counts)
        )
        rows = lib.gather(x, [owners.slice(0, start, length)], [length])
        return [results.with_window([start, 0], expert(lib.size_of(number), rows))]

    (results,) = lib.repeat(used.shape[0], [x.zeros([count, width])], run_one)
    own = lib.gather(results, [places.reshape(chosen.shape)], chosen.shape)
    return lib.sum_of(own * weights.unsqueeze(-1), [1], keep=False)
