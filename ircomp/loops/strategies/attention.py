"""The strategy for a dispatch whose matrix product is one of several stages, as in attention.

A task takes some rows through all the stages, so the scores never exist whole. A softmax between
two products meets the keys a block at a time (``loops/key_blocks.py``), and any other stages hold
whole rows. ``plan/fusion.py`` forms such a dispatch where that is cheaper than storing the scores.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import dropwhile, takewhile

from ircomp.analysis.access import as_int, estimate
from ircomp.errors import Error
from ircomp.ir import Leaf, Op, Size, index
from ircomp.ir.index import ceildiv, maximum, minimum
from ircomp.loops import nodes
from ircomp.loops.elements import Elements
from ircomp.loops.masks import Mask
from ircomp.loops.softmax import Softmax, as_softmax, keys_per_step
from ircomp.loops.strategies.product import kernel_column
from ircomp.ops.kernel import Attention
from ircomp.ops.structured import generic_of
from ircomp.plan import blocking
from ircomp.plan.blocking import THREADS, derived
from ircomp.plan.schedule import Schedule, Stage
from ircomp.plan.vectors import Axis, flattened, flattened_axes
from ircomp.records import record
from ircomp.targets import Target

#: A task takes several runs only while each thread is left so many times its usual tasks. Keys
#: are then never shared as well, which their merging relies on.
_SPARE_TASKS = 2


@record()
class KeyPlan:
    """How a softmax goes through its keys. A block starts at a multiple of ``unit``."""

    softmax: Softmax
    unit: int
    per_block: int
    #: Which share of the keys a task has, and the loops besides that one that tell tasks apart.
    share: Leaf
    others: Sequence[Leaf]
    #: The runs of rows that a task takes one after another.
    runs: Axis
    skips: bool


@record()
class AttentionPlan:
    """Each step of ``block`` is a task, on some ``rows``, which are at most ``height``."""

    #: The first product, whose kernel holds the ``decided`` part of this plan.
    holder: Op
    decided: Attention
    block: Axis
    rows: Axis
    height: Size
    keys: KeyPlan | None = None


def _row_loops(shared: Sequence[Leaf], products: Sequence[Stage]) -> list[Leaf]:
    """The innermost run of shared loops that no product's RHS depends on. They are rows of its
    LHS, as the heads that share a key are."""
    varying: set[Leaf] = set()
    for stage in filter(kernel_column, products):
        kind = generic_of(stage.op)
        varying |= index.leaves(*kind.maps[kind.kernel.rhs if kind.kernel else 1](stage.point))
    rest = dropwhile(varying.__contains__, reversed(shared))
    return list(takewhile(lambda loop: loop not in varying, rest))[::-1]


def tile_width(stage: Stage) -> int:
    """Of a product's result."""
    return as_int(index.product(stage.op.result.shape[len(stage.at) :])) if stage.unpack else 1


