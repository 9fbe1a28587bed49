"""``ircomp import``, by ircomp's own front end and by IREE's."""

import runpy
import sys

import numpy as np
import onnx
import pytest
from commands import EXAMPLES, command
from onnx_models import model_of, node

import ircomp

#: Digits that f32 would lose.
FINE = np.array([1 + 2.0**-40, 1e-300])
STABLEHLO = """
func.func @main(%x: tensor<2xf64>) -> tensor<2xf64> {
  %y = stablehlo.add %x, %x : tensor<2xf64>
  return %y : tensor<2xf64>
}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def without_iree(monkeypatch):
    monkeypatch.setitem(sys.modules, "iree", None)


@pytest.fixture
def with_iree():
    pytest.importorskip("iree", reason="it needs the extra `iree`")


def save_reduction():
    """Its axes come with the call, so only the rank of its result is known."""
    inputs = {"x": np.float32([[1, 2, 3], [4, 5, 6]]), "axes": np.array([1])}
    model = model_of([node("ReduceSum", "x axes", "y", keepdims=0)], inputs, [], opset=17)
    model.graph.output.append(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [2]))
    onnx.save(model, "reduction.onnx")


def test_dims_are_fixed_or_listed(without_iree, folder):
    runpy.run_path(str(EXAMPLES / "make_onnx.py"))
    assert command("import", "model.onnx", "-o", "a.ir", "--dim", "batch=1") == (0, "", "")
    assert "tensor<1x4xf32>" in (folder / "a.ir").read_text()
    assert (
        "stay dynamic, unless --dim fixes them: batch"
        in command("import", "model.onnx", "-o", "a.ir").err
    )
    assert ircomp.interpret("a.ir")["main"](x=np.float32([[1, 2, 3, 4]])).tolist() == [[1.5, 0, 10]]
    assert "it has 'batch'" in command("import", "model.onnx", "-o", "b.ir", "--dim", "n=1").err
    assert "not an ONNX model" in command("import", "a.ir", "-o", "b.ir").err
    assert not (folder / "b.ir").exists()


def test_a_model_keeps_f64():
    onnx.save(model_of([node("Add", "x c", "y")], {"x": FINE}, ["y"], {"c": FINE}), "add.onnx")
    assert command("import", "add.onnx", "-o", "add.ir").status == 0
    assert ircomp.compile("add.ir")["main"](FINE).tolist() == (2 * FINE).tolist()


def test_without_iree_other_dialects_are_refused(without_iree, folder):
    (folder / "add.mlir").write_text(STABLEHLO)
    assert "pip install 'ircomp[iree]'" in command("import", "add.mlir", "-o", "a.ir").err


def test_stablehlo_keeps_f64(with_iree, folder):
    (folder / "add.mlir").write_text(STABLEHLO)
    assert command("import", "add.mlir", "-o", "add.ir") == (0, "", "")
    assert ircomp.compile("add.ir")["main"](FINE).tolist() == (2 * FINE).tolist()
    (folder / "bad.mlir").write_text("nonsense")
    assert "IREE cannot lower" in command("import", "bad.mlir", "-o", "bad.ir").err
    assert not (folder / "bad.ir").exists()


def test_a_refused_model_is_not_handed_to_iree(folder):
    save_reduction()
    status, _, err = command("import", "reduction.onnx", "-o", "a.ir")
    assert status == 1 and "ReduceSum 'y': error: the axes must be known" in err
    assert not (folder / "a.ir").exists()
