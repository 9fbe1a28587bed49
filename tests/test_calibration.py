"""Calibration and ``max_error``: errors against NumPy, on inputs that were not among the samples."""

import json

import numpy as np
import onnx
import pytest
from commands import output
from onnx_llama import random_model, save_checkpoint
from onnx_models import model_of, node

import ircomp
from ircomp.cache.libraries import Inputs
from ircomp.calibration import Calibrator, moments
from ircomp.ir.data import Held
from ircomp.passes.group_levels import Groups
from ircomp.pipeline import compile_in_process, options_of
from ircomp.plan.precision import UNEVEN

DEPTH = 72  # The last group is padded.


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def inputs(rows, seed):
    """Correlated channels, of which one is far from zero and one is an outlier."""
    x = normal(rows, 8, seed=seed) @ normal(8, DEPTH) / 3 + normal(rows, DEPTH, seed=seed) / 5
    x[:, 3] += 20
    x[:, 40] *= 30
    return x


FIRST, SECOND = normal(DEPTH, 64) / 8, normal(64, 48) / 8
SAMPLES = [{"x": inputs(100, seed)} for seed in range(1, 5)]
UNSEEN = inputs(50, 9)
EXPECTED = UNSEEN @ FIRST @ SECOND


def model(first=FIRST):
    nodes = [node("MatMul", "x first", "t"), node("MatMul", "t second", "logits")]
    weights = {"first": first, "second": SECOND}
    return model_of(nodes, {"x": UNSEEN}, ["logits"], weights, dims={"x": ["rows", DEPTH]})


def loss(**options):
    return error(ircomp.compile(model(), **options)["main"](UNSEEN), EXPECTED)


