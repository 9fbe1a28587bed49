"""How encodings move, what is packed and stored, and that padding never reaches a sum."""

import re

import ml_dtypes
import numpy as np
import pytest
from commands import ROOT
from sketch import TARGETS, Sketch, contractions, dispatches, ops, outside

import ircomp
from ircomp import pipeline
from ircomp.passes import materialize
from ircomp.targets import Options, parse_target


def quantized(s, spec, shape, make=None, element="i4"):
    """Weights with a scale and a zero point for each element of the second operand of ``spec``."""
    make, (whole, group) = make or s.constant, spec.split(",")
    sizes = [shape[whole.index(letter)] for letter in group]
    zero_points = make(*sizes)
    values, scales = make(*shape, element=element), make(*sizes)
    return s.dequantize(f"{spec},{group}->{whole}", values, scales, zero_points)


def loops_of_inputs(s):
    """For each input, the contraction's loops in its dims, or None if it has no encoding."""
    module = s.after(until="propagate-encodings")
    marks = {op.operands[0]: op.kind.encoding for op in ops(module, ".set_encoding")}
    arguments = module.functions[0].body.args
    return [str(list(marks[x].tensor_map.results)) if x in marks else None for x in arguments]


def weights(module):
    return [op.result for op in outside(module, "arith.constant") if op.result.is_tensor]


# Propagation. The loops are those of the result, then those that are summed.


def test_each_input_of_a_dequantization_gets_the_loops_that_it_has():
    s = Sketch()
    x = s.input(5, 3, 6)
    s.returns(s.matmul(x, quantized(s, "ngk,ng", (9, 3, 6), s.input, "i8"), "mgk,ngk->mn"))
    assert loops_of_inputs(s) == ["[d0, d2, d3]", "[d1, d2]", "[d1, d2, d3]", "[d1, d2]"]


def test_maps_compose_through_a_broadcast_and_a_transpose():
    s = Sketch()
    x = s.input(2, 5, 6)
    flipped = s.copy("nk->kn", quantized(s, "nk,n", (9, 6), s.input, "i8"))
    s.returns(s.matmul(x, s.copy("kn->bkn", flipped, (2, 6, 9)), "bmk,bkn->bmn"))
    assert loops_of_inputs(s) == ["[d0, d1, d3]", "[d2]", "[d2, d3]", "[d2]"]


def test_maps_compose_through_reshapes():
    s = Sketch()
    x = s.input(5, 24)
    s.returns(s.matmul(x, s.reshape(quantized(s, "kgn,g", (24, 3, 8), s.input, "i8"), 24, 24)))
    groups = "[d1 floordiv 8]"
    assert loops_of_inputs(s)[1:] == [groups, "[d2, d1 floordiv 8, d1 mod 8]", groups]
    s.run_compiled()

    s = Sketch()  # Groups along K get a loop of their own.
    x = s.input(5, 24)
    s.returns(s.matmul(x, s.reshape(quantized(s, "gkn,gn", (3, 8, 9), s.input, "i8"), 24, 9)))
    assert loops_of_inputs(s) == ["[d0, d2 * 8 + d3]", "[d2, d1]", "[d2, d3, d1]", "[d2, d1]"]
    s.run_compiled()

    s = Sketch()
    x, w = s.input(5, 3, 8), s.widen(s.input(9, 24, element="i8"))
    s.returns(s.matmul(x, s.reshape(w, 9, 3, 8), "mgk,ngk->mn"))
    assert loops_of_inputs(s)[1] == "[d1, d2 * 8 + d3]"


def test_an_encoding_with_no_loop_left_is_dropped():
    s = Sketch()
    x, values, scale, zero_point = s.input(5, 6), s.input(6, 9, element="i8"), s.input(), s.input()
    s.returns(s.matmul(x, s.dequantize("kn,,->kn", values, scale, zero_point)))
    assert loops_of_inputs(s) == ["[d0, d2]", "[d2, d1]", None, None]


def test_a_bias_is_encoded_like_the_sums_that_it_is_added_to():
    s = Sketch()
    s.returns(s.binary("addf", s.matmul(s.input(5, 6), s.input(6, 9)), s.input(9), "mn,n->mn"))
    assert loops_of_inputs(s)[2] == "[d1]"


