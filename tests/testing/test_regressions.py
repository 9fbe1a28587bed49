"""Programs on which the fuzzer once found the compiler wrong. NumPy gives the expected values."""

import re
from dataclasses import replace

import numpy as np
import pytest
from both_ways import check, function, random
from sketch import Sketch

import ircomp
from ircomp.backend.library import assembly, jit
from ircomp.pipeline import generate
from ircomp.targets import Choice, Options, host_target, parse_target
from ircomp.testing import Case
from ircomp.testing.checks import check_compiler, isolated

PARALLEL = '"parallel", "parallel"'


def test_tensor_that_a_branch_both_yields_and_multiplies():
    text = """
    func.func @main(%a: tensor<9x7xf32>, %b: tensor<7x24xf32>, %c: tensor<24x24xf32>, %z: tensor<9x24xf32>, %if: i1) -> tensor<9x24xf32> {
      %p = linalg.matmul ins(%a, %b : tensor<9x7xf32>, tensor<7x24xf32>) outs(%z : tensor<9x24xf32>) -> tensor<9x24xf32>
      %r = scf.if %if -> (tensor<9x24xf32>) {
        scf.yield %p : tensor<9x24xf32>
      } else {
        %q = linalg.matmul ins(%z, %c : tensor<9x24xf32>, tensor<24x24xf32>) outs(%z : tensor<9x24xf32>) -> tensor<9x24xf32>
        %t = linalg.matmul_transpose_a ins(%p, %q : tensor<9x24xf32>, tensor<9x24xf32>) outs(%c : tensor<24x24xf32>) -> tensor<24x24xf32>
        %s = tensor.extract_slice %t[0, 0] [9, 24] [1, 1] : tensor<24x24xf32> to tensor<9x24xf32>
        scf.yield %s : tensor<9x24xf32>
      }
      return %r : tensor<9x24xf32>
    }"""
    a, b, c, z = random(9, 7), random(7, 24), random(24, 24), random(9, 24)
    p = a @ b + z
    check(text, [a, b, c, z, True], [p])
    check(text, [a, b, c, z, False], [(p.T @ (z @ c + z) + c)[:9]])


def test_unsigned_factor_narrower_than_a_byte():
    text = """
    func.func @main(%a: tensor<3x8xi4>, %b: tensor<8x5xi4>, %c: tensor<3x5xi64>) -> tensor<3x5xi64> {
      %r = linalg.matmul {cast = #linalg.type_fn<cast_unsigned>} ins(%a, %b : tensor<3x8xi4>, tensor<8x5xi4>) outs(%c : tensor<3x5xi64>) -> tensor<3x5xi64>
      return %r : tensor<3x5xi64>
    }"""
    a, b, c = (random(*shape, dtype=np.int64) % 16 for shape in ((3, 8), (8, 5), (3, 5)))
    check(text, [a.astype(np.uint8), b.astype(np.uint8), c], [a @ b + c])


@pytest.mark.parametrize(("given", "padded"), [(2, 16), (18, 32), (2, 33)])
def test_padding_that_fills_half_of_a_wide_vector(given, padded):
    text = f"""
    func.func @main(%a: tensor<1x{given}xf32>, %b: tensor<2x{padded}xf32>) -> tensor<2x{padded}xf32> {{
      %fill = arith.constant -0.5 : f32
      %p = tensor.pad %a low[0, 0] high[1, {padded - given}] {{
      ^bb0(%i: index, %j: index):
        tensor.yield %fill : f32
      }} : tensor<1x{given}xf32> to tensor<2x{padded}xf32>
      %window = tensor.empty() : tensor<1xf32>
      %r = linalg.generic {{indexing_maps = [affine_map<(i, j, k) -> (i + k, j)>, affine_map<(i, j, k) -> (k)>, affine_map<(i, j, k) -> (i, j)>], iterator_types = [{PARALLEL}, "reduction"]}}
          ins(%p, %window : tensor<2x{padded}xf32>, tensor<1xf32>) outs(%b : tensor<2x{padded}xf32>) {{
      ^bb0(%x: f32, %unused: f32, %y: f32):
        %m = arith.maximumf %x, %y : f32
        linalg.yield %m : f32
      }} -> tensor<2x{padded}xf32>
      return %r : tensor<2x{padded}xf32>
    }}"""
    a, b = random(1, given), np.full((2, padded), -9, np.float32)
    check(text, [a, b], [np.pad(a, ((0, 1), (0, padded - given)), constant_values=-0.5)])


