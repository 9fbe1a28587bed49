"""examples/embed_corpus.py, on a cluster of local processes."""

import platform
import runpy
import sys

import numpy as np
import onnx
import pytest
from commands import EXAMPLES

WORDS, WIDTH = 4096, 64
RNG = np.random.default_rng(0)
TABLE, WEIGHTS = (RNG.standard_normal((n, WIDTH), np.float32) for n in (WORDS, WIDTH))
MODEL = f"""
<ir_version: 8, opset_import: ["" : 17]>
encoder (int64[b, n] input_ids, int64[b, n] attention_mask, int64[b, n] token_type_ids) => (float[b, n, {WIDTH}] states) {{
    words = Gather(table, input_ids)
    states = MatMul(words, weights)
}}"""


def write_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    model = onnx.parser.parse_model(MODEL)
    for name, array in (("table", TABLE), ("weights", WEIGHTS)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    (folder / "onnx").mkdir()
    onnx.save(model, folder / "onnx/model.onnx")
    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(WORDS)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


def test_a_corpus_is_embedded_and_the_library_travels_once(tmp_path, monkeypatch):
    for package in ("distributed", "tokenizers", "huggingface_hub"):
        pytest.importorskip(package)
    from distributed import Client, LocalCluster
    from distributed.comm.tcp import TCP

    write_model(tmp_path)
    corpus = [RNG.integers(1, WORDS, RNG.integers(1, 9)) for _ in range(300)]
    sentences = [" ".join(map(str, ids)) for ids in corpus]
    (tmp_path / "corpus.txt").write_text("\n".join(sentences))
    expected = np.array([(TABLE[ids] @ WEIGHTS).sum(0) for ids in corpus])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)

    # The client and the scheduler are in this process, so all that reaches a worker passes here.
    sent, write = [], TCP.write

    async def counting(*args, **options):
        sent.append(size := await write(*args, **options))
        return size

    monkeypatch.setattr(TCP, "write", counting)
    example = runpy.run_path(str(EXAMPLES / "embed_corpus.py"))
    with LocalCluster(
        n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        monkeypatch.chdir(tmp_path)
        command = f"_ corpus.txt -o out.npy --model . --scheduler {cluster.scheduler_address}"
        monkeypatch.setattr(sys, "argv", command.split())
        example["main"]()
        np.testing.assert_allclose(np.load("out.npy"), expected, atol=1e-5)

        cluster.scale(2)
        with Client(cluster) as client:
            client.wait_for_workers(2, timeout=120)
            workers = list(client.nthreads())
            for worker in workers:
                task = client.submit(example["embed"], sentences, workers=[worker], pure=False)
                np.testing.assert_allclose(task.result(), expected, atol=1e-5)
            targets = client.run(
                lambda dask_worker: (
                    dask_worker.plugins["encoder"].main._contexts.image.description.targets
                )
            )
    assert list(targets.values()) == 2 * [tuple(example["TARGETS"][platform.machine()])]
    # To the scheduler, and from there to the first worker and to the one that joined.
    assert sum(size > TABLE.nbytes / 2 for size in sent) == 3