@pytest.fixture
def files(tmp_path):
    """The model, and the flag that names its samples."""
    onnx.save(model(), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", UNSEEN)
    for number, sample in enumerate(SAMPLES):
        np.savez(tmp_path / f"{number}.npz", **sample)
    return [tmp_path / "model.onnx", "--calibration", *sorted(tmp_path.glob("*.npz"))]


@pytest.mark.parametrize(("bits", "most"), [(4, 0.079), (5, 0.041), (6, 0.021), (8, 0.006)])
def test_the_search_beats_plain_rounding(bits, most):
    """With the extreme on the lowest of even levels, 4 bits have an error of 0.086."""
    w = normal(300, 64)
    w[0], w[1], w[2] = 0, w[1] * 1e-30, w[2] * 1e30
    found = Groups(Held(w), [1], bits)
    levels = found.levels.array()
    if bits < 8:
        values = UNEVEN if bits == 4 else range(-(2 ** (bits - 1)), 2 ** (bits - 1))
        levels = np.array(values)[levels & 2**bits - 1]
    back = (levels * found.scales.array().astype("f8")[..., None]).reshape(w.shape)
    assert not back[0].any() and error(back[3:], w[3:]) < most
    assert all(error(back[row], w[row].astype("f8")) < 1.3 * most for row in (1, 2))


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_samples_lower_the_error(precision):
    assert loss(precision=precision, calibration=SAMPLES) < loss(precision=precision) * 0.6


def test_a_huge_weight_leaves_the_other_columns_usable():
    weights, x = normal(64, 64), normal(32, 64)
    weights[3, 0] = 1e30
    product = model_of([node("MatMul", "x w", "y")], {"x": x}, ["y"], {"w": weights})
    found = ircomp.compile(product, precision="int8", calibration=[{"x": x}])["main"](x)
    assert error(found[:, 1:], x @ weights[:, 1:]) < 0.1


def test_a_generator_may_fill_the_same_array_again():
    def samples():
        buffer = np.empty_like(SAMPLES[0]["x"])
        for sample in SAMPLES:
            buffer[...] = sample["x"]
            yield {"x": buffer}

    calls = Calibrator(ircomp.read(model()), None, samples(), None).calls
    np.testing.assert_array_equal([x.arguments[0] for x in calls], [x["x"] for x in SAMPLES])


def test_k_is_cut_into_blocks_to_bound_memory(monkeypatch):
    monkeypatch.setattr(moments, "_MOST_ELEMENTS", 4000)
    options = Calibrator(ircomp.read(model()), None, SAMPLES, None)(options_of("host", "int4"))
    assert [x.feedback.shape for x in options.calibration.fits.values()] == [
        (3, 24, 24),
        (2, 32, 32),
    ]
    found = compile_in_process(ircomp.read(model()), options)["main"](UNSEEN)
    assert error(found, EXPECTED) < 0.04


def test_a_bound_that_nothing_lossy_meets_gives_f32():
    assert loss(calibration=SAMPLES, max_error=1e-5) < 1e-5


@pytest.mark.slow
def test_the_bound_holds_for_a_table_two_summed_axes_and_a_loop():
    text = """<ir_version: 8, opset_import: ["" : 17]>
    main (int64[rows] ids, int64 rounds) => (float[rows, 64] y) <int64[3] heads = {-1, 3, 24}> {
        x = Gather(table, ids)
        split = Reshape(x, heads)
        start = Einsum<equation = "rhd,dnh->rn">(split, mixing)
        y = Loop(rounds, , start) <body = step (int64 i, bool on, float[rows, 64] h)
            => (bool still, float[rows, 64] next) {
            still = Identity(on)
            next = MatMul(h, square)
        }>
    }"""
    table, mixing, square = inputs(500, 0), normal(24, 64, 3), normal(64, 64) / 8
    source = onnx.parser.parse_model(text)
    weights = {"table": table, "mixing": mixing, "square": square}
    source.graph.initializer.extend(onnx.numpy_helper.from_array(weights[x], x) for x in weights)
    *seen, unseen = np.arange(500).reshape(5, 100)
    samples = [{"ids": ids, "rounds": 2} for ids in seen]
    found = ircomp.compile(source, calibration=samples, max_error=0.03)["main"](unseen, 2)
    expected = np.einsum("rhd,dnh->rn", table[unseen].reshape(-1, 3, 24), mixing) @ square @ square
    assert 0.01 < error(found, expected) < 0.03


@pytest.mark.slow
def test_a_tuning_file_rebuilds_the_library_without_samples(files, tmp_path, monkeypatch):
    monkeypatch.setattr("ircomp.plan.blocking.candidate_choices", lambda blocks: [])
    tuning, a, b = tmp_path / "tuning.json", tmp_path / "a" / "m.so", tmp_path / "m.so"
    a.parent.mkdir()
    output("tune", *files, "--max-error", "0.01", "-o", tuning)
    output("compile", *files, "--max-error", "0.01", "-o", a)
    ircomp.build(files[0], b, tuning=tuning)
    assert a.read_bytes() == b.read_bytes()
    assert 0.002 < error(ircomp.load(b)["main"](UNSEEN), EXPECTED) < 0.01

    widths = json.loads(tuning.read_text())["calibration"]["widths"].values()
    listed = output("explain", files[0], "--tuning", tuning).split("chosen")[1].splitlines()[1:]
    assert [line.split()[:2] for line in listed] == [
        [f"int{width['bits']}", name] for width, name in zip(widths, ("first", "second"))
    ]
    with pytest.raises(ircomp.Error, match="calibrated for int4, not int8"):
        ircomp.build(files[0], b, tuning=tuning, precision="int8")
    other = model_of([node("MatMul", "x w", "y")], {"x": UNSEEN}, ["y"], {"w": -FIRST})
    with pytest.raises(ircomp.Error, match="other weights"):
        ircomp.build(other, b, tuning=tuning)
    (tmp_path / "tuning.fits.npz").write_bytes(b"")
    with pytest.raises(ircomp.Error, match="not the file that was written with"):
        ircomp.build(files[0], b, tuning=tuning)


@pytest.mark.slow
def test_the_caches_tell_samples_apart(files, tmp_path, monkeypatch):
    def from_modules(sample):
        return ircomp.compile(model(), precision="int4", calibration=sample, cache=tmp_path / "c")

    def from_libraries(sample):
        np.savez(path := str(tmp_path / "sample.npz"), **sample)
        return Inputs([b"model"]).compiled(model, precision="int4", calibration=[path])

    monkeypatch.setenv("IRCOMP_CACHE", str(tmp_path / "libraries"))
    for cached in (from_modules, from_libraries):
        first, second = (cached(sample)["main"](UNSEEN) for sample in SAMPLES[:2])
        with monkeypatch.context() as patch:
            patch.delattr(Calibrator, "__call__")
            again = cached(SAMPLES[0])["main"](UNSEEN)
        assert (first != second).any() and (first == again).all()


def test_check_reports_logits_and_the_worst_layer(files, tmp_path):
    """The first layer's weights round exactly."""
    first = np.eye(DEPTH, 64, dtype=np.float32) / 20
    onnx.save(model(first), files[0])
    text = output("check", files[0], "--precision", "int4", "--input", tmp_path / "x.npy")
    _, logits, layers = (part.splitlines() for part in text.split("\n\n"))
    found = ircomp.compile(files[0], precision="int4")["main"](UNSEEN)
    p, q = (np.exp(x) / np.exp(x).sum(1, keepdims=True) for x in (UNSEEN @ first @ SECOND, found))
    kl, agreement = logits[1].split()[2:]
    assert float(kl) == pytest.approx((p * np.log(p / q)).sum(1).mean(), rel=0.06)
    assert agreement == f"{np.mean(p.argmax(1) == q.argmax(1)):.1%}"
    assert [line.split()[3] for line in layers[2:]] == ["second", "first"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": [{"y": UNSEEN}]}, "sample 0: 'y' is not an argument"),
        ({"calibration": [SAMPLES[0], {"x": UNSEEN[:, :5]}]}, r"sample 1: .* shape \(50, 5\)"),
        ({"calibration": [{"x": UNSEEN * np.inf}]}, "'x' has a NaN or an infinity"),
        ({"calibration": [UNSEEN]}, "must be a call's arguments by name"),
        ({"calibration": []}, "at least one sample"),
        ({"calibration": "missing.npz"}, "cannot read missing.npz"),
        ({"calibration": __file__}, "only a checkpoint takes text"),
        ({"calibration": SAMPLES, "precision": "bf16"}, "needs --precision int8 or int4"),
        ({"max_error": 0.1}, "needs --calibration"),
        ({"calibration": SAMPLES, "max_error": float("nan")}, "between 0 and 1"),
        ({"calibration": SAMPLES[:1], "max_error": 0.1}, "two samples of @main"),
    ],
)
def test_bad_samples_are_refused(options, message):
    with pytest.raises(ircomp.Error, match=message):
        ircomp.compile(model(), **{"precision": "int4"} | options)


def test_a_checkpoint_takes_text(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    pytest.importorskip("jinja2")
    config, weights = random_model(layers=1, width=32, heads=2, shared=1, vocabulary=256)
    folder = save_checkpoint(tmp_path / "model", config | {"max_position_embeddings": 24}, weights)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(256)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 3)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (text := tmp_path / "text.txt").write_text(" ".join(map(str, range(10, 56))), "utf-8-sig")
    calibrator = Calibrator(ircomp.read(folder), folder, text, None)
    expected = [[[3, *range(10, 33)]], [[3, *range(33, 56)]]]
    assert [call.arguments[0].tolist() for call in calibrator.calls] == expected
    assert calibrator(options_of("host", "int4")).calibration.fits
    for written, message in ((" ", "has no text"), ("unknown", "the tokenizer failed")):
        text.write_text(written)
        with pytest.raises(ircomp.Error, match=message):
            Calibrator(calibrator.module, folder, text, None)
