"""How each family of models differs from Llama, and what a ``config.json`` then says."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ircomp.errors import Error
from ircomp.frontends.checkpoint.architecture import Architecture, Experts, Layer, Rotary
from ircomp.frontends.checkpoint.location import CONFIG
from ircomp.frontends.checkpoint.rotary import ORIGINAL, rotary_of
from ircomp.frontends.checkpoint.settings import Settings, read_json

FULL, SLIDING = "full_attention", "sliding_attention"
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
FEED_FORWARD = ("gate_proj", "up_proj", "down_proj")
#: transformers' names of activations, with those that the decoder knows them by.
ACTIVATIONS = {
    "silu": "silu", "swish": "silu", "relu": "relu", "relu2": "squared_relu", "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_by_tanh", "gelu_new": "gelu_by_tanh", "gelu_fast": "gelu_by_tanh",
}  # fmt: skip
MOST_LAYERS = 4096
#: Any other value of these changes the computation in a way that is not implemented.
_ASSUMED = {
    "quantization_config": None,
    "per_layer_config": None,
    "transformers_weights": None,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "rope_interleaved": False,
}


def _never(config: Settings, layer: int) -> bool:
    return False


def _always(config: Settings, layer: int) -> bool:
    return True


def _upper_layers(config: Settings, layer: int) -> bool:
    return layer >= config.count("max_window_layers", 28, least=0)


def _by_pattern(config: Settings, layer: int) -> bool:
    return (layer + 1) % config.count("sliding_window_pattern", 6) != 0


class Family(NamedTuple):
    #: What transformers takes for a setting that the file leaves out, where that is not Llama's.
    defaults: Mapping[str, Any]
    #: Whether a layer has the sliding window, if there is one and ``layer_types`` does not say.
    slides: Callable[[Settings, int], bool] = _never
    #: The setting without which there is no window.
    window_switch: str = ""
    has_layer_types: bool = False
    #: For each setting that gives projections a bias, those. The empty name always does.
    biases: Mapping[str, tuple[str, ...]] = {}
    normalizes_heads: bool = False
    has_experts: bool = False
    #: Scaled embeddings, four normalizations a layer, and other rotations in sliding layers.
    is_gemma: bool = False
    #: Rotation of part of a head, and older names for LongRoPE.
    is_phi: bool = False


def _sizes(vocabulary: int, width: int, hidden: int, layers: int, positions: int) -> dict[str, Any]:
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "max_position_embeddings": positions,
    }


_OPTIONAL_BIAS = {"attention_bias": ATTENTION}
_MISTRAL = Family(
    _sizes(32000, 4096, 14336, 32, 131072) | {"num_key_value_heads": 8, "sliding_window": 4096},
    _always,
    has_layer_types=True,
)
_QWEN = _sizes(151936, 4096, 22016, 32, 32768) | {"num_key_value_heads": 32, "sliding_window": 4096}
_QWEN2 = Family(_QWEN, _upper_layers, "use_sliding_window", True, {"": ATTENTION[:3]})

FAMILIES = {
    "llama": Family(
        _sizes(32000, 4096, 11008, 32, 2048), biases=_OPTIONAL_BIAS | {"mlp_bias": FEED_FORWARD}
    ),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": _QWEN2,
    "qwen3": _QWEN2._replace(
        defaults=_QWEN | {"head_dim": 128}, biases=_OPTIONAL_BIAS, normalizes_heads=True
    ),
    "qwen3_moe": Family(
        _QWEN | _sizes(151936, 2048, 6144, 24, 32768) | {"num_key_value_heads": 4},
        _always,
        "use_sliding_window",
        biases=_OPTIONAL_BIAS,
        normalizes_heads=True,
        has_experts=True,
    ),
    "gemma3_text": Family(
        _sizes(262208, 2304, 9216, 26, 131072)
        | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
        | {"sliding_window": 4096, "tie_word_embeddings": True, "query_pre_attn_scalar": 256},
        _by_pattern,
        has_layer_types=True,
        biases=_OPTIONAL_BIAS,
        normalizes_heads=True,
        is_gemma=True,
    ),
    "phi3": Family(
        _sizes(32064, 3072, 8192, 32, 4096) | {"rms_norm_eps": 1e-5, ORIGINAL: 4096},
        _always,
        is_phi=True,
    ),
}
#: Models that also see images, with the family of the decoder in their ``text_config``.
_WITH_VISION = {"gemma3": "gemma3_text"}


def _rope(config: Settings, family: Family) -> Settings:
    """Older files have ``rope_scaling``, and some of its settings outside it."""
    rope = config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
    outer = {key: config.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope = rope.with_defaults(outer).with_defaults({"rope_theta": 1e4})
    if ORIGINAL in config:
        rope.values[ORIGINAL] = config.count(ORIGINAL)
    if family.is_phi and rope.values.get("rope_type", rope.values.get("type")) in ("su", "yarn"):
        rope.values["rope_type"] = "longrope"
    return rope


def _gemma_rope(config: Settings, kind: str) -> Settings:
    both = config.section("rope_parameters")
    ropes = {name: both.section(name) for name in (FULL, SLIDING)}
    both.refuse_others()
    ropes[FULL].values.update(config.section("rope_scaling").values)
    key, base = ("rope_theta", 1e6) if kind == FULL else ("rope_local_base_freq", 1e4)
    return ropes[kind].with_defaults({"rope_theta": config.positive(key, base)})


def _rotary(config: Settings, family: Family, kind: str, depth: int) -> Rotary:
    rope = _gemma_rope(config, kind) if family.is_gemma else _rope(config, family)
    if not family.is_phi and rope.positive("partial_rotary_factor", 1) != 1:
        raise rope.unsupported("partial_rotary_factor")
    return rotary_of(rope, depth, config.count("max_position_embeddings"))


def _layer_types(config: Settings, family: Family, has_window: bool) -> list[str]:
    if (count := config.count("num_hidden_layers")) > MOST_LAYERS:
        raise config.unsupported("num_hidden_layers")
    usual = [SLIDING if has_window and family.slides(config, n) else FULL for n in range(count)]
    if "layer_types" not in config:
        return usual
    stated = config.items("layer_types", str, count)
    if stated != usual and not (family.has_layer_types and set(stated) <= {FULL, SLIDING}):
        raise config.unsupported("layer_types")
    if SLIDING in stated and not has_window:
        raise config.error("layer_types", "has sliding layers, but there is no sliding_window")
    return stated


def _experts(config: Settings, layer: int) -> Experts | None:
    total = config.count("num_local_experts", config.count("num_experts", 128, least=0), least=0)
    is_skipped = (layer + 1) % config.count("decoder_sparse_step", 1) != 0
    if not total or is_skipped or layer in config.items("mlp_only_layers", int):
        return None
    if (chosen := config.count("num_experts_per_tok", 8)) > total:
        raise config.error("num_experts_per_tok", f"must be at most the {total} experts")
    hidden = config.count("moe_intermediate_size", 768)
    return Experts(total, chosen, hidden, config.flag("norm_topk_prob"))


def _layers(config: Settings, family: Family, depth: int) -> tuple[Layer, ...]:
    is_enabled = not family.window_switch or config.flag(family.window_switch)
    kinds = _layer_types(config, family, is_enabled and "sliding_window" in config)
    rotaries = {kind: _rotary(config, family, kind, depth) for kind in set(kinds)}
    return tuple(
        Layer(
            rotaries[kind],
            config.count("sliding_window") if kind == SLIDING else None,
            _experts(config, number) if family.has_experts else None,
        )
        for number, kind in enumerate(kinds)
    )


def _refuse_unimplemented(config: Settings) -> None:
    for key, assumed in _ASSUMED.items():
        if config.values.get(key, assumed) not in (assumed, {}):
            raise config.unsupported(key)
    for name in config.items("architectures", str):
        if "For" in name and not name.endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise config.unsupported("architectures")


def text_config(folder: Path) -> tuple[Settings, Family]:
    """The decoder's settings. A null in the file stands, and is not replaced by a default."""
    path = folder / CONFIG
    if not os.path.lexists(path):
        raise Error(f"cannot read {folder}: it is a folder without a checkpoint's config.json")
    values = read_json(path)
    prefix = ""
    outer = Settings(values, path)
    name = outer.choice("model_type", [*FAMILIES, *_WITH_VISION])
    _refuse_unimplemented(outer)
    if name in _WITH_VISION:
        _refuse_unimplemented(outer.section("text_config"))
        values = values.get("text_config") or {}
        prefix = "text_config."
    family = FAMILIES[_WITH_VISION.get(name, name)]
    return Settings({**family.defaults, **values}, path, prefix), family


