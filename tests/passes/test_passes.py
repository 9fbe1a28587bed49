"""Each pass alone: what it leaves, that its text parses back, and that it means the same."""

import numpy as np
import pytest
from sketch import Sketch, contractions, dispatches, ops, outside

import ircomp
from ircomp import pipeline
from ircomp.ops.scalar import constant_of
from ircomp.targets import Options, parse_target


def names(dispatch):
    """The ops of a dispatch that give tensors, less those that only give a shape."""
    work = [op for op in dispatch.regions[0].ops if op.results and op.result.is_tensor]
    return [op.kind.name.rpartition(".")[2] for op in work if op.kind.name != "tensor.empty"]


def two_layers():
    s = Sketch()
    hidden = s.relu(s.matmul(s.input(9, 12), s.widen(s.constant(12, 16, element="i8"))))
    return s.returns(s.matmul(hidden, s.constant(16, 10)))


def test_normalize_merges_equal_ops_folds_scalars_and_drops_dead_ones():
    s = Sketch()
    x = s.input(3, 4)
    two = s.line("arith.constant 2.0 : f32")
    four = s.line(f"arith.mulf {two}, {two} : f32")
    s.unary("math.exp", x, np.exp)
    total = s.binary("addf", s.relu(x), s.relu(x))
    s.returns(s.map("ij->ij", [total], f"%r = arith.subf %a, {four} : f32", lambda a: a - 4))
    module = s.after("normalize")
    assert [len(ops(module, name)) for name in ("maximumf", "exp", "mulf")] == [1, 0, 0]


def test_fuse_elementwise_merges_a_chain_through_a_transpose():
    s = Sketch()
    flipped = s.copy("ij->ji", s.relu(s.input(3, 4)))
    s.returns(s.binary("mulf", flipped, s.input(3), "ij,j->ij"))
    (fused,) = ops(s.after("fuse-elementwise"), "generic")
    assert [value.shape for value in fused.operands] == [(3, 4), (3,), (4, 3)]


def test_fuse_elementwise_computes_nothing_twice():
    s = Sketch()
    shared, row = (s.unary("math.exp", x, np.exp) for x in (s.input(3, 4), s.input(4)))
    s.returns(s.binary("addf", shared, row, "ij,j->ij"), s.relu(shared))
    module = s.after("fuse-elementwise")
    assert (len(ops(module, "generic")), len(ops(module, "math.exp"))) == (4, 2)


def test_expose_contractions_splits_off_a_computed_factor():
    s = Sketch()
    x, w, scale = s.input(5, 6), s.input(6, 7), s.input(7)
    body = (
        "%w = arith.mulf %b, %c : f32; %p = arith.mulf %a, %w : f32; %r = arith.addf %p, %out : f32"
    )
    s.returns(
        s.generic("mk,kn,n->mn", [x, w, scale], body, x.data @ (w.data * scale.data), start=0)
    )
    assert not contractions(s.after())
    (product,) = contractions(s.after("expose-contractions"))
    assert [value.shape for value in product.operands[1].owner.operands] == [(6, 7), (7,), (6, 7)]


def test_narrow_contractions_multiplies_bytes():
    s = Sketch()
    x, y = (
        s.map(
            "ij->ij",
            [s.input(*shape, element="i8")],
            "%r = arith.extsi %a : i8 to i32",
            np.int32,
            "i32",
        )
        for shape in ((5, 8), (8, 6))
    )
    (product,) = contractions(s.returns(s.matmul(x, y)).after("narrow-contractions"))
    assert [value.element.name for value in product.operands] == ["i8", "i8", "i32"]


def test_form_dispatches_takes_consumers_and_leaves_cheap_producers():
    module = two_layers().after("form-dispatches")
    first, second = dispatches(module)
    assert (names(first), names(second)) == (["generic", "generic"], ["generic"])
    assert ops(first, "maximumf") and not ops(first, "sitofp")
    assert len(outside(module, "fill")) == 2


