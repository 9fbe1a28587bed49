"""Large programs with random weights, which show how the compiler's time and memory grow.

- `4-gib` is an ONNX model that looks tokens up in an embedding of 1 GiB, passes them through 24
  matrices of 128 MiB, and multiplies by the embedding again.
- `llama-1b` and `llama-8b` have the shapes of Llama 3.2 1B and Llama 3.1 8B, and `llama-tiny` is
  for trying the commands. Each is a checkpoint of bf16 shards, and Q4_0.gguf with the types that
  llama.cpp's quantizer would choose. Each tensor is a different stretch of one random cycle, so
  making them costs only the disk.
- A chain is MLIR text of 20,000 ops, or of --layers, each of which reads the one before.
"""

import argparse
import itertools
import json
import math
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import helper

from cases import write_model_case
from cases.decoders import TOKENS, llama_writer

ROPE = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_1B = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "rope_scaling": ROPE | {"original_max_position_embeddings": 8192},
    "tie_word_embeddings": True,
}
LLAMA_8B = LLAMA_1B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}
LLAMA_TINY = LLAMA_1B | {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "vocab_size": 512,
    "num_attention_heads": 8,
}
#: The cycle has a prime number of blocks, and a block so many weights.
BLOCKS, BLOCK = 65537, 256

TYPE = "tensor<24x24xf32>"
ELEMENTWISE = ["arith.addf {x}, %w : {t}", "math.tanh {x} : {t}", "arith.mulf {x}, %x0 : {t}"]
LAYERS = [
    "linalg.matmul ins({x}, %w : {t}, {t}) outs(%x0 : {t}) -> {t}",
    "math.tanh {x} : {t}",
    "linalg.transpose ins({x} : {t}) outs(%x0 : {t}) permutation = [1, 0]",
    "linalg.softmax dimension(1) ins({x} : {t}) outs(%x0 : {t}) -> {t}",
]


def tensor_shapes(config: dict) -> dict[str, tuple[int, ...]]:
    width, hidden = config["hidden_size"], config["intermediate_size"]
    narrow = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (width,), "post_attention_layernorm": (width,),
        "self_attn.q_proj": (width, width), "self_attn.o_proj": (width, width),
        "self_attn.k_proj": (narrow, width), "self_attn.v_proj": (narrow, width),
        "mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }  # fmt: skip
    table = config["vocab_size"], width
    shapes = {"model.embed_tokens": table, "model.norm": (width,)}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head": table}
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

    types = gguf.GGMLQuantizationType
    writer = llama_writer(path, config)
    writer.add_vocab_size(config["vocab_size"])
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


def write_llama(config: dict, folder: Path, layers: int | None) -> None:
    config = config | {"num_hidden_layers": layers or config["num_hidden_layers"]}
    weights = np.random.default_rng(0).standard_normal((BLOCKS, BLOCK), np.float32) / 64
    (folder / "config.json").write_text(json.dumps(config))
    np.save(folder / "tokens.npy", np.arange(TOKENS) % config["vocab_size"])
    write_shards(folder, tensor_shapes(config), weights)
    write_gguf(folder / "Q4_0.gguf", config, tensor_shapes(config), weights)


def write_big_weights(folder: Path, layers: int | None) -> None:
    words, width, hidden = 65536, 4096, 8192
    ids = np.array([0, 12345, words - 1])
    widths = [width, hidden] * (layers or 12) + [width]
    rng, tensors = np.random.default_rng(0), []

    def weight(name: str, rows: int, columns: int) -> np.ndarray:
        array = rng.random((rows, columns), np.float32)
        array -= 0.5
        array *= (12 / rows) ** 0.5
        tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=onnx.TensorProto.FLOAT)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="weights")
        tensor.external_data.add(key="offset", value=str(file.tell()))
        tensors.append(tensor)
        array.tofile(file)
        return array

    with open(folder / "weights", "wb") as file:
        table = weight("table", words, width)
        nodes, x = [helper.make_node("Gather", ["table", "tokens"], ["x0"])], table[ids]
        for n, (rows, columns) in enumerate(itertools.pairwise(widths)):
            x = x @ weight(f"w{n}", rows, columns)
            nodes.append(helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]))
    nodes.append(helper.make_node("Gemm", [f"x{len(widths) - 1}", "table"], ["logits"], transB=1))
    tokens = helper.make_tensor_value_info("tokens", onnx.TensorProto.INT64, ["length"])
    graph = helper.make_graph(nodes, "big", [tokens], [onnx.ValueInfoProto(name="logits")], tensors)
    onnx.save(helper.make_model(graph), folder / "model.onnx")
    write_model_case(folder, [ids], x @ table.T, 1e-4)


def write_chain(steps: list[str], folder: Path, layers: int | None) -> None:
    count = layers or 20_000
    lines = (
        f"  %x{n + 1} = {steps[n % len(steps)].format(x=f'%x{n}', t=TYPE)}\n" for n in range(count)
    )
    head = f"func.func @main(%x0: {TYPE}, %w: {TYPE}) -> {TYPE}"
    text = f"{head} {{\n{''.join(lines)}  return %x{count} : {TYPE}\n}}"
    (folder / "model.mlir").write_text(text)


NAMES = {
    "4-gib": write_big_weights,
    "llama-tiny": partial(write_llama, LLAMA_TINY),
    "llama-1b": partial(write_llama, LLAMA_1B),
    "llama-8b": partial(write_llama, LLAMA_8B),
    "elementwise-chain": partial(write_chain, ELEMENTWISE),
    "layer-chain": partial(write_chain, LAYERS),
}


def write(name: str, folder: Path, args: argparse.Namespace) -> None:
    NAMES[name](folder, args.layers)
