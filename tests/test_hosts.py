"""What must hold on every system that the compiler runs on. It matters most on Windows."""

import gc
import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from commands import COMMAND, EXAMPLES, command, output
from onnx_models import model_of, node

import ircomp
from ircomp.host import LIBRARY_SUFFIX

X = np.arange(8, dtype=np.float32).reshape(2, 4)
W = np.random.default_rng(0).integers(-9, 9, (4, 20000)).astype(np.float32)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (made := tmp_path / "a b ж 模型").mkdir()
    monkeypatch.setenv("IRCOMP_CACHE", str(made / "кэш"))
    monkeypatch.chdir(made)
    return made


def saved(folder, weights=W):
    """A model whose weights are in a file of their own."""
    model = model_of([node("MatMul", "x w", "y")], {"x": X}, ["y"], {"w": weights})
    (folder / "w.bin").unlink(missing_ok=True)
    onnx.save(model, path := folder / "модель 1.onnx", save_as_external_data=True, location="w.bin")
    return path


def test_every_command_takes_any_path(folder):
    model, library = saved(folder), folder / f"ы b{LIBRARY_SUFFIX}"
    np.save(given := folder / "é.npy", X)
    output("import", model, "-o", text := folder / "ы.ir")
    output("compile", text, "-o", library)
    for source in (model, library):
        output("run", source, "--input", given, "--output", result := folder / "ю.npy")
        assert np.array_equal(np.load(result), X @ W)
    assert "mmt4d" in output("opt", text)
    assert "dispatch" in output("explain", model)
    assert "x86-64-v3" in output("targets")
    output("check", model)
    output("plan", EXAMPLES / "dense.ir")
    output("repl", stdin=f"load {(EXAMPLES / 'dense.ir').as_posix()}\nrun\n")


def test_the_command_prints_utf_8_into_a_pipe(folder):
    plain = {name: x for name, x in os.environ.items() if name != "PYTHONUTF8"}
    done = subprocess.run([*COMMAND, "opt", "ж.ir"], input=b"", capture_output=True, env=plain)
    assert done.returncode == 1 and "ж.ir" in done.stderr.decode()


def test_replacing_a_library_that_is_in_use(folder):
    library = folder / f"m{LIBRARY_SUFFIX}"
    ircomp.build(saved(folder), library)
    program = ircomp.load(library, threads=2)
    copy = pickle.loads(pickle.dumps(program))
    outcome = command("compile", saved(folder, 2 * W), "-o", library)
    assert np.array_equal(program["main"](X), X @ W)
    if sys.platform == "win32":
        assert outcome.status == 1 and "which is in use" in outcome.err
        assert not list(folder.glob(".ircomp-*"))
        del program
        gc.collect()
        output("compile", saved(folder, 2 * W), "-o", library)
    assert np.array_equal(ircomp.load(library)["main"](X), 2 * X @ W)
    assert np.array_equal(copy["main"](X), X @ W)


def test_the_caches_notice_other_weights_of_the_same_size_and_time(folder):
    model, data = saved(folder), folder / "w.bin"
    for weights in (W, W, -W):
        before = data.stat()
        if data.read_bytes() != weights.tobytes():
            data.write_bytes(weights.tobytes())
            os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
        session = ircomp.onnxruntime.InferenceSession(model)
        assert np.array_equal(session.run(None, {"x": X})[0], X @ weights)
        assert np.array_equal(ircomp.compile(model, cache=folder / "é")["main"](X), X @ weights)
    assert len(list((folder / "кэш").glob(f"*{LIBRARY_SUFFIX}"))) == 2
    assert len(list((folder / "é").glob("*.ircomp"))) == 2
