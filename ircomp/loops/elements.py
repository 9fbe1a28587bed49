"""From the ops of a dispatch to one expression for an element.

Fusion happens here: asking for an element of a value asks for the elements that it is made of,
down to loads. Data movement leaves nothing behind but index arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from ircomp.analysis import access
from ircomp.analysis.bodies import needed_ops
from ircomp.errors import Error
from ircomp.ir import INDEX, Op, Size, Value, index
from ircomp.ir.core import symbol_of
from ircomp.ir.machine_integers import may_wrap
from ircomp.loops import nodes
from ircomp.loops.nodes import Apply, Bounds, Buffer, Check, Const, Load, Node, Position
from ircomp.ops import scalar
from ircomp.ops.control import Assert
from ircomp.ops.movement import Index, Movement, Piece
from ircomp.ops.scalar import AffineApply, Constant, Poison, Scalar, is_wide_integer
from ircomp.ops.structured import Generic, LoopIndex, generic_of
from ircomp.ops.tensor import Dim, Empty, Extract
from ircomp.plan.memory import stored_bits
from ircomp.targets import Options


class Elements:
    def __init__(self, ops: Sequence[Op], options: Options) -> None:
        self.ops = ops
        self.inside = set(ops)
        self.options = options
        #: Values that are at hand, rather than computed where they are read.
        self.provided: dict[Value, Callable[[Index, Bounds], Node]] = {}
        self._known: dict[Hashable, Node] = {}
        self._buffers: dict[Value, Buffer] = {}

    def buffer(self, value: Value) -> Buffer:
        if value not in self._buffers:
            size = index.product(value.shape)
            self._buffers[value] = Buffer(value.element, size, value, bits=stored_bits(value))
        return self._buffers[value]

    def provide(self, value: Value, element: Callable[[Index, Bounds], Node]) -> None:
        self.provided[value] = element
        self._known.clear()

    def provide_node(self, value: Value, node: Node) -> None:
        """For a value of which only one element can be meant."""
        self.provide(value, lambda at, guard: node)

    def at(self, value: Value, at: Index = (), guard: Bounds = ()) -> Node:
        """An element. ``at`` may be out of range wherever ``guard`` fails."""
        key = (value, at, guard)
        if key not in self._known:
            self._known[key] = self._element(value, at, guard)
        return self._known[key]

    def _element(self, value: Value, at: Index, guard: Bounds) -> Node:
        op = value.owner
        if value in self.provided:
            return self.provided[value](at, guard)
        if not value.is_tensor:
            return self._outer_scalar(value)
        if 0 in value.shape or isinstance(value.kind, Empty):
            return nodes.number(value.element, 0)
        if op is None or op not in self.inside:
            return Load(value.element, self.buffer(value), index.linearize(at, value.shape), guard)
        if isinstance(op.kind, Generic):
            loops = access.loops_at(op, value, at)
            yielded = op.regions[0].results[op.results.index(value)]
            return self.body(op, loops, [yielded], guard)[0]
        if isinstance(op.kind, Movement):
            return self._first_of(op.kind.pull(op, at), guard)
        raise Error(f"{op.kind.name} cannot be compiled inside a dispatch", op.location)

    def _first_of(self, pieces: Sequence[Piece], guard: Bounds) -> Node:
        first, *others = pieces
        bounds = nodes.open_bounds(first.bounds) if others else ()
        if any(index.at_most(bound, -1) for bound in bounds):
            return self._first_of(others, guard)
        inside = self.at(first.value, first.at, guard + bounds)
        if not bounds:
            return inside
        failed = (-bounds[0] - 1,) if len(bounds) == 1 else ()
        return nodes.guarded(bounds, inside, self._first_of(others, guard + failed))

    def _outer_scalar(self, value: Value) -> Node:
        op = value.owner
        if op and isinstance(op.kind, Constant | Poison):
            return self._scalar(op, self.at, (), ())
        if is_wide_integer(value.type) and (
            value.type is INDEX or scalar.made_of_extents(value.size)
        ):
            symbol = index.as_atom(value.size)
            if getattr(symbol, "source", None) is not value or op not in self.inside:
                return Position(value.element, value.size)
        if op and op in self.inside:
            return self._scalar(op, self.at, (), ())
        return nodes.Variable(value.element, value)

    def body(
        self,
        op: Op,
        loops: Index,
        wanted: Sequence[Value],
        guard: Bounds = (),
        accumulators: Sequence[Node] = (),
    ) -> list[Node]:
        """Some values of a structured op's body, at one point of its loops."""
        kind, (block,) = generic_of(op), op.regions
        local: dict[Value, Node] = dict(zip(block.args[kind.inputs :], accumulators))
        operands = dict(zip(block.args, zip(op.operands, kind.maps)))

        def get(value: Value) -> Node:
            if value not in local and value in operands:
                operand, map = operands[value]
                return self.at(operand, map(loops), guard)
            return local.get(value) or self.at(value)

        for inner in needed_ops(block, wanted):
            local[inner.result] = self._scalar(inner, get, loops, guard)
        return [get(value) for value in wanted]

    def checks(self, op: Op, loops: Index, accumulators: Sequence[Node] = ()) -> list[Check]:
        asserts = [
            (inner.operands[0], nodes.Failure.of(inner.kind.message, inner.location))
            for block in op.regions
            for inner in block.ops
            if isinstance(inner.kind, Assert)
        ]
        if not asserts:
            return []
        conditions = self.body(op, loops, [value for value, _ in asserts], (), accumulators)
        return [Check(condition, error) for condition, (_, error) in zip(conditions, asserts)]

    def _scalar(self, op: Op, get: Callable[[Value], Node], loops: Index, guard: Bounds) -> Node:
        type = op.result.element
        match kind := op.kind:
            case Constant():
                return Position(type, int(kind.data)) if _is_small(kind) else Const(type, kind.data)
            case Poison():
                poisoned = self.options.poison_padding
                return Const(type, scalar.poison_data(type)) if poisoned else nodes.number(type, 0)
            case LoopIndex():
                return Position(type, loops[kind.loop])
            case Dim():
                return Position(type, op.result.size)
            case AffineApply():
                return Position(type, kind.apply([_as_size(get(v)) for v in op.operands]))
            case Extract():
                source, *at = op.operands
                places = clamped_index(list(map(get, at)), source.shape)
                exists = nodes.open_bounds([extent - 1 for extent in source.shape])
                element = self.at(source, places, guard + exists)
                return nodes.guarded(exists, element, nodes.number(type, 0))
            case Scalar():
                return simplified(kind, [get(value) for value in op.operands])
        raise Error(f"{kind.name} cannot be compiled inside a dispatch", op.location)


