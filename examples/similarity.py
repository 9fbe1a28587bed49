"""Find the sentences nearest in meaning to a question, with MiniLM compiled by ircomp.

    pip install 'ircomp[chat]'
    python similarity.py "How do I keep my bread from going stale?"

The first run downloads the model (90 MB) and leaves minilm.so in the current folder.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import ircomp

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A loaf stays fresh longest in a paper bag at room temperature.",
    "The night train to Vienna leaves from platform four.",
    "Tomatoes need six hours of sun and deep watering twice a week.",
    "A compiler tiles its loops so that the data stays in cache.",
    "The goalkeeper saved two penalties in the final.",
    "Puppies should meet other dogs before they are four months old.",
]


def compiled_model() -> Path:
    library = Path("minilm.so")
    if not library.exists():
        model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
        command = ["ircomp", "compile", model, "-o", library]
        subprocess.run([sys.executable, "-m", *command], check=True)
    return library


def embed(sentences: list[str]) -> np.ndarray:
    """A unit vector for each sentence. One library serves every batch size and length."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    batch = tokenizer.encode_batch(sentences)
    ids, mask, types = (
        np.array([getattr(tokens, field) for tokens in batch])
        for field in ("ids", "attention_mask", "type_ids")
    )
    main = ircomp.load(compiled_model())["main"]
    states = main(input_ids=ids, attention_mask=mask, token_type_ids=types)
    sums = (states * mask[:, :, None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


if __name__ == "__main__":
    question = " ".join(sys.argv[1:]) or "How do I keep my bread from going stale?"
    vectors = embed([question, *SENTENCES])
    print(question)
    for score, sentence in sorted(zip(vectors[1:] @ vectors[0], SENTENCES), reverse=True)[:3]:
        print(f"  {score:5.2f}  {sentence}")
