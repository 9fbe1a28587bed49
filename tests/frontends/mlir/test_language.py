"""The forms that a module may take: outlined, generic, with globals, checks and foreign ops."""

import runpy

import numpy as np
import pytest
from both_ways import check, random
from commands import ROOT

import ircomp

OUTLINED = """
module {
  flow.executable private @kernels {
    flow.executable.export public @twice as("double") workgroups(%n: index) -> (index, index, index) {
      %x, %y, %z = flow.dispatch.workgroup_count_from_slice %n
      flow.return %x, %y, %z : index, index, index
    }
    builtin.module {
      func.func @twice(%in: !flow.dispatch.tensor<readonly:?x4xf32>, %n: index, %out: !flow.dispatch.tensor<writeonly:tensor<?x4xf32>>) {
        %m = flow.dispatch.workload.ordinal %n, 0 : index
        %tied = flow.dispatch.tie_shape %in : !flow.dispatch.tensor<readonly:?x4xf32>{%m}
        %x = flow.dispatch.tensor.load %tied, offsets = [0, 0], sizes = [%m, 4], strides = [1, 1] : !flow.dispatch.tensor<readonly:?x4xf32>{%m} -> tensor<?x4xf32>
        %y = arith.addf %x, %x : tensor<?x4xf32>
        flow.dispatch.tensor.store %y, %out, offsets = [0, 0], sizes = [%m, 4], strides = [1, 1] : tensor<?x4xf32> -> !flow.dispatch.tensor<writeonly:tensor<?x4xf32>>{%m}
        return
      }
    }
  }
  util.func public @main(%view: !hal.buffer_view) -> (!hal.buffer_view, !hal.buffer_view) {
    %n = hal.buffer_view.dim<%view : !hal.buffer_view>[0] : index
    %x = hal.tensor.import %view "x" : !hal.buffer_view -> tensor<?x4xf32>{%n}
    %y = flow.dispatch @kernels::@double[%n](%x, %n) : (tensor<?x4xf32>{%n}, index) -> tensor<?x4xf32>{%n}
    %z = flow.dispatch.workgroups[%n](%x, %y) : (tensor<?x4xf32>{%n}, tensor<?x4xf32>{%n}) -> %y{%n} =
        (%from: !iree_tensor_ext.dispatch.tensor<readonly:tensor<?x4xf32>>, %to: !iree_tensor_ext.dispatch.tensor<readwrite:tensor<?x4xf32>>) {
      %row = iree_tensor_ext.dispatch.tensor.load %from, offsets = [2, 0], sizes = [1, 4], strides = [1, 1] : !iree_tensor_ext.dispatch.tensor<readonly:tensor<?x4xf32>> -> tensor<4xf32>
      iree_tensor_ext.dispatch.tensor.store %row, %to, offsets = [0, 0], sizes = [1, 4], strides = [1, 1] : tensor<4xf32> -> !iree_tensor_ext.dispatch.tensor<readwrite:tensor<?x4xf32>>
      flow.return
    } count(%w: index) -> (index, index, index) {
      flow.return %w, %w, %w : index, index, index
    }
    %first = hal.tensor.export %y "y" : tensor<?x4xf32>{%n} -> !hal.buffer_view
    %second = hal.tensor.export %z : tensor<?x4xf32>{%n} -> !hal.buffer_view
    util.return %first, %second : !hal.buffer_view, !hal.buffer_view
  }
}
"""

GENERIC = """
#all = affine_map<(d0) -> (d0)>
"builtin.module"() ({
  "func.func"() <{function_type = (tensor<6xi32>, index) -> tensor<?xi32>, sym_name = "main"}> ({
  ^bb0(%x: tensor<6xi32> loc("a.py":1:2), %n: index loc(unknown)):
    %zero = "arith.constant"() <{value = 0 : i32}> : () -> i32 loc(#here)
    %part = "tensor.extract_slice"(%x, %n) <{operandSegmentSizes = array<i32: 1, 0, 1, 0>, static_offsets = array<i64: 1>, static_sizes = array<i64: -9223372036854775808>, static_strides = array<i64: 2>}> : (tensor<6xi32>, index) -> tensor<?xi32>
    %y = "linalg.generic"(%part, %part) <{indexing_maps = [#all, #all], iterator_types = [#linalg.iterator_type<parallel>], operandSegmentSizes = array<i32: 1, 1>}> ({
    ^bb0(%in: i32, %out: i32):
      %below = "arith.cmpi"(%in, %zero) <{predicate = 2 : i64}> : (i32, i32) -> i1
      %kept = "arith.select"(%below, %zero, %in) : (i1, i32, i32) -> i32
      "linalg.yield"(%kept) : (i32) -> ()
    }) {note = (i3) -> i5, my.set = affine_set<(d0) : (d0 >= 0)>} : (tensor<?xi32>, tensor<?xi32>) -> tensor<?xi32>
    "func.return"(%y) : (tensor<?xi32>) -> () loc(callsite(#here at "b"))
  }) : () -> ()
}) : () -> () loc(#here)
#here = loc("a.py":3:4)
"""

