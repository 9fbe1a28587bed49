"""The loop IR: expressions for single elements, and the statements that loop over them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from typing import TypeAlias

import numpy as np

from ircomp.errors import Location, split_sizes
from ircomp.ir import I1, Array, Leaf, ScalarType, Size, Type, Value, index
from ircomp.ir.data import Data
from ircomp.ops.scalar import Scalar
from ircomp.plan.vectors import Axis
from ircomp.records import record
from ircomp.targets.instructions import Instruction

Bounds: TypeAlias = tuple[Size, ...]


class Prepared(Value):
    """A constant in the form that one strategy reads, which takes the place of ``source``."""

    __slots__ = ("prepare", "source")

    def __init__(self, type: Type, source: Value, prepare: Callable[[Data], Data]) -> None:
        super().__init__(type, "prepared")
        self.source, self.prepare = source, prepare


@record(eq=False)
class Buffer:
    """A tensor from outside the dispatch, or else scratch memory that starts at byte ``start``."""

    element: ScalarType
    size: Size
    value: Value | None = None
    start: Size = 0
    #: What an element takes, where that is less than its bytes.
    bits: int | None = None
    #: The loops in whose every step the contents change, and which loads therefore stay inside.
    rewritten_in: tuple[Leaf, ...] = ()

    @property
    def element_bits(self) -> int:
        return self.bits or 8 * self.element.bytes


@record(eq=False)
class Node:
    type: ScalarType

    @property
    def children(self) -> Sequence[Node]:
        return ()

    @property
    def sizes(self) -> Sequence[Size]:
        return ()


@record(eq=False)
class Const(Node):
    data: Array

    @property
    def is_zero(self) -> bool:
        return not any(self.data.tobytes())


@record(eq=False)
class Position(Node):
    """An integer that the index algebra understands."""

    size: Size

    @property
    def sizes(self) -> Sequence[Size]:
        return (self.size,)


@record(eq=False)
class Variable(Node):
    """An accumulator, or with ``value`` a scalar from outside the dispatch."""

    value: Value | None = None


@record(eq=False)
class Load(Node):
    """Memory is touched only where every bound of ``guard`` is at least zero."""

    buffer: Buffer
    offset: Size
    guard: Bounds = ()

    @property
    def sizes(self) -> Sequence[Size]:
        return (self.offset, *self.guard)


@record(eq=False)
class Apply(Node):
    kind: Scalar
    operands: tuple[Node, ...]

    @property
    def children(self) -> Sequence[Node]:
        return self.operands


@record(eq=False)
class Guarded(Node):
    """``inside`` where every bound is at least zero, else ``outside``."""

    bounds: Bounds
    inside: Node
    outside: Node

    @property
    def children(self) -> Sequence[Node]:
        return self.inside, self.outside

    @property
    def sizes(self) -> Sequence[Size]:
        return self.bounds


class Computed(Leaf):
    """An index that comes from data. If it has an extent, ``node`` is clamped to it."""

    __slots__ = ("node",)

    def __init__(self, node: Node, extent: Size | None) -> None:
        super().__init__("computed", extent, nonnegative=extent is not None)
        self.node = node


def from_data(*sizes: Size) -> list[Computed]:
    """The loaded indices that the sizes depend on."""
    return sorted(leaf for leaf in index.leaves(*sizes) if isinstance(leaf, Computed))


def number(type: ScalarType, value: float) -> Const:
    return Const(type, np.asarray(value).astype(type.dtype))


def apply(name: str, *operands: Node, to: ScalarType | None = None) -> Node:
    kind = Scalar(name, to)
    return Apply(kind.result_type([node.type for node in operands]), kind, operands)


def compared(predicate: str, left: Node, right: Node) -> Node:
    """Of two floats."""
    return Apply(I1, Scalar("arith.cmpf", predicate=predicate), (left, right))


def select(condition: Node, if_true: Node, if_false: Node) -> Node:
    return apply("arith.select", condition, if_true, if_false)


def open_bounds(bounds: Sequence[Size]) -> Bounds:
    """The bounds that are not known to hold."""
    return tuple(bound for bound in dict.fromkeys(bounds) if not index.nonnegative(bound))


def guarded(bounds: Sequence[Size], inside: Node, outside: Node) -> Node:
    bounds = open_bounds(bounds)
    if any(index.at_most(bound, -1) for bound in bounds):
        return outside
    if isinstance(inside, Guarded) and _both_zero(inside.outside, outside):
        return Guarded(inside.type, (*bounds, *inside.bounds), inside.inside, outside)
    return Guarded(inside.type, bounds, inside, outside) if bounds else inside


def _both_zero(*nodes: Node) -> bool:
    return all(isinstance(node, Const) and node.is_zero for node in nodes)


def holds(bound: Size) -> Node:
    return guarded([bound], number(I1, True), number(I1, False))


def walk(*roots: Node) -> Iterator[Node]:
    """Every node once, those that compute indices too."""
    seen = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending += node.children
            pending += [leaf.node for leaf in from_data(*node.sizes)]


def children_first(*roots: Node) -> list[Node]:
    """Every node once, after its children. Bodies may be deeper than Python's stack."""
    done: dict[Node, None] = {}
    pending = list(roots)
    while pending:
        if missing := [child for child in pending[-1].children if child not in done]:
            pending += missing
        else:
            done[pending.pop()] = None
    return list(done)


