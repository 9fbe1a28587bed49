"""A model of Hugging Face's transformers whose own ``generate`` runs on compiled code."""

from __future__ import annotations

import os
from typing import TypeVar

from transformers import GenerationMixin, PreTrainedModel

from ircomp.errors import Error
from ircomp.ops.builder import require
from ircomp.pipeline import options_of
from ircomp.transformers.runner import Runner
from ircomp.transformers.shell import is_shell, shell_of

__all__ = ["compile"]

Model = TypeVar("Model", bound=PreTrainedModel)


def compile(
    model: Model,
    precision: str = "f32",
    threads: int | None = None,
    cache: str | os.PathLike[str] | None = None,
) -> Model:
    """A model of the same class, whose ``forward`` and encoder are compiled. ``model`` is not
    changed. The options are those of ``ircomp.compile``."""
    name = type(model).__name__
    if not (isinstance(model, PreTrainedModel) and isinstance(model, GenerationMixin)):
        raise Error(f"a {name} is not a model of transformers that can generate")
    require(not is_shell(model), f"the {name} is compiled already")
    require(not model.training, f"the {name} is in training mode: call model.eval() first")
    runner = Runner(model, options_of("host", precision), threads, cache)
    return shell_of(model, runner)
