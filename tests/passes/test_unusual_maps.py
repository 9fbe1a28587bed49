"""Programs that look like what a pass rewrites, but for a map, a shared operand or a type."""

import numpy as np
import pytest
from both_ways import ELEMENTS, check_body, function, random, type_of

import ircomp
from ircomp import pipeline

FLOAT_PRODUCTS = "%p = arith.mulf %x0, %x1 : f32; %y = arith.addf %out, %p : f32"
CENTRED = (
    "%u = arith.extsi %x0 : i8 to i32; %v = arith.extsi %x1 : i8 to i32; "
    "%d = arith.subi %u, %v : i32"
)


def generic(name, like, loops, reads, written, body="", last="%y"):
    """An op that starts from zeros. ``reads`` has the name, an example and the index of each input,
    whose elements are ``%x0``, ``%x1``…."""
    names, arrays, places = zip(*reads)
    type, element = type_of(like), ELEMENTS[like.dtype.name]
    maps = ", ".join(f"affine_map<({', '.join(loops)}) -> ({at})>" for at in (*places, written))
    kinds = ", ".join('"parallel"' if loop in written else '"reduction"' for loop in loops)
    args = ", ".join(f"%x{n}: {ELEMENTS[x.dtype.name]}" for n, x in enumerate(arrays))
    return f"""
    {name}_zeros = arith.constant dense<{like.dtype.type(0)}> : {type}
    {name} = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}
      ins({", ".join(names)} : {", ".join(map(type_of, arrays))}) outs({name}_zeros : {type}) {{
    ^bb0({args}, %out: {element}):
      {body.replace("; ", chr(10))}
      linalg.yield {last} : {element}
    }} -> {type}"""


def constant(name, array):
    return f"\n{name} = arith.constant dense<{array.tolist()}> : {type_of(array)}"


def test_a_sum_reads_a_tensor_both_reshaped_and_transposed():
    x = random(4, 6, 5)
    view = x.reshape(6, 4, 5)
    sums = (view - x.transpose(1, 0, 2)).sum((1, 2))
    reads = [("%view", view, "i, j, k"), ("%a", x, "j, i, k")]
    body = "%d = arith.subf %x0, %x1 : f32; %y = arith.addf %out, %d : f32"
    text = f"%view = flow.tensor.reshape %a : $A -> {type_of(view)}"
    check_body(text + generic("%r0", sums, "ijk", reads, "i", body), [x], [sums])


def test_a_softmax_of_halves_does_not_overflow_in_its_product():
    scores, values = np.zeros((2, 512), np.float16), np.full((512, 4), 200, np.float16)
    rows, means = scores[:, 0], values[:2]

    def by_row(name, left, right, body):
        reads = [(left, scores, "i, j"), (right, rows, "i")]
        return generic(name, scores, "ij", reads, "i, j", body)

    def reduced(name, terms, combiner):
        body = f"%y = arith.{combiner} %x0, %out : f16"
        return generic(name, rows, "ij", [(terms, scores, "i, j")], "i", body)

    text = reduced("%top", "%a", "maximumf")
    text += by_row("%e", "%a", "%top", "%d = arith.subf %x0, %x1 : f16; %y = math.exp %d : f16")
    text += reduced("%total", "%e", "addf")
    text += by_row("%shares", "%e", "%total", "%y = arith.divf %x0, %x1 : f16")
    reads = [("%shares", scores, "i, k"), ("%b", values, "k, n")]
    text += generic("%r0", means, "ink", reads, "i, n", FLOAT_PRODUCTS.replace("f32", "f16"))
    check_body(text, [scores, values], [means], 0.05)


def test_padding_takes_the_zero_point_that_is_read():
    x, w, zero_points = random(3, 4, dtype="i1"), random(6, 5, dtype="i1"), np.int8([1, 2, 7])
    lhs, rhs = np.float32(x - 7) / 2, np.float32(w - 1) / 2
    padded = np.pad(lhs, [(0, 0), (1, 1)])
    body = f"{CENTRED}; %f = arith.sitofp %d : i32 to f32; %y = arith.mulf %f, %half : f32"
    text = "%half = arith.constant 0.5 : f32\n%zero = arith.constant 0.0 : f32"
    text += generic("%lhs", lhs, "ij", [("%a", x, "i, j"), ("%c", zero_points, 2)], "i, j", body)
    text += generic("%rhs", rhs, "ij", [("%b", w, "i, j"), ("%c", zero_points, 0)], "i, j", body)
    text += f"""
    %padded = tensor.pad %lhs low[0, 1] high[0, 1] {{
    ^bb0(%i: index, %j: index):
      tensor.yield %zero : f32
    }} : {type_of(lhs)} to {type_of(padded)}"""
    reads = [("%padded", padded, "i, k"), ("%rhs", rhs, "k, n")]
    text += generic("%r0", padded @ rhs, "ink", reads, "i, n", FLOAT_PRODUCTS)
    check_body(text, [x, w, zero_points], [padded @ rhs])


