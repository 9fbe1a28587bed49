"""Resolvers, coalescing and storage sizes."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sketch import CPUS, TARGETS, Sketch, contractions, ops

import ircomp
from ircomp import cli, pipeline
from ircomp.interp import Interpreted
from ircomp.ir import SCALAR_TYPES, AffineMap, Encoding, TensorType
from ircomp.plan.layouts import Level, coalesce, packed_shape, resolve, storage_bytes
from ircomp.targets import Options, parse_target

MATMUL = ((0, 2), (2, 1), (0, 1))


def layouts(sizes, types="f32 f32 f32", target="x86-64-v3", loops=MATMUL):
    """Of a contraction's three operands."""
    maps = tuple(AffineMap.select(len(sizes), picked) for picked in loops)
    elements = tuple(SCALAR_TYPES[name] for name in types.split())
    encodings = [Encoding(number, elements, maps, None, sizes) for number in range(3)]
    tensors = map(TensorType, (map(sizes) for map in maps), elements, encodings)
    return [resolve(tensor, parse_target(target)) for tensor in tensors]


def tiles(*args, **more):
    return [[size for _, size in level.tiles] for (level,) in layouts(*args, **more)]


def laid_out(array, layout):
    """``linalg.pack`` for each level, padding with -1."""
    for level in layout:
        sizes, multiples = dict(level.tiles), dict(level.multiples)
        steps = [math.lcm(sizes.get(a, 1), multiples.get(a, 1)) for a in range(array.ndim)]
        array = np.pad(array, [(0, -n % s) for n, s in zip(array.shape, steps)], constant_values=-1)
        split = [
            x for a, n in enumerate(array.shape) for x in (n // sizes.get(a, 1), sizes.get(a, 1))
        ]
        order = [*(2 * a for a in level.outer), *(2 * a + 1 for a in sizes)]
        units = [a for a in range(len(split)) if a not in order]
        array = array.reshape(split).transpose(order + units).reshape([split[a] for a in order])
    return array


@pytest.mark.parametrize(
    ("target", "types", "columns", "depth"),
    [
        ("x86-64-v3", "f32 f32 f32", 2 * 8, 1),
        ("x86-64-v3", "f64 f64 f64", 2 * 4, 1),
        ("x86-64-v3", "i8 i8 i32", 2 * 8, 2),
        ("x86-64-v3", "i16 i16 i32", 2 * 8, 2),
        ("x86-64-v3", "f32 i4 f32", 2 * 8, 8),
        ("x86-64-v4+avx512vnni", "i8 i8 i32", 4 * 16, 4),
        ("x86-64-v4+avx512bf16", "bf16 bf16 f32", 4 * 16, 2),
        ("armv8.2-a+dotprod", "i8 i8 i32", 4 * 4, 4),
    ],
)
def test_tiles_are_whole_vectors_wide_and_one_instruction_deep(target, types, columns, depth):
    found = tiles((1024, 1024, 1024), types, target)
    assert found == [[1, depth], [columns, depth], [1, columns]]


def test_few_rows_get_a_wider_tile():
    assert tiles((1, 1024, 1024))[1] == [32, 1]


def test_few_rows_of_bytes_get_the_depth_that_is_exact_for_any_weights():
    assert tiles((32, 1024, 1024), "i8 i8 i32")[1] == [16, 2]


def test_few_columns_swap_the_factors_roles():
    lhs, rhs, result = tiles((1024, 2, 1024))
    assert (rhs, result) == ([1, 1], [lhs[0], 1]) and lhs[0] >= 16


def test_a_matrix_vector_product_tiles_the_matrix():
    assert tiles((1024, 1024), loops=((0, 1), (1,), (0,))) == [[32, 1], [1], [32]]


def test_the_layout_is_the_identity_where_no_vector_could_be_filled():
    assert layouts((1, 1, 1024)) == [(), (), ()]
    assert layouts((64, 64, 64), "complex<f32> complex<f32> complex<f32>") == [(), (), ()]


@pytest.mark.parametrize("shape", [(1, 40, 9), (40, 2, 9), (40, 1, 9), (1, 1, 9), (3, 3, 1)])
def test_narrow_products_are_right(shape):
    s, (m, n, k) = Sketch(), shape
    s.returns(s.matmul(s.input(m, k), s.input(k, n)))
    for target in ("x86-64-v3", "armv8-a", "cdna3"):
        s.after("set-encoding", "materialize-encodings", target=target)


@st.composite
def nested_layouts(draw):
    levels, rank = [], 2
    for _ in range(draw(st.integers(2, 3))):
        axes = draw(st.lists(st.integers(0, rank - 1), unique=True, max_size=2))
        outer = draw(st.just(range(rank)) | st.permutations(range(rank)))
        levels.append(
            Level(tuple(outer), tuple((a, draw(st.sampled_from([4, 2, 3, 1]))) for a in axes))
        )
        rank += len(axes)
    return tuple(levels)


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(nested_layouts(), st.integers(1, 9), st.integers(1, 9))
def test_coalescing_moves_no_element(layout, rows, columns):
    array, merged = np.arange(rows * columns).reshape(rows, columns), coalesce(layout)
    assert laid_out(array, merged).shape == packed_shape(merged, array.shape)
    np.testing.assert_array_equal(laid_out(array, merged).ravel(), laid_out(array, layout).ravel())


def test_packs_that_amount_to_one_become_one():
    first = Level((0, 1), ((0, 16), (1, 16)))
    assert len(coalesce((first, Level((0, 1, 3, 2), ((3, 4),))))) == 1
    assert len(coalesce((first, Level((0, 1, 2, 3), ((2, 4), (3, 4)))))) == 2


# GPUs. For each operand: the row and column of element i of a lane, as the vendor documents it.

LANE_MAPS = {
    # AMD's matrix instruction calculator, for v_mfma_f32_16x16x16_f16.
    "cdna3": (64, (16, 16, 16), [
        lambda lane, i: (lane % 16, 4 * (lane // 16) + i),
        lambda lane, i: (4 * (lane // 16) + i, lane % 16),
        lambda lane, i: (4 * (lane // 16) + i, lane % 16),
    ]),
    # The PTX manual, "Matrix Fragments for mma.m16n8k16 with floating point type".
    "sm_80": (32, (16, 8, 16), [
        lambda lane, i: ((lane >> 2) + 8 * (i in (2, 3, 6, 7)), lane % 4 * 2 + (i & 1) + 8 * (i >= 4)),
        lambda lane, i: (lane % 4 * 2 + (i & 1) + 8 * (i >= 2), lane >> 2),
        lambda lane, i: ((lane >> 2) + 8 * (i >= 2), lane % 4 * 2 + (i & 1)),
    ]),
}  # fmt: skip


@pytest.mark.parametrize("target", LANE_MAPS)
def test_each_lane_finds_its_fragment_in_one_piece(target):
    lanes, sizes, lane_maps = LANE_MAPS[target]
    for layout, loops, where in zip(layouts(sizes, "f16 f16 f32", target), MATMUL, lane_maps):
        shape = [sizes[loop] for loop in loops]
        tile = np.arange(math.prod(shape)).reshape(shape)
        expected = [
            tile[where(lane, i)] for lane in range(lanes) for i in range(tile.size // lanes)
        ]
        assert laid_out(tile, layout).ravel().tolist() == expected


@pytest.mark.parametrize(("target", "levels"), [("cdna3", 1), ("sm_80", 3)])
def test_opt_packs_weights_for_a_gpu_and_compile_refuses(target, levels, tmp_path, capsys):
    s, (lanes, (_, n, k), (_, where, _)) = Sketch(), LANE_MAPS[target]
    x = s.input(19, 21, element="f16")
    w = s.constant(element="f16", data=np.arange(21 * 20, dtype=np.float16).reshape(21, 20))
    s.returns(
        s.named("linalg.matmul", [x, w], s.fill(s.empty((19, 20))), np.float32(x.data) @ w.data)
    )
    (path := tmp_path / "product.ir").write_text(s.text)
    assert cli.main(["opt", str(path), "--target", target, "--until", "evaluate-constants"]) == 0
    module = ircomp.parse(capsys.readouterr().out)
    s.assert_computed_by(ircomp.interpret(module))
    assert len(contractions(module)) == 1
    assert len(layouts((19, 20, 21), "f16 f16 f32", target)[1]) == levels

    (packed,) = (op.kind.data for op in ops(module, "constant") if op.result.is_tensor)
    first_tile = [w.data[where(lane, i)] for lane in range(lanes) for i in range(n * k // lanes)]
    assert packed.ravel()[: n * k].tolist() == first_tile

    assert cli.main(["compile", str(path), "--target", target, "-o", str(tmp_path / "x.so")]) == 1
    assert "CPU code only" in capsys.readouterr().err


def _ancestors(value):
    return [value.owner, *_ancestors(value.owner.operands[0])] if value.owner else []


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("target", "packs", "unpacks"), [("cdna3", 1, 2), ("sm_80", 3, 3)])
def test_one_contraction_reads_a_gpu_layout_as_it_is(target, packs, unpacks, dynamic):
    s = Sketch()
    s.returns(s.matmul(s.input(19, 21, dynamic=dynamic), s.input(21, 37, dynamic=dynamic)))
    module = s.after(until="materialize-encodings", target=target)
    (product,) = contractions(module)
    for factor in product.operands[:2]:
        steps = [op.kind.name for op in _ancestors(factor)]
        moves = [name for name in steps if "reshape" not in name]
        assert moves in (["linalg.pack"] * packs, [*["linalg.pack"] * packs, "tensor.pad"])
    assert (len(ops(module, ".pack")), len(ops(module, ".unpack"))) == (2 * packs, unpacks)


@pytest.mark.parametrize(("target", "unpacks"), [("cdna3", 2), ("sm_80", 3)])
def test_dequantization_masks_and_epilogues_run_in_a_gpu_layout(target, unpacks):
    s = Sketch()
    w = s.dequantize("kn,n,k->kn", s.input(21, 37, element="i8"), s.input(37), s.input(21))
    y = s.binary("addf", s.matmul(s.input(19, 21), w), s.input(37), "mn,n->mn")
    module = s.returns(s.relu(y)).after(until="materialize-encodings", target=target)
    assert ops(module, "arith.select") and len(ops(module, ".unpack")) == unpacks


# stream.tensor.sizeof

MAPS = "user_indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (k, n)>, affine_map<(m, n, k) -> (m, n)>]"
BATCH_MAPS = MAPS.replace("<(", "<(b, ").replace("-> (", "-> (b, ")
TYPES = "element_types = [f32, f32, f32]"


def encoding(operand, more="", maps=MAPS):
    return f"#iree_encoding.encoding<operand_index = {operand} : index, {TYPES}, {maps}{more}>"


def measuring(attribute, shape="?x?xf32", attributes=""):
    return ircomp.parse(f"""func.func @main(%a: index, %b: index) -> index {{
      %bytes = stream.tensor.sizeof tensor<{shape}, {attribute}>{{%a, %b}} {attributes} : index
      return %bytes : index
    }}""")


def size_on(target, module):
    """For 17 by 30. The interpreter and the pass must agree."""
    target = parse_target(target)
    resolved = pipeline.find_pass("materialize-encodings").run(module, Options(target))
    assert not ops(resolved, "sizeof")
    (size,) = {int(Interpreted(m, target)["main"](17, 30)) for m in (module, resolved)}
    return size


OLD = f"#iree_linalg_ext.encoding<role = LHS, {TYPES}, original_type = tensor<?x?xf32>, {MAPS}"
BY_ROLE = ", round_dims_to = array<i64: 4, 8, 16>"
NO_BATCH = ", bcast_map = affine_map<(b, m, k) -> (m, k)>"


@pytest.mark.parametrize(
    ("arguments", "elements"),
    [
        ([f"{OLD}, round_dims_to = 16 : index>"], 32 * 32),
        ([f"{OLD}, round_dims_to = 16, 16, 16>"], 32 * 32),
        ([f"#iree_codegen.encoding.round_dims_to<16, {OLD}>>"], 32 * 32),
        ([f"{OLD}>", "?x?xf32", "{encoding.round_dims_to = #iree_codegen.encoding.round_dims_to<16>}"], 32 * 32),
        ([encoding(0, BY_ROLE)], 20 * 32),
        ([encoding(1, BY_ROLE)], 32 * 32),
        ([encoding(2, BY_ROLE)], 20 * 32),
        ([encoding(0, BY_ROLE), "?x?xi4"], 20 * 32 // 8),
        ([encoding(0, ", round_dims_to = array<i64: 16, 16, 16, 16>", BATCH_MAPS), "3x?x?xf32"], 3 * 32 * 32),
        ([encoding(0, NO_BATCH + BY_ROLE, BATCH_MAPS)], 20 * 32),
        ([encoding(0, NO_BATCH + BY_ROLE, BATCH_MAPS), "3x?x?xf32"], 20 * 32),
        ([encoding(0, ", bcast_map = affine_map<(b, m, k) -> (b, k)>" + BY_ROLE, BATCH_MAPS)], 17 * 32),
        ([encoding(0, ", bcast_map = affine_map<(m, k) -> (k, m)>" + BY_ROLE)], 32 * 32),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)  # fmt: skip
def test_round_dims_to_fixes_the_size_on_every_target(arguments, elements):
    module = measuring(*arguments)
    assert {size_on(target, module) for target in TARGETS} == {4 * elements}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("multiples", ["1", "3", "4, 8, 16", "16", "24", "64"])
def test_no_layout_outgrows_round_dims_to(multiples, target):
    s = Sketch()
    s.returns(s.matmul(s.input(9, 15), s.input(15, 37)))
    rounded = f"37, 15], round_dims_to = array<i64: {multiples}>>"
    module = ircomp.parse(str(s.after("set-encoding")).replace("37, 15]>", rounded))
    machine = parse_target(target)
    for op in ops(module, ".set_encoding"):
        type = op.result.tensor
        assert type.encoding.round_dims_to
        needed = laid_out(np.zeros(type.shape, np.float32), resolve(type, machine)).nbytes
        assert needed <= storage_bytes(type, machine) == storage_bytes(type, parse_target("sm_80"))
    resolved = pipeline.find_pass("materialize-encodings").run(module, Options(machine))
    s.assert_computed_by(Interpreted(resolved, machine))


def test_a_merged_dim_counts_its_tile():
    merged = ", bcast_map = affine_map<(k, n) -> (k, k * 32 + n)>, round_dims_to = 16 : index"
    assert size_on("cdna3", measuring(encoding(1, merged))) == 32 * 32 * 4


@pytest.mark.parametrize("target", TARGETS)
def test_otherwise_the_size_is_that_of_the_packed_tensor(target):
    transposed = ", bcast_map = affine_map<(k, n) -> (n, k)>"
    no_batch = encoding(1, ", bcast_map = affine_map<(b, k, n) -> (k, n)>", BATCH_MAPS)
    for attribute in (encoding(0), encoding(1), encoding(1, transposed), no_batch):
        module = measuring(attribute)
        type = TensorType((17, 30), SCALAR_TYPES["f32"], ops(module, "sizeof")[0].kind.encoding)
        packed = laid_out(np.zeros((17, 30), np.float32), resolve(type, parse_target(target)))
        assert size_on(target, module) == packed.nbytes
    if target in CPUS:
        assert size_on(target, measuring(encoding(0))) == 17 * 30 * 4


def test_compiled_code_computes_the_size():
    assert ircomp.compile(measuring(encoding(0, BY_ROLE)))["main"](17, 30) == 20 * 32 * 4
