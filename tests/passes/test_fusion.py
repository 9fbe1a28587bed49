"""Which dispatches common layers become, and that they compute what NumPy does."""

import itertools

import numpy as np
import pytest
from sketch import Sketch, contractions, dispatches, ops

import ircomp
from ircomp.analysis.bodies import is_copy, is_reduction
from ircomp.ops.structured import Generic


def kinds(sketch):
    """What each dispatch does, after the results have been checked both ways."""

    def kind(dispatch):
        generics = [op for op in ops(dispatch) if isinstance(op.kind, Generic)]
        if contractions(dispatch):
            return "contraction"
        if any(map(is_reduction, generics)):
            return "reduction"
        return "relayout" if all(map(is_copy, generics)) else "elementwise"

    sketch.run_compiled()
    return [kind(dispatch) for dispatch in dispatches(sketch.after(until="plan-memory"))]


def dense(s, x, columns):
    product = s.matmul(x, s.constant(x.data.shape[1], columns))
    return s.binary("addf", product, s.constant(columns), "mn,n->mn")


def softmax(s, x):
    powers = np.exp(x.data - x.data.max(-1, keepdims=True))
    name = f"linalg.softmax dimension({x.data.ndim - 1})"
    return s.named(name, [x], s.empty(x.data.shape), powers / powers.sum(-1, keepdims=True))


def row_mean(s, x):
    count = x.data.shape[1]
    body = f"%n = arith.constant {count}.0 : f32; %r = arith.divf %a, %n : f32"
    return s.map("i->i", [s.sum("ij->i", x)], body, lambda a: a / count)


def rms_norm(s, x):
    scale = s.unary("math.rsqrt", row_mean(s, s.binary("mulf", x, x)), lambda a: a**-0.5)
    scaled = s.binary("mulf", x, scale, "ij,i->ij")
    return s.binary("mulf", scaled, s.constant(x.data.shape[1]), "ij,j->ij")


def layer_norm(s, x):
    centred = s.binary("subf", x, row_mean(s, x), "ij,i->ij")
    return s.binary("addf", rms_norm(s, centred), s.constant(x.data.shape[1]), "ij,j->ij")


def test_an_mlp_with_a_residual_is_two_dispatches():
    s = Sketch()
    x = s.input(19, 24)
    s.returns(s.binary("addf", dense(s, s.relu(dense(s, x, 50)), 24), x))
    assert kinds(s) == ["contraction"] * 2


def test_splitting_heads_happens_on_the_accumulators():
    s = Sketch()
    heads = s.reshape(s.matmul(s.input(19, 24), s.constant(24, 30)), 19, 3, 10)
    s.returns(s.binary("addf", heads, s.constant(3, 10), "mhd,hd->hmd"))
    assert kinds(s) == ["contraction"]


def test_outlined_dispatches_are_fused_afresh():
    s = Sketch()
    x, w = s.input(6, 8), s.input(8, 12)
    product = s.op(
        f"""flow.dispatch.workgroups({x.name}, {w.name}) : ({x.type}, {w.type}) -> $T =
      (%x: !flow.dispatch.tensor<readonly:{x.type}>, %w: !flow.dispatch.tensor<readonly:{w.type}>, %y: !flow.dispatch.tensor<writeonly:$T>) {{
        %a = flow.dispatch.tensor.load %x, offsets = [0, 0], sizes = [6, 8], strides = [1, 1] : !flow.dispatch.tensor<readonly:{x.type}> -> {x.type}
        %b = flow.dispatch.tensor.load %w, offsets = [0, 0], sizes = [8, 12], strides = [1, 1] : !flow.dispatch.tensor<readonly:{w.type}> -> {w.type}
        %zeros = arith.constant dense<0.0> : $T
        %c = linalg.matmul ins(%a, %b : {x.type}, {w.type}) outs(%zeros : $T) -> $T
        flow.dispatch.tensor.store %c, %y, offsets = [0, 0], sizes = [6, 12], strides = [1, 1] : $T -> !flow.dispatch.tensor<writeonly:$T>
        flow.return
      }}""",
        x.data @ w.data,
    )
    s.returns(s.binary("addf", s.reshape(product, 6, 3, 4), s.input(3, 4), "mhd,hd->hmd"))
    assert kinds(s) == ["contraction"]


