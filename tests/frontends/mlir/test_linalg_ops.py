"""The named linalg ops, attention and quantization."""

import numpy as np
import pytest
from both_ways import check_body, function, random
from numpy.lib.stride_tricks import sliding_window_view

import ircomp
from ircomp.analysis.bodies import as_contraction

BINARY = "ins(%a, %b : $A, $B) outs(%c : $C) -> $0"
EXTENTS = dict(zip("bmnkMNK", (2, 3, 4, 5, 2, 3, 2)))


def maps(dims, *results):
    listed = (f"affine_map<({', '.join(dims)}) -> ({', '.join(r)})>" for r in results)
    return f"indexing_maps = [{', '.join(listed)}]"


@pytest.mark.parametrize(
    ("op", "formula"),
    [
        ("dot", "k,k->"),
        ("vecmat", "k,kn->n"),
        ("batch_matvec", "bmk,bk->bm"),
        ("matmul_transpose_a", "km,kn->mn"),
        ("batch_matmul_transpose_b", "bmk,bnk->bmn"),
        ("batch_reduce_matmul", "bmk,bkn->mn"),
        ("batch_mmt4d", "bMKmk,bNKnk->bMNmn"),
        ("matmul " + maps("mnk", "k", "nk", "mn"), "k,nk->mn"),
        ("contract " + maps("bmnk", "kbm", "nk", "nmb"), "kbm,nk->nmb"),
    ],
)
def test_contractions(op, formula):
    left, right, out = formula.replace("->", ",").split(",")
    a, b, c = (
        random(*map(EXTENTS.get, letters), dtype=dtype)
        for letters, dtype in ((left, np.int8), (right, np.int16), (out, np.int32))
    )
    c = np.asarray(c)
    summed = "".join(letter for letter in out if letter in left + right)
    expected = np.asarray(c + np.einsum(f"{left},{right}->{summed}", a, b, dtype=np.int32))
    body = f"%r0 = linalg.{op} {BINARY}"
    check_body(body, [a, b, c], [expected])
    (parsed,) = ircomp.parse(function(body, [a, b, c], [c])).functions[0].body.ops
    assert as_contraction(parsed)


def test_unsigned_and_quantized_matmul():
    a, b, c = random(3, 5, dtype=np.int8), random(5, 4, dtype=np.int8), random(3, 4, dtype=np.int32)
    check_body(
        f"""%r0 = linalg.matmul {{cast = #linalg.type_fn<cast_unsigned>}} {BINARY}
        %r1 = linalg.quantized_matmul ins(%a, %b, %d, %e : $A, $B, i32, i32) outs(%c : $C) -> $1""",
        [a, b, c, np.int32(3), np.int32(-7)],
        [
            c + a.view(np.uint8).astype(np.int32) @ b.view(np.uint8),
            c + (a.astype(np.int32) - 3) @ (b.astype(np.int32) + 7),
        ],
    )


STEPS = "{strides = dense<[2, 1]> : tensor<2xi64>, dilations = dense<[1, 2]> : vector<2xi64>}"


def windows(image, letters):
    """The 2×3 windows under ``STEPS``, whose axes come last."""
    axes = letters.index("h"), letters.index("w")
    return sliding_window_view(image, (2, 5), axes)[..., ::2].take([0, 2, 4], axes[0])


@pytest.mark.parametrize(
    ("op", "formula"),
    [
        ("conv_2d_nhwc_hwcf", "nhwcHW,HWcf->nhwf"),
        ("conv_2d_nchw_fchw", "nchwHW,fcHW->nfhw"),
        ("conv_2d_ngchw_gfchw", "ngchwHW,gfcHW->ngfhw"),
        ("conv_2d_nhwgc_gfhwc", "nhwgcHW,gfHWc->nhwgf"),
        ("depthwise_conv_2d_nchw_chw", "nchwHW,cHW->nchw"),
        ("depthwise_conv_2d_nhwc_hwcm", "nhwcHW,HWcm->nhwcm"),
    ],
)
def test_convolutions(op, formula):
    extents = dict(zip("nhwcfgmHW", (2, 7, 8, 3, 4, 2, 2, 2, 3)))
    image, kernel = formula.partition("-")[0].split(",")
    a, b = random(*map(extents.get, image[:-2])), random(*map(extents.get, kernel))
    sums = np.einsum(formula, windows(a, image), b)
    c = random(*sums.shape)
    check_body(f"%r0 = linalg.{op} {STEPS} {BINARY}", [a, b, c], [c + sums])


