"""Transposed convolutions multiply only what their definition does."""

import numpy as np
import pytest
from lib_programs import module_for

import ircomp
from ircomp import lib
from ircomp.ir import F32
from ircomp.lib import Window
from ircomp.lib.tensor import constant


@np.errstate(invalid="ignore")
def scattered(x, w, windows, groups):
    lengths = [(n - 1) * v.stride + v.span for n, v in zip(x.shape[2:], windows)]
    y = np.zeros((len(x), groups, w.shape[1], *(n + 3 for n in lengths)))
    for channel, taps in np.ndindex(len(w), np.prod(w.shape[2:])):
        tap = np.unravel_index(taps, w.shape[2:])
        starts = [t * v.dilation for t, v in zip(tap, windows)]
        hit = [
            slice(a, a + n * v.stride, v.stride) for a, n, v in zip(starts, x.shape[2:], windows)
        ]
        products = np.einsum("n...,f->nf...", x[:, channel], w[channel, :, *tap])
        y[:, channel // (len(w) // groups), :, *hit] += products
    y = y[..., *(slice(v.low, n - v.high) for n, v in zip(lengths, windows))]
    return y.reshape(len(x), -1, *y.shape[3:])


@pytest.mark.parametrize(
    ("windows", "groups", "features", "filters"),
    [
        ([Window(3, 2, 1, 1, 0), Window(3, 2, 1, 1, -1)], 1, 19, "finite"),
        ([Window(3, 2, 2), Window(1, 3)], 2, 3, "finite"),
        ([Window(5, 3, 1, 2, 1)], 6, 2, "given"),
        ([Window(3, 1, 2, 1, 1), Window(4, 2, 1, 1, 1)], 1, 5, "finite"),
        ([Window(4, 2, 1, 1, 1)], 1, 8, "infinite"),
        ([Window(4, 2), Window(4, 2)], 1, 32, "given"),
        ([Window(5, 4, 6, 3, 1), Window(3, 2, 3)], 1, 9, "finite"),
        ([Window(5, 4, 6, 3, 1), Window(4, 3, 2, 0, -2)], 1, 2, "given"),
        ([Window(30, 3, 2, 4, 0)], 2, 1, "infinite"),
        ([Window(2), Window(17, 2)], 1, 8, "finite"),
    ],
)
def test_what_is_not_finite_reaches_only_its_own_outputs(windows, groups, features, filters):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 6, *[9, 7][: len(windows)]), np.float32)
    w = rng.standard_normal((6, features, *(v.size for v in windows)), np.float32)
    x.flat[[4, 40, -1]] = np.nan, np.inf, -np.inf
    if filters != "finite":
        w.flat[[0, -1]] = np.inf, np.nan

    def build(x, given):
        taps = given if filters == "given" else constant(x.b, w, F32)
        return [lib.transposed_convolution(x, taps, windows, groups)]

    expected = scattered(x, w, windows, groups)
    assert 0.1 < np.isfinite(expected).mean() < 1
    for engine in ircomp.compile, ircomp.interpret:
        found = engine(module_for(build, [x, w]))["main"](x, w)
        np.testing.assert_allclose(found, expected, 1e-5, 1e-5)
