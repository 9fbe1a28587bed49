"""The pattern language, and the formulas that the passes look for."""

import numpy as np
import pytest
from sketch import Sketch

import ircomp
from ircomp import pipeline
from ircomp.analysis.attention import as_attention
from ircomp.analysis.patterns import ANYTHING, exp, formula, maximum, reshaped, through, total
from ircomp.analysis.quantized import as_dequantization
from ircomp.targets import Options, host_target


def returned(s, tensor):
    """The IR's value for a tensor of a sketch, and the function's arguments."""
    body = ircomp.parse(s.returns(tensor).text).functions[0].body
    return body.results[0], body.args


def yielded(text):
    """The last value of a body on three floats, and the body's arguments."""
    s = Sketch()
    ins = [s.input(2) for _ in range(3)]
    value, _ = returned(s, s.generic("i,i,i->i", ins, text, ins[0].data))
    (body,) = value.owner.regions
    return body.results[0], body.args[:3]


def row_maxima(s, x):
    body = "%r = arith.maximumf %a, %out : f32"
    return s.generic("ij->i", [x], body, x.data.max(1), start=-np.inf)


def softmax(s, x, peaks_of=None, sums="ij->i"):
    peaks = row_maxima(s, peaks_of or x)
    body = "%d = arith.subf %a, %b : f32; %r = math.exp %d : f32"
    e = s.map("ij,i->ij", [x, peaks], body, lambda a, b: np.exp(a - b))
    return s.binary("divf", e, s.sum(sums, e), f"ij,{sums[-1]}->ij")


def test_sums_and_products_match_in_either_order_and_differences_do_not():
    value, (a, b, c) = yielded("%d = arith.subf %a, %b : f32; %r = arith.mulf %c, %d : f32")
    found = list(formula(lambda x, y, z: (x - y) * z).matches(value))
    assert found == [{"x": a, "y": b, "z": c}]
    assert formula(lambda x, y, z: (x - y) + z).match(value) is None


def test_a_repeated_name_is_one_value_even_if_that_takes_the_second_order():
    value, (a, b, _) = yielded("%p = arith.mulf %a, %b : f32; %r = arith.addf %p, %b : f32")
    assert formula(lambda x, y: x * y + x).match(value) == {"x": b, "y": a}
    assert formula(lambda x, y: x * x + y).match(value) is None


def test_an_alternative_that_fails_binds_nothing():
    value, (a, b, _) = yielded("%r = arith.divf %a, %b : f32")
    pattern = formula(lambda x, y, z: (z / exp(y)) | (x / y))
    assert list(pattern.matches(value)) == [{"x": a, "y": b}]


def test_a_condition_chooses_among_matches():
    value, (a, b, _) = yielded("%r = arith.addf %a, %b : f32")
    pattern = formula(lambda x, y: x.where(lambda v: v is b) + y)
    assert list(pattern.matches(value)) == [{"x": b, "y": a}]


def test_the_longest_chain_comes_first():
    value, (a, _, _) = yielded("%n = arith.negf %a : f32; %r = math.absf %n : f32")
    pattern = formula(lambda x: through(["arith.negf", "math.absf"], x))
    assert [found["x"] for found in pattern.matches(value)] == [a, *value.owner.operands, value]


def test_only_a_match_that_starts_at_a_tensor_goes_from_op_to_op():
    s = Sketch()
    difference = s.binary("subf", s.input(4), s.input(4))
    value, (a, b) = returned(s, s.unary("math.exp", difference, np.exp))
    pattern = formula(lambda x, y: exp(x - y))
    assert pattern.match(value) == {"x": a, "y": b}
    assert pattern.match(value.owner.regions[0].results[0]) is None


def test_a_reduction_is_known_by_its_combiner_and_not_as_an_elementwise_op():
    s = Sketch()
    value, (a, b) = returned(s, s.matmul(s.input(2, 3), s.input(3, 4)))
    assert formula(lambda x, y: total(x * y)).match(value) == {"x": a, "y": b}
    assert maximum(ANYTHING).match(value) is None
    assert (ANYTHING + ANYTHING).match(value) is None


def test_a_reshape_is_passed_only_where_the_pattern_says_so():
    s = Sketch()
    value, (a,) = returned(s, s.reshape(row_maxima(s, s.input(4, 3)), 2, 2))
    assert formula(lambda x: reshaped(maximum(x))).match(value) == {"x": a}
    assert formula(lambda x: maximum(x)).match(value) is None


