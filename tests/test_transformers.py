"""``ircomp.transformers`` on tiny random models, against the same calls of the originals."""

import copy

import pytest

import ircomp

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TOKENS = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PROMPTS = torch.tensor([[0, 0, 17, 45, 8, 61], [33, 5, 90, 12, 12, 70]])
PADDED = {"input_ids": PROMPTS, "attention_mask": (PROMPTS != 0).long()}


def both(kind, family, **settings):
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(family, **TOKENS, **settings)).eval()
    return model, ircomp.transformers.compile(model)


@pytest.fixture(scope="module")
def decoder():
    """Its window is shorter than its prompts, and its heads share their keys."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 4}
    kind = transformers.AutoModelForCausalLM
    return both(kind, "mistral", initializer_range=0.3, **sizes, **heads)


def check_generate(models, **arguments):
    outputs = []
    for model in models:
        torch.manual_seed(1)
        settings = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_scores": True}
        outputs.append(model.generate(**arguments, **settings))
    assert outputs[1].sequences.tolist() == outputs[0].sequences.tolist()
    torch.testing.assert_close(outputs[1].scores, outputs[0].scores, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "arguments",
    [
        PADDED,
        {"input_ids": PROMPTS[1:, :1]},
        PADDED | {"num_beams": 3, "num_return_sequences": 2},
        PADDED | {"do_sample": True, "top_k": 20},
        PADDED | {"suppress_tokens": list(range(3, 200, 2))},
        PADDED | {"use_cache": False},
        {"input_ids": PROMPTS[1:].repeat(1, 2), "prompt_lookup_num_tokens": 3},
    ],
)
def test_a_decoder_generates_the_same(decoder, arguments):
    check_generate(decoder, **arguments)


def test_a_prefix_is_copied_with_its_cache(decoder):
    model, fast = decoder
    cache = transformers.DynamicCache()
    with torch.no_grad():
        torch.testing.assert_close(fast(PROMPTS[1:, :4], cache=cache)[0], model(PROMPTS[1:, :4])[0])
    for prompt in (PROMPTS[1:], PROMPTS[1:, :5]):
        found = fast.generate(prompt, cache=copy.deepcopy(cache), max_new_tokens=5)
        assert found.tolist() == model.generate(prompt, max_new_tokens=5).tolist()
    assert cache.get_seq_length() == 4


def test_what_is_not_compiled_is_refused(decoder):
    model, fast = decoder
    for call, message in [
        (lambda: fast(PROMPTS, output_attentions=True), "does not take output_attentions"),
        (lambda: fast(inputs_embeds=torch.zeros(1, 2, 16)), "does not take inputs_embeds"),
        (lambda: fast.lm_head(torch.zeros(16)), "lm_head cannot run on its own"),
        (lambda: fast(PROMPTS, cache=model(PROMPTS).cache), "a model that is not compiled"),
        (lambda: fast(PROMPTS + 50), "embedding"),
        (lambda: fast(PROMPTS + 0.5), "needs input_ids, as integers"),
        (lambda: ircomp.transformers.compile(fast), "compiled already"),
        (fast.state_dict, "no weights to save"),
        (
            lambda: ircomp.transformers.compile(model.model),
            "MistralModel is not a model .* generate",
        ),
    ]:
        with pytest.raises(ircomp.Error, match=message):
            call()
    with pytest.raises(ircomp.Error, match="keeps its past in a LinearAttentionLayer"):
        both(transformers.AutoModelForCausalLM, "mamba", hidden_size=8, num_hidden_layers=1)


def test_an_encoder_decoder_generates_the_same():
    layers = {"encoder_layers": 1, "decoder_layers": 1, "d_model": 16, "init_std": 0.3}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    sizes = {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24, "max_source_positions": 10}
    settings = {"num_mel_bins": 8, "decoder_start_token_id": 1, "begin_suppress_tokens": None}
    kind = transformers.AutoModelForSpeechSeq2Seq
    model, fast = models = both(kind, "whisper", **layers, **heads, **sizes, **settings)
    features = torch.randn(3, 8, 20)
    check_generate(models, input_features=features[:1])
    check_generate(models, input_features=features, num_beams=2)

    start, rows = torch.ones(3, 1, dtype=torch.int64), torch.tensor([2, 2, 0, 1])
    cache = fast(features, decoder_input_ids=start).cache
    cache.batch_select_indices(rows)
    tokens = torch.tensor([[1, 5], [1, 6], [1, 7], [1, 8]])
    found = fast(features[rows], decoder_input_ids=tokens[:, 1:], cache=cache).logits
    expected = model(features[rows], decoder_input_ids=tokens).logits[:, 1:]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
