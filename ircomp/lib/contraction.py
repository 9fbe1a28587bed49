"""Products of tensors: einsum and matmul. Narrow floats are summed in f32."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import TypeAlias

from ircomp.analysis.bodies import accumulator_type
from ircomp.ir import AffineMap, Size
from ircomp.lib.formula import compute, multiply_add
from ircomp.lib.reductions import sum_of, widened
from ircomp.lib.tensor import Tensor, broadcast_shape, stretched, structured
from ircomp.ops import build
from ircomp.ops.builder import require

#: A tensor with a label for each axis. Equal labels are the same loop.
Labelled: TypeAlias = tuple[Tensor, Sequence[Hashable]]


def contract(x: Tensor, y: Tensor, maps: Sequence[AffineMap], shape: Sequence[Size]) -> Tensor:
    """The sums of products over the loops that the last map leaves out, in the wide type."""
    require(x.element is y.element, f"cannot multiply {x.value.type} and {y.value.type}")
    zeros = build.full(x.b, shape, accumulator_type(x.element), 0)
    return x.like(compute(x.b, [x.value, y.value], zeros, maps, multiply_add()))


def _arranged(x: Tensor, labels: Sequence[Hashable], wanted: Sequence[Hashable]) -> Tensor:
    """With those labels only: others are summed over, and of a repeated one the diagonal is
    taken."""
    order = list(dict.fromkeys([*wanted, *labels]))
    if order != list(labels):
        shape = [x.shape[labels.index(label)] for label in order]
        (x,) = structured(
            x.b, [(x, AffineMap.select(len(order), map(order.index, labels)))], shape, lambda v: v
        )
    return sum_of(x, range(len(wanted), len(order)), keep=False)


def _product(
    left: Labelled, right: Labelled, wanted: Sequence[Hashable], broadcast_sums: bool
) -> Tensor:
    """In the wide type."""
    b = left[0].b
    both = [label for label in left[1] if label in right[1]]
    loops, sides = list(dict.fromkeys([*wanted, *both])), []
    for x, labels in (left, right):
        kept = [label for label in dict.fromkeys(labels) if label in loops]
        sides.append((_arranged(x, labels, kept), kept))
    extents = {
        label: broadcast_shape(
            b, *([x.shape[own.index(label)]] for x, own in sides if label in own)
        )[0]
        for label in (loops if broadcast_sums else wanted)
    }
    factors, maps = [], []
    for x, labels in sides:
        for axis, label in enumerate(labels):
            x = stretched(x, axis, extents[label]) if label in extents else x
        own = [(label, n) for label, n in zip(labels, x.shape) if n == extents.get(label, n)]
        factors.append(x.reshape([n for _, n in own]))
        maps.append(AffineMap.select(len(loops), [loops.index(label) for label, _ in own]))
    maps.append(AffineMap.select(len(loops), range(len(wanted))))
    return contract(factors[0], factors[1], maps, [extents[label] for label in wanted])


def _sums_alone(operands: Sequence[Labelled], result: Sequence[Hashable]) -> bool:
    """Whether there is an axis that only one operand has, and not the result."""
    counts = Counter(label for _, labels in operands for label in set(labels))
    return any(count == 1 and label not in result for label, count in counts.items())


def einsum(
    operands: Sequence[Labelled],
    result: Sequence[Hashable],
    broadcast_sums: bool = False,
    rounds: bool = True,
) -> Tensor:
    """From left to right, rounded once. Axes of the result are broadcast, and with
    ``broadcast_sums`` so are those that are summed over, which a matmul does not allow. Unless it
    ``rounds``, the result stays in the wide type."""
    first = operands[0][0]
    require(len(set(result)) == len(result), "a label of the result is repeated")
    for x, labels in operands:
        require(len(labels) == x.rank, f"{x.value.type} does not have {len(labels)} axes")
        require(
            x.element is first.element, f"cannot multiply {first.value.type} and {x.value.type}"
        )
    has_steps = len(operands) > 2 or _sums_alone(operands, result)
    rest: list[Labelled] = [(widened(x) if has_steps else x, list(own)) for x, own in operands]
    x, labels = rest.pop(0)
    result = list(result)
    while rest:
        other = rest.pop(0)
        later = {label for _, own in rest for label in own}
        seen = dict.fromkeys([*labels, *other[1]])
        wanted = [label for label in seen if label in later or label in result] if rest else result
        x = _product((x, labels), other, wanted, broadcast_sums)
        labels = wanted
    y = _arranged(x, labels, result)
    return y.to(first.element, first.unsigned) if rounds else widened(y)


def einsum_text(equation: str, tensors: Sequence[Tensor]) -> Tensor:
    """In NumPy's notation."""
    inputs, arrow, output = "".join(equation.split()).partition("->")
    terms = inputs.split(",")
    require(len(terms) == len(tensors), f"'{equation}' does not take {len(tensors)} operands")

    def labels(term: str, hidden: int) -> list[Hashable]:
        before, dots, after = term.partition("...")
        return [*before, *range(-hidden if dots else 0, 0), *after]

    hidden = [x.rank - len(term.replace("...", "")) for x, term in zip(tensors, terms)]
    once = sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1)
    result = labels(output if arrow else "..." + "".join(once), max(hidden))
    operands = [(x, labels(t, n)) for x, t, n in zip(tensors, terms, hidden)]
    given = {label for _, own in operands for label in own}
    require(given.issuperset(result), f"the result of '{equation}' has a label that no operand has")
    return einsum(operands, result, broadcast_sums=True)


def matmul(x: Tensor, y: Tensor, rounds: bool = True) -> Tensor:
    require(x.rank and y.rank, "a matmul needs at least vectors")
    rows, columns = ["m"][: x.rank - 1], ["n"][: y.rank - 1]
    left, right = [*range(2 - x.rank, 0), *rows, "k"], [*range(2 - y.rank, 0), "k", *columns]
    result = [*range(2 - max(x.rank, y.rank), 0), *rows, *columns]
    return einsum([(x, left), (y, right)], result, rounds=rounds)


def linear(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """``x @ weights.T + bias``, rounded once."""
    rows = range(x.rank - 1)
    product = einsum([(x, [*rows, "k"]), (weights, "nk")], [*rows, "n"], rounds=False)
    return (product + widened(bias) if bias else product).to(x.element, x.unsigned)
