"""``ircomp plan``, the listings of docs/planning.md, and the compiler's use of the planner."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from commands import ROOT

import ircomp
from ircomp import pipeline
from ircomp.cli import main
from ircomp.plan.fusion import plan_groups
from ircomp.targets import parse_target

EXAMPLE = str(ROOT / "examples" / "unary_producers.ir")
LISTINGS = [
    listing
    for block in re.findall(r"```console\n(.*?)```", (ROOT / "docs/planning.md").read_text(), re.S)
    for listing in re.findall(r"^\$ ircomp (.*)\n((?:(?!\$ ).*\n)*)", block, re.M)
]


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("ircomp.host.usable_cpus", lambda: 8)

    def run(*words, status=0):
        assert main(words) == status
        return capsys.readouterr()[status]

    return run


@pytest.mark.parametrize(("line", "shown"), LISTINGS, ids=[line for line, _ in LISTINGS])
def test_listings_are_true(command, line, shown):
    """``...`` stands for text that is left out."""
    pattern = ".*".join(map(re.escape, shown.split("...")))
    assert re.fullmatch(pattern, command(*line.split()), re.S)


@pytest.mark.parametrize(
    ("tile", "recompute"),
    [
        ("1,4,7", '{"%A": 2, "%B": 4}'),
        ("1", '{"%A": 1, "%B": 1}'),
        ("3,5,4,7", '{"%A": 4, "%B": 4}'),
        ("0,0,100", '{"%A": 1, "%B": 1}'),
    ],
)
def test_recomputation_under_source_names(command, tile, recompute):
    (entry,) = json.loads(command("plan", EXAMPLE, "--tile", tile, "--json"))
    assert entry["tile"] == [int(size) for size in tile.split(",")]
    assert json.dumps(entry["recompute"]) == recompute


def test_too_many_sizes_are_a_located_error(command):
    message = command("plan", EXAMPLE, "--tile", "1,1,1,1,1", status=1)
    assert re.search(r"\.ir:7:\d+: error: linalg.batch_matmul has 4 loops", message)


def test_the_marked_candidate_has_the_blocks_that_explain_reports(command):
    model, target = "examples/split_heads.ir", ("--target", "x86-64-v3")
    (entry,) = json.loads(command("plan", model, "--json", *target))
    (marked,) = [c for c in entry["candidates"] if "compiled_blocks" in c]
    (function,) = json.loads(command("explain", model, "--json", *target))["functions"]
    (matrix,) = [m for dispatch in function["dispatches"] for m in dispatch["matrices"]]
    assert marked["compiled_blocks"]["depth"] == matrix["block"][2]
    heads, rows, width = (size or whole for size, whole in zip(marked["tile"], (12, 128, 32)))
    assert rows == min(matrix["block"][0], 128)
    assert 0 <= heads * width - marked["compiled_blocks"]["columns"] < 32


def test_the_chosen_tiling_computes_nothing_twice(command):
    """The batch is independent, so a tiling of it alone needs no recomputation and fits the cache."""
    (entry,) = json.loads(command("plan", EXAMPLE, "--json", "--target", "x86-64-v3"))
    assert entry["tile"] == [1, 0, 0, 0] and entry["recompute"] == {"%A": 1, "%B": 1}
    assert entry["footprint_bytes"] == 4 * (2 * 16 * 32 + 2 * 32 * 14 + 2 * 16 * 14)


@pytest.mark.parametrize("tile", [[], ["--tile", "3,5,4,7"]])
def test_the_pass_keeps_the_result(command, tile):
    text = command("opt", EXAMPLE, "--passes", "tile-and-fuse", *tile)
    assert "scf.for" in text
    rng = np.random.default_rng(0)
    a, b, c = (rng.random(shape, np.float32) for shape in [(8, 16, 32), (8, 32, 14), (8, 16, 14)])
    result = ircomp.interpret(ircomp.parse(text))["main"](a, b, c)
    np.testing.assert_allclose(result, np.exp(a) @ np.exp(b) + c, rtol=1e-5)


def groups_of(text):
    module = pipeline.find_pass("normalize").run(ircomp.parse(text), parse_target("x86-64"))
    return plan_groups(module.functions[0].body, set())


def test_a_factor_is_fused_only_where_the_blocks_do_not_repeat_it():
    tall = Path(EXAMPLE).read_text().replace("16x", "2040x")
    (product,) = [group for group in groups_of(tall) if group.contraction]
    assert [op.result.name for op in product.ops] == ["A", "1"]
    (note,) = product.notes
    assert note.startswith("%B") and "computed 2 times" in note


@pytest.mark.parametrize(("producer", "count"), [("negf", 1), ("exp", 2)])
def test_only_a_cheap_producer_is_repeated_by_overlapping_windows(producer, count):
    groups = groups_of(f"""
    func.func @main(%x: tensor<66xf32>, %w: tensor<3xf32>, %o: tensor<64xf32>) -> tensor<64xf32> {{
      %p = linalg.{producer} ins(%x : tensor<66xf32>) outs(%x : tensor<66xf32>) -> tensor<66xf32>
      %r = linalg.generic {{indexing_maps = [affine_map<(i, k) -> (i + k)>, affine_map<(i, k) -> (k)>, affine_map<(i, k) -> (i)>], iterator_types = ["parallel", "reduction"]}}
          ins(%p, %w : tensor<66xf32>, tensor<3xf32>) outs(%o : tensor<64xf32>) {{
      ^bb0(%a: f32, %unused: f32, %most: f32):
        %m = arith.maximumf %a, %most : f32
        linalg.yield %m : f32
      }} -> tensor<64xf32>
      return %r : tensor<64xf32>
    }}""")
    assert len(groups) == count
    reasons = [note.partition(": ")[2] for note in groups[-1].notes]
    assert reasons == ["each element would be computed 2.9 times"] * (count - 1)
