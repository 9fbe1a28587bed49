"""No command replaces what it reads, or a side file that ircomp did not write."""

import gzip
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import COMMAND, EXAMPLES, ROOT, command, output
from onnx_models import model_of, node

X = np.ones((1, 32), np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = {"w": np.eye(32, dtype=np.float32)}
    model = model_of(
        [node("MatMul", "x w", "y"), node("Neg", "y", "z")], {"x": X}, ["y", "z"], weights
    )
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.bin")
    np.save("x.npy", X)
    Path("p.safetensors").write_bytes(b"\x08" + bytes(7) + b"{}      ")
    Path("t.json").write_bytes((ROOT / "tests/stored/3d99c25/tuning.json").read_bytes())
    os.symlink("m.bin", "soft.bin")
    os.link("m.bin", "hard.bin")


def files():
    return {path.name: path.is_file() and path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize(
    "line",
    [
        *(f"compile m.onnx -o {name}" for name in ("m.onnx", "m.bin", "soft.bin", "hard.bin")),
        "compile m.onnx --parameters scope=p.safetensors -o p.safetensors",
        "compile m.onnx --target x86-64-v3 --tuning t.json -o t.json",
        "import m.onnx -o m.bin",
        "run m.onnx --output y.npy --output soft.bin",
        "run m.onnx --input x.npy --output x.npy --output z.npy",
        "run m.onnx --input x=x.npy --output y.npy --output ./x.npy",
        "run m.onnx --output y.npy --output ./y.npy",
        "explain m.onnx --html m.bin",
        "explain m.onnx --parameters p.safetensors --html p.safetensors",
        "tune m.onnx -o m.bin",
        "tune m.onnx --input x.npy -o x.npy",
    ],
)
def test_inputs_are_kept(line):
    before = files()
    status, _, err = command(*line.split())
    assert (status, files()) == (1, before) and "cannot write" in err


def test_other_files_that_are_named_as_outputs_are_replaced():
    Path("y.npy").write_text("old")
    output("run", "m.onnx", "--parameters", "p.safetensors", "--input", "x.npy", "--output", "y.npy", "--output", os.devnull)  # fmt: skip
    assert np.array_equal(np.load("y.npy"), X)


def test_standard_input_is_kept():
    text = (EXAMPLES / "dense.ir").read_text()
    Path("dense.ir").write_text(text)
    with open("dense.ir") as given:
        done = subprocess.run(
            [*COMMAND, "compile", "-", "-o", "dense.ir"], stdin=given, capture_output=True
        )
    assert (done.returncode, Path("dense.ir").read_text()) == (1, text)


def test_the_repl_keeps_what_it_has_read():
    Path("mine.py").write_text("def same(module): return module")
    before = files()
    reading = "load m.onnx\nstep mine.py:same\nrun x.npy\n"
    writing = "save m.onnx\nloops m.bin\nsave mine.py\nsave x.npy\n"
    _, out, err = command("repl", stdin=reading + writing)
    assert (out + err).count("cannot write") == 4 and files() == before


@pytest.mark.parametrize("name", ["m.so", "m.o", "m"])
@pytest.mark.parametrize("make", [lambda h: h.write_text("struct mine;\n"), lambda h: h.symlink_to("x.npy"), lambda h: h.symlink_to("gone")])  # fmt: skip
def test_a_foreign_header_is_kept(name, make):
    make(Path("m.h"))
    before = files()
    status, _, err = command("compile", "m.onnx", "-o", name)
    assert (status, files()) == (1, before) and "ircomp did not write" in err


@pytest.mark.parametrize("old", sorted(ROOT.glob("tests/stored/*/library.h.gz")), ids=lambda path: path.parent.name)  # fmt: skip
def test_a_header_of_a_release_is_replaced(old):
    Path("m.h").write_bytes(gzip.decompress(old.read_bytes()))
    for _ in range(2):
        output("compile", "m.onnx", "-o", "m.o")
    assert "m_call_main" in Path("m.h").read_text()