def folder_architecture(folder: Path) -> Architecture:
    config, family = text_config(folder)
    width = config.count("hidden_size")
    heads = config.count("num_attention_heads", 32)
    depth = config.count("head_dim", width // heads)
    key_heads = config.count("num_key_value_heads", heads)
    if heads % key_heads:
        raise config.error("num_key_value_heads", f"must divide the {heads} heads")
    enabled = (names for key, names in family.biases.items() if not key or config.flag(key))
    architecture = Architecture(
        vocabulary=config.count("vocab_size"),
        width=width,
        heads=heads,
        key_heads=key_heads,
        depth=depth,
        hidden=config.count("intermediate_size"),
        layers=_layers(config, family, depth),
        positions=config.count("max_position_embeddings"),
        epsilon=config.number("rms_norm_eps", 1e-6),
        activation=ACTIVATIONS[
            config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
            if family.is_gemma
            else config.choice("hidden_act", ACTIVATIONS, "silu")
        ],
        attention_scale=depth**-0.5,
        biased=frozenset().union(*enabled),
        ties_head=config.flag("tie_word_embeddings"),
        normalizes_heads=family.normalizes_heads,
    )
    if not family.is_gemma:
        return architecture
    # Gemma 3 does not cap its scores, whatever attn_logit_softcapping, left from Gemma 2, says.
    return architecture._replace(
        attention_scale=config.positive("query_pre_attn_scalar") ** -0.5,
        normalizes_results=True,
        norm_offset=1.0,
        embedding_scale=width**0.5,
        logit_cap=config.number("final_logit_softcapping", 0),
    )