def test_attention_has_any_scores():
    s = Sketch()
    scores = s.binary("addf", s.matmul(s.input(4, 3), s.input(3, 4)), s.input(4, 4))
    value, _ = returned(s, s.matmul(softmax(s, scores), s.input(4, 5)))
    found = as_attention(value.owner)
    assert (found.numerators, found.sums) == value.owner.operands[0].owner.operands[:2]
    assert found.sums_map.used == [0]


def test_a_softmax_across_the_rows_of_a_product_is_no_attention():
    s = Sketch()
    value, _ = returned(s, s.matmul(softmax(s, s.input(4, 4), sums="ij->j"), s.input(4, 5)))
    assert as_attention(value.owner) is None


def test_a_division_is_not_deferred_after_the_maximum_of_another_tensor():
    """The numerators are near the largest f32, so their products with the values would overflow."""
    s = Sketch()
    scores, other, values = s.input(8, 16), s.input(8, 16), s.input(16, 8)
    scores.data[:], other.data[:], values.data[:] = 86, 1, 100
    s.returns(s.matmul(softmax(s, scores, other), values)).after(until="defer-divisions")


@pytest.mark.parametrize(
    ("maxima", "subtracted", "start", "is_deferred"),
    [("ij->i", "i", -np.inf, True), ("ij->i", "i", float(np.finfo("f").min), True),
     ("ij->i", "i", 80.0, False), ("ij->", "", -np.inf, False), ("ij->j", "j", -np.inf, False),
     ("ij->j", "i", -np.inf, False), ("ij->i", "j", -np.inf, False)],
)  # fmt: skip
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_a_division_is_deferred_only_after_the_maximum_of_the_row(
    maxima, subtracted, start, is_deferred, size
):
    """After any other, numerators may be so far from 1 that their products leave f32's range."""
    s = Sketch()
    scores, values = s.input(8, 8), s.input(8, 4)
    scores.data[:], values.data[:] = 0, size
    scores.data[0] = 80 if start < 0 else 0
    axis = {"ij->i": 1, "ij->j": 0, "ij->": None}[maxima]
    largest = np.asarray(scores.data.max(axis, initial=start))
    peaks = s.generic(maxima, [scores], "%r = arith.maximumf %a, %out : f32", largest, start=start)
    body = "%d = arith.subf %a, %b : f32; %r = math.exp %d : f32"
    e = s.map(f"ij,{subtracted}->ij", [scores, peaks], body, lambda a, b: np.exp(a - b))
    s.returns(s.matmul(s.binary("divf", e, s.sum("ij->i", e), "ij,i->ij"), values))
    passes = pipeline.passes_until("defer-divisions")
    module = pipeline.run_passes(ircomp.parse(s.text), passes, Options(host_target()))
    assert ("arith.divf" in str(module).rpartition("linalg.generic")[2]) == is_deferred
    result = ircomp.compile(ircomp.parse(s.text))["main"](scores.data, values.data)
    np.testing.assert_allclose(result, size, 1e-5)


SCALED = "%r = arith.mulf %c, %x : f32"


@pytest.mark.parametrize(
    ("body", "unsigned", "has_zero_point"),
    [
        (f"%x = arith.sitofp %a : i8 to f32; {SCALED}", False, False),
        (f"%w = arith.extui %a : i8 to i32; %x = arith.sitofp %w : i32 to f32; {SCALED}", True, False),
        (f"%w = arith.uitofp %a : i8 to f32; %x = arith.subf %w, %b : f32; {SCALED}", True, True),
    ],
)  # fmt: skip
def test_the_parts_of_a_dequantization(body, unsigned, has_zero_point):
    found = dequantization(body)
    levels, zero_point, scale, _ = found.op.regions[0].args
    assert (found.levels, found.unsigned, found.scale) == (levels, unsigned, scale)
    assert found.zero_point is (zero_point if has_zero_point else None)


@pytest.mark.parametrize(
    "body",
    [
        f"%w = arith.extsi %a : i8 to i32; %x = arith.uitofp %w : i32 to f32; {SCALED}",
        f"%k = arith.constant 3 : i8; %w = arith.subi %a, %k : i8; %x = arith.sitofp %w : i8 to f32; {SCALED}",
        f"%w = arith.sitofp %a : i8 to f32; %x = arith.subf %b, %w : f32; {SCALED}",
        "%x = arith.sitofp %a : i8 to f32; %r = arith.mulf %x, %x : f32",
    ],
    ids=["sign read as a magnitude", "difference wraps", "levels subtracted", "levels as scale"],
)
def test_what_is_no_dequantization(body):
    assert dequantization(body) is None


def dequantization(body):
    s = Sketch()
    ins = [s.input(2, 4, element="i8"), s.input(4), s.input(4)]
    return as_dequantization(returned(s, s.generic("ij,j,j->ij", ins, body, ins[0].data))[0])
