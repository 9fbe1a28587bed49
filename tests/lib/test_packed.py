"""GGUF's block formats, against the ``gguf`` package's own dequantization."""

import re

import numpy as np
import pytest
from lib_programs import module_for
from other_cpus import Unavailable, run_somewhere

import ircomp
from ircomp import lib, pipeline
from ircomp.backend.library import jit
from ircomp.errors import Error
from ircomp.ir import F32, SCALAR_TYPES, boxes
from ircomp.ir.data import Held
from ircomp.ir.file_data import File
from ircomp.lib.packed import FORMATS, dequantize_packed
from ircomp.lib.quantization import level_value

gguf = pytest.importorskip("gguf")

#: The package has no decoder for the other two, which only activations use.
NAMES = [name for name in FORMATS if name not in ("Q8_1", "Q8_K")]
SHAPE = 40, 512


def random_weights(name, shape=SHAPE):
    """Any bits at all, but moderate floats. Returns the bytes, and what they stand for."""
    form, rng = FORMATS[name], np.random.default_rng(0)
    raw = rng.integers(0, 256, (np.prod(shape) // form.levels.count, form.bytes), np.uint8)
    for start, _, element, _ in filter(None, (form.scale, form.offset)):
        numbers = rng.normal(size=(len(raw), 1)) * (0.01 if element.kind == "float" else 3)
        numbers = numbers if element.kind == "float" else np.abs(numbers) - 128
        raw[:, start : start + element.bytes] = numbers.astype(element.dtype).view(np.uint8)
    raw = raw.reshape(*shape[:-1], -1)
    return raw, gguf.dequantize(raw, gguf.GGMLQuantizationType[name])


def whole_levels(rows, depth):
    """Activations that groups of 32 bytes hold exactly. One row is at the limit everywhere."""
    rng = np.random.default_rng(1)
    levels = rng.integers(-127, 128, (rows, depth // 32, 32))
    levels[..., 0], levels[0] = 127, -127
    return (levels * 2.0 ** rng.integers(-9, -5, (rows, depth // 32, 1))).reshape(rows, depth)


def results_of(planned, options, arguments):
    generated, _ = pipeline.generate(planned, options, passes=[])
    try:
        return run_somewhere(generated, [("main", arguments)])[0]
    except Unavailable as lacking:
        pytest.skip(str(lacking))


def products_and_rows(names, x):
    weights = {name: random_weights(name) for name in names}
    ids = np.array([3, SHAPE[0] - 1, 0])

    def build(x, ids):
        x = x.reshape([x.shape[0], SHAPE[1]])
        tables = [dequantize_packed(x.b, Held(raw), n, SHAPE) for n, (raw, _) in weights.items()]
        return [y for w in tables for y in (lib.linear(x, w), lib.take(w, ids, 0))]

    def check(results):
        for (name, (_, w)), y, rows in zip(
            weights.items(), results[::2], results[1::2], strict=True
        ):
            np.testing.assert_array_equal(rows, w[ids], name)
            assert np.abs(y - x @ w.T).max() <= 2e-6 * (np.abs(x) @ np.abs(w.T)).max(), name

    return build, [x.astype(np.float32), ids], check


@pytest.mark.parametrize(
    ("precision", "names"), [("f32", ["Q5_1", "Q6_K", "IQ4_XS"]), ("int8", NAMES)]
)
def test_every_format_is_stored_once_as_it_is_and_multiplied_exactly(precision, names):
    build, arguments, check = products_and_rows(names, whole_levels(2, SHAPE[1]))
    module = module_for(build, arguments)
    options = pipeline.options_of("host", precision)
    planned = pipeline.run_passes(module, pipeline.PASSES, options)
    generated, _ = pipeline.generate(planned, options, passes=[])
    assert generated.weights.size < 1.7 * sum(random_weights(name)[0].size for name in names)
    text = str(planned)
    assert str(ircomp.parse(text)) == text
    check(ircomp.interpret(planned)["main"](*arguments))
    check(jit(generated)["main"](*arguments))


@pytest.mark.parametrize("target", ["x86-64", "x86-64-v4", "x86-64-v4+avx512vnni", "armv8.6-a"])
def test_each_way_of_decoding_on_the_scaled_kernel(target):
    names = ["Q8_0", "Q5_K", "Q6_K", "IQ4_NL"]
    build, arguments, check = products_and_rows(names, whole_levels(2, SHAPE[1]))
    options = pipeline.options_of(target, "int4")
    planned = pipeline.run_passes(module_for(build, arguments), pipeline.PASSES, options)
    assert re.findall(r'strategy = "(\S+)"', str(planned)) == ["scaled"] * len(names)
    assert str(planned).count("math.roundeven") == 1  # They share their activations.
    check(results_of(planned, options, arguments))


def test_bytes_that_are_arguments():
    weights = [random_weights(name, (2, 256)) for name in NAMES]

    def build(*given):
        return [dequantize_packed(x.b, x, name, (2, 256)) for x, name in zip(given, NAMES)]

    arguments = [raw for raw, _ in weights]
    results = ircomp.interpret(module_for(build, arguments))["main"](*arguments)
    for result, (_, expected) in zip(results, weights, strict=True):
        np.testing.assert_array_equal(result, expected)


def test_a_table_that_no_product_reads_is_written_in_pieces(tmp_path, monkeypatch):
    """Its rows do not fill whole chunks of five bits."""
    shape, ids, reads = (2048, 96), np.array([2047, 5, 1000]), []
    raw, expected = random_weights("Q5_0", shape)
    raw.tofile(tmp_path / "table")
    data = File(tmp_path / "table").tensor(0, [raw.size], raw.dtype)
    compute = type(data).compute
    monkeypatch.setattr("ircomp.ir.data.PIECE", 1 << 16)
    monkeypatch.setattr(
        type(data), "compute", lambda *given: reads.append(given[1]) or compute(*given)
    )
    module = module_for(
        lambda i: [lib.take(dequantize_packed(i.b, data, "Q5_0", shape), i, 0)], [ids]
    )
    np.testing.assert_array_equal(ircomp.compile(module)["main"](ids), expected[ids])
    assert max(map(boxes.count, reads)) < raw.size // 2


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("IQ1_S", (1, 256), "the format IQ1_S is not supported"),
        ("Q4_K", (8, 32), "Q4_K needs rows of a multiple of 256 elements"),
        ("Q4_0", (2, 32), r"Q4_0 of shape \[2, 32\] takes 36 bytes, but 35 are given"),
    ],
)
def test_what_does_not_fit_is_refused(name, shape, message):
    raw = np.zeros(35, np.uint8)
    with pytest.raises(Error, match=message):
        module_for(lambda x: [dequantize_packed(x.b, Held(raw), name, shape)], [raw])


def test_levels_of_any_width_and_sign_and_a_table_of_small_values():
    rng, x = np.random.default_rng(0), whole_levels(7, 64).astype(np.float32)
    table, scales = tuple(range(-40, 40, 5)), rng.normal(size=(20, 2, 1)).astype(np.float32)
    cases = [(4, ()), (5, ()), (4, table)]
    levels = [rng.integers(-(2 ** (n - 1)), 2 ** (n - 1), (20, 2, 32), np.int8) for n, _ in cases]

    def build(x):
        for (bits, uneven), own in zip(cases, levels):
            stored = (
                lib.constant(x.b, own, SCALAR_TYPES[f"i{bits}"]),
                lib.constant(x.b, scales, F32),
            )
            w = lib.apply(lambda q, s, t=uneven: level_value(q, False, table=t) * s, *stored)
            yield lib.linear(x, w.reshape([20, 64]))

    options = pipeline.options_of("x86-64-v3", "int8")
    planned = pipeline.run_passes(module_for(build, [x]), pipeline.PASSES, options)
    assert re.findall(r'strategy = "(\S+)"', str(planned)) == ["scaled"] * len(cases)
    values = *levels[:2], np.array(table)[levels[2] & 15]
    for y, own in zip(results_of(planned, options, [x]), values, strict=True):
        np.testing.assert_allclose(y, x @ (own * scales).reshape(20, 64).T, 1e-5, 1e-3)


def test_few_columns_of_a_long_sum_for_any_number_of_rows():
    shape = 5, 2080
    raw, w = random_weights("Q4_0", shape)

    def build(x):
        rows = x.reshape([x.shape[0], shape[1]])
        return [lib.linear(rows, dequantize_packed(x.b, Held(raw), "Q4_0", shape))]

    x = whole_levels(9, shape[1]).astype(np.float32)
    product = ircomp.compile(module_for(build, [x], dynamic=True), precision="int4")["main"]
    for rows in (x[:0], x[:1], x):
        np.testing.assert_allclose(product(rows), rows @ w.T, 1e-4, 1e-3)
