"""`ircomp.compile(cache=)`: what makes an entry the same, and what can go wrong with the folder."""

import os
import subprocess
import sys

import numpy as np
import pytest

import ircomp
from ircomp import cache, pipeline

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
