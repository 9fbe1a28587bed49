"""What a tiling would do, found without changing the IR.

The loops of a group's last op are cut into tiles. Walking backwards, each op's maps or ``pull``
turn the box that it computes in one step into the boxes that it needs of its operands. The
resulting ``Nest`` is both what the figures count and what ``tile-and-fuse`` writes out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from ircomp.analysis import access
from ircomp.analysis.bodies import combiner, needed_values
from ircomp.analysis.reuse import is_repeatable
from ircomp.analysis.uses import outside_bodies, users_in
from ircomp.errors import Error
from ircomp.ir import AffineMap, Block, Function, Leaf, Op, Size, Value, index
from ircomp.ir.limits import MAX_ELEMENTS
from ircomp.ops.movement import AnyReshape, InsertSlice, Movement, Piece
from ircomp.ops.structured import Generic, loop_extents
from ircomp.ops.tensor import Dim, Empty
from ircomp.plan import spans
from ircomp.plan.spans import Box, Span, Tally
from ircomp.records import record

Tile: TypeAlias = tuple[int, ...]

# What may be tiled and fused


def extents_of(op: Op) -> tuple[Size, ...]:
    """The loops of an op that moves data are its result's dimensions."""
    return loop_extents(op) if isinstance(op.kind, Generic) else op.result.shape


def result_maps(op: Op) -> tuple[AffineMap, ...]:
    if isinstance(op.kind, Generic):
        return op.kind.output_maps
    return (AffineMap.identity(len(op.result.shape)),)


def summed_loops(op: Op) -> list[int]:
    written = result_maps(op)[0]
    return sorted(set(range(written.dims)) - set(written.used))


def is_tileable(op: Op) -> bool:
    """Whether any box of the op's results can be computed on its own."""
    if not isinstance(op.kind, Generic | Movement) or isinstance(op.kind, InsertSlice):
        return False
    if any(value.tensor.encoding for value in (*op.operands, *op.results) if value.is_tensor):
        return False
    maps = result_maps(op)
    same_loops = len({tuple(map.used) for map in maps}) == 1
    return same_loops and all(map.covers(value.shape) for map, value in zip(maps, op.results))


def keeps_order(op: Op, tile: Sequence[int]) -> bool:
    """Whether tiles visit a reduction's terms in their order, or else the order does not matter."""
    extents = extents_of(op)
    cut = [_step(tile, loop, extents[loop]) for loop in summed_loops(op) if extents[loop] != 1]
    in_order = not any(later for n, step in enumerate(cut) if step != 1 for later in cut[n + 1 :])
    return in_order or all(combiner(op, output) for output in range(len(op.results)))


def _largest_groups(block: Block) -> list[tuple[Op, ...]]:
    """An op joins the group that holds all its users. One that is cheap to repeat joins each
    group that needs it. An op that asserts has to run whole, so it only ever ends a group."""
    users = users_in(block)
    groups = dict[Op, list[Op]]()
    lasts: dict[Op | None, set[Op | None]] = defaultdict(lambda: {None})
    for op in filter(is_tileable, reversed(block.ops)):
        sinks = {
            last
            for value in op.results
            for user in users[value]
            if not (user and isinstance(user.kind, Dim))
            for last in lasts[None if user and value in user.captures else user]
        }
        joins = len(sinks) == 1 or (len(sinks) > 1 and is_repeatable(op))
        lasts[op] = sinks if joins and None not in sinks and not op.has_effect else {op}
        for last in filter(None, lasts[op]):
            groups.setdefault(last, []).append(op)
    return [tuple(reversed(ops)) for ops in reversed(groups.values())]


def groups_in(function: Function) -> list[tuple[Op, ...]]:
    """The largest groups, also those inside loops, branches and dispatches."""
    control = (op for op in outside_bodies(function.body) if not isinstance(op.kind, Generic))
    blocks = [function.body, *(block for op in control for block in op.regions)]
    return [group for block in blocks for group in _largest_groups(block)]


