"""The loops of an attention that meets its keys a block at a time, with an online softmax.

For each row it keeps the highest score so far, the total of ``exp(score - highest)``, and the sums
of the values with those weights. Two such running results merge by scaling each to the higher of
their maxima. That joins the blocks of a task, and then the tasks that have shared the keys.

The sums are kept divided by at least twice their total, so that huge values cannot overflow them.
Among themselves, hidden keys have full weights, and a later factor of zero would not undo that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ircomp.analysis.access import Start, as_int
from ircomp.ir import F16, INDEX, Leaf, Size, index
from ircomp.ir.index import ceildiv, maximum, minimum, round_up
from ircomp.loops import masks, nests, nodes
from ircomp.loops.elements import Elements
from ircomp.loops.exponential import higher, multiply_add, weight_of
from ircomp.loops.masks import Mask, Seen, let
from ircomp.loops.nodes import (
    Bounds,
    Buffer,
    Let,
    Load,
    Loop,
    Node,
    Position,
    Reduce,
    Store,
    Update,
    Variable,
    When,
)
from ircomp.loops.partials import partials
from ircomp.loops.reduction import converted
from ircomp.loops.softmax import keys_per_step
from ircomp.loops.strategies import plan_kernel
from ircomp.loops.strategies.attention import AttentionPlan, tile_width
from ircomp.loops.strategies.product import kernel_column
from ircomp.loops.work import STAGGER, Body, Finish, Nest, Scratch, Work
from ircomp.ops.kernel import PANEL, Kernel
from ircomp.ops.movement import Index
from ircomp.ops.structured import generic_of
from ircomp.plan.schedule import Stage
from ircomp.plan.vectors import Axis


def _as_size(node: Node) -> Size:
    return nodes.Computed(node, None).expr


class _Running(NamedTuple):
    """The places of one row's running result."""

    peak: Load
    total: Load
    sum: Load


def _stored(place: Load, value: Node) -> Store:
    return Store(place.buffer, place.offset, value)


def _times(x: Node, y: Node) -> Node:
    return nodes.apply("arith.mulf", x, y)


def _over(x: Node, y: Node) -> Node:
    return nodes.apply("arith.divf", x, y)


