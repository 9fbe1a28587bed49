"""Model files and their external data, sound and damaged."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from commands import command
from onnx_models import model_of, node

import ircomp
from ircomp.frontends.onnx.files import external_files

X = np.arange(4, dtype=np.float32)
WEIGHTS = np.float32([10, 20, 30, 40])
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 16\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    monkeypatch.chdir(tmp_path / "model")


def adding(weights=WEIGHTS):
    nodes = [node("CastLike", "w x", "wide"), node("Add", "x wide", "y")]
    return model_of(nodes, {"x": X}, ["y"], {"w": weights})


def save_external(model, **fields):
    """Writes the model alone, and gives the bytes that it refers to."""
    (tensor,) = model.graph.initializer
    data = tensor.raw_data
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in fields.items():
        tensor.external_data.add(key=key, value=str(value))
    Path("m.onnx").write_bytes(model.SerializeToString())
    return data


def complaint():
    before = sorted(os.listdir())
    status, _, err = command("compile", "m.onnx", "-o", "m.so")
    assert status == 1 and "m.onnx" in err and sorted(os.listdir()) == before
    return err


def result(path="m.onnx"):
    return ircomp.interpret(path)["main"](X).tolist()


def test_a_model_is_known_by_its_contents():
    Path("blob").write_bytes(adding().SerializeToString())
    assert result("blob") == [10, 21, 32, 43]


def test_every_truncation_is_named():
    whole = adding().SerializeToString()
    for length in range(1, len(whole)):
        Path("m.onnx").write_bytes(whole[:length])
        with pytest.raises(ircomp.Error, match="truncated"):
            ircomp.read("m.onnx")


def test_a_changed_byte_is_read_or_refused():
    whole, refused = adding().SerializeToString(), 0
    for place, change in enumerate(np.random.default_rng(0).integers(1, 256, len(whole))):
        damaged = bytearray(whole)
        damaged[place] ^= change
        Path("m.onnx").write_bytes(damaged)
        try:
            ircomp.parse(str(ircomp.read("m.onnx")))
        except ircomp.Error as error:
            assert "m.onnx" in str(error)
            refused += 1
    assert refused > len(whole) / 2


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (POINTER, "git lfs pull"),
        (b"<html>Not found</html>", "not an ONNX model"),
    ],
)
def test_files_that_hold_no_model(contents, message):
    Path("m.onnx").write_bytes(contents)
    assert message in complaint()


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.int4])
def test_external_data_below_the_folder_at_an_offset(dtype):
    data = save_external(adding(np.array([1, -2, 3, -4], dtype)), location="data/w", offset=3)
    os.mkdir("data")
    Path("data/w").write_bytes(b"abc" + data + b"xyz")
    assert result() == [1, -1, 5, -1]


def test_links_as_a_hub_cache_has_them():
    os.mkdir("../blobs")
    Path("../blobs/1").write_bytes(save_external(adding(), location="w"))
    os.rename("m.onnx", "../blobs/2")
    os.symlink("../blobs/1", "w")
    os.symlink("../blobs/2", "m.onnx")
    assert result() == [10, 21, 32, 43]


@pytest.mark.parametrize(
    ("location", "link", "target"),
    [
        ("w", "w", "../private/w"),
        ("w", "w", "hop"),
        ("data/w", "data", "../private"),
        ("up/private/w", "up", ".."),
        ("w", "w", "../model-2/w"),
    ],
)
def test_links_out_of_the_folder_are_refused(location, link, target, tmp_path):
    data = save_external(adding(), location=location)
    for other in ("private", "model-2"):
        (tmp_path / other).mkdir()
        (tmp_path / other / "w").write_bytes(data)
    os.symlink(tmp_path / "private" / "w", "hop")
    os.symlink(target, link)
    assert f"must be in the model's folder or below, but {location} is a link to" in complaint()


def test_links_within_the_folder_and_to_the_folder():
    os.mkdir("data")
    Path("data/real").write_bytes(save_external(adding(), location="w"))
    os.symlink("data/real", "w")
    os.symlink("model", "../alias")
    assert result() == result("../alias/m.onnx") == [10, 21, 32, 43]


def test_a_loop_of_links_is_missing_data():
    save_external(adding(), location="w")
    os.symlink("w", "w")
    assert "its external data is missing" in complaint()


def test_external_files_are_listed_at_any_depth():
    value = onnx.numpy_helper.from_array(WEIGHTS, "inner")
    outputs = [onnx.ValueInfoProto(name="k")]
    branch = onnx.helper.make_graph([node("Constant", "", "k", value=value)], "b", [], outputs)
    nodes = [node("If", "c", "y", then_branch=branch, else_branch=branch)]
    model = model_of(nodes, {"c": np.array(True)}, ["y"], {"w": WEIGHTS})
    apart = {"all_tensors_to_one_file": False, "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, "m.onnx", save_as_external_data=True, **apart)
    assert external_files("../model/m.onnx") == [Path("../model/inner"), Path("../model/w")]


def test_external_data_beyond_two_gigabytes():
    data = save_external(adding(), location="w", offset=2**31 + 8)
    with open("w", "wb") as sparse:
        sparse.seek(2**31 + 8)
        sparse.write(data)
    assert result() == [10, 21, 32, 43]


@pytest.mark.parametrize("location", ["../w", "a/../../w", "..\\w", "{parent}/w"])
def test_external_data_is_not_read_from_outside(location, tmp_path):
    os.mkdir("a")
    (tmp_path / "w").write_bytes(save_external(adding(), location=location.format(parent=tmp_path)))
    assert "must be in the model's folder or below" in complaint()


@pytest.mark.parametrize(
    ("fields", "contents", "message"),
    [
        ({"location": "other"}, bytes(16), "its external data is missing: there is no file other"),
        ({}, bytes(16), "its external data is missing"),
        ({"location": "w"}, bytes(15), "w is truncated"),
        ({"location": "w", "offset": 1}, bytes(16), "w is truncated"),
        ({"location": "w", "offset": "one"}, bytes(16), "damaged"),
        ({"location": "w", "length": 12}, bytes(16), "must take 16 bytes"),
        ({"location": "w"}, POINTER, "w is a Git LFS pointer"),
    ],
)
def test_unsound_external_data(fields, contents, message):
    save_external(adding(), **fields)
    Path("w").write_bytes(contents)
    said = complaint()
    assert "tensor 'w'" in said and message in said


def test_a_model_in_memory_needs_its_data_loaded():
    Path("w").write_bytes(save_external(adding(), location="w"))
    assert result(onnx.load("m.onnx")) == [10, 21, 32, 43]
    with pytest.raises(ircomp.Error, match="give the model's path"):
        ircomp.read(onnx.load("m.onnx", load_external_data=False))