def test_a_product_reads_one_of_several_rows_with_zero_points():
    x, w, zero_points = random(3, 6, dtype="i1"), random(6, 5, dtype="i1"), np.int8([1, 2, 7])
    lhs, rhs = np.int32(x - zero_points[:, None]), np.int32(w)
    reads = [("%a", x, "i, j"), ("%c", zero_points, "i")]
    text = generic("%lhs", lhs, "ij", reads, "i, j", CENTRED, "%d")
    text += generic(
        "%rhs", rhs, "ij", [("%b", w, "i, j")], "i, j", "%y = arith.extsi %x0 : i8 to i32"
    )
    body = "%p = arith.muli %x0, %x1 : i32; %y = arith.addi %out, %p : i32"
    reads = [("%lhs", lhs, "0, k"), ("%rhs", rhs, "k, n")]
    text += generic("%r0", lhs[0] @ rhs, "nk", reads, "n", body)
    check_body(text, [x, w, zero_points], [lhs[0] @ rhs])


def test_a_factor_is_made_of_windows_on_tensors_of_different_lengths():
    a, b, w = random(10), random(12), random(3, 4)
    sums = np.lib.stride_tricks.sliding_window_view(a + b[:10], 3) @ w
    reads = [("%a", a, "i + k"), ("%b", b, "i + k"), ("%c", w, "k, n")]
    body = "%s = arith.addf %x0, %x1 : f32; " + FLOAT_PRODUCTS.replace("%x0, %x1", "%s, %x2")
    check_body(generic("%r0", sums, "ink", reads, "i, n", body), [a, b, w], [sums])


def test_an_upsampling_that_also_picks_one_row():
    x, w = random(4, 2, 3), random(5, 4)
    large = x[:, 1:].repeat(8, 2)
    mixed = np.einsum("fc,chp->fhp", w, large)
    reads = [("%a", x, "c, 1, p floordiv 8")]
    text = constant("%w", w) + generic("%large", large, "chp", reads, "c, h, p", last="%x0")
    reads = [("%large", large, "c, 0, p"), ("%w", w, "f, c")]
    text += generic("%r0", mixed, "fpc", reads, "f, 0, p", FLOAT_PRODUCTS)
    check_body(text, [x], [mixed])


def test_upsampled_channels_are_read_through_a_window_of_one():
    x, w = random(4, 3), random(5, 4, 1)
    large = x.repeat(8, 1)
    mixed = w[..., 0] @ large
    reads = [("%a", x, "c, p floordiv 8")]
    text = constant("%w", w) + generic("%large", large, "cp", reads, "c, p", last="%x0")
    reads = [("%large", large, "c + u, p"), ("%w", w, "f, c, u")]
    text += generic("%r0", mixed, "fpcu", reads, "f, p", FLOAT_PRODUCTS)
    check_body(text, [x], [mixed])


def test_a_dispatch_with_an_assertion_is_materialized():
    module = ircomp.parse("""
    func.func @main(%x: tensor<4xf32>, %holds: i1) -> tensor<2xf32> {
      %y = flow.dispatch.region -> (tensor<2xf32>) {
        cf.assert %holds, "it must hold"
        %part = tensor.extract_slice %x[1] [2] [1] : tensor<4xf32> to tensor<2xf32>
        flow.return %part : tensor<2xf32>
      }
      return %y : tensor<2xf32>
    }""")
    passes = [pipeline.find_pass("materialize-encodings")]
    module = pipeline.run_passes(module, passes, pipeline.options_of("host", "f32"))
    x = random(4)
    np.testing.assert_array_equal(ircomp.interpret(module)["main"](x, True), x[1:3])