def dependencies(*roots: Node) -> frozenset[Leaf]:
    return index.leaves(*(size for node in walk(*roots) for size in node.sizes))


# Statements


@record()
class Store:
    buffer: Buffer
    offset: Size
    value: Node
    guard: Bounds = ()


@record()
class Failure:
    """How a call can fail. Its status is an input, since repeated layers differ in location."""

    message: str
    location: Location | None

    @staticmethod
    def of(message: str, location: Location | None) -> Failure:
        return Failure(split_sizes(message)[0], location)


@record()
class Check:
    """The kernel fails with ``error`` unless ``condition`` holds."""

    condition: Node
    error: Failure


@record()
class Let:
    """In the statements that follow, ``leaf`` is this index, which must not be negative."""

    leaf: Leaf
    value: Node


@record()
class Loop:
    axis: Axis
    body: Sequence[Statement]


@record()
class When:
    """The body runs if every bound is at least zero."""

    bounds: Bounds
    body: Sequence[Statement]


@record()
class Reduce:
    """The variables start as ``initial``; ``Update`` in the body changes them.

    With ``lanes``, a loop of the body is the vector one: each lane then has its own accumulator,
    and ``combiners`` join them at the end.
    """

    variables: Sequence[Variable]
    initial: Sequence[Node]
    body: Sequence[Statement]
    lanes: int = 1
    combiners: Sequence[str] = ()


@record()
class Update:
    variables: Sequence[Variable]
    values: Sequence[Node]


@record()
class Address:
    buffer: Buffer
    offset: Size


@record()
class StoreAddress:
    """Put ``address`` in a table of pointers; where ``guard`` fails, ``otherwise``."""

    entry: Address
    address: Address
    guard: Bounds = ()
    otherwise: Address | None = None


@record()
class Prefetch:
    """Ask for the memory of one step of a vector loop. It need not exist."""

    address: Address


def prefetches(value: Node, along: Leaf, ahead: dict[Leaf, Size]) -> list[Prefetch]:
    """For what ``value`` reads from outside along a variable: the places further ``ahead``."""
    loads = (node for node in walk(value) if isinstance(node, Load) and node.buffer.value)
    moving = (x for x in loads if along in index.leaves(x.offset) and not from_data(x.offset))
    return [Prefetch(Address(x.buffer, index.substitute(x.offset, ahead))) for x in moving]


@record()
class TileShape:
    """Which matrix kernel is meant."""

    instruction: Instruction
    vectors: int
    #: How the RHS is stored, and the op that widens it for the instruction, if any.
    stored: ScalarType
    extension: str = ""


@record()
class Multiply:
    """Call the matrix kernel on ``rows`` rows of the LHS and ``tiles`` tiles of the RHS."""

    shape: TileShape
    #: The heights of register tile that the rows may need.
    heights: frozenset[int]
    rows: Size
    tiles: Size
    #: Pointers into the LHS: for each of ``segments``, one to each row's ``run`` of elements.
    table: Address
    segments: Size
    run: Size
    table_pitch: Size
    #: The first tile, and the distance of the next. With a step of 0 there is one tile.
    rhs: Address
    rhs_step: Size
    #: Where the sums go, the distance of their rows, and whether they add to what is there.
    sums: Address
    sums_pitch: Size
    accumulate: Size
    #: What to prefetch meanwhile.
    upcoming: Address
    #: The scales of the RHS's groups. The segments are then the groups, and the table has two
    #: pointers for each row: to its levels, and to its scales and offsets.
    scales: Address | None = None

    def arguments(self) -> dict[str, Address | Size | None]:
        """What is passed at run time, by name."""
        return {name: getattr(self, name) for name in MULTIPLY_PARAMETERS}


MULTIPLY_PARAMETERS = {f.name: "i64" if f.type == "Size" else "ptr" for f in fields(Multiply)[2:]}


Statement: TypeAlias = (
    Store | Check | Let | Loop | When | Reduce | Update | StoreAddress | Prefetch | Multiply
)


def through_data(offset: Size) -> frozenset[Leaf]:
    """The loops that reach an offset by way of loaded indices."""
    return dependencies(*(leaf.node for leaf in from_data(offset)))


def evaluated(statement: Statement) -> Sequence[Node]:
    """The expressions that a statement computes, apart from those in its body."""
    match statement:
        case Store() | Let():
            return [statement.value]
        case Check():
            return [statement.condition]
        case Update():
            return statement.values
    return statement.initial if isinstance(statement, Reduce) else ()
