"""Whether a schedule is a product, a softmax of its scores, and a product with those weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ircomp.analysis.bodies import combiner, has_windows, is_matrix_product, is_reduction
from ircomp.ir import F32, F64, Leaf, Op, Size, Value, index
from ircomp.loops import nodes
from ircomp.loops.elements import Elements
from ircomp.loops.nodes import Apply, Bounds, Buffer, Const, Load, Node, Variable
from ircomp.ops.movement import Index, Piece
from ircomp.ops.structured import generic_of
from ircomp.plan.schedule import Schedule, Stage, plain_index
from ircomp.records import record
from ircomp.targets import Options

_CASTS = "arith.extf", "arith.truncf"


@record()
class Softmax:
    """``root`` sums ``exp(score - maximum) * value`` along the keys, where a score is any function
    of one element of ``product``. The sum of the exponentials is ``total``."""

    product: Stage
    maximum: Stage
    total: Stage
    root: Stage
    #: Which factor of the root the weights are.
    weights: int
    #: Whether the weights are divided by the total, and whether NaN then becomes zero.
    is_divided: bool
    clears_nan: bool
    #: Whether a row of minus infinity has that as its maximum, and so gets weights of NaN.
    is_nan_if_blind: bool

    @property
    def key(self) -> Leaf:
        (key,) = self.product.free.values()
        return key

    def keep_products(self, elements: Elements, buffer: Buffer, origin: Size = 0) -> None:
        _keep_products(self.product, elements, buffer, origin)

    def score(self, elements: Elements, key: Size, guard: Bounds = ()) -> Node:
        return _term(self.maximum, elements, key, guard)

    def value(self, elements: Elements) -> Node:
        """What the weight of ``key`` is multiplied with."""
        return _operand(self.root, 1 - self.weights, elements, self.key.expr)

    def queries_and_keys(self, elements: Elements) -> list[Node]:
        op, point = self.product.op, self.product.point
        return [elements.at(op.operands[n], generic_of(op).maps[n](point)) for n in (0, 1)]


def reads_products(node: Node) -> bool:
    """They are all that a score reads from scratch memory."""
    return any(isinstance(x, Load) and not x.buffer.value for x in nodes.walk(node))


def keys_per_step(stage: Stage) -> Size:
    """Of a reduction's outermost loop."""
    return index.product(leaf.count for leaf in stage.summed[1:])


def _keep_products(product: Stage, elements: Elements, buffer: Buffer, origin: Size = 0) -> None:
    """The current row's lie in ``buffer``, with that of key 0 at ``origin``."""
    (axis,), result = product.free, product.op.result

    def load(at: Index, guard: Bounds) -> Node:
        place = plain_index(product.op, product.unpack, Piece(result, at))
        return Load(buffer.element, buffer, origin + place[axis])

    elements.provide(result, load)


def _point(stage: Stage, key: Size) -> Index:
    """Of a reduction along the keys, which may be tiled."""
    digits = index.delinearize(key, [leaf.count for leaf in stage.summed])
    return tuple(index.substitute(at, dict(zip(stage.summed, digits))) for at in stage.point)


def _term(stage: Stage, elements: Elements, key: Size, guard: Bounds = ()) -> Node:
    found = combiner(stage.op)
    assert found
    return elements.body(stage.op, _point(stage, key), [found[1]], guard)[0]


def _operand(stage: Stage, number: int, elements: Elements, key: Size) -> Node:
    at = generic_of(stage.op).maps[number](_point(stage, key))
    return elements.at(stage.op.operands[number], at)


def _operands(node: Node, name: str, predicate: str | None = None) -> Sequence[Node]:
    """Those of ``node``, if it is that op."""
    is_it = isinstance(node, Apply) and node.kind.op == name
    if not isinstance(node, Apply) or not is_it or predicate not in (None, node.kind.predicate):
        return ()
    return node.operands


def _is_zero(node: Node) -> bool:
    return isinstance(node, Const) and float(node.data) == 0


def _uncast(node: Node) -> Node:
    while isinstance(node, Apply) and node.kind.op in _CASTS:
        (node,) = node.operands
    return node


def _same(one: Node, other: Node) -> bool:
    def own(node: Node) -> tuple[object, ...]:
        data = node.data.tobytes() if isinstance(node, Const) else None
        return node.type, data, *node.sizes, *(getattr(node, x, None) for x in ("kind", "buffer"))

    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, Variable) and isinstance(other, Variable):
        return one.value is not None and one.value is other.value
    return own(one) == own(other) and all(map(_same, one.children, other.children))


