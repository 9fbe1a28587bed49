"""A checkpoint's tokenizer. Loading it needs no compiler."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ircomp.errors import Error
from ircomp.frontends.checkpoint.settings import in_file, read_text

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

    from ircomp.frontends.checkpoint.text_settings import TextSettings


def require_tokenizers(purpose: str) -> None:
    """Version 1 of the package has another interface."""
    advice = "pip install 'ircomp[chat]'"
    try:
        from tokenizers import __version__ as version
    except ImportError:
        raise Error(f"{purpose} needs tokenizers: {advice}") from None
    if not version.startswith("0."):
        raise Error(f"{purpose} needs tokenizers<1, but {version} is installed: {advice}")


def load_tokenizer(checkpoint: Path, settings: TextSettings) -> Tokenizer:
    from tokenizers import Tokenizer

    file = checkpoint if settings["tokenizer"] else checkpoint / "tokenizer.json"
    text = settings["tokenizer"] or read_text(file)
    try:
        made = Tokenizer.from_str(text)
    except Exception as error:  # The package has no kind of its own.
        raise Error(f"it is not a sound tokenizer ({error})", in_file(file)) from None
    made.no_truncation()
    made.no_padding()
    return made


def encode(tokenizer: Tokenizer, text: str, adds_special_tokens: bool = True) -> Encoding:
    # Bytes that are not text reach a program as lone surrogates, which no tokenizer takes.
    text = text.encode(errors="replace").decode()
    try:
        return tokenizer.encode(text, add_special_tokens=adds_special_tokens)
    except Exception as error:  # The package has no kind of its own.
        raise Error(f"the tokenizer failed: {error}") from None
