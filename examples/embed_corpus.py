"""Embed each line of a text file on a Dask cluster, with MiniLM compiled by ircomp.

    pip install 'ircomp[dask]'
    python embed_corpus.py corpus.txt -o vectors.npy [--scheduler ADDRESS]

Without a scheduler it starts a cluster on this machine. The model is compiled once, for several
CPUs, and each worker gets the library once. Tasks carry only their sentences.
"""

import argparse
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from distributed import Client, WorkerPlugin, get_worker
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import ircomp

#: Each worker picks the best of these that its CPU runs. Each adds a copy of the weights.
TARGETS = {
    "x86_64": ["x86-64-v2", "x86-64-v3", "x86-64-v4"],
    "aarch64": ["armv8-a", "armv8.6-a"],
}


class Encoder(WorkerPlugin):
    """The scheduler hands a plugin to each worker once, also to one that joins later."""

    name = "encoder"

    def __init__(self, libraries: dict[str, bytes], tokenizer: Tokenizer) -> None:
        self.libraries, self.tokenizer = libraries, tokenizer

    def setup(self, worker) -> None:
        with tempfile.NamedTemporaryFile(dir=worker.local_directory) as file:
            file.write(self.libraries[platform.machine()])
            file.flush()
            # Dask runs a task on each core, so a call gets one thread.
            self.main = ircomp.load(file.name, threads=1)["main"]
        del self.libraries


def embed(sentences: list[str]) -> np.ndarray:
    """The task: a unit vector for each sentence."""
    encoder = get_worker().plugins[Encoder.name]
    batch = encoder.tokenizer.encode_batch(sentences)
    ids, mask, types = (
        np.array([getattr(tokens, field) for tokens in batch])
        for field in ("ids", "attention_mask", "type_ids")
    )
    states = encoder.main(input_ids=ids, attention_mask=mask, token_type_ids=types)
    sums = (states * mask[:, :, None].astype(np.float32)).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def library(model: str, targets: list[str]) -> bytes:
    """As bytes, since this machine need not be able to run it."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "encoder.so")
        command = ["ircomp", "compile", model, "-o", path, *(f"--target={t}" for t in targets)]
        subprocess.run([sys.executable, "-m", *command], check=True)
        return path.read_bytes()


def send_encoder(client: Client, model: str) -> None:
    def file(name: str) -> str:
        return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)

    tokenizer = Tokenizer.from_file(file("tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)
    client.wait_for_workers(1)
    machines = set(client.run(platform.machine).values())
    libraries = {name: library(file("onnx/model.onnx"), TARGETS[name]) for name in machines}
    client.register_plugin(Encoder(libraries, tokenizer))


def embed_all(client: Client, sentences: list[str], size: int = 32) -> np.ndarray:
    # Sentences of a like length share a batch, so that little of it is padding.
    order = np.argsort([len(sentence) for sentence in sentences], kind="stable")
    batches = [[sentences[n] for n in order[at : at + size]] for at in range(0, len(order), size)]
    return np.concatenate(client.gather(client.map(embed, batches)))[np.argsort(order)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("corpus", type=Path, help="a text file with a sentence on each line")
    parser.add_argument("-o", "--output", required=True, help="a .npy file, with a row for each")
    parser.add_argument("--scheduler", help="its address; by default a local cluster is started")
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2", help="a hub name or a folder")
    args = parser.parse_args()
    if not args.corpus.is_file() or not (sentences := args.corpus.read_text().splitlines()):
        parser.error(f"{args.corpus} is missing or empty")
    local = {} if args.scheduler else {"dashboard_address": "127.0.0.1:0"}
    with Client(args.scheduler, **local) as client:
        send_encoder(client, args.model)
        np.save(args.output, embed_all(client, sentences))
    print(f"wrote {len(sentences)} vectors to {args.output}")


if __name__ == "__main__":
    main()