class KeyBlocks:
    """``finish`` is the epilogue of the second product."""

    def __init__(
        self, plan: AttentionPlan, elements: Elements, scratch: Scratch, finish: Finish
    ) -> None:
        assert plan.keys
        self.plan, self.keys, self.softmax = plan, plan.keys, plan.keys.softmax
        self.elements, self.scratch, self.finish = elements, scratch, finish
        self.target, self.rows = elements.options.target, plan.rows
        self.lanes = self.target.f32_lanes
        self.row = 0 if self.rows.leaf.count == 1 else self.rows.leaf.expr - self.rows.low
        root, key, unit = self.softmax.root, self.softmax.key, self.keys.unit
        shared = {*self.keys.others, self.rows.leaf, *self.rows.aliases}
        self.root = replace(root, free={n: x for n, x in root.free.items() if x not in shared})
        self.columns = list(map(Axis.over, self.root.free.values()))
        self.element = root.op.result.element
        self.units = ceildiv(key.count, unit)
        # Weights in f16 have no range to spare, and values in f16 cannot overflow a sum.
        self.divides_sums = root.op.operands[self.softmax.weights].element is not F16

        fits = index.at_most(key.count, self.keys.per_block)
        self.is_one_block = fits and not self.keys.skips and self.keys.share.count == 1
        #: The units of keys in the present block, and whether a block has gone before it.
        self.start = 0 if self.is_one_block else Start("start").expr
        self.stop = self.units if self.is_one_block else Leaf("stop").expr
        self.is_later = 0 if self.is_one_block else Leaf("is_later").expr
        self.block_keys = Axis(key, self.start * unit, minimum(self.stop * unit, key.count))

        # The block's products become its scores, and then its weights, where they lie.
        self.pitch = self.keys.per_block + STAGGER
        self.step = Leaf("step", 1)  # A loop around each block, which its loads stay inside.
        self.rewritten_in = self.plan.block.leaf, self.keys.runs.leaf, self.step, self.rows.leaf
        self.origin = self.row * self.pitch - self.block_keys.low
        self.scores = scratch.take(self.element, plan.height * self.pitch, self.rewritten_in)
        self.products, made = self.scores, self.softmax.product.op.result.element
        if made is not self.element:
            self.products = scratch.take(made, plan.height * self.pitch, self.rewritten_in)
        scratch.pitches[self.products] = round_up(key.count, tile_width(self.softmax.product))
        self.softmax.keep_products(elements, self.products, self.origin)

        shape = [axis.high for axis in self.columns]
        if shape and self.columns[-1].leaf is kernel_column(self.root):
            shape[-1] = round_up(shape[-1], tile_width(root))
        self.column = index.linearize([axis.leaf.expr for axis in self.columns], shape)
        self.width = index.product(shape) + STAGGER
        slots = 1 if self.is_one_block else 2
        count = slots * plan.height * self.width
        self.results = scratch.take(self.element, count, self.rewritten_in)
        scratch.pitches |= {self.results: shape[-1]} if shape else {}

    def _running(self, slot: Size, buffer: Buffer | None = None) -> _Running:
        """A row's maximum and total lie behind its sums."""
        row, buffer = (slot * self.plan.height + self.row) * self.width, buffer or self.results
        offsets = row + self.width - 2, row + self.width - 1, row + self.column
        return _Running(*(Load(self.element, buffer, offset) for offset in offsets))

    def _number(self, value: float) -> Node:
        return nodes.number(self.element, value)

    def _without_nan(self, weight: Node) -> Node:
        """Where NaN is cleared at the end, it stays in the total and is kept out of the sums."""
        return higher(weight, self._number(0)) if self.softmax.clears_nan else weight

    def _divisor(self, total: Node) -> Node:
        """Of the sums whose weights have that total. It is NaN if the total is."""
        one = self._number(1)
        return _times(higher(one, total), self._number(2)) if self.divides_sums else one

    def _each_row(self, body: Body) -> Loop:
        return Loop(self.rows, body)

    def _each_column(self, body: Body) -> Body:
        return nests.nest(self.columns, body, self.target)

    # The two products

    def _work(self, stage: Stage, axes: Sequence[Axis], place: Load, kernel: Kernel) -> Work:
        def finish(results: Sequence[Node]) -> Body:
            return [_stored(place, results[0])]

        axes = axes if self.rows.leaf.count == 1 else [self.rows, *axes]
        return Work(stage, axes, finish, self.elements, self.scratch, False, None, kernel)

    def _weight_at(self, at: Index, guard: Bounds) -> Node:
        root, number = self.root, self.softmax.weights
        reads = generic_of(root.op).maps[number](root.point)
        digits = [at[reads.index(leaf.expr)] for leaf in root.summed]
        key = index.linearize(digits, [leaf.count for leaf in root.summed])
        weight = Load(self.element, self.scores, self.origin + key)
        return converted(weight, root.op.operands[number].element)

    def works(self) -> Iterator[Work]:
        """Each product's, for one block of keys."""
        product, root, key = self.softmax.product, self.root, self.softmax.key
        kernel = generic_of(product.op).kernel or Kernel()
        place = Load(self.products.element, self.products, self.origin + key.expr)
        work = self._work(product, [self.block_keys], place, kernel)
        if not kernel.blocks and (sources := plan_kernel(work).sources):
            # Its columns are cut already, and a panel is filled fastest from whole keys.
            depth = self.target.costs.blocks.panel_depth if sources[1] == PANEL else 0
            work = replace(work, kernel=replace(kernel, blocks=(0, self.keys.per_block, depth)))
        yield work
        self.elements.provide(root.op.operands[self.softmax.weights], self._weight_at)
        kernel = generic_of(root.op).kernel or Kernel()
        work = self._work(root, self.columns, self._running(self.is_later).sum, kernel)
        summed, steps = root.summed[0], self.keys.unit // as_int(keys_per_step(root))
        part = Axis(summed, self.start * steps, minimum(self.stop * steps, summed.count))
        yield work if self.is_one_block else replace(work, summed=part)

    # The softmax of a block

    def _along(self, low: Size, high: Size, body: Callable[[Size], Body]) -> Loop:
        """A loop over whole vectors, which may reach past the last key."""
        key = Leaf("key", self.units * self.keys.unit)
        axis = Axis(key, low, high, lanes=self.lanes)
        return Loop(axis, body(key.expr))

    def _find_peak(self, seen: Seen | None) -> Body:
        """Turn a row's products into scores. Beyond the last key those are minus infinity."""
        keys = self.block_keys
        peak = Variable(self.element)
        wide = 2 * self.lanes

        def step(key: Size, score: Node) -> Body:
            kept = Store(self.scores, self.origin + key, score)
            is_there = isinstance(score, Load) and score.buffer is self.scores
            return [*(() if is_there else [kept]), Update([peak], [higher(score, peak)])]

        def last_step(key: Size) -> Body:
            guard = nodes.open_bounds([keys.leaf.count - key - 1])
            score = self.softmax.score(self.elements, key, guard)
            return step(key, nodes.guarded(guard, score, self._number(-math.inf)))

        key, end = keys.leaf.expr, keys.high // wide * wide
        score = self.softmax.score(self.elements, key)
        whole = replace(keys, high=end, lanes=wide)
        loops: Body = [Loop(whole, step(key, score))]
        if seen:  # Masks are not evaluated where they let every row through.
            low, high = seen.clear_first * wide, seen.clear_end * wide
            is_after = Leaf("side", 2)
            start = index.select(is_after.expr, high, keys.low)
            stop = index.select(is_after.expr, end, low)
            masked = Loop(replace(whole, low=start, high=stop), step(key, score))
            clear = step(key, Mask(keys.leaf).take_from(score))
            loops = [
                Loop(replace(whole, low=low, high=high), clear),
                Loop(Axis.over(is_after), [masked]),
            ]
        loops.append(self._along(end, round_up(keys.high, self.lanes), last_step))
        lowest = self._number(float(np.finfo(self.element.dtype).min))
        earlier = nodes.guarded([self.is_later - 1], self._running(0).peak, lowest)
        found = Reduce([peak], [earlier], loops, wide, ["arith.maxnumf"])
        return [found, _stored(self._running(self.is_later).peak, peak)]

    def _weigh(self) -> Body:
        """Turn a row's scores into weights, with zeros to fill the second product's tile."""
        keys, total = self.block_keys, Variable(self.element)
        running = self._running(self.is_later)
        zero = self._number(0)

        def step(key: Size) -> Body:
            place = Load(self.element, self.scores, self.origin + key)
            weight = weight_of(place, running.peak)
            added = Update([total], [nodes.apply("arith.addf", total, weight)])
            return [_stored(place, self._without_nan(weight)), added]

        def pad(key: Size) -> Body:
            return [Store(self.scores, self.origin + key, zero)]

        end = round_up(keys.high, self.lanes)
        loop = self._along(keys.low, end, step)  # Several vectors at once would spill.
        body: Body = [Reduce([total], [zero], [loop], self.lanes, ["arith.addf"])]
        tile = math.lcm(as_int(keys_per_step(self.root)), self.lanes)
        if tile != self.lanes:
            body.append(self._along(end, round_up(keys.high, tile), pad))
        return [*body, _stored(running.total, total)]

    def _divide(self) -> Body:
        """Divide a row's weights, and so its sums."""
        keys, total = self.block_keys, self._running(self.is_later).total
        reciprocal = self._without_nan(_over(self._number(1), self._divisor(total)))

        def step(key: Size) -> Body:
            place = Load(self.element, self.scores, self.origin + key)
            return [_stored(place, _times(place, reciprocal))]

        return [self._along(keys.low, round_up(keys.high, self.lanes), step)]

    def _merge(self, into: _Running, other: _Running) -> Loop:
        peak = higher(other.peak, into.peak)
        own, theirs = (self._without_nan(weight_of(x.peak, peak)) for x in (into, other))
        total = multiply_add(into.total, own, _times(other.total, theirs))

        def share(part: _Running, weight: Node) -> Node:
            ratio = _over(self._divisor(part.total), self._divisor(total))
            return self._without_nan(_times(weight, ratio))

        merged = multiply_add(into.sum, share(into, own), _times(other.sum, share(other, theirs)))
        sums = self._each_column([_stored(into.sum, merged)])
        return self._each_row([*sums, _stored(into.total, total), _stored(into.peak, peak)])

    def _block(self, lower: Callable[[Work], Nest], seen: Seen | None) -> Body:
        works = self.works()
        products = lower(next(works))
        softmax = [self._each_row(self._find_peak(seen)), self._each_row(self._weigh())]
        if self.divides_sums:
            softmax.append(self._each_row(self._divide()))
        sums = lower(next(works))
        body = [
            *nests.wrap(products.axes, products.body),
            *softmax,
            *nests.wrap(sums.axes, sums.body),
        ]
        if self.is_one_block:
            return body
        merging = self._merge(self._running(0), self._running(1))
        return [*body, When((self.is_later - 1,), [merging])]

    def _blocks(
        self, lower: Callable[[Work], Nest], first: Size, end: Size, side: Size, seen: Seen | None
    ) -> Loop:
        """Through some units of keys. The first side has a block even if it has no keys."""
        units = self.keys.per_block // self.keys.unit
        block = Leaf("key_block", self.units + 1)
        start = first + block.expr * units
        named = {self.start: start, self.stop: minimum(start + units, end)}
        named[self.is_later] = minimum(block.expr + side, 1)
        body: Body = [
            Let(leaf, Position(INDEX, x))
            for name, x in named.items()
            for leaf in index.leaves(name)
        ]
        if seen:  # In steps of the loop that finds the peak, and within the block.
            wide, keys = 2 * self.lanes, self.block_keys
            last = keys.high // wide
            low = maximum(minimum(ceildiv(seen.clear_first, wide), last), keys.low // wide)
            low = let(body, "clear_first", low)
            high = let(body, "clear_end", maximum(minimum(seen.clear_end // wide, last), low))
            seen = seen._replace(clear_first=low, clear_end=high)
        count = maximum(ceildiv(end - first, units), 1 - side)
        body.append(Loop(Axis.over(self.step), self._block(lower, seen)))
        return Loop(Axis(block, 0, count), body)

    # Skipping

    def _seen(self, mask: Mask, low: Size, high: Size, once: Body) -> tuple[Body, Seen]:
        """By a run of rows. A search that is the same for all rows is added to ``once``."""
        body, seen = masks.solve(mask, self.rows)
        if not mask.conditions:
            return body, seen
        unit = self.keys.unit
        keys = Axis(mask.key, low * unit, minimum(high * unit, mask.key.count))
        searching, found = masks.search(mask, self.rows, keys, self.target)
        (body if mask.is_searched_by(self.rows) else once).extend(searching)
        return body, seen.within(found, body)

    def _look_over(self, mask: Mask, first: Size, end: Size) -> tuple[Body, Node]:
        """Statements, and whether they found that the hidden keys of some units matter."""
        softmax = self.softmax
        unit = self.keys.unit
        part = Leaf("unit", self.units)
        keys = Axis.over(softmax.key).part(part.expr * unit, unit)
        axes = [self.rows, keys, *map(Axis.over, softmax.product.summed), *self.columns]
        risks = mask.risks(softmax.value(self.elements), softmax.queries_and_keys(self.elements))
        if mask.is_finite:
            risks.append(masks.sees_nothing(self._running(0).peak))
        return masks.look_over(risks, Axis(part, first, end), axes, self.target)

    def _skipping(self, lower: Callable[[Work], Nest], low: Size, high: Size, once: Body) -> Body:
        """Take a run of rows through the keys that it sees, and then through those before and after
        if they turn out to matter. ``once`` gets what the task does ahead of all its runs."""
        mask, unit = Mask(self.softmax.key), self.keys.unit
        mask.take_from(self.softmax.score(self.elements, mask.key.expr))
        body, seen = self._seen(mask, low, high, once)
        first = let(body, "first", maximum(minimum(seen.first // unit, high - 1), low), Start)
        end = let(body, "end", minimum(maximum(ceildiv(seen.end, unit), first + 1), high))

        side = Leaf("side", 3)  # The keys that are seen, those before them, and those after.
        is_before = side.expr % 2
        is_after = side.expr // 2
        is_seen = 1 - (side.expr + 1) // 2
        step: Body = []
        start = let(step, "from", is_seen * first + is_before * low + is_after * end, Start)
        stop = let(step, "to", is_seen * end + is_before * first + is_after * high)

        # The task has found all units moderate but those from `since` to below `until`.
        unchecked = self.scratch.take(INDEX, 2, [side])
        once += [Store(unchecked, n, Position(INDEX, x)) for n, x in enumerate((low, high))]
        since, until = (_as_size(Load(INDEX, unchecked, n)) for n in (0, 1))
        looking, is_wild = self._look_over(mask, maximum(start, since), minimum(stop, until))
        matters = converted(is_wild, INDEX, unsigned=True)
        checked = is_before * maximum(since, stop) + is_after * minimum(until, start)
        looking.append(Store(unchecked, is_after, Position(INDEX, checked), (-_as_size(matters),)))

        is_needed = Load(INDEX, self.scratch.take(INDEX, 1, [side]), 0)
        step.append(_stored(is_needed, Position(INDEX, is_seen)))
        step.append(When((-is_seen, stop - start - 1), [*looking, _stored(is_needed, matters)]))
        selects = len(mask) > mask.searched_terms
        clear = seen if selects and not mask.is_searched_by(self.rows) else None
        blocks = self._blocks(lower, start, stop, side.expr, clear)
        step.append(When((_as_size(is_needed) - 1,), [blocks]))
        return [*body, Loop(Axis.over(side), step)]

    # The results

    def _finished(self, running: _Running) -> Loop:
        softmax, has_keys = self.softmax, [self.softmax.key.count - 1]
        zero, one, nan = map(self._number, (0, 1, math.nan))
        total: Node = running.total
        scale = self._divisor(total)
        if softmax.is_divided:
            scale = nodes.guarded(has_keys, _over(scale, total), one)
            if softmax.clears_nan:
                scale = nodes.select(nodes.compared("ogt", total, zero), scale, zero)
        if softmax.is_nan_if_blind:
            is_blind = nodes.compared("oeq", total, zero)
            spoiled = nodes.guarded(has_keys, nodes.select(is_blind, nan, one), one)
            total = _times(total, spoiled)
            scale = scale if softmax.is_divided else _times(scale, spoiled)
        self.elements.provide_node(softmax.total.op.result, total)
        return self._each_row(self._each_column(self.finish([_times(running.sum, scale)])))

    def _shared(self, body: Body) -> Nest:
        """Tasks that share the keys leave their running results to a second launch."""
        share, others, runs = self.keys.share, self.keys.others, self.keys.runs
        is_shared = minimum(share.count - 1, 1)
        # Keys are shared only where there are few runs of rows, so a task has one.
        counts = [leaf.count for leaf in others]
        slot = index.linearize([leaf.expr for leaf in others], counts) * share.count
        size = index.product(counts) * share.count * self.plan.height * self.width * is_shared
        buffer = replace(partials(self.element, size), rewritten_in=(self.rows.leaf,))
        own, left = self._running(0), self._running(slot + share.expr, buffer)
        leaving = [_stored(left.peak, own.peak), _stored(left.total, own.total)]
        rest = self._each_row([*leaving, *self._each_column([_stored(left.sum, own.sum)])])
        body += [When((-is_shared,), [self._finished(own)]), When((is_shared - 1,), [rest])]
        whole = self._running(slot, buffer)
        merging = Loop(Axis(share, 1, share.count), [self._merge(whole, left)])
        block = Leaf("block", index.product(counts) * is_shared)
        tasks = Axis(
            block, 0, block.count, dict(zip(others, index.delinearize(block.expr, counts)))
        )
        return Nest([tasks], [Loop(runs, [merging, self._finished(whole)])])

    def lower(self, lower: Callable[[Work], Nest]) -> Nest:
        """Each step of its one loop is a task. ``lower`` gives the loops of a product."""
        share = self.keys.share
        once: Body = []
        low: Size = 0
        high = self.units
        if share.count != 1:
            low = let(once, "low", self.units * share.expr // share.count, Start)
            high = let(once, "high", self.units * (share.expr + 1) // share.count)
        body: Body
        if self.keys.skips:
            body = self._skipping(lower, low, high, once)
        elif self.is_one_block:
            body = self._block(lower, None)
        else:
            body = [self._blocks(lower, low, high, 0, None)]
        then = None
        if share.count == 1:
            body.append(self._finished(self._running(0)))
        else:
            then = self._shared(body)
        return Nest([self.plan.block], [*once, Loop(self.keys.runs, body)], then)