def test_poolings():
    a, b = random(2, 7, 8, 3, dtype=np.int8), random(2, 3, dtype=np.int8)
    seen, c = windows(a, "nhwc"), random(2, 3, 4, 3, dtype=np.int8)
    kinds = ("sum", "max", "min_unsigned")
    check_body(
        "\n".join(f"%r{n} = linalg.pooling_nhwc_{k} {STEPS} {BINARY}" for n, k in enumerate(kinds)),
        [a, b, c],
        [
            c + seen.sum((4, 5), np.int8),
            np.maximum(c, seen.max((4, 5))),
            np.minimum(c.view(np.uint8), seen.view(np.uint8).min((4, 5))),
        ],
    )


def test_elementwise_ops_of_every_age():
    a, b = random(3, 4) / 4, random(4)
    unary = "ins(%a : $A) outs(%a : $A) -> $A"
    check_body(
        f"""%r0 = linalg.exp {unary}
        %r1 = linalg.elemwise_unary {{fun = #linalg.unary_fn<abs>}} {unary}
        %r2 = linalg.elementwise kind=#linalg.elementwise_kind<square> {unary}
        %r3 = linalg.elementwise <sub> {maps("ij", "ij", "j", "ij")} ins(%a, %b : $A, $B) outs(%a : $A) -> $A
        %r4 = linalg.elemwise_binary {{fun = #linalg.binary_fn<max_signed>}} ins(%a, %c : $A, i8) outs(%a : $A) -> $A
        %r5 = linalg.map {{ arith.subf }} ins(%a, %r2 : $A, $A) outs(%a : $A)
        %r6 = linalg.map ins(%a : $A) outs(%a : $A) (%x: f32) {{
          %y = arith.negf %x : f32
          linalg.yield %y : f32
        }}""",
        [a, b, np.int8(-1)],
        [np.exp(a), abs(a), a * a, a - b, np.maximum(a, -1), a - a * a, -a],
        1e-6,
    )


def test_rearranging_and_reducing():
    a, b, c = random(2, 3, 4), random(3), random(4, 2, 3)
    powers = np.exp(a - a.max(1, keepdims=True))
    check_body(
        """%r0 = linalg.transpose ins(%a : $A) outs(%c : $C) permutation = [2, 0, 1]
        %r1 = linalg.broadcast ins(%b : $B) outs(%a : $A) dimensions = [0, 2]
        %r2 = linalg.reduce { arith.subf } ins(%a : $A) outs(%b : $B) dimensions = [0, 2]
        %r3 = linalg.reduce ins(%a : $A) outs(%b : $B) dimensions = [0, 2] (%x: f32, %most: f32) {
          %y = arith.maximumf %x, %most : f32
          linalg.yield %y : f32
        }
        %r4 = linalg.softmax dimension(1) ins(%a : $A) outs(%a : $A) -> $A""",
        [a, b, c],
        [
            a.transpose(2, 0, 1),
            np.broadcast_to(b[:, None], a.shape),
            b - a.sum((0, 2)),
            np.maximum(b, a.max((0, 2))),
            powers / powers.sum(1, keepdims=True),
        ],
        1e-6,
    )


def attention_inputs():
    return random(2, 3, 4) / 4, random(2, 5, 4) / 4, random(2, 5, 6), np.float32(0.5)


def softmax_times(scores, values):
    with np.errstate(invalid="ignore"):
        return np.exp(scores) / np.exp(scores).sum(-1, keepdims=True) @ values