def test_clone_producers_gives_each_dispatch_its_own():
    s = Sketch()
    wide = s.widen(s.input(6, 8, element="i8"))
    s.returns(s.matmul(s.input(5, 6), wide), s.matmul(s.input(7, 6), wide))
    module = s.after("form-dispatches", "clone-producers")
    assert [sorted(names(d)) for d in dispatches(module)] == [["fill", "generic", "generic"]] * 2
    assert not outside(module, "generic")


@pytest.mark.parametrize("before", [None, "clone-producers"])
def test_set_encoding_marks_contractions_only(before):
    s = Sketch()
    x = s.input(5, 6)
    product = s.matmul(x, s.widen(s.input(6, 7, element="i8")))
    s.returns(s.relu(product), s.sum("ij->i", x), s.matmul(x, s.relu(x), "ij,ij->i"))
    module = s.after("set-encoding", until=before)
    marks = [op.kind.encoding for op in ops(module, ".set_encoding")]
    assert [encoding.operand for encoding in marks] == [0, 1, 2]
    assert {(str(e.element_types), e.iteration_sizes) for e in marks} == {
        ("(f32, i8, f32)", (5, 7, 6))
    }
    assert len(ops(module, "unset_encoding")) == 1
    assert len(ops(s.after("set-encoding", "set-encoding", until=before), ".set_encoding")) == 3


@pytest.mark.parametrize("before", [(), ("form-dispatches", "clone-producers")])
def test_propagate_encodings_reaches_the_edges(before):
    s = Sketch()
    s.returns(s.relu(s.matmul(s.input(9, 12), s.widen(s.input(12, 16, element="i8")))))
    module = s.after(*before, "set-encoding", "propagate-encodings")
    function = module.functions[0].body
    assert {op.operands[0] for op in ops(module, ".set_encoding")} == set(function.args)
    assert all(op.result.type.encoding for op in ops(module, "empty") + ops(module, "fill"))
    (unset,) = ops(module, "unset_encoding")
    assert ops(unset.operands[0].owner, "maximumf")


def test_hoist_encodings_leaves_only_an_argument_that_one_contraction_reads():
    module = two_layers().after(until="hoist-encodings")
    assert (len(outside(module, ".set_encoding")), len(ops(module, ".set_encoding"))) == (3, 4)
    assert ops(dispatches(module)[0], "sitofp")


def test_fuse_encodings_uses_the_producer_or_a_dispatch_of_its_own():
    module = two_layers().after(until="fuse-encodings")
    assert not outside(module, ".set_encoding")
    assert [names(d) for d in dispatches(module) if not contractions(d)] == [["set_encoding"]] * 2
    first, second = (d for d in dispatches(module) if contractions(d))
    assert first.result.type.encoding.operand == 0
    assert contractions(second)[0].operands[0] is first.result


def test_materialize_encodings_gives_pack_mmt4d_and_unpack():
    module = two_layers().after(until="materialize-encodings")
    assert "encoding" not in str(module)
    assert len(ops(module, "linalg.mmt4d")) == 2
    assert names(dispatches(module)[-1]) == ["fill", "mmt4d", "unpack"]

    s = Sketch()
    s.returns(s.matmul(s.input(2, 9, 5), s.input(2, 5, 20), "bmk,bkn->bmn"))
    assert ops(s.after("set-encoding", "materialize-encodings"), "linalg.batch_mmt4d")


def test_evaluate_constants_packs_weights():
    module = two_layers().after(until="evaluate-constants")
    assert not ops(module, "linalg.pack")
    weights = [op.result for op in outside(module, "constant") if op.result.is_tensor]
    assert [(len(w.shape), w.element.name) for w in weights] == [(4, "i8"), (4, "f32")]


def test_evaluate_constants_does_not_store_what_grows_much():
    s = Sketch()
    row = s.constant(300)
    s.returns(s.relu(row), s.binary("mulf", row, row, "i,j->ij"))
    module = s.after("form-dispatches", "clone-producers", "evaluate-constants")
    folded, computed = module.functions[0].body.results
    assert constant_of(folded) is not None and constant_of(computed) is None


