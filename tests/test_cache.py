"""`ircomp.compile(cache=)`: what makes an entry the same, and what can go wrong with the folder."""

import gc
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx_models import model_of, node

import ircomp
from ircomp import pipeline
from ircomp.cache import modules as cache
from ircomp.ir.file_data import File

TEXT = """
func.func @main(%x: tensor<100xf32>) -> tensor<100xf32> {{
  %w = arith.constant dense<{}> : tensor<100xf32>
  %y = arith.addf %x, %w : tensor<100xf32>
  return %y : tensor<100xf32>
}}"""
X = np.ones(100, np.float32)


def check(folder, last=0.0, **options):
    weights = [*map(float, range(99)), last]
    program = ircomp.compile(ircomp.parse(TEXT.format(weights)), cache=folder, **options)
    np.testing.assert_array_equal(program["main"](X), X + weights)


@pytest.fixture
def compilations(monkeypatch):
    calls, generate = [], pipeline.generate
    monkeypatch.setattr(pipeline, "generate", lambda *a, **k: calls.append(1) or generate(*a, **k))
    return calls


def test_only_other_contents_or_targets_are_compiled_again(tmp_path, compilations, monkeypatch):
    check(tmp_path)
    check(tmp_path, threads=2)
    assert len(compilations) == 1
    check(tmp_path, last=5.0)
    check(tmp_path, target=["host", "host"])
    monkeypatch.setattr(cache, "_compiler_version", lambda: "another")
    check(tmp_path)
    assert len(compilations) == 4


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:999] + bytes([b[999] ^ 1]) + b[1000:]]
)
def test_a_damaged_entry_is_replaced(tmp_path, compilations, damage):
    check(tmp_path)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    check(tmp_path)
    check(tmp_path)
    assert len(compilations) == 2


def test_the_entry_that_was_used_longest_ago_goes_first(tmp_path, compilations, monkeypatch):
    check(tmp_path, 1.0)
    check(tmp_path, 2.0)
    size = max(path.stat().st_size for path in tmp_path.iterdir())
    (tmp_path / "notes.txt").write_bytes(bytes(size))
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    monkeypatch.setattr(cache, "MAX_BYTES", size * 5 // 2)
    for last in (1.0, 3.0, 1.0):
        check(tmp_path, last)
    assert len(compilations) == 3
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".ircomp", ".ircomp", ".txt"]


def test_a_folder_that_cannot_be_written_gives_a_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="cannot write to the cache"):
        check(tmp_path / "file" / "cache")


def test_processes_share_one_entry(tmp_path, compilations):
    text = TEXT.format([*map(float, range(99)), 0.0])
    code = f"import ircomp; ircomp.compile(ircomp.parse({text!r}), cache={str(tmp_path)!r})"
    children = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(2)]
    assert [child.wait() for child in children] == [0, 0]
    check(tmp_path)
    assert not compilations
    assert len(list(tmp_path.iterdir())) == 1


ROW = np.ones((1, 128), np.float32)


def linear(weight, rows=1):
    nodes, dims = [node("MatMul", "x w", "y")], {"x": [rows, 128]}
    return model_of(nodes, {"x": ROW}, ["y"], {"w": np.float32(weight)}, dims=dims)


def weights(seed=0):
    return np.random.default_rng(seed).integers(0, 9, (128, 256))


def check_linear(source, folder, weight, rows=1):
    program = ircomp.compile(source, cache=folder)
    np.testing.assert_array_equal(program["main"](ROW.repeat(rows, 0))[0], weight.sum(0))
    return program


def test_a_hit_reads_no_weights_and_a_changed_file_is_no_hit(tmp_path, compilations):
    path, folder = tmp_path / "m.onnx", tmp_path / "cache"
    onnx.save(linear(weights()), path, save_as_external_data=True, location="data")
    check_linear(path, folder, weights())
    gc.collect()  # Only the folder has the weights now.
    with mock.patch.object(File, "read", autospec=True, side_effect=File.read) as read:
        program = check_linear(path, folder, weights())
    assert len(compilations) == 1 and sum(call.args[2] for call in read.call_args_list) < 1000
    (stored,) = folder.glob("*.weights")
    assert sys.platform != "linux" or str(stored) in Path("/proc/self/maps").read_text()
    pickled = pickle.dumps(program)

    np.float32(weights(1)).tofile(tmp_path / "data")
    check_linear(path, folder, weights(1))
    shutil.rmtree(folder)
    for each in (program, pickle.loads(pickled)):
        np.testing.assert_array_equal(each["main"](ROW)[0], weights().sum(0))


def test_entries_share_their_weights(tmp_path):
    programs = [check_linear(linear(weights(), n), tmp_path, weights(), n) for n in (60, 120)]
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".ircomp", ".ircomp", ".weights"]
    del programs[0]
    gc.collect()
    np.testing.assert_array_equal(programs[0]["main"](ROW.repeat(120, 0))[0], weights().sum(0))


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: bytes(len(b))])
def test_damaged_weights_are_replaced(tmp_path, compilations, damage):
    check_linear(linear(weights()), tmp_path, weights())
    gc.collect()
    (stored,) = tmp_path.glob("*.weights")
    stored.write_bytes(damage(stored.read_bytes()))
    for _ in range(2):
        check_linear(linear(weights()), tmp_path, weights())
        gc.collect()
    assert len(compilations) == 2
