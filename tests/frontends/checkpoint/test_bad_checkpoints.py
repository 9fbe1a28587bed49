"""What is wrong with a checkpoint, or not implemented, is named."""

import json

import numpy as np
import pytest
from commands import command
from onnx_llama import random_model, save_checkpoint

import ircomp

CONFIG, WEIGHTS = random_model(layers=1, width=32, heads=2, shared=1, vocabulary=64)
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gpt2"}, "model_type = 'gpt2' is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config = "),
        ({"hidden_act": "mish"}, "hidden_act = 'mish'"),
        ({"is_causal": False}, "is_causal = False"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"layer_types": ["chunked_attention"]}, "layer_types = "),
        ({"architectures": ["LlamaForTokenClassification"]}, "architectures = "),
        ({"rope_scaling": {"type": "axial"}}, "rope_scaling.type = 'axial'"),
        ({"rope_parameters": {"mrope_section": [4, 4]}}, "rope_parameters.mrope_section"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ({"rope_scaling": {"type": "yarn", "beta_fast": 1e-320}}, "beta_fast must be"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights = "),
        ({"head_dim": 2**30}, f"each head {2**30} elements"),
        ({"hidden_size": "32"}, "hidden_size must be a whole number"),
        ({"num_key_value_heads": 3}, "must divide the 2 heads"),
        (
            {"intermediate_size": 65},
            r"gate_proj.weight has the shape \[64, 32\], but .* \[65, 32\]",
        ),
        ({"num_hidden_layers": 2}, "model.layers.1.input_layernorm.weight is missing"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"mlp_bias": True}, "gate_proj.bias is missing"),
    ],
)
def test_settings(settings, message, tmp_path):
    with pytest.raises(ircomp.Error, match=f"{tmp_path}.*{message}"):
        ircomp.read(save_checkpoint(tmp_path, CONFIG | settings, WEIGHTS))


@pytest.mark.parametrize(
    "name", [f"{UP}_scale", "lm_head.bias", "model.norm.bias", "model.embed_tokens.weight_scale"]
)
def test_a_tensor_that_the_settings_do_not_explain(name, tmp_path):
    with pytest.raises(ircomp.Error, match=f"{name} is not supported"):
        ircomp.read(save_checkpoint(tmp_path, CONFIG, WEIGHTS | {name: WEIGHTS[UP]}))


def test_truncated_and_missing_shards(tmp_path):
    shard = (save_checkpoint(tmp_path, CONFIG, WEIGHTS) / "model.safetensors").rename(
        tmp_path / "a"
    )
    whole = shard.read_bytes()

    def refusal(*names):
        index = {"weight_map": dict(zip(WEIGHTS, names))}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        status, _, err = command("compile", tmp_path, "-o", shard)
        assert status == 1
        return err

    assert "it holds weights of" in refusal("a")
    assert "must be in the same folder" in refusal("../a")
    assert "the file b is missing" in refusal("b")
    for length in (0, 100, len(whole) - 1):
        (tmp_path / "b").write_bytes(whole[:length])
        assert f"{tmp_path / 'b'}: error: the file is truncated" in refusal("b")


def write_gguf(path, extra=None, **options):
    gguf = pytest.importorskip("gguf")
    writer, names = (
        gguf.GGUFWriter(path, "llama", **options),
        gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, 1),
    )
    sizes = {
        "context_length": 9,
        "embedding_length": 32,
        "block_count": 1,
        "feed_forward_length": 64,
    }
    sizes |= {"attention.head_count": 2, "attention.head_count_kv": 1}
    for key, value in (sizes | (extra or {})).items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_token_list(["a", "b"])
    for name, array in WEIGHTS.items():
        writer.add_tensor(names.get_name(name, [".weight"]), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_split_gguf_file_needs_each_part(tmp_path):
    whole = ircomp.interpret(write_gguf(tmp_path / "whole.gguf"))
    write_gguf(tmp_path / "m.gguf", split_max_tensors=6)
    first, second = sorted(tmp_path.glob("m-*"))
    np.testing.assert_array_equal(
        ircomp.interpret(first)["main"]([[1, 2]]), whole["main"]([[1, 2]])
    )
    assert ircomp.read(first).metadata["llama.context_length"] == "9"
    second.unlink()
    with pytest.raises(ircomp.Error, match=f"cannot read {second}"):
        ircomp.read(first)
    with pytest.raises(ircomp.Error, match=r"split\.tensors\.count is 11, but there are 6"):
        ircomp.read(first.rename(tmp_path / "renamed.gguf"))


def test_bad_gguf_files(tmp_path):
    with pytest.raises(ircomp.Error, match=r"llama\.attention\.clamp_kqv = 8 is not supported"):
        ircomp.read(write_gguf(tmp_path / "m.gguf", {"attention.clamp_kqv": 8}))
    whole = write_gguf(tmp_path / "m.gguf").read_bytes()
    for length in (*range(4, 900, 61), len(whole) - 1):
        (cut := tmp_path / f"{length}.gguf").write_bytes(whole[:length])
        with pytest.raises(ircomp.Error, match=f"{cut}: error: the file is truncated"):
            ircomp.read(cut)
