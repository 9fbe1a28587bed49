"""Where frameworks differ: the moment of rounding, special values, and coordinates in images."""

import math

import pytest
from test_torch_ops import Expressions

import ircomp

torch = pytest.importorskip("torch")
F = torch.nn.functional

from ircomp.frontends.torch.tensors import tensor_of  # noqa: E402

INF, NAN = math.inf, math.nan


def check(texts, *given, tolerance=0.0, run=ircomp.interpret):
    """The inputs are called x, y, i and m."""
    model = Expressions(
        [text.strip() for line in texts.strip().splitlines() for text in line.split(";")]
    )
    given = (*given, *(torch.zeros(1) for _ in range(4 - len(given))))
    found = run(torch.export.export(model, given))["main"](*given)
    expected = [(text, x) for text, results in zip(model.texts, model(*given)) for x in results]
    for ours, (text, theirs) in zip(found, expected, strict=True):
        error = tolerance if theirs.is_floating_point() else 0
        torch.testing.assert_close(
            tensor_of(ours),
            theirs,
            rtol=error,
            atol=error,
            equal_nan=True,
            msg=f"{text}: {{}}".format,
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_number_is_rounded_as_eager_rounds_it(dtype):
    torch.manual_seed(0)
    x = torch.cat([torch.tensor([0.3, -0.3, -1e4, 2048]), torch.randn(252) * 3]).to(dtype)
    texts = """
        x == 0.3; x > 0.3; x <= -1e4; x == y; x == i; x + 0.3; 0.3 - x; x % 0.3; x.add(x.flip(0), alpha=0.3)
        x * 0.3; x * y; y * x; x / 0.3; x // 0.3; x.div(x.flip(0), rounding_mode="trunc"); x.clamp(max=0.3)
        F.leaky_relu(x, 0.3); F.threshold(x, 0.3, 5); F.hardshrink(x, 0.3); F.softshrink(x, 0.3)
        x.round(decimals=3); torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127); x.histc(7, -3, 3)
    """
    check(texts, x, torch.tensor(0.3), torch.full([256], 2049))


def test_only_the_result_has_to_fit_in_f16():
    texts = """
        torch.addmm(y, x, x.T, alpha=0.01); torch.baddbmm(y, x[None], x.T[None], beta=0, alpha=0.01)
        F.linear(x, x, y); (x / 1e5).ldexp(x.int()); torch.addbmm(y, x[None], x.T[None], alpha=0.01)
    """
    check(texts, torch.full((1, 300), 20.0).half(), torch.tensor([-6e4]).half())


def test_special_values():
    x = torch.tensor([NAN, 2, -INF, 500, NAN, -1e4, INF, 0])
    texts = """
        x.sign(); x.sgn(); x.angle(); x.to(torch.float8_e4m3fn).float(); x.to(torch.float8_e5m2).float()
        y.isinf(); y.isnan(); x.topk(3).values
        x.sort(descending=True, stable=True); F.max_pool1d(x[None], 5, 1, return_indices=True)
        F.adaptive_max_pool1d(x[None], 1, True); torch.pdist(x.view(4, 2), 0)
    """
    check(texts, x, torch.complex(x, x.flip(0)))


@pytest.mark.parametrize(
    "text", ["x // y", "x % y", "x.fmod(y)", "x.div(y, rounding_mode='trunc')"]
)
def test_an_integer_division_by_zero_fails(text):
    x, y = torch.tensor([7, -7]), torch.tensor([2, 3])
    main = ircomp.interpret(torch.export.export(Expressions([text]), (x, y, x + 1, x + 2)))["main"]
    assert main(x, y, x, x).tolist() == eval(text).tolist()
    with pytest.raises(ircomp.Error, match="divided by zero"):
        main(x, y - 2, x, x)


def test_bytes_viewed_as_other_types():
    torch.manual_seed(0)
    texts = """
        x.view(torch.uint8); x.view(torch.int16); x.view(torch.int64); x.view(torch.complex64); x.view(torch.int32)
        y.view(torch.int32); y.view(torch.int8); (y & 1).view(torch.bool); (x > 0).view(torch.int16)
        i.view(torch.float32); i.view(torch.int64)
    """
    check(texts, torch.randn(3, 4), torch.randint(256, (2, 8)).byte(), torch.randn(3).cfloat())


def test_booleans_scalars_and_whole_ranges():
    texts = """
        x.cummin(0); x.cummax(0); x.scatter_reduce(0, y, ~x, "amin"); x.scatter_reduce(0, y, ~x, "amax")
        i.unfold(0, 1, 1) + 1; torch.arange(-0.9, 2.1, 2.0, dtype=torch.int64); m.take(i)
    """
    check(
        texts, torch.tensor([True, False, True, False]), torch.tensor([0, 1, 3, 3]), torch.tensor(0)
    )


def test_empty_tensors():
    check(
        "x.nonzero(); x.det(); x.slogdet(); x.inverse(); F.adaptive_avg_pool2d(y, 0); x.long() // 0",
        torch.zeros(2, 0, 0),
        torch.ones(1, 3, 3),
    )


def test_resizing_takes_the_pixels_that_eager_takes():
    torch.manual_seed(0)
    texts = """
        F.interpolate(x, scale_factor=2.2); F.interpolate(x, scale_factor=1.2); F.interpolate(y, scale_factor=2.003)
        F.interpolate(y[None], scale_factor=(1, 1.003)); F.interpolate(y[..., :2], 141, mode="nearest-exact")
        F.interpolate(x, scale_factor=1.2, mode="bilinear", antialias=True); F.interpolate(y, 700, mode="linear")
        F.interpolate(i, (3, 5), mode="bilinear", antialias=True); F.interpolate(i, (11, 13), mode="bicubic")
        F.interpolate(i, (5, 20), mode="bilinear", align_corners=True); F.interpolate(i, 4, mode="bicubic", antialias=True)
    """
    images = (
        torch.randn(1, 1, 4, 4),
        torch.randn(1, 1, 300).double(),
        torch.randint(256, (1, 3, 8, 9)).byte(),
    )
    check(texts, *images, tolerance=1e-11)


def test_a_nan_reaches_only_the_pixels_that_read_it():
    torch.manual_seed(0)
    x = torch.randn(1, 1, 11, 13)
    x[..., 1, 6], x[..., 8, 12] = NAN, INF
    texts = """
        F.interpolate(x, (5, 6), mode="bilinear", antialias=True); F.interpolate(x, (17, 20), mode="bilinear")
        F.interpolate(x, (7, 8), mode="bicubic", antialias=True); F.adaptive_avg_pool2d(x, (4, 5))
    """
    check(texts, x, tolerance=1e-5, run=ircomp.compile)


def test_sampling_far_away_and_at_ties():
    places = torch.tensor([1e8, -1e8, NAN, INF, 1.5, -1.5, 2.5, 0, 0.3])
    grid = torch.cartesian_prod(places, places[4:]).view(1, 9, 5, 2)
    texts = """
        F.grid_sample(x, y, "bilinear", "border", False); F.grid_sample(x, y, "bilinear", "zeros", True)
        F.grid_sample(x, y[:, 2:], "nearest", "reflection", False); F.grid_sample(x, y, "bicubic", "border", False)
    """
    check(texts, torch.arange(1.0, 17).view(1, 1, 4, 4), grid, tolerance=1e-5)


def test_an_unsigned_exponent_is_never_negative():
    x, y = torch.tensor([[3, 255, 2, 7], [200, 129, 128, 3]], dtype=torch.uint8)
    check("x ** y; x ** 131", x, y)