@pytest.mark.parametrize("layer", [softmax, layer_norm, rms_norm])
def test_a_normalization_is_one_dispatch(layer):
    s = Sketch()
    s.returns(layer(s, s.input(19, 37)))
    assert kinds(s) == ["reduction"]


# Attention


def attention(s, q, k, v, mask, as_one_op):
    """``mask`` is added to the scores."""
    if not as_one_op:
        scores = s.binary("addf", s.matmul(q, k, "bmd,bnd->bmn"), mask)
        return s.matmul(softmax(s, scores), v, "bmn,bne->bme")
    expected = attention(Sketch(), q, k, v, mask, False).data
    scale, out = s.line("arith.constant 1.0 : f32"), s.empty(expected.shape)
    used = ("b, m, d", "b, n, d", "b, n, e", "", "b, m, n", "b, m, e")
    maps = ", ".join(f"affine_map<(b, m, d, n, e) -> ({dims})>" for dims in used)
    return s.op(
        f"""iree_linalg_ext.attention {{indexing_maps = [{maps}]}}
        ins({q.name}, {k.name}, {v.name}, {scale}, {mask.name} : {q.type}, {k.type}, {v.type}, f32, {mask.type})
        outs({out.name} : $T) {{
        ^bb0(%score: f32):
          iree_linalg_ext.yield %score : f32
        }} -> $T""",
        expected,
    )


@pytest.mark.parametrize("as_one_op", [False, True])
def test_attention_is_fused_and_right_even_for_extreme_scores(as_one_op):
    s = Sketch()
    q, k, v, mask = s.input(2, 19, 8), s.input(2, 23, 8), s.input(2, 23, 10), s.input(2, 19, 23)
    s.returns(attention(s, q, k, v, mask, as_one_op))
    assert len(contractions(dispatches(s.after(until="plan-memory"))[-1])) == 2
    module, arguments = ircomp.parse(s.text), [x.data for x in s.inputs]
    program = ircomp.compile(module)
    s.assert_computed_by(program)

    q.data[0, 0] *= 2.0**100
    mask.data[0, 1], mask.data[0, 2], mask.data[0, 3, :-1] = -np.inf, -3e38, -np.inf
    compiled = program["main"](*arguments)
    np.testing.assert_allclose(compiled, ircomp.interpret(module)["main"](*arguments), 1e-5, 1e-5)
    assert np.isfinite(compiled[0, 0]).all()
    np.testing.assert_allclose(compiled[0, 2], v.data[0].mean(0), 1e-5, 1e-5)
    np.testing.assert_allclose(compiled[0, 3], v.data[0, -1], 1e-5, 1e-5)


def test_a_softmax_that_subtracts_no_maximum_is_divided_before_its_product():
    """Its numerators are near the largest f32, so their products with the values would overflow."""
    s = Sketch()
    scores = s.input(8, 16, data=np.full((8, 16), 86, np.float32))
    shift, values = s.input(8, data=np.ones(8, np.float32)), s.input(16, 8)
    values.data[:] = 100
    powers = s.unary("math.exp", s.binary("subf", scores, shift, "ij,i->ij"), np.exp)
    weights = s.binary("divf", powers, s.sum("ij->i", powers), "ij,i->ij")
    s.returns(s.matmul(weights, values)).after(until="defer-divisions")
    s.run_compiled()


# Convolution


def windows(image, size, stride, dilation=1):
    """Of an ``nchw`` image, as ``nchwij``."""
    span = (size - 1) * dilation + 1
    view = np.lib.stride_tricks.sliding_window_view(image, (span, span), (2, 3))
    return view[:, :, ::stride, ::stride, ::dilation, ::dilation]


