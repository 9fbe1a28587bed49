"""``ircomp generate`` and the C example on a tiny Llama, against onnx.reference. A word is a number."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from commands import EXAMPLES, command, output
from onnx_llama import decoder, greedy, random_model, save_checkpoint

tokenizers = pytest.importorskip("tokenizers")
pytest.importorskip("jinja2")

CONFIG, WEIGHTS = random_model(layers=1, width=32, heads=2, shared=1, vocabulary=256)
CONFIG["max_position_embeddings"] = 24
MODEL = decoder(CONFIG, WEIGHTS)
#: Like templates that drop the reasoning of earlier turns, it does not repeat all of an answer.
TEMPLATE = """{{ bos_token }} {% for message in messages %}
{% if message.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}
{% generation %}{{ message.content.split()[:2] | join(' ') }}{% endgeneration %} 1 {% endfor %}"""


def write_text_files(folder, **generation):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(256)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATE, "bos_token": {"content": "3"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It lies where the hub's cache would have it."""
    home = tmp_path_factory.mktemp("home")
    repository, commit = home / "hub" / "models--some--model", "a" * 40
    for part in ("refs", "snapshots"):
        (repository / part).mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IRCOMP_CACHE", str(home / "cache"))
        patch.setenv("HF_HUB_CACHE", str(home / "hub"))
        yield write_text_files(save_checkpoint(repository / "snapshots" / commit, CONFIG, WEIGHTS))


def numbers(text):
    return [list(map(int, line.split())) for line in text.splitlines()]


def test_a_chat_feeds_only_what_differs_from_its_cache(folder):
    status, out, err = command("generate", folder, "--max-tokens", 4, stdin="7 8\n\n9\n")
    first = greedy(MODEL, [3, 7, 8, 1], 4)
    second = greedy(MODEL, [3, 7, 8, 1, *first[:2], 1, 9, 1], 4)
    assert status == 0 and numbers(out) == [first, second], err
    assert "4 prompt tokens at" in err and "3 prompt tokens at" in err and "4 generated at" in err


def test_a_seed_repeats_the_draws(folder):
    def drawn(*flags):
        return output("generate", folder, "--raw", "--max-tokens", 8, *flags, "5")

    assert numbers(drawn()) == numbers(drawn("--top-k", 1)) == [greedy(MODEL, [5], 8)]
    draws = [drawn("--temperature", 2, "--seed", seed) for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]


def test_the_end_of_the_context(folder):
    status, out, err = command("generate", folder, "--raw", "5 " * 21)
    assert status == 1 and "filled the model's context of 24" in err
    assert numbers(out) == [greedy(MODEL, [5] * 21, 3)]
    status, out, err = command("generate", folder, "--raw", "-", stdin="5 " * 24)
    assert (status, out) == (1, "") and "the prompt has 24 tokens" in err


def test_a_stop_token_ends_the_text_and_other_settings_need_no_new_library(folder, tmp_path):
    expected = greedy(MODEL, [5], 6)
    output("generate", folder, "--raw", "--max-tokens", 1, "5")
    other = shutil.copytree(folder, tmp_path / "other")
    write_text_files(other, eos_token_id=[0, expected[-1]], num_beams=4)
    _, out, err = command("generate", other, "--raw", "5")
    assert numbers(out) == [expected[: expected.index(expected[-1])]]
    assert "not applied: num_beams" in err and "Compiling" not in err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_editors_on_windows_save_them(encoding, folder, tmp_path):
    other = write_text_files(shutil.copytree(folder, tmp_path / "other"), top_k=-1)
    (other / "chat_template.jinja").write_text(TEMPLATE)
    for name in ("tokenizer.json", "generation_config.json", "chat_template.jinja"):
        (other / name).write_text((other / name).read_text(), encoding, newline="\r\n")
    out = output("generate", other, "5", "--max-tokens", 3)
    assert numbers(out) == [greedy(MODEL, [3, 5, 1], 3)]
    (other / "chat_template.jinja").write_text("café", "latin-1")
    assert "jinja: error: it is not text in UTF-8" in command("generate", other, "5").err


def test_a_version_of_tokenizers_with_another_interface(folder, monkeypatch):
    monkeypatch.setattr(tokenizers, "__version__", "1.0.1")
    assert "needs tokenizers<1, but 1.0.1 is installed" in command("generate", folder, "5").err


def test_a_template_may_refuse_and_cannot_leave_its_sandbox(folder, tmp_path):
    assert "no system role" in command("generate", folder, "5", "--system", "6").err
    other = shutil.copytree(folder, tmp_path / "other")
    (other / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    status, _, err = command("generate", other, "5")
    assert status == 1 and "the chat template failed" in err and "unsafe" in err


def test_a_second_start_imports_neither_the_compiler_nor_the_hub(folder):
    pytest.importorskip("huggingface_hub")
    output("generate", folder, "5", "--max-tokens", 1)
    arguments = ["-X", "importtime", "-m", "ircomp", "generate", "hf:some/model", "5"]
    first, second = (
        subprocess.run(
            [sys.executable, *arguments, "--max-tokens", "2"],
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
        )
        for _ in range(2)
    )
    assert numbers(first.stdout) == numbers(second.stdout) == [greedy(MODEL, [3, 5, 1], 2)]
    assert "huggingface_hub" in first.stderr
    assert not [name for name in ("huggingface_hub", "ircomp.ir", "llvm") if name in second.stderr]


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_generate_in_c(folder, tmp_path):
    output("compile", folder, "-o", tmp_path / "decoder.so")
    flags = [
        "-std=c99",
        "-Wall",
        "-Wextra",
        "-Werror",
        f"-I{tmp_path}",
        "-o",
        tmp_path / "generate",
    ]
    subprocess.run(["cc", *flags, EXAMPLES / "generate.c", tmp_path / "decoder.so"], check=True)

    def generate(*given):
        return subprocess.run(
            [tmp_path / "generate", *map(str, given)], capture_output=True, text=True
        )

    assert numbers(generate(4, 100, 101).stdout) == [greedy(MODEL, [100, 101], 4)]
    for token in (256, -1):
        refused = generate(1, token)
        assert refused.returncode == 1 and "a token must be from 0 to 255" in refused.stderr
