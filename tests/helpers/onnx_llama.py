"""A Llama model's configuration and weights, as an ONNX decoder with the hub's usual names.

It takes `input_ids`, `attention_mask`, `position_ids` and `past_key_values.*`, and gives the last
position's `logits` and `present.*`.
"""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx_models import by_reference

START = """
    x0 = Gather(embed_tokens, input_ids)
    column = Transpose(input_ids)
    for_each_query = Shape(column)
    flags = Cast<to = 9>(attention_mask)
    seen = Expand(flags, for_each_query)
"""
LAYER = """
    a{n} = RMSNormalization<epsilon = {epsilon:e}>(x{n}, input_layernorm{n})
    q{n} = MatMul(a{n}, q_proj{n})
    k{n} = MatMul(a{n}, k_proj{n})
    v{n} = MatMul(a{n}, v_proj{n})
    query{n} = RotaryEmbedding<num_heads = {heads}>(q{n}, cos, sin, position_ids)
    key{n} = RotaryEmbedding<num_heads = {shared}>(k{n}, cos, sin, position_ids)
    attended{n}, "present.{n}.key", "present.{n}.value" =
        Attention<is_causal = 1, q_num_heads = {heads}, kv_num_heads = {shared}>(
            query{n}, key{n}, v{n}, seen, "past_key_values.{n}.key", "past_key_values.{n}.value")
    o{n} = MatMul(attended{n}, o_proj{n})
    middle{n} = Add(x{n}, o{n})
    b{n} = RMSNormalization<epsilon = {epsilon:e}>(middle{n}, post_attention_layernorm{n})
    gate{n} = MatMul(b{n}, gate_proj{n})
    opening{n} = Sigmoid(gate{n})
    silu{n} = Mul(gate{n}, opening{n})
    up{n} = MatMul(b{n}, up_proj{n})
    gated{n} = Mul(silu{n}, up{n})
    down{n} = MatMul(gated{n}, down_proj{n})
    x{next} = Add(middle{n}, down{n})
"""
END = """
    minus_one = Constant<value_ints = [-1]>()
    last = Gather<axis = 1>(x{n}, minus_one)
    normalized = RMSNormalization<epsilon = {epsilon:e}>(last, norm)
    head = Transpose({head})
    logits = MatMul(normalized, head)
"""


def decoder(config: dict, weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    """`config` is a model's config.json, and `weights` are those of its safetensors files."""
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    shared, epsilon = config.get("num_key_value_heads", heads), config["rms_norm_eps"]
    depth = config.get("head_dim") or config["hidden_size"] // heads

    def caches(name: str, length: str) -> str:
        each = (f"{n}.{part}" for n in range(layers) for part in ("key", "value"))
        return ", ".join(f'float[1, {shared}, {length}, {depth}] "{name}.{x}"' for x in each)

    settings = {"heads": heads, "shared": shared, "epsilon": epsilon}
    head = "lm_head" if "lm_head.weight" in weights else "embed_tokens"
    model = onnx.parser.parse_model(f"""
        <ir_version: 11, opset_import: ["" : 23]>
        llama (int64[1, length] input_ids, int64[1, total] attention_mask,
               int64[1, length] position_ids, {caches("past_key_values", "past")})
        => (float[1, 1, {config["vocab_size"]}] logits, {caches("present", "total")}) {{
            {START}
            {"".join(LAYER.format(n=n, next=n + 1, **settings) for n in range(layers))}
            {END.format(n=layers, head=head, epsilon=epsilon)}
        }}""")

    def add(name: str, array: np.ndarray) -> None:
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype("f4"), name))

    for path, array in weights.items():  # model.layers.7.mlp.up_proj.weight becomes up_proj7.
        parts = path.split(".")
        if parts[1] == "layers":
            add(parts[-2] + parts[2], array.T)
        else:
            add(parts[-2], array)
    speeds = float(config["rope_theta"]) ** (-np.arange(0, depth, 2) / depth)
    angles = np.outer(np.arange(config["max_position_embeddings"]), speeds)
    add("cos", np.cos(angles))
    add("sin", np.sin(angles))
    return model


def random_model(
    layers: int, width: int, heads: int, shared: int, vocabulary: int
) -> tuple[dict, dict[str, np.ndarray]]:
    """The configuration and the weights of an untrained model, with a tied embedding."""
    config = {"num_hidden_layers": layers, "hidden_size": width, "vocab_size": vocabulary}
    config |= {"num_attention_heads": heads, "num_key_value_heads": shared}
    config |= {"rms_norm_eps": 1e-5, "rope_theta": 1e4, "max_position_embeddings": 2048}
    narrow, wide, rng = width // heads * shared, 2 * width, np.random.default_rng(0)
    layer = {"input_layernorm": [width], "post_attention_layernorm": [width]}
    config |= {"model_type": "llama", "intermediate_size": wide, "tie_word_embeddings": True}
    rows = {"q": width, "k": narrow, "v": narrow, "o": width}
    layer |= {f"self_attn.{name}_proj": [count, width] for name, count in rows.items()}
    layer |= {"mlp.gate_proj": [wide, width], "mlp.up_proj": [wide, width]}
    layer |= {"mlp.down_proj": [width, wide]}
    shapes = {f"layers.{n}.{name}": x for n in range(layers) for name, x in layer.items()}
    shapes |= {"embed_tokens": [vocabulary, width], "norm": [width]}
    return config, {
        f"model.{name}.weight": rng.normal(0, width**-0.5 if shape[1:] else 1, shape).astype("f4")
        for name, shape in shapes.items()
    }


def greedy(model: onnx.ModelProto, tokens: list[int], count: int) -> list[int]:
    """By onnx.reference. Each step starts from the first token, with no cache."""
    shapes = {x.name: x.type.tensor_type.shape.dim for x in model.graph.input[3:]}
    empty = {
        name: np.zeros([n.dim_value for n in dims], np.float32) for name, dims in shapes.items()
    }
    for _ in range(count):
        ids = np.array([tokens])
        given = {"attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
        tokens = [*tokens, int(by_reference(model, {"input_ids": ids} | given | empty)[0].argmax())]
    return tokens[-count:]


def save_checkpoint(folder: Path, config: dict, weights: dict[str, np.ndarray]) -> Path:
    """The same model as a folder of config.json and model.safetensors."""
    header, end = {}, 0
    for name, array in weights.items():
        start, end = end, end + array.nbytes
        header[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    parts = [len(text).to_bytes(8, "little"), text, *(x.tobytes() for x in weights.values())]
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_bytes(b"".join(parts))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