def test_the_text_is_the_same_for_every_target_until_it_is_materialized():
    s = Sketch()
    s.returns(s.matmul(s.input(9, 3, 6), quantized(s, "ngk,ng", (40, 3, 6)), "mgk,ngk->mn"))
    module = ircomp.parse(s.text)

    def texts(last):
        passes = pipeline.passes_until(last)
        return {
            str(pipeline.run_passes(module, passes, Options(parse_target(name))))
            for name in TARGETS
        }

    assert len(texts("fuse-encodings")) == 1
    assert len(texts("materialize-encodings")) >= 5


# Packing once, and where the tensor is made


@pytest.mark.parametrize("reshaped", [False, True])
def test_a_product_is_written_in_the_next_one_s_layout(reshaped):
    s = Sketch()
    first = s.relu(s.matmul(s.input(12, 10), s.constant(10, 32)))
    second = s.reshape(first, 6, 64) if reshaped else first
    s.returns(s.matmul(s.input(9, len(second.data)), second))
    producer, consumer = dispatches(s.after(until="plan-memory"))
    assert contractions(producer) and contractions(consumer)
    assert ops(producer, "linalg.pack") and (reshaped or not ops(consumer, "linalg.pack"))
    s.run_compiled()


def test_a_producer_with_other_users_packs_once_for_all_contractions():
    s = Sketch()
    shared = s.relu(s.input(12, 40))
    s.returns(s.matmul(s.input(50, 12), shared), s.matmul(s.input(60, 12), shared), shared)
    module = s.after(until="plan-memory")
    producer, _, _ = dispatches(module)
    assert ops(module, "linalg.pack") == ops(producer, "linalg.pack") != []
    assert [value.shape for value in producer.results] == [(12, 40), (3, 12, 16, 1)]


def test_a_constant_is_stored_once_for_each_layout():
    s = Sketch()
    w = s.constant(40, 12)
    uses = [
        s.matmul(s.input(50, 12), s.copy("nk->kn", w)),
        s.matmul(s.input(60, 12), w, "mk,nk->mn"),
    ]
    assert len(weights(s.returns(*uses).after(until="plan-memory"))) == 1
    uses.append(s.matmul(s.input(50, 40), w))
    assert len(weights(s.returns(*uses).after(until="plan-memory"))) == 2


def test_a_tied_embedding_is_gathered_from_its_packed_form():
    s = Sketch()
    table, tokens = s.constant(48, 10), s.input(element="i32", data=np.int32([47, 0, 17, 16, 3]))
    body = (
        "%row = arith.index_cast %a : i32 to index; %column = linalg.index 1 : index; "
        f"%r = tensor.extract {table.name}[%row, %column] : {table.type}"
    )
    rows = s.generic("i->ij", [tokens], body, table.data[tokens.data])
    s.returns(s.matmul(rows, s.copy("nk->kn", table)))
    assert len(weights(s.after(until="plan-memory"))) == 1
    assert s.run_compiled().weights.size < 1.5 * table.data.nbytes


