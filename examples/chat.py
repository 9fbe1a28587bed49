"""Chat with a Llama model from the Hugging Face hub, compiled by ircomp.

    pip install '.[chat]'
    python examples/chat.py "What is the capital of France?"

Without a question it holds a conversation, a line at a time. The first run downloads the model
(270 MB) and leaves decoder.so (540 MB) in a folder of the model's name, in the current one.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import llama
import ml_dtypes  # noqa: F401  It gives NumPy the weights' type, bfloat16.
import numpy as np
import onnx
from huggingface_hub import snapshot_download
from jinja2.sandbox import ImmutableSandboxedEnvironment
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import ircomp


def compile_model(folder: Path, library: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    weights = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    library.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model.onnx")
        onnx.save(llama.decoder(config, weights), model, save_as_external_data=True)
        command = ["compile", model, "-o", library, "--state", "past_key_values.*=present.*"]
        subprocess.run([sys.executable, "-m", "ircomp", *command], check=True)


class Chat:
    def __init__(self, folder: Path, library: Path) -> None:
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.settings = json.loads((folder / "tokenizer_config.json").read_text())
        self.context = ircomp.load(library)
        self.messages: list[dict[str, str]] = []
        self.cached: list[int] = []  # The tokens whose keys and values the context holds.

    def prompt(self) -> list[int]:
        jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        template = jinja.from_string(self.settings["chat_template"])
        text = template.render(self.settings, messages=self.messages, add_generation_prompt=True)
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def next_token(self, tokens: list[int]) -> int:
        """The likeliest. Only the tokens that the context has not seen go through the model."""
        if tokens[: len(self.cached)] != self.cached:
            self.context.reset()
            self.cached = []
        logits = self.context["main"](
            input_ids=np.array([tokens[len(self.cached) :]]),
            attention_mask=np.ones((1, len(tokens)), np.int64),
            position_ids=np.arange(len(self.cached), len(tokens))[None],
        )
        self.cached = list(tokens)
        return int(logits[0, -1].argmax())

    def answer(self, question: str, limit: int) -> Iterator[str]:
        self.messages.append({"role": "user", "content": question})
        tokens, stream, text = self.prompt(), DecodeStream(skip_special_tokens=True), ""
        for _ in range(limit):
            tokens.append(self.next_token(tokens))
            if tokens[-1] == self.tokenizer.token_to_id(self.settings["eos_token"]):
                break
            piece = stream.step(self.tokenizer, tokens[-1]) or ""
            text += piece
            yield piece
        self.messages.append({"role": "assistant", "content": text})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question", nargs="*")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name, or a folder"
    )
    parser.add_argument("--tokens", type=int, default=256, help="the most that an answer has")
    args = parser.parse_args()
    folder, library = Path(args.model), Path(Path(args.model).name, "decoder.so")
    if not (folder / "config.json").exists():
        folder = Path(snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"]))
    if not library.exists():
        print(f"compiling {library}", file=sys.stderr)
        compile_model(folder, library)
    chat = Chat(folder, library)
    if not args.question and sys.stdin.isatty():
        print("Type a message. Ctrl-D ends the chat.", file=sys.stderr)
    for question in [" ".join(args.question)] if args.question else sys.stdin:
        for piece in chat.answer(question.strip(), args.tokens):
            print(piece, end="", flush=True)
        print(flush=True)


if __name__ == "__main__":
    main()
