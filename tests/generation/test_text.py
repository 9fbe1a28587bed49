"""Sampling, streaming, and the tokenizers of GGUF files."""

from pathlib import Path

import numpy as np
import pytest

from ircomp.errors import Error
from ircomp.frontends.checkpoint.gguf_header import Strings
from ircomp.frontends.checkpoint.settings import Settings
from ircomp.generation.sampling import Sampling

ODDS = np.float32([0.1, 0.4, 0.05, 0.3, 0.15])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ODDS),
        ({"temperature": 0.5}, ODDS**2),
        ({"temperature": 1e-9}, [0, 1, 0, 0, 0]),
        ({"top_k": 3}, ODDS * [0, 1, 0, 1, 1]),
        ({"top_p": 0.6}, ODDS * [0, 1, 0, 1, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.55}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.2}, ODDS * [1, 1, 0, 1, 1]),
        ({"repetition_penalty": 2.0}, ODDS ** [1, 2, 1, 1, 1]),
    ],
)
def test_tokens_are_drawn_with_their_odds(settings, expected):
    sampling = Sampling(temperature=1)._replace(**settings)
    drawn = [sampling.choose(np.log(ODDS), {1}, draw) for draw in np.arange(200) / 200]
    shares = np.bincount(drawn, minlength=5) / 200
    np.testing.assert_allclose(shares, np.divide(expected, np.sum(expected)), atol=0.0051)


def tokenizer_of(**values):
    tokenizers = pytest.importorskip("tokenizers")
    from ircomp.frontends.checkpoint.gguf_tokenizer import Vocabulary

    for key in values.keys() & {"tokens", "merges"}:
        raw = b"".join(len(x).to_bytes(8, "little") + x for x in map(str.encode, values[key]))
        values[key] = Strings(raw, len(values[key]))
    stored = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    vocabulary = Vocabulary(Settings(stored | {"general.architecture": "llama"}, Path("m.gguf")))
    return tokenizers.Tokenizer.from_str(vocabulary.tokenizer())


def sentencepiece():
    words = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3}
    tokens = ["<s>", *words, *(f"<0x{byte:02X}>" for byte in range(256))]
    scores = [0, *words.values(), *[0] * 256]
    return tokenizer_of(model="llama", tokens=tokens, scores=scores, bos_token_id=0)


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    assert sentencepiece().encode("abc é").tokens[1:] == ["▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert sentencepiece().encode("<s>ab", add_special_tokens=False).ids == [0, 1, 5]


def test_the_name_of_the_splitting_decides_which_digits_merge():
    def tokens(pre):
        known = {"tokens": ["1", "11", "Ġ", "1111"], "merges": ["1 1", "11 11"]}
        return tokenizer_of(model="gpt2", pre=pre, **known).encode("1111").tokens

    assert tokens("gpt-2") == ["1111"]
    assert tokens("llama-bpe") == ["11", "1", "1"]
    assert tokens("qwen2") == tokens("smollm") == ["1"] * 4
    with pytest.raises(Error, match=r"tokenizer\.ggml\.pre = 'other' is not supported"):
        tokens("other")


def test_a_file_may_ask_for_a_token_at_each_end():
    known = {"model": "llama", "tokens": ["<s>", "</s>", "▁"], "bos_token_id": 0, "eos_token_id": 1}
    assert tokenizer_of(**known).encode(" ").ids == [0, 2, 2]
    assert tokenizer_of(**known, add_eos_token=True).encode(" ").ids == [0, 2, 2, 1]


def test_characters_come_whole_and_keep_their_spaces():
    tokenizer = sentencepiece()
    from ircomp.generation.streaming import pieces

    tokens = tokenizer.encode("a 😀é a").ids
    assert list(pieces(tokenizer, tokens)) == ["a", " ", "😀", "é", " a"]
    assert list(pieces(tokenizer, tokens[-1:], before=tokens[:-1])) == [" a"]
    assert list(pieces(tokenizer, tokens[:5])) == ["a", " "]
