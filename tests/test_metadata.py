"""A model's own key-value pairs, on their way to the program."""

import ctypes
import pickle

import numpy as np
import onnx
import pytest
from onnx_models import model_of, node

import ircomp

PAIRS = {"character": 'a\n"b"\\ é 字\n', "": "", "names": "{0: 'cat'}", "loc": "x = y"}


def with_pairs(pairs):
    model = model_of([node("Relu", "x", "y")], {"x": np.ones(2, np.float32)}, ["y"])
    onnx.helper.set_model_props(model, pairs)
    return model


def test_they_survive_printing():
    module = ircomp.read(with_pairs(PAIRS))
    assert module.metadata == ircomp.parse(str(module)).metadata == PAIRS
    with pytest.raises(ircomp.Error, match="must be strings"):
        ircomp.parse(str(module).replace('"x = y"', "1"))


def test_several_sources_keep_theirs_apart_where_they_disagree():
    sources = {"a": with_pairs({"k": "1", "same": "s"}), "b": with_pairs({"k": "2", "own": "o"})}
    assert ircomp.read(sources).metadata == {"a.k": "1", "b.k": "2", "same": "s", "own": "o"}


def test_they_reach_programs_and_their_contexts(tmp_path):
    for pairs in (PAIRS, {"other": "pairs"}):
        model = with_pairs(pairs)
        for program in (ircomp.compile(model, cache=tmp_path), ircomp.interpret(model)):
            assert program.context().metadata == pairs
            assert pickle.loads(pickle.dumps(program)).metadata == pairs


def test_they_reach_the_library_and_its_c_interface(tmp_path):
    ircomp.build(with_pairs(PAIRS), tmp_path / "m.so")
    assert ircomp.load(tmp_path / "m.so").metadata == PAIRS
    look_up = ctypes.CDLL(str(tmp_path / "m.so")).m_metadata
    look_up.restype = ctypes.c_char_p
    assert {key: look_up(key.encode()).decode() for key in PAIRS} == PAIRS
    assert look_up(b"name") is None
    assert "m_metadata(const char *key)" in (tmp_path / "m.h").read_text()