def _without_nan(node: Node) -> Node | None:
    """``x``, if the node is ``select(isnan(x), 0, x)``."""
    if not (operands := _operands(node, "arith.select")):
        return None
    test, if_true, if_false = operands
    negation = _operands(test, "arith.xori")
    if negation and isinstance(negation[1], Const) and negation[1].data:
        test, if_true, if_false = negation[0], if_false, if_true
    for predicates, kept, other in ("oeq ord", if_true, if_false), ("une uno", if_false, if_true):
        compared = [x for name in predicates.split() for x in _operands(test, "arith.cmpf", name)]
        if compared and _is_zero(other) and all(_same(_uncast(x), _uncast(kept)) for x in compared):
            return kept
    return None


def _is_exponential(node: Node, score: Node, peak: Node) -> bool:
    exponent = _operands(node, "math.exp")
    difference = _operands(exponent[0], "arith.subf") if exponent else ()
    return bool(difference) and difference[1] is peak and _same(difference[0], score)


def _sums_keys(stage: Stage, key: Leaf, *names: str) -> bool:
    found = combiner(stage.op) if len(stage.op.results) == 1 else None
    step = keys_per_step(stage)
    if not found or found[0] not in names or not stage.summed or not isinstance(step, int):
        return False
    return step > 0 and stage.summed[0].count == index.ceildiv(key.count, step)


def _is_padded_with(number: float, term: Callable[[Size], Node], stage: Stage, key: Leaf) -> bool:
    """Whether a reduction's ``term`` is this number past the last key, if its loops go so far."""
    if index.product(leaf.count for leaf in stage.summed) == key.count:
        return True
    padding = _uncast(term(key.count + Leaf("beyond").expr))
    return isinstance(padding, Const) and float(padding.data) == number


def _reaches_results(plan: Schedule, ops: Sequence[Op], product: Stage, total: Stage) -> bool:
    """Whether the scores or their maximum get there otherwise than through the two sums."""
    derived: set[Value] = {product.op.result}
    for op in ops:
        if op is not total.op and op is not plan.root.op and not derived.isdisjoint(op.inputs):
            derived.update(op.results)
    return not derived.isdisjoint(plan.reached)


def _four_stages(plan: Schedule, ops: Sequence[Op]) -> tuple[Stage, Stage, Stage, Stage] | None:
    """A product, and then a maximum, a sum and another product, all along the first's columns."""
    stages, root = [stage for stage in plan.stages if is_reduction(stage.op)], plan.root
    if len(stages) != 3 or len(stages[0].free) != 1 or stages[1].free or stages[2].free:
        return None
    product, maximum, total = stages
    (key,) = product.free.values()
    element = root.op.result.element
    if (
        element not in (F32, F64)
        or any(not is_matrix_product(x.op) or has_windows(x.op) for x in (product, root))
        or any(x.op.result.element is not element for x in (maximum, total))
        or not _sums_keys(maximum, key, "arith.maximumf", "arith.maxnumf")
        or not all(_sums_keys(x, key, "arith.addf") for x in (total, root))
        or _reaches_results(plan, ops, product, total)
    ):
        return None
    return product, maximum, total, root


def as_softmax(plan: Schedule, ops: Sequence[Op], options: Options) -> Softmax | None:
    if not (stages := _four_stages(plan, ops)):
        return None
    product, maximum, total, root = stages
    (key,) = product.free.values()
    element = root.op.result.element
    elements = Elements(ops, options)
    peak = Variable(element)
    divisor = Variable(element)
    products = Buffer(product.op.result.element, key.count)
    _keep_products(product, elements, products)
    elements.provide_node(maximum.op.result, peak)
    elements.provide_node(total.op.result, divisor)
    least, *zeros = (_operand(x, -1, elements, 0) for x in (maximum, total, root))
    if not isinstance(least, Const) or not least.data <= np.finfo(element.dtype).min:
        return None
    score = _term(maximum, elements, key.expr)
    read = {x.offset for x in nodes.walk(score) if isinstance(x, Load) and x.buffer is products}
    if read != {key.expr} or not all(map(_is_zero, zeros)):
        return None
    factors = [_operand(root, number, elements, key.expr) for number in (0, 1)]
    weights = 0 if reads_products(factors[0]) else 1
    value = factors[1 - weights]
    weight = _uncast(factors[weights])
    if reads_products(value) or not {peak, divisor}.isdisjoint(nodes.walk(value)):
        return None
    if not (
        _is_padded_with(-np.inf, partial(_term, maximum, elements), maximum, key)
        and _is_padded_with(0, partial(_term, total, elements), total, key)
        and _is_padded_with(0, partial(_operand, root, weights, elements), root, key)
    ):
        return None
    cleared = _without_nan(weight)
    weight = _uncast(cleared or weight)
    quotient = _operands(weight, "arith.divf")
    if (quotient and quotient[1] is not divisor) or (cleared and not quotient):
        return None
    exponentials = quotient[0] if quotient else weight, _term(total, elements, key.expr)
    if not all(_is_exponential(node, score, peak) for node in exponentials):
        return None
    is_infinite = bool(np.isinf(least.data))
    return Softmax(
        product, maximum, total, root, weights, bool(quotient), bool(cleared), is_infinite
    )
