"""A tiny Llama through the command, the examples and the header, against onnx.reference."""

import json
import re
import runpy
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from commands import EXAMPLES, output
from onnx_models import by_reference

import ircomp

LLAMA = runpy.run_path(str(EXAMPLES / "llama.py"))
CONFIG, WEIGHTS = LLAMA["random_model"](layers=1, width=64, heads=4, shared=2, vocabulary=4096)
MODEL = LLAMA["decoder"](CONFIG, WEIGHTS)
FLAGS = "--state", "past_key_values.*=present.*"


def greedy(tokens, count):
    """Each step starts from the first token, with no cache."""
    empty = {x.name: np.zeros((1, 2, 0, 16), np.float32) for x in MODEL.graph.input[3:]}
    for _ in range(count):
        ids = np.array([tokens])
        given = {"attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
        tokens = [*tokens, int(by_reference(MODEL, {"input_ids": ids} | given | empty)[0].argmax())]
    return tokens[-count:]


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
    assert [step(6, 1).argmax()] == greedy([5, 6], 1)


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_generate_in_c(folder):
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", f"-I{folder}", "-o", folder / "generate"]
    subprocess.run(["cc", *flags, EXAMPLES / "generate.c", folder / "decoder.so"], check=True)

    def generate(*numbers):
        command = [folder / "generate", *map(str, numbers)]
        return subprocess.run(command, capture_output=True, text=True)

    prompt = list(range(100, 161))
    assert list(map(int, generate(6, *prompt).stdout.split())) == greedy(prompt, 6)
    refused = generate(1, 4096)
    assert refused.returncode == 1 and "Gather" in refused.stderr


def test_chat(folder, tmp_path):
    for package in ("tokenizers", "huggingface_hub", "jinja2", "safetensors"):
        pytest.importorskip(package)
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(4096)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}1 {{ message.content }} {% endfor %}1"
    settings = {"chat_template": template, "eos_token": "0"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file(WEIGHTS, folder / "model.safetensors")
    command = [sys.executable, EXAMPLES / "chat.py", "--model", folder, "--tokens", "3"]
    said = subprocess.check_output(command, input="7 8\n9\n", text=True, cwd=tmp_path)
    first = greedy([1, 7, 8, 1], 3)
    second = greedy([1, 7, 8, 1, *first, 1, 9, 1], 3)
    assert [list(map(int, line.split())) for line in said.splitlines()] == [first, second]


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