# The loop nest


@record()
class Plan:
    """``tile`` has a size for each loop of the last of ``ops``; zero or missing leaves it whole.

    Producers stand in the innermost loop, or if ``hoisted`` as far out as they can.
    """

    ops: tuple[Op, ...]
    tile: Tile
    hoisted: bool = False


def unit_tile(op: Op) -> Tile:
    return (1,) * len(extents_of(op))


def plans_with(groups: Sequence[tuple[Op, ...]], tile: Sequence[int]) -> list[Plan]:
    """The same tiling for each group. One with fewer loops takes the first sizes."""
    if not all(0 <= size <= MAX_ELEMENTS for size in tile):
        raise Error("tile sizes must be from 0 to 2^48")
    ranks = [len(extents_of(group[-1])) for group in groups]
    if groups and len(tile) > (most := max(ranks)):
        op = groups[ranks.index(most)][-1]
        raise Error(f"{op.kind.name} has {most} loops, but the tile has {len(tile)}", op.location)
    return [Plan(group, tuple(tile[:rank])) for group, rank in zip(groups, ranks)]


class Loop(NamedTuple):
    """Loop ``position`` of the last op, cut into tiles of ``step``, which ``counter`` counts."""

    position: int
    step: int
    counter: Leaf


class Read(NamedTuple):
    """``box`` holds ``piece`` for all of one step. An accumulator is read before the loops."""

    piece: Piece
    box: Box
    accumulator: bool = False


@record()
class Place:
    """An op inside ``depth`` loops, where each step covers ``ranges`` of its own loops.

    A structured op has a read for each operand, or None where it ignores an initial value.
    """

    op: Op
    ranges: dict[Leaf, Span]
    depth: int
    reads: tuple[Read | None, ...]

    @property
    def box(self) -> Box:
        return tuple(self.ranges.values())

    def result_box(self, result: Value) -> Box:
        map, box = result_maps(self.op)[self.op.results.index(result)], self.box
        return tuple(Span(0, 1) if loop is None else box[loop] for loop in map.positions)


def _step(tile: Sequence[int], loop: int, extent: Size) -> int:
    step = tile[loop] if loop < len(tile) else 0
    return 0 if isinstance(extent, int) and step >= extent else step


def _pieces(op: Op, at: Sequence[Size]) -> list[Piece | None]:
    if isinstance(op.kind, Movement):
        return list(op.kind.pull(op, tuple(at)))
    assert isinstance(op.kind, Generic)
    (body,) = op.regions
    ignored = set() if summed_loops(op) or op.has_effect else set(body.args[op.kind.inputs :])
    ignored -= needed_values(body, body.results)
    return [
        None if arg in ignored else Piece(value, map(at))
        for value, map, arg in zip(op.operands, op.kind.maps, body.args)
    ]