def convolve(s, x, order, form, stride=1, dilation=1):
    """3x3, padded so that stride 1 keeps the size. ``order`` is that of the image's dims."""
    x = s.pad(x, [dilation * (dim in "hw") for dim in order])
    patches = windows(np.einsum(f"{order}->nchw", x.data), 3, stride, dilation)
    channels, first = patches.shape[1], order == "nchw"
    if form == "grouped":
        inputs, outputs = ("ngchw", "ngfhw") if first else ("nhwgc", "nhwgf")
        name, dims = ("conv_2d_ngchw_gfchw", "gfcij") if first else ("conv_2d_nhwgc_gfhwc", "gfijc")
        axis = order.index("c")
        x = s.reshape(x, *x.data.shape[:axis], 2, channels // 2, *x.data.shape[axis + 1 :])
        patches, inputs = patches.reshape(len(patches), 2, -1, *patches.shape[2:]), "ngchw"
        channels //= 2
    elif form == "depthwise":
        inputs, outputs = "nchw", order
        name, dims = (
            f"depthwise_conv_2d_{order}_{'chw' if first else 'hwc'}",
            "cij" if first else "ijc",
        )
    else:
        inputs, outputs = "nchw", order.replace("c", "f")
        name, dims = ("conv_2d_nchw_fchw", "fcij") if first else ("conv_2d_nhwc_hwcf", "ijcf")
    filters = s.constant(*({"g": 2, "i": 3, "j": 3}.get(dim, channels) for dim in dims))
    data = np.einsum(f"{inputs}ij,{dims}->{outputs}", patches, filters.data)
    steps = (
        f"strides = dense<{stride}> : vector<2xi64>, dilations = dense<{dilation}> : vector<2xi64>"
    )
    y = s.named(f"linalg.{name} {{{steps}}}", [x, filters], s.fill(s.empty(data.shape)), data)
    if form == "grouped":
        y = s.reshape(y, *data.shape[:axis], 2 * channels, *data.shape[axis + 2 :])
    return y


def batch_norm(s, x, order):
    for name in ("subf", "mulf", "addf"):
        x = s.binary(name, x, s.constant(x.data.shape[order.index("c")]), f"{order},c->{order}")
    return x


def max_pool(s, x, order):
    data = windows(np.einsum(f"{order}->nchw", x.data), 2, 2).max((4, 5))
    data = np.einsum(f"nchw->{order}", data)
    name = f"linalg.pooling_{order}_max {{strides = dense<2> : vector<2xi64>}}"
    return s.named(name, [x, s.empty((2, 2))], s.fill(s.empty(data.shape), -np.inf), data)


LAYERS = [("dense", 2, 1), ("dense", 1, 2), ("grouped", 1, 1), ("depthwise", 2, 2)]


@pytest.mark.parametrize(("order", "layer"), list(itertools.product(["nchw", "nhwc"], LAYERS)))
def test_convolutions_take_in_their_neighbours_and_keep_their_layout(order, layer):
    s, (form, stride, dilation) = Sketch(), layer
    x = s.input(*({"n": 1, "c": 12, "h": 9, "w": 7}[dim] for dim in order))
    first = s.relu(batch_norm(s, convolve(s, x, order, form, stride, dilation), order))
    second = convolve(s, first, order, form, 1, dilation)
    s.returns(s.relu(s.binary("addf", second, first)))
    found = kinds(s)
    assert found[found[0] == "relayout" :] == ["contraction"] * 2


@pytest.mark.parametrize("order", ["nchw", "nhwc"])
def test_pooling_between_convolutions_needs_no_relayout(order):
    s = Sketch()
    x = s.input(*({"n": 1, "c": 12, "h": 10, "w": 8}[dim] for dim in order))
    pooled = max_pool(s, s.relu(convolve(s, x, order, "dense")), order)
    s.returns(convolve(s, pooled, order, "dense"))
    assert kinds(s)[-3:] == ["contraction", "reduction", "contraction"]
    first, pooling, _ = dispatches(s.after(until="plan-memory"))[-3:]
    for dispatch, pixels in ((first, (10, 8)), (pooling, (5, 4))):
        assert [n for n in dispatch.result.shape if n != 1] == [*pixels, 12]


def test_a_result_that_is_fused_with_a_narrowing_is_stored_when_that_is_empty():
    s = Sketch()
    x = s.input(5, 0, dynamic=True)
    body = "%r = arith.maximumf %a, %out : f32"
    tops = s.generic("ij->i", [x], body, np.full(5, 7), start=7)
    body = "%q = arith.divf %a, %b : f32; %r = arith.truncf %q : f32 to f16"
    s.returns(s.map("ij,i->ij", [x, tops], body, np.divide, "f16"), tops)
    assert kinds(s) == ["reduction"]
