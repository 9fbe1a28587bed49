"""The strategy for a dispatch whose matrix product is one of several stages, as in attention.

A task takes some rows through all the stages, and holds those rows of each in scratch memory. So
the scores never exist whole, and the softmax need not be online. ``plan/fusion.py`` forms such a
dispatch where that is cheaper than storing the scores.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import dropwhile, takewhile

from ircomp.errors import Error
from ircomp.ir import Leaf, Op, Size, index
from ircomp.loops.elements import Elements
from ircomp.loops.masks import SeenKeys, seen_keys
from ircomp.loops.strategies.product import kernel_column
from ircomp.ops.kernel import Attention
from ircomp.ops.structured import generic_of
from ircomp.plan import blocking
from ircomp.plan.schedule import Schedule, Stage
from ircomp.plan.vectors import Axis, flattened, flattened_axes
from ircomp.records import record


@record()
class AttentionPlan:
    """Each step of ``block`` is a task, on some ``rows``, which are at most ``height``."""

    #: The first product, whose kernel holds the ``decided`` part of this plan.
    holder: Op
    decided: Attention
    block: Axis
    rows: Axis
    height: Size
    seen: SeenKeys | None


def _row_loops(shared: Sequence[Leaf], products: Sequence[Stage]) -> list[Leaf]:
    """The innermost run of shared loops that no product's RHS depends on. They are rows of its
    LHS, as the heads that share a key are. If there is none, the innermost loop."""
    varying: set[Leaf] = set()
    for stage in filter(kernel_column, products):
        kind = generic_of(stage.op)
        varying |= index.leaves(*kind.maps[kind.kernel.rhs if kind.kernel else 1](stage.point))
    rest = dropwhile(varying.__contains__, reversed(shared))
    return list(takewhile(lambda loop: loop not in varying, rest))[::-1] or [shared[-1]]


def plan(schedule: Schedule, elements: Elements) -> AttentionPlan | None:
    products = [stage for stage in (*schedule.stages, schedule.root) if stage.unpack]
    if not (schedule.stages and schedule.shared and products):
        return None
    holder, target = products[0].op, elements.options.target
    kernel = generic_of(holder).kernel
    stated = kernel.attention if kernel else None
    inner = _row_loops(schedule.shared, products)
    outer, all_rows = [loop for loop in schedule.shared if loop not in inner], flattened(inner)
    row_bytes = index.total(s.elements * s.op.result.element.bytes for s in schedule.stages)
    given = stated.rows if stated else target.choice("?", "?").rows
    limit = given or blocking.rows_in_scratch(row_bytes, target)
    height = blocking.rows_per_step(all_rows.high, index.product(x.count for x in outer), limit)
    part = Leaf("part", blocking.derived(index.ceildiv(all_rows.high, height)))
    block = flattened_axes(list(map(Axis.over, [*outer, part])), "block")
    rows, seen = all_rows.part(part.expr * height, height), None
    if not stated or stated.skips_hidden_keys:
        seen = seen_keys(schedule, elements.ops, rows, elements.options)
        if stated and not seen:
            raise Error("this attention has no mask by which keys can be skipped", holder.location)
    decided = Attention(blocking.if_static(limit), seen is not None)
    return AttentionPlan(holder, decided, block, rows, height, seen)