def test_a_pack_with_one_reader_fills_its_panels():
    s = Sketch()
    own, shared = s.input(6, 20), s.input(6, 20)
    s.returns(*(s.matmul(s.input(9, 6), y) for y in (own, shared, shared)))
    found = [
        (len(ops(d, "linalg.pack")), len(contractions(d)))
        for d in dispatches(s.after(until="evaluate-constants"))
    ]
    assert found == [(1, 0), (1, 1), (0, 1), (0, 1)]


def test_plan_memory_numbers_the_buffers():
    s = Sketch()
    x = s.input(4, 8)
    for _ in range(5):
        x = s.matmul(x, s.constant(8, 8, data=np.eye(8, dtype=np.float32)[::-1]))
    found = [d.kind.buffers for d in dispatches(s.returns(x).after(until="plan-memory"))]
    assert found == [(0,), (1,), (0,), (1,), (-1,)]


# Input that did not come from the earlier passes

HEADER = """
#a = affine_map<(m, n, k) -> (m, k)>
#b = affine_map<(m, n, k) -> (k, n)>
#c = affine_map<(m, n, k) -> (m, n)>
#each = affine_map<(i, j) -> (i, j)>
#lhs = #iree_linalg_ext.encoding<role = LHS, element_types = [f32, f32, f32], user_indexing_maps = [#a, #b, #c], round_dims_to = 16 : index>
#rhs = #iree_encoding.encoding<operand_index = 1 : index, element_types = [f32, i4, f32], user_indexing_maps = [#a, #b, #c], iteration_sizes = [99, ?, 16]>
#out = #iree_encoding.encoding<operand_index = 2 : index, element_types = [f32, i4, f32], user_indexing_maps = [#a, #b, #c], iteration_sizes = [99, ?, 16]>
#left = #iree_encoding.encoding<operand_index = 0 : index, element_types = [f32, i4, f32], user_indexing_maps = [#a, #b, #c], iteration_sizes = [99, ?, 16]>
#stale = #iree_encoding.encoding<operand_index = 0 : index, element_types = [f32], user_indexing_maps = [affine_map<(i, j) -> (j)>, #each, affine_map<(i, j) -> (i)>]>
!t = tensor<5x5xf32>
!l = tensor<5x5xf32, #left>
!r = tensor<5x5xf32, #rhs>
!o = tensor<5x5xf32, #out>
"""
ENCODED = """
  %l = iree_encoding.set_encoding %x : !t -> !l
  %r = iree_encoding.set_encoding %y : !t -> !r
  %o = iree_encoding.set_encoding %x : !t -> !o
"""
#: Bodies that compute ``%z = x @ y + x``.
FOREIGN = {
    "encodings that disagree": """
      %l = iree_encoding.set_encoding %x : !t -> tensor<5x5xf32, #lhs>
      %r = iree_encoding.set_encoding %y : !t -> !l
      %o = iree_encoding.set_encoding %x : !t -> !r
      %p = linalg.matmul ins(%l, %r : tensor<5x5xf32, #lhs>, !l) outs(%o : !r) -> !r
      %z = iree_encoding.unset_encoding %p : !r -> !t""",
    "an encoding of another rank": """
      %e = tensor.empty() : !t
      %t = linalg.transpose ins(%x : !t) outs(%e : !t) permutation = [1, 0]
      %u = linalg.transpose ins(%t : !t) outs(%e : !t) permutation = [1, 0]
      %l = iree_encoding.set_encoding %u : !t -> tensor<5x5xf32, #stale>
      %z = linalg.matmul ins(%l, %y : tensor<5x5xf32, #stale>, !t) outs(%x : !t) -> !t""",
    "a call": ENCODED + """
      %p = func.call @product(%l, %r, %o) : (!l, !r, !o) -> !o
      %z = iree_encoding.unset_encoding %p : !o -> !t""",
    "a loop and a branch": ENCODED + """
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %p = scf.for %i = %c0 to %c1 step %c1 iter_args(%sum = %o) -> !o {
        %first = arith.cmpi eq, %i, %c0 : index
        %next = scf.if %first -> !o {
          %more = linalg.matmul ins(%l, %r : !l, !r) outs(%sum : !o) -> !o
          scf.yield %more : !o
        } else {
          scf.yield %sum : !o
        }
        scf.yield %next : !o
      }
      %z = iree_encoding.unset_encoding %p : !o -> !t""",
    "dispatches with several results": ENCODED + """
      %p, %corner, %same = flow.dispatch.region -> (!o, f32, !t) {
        %c0 = arith.constant 0 : index
        %sum = linalg.matmul ins(%l, %r : !l, !r) outs(%o : !o) -> !o
        %first = tensor.extract %l[%c0, %c0] : !l
        flow.return %sum, %first, %x : !o, f32, !t
      }
      %z = flow.dispatch.region -> (!t) {
        %plain = iree_encoding.unset_encoding %p : !o -> !t
        %none = linalg.sub ins(%same, %x : !t, !t) outs(%x : !t) -> !t
        %sum = linalg.add ins(%plain, %none : !t, !t) outs(%x : !t) -> !t
        flow.return %sum : !t
      }""",
    "a dispatch within a dispatch": """
      %z = flow.dispatch.region -> (!t) {
        %true = arith.constant true
        %p = scf.if %true -> !t {
          %inner = flow.dispatch.region -> (!t) {""" + ENCODED + """
            %sum = linalg.matmul ins(%l, %r : !l, !r) outs(%o : !o) -> !o
            %plain = iree_encoding.unset_encoding %sum : !o -> !t
            flow.return %plain : !t
          }
          scf.yield %inner : !t
        } else {
          scf.yield %x : !t
        }
        flow.return %p : !t
      }""",
    "a size computed in a dispatch": """
      %c5 = arith.constant 5 : index
      %n = util.optimization_barrier %c5 : index
      %rows = flow.dispatch.region -> (tensor<?x5xf32>{%n}) {
        %m = arith.maxui %n, %c5 : index
        %part = tensor.extract_slice %x[0, 0] [%m, 5] [1, 1] : !t to tensor<?x5xf32>
        %sum = linalg.matmul ins(%part, %y : tensor<?x5xf32>, !t) outs(%part : tensor<?x5xf32>) -> tensor<?x5xf32>
        flow.return %sum : tensor<?x5xf32>
      }
      %z = tensor.cast %rows : tensor<?x5xf32> to !t""",
}  # fmt: skip


def foreign(name):
    return f"""{HEADER}
    func.func private @product(%l: !l, %r: !r, %o: !o) -> !o {{
      %p = linalg.matmul ins(%l, %r : !l, !r) outs(%o : !o) -> !o
      return %p : !o
    }}
    func.func @main(%x: !t, %y: !t) -> !t {{
      {FOREIGN[name]}
      return %z : !t
    }}"""


@pytest.mark.parametrize("name", FOREIGN)
def test_any_pass_runs_on_any_input(name):
    s = Sketch()
    x, y = s.input(5, 5), s.input(5, 5)
    s.returns(x._replace(data=x.data @ y.data + x.data))
    module, target, seen = ircomp.parse(foreign(name)), parse_target("x86-64-v3"), set()
    for entry in (*pipeline.PASSES, *pipeline.OTHER_PASSES):
        text = str(entry.run(module, Options(target)))
        if text not in seen:
            seen.add(text)
            parsed = ircomp.parse(text)
            assert str(parsed) == text, entry.name
            s.assert_computed_by(ircomp.interpret(parsed))
        assert entry.name != "materialize-encodings" or "encoding" not in text
    s.assert_computed_by(
        ircomp.interpret(pipeline.run_passes(module, pipeline.PASSES, Options(target)))
    )
