"""Random inputs get sizes that the function takes."""

import pytest
from commands import command, output

#: The rows are from 40 to 50, the columns at most 7, and %y is twice as long as a row.
BOUNDED = """
func.func @main(%x: tensor<?x?xf32>, %y: tensor<?xf32>, %z: tensor<?xf32>) -> (tensor<?x?xf32>, tensor<?xf32>, tensor<?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c7 = arith.constant 7 : index
  %c40 = arith.constant 40 : index
  %c50 = arith.constant 50 : index
  %rows = tensor.dim %x, %c0 : tensor<?x?xf32>
  %columns = tensor.dim %x, %c1 : tensor<?x?xf32>
  %length = tensor.dim %y, %c0 : tensor<?xf32>
  %twice = arith.addi %columns, %columns : index
  %a = arith.cmpi eq, %length, %twice : index
  cf.assert %a, "y does not fit: {} is not {}"
  %b = arith.cmpi sle, %c40, %rows : index
  cf.assert %b, "too few rows: {} is more than {}"
  %c = arith.cmpi sle, %rows, %c50 : index
  cf.assert %c, "too many rows: {} is more than {}"
  %d = arith.cmpi sle, %columns, %c7 : index
  cf.assert %d, "too many columns: {} is more than {}"
  return %x, %y, %z : tensor<?x?xf32>, tensor<?xf32>, tensor<?xf32>
}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.ir").write_text(BOUNDED)
    return tmp_path


@pytest.mark.parametrize(
    "line", ["run m.ir", "run m.ir --interpret", "run m.so", "check m.ir", "repl m.ir"]
)
def test_bounds_and_relations_are_met(line):
    if "m.so" in line:
        output("compile", "m.ir", "-o", "m.so")
    out = output(*line.split(), stdin="run\n")
    assert all(f" {shape}xf32" in out for shape in ("40x7", "14", "32")), out


def test_bounds_that_nothing_meets_give_the_first_refusal(folder):
    (folder / "m.ir").write_text(BOUNDED.replace("constant 50", "constant 39"))
    status, _, err = command("run", "m.ir")
    assert status == 1 and "y does not fit: 32 is not 64 (the inputs were random" in err


def test_the_bounds_of_an_exported_program():
    torch = pytest.importorskip("torch")
    dims = {0: torch.export.Dim("batch", max=8), 1: torch.export.Dim("length", min=100)}
    exported = torch.export.export(torch.nn.ReLU(), (torch.ones(4, 128),), dynamic_shapes=[dims])
    torch.export.save(exported, "m.pt2")
    assert "8x100xf32" in output("run", "m.pt2")
    assert "2x100xf32" in output("check", "m.pt2", "--dim", "input:0=2")
