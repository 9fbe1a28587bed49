"""explain as JSON, as a table and as a page."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from commands import EXAMPLES, output

from ircomp.plan.layouts import Level
from ircomp.report.layouts import Tiling

KINDS = """
func.func @relayout(%x: tensor<8x9xf32>) -> tensor<9x8xf32> {
  %e = tensor.empty() : tensor<9x8xf32>
  %y = linalg.transpose ins(%x : tensor<8x9xf32>) outs(%e : tensor<9x8xf32>) permutation = [1, 0]
  return %y : tensor<9x8xf32>
}
func.func @elementwise(%x: tensor<100xf32>) -> tensor<100xf32> {
  %y = math.exp %x : tensor<100xf32>
  return %y : tensor<100xf32>
}
func.func @reduction(%x: tensor<8x9xf32>, %start: tensor<8xf32>) -> tensor<8xf32> {
  %y = linalg.reduce { arith.addf } ins(%x : tensor<8x9xf32>) outs(%start : tensor<8xf32>) dimensions = [1]
  return %y : tensor<8xf32>
}
func.func @contraction(%x: tensor<99xf32>, %z: tensor<99xf32>, %start: tensor<f32>) -> tensor<f32> {
  %y = linalg.dot ins(%x, %z : tensor<99xf32>, tensor<99xf32>) outs(%start : tensor<f32>) -> tensor<f32>
  return %y : tensor<f32>
}
"""
# The barrier keeps %y in memory. How many elements it has depends on an argument's value.
SIZED_BY_DATA = """
func.func @main(%x: tensor<?xf32>, %count: tensor<i64>) -> tensor<?xf32> {
  %wide = tensor.extract %count[] : tensor<i64>
  %n = arith.index_cast %wide : i64 to index
  %part = tensor.extract_slice %x[0] [%n] [1] : tensor<?xf32> to tensor<?xf32>
  %y = math.exp %part : tensor<?xf32>
  %kept = util.optimization_barrier %y : tensor<?xf32>
  %z = math.absf %kept : tensor<?xf32>
  return %z : tensor<?xf32>
}
"""


def explained(*arguments, stdin=""):
    return json.loads(output("explain", "--json", *arguments, stdin=stdin))["functions"]


def test_kinds():
    functions = explained("-", stdin=KINDS)
    assert len(functions) == 4
    for function in functions:
        assert [dispatch["kind"] for dispatch in function["dispatches"]] == [function["name"]]
    assert "uses each element once" in functions[3]["dispatches"][0]["not_tiled"][0]
    assert functions[1]["dispatches"][0]["bytes"] == 2 * 100 * 4


def test_inputs_supply_dynamic_sizes(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((1000, 4), np.float32))
    (unknown,) = explained(EXAMPLES / "dense.ir")
    (known,) = explained(EXAMPLES / "dense.ir", "--input", tmp_path / "x.npy")
    assert unknown["dispatches"][-1]["operations"] is None
    assert known["dispatches"][-1]["operations"] == 1000 * 3 * (2 * 4 + 2)
    assert known["constant_bytes"] >= (4 * 3 + 3) * 4


def test_a_workspace_that_depends_on_data(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(1000, np.float32))
    assert explained("-", stdin=SIZED_BY_DATA)[0]["workspace_bytes"] is None
    (function,) = explained("-", "--input", tmp_path / "x.npy", "--input", 300, stdin=SIZED_BY_DATA)
    assert (
        function["workspace_bytes"] >= 300 * 4 and function["dispatches"][0]["bytes"] == 2 * 300 * 4
    )


def test_the_table_gives_layouts_instructions_and_reasons():
    text = output("explain", EXAMPLES / "mlp.ir", "--target", "x86-64-v3")
    assert re.search(r"contraction +line 10 +64x500xf32 +12.9 MFLOP", text)
    assert re.search(r"rhs +200x500xf32 as \S+, tiles of 1x\d+, [\d.]+% padding", text)
    assert re.search(r"kernel +vfmadd", text) and re.search(r"not fused +%hidden \(line 12\)", text)


def test_drawings_number_the_tiles_as_memory_holds_them():
    places = np.arange(3 * 2).reshape(2, 3).T  # Three rows of two tiles, a column at a time.
    drawing = Tiling((5, 7), "f32", (Level((1, 0), ((0, 2), (1, 4))),)).drawing()
    assert re.findall(r"[┌┬├┼] (\d+) ", drawing) == list(map(str, places.flat))
    cells = "".join(re.findall(r"(?<=│)[#.]+(?=│)", drawing))
    assert (cells.count("#"), cells.count(".")) == (5 * 7, 6 * 8 - 5 * 7)


def rendered(url, profile):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        pytest.skip("there is no Chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync dump-dom"
    flags = [f"--{flag}" for flag in flags.split()] + ["--no-sandbox"] * (os.geteuid() == 0)
    done = subprocess.run(
        [browser, *flags, f"--user-data-dir={profile}", url],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout[done.stdout.index("<header>") : done.stdout.index("</main>")]


def test_the_page_in_a_browser(tmp_path):
    name = "</script><img src=x>"
    source = (EXAMPLES / "mlp.ir").read_text().replace("@main", f'@"{name}"')
    page = tmp_path / "page.html"
    assert output("explain", "-", "--html", page, stdin=source) == ""
    assert not re.search(r"<(link|img|script src)", page.read_text())

    graph = rendered(page.as_uri(), tmp_path / "profile")
    dispatches = explained("-", stdin=source)[0]["dispatches"]
    assert graph.count("<circle") == len(dispatches)
    assert graph.count("<path") == sum(len(dispatch["producers"]) for dispatch in dispatches)
    assert "<rect" in graph and "flow.dispatch.region" in graph
    assert html.escape(name) in graph and "<img" not in graph

    passes = rendered(f"{page.as_uri()}#pass/set-encoding", tmp_path / "profile")
    assert re.search(r'class="added">\+ ((?!</div>).)*iree_encoding.set_encoding', passes)
    assert re.search(r'class="removed">- ((?!</div>).)*linalg.matmul', passes)