@pytest.mark.parametrize("boolean", [True, False])
def test_attention(boolean):
    q, k, v, scale = attention_inputs()
    visible = np.tri(3, 5, -1, bool)  # The first row is hidden whole.
    bias = np.where(visible, 0 if boolean else random(3, 5) / 4, -np.inf).astype(np.float32)
    check_body(
        f"""%out = tensor.empty() : $0
        %r0 = iree_linalg_ext.attention {{{maps("bmnkj", "bmk", "bjk", "bjn", "", "mj", "bmn")}}}
            ins(%a, %b, %c, %d, %e : $A, $B, $C, f32, $E) outs(%out : $0) {{
          ^bb0(%score: f32):
          iree_linalg_ext.yield %score : f32
        }} -> $0""",
        [q, k, v, scale, visible if boolean else bias],
        [softmax_times(q @ k.mT * scale + bias, v)],
        1e-5,
    )


def test_attention_region_sees_positions():
    q, k, v, scale = attention_inputs()
    check_body(
        f"""%out = tensor.empty() : $0
        %r0 = iree_linalg_ext.attention {{decomposition_config = {{use_exp2 = false}},
            {maps("bmnkj", "bmk", "bjk", "bjn", "", "bmn")}}}
            ins(%a, %b, %c, %d : $A, $B, $C, f32) outs(%out : $0) {{
          ^bb0(%score: f32):
          %j = iree_linalg_ext.index 4 : index
          %i = arith.index_cast %j : index to i32
          %f = arith.sitofp %i : i32 to f32
          %s = arith.subf %score, %f : f32
          iree_linalg_ext.yield %s : f32
        }} -> $0""",
        [q, k, v, scale],
        [softmax_times(q @ k.mT * scale - np.arange(5, dtype=np.float32), v)],
        1e-5,
    )


def test_quantization():
    x, scale, zero = random(3, 4) * 25, np.float32([2, 4, 0.5]), np.uint8([200, 3, 128])
    levels = np.clip(np.rint(x / scale[:, None]) + zero[:, None], 0, 255)
    common = f"{maps('ij', 'ij', 'i', 'i', 'ij')}, quant_min = 0, quant_max = 255, zp_unsigned"
    check_body(
        f"""%out = tensor.empty() : $0
        %r0 = iree_linalg_ext.quantize_affine <{common}, storage_unsigned> ins(%a, %b, %c : $A, $B, $C) outs(%out : $0) -> $0
        %r1 = iree_linalg_ext.dequantize_affine <{common}, input_unsigned> ins(%r0, %b, %c : $0, $B, $C) outs(%a : $A) -> $A""",
        [x, scale, zero],
        [levels.astype(np.uint8), (levels - zero[:, None]) * scale[:, None]],
    )


def test_winograd_transforms_give_a_convolution():
    image, kernel = random(1, 14, 8, 1), random(3, 3)
    points = np.array([0, 1, -1, 2, -2, 0.5, -0.5])
    weights = np.array([1, -2 / 9, -2 / 9, 1 / 90, 1 / 90, 32 / 45, 32 / 45])
    g = np.vstack([np.vander(points, 3, increasing=True) * weights[:, None], [0, 0, 1]])
    sums = np.einsum("nhwcHW,HW->nhwc", sliding_window_view(image, (3, 3), (1, 2)), kernel)
    tiles, sizes = (
        "tensor<8x8x1x2x1x1xf32>",
        "output_tile_size(6) kernel_size(3) image_dimensions([1, 2])",
    )
    check_body(
        f"""%e = tensor.empty() : {tiles}
        %t = iree_linalg_ext.winograd.input_transform {sizes} ins(%a : $A) outs(%e : {tiles}) -> {tiles}
        %f = linalg.broadcast ins(%b : $B) outs(%e : {tiles}) dimensions = [2, 3, 4, 5]
        %p = arith.mulf %t, %f : {tiles}
        %out = tensor.empty() : $0
        %r0 = iree_linalg_ext.winograd.output_transform {sizes} ins(%p : {tiles}) outs(%out : $0) -> $0""",
        [image, (g @ kernel @ g.T).astype(np.float32)],
        [sums],
        2e-3,
    )
