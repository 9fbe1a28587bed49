"""Winograd's tiles do not spread what a window does not hold, and pay for their bytes."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from onnx_models import model_of, node

import ircomp
from ircomp.backend.library import jit
from ircomp.pipeline import PASSES, generate, run_passes
from ircomp.report.explain import report
from ircomp.targets import Options, host_target, parse_target

OUTLIERS = [np.nan, np.inf, -np.inf, 1e30, -3e38, -9999, 65535]


def normal(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


def compiled(x, w, pads, dilation=1, dims=None):
    step = node("Conv", "x w", "y", pads=pads, dilations=[dilation] * (x.ndim - 2))
    model = model_of([step], {"x": x}, ["y"], {"w": w}, dims={"x": dims})
    options = Options(host_target(), poison_padding=True, guard_pages=True)
    generated, (lowered,) = generate(ircomp.read(model), options)
    assert report(lowered, generated, [x]).dispatches[-1].strategies[0].startswith("winograd")
    return jit(generated, 2)["main"]


@np.errstate(all="ignore")
def convolved(x, w, pads, dilation):
    rank = x.ndim - 2
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:])])
    spans = [(n - 1) * dilation + 1 for n in w.shape[2:]]
    windows = sliding_window_view(padded, spans, range(2, x.ndim))
    windows = windows[(..., *[slice(None, None, dilation)] * rank)]
    summed = [1, *range(x.ndim, x.ndim + rank)], range(1, w.ndim)
    return np.moveaxis(np.tensordot(windows, w, summed), -1, 1)


def assert_right(found, x, w, pads, dilation=1):
    """Each result may be off by a small part of its own terms."""
    expected, size = convolved(x, w, pads, dilation), convolved(abs(x), abs(w), pads, dilation)
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(found[~is_finite], expected[~is_finite])
    fits = size < 1e38
    assert (abs(found[fits] - expected[fits]) <= 2e-5 * size[fits]).all()


@pytest.mark.parametrize(
    ("image", "taps", "pads", "dilation", "dims"),
    [
        ((2, 35, 21, 18), (3, 3), [1, 1, 1, 1], 1, ["n", 35, "h", "w"]),
        ((1, 32, 19, 23), (7, 5), [0, 2, 3, 2], 1, None),
        ((1, 64, 150), (7,), [12, 0], 2, None),
    ],
)
def test_outliers_reach_only_the_windows_that_hold_them(image, taps, pads, dilation, dims):
    clean, w = normal(*image), normal(45, image[1], *taps) / 16
    function, rng = compiled(clean, w, pads, dilation, dims), np.random.default_rng(0)
    for outlier in OUTLIERS:
        for channels, side in (slice(None), 1), (image[1] - 1, 1), (slice(None), 5):
            x = clean.copy()
            for corner in rng.integers(image[2:], size=(3, len(taps))):
                x[-1, channels, *(slice(n, n + side) for n in corner)] = outlier
            assert_right(function(x), x, w, pads, dilation)


@pytest.mark.parametrize(
    ("taps", "dilation", "sizes"),
    [((3,), 2, [(1, 1), (2, 4), (1, 9), (1, 70)]), ((3, 3), 1, [(1, 1, 1), (1, 6, 2), (2, 3, 5)])],
)
def test_dynamic_extents_that_turn_out_small(taps, dilation, sizes):
    w, pads = normal(70, 65, *taps), [dilation] * 2 * len(taps)
    images = [normal(batch, 65, *rest) for batch, *rest in sizes]
    function = compiled(images[0], w, pads, dilation, ["n", 65, *"hw"[: len(taps)]])
    for x in images:
        assert_right(function(x), x, w, pads, dilation)


def test_an_outlier_in_a_channel_of_small_numbers():
    x, w = normal(1, 32, 24, 24), normal(32, 32, 3, 3)
    x[:, 1:] *= 1e4
    w[:, 1:] /= 1e4
    x[0, 0, 3::7, 3::7] = -9999
    assert_right(compiled(x, w, [1] * 4)(x), x, w, [1] * 4)


def test_a_tap_that_is_not_finite_and_which_tiles_are_computed_directly():
    x, w, pads = normal(1, 32, 21, 26), normal(32, 32, 3, 3), [1] * 4
    in_tiles = compiled(x, w, pads)(x)
    w[0, 5, 0, 1] = np.inf
    directly = compiled(x, w, pads)(x)
    assert_right(directly, x, w, pads)
    # The two ways round differently, which shows that no plain tile takes the slow one.
    assert (in_tiles[:, 1:] != directly[:, 1:]).any(1).all()


@pytest.mark.parametrize(
    ("side", "price", "strategy"),
    [(7, 0.15, "gemm"), (7, 0, "winograd-4"), (14, 0.15, "winograd-6")],
)
def test_a_small_image_does_not_pay_for_the_transformed_filters(side, price, strategy):
    step = node("Conv", "x w", "y", pads=[1] * 4)
    model = model_of(
        [step], {"x": normal(1, 256, side, side)}, ["y"], {"w": normal(256, 256, 3, 3)}
    )
    target = parse_target("x86-64-v3")
    memory = target.costs.memory._replace(library_byte=price)
    target = replace(target, costs=target.costs._replace(memory=memory))
    planned = run_passes(ircomp.read(model), PASSES, Options(target))
    kernels = (getattr(op.kind, "kernel", None) for op in planned.functions[0].body.walk())
    assert [kernel.strategy for kernel in kernels if kernel] == [strategy]
