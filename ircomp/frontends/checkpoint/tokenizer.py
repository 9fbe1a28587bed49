"""A checkpoint's tokenizer. Loading it needs no compiler."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ircomp.errors import Error
from ircomp.frontends.checkpoint.settings import in_file

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from ircomp.frontends.checkpoint.text_settings import TextSettings


def load_tokenizer(checkpoint: Path, settings: TextSettings) -> Tokenizer:
    from tokenizers import Tokenizer

    text, file = settings["tokenizer"], checkpoint / "tokenizer.json"
    try:
        made = Tokenizer.from_str(text) if text else Tokenizer.from_buffer(file.read_bytes())
    except Exception as error:  # The package has no kind of its own.
        raise Error(f"it is not a sound tokenizer ({error})", in_file(file)) from None
    made.no_truncation()
    made.no_padding()
    return made