GLOBALS = """
util.global private @weights {noinline} = dense<[1, 2, 3]> : tensor<3xi32>
util.global private @squares : tensor<3xi32>
ml_program.global private @offset(dense<10> : tensor<3xi32>) : tensor<3xi32>
util.initializer {
  %w = util.global.load @weights : tensor<3xi32>
  %s = arith.muli %w, %w : tensor<3xi32>
  util.global.store %s, @squares : tensor<3xi32>
  util.return
}
func.func @main() -> tensor<3xi32> {
  %s = util.global.load immutable @squares : tensor<3xi32>
  %o = ml_program.global_load_const @offset : tensor<3xi32>
  %r = arith.addi %s, %o {any.thing = #what.ever<1, "x">} : tensor<3xi32> loc("f":1:1)
  return %r : tensor<3xi32>
}
"""

ASYNCHRONOUS = """
util.func public @main$async(%view: !hal.buffer_view, %wait: !hal.fence, %done: !hal.fence) -> !hal.buffer_view {
  %x = hal.tensor.import wait(%wait) => %view : !hal.buffer_view -> tensor<3xf32>
  %y = arith.negf %x : tensor<3xf32>
  %ready = hal.tensor.barrier join(%y : tensor<3xf32>) => %done : !hal.fence
  %out = hal.tensor.export %ready : tensor<3xf32> -> !hal.buffer_view
  util.return %out : !hal.buffer_view
}
util.func public @main(%view: !hal.buffer_view) -> !hal.buffer_view {
  %none = util.null : !hal.fence
  %forever = arith.constant -1 : i32
  %zero = arith.constant 0 : index
  %device = hal.devices.get %zero : !hal.device
  %fence = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
  %out = util.call @main$async(%view, %none, %fence) : (!hal.buffer_view, !hal.fence, !hal.fence) -> !hal.buffer_view
  %status = hal.fence.await until([%fence]) timeout_millis(%forever) flags("None") : i32
  util.return %out : !hal.buffer_view
}
"""


def test_outlined_dispatches_are_inlined():
    x = random(3, 4)
    check(OUTLINED, [x], [x * 2, np.vstack([x[2], x[1:] * 2])])
    assert "flow.dispatch" not in str(ircomp.parse(OUTLINED))


def test_the_generic_form():
    check(GENERIC, [np.int32([9, -1, 9, 4, 9, 5]), 2], [np.int32([0, 4])])


def test_globals():
    check(GLOBALS, [], [np.int32([11, 14, 19])])


def test_fences_are_dropped():
    check(ASYNCHRONOUS, [random(3)], [-random(3)])


def test_marks_line_ends_and_comments(tmp_path):
    path = tmp_path / "model.ir"
    path.write_bytes(("\ufeff" + GLOBALS.replace("\n", ' // "a {comment\r\n')).encode())
    assert str(ircomp.read(path)) == str(ircomp.parse(GLOBALS))


@pytest.mark.parametrize(
    ("op", "fails"),
    [
        ("eq_const(%x, dense<[1.0, 2.0]> : tensor<2xf32>)", False),
        ("eq_const(%x, dense<[1.0, 2.00001]> : tensor<2xf32>)", True),
        ("almost_eq_const(%x, dense<[1.0, 2.00001]> : tensor<2xf32>)", False),
        ("almost_eq_const(%x, dense<[1.0, 2.1]> : tensor<2xf32>)", True),
        ("almost_eq_const(%x, dense<[1.0, 2.1]> : tensor<2xf32>, atol 0.0, rtol 0.1)", False),
        ("almost_eq_const(%x, dense<0x7FC00000> : tensor<2xf32>)", True),
        ("eq_const(%x, dense<1.0> : tensor<1xf32>)", True),
    ],
)
def test_checks(op, fails):
    module = ircomp.parse(f"""func.func @main() {{
      %x = flow.tensor.dynamic_constant dense<[1.0, 2.0]> : tensor<2xf32> -> tensor<?xf32>
      check.expect_{op} : tensor<?xf32>
      return
    }}""")
    for engine in (ircomp.interpret, ircomp.compile):
        if fails:
            with pytest.raises(ircomp.Error, match=r":3:7: .*check\.expect_\w+ failed"):
                engine(module)["main"]()
        else:
            assert engine(module)["main"]() is None


