"""Tuning files: what `ircomp tune` writes, and what `compile --tuning` makes of them."""

import json

import numpy as np
import pytest
from commands import EXAMPLES, command, output
from sketch import matrices_of

import ircomp
from ircomp.pipeline import generate
from ircomp.targets import Choice, Options, parse_target
from ircomp.targets.tuning import tuning_text, with_tuning

PRODUCT = """
func.func @main(%a: tensor<20x60xf32>, %b: tensor<60x50xf32>, %c: tensor<20x50xf32>) -> tensor<20x50xf32> {
  %r = linalg.matmul ins(%a, %b : tensor<20x60xf32>, tensor<60x50xf32>) outs(%c : tensor<20x50xf32>) -> tensor<20x50xf32>
  return %r : tensor<20x50xf32>
}
"""
# Every later release has to read this.
VERSION_1 = """
{"format": "ircomp-tuning", "version": 1, "arch": "x86_64", "vector_bytes": 32,
 "contractions": {"50x64": {"vectors": 3, "rows": 8, "columns": 24, "depth": 16}}}
"""


def matrix_for(target):
    _, (compiled,) = generate(ircomp.parse(PRODUCT), Options(target))
    (matrix,) = matrices_of(compiled)
    return matrix


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_file_sets_the_tiles(tmp_path, encoding):
    (path := tmp_path / "tuning.json").write_text(VERSION_1, encoding=encoding, newline="\r\n")
    problem, blocks = matrix_for(with_tuning(parse_target("x86-64-v3"), path))
    assert (problem.vectors, blocks.columns, blocks.depth) == (3, 24, 16)


def test_a_file_for_other_vectors_changes_nothing(tmp_path):
    (path := tmp_path / "tuning.json").write_text(VERSION_1)
    assert with_tuning(parse_target("armv8-a"), path) == parse_target("armv8-a")


@pytest.mark.parametrize(
    "choice", [Choice(1, 1, 1, 1), Choice(3, 7, 20, 9), Choice(8, 65536, 65536, 65536)]
)
def test_any_choice_gives_the_right_product(tmp_path, choice):
    model, tuning, library = (tmp_path / name for name in ("m.ir", "t.json", "m.so"))
    model.write_text(PRODUCT)
    tuning.write_text(tuning_text(parse_target("host"), {"50x64": choice}))
    output("compile", model, "--tuning", tuning, "-o", library)
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-9, 9, s).astype(np.float32) for s in ((20, 60), (60, 50), (20, 50)))
    np.testing.assert_array_equal(ircomp.load(library)["main"](a, b, c), a @ b + c)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[1, 2", "this is not JSON"),
        ('{"format": "other"}', "not a file that `ircomp tune` wrote"),
        (VERSION_1.replace('"version": 1', '"version": 3'), "format version 3"),
        (VERSION_1.replace('"rows": 8', '"rows": -8'), "cannot have rows = -8"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (path := tmp_path / "tuning.json").write_text(text)
    outcome = command("compile", EXAMPLES / "dense.ir", "--tuning", path, "-o", tmp_path / "m.so")
    assert outcome.status == 1 and message in outcome.err
    assert not (tmp_path / "m.so").exists()


@pytest.mark.slow
def test_tune_writes_a_file_that_compile_takes(tmp_path):
    (model := tmp_path / "m.ir").write_text(PRODUCT)
    assert "N×K = 50×64" in output("tune", model, "-o", tmp_path / "t.json", "--threads", 1)
    written = json.loads((tmp_path / "t.json").read_text())
    assert written["version"] == 1 and set(written["contractions"]) <= {"50x64"}
    output("compile", model, "--tuning", tmp_path / "t.json", "-o", tmp_path / "m.so")