def test_static_extent_that_only_a_broadcast_gives():
    text = """
    func.func @main(%a: tensor<3xf32>, %b: tensor<?xf32>) -> tensor<5xf32> {
      %empty = tensor.empty() : tensor<5x3xf32>
      %wide = linalg.broadcast ins(%a : tensor<3xf32>) outs(%empty : tensor<5x3xf32>) dimensions = [0]
      %sums = linalg.generic {indexing_maps = [affine_map<(i, k) -> (i, k)>, affine_map<(i, k) -> (i)>], iterator_types = ["parallel", "reduction"]}
          ins(%wide : tensor<5x3xf32>) outs(%b : tensor<?xf32>) {
      ^bb0(%x: f32, %sum: f32):
        %new = arith.addf %x, %sum : f32
        linalg.yield %new : f32
      } -> tensor<?xf32>
      %start = tensor.cast %sums : tensor<?xf32> to tensor<5xf32>
      %c1 = arith.constant 1 : index
      %c3 = arith.constant 3 : index
      %r = scf.for %i = %c1 to %c3 step %c1 iter_args(%x = %start) -> (tensor<5xf32>) {
        %twice = arith.addf %x, %x : tensor<5xf32>
        scf.yield %twice : tensor<5xf32>
      }
      return %r : tensor<5xf32>
    }"""
    a, b = random(3), random(5)
    check(text, [a, b], [(a.sum() + b) * 4])


def test_a_slice_drops_the_unit_size_that_its_type_leaves_out():
    text = """
    func.func @main(%a: tensor<5x2x6x3xf32>, %m: index, %n: index) -> (tensor<?x?x1xf32>, tensor<5x2x6x3xf32>) {
      %s = tensor.extract_slice %a[0, 1, 0, 2] [%m, 1, %n, 1] [1, 1, 1, 1] : tensor<5x2x6x3xf32> to tensor<?x?x1xf32>
      %r = tensor.insert_slice %s into %a[0, 0, 0, 0] [%m, 1, %n, 1] [1, 1, 1, 1] : tensor<?x?x1xf32> into tensor<5x2x6x3xf32>
      return %s, %r : tensor<?x?x1xf32>, tensor<5x2x6x3xf32>
    }"""
    a = random(5, 2, 6, 3)
    moved = a.copy()
    moved[:3, 0, :4, 0] = a[:3, 1, :4, 2]
    check(text, [a, np.int64(3), np.int64(4)], [a[:3, 1, :4, 2:], moved])


def test_a_gather_from_an_empty_table_reads_nothing():
    text = """
    func.func @main(%table: tensor<?x64xf32>, %rows: tensor<3xi64>, %out: tensor<3x64xf32>) -> tensor<3x64xf32> {
      %r = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
          ins(%rows : tensor<3xi64>) outs(%out : tensor<3x64xf32>) {
      ^bb0(%row: i64, %unused: f32):
        %i = arith.index_cast %row : i64 to index
        %j = linalg.index 1 : index
        %x = tensor.extract %table[%i, %j] : tensor<?x64xf32>
        linalg.yield %x : f32
      } -> tensor<3x64xf32>
      return %r : tensor<3x64xf32>
    }"""
    arguments = [np.ones((0, 64), np.float32), np.array([0, -1, 5]), random(3, 64)]
    case = Case(ircomp.parse(text), arguments)
    assert isolated(lambda: check_compiler(case, host_target(), 1, None)) == ""
    check(text, arguments, [np.zeros((3, 64), np.float32)])


@pytest.mark.parametrize(
    ("wide", "narrow"), [("int32", "int8"), ("int32", "int16"), ("int16", "int8")]
)
def test_one_truncated_element_after_a_whole_vector_is_stored_at_its_own_width(wide, narrow):
    a = random(17, dtype=wide) * 100
    text = function("%r0 = arith.trunci %a : $A to $0", [a], [a.astype(narrow)])
    check(text, [a], [a.astype(narrow)])
    code = assembly(generate(ircomp.parse(text), Options(parse_target("x86-64-v4")))[0])
    kernel = re.split(r"dispatch\.0\.\d+:", code)[1].split("retq")[0]
    stores = re.findall(r"(\w+)\t.*%[xyz]mm\d+, -?\d*\(", kernel)
    assert len(stores) == 2 and all(name.startswith("vpmov") for name in stores)


def test_a_dynamic_extent_that_a_consumer_fixes_gets_no_version_for_one():
    text = """
    func.func @main(%a: tensor<3x64xf32>, %b: tensor<?x64xf32>, %c: tensor<3x?xf32>, %d: tensor<3x12xf32>) -> tensor<12x3xf32> {
      %c0 = arith.constant 0 : index
      %n = tensor.dim %b, %c0 : tensor<?x64xf32>
      %p = linalg.matmul_transpose_b ins(%a, %b : tensor<3x64xf32>, tensor<?x64xf32>) outs(%c : tensor<3x?xf32>) -> tensor<3x?xf32>
      %e = tensor.empty(%n) : tensor<?x3xf32>
      %r = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (j, i)>], iterator_types = ["parallel", "parallel"]}
          ins(%p, %d : tensor<3x?xf32>, tensor<3x12xf32>) outs(%e : tensor<?x3xf32>) {
      ^bb0(%x: f32, %y: f32, %unused: f32):
        %sum = arith.addf %x, %y : f32
        linalg.yield %sum : f32
      } -> tensor<12x3xf32>
      return %r : tensor<12x3xf32>
    }"""
    a, b, c = random(3, 64), random(12, 64), random(3, 12)
    check(text, [a, b, c, c], [(a @ b.T + c + c).T])


