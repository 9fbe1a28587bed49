"""When ircomp check fails, it names the node and the pass, and writes a program that shows it."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from commands import command

from ircomp.backend.emit import expressions
from ircomp.ops.scalar import Scalar

CHAIN = """!t = tensor<?x4xf32>
func.func @main(%a: !t, %b: !t) -> !t {
  %p = arith.mulf %a, %b : !t
  %q = math.tanh %p : !t
  %r = arith.addf %q, %b : !t
  %s = math.exp %r : !t
  %u = arith.addf %s, %a : !t
  return %u : !t
}"""
PASSES = """import ircomp
def keep(m): return m
def swap(m): return ircomp.parse(str(m).replace("addf", "mulf"))
def ruin(m): return ircomp.parse(str(m).replace("math.exp", "math.log"))
def refuse(m):
    check = '%no = arith.constant false  cf.assert %no, "refused"  return '
    return ircomp.parse(str(m).replace("return ", check))
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ircomp.cli.check._SECONDS", 0)
    Path("a.ir").write_text(CHAIN)
    Path("mine.py").write_text(PASSES)


def failing(*arguments):
    """What it prints, once the command that it suggests has failed too."""
    status, out, _ = command("check", *arguments)
    again = shlex.split(out.partition("This shows it: ircomp ")[2])
    assert status == 1 and "DIFFERS" in command(*again).out
    return out


@pytest.mark.parametrize("place", ["normalize", "select-kernels"])
def test_the_guilty_pass_among_others(place):
    Path("failure.ir").write_text("kept")
    out = failing("a.ir", "--after=normalize=mine.py:keep", f"--after={place}=mine.py:swap")
    assert f"differs is swap (after {place})" in out and "a.ir:5:" in out
    small = Path("failure-2.ir").read_text()
    assert small.count("addf") == 1 and "math." not in small and "mulf" not in small
    assert Path("failure.ir").read_text() == "kept"


def test_a_wrong_pass_is_not_in_the_yardstick_of_a_lower_precision():
    out = failing("a.ir", "--after=normalize=mine.py:ruin", "--precision=bf16")
    assert "differs is ruin (after normalize)" in out and "a.ir:6:" in out


def test_a_pass_after_which_the_call_fails():
    status, out, err = command("check", "a.ir", "--after=normalize=mine.py:refuse")
    assert status == 1 and "refused" in err and "differs is refuse (after normalize)" in out
    assert "refused" in command(*shlex.split(out.partition("This shows it: ircomp ")[2])).err


def test_a_pass_that_spoils_only_the_state():
    Path("total.ir").write_text("""!t = tensor<4xf32>
    util.global private mutable @total = dense<1.0> : !t
    func.func @main(%x: !t) -> !t {
      %old = util.global.load @total : !t
      %new = arith.addf %old, %x : !t
      util.global.store %new, @total : !t
      return %old : !t
    }""")
    assert command("check", "total.ir", "--after=normalize=mine.py:keep").status == 0
    out = failing("total.ir", "--after=normalize=mine.py:swap")
    assert "A second call DIFFERS" in out and "differs is swap (after normalize)" in out


def test_a_fault_of_the_generated_code(monkeypatch):
    emit = expressions.emit_scalar

    def wrong(code, kind, *rest):
        return emit(code, Scalar("math.sin") if kind.op == "math.exp" else kind, *rest)

    monkeypatch.setattr(expressions, "emit_scalar", wrong)
    out = failing("a.ir", "--output", "kept")
    assert "the generated code is not" in out and "a.ir:6:" in out
    assert "addf" not in Path("kept/failure.ir").read_text()


def test_a_node_that_is_read_wrongly(monkeypatch):
    onnx = pytest.importorskip("onnx")
    from ircomp.frontends.onnx.readers import READERS

    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        g (float[N, 4] x) => (float[N, 4] y) { a = Relu(x) b = Sin(a) y = Add(b, x) }""")
    onnx.save(model, "m.onnx")
    np.save("x.npy", np.ones((2, 4), np.float32))
    monkeypatch.setitem(READERS, "Sin", READERS["Cos"])
    out = failing("m.onnx", "--input", "x.npy")
    assert "m.onnx: Sin 'b'" in out and "as it is read" in out
    assert [node.op_type for node in onnx.load("failure.onnx").graph.node] == ["Sin"]
