"""Value ranges, and the integer contractions that they narrow."""

import numpy as np
import pytest
from both_ways import check, function

import ircomp
from ircomp.analysis.bodies import as_contraction
from ircomp.analysis.ranges import Ranges
from ircomp.pipeline import passes_until, run_passes
from ircomp.targets import Options, host_target


def after(name, text):
    return run_passes(ircomp.parse(text), passes_until(name), Options(host_target())).functions[0]


def elementwise(result, ins, type, body, places=None):
    """``ins`` maps tensors to their types. The body sees ``%x0``, ``%x1``… and defines ``%y``."""

    def element(tensor):
        return tensor[7:-1].rpartition("x")[2]

    dims = ", ".join("ijkl"[: type.count("x")])
    places = [*(places or [dims] * len(ins)), dims]
    maps = ", ".join(f"affine_map<({dims}) -> ({place})>" for place in places)
    args = ", ".join(f"%x{n}: {element(t)}" for n, t in enumerate([*ins.values(), type]))
    kinds = ", ".join(['"parallel"'] * type.count("x"))
    return f"""
      {result}.empty = tensor.empty() : {type}
      {result} = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}
          ins({", ".join(ins)} : {", ".join(ins.values())}) outs({result}.empty : {type}) {{
      ^bb0({args}):
        {body}
        linalg.yield %y : {element(type)}
      }} -> {type}"""


def tensor(shape, element):
    return f"tensor<{''.join(f'{n}x' for n in shape)}{element}>"


def extreme(shape, dtype):
    """Half of the values are the least or the greatest."""
    rng, info = np.random.default_rng([*shape, 1]), np.iinfo(dtype)
    drawn = rng.integers(info.min, info.max, shape, endpoint=True)
    ends = rng.choice([info.min, info.max], shape)
    return np.where(rng.random(shape) < 0.5, drawn, ends).astype(dtype)


BYTES = np.arange(-128, 128, dtype=np.int8)
S, U = np.meshgrid(BYTES.astype(np.int32), BYTES.view(np.uint8).astype(np.int32))


@pytest.mark.parametrize(
    ("body", "values", "tight"),
    [
        ("arith.addi %s, %u : i32", S + U, True),
        ("arith.subi %s, %u : i32", S - U, True),
        ("arith.muli %s, %u : i32", S * U, True),
        ("arith.maxsi %s, %u : i32", np.maximum(S, U), True),
        ("arith.minsi %s, %u : i32", np.minimum(S, U), True),
        ("arith.select %less, %s, %u : i32", np.where(S < U, S, U), False),
        ("arith.andi %s, %u : i32", S & U, True),
        ("arith.andi %s, %minus : i32", S & -3, False),
        ("arith.shrsi %s, %three : i32", S >> 3, True),
        ("arith.shrui %s, %three : i32", S.view(np.uint32) >> 3, False),
        ("arith.extui %less : i1 to i32", (S < U).astype(int), True),
        ("arith.extsi %less : i1 to i32", -(S < U).astype(int), True),
        ("arith.extsi %wrapped : i8 to i32", U.astype(np.int8), True),
        ("arith.muli %u, %huge : i32", U * np.int32(1 << 24), False),
    ],
)
def test_a_range_holds_every_value(body, values, tight):
    opening = """
        %s = arith.extsi %x0 : i8 to i32
        %u = arith.extui %x1 : i8 to i32
        %three = arith.constant 3 : i32
        %minus = arith.constant -3 : i32
        %huge = arith.constant 16777216 : i32
        %less = arith.cmpi slt, %s, %u : i32
        %wrapped = arith.trunci %u : i32 to i8
        %y = """
    ops = elementwise(
        "%r0", {"%a": "tensor<256xi8>", "%b": "tensor<256xi8>"}, "tensor<256xi32>", opening + body
    )
    main = after("normalize", function(ops, [BYTES, BYTES], [S[0]]))
    low, high = Ranges().of(main.body.results[0])
    assert low <= values.min() and values.max() <= high
    assert not tight or (low, high) == (values.min(), values.max())


