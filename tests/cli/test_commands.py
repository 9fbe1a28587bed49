"""compile, run, opt and targets, with good input and bad."""

import os
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from commands import COMMAND, EXAMPLES, command, output, process

import ircomp
from ircomp import pipeline
from ircomp.host import LIBRARY_SUFFIX

TWO_FUNCTIONS = """
func.func @scale(%x: tensor<?xbf16>, %by: bf16, %n: i32) -> (tensor<?xbf16>, i32) {
  %c0 = arith.constant 0 : index
  %size = tensor.dim %x, %c0 : tensor<?xbf16>
  %factors = tensor.splat %by[%size] : tensor<?xbf16>
  %y = arith.mulf %x, %factors : tensor<?xbf16>
  %square = arith.muli %n, %n : i32
  return %y, %square : tensor<?xbf16>, i32
}
func.func @nothing() {
  return
}
"""
SCALE = ["--function", "scale", "--input", "x.npy", "--input", "1.5", "--input", "-7"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "two.ir").write_text(TWO_FUNCTIONS)
    np.save("x.npy", np.array([1, 2, -4], ml_dtypes.bfloat16))
    return tmp_path


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ircomp", "--help"],
        capture_output=True,
        text=True,
    )
    assert "compile" in done.stdout
    assert not re.search(r"numpy|lark|llvmlite|tqdm|prompt_toolkit", done.stderr)


def test_compile_is_silent_in_a_pipe_and_its_library_runs(folder):
    library = f"two{LIBRARY_SUFFIX}"
    assert process("compile", "-", "-o", library, stdin=TWO_FUNCTIONS) == (0, "", "")
    assert "two_call_scale" in (folder / "two.h").read_text()
    assert output("run", library, *SCALE).endswith("result 1: i32\n49\n")
    assert "needs the model or MLIR text" in command("run", library, "--interpret").err
    assert "--precision needs the model" in command("run", library, "--precision", "int8").err
    assert "is compiled code" in command("opt", library).err


@pytest.mark.parametrize("mode", [[], ["--interpret"]])
def test_run_takes_numbers_and_saves_results(mode):
    assert output("run", "two.ir", *SCALE, "--output", "y", "--output", "n.npy", *mode) == ""
    assert np.load("y").view(ml_dtypes.bfloat16).tolist() == [1.5, 3, -6]
    assert np.load("n.npy").dtype == np.int32 and np.load("n.npy").tolist() == 49


def test_run_says_when_inputs_are_random():
    status, out, err = command("run", EXAMPLES / "matmul.ir", "--interpret")
    assert status == 0 and out.startswith("result 0: 32x100xf32") and "random" in err


@pytest.mark.parametrize("mode", [[], ["--interpret"]])
def test_run_says_that_the_inputs_it_refuses_were_random(mode):
    Path(
        "short.ir"
    ).write_text("""func.func @main(%x: tensor<?xf32>) -> (tensor<4xf32>, tensor<6xf32>) {
      %y = tensor.cast %x : tensor<?xf32> to tensor<4xf32>
      %z = tensor.cast %x : tensor<?xf32> to tensor<6xf32>
      return %y, %z : tensor<4xf32>, tensor<6xf32> }""")
    status, _, err = command("run", "short.ir", *mode)
    assert status == 1 and re.match(r"short.ir:2:.* 32 is not 4.*inputs were random", err, re.S)
    np.save("x.npy", np.ones(5, np.float32))
    status, _, err = command("run", "short.ir", "--input", "x.npy", *mode)
    assert status == 1 and "5 is not 4" in err and "random" not in err


def test_profile_has_a_row_for_each_dispatch():
    rows = output("run", EXAMPLES / "matmul.ir", "--profile").splitlines()
    assert re.search(r"matmul.ir:8 +contraction +32x100xf32 .* µs .* G(FLOP|B)/s +\d+%", rows[1])
    assert re.fullmatch(r"linalg.matmul +1 .* µs +100.0%", rows[4])
    assert "limits of one core" in rows[-1]


