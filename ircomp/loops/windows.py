"""Loops for overlapping windows, as in a depthwise convolution or a pooling.

A few neighbouring windows are reduced at once, so that each element is loaded once for all of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ircomp.analysis.access import as_int, estimate
from ircomp.host import CACHE_LINE
from ircomp.ir import INDEX, Leaf, Size, index
from ircomp.loops import nests, nodes
from ircomp.loops.nodes import (
    Address,
    Bounds,
    Const,
    Guarded,
    Let,
    Load,
    Loop,
    Node,
    Position,
    Prefetch,
    Reduce,
    Store,
    Update,
    Variable,
    When,
)
from ircomp.loops.work import Body, Nest
from ircomp.plan.vectors import Axis, Windows
from ircomp.records import record
from ircomp.targets import Target


@record()
class Terms:
    """What a reduction combines, with the scalar op ``name``."""

    name: str
    identity: Const
    summed: Sequence[Leaf]
    #: A term, with some variables replaced.
    at: Callable[[dict[Leaf, Size]], Node]
    #: The epilogue, given the combination of all terms.
    done: Callable[[Node], Body]


def _assuming(term: Node, bounds: Bounds, hold: bool) -> Node:
    """``term`` where all of these bounds hold, or else where one of them fails."""
    new: dict[Node, Node] = {}

    def rebuilt(node: Node) -> Node:
        if isinstance(node, nodes.Apply):
            return replace(node, operands=tuple(new[x] for x in node.operands))
        if isinstance(node, Load) and hold:
            return replace(node, guard=tuple(bound for bound in node.guard if bound not in bounds))
        if not isinstance(node, Guarded):
            return node
        if not hold and set(bounds) <= set(node.bounds):
            return node.outside
        others = [bound for bound in node.bounds if not hold or bound not in bounds]
        return nodes.guarded(others, new[node.inside], new[node.outside])

    for node in nodes.children_first(term):
        new[node] = rebuilt(node)
    return new[term]


class _SideBySide:
    def __init__(self, windows: Windows, terms: Terms, target: Target) -> None:
        self.windows, self.terms, self.target = windows, terms, target
        self.row, self.tap = windows.row.leaf, windows.tap
        self.lines = [leaf for leaf in terms.summed if leaf is not self.tap]
        self.count = windows.together
        self.first = Leaf("first", windows.row.high - self.count + 1)
        self.term = terms.at({})
        self.loads = [x for x in nodes.walk(self.term) if isinstance(x, Load)]
        self.borders = self._borders()

    def _borders(self) -> Bounds:
        """The bounds by which whole lines of a window lie in the padding, if its terms are then
        the same for neighbouring windows."""
        if len(self.lines) != 1 or not isinstance(self.term, nodes.Apply | Guarded):
            return ()
        (line,), inner = self.lines, {self.row, self.tap, self.windows.columns.leaf}
        guards = (x.bounds for x in nodes.walk(self.term) if isinstance(x, Guarded))
        found = tuple(
            bound
            for bound in dict.fromkeys(bound for bounds in guards for bound in bounds)
            if index.stride_of(bound, line) in (1, -1)
            and inner.isdisjoint(index.leaves(bound))
            and not nodes.from_data(bound)
        )
        guarded = (x for x in self.loads if not set(found).isdisjoint(x.guard))
        stays_in_loop = all(line in index.leaves(x.offset) for x in guarded)
        outside = _assuming(self.term, found, hold=False)
        is_shared = self.row not in nodes.dependencies(outside) and not any(
            isinstance(x, Load | Guarded) and line in index.leaves(*_bounds_of(x))
            for x in nodes.walk(outside)
        )
        return found if stays_in_loop and is_shared else ()

    def _inside(self, line: Leaf) -> Axis:
        """The lines of a window that lie within the borders."""
        low: Size = 0
        high = line.count
        for bound in self.borders:
            at_zero = index.substitute(bound, {line: 0})
            if index.stride_of(bound, line) == 1:
                low = index.maximum(low, -at_zero)
            else:
                high = index.minimum(high, at_zero + 1)
        low = index.minimum(low, line.count)
        return Axis(line, low, index.maximum(high, low))

    def _update(self, total: Variable, term: Node) -> Update:
        return Update([total], [nodes.apply(self.terms.name, total, term)])

    def _padding(self, total: Variable) -> Reduce:
        """The terms of the other lines. They count, since zero times NaN is NaN."""
        (line,) = self.lines
        inside = self._inside(line)
        step = Leaf("padded", line.count)
        others = Axis(
            step, 0, line.count - inside.span, {line: (inside.high + step.expr) % line.count}
        )
        taps = replace(Axis.over(self.tap), unroll=as_int(self.tap.count))
        term = _assuming(self.term, self.borders, hold=False)
        body = nests.wrap([others, taps], [self._update(total, term)])
        return Reduce([total], [self.terms.identity], body)

    def _one_line(self, totals: Sequence[Variable]) -> Body:
        """In the order of the elements, so that each needs a register only for a moment."""
        sliding = next(x for x in self.loads if {self.row, self.tap} <= index.leaves(x.offset))
        step, gap = (
            estimate(index.stride_of(sliding.offset, x) or 0) for x in (self.row, self.tap)
        )
        pairs = [(n, tap) for n in range(self.count) for tap in range(as_int(self.tap.count))]
        pairs.sort(key=lambda pair: pair[0] * step + pair[1] * gap)
        places = ({self.row: self.first.expr + n, self.tap: tap} for n, tap in pairs)
        terms = (_assuming(self.terms.at(place), self.borders, hold=True) for place in places)
        return [self._update(totals[n], term) for (n, _), term in zip(pairs, terms)]

    def _prefetches(self, access: Load | Store) -> Iterator[Prefetch]:
        """The next windows' part of a large tensor, from end to end as the columns go by. The
        hardware does not foresee so many short runs."""
        columns, element = self.windows.columns, access.buffer.element
        step = index.stride_of(access.offset, self.row)
        is_large = not index.at_most(access.buffer.size * element.bytes, self.target.l2_bytes)
        is_dense = index.stride_of(access.offset, columns.leaf) == 1 and isinstance(step, int)
        if not (is_large and is_dense and access.buffer.value and isinstance(columns.high, int)):
            return
        share = as_int(step or 0) // columns.high * self.count
        ahead = {
            self.row: self.first.expr + self.count,
            self.tap: self.tap.count - 1,
            columns.leaf: 0,
        }
        block, lane = columns.leaf.expr // columns.lanes, columns.leaf.expr % columns.lanes
        start = index.substitute(access.offset, ahead) + block * columns.lanes * share + lane
        distance = max(columns.lanes, CACHE_LINE // element.bytes)
        for line in range(0, min(share, 2 * self.count) * columns.lanes, distance):
            yield Prefetch(Address(access.buffer, start + line))

    def together(self) -> Body:
        terms, type = self.terms, self.terms.identity.type
        totals = [Variable(type) for _ in range(self.count)]
        start: Node = terms.identity
        body: Body = []
        lines = [Axis.over(line) for line in self.lines]
        if self.borders:
            start = Variable(type)
            body.append(self._padding(start))
            lines = [self._inside(*self.lines)]
        fetches = (
            x
            for load in self.loads
            if not nodes.from_data(load.offset)
            for x in self._prefetches(load)
        )
        summing = nests.wrap(lines, [*fetches, *self._one_line(totals)])
        body.append(Reduce(totals, [start] * self.count, summing))
        for n, total in enumerate(totals):
            at = self.first.expr + n
            epilogue = terms.done(total)
            body.append(Loop(Axis(self.row, at, at + 1), epilogue))
        stores = (x for x in epilogue if isinstance(x, Store))
        return [*body, *(x for store in stores for x in self._prefetches(store))]


def _bounds_of(node: Load | Guarded) -> Bounds:
    return node.guard if isinstance(node, Load) else node.bounds


def side_by_side(windows: Windows, terms: Terms, alone: Body, target: Target) -> Nest:
    """The last group overlaps the one before it. Only a row that is shorter than a group has its
    windows reduced each ``alone``."""
    loops = _SideBySide(windows, terms, target)
    row = windows.row
    columns = windows.columns
    group = Leaf("group", index.ceildiv(row.high, loops.count))
    spare = row.high - loops.count
    first = index.minimum(group.expr * loops.count, spare)
    # A variable of its own keeps the loads inside the branch below.
    body: Body = [Let(loops.first, Position(INDEX, first)), Loop(columns, loops.together())]
    if not index.nonnegative(spare):
        body = [When((spare,), body), When((-spare - 1,), nests.wrap([row, columns], alone))]
    return Nest([*windows.outer, Axis.over(group)], body)
