"""The algebra of sizes, against Python's own integers."""

import itertools
import math
import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ircomp.ir import Leaf, index

seeded = settings(max_examples=120, derandomize=True, database=None, deadline=None)

#: An extent, a number of either sign, and loop variables with static and dynamic extents.
N, S = Leaf("n"), Leaf("s", nonnegative=False)
I, J, K = Leaf("i", 4), Leaf("j", 6), Leaf("k", N.expr + 1)  # noqa: E741
POINTS = [
    {N: n, S: s, I: i, J: j, K: k}
    for n, s, i, j in itertools.product((0, 1, 5), (-7, 0, 2), (0, 1, 3), (0, 2, 5))
    for k in {0, n // 2, n}
]
#: On sizes, and on numbers.
OPERATIONS = {
    "+": (operator.add,) * 2, "-": (operator.sub,) * 2, "*": (operator.mul,) * 2,
    "//": (operator.floordiv,) * 2, "%": (operator.mod,) * 2,
    "ceildiv": (index.ceildiv, lambda a, b: -(-a // b)),
    "min": (index.minimum, min), "max": (index.maximum, max),
}  # fmt: skip

divisors = st.sampled_from([1, 2, 3, 4, 6, 8, 12, 24, ("+", N, 1), ("*", 2, ("+", N, 1))])
trees = st.recursive(
    st.sampled_from([N, S, I, J, K]) | st.integers(-9, 9),
    lambda part: (
        st.tuples(st.sampled_from(["+", "-", "*", "min", "max"]), part, part)
        | st.tuples(st.just("+"), st.tuples(st.just("*"), part, divisors), part)
        | st.tuples(st.sampled_from(["//", "%", "ceildiv"]), part, divisors)
    ),
    max_leaves=5,
)


def evaluate(tree, point=None):
    """As a size, or at a point as a number."""
    if isinstance(tree, tuple):
        name, left, right = tree
        return OPERATIONS[name][point is not None](evaluate(left, point), evaluate(right, point))
    if isinstance(tree, Leaf):
        return tree.expr if point is None else point[tree]
    return tree


def number(size, point):
    """Without ``substitute``, which simplifies."""

    def atom(x):
        if isinstance(x, Leaf):
            return point[x]
        name = {"floordiv": "//", "mod": "%"}.get(x.operator, x.operator)
        return OPERATIONS[name][1](number(x.left, point), number(x.right, point))

    return sum(scale * math.prod(map(atom, atoms)) for atoms, scale in index.terms_of(size).items())


@seeded
@given(trees)
def test_simplifying_keeps_the_value_and_bounds_hold(tree):
    size = evaluate(tree)
    low, high = index.bound(size, upper=False), index.bound(size, upper=True)
    proved = index.nonnegative(size)
    for point in POINTS:
        value = evaluate(tree, point)
        assert number(size, point) == value
        assert low is None or number(low, point) <= value
        assert high is None or value <= number(high, point)
        assert value >= 0 or not proved
    assert index.substitute(size, POINTS[-1]) == evaluate(tree, POINTS[-1])


@seeded
@given(trees, trees, divisors)
def test_recombining_and_substituting_keep_the_value(tree, other, divisor):
    size, by = evaluate(tree), evaluate(divisor)
    joined = index.recombine(size // by * by + size % by + evaluate(other))
    replaced = index.substitute(size, {S: evaluate(other)})
    stride = index.stride_of(size, S)
    for point in POINTS[::7]:
        value, extra = evaluate(tree, point), evaluate(other, point)
        assert number(joined, point) == value + extra
        assert number(replaced, point) == evaluate(tree, point | {S: extra})
        step = evaluate(tree, point | {S: point[S] + 1}) - value
        assert stride is None or number(stride, point) == step


@settings(seeded, max_examples=30)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=4))
def test_a_position_survives_being_split_into_an_index(shape):
    flat = Leaf("flat", math.prod(shape))
    at = index.delinearize(flat.expr, shape)
    assert index.linearize(at, shape) == (flat.expr if flat.extent > 1 else 0)
    for position in range(flat.extent):
        assert tuple(number(x, {flat: position}) for x in at) == np.unravel_index(position, shape)


def test_a_reshape_and_its_inverse_cancel_for_dynamic_sizes():
    rows = Leaf("rows").expr
    at = tuple(Leaf("i", extent).expr for extent in (rows, 12, 32))
    flat = index.linearize(at, (rows, 12, 32))
    assert index.delinearize(flat, (rows, 384)) == (at[0], at[1] * 32 + at[2])
    assert index.delinearize(flat, (rows, 12, 32)) == at
    assert rows * 12 // 12 == rows