def is_implicit(value: Value) -> bool:
    """Whether a scalar is known wherever it is read, as a constant or in terms of other symbols."""
    if isinstance(value.kind, Constant | Poison):
        return True
    if not is_wide_integer(value.type):
        return False
    is_symbolic = value.type is INDEX or scalar.made_of_extents(value.size)
    return is_symbolic and not symbol_of(value.size, value)


def _is_small(constant: Constant) -> bool:
    return is_wide_integer(constant.type) and abs(int(constant.data)) < scalar.LARGEST_COEFFICIENT


def _as_size(node: Node) -> Size:
    return node.size if isinstance(node, Position) else nodes.Computed(node, None).expr


def _clamped(node: Node, extent: Size) -> Size:
    if extent == 1:
        return 0
    if isinstance(node, Position) and all(x.nonnegative for x in nodes.from_data(node.size)):
        # An empty tensor is not read, so a remainder by its extent needs no clamp.
        is_inside = index.at_most(node.size + 1, index.maximum(extent, 1))
        return index.maximum(node.size, 0) if is_inside else index.clamp(node.size, extent - 1)
    low = nodes.apply("arith.minsi", node, Position(node.type, extent - 1))
    return nodes.Computed(nodes.apply("arith.maxsi", low, Position(node.type, 0)), extent).expr


def clamped_index(at: Sequence[Node], shape: Sequence[Size]) -> Index:
    return tuple(map(_clamped, at, shape))


def simplified(kind: Scalar, operands: Sequence[Node]) -> Node:
    """``kind`` applied, with integer arithmetic on positions kept in the index algebra."""
    type = kind.result_type([node.type for node in operands])
    sizes = [node.size for node in operands if isinstance(node, Position)]
    if len(sizes) == len(operands):
        trusted = scalar.made_of_extents(*sizes)
        if (size := kind.symbolic(sizes, trusted)) is not None:
            return Position(type, size)
        if kind.op == "arith.cmpi" and trusted:
            if (outcome := kind.decide(*sizes)) is not None:
                return nodes.number(type, outcome)
            below = sizes[1] - sizes[0] - 1
            if kind.predicate in ("slt", "sge") and not may_wrap(below):
                return nodes.holds(below if kind.predicate == "slt" else -below - 1)
    first = operands[0]
    if kind.op == "arith.select" and isinstance(first, Const):
        return operands[1] if first.data else operands[2]
    if kind.op == "arith.select" and isinstance(first, nodes.Guarded):
        sides = [isinstance(side, Const) and bool(side.data) for side in first.children]
        if sides == [True, False] and isinstance(first.outside, Const):
            return nodes.guarded(first.bounds, operands[1], operands[2])
    return Apply(type, kind, tuple(operands))
