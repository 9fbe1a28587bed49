"""Arranging loops around a body: their order, the vector loop, and the split into tasks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ircomp.analysis.access import estimate
from ircomp.analysis.bodies import scalar_cost
from ircomp.ir import Leaf, Size, index
from ircomp.loops import nodes
from ircomp.loops.nodes import Loop, Node, Statement
from ircomp.plan.blocking import derived, steps_per_task
from ircomp.targets import Target


@dataclass(frozen=True, slots=True)
class Axis:
    """A ``Loop`` that has no body yet."""

    leaf: Leaf
    low: Size
    high: Size
    aliases: dict[Leaf, Size] = field(default_factory=dict)
    lanes: int = 1
    unroll: int = 1
    tail_lanes: int = 0

    @staticmethod
    def over(leaf: Leaf) -> Axis:
        return Axis(leaf, 0, leaf.count)

    @property
    def is_whole(self) -> bool:
        return self.low == 0 and self.high == self.leaf.extent

    def around(self, body: Sequence[Statement]) -> Loop:
        return Loop(
            self.leaf,
            self.low,
            self.high,
            body,
            self.aliases,
            self.lanes,
            self.unroll,
            self.tail_lanes,
        )


def wrap(axes: Sequence[Axis], body: Sequence[Statement]) -> list[Statement]:
    for axis in reversed(axes):
        body = [axis.around(body)]
    return list(body)


def flattened(leaves: Sequence[Leaf]) -> Axis:
    """One loop that does the work of several."""
    if len(leaves) == 1:
        return Axis.over(leaves[0])
    extents = [leaf.count for leaf in leaves]
    flat = Leaf("flat", index.product(extents))
    return replace(
        Axis.over(flat), aliases=dict(zip(leaves, index.delinearize(flat.expr, extents)))
    )


class Access(NamedTuple):
    offset: Size
    guard: Sequence[Size]
    is_store: bool
    narrow: bool


class Workload:
    """What a body does: its memory accesses and its arithmetic, each with a count."""

    def __init__(self, body: Sequence[Statement], target: Target) -> None:
        self.lanes = target.vector_bytes // 4
        self.accesses: list[tuple[Access, int]] = []
        self.arithmetic = 0
        for statement, count in _leaves(body, 1):
            roots: Sequence[Node] = ()
            if isinstance(statement, nodes.Store):
                self.accesses.append(
                    (Access(statement.offset, statement.guard, True, False), count)
                )
                roots = [statement.value]
            elif isinstance(statement, nodes.Update | nodes.Check):
                roots = (
                    [statement.condition]
                    if isinstance(statement, nodes.Check)
                    else statement.values
                )
            for node in nodes.walk(*roots):
                if isinstance(node, nodes.Load):
                    narrow = node.type.bytes < 4 and node.type.kind != "complex"
                    self.accesses.append((Access(node.offset, node.guard, False, narrow), count))
                self.arithmetic += (
                    count * scalar_cost(node.kind.op) if isinstance(node, nodes.Apply) else 0
                )

    @property
    def instructions(self) -> int:
        return max(1, self.arithmetic + sum(count for _, count in self.accesses))

    def access_cost(self, axis: Axis, lanes: int) -> float:
        """Instructions for the accesses of one hardware vector along ``axis``."""
        lane, extent = Leaf("lane", lanes), axis.leaf.extent
        block = Leaf("block", None if extent is None else index.ceildiv(extent, lanes))
        origin = 0 if axis.low % lanes == 0 else Leaf("origin").expr
        ramp = {axis.leaf: origin + block.expr * lanes + lane.expr}
        ramp |= {leaf: index.substitute(size, ramp) for leaf, size in axis.aliases.items()}
        total, divides = 0.0, False
        for access, count in self.accesses:
            computed = [
                x.node for x in index.leaves(access.offset) if isinstance(x, nodes.Computed)
            ]
            offset = index.substitute(access.offset, ramp)
            stride = index.stride_of(offset, lane)
            if not nodes.dependencies(*computed).isdisjoint(ramp):
                stride = None
            in_words = access.narrow and stride in (2, 4, 8, 16)
            scattered = self.lanes * (1.5 if access.is_store else 1) * (2 if stride is None else 1)
            cost = 0.25 if stride == 0 else 1 if stride == 1 else 2 if in_words else scattered
            guard = [index.substitute(bound, ramp) // lanes for bound in access.guard]
            total += count * cost * (3 if lane in index.leaves(*guard) else 1)
            divides |= bool(axis.aliases) and index.stride_of(offset, block) is None
        return total + 8 * divides  # A flattened loop may have to be taken apart again.

    def cost(self, axis: Axis) -> float:
        """Instructions for one step of ``axis``, if it is the vector loop."""
        span = axis.high - axis.low
        extent = max(1, span if isinstance(span, int) else estimate(axis.leaf.count))
        vectors = -(-extent // self.lanes) + 0.5
        return (self.access_cost(axis, self.lanes) + self.arithmetic) * vectors / extent

    def vectorized(self, axis: Axis, chains: int) -> Axis:
        """``axis`` as the vector loop, up to ``chains`` hardware vectors wide to hide latency."""
        extent, lanes = axis.leaf.extent, self.lanes
        if isinstance(extent, int) and extent < lanes:
            return replace(axis, lanes=1 if extent < 4 else 1 << (extent - 1).bit_length())
        base, span = self.access_cost(axis, lanes), axis.high - axis.low
        gathers = base > 3 * sum(count for _, count in self.accesses)
        for width in (lanes * chains, lanes * chains // 2):
            fits = not any(isinstance(n, int) and n < width for n in (span, extent))
            if width > lanes and fits and not gathers and self.access_cost(axis, width) <= base:
                return replace(axis, lanes=width, tail_lanes=lanes)
        return replace(axis, lanes=lanes)

    def order(self, axes: Sequence[Axis]) -> list[Axis]:
        """Outermost first, by the strides of the first store."""
        stores = [access.offset for access, _ in self.accesses if access.is_store]

        def stride(axis: Axis) -> int:
            offset = index.substitute(stores[0], axis.aliases)
            others = dict.fromkeys(index.leaves(offset), 128) | {
                x: 0 for x in index.leaves(offset) if x.extent
            }
            return abs(
                estimate(
                    index.substitute(offset, others | {axis.leaf: 1})
                    - index.substitute(offset, others)
                )
            )

        return sorted(axes, key=stride, reverse=True) if stores else list(axes)

    def candidates(self, axes: Sequence[Axis]) -> Iterator[list[Axis]]:
        """Loop orders, each with the vector loop last."""
        for position in reversed(range(len(axes))):
            yield [*axes[:position], *axes[position + 1 :], axes[position]]
        for position in reversed(range(len(axes) - 1)):
            inner = axes[position:]
            if all(axis.is_whole and not axis.aliases for axis in inner):
                yield [*axes[:position], flattened([axis.leaf for axis in inner])]

    def best(self, axes: Sequence[Axis]) -> tuple[float, list[Axis]]:
        options = [(self.cost(order[-1]), order) for order in self.candidates(axes)]
        return min(options, key=lambda option: option[0], default=(float(self.instructions), []))


def _leaves(body: Sequence[Statement], count: int) -> Iterator[tuple[Statement, int]]:
    for statement in body:
        if isinstance(statement, Loop | nodes.Reduce | nodes.When):
            steps = estimate(statement.leaf.count) if isinstance(statement, Loop) else 1
            yield from _leaves(statement.body, count * max(1, steps))
        else:
            yield statement, count


def arranged(axes: Sequence[Axis], body: Sequence[Statement], target: Target) -> list[Axis]:
    """Independent loops in a good order, with the innermost as a vector."""
    work = Workload(body, target)
    _, order = work.best(work.order(axes))
    reduces = any(isinstance(statement, nodes.Reduce) for statement in body)
    # Sums and polynomials wait on themselves. Large bodies have other work to do meanwhile.
    chains = 4 if reduces or 10 < work.arithmetic < 80 else 2 if work.arithmetic < 80 else 1
    return [*order[:-1], *(work.vectorized(axis, chains) for axis in order[-1:])]


def nest(axes: Sequence[Axis], body: Sequence[Statement], target: Target) -> list[Statement]:
    return wrap(arranged(axes, body, target), body)


def shared_out(
    axes: Sequence[Axis], work: Size, task: Leaf, target: Target
) -> tuple[list[Axis], Size]:
    """Give each task a part of the outer loops, of whose body each step takes ``work``.
    Returns the loops of one task, and the number of tasks."""
    if not axes:
        return [], 1
    count = 1
    while count < len(axes) and axes[count].lanes == 1 and not axes[count].aliases:
        steps = index.product(axis.high for axis in axes[:count])
        if isinstance(steps, int) and steps >= 16:
            break
        count += 1
    outer = flattened([axis.leaf for axis in axes[:count]]) if count > 1 else axes[0]
    inner = index.product(axis.high for axis in axes[count:])
    chunk = steps_per_task(
        outer.high, inner * work // max(axis.lanes for axis in axes) + 1, outer.lanes, target
    )
    if chunk is None:
        return list(axes), 1
    low = task.expr * chunk
    part = replace(outer, low=low, high=index.minimum(low + chunk, outer.high))
    return [part, *axes[count:]], derived(index.ceildiv(outer.high, chunk))
