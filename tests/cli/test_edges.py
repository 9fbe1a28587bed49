"""The commands on a model that takes and gives strings and maps."""

import numpy as np
import onnx
import pytest
from commands import output

MODEL = """<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 3]>
g (string[n] colour) => (string[n] label, seq(map(string, float)) scores, string[n] same) {
  x = ai.onnx.ml.OneHotEncoder<cats_strings=["red", "blue"]>(colour)
  label, y = ai.onnx.ml.LinearClassifier<coefficients=[1.0, 0.0, 0.0, 1.0], intercepts=[0.0, 0.5],
    classlabels_strings=["warm", "cold"]>(x)
  scores = ai.onnx.ml.ZipMap<classlabels_strings=["warm", "cold"]>(y)
  same = Identity(colour)
}"""


@pytest.fixture
def files(tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", np.array(["red", "grey"]))
    return tmp_path / "m.onnx", tmp_path / "x.npy"


def test_run_reads_and_prints_strings(files):
    text = output("run", files[0], "--interpret", "--input", f"colour={files[1]}")
    assert "label: 2xstring\n['warm' 'cold']" in text
    assert "['red' 'grey']" in text


def test_check_compares_them_with_the_runtime(files):
    pytest.importorskip("onnxruntime")
    assert output("check", files[0], "--input", files[1]).count("agrees") == 3