def test_a_range_takes_in_padding():
    ops = elementwise(
        "%u", {"%a": "tensor<256xi8>"}, "tensor<256xi32>", "%y = arith.extui %x0 : i8 to i32"
    )
    ops += """
      %fill = arith.constant -700 : i32
      %r0 = tensor.pad %u low[1] high[0] { ^bb0(%i: index): tensor.yield %fill : i32 } : tensor<256xi32> to $0"""
    main = after("normalize", function(ops, [BYTES], [np.zeros(257, np.int32)]))
    assert Ranges().of(main.body.results[0]) == (-700, 255)


def check_narrowed(ops, arguments, expected, factors):
    text = function(ops, arguments, [expected])
    check(text, arguments, [expected])
    found = filter(None, map(as_contraction, after("narrow-contractions", text).body.ops))
    assert [" ".join(map(str, contraction.types)) for contraction in found] == [factors]


def centred(result, name, data, zero_name, zero, place):
    """``data - zero`` as i32, where ``place`` says which axis the zero points lie along."""
    extend = [f"arith.ext{'u' if x.dtype.kind == 'u' else 's'}i" for x in (data, zero)]
    types = [f"i{8 * x.itemsize}" for x in (data, zero)]
    body = f"""%x = {extend[0]} %x0 : {types[0]} to i32
        %z = {extend[1]} %x1 : {types[1]} to i32
        %y = arith.subi %x, %z : i32"""
    ins = {name: tensor(data.shape, types[0]), zero_name: tensor(zero.shape, types[1])}
    places = [", ".join("ijkl"[: data.ndim]), place]
    return elementwise(result, ins, tensor(data.shape, "i32"), body, places)


def zeros(result, shape, element):
    return f"\n{result} = arith.constant dense<0> : {tensor(shape, element)}\n"


def onnx_matmul(a, b, za, zb, places, truncated=True):
    """MatMulInteger as it is imported: the ops, and what they give."""
    shape = len(a), b.shape[1]
    ops = centred("%p", "%a", a, "%c", za, places[0]) + centred("%q", "%b", b, "%d", zb, places[1])
    wide, name = tensor(shape, "i64"), "%sums" if truncated else "%r0"
    ops += zeros("%zeros", shape, "i64")
    ops += f"{name} = linalg.matmul ins(%p, %q : {tensor(a.shape, 'i32')}, {tensor(b.shape, 'i32')}) outs(%zeros : {wide}) -> {wide}"
    if truncated:
        ops += elementwise(
            "%r0", {name: wide}, tensor(shape, "i32"), "%y = arith.trunci %x0 : i64 to i32"
        )
    left, right = (
        x.astype(np.int64) - (z[:, None] if place == "i" else z)
        for x, z, place in zip((a, b), (za, zb), places)
    )
    return ops, [a, b, za, zb], (left @ right).astype(np.int32 if truncated else np.int64)


@pytest.mark.parametrize(
    ("left", "right", "places", "factors"),
    [
        ("u1", "i1", ("", ""), "i8 i8 i32"),
        ("u1", "u1", ("", "j"), "i8 i8 i32"),
        ("i1", "i1", ("i", "j"), "i8 i8 i32"),
        ("i1", "u1", ("i", ""), "i8 i8 i32"),
        # A zero point that changes along K cannot leave the sum.
        ("u1", "i1", ("j", "j"), "i16 i8 i32"),
        ("u1", "u1", ("j", "i"), "i16 i16 i32"),
        ("u2", "i1", ("", ""), "i32 i32 i64"),
    ],
)
def test_zero_points(left, right, places, factors):
    a, b = extreme((7, 19), left), extreme((19, 21), right)
    za, zb = (
        extreme((x.shape["ij".index(place)],) if place else (), x.dtype)
        for x, place in zip((a, b), places)
    )
    check_narrowed(*onnx_matmul(a, b, za, zb, places), factors)


