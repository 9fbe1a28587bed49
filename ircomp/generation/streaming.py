"""Text from tokens as they come, in whole characters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tokenizers import Tokenizer

#: What a decoder gives for the first bytes of a character.
_INCOMPLETE = "\ufffd"


def pieces(
    tokenizer: Tokenizer, tokens: Iterable[int], before: Sequence[int] = ()
) -> Iterator[str]:
    """``before`` are tokens of the same text that are not to be shown.

    A token's text may depend on what it follows, as a leading space does. So new tokens are decoded
    behind those of the last piece, whose text is then cut off.
    """
    shown = list(before)
    pending = list[int]()

    def new_text() -> str:
        return str(tokenizer.decode(shown + pending))[len(tokenizer.decode(shown)) :]

    for token in tokens:
        pending.append(token)
        if (text := new_text()) and not text.endswith(_INCOMPLETE):
            yield text
            shown, pending = pending, []
    if text := new_text().rstrip(_INCOMPLETE):
        yield text