class Nest:
    """The tiled loops of a plan, outermost first, and where each of its ops stands in them."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.last = plan, plan.ops[-1]
        if not keeps_order(self.last, plan.tile):
            message = "this tiling would reorder a reduction whose order matters"
            raise Error(f"{self.last.kind.name}: {message}", self.last.location)
        self.loops: list[Loop] = []
        box = list(spans.whole(extents_of(self.last)))
        for position, (_, extent) in enumerate(box):
            if step := _step(plan.tile, position, extent):
                counter = Leaf(f"t{position}", index.ceildiv(extent, step))
                self.loops.append(Loop(position, step, counter))
                start = counter.expr * step
                stop = start + step if step == 1 else index.minimum(start + step, extent)
                box[position] = Span(start, stop)
        summed = summed_loops(self.last)
        #: Whether a reduction loop is tiled, so that the steps add to what earlier ones left.
        self.accumulates = any(loop.position in summed for loop in self.loops)
        #: For each value, the boxes that are read and how deep their readers stand.
        self._needs: dict[Value, list[tuple[Box, int]]] = defaultdict(list)
        places = [self._place(self.last, tuple(box), len(self.loops))]
        places += filter(None, map(self._producer, reversed(plan.ops[:-1])))
        self.places = places[::-1]

    def loops_of(self, box: Box) -> list[Loop]:
        """The loops with which a box moves."""
        used = index.leaves(*(end for span in box for end in span))
        return [loop for loop in self.loops if loop.counter in used]

    def least_depth(self, box: Box) -> int:
        return max((self.loops.index(loop) + 1 for loop in self.loops_of(box)), default=0)

    def _producer(self, op: Op) -> Place | None:
        wanted: dict[int | None, list[Span]] = defaultdict(list)
        depths = []
        for result, map in zip(op.results, result_maps(op)):
            for needed, depth in self._needs[result]:
                depths.append(depth)
                for loop, span in zip(map.positions, needed):
                    wanted[loop].append(span)
        if not depths:
            return None
        box = list(spans.whole(extents_of(op)))
        for loop, (_, extent) in enumerate(box):
            if loop in wanted and self.loops:
                span = spans.union(wanted[loop], extent)
                box[loop] = span if self.least_depth((span,)) <= min(depths) else box[loop]
        depth = self.least_depth(tuple(box)) if self.plan.hoisted else min(depths)
        return self._place(op, tuple(box), depth)

    def _place(self, op: Op, box: Box, depth: int) -> Place:
        ranges = {Leaf("i", extent): span for extent, span in zip(extents_of(op), box)}
        carried = len(op.results) if op is self.last and self.accumulates else 0
        reads: list[Read | None] = []
        for number, piece in enumerate(_pieces(op, [leaf.expr for leaf in ranges])):
            if piece is None:
                reads.append(None)
                continue
            shape, guarded = piece.value.shape, bool(piece.bounds)
            if accumulator := bool(carried) and number >= len(op.operands) - carried:
                needed = spans.whole(shape)
            else:
                needed = tuple(spans.reach(i, ranges, n, guarded) for i, n in zip(piece.at, shape))
            self._needs[piece.value].append((needed, 0 if accumulator else depth))
            reads.append(Read(piece, needed, accumulator))
        return Place(op, ranges, depth, tuple(reads))


# Figures


class OpFigures(NamedTuple):
    #: The tiled loops that the op depends on, and the fewest loops inside which it can stand.
    loops: tuple[int, ...]
    depth: int
    #: Iterations of its body, and how many times as many those are as without tiling.
    iterations: int
    recompute: Fraction


@record()
class Figures:
    plan: Plan
    ops: dict[Op, OpFigures]
    #: How many steps the nest has, and how many sets of them write different elements.
    steps: int
    tasks: int
    #: Bytes of all the tiles of one step.
    footprint: int
    #: Bytes read from inputs and written to results. A tile stays in cache until it moves.
    traffic: int
    #: Bytes that producers hand on within the nest, over all steps.
    handed_on: int
    #: False if some tiles were too many and too irregular to count, and so were sampled.
    exact: bool

    @property
    def hoists(self) -> bool:
        """Whether some producer stands outside the innermost loop."""
        return self.plan.hoisted and len({of.depth for of in self.ops.values()}) > 1


class _Meter:
    """Counts the boxes of a nest. Dynamic sizes that are not ``known`` get a typical value."""

    def __init__(self, nest: Nest, known: Mapping[Leaf, Size]) -> None:
        self.nest = nest
        self.values = dict(known)
        self.exact = True
        self.counters = [Leaf("t", self.number(loop.counter.count)) for loop in nest.loops]
        self.values |= {loop.counter: new.expr for loop, new in zip(nest.loops, self.counters)}
        self.seen: dict[tuple[Box, int], Tally] = {}

    def number(self, size: Size) -> int:
        return access.estimate(index.substitute(size, self.values))

    def count(self, box: Box, depth: int | None = None) -> Tally:
        depth = self.nest.least_depth(box) if depth is None else depth
        if (box, depth) not in self.seen:
            shape = spans.shape_of(box)
            for leaf in index.leaves(*shape).difference(self.values):
                self.values[leaf] = access.estimate(leaf.expr)
            shape = [index.substitute(size, self.values) for size in shape]
            self.seen[box, depth] = spans.tally(shape, self.counters[:depth])
            self.exact &= self.seen[box, depth].exact
        return self.seen[box, depth]

    def per_element(self, count: int, shape: Sequence[Size]) -> Fraction:
        volume = self.number(index.product(shape))
        return Fraction(count, volume) if volume > 0 else Fraction(1)


def _held_in_steps(nest: Nest) -> set[Value]:
    """The values that the steps need, unlike those that only start an accumulator."""
    held = set(nest.last.results)
    for place in reversed(nest.places):
        if not held.isdisjoint(place.op.results):
            held.update(read.piece.value for read in place.reads if read and not read.accumulator)
    return held


def _inputs(nest: Nest, held: set[Value]) -> Iterator[tuple[Value, Box, bool]]:
    """The boxes that are read of tensors from outside, and whether the steps hold each."""
    ops = {place.op for place in nest.places}
    boxes: dict[tuple[Value, Box], bool] = {}
    for place in reversed(nest.places):
        in_steps = not held.isdisjoint(place.op.results)
        for piece, box, accumulator in filter(None, place.reads):
            boxes[piece.value, box] = in_steps and not accumulator
    for (value, box), is_held in boxes.items():
        if value.is_tensor and value.owner not in ops and not isinstance(value.kind, Empty):
            yield value, box, is_held


def _op_figures(place: Place, meter: _Meter) -> OpFigures:
    loops = tuple(loop.position for loop in meter.nest.loops_of(place.box))
    iterations = meter.count(place.box, place.depth).total
    recompute = meter.per_element(iterations, extents_of(place.op))
    return OpFigures(loops, meter.nest.least_depth(place.box), iterations, recompute)


def measure(plan: Plan, known: Mapping[Leaf, Size] | None = None) -> Figures:
    """``known`` gives dynamic sizes."""
    nest = Nest(plan)
    meter = _Meter(nest, known or {})
    ops = {place.op: _op_figures(place, meter) for place in nest.places}
    held = _held_in_steps(nest)
    footprint = traffic = handed_on = 0
    for place in nest.places:
        op = place.op
        if isinstance(op.kind, AnyReshape) and op is not nest.last:
            continue
        for result in op.results:
            written, size = place.result_box(result), result.element.bytes
            if op is nest.last:
                # Each visit to a tile but the first reads it back.
                visited = 2 * meter.count(written).total - meter.number(index.product(result.shape))
                traffic += max(visited, 0) * size
            else:
                handed_on += meter.count(written, place.depth).total * size
            if not held.isdisjoint(op.results):
                footprint += meter.count(written).largest * size
        # A body may extract any element, but only one in each iteration.
        traffic += ops[op].iterations * sum(x.element.bytes for x in op.captures if x.is_tensor)
    for value, box, is_held in _inputs(nest, held):
        traffic += meter.count(box).total * value.element.bytes
        if is_held:
            footprint += meter.count(box).largest * value.element.bytes
    summed = summed_loops(nest.last)
    parallel = [c for loop, c in zip(nest.loops, meter.counters) if loop.position not in summed]
    steps = spans.tally([], meter.counters).total
    tasks = spans.tally([], parallel).total
    return Figures(plan, ops, steps, tasks, footprint, traffic, handed_on, meter.exact)


def times_read(plan: Plan, producer: Op) -> list[Fraction]:
    """For each read of ``producer`` by the last op, how often it would be computed for that one."""
    nest = Nest(plan)
    meter, found = _Meter(nest, {}), []
    for (value, _, _), box, accumulator in filter(None, nest.places[-1].reads):
        if value.owner is producer:
            count = meter.count(box, None if plan.hoisted or accumulator else len(nest.loops))
            found.append(meter.per_element(count.total, value.shape))
    return found