@pytest.mark.parametrize(
    ("depth", "truncated", "factors"),
    [(33025, False, "i8 i8 i32"), (33026, False, "i32 i32 i64"), (70000, True, "i8 i8 i32")],
)
def test_sums_at_the_end_of_32_bits(depth, truncated, factors):
    """33025 is the most products of 255 by 255 that fit."""
    a, b = np.full((2, depth), 255, np.uint8), np.full((depth, 2), -128, np.int8)
    points = np.array(0, np.uint8), np.array(127, np.int8)
    check_narrowed(*onnx_matmul(a, b, *points, ("", ""), truncated), factors)


def test_a_difference_that_wraps_is_not_multiplied_out():
    a, b, zero = extreme((5, 12), "i1"), extreme((12, 9), "i1"), np.array(100, np.int8)
    body = "%d8 = arith.subi %x0, %x1 : i8\n%y = arith.extsi %d8 : i8 to i32"
    ops = elementwise(
        "%p", {"%a": "tensor<5x12xi8>", "%c": "tensor<i8>"}, "tensor<5x12xi32>", body, ["i, j", ""]
    )
    ops += zeros("%zeros", (5, 9), "i32")
    ops += "%r0 = linalg.matmul ins(%p, %b : tensor<5x12xi32>, $B) outs(%zeros : $0) -> $0"
    check_narrowed(ops, [a, b, zero], (a - zero).astype(np.int32) @ b, "i8 i8 i32")


def test_quantized_matmul_with_dynamic_sizes():
    text = """
    func.func @main(%a: tensor<?x?xi8>, %b: tensor<?x?xi8>, %c: tensor<?x?xi32>) -> tensor<?x?xi32> {
      %za = arith.constant -128 : i32
      %zb = arith.constant 127 : i32
      %r = linalg.quantized_matmul ins(%a, %b, %za, %zb : tensor<?x?xi8>, tensor<?x?xi8>, i32, i32) outs(%c : tensor<?x?xi32>) -> tensor<?x?xi32>
      return %r : tensor<?x?xi32>
    }"""
    a, b, c = extreme((9, 31), "i1"), extreme((31, 18), "i1"), extreme((9, 18), "i4")
    check(text, [a, b, c], [c + (a.astype(np.int32) + 128) @ (b.astype(np.int32) - 127)])
    found = filter(None, map(as_contraction, after("narrow-contractions", text).body.ops))
    assert [[type.bits for type in contraction.types] for contraction in found] == [[8, 8, 32]]


def test_zero_points_of_any_size():
    a, b, c = extreme((4, 11), "i1"), extreme((11, 6), "i1"), extreme((4, 6), "i4")
    za, zb = np.int32(2**31 - 1), np.int32(-77777)
    ops = "%r0 = linalg.quantized_matmul ins(%a, %b, %d, %e : $A, $B, i32, i32) outs(%c : $C) -> $C"
    check_narrowed(ops, [a, b, c, za, zb], c + (a - za) @ (b - zb), "i32 i32 i32")


@pytest.mark.parametrize(
    ("za", "zb", "factors"),
    [
        (0, -5, "i8 i8 i32"),
        (-128, 127, "i8 i8 i32"),
        (127, -128, "i8 i8 i32"),
        (7, 3, "i8 i8 i32"),
    ],
)
def test_quantized_convolution(za, zb, factors):
    image, filters = extreme((2, 9, 8, 6), "i1"), extreme((3, 2, 6, 10), "i1")
    windows = np.lib.stride_tricks.sliding_window_view(image.astype(np.int32) - za, (3, 2), (1, 2))
    sums = np.einsum("nhwcyx,yxcf->nhwf", windows[:, ::2, ::2], filters.astype(np.int32) - zb)
    ops = f"""{zeros("%zeros", sums.shape, "i32")}
      %za = arith.constant {za} : i32
      %zb = arith.constant {zb} : i32
      %r0 = linalg.conv_2d_nhwc_hwcf_q {{strides = dense<2> : tensor<2xi64>, dilations = dense<1> : tensor<2xi64>}}
          ins(%a, %b, %za, %zb : $A, $B, i32, i32) outs(%zeros : $0) -> $0"""
    check_narrowed(ops, [image, filters], sums, factors)
