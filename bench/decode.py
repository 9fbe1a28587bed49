"""Generate text with a cached decoder: ircomp beside llama.cpp and ONNX Runtime, in one run.

    python bench decode export HuggingFaceTB/SmolLM2-135M-Instruct FOLDER [--layers N]
    python bench decode race FOLDER [--precision f32|int8|int4] [--threads N] [--only NAME,...]
        [--source onnx|checkpoint|gguf] [--format Q4_K_M]
    python bench decode memory FOLDER [--tokens 2048] [--threads N]
    python bench decode leaks [--steps 10000] [--threads N]

`export` writes model.onnx, with `past_key_values.*` inputs and `present.*` results as in the Hub's
files, f32.gguf for a Llama, some tokens of prose, and PyTorch's logits along them.
`race` prints one JSON line. For each engine: tokens a second for a prompt of 128 (`prompt`), for
single tokens after it (`decode`) and after 1,024 (`decode_late`); the mean Kullback-Leibler
divergence from PyTorch over 128 positions (`kl`); and the size of its file. `speedup` is against
the best peer. llama.cpp runs Q8_0 for int8 and Q4_0 for int4, or the type that --format names;
ONNX Runtime runs f32 only. ircomp compiles model.onnx, the hub's checkpoint, or llama.cpp's file.
`memory` gives the peak resident memory of a Python process that reaches that many tokens, as a
ratio to the weights plus the cache, and exits with 1 above 1.15. `leaks` steps and resets a small
random decoder, and exits with 1 if the process grows once it has seen its longest sequence.

llama.cpp comes from `pip install llama-cpp-python`, which builds it for this CPU in a few minutes.
Packaged builds for any x86-64 are several times slower, and so no fair peer.
"""

import argparse
import ctypes
import gc
import itertools
import json
import math
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

PROMPT, LATE, TIMED, SCORED = 128, 1024, 32, 128
#: The arguments besides the caches, with the names of their dynamic dims.
INPUTS = {"input_ids": "length", "attention_mask": "total_length", "position_ids": "length"}


@dataclass
class Engine:
    #: From new tokens and how many came before, to the last logits.
    step: Callable[[np.ndarray, int], np.ndarray]
    reset: Callable[[], Any]
    file: Path


def export(repository: str, out: Path, layers: int | None) -> None:
    from pydoc_data.topics import topics

    import torch
    import transformers

    depth = {"num_hidden_layers": layers} if layers else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype="float32", **depth)
    model.eval().requires_grad_(False)
    prose = " ".join(topics["execmodel"].split())
    tokens = transformers.AutoTokenizer.from_pretrained(repository)(prose).input_ids
    tokens = tokens[: min(LATE + TIMED, model.config.max_position_embeddings)]
    out.mkdir(parents=True, exist_ok=True)
    (out / "repository.txt").write_text(repository)
    np.save(out / "tokens.npy", tokens)
    np.save(
        out / "logits.npy",
        model(torch.tensor([tokens[: PROMPT + SCORED]])).logits[0, PROMPT - 1 : -1],
    )

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, ids: Any, mask: Any, positions: Any, past: list[Any]) -> tuple[Any, ...]:
            cache = transformers.DynamicCache()
            for layer in range(len(past) // 2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            result = self.model(
                ids,
                attention_mask=mask,
                position_ids=positions,
                past_key_values=cache,
                logits_to_keep=1,
            )
            return result.logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))

    cache = model(torch.tensor([tokens[:5]]), use_cache=True).past_key_values
    past = [t.contiguous() for layer in cache.layers for t in (layer.keys, layer.values)]
    names = [f"{index // 2}.{('key', 'value')[index % 2]}" for index in range(len(past))]
    example = (
        torch.tensor([tokens[5:8]]),
        torch.ones(1, 8, dtype=torch.long),
        torch.arange(5, 8)[None],
        past,
    )
    torch.onnx.export(
        Step().eval(), example, out / "model.onnx", verbose=False,
        input_names=[*INPUTS, *(f"past_key_values.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=(*({1: dim} for dim in INPUTS.values()), [{2: "past_length"}] * len(past)),
    )  # fmt: skip
    if model.config.model_type == "llama" and not layers:
        from make_gguf import write_gguf

        write_gguf(repository, out / "f32.gguf")


def arguments(tokens: np.ndarray, before: int) -> dict[str, np.ndarray]:
    total = before + len(tokens)
    return {
        "input_ids": tokens[None],
        "attention_mask": np.ones((1, total), np.int64),
        "position_ids": np.arange(before, total)[None],
    }


def compiled(folder: Path, precision: str = "f32", checkpoint: str | Path | None = None) -> Path:
    library = folder / f"ircomp-{precision}.so"
    exported = [folder / "model.onnx", "--state", "past_key_values.*=present.*"]
    command = [sys.executable, "-m", "ircomp", "compile", "-o", library, "--precision", precision]
    subprocess.run([*command, *([checkpoint] if checkpoint else exported)], check=True)
    return library


def loaded(library: Path, threads: int) -> Engine:
    import ircomp

    context = ircomp.load(library, threads=threads)
    takes_only_tokens = len(context.signatures["main"].arguments) == 1

    def step(tokens: np.ndarray, before: int) -> np.ndarray:
        given = {"input_ids": tokens[None]} if takes_only_tokens else arguments(tokens, before)
        return context["main"](**given)[0, -1]

    return Engine(step, context.reset, library)


def gguf_file(args: argparse.Namespace) -> Path:
    """It is quantized from f32.gguf by llama.cpp, the first time."""
    import llama_cpp as llama

    name = args.format or {"f32": "f32", "int8": "Q8_0", "int4": "Q4_0"}[args.precision]
    file = args.folder / f"{name}.gguf"
    if not file.exists():
        options = llama.llama_model_quantize_default_params()
        options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{name}")
        source = args.folder / "f32.gguf"
        llama.llama_model_quantize(bytes(source), bytes(file), ctypes.byref(options))
    return file


def build_ircomp(args: argparse.Namespace) -> Engine | None:
    checkpoint = gguf_file(args) if args.source == "gguf" else None
    if args.source == "checkpoint":
        checkpoint = "hf:" + (args.folder / "repository.txt").read_text()
    return loaded(compiled(args.folder, args.precision, checkpoint), args.threads)


def build_ort(args: argparse.Namespace) -> Engine | None:
    if args.precision != "f32":
        return None
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = args.threads, 3
    runner = onnxruntime.InferenceSession(args.folder / "model.onnx", options)
    empty = {
        arg.name: np.zeros((1, arg.shape[1], 0, arg.shape[3]), np.float32)
        for arg in runner.get_inputs()[3:]
    }
    past = dict(empty)

    def step(tokens: np.ndarray, before: int) -> np.ndarray:
        logits, *present = runner.run(None, arguments(tokens, before) | past)
        past.update(zip(empty, present, strict=True))
        return logits[0, -1]

    return Engine(step, lambda: past.update(empty), args.folder / "model.onnx.data")


def build_llama(args: argparse.Namespace) -> Engine | None:
    if not (args.folder / "f32.gguf").exists():
        return None
    import llama_cpp as llama

    file = gguf_file(args)
    model = llama.Llama(
        str(file), n_ctx=2048, n_threads=args.threads, n_threads_batch=args.threads, verbose=False
    )

    def step(tokens: np.ndarray, before: int) -> np.ndarray:
        model.eval(tokens.tolist())
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))

    return Engine(step, model.reset, file)