def test_a_tensor_inserted_into_itself():
    text = """
    func.func @main(%a: tensor<24x1xf32>, %at: index) -> (tensor<24x1xf32>, tensor<24x1xf32>) {
      %r = tensor.insert_slice %a into %a[0, 0] [24, 1] [1, 3] : tensor<24x1xf32> into tensor<24x1xf32>
      %b = arith.addf %a, %a : tensor<24x1xf32>
      %s = tensor.insert_slice %b into %b[%at, 0] [24, 1] [1, 1] : tensor<24x1xf32> into tensor<24x1xf32>
      return %r, %s : tensor<24x1xf32>, tensor<24x1xf32>
    }"""
    a = random(24, 1)
    check(text, [a, np.int64(0)], [a, 2 * a])


def test_the_float_result_of_an_unsigned_convolution_has_an_encoding_that_parses_back():
    s = Sketch()
    image, weights = s.input(1, 6, 3, element="i8"), s.input(1, 3, 8, element="i8")
    sums = s.op(
        f"""linalg.generic {{indexing_maps = [affine_map<(n, w, f, k, c) -> (n, w + k, c)>,
            affine_map<(n, w, f, k, c) -> (k, c, f)>, affine_map<(n, w, f, k, c) -> (n, w, f)>],
            iterator_types = ["parallel", "parallel", "parallel", "reduction", "reduction"]}}
            ins({image.name}, {weights.name} : {image.type}, {weights.type})
            outs({s.fill(s.empty((1, 6, 8), "i32")).name} : $T) {{
        ^bb0(%a: i8, %b: i8, %out: i32):
          %x = arith.extui %a : i8 to i32
          %y = arith.extsi %b : i8 to i32
          %p = arith.muli %x, %y : i32
          %r = arith.addi %out, %p : i32
          linalg.yield %r : i32
        }} -> $T""",
        image.data.view(np.uint8).astype(np.int32) @ weights.data[0].astype(np.int32),
    )
    body = "%f = arith.sitofp %a : i32 to f32; %r = arith.negf %f : f32"
    floats = s.map("nwf->nfw", [sums], body, lambda a: -a.astype(np.float32))
    s.returns(s.sum("nfw->f", floats), s.sum("nfw->w", floats))
    module = s.after(until="fuse-encodings")
    assert "element_types = [f32, f32, f32]" in str(module)


def test_the_sums_of_a_partial_tile_are_read_after_the_kernel_has_run():
    text = """func.func @main(%a: tensor<2x2xi32>, %b: tensor<2x6xi32>) -> tensor<2x6xi32> {
      %zeros = tensor.empty() : tensor<2x6xi32>
      %y = linalg.matmul ins(%a, %b : tensor<2x2xi32>, tensor<2x6xi32>) outs(%zeros : tensor<2x6xi32>) -> tensor<2x6xi32>
      return %y : tensor<2x6xi32>
    }"""
    a, b = np.int32([[1, 2], [3, 4]]), np.arange(12, dtype=np.int32).reshape(2, 6)
    plainest = parse_target("x86-64" if host_target().arch == "x86_64" else "armv8-a")
    target = replace(plainest, tuning=(("*", Choice(vectors=4, rows=1, columns=40, depth=8)),))
    program = jit(generate(ircomp.parse(text), Options(target))[0], 1)
    np.testing.assert_array_equal(program["main"](a, b), a @ b)


@pytest.mark.parametrize("zero", [0.0, -0.0])
@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(("rows", "columns"), [(9, 40), (20, 3), (3, 20), (1, 40), (9, 1)])
def test_an_empty_sum_leaves_the_sign_of_a_zero(rows, columns, is_constant, zero):
    a, b, c = (f"tensor<{x}xf32>" for x in (f"{rows}x?", f"{columns}x?", f"{rows}x{columns}"))
    text = f"""func.func @main(%a: {a}, %b: {b}, %given: {c}) -> {c} {{
      %zero = arith.constant {zero} : f32
      %filled = linalg.fill ins(%zero : f32) outs(%given : {c}) -> {c}
      %y = linalg.matmul_transpose_b ins(%a, %b : {a}, {b})
        outs({"%filled" if is_constant else "%given"} : {c}) -> {c}
      return %y : {c}
    }}"""
    factors = np.empty((rows, 0), np.float32), np.empty((columns, 0), np.float32)
    start = np.full((rows, columns), zero, np.float32)
    y = ircomp.compile(ircomp.parse(text))["main"](*factors, start)
    assert y.tobytes() == start.tobytes()