def _shares(tasks: Size, rows: Size, keys: Size, target: Target) -> Size:
    """Into how many shares the keys are cut, so that the tasks fill whole rounds of the threads."""
    if index.at_most(keys, rows):
        return 1
    tuned = target.costs.attention
    fewest = maximum(rows * tuned.fewest_keys_per_row, tuned.fewest_keys_in_a_task)
    worthwhile = derived(keys // fewest)
    if index.at_most(worthwhile, 1):
        return 1
    threads, tasks = THREADS.expr, derived(maximum(tasks, 1))
    enough = ceildiv(threads * target.costs.tasks.per_thread, tasks)
    most = derived(minimum(minimum(threads, enough), worthwhile))
    fitting = derived(maximum(tasks * most // threads, 1) * threads // tasks)
    is_uneven = minimum(tasks % threads, 1)
    return derived(maximum(minimum(fitting, most) * is_uneven, 1))


def _runs_per_task(
    mask: Mask, risks: Sequence[nodes.Node], rows: Axis, runs: Size, target: Target
) -> Size:
    """``runs`` is their number in all."""
    by_row = (rows.leaf, *rows.aliases)
    used = map(nodes.dependencies, risks)
    if any(mask.key in leaves and not leaves.isdisjoint(by_row) for leaves in used):
        return 1
    wanted = mask.key.count // target.costs.attention.keys_per_run
    wanted = wanted if mask.lows else minimum(wanted, target.costs.attention.most_causal_runs)
    if index.at_most(wanted, 1):
        return 1
    tasks = THREADS.expr * target.costs.tasks.per_thread * _SPARE_TASKS
    return derived(maximum(minimum(derived(wanted), runs // tasks), 1))


def _keys_per_block(softmax: Softmax, unit: int, rows: int, target: Target) -> int:
    count, tuned = softmax.key.count, target.costs.attention
    if isinstance(count, int) and count <= tuned.most_keys:
        return as_int(index.round_up(max(count, 1), unit))
    bytes_per_key = rows * softmax.root.op.result.element.bytes
    fitting = target.l2_bytes // tuned.one_in_l2 // bytes_per_key
    return max(min(fitting, tuned.most_keys) // unit, 1) * unit


def _skips(mask: Mask, stated: Attention | None, holder: Op, target: Target) -> bool:
    are_few = index.at_most(mask.key.count, target.costs.attention.fewest_to_skip)
    can_skip = mask.limits_keys and not are_few
    if stated and stated.skips_hidden_keys and not can_skip:
        raise Error("this attention has no mask by which keys can be skipped", holder.location)
    return stated.skips_hidden_keys if stated else can_skip and not mask.may_always_be_undone


def _in_blocks(
    softmax: Softmax, stated: Attention | None, shared: Sequence[Leaf], elements: Elements
) -> AttentionPlan:
    holder, count, target = softmax.product.op, softmax.key.count, elements.options.target
    # Heads that share their keys go innermost, so that a run of rows spans few positions.
    inner = _row_loops(shared, [softmax.product, softmax.root])
    all_rows = flattened(sorted(inner, key=lambda loop: -estimate(loop.count)))
    outer = [loop for loop in shared if loop not in inner]
    batch = index.product(loop.count for loop in outer)
    limit = (stated or target.choice("?", "?")).rows or target.costs.blocks.rows_in_l1

    two_vectors = target.vector_bytes // 2
    unit = math.lcm(tile_width(softmax.product), as_int(keys_per_step(softmax.root)), two_vectors)
    per_block = (stated and stated.keys) or _keys_per_block(softmax, unit, limit, target)
    if per_block % unit:
        raise Error(f"the keys of a block must be a multiple of {unit}", holder.location)

    trial = Elements(elements.ops, elements.options)
    softmax.keep_products(trial, nodes.Buffer(holder.result.element, count))
    mask = Mask(softmax.key)
    mask.take_from(softmax.score(trial, softmax.key.expr))
    skips = _skips(mask, stated, holder, target)

    runs_of_rows = batch * ceildiv(all_rows.high, limit)
    share = Leaf("share", _shares(runs_of_rows, all_rows.high, count, target))
    is_shared = minimum(share.count - 1, 1)
    height: Size = 1
    if inner:  # Threads that share the keys need not share the rows.
        height = blocking.rows_per_step(all_rows.high, batch + is_shared * THREADS.expr, limit)
    part = Leaf("part", derived(ceildiv(all_rows.high, height)))
    rows = all_rows.part(part.expr * height, height)
    group, runs = part, Axis.over(Leaf("run", 1))
    if skips:
        risks = mask.risks(softmax.value(trial), softmax.queries_and_keys(trial))
        if (together := _runs_per_task(mask, risks, rows, batch * part.count, target)) != 1:
            group = Leaf("group", derived(ceildiv(part.count, together)))
            runs = Axis.over(part).part(group.expr * together, together)
    block = flattened_axes(list(map(Axis.over, [*outer, group, share])), "block")
    keys = KeyPlan(softmax, unit, per_block, share, [*outer, group], runs, skips)
    return AttentionPlan(holder, Attention(limit, skips, per_block), block, rows, height, keys)


def plan(schedule: Schedule, elements: Elements) -> AttentionPlan | None:
    products = [stage for stage in (*schedule.stages, schedule.root) if stage.unpack]
    if not (schedule.stages and schedule.shared and products):
        return None
    holder, target = products[0].op, elements.options.target
    kernel = generic_of(holder).kernel
    stated = kernel.attention if kernel else None
    softmax = as_softmax(schedule, elements.ops, elements.options)
    if softmax and softmax.product.op is holder:
        return _in_blocks(softmax, stated, schedule.shared, elements)
    if stated and (stated.keys or stated.skips_hidden_keys):
        raise Error("only a softmax between two products can take or skip keys", holder.location)
    inner = _row_loops(schedule.shared, products) or [schedule.shared[-1]]
    outer = [loop for loop in schedule.shared if loop not in inner]
    all_rows = flattened(inner)
    row_bytes = index.total(s.elements * s.op.result.element.bytes for s in schedule.stages)
    given = stated.rows if stated else target.choice("?", "?").rows
    limit = given or blocking.rows_in_scratch(row_bytes, target)
    height = blocking.rows_per_step(all_rows.high, index.product(x.count for x in outer), limit)
    part = Leaf("part", derived(ceildiv(all_rows.high, height)))
    block = flattened_axes(list(map(Axis.over, [*outer, part])), "block")
    rows = all_rows.part(part.expr * height, height)
    return AttentionPlan(holder, Attention(blocking.if_static(limit), False), block, rows, height)
