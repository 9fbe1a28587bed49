"""Sequences whose length only the run knows, against lists of NumPy arrays."""

import numpy as np
import pytest
from onnx import parser

import ircomp

X = np.random.default_rng(0).standard_normal((2, 7), np.float32)


def looping(body, end, start="old = SequenceEmpty()"):
    """``body`` makes ``new`` of ``items``, and ``end`` makes ``y`` of ``all``."""
    return parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
    g (float[2,7] x, int64 count) => (y) <bool go = {{1}}, int64[1] zero = {{0}},
        int64[1] one = {{1}}, int64 last = {{-1}}, int64 two = {{2}}> {{
      {start}
      all = Loop(count, go, old) <body = b (int64 i, bool on, items) => (still, new) {{
        still = Identity(on)
        {body}
      }}>
      {end}
    }}""")


PREFIX = "stop = Add(i, one) part = Slice(x, zero, stop, one) new = SequenceInsert(items, part)"


@pytest.mark.parametrize("engine", [ircomp.interpret, ircomp.compile])
def test_items_of_different_lengths_are_concatenated(engine):
    main = engine(looping(PREFIX, "y = ConcatFromSequence<axis=-1>(all)"))["main"]
    for count in (1, 6, 40, 2):
        expected = np.concatenate([X[:, : n + 1] for n in range(count)], 1)
        np.testing.assert_array_equal(main(X, count), expected)
    with pytest.raises(ircomp.Error, match="the sequence is empty"):
        main(X, 0)


def test_items_that_differ_cannot_be_stacked():
    main = ircomp.interpret(looping(PREFIX, "y = ConcatFromSequence<axis=0, new_axis=1>(all)"))
    with pytest.raises(ircomp.Error, match="the items differ"):
        main["main"](X, 2)


def test_a_round_reads_what_earlier_ones_added_and_known_extents_stay_known():
    body = "top = SequenceAt(items, last) sum = Add(top, x) new = SequenceInsert(items, sum)"
    end, start = "y = ConcatFromSequence<axis=1, new_axis=1>(all)", "old = SequenceConstruct(x)"
    expected = np.stack([X * n for n in range(1, 5)], 1)
    np.testing.assert_allclose(
        ircomp.interpret(looping(body, end, start))["main"](X, 3), expected, 1e-6
    )
    plain = ircomp.interpret(looping("new = SequenceInsert(items, x)", end))
    assert plain.signatures["main"].results[0].shape == (2, None, 7)


def test_a_branch_decides_what_is_added_and_where():
    body = """rest = Mod(i, two) odd = Cast<to=9>(rest) scale = Cast<to=1>(i) part = Mul(x, scale)
      new = If(odd) <then_branch = t () => (a) { a = SequenceInsert(items, part, zero) },
                     else_branch = e () => (b) { b = Identity(items) }>"""
    end = "fewer = SequenceErase(all, one) y = ConcatFromSequence<axis=0>(fewer)"
    main = ircomp.interpret(looping(body, end))["main"]
    np.testing.assert_array_equal(main(X, 8), np.concatenate([X * 7, X * 3, X]))
    with pytest.raises(ircomp.Error, match="a position is out of range"):
        main(X, 2)


def test_a_dynamic_axis_is_split_and_mapped():
    model = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
    g (float[2,n] x) => (y, count) {
      columns = SplitToSequence<axis=1>(x)
      all = SequenceMap(columns) <body = b (float[2,1] c) => (float[2,1] d) { d = Neg(c) }>
      count = SequenceLength(all)
      y = ConcatFromSequence<axis=0>(all)
    }""")
    y, count = ircomp.interpret(model)["main"](X)
    assert count == 7
    np.testing.assert_array_equal(y, -X.T.reshape(-1, 1))


@pytest.mark.parametrize("goes_on", [0, 1])
@pytest.mark.parametrize("limit", [0, -1])
def test_a_loop_without_rounds_gives_empty_results(limit, goes_on):
    model = parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
    g (float[2,7] x) => (count, stacked) <int64 limit = {{{limit}}}> {{
      none = SequenceEmpty()
      all, stacked = Loop(limit, , none) <body = b (int64 i, bool on, items) => (still, new, y) {{
        still = Constant<value=bool{{{goes_on}}}>() new = SequenceInsert(items, x) y = Neg(x)
      }}>
      count = SequenceLength(all)
    }}""")
    count, stacked = ircomp.compile(model)["main"](X)
    assert count == 0 and stacked.shape == (0, 2, 7)
