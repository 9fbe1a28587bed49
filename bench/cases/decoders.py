"""Language models from the Hugging Face hub, for `race decode`.

Each folder holds model.onnx, with `past_key_values.*` inputs and `present.*` results as in the
hub's files; f32.gguf, for a Llama; some tokens of prose; and PyTorch's logits along them.
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

NAMES = ["HuggingFaceTB/SmolLM2-135M-Instruct"]
STATE = "past_key_values.*=present.*"
#: The arguments besides the caches, with the names of their dynamic dims.
INPUTS = {"input_ids": "length", "attention_mask": "total_length", "position_ids": "length"}
#: There are so many tokens, and logits for SCORED of them, which follow a prompt of UNSCORED.
TOKENS, UNSCORED, SCORED = 1056, 128, 128


def arguments(tokens: np.ndarray, before: int) -> dict[str, np.ndarray]:
    """Those of model.onnx, for tokens that follow so many others."""
    total = before + len(tokens)
    return {
        "input_ids": tokens[None],
        "attention_mask": np.ones((1, total), np.int64),
        "position_ids": np.arange(before, total)[None],
    }


def calibration_samples(folder: Path) -> list[dict[str, np.ndarray]]:
    """2,048 tokens of other prose than is scored."""
    from transformers import AutoTokenizer

    others = (text for name, text in topics.items() if name not in ("execmodel", "naming"))
    prose = " ".join(" ".join(text.split())[:700] for text in others)
    tokenizer = AutoTokenizer.from_pretrained((folder / "repository.txt").read_text())
    rows = np.reshape(tokenizer(prose).input_ids[:2048], (8, 256))
    return [arguments(tokens, 0) for tokens in rows]


def export_onnx(model: Any, tokens: list[int], out: Path) -> None:
    import torch
    import transformers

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


def llama_writer(path: Path, config: dict) -> Any:
    """A GGUF file's writer, with the settings that a Llama's config.json has."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    return writer


def export_gguf(model: Any, repository: str, path: Path) -> None:
    import gguf
    from huggingface_hub import hf_hub_download

    config = model.config
    writer = llama_writer(path, config.to_dict() | config.rope_parameters)
    tokenizer = json.loads(Path(hf_hub_download(repository, "tokenizer.json")).read_text())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, parameter in model.named_parameters():
        weight = parameter.detach().numpy()
        # llama.cpp rotates neighbouring pairs of a head, and transformers its two halves.
        if count := heads.get(name.split(".")[-2]):
            halves = weight.reshape(count, 2, -1, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write(repository: str, folder: Path, args: argparse.Namespace) -> None:
    import torch
    import transformers

    depth = {"num_hidden_layers": args.layers} if args.layers else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype="float32", **depth)
    model.eval().requires_grad_(False)
    prose = " ".join(topics["execmodel"].split())
    tokens = transformers.AutoTokenizer.from_pretrained(repository)(prose).input_ids
    tokens = tokens[: min(TOKENS, model.config.max_position_embeddings)]
    logits = model(torch.tensor([tokens[: UNSCORED + SCORED]])).logits
    (folder / "repository.txt").write_text(repository)
    np.save(folder / "tokens.npy", tokens)
    np.save(folder / "logits.npy", logits[0, UNSCORED - 1 : -1])
    export_onnx(model, tokens, folder)
    if model.config.model_type == "llama":
        export_gguf(model, repository, folder / "f32.gguf")
