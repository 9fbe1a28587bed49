"""Compile a checkpoint of a large Llama's shape, with random weights, and race it.

    python bench big-checkpoints make FOLDER --shape 1b|8b [--layers N]
    python bench big-checkpoints compile FOLDER [--precision int4]
    python bench big-checkpoints race FOLDER [--precision int4] [--threads N]

`make` writes bf16 safetensors shards, and Q4_0.gguf with the types that llama.cpp's quantizer would
choose. Each tensor is a different stretch of one random cycle, so making them costs only the disk.
`compile` prints the compiler's anonymous memory, and exits with 1 above 1 GiB. `race` prints the
tokens a second of that library, and of llama.cpp if it is installed.
"""

import argparse
import importlib.util
import itertools
import json
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np
from big_weights import LIMIT, peak_memory

import ircomp

SHAPES = {  # Llama 3.2 1B and Llama 3.1 8B.
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
WORDS, HEADS, KEY_HEADS = 128256, 32, 8
ROPE = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
#: The cycle has a prime number of blocks, and a block so many weights.
BLOCKS, BLOCK = 65537, 256
PROMPT, TIMED, ROUNDS = 32, 12, 3


def configuration(shape: str, layers: int | None) -> dict:
    return SHAPES[shape] | {
        "model_type": "llama",
        "num_hidden_layers": layers or SHAPES[shape]["num_hidden_layers"],
        "vocab_size": WORDS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_HEADS,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "rope_scaling": ROPE | {"original_max_position_embeddings": 8192},
        "tie_word_embeddings": shape == "1b",
    }


def tensor_shapes(config: dict) -> dict[str, tuple[int, ...]]:
    width, hidden = config["hidden_size"], config["intermediate_size"]
    narrow = width // HEADS * KEY_HEADS
    layer = {
        "input_layernorm": (width,), "post_attention_layernorm": (width,),
        "self_attn.q_proj": (width, width), "self_attn.o_proj": (width, width),
        "self_attn.k_proj": (narrow, width), "self_attn.v_proj": (narrow, width),
        "mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }  # fmt: skip
    shapes = {"model.embed_tokens": (WORDS, width), "model.norm": (width,)}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head": (WORDS, width)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def stretch(cycle: np.ndarray, number: int, shape: tuple[int, ...]) -> np.ndarray:
    """For the tensor of that number, from a cycle with a row for each block."""
    rows = np.arange(math.prod(shape) // BLOCK) + 131 * number
    return cycle.take(rows, 0, mode="wrap").reshape(shape[0], -1)


def write_shards(folder: Path, shapes: dict, weights: np.ndarray) -> None:
    from safetensors.numpy import save_file

    cycle, places = weights.astype(ml_dtypes.bfloat16), {}
    by_layer = itertools.groupby(enumerate(shapes), lambda pair: pair[1].split(".")[:3])
    for shard, (_, names) in enumerate(by_layer):
        arrays = {
            name: stretch(cycle, n, shapes[name])
            if shapes[name][1:]
            else np.ones(shapes[name], cycle.dtype)
            for n, name in names
        }
        save_file(arrays, folder / (file := f"model-{shard:05}.safetensors"))
        places |= dict.fromkeys(arrays, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def write_gguf(path: Path, config: dict, shapes: dict, weights: np.ndarray) -> None:
    import gguf

    types, writer = gguf.GGMLQuantizationType, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KEY_HEADS)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(WORDS)
    writer.add_tokenizer_model("none")
    # The package cannot quantize to Q6_K, so its blocks are random bytes before a small scale.
    fine = np.random.default_rng(1).integers(256, size=(BLOCKS, 210), dtype=np.uint8)
    fine.view(np.float16)[:, -1] = 1e-5
    cycles = {types.Q4_0: gguf.quantize(weights, types.Q4_0), types.Q6_K: fine}
    head = "lm_head.weight" if "lm_head.weight" in shapes else "model.embed_tokens.weight"
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    kinds = {name: types.Q6_K if name == head else types.Q4_0 for name in shapes}
    for name, shape in shapes.items():
        kind = kinds[name] if shape[1:] else types.F32
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(names.get_name(name, (".weight",)), shape, np.float32, size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for number, (name, shape) in enumerate(shapes.items()):
        array = stretch(cycles[kinds[name]], number, shape) if shape[1:] else np.ones(shape, "f4")
        writer.write_tensor_data(array)
    writer.close()


def make(args: argparse.Namespace) -> int:
    config = configuration(args.shape, args.layers)
    weights = np.random.default_rng(0).standard_normal((BLOCKS, BLOCK), np.float32) / 64
    args.folder.mkdir(parents=True, exist_ok=True)
    (args.folder / "config.json").write_text(json.dumps(config))
    write_shards(args.folder, tensor_shapes(config), weights)
    write_gguf(args.folder / "Q4_0.gguf", config, tensor_shapes(config), weights)
    return 0


def library_of(args: argparse.Namespace) -> Path:
    return args.folder / f"{args.precision}.so"


def compile_folder(args: argparse.Namespace) -> int:
    command = [sys.executable, "-m", "ircomp", "compile", args.folder, "-o", library_of(args)]
    began = time.perf_counter()
    peak = peak_memory([*command, "--precision", args.precision, "--timings"])
    row = {"anonymous_mib": peak >> 20, "seconds": round(time.perf_counter() - began, 1)}
    print(json.dumps(row | {"library_mib": library_of(args).stat().st_size >> 20}))
    return int(peak >= LIMIT)


def rates(step: Callable[[list[int]], object], reset: Callable[[], object]) -> dict[str, float]:
    def rate(tokens: list[int]) -> float:
        began = time.perf_counter()
        step(tokens)
        return len(tokens) / (time.perf_counter() - began)

    reset()
    prompt = rate(list(range(PROMPT)))
    return {"prompt": prompt, "decode": float(np.median([rate([n]) for n in range(TIMED)]))}


def race(args: argparse.Namespace) -> int:
    program = ircomp.load(library_of(args), args.threads)
    if not np.isfinite(program["main"]([[1, 2]])).all():
        sys.exit("the logits are not finite")
    engines = {"ircomp": (lambda tokens: program["main"]([tokens]), program.reset)}
    if importlib.util.find_spec("llama_cpp"):
        from llama_cpp import Llama

        threads = {"n_threads": args.threads, "n_threads_batch": args.threads}
        peer = Llama(str(args.folder / "Q4_0.gguf"), verbose=False, **threads)
        engines["llama.cpp"] = peer.eval, peer.reset
    row: dict[str, dict[str, float]] = {name: {} for name in engines}
    for _, (name, engine) in itertools.product(range(ROUNDS), engines.items()):
        time.sleep(0.05)  # Lets the previous engine's workers stop spinning.
        for phase, rate in rates(*engine).items():
            row[name][phase] = max(row[name].get(phase, 0), round(rate, 1))
    if peer_rates := row.get("llama.cpp"):
        row["speedup"] = {p: round(row["ircomp"][p] / rate, 2) for p, rate in peer_rates.items()}
    print(json.dumps(row))
    return 0


def main() -> int:
    commands = {"make": make, "compile": compile_folder, "race": race}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=commands)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="1b")
    parser.add_argument("--layers", type=int, help="only so many")
    parser.add_argument("--precision", default="int4")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    return commands[args.command](args)


if __name__ == "__main__":
    sys.exit(main())
