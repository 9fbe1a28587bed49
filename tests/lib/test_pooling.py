"""Wide windows are pooled an axis and a block at a time, and read only their own terms."""

import numpy as np
import pytest
from lib_programs import check
from numpy.lib.stride_tricks import sliding_window_view

from ircomp import lib
from ircomp.lib import Window


@np.errstate(invalid="ignore")
def pooled(x, windows, fill, reduce):
    widths = [(0, 0), (0, 0), *((w.low, w.high + w.stride * w.ceil) for w in windows)]
    axes = tuple(range(-len(windows), 0))
    views = sliding_window_view(
        np.pad(x, widths, constant_values=fill), [w.span for w in windows], axes
    )
    places = (slice(0, w.count(n) * w.stride, w.stride) for w, n in zip(windows, x.shape[2:]))
    return reduce(views[:, :, *places, *(slice(0, None, w.dilation) for w in windows)], axes)


@pytest.mark.parametrize(
    ("sides", "windows", "dynamic"),
    [
        ((40, 90), [Window(7, 1, 1, 3, 3), Window(31, 1, 1, 15, 15)], False),
        ((2000,), [Window(203, 1, 2, 9, 0)], False),
        ((9, 400), [Window(1), Window(66, 4, 1, 5, 2, ceil=True)], False),
        ((700,), [Window(83, 2, 3, 1, 7, ceil=True)], True),
    ],
)
def test_wide_windows(sides, windows, dynamic):
    x = np.random.default_rng(0).standard_normal((1, 2, *sides), "f4")
    x.flat[[50, 333, -60]] = np.nan, 1e30, np.inf
    wanted = [pooled(x, windows, -np.inf, np.max), pooled(x, windows, 0, np.sum)]
    check(
        lambda x: [lib.max_pool(x, windows), lib.sum_pool(x, windows)], [x], wanted, dynamic, 1e-4
    )
