"""Check that decoding leaks no memory, or measure its peak against the weights and the cache.

By default a small random decoder is stepped and reset, and the exit status is 1 if the process
grows once it has seen its longest sequence. With --peak, a Python process reaches --tokens in f32,
and the status is 1 if its peak resident memory is over 1.15 times the weights plus the cache.
"""

import ctypes
import gc
import itertools
import json
import math
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from common import in_child, memory_bytes, parser_of
from race.decode import build_library, load_library

LARGEST_RATIO = 1.15
PROMPT, SINGLE_TOKENS = 128, 32


def peak_bytes(library: Path, threads: int, prompt: int, total: int) -> int:
    """Prompts of that many tokens follow each other, and single tokens end the sequence."""
    engine, tokens = load_library(library, threads), np.arange(total) % 256
    starts = [*range(0, total - SINGLE_TOKENS, prompt), *range(total - SINGLE_TOKENS, total + 1)]
    for start, stop in itertools.pairwise(starts):
        engine.step(tokens[start:stop], start)
    return memory_bytes("VmHWM")


def peaks(model: Path, library: Path, threads: int, tokens: int) -> dict[str, Any]:
    import onnx  # Not at the top, where it would add to the measured child's memory.

    def size(code: int, extents: Iterable[int]) -> int:
        return onnx.helper.tensor_dtype_to_np_dtype(code).itemsize * math.prod(extents)

    graph = onnx.load(model, load_external_data=False).graph
    weights = sum(size(tensor.data_type, tensor.dims) for tensor in graph.initializer)
    pasts = [x.type.tensor_type for x in graph.input if x.name.startswith("past_key_values.")]
    each = sum(size(x.elem_type, (dim.dim_value or 1 for dim in x.shape.dim)) for x in pasts)
    cache = each * tokens
    row: dict[str, Any] = {"weights_mib": weights >> 20, "cache_mib": cache >> 20, "passed": True}
    for name, prompt in (("prompts_of_128", PROMPT), ("one_prompt", tokens)):
        peak = in_child("spawn", peak_bytes, library, threads, prompt, tokens)
        row[name] = {"peak_mib": peak >> 20, "ratio": round(peak / (weights + cache), 3)}
        row["passed"] &= peak <= LARGEST_RATIO * (weights + cache)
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
    allocated = memory_bytes("VmSize") - mallinfo().free
    return {"resident": memory_bytes("VmRSS"), "allocated": allocated}


def growth_over(library: Path, threads: int, least_steps: int) -> dict[str, Any]:
    engine = load_library(library, threads)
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


def write_small_decoder(path: Path) -> None:
    import onnx
    from onnx_llama import decoder, random_model

    onnx.save(decoder(*random_model(layers=2, width=128, heads=4, shared=2, vocabulary=256)), path)


def main() -> int:
    parser = parser_of(__doc__)
    parser.add_argument("--peak", type=Path, metavar="CASE", help="one from `cases decoders`")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=10000)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model, library = Path(args.peak or scratch, "model.onnx"), Path(scratch, "model.so")
        if args.peak:
            build_library(model, library)
            row = peaks(model, library, args.threads, args.tokens)
        else:
            write_small_decoder(model)
            build_library(model, library)
            # Python's own allocator grows by a mebibyte at a time, and does not say what is free.
            os.environ["PYTHONMALLOC"] = "malloc"
            row = in_child("spawn", growth_over, library, args.threads, args.steps)
    print(json.dumps(row))
    return 0 if row["passed"] else 1