@pytest.mark.parametrize(
    ("argument", "line", "message"),
    [
        ("f32", "%y = vector.splat %x : vector<4xf32>", "2:6: .*unsupported op vector.splat"),
        ("f32", '%y = "my.op"(%x) : (f32) -> f32', "2:6: .*unsupported op my.op"),
        ("f32", "%y = iree_linalg_ext.upper_bound_tile_size tensor<?xf32> -> index", "upper_bound_tile_size: it is retired"),
        ("!torch.vtensor<[?,4],f32>", "", "1:21: .*!torch.vtensor.*iree-compile --compile-to=input"),
        ("tensor<f32>", "%y = stablehlo.slice %x [0:1] ; ~", "2:6: .*stablehlo.slice.*iree-compile"),
        ("tensor<f32>", '%y = "tosa.abs"(%x) : (tensor<f32>) -> tensor<f32>', "tosa.abs.*iree-compile"),
        ("tensor<f32>", "linalg.copy index_maps = [] ins(%x : tensor<f32>)", "expected a clause of linalg.copy"),
        ("memref<4xf32>", "", "1:21: .*unsupported type 'memref'"),
        ("!hal.buffer_view", "", "nothing tells what the buffer view in argument 0 holds"),
    ],
)  # fmt: skip
def test_what_is_unsupported_is_named(argument, line, message):
    with pytest.raises(ircomp.Error, match=message):
        ircomp.parse(f"func.func @main(%x: {argument}) {{\n{line}\nreturn\n}}")


@pytest.mark.parametrize(
    ("encoding", "attribute"),
    [
        ("{}, round_dims_to = 16, 16, 16>", ""),
        ("{}, round_dims_to = 16 : index>", ""),
        ("{}, round_dims_to = array<i64: 16, 16, 16>>", ""),
        ("#iree_codegen.encoding.round_dims_to<16, {}>>", ""),
        ("{}>", "{encoding.round_dims_to = #iree_codegen.encoding.round_dims_to<16>}"),
    ],
)
def test_each_form_of_round_dims_to(encoding, attribute):
    encoding = encoding.format(
        "#iree_linalg_ext.encoding<role = LHS, element_types = [f32, f32, f32]"
    )
    text = f"""func.func @main(%m: index, %k: index) -> index {{
      %size = stream.tensor.sizeof tensor<?x?xf32, {encoding}>{{%m, %k}} {attribute} : index
      return %size : index
    }}"""
    check(text, [17, 33], [np.int64(32 * 48 * 4)])


def test_the_list_of_ops_is_current():
    docs = ROOT / "docs"
    page = runpy.run_path(str(docs / "generate_ops.py"))["page"]()
    assert (docs / "ops.md").read_text() == page, "run: python docs/generate_ops.py"


def test_locations_and_attributes_stand_wherever_mlir_prints_them():
    text = """func.func @main(%a: tensor<4xf32> loc("f":1:1)) -> tensor<2x2xf32> {
      %r = affine.for %i loc("f":2:2) = 0 to 3 iter_args(%x = %a) -> (tensor<4xf32>) {
        %y = arith.addf %x, %a {my.note} : tensor<4xf32> loc(unknown)
        affine.yield {my.note = [1]} %y : tensor<4xf32>
      } {my.note}
      %s = flow.tensor.reshape %r : tensor<4xf32> -> tensor<2x2xf32> attributes {my.note} loc("f":3:3)
      return %s : tensor<2x2xf32>
    } loc("f":4:4)"""
    x = np.float32([1, 2, 3, 4])
    assert ircomp.interpret(ircomp.parse(text))["main"](x).tolist() == [[4, 8], [12, 16]]
