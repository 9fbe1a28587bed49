"""The sizes of a deep network: each question about them takes few steps, and its answer holds."""

import sys
from contextlib import contextmanager
from functools import cache

from hypothesis import example, given, settings
from hypothesis import strategies as st

from ircomp.ir import Leaf, index

#: Calls within the algebra for all the questions about one layer, however deep it lies.
STEPS_PER_LAYER = 6000
HEIGHTS = [0, 1, 7, 32, 225, 640, 1023]

small = st.integers(1, 4)
layers = st.one_of(
    st.tuples(st.just("stride"), st.integers(1, 7), small, st.integers(0, 3)),
    st.tuples(st.just("ceil pool"), small, small),
    st.tuples(st.just("pad"), st.integers(-2, 6)),
    st.tuples(st.just("pad to a multiple"), st.sampled_from([2, 7, 32])),
    st.tuples(st.just("resize"), small, small),
    st.tuples(st.sampled_from(["crop to", "grow to", "concatenate"]), st.integers(0, 99)),
)


def following(sizes, layer, least, greatest):
    """The size after ``layer``, of symbols or of numbers. A skip connection names an earlier one."""
    size = sizes[-1]
    match layer:
        case "stride", window, stride, padding:
            return greatest((size + 2 * padding - window) // stride + 1, 0)
        case "ceil pool", window, stride:
            return (size - window + stride - 1) // stride + 1
        case "pad", padding:
            return size + padding
        case "pad to a multiple", multiple:
            return size + (multiple - size % multiple) % multiple
        case "resize", up, down:
            return size * up // down
        case "crop to", earlier:
            return least(size, sizes[earlier % len(sizes)])
        case "grow to", earlier:
            return greatest(size, sizes[earlier % len(sizes)])
        case "concatenate", earlier:
            return (size + sizes[earlier % len(sizes)]) // 2


def evaluator(point):
    """Without ``substitute``, which simplifies."""

    @cache
    def atom(x):
        if isinstance(x, Leaf):
            return point[x]
        return index.OPERATORS[x.operator](number(x.left), number(x.right))

    def number(size):
        return sum(n * index.product(map(atom, xs)) for xs, n in index.terms_of(size).items())

    return number


@contextmanager
def at_most_steps(limit):
    """It raises at the limit, so a question that would take for ever fails at once."""
    steps = 0

    def count(frame, event, _):
        nonlocal steps
        steps += event == "call" and frame.f_code.co_filename == index.__file__
        assert steps <= limit

    sys.setprofile(count)
    try:
        yield
    finally:
        sys.setprofile(None)


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.lists(layers, min_size=8, max_size=60))
@example([("stride", 3, 2, 1), ("resize", 2, 1), ("crop to", 1), ("ceil pool", 3, 2)] * 50)
def test_questions_take_few_steps_and_their_answers_hold(chain):
    height = Leaf("height")
    sizes, numbers = [height.expr], {n: [n] for n in HEIGHTS}
    evaluators = {n: evaluator({height: n}) for n in HEIGHTS}
    for layer in chain:
        with at_most_steps(STEPS_PER_LAYER):
            size = following(sizes, layer, index.minimum, index.maximum)
            earlier = [len(sizes) - 1, len(sizes) // 2, 0]
            smaller = [n for n in earlier if index.at_most(size, sizes[n])]
            larger = [n for n in earlier if index.at_most(sizes[n], size)]
            is_size = index.nonnegative(size)
            # What the loops ask: whether a window stays inside, and where a flat position lies.
            row, column = Leaf("row", size), Leaf("column", size)
            is_inside = index.at_most(2 * row.expr + 1, sizes[-1])
            place = index.delinearize(row.expr * size + column.expr, [size, size])
        sizes.append(size)
        for n, known in numbers.items():
            known.append(value := following(known, layer, min, max))
            assert evaluators[n](size) == value
            assert all(value <= known[x] for x in smaller)
            assert all(value >= known[x] for x in larger)
            assert value >= 0 or not is_size
            if value > 0:
                assert 2 * value - 1 <= known[-2] or not is_inside
                number = evaluator({height: n, row: value - 1, column: value // 2})
                assert list(map(number, place)) == [value - 1, value // 2]


def test_what_strides_keep_is_known():
    """Not to know is always safe, but it costs a check or a guard at run time."""
    size = first = Leaf("height").expr
    for _ in range(20):
        after = (size + 2 - 3) // 2 + 1
        assert index.nonnegative(after) and index.at_most(after, size)
        assert index.at_most(2 * Leaf("row", after).expr + 1, size)
        size = after
    assert size == index.ceildiv(first, 2**20)
