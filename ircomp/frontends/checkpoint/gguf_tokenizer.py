"""The vocabulary in a GGUF file, as a tokenizer of the ``tokenizers`` package."""

from __future__ import annotations

from typing import Any, NamedTuple

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from ircomp.frontends.checkpoint.gguf_header import Strings
from ircomp.frontends.checkpoint.settings import Settings

#: The types of tokens.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
#: How SentencePiece writes a space.
_SPACE = "▁"
#: A file names one stop token, or at most three. Its chat's turns may end with another of these.
_ENDS = {
    "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>",
    "<|end_of_text|>", "<eos>",
}  # fmt: skip
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORD = rf"{_SUFFIX}|{_LEAD}\p{{L}}+"
_CASED_WORD = rf"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"


def _pieces(word: str, digits: int, after_signs: str = "") -> str:
    signs = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*"
    return rf"{word}|\p{{N}}{{1,{digits}}}|{signs}|\s*[\r\n]+|\s+(?!\S)|\s+"


class _Splitting(NamedTuple):
    """How text is cut into pieces before their bytes are merged."""

    patterns: tuple[str, ...]
    #: Whether a piece that is a token is taken as it is.
    ignores_merges: bool = False
    adds_bos: bool = False


#: By ``tokenizer.ggml.pre``, which is all that a file says of it.
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2": _Splitting((_GPT2,)),
        "smollm starcoder refact": _Splitting((r"\p{N}", _GPT2)),
        "llama3 llama-v3 llama-bpe falcon3": _Splitting((_pieces(_WORD, 3),), True, True),
        "dbrx smaug-bpe": _Splitting((_pieces(_WORD, 3),)),
        "qwen2 deepseek-r1-qwen": _Splitting((_pieces(_WORD, 1),)),
        "tekken pixtral": _Splitting((_pieces(_CASED_WORD, 1, "/"),), True, True),
        "gpt-4o": _Splitting((_pieces(f"{_CASED_WORD}{_SUFFIX}?", 3, "/"),)),
    }.items()
    for name in names.split()
}


class Vocabulary:
    def __init__(self, file: Settings) -> None:
        self.settings = file.behind("tokenizer.ggml.")
        self.tokens = self._strings("tokens")
        self.numbers = {token: number for number, token in enumerate(self.tokens)}
        self.types = self._for_each("token_type", int, _NORMAL)
        if "token_type" not in self.settings:
            for role in ("bos", "eos"):
                if (number := self._number(role)) is not None:
                    self.types[number] = _CONTROL
        # Phi-3's own tokenizer drops the spaces after its markers, which the file does not record.
        self.markers_strip = file.text("general.architecture") == "phi3"

    def _strings(self, key: str) -> list[str]:
        found: Strings = self.settings.get(key, None, lambda x: isinstance(x, Strings), "strings")
        return found.decoded()

    def _for_each(self, key: str, kind: type, default: float) -> list[float]:
        count = len(self.tokens)
        return self.settings.items(key, kind, count) if key in self.settings else [default] * count

    def _number(self, role: str) -> int | None:
        number = self.settings.values.get(f"{role}_token_id")
        return number if isinstance(number, int) and 0 <= number < len(self.tokens) else None

    def _added(self, role: str, default: bool) -> dict[str, int]:
        """The token of that role, if it is added to each text."""
        number = self._number(role)
        is_added = self.settings.flag(f"add_{role}_token", default)
        return {role: number} if is_added and number is not None else {}

    def special_tokens(self) -> dict[str, str]:
        numbers = {name: self._number(role) for name, role in _ROLES.items()}
        return {name: self.tokens[n] for name, n in numbers.items() if n is not None}

    def stop_tokens(self) -> list[int]:
        ends = (self.numbers[text] for text in _ENDS if text in self.numbers)
        named = (self._number(role) for role in ("eos", "eot", "eom"))
        return sorted({n for n in (*ends, *named) if n is not None})

    def _of_bytes(self, splitting: _Splitting) -> Tokenizer:
        merges = [merge.partition(" ")[::2] for merge in self._strings("merges")]
        if not all(x in self.numbers for pair in merges for x in (*pair, "".join(pair))):
            raise self.settings.error("merges", "has pieces that are not tokens")
        made = Tokenizer(models.BPE(self.numbers, merges, ignore_merges=splitting.ignores_merges))
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        made.pre_tokenizer = pre_tokenizers.Sequence([*cuts, as_bytes])
        made.decoder = decoders.ByteLevel()
        return made

    def _of_sentencepiece(self) -> Tokenizer:
        """It always merges the pair that gives the token with the best score."""
        scores = self._for_each("scores", float, 0)
        numbers = self.numbers
        merges = [
            (token[:cut], token[cut:])
            for token in sorted(numbers, key=lambda token: -scores[numbers[token]])
            for cut in range(1, len(token))
            if token[:cut] in numbers and token[cut:] in numbers
        ]
        unknown = self.special_tokens().get("unk_token")
        made = Tokenizer(models.BPE(numbers, merges, unk_token=unknown, byte_fallback=True))
        before: list[Any] = [normalizers.Replace(" ", _SPACE)]
        after = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self.settings.flag("add_space_prefix", True):
            before.append(normalizers.Prepend(_SPACE))
            after.append(decoders.Strip(" ", 1))
        made.normalizer = normalizers.Sequence(before)
        made.decoder = decoders.Sequence(after)
        return made

    def tokenizer(self) -> str:
        """As JSON."""
        if is_sentencepiece := self.settings.choice("model", ("gpt2", "llama")) == "llama":
            made = self._of_sentencepiece()
            adds_bos = True
        else:
            splitting = _SPLITTINGS[self.settings.choice("pre", _SPLITTINGS)]
            made = self._of_bytes(splitting)
            adds_bos = splitting.adds_bos
        unstripped = self.special_tokens().get("bos_token"), "<|endoftext|>", "<unk>"
        strips = is_sentencepiece and self.markers_strip
        made.add_tokens([
            AddedToken(
                token,
                special=type != _USER_DEFINED,
                normalized=False,
                rstrip=strips and token not in unstripped,
            )
            for token, type in zip(self.tokens, self.types)
            if type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ])  # fmt: skip
        before, after = self._added("bos", adds_bos), self._added("eos", False)
        if before or after:
            template = " ".join([*before, "$A", *after])
            made.post_processor = processors.TemplateProcessing(
                template, None, [*before.items(), *after.items()]
            )
        return str(made.to_str())
