"""What the settings of a GGUF file say of its decoder, as llama.cpp reads them."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ircomp.errors import Error
from ircomp.frontends.checkpoint.architecture import Architecture, Experts, Layer, Rotary
from ircomp.frontends.checkpoint.families import ATTENTION, FAMILIES, FEED_FORWARD, MOST_LAYERS
from ircomp.frontends.checkpoint.gguf_header import Header
from ircomp.frontends.checkpoint.rotary import ORIGINAL, plain_speeds, rotary_of
from ircomp.frontends.checkpoint.settings import Settings, in_file

#: Mistral's files say llama too.
_FAMILIES = {
    "llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe",
    "gemma3": "gemma3_text", "phi3": "phi3",
}  # fmt: skip
#: GGUF's names for the parts of a layer, which the decoder knows by transformers' names.
PARTS = {
    "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",
    "q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "qkv_proj": "attn_qkv",
    "o_proj": "attn_output", "q_norm": "attn_q_norm", "k_norm": "attn_k_norm",
    "gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down", "gate": "ffn_gate_inp",
}  # fmt: skip
#: Tensors that hold what the speeds are divided by: always, in a short sequence and in a long one.
DIVISORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
#: transformers' names for the settings behind ``rope.scaling``.
_SCALING = {
    "factor": "factor", "original_context_length": ORIGINAL, "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow",
}  # fmt: skip
#: Settings that change nothing if they have these values.
_NEUTRAL = {
    "attention.causal": True, "expert_shared_count": 0, "expert_shared_feed_forward_length": 0,
    "expert_group_count": 1, "expert_group_used_count": 1, "expert_gating_func": 1,
}  # fmt: skip
_HARMLESS = ("vocab_size", "rope.scaling.finetuned", "rope.freq_base_swa", "expert_used_count")
#: The files do not state Gemma 3's scale of scores. By llama.cpp's convention it follows the width
#: in a model of so many layers, and the depth of a head in any other.
_LAYERS_SCALED_BY_WIDTH = 62


def _divided(speeds: tuple[float, ...], header: Header, name: str) -> tuple[float, ...]:
    if (entry := header.tensors.get(name)) is None:
        return speeds
    divisors = np.fromfile(entry.file, "<f4", len(speeds), offset=min(entry.start, 1 << 60))
    is_whole = entry.shape == divisors.shape == (len(speeds),)
    if entry.type != 0 or not is_whole or not (divisors > 0).all():
        raise Error(f"{name} must hold {len(speeds)} positive F32 numbers", in_file(entry.file))
    return tuple(np.divide(speeds, divisors))


def _rotary(own: Settings, header: Header, depth: int) -> Rotary:
    kind = own.choice("rope.scaling.type", ("none", "linear", "yarn", "longrope"), "linear")
    stated = {key: own.number(f"rope.scaling.{name}", 0) for name, key in _SCALING.items()}
    stated[ORIGINAL] = own.count("rope.scaling.original_context_length", 0, least=0)
    stated["factor"] = stated["factor"] or own.number("rope.scale_linear", 0) or 1
    turned = own.count("rope.dimension_count", depth)
    positions = own.count("context_length")
    if turned > depth or turned % 2:
        raise own.error("rope.dimension_count", f"must be even, and at most a head's {depth}")
    values = {key: value or None for key, value in stated.items()} | {
        "rope_type": kind if kind in ("linear", "yarn") else "default",
        "rope_theta": own.positive("rope.freq_base", 1e4),
    }
    rotary = rotary_of(Settings(values, own.file, f"{own.prefix}rope: "), turned, positions)
    always, short, long = DIVISORS
    speeds = _divided(rotary.speeds, header, always)
    return rotary._replace(
        speeds=_divided(speeds, header, short),
        gain=rotary.gain * own.positive("rope.scaling.attn_factor", 1),
        threshold=int(stated[ORIGINAL]) or positions,
        long_speeds=_divided(speeds, header, long) if long in header.tensors else (),
    )


def _experts(own: Settings) -> Experts | None:
    if not (total := own.count("expert_count", 0, least=0)):
        return None
    if (chosen := own.count("expert_used_count")) > total:
        raise own.error("expert_used_count", f"must be at most the {total} experts")
    hidden = own.count("expert_feed_forward_length", own.count("feed_forward_length"))
    return Experts(total, chosen, hidden, normalizes=True)


def _gemma_layers(own: Settings, full: Layer, count: int) -> list[Layer]:
    key = "attention.sliding_window_pattern"
    if isinstance(own.values.get(key), list):
        slides = own.items(key, bool, count)
    else:
        slides = [(number + 1) % own.count(key, 6) != 0 for number in range(count)]
    speeds = plain_speeds(own.positive("rope.freq_base_swa", 1e4), 2 * len(full.rotary.speeds))
    sliding = full._replace(rotary=Rotary(tuple(speeds)))
    return [sliding if full.window and each else full._replace(window=None) for each in slides]


def gguf_architecture(path: Path, header: Header) -> Architecture:
    whole = Settings(header.values, path)
    name = whole.choice("general.architecture", _FAMILIES)
    family = FAMILIES[_FAMILIES[name]]
    own = whole.behind(f"{name}.")
    width = own.count("embedding_length")
    heads = own.count("attention.head_count")
    depth = own.count("attention.key_length", width // heads)
    if own.count("attention.value_length", depth) != depth:
        raise own.unsupported("attention.value_length")
    if heads % (key_heads := own.count("attention.head_count_kv", heads)):
        raise own.error("attention.head_count_kv", f"must divide the {heads} heads")
    if (count := own.count("block_count")) > MOST_LAYERS:
        raise own.unsupported("block_count")
    window = own.count("attention.sliding_window", 0, least=0) or None
    layer = Layer(_rotary(own, header, depth), window, _experts(own))
    embedding = header.tensors.get("token_embd.weight")
    projections = (*ATTENTION, "qkv_proj", *FEED_FORWARD)
    architecture = Architecture(
        vocabulary=embedding.shape[0] if embedding and embedding.shape else 1,
        width=width,
        heads=heads,
        key_heads=key_heads,
        depth=depth,
        hidden=own.count("feed_forward_length"),
        layers=tuple(_gemma_layers(own, layer, count) if family.is_gemma else [layer] * count),
        positions=own.count("context_length"),
        epsilon=own.number("attention.layer_norm_rms_epsilon"),
        activation="gelu_by_tanh" if family.is_gemma else "silu",
        attention_scale=depth**-0.5,
        biased=frozenset(x for x in projections if f"blk.0.{PARTS[x]}.bias" in header.tensors),
        ties_head=True,
        normalizes_heads=family.normalizes_heads,
        interleaves=name == "llama",
    )
    if family.is_gemma:  # The stored scales of its normalizations have their offset already.
        scaled_by = width // heads if count == _LAYERS_SCALED_BY_WIDTH else depth
        architecture = architecture._replace(
            attention_scale=scaled_by**-0.5,
            normalizes_results=True,
            embedding_scale=width**0.5,
            logit_cap=own.number("final_logit_softcapping", 0),
        )
    own.refuse_others([*_HARMLESS, *(k for k, x in _NEUTRAL.items() if own.values.get(k) == x)])
    return architecture
