"""Failures are clean: an error that says enough, and nothing left behind."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from commands import COMMAND, EXAMPLES, command, output
from waiting import soon

import ircomp

IDENTITY = "func.func @main(%x: {0}) -> {0} {{ return %x : {0} }}"
ENDLESS = """func.func @main(%a: i32) -> i32 {
  %r = scf.while (%x = %a) : (i32) -> i32 {
    %c = arith.cmpi eq, %x, %a : i32
    scf.condition(%c) %x : i32
  } do {
  ^bb0(%y: i32):
    scf.yield %y : i32
  }
  return %r : i32
}"""


@pytest.mark.parametrize("name", ["rt", "llvm", "ircomp", "math", "variants", "dispatch"])
def test_any_name_will_do_for_a_library(name, tmp_path):
    output("compile", "-", "-o", tmp_path / f"{name}.so", stdin=IDENTITY.format("f32"))
    assert ircomp.load(tmp_path / f"{name}.so")["main"](2.0) == 2


def test_a_damaged_description_is_an_error_or_does_no_harm(tmp_path):
    output("compile", "-", "-o", tmp_path / "m.so", stdin=IDENTITY.format("tensor<?xf32>"))
    whole, refused = (tmp_path / "m.so").read_bytes(), 0
    start = whole.index(b'{"interface_version"')
    for at in range(start, whole.index(b"\0", start), 3):
        (tmp_path / "bad.so").unlink(missing_ok=True)
        (tmp_path / "bad.so").write_bytes(whole[:at] + b"7" + whole[at + 1 :])
        try:
            assert ircomp.load(tmp_path / "bad.so", 1)["main"](np.float32([3])).tolist() == [3]
        except ircomp.Error:
            refused += 1
    assert refused > 100


def test_bad_json_in_a_tuning_file_is_located(tmp_path):
    (tmp_path / "t.json").write_text('{\n  "format": "ircomp-tuning",,\n}')
    outcome = command("explain", EXAMPLES / "matmul.ir", "--tuning", tmp_path / "t.json")
    assert "t.json:2:29: error: this is not JSON" in outcome.err


@pytest.mark.parametrize("engine", [ircomp.compile, ircomp.interpret])
def test_what_is_no_program_is_named(engine):
    with pytest.raises(ircomp.Error, match="not a list"):
        engine([])


@pytest.mark.parametrize("engine", [ircomp.compile, ircomp.interpret])
def test_a_size_error_gives_both_sizes(engine):
    text = """func.func @main(%a: tensor<?xf32>, %b: tensor<?xf32>) -> tensor<?xf32> {
      %j = tensor.concat dim(0) %a, %a : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
      %r = arith.addf %j, %b : tensor<?xf32>
      return %r : tensor<?xf32> }"""
    main = engine(ircomp.parse(text))["main"]
    for length in (7, 9, 7):
        with pytest.raises(ircomp.Error, match=rf":3:.*: ({length} is not 10|10 is not {length})"):
            main(np.zeros(5, "f"), np.zeros(length, "f"))
    with pytest.raises(ircomp.Error, match="number of elements changes: 6 is not 8"):
        ircomp.parse("""func.func @f(%a: tensor<6xf32>) {
          %r = flow.tensor.reshape %a : tensor<6xf32> -> tensor<2x4xf32>
          return }""")


def test_the_header_names_the_features(tmp_path):
    output("compile", EXAMPLES / "matmul.ir", "-o", tmp_path / "m.o", "--target", "x86-64-v3")
    assert "x86-64-v3: avx avx2 bmi bmi2 f16c fma" in (tmp_path / "m.h").read_text()


@pytest.mark.parametrize(
    ("element", "dtype"),
    [("f8E5M2", "float8_e5m2"), ("f8E4M3FN", "float8_e4m3fn"), ("f4E2M1FN", "float4_e2m1fn"),
     ("bf16", "bfloat16"), ("i4", "int4"), ("i2", "int2")],
)  # fmt: skip
def test_narrow_types_come_from_npy_files(element, dtype, tmp_path):
    np.save(tmp_path / "x.npy", np.array([1, -2]).astype(getattr(ml_dtypes, dtype)))
    text = IDENTITY.format(f"tensor<2x{element}>")
    assert "1 -2]" in output("run", "-", "--interpret", "--input", tmp_path / "x.npy", stdin=text)


def test_ctrl_c_stops_a_call(tmp_path):
    output("compile", "-", "-o", tmp_path / "endless.so", stdin=ENDLESS)
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen([*COMMAND, "run", tmp_path / "endless.so"], preexec_fn=restore) as child:
        try:
            maps = Path(f"/proc/{child.pid}/maps")
            assert soon(lambda: "endless.so" in maps.read_text(), seconds=60)
            time.sleep(0.5)
            child.send_signal(signal.SIGINT)
            assert child.wait(30) in (-signal.SIGINT, 128 + signal.SIGINT)
        finally:
            child.kill()


def test_sigterm_leaves_no_files(tmp_path):
    (out := tmp_path / "out").mkdir()
    script = """if True:
        import os, signal, sys, ircomp.cli
        from ircomp.backend.generated import Weights
        Weights.write = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
        sys.exit(ircomp.cli.main(sys.argv[1:]))"""
    arguments = "compile", EXAMPLES / "dense.ir", "-o", out / "m.so"
    done = subprocess.run([sys.executable, "-c", script, *arguments], timeout=120)
    assert done.returncode == 128 + signal.SIGTERM
    assert not list(out.iterdir())