def test_quantized_weights_meet_activations_that_are_read_backwards():
    x, w = random(8, 80), random(64, 64)
    exact = x[:, 66:2:-1] @ w
    reads = [("%a", x, "i, 66 - k"), ("%w", w, "k, n")]
    text = constant("%w", w) + generic("%r0", exact, "ink", reads, "i, n", FLOAT_PRODUCTS)
    program = ircomp.compile(ircomp.parse(function(text, [x], [exact])), precision="int4")
    assert np.linalg.norm(program["main"](x) - exact) < 0.1 * np.linalg.norm(exact)


def test_a_gather_from_an_empty_product_gives_zeros():
    places, weights, row = np.zeros(1, np.int64), random(8, 8), np.zeros((1, 8), np.float32)
    body = (
        "%i = arith.index_cast %x0 : i64 to index; %j = linalg.index 1 : index; "
        "%y = tensor.extract %powers[%i, %j] : $A"
    )
    text = f"""
    %sums = linalg.matmul ins(%a, %b : $A, $B) outs(%a : $A) -> $A
    %powers = math.exp %sums : $A
    {generic("%r0", row, "ij", [("%c", places, "i")], "i, j", body)}"""
    text = function(text, [random(5, 8), weights, places], [row]).replace("5x8", "?x8")
    main = ircomp.compile(ircomp.parse(text))["main"]
    np.testing.assert_array_equal(main(row[:0], weights, places), row)
    np.testing.assert_array_equal(main(row, weights, places), row + 1)


@pytest.mark.parametrize("axis", ["k", "k floordiv 2"])
def test_quantized_weights_meet_activations_with_two_axes_along_k(axis):
    x, w, k = random(4, 64, 64), random(64, 40), np.arange(64)
    exact = x[:, k if axis == "k" else k // 2, k] @ w
    reads = [("%a", x, f"i, {axis}, k"), ("%w", w, "k, n")]
    text = constant("%w", w) + generic("%r0", exact, "ink", reads, "i, n", FLOAT_PRODUCTS)
    module = ircomp.parse(function(text, [x], [exact]))
    program = ircomp.compile(module, precision="int4", calibration=[{"a": x}] * 8)
    assert np.linalg.norm(program["main"](x) - exact) < 0.1 * np.linalg.norm(exact)


def test_a_lower_precision_leaves_weights_of_which_a_corner_is_read():
    x, w = random(4, 40), random(64, 64)
    exact = x @ w[:33, :40].T
    reads = [("%a", x, "i, k"), ("%flat", w.ravel(), "n * 64 + k")]
    text = f"{constant('%w', w)}\n%flat = flow.tensor.reshape %w : {type_of(w)} -> tensor<4096xf32>"
    text += generic("%r0", exact, "ink", reads, "i, n", FLOAT_PRODUCTS)
    program = ircomp.compile(ircomp.parse(function(text, [x], [exact])), precision="int8")
    np.testing.assert_array_equal(program["main"](x), exact)


def test_a_product_reads_only_the_first_groups_of_its_weights():
    x, levels, scales = random(4, 48), random(5, 4, 16, dtype="i1"), random(5, 4)
    w = levels * scales[..., None]
    rows = w.reshape(5, 64)
    exact = x @ rows[:, :48].T
    body = "%f = arith.sitofp %x0 : i8 to f32; %y = arith.mulf %f, %x1 : f32"
    reads = [("%b", levels, "n, g, j"), ("%c", scales, "n, g")]
    text = generic("%w", w, "ngj", reads, "n, g, j", body)
    text += f"\n%rows = flow.tensor.reshape %w : {type_of(w)} -> {type_of(rows)}"
    reads = [("%a", x, "i, k"), ("%rows", rows, "n, k mod 64")]
    text += generic("%r0", exact, "ink", reads, "i, n", FLOAT_PRODUCTS)
    check_body(text, [x, levels, scales], [exact])


def test_a_mask_that_is_looked_up_stays_finite_in_bf16():
    mask, places = np.triu(np.full((64, 64), np.finfo("f4").min)), np.int64([0, 9])
    body = (
        "%i = arith.index_cast %x0 : i64 to index; %j = linalg.index 1 : index; "
        f"%y = tensor.extract %mask[%i, %j] : {type_of(mask)}"
    )
    text = constant("%mask", mask)
    text += generic("%r0", mask[places], "ij", [("%a", places, "i")], "i, j", body)
    module = ircomp.parse(function(text, [places], [mask[places]]))
    rows = ircomp.compile(module, precision="bf16")["main"](places)
    np.testing.assert_allclose(rows, mask[places], 2**-7)
