"""Small checkpoints with random weights, in both formats, and what transformers makes of them."""

import json
import re
import warnings

import numpy as np
import pytest

SMALL = {
    "vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
#: Two prompts, and then single tokens.
STEPS = [(0, 7), (7, 10), (10, 11), (11, 12)]
TOKENS = np.random.default_rng(0).integers(3, 96, (2, 12))


def save(folder, settings, dtype="bfloat16", **options):
    """``config.json`` says just what ``settings`` do, in their spelling. Returns the model."""
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    transformers.logging.disable_progress_bar()
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(text := json.dumps(SMALL | settings))
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
        parameter.data = parameter.to(getattr(torch, dtype))
    model.save_pretrained(folder, **options)
    (folder / "config.json").write_text(text)
    return model.float()


def expected_logits(model):
    import torch

    cache, found = None, []
    for start, end in STEPS:
        with warnings.catch_warnings(action="ignore"):  # Newer versions rename the argument.
            result = model(
                torch.tensor(TOKENS[:, start:end]), past_key_values=cache, use_cache=True
            )
        cache = result.past_key_values
        found.append(result.logits[:, -1:].numpy())
    return np.stack(found)


def logits(program):
    return np.stack([program["main"](TOKENS[:, start:end]) for start, end in STEPS])


def error(found, expected):
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def _stored_tensors(model):
    """By transformers' names, with the experts' matrices as GGUF stacks them."""
    for name, parameter in model.named_parameters():
        array = parameter.numpy()
        if name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate_proj", "up_proj"), np.split(array, 2, 1)):
                yield name.replace("gate_up_proj", f"{part}.weight"), half
        else:
            yield re.sub("experts.down_proj$", "experts.down_proj.weight", name), array


def write_gguf(path, model, architecture, settings=(), tensors=(), types=("F32",), **options):
    """``settings`` and ``tensors`` are added. The matrices take the ``types`` in turn, and the
    model's weights become what the file then says."""
    gguf = pytest.importorskip("gguf")
    config, writer = model.config, gguf.GGUFWriter(path, architecture, **options)
    depth = model.model.layers[0].self_attn.head_dim
    common = {
        "context_length": config.max_position_embeddings, "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers, "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads, "attention.key_length": depth,
        "attention.head_count_kv": config.num_key_value_heads, "attention.value_length": depth,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps, "vocab_size": config.vocab_size,
    }  # fmt: skip
    for key, value in (common | dict(settings)).items():
        key = key if key.startswith(("tokenizer.", "general.")) else f"{architecture}.{key}"
        if type(value) is int:
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    (kind,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for number, (name, array) in enumerate(_stored_tensors(model)):
        is_matrix = array.ndim > 1 and not name.endswith("gate.weight")
        stored_as = gguf.GGMLQuantizationType[types[number % len(types)] if is_matrix else "F32"]
        raw = gguf.quantize(
            array + 1 if architecture == "gemma3" and "norm" in name else array.copy(), stored_as
        )
        if is_matrix:
            array[...] = gguf.dequantize(raw, stored_as)
        if architecture == "llama" and re.search("[qk]_proj", name):
            raw = raw.reshape(-1, 2, depth // 2, *raw.shape[1:]).swapaxes(1, 2).reshape(raw.shape)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), raw, raw_dtype=stored_as)
    for name, array in dict(tensors).items():
        writer.add_tensor(name, np.float32(array))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
