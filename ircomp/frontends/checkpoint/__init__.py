"""Language models, from folders of safetensors files, GGUF files and the Hugging Face hub, to IR.

docs/generate.md says what is supported. Finding the files and reading their settings does not load
the compiler, since generating text from the cache needs that too.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ircomp.ir import Module

#: The arguments and results of ``main`` that are to become its state.
CACHES = {"past.*": "present.*"}


def read(source: str | os.PathLike[str], dims: Mapping[str, int]) -> Module:
    """``dims`` may fix ``batch`` and ``length``."""
    from ircomp.frontends.checkpoint.decoder import read_decoder

    return read_decoder(source, dims)
