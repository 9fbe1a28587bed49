"""Each family and setting, in old and new spellings, against transformers."""

import math

import numpy as np
import pytest
from checkpoints import error, expected_logits, logits, save, write_gguf
from sketch import ops

import ircomp
from ircomp import pipeline
from ircomp.ir.data import Data
from ircomp.sources import prepare
from ircomp.targets import Options, parse_target

ORIGINAL = "original_max_position_embeddings"
SHORT, LONG = [1, 1.1, 1.2, 1.5, 2, 3], [1, 2, 4, 6, 8, 9]
ONE = {"num_hidden_layers": 1}
LLAMA = {"model_type": "llama"} | ONE
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 32}
YARN = {"model_type": "qwen2", "rope_scaling": {"type": "yarn", "factor": 4.0, ORIGINAL: 64}} | ONE
PHI = ONE | {
    "model_type": "phi3", "partial_rotary_factor": 0.75, "sliding_window": 5,
    ORIGINAL: 10, "max_position_embeddings": 80,
    "rope_scaling": {"type": "su", "short_factor": SHORT, "long_factor": LONG},
}  # fmt: skip
GEMMA = {
    "model_type": "gemma3_text", "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 4,
    "sliding_window_pattern": 2, "rope_theta": 5e4, "rope_local_base_freq": 300.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0}, "final_logit_softcapping": 3.0,
}  # fmt: skip
MIXTURE = ONE | {
    "model_type": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 2,
    "moe_intermediate_size": 64, "norm_topk_prob": True,
}  # fmt: skip
FOLDERS = {
    "llama3": LLAMA | {"rope_scaling": LLAMA3 | {"rope_type": "llama3"}, "rope_theta": 500.0},
    "biases": LLAMA | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    "dynamic": LLAMA | {"max_position_embeddings": 8, "rope_scaling": {"type": "dynamic", "factor": 3.0}},
    "new yarn": LLAMA | {"head_dim": 8, "rope_parameters": {
        "rope_type": "yarn", "rope_theta": 200.0, "factor": 16.0, ORIGINAL: 128, "truncate": False,
        "mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 8.0}},
    "yarn": YARN,
    "mistral": {"model_type": "mistral", "sliding_window": 3, "tie_word_embeddings": True} | ONE,
    "no window": {"model_type": "qwen2", "sliding_window": 3, "max_window_layers": 0} | ONE,
    "upper windows": {"model_type": "qwen3", "head_dim": 8, "use_sliding_window": True,
                      "sliding_window": 3, "max_window_layers": 1},
    "mixture": MIXTURE | {"num_hidden_layers": 2, "mlp_only_layers": [0], "norm_topk_prob": False},
    "gemma": GEMMA | {"query_pre_attn_scalar": 20},
    "phi": PHI,
}  # fmt: skip


@pytest.mark.parametrize("name", FOLDERS)
def test_folder(name, tmp_path):
    model = save(tmp_path, FOLDERS[name], max_shard_size="40KB")
    assert error(logits(ircomp.interpret(tmp_path)), expected_logits(model)) < 2e-5


def gguf_cases():
    speeds = 1e4 ** (-np.arange(8) / 8)
    turns = np.clip((32 * speeds / math.tau - 1) / 3, 0, 1)
    yield pytest.param(
        "llama", LLAMA | {"rope_scaling": LLAMA3 | {"rope_type": "llama3"}, "attention_bias": True},
        {}, {"rope_freqs.weight": 1 / ((1 - turns) / 8 + turns)}, id="llama",
    )  # fmt: skip
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 64}
    yield pytest.param("qwen2", YARN, {f"rope.scaling.{k}": x for k, x in scaling.items()}, {}, id="qwen2")  # fmt: skip
    experts = {"expert_count": 6, "expert_used_count": 2, "expert_feed_forward_length": 64}
    yield pytest.param("qwen3moe", MIXTURE, experts, {}, id="qwen3moe")
    yield pytest.param("gemma3", GEMMA, {
        "attention.sliding_window": 4, "attention.sliding_window_pattern": 2, "rope.freq_base": 5e4,
        "rope.freq_base_swa": 300.0, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0,
        "final_logit_softcapping": 3.0,
    }, {}, id="gemma3")  # fmt: skip
    yield pytest.param("phi3", PHI, {
        "attention.sliding_window": 5, "rope.dimension_count": 12,
        "rope.scaling.original_context_length": 10,
        "rope.scaling.attn_factor": math.sqrt(1 + math.log(8) / math.log(10)),
    }, {"rope_factors_short.weight": SHORT, "rope_factors_long.weight": LONG}, id="phi3")  # fmt: skip


@pytest.mark.parametrize(("architecture", "config", "settings", "tensors"), list(gguf_cases()))
def test_gguf(architecture, config, settings, tensors, tmp_path):
    model, types = save(tmp_path, config), ("Q8_0", "F16", "Q4_0", "BF16", "Q5_1")
    file = write_gguf(tmp_path / "m.gguf", model, architecture, settings, tensors, types)
    assert error(logits(ircomp.interpret(file)), expected_logits(model)) < 2e-5


def test_a_compiled_mixture_of_joined_matrices(tmp_path):
    model = save(tmp_path, MIXTURE, save_original_format=False)
    assert error(logits(ircomp.compile(tmp_path)), expected_logits(model)) < 2e-5


def test_experts_are_packed_ahead_and_stay_in_their_files_until_then(tmp_path, monkeypatch):
    def watched(data):
        sizes.append(data.size)
        return array(data)

    save(tmp_path, MIXTURE | {"moe_intermediate_size": 128})
    sizes, array = [], Data.array
    monkeypatch.setattr(Data, "array", watched)
    options = Options(parse_target("x86-64-v3"), precision="int8")
    module = pipeline.run_passes(prepare(tmp_path), pipeline.PASSES, options)
    assert max(sizes) < 128 * 64
    assert not [op for op in ops(module, "linalg.pack") if "experts" in str(op.location)]