def test_a_fault_in_the_text_is_located_and_spares_the_output(folder):
    (folder / "bad.ir").write_text(TWO_FUNCTIONS.replace("%n, %n", "%n, %m"))
    (folder / "out.so").write_text("old")
    status, _, err = command("compile", "bad.ir", "-o", "out.so")
    assert status == 1 and re.match(r"bad.ir:7:\d+: error: .*%m.*\n  %square = arith.muli", err)
    assert (folder / "out.so").read_text() == "old"
    assert sorted(os.listdir()) == ["bad.ir", "out.so", "two.ir", "x.npy"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compile missing.ir -o a.so", "cannot read missing.ir"),
        ("compile . -o a.so", "cannot read ."),
        ("compile x.npy -o a.so", "x.npy:1:1"),
        ("compile model.onnx -o a.so", "cannot read model.onnx"),
        ("compile two.ir -o a.so --dim batch=1", "only in ONNX and PyTorch models"),
        ("compile two.ir -o nowhere/a.so", "cannot write nowhere/a.so"),
        ("compile two.ir -o two.ir", "it is the input"),
        ("compile two.ir -o a.so --target z80", "unknown target"),
        ("compile two.ir -o a.so --parameters x.npy", "not a sound .safetensors"),
        ("compile two.ir -o a.so --tuning x.npy", "not a file that `ircomp tune` wrote"),
        ("run two.ir", "choose one of @scale, @nothing"),
        ("run missing.so", "cannot load missing.so"),
        ("run two.ir --function scale --input x.npy", "takes 3 inputs, not 1"),
        ("run two.ir --function scale --input two.ir --input 1 --input 1", "not a sound .npy"),
        ("run two.ir --function scale --input y.npy --input 1 --input 1", "cannot read y.npy"),
        ("run two.ir --function scale --input 1 --input 1 --input 1", "give a .npy file"),
        ("run two.ir --function scale --input x.npy --input 1 --input .5", "2 (%n) of @scale"),
        ("run two.ir --function scale --output y.npy", "has 2 results"),
        ("run two.ir --function scale --interpret --output a --output b/c", "cannot write b/c"),
        ("opt two.ir --passes normalize,shuffle", "unknown pass 'shuffle'"),
        ("explain two.ir --html .", "it is a folder"),
        ("repl missing.ir", "cannot read missing.ir"),
        ("targets z80", "unknown target"),
        ("import missing.onnx -o a.ir", "cannot read missing.onnx"),
    ],
)
def test_faults_exit_with_one_and_write_nothing(arguments, message):
    status, _, err = command(*arguments.split())
    assert status == 1 and "error: " in err and message in err.replace(os.sep, "/")
    assert sorted(os.listdir()) == ["two.ir", "x.npy"]


@pytest.mark.parametrize(
    "arguments",
    ["", "frobnicate", "compile two.ir", "run two.ir --threads 0", "opt two.ir --tile 4",
     "opt two.ir --until normalize --passes normalize", "import a.onnx -o a.ir --dim batch"],
)  # fmt: skip
def test_bad_usage_exits_with_two(arguments):
    status, _, err = command(*arguments.split())
    assert status == 2 and err.startswith("usage:")


def test_an_interrupt_is_quiet(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("ircomp.backend.llvm.machine_code.object_code", interrupt)
    assert command("compile", "two.ir", "-o", "a.o") == (130, "", "")
    assert sorted(os.listdir()) == ["two.ir", "x.npy"]


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "opt", "two.ir"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_opt_continues_from_its_own_output():
    encoded = output("opt", EXAMPLES / "dense.ir", "--until", "fuse-encodings")
    assert "iree_encoding.set_encoding" in encoded and "linalg.pack" not in encoded
    packed = output("opt", "--passes", "materialize-encodings", "--target", "x86-64", stdin=encoded)
    assert "linalg.mmt4d" in packed and "iree_encoding" not in packed
    y = ircomp.interpret(ircomp.parse(packed))["main"](np.float32([[1, 2, 3, 4]]))
    assert y.tolist() == [[1.5, 0, 10]]


def test_opt_lists_and_prints_every_pass():
    names = [entry.name for entry in pipeline.PASSES]
    assert re.findall(r"(?m)^\S+", output("opt", "--list-passes"))[: len(names)] == names
    assert re.findall(r"IR after (\S+)", output("opt", "two.ir", "--print-after-all")) == names


def test_opt_tiles_and_emits_code():
    matmul = EXAMPLES / "matmul.ir"
    assert "scf.for" in output("opt", matmul, "--passes", "tile-and-fuse", "--tile", "4,10")
    assert "@llvm.fmuladd" in output("opt", matmul, "--emit", "llvm")
    assert "fmla" in output("opt", EXAMPLES / "dense.ir", "--emit", "asm", "--target", "armv8-a")


def test_targets():
    overview = output("targets")
    assert overview.startswith("host: ") and re.search(r"armv8.6-a +(yes|no) .*smmla", overview)
    assert re.search(r"u8 x i8 -> i32 +vpdpbusd", output("targets", "x86-64-v4+avx512vnni"))


def test_modules_display_in_notebooks():
    weights = np.arange(100, dtype=np.int8).tobytes().hex()
    module = ircomp.parse(f"""func.func @"<b>"() -> tensor<100xi8> {{
      %w = arith.constant dense<"0x{weights}"> : tensor<100xi8>
      return %w : tensor<100xi8> }}""")
    page = module._repr_html_()
    assert "&lt;b&gt;" in page and "<b>" not in page and "elided" in page and "000102" not in page
