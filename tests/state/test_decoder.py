"""A tiny Llama in ONNX, through the command, against onnx.reference."""

import json
import re

import numpy as np
import onnx
import pytest
from commands import output
from onnx_llama import decoder, greedy, random_model
from onnx_models import by_reference

import ircomp

MODEL = decoder(*random_model(layers=1, width=64, heads=4, shared=2, vocabulary=4096))
FLAGS = "--state", "past_key_values.*=present.*"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    onnx.save(MODEL, folder / "model.onnx")
    output("compile", folder / "model.onnx", "-o", folder / "decoder.so", *FLAGS)
    return folder


def test_a_tied_embedding_is_stored_once_and_both_caches_grow_in_place(folder):
    (main,) = json.loads(output("explain", folder / "model.onnx", "--json", *FLAGS))["functions"]
    weights = sum(len(x.raw_data) for x in MODEL.graph.initializer)
    assert weights <= main["constant_bytes"] < 1.05 * weights
    assert (folder / "decoder.so").stat().st_size < weights + 4096 * 64 * 4 // 2
    assert sum(dispatch["appends"] for dispatch in main["dispatches"]) == 2


def test_a_token_beyond_the_vocabulary_leaves_the_cache_as_it_was(folder):
    main = ircomp.load(folder / "decoder.so")["main"]

    def step(token, position):
        return main(np.array([[token]]), np.ones((1, position + 1), int), np.array([[position]]))

    step(5, 0)
    with pytest.raises(ircomp.Error, match="Gather"):
        step(4096, 1)
    assert [step(6, 1).argmax()] == greedy(MODEL, [5, 6], 1)


@pytest.mark.slow
def test_an_integer_precision_keeps_the_caches_in_f16_and_still_appends_in_place(folder):
    flags = folder / "model.onnx", *FLAGS, "--precision", "int8"
    declared = [
        line for line in output("opt", *flags).splitlines() if re.match("util.global .*<", line)
    ]
    assert len(declared) == 2 and all("xf16" in line for line in declared)
    (main,) = json.loads(output("explain", "--json", *flags))["functions"]
    assert sum(dispatch["appends"] for dispatch in main["dispatches"]) == 2

    def step(function, tokens, before):
        places = np.arange(before, before + len(tokens))[None]
        return function(np.array([tokens]), np.ones((1, before + len(tokens)), int), places)

    main = ircomp.compile(MODEL, state={"past_key_values.*": "present.*"}, precision="int8")["main"]
    step(main, range(100, 170), 0)
    empty = {x.name: np.zeros((1, 2, 0, 16), np.float32) for x in MODEL.graph.input[3:]}
    names = [x.name for x in MODEL.graph.input[:3]]
    expected = step(
        lambda *given: by_reference(MODEL, dict(zip(names, given)) | empty)[0], range(100, 171), 0
    )
    assert np.linalg.norm(step(main, [170], 70) - expected) < 0.03 * np.linalg.norm(expected)