ENGINES = {"ircomp": build_ircomp, "llama.cpp": build_llama, "ort": build_ort}


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype("f8") - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def divergence(engine: Engine, tokens: np.ndarray, expected: np.ndarray) -> float:
    engine.reset()
    got = [log_softmax(engine.step(tokens[:PROMPT], 0))]
    got += [
        log_softmax(engine.step(tokens[at : at + 1], at))
        for at in range(PROMPT, PROMPT + SCORED - 1)
    ]
    return float(
        np.mean([np.exp(p) @ (p - q) for p, q in zip(map(log_softmax, expected), got, strict=True)])
    )


def rates(engine: Engine, tokens: np.ndarray) -> dict[str, float]:
    def rate(start: int, count: int) -> float:
        began = time.perf_counter()
        engine.step(tokens[start : start + count], start)
        return count / (time.perf_counter() - began)

    def singly(start: int) -> float:
        return float(np.median([rate(at, 1) for at in range(start, start + TIMED)]))

    engine.reset()
    early = {"prompt": rate(0, PROMPT), "decode": singly(PROMPT)}
    late = min(LATE, len(tokens) - TIMED)
    rate(PROMPT + TIMED, late - PROMPT - TIMED)
    return early | {"decode_late": singly(late)}


def race(args: argparse.Namespace) -> dict[str, Any]:
    tokens, expected = np.load(args.folder / "tokens.npy"), np.load(args.folder / "logits.npy")
    engines = {name: engine for name in args.only.split(",") if (engine := ENGINES[name](args))}
    row: dict[str, Any] = {
        name: {
            "kl": round(divergence(engine, tokens, expected), 6),
            "mib": engine.file.stat().st_size >> 20,
        }
        for name, engine in engines.items()
    }
    for _ in range(args.rounds):
        for name, engine in engines.items():
            time.sleep(0.05)  # Lets the previous engine's workers stop spinning.
            for phase, rate in rates(engine, tokens).items():
                row[name][phase] = max(row[name].get(phase, 0), round(rate, 1))
    if "ircomp" in row and (peers := [row[name] for name in engines if name != "ircomp"]):
        phases = ("prompt", "decode", "decode_late")
        row["speedup"] = {
            p: round(row["ircomp"][p] / max(peer[p] for peer in peers), 2) for p in phases
        }
    return {"precision": args.precision, **row}


