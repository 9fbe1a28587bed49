"""The planner's figures, against counts taken while the tiled IR runs."""

from collections import Counter
from dataclasses import replace
from fractions import Fraction
from math import prod

import numpy as np
import pytest
from commands import EXAMPLES
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import ircomp
from ircomp.interp.machine import Machine
from ircomp.ir import index
from ircomp.ops.structured import Generic
from ircomp.passes.tile_and_fuse import apply_plans
from ircomp.plan import tiling
from ircomp.plan.search import search
from ircomp.plan.tiling import Plan
from ircomp.targets import parse_target

EXAMPLE = EXAMPLES / "unary_producers.ir"


class Program:
    """Writes a chain of ops on integers, and works out its result with NumPy alongside."""

    def __init__(self, shape, dynamic=False):
        self.lines, self.count, self.dynamic = [], 0, dynamic
        self.x = np.arange(prod(shape), dtype=np.int64).reshape(shape) * 37 % 101
        self.name, self.data = "%x", self.x

    def type(self, shape):
        """Of a dynamic program, the first extent of every value is unknown."""
        extents = ["?" if self.dynamic and axis == 0 else n for axis, n in enumerate(shape)]
        return f"tensor<{''.join(f'{n}x' for n in extents)}i64>"

    def add(self, text):
        self.count += 1
        self.lines.append(f"%v{self.count} = {text}")
        return f"%v{self.count}"

    def extent(self, n):
        """A number that the compiler cannot see."""
        return self.add(f"arith.addi %zero, {self.add(f'arith.constant {n} : index')} : index")

    def generic(self, loops, ins, out, body, result, extents=()):
        """``ins`` are (name, data, map). The body adds ``%r`` to the initial value, 3."""
        type = self.type(result.shape)
        empty = self.add(f"tensor.empty({self.extent(len(result)) * self.dynamic}) : {type}")
        init = self.add(f"linalg.fill ins(%three : i64) outs({empty} : {type}) -> {type}")
        operands = [(name, self.type(data.shape), map) for name, data, map in ins]
        for loop, n in extents:
            operands.append(
                (self.add(f"tensor.empty() : tensor<{n}xi64>"), f"tensor<{n}xi64>", [loop])
            )
        names, types, maps = zip(*operands)
        maps = ", ".join(
            f"affine_map<({', '.join(loops)}) -> ({', '.join(m)})>" for m in (*maps, out)
        )
        kinds = ", ".join('"parallel"' if loop in out else '"reduction"' for loop in loops)
        args = "".join(f"%a{n}: i64, " for n in range(len(names)))
        self.name = self.add(
            f"""linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}
            ins({", ".join(names)} : {", ".join(types)}) outs({init} : {type}) {{
            ^bb0({args}%o: i64):
              {body}
              %s = arith.addi %o, %r : i64
              linalg.yield %s : i64
            }} -> {type}"""
        )
        self.data = result + 3

    def moved(self, text, result):
        self.name = self.add(
            text.format(self.name, self.type(self.data.shape), self.type(result.shape))
        )
        self.data = result

    def read(self, map):
        return self.name, self.data, map

    # Each step takes a matrix to a matrix.

    def numbered(self, a, b):
        body = "%i = linalg.index 1 : index\n%n = arith.index_cast %i : index to i64\n%r = arith.addi %a0, %n : i64"
        self.generic("ij", [self.read("ij")], "ij", body, self.data + np.arange(self.data.shape[1]))

    def transposed(self, a, b):
        if not self.dynamic:
            self.generic("ij", [self.read("ji")], "ij", DOUBLE, 2 * self.data.T)

    def mirrored(self, a, b):
        ins = [self.read("ij"), self.read(["i", f"{self.data.shape[1] - 1} - j"])]
        self.generic(
            "ij", ins, "ij", "%r = arith.subi %a0, %a1 : i64", self.data - self.data[:, ::-1]
        )

    def stretched(self, a, b):
        ins = [self.read(["i", f"j floordiv {a}"])]
        self.generic("ij", ins, "ij", DOUBLE, 2 * self.data.repeat(a, 1))

    def window(self, width, stride):
        width = min(width, self.data.shape[1])
        windows = np.lib.stride_tricks.sliding_window_view(self.data, width, 1)[:, ::stride]
        ins = [self.read(["i", f"j * {stride} + k"])]
        self.generic("ijk", ins, "ij", DOUBLE, 2 * windows.sum(2), [("k", width)])

    def gram(self, a, b):
        if not self.dynamic:
            ins = [self.read("ik"), self.read("jk")]
            self.generic(
                "ijk", ins, "ij", "%r = arith.muli %a0, %a1 : i64", self.data @ self.data.T
            )

    def padded(self, a, b):
        text = f"tensor.pad {{0}} low[{a - 1}, {b}] high[0, {a}] {{{{\n^bb0(%i: index, %j: index):\ntensor.yield %three : i64\n}}}} : {{1}} to {{2}}"
        self.moved(text, np.pad(self.data, [(a - 1, 0), (b, a)], constant_values=3))

    def joined(self, a, b):
        self.moved("tensor.concat dim(1) {0}, {0} : ({1}, {1}) -> {2}", np.hstack([self.data] * 2))

    def sliced(self, a, b):
        first = min(a, self.data.shape[1] - 1)
        part = self.data[:, first::b]
        rows = self.extent(len(part)) if self.dynamic else len(part)
        lists = f"[0, {first}] [{rows}, {part.shape[1]}] [1, {b}]"
        self.moved(f"tensor.extract_slice {{0}}{lists} : {{1}} to {{2}}", part)

    def reshaped(self, a, b):
        widths = [n for n in range(1, self.data.size + 1) if self.data.size % n == 0]
        result = self.data.reshape(-1, widths[(a + 3 * b) % len(widths)])
        self.moved("tensor.collapse_shape {0} [[0, 1]] : {1} into {2}", self.data.ravel())
        rows = self.extent(len(result)) if self.dynamic else len(result)
        shape = f"output_shape [{rows}, {result.shape[1]}]"
        self.moved(f"tensor.expand_shape {{0}} [[0, 1]] {shape} : {{1}} into {{2}}", result)

    def module(self):
        type, body = self.type(self.data.shape), "\n".join(self.lines)
        return ircomp.parse(f"""func.func @main(%x: {self.type(self.x.shape)}, %zero: index) -> {type} {{
            %three = arith.constant 3 : i64
            {body}
            return {self.name} : {type}
        }}""")