@pytest.mark.parametrize(("group", "reshaped"), [(2, False), (9, False), (30, False), (15, True)])
def test_nibbles_are_stored_two_to_a_byte_and_never_widened_in_memory(group, reshaped):
    s = Sketch()
    w = quantized(s, "ngk,ng", (63, 3, group))
    if reshaped:
        s.returns(s.matmul(s.input(5, 3 * group), s.reshape(w, 63, 3 * group), "mk,nk->mn"))
    else:
        s.returns(s.matmul(s.input(5, 3, group), w, "mgk,ngk->mn"))
    module = s.after(until="plan-memory")
    assert [w.element.name for w in weights(module)].count("i4") == len(dispatches(module)) == 1
    nibbles, scales = 64 * 3 * (group + group // 8), 2 * 64 * 3 * 4
    generated = s.run_compiled()
    assert generated.constant_bytes <= nibbles // 2 + scales + 128


def test_a_broadcast_of_dynamic_size_stays_in_the_dispatch():
    s = Sketch()
    x, batches = s.input(7, 10, element="i8", dynamic=True), s.input(3, dynamic=True)
    body = "%r = arith.sitofp %a : i8 to f32"
    wide = s.map("mk,b->bmk", [x, batches], body, lambda a, _: a, shape=(3, 7, 10))
    y = s.input(3, 9, 10, dynamic=True)
    s.returns(s.matmul(wide, y, "bmk,bnk->bmn"))
    (only,) = dispatches(s.after(until="plan-memory"))
    assert ops(only, "sitofp")
    s.run_compiled()


# Padding. K is 15, and nibbles are tiled by 8 along it.


def with_zero_points(s):
    return s.input(5, 15), quantized(s, "kn,n", (15, 20), s.constant)


def with_infinite_padding(s):
    x = s.input(data=np.full((5, 15), 2, np.float32))
    return s.unary("math.log2", x, np.log2), s.widen(s.constant(15, 20, element="i4"))


def broadcast_along_k(s):
    x = s.widen(s.input(5, element="i8"), "m->mk", (5, 15))
    return x, quantized(s, "kn,n", (15, 20), s.constant)


def only_widened(s):
    return s.input(5, 15), s.widen(s.constant(15, 20, element="i4"))


def with_finite_padding(s):
    return s.unary("math.cos", s.input(5, 15), np.cos), s.widen(s.constant(15, 20, element="i4"))


def without_padding(s):
    return s.input(5, 16), quantized(s, "kn,n", (16, 20), s.constant)


def integers_with_one_zero(s):
    shift = "%w = arith.extsi %a : i4 to i32; %r = arith.subi %w, %b : i32"
    ins = [s.constant(15, 20, element="i4"), s.input(20, element="i32")]
    return s.input(5, 15, element="i32"), s.map("kn,n->kn", ins, shift, np.subtract, "i32")


@pytest.mark.parametrize(
    ("factors", "masks"),
    [
        (with_zero_points, 1),
        (with_infinite_padding, 1),
        (broadcast_along_k, 2),
        (only_widened, 0),
        (with_finite_padding, 0),
        (without_padding, 0),
        (integers_with_one_zero, 0),
    ],
)
def test_padding_is_masked_unless_it_is_neutral(factors, masks):
    s = Sketch()
    s.returns(s.matmul(*factors(s)))
    assert len(ops(s.after(until="materialize-encodings"), "arith.select")) == masks
    s.after(until="materialize-encodings", target="sm_80")
    s.run_compiled()


@pytest.mark.parametrize("factors", [with_infinite_padding, broadcast_along_k])
def test_without_the_mask_the_sums_are_wrong(factors, monkeypatch):
    s = Sketch()
    s.returns(s.matmul(*factors(s)))
    monkeypatch.setattr(materialize, "needs_mask", lambda *paddings: False)
    for check in (lambda: s.after(until="materialize-encodings"), s.run_compiled):
        with pytest.raises(AssertionError, match="Not equal to tolerance"):
            check()


def test_padding_along_the_result_is_poison():
    s = Sketch()
    module = s.returns(s.matmul(s.input(5, 4), s.constant(4, 13))).after(until="plan-memory")
    (packed,) = weights(module)
    assert np.isnan(packed.kind.data).sum() == 4 * 3


def test_the_retired_upper_bound_op_is_refused_by_name():
    text = """func.func @main() -> index {
      %0:2 = iree_encoding.upper_bound_tile_size tensor<?x?xf32> -> index, index
      return %0#0 : index
    }"""
    with pytest.raises(ircomp.Error, match=r"2:.*upper_bound_tile_size"):
        ircomp.parse(text)


def test_the_manual_s_listings_are_what_the_passes_give():
    page = (ROOT / "docs" / "encodings.md").read_text()
    module = ircomp.read(ROOT / "examples" / "grouped.ir")
    listings = dict(re.findall(r"### (\S+)\n.*?```mlir\n(.*?)```", page, re.S))
    s = Sketch()
    x, scales, values = s.input(50, 2, 30).data, s.input(12, 2).data, np.arange(720) % 16
    values, points = values.reshape(12, 2, 30), weights(module)[0].kind.data
    expected = np.einsum("mgk,ngk->mn", x, (values - points[..., None]) * scales[..., None])
    after = module
    for entry in pipeline.PASSES:
        after = entry.run(after, Options(parse_target("x86-64-v3")))
        text = " ".join(str(after).split())
        if entry.name not in listings:
            assert f"`{entry.name}`" in page
        for piece in listings.pop(entry.name, "").split("..."):
            piece = " ".join(piece.split())
            assert piece in text, entry.name
            text = text[text.index(piece) + len(piece) :]
        result = ircomp.interpret(after)["main"](x, values.astype(ml_dtypes.uint4), scales)
        np.testing.assert_array_equal(result, expected)
    assert not listings
