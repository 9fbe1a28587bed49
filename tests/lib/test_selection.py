"""Top-k and sorts by value, against NumPy's stable sort."""

import numpy as np
import pytest
from lib_programs import assert_gives, check, module_for

import ircomp
from ircomp import lib


def data(shape, dtype, kind="spread"):
    rng = np.random.default_rng(shape)
    if kind == "ties":
        return rng.integers(0, 3, shape).astype(dtype)
    if np.dtype(dtype).kind != "f":
        limits = np.iinfo(dtype)
        extremes = np.array([limits.min, limits.max], dtype)
        x = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    else:
        extremes = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], dtype)
        x = rng.standard_normal(shape).astype(dtype)
    return np.where(rng.random(shape) < 0.02, rng.choice(extremes, shape), x)


def by_numpy(x, axis, k, descending):
    keys = (-x if x.dtype.kind == "f" else ~x) if descending else x
    places = np.argsort(keys, axis, kind="stable").take(range(k), axis)
    return [np.take_along_axis(x, places, axis), places]


@pytest.mark.parametrize(
    ("shape", "axis", "k", "dtype", "descending"),
    [
        ((3, 7, 2), 1, 3, np.float32, True),
        ((4, 9), 1, 9, np.uint8, False),
        ((2, 70), 1, 2, np.float16, True),
        ((40, 2), 0, 40, np.int8, True),
        ((5, 40), 1, 1, np.float64, False),
    ],
)
def test_small_rows_in_both_engines(shape, axis, k, dtype, descending):
    x = data(shape, dtype)
    check(lambda x: lib.largest(x, axis, k, descending), [x], by_numpy(x, axis, k, descending))


@pytest.mark.parametrize(
    ("shape", "axis", "k", "dtype", "descending"),
    [
        ((3, 5003), 1, 8, np.float32, True),
        ((2, 4001, 5), 1, 300, np.uint32, False),
        ((2, 1000), 1, 1000, np.float32, False),
        ((700, 3), 0, 700, np.int64, True),
    ],
)
def test_long_rows(shape, axis, k, dtype, descending):
    spread = data(shape, dtype)
    module = module_for(lambda x: lib.largest(x, axis, k, descending), [spread])
    function = ircomp.compile(module)["main"]
    for x in (spread, data(shape, dtype, "ties"), np.sort(spread, axis)):
        assert_gives(function, [x], by_numpy(x, axis, k, descending))


def test_extents_and_k_that_are_known_only_at_run_time():
    def build(x, k):
        return lib.largest(x, 1, k.shape[0])

    module = module_for(build, [data((1, 1, 1), np.float32), np.zeros(1, bool)], dynamic=True)
    function = ircomp.compile(module)["main"]
    for shape, k in [
        ((2, 3000, 1), 5), ((1, 33, 3), 33), ((2, 900, 2), 400), ((3, 5, 1), 1), ((2, 64, 1), 0),
        ((0, 9, 2), 3), ((2, 0, 2), 0),
    ]:  # fmt: skip
        for x in (data(shape, np.float32), np.full(shape, np.nan, np.float32)):
            assert_gives(function, [x, np.zeros(k, bool)], by_numpy(x, 1, k, True))
    with pytest.raises(ircomp.Error, match="k exceeds the extent"):
        function(data((1, 4, 1), np.float32), np.zeros(5, bool))