def kibibytes(field: str) -> int:
    """Of this process: `VmHWM` is its peak resident memory, `VmRSS` that now, `VmSize` all."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()


def peak_bytes(library: Path, threads: int, prompt: int, total: int) -> int:
    """Prompts of that many tokens follow each other, and single tokens end the sequence."""
    engine, tokens = loaded(library, threads), np.arange(total) % 256
    starts = [*range(0, total - TIMED, prompt), *range(total - TIMED, total + 1)]
    for start, stop in itertools.pairwise(starts):
        engine.step(tokens[start:stop], start)
    return kibibytes("VmHWM") << 10


def memory(args: argparse.Namespace) -> dict[str, Any]:
    import onnx

    def size(code: int, extents: Iterable[int]) -> int:
        return onnx.helper.tensor_dtype_to_np_dtype(code).itemsize * math.prod(extents)

    graph = onnx.load(args.folder / "model.onnx", load_external_data=False).graph
    weights = sum(size(tensor.data_type, tensor.dims) for tensor in graph.initializer)
    pasts = [x.type.tensor_type for x in graph.input if x.name.startswith("past_key_values.")]
    each = sum(size(x.elem_type, (dim.dim_value or 1 for dim in x.shape.dim)) for x in pasts)
    cache, library = each * args.tokens, compiled(args.folder)
    row: dict[str, Any] = {"weights_mib": weights >> 20, "cache_mib": cache >> 20, "passed": True}
    for name, prompt in (("prompts_of_128", PROMPT), ("one_prompt", args.tokens)):
        peak = in_fresh_process(peak_bytes, library, args.threads, prompt, args.tokens)
        row[name] = {"peak_mib": peak >> 20, "ratio": round(peak / (weights + cache), 3)}
        row["passed"] &= peak <= 1.15 * (weights + cache)
    return row


class MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`, whose ninth field counts the free bytes."""

    _fields_ = (
        ("before", ctypes.c_size_t * 8),
        ("free", ctypes.c_size_t),
        ("top", ctypes.c_size_t),
    )


def bytes_held() -> dict[str, int]:
    """`allocated` leaves out the free part of the heap, in which a small leak would hide."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    gc.collect()
    allocated = (kibibytes("VmSize") << 10) - mallinfo().free
    return {"resident": kibibytes("VmRSS") << 10, "allocated": allocated}


def growth_over(library: Path, threads: int, least_steps: int) -> dict[str, Any]:
    engine = loaded(library, threads)
    rng, longest = np.random.default_rng(0), 400
    tokens = rng.integers(256, size=longest)

    def sequence(prompt: int, total: int) -> int:
        engine.reset()
        for start, stop in itertools.pairwise([0, *range(prompt, total + 1)]):
            engine.step(tokens[start:stop], start)
        return total - prompt + 1

    def any_sequence() -> int:
        return sequence(*sorted(rng.integers(1, longest + 1, 2).tolist()))

    for prompt in (1, longest, 1, longest):  # Brings every buffer to its largest size.
        sequence(prompt, longest)
    for _ in range(20):  # Python's own heap settles too.
        any_sequence()
    before, steps, resets = bytes_held(), 0, 0
    while steps < least_steps:
        steps += any_sequence()
        resets += 1
    growth = {name: size - before[name] for name, size in bytes_held().items()}
    # Bounded caches still fill by a little. The smallest leak, one block a step, is 32 bytes.
    passed = growth["allocated"] < 16 * steps and growth["resident"] < 32 * steps
    return {"steps": steps, "resets": resets, "growth_bytes": growth, "passed": passed}


def leaks(args: argparse.Namespace) -> dict[str, Any]:
    import onnx

    sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))
    from onnx_llama import decoder, random_model

    # Python's own allocator grows by a mebibyte at a time, and does not say how much is free.
    os.environ["PYTHONMALLOC"] = "malloc"
    with tempfile.TemporaryDirectory() as folder:
        model = random_model(layers=2, width=128, heads=4, shared=2, vocabulary=256)
        onnx.save(decoder(*model), Path(folder, "model.onnx"))
        return in_fresh_process(growth_over, compiled(Path(folder)), args.threads, args.steps)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    exporter, racer, weigher, leaker = map(
        commands.add_parser, ("export", "race", "memory", "leaks")
    )
    exporter.add_argument("repository")
    exporter.add_argument("--layers", type=int, help="only the first so many, to time compiles")
    for command in (exporter, racer, weigher):
        command.add_argument("folder", type=Path)
    for command in (racer, weigher, leaker):
        command.add_argument("--threads", type=int, default=1)
    racer.add_argument("--precision", choices=("f32", "int8", "int4"), default="f32")
    racer.add_argument("--source", choices=("onnx", "checkpoint", "gguf"), default="onnx")
    racer.add_argument("--format", help="one of llama.cpp's types")
    racer.add_argument("--rounds", type=int, default=3)
    racer.add_argument("--only", default=",".join(ENGINES))
    weigher.add_argument("--tokens", type=int, default=2048)
    leaker.add_argument("--steps", type=int, default=10000)
    args = parser.parse_args()
    if args.command == "export":
        export(args.repository, args.folder, args.layers)
        return 0
    row = {"race": race, "memory": memory, "leaks": leaks}[args.command](args)
    print(json.dumps(row))
    return 0 if row.get("passed", True) else 1


if __name__ == "__main__":
    sys.exit(main())