DOUBLE = "%r = arith.addi %a0, %a0 : i64"
STEPS = [
    "numbered",
    "transposed",
    "mirrored",
    "stretched",
    "window",
    "gram",
    "padded",
    "joined",
    "sliced",
    "reshaped",
]
small = st.integers(1, 3)


def build(shape, steps, dynamic=False):
    program = Program(shape, dynamic)
    program.numbered(0, 0)
    for name, a, b in steps:
        getattr(program, name)(a, b)
    return program


def only_group(module):
    (group,) = tiling.groups_in(module.functions[0])
    return group


def count_while_running(module, *arguments):
    """The result, and the iterations of each op by the name of its result."""
    counts = Counter()

    def observe(op, operands, results):
        if isinstance(op.kind, Generic) and op.result.name:
            counts[op.result.name] += prod(op.kind.extents([array.shape for array in operands]))

    (result,) = Machine(module, observe=observe).call("main", [np.asarray(x) for x in arguments])
    return result, counts


@pytest.mark.slow
@seed(4)
@settings(max_examples=60, deadline=None, database=None)
@given(
    st.tuples(st.integers(2, 7), st.integers(2, 8)),
    st.lists(st.tuples(st.sampled_from(STEPS), small, small), min_size=1, max_size=4),
    st.tuples(*[st.sampled_from([3, 2, 0, 1, 4, 5])] * 3),
    st.booleans(),
    st.booleans(),
)
def test_predicted_counts_are_those_of_the_tiled_program(shape, steps, tile, hoisted, dynamic):
    program = build(shape, steps, dynamic)
    module = program.module()
    group, (x, zero) = only_group(module), module.functions[0].body.args
    extents = [n if isinstance(n, int) else 6 for n in tiling.extents_of(group[-1])]
    tile = [size and max(size, n // 4) for size, n in zip(tile, extents)]  # For speed.
    plan = Plan(group, tuple(tile), hoisted)
    known = {index.as_atom(x.shape[0]): shape[0], index.as_atom(zero.size): 0}
    figures, tiled = tiling.measure(plan, known), apply_plans(module, [plan])

    _, untiled_counts = count_while_running(module, program.x, 0)
    result, counts = count_while_running(tiled, program.x, 0)
    np.testing.assert_array_equal(result, program.data)
    assert figures.exact
    for op in group:
        if isinstance(op.kind, Generic):
            name = op.result.name
            assert figures.ops[op].iterations == counts[name], name
            assert figures.ops[op].recompute == Fraction(counts[name], untiled_counts[name])
    reread = ircomp.interpret(ircomp.parse(str(tiled)))
    np.testing.assert_array_equal(reread["main"](program.x, 0), program.data)


@pytest.mark.parametrize(
    ("steps", "tile", "dynamic"),
    [
        ([("gram", 1, 1)], (2, 3, 4), False),
        ([("padded", 2, 1), ("window", 3, 2)], (4, 2), False),
        ([("reshaped", 1, 1), ("mirrored", 1, 1)], (2, 2), False),
        ([("joined", 1, 1), ("window", 3, 1)], (2, 5, 2), True),
    ],
)
def test_tiled_programs_compile(steps, tile, dynamic):
    program = build((5, 6), steps, dynamic)
    module = program.module()
    text = str(apply_plans(module, [Plan(only_group(module), tile)]))
    assert text.count("scf.for") == len(tile)
    compiled = ircomp.compile(ircomp.parse(text))
    np.testing.assert_array_equal(compiled["main"](program.x, 0), program.data)


def by_name(figures, field):
    return {op.result.name: getattr(of, field) for op, of in figures.ops.items()}


def test_loops_depths_footprint_and_traffic():
    group = only_group(ircomp.read(EXAMPLE))
    figures = tiling.measure(Plan(group, (1, 4, 7)))
    assert by_name(figures, "loops") == {"A": (0, 1), "B": (0, 2), "1": (0, 1, 2)}
    assert by_name(figures, "depth") == {"A": 2, "B": 3, "1": 3}
    assert by_name(figures, "recompute") == {"A": 2, "B": 4, "1": 1}
    # Each of the three tiles is there as an input and as a result.
    assert figures.footprint == 4 * 2 * (4 * 32 + 32 * 7 + 4 * 7)
    assert figures.traffic == 4 * (8 * 16 * 32 + 4 * 8 * 32 * 14 + 2 * 8 * 16 * 14)
    hoisted = tiling.measure(Plan(group, (1, 4, 7), hoisted=True))
    assert by_name(hoisted, "recompute") == {"A": 1, "B": 4, "1": 1}


def windows_of_reshape(rows, width, window):
    flat, out = rows * width, rows * width - window + 1
    return ircomp.parse(f"""
    func.func @main(%x: tensor<{rows}x{width}xf32>, %w: tensor<{window}xf32>, %o: tensor<{out}xf32>) -> tensor<{out}xf32> {{
      %e = linalg.exp ins(%x : tensor<{rows}x{width}xf32>) outs(%x : tensor<{rows}x{width}xf32>) -> tensor<{rows}x{width}xf32>
      %f = tensor.collapse_shape %e [[0, 1]] : tensor<{rows}x{width}xf32> into tensor<{flat}xf32>
      %r = linalg.conv_1d ins(%f, %w : tensor<{flat}xf32>, tensor<{window}xf32>) outs(%o : tensor<{out}xf32>) -> tensor<{out}xf32>
      return %r : tensor<{out}xf32>
    }}""")


@pytest.mark.parametrize(
    ("rows", "width", "tile"), [(30_011, 7, 5), (20_000, 12, 8), (9, 40_009, 3)]
)
def test_many_steps_are_counted_as_if_one_by_one(rows, width, tile):
    figures = tiling.measure(Plan(only_group(windows_of_reshape(rows, width, 3)), (tile,)))
    first = np.arange(0, rows * width - 2, tile)
    last = np.minimum(first + tile + 2, rows * width) - 1
    spanned = last // width - first // width + 1
    boxes = np.where(spanned == 1, last - first + 1, spanned * width)
    assert figures.exact
    assert by_name(figures, "iterations")["e"] == boxes.sum()


def test_extents_too_large_to_go_through():
    flat = 10 << 40
    figures = tiling.measure(Plan(only_group(windows_of_reshape(1 << 40, 10, 3)), (7,)))
    steps = -(-(flat - 2) // 7)
    assert figures.exact and figures.steps == steps
    assert by_name(figures, "iterations")["f"] == flat - 2 + 2 * steps


HORNER = """
func.func @main(%x: tensor<4x6xi64>, %o: tensor<i64>) -> tensor<i64> {
  %r = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> ()>], iterator_types = ["reduction", "reduction"]}
      ins(%x : tensor<4x6xi64>) outs(%o : tensor<i64>) {
  ^bb0(%a: i64, %s: i64):
    %d = arith.addi %s, %s : i64
    %t = arith.addi %d, %a : i64
    linalg.yield %t : i64
  } -> tensor<i64>
  return %r : tensor<i64>
}"""


def test_a_reduction_whose_order_matters_keeps_it():
    module, x = ircomp.parse(HORNER), np.arange(24).reshape(4, 6)
    for tile in [(3,), (1, 4)]:
        tiled = ircomp.interpret(apply_plans(module, [Plan(only_group(module), tile)]))
        assert tiled["main"](x, np.array(0)) == np.polyval(x.ravel(), 2)
    with pytest.raises(ircomp.Error, match=r"3:\d+: error: .* would reorder"):
        tiling.measure(Plan(only_group(module), (2, 3)))


def test_dynamic_extents_that_disagree_are_still_an_error():
    module = ircomp.parse("""
    func.func @main(%a: tensor<?xf32>, %b: tensor<?xf32>) -> tensor<?xf32> {
      %r = linalg.add ins(%a, %b : tensor<?xf32>, tensor<?xf32>) outs(%a : tensor<?xf32>) -> tensor<?xf32>
      return %r : tensor<?xf32>
    }""")
    main = ircomp.interpret(apply_plans(module, [Plan(only_group(module), (2,))]))["main"]
    assert main(np.ones(0, "f"), np.ones(0, "f")).shape == (0,)
    with pytest.raises(ircomp.Error, match="disagrees"):
        main(np.ones(3, "f"), np.ones(5, "f"))


def test_a_value_that_is_needed_whole_ends_its_own_group():
    text = EXAMPLE.read_text().replace(
        "-> tensor<8x16x14xf32> {", "-> (tensor<8x16x32xf32>, tensor<8x16x14xf32>) {"
    )
    module = ircomp.parse(text.replace("return %1 :", "return %A, %1 : tensor<8x16x32xf32>,"))
    groups = tiling.groups_in(module.functions[0])
    assert [[op.result.name for op in group] for group in groups] == [["A"], ["B", "1"]]


def test_the_search_follows_the_cache_and_the_threads():
    text = EXAMPLE.read_text().replace("16x", "256x").replace("32x", "512x").replace("14x", "224x")
    group = only_group(ircomp.parse(text))

    def best(cache, threads):
        target = replace(parse_target("x86-64-v3"), l2_bytes=cache)
        return search(group, target, threads)[0].figures

    assert best(1 << 30, 1).steps == 1
    assert best(1 << 30, 8).tasks == 8
    assert best(4 << 20, 1).footprint <= 4 << 20
    assert set(by_name(best(4 << 20, 1), "recompute").values()) == {1}


def test_sizes_with_many_terms_still_parse_back():
    sums = "\n".join(f"%s{n} = arith.addi %n{n}, %one : index" for n in range(6))
    module = ircomp.parse(f"""
    func.func @main(%x: tensor<8xf32>, {", ".join(f"%n{n}: index" for n in range(6))}) -> tensor<?x?x?xf32> {{
      %one = arith.constant 1 : index
      {sums}
      %a = arith.muli %s0, %s1 : index
      %b = arith.muli %s2, %s3 : index
      %c = arith.muli %s4, %s5 : index
      %r = tensor.expand_shape %x [[0, 1, 2]] output_shape [%a, %b, %c] : tensor<8xf32> into tensor<?x?x?xf32>
      return %r : tensor<?x?x?xf32>
    }}""")
    tiled = ircomp.parse(str(apply_plans(module, [Plan(only_group(module), (1, 1))])))
    x = np.arange(8, dtype=np.float32)
    result = ircomp.interpret(tiled)["main"](x, 1, 0, 0, 1, 1, 0)
    np.testing.assert_array_equal(result, x.reshape(2, 2, 2))
